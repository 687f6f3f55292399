"""A model and optimizers that a user's script owns, and may change between our looks at them."""

import hashlib
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from peer.errors import BadInput
from peer.training.parameters import Parameters, trained_parameters


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """Wrappers put a prefix on every name, and whether a peer compiles is its own business."""
    if not isinstance(model, torch.nn.Module):
        raise BadInput(f"the model is a {type(model).__name__}. Give a torch.nn.Module")
    if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(inner) if (inner := getattr(model, "_orig_mod", None)) is not None else model


class BorrowedParameters(Parameters):
    """Those that required a gradient at the start. Each is looked up anew whenever we read or write them."""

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
        self._look_up()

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

    def load(self, flat: NDArray[np.float32]) -> None:
        self._look_up()
        super().load(flat)

    def reader(self) -> Callable[[int, int], NDArray[np.float32]]:
        self._look_up()
        return super().reader()

    def _look_up(self) -> None:
        """`p.data = ...` and `model.to(...)` would leave us syncing tensors that nobody trains."""
        named = dict(self._model.named_parameters())
        for name, shape in self.layout:
            if name not in named or named[name].shape != shape:
                raise BadInput(f"{name} was removed or reshaped. A run's model keeps its shapes")
        tensors = [named[name] for name, _ in self.layout]
        shared, names = set(map(id, tensors)), {id(each): name for name, each in named.items()}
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
        self._bind(tensors)
