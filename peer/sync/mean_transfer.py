"""Carries a commit's mean from a donor, to only as many peers at once as it takes to fill its uplink.

All of a core peer's edge peers ask for a commit's mean at the same moment. If they shared the link equally,
all would get it at the end, and the link's other direction would stand idle until then. Served in turn, the
last gets it no later, and the others are training or uploading meanwhile.

Nobody knows how many it takes, since the peers' own links may be the limit. So the queue begins with one, and
now and then tries twice as many. It keeps those if the acknowledged bytes then come clearly faster.

Each server owns one `DownloadQueue`. All this runs on the network thread, but for reading and checking.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from dht.channel import Channel
from peer.errors import PeerFault
from peer.outer.encoding import Encoded, Encoding, Writable

RECEIVED = b""
UNQUEUED_CHUNKS = 2  # of a mean, which are sent at once
MIN_SECONDS, MAX_SECONDS = 0.25, 3.0  # over which the rate is measured
ENOUGH_CHUNKS = 24  # for a measurement that ends before MAX_SECONDS
CLEAR_GAIN = 1.3
REST = 2  # measurements, after a try that gained nothing
MIN_WINDOW_BYTES, MAX_WINDOW_BYTES = 96 * 1024, 16 * 1024 * 1024  # unacknowledged by one peer
WINDOW_SECONDS = 0.5


class DownloadQueue:
    def __init__(self) -> None:
        self._turns: list[asyncio.Event] = []  # in the order of asking. The first `_limit` are set.
        self._limit, self._rate = 1, 0.0
        self._trying, self._rest = False, 0
        self._begin_measurement(0.0)

    def _begin_measurement(self, now: float) -> None:
        self._since, self._bytes, self._chunks = now, 0, 0

    async def send_mean(self, channel: Channel, encoding: Encoding, mean: Encoded) -> None:
        """Until it is this peer's turn, it gets only enough chunks to keep the stream alive."""
        unacknowledged = deque[int]()

        async def await_room(limit: float) -> None:
            while sum(unacknowledged) > limit:
                await channel.receive(len(RECEIVED))
                self.acknowledged(unacknowledged.popleft())

        with self.place() as turn:
            for chunk in range(encoding.chunks):
                if not turn.is_set() and chunk >= UNQUEUED_CHUNKS:
                    await await_room(0)
                    with suppress(TimeoutError):
                        await asyncio.wait_for(turn.wait(), channel.timeout / 4)
                await await_room(self._window)
                await channel.send(piece := await asyncio.to_thread(encoding.piece, mean, chunk))
                unacknowledged.append(len(piece))
            await await_room(0)

    @property
    def _window(self) -> float:
        """What waits in the network's buffers is out of the queue's hands."""
        if len(self._turns) == 1:
            return MAX_WINDOW_BYTES
        return min(max(MIN_WINDOW_BYTES, self._rate * WINDOW_SECONDS), MAX_WINDOW_BYTES)

    @contextmanager
    def place(self) -> Iterator[asyncio.Event]:
        """The event is set once it is this download's turn."""
        if not self._turns:
            self._limit, self._rate, self._trying, self._rest = 1, 0.0, False, 1
            self._begin_measurement(time.monotonic())
        self._turns.append(turn := asyncio.Event())
        self._admit()
        try:
            yield turn
        finally:
            self._turns.remove(turn)
            self._admit()

    def acknowledged(self, size: int) -> None:
        """A chunk has arrived. Those who wait get one now and then, so a stall is noticed too."""
        self._bytes, self._chunks = self._bytes + size, self._chunks + 1
        now = time.monotonic()
        if now - self._since < (MIN_SECONDS if self._chunks >= ENOUGH_CHUNKS else MAX_SECONDS):
            return
        rate = self._bytes / (now - self._since)
        if self._trying and rate < CLEAR_GAIN * self._rate:
            self._limit, self._rest = self._limit // 2, REST
        self._trying = not self._rest and self._limit < len(self._turns)
        self._limit *= 2 if self._trying else 1
        self._rate, self._rest = rate, max(self._rest - 1, 0)
        self._begin_measurement(now)
        self._admit()

    def _admit(self) -> None:
        for at, turn in enumerate(self._turns):
            if at < self._limit:
                turn.set()
            else:
                turn.clear()


async def receive_mean(
    channel: Channel, encoding: Encoding, mean: Writable, digest: str, on_bytes: Callable[[int], None]
) -> int:
    """Acknowledges each chunk, and returns their size in all."""
    size = 0
    for chunk in range(encoding.chunks):
        span = encoding.byte_span(chunk)
        piece = await channel.receive(span.stop - span.start)
        await channel.send(RECEIVED)
        size += len(piece)
        on_bytes(len(piece))
        await asyncio.to_thread(_keep_mean, encoding, mean, chunk, piece)
    if await asyncio.to_thread(encoding.digest, mean) != digest:
        raise PeerFault("sent a gradient that fails its digest")
    return size


def _keep_mean(encoding: Encoding, mean: Writable, chunk: int, piece: bytes) -> None:
    if not encoding.is_finite(chunk, piece):
        raise PeerFault("sent a gradient that is not finite")
    encoding.put(mean, chunk, piece)
