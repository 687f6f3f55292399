"""How a leader turns the peers' offers into a plan, and how the others check it.

`make_plan` picks the members and the reducers, and `cut_shards` sizes each reducer's shard by its bandwidth.
`SuspensionList` knows who must leave the core, for having held up an earlier attempt. `check_plan` is run on
a plan from another peer, whether that has just led the round or is helping us to catch up.

round.py calls these on the network thread. The functions are pure: their results depend only on their
arguments.
"""

import hashlib
import math
import statistics
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate

from peer.errors import ANSWER_SOONER, PeerFault, option
from peer.protocol.commit import (
    MAX_CORPORA,
    MAX_PEERS,
    Attempt,
    ByCorpus,
    Commit,
    Member,
    Plan,
    Rules,
    Shard,
    Suspension,
    SuspensionReason,
    Unread,
)
from peer.protocol.limits import limit_members
from peer.protocol.messages import Contribution, Offer
from peer.protocol.orders import NO_ADMIN_LOG, AdminLog
from peer.protocol.standings import next_standings
from peer.protocol.verdicts import decode_norm
from peer.types import MAX_MEMBERS

USUAL_MBPS = 100.0  # assumed of a peer that states no bandwidth
MAX_STRIKES = 7
MAX_SUSPENSION_ROUNDS = 1 << (MAX_STRIKES - 1)
REJECTIONS = ("non-finite", "huge")


def make_plan(
    parent: Commit,
    state: str,
    attempt: Attempt,
    offers: Mapping[str, Offer],
    listeners: Mapping[str, float | None],
    suspensions: "SuspensionList",
    rules: Rules,
    admin_log: AdminLog = NO_ADMIN_LOG,
) -> Plan | None:
    """The leader's plan, or None if fewer than min_peers have anything to give.

    `listeners` has the stated bandwidth of each peer that accepts connections. No next core is named yet.
    """
    # A peer's update may be with several core peers, and the plan takes it from one.
    given: dict[str, tuple[tuple[int, int], Member, Contribution]] = {}
    for sender, offer in sorted(offers.items()):
        for member, contribution in _updates_in(sender, offer):
            penalty = max(suspensions.penalty(sender), suspensions.is_rejected(member.peer)), member.late
            if member.late and member.peer in parent.plan.credits:
                continue
            if member.peer not in given or penalty < given[member.peer][0]:
                given[member.peer] = penalty, member, contribution
    if len(given) < rules.min_peers:
        return None
    # Members: all in good standing and, if min_peers needs more, those with the lightest suspensions.
    in_good_standing = sum(not penalty[0] for penalty, _, _ in given.values())
    count = min(max(in_good_standing, rules.min_peers), MAX_MEMBERS)
    chosen = sorted(sorted(given, key=lambda peer: (given[peer][0], peer))[:count])
    offered, contributions = [given[peer][1] for peer in chosen], {peer: given[peer][2] for peer in chosen}
    # If two core peers have checked a volunteer, the lower points stand.
    points = dict(sorted((each for offer in offers.values() for each in offer.points), reverse=True))
    norms = {each.peer: decode_norm(each.norm or contributions[each.peer].norm) for each in offered}
    members = limit_members(offered, norms, points, parent, rules)
    senders = {member.via or member.peer for member in members}
    present = {*senders, *(peer for peer in offers if not suspensions.excludes(peer))}

    # Reducers: those that accept connections, and that every participant reaches.
    cut_off = set()
    for peer in present:
        if unreached := present.intersection(offers[peer].unreached):
            cut_off |= unreached | {peer}
    # The leader reaches everybody, so it can always stand in.
    able = (present & listeners.keys()) - cut_off or {attempt.leader}
    # Shuffled anew each round, so that a model with few chunks does not leave one peer leading them all.
    preferred = {peer for peer in able if peer not in suspensions} or able
    reducers = sorted(preferred, key=lambda peer: salted_hash(parent.id, peer))
    shards = cut_shards({peer: listeners.get(peer) for peer in reducers}, len(present), rules.chunks)

    invited = {peer: each for peer, each in contributions.items() if peer not in points}
    unread = _unread(parent.plan, invited, admin_log)
    is_spent = bool(invited) and all(
        each.spent and each.epochs_order == rules.epochs_order for each in invited.values()
    )
    return Plan(
        round=parent.round + 1,
        parent=parent.id,
        parent_state=state,
        owner=parent.plan.owner,
        attempt=attempt,
        members=members,
        watchers=tuple(sorted(present.union(shard.reducer for shard in shards).difference(senders))),
        shards=shards,
        cursors=advance_cursors(parent.plan, _reached(parent.plan, members, contributions, points)),
        total_tokens=parent.plan.total_tokens + sum(member.tokens for member in members),
        benched=suspensions.for_commit(),
        spares=tuple(sorted(set(reducers) - {shard.reducer for shard in shards})),
        last=is_spent and not unread,
        orders=len(admin_log),
        retries=max(offer.retries for offer in offers.values()),
        unread=unread,
        waits=is_spent and bool(unread),
        standings=next_standings(parent.plan, members, points),
        codec=parent.plan.next_codec,
        next_codec=rules.codec,
    )


def _reached(
    before: Plan, members: Sequence[Member], given: Mapping[str, Contribution], volunteers: Container[str]
) -> Iterator[tuple[str, int]]:
    """How far each member has read. A volunteer cannot have begun more units than it has read tokens."""
    cursors = dict(before.cursors)
    for each in members:
        most = (
            cursors.get(each.corpus, 0) + len(members) * each.tokens if each.peer in volunteers else math.inf
        )
        yield each.corpus, int(min(given[each.peer].cursor, most))


def advance_cursors(before: Plan, reached: Iterable[tuple[str, int]]) -> ByCorpus:
    cursors = dict(before.cursors)
    for corpus, cursor in reached:
        # Taken out and put back, so that the corpora unread for longest are the first forgotten.
        cursors[corpus] = max(cursors.pop(corpus, 0), cursor)
    return tuple(cursors.items())[-MAX_CORPORA:]


def _unread(before: Plan, given: Mapping[str, Contribution], admin_log: AdminLog) -> Unread:
    """A peer that has changed to another text takes its old one off the list."""
    unread = {corpus: peer for corpus, peer in before.unread if peer not in given}
    unread |= {each.corpus: peer for peer, each in given.items() if each.unread}
    read = {each.corpus for each in given.values() if not each.unread}
    awaited = (each for each in unread.items() if each[0] not in read and not admin_log.excuses(each[1]))
    return tuple(awaited)[:MAX_PEERS]


def _updates_in(sender: str, offer: Offer) -> Iterator[tuple[Member, Contribution]]:
    if (own := offer.contribution) and not offer.held:  # In a bundle, it must be among those.
        yield Member(sender, own.tokens, own.steps, own.corpus), own
    for held in offer.held:
        each, via = held.contribution, None if held.peer == sender else sender
        yield Member(held.peer, each.tokens, each.steps, each.corpus, via, held.late, held.norm), each


def is_offered(member: Member, sender: str, offer: Offer | None) -> bool:
    return offer is not None and any(member.as_offered() == each for each, _ in _updates_in(sender, offer))


def check_plan(plan: Plan, parent: Commit, state: str, rules: Rules, admin_log: AdminLog) -> None:
    """Raise PeerFault unless the plan can follow this parent. `rules` are the spec's own."""
    before, rules = parent.plan, admin_log.amend(rules.with_sizes_of(plan.codec), plan.orders)
    codecs = (before.codec, before.next_codec) if plan.merge else (before.next_codec, rules.codec)
    # A commit that was made under orders since overruled must still replay.
    bound = not admin_log.is_ambiguous(plan.orders)
    edges = [0, *(shard.stop for shard in plan.shards)]
    flaws = {
        "does not follow its parent": (plan.round, plan.parent, plan.parent_state, plan.owner)
        != (before.round + 1, parent.id, state, before.owner),
        "is both a round and a merge, or neither": bool(plan.members) == bool(plan.merge),
        "cites orders that it cannot": not before.orders <= plan.orders <= len(admin_log),
        "has another codec than was ordered": plan.codec != codecs[0]
        or (bound and plan.next_codec != codecs[1]),
        "has a banned peer": bound
        and not admin_log.banned_by(plan.orders).isdisjoint((*plan.participants, *plan.credits)),
        "has too few members": bound and 0 < len(plan.members) < rules.min_peers,
        "names a peer twice": len(set(plan.participants)) < len(plan.participants)
        or len(set(plan.reducers)) < len(plan.reducers)
        or len(plan.by_peer) < len(plan.members),
        "miscounts tokens": not all(plan.credits.values())
        or plan.total_tokens != before.total_tokens + sum(plan.credits.values())
        or bool(plan.merge and sum(steps for _, steps in plan.merge.steps) > sum(plan.credits.values())),
        "counts an update twice": any(each.late and each.peer in before.credits for each in plan.members),
        "has too many senders": len(plan.senders) > MAX_PEERS,
        "lacks the norm of an update in a bundle": any(
            member.norm is None
            for sender, group in plan.groups.items()
            if not plan.sends_alone(sender)
            for member in group
        ),
        "suspends a peer for too long": any(
            each.until >= plan.round + MAX_SUSPENSION_ROUNDS for each in plan.benched
        ),
        "has an outsider as reducer": not set(plan.reducers) <= set(plan.participants),
        "has an outsider as spare": not set(plan.spares) <= set(plan.participants),
        "has shards that do not tile the gradient": edges[-1] != rules.chunks
        or any(not edge == shard.start < shard.stop for edge, shard in zip(edges, plan.shards, strict=False)),
    }
    for flaw, found in flaws.items():
        if found:
            raise PeerFault(f"sent a plan that {flaw}")


def cut_shards(stated_mbps: Mapping[str, float | None], participants: int, chunks: int) -> tuple[Shard, ...]:
    """Sizes the shards so that the all-reduce ends as early as the peers' links allow.

    A participant moves one update each way whatever it reduces, and n - 2 more for a shard that is the whole
    update, among n participants. So a link that is already the last to finish with its own update gets no
    shard.

    `stated_mbps` has the peers that can reduce, in the order in which equals are preferred.
    """
    # Peers that state nothing are like most others. If most state nothing, a lone figure still counts.
    usual = statistics.median(mbps or USUAL_MBPS for mbps in stated_mbps.values())
    speeds = {peer: mbps or usual for peer, mbps in stated_mbps.items()}
    fastest = sorted(speeds, key=lambda peer: -speeds[peer])[:chunks]
    shares = _shares([speeds[peer] for peer in fastest], participants)
    edges = [0, *(int(chunks * share + 0.5) for share in accumulate(shares[:-1])), chunks]
    spans = zip(fastest, edges, edges[1:], strict=False)
    return tuple(Shard(peer, start, stop) for peer, start, stop in spans if start < stop)


def _shares(speeds: list[float], participants: int) -> list[float]:
    """Shares for as many of these speeds, fastest first, as can then all finish together."""
    extra = participants - 2
    if extra <= 0:
        return [1 / len(speeds)] * len(speeds)
    time = (extra + len(speeds)) / sum(speeds)
    if time * speeds[-1] <= 1:
        return _shares(speeds[:-1], participants)
    return [(time * speed - 1) / extra for speed in speeds]


@lru_cache(maxsize=4 * MAX_PEERS)
def salted_hash(salt: str, peer: str) -> bytes:
    """A sort key that shuffles the peers: alike for everybody, but differently for each salt."""
    return hashlib.sha256(f"{salt}{peer}".encode()).digest()


def explain_suspension(reason: SuspensionReason) -> str:
    more_time = option("swarm.max_sync_seconds")
    return {
        "slow": f"its link held up the sync (a faster link, or a larger {more_time}, would help)",
        "unresponsive": f"it did not answer in time ({option(ANSWER_SOONER)})",
        "non-finite": "its update was not finite",
        "huge": "its update was over 10 times the usual size for its steps",
    }[reason]


class SuspensionList:
    """Who is suspended in one round. Commits and statuses carry this, so no leader knows more than others.

    A peer whose update was rejected is kept apart, and is not `in` the list, since no peer can check
    another's word for that. Each participant reaches its own verdict in the all-reduce, and that decides only
    whom its own plans take in.
    """

    def __init__(self, round: int, inherited: Iterable[Suspension]) -> None:
        self._round = round
        # Strikes are forgotten after a good spell four times as long as the next suspension would be.
        self._known = {
            each.peer: each
            for each in inherited
            if round - (4 << each.strikes) <= each.until < round + MAX_SUSPENSION_ROUNDS
        }
        self._new: dict[str, Suspension] = {}
        self._rejected: dict[str, Suspension] = {}

    def __contains__(self, peer: object) -> bool:
        return isinstance(peer, str) and peer in self._known and self._known[peer].until >= self._round

    def excludes(self, peer: str) -> bool:
        """Whether the peer is suspended, or has had an update rejected in this round."""
        return peer in self or peer in self._rejected

    def is_rejected(self, peer: str) -> bool:
        return peer in self._rejected

    def reason(self, peer: str) -> SuspensionReason | None:
        return self._known[peer].reason if peer in self else None

    def penalty(self, peer: str) -> int:
        """If min_peers needs excluded peers, it takes those with the lowest penalty."""
        return (1 + self._known[peer].strikes if peer in self else 0) + (peer in self._rejected)

    def add(self, peer: str, reason: SuspensionReason, counter: int) -> Suspension:
        """A rejected update costs this round alone. Holding others up costs 1, 2, 4... rounds."""
        strikes = min(self._known[peer].strikes, MAX_STRIKES) if peer in self._known else 0
        if reason in REJECTIONS:
            suspension = self._rejected[peer] = Suspension(peer, self._round, counter, strikes, reason)
            return suspension
        if peer not in self._new:  # One round earns at most one strike.
            strikes = min(strikes + 1, MAX_STRIKES)
        rounds = 1 << max(strikes - 1, 0)
        suspension = Suspension(peer, self._round + rounds - 1, counter, strikes, reason)
        self._record(suspension)
        return suspension

    def learn(self, suspensions: Iterable[Suspension]) -> None:
        """Take in the suspensions in another peer's status, except those that no honest peer would send."""
        for suspension in suspensions:
            current = self._round <= suspension.until < self._round + MAX_SUSPENSION_ROUNDS
            if current and suspension.reason not in REJECTIONS:
                self._record(suspension)

    def _record(self, suspension: Suspension) -> None:
        old = self._new.get(suspension.peer)
        if _recency(suspension) > _recency(old) if old else len(self._new) < MAX_PEERS:
            self._known[suspension.peer] = self._new[suspension.peer] = suspension

    def new(self) -> tuple[Suspension, ...]:
        """Those that began in this round, for our status."""
        return tuple(self._new.values())

    def for_commit(self) -> tuple[Suspension, ...]:
        merged = self._known | {peer: each for peer, each in self._rejected.items() if peer not in self}
        return tuple(sorted(merged.values(), key=lambda each: (-each.until, each.peer))[:MAX_PEERS])


def _recency(suspension: Suspension) -> tuple[int, int]:
    return suspension.counter, suspension.until
