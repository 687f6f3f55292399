"""Bounds how far one member, or a crowd of new keys, can move the model in a round.

The leader applies three limits as it writes the plan, in this order:

1. Claimed steps and tokens are capped at what the run's spec allows.
2. An update that is much longer than the others is clipped.
3. In a public run, the unproven volunteers together get at most a quarter of the weight.

A volunteer is compared only with *trusted* members, which are the invited and the proven ones, so new keys
cannot move the measure. The plan records the result, and outer/aggregate.py follows it. The functions are
pure.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import median_high

from peer.protocol.commit import MAX_LATE_ROUNDS, PROVEN_POINTS, Commit, Member, Rules
from peer.protocol.verdicts import MAX_COMPARED, decode_norm, encode_norm, growth_limit

MAX_ROUNDS_OF_WORK = MAX_LATE_ROUNDS + 2  # in one update
FIRST_ROUNDS_OF_WORK = 2  # in a volunteer's first
SPEED_FACTOR = 4  # In a timed round, a volunteer counts as at most this many times as fast as the typical.
CLIP_FACTOR, VOLUNTEER_CLIP_FACTOR = 3, 2
UNPROVEN_SHARE = 0.25
_ONE = encode_norm(1.0)


def limit_members(
    members: Sequence[Member],
    norms: Mapping[str, float],
    points: Mapping[str, int],
    parent: Commit,
    rules: Rules,
) -> tuple[Member, ...]:
    """`norms` may lack a member whose norm is not known. `points` has those of every volunteer."""
    unproven = {peer for peer, own in points.items() if own < PROVEN_POINTS}
    members = _clip(_cap_claims(members, points, unproven, parent, rules), norms, points, unproven, parent)
    trusted = sum(each.tokens for each in members if each.peer not in unproven)
    others = sum(each.tokens for each in members) - trusted
    scale = min(trusted / others * UNPROVEN_SHARE / (1 - UNPROVEN_SHARE), 1) if trusted and others else 1
    return tuple(
        replace(each, weight=max(int(each.tokens * scale), 1)) if each.peer in unproven else each
        for each in members
    )


def _cap_claims(
    members: Sequence[Member], points: Mapping[str, int], unproven: set[str], parent: Commit, rules: Rules
) -> list[Member]:
    """An update may hold the steps of each round since its peer's last one."""
    last = {each.peer: parent.round - each.late for each in parent.plan.members}
    last |= {each.peer: each.round for each in parent.plan.standings}
    trusted, everyone = _sample([each for each in members if each.peer not in unproven]), _sample(members)
    # So too once timed rounds have been ordered to count steps, since `rules.steps` never falls.
    is_unbounded = rules.round_seconds or rules.steps > SPEED_FACTOR * rules.most_steps > 0
    capped = []
    for member in members:
        most, is_volunteer = rules.steps or math.inf, member.peer in points
        if is_unbounded and is_volunteer:
            earlier = [parent.recent.steps] if parent.recent else [each.steps for each in everyone]
            usual = median_high([each.steps for each in trusted if each is not member] or earlier)
            most = min(most, SPEED_FACTOR * usual)
        rounds = FIRST_ROUNDS_OF_WORK if is_volunteer else MAX_ROUNDS_OF_WORK
        if member.peer in last:
            rounds = min(max(parent.round + 1 - member.late - last[member.peer], 1), MAX_ROUNDS_OF_WORK)
        steps = int(min(member.steps, most * rounds))
        tokens = min(
            member.tokens, steps * rules.step_tokens or max(member.tokens * steps // member.steps, steps)
        )
        claimed = member.tokens, member.steps
        capped.append(
            member
            if (tokens, steps) == claimed
            else replace(member, tokens=tokens, steps=steps, claimed=claimed)
        )
    return capped


def _clip(
    members: Sequence[Member],
    norms: Mapping[str, float],
    points: Mapping[str, int],
    unproven: set[str],
    parent: Commit,
) -> list[Member]:
    recent = parent.recent
    moved = [each for each in members if 0 < norms.get(each.peer, 0) < math.inf]
    everyone = _sample(moved)
    trusted = _sample([each for each in moved if each.peer not in unproven])
    invited = _sample([each for each in moved if each.peer not in points])

    def sizes(compared: Sequence[Member], member: Member) -> list[tuple[int, float]]:
        return [(each.steps, norms[each.peer]) for each in compared if each is not member]

    def limit(member: Member) -> float:
        others = sizes(trusted, member)
        if member.peer in unproven and others:
            return median_high(norm for _, norm in others)
        if member.peer in points:
            earlier = [(recent.steps, 2.0 ** (recent.log2_norm - 1))] if recent else sizes(everyone, member)
            grown = [norm * math.sqrt(max(member.steps / steps, 1)) for steps, norm in others or earlier]
            return VOLUNTEER_CLIP_FACTOR * median_high(grown or [math.inf])
        if len(others := sizes(invited, member)) < 2:  # Of two, either may be the odd one.
            return math.inf
        # An update also holds the remainder of earlier rounds, which a newcomer's lacks.
        least = 2.0**recent.log2_norm if recent else 0
        return max(median_high(growth_limit(member.steps, *each, CLIP_FACTOR) for each in others), least)

    factors = {each.peer: encode_norm(min(limit(each) / norms[each.peer], 1) ** 2) for each in moved}
    return [
        replace(each, clip=max(factors[each.peer], 1)) if factors.get(each.peer, _ONE) < _ONE else each
        for each in members
    ]


def _sample(members: Sequence[Member]) -> Sequence[Member]:
    """Only medians count, so a sample will do. It spreads over the sizes, lest ids could be chosen for it."""
    by_size = sorted(members, key=lambda each: (each.steps, each.norm or 0, each.peer))
    return by_size[:: max(len(members) // MAX_COMPARED, 1)]


def clip_factor(member: Member) -> float:
    return decode_norm(member.clip) if member.clip else 1.0
