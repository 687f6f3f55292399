"""The inner loop on every rank of an island, under DDP or FSDP2. Together they take a plain peer's step."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel

from peer.config.machine import MachineSettings
from peer.config.spec import RunSpec
from peer.errors import BadInput, Failure
from peer.training.inner import MOMENTS, InnerLoop, Passes
from peer.training.island import Island
from peer.training.memory import CPU_TRAINING_BYTES, explain_out_of_memory, require_memory
from peer.training.micro_batches import FIRST_TOKENS, on_device
from peer.training.repeatable import Repeatable
from peer.types import Notice

# A rank that ran out of memory cannot try again alone, so the passes start small and keep their size.
MAX_PASS_TOKENS = 8192

T = TypeVar("T")


class IslandLoop(InnerLoop):
    """Rank 0 calls the public methods, and each other rank then calls the same one."""

    def __init__(
        self,
        island: Island,
        model: PreTrainedModel,
        spec: RunSpec,
        settings: MachineSettings,
        notify: Callable[[Notice], None],
    ) -> None:
        self._island, self._sharded = island, settings.shard
        self._checkpointing = settings.gradient_checkpointing
        tokens = min(FIRST_TOKENS[island.device.type], MAX_PASS_TOKENS)
        self._pass_size = settings.micro_batch_size or max(1, tokens // spec.data.seq_len)
        super().__init__(model, spec, island.device, settings, notify)
        self._repeatable = Repeatable(island.device, rank=island.rank)
        if not self._sharded:
            with self._explaining_memory():
                self._forward = DistributedDataParallel(
                    _WithSpare(model, island.device),
                    init_sync=False,
                    find_unused_parameters=True,
                    gradient_as_bucket_view=True,
                )

    def step(
        self,
        batch: NDArray[np.int64],
        round: int,
        fraction: float,
        interrupted: Callable[[], bool],
        spent: float = 0.0,
        lr_scale: float = 1.0,
    ) -> torch.Tensor | None:
        island = self._island
        with island.together("step", round, array=batch):
            loss = super().step(
                batch, round, fraction, lambda: bool(island.agree(interrupted())), spent, lr_scale
            )
            return None if loss is None else island.mean(loss)

    def evaluate(self, sequences: NDArray[np.int64]) -> float:
        with self._island.together("evaluate", array=sequences):
            return self._island.mean(torch.tensor(super().evaluate(sequences))).item()

    def write(self, tokens: Sequence[int], max_tokens: int, ends: Sequence[int]) -> list[int]:
        with self._if_sharded("write", max_tokens, len(ends), array=np.array([*ends, *tokens])):
            return super().write(tokens, max_tokens, ends)

    def moments(self) -> dict[str, torch.Tensor]:
        """Whole, as a plain peer has them, so that any number of ranks can resume from them."""
        with self._if_sharded("moments"):
            return super().moments()

    def take_moments(self, tensors: Mapping[str, torch.Tensor], steps: int, joined_late: bool) -> None:
        with self._island.together("take_moments", steps, joined_late), self._explaining_memory():
            ours = {
                f"{key}/{name}": self._island.spread(
                    tensors.get(f"{key}/{name}"), torch.zeros(()) if key == "step" else parameter
                )
                for name, parameter in self._parameters.items()
                for key in MOMENTS
            }
            super().take_moments(ours, steps, joined_late)

    def clear_moments(self) -> None:
        with self._island.together("clear_moments"):
            super().clear_moments()

    def _if_sharded(
        self, name: str, *args: object, array: NDArray[np.int64] | None = None
    ) -> AbstractContextManager[None]:
        """Under DDP, rank 0 has all that it takes, even once another rank has died."""
        return self._island.together(name, *args, array=array) if self._sharded else nullcontext()

    def _place(self, model: PreTrainedModel, device: torch.device) -> None:
        """Only rank 0's model has values, and the others get them all from it."""
        wholes = {name: tensor.detach() for name, tensor in _tensors(model)}
        shapes = repr([(name, each.shape, each.requires_grad) for name, each in _tensors(model)])
        digest = int.from_bytes(hashlib.sha256(shapes.encode()).digest()[:6])
        if self._island.agree(digest) != digest:
            raise Failure("this rank builds another model than rank 0. Install the same releases for all")
        if device.type == "cpu" and not self._sharded:
            require_memory(model, CPU_TRAINING_BYTES)
        with self._explaining_memory(), torch.no_grad():
            if self._sharded:
                _shard(model, self._island)
            else:
                torch.nn.Module.to(model, device)
            for name, tensor in _tensors(model):
                tensor.copy_(self._island.spread(wholes.pop(name), tensor))

    def _in_passes(self, batch: NDArray[np.int64], work: Callable[[Passes], T]) -> T:
        """All ranks make the same number, since each pass has collectives. The ranks' mean is the batch's."""
        island, size = self._island, self._pass_size
        total, rows, passes = (batch[:, 1:] >= 0).sum(), batch[island.rank :: island.size], []
        for start in range(0, math.ceil(len(batch) / island.size) if total else 0, size):
            part = rows[start : start + size]
            if not (count := (part[:, 1:] >= 0).sum()):  # A loss over no labels is NaN, even at weight 0.
                part = np.maximum(batch[:1], ~batch[:1])
            passes.append((on_device(part, self._device), float(island.size * count / total)))
        most = min(size, math.ceil(len(batch) / island.size))
        fixes = [f"--micro-batch-size {(most + 1) // 2}"] * (most > 1)
        with self._explaining_memory(*fixes, *["--gradient-checkpointing"] * (not self._checkpointing)):
            return work(passes)

    def _explaining_memory(self, *fixes: str) -> AbstractContextManager[None]:
        advice = ", or ".join([*fixes, "more ranks" if self._sharded else "--shard"])
        return explain_out_of_memory(
            f"{self._island.device} ran out of memory. Run the command again with {advice}"
        )

    def _accumulating(self, *, last: bool) -> AbstractContextManager[None]:
        # FSDP reduces after every pass, or each rank would hold a whole gradient.
        forward = self._forward
        return (
            forward.no_sync() if isinstance(forward, DistributedDataParallel) and not last else nullcontext()
        )

    def _rate(self, round: int, fraction: float, spent: float, lr_scale: float) -> float:
        return self._island.agree(super()._rate(round, fraction, spent, lr_scale))

    def _on_host(self, tensor: torch.Tensor) -> torch.Tensor:
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        return torch.empty(0) if self._island.rank else super()._on_host(whole)


class _WithSpare(torch.nn.Module):
    """Some models leave parameters unused, so DDP must look for them. It complains unless it finds one."""

    def __init__(self, model: torch.nn.Module, device: torch.device) -> None:
        super().__init__()
        self.model, self.spare = model, torch.nn.Parameter(torch.zeros(1, device=device))

    def forward(self, **inputs: object) -> object:
        return self.model(**inputs)


def _tensors(model: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    return sorted([*model.named_parameters(), *model.named_buffers()], key=lambda item: item[0])


def _shard(model: PreTrainedModel, island: Island) -> None:
    """A layer at a time, so that the whole model is never on one device."""
    mesh = init_device_mesh(island.device.type, (island.size,))
    try:
        for module in [*_layers(model), model]:
            # The root too, or after an evaluation it would keep computing with the weights that it gathered.
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
    except (ValueError, NotImplementedError) as error:
        raise BadInput(f"FSDP cannot shard this model ({str(error)[:200]}). Drop --shard") from None


def _layers(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    for child in module.children():
        is_layer = isinstance(module, torch.nn.ModuleList) and not isinstance(child, torch.nn.ModuleList)
        yield from [child] if is_layer and not isinstance(child, torch.nn.ModuleDict) else _layers(child)
