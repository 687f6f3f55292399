"""A digest of a script's first steps, by which peers notice that they repeat each other's work.

It covers what the model is called with, so it also matches a peer that joined later, or computes on other
hardware. Where that says nothing, because the model is never called as a whole, or its inputs are constant or
not tensors, it covers what one step does to the weights. That matches only peers that began together.
A peer's digest never changes once it is known. All of this runs on the script's thread.
"""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import torch

from peer.training.borrowed import BorrowedParameters

STEPS = 4


class WorkDigest:
    def __init__(self, model: torch.nn.Module, parameters: BorrowedParameters) -> None:
        self.value: str | None = None
        self._parameters, self._inputs, self._hooks = parameters, _InputHasher(), ExitStack()
        self._seen: list[bytes] = []  # the inputs of each of the first steps
        self._steps, self._due, self._weights = 0, STEPS, b""
        with suppress(RuntimeError):  # A TorchScript module takes no hooks.
            self._hooks.enter_context(model.register_forward_pre_hook(self._inputs, with_kwargs=True))

    def close(self) -> None:
        self._hooks.close()

    def before_step(self) -> None:
        if self.value is None and self._steps + 1 == self._due and not self._inputs_vary():
            self._weights = self._parameters.digest()

    def after_step(self) -> None:
        self._steps += 1
        if self._steps <= STEPS:
            self._seen.append(self._inputs.take())
        if self.value or self._steps < self._due:
            return
        self.close()
        if self._inputs_vary():
            self.value = hashlib.sha256(b"".join(self._seen)).hexdigest()
        elif self._weights not in (b"", after := self._parameters.digest()) and self._parameters.are_finite():
            self.value = hashlib.sha256(self._weights + after).hexdigest()
        else:  # A warm-up or a gradient scaler has left the weights as they were.
            self._due *= 2

    def _inputs_vary(self) -> bool:
        return self._inputs.readable and len(set(self._seen)) > 1


class _InputHasher:
    """A forward hook. A copy of the model, or its pickle, gets one that does nothing."""

    def __init__(self, readable: bool = True) -> None:
        self.readable, self._hash = readable, hashlib.sha256()

    def __reduce__(self) -> tuple[Any, ...]:
        return _InputHasher, (False,)

    def __call__(self, model: torch.nn.Module, args: object, kwargs: object) -> None:
        if not torch.compiler.is_compiling() and self.readable and torch.is_grad_enabled():
            try:
                for piece in _pieces([args, kwargs]):
                    self._hash.update(piece)
            except (TypeError, RuntimeError):  # Sparse tensors and those inside vmap have no plain bytes.
                self.readable = False

    def take(self) -> bytes:
        """The digest of the inputs since the last call."""
        taken, self._hash = self._hash, hashlib.sha256()
        return taken.digest()


def _pieces(value: object) -> Iterator[bytes]:
    if isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _pieces(each)
    elif isinstance(value, str | int | float | None):
        yield repr(value).encode()
    elif isinstance(value, torch.Tensor) and not (value.is_cuda and torch.cuda.is_current_stream_capturing()):
        yield value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
    else:
        raise TypeError
