"""Whose head to fetch, and when to stop trying."""

import math
from collections import Counter
from collections.abc import Iterable

from peer.protocol.commit import Head
from peer.protocol.links import Links
from peer.protocol.planning import lot

TRIES = 3  # failures running, after which we go on with our own head for a while
RETRY_SECONDS = 0.5


class Donors:
    def __init__(self, me: str, links: Links) -> None:
        self._me, self._links = me, links
        self._failures: Counter[str] = Counter()
        self._retry_at: dict[str, float] = {}
        self.too_slow: dict[str, float] = {}  # Mbit/s of those that the run outpaced, since we fell behind

    def heads(self) -> dict[str, Head]:
        """The linked peers' heads, but for those of peers that keep failing to deliver."""
        heads = {peer: status.head for peer, status in self._links.statuses.items() if status.head}
        for peer, retry_at in self._retry_at.items():
            if self._failures[peer] >= TRIES and self._links.now < retry_at:
                heads.pop(peer, None)
        return heads

    def choose(self, holders: Iterable[str], ahead: Iterable[str]) -> str | None:
        """Each peer has its own order of donors, so that newcomers spread over them.

        `holders` have the heaviest head. If they were all too slow, any other peer `ahead` of us will do.
        """
        holders = set(holders)
        if holders <= self.too_slow.keys():
            holders.update(ahead)
        ready = [peer for peer in holders if self._links.now >= self._retry_at.get(peer, 0.0)]
        return min(ready, key=self._rank, default=None)

    def _rank(self, peer: str) -> tuple[int, float, bytes]:
        return self._failures[peer], -self.too_slow.get(peer, math.inf), lot(self._me, peer)

    def failed(self, peer: str) -> None:
        if peer in self._links.heard_at:
            self._failures[peer] += 1
            extra = self._failures[peer] - TRIES
            pause = RETRY_SECONDS if extra < 0 else self._links.rules.timeout_seconds * 2 ** min(extra, 4)
            self._retry_at[peer] = self._links.now + pause

    def forget(self, peer: str) -> None:
        self._failures.pop(peer, None)
        self._retry_at.pop(peer, None)
