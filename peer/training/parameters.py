"""Shows a model's trained parameters as the one flat fp32 vector that peers share."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray

from peer.types import Layout


def trained_parameters(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    """Sorted by name. Tied weights appear once."""
    return {name: value for name, value in sorted(model.named_parameters()) if value.requires_grad}


def layout_of(model: torch.nn.Module) -> Layout:
    return tuple((name, tuple(tensor.shape)) for name, tensor in trained_parameters(model).items())


class Parameters:
    """The model must already be on its device."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.layout = layout_of(model)
        self._offsets = [0, *accumulate(math.prod(shape) for _, shape in self.layout)]
        self.size = self._offsets[-1]
        self._bind(list(trained_parameters(model).values()))

    def _bind(self, tensors: list[torch.nn.Parameter]) -> None:
        for tensor in tensors:
            tensor.data = tensor.data.contiguous()
        self._tensors, self._values = tensors, [tensor.detach().view(-1) for tensor in tensors]

    def load(self, flat: NDArray[np.float32]) -> None:
        """Copy the vector into the model."""
        self._copy(flat, self._values)

    def copy_of(self, flat: NDArray[np.float32]) -> list[torch.Tensor]:
        """The vector on the model's device. Between steps it fits in the room of the gradients."""
        copies = [torch.empty_like(values) for values in self._values]
        self._copy(flat, copies)
        return copies

    @contextmanager
    def replaced_by(self, copies: list[torch.Tensor]) -> Iterator[None]:
        """The model computes with `copies` meanwhile. `read`, on any thread, still gives its own weights."""
        try:
            self._point_at(copies)
            yield
        finally:
            self._point_at(self._values)

    def _point_at(self, storage: list[torch.Tensor]) -> None:
        for tensor, values in zip(self._tensors, storage, strict=True):
            tensor.data = values.view(tensor.shape)

    def _copy(self, flat: NDArray[np.float32], targets: list[torch.Tensor]) -> None:
        if flat.shape != (self.size,):
            raise ValueError(f"expected {self.size} values, got shape {flat.shape}")
        for index, target in enumerate(targets):
            target.copy_(self._piece(flat, index))

    def _piece(self, flat: NDArray[np.float32], index: int) -> torch.Tensor:
        # torch warns of read-only arrays, such as a mapped file, so those are copied a tensor at a time.
        start, stop = self._offsets[index : index + 2]
        return torch.from_numpy(np.require(flat[start:stop], np.float32, ["C", "W"]))

    def reader(self) -> Callable[[int, int], NDArray[np.float32]]:
        """`read` for another thread. MPS is not safe to use from two, so there it reads from a copy."""
        if self._values[0].device.type != "mps":
            return self.read
        copy = self.read(0, self._offsets[-1])
        return lambda start, stop: copy[start:stop]

    def read(self, start: int, stop: int) -> NDArray[np.float32]:
        """A copy of the vector's values from `start` up to `stop`."""
        if not 0 <= start <= stop <= self.size:
            raise ValueError(f"{start}:{stop} is not within the {self.size} values")
        values = np.empty(stop - start, np.float32)
        at = start
        while at < stop:
            index = bisect_right(self._offsets, at) - 1
            offset, end = self._offsets[index], min(stop, self._offsets[index + 1])
            piece = self._values[index][at - offset : end - offset]
            torch.from_numpy(values[at - start : end - start]).copy_(piece)
            at = end
        return values
