"""A model's trained parameters, seen as the one flat fp32 vector that peers share.

Everything outside the inner loop knows the model only as this vector: the tensors that require a gradient,
sorted by name, flattened and joined. All peers must agree on that order. `DiLoCoWorker` (runtime/diloco.py)
rebases the model on the shared weights when a round begins, and reads the model's back, a span at a time,
when it ends. All of this happens on the training thread, between steps.

`FlatParameters` is for a model that we built, whose tensors stay where they are. `ScriptParameters` is for a
model that a user's script owns and may change at any time. Its vector goes on with the `SharedBuffers`. The
library imports this module, so it must not load transformers.
"""

import hashlib
import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray

from peer.errors import BadInput
from peer.inner.sharding import is_sharded, whole
from peer.types import Layout

Reader = Callable[[int, int], torch.Tensor]  # the vector's values from start up to stop, not to be written to
Shifts = Iterable[tuple[slice, NDArray[np.float32]]]  # what to add to each span of the vector


class FlatParameters:
    """Copies between a model's trained parameters and a flat vector, with which they share no memory.

    The model must already be on its device.
    """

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

    def load_remainder(self, local: NDArray[np.float32]) -> None:
        """Begin a round from these local weights. The model holds the shared ones so far."""
        self.load(local)

    def rebase(self, shared: NDArray[np.float32], shifts: Shifts) -> None:
        """Begin a round from the local weights plus `shifts`. `shared` are the new shared weights."""
        for span, shift in shifts:
            for values, part in self._overlaps(span.start, span.stop):
                values.add_(torch.from_numpy(shift[part]).to(values.device))

    def vector(self, shifts: Shifts = ()) -> NDArray[np.float32]:
        """A copy of the local weights, plus any shifts."""
        flat = self._gathered()
        for span, shift in shifts:
            flat[span] += shift
        return flat

    def _gathered(self) -> NDArray[np.float32]:
        return self.read(0, self.size)

    def copy_of(self, flat: NDArray[np.float32]) -> list[torch.Tensor]:
        """The vector on the model's device, for `replaced_by`. Between steps it fits where gradients were."""
        copies = [torch.empty_like(values) for values in self._values]
        self._copy(flat, copies)
        return copies

    @contextmanager
    def replaced_by(self, copies: list[torch.Tensor]) -> Iterator[None]:
        """The model computes with `copies` meanwhile. Its own weights are set aside, and not overwritten."""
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

    def reader(self) -> Reader:
        """Reads spans of the local weights in fp32, on their device. It is valid until they next change."""

        def read(start: int, stop: int) -> torch.Tensor:
            parts = [values.float() for values, _ in self._overlaps(start, stop)]
            return parts[0] if len(parts) == 1 else torch.cat([each.to(parts[0].device) for each in parts])

        return read

    def read(self, start: int, stop: int) -> NDArray[np.float32]:
        """A copy of the model's values from `start` up to `stop`."""
        if not 0 <= start <= stop <= self.size:
            raise ValueError(f"{start}:{stop} is not within the {self.size} values")
        flat = np.empty(stop - start, np.float32)
        for values, part in self._overlaps(start, stop):
            torch.from_numpy(flat[part]).copy_(values)
        return flat

    def _overlaps(self, start: int, stop: int) -> Iterator[tuple[torch.Tensor, slice]]:
        """Each tensor's values in a span of the vector, and where they lie in that span."""
        at = start
        while at < stop:
            index = bisect_right(self._offsets, at) - 1
            offset, end = self._offsets[index], min(stop, self._offsets[index + 1])
            yield self._values[index][at - offset : end - offset], slice(at - start, end - start)
            at = end


def trained_parameters(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    """Sorted by name. Tied weights appear once."""
    return {name: value for name, value in sorted(model.named_parameters()) if value.requires_grad}


def layout_of(model: torch.nn.Module) -> Layout:
    return tuple((name, tuple(tensor.shape)) for name, tensor in trained_parameters(model).items())


# A script's model


class ScriptParameters(FlatParameters):
    """The parameters of a script's model that required a gradient at the start.

    The script may move or replace them, so each is looked up anew whenever we read or write them. What peers
    could not share raises BadInput. In `load` and the readers, the vector goes on with the buffers that the
    run shares.

    A script is promised the shared weights when a round begins, and its tensors may have only 16 bits. So its
    local weights are the model's plus a remainder, which is kept aside in fp32. `return_remainder` moves that
    into the model, as far as it fits.
    """

    def __init__(self, model: torch.nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._model, self._optimizers = model, optimizers
        self._remainder: NDArray[np.float32] | None = None
        self._remainder_is_due = False
        for name, each in model.named_parameters():
            self._check_shareable(name, each)
        if not any(each.numel() for each in trained_parameters(model).values()):
            raise BadInput("no parameter of the model requires a gradient, so there is nothing to share")
        super().__init__(model)
        self._check_optimizers()
        self.share_buffers(())

    def _check_shareable(self, name: str, parameter: torch.nn.Parameter) -> None:
        if torch.nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise BadInput(f"{name} has no values yet. Load the model, or run one batch through it first")
        if is_sharded(parameter):
            raise BadInput(f"{name} is sharded, and there is only one rank. Leave the model whole")
        if parameter.requires_grad and (parameter.is_complex() or parameter.layout is not torch.strided):
            raise BadInput(f"{name} is complex or sparse. DiLoCo can share only dense, real parameters")

    def share_buffers(self, layout: Layout) -> None:
        """Append these buffers to the vector. A peer learns which they are from the run's spec."""
        self.buffers = SharedBuffers(self._model, layout)
        self._loaded_buffers: NDArray[np.float32] | None = None
        self._local_buffers: NDArray[np.float32] | None = None  # from before the round, until its first step
        self.size = self._offsets[-1] + self.buffers.size

    def frozen_digest(self) -> str | None:
        """Frozen parameters are never sent, so peers compare this digest to show that they have the same."""
        shared, digest, any_frozen = dict(self.layout), hashlib.sha256(), False
        for name, each in sorted(self._model.named_parameters()):
            if name not in shared:
                values = whole(each).cpu()
                values = values.float() if values.is_floating_point() else values
                digest.update(f"{name}{tuple(each.shape)}".encode())
                digest.update(values.contiguous().reshape(-1).view(torch.uint8).numpy().data)
                any_frozen = True
        return digest.hexdigest() if any_frozen else None

    def digest(self) -> bytes:
        """A digest of the trained parameters' present values."""
        self._look_up()
        digest = hashlib.sha256()
        for values in self._values:
            digest.update(values.cpu().contiguous().view(torch.uint8).numpy().data)
        return digest.digest()

    def load(self, flat: NDArray[np.float32]) -> None:
        self._look_up()
        self._check_optimizers()
        for index, tensor in enumerate(self._tensors):
            tensor.detach().copy_(self._piece(flat, index).view(tensor.shape))
            if not tensor.is_contiguous():
                self._lay_out_state(tensor)
        self._loaded_buffers = flat[self._offsets[-1] :].copy()
        self.buffers.load(self._loaded_buffers)
        self._remainder, self._remainder_is_due, self._local_buffers = None, False, None
        if self._is_rounded():  # What is lost would pass for progress, and undo every small outer step.
            self._set_aside(flat)

    def load_remainder(self, local: NDArray[np.float32]) -> None:
        self._set_aside(local)
        self._remainder_is_due, self._local_buffers = True, local[self._offsets[-1] :].copy()

    def rebase(self, shared: NDArray[np.float32], shifts: Shifts) -> None:
        local = self.vector(shifts)
        self.load(shared)
        self.load_remainder(local)

    @contextmanager
    def holding(self, flat: NDArray[np.float32]) -> Iterator[None]:
        """The model has these weights meanwhile, in evaluation mode. It then gets back its own, exactly."""
        self._await_steps()
        buffers = [each for each in persistent_buffers(self._model).values() if 0 not in each.stride()]
        saved = [(each, each.detach().to("cpu", copy=True)) for each in (*self._tensors, *buffers)]
        try:
            for index, tensor in enumerate(self._tensors):
                tensor.detach().copy_(self._piece(flat, index).view(tensor.shape))
            self.buffers.load(flat[self._offsets[-1] :])
            with in_evaluation(self._model):
                yield
        finally:
            for each, values in saved:
                each.detach().copy_(values)

    def return_remainder(self) -> None:
        """Call after each step. A remainder that stayed aside would be learnt again, and then count twice."""
        self._local_buffers = None
        if self._remainder_is_due and self._remainder is not None:
            self._await_steps()
            for index, tensor in enumerate(self._tensors):
                rest = self._piece(self._remainder, index).view(tensor.shape)
                local = tensor.detach() + rest.to(tensor.device)
                rest.zero_()  # so that a Ctrl-C cannot leave it in both places
                rest.copy_(local - tensor.detach().copy_(local))
            self._remainder, self._remainder_is_due = self._remainder if self._is_rounded() else None, False

    def _set_aside(self, local: NDArray[np.float32]) -> None:
        self._look_up()
        held = self.read(0, self._offsets[-1])
        self._remainder = np.subtract(local[: len(held)], held, out=held)

    def _is_rounded(self) -> bool:
        return any(each.itemsize < 4 for each in self._tensors)

    def reader(self) -> Reader:
        """A span must be all parameters or all buffers."""
        self._await_steps()
        end, read_model, remainder = self._offsets[-1], super().reader(), self._remainder
        buffers = torch.from_numpy(self._read_buffers())

        def read(start: int, stop: int) -> torch.Tensor:
            if start >= end:
                return buffers[start - end : stop - end]
            values = read_model(start, stop)
            return values if remainder is None else values + values.new_tensor(remainder[start:stop])

        return read

    def _gathered(self) -> NDArray[np.float32]:
        self._await_steps()
        flat = self.read(0, self._offsets[-1])
        if self._remainder is not None:
            flat += self._remainder
        return np.concatenate([flat, self._read_buffers()]) if self.buffers.size else flat

    def _read_buffers(self) -> NDArray[np.float32]:
        """If a whole round has overlapped the last sync, the buffers in the model have seen none of it."""
        return self.buffers.read(self._loaded_buffers) if self._local_buffers is None else self._local_buffers

    def _await_steps(self) -> None:
        self._look_up()
        for device in {each.device for each in self._tensors if each.is_cuda}:
            torch.cuda.synchronize(device)  # The script may have stepped on another stream than this one.

    def are_finite(self) -> bool:
        aside = self._remainder is None or bool(np.isfinite(self._remainder).all())
        return aside and all(each.isfinite().all() for each in self._tensors)

    def _bind(self, tensors: list[torch.nn.Parameter]) -> None:
        """A tensor that is not contiguous, as with channels_last, stays so, and is read from a copy."""
        self._tensors, self._values = tensors, [each.detach().reshape(-1) for each in tensors]

    def _look_up(self) -> None:
        """`p.data = ...` and `model.to(...)` would leave us syncing tensors that nobody trains."""
        named = dict(self._model.named_parameters())
        for name, shape in self.layout:
            if name not in named or named[name].shape != shape:
                raise BadInput(f"{name} was removed or reshaped. A run's model keeps its shapes")
        self._bind([named[name] for name, _ in self.layout])

    def _check_optimizers(self) -> None:
        """Refuse an optimizer that trains anything which is not in the vector."""
        shared = dict(self.layout)
        names = {id(each): name for name, each in self._model.named_parameters()}
        for optimizer in self._optimizers:
            for each in (each for group in optimizer.param_groups for each in group["params"]):
                if id(each) not in names:
                    raise BadInput(
                        f"the optimizer has a parameter of shape {tuple(each.shape)} that the model lacks, "
                        "so peers would not share it. Give a module that holds all that is trained"
                    )
                if each.requires_grad and names[id(each)] not in shared:
                    raise BadInput(
                        f"{names[id(each)]} was frozen at the start, so peers do not share it. "
                        "Unfreeze it before DiLoCo is entered"
                    )

    def _lay_out_state(self, tensor: torch.nn.Parameter) -> None:
        """A saved state comes back contiguous, and fused optimizers pair values by their place in memory."""
        for state in (getattr(each, "state", {}).get(tensor, {}) for each in self._optimizers):
            for key, value in state.items():
                if torch.is_tensor(value) and value.shape == tensor.shape and value.is_contiguous():
                    state[key] = torch.empty_like(tensor, dtype=value.dtype, device=value.device).copy_(value)


class SharedBuffers:
    """The buffers that a script's peers share, such as BatchNorm's statistics, as one flat fp32 vector.

    The run's spec names them, and they follow the parameters in its state. Scripts replace and resize buffers
    freely, so each is looked up anew on every use. NaN stands for "no value" in both directions: a buffer
    that has gone or changed its shape is read as NaN, which the mean leaves out, and a NaN is never loaded.
    """

    def __init__(self, model: torch.nn.Module, layout: Layout) -> None:
        self._model, self.layout = model, layout
        self.size = sum(math.prod(shape) for _, shape in layout)

    def read(self, shared: NDArray[np.float32] | None = None) -> NDArray[np.float32]:
        """A value that differs from `shared`'s only by a 16-bit buffer's rounding is read as `shared`'s."""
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


@contextmanager
def in_evaluation(model: torch.nn.Module) -> Iterator[None]:
    """Each module gets its own mode back."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def persistent_buffers(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The dense buffers that are in the model's `state_dict`."""
    stored, buffers = model.state_dict().keys(), model.named_buffers()
    return {name: each for name, each in buffers if name in stored and each.layout is torch.strided}


def shareable_buffers(model: torch.nn.Module) -> dict[str, tuple[int, ...]]:
    """The shapes of the buffers that a new run shares. Integers and 8-bit floats are counts or codes."""
    return {
        name: tuple(each.shape)
        for name, each in persistent_buffers(model).items()
        if each.is_floating_point() and each.itemsize > 1 and _has_values(each)
    }


def _has_values(buffer: torch.Tensor) -> bool:
    return not (torch.nn.parameter.is_lazy(buffer) or buffer.is_meta) and buffer.numel() > 0
