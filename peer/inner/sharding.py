"""Moves between whole tensors and the DTensors that FSDP makes of them, where each rank has some rows.

Islands, Muon and scripts under torchrun share these functions. Each takes a plain tensor too, and returns it.

Never call `DTensor.full_tensor`. Over gloo it runs an operation named ALLGATHER_COALESCED, and gloo's two
worker threads store the name of the last operation in one string without a lock (torch 2.13). A name too long
for the string's own buffer then corrupts the heap now and then, and the process aborts.
"""

from typing import TYPE_CHECKING, TypeGuard

import torch
import torch.distributed as dist

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor  # Slow to load.


def is_sharded(tensor: torch.Tensor) -> TypeGuard["DTensor"]:
    return hasattr(tensor, "device_mesh")


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part, which shares the tensor's memory."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """All of the tensor, on every rank. Every rank must call this. At most one placement may be a `Shard`."""
    values = local(tensor.detach())
    if not is_sharded(tensor):
        return values
    for axis, placement in enumerate(tensor.placements):
        if (dim := getattr(placement, "dim", None)) is not None:
            ranks, own = (
                tensor.device_mesh.size(axis),
                values.to(tensor.device_mesh.device_type).movedim(dim, 0),
            )
            padded = own.new_zeros(-(-tensor.shape[dim] // ranks), *own.shape[1:])
            padded[: len(own)] = own
            parts = padded.new_empty(ranks, *padded.shape)
            dist.all_gather(list(parts), padded, tensor.device_mesh.get_group(axis))
            values = parts.flatten(0, 1)[: tensor.shape[dim]].movedim(0, dim)
    return values


def sharded_like(like: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """This rank's part of `values`, which every rank has whole, laid out as `like` is."""
    if not is_sharded(like):
        return values
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(values, like.device_mesh, like.placements, src_data_rank=None)
