"""Caps on all the traffic of this process: a rate in each direction, and a number of bytes.

Every channel charges its frames to `LIMITS`, whichever node it belongs to, and so do the downloads of text
and models. Any thread may. What is charged is an estimate of what the link carries: it has the headers of
TCP/IP and libp2p, and the acknowledgements that go the other way. The DHT's own few messages are not counted.

Frames that are posted, and tiny ones, never wait for their turn and are never refused. They keep the peer's
place in the run meanwhile.
"""

import math
import threading
import time
from collections.abc import Callable

SMALL_BYTES = 256  # less than a chunk in any codec
# For each byte of a frame, and for each frame: in its own direction, and in the other.
WIRE_FACTORS, FRAME_BYTES = (1.048, 0.012), (110, 60)
BURST_SECONDS = 0.02  # Late timers would otherwise cost speed.


class TrafficSpent(Exception):
    """The process has moved as many bytes as it may."""


class TrafficLimits:
    """It limits nothing until its attributes are set."""

    def __init__(self) -> None:
        self.mbps = self.max_bytes = math.inf
        self.used_bytes = 0.0
        self.on_spent: Callable[[], object] = bool  # called for each frame that is refused
        self._free_at = [0.0, 0.0]  # when the way in, and the way out, will have carried what was charged
        self._lock = threading.Lock()

    @property
    def is_spent(self) -> bool:
        return self.used_bytes >= self.max_bytes

    def charge(self, size: int, *, outgoing: bool, may_wait: bool = True) -> float:
        """Returns the seconds that this frame must wait. Raises TrafficSpent if it must not go at all."""
        may_wait &= size > SMALL_BYTES
        if may_wait and self.is_spent:
            self.on_spent()
            raise TrafficSpent
        with self._lock:
            now = time.monotonic()
            for way, factor, extra in zip((outgoing, not outgoing), WIRE_FACTORS, FRAME_BYTES, strict=True):
                wire = factor * size + extra
                self.used_bytes += wire
                self._free_at[way] = max(self._free_at[way], now - BURST_SECONDS) + 8e-6 * wire / self.mbps
            return max(self._free_at[outgoing] - now, 0.0) if may_wait else 0.0

    def downloaded(self, size: int) -> None:
        """For a thread that reads from the web. It sleeps for as long as those bytes take."""
        if seconds := self.charge(size, outgoing=False):
            time.sleep(seconds)


LIMITS = TrafficLimits()
