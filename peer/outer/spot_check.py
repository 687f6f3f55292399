"""Tells from the numbers of a volunteer's update whether it would help the model.

A small step along an update lowers the loss if the update points along the loss's gradient. So a core peer
takes one gradient in each round, at the shared weights and on a little validation text, and compares every
upload with that. In a large model it compares a secret sample of the values. An upload then costs one
decoding, and no pass through the model.

This shows only the first-order effect of an update, and proves no work. docs/security.md says what gets past
it. Everything here is pure, and may run on any thread.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from peer.outer.codecs import Floats, Indices
from peer.outer.encoding import Encoding
from peer.protocol.standings import Outcome

MAX_SAMPLE = 2**21  # values
BLOCK = 256  # of those
SIGNIFICANT = 2  # standard deviations from what noise would give
STRUCTURED = 5  # the same, for the blocks' squares
COPIED = 0.97  # of an update's norm, that lies along the last mean and the momentum
MAX_PEAK = 200  # times the root mean square of the values that are not zero
# Of the typical cosine, below zero. Another text pulls against ours a little.
HARMFUL, HARMFUL_ON_OTHER_TEXT = 0.5, 0.75


class Evidence(NamedTuple):
    cosine: float  # with the gradient
    agreement: float  # their product, in standard deviations of that of an update with random signs
    structure: float  # the same for each block's product, squared. Another text's update shows in this.
    copied: float
    peak: float


@dataclass(frozen=True)
class Reference:
    """What the uploads that were trained from one commit are compared with."""

    commit: str
    corpus: str  # of the gradient's text
    places: Indices  # of the sample, in order
    gradient: Floats
    known: Sequence[Floats]  # what any peer could copy: the last mean, and the outer momentum

    def examine(self, encoding: Encoding, decode: Callable[[int], Floats]) -> Evidence:
        """`decode` gives a chunk of the update, which must be finite."""
        peak, square, count = 0.0, 0.0, 0

        def measured(chunk: int) -> Floats:
            nonlocal peak, square, count
            values = decode(chunk)
            peak = max(peak, float(np.abs(values).max()))
            square, count = square + float(np.square(values).sum()), count + int(np.count_nonzero(values))
            return values

        update = sample_of(encoding, measured, self.places).astype(np.float64)
        products, starts = update * self.gradient, np.arange(0, len(update), BLOCK)
        sums, variances = np.add.reduceat(products, starts), np.add.reduceat(np.square(products), starts)
        squares = np.square(sums[variances > 0]) / variances[variances > 0]
        norm, known = _norm(update), np.array(self.known, np.float64).reshape(-1, len(update))
        along = np.linalg.lstsq(known @ known.T, known @ update)[0] @ known
        return Evidence(
            cosine=_ratio(sums.sum(), norm * _norm(self.gradient.astype(np.float64))),
            agreement=_ratio(sums.sum(), math.sqrt(variances.sum())),
            structure=_ratio((squares - 1).sum(), math.sqrt(2 * len(squares))),
            copied=_ratio(_norm(along), norm),
            peak=_ratio(peak, math.sqrt(square / max(count, 1))),
        )


def outcome_of(evidence: Evidence, typical_cosine: float | None, *, same_text: bool) -> Outcome:
    """`typical_cosine` is that of trusted peers' updates on the gradient's text, if any is known."""
    if evidence.peak > MAX_PEAK:
        return "huge"
    if evidence.copied > COPIED:
        return "copied"
    if typical_cosine is None:
        harmful_below = 0.0 if same_text else -1.0
    else:
        harmful_below = -typical_cosine * (HARMFUL if same_text else HARMFUL_ON_OTHER_TEXT)
    if evidence.agreement < -SIGNIFICANT and evidence.cosine < harmful_below:
        return "harmful"
    has_learnt = evidence.agreement > SIGNIFICANT or (not same_text and evidence.structure > STRUCTURED)
    return "passed" if has_learnt else "unclear"


def choose_places(values: int, random: np.random.Generator) -> Indices:
    """All of them, or one from each stretch."""
    stride = -(-values // MAX_SAMPLE)
    starts = np.arange(0, values, stride)
    starts += random.integers(stride, size=len(starts))
    return starts.clip(max=values - 1)


def sample_of(encoding: Encoding, decode: Callable[[int], Floats], places: Indices) -> Floats:
    sample = np.empty(len(places), np.float32)
    for chunk in range(encoding.buffer_chunks.start):
        span = encoding.value_span(chunk)
        part = slice(*np.searchsorted(places, (span.start, span.stop)))
        sample[part] = decode(chunk)[places[part] - span.start]
    return sample


def _norm(values: np.ndarray) -> float:
    return math.sqrt(np.square(values).sum())


def _ratio(amount: float, unit: float) -> float:
    return float(amount / unit) if unit else 0.0
