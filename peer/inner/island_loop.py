"""Training on an island: several ranks under torchrun, which together take the steps of one plain peer.

Every rank enters `as_rank`. Rank 0 comes out of it as the peer, and its trainer uses `IslandLoop` and
`IslandParameters` just as it would use `InnerLoop` and `FlatParameters`. Each of their methods first sends a
command (island.py), on which the other ranks call the same method from `_follow_commands`. So a method that
holds a collective needs a case there.

The model is copied to every rank by DDP or, with --shard, split among them by FSDP2. Either way only rank 0
has the flat vector, and what it saves is whole, so any number of ranks can resume from its folder.
"""

import hashlib
import json
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel

from peer.config.machine import MachineSettings, TorchrunLaunch
from peer.config.spec import RunSpec, from_wire, to_wire
from peer.errors import BadInput, Failure
from peer.inner.island import Island
from peer.inner.loop import DeterministicPass, InnerLoop, Passes, on_device
from peer.inner.parameters import FlatParameters, Reader, Shifts
from peer.inner.sharding import local, whole
from peer.model.adapters import add_adapters
from peer.model.build import blank_model
from peer.model.device import CPU_TRAINING_BYTES, explain_out_of_memory, require_memory, set_up_processor
from peer.types import Notice

# A rank that ran out of memory cannot try again alone, so the passes start small and keep their size.
MAX_PASS_TOKENS = 8192

T = TypeVar("T")

# Every rank takes these flags from rank 0. The machines of an island may have been given different ones, and
# the ranks would then wait for each other for ever.
_RANK_0_FLAGS = {"shard", "micro_batch_size", "precision", "gradient_checkpointing", "compile"}


@contextmanager
def as_rank(
    launch: TorchrunLaunch,
    settings: MachineSettings,
    gentle_signals: Callable[[], AbstractContextManager[threading.Event]],
) -> Iterator[Island]:
    """Form the island. Only rank 0 enters the block. The others follow its commands until it ends them."""
    if launch.is_one_machine:  # Gloo would listen on the interface of the host's name.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    # A job on a cluster may use only a few of the machine's cores.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    set_up_processor(settings.threads or max(1, cores // launch.local_ranks))
    island = Island(_device(settings.device, launch))
    if island.rank:
        with gentle_signals() as signalled:
            island.serve(partial(_follow_commands, island), signalled)
    with island.leading():
        yield island


def _device(name: str | None, launch: TorchrunLaunch) -> torch.device:
    count = torch.cuda.device_count() * torch.cuda.is_available()
    if name == "cpu" or (name is None and not count):
        return torch.device("cpu")
    if launch.local_ranks > count:
        raise BadInput(
            f"each rank needs a GPU of its own, and this machine has {count} for {launch.local_ranks}. "
            "Lower --nproc-per-node, or pass --device cpu"
        )
    return torch.device("cuda", launch.local_rank)


def build_island_loop(
    island: Island,
    model: PreTrainedModel,
    spec: RunSpec,
    settings: MachineSettings,
    notify: Callable[[Notice], None],
) -> tuple["IslandLoop", "IslandParameters"]:
    """Put rank 0's model on all ranks. Each of the others calls this too, with a blank model."""
    plan = json.dumps([to_wire(spec), settings.model_dump(include=_RANK_0_FLAGS)])
    with island.command("build", array=np.frombuffer(plan.encode(), np.uint8)):
        loop = IslandLoop(island, model, spec, settings, notify)
        return loop, (ShardedParameters if settings.shard else IslandParameters)(island, model)


def _follow_commands(island: Island) -> None:
    """All that a rank other than 0 does: build the model, then make each call that rank 0 makes."""
    _, _, plan = island.receive_command()
    assert plan is not None
    wire, flags = json.loads(plan.astype(np.uint8).tobytes())
    spec = from_wire(wire)
    model = blank_model(spec.model.config, pretrained=bool(spec.model.pretrained))
    if spec.model.lora:
        add_adapters(model, spec.model.lora, spec.seed)
    loop, parameters = build_island_loop(island, model, spec, MachineSettings(**flags), lambda _: None)
    placeholder = np.empty(0, np.float32)  # for the flat vector, which only rank 0 has
    while True:
        match island.receive_command():
            case "step", [round], np.ndarray() as batch:
                loop.step(batch, round, 0.0, lambda: False)
            case "evaluate", _, np.ndarray() as sequences:
                loop.evaluate(sequences)
            case "write", [max_tokens, ends], np.ndarray() as tokens:
                loop.write(tokens[ends:].tolist(), max_tokens, tokens[:ends].tolist())
            case "state_dict", _, _:
                loop.state_dict()
            case "restore_state", [steps, joined_late], _:
                loop.restore_state({}, steps, joined_late)
            case "reset_state", _, _:
                loop.reset_state()
            case "load", _, _:
                parameters.load(placeholder)
            case "copy_of", _, _:
                parameters.copy_of(placeholder)
            case "compute_with", [copies], _:
                parameters.compute_with(copies)
            case "gather", _, _:
                parameters.vector()
            case unknown:
                raise AssertionError(unknown)


# The steps


class IslandLoop(InnerLoop):
    """`InnerLoop` on every rank. Rank 0 calls a public method, and the others then call the same one."""

    def __init__(
        self,
        island: Island,
        model: PreTrainedModel,
        spec: RunSpec,
        settings: MachineSettings,
        notify: Callable[[Notice], None],
    ) -> None:
        self._island, self._sharded = island, settings.shard
        # A rank whose compiler fails could not start its pass again alone, so compiling must be asked for.
        super().__init__(
            model,
            spec,
            island.device,
            settings.model_copy(update={"compile": bool(settings.compile)}),
            notify,
        )
        if not settings.micro_batch_size:
            self._micro_batch_size = min(self._micro_batch_size, max(1, MAX_PASS_TOKENS // spec.data.seq_len))
        self._deterministic = DeterministicPass(island.device, rank=island.rank)
        if not self._sharded:
            with self._explaining_memory():
                self._forward = DistributedDataParallel(
                    _WithUnusedParameter(model, island.device),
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
        with island.command("step", round, array=batch):
            loss = super().step(
                batch, round, fraction, lambda: bool(island.broadcast(interrupted())), spent, lr_scale
            )
            return None if loss is None else island.mean(loss)

    def evaluate(self, sequences: NDArray[np.int64]) -> float:
        with self._island.command("evaluate", array=sequences):
            return self._island.mean(torch.tensor(super().evaluate(sequences))).item()

    def write(self, tokens: Sequence[int], max_tokens: int, ends: Sequence[int]) -> list[int]:
        with self._if_sharded("write", max_tokens, len(ends), array=np.array([*ends, *tokens])):
            return super().write(tokens, max_tokens, ends)

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Whole, as a plain peer has them, so that any number of ranks can resume from them."""
        with self._if_sharded("state_dict"):
            return super().state_dict()

    def restore_state(self, tensors: Mapping[str, torch.Tensor], steps: int, joined_late: bool) -> None:
        """Only rank 0 has the `tensors`."""
        with self._island.command("restore_state", steps, joined_late), self._explaining_memory():
            templates = self._optimizer.templates().items()
            ours = {name: self._island.distribute(tensors.get(name), like) for name, like in templates}
            super().restore_state(ours, steps, joined_late)

    def reset_state(self) -> None:
        with self._island.command("reset_state"):
            super().reset_state()

    def _if_sharded(
        self, name: str, *args: object, array: NDArray[np.int64] | None = None
    ) -> AbstractContextManager[None]:
        """A command that only FSDP needs. Under DDP rank 0 can do it alone, even once another has died."""
        return self._island.command(name, *args, array=array) if self._sharded else nullcontext()

    def _place(self, model: PreTrainedModel, device: torch.device) -> None:
        """Only rank 0's model has values, and the others get them all from it."""
        wholes = {name: tensor.detach() for name, tensor in _tensors(model)}
        shapes = repr([(name, each.shape, each.requires_grad) for name, each in _tensors(model)])
        digest = int.from_bytes(hashlib.sha256(shapes.encode()).digest()[:6])
        if self._island.broadcast(digest) != digest:
            raise Failure("this rank builds another model than rank 0. Install the same releases for all")
        if device.type == "cpu" and not self._sharded:
            require_memory(model, CPU_TRAINING_BYTES)
        with self._explaining_memory(), torch.no_grad():
            if self._sharded:
                _shard(model, self._island)
            else:
                torch.nn.Module.to(model, device)
            for name, tensor in _tensors(model):
                tensor.copy_(self._island.distribute(wholes.pop(name), tensor))

    def _in_passes(self, batch: NDArray[np.int64], work: Callable[[Passes], T]) -> T:
        """Give each rank its rows of the batch, weighted so that the mean over the ranks is the batch's.

        All ranks make the same number of passes, since each pass has collectives.
        """
        island, size = self._island, self._micro_batch_size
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
        """Rank 0's, since only it knows how far the round is."""
        return self._island.broadcast(super()._rate(round, fraction, spent, lr_scale))

    def _on_host(self, tensor: torch.Tensor) -> torch.Tensor:
        gathered = whole(tensor)
        return torch.empty(0) if self._island.rank else super()._on_host(gathered)


class _WithUnusedParameter(torch.nn.Module):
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
    """The blocks that FSDP gathers one at a time, which are the members of the model's ModuleLists."""
    for child in module.children():
        is_layer = isinstance(module, torch.nn.ModuleList) and not isinstance(child, torch.nn.ModuleList)
        yield from [child] if is_layer and not isinstance(child, torch.nn.ModuleDict) else _layers(child)


# The flat vector


class IslandParameters(FlatParameters):
    """`FlatParameters` under DDP. Rank 0 calls a public method, and the others then call the same one."""

    def __init__(self, island: Island, model: torch.nn.Module) -> None:
        super().__init__(model)
        self._island = island
        self._copies: list[torch.Tensor] = []

    def load(self, flat: NDArray[np.float32]) -> None:
        with self._island.command("load"):
            super().load(flat)

    def rebase(self, shared: NDArray[np.float32], shifts: Shifts) -> None:
        self.load(self.vector(shifts))

    def copy_of(self, flat: NDArray[np.float32]) -> list[torch.Tensor]:
        with self._island.command("copy_of"):
            self._copies = super().copy_of(flat)
            return self._copies

    def compute_with(self, copies: bool) -> None:
        """Switch every rank to its part of the last `copy_of`, or back to its own weights."""
        with self._island.command("compute_with", copies):
            self._exchange(copies)
            self._copies = self._copies if copies else []

    def _point_at(self, storage: list[torch.Tensor]) -> None:
        self.compute_with(storage is not self._values)

    def _exchange(self, copies: bool) -> None:
        super()._point_at(self._copies if copies else self._values)

    def _copy(self, flat: NDArray[np.float32], targets: list[torch.Tensor]) -> None:
        for index, (target, like) in enumerate(zip(targets, self._tensors, strict=True)):
            values = None if self._island.rank else self._piece(flat, index).view(like.shape)
            target.copy_(local(self._island.distribute(values, like)).reshape(-1))


class ShardedParameters(IslandParameters):
    """`FlatParameters` under FSDP2, where a rank has only its shard of each tensor."""

    def reader(self) -> Reader:
        """Gathers the whole vector on rank 0's host once, so that reading a span needs no collective."""
        flat = torch.from_numpy(self._gathered())
        return lambda start, stop: flat[start:stop]

    def read(self, start: int, stop: int) -> NDArray[np.float32]:
        return self._gathered()[start:stop]

    def _gathered(self) -> NDArray[np.float32]:
        with self._island.command("gather"):
            flat = np.empty(0 if self._island.rank else self.size, np.float32)
            for index, tensor in enumerate(self._tensors):
                gathered = whole(tensor)
                if self._island.rank == 0:
                    self._piece(flat, index).copy_(gathered.reshape(-1))
        return flat

    def _bind(self, tensors: list[torch.nn.Parameter]) -> None:
        self._tensors, self._values = tensors, [local(tensor.detach()).view(-1) for tensor in tensors]

    def _exchange(self, copies: bool) -> None:
        """FSDP gathers from memory of its own, so the values are swapped, not the pointers."""
        for values, other in zip(self._values, self._copies, strict=True):
            kept = values.clone()
            values.copy_(other)
            other.copy_(kept)
