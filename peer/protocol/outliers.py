"""Which updates to reject. Every participant has the same norms to go by, and so reaches the same verdict.

An update is compared with each other member's, allowing for the steps that the two took. Where too few
members compare with it, recent rounds bound the verdict, so each commit carries their size.
"""

import math
import statistics
from collections.abc import Sequence

from peer.protocol.commit import BenchReason, Commit, Plan, UpdateSize

HUGE_FACTOR = 10
MAX_GROWTH = 100  # beyond HUGE_FACTOR, over recent rounds
HALVING_ROUNDS = 64  # for the size of recent rounds, while updates stay below it
_MAX_STEPS_RATIO = 5  # A member with fewer steps than this part of ours says little about us.


def bad_updates(plan: Plan, squared_norms: Sequence[float], parent: Commit) -> dict[str, BenchReason]:
    norms = _norms(plan, squared_norms)
    recent = _inherited(plan, parent)
    bad: dict[str, BenchReason] = {}
    for peer, (steps, norm) in norms.items():
        others = [each for other, each in norms.items() if other != peer and 0 < each[1] < math.inf]
        limit = statistics.median_high([_limit(steps, *each) for each in others] or [math.inf])
        if recent and sum(_MAX_STEPS_RATIO * each[0] >= steps for each in others) < 2:
            least = _limit(steps, recent.steps, 2.0**recent.log2_norm)
            limit = min(max(limit, least), MAX_GROWTH * least)
        if not math.isfinite(norm):
            bad[peer] = "non-finite"
        elif norm > limit:
            bad[peer] = "huge"
    return bad


def recent_size(plan: Plan, squared_norms: Sequence[float], parent: Commit) -> UpdateSize | None:
    """For the commit of a plan whose updates were all accepted."""
    sizes = []
    if moved := [(steps, norm) for steps, norm in _norms(plan, squared_norms).values() if norm]:
        most = max(steps for steps, _ in moved)
        norm = statistics.median_low(norm for steps, norm in moved if _MAX_STEPS_RATIO * steps >= most)
        sizes.append(UpdateSize(math.frexp(norm)[1], most))
    if old := _inherited(plan, parent):
        halves = bool(sizes) and plan.round % HALVING_ROUNDS == 0
        sizes.append(UpdateSize(old.log2_norm - halves, old.steps))
    return max(sizes, default=None)


def _norms(plan: Plan, squared_norms: Sequence[float]) -> dict[str, tuple[int, float]]:
    pairs = zip(plan.members, squared_norms, strict=True)
    return {member.peer: (max(member.steps, 1), math.sqrt(square)) for member, square in pairs}


def _inherited(plan: Plan, parent: Commit) -> UpdateSize | None:
    """An order may change the learning rate, so the rounds before it say nothing."""
    return parent.recent if plan.orders == parent.plan.orders else None


def _limit(steps: int, other_steps: int, other_norm: float) -> float:
    """An update grows at most in proportion to its steps, or to their square while the rate warms up."""
    ratio = max(steps / other_steps, 1)
    return other_norm * ratio * max(HUGE_FACTOR, 2 * ratio)
