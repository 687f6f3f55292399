"""Shows a model's trained parameters as the one flat fp32 vector that peers share."""

from bisect import bisect_right
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray

from peer.types import Layout


def trained_parameters(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    """Sorted by name. Tied weights appear once."""
    return {name: value for name, value in sorted(model.named_parameters()) if value.requires_grad}


class Parameters:
    def __init__(self, model: torch.nn.Module) -> None:
        named = trained_parameters(model)
        self._tensors = list(named.values())
        self._offsets = [0, *accumulate(tensor.numel() for tensor in self._tensors)]
        self.layout: Layout = tuple((name, tuple(tensor.shape)) for name, tensor in named.items())
        self.size = self._offsets[-1]

    @torch.no_grad()
    def load(self, flat: NDArray[np.float32]) -> None:
        """Copy the vector into the model."""
        if flat.shape != (self.size,):
            raise ValueError(f"expected {self.size} values, got shape {flat.shape}")
        for tensor, offset in zip(self._tensors, self._offsets, strict=False):
            # torch warns of read-only arrays, such as a mapped file, so those are copied a tensor at a time.
            values = np.require(flat[offset : offset + tensor.numel()], np.float32, ["C", "W"])
            tensor.copy_(torch.from_numpy(values).view(tensor.shape))

    def read(self, start: int, stop: int) -> NDArray[np.float32]:
        """A copy of the vector's values from `start` up to `stop`."""
        if not 0 <= start <= stop <= self.size:
            raise ValueError(f"{start}:{stop} is not within the {self.size} values")
        values = np.empty(stop - start, np.float32)
        at = start
        while at < stop:
            index = bisect_right(self._offsets, at) - 1
            offset, end = self._offsets[index], min(stop, self._offsets[index + 1])
            piece = self._tensors[index].detach().reshape(-1)[at - offset : end - offset]
            torch.from_numpy(values[at - start : end - start]).copy_(piece)
            at = end
        return values
