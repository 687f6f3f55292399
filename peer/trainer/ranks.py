"""`peer.run` under torchrun: rank 0 is the peer, and the other ranks only compute what it asks for."""

import json
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import numpy as np
import torch

import peer.training  # noqa: F401  It must load before transformers does.

# isort: split
from transformers import PreTrainedModel

from peer.config.launch import Launch
from peer.config.machine import MachineSettings
from peer.config.resolved import from_wire, to_wire
from peer.config.spec import RunSpec
from peer.errors import BadInput
from peer.training.adapters import add_adapters
from peer.training.device import set_up_processor
from peer.training.island import Island
from peer.training.island_loop import IslandLoop
from peer.training.island_parameters import IslandParameters, ShardedParameters
from peer.training.model import blank_model
from peer.types import Notice

# Machines of one island may be given other flags, and the ranks would then wait for each other for ever.
_RANK_0_DECIDES = {"shard", "micro_batch_size", "precision", "gradient_checkpointing", "compile"}


@contextmanager
def as_rank(
    launch: Launch,
    settings: MachineSettings,
    gentle_signals: Callable[[], AbstractContextManager[threading.Event]],
) -> Iterator[Island]:
    """Only rank 0 gets inside. Any other works until rank 0 ends its process."""
    if launch.is_one_machine:  # Gloo would listen on the interface of the host's name.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    # A job on a cluster may use only a few of the machine's cores.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    set_up_processor(settings.threads or max(1, cores // launch.local_ranks))
    island = Island(_device(settings.device, launch))
    if island.rank:
        with gentle_signals() as signalled:
            island.assist(partial(_obey, island), signalled)
    with island.leading():
        yield island


def _device(name: str | None, launch: Launch) -> torch.device:
    count = torch.cuda.device_count() * torch.cuda.is_available()
    if name == "cpu" or (name is None and not count):
        return torch.device("cpu")
    if launch.local_ranks > count:
        raise BadInput(
            f"each rank needs a GPU of its own, and this machine has {count} for {launch.local_ranks}. "
            "Lower --nproc-per-node, or pass --device cpu"
        )
    return torch.device("cuda", launch.local_rank)


def spread_over(
    island: Island,
    model: PreTrainedModel,
    spec: RunSpec,
    settings: MachineSettings,
    notify: Callable[[Notice], None],
) -> tuple[IslandLoop, IslandParameters]:
    plan = json.dumps([to_wire(spec), settings.model_dump(include=_RANK_0_DECIDES)])
    with island.together("build", array=np.frombuffer(plan.encode(), np.uint8)):
        loop = IslandLoop(island, model, spec, settings, notify)
        return loop, (ShardedParameters if settings.shard else IslandParameters)(island, model)


def _obey(island: Island) -> None:
    _, _, plan = island.hear()
    assert plan is not None
    wire, flags = json.loads(plan.astype(np.uint8).tobytes())
    spec = from_wire(wire)
    model = blank_model(spec.model.config, pretrained=bool(spec.model.pretrained))
    if spec.model.lora:
        add_adapters(model, spec.model.lora, spec.seed)
    loop, parameters = spread_over(island, model, spec, MachineSettings(**flags), lambda _: None)
    rank_0s = np.empty(0, np.float32)  # stands for what only rank 0 has
    while True:
        match island.hear():
            case "step", [round], np.ndarray() as batch:
                loop.step(batch, round, 0.0, lambda: False)
            case "evaluate", _, np.ndarray() as sequences:
                loop.evaluate(sequences)
            case "write", [max_tokens, ends], np.ndarray() as tokens:
                loop.write(tokens[ends:].tolist(), max_tokens, tokens[:ends].tolist())
            case "moments", _, _:
                loop.moments()
            case "take_moments", [steps, joined_late], _:
                loop.take_moments({}, steps, joined_late)
            case "clear_moments", _, _:
                loop.clear_moments()
            case "load", _, _:
                parameters.load(rank_0s)
            case "copy_of", _, _:
                parameters.copy_of(rank_0s)
            case "compute_with", [copies], _:
                parameters.compute_with(copies)
            case "reader", _, _:
                parameters.reader()
            case unknown:
                raise AssertionError(unknown)
