"""A real peer's training speed beside a bare PyTorch loop's. They take turns, so that noise hits both."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from peer.config.spec import RunSpec
from peer.storage.folder import Folder
from peer.trainer.worker import Job, Worker
from peer.training.device import use_bf16
from peer.training.model import build_model
from scripts.benchmarks.stopwatch import WARM_UPS, Runner, Stopwatch
from tests.processes import sabotage
from tests.processes.lab import Lab

_LLAMA = "model.config.hidden_size={} model.config.intermediate_size={} model.config.num_hidden_layers={}"
# Changes to the tiny preset. The smaller the step, the more a peer's own bookkeeping shows.
LOADS = {
    "tiny": ("cpu", "inner.steps=100"),
    "5M": ("cpu", _LLAMA.format(256, 740, 6) + " inner.steps=6"),
    "150M on CUDA": (
        "cuda",
        _LLAMA.format(1024, 2730, 12)
        + " model.config.num_attention_heads=16 data.seq_len=1024 inner.batch_size=16 inner.lr=4e-4",
    ),
}


def time_training(stopwatch: Path) -> None:
    """Planted in the peer. A lap runs from the beginning of a round's first step to the end of its last."""
    runner = Runner(stopwatch)

    @sabotage.around(Worker, "_step")
    def _(step: Any, worker: Worker, job: Job) -> None:
        if not job.effort.steps:
            runner.wait()
        step(worker, job)

    @sabotage.around(Worker, "_stop")
    def _(stop: Any, worker: Worker, job: Job) -> None:
        job.settle()
        runner.wait()
        stop(worker, job)


def bare_loop(spec: RunSpec, device: torch.device) -> Callable[[], float]:
    inner, model = spec.inner, build_model(spec.model.config, spec.seed).to(device).train()
    weights = list(model.parameters())
    optimizer = torch.optim.AdamW(weights, lr=inner.lr, weight_decay=inner.weight_decay, fused=True)
    batches = torch.randint(256, (inner.steps, inner.batch_size, spec.data.seq_len), device=device)
    bf16 = use_bf16(device, "auto")

    def lap() -> float:
        began = time.monotonic()
        for tokens in batches:
            with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
                loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, inner.clip_norm)
            optimizer.step()
            optimizer.zero_grad()
        loss.item()
        return round(time.monotonic() - began, 4)

    return lap


def measure(load: str, root: Path) -> dict[str, object]:
    torch.set_num_threads(1)
    device, changes = LOADS[load]
    sets = [*changes.split(), "eval.every_rounds=1000"]
    stopwatch, bare = Stopwatch(root / "stopwatch"), []
    with Lab(root) as lab:
        flags = ["--config", "tiny", *(f"--set={change}" for change in sets)]
        peer = lab.founder("p", *flags, device=device, sabotage=[partial(time_training, stopwatch.path)])
        peer.await_event("start")
        spec = Folder(peer.folder).spec()
        stopwatch.admit(1, lambda: None)
        lap = bare_loop(spec, torch.device(device))
        seconds = stopwatch.laps(lambda _: bare.append(lap()))
    tokens = spec.inner.steps * spec.inner.batch_size * spec.data.seq_len
    return {"seconds": seconds, "bare_seconds": bare[WARM_UPS:], "tokens": tokens}
