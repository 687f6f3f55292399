"""What a peer knows of the others: who is linked, what they last said, and who has gone silent.

Every deadline runs on `now`, a clock of our own that stands still while our process does. A laptop
that wakes therefore times nobody out, and no rule compares two machines' clocks.

Whose head to fetch, and when to stop trying.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

from peer.errors import PeerFault
from peer.protocol.commit import Head, Plan, Rules
from peer.protocol.messages import Status
from peer.protocol.planning import lot

DOUBT_ROUNDS = 32


class PeerTable:
    def __init__(self, me: str, rules: Rules, clock: float) -> None:
        self.now = 0.0
        self.heard_at: dict[str, float] = {}  # has every linked peer
        self.statuses: dict[str, Status] = {}
        self.plans: dict[str, Plan] = {}
        self._me, self.rules, self._clock = me, rules, clock
        self._silenced: dict[str, float] = {}
        self._missed: set[str] = set()
        self._missed_until = 0.0
        self._doubted: dict[str, int] = {}  # the last round in which each one's stated bandwidth is ignored

    def tick(self, clock: float) -> None:
        gap, self._clock = clock - self._clock, clock
        self.now += min(gap, self.rules.heartbeat_seconds)
        if gap > self.rules.timeout_seconds / 2:
            # The others may have dropped us, and their closed links then say nothing of the run.
            self.miss(self.heard_at)

    def amend(self, rules: Rules) -> None:
        if rules.timeout_seconds < self.rules.timeout_seconds:  # The last heartbeats kept the slower pace.
            self.heard_at.update(dict.fromkeys(self.heard_at, self.now))
        self.rules = rules

    def add(self, peer: str) -> None:
        self.heard_at[peer] = self.now
        self._silenced.pop(peer, None)

    def remove(self, peer: str) -> None:
        self.heard_at.pop(peer, None)
        self.statuses.pop(peer, None)
        self.plans.pop(peer, None)

    def receive(self, peer: str, message: Status | Plan) -> None:
        if isinstance(message, Status):
            self.statuses[peer] = message
        elif message.attempt.leader == peer and peer in self.statuses:
            self.plans[peer] = message
        else:
            raise PeerFault("sent a plan out of turn")
        self.heard_at[peer] = self.now

    def silent(self, members: tuple[str, ...]) -> list[str]:
        """The peers to give up on. Losing most of `members` like this looks like our own outage."""
        since = self.now - self.rules.timeout_seconds
        silent = [peer for peer, heard_at in self.heard_at.items() if heard_at < since]
        if silent:
            self._silenced = {peer: at for peer, at in self._silenced.items() if at > since}
            self._silenced.update(dict.fromkeys(silent, self.now))
            if 2 * sum(peer in self._silenced for peer in members) > len(members):
                self.miss(members)
        return silent

    def miss(self, peers: Iterable[str]) -> None:
        """Lead no round for one timeout, unless most of these peers turn out to be with us."""
        earlier = self._missed if self.now < self._missed_until else set()
        self._missed = {self._me, *peers, *earlier}
        self._missed_until = self.now + self.rules.timeout_seconds

    def believed(self, stated_mbps: Mapping[str, float | None], round: int) -> dict[str, float | None]:
        return {
            peer: None if round <= self._doubted.get(peer, 0) else mbps for peer, mbps in stated_mbps.items()
        }

    def doubt(self, peers: Iterable[str], round: int) -> None:
        self._doubted = {peer: until for peer, until in self._doubted.items() if until >= round}
        self._doubted.update(dict.fromkeys(peers, round + DOUBT_ROUNDS))

    @property
    def redialling(self) -> bool:
        if self.now >= self._missed_until:
            return False
        return 2 * (1 + len(self._missed & self.statuses.keys())) <= len(self._missed)


TRIES = 3  # failures running, after which we go on with our own head for a while
RETRY_SECONDS = 0.5


class DonorSelector:
    def __init__(self, me: str, links: PeerTable) -> None:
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
