"""The buffers that a script's peers share, such as BatchNorm's statistics, as one flat fp32 vector.

A run's spec names them, and they follow the parameters in its state. Scripts replace and resize buffers
freely, so each is looked up anew on every use. NaN stands for "no value" in both directions: a buffer that
has gone or changed its shape is read as NaN, which the mean leaves out, and a NaN is never loaded.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from peer.types import Layout


def persistent_buffers(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The dense ones in the model's `state_dict`."""
    stored, buffers = model.state_dict().keys(), model.named_buffers()
    return {name: each for name, each in buffers if name in stored and each.layout is torch.strided}


def shareable_buffers(model: torch.nn.Module) -> dict[str, tuple[int, ...]]:
    """The shapes of those that a new run shares. Integers and 8-bit floats are counts or codes."""
    return {
        name: tuple(each.shape)
        for name, each in persistent_buffers(model).items()
        if each.is_floating_point() and each.itemsize > 1 and _has_values(each)
    }


def _has_values(buffer: torch.Tensor) -> bool:
    return not (torch.nn.parameter.is_lazy(buffer) or buffer.is_meta) and buffer.numel() > 0


class SharedBuffers:
    def __init__(self, model: torch.nn.Module, layout: Layout) -> None:
        self._model, self.layout = model, layout
        self.size = sum(math.prod(shape) for _, shape in layout)

    def read(self, shared: NDArray[np.float32] | None = None) -> NDArray[np.float32]:
        """A value that is still `shared`'s, but for a 16-bit buffer's rounding, is given as `shared`'s."""
        flat = np.full(self.size, np.nan, np.float32)
        for buffer, span in self._spans():
            own = buffer.detach().cpu().reshape(-1)
            values = own.float()
            if shared is not None:
                before = torch.tensor(shared[span])
                values = torch.where(own == before.to(own.dtype), before, values)
            flat[span] = values.numpy()
        return flat

    def load(self, flat: NDArray[np.float32]) -> None:
        """Only values that differ in fp32 are written, so a constant in fp64 keeps all its digits."""
        for buffer, span in self._spans():
            own, new = buffer.detach().cpu(), torch.tensor(flat[span]).view(buffer.shape)
            kept = new.isnan() | (own.float() == new) | (own == new.to(own.dtype))
            if not kept.all():
                merged = torch.where(kept, own, new.to(own.dtype))
                if 0 in buffer.stride():  # An expanded tensor cannot be written to.
                    buffer.data = merged.to(buffer.device)
                else:
                    buffer.detach().copy_(merged)

    def _spans(self) -> Iterator[tuple[torch.Tensor, slice]]:
        named, stop = dict(self._model.named_buffers()) if self.layout else {}, 0
        for name, shape in self.layout:
            span = slice(stop, stop := stop + math.prod(shape))
            if name in named and named[name].shape == shape:
                yield named[name], span
