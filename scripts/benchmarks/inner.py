"""A real peer's training speed beside a bare PyTorch loop's.

A shared core's speed drifts by a fifth within seconds, so the two take short turns on one core.
"""

import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from peer.config.spec import RunSpec
from peer.faults import inject
from peer.model.build import build_model
from peer.model.device import set_up_processor, use_bf16
from peer.storage.folder import PeerFolder
from scripts.benchmarks.stopwatch import LAPS, WARM_UPS, Runner, Stopwatch
from tests.processes.lab import Lab


class Load(NamedTuple):
    device: str
    changes: str  # to the tiny preset
    steps: int  # in a turn
    turns: int  # in a lap


LLAMA = "model.config.hidden_size={} model.config.intermediate_size={} model.config.num_hidden_layers={}"
# The smaller the step, the more a peer's own bookkeeping shows.
LOADS = {
    "tiny": Load("cpu", "", 4, 50),
    "5M": Load("cpu", LLAMA.format(256, 740, 6), 1, 12),
    "150M on CUDA": Load(
        "cuda",
        LLAMA.format(1024, 2730, 12)
        + " model.config.num_attention_heads=16 data.seq_len=1024 inner.batch_size=16 inner.lr=4e-4",
        20,
        2,
    ),
}


def _keep_to_one_core() -> None:
    """Only the calling thread."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def time_training(stopwatch: Path, steps: int) -> None:
    """Planted in the peer. A turn ends where the next begins, so it holds all that is done between steps."""
    runner = Runner(stopwatch)

    @inject("step")
    def _(worker: Any) -> None:
        if not worker.progress.steps:
            _keep_to_one_core()
            runner.wait()
        elif worker.progress.steps % steps == 0:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            runner.wait()
            runner.wait()


def bare_loop(spec: RunSpec, device: torch.device, steps: int) -> Callable[[], float]:
    inner, model = spec.inner, build_model(spec.model.config, spec.seed).to(device).train()
    weights = list(model.parameters())
    optimizer = torch.optim.AdamW(weights, lr=inner.lr, weight_decay=inner.weight_decay, fused=True)
    bf16 = use_bf16(device, "auto")

    def turn() -> float:
        batches = torch.randint(256, (steps, inner.batch_size, spec.data.seq_len), device=device)
        began = time.monotonic()
        for tokens in batches:
            with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
                loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, inner.clip_norm)
            optimizer.step()
            optimizer.zero_grad()
        loss.item()
        return time.monotonic() - began

    return turn


def measure(load: Load, root: Path, peer_flags: Sequence[str] = ()) -> dict[str, Any]:
    set_up_processor(threads=1)
    stopwatch, bare, cores = Stopwatch(root / "stopwatch"), [], os.sched_getaffinity(0)
    turns = (WARM_UPS + LAPS) * load.turns
    sets = [*load.changes.split(), f"inner.steps={turns * load.steps + 1}", "eval.every_rounds=1000"]
    with Lab(root) as lab:
        flags = ["--config", "tiny", *(f"--set={change}" for change in sets), *peer_flags]
        planted = partial(time_training, stopwatch.path, load.steps)
        peer = lab.founder("p", *flags, device=load.device, sabotage=[planted])
        peer.await_event("start")
        spec = PeerFolder(peer.folder).spec()
        stopwatch.admit(1, lambda: peer.status is None or peer.wait())
        turn = bare_loop(spec, torch.device(load.device), load.steps)
        _keep_to_one_core()
        try:
            ours = stopwatch.laps(lambda _: bare.append(turn()), turns)
        finally:
            os.sched_setaffinity(0, cores)

    def laps(seconds: list[float]) -> list[float]:
        return [round(sum(seconds[at : at + load.turns]), 4) for at in range(0, turns, load.turns)][WARM_UPS:]

    tokens = load.turns * load.steps * spec.inner.batch_size * spec.data.seq_len
    return {"seconds": laps(ours), "bare_seconds": laps(bare), "tokens": tokens}
