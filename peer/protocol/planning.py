"""Making a plan from offers, and checking one.

Who sits a round out. Commits and statuses carry the list, so no leader knows more than the rest.

Sizes the shards so that the all-reduce ends as early as the peers' links allow.

A participant moves one gradient each way whatever it reduces, and n - 2 more for a whole shard among
n participants. A link that is already the last to finish with its own gradient therefore gets no shard.
"""

import hashlib
import statistics
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import accumulate

from peer.errors import PeerFault
from peer.protocol.commit import (
    MAX_CORPORA,
    MAX_PEERS,
    Attempt,
    Commit,
    Member,
    Plan,
    Rules,
    Shard,
    Suspension,
    SuspensionReason,
)
from peer.protocol.messages import Offer
from peer.protocol.orders import AdminLog

MAX_STRIKES = 7
MAX_SUSPENSION_ROUNDS = 1 << (MAX_STRIKES - 1)
REJECTIONS = ("non-finite", "huge")

EXPLANATIONS: dict[SuspensionReason, str] = {
    "slow": "its link held up the sync (a faster link, or a larger swarm.max_sync_seconds, would help)",
    "unresponsive": "it did not answer in time (if its steps are long, try a smaller --micro-batch-size)",
    "non-finite": "its update was not finite",
    "huge": "its update was over 10 times the usual size for its steps",
}


class SuspensionList:
    """The benches known during one round.

    A rejection is not among them, since no peer can check another's word for it. Each participant
    finds its own in the all-reduce, and they decide only whom its own plans take in.
    """

    def __init__(self, round: int, inherited: Iterable[Suspension]) -> None:
        self._round = round
        # Strikes are forgotten after a good spell four times as long as the next sentence.
        self._known = {
            bench.peer: bench
            for bench in inherited
            if round - (4 << bench.strikes) <= bench.until < round + MAX_SUSPENSION_ROUNDS
        }
        self._new: dict[str, Suspension] = {}
        self._rejected: dict[str, Suspension] = {}

    def __contains__(self, peer: str) -> bool:
        return peer in self._known and self._known[peer].until >= self._round

    def excludes(self, peer: str) -> bool:
        return peer in self or peer in self._rejected

    def reason(self, peer: str) -> SuspensionReason | None:
        return self._known[peer].reason if peer in self else None

    def disfavour(self, peer: str) -> int:
        return (1 + self._known[peer].strikes if peer in self else 0) + (peer in self._rejected)

    def add(self, peer: str, reason: SuspensionReason, counter: int) -> Suspension:
        """A rejected update costs this round alone. Holding others up costs 1, 2, 4... rounds."""
        strikes = min(self._known[peer].strikes, MAX_STRIKES) if peer in self._known else 0
        if reason in REJECTIONS:
            bench = self._rejected[peer] = Suspension(peer, self._round, counter, strikes, reason)
            return bench
        if peer not in self._new:
            strikes = min(strikes + 1, MAX_STRIKES)
        bench = Suspension(peer, self._round + (1 << max(strikes - 1, 0)) - 1, counter, strikes, reason)
        self._record(bench)
        return bench

    def learn(self, benches: Iterable[Suspension]) -> None:
        for bench in benches:
            current = self._round <= bench.until < self._round + MAX_SUSPENSION_ROUNDS
            if current and bench.reason not in REJECTIONS:
                self._record(bench)

    def _record(self, bench: Suspension) -> None:
        old = self._new.get(bench.peer)
        if _recency(bench) > _recency(old) if old else len(self._new) < MAX_PEERS:
            self._known[bench.peer] = self._new[bench.peer] = bench

    def new(self) -> tuple[Suspension, ...]:
        return tuple(self._new.values())

    def for_commit(self) -> tuple[Suspension, ...]:
        benches = self._known | {peer: bench for peer, bench in self._rejected.items() if peer not in self}
        return tuple(sorted(benches.values(), key=lambda bench: (-bench.until, bench.peer))[:MAX_PEERS])


def _recency(bench: Suspension) -> tuple[int, int]:
    return bench.counter, bench.until


USUAL_MBPS = 100.0


def cut_shards(stated_mbps: Mapping[str, float | None], participants: int, chunks: int) -> tuple[Shard, ...]:
    """`stated_mbps` has those who can reduce, in the order in which equals are preferred."""
    # Peers that state nothing are like most others. If most state nothing, a lone figure still counts.
    usual = statistics.median(mbps or USUAL_MBPS for mbps in stated_mbps.values())
    speeds = {peer: mbps or usual for peer, mbps in stated_mbps.items()}
    fastest = sorted(speeds, key=lambda peer: -speeds[peer])[:chunks]
    shares = _shares([speeds[peer] for peer in fastest], participants)
    edges = [0, *(int(chunks * share + 0.5) for share in accumulate(shares[:-1])), chunks]
    spans = zip(fastest, edges, edges[1:], strict=False)
    return tuple(Shard(peer, start, stop) for peer, start, stop in spans if start < stop)


def _shares(speeds: list[float], participants: int) -> list[float]:
    """For the first few of these falling speeds, such that all of them finish together."""
    extra = participants - 2
    if extra <= 0:
        return [1 / len(speeds)] * len(speeds)
    time = (extra + len(speeds)) / sum(speeds)
    if time * speeds[-1] <= 1:
        return _shares(speeds[:-1], participants)
    return [(time * speed - 1) / extra for speed in speeds]


@lru_cache(maxsize=4 * MAX_PEERS)
def lot(salt: str, peer: str) -> bytes:
    """An order of the peers that is the same for everybody, and different for each salt."""
    return hashlib.sha256(f"{salt}{peer}".encode()).digest()


def make_plan(
    parent: Commit,
    state: str,
    attempt: Attempt,
    offers: Mapping[str, Offer],
    listeners: Mapping[str, float | None],
    benched: SuspensionList,
    rules: Rules,
    orders: int = 0,
) -> Plan | None:
    """The leader's plan, or None if fewer than min_peers have anything to give.

    `listeners` has the stated bandwidth of each peer that accepts connections.
    """
    given = {peer: offer.contribution for peer, offer in sorted(offers.items()) if offer.contribution}
    if len(given) < rules.min_peers:
        return None
    welcome = sum(not benched.excludes(peer) for peer in given)
    chosen = sorted(sorted(given, key=benched.disfavour)[: max(welcome, rules.min_peers)])
    present = {*chosen, *(peer for peer in offers if not benched.excludes(peer))}

    cut_off = set()
    for peer in present:
        if unreached := present.intersection(offers[peer].unreached):
            cut_off |= unreached | {peer}
    # The leader reaches everybody, so it can always stand in.
    able = (present & listeners.keys()) - cut_off or {attempt.leader}
    # By lot, so that a model with few chunks does not leave one peer leading every round.
    reducers = sorted({peer for peer in able if peer not in benched} or able, key=lambda p: lot(parent.id, p))
    shards = cut_shards({peer: listeners.get(peer) for peer in reducers}, len(present), rules.chunks)

    cursors = dict(parent.plan.cursors)
    for peer in chosen:
        # Taken out and put back, so that the corpora unread for longest are the first forgotten.
        cursors[given[peer].corpus] = max(cursors.pop(given[peer].corpus, 0), given[peer].cursor)
    members = tuple(
        Member(peer, given[peer].tokens, given[peer].steps, given[peer].corpus) for peer in chosen
    )
    return Plan(
        round=parent.round + 1,
        parent=parent.id,
        parent_state=state,
        owner=parent.plan.owner,
        attempt=attempt,
        members=members,
        watchers=tuple(sorted(present.union(shard.reducer for shard in shards).difference(chosen))),
        shards=shards,
        cursors=tuple(cursors.items())[-MAX_CORPORA:],
        total_tokens=parent.plan.total_tokens + sum(member.tokens for member in members),
        benched=benched.for_commit(),
        spares=tuple(sorted(set(reducers) - {shard.reducer for shard in shards})),
        last=all(given[peer].spent for peer in chosen),
        orders=orders,
    )


def check_plan(plan: Plan, parent: Commit, state: str, rules: Rules, admin_log: AdminLog) -> None:
    """Raise PeerFault unless the plan can follow this parent. `rules` are the spec's own."""
    before, rules = parent.plan, admin_log.amend(rules, plan.orders)
    # A commit that was made under orders since overruled must still replay.
    bound = not admin_log.is_ambiguous(plan.orders)
    edges = [0, *(shard.stop for shard in plan.shards)]
    flaws = {
        "does not follow its parent": (plan.round, plan.parent, plan.parent_state, plan.owner)
        != (before.round + 1, parent.id, state, before.owner),
        "miscounts tokens": any(member.tokens == 0 for member in plan.members)
        or plan.total_tokens != before.total_tokens + sum(member.tokens for member in plan.members),
        "cites orders that it cannot": not before.orders <= plan.orders <= len(admin_log),
        "has a banned peer": bound and not admin_log.banned_by(plan.orders).isdisjoint(plan.participants),
        "has too few members": bound and len(plan.members) < rules.min_peers,
        "names a peer twice": len(set(plan.participants)) < len(plan.participants)
        or len(set(plan.reducers)) < len(plan.reducers),
        "benches a peer for too long": any(
            b.until >= plan.round + MAX_SUSPENSION_ROUNDS for b in plan.benched
        ),
        "has an outsider as reducer": not set(plan.reducers) <= set(plan.participants),
        "has an outsider as spare": not set(plan.spares) <= set(plan.participants),
        "has shards that do not tile the gradient": edges[-1] != rules.chunks
        or any(not edge == shard.start < shard.stop for edge, shard in zip(edges, plan.shards, strict=False)),
    }
    for flaw, found in flaws.items():
        if found:
            raise PeerFault(f"sent a plan that {flaw}")
