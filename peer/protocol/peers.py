"""What a peer knows of the others: who is connected, what each last said, and who has gone silent.

`PeerTable` holds that, and what we know of our own link. `StatusPublisher` tells them of us in turn.
`DonorSelector` picks a donor, which is a peer to download a newer head from. Only the state machine changes
these, on the network thread.

Every deadline runs on `PeerTable.now`, a clock of our own that stands still while our process does. So a
laptop that wakes up times nobody out, and no rule compares two machines' clocks.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from peer.errors import PeerFault
from peer.protocol.actions import Send
from peer.protocol.commit import Head, Plan, Rules
from peer.protocol.messages import Status
from peer.protocol.orders import NO_ADMIN_LOG
from peer.protocol.planning import salted_hash

DISTRUST_ROUNDS = 32  # for which a stated bandwidth is ignored, once it may have held up an all-reduce
MAX_FETCH_FAILURES = 3  # in a row, after which we disregard that donor's head for a while
RETRY_SECONDS = 0.5
SIGNED_HEAD_SECONDS = 2.0
SMALL_SWARM = 16  # Up to this size, an edge peer is told at once of each peer that comes or goes.


@dataclass
class OwnLink:
    """The fields are those of our `Status`."""

    mbps: float | None = None
    measured_mbps: float | None = None
    transfer_seconds: float | None = None


class PeerTable:
    """The connected peers, with the clock and the rules by which they are timed out."""

    def __init__(self, me: str, rules: Rules, clock: float) -> None:
        self.now, self.own = 0.0, OwnLink()
        self.heard_at: dict[str, float] = {}  # has every connected peer
        self.statuses: dict[str, Status] = {}  # the newest of each, once it has sent one
        self.plans: dict[str, Plan] = {}
        self._me, self.rules, self._clock = me, rules, clock
        self.admin_log = NO_ADMIN_LOG
        # In a public run:
        self.with_invitation: set[str] = set()  # as each peer last showed, connected or not
        self.proven: frozenset[str] = frozenset()  # at our head
        self._silenced: dict[str, float] = {}  # when we gave up on each silent peer
        self._awaited: set[str] = set()
        self._awaited_until = 0.0
        self._distrusted: dict[str, int] = {}  # the last round in which we ignore each one's bandwidth

    def is_invited(self, peer: str) -> bool:
        """Only a public run has peers that are not, which are its volunteers."""
        return not self.rules.public or self.admin_log.invites(
            peer, has_invitation=peer in self.with_invitation
        )

    def is_trusted(self, peer: str) -> bool:
        return self.is_invited(peer) or peer in self.proven

    def core(self) -> dict[str, Status]:
        """The connected peers that say that they are in a core, wherever they stand."""
        return {peer: status for peer, status in self.statuses.items() if status.core}

    def attached(self) -> dict[str, Status]:
        """Our own edge peers."""
        return {peer: status for peer, status in self.statuses.items() if status.via == self._me}

    def tick(self, clock: float) -> None:
        gap, self._clock = clock - self._clock, clock
        self.now += min(gap, self.rules.heartbeat_seconds)
        if gap > self.rules.timeout_seconds / 2:
            # The others may have dropped us, and their closed links then say nothing of the run.
            self.await_reconnection(filter(self.is_invited, self.heard_at))

    def set_rules(self, rules: Rules) -> None:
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
            self.statuses[peer] = message if self.is_invited(peer) else message.from_volunteer()
        elif message.attempt.leader == peer and peer in self.statuses:
            self.plans[peer] = message
        else:
            raise PeerFault("sent a plan out of turn")
        self.heard_at[peer] = self.now

    def silent(self, members: tuple[str, ...]) -> list[str]:
        """The peers to give up on. If most of those that we work with go silent, we may be offline."""
        since = self.now - self.rules.timeout_seconds
        silent = [peer for peer, heard_at in self.heard_at.items() if heard_at < since]
        if silent:
            self._silenced = {peer: at for peer, at in self._silenced.items() if at > since}
            self._silenced.update(dict.fromkeys(silent, self.now))
            if 2 * sum(peer in self._silenced for peer in members) > len(members):
                self.await_reconnection(members)
        return silent

    def await_reconnection(self, peers: Iterable[str]) -> None:
        """Lead no round for one timeout, or until most of these peers are connected, so as not to fork."""
        earlier = self._awaited if self.now < self._awaited_until else set()
        self._awaited = {self._me, *peers, *earlier}
        self._awaited_until = self.now + self.rules.timeout_seconds

    def trusted_mbps(self, stated_mbps: Mapping[str, float | None], round: int) -> dict[str, float | None]:
        return {
            peer: None if round <= self._distrusted.get(peer, 0) else mbps
            for peer, mbps in stated_mbps.items()
        }

    def distrust_mbps(self, peers: Iterable[str], round: int) -> None:
        self._distrusted = {peer: until for peer, until in self._distrusted.items() if until >= round}
        self._distrusted.update(dict.fromkeys(peers, round + DISTRUST_ROUNDS))

    @property
    def redialling(self) -> bool:
        """Whether the wait that `await_reconnection` began still lasts."""
        if self.now >= self._awaited_until:
            return False
        return 2 * (1 + len(self._awaited & self.statuses.keys())) <= len(self._awaited)


class StatusPublisher:
    """Tells each peer our status if it has not heard this one, or if a heartbeat is due.

    Only core peers get all of it. The others get a brief form, which does not grow with the swarm.
    """

    def __init__(self, links: PeerTable) -> None:
        self.status: Status | None = None
        self._links = links
        self._brief: Status | None = None
        self._brief_of: Status | None = None  # the status that `_brief` was last compared with
        self._status_at = self._brief_at = 0.0
        self._told: dict[str, Status] = {}  # which of the two each peer has

    def link_down(self, peer: str) -> None:
        self._told.pop(peer, None)

    def publish(self, status: Status) -> list[Send]:
        links, now = self._links, self._links.now
        if (
            self.status is None
            or status != self.status
            or now - self._status_at >= links.rules.heartbeat_seconds
        ):
            self.status, self._status_at = status, now
        core = links.core()
        if len(core) < len(links.heard_at):
            self._renew_brief(self.status)
        sends = []
        for current, is_full in ((self.status, True), (self._brief, False)):
            peers = [p for p in links.heard_at if (p in core) == is_full and self._told.get(p) is not current]
            if peers and current:
                self._told.update(dict.fromkeys(peers, current))
                sends.append(Send(tuple(peers), current))
        return sends

    def _renew_brief(self, status: Status) -> None:
        """In a large swarm, a new size waits for the next heartbeat. Not in round 1, for --start-peers."""
        old, age = self._brief, self._links.now - self._brief_at
        if old is not None and age < self._links.rules.heartbeat_seconds:
            is_starting = status.head is not None and status.head.round == 0 and age >= 1
            size = status.swarm_size if status.swarm_size <= SMALL_SWARM or is_starting else old.swarm_size
            is_known, self._brief_of = status is self._brief_of, status
            if size == old.swarm_size and (
                is_known or replace(status.for_edge_peers(), swarm_size=size) == old
            ):
                return
        self._brief, self._brief_of, self._brief_at = status.for_edge_peers(), status, self._links.now


class DonorSelector:
    """Chooses whom to catch up from, and backs off from donors that fail."""

    def __init__(self, me: str, links: PeerTable) -> None:
        self._me, self._links = me, links
        self._failures: Counter[str] = Counter()
        self._retry_at: dict[str, float] = {}
        self.too_slow: dict[str, float] = {}  # Mbit/s of each donor found too slow since we fell behind
        self._signed: dict[str, tuple[Head, float]] = {}  # volunteers' heads, with when we saw the signature
        self._lost_seconds = self._no_volunteers_until = 0.0

    def heads(self) -> dict[str, Head]:
        """The connected peers' heads, but not volunteers', nor of peers that keep failing to deliver."""
        links = self._links
        return self._unless_failing(
            {peer: s.head for peer, s in links.statuses.items() if s.head and links.is_invited(peer)}
        )

    def signed(self, peer: str, head: Head) -> None:
        if peer in self._links.heard_at:
            self._signed.setdefault(peer, (head, self._links.now))

    def lost_time(self, seconds: float) -> None:
        """A volunteer has not delivered. New keys could go on like that, so we take turns at training."""
        self._lost_seconds += seconds + RETRY_SECONDS
        if self._lost_seconds >= (limit := self._links.rules.max_sync_seconds):
            self._lost_seconds, self._no_volunteers_until = 0.0, self._links.now + limit

    def signed_heads(self) -> dict[str, Head]:
        """Those that volunteers hold. They count once any invited peer has had time to show the same."""
        links = self._links
        if links.now < self._no_volunteers_until:
            return {}
        return self._unless_failing(
            {
                peer: head
                for peer, (head, seen_at) in self._signed.items()
                if links.now - seen_at >= SIGNED_HEAD_SECONDS
                and peer in links.statuses
                and links.statuses[peer].head == head
            }
        )

    def _unless_failing(self, heads: dict[str, Head]) -> dict[str, Head]:
        for peer, retry_at in self._retry_at.items():
            if self._failures[peer] >= MAX_FETCH_FAILURES and self._links.now < retry_at:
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
        return self._failures[peer], -self.too_slow.get(peer, math.inf), salted_hash(self._me, peer)

    def failed(self, peer: str) -> None:
        if peer in self._links.heard_at:
            self._failures[peer] += 1
            extra = self._failures[peer] - MAX_FETCH_FAILURES
            pause = RETRY_SECONDS if extra < 0 else self._links.rules.timeout_seconds * 2 ** min(extra, 4)
            self._retry_at[peer] = self._links.now + pause

    @property
    def struggling(self) -> bool:
        """Whether a donor has failed us, or has been too slow."""
        return bool(self._failures or self.too_slow)

    def forget(self, peer: str) -> None:
        self._failures.pop(peer, None)
        self._retry_at.pop(peer, None)

    def link_down(self, peer: str) -> None:
        self.forget(peer)
        self._signed.pop(peer, None)
