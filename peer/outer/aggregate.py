"""Where the mean is taken: the token-weighted mean of the members' updates, and a verdict on each update.

Each reducer averages its own shard, a chunk at a time, and notes every sender's norm on the way. The
all-reduce adds up those norms, so all participants have the same figures and reach the same verdict. An
update is rejected if it is not finite, or if it is far larger than the other members', allowing for the steps
that each took. A round with only one or two members has little to compare, so their updates are also compared
with those of recent rounds, whose typical size each commit records.
"""

import math
import statistics
from collections.abc import Sequence

import numpy as np

from peer.outer.codecs import Bytes
from peer.outer.encoding import Encoding
from peer.protocol.commit import Commit, Plan, SuspensionReason, UpdateSize, Verdict

HUGE_FACTOR = 10
MAX_GROWTH = 100  # beyond HUGE_FACTOR, over recent rounds
HALVING_ROUNDS = 64  # for the size of recent rounds, while updates stay below it
_MAX_STEPS_RATIO = 5  # A member with fewer steps than this part of ours says little about us.


class Aggregator:
    """For one all-reduce. It may move between threads, but only one may use it at a time."""

    def __init__(self, encoding: Encoding, tokens: Sequence[int]) -> None:
        self.encoding = encoding
        self._shares = [np.float32(count / sum(tokens)) for count in tokens]
        self.squared_norms = [0.0] * len(tokens)  # of each sender's chunks so far

    def mean(self, chunk: int, parts: Sequence[Bytes]) -> bytes:
        """The encoded mean, summed in fp32 in the order given.

        A part that is not finite shows in its sender's norm and stays out of the sum. An honest
        reducer's bytes are therefore always finite, and others can insist on it.

        In a sparse update, a zero is a value that has not been sent yet. The mean over all members is then
        too timid, and the mean over a value's senders too bold, since the others will send their part later.
        The geometric mean of the two learns best (docs/results.md).
        """
        if chunk in self.encoding.buffer_chunks:
            return self._mean_of_buffers(chunk, parts)
        total = np.zeros(self.encoding.count(chunk), np.float32)
        sparse, sent_by = self.encoding.update_codec.sparse, np.zeros_like(total)
        with np.errstate(all="ignore"):
            for sender, (part, share) in enumerate(zip(parts, self._shares, strict=True)):
                values = self.encoding.decode(chunk, part, update=True)
                square = float(np.square(values).sum())
                if math.isfinite(square):
                    total += values * share
                    if sparse:
                        sent_by += (values != 0) * share
                self.squared_norms[sender] += square if math.isfinite(square) else math.inf
            if sparse:
                total /= np.sqrt(np.where(sent_by > 0, sent_by, 1))
        return self.encoding.codec.encode(total)

    def _mean_of_buffers(self, chunk: int, parts: Sequence[Bytes]) -> bytes:
        """The mean of each value over the senders that have it finite. It counts in nobody's norm.

        Summing in fp64 keeps a constant exact. Where no sender's value is finite, as in a mask, one of their
        infinities stands, or else NaN.
        """
        total, weight = np.zeros((2, self.encoding.count(chunk)))
        fallback = np.full(len(total), np.nan, np.float32)
        with np.errstate(all="ignore"):
            for part, share in zip(parts, map(float, self._shares), strict=True):
                values = self.encoding.decode(chunk, part, update=True)
                finite = np.isfinite(values)
                total[finite] += values[finite].astype(np.float64) * share
                weight[finite] += share
                fallback = np.fmin(fallback, values)
            mean = np.where(weight > 0, total / weight, fallback).astype(np.float32)
        return self.encoding.codec_of(chunk).encode(mean)

    @staticmethod
    def verdict(plan: Plan, squared_norms: Sequence[float], parent: Commit) -> Verdict:
        """`squared_norms` are those of the members' whole updates."""
        if rejected := bad_updates(plan, squared_norms, parent):
            return Verdict(rejected)
        return Verdict({}, recent_size(plan, squared_norms, parent))


def bad_updates(plan: Plan, squared_norms: Sequence[float], parent: Commit) -> dict[str, SuspensionReason]:
    norms = _norms(plan, squared_norms)
    recent = _inherited(plan, parent)
    bad: dict[str, SuspensionReason] = {}
    for peer, (steps, norm) in norms.items():
        others = [each for other, each in norms.items() if other != peer and 0 < each[1] < math.inf]
        limit = statistics.median_high([_limit(steps, *each) for each in others] or [math.inf])
        if recent and sum(_MAX_STEPS_RATIO * each[0] >= steps for each in others) < 2:
            least = _limit(steps, recent.steps, 2.0**recent.log2_norm)
            limit = min(max(limit, least), MAX_GROWTH * least)
        if parent.recent:  # An update also holds the remainder of earlier rounds, which a newcomer's lacks.
            limit = max(limit, 2.0 ** (parent.recent.log2_norm + 1))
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
    """The owner may have changed the learning rate, so rounds before its last order don't count."""
    return parent.recent if plan.orders == parent.plan.orders else None


def _limit(steps: int, other_steps: int, other_norm: float) -> float:
    """An update grows at most in proportion to its steps, or to their square while the rate warms up."""
    ratio = max(steps / other_steps, 1)
    return other_norm * ratio * max(HUGE_FACTOR, 2 * ratio)
