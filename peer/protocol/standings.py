"""How a volunteer in a public run earns trust, and loses it.

Its core peer makes a spot check of each of its uploads (outer/spot_check.py). The outcome adds points to the
volunteer's *standing*, or takes some off. With PROVEN_POINTS it is *proven*, and its updates have their full
weight (limits.py). An update that fails its check is refused, and earns no credit. Each commit carries the
standings, so all peers have the same. The functions are pure.
"""

from collections.abc import Mapping, Sequence
from typing import Literal

from peer.protocol.commit import MAX_POINTS, MIN_POINTS, PROVEN_POINTS, Member, Plan, Standing
from peer.protocol.messages import RefusalReason
from peer.types import MAX_MEMBERS

Outcome = Literal["passed", "unclear", "unchecked", "harmful", "copied", "empty", "huge", "non-finite"]

PASSED, UNCLEAR, FAILED = 2, -1, -3  # points. One check is noisy, so none decides alone.
MAX_ABSENT = 256  # unproven volunteers that a commit remembers, beside its members
ABSENT_ROUNDS = 64  # for which it does

CHECK_MACHINE = "If that goes on, try --precision fp32, undo any overclocking, and test this machine's memory"
EXPLANATIONS: dict[RefusalReason, str] = {
    "expired": "its core peer no longer takes an update so old",
    "empty": f"its update changes nothing. {CHECK_MACHINE}",
    "copied": "its update is nearly the same as the run's last step",
    "harmful": f"its update would raise the loss on the run's text. {CHECK_MACHINE}",
    "unclear": "a spot check could not tell that its update helps. That may happen with very few steps",
    "unchecked": "its core peer has only just taken it on, and cannot check an update of an earlier round",
    "probation": "earlier updates of this peer failed their checks. This one passed, and a few more such "
    "will earn its place back",
}


def points_after(points: int, outcome: Outcome) -> int:
    """A peer that has just become proven gets enough points to outlast two failed checks."""
    after = points + {"passed": PASSED, "unclear": UNCLEAR, "unchecked": 0}.get(outcome, FAILED)
    if points < PROVEN_POINTS <= after:
        return PROVEN_POINTS - 2 * FAILED
    return min(max(after, MIN_POINTS), MAX_POINTS)


def refusal(points: int, outcome: Outcome) -> RefusalReason | None:
    """Why an update is not taken from a volunteer that had these points before the check."""
    if outcome == "passed":
        return "probation" if points + PASSED <= 0 else None
    return None if outcome in ("unclear", "unchecked") and points >= PROVEN_POINTS else outcome


def next_standings(
    before: Plan, members: Sequence[Member], points: Mapping[str, int]
) -> tuple[Standing, ...]:
    """`points` are of the volunteers that were checked in this round. Any other member is invited."""
    round, lateness = before.round + 1, {each.peer: each.late for each in members}
    standings = {each.peer: each for each in before.standings if each.peer not in lateness}
    standings |= {peer: Standing(peer, own, round - lateness.get(peer, 0)) for peer, own in points.items()}
    newest = sorted(standings.values(), key=lambda each: (each.peer not in lateness, -each.round, each.peer))
    kept, absent = list[Standing](), list[Standing]()
    for each in newest:
        if each.peer in lateness or each.points >= PROVEN_POINTS:
            kept.append(each)
        elif each.points and round - each.round < ABSENT_ROUNDS:
            absent.append(each)
    return tuple(sorted([*kept, *absent[:MAX_ABSENT]][:MAX_MEMBERS]))
