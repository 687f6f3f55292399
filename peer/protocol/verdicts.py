"""Which updates are too large or not finite, and so must stay out of the mean.

An update is rejected if it is not finite, or if it is far larger than the other members', allowing for the
steps that each took. A round with only one or two members has little to compare, so their updates are also
compared with those of recent rounds, whose typical size each commit records.

The rule is applied twice. A core peer judges the uploads that it holds before it offers them, so that an edge
peer's bad update costs no retry. At the end of the all-reduce, every participant has the same norms, and
reaches the same `verdict` on all members but volunteers, whose updates must never cost a retry. The
functions are pure.
"""

import math
import statistics
import struct
from collections.abc import Mapping, Sequence

from peer.protocol.commit import Commit, Plan, SuspensionReason, UpdateSize, Verdict

HUGE_FACTOR = 10
MAX_GROWTH = 100  # beyond HUGE_FACTOR, over recent rounds
HALVING_ROUNDS = 64  # for the size of recent rounds, while updates stay below it
MAX_COMPARED = 32  # or up to twice as many. A sample does, since only its median counts.
INFINITE = 0x7F80  # as a `Norm`
_MAX_STEPS_RATIO = 5  # A member with fewer steps than this part of ours says little about us.

Sizes = Mapping[str, tuple[int, float]]  # each update's steps and norm


def encode_norm(squared: float) -> int:
    """The norm as the bits of a bf16, rounded up."""
    if not squared < 1e76:
        return INFINITE
    return (int.from_bytes(struct.pack(">f", math.sqrt(squared))) + 0xFFFF) >> 16


def decode_norm(bits: int) -> float:
    norm: float = struct.unpack(">f", (bits << 16).to_bytes(4))[0]
    return norm


def verdict(plan: Plan, squared_norms: Sequence[float], parent: Commit) -> Verdict:
    """`squared_norms` are those of what each sender sent, which for a bundle is its weighted mean."""
    if rejected := bad_updates(plan, squared_norms, parent):
        return Verdict(rejected)
    return Verdict({}, recent_size(plan, squared_norms, parent))


def bad_updates(plan: Plan, squared_norms: Sequence[float], parent: Commit) -> dict[str, SuspensionReason]:
    sizes = _sizes(plan, squared_norms)
    bad = outliers(
        {peer: size for peer, size in sizes.items() if peer not in plan.points}, parent, plan.orders
    )
    for (sender, group), square in zip(plan.groups.items(), squared_norms, strict=True):
        # No mean is longer than the longest of its parts, so the core peer that made this one is broken.
        longest = max(sizes[member.peer][1] for member in group)
        if not (plan.sends_alone(sender) or math.sqrt(square) <= 2 * longest):
            bad[sender] = "huge" if math.isfinite(square) else "non-finite"
    return bad


def outliers(
    sizes: Sizes, parent: Commit, orders: int, *, partial: bool = False
) -> dict[str, SuspensionReason]:
    """Among updates for the round after `parent`, whose plan cites this many orders.

    If they are only a part of the round's, most of them may be broken, so recent rounds always count.
    """
    recent = inherited_size(parent, orders)
    moved = sorted((size, peer) for peer, size in sizes.items() if 0 < size[1] < math.inf)
    compared = moved[:: max(len(moved) // MAX_COMPARED, 1)]
    bad: dict[str, SuspensionReason] = {}
    for peer, (steps, norm) in sizes.items():
        others = [size for size, other in compared if other != peer]
        limit = statistics.median_high([growth_limit(steps, *each) for each in others] or [math.inf])
        if recent and (partial or sum(_MAX_STEPS_RATIO * each[0] >= steps for each in others) < 2):
            least = growth_limit(steps, recent.steps, 2.0**recent.log2_norm)
            limit = min(max(limit, least), MAX_GROWTH * least)
        if parent.recent:  # An update also holds the remainder of earlier rounds, which a newcomer's lacks.
            limit = max(limit, 2.0 ** (parent.recent.log2_norm + 1))
        if not math.isfinite(norm):
            bad[peer] = "non-finite"
        elif norm > limit:
            bad[peer] = "huge"
    return bad


def recent_size(plan: Plan, squared_norms: Sequence[float], parent: Commit) -> UpdateSize | None:
    """For the commit of a plan whose updates were all accepted. The most trusted members set the measure."""
    sizes, old, measured = [], inherited_size(parent, plan.orders), _sizes(plan, squared_norms)
    trusted = measured.keys() - plan.points.keys() or measured.keys() & plan.proven
    if parent.recent and not trusted:
        return parent.recent
    if moved := [measured[peer] for peer in trusted or measured if measured[peer][1]]:
        most = max(steps for steps, _ in moved)
        norm = statistics.median_low(norm for steps, norm in moved if _MAX_STEPS_RATIO * steps >= most)
        sizes.append(UpdateSize(math.frexp(norm)[1], most))
    if old:
        halves = bool(sizes) and plan.round % HALVING_ROUNDS == 0
        sizes.append(UpdateSize(old.log2_norm - halves, old.steps))
    return max(sizes, default=None)


def _sizes(plan: Plan, squared_norms: Sequence[float]) -> Sizes:
    """The reducers have measured each update that travelled alone, and its holder each of the others."""
    sizes = {}
    for (sender, group), square in zip(plan.groups.items(), squared_norms, strict=True):
        alone = plan.sends_alone(sender)
        for member in group:
            sizes[member.peer] = (
                max(member.steps, 1),
                math.sqrt(square) if alone else decode_norm(member.norm or 0),
            )
    return sizes


def inherited_size(parent: Commit, orders: int) -> UpdateSize | None:
    """The owner may have changed the learning rate, so rounds before its last order don't count."""
    return parent.recent if orders == parent.plan.orders else None


def growth_limit(steps: int, other_steps: int, other_norm: float, factor: float = HUGE_FACTOR) -> float:
    """An update grows at most in proportion to its steps, or to their square while the rate warms up."""
    ratio = max(steps / other_steps, 1)
    return other_norm * ratio * max(factor, 2 * ratio)
