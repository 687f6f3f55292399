"""Limits the chunks in flight on one stream, so that a transfer fills the link but not its queue.

TCP alone would fill a home router's queue, which adds up to a second to every ping of the household, and to
our own heartbeats. So the receiver acknowledges each chunk, and the sender keeps only

    highest recent rate of acknowledged bytes * (shortest round trip + QUEUE_SECONDS)

in flight. That is BBR's model of a link. The excess finds any room that there is, and while the rate grows
fast, the window is doubled. No speed has to be known in advance.

Uploads and downloads of a mean use this, on the network thread. The all-reduce has a window of its own, since
its streams must keep in step. A `SendWindow` outlasts a transfer, and serves one at a time.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from dht.channel import Bytes, Channel

ACKNOWLEDGED = b""
QUEUE_SECONDS = 0.03
RATE_SECONDS = 5.0  # of sending. A rate is forgotten after one to two such periods.
FAST_GROWTH = 1.25  # of the rate, in one round trip


class _Ack(NamedTuple):
    delivered: int  # bytes in all
    at: float
    sent_at: float  # of its chunk


class _SentChunk(NamedTuple):
    size: int
    at: float
    last_ack: _Ack


class SendWindow:
    def __init__(self) -> None:
        self._sent, self._in_flight, self._last_ack = deque[_SentChunk](), 0, _Ack(0, 0.0, 0.0)
        self._round_trip, self._gain = math.inf, 2.0
        self._rates, self._period_seconds = (0.0, 0.0), 0.0  # the highest of the last period, and of this one
        self._peak_rate = 0.0
        self._round_began, self._round_rate = 0, 0.0  # the bytes delivered and the rate, one round trip ago

    @property
    def has_room(self) -> bool:
        if not self._sent or self._round_trip == math.inf:
            return not self._sent
        return self._in_flight < self._gain * max(self._rates) * (self._round_trip + QUEUE_SECONDS)

    async def send_chunks(
        self,
        channel: Channel,
        chunks: range,
        read: Callable[[int], Awaitable[Bytes]],
        on_acknowledged: Callable[[int], None],
    ) -> None:
        """Returns once the receiver has acknowledged them all. The callback gets each one's size."""
        outstanding, acknowledged = asyncio.Semaphore(0), asyncio.Event()
        self._sent, self._in_flight = deque(), 0

        async def send() -> None:
            for chunk in chunks:
                while not self.has_room:
                    acknowledged.clear()
                    await acknowledged.wait()
                self.sent(len(data := await read(chunk)), time.monotonic())
                outstanding.release()
                await channel.send(data)

        async def count_acknowledgements() -> None:
            for _ in chunks:
                await outstanding.acquire()
                await channel.receive(len(ACKNOWLEDGED))
                on_acknowledged(self.acknowledged(time.monotonic()))
                acknowledged.set()

        tasks = asyncio.create_task(send()), asyncio.create_task(count_acknowledgements())
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    def sent(self, size: int, now: float) -> None:
        if not self._sent:  # A pause says nothing of the link.
            self._last_ack = _Ack(self._last_ack.delivered, now, now)
        self._sent.append(_SentChunk(size, now, self._last_ack))
        self._in_flight += size

    def acknowledged(self, now: float) -> int:
        """For the oldest chunk, whose size it returns."""
        size, sent_at, before = self._sent.popleft()
        self._in_flight -= size
        self._period_seconds += now - self._last_ack.at
        self._last_ack = ack = _Ack(self._last_ack.delivered + size, now, sent_at)
        # Acknowledgements may come in a burst, but no faster than their chunks went out.
        self._measured(
            (ack.delivered - before.delivered) / max(now - before.at, sent_at - before.sent_at, 1e-6)
        )
        self._round_trip = min(self._round_trip, now - sent_at)
        if before.delivered >= self._round_began:
            self._gain = 2.0 if max(self._rates) >= FAST_GROWTH * self._round_rate else 1.0
            self._round_began, self._round_rate = ack.delivered, max(self._rates)
        return size

    def _measured(self, rate: float) -> None:
        if self._period_seconds > RATE_SECONDS:
            self._rates, self._period_seconds = (self._rates[1], 0.0), 0.0
        self._rates = self._rates[0], max(self._rates[1], rate)
        self._peak_rate = max(self._peak_rate, rate)
        if 2 * max(self._rates) < self._peak_rate:  # The route may be longer now, or others fill a queue.
            self._peak_rate, self._round_trip = max(self._rates), math.inf
