"""Where the mean is taken: the weighted mean of the members' updates, a chunk at a time.

Among the readers of one corpus, an update is weighed by its tokens. It also grows with its steps, so a peer
with a tenth of the steps has a hundredth of the influence. That suits one corpus, where a short update is
mostly noise, but a slow peer's own text would never be learnt. So between corpora, updates are also divided
by their steps, as in FedNova (arXiv 2007.07481). A corpus's influence is then in proportion to its tokens.

Each reducer averages its own shard with an `Aggregator`, and notes every sender's norm on the way, from which
protocol/verdicts.py judges the updates. A core peer that holds its edge peers' updates sends them as one
*bundle*, so its traffic in the all-reduce does not grow with their number.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from peer.errors import PeerFault
from peer.outer.codecs import CODECS, Bytes, Codec, Floats
from peer.outer.encoding import Encoding
from peer.protocol.commit import Member, Plan
from peer.protocol.limits import clip_factor

_UPDATES, _SUM = b"u", b"s"  # the first byte of a bundle's chunk


def member_weights(members: Sequence[Member]) -> dict[str, float]:
    """In tokens, which they equal on one corpus. No corpus counts for more than all the round's tokens.

    An unproven volunteer has its weight from the plan.
    """
    tokens, token_steps = Counter[str](), Counter[str]()
    for each in members:
        if each.weight is None:
            tokens[each.corpus] += each.tokens
            token_steps[each.corpus] += each.tokens * max(each.steps, 1)
    usual_steps = token_steps.total() / max(tokens.total(), 1)
    factors = {
        corpus: min(usual_steps / (token_steps[corpus] / count), tokens.total() / count)
        for corpus, count in tokens.items()
    }
    return {each.peer: each.weight or each.tokens * factors[each.corpus] for each in members}


class Aggregator:
    """For one all-reduce. It may move between threads, but only one may use `mean` at a time."""

    def __init__(self, encoding: Encoding, weights: Sequence[float], scale: float = 1.0) -> None:
        """`weights` are each sender's, in any unit. The parameters' mean is multiplied by `scale`."""
        self.encoding = encoding
        self._shares, self._scale = _shares_of(weights), np.float32(scale)
        self.bundles: dict[int, BundleCodec] = {}  # by sender, for those that bring others' updates
        self.clips = [np.float32(1)] * len(weights)  # the factor on each update that travels alone
        self.squared_norms = [0.0] * len(weights)  # of each sender's chunks so far

    @classmethod
    def for_plan(cls, encoding: Encoding, plan: Plan) -> Self:
        by_peer = member_weights(plan.members)
        weights = [[by_peer[member.peer] for member in group] for group in plan.groups.values()]
        scale = sum(by_peer.values()) / sum(member.counted_tokens for member in plan.members)
        aggregator = cls(encoding, list(map(sum, weights)), scale)
        for at, (sender, group) in enumerate(plan.groups.items()):
            if plan.sends_alone(sender):
                aggregator.clips[at] = np.float32(clip_factor(group[0]))
            else:
                aggregator.bundles[at] = BundleCodec(encoding, weights[at], list(map(clip_factor, group)))
        return aggregator

    def check(self, sender: int, chunk: int, part: Bytes) -> None:
        """Raises whatever PeerFault `mean` would for this part, in less time."""
        if bundle := self.bundles.get(sender):
            bundle.check(chunk, part)
        else:
            self.encoding.check_update(chunk, part)

    def mean(self, chunk: int, parts: Sequence[Bytes]) -> bytes:
        """The encoded mean, summed in fp32 in the order given.

        A part that is not finite shows in its sender's norm and stays out of the sum. An honest
        reducer's bytes are therefore always finite, and others can insist on it.

        In a sparse update, a zero is a value that has not been sent yet. The mean over all members is then
        too timid, and the mean over a value's senders too bold, since the others will send their part later.
        The geometric mean of the two learns best (docs/results.md).
        """
        decoded = (self._decode(sender, chunk, part) for sender, part in enumerate(parts))
        if chunk in self.encoding.buffer_chunks:
            mean = _mean_of_buffers([values for values, _ in decoded], self._shares)
            return self.encoding.codec_of(chunk).encode(mean)
        total = np.zeros(self.encoding.count(chunk), np.float32)
        sparse, sent_by = self.encoding.update_codec.sparse, np.zeros_like(total)
        with np.errstate(all="ignore"):
            for sender, ((values, sent), share) in enumerate(zip(decoded, self._shares, strict=True)):
                square = squared_norm(values)
                if math.isfinite(square):
                    total += values * (share * self.clips[sender])
                    if sparse:
                        sent_by += (values != 0 if sent is None else sent) * share
                self.squared_norms[sender] += square
            if sparse:
                total /= np.sqrt(np.where(sent_by > 0, sent_by, 1))
            if self._scale != 1:
                total *= self._scale
        return self.encoding.codec.encode(total)

    def _decode(self, sender: int, chunk: int, part: Bytes) -> tuple[Floats, Floats | None]:
        if bundle := self.bundles.get(sender):
            return bundle.decode(chunk, part)
        return self.encoding.decode(chunk, part, update=True), None


class BundleCodec:
    """Encodes one chunk of several members' updates, in whichever of two forms is shorter.

    The first has the updates as they are, which suits a few small ones. The second has their weighted mean at
    8 bits or more and, if they are sparse, a byte for each value that says what share of them sent it.
    """

    def __init__(self, encoding: Encoding, weights: Sequence[float], clips: Sequence[float] = ()) -> None:
        """`clips` scale the updates, but not their shares, by which a sparse mean is divided."""
        self._encoding, self._shares = encoding, _shares_of(weights)
        self._clips = np.array(clips or [1] * len(weights), np.float32)

    def encode(self, chunk: int, updates: Sequence[Bytes], *, exact: bool = False) -> bytes:
        """`exact` is for a chunk that its sender reduces itself, whose length does not matter."""
        if exact or sum(4 + len(each) for each in updates) <= self.sum_size(chunk):
            return b"".join(
                [_UPDATES, *(piece for each in updates for piece in (len(each).to_bytes(4), each))]
            )
        mean, sent = self._average(chunk, updates)
        data = _SUM + self._sum_codec(chunk).encode(mean)
        if sent is None:
            return data
        roots = np.rint(255 * np.sqrt(sent)).clip(sent > 0, 255)  # The mean is divided by the root.
        return data + bytes(roots.astype(np.uint8))

    def decode(self, chunk: int, data: Bytes) -> tuple[Floats, Floats | None]:
        """The weighted mean and, if the updates are sparse, the share of the weight behind each value."""
        if data[:1] == _UPDATES:
            return self._average(chunk, self._updates_in(data))
        codec, count, body = self._sum_codec(chunk), self._encoding.count(chunk), memoryview(data)[1:]
        mean, roots = codec.decode(body[: codec.size(count)], count), body[codec.size(count) :]
        return mean, np.square(np.frombuffer(roots, np.uint8) / np.float32(255)) if roots else None

    def check(self, chunk: int, data: Bytes) -> None:
        if data[:1] == _UPDATES:
            for update in self._updates_in(data):
                self._encoding.check_update(chunk, update)
        elif data[:1] != _SUM or len(data) != 1 + self.sum_size(chunk):
            raise PeerFault("sent a malformed bundle")

    def sum_size(self, chunk: int) -> int:
        count = self._encoding.count(chunk)
        return self._sum_codec(chunk).size(count) + count * self._encoding.codec_of(chunk, update=True).sparse

    def _sum_codec(self, chunk: int) -> Codec:
        own, least = self._encoding.codec_of(chunk, update=True), CODECS["int8"]
        return least if own.sparse or own.size(1024) < least.size(1024) else own

    def _updates_in(self, data: Bytes) -> list[Bytes]:
        updates, rest = list[Bytes](), memoryview(data)[1:]
        while len(rest) >= 4 and len(updates) < len(self._shares):
            end = 4 + int.from_bytes(rest[:4])
            updates.append(rest[4:end])
            rest = rest[end:]
        if rest or len(updates) < len(self._shares):
            raise PeerFault("sent a malformed bundle")
        return updates

    def _average(self, chunk: int, updates: Iterable[Bytes]) -> tuple[Floats, Floats | None]:
        encoding = self._encoding
        if chunk in encoding.buffer_chunks:
            return _mean_of_buffers([encoding.decode(chunk, each) for each in updates], self._shares), None
        total = np.zeros(encoding.count(chunk), np.float32)
        sent = np.zeros_like(total) if encoding.update_codec.sparse else None
        with np.errstate(all="ignore"):
            for update, share, clip in zip(updates, self._shares, self._clips, strict=True):
                places, values = encoding.decode_sent(chunk, update)
                total[places] += values * (share * clip)
                if sent is not None:
                    sent[places] += (values != 0) * share
        return total, sent


def squared_norm(values: Floats) -> float:
    """Infinite if any value is not finite."""
    with np.errstate(all="ignore"):
        square = float(np.square(values).sum())
    return square if math.isfinite(square) else math.inf


def _shares_of(weights: Sequence[float]) -> list[np.float32]:
    total = sum(weights)
    return [np.float32(weight / total) for weight in weights]


def _mean_of_buffers(parts: Sequence[Floats], shares: Sequence[np.float32]) -> Floats:
    """The mean of each value over the senders that have it finite. It counts in nobody's norm.

    Summing in fp64 keeps a constant exact. Where no sender's value is finite, as in a mask, one of their
    infinities stands, or else NaN.
    """
    total, weight = np.zeros((2, len(parts[0])))
    fallback = np.full(len(total), np.nan, np.float32)
    with np.errstate(all="ignore"):
        for values, share in zip(parts, map(float, shares), strict=True):
            finite = np.isfinite(values)
            total[finite] += values[finite].astype(np.float64) * share
            weight[finite] += share
            fallback = np.fmin(fallback, values)
        return np.where(weight > 0, total / weight, fallback).astype(np.float32)
