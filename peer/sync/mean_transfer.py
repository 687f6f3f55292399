"""Carries a commit's mean from a donor, to only as many peers at once as it takes to fill its uplink.

All of a core peer's edge peers ask for a commit's mean at the same moment. If they shared the link equally,
all would get it at the end, and the link's other direction would stand idle until then. Served in turn, the
last gets it no later, and the others are training or uploading meanwhile.

Nobody knows how many it takes, since the peers' own links may be the limit. So the queue begins with one, and
doubles that unless the acknowledged bytes keep to the highest rate so far. A rate far above that means that
more peers helped, and one far below it that a slow peer is in the way. At worst, all are served at once.

Each server owns one `DownloadQueue`. All this runs on the network thread, but for reading and checking.
"""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from dht.channel import Bytes, Channel
from peer.errors import PeerFault
from peer.outer.encoding import Encoded, Encoding, Writable
from peer.sync.send_window import ACKNOWLEDGED, SendWindow

UNQUEUED_CHUNKS = 2  # of a mean, which are sent at once
MIN_SECONDS, MAX_SECONDS = 0.25, 8.0  # over which the rate is measured
ENOUGH_CHUNKS = 64  # for a measurement that ends before MAX_SECONDS
STEADY_RATES = 0.6, 1.4  # as parts of the highest so far


class DownloadQueue:
    def __init__(self) -> None:
        self._turns: list[asyncio.Event] = []  # in the order of asking. The first `_limit` are set.
        self._limit, self._best_rate = 1, 0.0
        self._begin_measurement(0.0)

    def _begin_measurement(self, now: float) -> None:
        self._since, self._bytes, self._chunks = now, 0, 0

    async def send_mean(
        self, channel: Channel, window: SendWindow, encoding: Encoding, mean: Encoded, first: int = 0
    ) -> None:
        """Until it is this peer's turn, it gets only enough chunks to keep the stream alive."""

        async def read(chunk: int) -> Bytes:
            if chunk >= first + UNQUEUED_CHUNKS and not turn.is_set():
                with suppress(TimeoutError):
                    await asyncio.wait_for(turn.wait(), channel.timeout / 4)
            return await asyncio.to_thread(encoding.piece, mean, chunk)

        with self.place() as turn:
            await window.send_chunks(channel, range(first, encoding.chunks), read, self.acknowledged)

    @contextmanager
    def place(self) -> Iterator[asyncio.Event]:
        """The event is set once it is this download's turn."""
        if not self._turns:
            self._limit, self._best_rate = 1, 0.0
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
        rate, (low, high) = self._bytes / (now - self._since), STEADY_RATES
        if not low * self._best_rate <= rate <= high * self._best_rate:
            self._limit = max(self._limit, min(2 * self._limit, len(self._turns)))
            self._admit()
        self._best_rate = max(self._best_rate, rate)
        self._begin_measurement(now)

    def _admit(self) -> None:
        for turn in self._turns[: self._limit]:
            turn.set()


async def receive_mean(
    channel: Channel,
    encoding: Encoding,
    mean: Writable,
    digest: str,
    on_bytes: Callable[[int], None],
    first: int = 0,
    on_chunk: Callable[[int], None] = lambda chunk: None,
) -> int:
    """Acknowledges each chunk from `first` on, and returns their size in all."""
    size = 0
    for chunk in range(first, encoding.chunks):
        span = encoding.byte_span(chunk)
        piece = await channel.receive(span.stop - span.start)
        await channel.send(ACKNOWLEDGED)
        size += len(piece)
        on_bytes(len(piece))
        await asyncio.to_thread(_keep_mean, encoding, mean, chunk, piece)
        on_chunk(chunk)
    if await asyncio.to_thread(encoding.digest, mean) != digest:
        raise PeerFault("sent a gradient that fails its digest")
    return size


def _keep_mean(encoding: Encoding, mean: Writable, chunk: int, piece: bytes) -> None:
    if not encoding.is_finite(chunk, piece):
        raise PeerFault("sent a gradient that is not finite")
    encoding.put(mean, chunk, piece)
