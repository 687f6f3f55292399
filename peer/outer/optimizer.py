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
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from peer.config.spec import OuterSpec
from peer.outer.codecs import Floats
from peer.outer.encoding import STATE_CHUNK_VALUES, Encoded, Encoding, leaf, root
from peer.protocol.commit import Plan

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

    def chunk_at(self, start: int) -> tuple[Floats, Floats]:
        span = slice(start, start + STATE_CHUNK_VALUES)
        return self.weights[span], self.momentum[span]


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

    def rates(self, plan: Plan) -> Rates:
        return outer_rates(self._spec, plan.round, [member.counted_tokens for member in plan.members])

    def step(
        self, state: SharedState, mean: Encoded, rates: Rates, hashed: Mapping[int, list[bytes]] | None = None
    ) -> None:
        """`hashed` has what `hashes_after` gave for some of the state's chunks, by where they start.

        Buffers become their mean, unless it is NaN. A step could make a variance negative.
        """
        import torch  # Commands that only read a folder should not wait for it to load.

        encoding = self._encoding
        for chunk in encoding.buffer_chunks:
            values = encoding.decode_mean(mean, chunk)
            np.copyto(state.weights[encoding.value_span(chunk)], values, where=~np.isnan(values))

        def step_and_hash(starts: range) -> dict[int, list[bytes]]:
            hashes = {}
            with _denormals_kept():
                for start in starts:
                    tensors = state.chunk_at(start)
                    self._step_chunk(*tensors, start, mean, rates)
                    hashes[start] = (hashed or {}).get(start) or [leaf(each.data) for each in tensors]
            return hashes

        starts, threads = (
            range(0, len(state.weights), STATE_CHUNK_VALUES),
            min(torch.get_num_threads(), MAX_THREADS),
        )
        with ThreadPoolExecutor(threads, "outer step") as pool:
            hashes = ChainMap(*pool.map(step_and_hash, (starts[at::threads] for at in range(threads))))
        state.leaves = [hashes[start][tensor] for tensor in range(len(TENSORS)) for start in starts]

    def hashes_after(self, state: SharedState, start: int, mean: Encoded, rates: Rates) -> list[bytes]:
        """Those that the step will give the state's chunk which starts there. It must hold no buffers."""
        copies = [each.copy() for each in state.chunk_at(start)]
        with _denormals_kept():
            self._step_chunk(copies[0], copies[1], start, mean, rates)
        return [leaf(each.data) for each in copies]

    def _step_chunk(self, weights: Floats, momentum: Floats, start: int, mean: Encoded, rates: Rates) -> None:
        for chunk in self._encoding.chunks_in(slice(start, start + STATE_CHUNK_VALUES)):
            gradient, at = (
                self._encoding.decode_mean(mean, chunk),
                self._encoding.value_span(chunk).start - start,
            )
            span = slice(at, at + len(gradient))
            self.accumulate(momentum[span], gradient, rates)
            weights[span] -= self.descent(momentum[span], gradient, rates)

    def last_descent(self, state: SharedState, mean: Encoded, rates: Rates, chunk: int) -> Floats:
        """What `step` has just taken off a chunk of the weights. Computing it again saves keeping the old."""
        momentum = state.momentum[self._encoding.value_span(chunk)]
        with np.errstate(all="ignore"):
            return self.descent(momentum, self._encoding.decode_mean(mean, chunk), rates)


class EarlyHashes:
    """Hashes the next state while its mean is still arriving, which leaves only the arithmetic for the step.

    It works on copies of single chunks, so an attempt that fails has changed nothing. If the step then gives
    other bits, as on a broken machine, the next round's hash shows it, and no checkpoint of them loads.
    """

    def __init__(
        self, optimizer: OuterOptimizer, encoding: Encoding, state: SharedState, plan: Plan, mean: Encoded
    ) -> None:
        self.hashed: dict[int, list[bytes]] = {}
        self.missing = encoding.chunks  # of the mean, as its receiver counts them
        self._optimizer, self._encoding, self._added = optimizer, encoding, set[int]()
        self._state, self._plan, self._mean, self._rates = state, plan, mean, optimizer.rates(plan)

    def is_of(self, state: SharedState, plan: Plan, mean: Encoded) -> bool:
        return state is self._state and mean is self._mean and plan == self._plan

    def add(self, chunk: int) -> None:
        """This chunk of the mean has arrived."""
        encoding = self._encoding
        self._added.add(chunk)
        start = encoding.value_span(chunk).start // STATE_CHUNK_VALUES * STATE_CHUNK_VALUES
        whole = slice(start, start + STATE_CHUNK_VALUES)
        if whole.stop <= encoding.parameters and self._added.issuperset(encoding.chunks_in(whole)):
            self.hashed[start] = self._optimizer.hashes_after(self._state, start, self._mean, self._rates)


class Nesterov(OuterOptimizer):
    """m = mu * m + g, then weights -= lr * (g + mu * m)."""

    def accumulate(self, momentum: Floats, gradient: Floats, rates: Rates) -> None:
        momentum *= np.float32(rates.momentum)
        momentum += gradient

    def descent(self, momentum: Floats, gradient: Floats, rates: Rates) -> Floats:
        descent = momentum * np.float32(rates.momentum)
        descent += gradient
        if rates.lr != 1:
            descent *= np.float32(rates.lr)
        return descent


class MergeStep(OuterOptimizer):
    """Takes a merge's gradient, or a half or a quarter of it, and leaves the momentum alone."""

    def rates(self, plan: Plan) -> Rates:
        assert plan.merge is not None
        return Rates(1 / (1 << plan.merge.halvings), 0.0)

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
