"""Making a plan from offers, and checking one."""

import hashlib
from collections.abc import Mapping
from functools import lru_cache

from peer.errors import PeerFault
from peer.protocol.bench import MAX_SENTENCE_ROUNDS, Benched
from peer.protocol.commit import MAX_CORPORA, MAX_PEERS, Attempt, Commit, Member, Plan
from peer.protocol.messages import Offer
from peer.protocol.orders import Charter
from peer.protocol.rules import Rules
from peer.protocol.shards import cut_shards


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
    benched: Benched,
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


def check_plan(plan: Plan, parent: Commit, state: str, rules: Rules, charter: Charter) -> None:
    """Raise PeerFault unless the plan can follow this parent. `rules` are the spec's own."""
    before, rules = parent.plan, charter.amend(rules, plan.orders)
    # A commit that was made under orders since overruled must still replay.
    bound = not charter.is_ambiguous(plan.orders)
    edges = [0, *(shard.stop for shard in plan.shards)]
    flaws = {
        "does not follow its parent": (plan.round, plan.parent, plan.parent_state, plan.owner)
        != (before.round + 1, parent.id, state, before.owner),
        "miscounts tokens": any(member.tokens == 0 for member in plan.members)
        or plan.total_tokens != before.total_tokens + sum(member.tokens for member in plan.members),
        "cites orders that it cannot": not before.orders <= plan.orders <= len(charter),
        "has a banned peer": bound and not charter.banned_by(plan.orders).isdisjoint(plan.participants),
        "has too few members": bound and len(plan.members) < rules.min_peers,
        "names a peer twice": len(set(plan.participants)) < len(plan.participants)
        or len(set(plan.reducers)) < len(plan.reducers),
        "benches a peer for too long": any(b.until >= plan.round + MAX_SENTENCE_ROUNDS for b in plan.benched),
        "has an outsider as reducer": not set(plan.reducers) <= set(plan.participants),
        "has an outsider as spare": not set(plan.spares) <= set(plan.participants),
        "has shards that do not tile the gradient": edges[-1] != rules.chunks
        or any(not edge == shard.start < shard.stop for edge, shard in zip(edges, plan.shards, strict=False)),
    }
    for flaw, found in flaws.items():
        if found:
            raise PeerFault(f"sent a plan that {flaw}")
