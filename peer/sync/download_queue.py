"""Lets a donor send log entries to only as many peers at once as it takes to fill its uplink.

All of a core peer's edge peers ask for a commit's mean at the same moment. If they shared the link equally,
all would get it at the end, and the link's other direction would stand idle until then. Served in turn, the
last gets it no later, and the others are training or uploading meanwhile.

Nobody knows how many it takes, since the peers' own links may be the limit. So the queue begins with one, and
doubles that unless the acknowledged bytes keep to the highest rate so far. A rate far above that means that
more peers helped, and one far below it that a slow peer is in the way. At worst, all are served at once.

The state sync server owns one `DownloadQueue`, on the network thread.
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

MIN_SECONDS, MAX_SECONDS = 0.25, 3.0  # over which the rate is measured
ENOUGH_CHUNKS = 24  # for a measurement that ends before MAX_SECONDS
STEADY_RATES = 0.6, 1.4  # as parts of the highest so far


class DownloadQueue:
    def __init__(self) -> None:
        self._turns: list[asyncio.Event] = []  # in the order of asking. The first `_limit` are set.
        self._limit, self._best_rate = 1, 0.0
        self._begin_measurement(0.0)

    def _begin_measurement(self, now: float) -> None:
        self._since, self._bytes, self._chunks = now, 0, 0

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
