"""Which tier a peer is in, which links it needs there, and how a leader picks the next core.

A few reachable peers form the *core*, are all linked with each other, and run the all-reduce. Every other
peer is at the *edge*, and keeps one link, to its core peer. So an edge peer may come and go without costing
anybody a retry, and its traffic does not grow with the swarm.

Each commit names the next round's core, and a *standby* list of reachable edge peers, which keep links to all
of it. Every peer works out its own tier from that, and says it in its status:

- A named peer enters the core, unless the others have begun an attempt without it.
- If the whole core is gone, the standby peers stand in. If they are gone too, any reachable peer does.
- A peer leaves the core if it is suspended, or stands in where enough others do.

Peers need not agree on who is core. Two cores that cannot reach each other make a fork, like any partition.
The state machine owns one `Tier`, on the network thread. The functions after it are pure.
"""

import math
import statistics
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from functools import lru_cache
from typing import Protocol

from peer.protocol.commit import MAX_EDGE_PEERS, CorePeer, Head, Plan, Rules
from peer.protocol.messages import Nominee, Phase, Status
from peer.protocol.peers import PeerTable
from peer.protocol.planning import salted_hash

PROBATION_ROUNDS = 3  # that an edge peer must keep up for, before it may join the core
PROBATION_TRANSFERS = 10  # It must also have been online for as long as this many of its own syncs take.
CATCH_UP_LINKS = 4  # of an edge peer that needs a choice of donors
SEEKING_LINKS = 16  # of a peer that has no core peer in sight
VISIT_TIMEOUTS = 10  # between an edge peer's visits to other core peers
SLOW_FACTOR = 4  # A link this many times slower than the core's usual one stays at the edge.
NOTICEABLE_SECONDS = 0.5  # If an update takes less on a link, that link's speed does not matter.
MAX_SHARE = 64


class Tier:
    def __init__(self, me: str, links: PeerTable) -> None:
        self.core = False
        self.via: str | None = None  # our core peer, if we are at the edge and have one
        self.catching_up = True  # We have no model, or one donor is not enough.
        self._me, self._links = me, links
        self._shares: dict[str, int] = {}  # of the core peers that our head names
        self._standby: tuple[str, ...] = ()
        self._head: Head | None = None
        self._listed: set[str] = set()  # those, and any others that we have seen in a core in this round
        self._gone: set[str] = set()  # in this round: they could not be dialled, or are not core after all
        self._was_core = self._stepped_down = self._kept_up = False
        self._rounds_kept_up = 0
        self._alone_since: float | None = None
        self._visiting: str | None = None
        self._visits, self._visited_at = 0, 0.0

    def moved(self, plan: Plan, head: Head) -> None:
        self._rounds_kept_up = 0 if self.core else self._rounds_kept_up + self._kept_up
        self._was_core, self.core = self.core, False
        self._shares, self._standby, self._head = dict(plan.core), plan.standby, head
        self._stepped_down = self._kept_up = False
        self._listed, self._gone = {*self._shares, *self._standby} - {self._me}, set()

    def unreachable(self, peer: str) -> None:
        if peer in self._listed:
            self._gone.add(peer)
        if peer == self._visiting:
            self._visiting = None

    @property
    def steady(self) -> bool:
        transfer = self._links.own.transfer_seconds
        long_online = transfer is not None and self._links.now >= PROBATION_TRANSFERS * transfer
        return not self.core and long_online and self._rounds_kept_up >= PROBATION_ROUNDS

    def is_candidate(self, peer: str, status: Status) -> bool:
        """Whether that peer is in the core of this round, or is on its way there."""
        if not self._links.is_invited(peer):
            return False
        if status.head == self._head and status.phase is not Phase.FETCHING:
            return status.core
        return (
            peer in self._shares
            or (status.core if status.head == self._head else False)
            or (status.listens and not self._shares)
        )

    # Our own tier

    def update(
        self, *, listens: bool, idle: bool, suspended: Container[str], uploading_to: str | None
    ) -> None:
        """`idle` means that we are in no attempt."""
        core = self._links.core()
        self._listed.update(core)
        for peer in self._shares:
            status = self._links.statuses.get(peer)
            if status and status.head == self._head and status.via:
                self._gone.add(peer)
        if self.core and idle and (not listens or self._is_surplus(core, suspended)):
            self.core, self._stepped_down = False, True
        elif not self.core and listens and self._head:
            self.core = self._may_enter(core) if core else self._may_stand_in()
        if self.core or core:
            self._alone_since = None
        self._choose_core_peer({} if self.core else core, uploading_to)
        self._plan_visit()

    def _is_entitled(self) -> bool:
        if not self._shares or self._me in self._shares:
            return True
        return self._me in self._standby and self._gone >= self._shares.keys()

    def _may_enter(self, core: Mapping[str, Status]) -> bool:
        """A peer that comes back in the middle of a round may be the one that broke its first attempt."""
        assert self._head is not None
        if self._stepped_down or not self._is_entitled():
            return False
        heads = [status.head for status in core.values() if status.head]
        if not self._was_core and any(head.outweighs(self._head) for head in heads):
            return False
        return not any(status.head == self._head and status.attempt for status in core.values())

    def _may_stand_in(self) -> bool:
        """With no core peer in sight. First we try all whom the commit names, so as not to fork."""
        links, listed = self._links, self._listed
        if self._was_core and self._is_entitled():
            return True
        self._alone_since = links.now if self._alone_since is None else self._alone_since
        if links.redialling:
            return False
        if links.now - self._alone_since > links.rules.timeout_seconds:
            return True
        if listed - self._gone - links.statuses.keys():
            return False
        is_listed = not self._shares or self._me in self._shares or self._me in self._standby
        return is_listed or not any(links.statuses[p].listens for p in listed & links.statuses.keys())

    def _is_surplus(self, core: Mapping[str, Status], suspended: Container[str]) -> bool:
        assert self._head is not None
        others = [
            peer for peer, status in core.items() if status.head == self._head and peer not in suspended
        ]
        if self._me in suspended:
            return bool(others)
        if self._me in self._shares or len(others) < self._links.rules.core_peers:
            return False
        ours = salted_hash(self._head.commit, self._me)
        ahead = [p for p in others if p in self._shares or salted_hash(self._head.commit, p) < ours]
        return len(ahead) >= self._links.rules.core_peers

    def _choose_core_peer(self, core: Mapping[str, Status], uploading_to: str | None) -> None:
        """We move to a better one only between uploads."""
        ours = core.get(self.via or "")
        if ours is None or not (ours.closing or uploading_to == self.via):
            self.via = min(core, key=self._rank, default=None)
        self._kept_up |= self.via is not None and core[self.via].head == self._head

    def _rank(self, peer: str) -> tuple[bool, float]:
        return core_peer_rank(self._me, self._shares, peer)

    # Links

    def _preferred(self) -> str | None:
        return min(self._shares.keys() - self._gone - {self._me}, key=self._rank, default=None)

    def _plan_visit(self) -> None:
        """Our core peer may be banned or cut off, and not tell us. A brief link with another shows it."""
        links = self._links
        if self._visiting in links.statuses:
            self._visiting = None
        if self.via and links.now - self._visited_at >= VISIT_TIMEOUTS * links.rules.timeout_seconds:
            self._visits, self._visited_at = self._visits + 1, links.now
            if others := sorted((self._shares.keys() - {self._me, self.via}) or self._listed - {self.via}):
                self._visiting = others[(salted_hash(self._me, "")[0] + self._visits) % len(others)]

    def wants(self, peer: str, is_core: bool) -> bool:
        """Whether to dial this peer, which may be in a core according to `is_core`."""
        if self.core:  # Until a commit names the core, a peer that we last saw outside it may have entered.
            return is_core or (
                not self._shares and len(self._links.core()) + 1 < self._links.rules.core_peers
            )
        links, listed = sum(map(self._links.is_invited, self._links.heard_at)), peer in self._listed
        if self.via is None:
            return is_core or listed or links < SEEKING_LINKS
        if self._me in self._standby and is_core:
            return True
        return peer in (self._preferred(), self._visiting) or (self.catching_up and links < CATCH_UP_LINKS)

    def unneeded(self, donor: str | None, is_behind: Callable[[Head | None], bool]) -> list[str]:
        """The links that an edge peer should close: those that neither side has a use for."""
        statuses = self._links.statuses
        if self.via is None or len(statuses) < 2:
            return []
        kept, on_standby = {self.via, donor, self._preferred()}, self._me in self._standby
        spare = [
            peer
            for peer, status in statuses.items()
            if peer not in kept
            and (status.via or (status.core and not on_standby))
            and not is_behind(status.head)
        ]
        level = [peer for peer in spare if statuses[peer].head == self._head and not self.catching_up]
        others = sorted(set(spare) - set(level), key=lambda peer: salted_hash(self._me, peer))
        return level + others[CATCH_UP_LINKS - 1 :]


def core_peer_rank(edge_peer: str, shares: Mapping[str, int], core_peer: str) -> tuple[bool, float]:
    """It attaches to the lowest. This is rendezvous hashing, so a change of the core moves few edge peers."""
    return core_peer not in shares, _distance(edge_peer, core_peer) / shares.get(core_peer, 1)


@lru_cache(maxsize=4096)
def _distance(edge_peer: str, core_peer: str) -> float:
    """Exponentially distributed, so that dividing it by a share makes that core peer win in proportion."""
    return -math.log((int.from_bytes(salted_hash(edge_peer, core_peer)[:6]) + 1) / 2**48)


# Picking the next core


class LinkSpeed(Protocol):
    @property
    def mbps(self) -> float | None: ...

    @property
    def measured_mbps(self) -> float | None: ...


def link_speeds(links: Mapping[str, LinkSpeed], rules: Rules) -> dict[str, float | None]:
    """What to reckon with, or None for a link like any other.

    A stated speed is taken as it is. Measurements are rough, so those within a factor of 2 of their median
    count as that median.
    """
    stated = {peer: link.mbps for peer, link in links.items()}
    measured = {
        peer: link.measured_mbps for peer, link in links.items() if link.measured_mbps and not link.mbps
    }
    if not measured:
        return stated
    usual = statistics.median_high(measured.values())
    unlike = {peer: mbps for peer, mbps in measured.items() if not usual / 2 <= mbps <= 2 * usual}
    slowest = min([*measured.values(), *filter(None, stated.values())])
    if not (unlike or any(stated.values())) or rules.update_seconds(slowest) < NOTICEABLE_SECONDS:
        return stated
    return {peer: mbps or unlike.get(peer, usual) for peer, mbps in stated.items()}


def best_nominees(nominees: Iterable[Nominee], standby: Container[str], count: int) -> tuple[Nominee, ...]:
    """Steady peers first, and then the faster by a power of two. Those on standby keep their place."""

    def rank(each: Nominee) -> tuple[bool, int, bool, str]:
        speed = math.frexp(each.mbps or each.measured_mbps or 0)[1]
        return not each.steady, -speed, each.peer not in standby, each.peer

    return tuple(sorted({each.peer: each for each in nominees}.values(), key=rank)[:count])


def next_core(
    incumbents: Mapping[str, LinkSpeed], ready: Collection[Nominee], swarm_size: int, rules: Rules
) -> tuple[CorePeer, ...]:
    """The fastest of this round's core, and of the steady peers among those that are `ready` on standby.

    Peers that are slow or have only just come get in only if the others could not hold all the edge peers.
    """
    speeds = link_speeds({**{each.peer: each for each in ready}, **incumbents}, rules)
    proven = {*incumbents, *(each.peer for each in ready if each.steady)}
    usual = statistics.median_high([mbps for mbps in speeds.values() if mbps] or [1.0])

    def rank(peer: str) -> tuple[bool, float, str]:
        """A place is taken only by a peer that is over twice as fast."""
        return peer not in proven, -(speeds[peer] or usual) * (2.01 if peer in incumbents else 1), peer

    ranked = sorted(speeds, key=rank)[: rules.core_peers]
    pace = statistics.median_high(
        [mbps for peer in proven.intersection(ranked) if (mbps := speeds[peer])] or [0]
    )

    def is_slow(peer: str) -> bool:
        mbps = speeds[peer]
        return bool(mbps and SLOW_FACTOR * mbps < pace and rules.update_seconds(mbps) >= NOTICEABLE_SECONDS)

    needed = -(-swarm_size // (MAX_EDGE_PEERS * 3 // 4))
    chosen = [peer for at, peer in enumerate(ranked) if at < needed or (peer in proven and not is_slow(peer))]
    slowest = min((speeds[peer] or usual for peer in chosen), default=usual)
    shares = {peer: 2 ** int(math.log2((speeds[peer] or usual) / slowest)) for peer in chosen}
    return tuple(CorePeer(peer, min(shares[peer], MAX_SHARE)) for peer in sorted(chosen))
