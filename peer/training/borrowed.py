"""A model and optimizers that a user's script owns, and may change between our looks at them."""

import hashlib
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from peer.errors import BadInput
from peer.training.buffers import SharedBuffers
from peer.training.parameters import Parameters, trained_parameters
from peer.types import Layout

Reader = Callable[[int, int], NDArray[np.float32]]


class BorrowedParameters(Parameters):
    """Those that required a gradient at the start. Each is looked up anew whenever we read or write them.

    In `load` and the readers, the vector goes on with the buffers that the run shares.
    """

    def __init__(self, model: torch.nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._model, self._optimizers = model, optimizers
        for name, each in model.named_parameters():
            if torch.nn.parameter.is_lazy(each) or each.is_meta:
                raise BadInput(f"{name} has no values yet. Load the model, or run one batch through it first")
            if hasattr(each, "device_mesh"):
                raise BadInput(f"{name} is sharded. DiLoCo needs the whole model in one process")
            if each.requires_grad and (each.is_complex() or each.layout is not torch.strided):
                raise BadInput(f"{name} is complex or sparse. DiLoCo can share only dense, real parameters")
        if not any(each.numel() for each in trained_parameters(model).values()):
            raise BadInput("no parameter of the model requires a gradient, so there is nothing to share")
        super().__init__(model)
        self._check_optimizers()
        self.share_buffers(())

    def share_buffers(self, layout: Layout) -> None:
        self.buffers = SharedBuffers(self._model, layout)
        self.size = self._offsets[-1] + self.buffers.size

    def frozen_digest(self) -> str | None:
        """Frozen parameters do not travel, so peers must show that they have the same."""
        shared, digest, any_frozen = dict(self.layout), hashlib.sha256(), False
        for name, each in sorted(self._model.named_parameters()):
            if name not in shared:
                values = each.detach().cpu()
                values = values.float() if values.is_floating_point() else values
                digest.update(f"{name}{tuple(each.shape)}".encode())
                digest.update(values.contiguous().reshape(-1).view(torch.uint8).numpy().data)
                any_frozen = True
        return digest.hexdigest() if any_frozen else None

    def digest(self) -> bytes:
        """Of the trained parameters' present values."""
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
        self.buffers.load(flat[self._offsets[-1] :])

    def reader(self) -> Reader:
        return self._with_buffers(self._parameter_reader(), self.buffers.read())

    def unrounded_reader(self, shared: NDArray[np.float32]) -> Reader:
        """Gives back what 16-bit weights lost when `shared` was loaded.

        It would otherwise pass for progress, and undo every outer step that is too small for 16 bits.
        """
        return self._with_buffers(self._unrounded(shared), self.buffers.read(shared[self._offsets[-1] :]))

    def _with_buffers(self, read: Reader, buffers: NDArray[np.float32]) -> Reader:
        end = self._offsets[-1]

        def read_both(start: int, stop: int) -> NDArray[np.float32]:
            if stop <= end:
                return read(start, stop)
            tail = buffers[max(start - end, 0) : stop - end]
            return np.concatenate([read(start, end), tail]) if start < end else tail

        return read_both

    def _parameter_reader(self) -> Reader:
        self._look_up()
        for device in {each.device for each in self._tensors if each.is_cuda}:
            torch.cuda.synchronize(device)  # The script may step on another stream than the reader's.
        return super().reader()

    def _unrounded(self, shared: NDArray[np.float32]) -> Reader:
        read, offsets = self._parameter_reader(), self._offsets
        kinds = [each.dtype for each in self._tensors]
        if all(kind.itemsize >= 4 for kind in kinds):
            return read

        def unrounded(start: int, stop: int) -> NDArray[np.float32]:
            lost = torch.from_numpy(shared[start:stop].copy())
            for index in range(bisect_right(offsets, start) - 1, bisect_left(offsets, stop)):
                part = lost[max(offsets[index] - start, 0) : offsets[index + 1] - start]
                part -= part.to(kinds[index]).float()
            return lost.add_(torch.from_numpy(read(start, stop))).numpy()

        return unrounded

    def are_finite(self) -> bool:
        return all(each.isfinite().all() for each in self._tensors)

    def _bind(self, tensors: list[torch.nn.Parameter]) -> None:
        """One that is not contiguous, as with channels_last, stays so and is read from a copy."""
        self._tensors, self._values = tensors, [each.detach().reshape(-1) for each in tensors]

    def _look_up(self) -> None:
        """`p.data = ...` and `model.to(...)` would leave us syncing tensors that nobody trains."""
        named = dict(self._model.named_parameters())
        for name, shape in self.layout:
            if name not in named or named[name].shape != shape:
                raise BadInput(f"{name} was removed or reshaped. A run's model keeps its shapes")
        self._bind([named[name] for name, _ in self.layout])

    def _check_optimizers(self) -> None:
        shared = set(map(id, self._tensors))
        names = {id(each): name for name, each in self._model.named_parameters()}
        for optimizer in self._optimizers:
            for each in (each for group in optimizer.param_groups for each in group["params"]):
                if id(each) not in names:
                    raise BadInput(
                        f"the optimizer has a parameter of shape {tuple(each.shape)} that the model lacks, "
                        "so peers would not share it. Give a module that holds all that is trained"
                    )
                if each.requires_grad and id(each) not in shared:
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
