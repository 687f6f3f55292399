"""The outer optimizer, and the weights and momentum that all peers hold bit for bit.

Every peer applies the same commits to the same state, and must get the same bits on any processor. So the
step runs on the CPU with each product and sum rounded separately, and the rates come from integers, square
roots and basic operations, which round alike everywhere. `pow` and `exp` do not. Only the replica's thread
takes the step.

Momentum makes a steady gradient count lr / (1 - momentum) times: its gain. A lone peer's AdamW steps are
already as long as their noise allows, so `auto` gives it a gain of 1. The mean of more peers is less noisy,
and bears more. docs/results.md has the measurements.

To add an outer optimizer, subclass `OuterOptimizer` and enter it in `OUTER_OPTIMIZERS`. CONTRIBUTING.md has
an example.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from peer.config.spec import OuterSpec
from peer.outer.codecs import Floats
from peer.outer.encoding import STATE_CHUNK_VALUES, Encoded, Encoding, leaf, root
from peer.protocol.commit import Commit

MAX_THREADS = 8
TENSORS = ("weights", "momentum")
MAX_MOMENTUM = 0.9  # the paper's
RAMP_ROUNDS = 4  # The first rounds move far, in directions that are soon stale.


class Rates(NamedTuple):
    lr: float
    momentum: float


def state_chunks(values: int) -> list[tuple[str, slice]]:
    """The pieces in which the state is hashed and sent: the weights, then the momentum."""
    starts = range(0, values, STATE_CHUNK_VALUES)
    return [(name, slice(at, min(at + STATE_CHUNK_VALUES, values))) for name in TENSORS for at in starts]


class SharedState:
    """Flat fp32 weights and outer momentum, with a hash of each chunk. Guarded by the replica's lock."""

    def __init__(self, weights: Floats, momentum: Floats, leaves: list[bytes] | None = None) -> None:
        """`leaves` are the chunk hashes, for a caller that has already verified them."""
        self.weights, self.momentum = weights, momentum
        self.tensors = dict(zip(TENSORS, (weights, momentum), strict=True))
        self.leaves = leaves or [
            leaf(self.tensors[name][span].data) for name, span in state_chunks(len(weights))
        ]

    @property
    def hash(self) -> str:
        return root(self.leaves)


class OuterOptimizer(ABC):
    """A step depends only on the state, the commit and its mean, so replaying the log is exact.

    A subclass says what happens to one chunk, with the mean as its gradient. Each product and sum must be a
    numpy call of its own. A fused multiply-add, as torch's SGD uses where the processor has one, rounds once
    instead of twice and so gives other bits.
    """

    def __init__(self, spec: OuterSpec, encoding: Encoding) -> None:
        self._spec, self._encoding = spec, encoding

    @abstractmethod
    def accumulate(self, momentum: Floats, gradient: Floats, rates: Rates) -> None:
        """Takes the gradient into the momentum, in place."""

    @abstractmethod
    def descent(self, momentum: Floats, gradient: Floats, rates: Rates) -> Floats:
        """What is subtracted from the weights, as a new array. `momentum` is what `accumulate` left."""

    def rates(self, commit: Commit) -> Rates:
        return outer_rates(self._spec, commit.round, [member.tokens for member in commit.plan.members])

    def step(self, state: SharedState, mean: Encoded, rates: Rates) -> None:
        """Buffers become their mean, unless it is NaN. A step could make a variance negative."""
        import torch  # Commands that only read a folder should not wait for it to load.

        encoding = self._encoding
        for chunk in encoding.buffer_chunks:
            values = encoding.decode_mean(mean, chunk)
            np.copyto(state.weights[encoding.value_span(chunk)], values, where=~np.isnan(values))

        def step_and_hash(start: int) -> list[bytes]:
            whole = slice(start, start + STATE_CHUNK_VALUES)
            with _denormals_kept(), np.errstate(all="ignore"):
                for chunk in encoding.chunks_in(whole):
                    span, gradient = encoding.value_span(chunk), encoding.decode_mean(mean, chunk)
                    self.accumulate(state.momentum[span], gradient, rates)
                    state.weights[span] -= self.descent(state.momentum[span], gradient, rates)
            return [leaf(tensor[whole].data) for tensor in state.tensors.values()]

        # Training waits for this, so its cores are free.
        with ThreadPoolExecutor(min(torch.get_num_threads(), MAX_THREADS), "outer step") as pool:
            hashes = list(pool.map(step_and_hash, range(0, len(state.weights), STATE_CHUNK_VALUES)))
        state.leaves = [each for of_tensor in zip(*hashes, strict=True) for each in of_tensor]

    def last_change(self, state: SharedState, mean: Encoded, rates: Rates, chunk: int) -> Floats:
        """How `step` has just moved a chunk of the weights. Computing it again saves keeping the old ones."""
        momentum = state.momentum[self._encoding.value_span(chunk)]
        with np.errstate(all="ignore"):
            descent = self.descent(momentum, self._encoding.decode_mean(mean, chunk), rates)
        return np.negative(descent, out=descent)


class Nesterov(OuterOptimizer):
    """m = mu * m + g, then weights -= lr * (g + mu * m)."""

    def accumulate(self, momentum: Floats, gradient: Floats, rates: Rates) -> None:
        momentum *= np.float32(rates.momentum)
        momentum += gradient

    def descent(self, momentum: Floats, gradient: Floats, rates: Rates) -> Floats:
        descent = momentum * np.float32(rates.momentum)
        descent += gradient
        descent *= np.float32(rates.lr)
        return descent


class MergeStep(OuterOptimizer):
    """Takes a merge's gradient, or a half or a quarter of it, and leaves the momentum alone."""

    def rates(self, commit: Commit) -> Rates:
        assert commit.plan.merge is not None
        return Rates(1 / (1 << commit.plan.merge.halvings), 0.0)

    def accumulate(self, momentum: Floats, gradient: Floats, rates: Rates) -> None:
        pass

    def descent(self, momentum: Floats, gradient: Floats, rates: Rates) -> Floats:
        return gradient * np.float32(rates.lr)


OUTER_OPTIMIZERS: dict[str, type[OuterOptimizer]] = {"nesterov": Nesterov}


def build_outer_optimizer(spec: OuterSpec, encoding: Encoding) -> OuterOptimizer:
    return OUTER_OPTIMIZERS[spec.optimizer](spec, encoding)


@contextmanager
def _denormals_kept() -> Iterator[None]:
    """torch.set_flush_denormal changes the bits of numpy's products too, and threads inherit it."""
    import torch

    with np.errstate(all="ignore"):
        was_flushing = not (np.array([1e-30], np.float32) * np.float32(1e-10)).view(np.uint32)[0]
    torch.set_flush_denormal(False)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)


def effective_peers(tokens: Sequence[int]) -> float:
    """How many equal peers would give a mean as noisy. One large peer among tiny ones is nearly alone."""
    return sum(tokens) ** 2 / sum(count**2 for count in tokens)


def outer_rates(outer: OuterSpec, round: int, tokens: Sequence[int]) -> Rates:
    """A number in the spec is used as given. An `auto` beside it then keeps the gain, as far as it can."""
    peers = effective_peers(tokens)
    gain = (2 * peers + 1) / 3
    if outer.is_sparse:  # Its mean has a gain of its own, of up to this root.
        gain = max(min(gain, 1 / (1 - MAX_MOMENTUM)) / math.sqrt(peers), 1.0)
    gain = min(gain, 1 + round / RAMP_ROUNDS)
    lr, momentum = outer.lr, outer.momentum
    if lr == "auto":
        lr = 1.0 if momentum == "auto" else min(gain * (1 - momentum), 1.0)
    if momentum == "auto":
        momentum = min(max(1 - lr / gain, 0.0), MAX_MOMENTUM)
    return Rates(lr, momentum)
