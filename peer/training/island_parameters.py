"""The flat vector of an island's model. It lives on rank 0, and every rank loads its part of it."""

from collections.abc import Callable
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch.distributed.tensor import DTensor

from peer.training.island import Island
from peer.training.parameters import Parameters


class IslandParameters(Parameters):
    """Under DDP. Rank 0 calls the public methods, and each other rank then calls the same one."""

    def __init__(self, island: Island, model: torch.nn.Module) -> None:
        super().__init__(model)
        self._island = island
        self._copies: list[torch.Tensor] = []

    def load(self, flat: NDArray[np.float32]) -> None:
        with self._island.together("load"):
            super().load(flat)

    def copy_of(self, flat: NDArray[np.float32]) -> list[torch.Tensor]:
        with self._island.together("copy_of"):
            self._copies = super().copy_of(flat)
            return self._copies

    def compute_with(self, copies: bool) -> None:
        with self._island.together("compute_with", copies):
            self._exchange(copies)
            self._copies = self._copies if copies else []

    def _point_at(self, storage: list[torch.Tensor]) -> None:
        self.compute_with(storage is not self._values)

    def _exchange(self, copies: bool) -> None:
        super()._point_at(self._copies if copies else self._values)

    def _copy(self, flat: NDArray[np.float32], targets: list[torch.Tensor]) -> None:
        for index, (target, like) in enumerate(zip(targets, self._tensors, strict=True)):
            whole = None if self._island.rank else self._piece(flat, index).view(like.shape)
            target.copy_(_local(self._island.spread(whole, like)).reshape(-1))


class ShardedParameters(IslandParameters):
    """Under FSDP2."""

    def reader(self) -> Callable[[int, int], NDArray[np.float32]]:
        """From a copy on rank 0's host, since the thread that sends it can take no part in a collective."""
        with self._island.together("reader"):
            flat = np.empty(0 if self._island.rank else self.size, np.float32)
            for index, tensor in enumerate(self._tensors):
                whole = cast(DTensor, tensor.detach()).full_tensor()
                if self._island.rank == 0:
                    self._piece(flat, index).copy_(whole.reshape(-1))
        return lambda start, stop: flat[start:stop]

    def read(self, start: int, stop: int) -> NDArray[np.float32]:
        return self.reader()(start, stop)

    def _bind(self, tensors: list[torch.nn.Parameter]) -> None:
        self._tensors, self._values = tensors, [_local(tensor.detach()).view(-1) for tensor in tensors]

    def _exchange(self, copies: bool) -> None:
        """FSDP gathers from memory of its own, so the values must move. `reader` has its copy by now."""
        for values, other in zip(self._values, self._copies, strict=True):
            kept = values.clone()
            values.copy_(other)
            other.copy_(kept)


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
