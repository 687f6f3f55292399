"""Measures training speed: a real peer's beside a bare PyTorch loop's, and that of each way to pack chats.

A shared core's speed drifts by a fifth within seconds, so whatever is compared takes short turns on one core.
suite.py and checks/gpu.py call `measure`.
"""

import os
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from peer.config.loading import load_spec, override
from peer.config.machine import MachineSettings
from peer.config.spec import RunSpec, resolve
from peer.data.conversations import conversation
from peer.data.packing import SequencePacker
from peer.data.tokenizer import Tokenizer
from peer.faults import inject
from peer.inner.loop import InnerLoop
from peer.model.build import build_model
from peer.model.device import choose_precision, set_up_processor
from peer.report.display import Display, SafeStream
from peer.runtime.launch import complete
from peer.runtime.models import ModelLoader
from peer.storage.folder import PeerFolder
from scripts.benchmarks.stopwatch import LAPS, WARM_UPS, Stopwatch, StopwatchClient
from tests.processes.lab import Lab


class Workload(NamedTuple):
    device: str
    changes: str  # to the tiny preset
    steps: int  # in a turn
    turns: int  # in a lap


LLAMA = "model.config.hidden_size={} model.config.intermediate_size={} model.config.num_hidden_layers={}"
# The smaller the step, the more a peer's own bookkeeping shows.
WORKLOADS = {
    "tiny": Workload("cpu", "", 4, 50),
    "5M": Workload("cpu", LLAMA.format(256, 740, 6), 1, 12),
    "150M on CUDA": Workload(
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
    client = StopwatchClient(stopwatch)

    @inject("step")
    def _(worker: Any) -> None:
        if not worker.progress.steps:
            _keep_to_one_core()
            client.wait()
        elif worker.progress.steps % steps == 0:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            client.wait()
            client.wait()


def bare_loop(spec: RunSpec, device: torch.device, steps: int) -> Callable[[], float]:
    inner, model = spec.inner, build_model(spec.model.config, spec.seed).to(device).train()
    weights = list(model.parameters())
    optimizer = torch.optim.AdamW(weights, lr=inner.lr, weight_decay=inner.weight_decay, fused=True)
    bf16 = choose_precision(device, "auto") == "bf16"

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


def measure(load: Workload, root: Path, peer_flags: Sequence[str] = ()) -> dict[str, Any]:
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
        stopwatch.accept(1, lambda: peer.status is None or peer.wait())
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


VOCABULARIES = {"community": 49_152, "paper-400m": 32_100, "tiny": 257}
TRAINER_BATCH, TRAINER_STEPS = 8, 12  # The first is the Trainer's default.


def against_trainer(preset: str, device: torch.device, scratch: Path) -> float:
    """Our tokens a second over those of the transformers Trainer with bf16, on a preset's model.

    Both take steps of 32 random sequences, with all else at its default. The first two steps are not timed.
    """
    from transformers import Trainer, TrainerCallback, TrainingArguments

    spec = load_spec(preset, [f"inner.batch_size={4 * TRAINER_BATCH}"])
    spec = resolve(spec, spec.model.config | {"vocab_size": VOCABULARIES[preset]})
    batch = np.random.default_rng(0).integers(
        VOCABULARIES[preset], size=(spec.inner.batch_size, spec.data.seq_len)
    )
    times: list[float] = []

    def lap() -> None:
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.monotonic())

    loader, settings = ModelLoader(spec, scratch, Display(0, SafeStream(None))).fitted(
        MachineSettings(), device
    )
    loop = InnerLoop(loader.hollow().model, spec, device, settings, print)
    for _ in range(TRAINER_STEPS):
        loop.step(batch, 0, 0.0, bool)
        lap()
    del loop
    timer = TrainerCallback()
    timer.on_step_end = lambda *_, **__: lap()
    arguments = TrainingArguments(
        str(scratch), max_steps=TRAINER_STEPS, gradient_accumulation_steps=4, bf16=True,
        use_cpu=device.type == "cpu", save_strategy="no", report_to=[], disable_tqdm=True,
    )  # fmt: skip
    rows = [{"input_ids": row, "labels": row} for row in batch] * TRAINER_STEPS
    Trainer(loader.hollow().model, arguments, train_dataset=rows, callbacks=[timer]).train()
    return (times[-1] - times[TRAINER_STEPS + 1]) / (times[TRAINER_STEPS - 1] - times[1])


def packing(config: str, device: str, compile: bool, steps: int, sets: list[str]) -> None:
    """Learnt tokens a second under each data.packing, on short chats.

    The layouts take turns, and a CPU is timed by one thread's own clock, so that other work matters little.
    """
    torch.set_num_threads(1)
    clock = time.process_time if torch.device(device).type == "cpu" else time.perf_counter

    spec, bundle = complete(load_spec(config, sets), own_data=True)
    tokenizer, shape = Tokenizer(bundle), (spec.inner.batch_size, spec.data.seq_len)
    model = ModelLoader(spec, None, Display(0, SafeStream(None))).hollow().model
    turns = [{"role": "user", "content": "When?"}, {"role": "assistant", "content": "On Tuesdays at seven."}]
    chats = [conversation(turns, "")] * (shape[0] * shape[1] // 16)
    cases = {}
    for layout in dict.fromkeys(["joined", spec.data.packing, "padded"]):
        tokens = np.concatenate(list(SequencePacker(tokenizer, shape[1], layout).lay_out(chats)))
        settings, run = MachineSettings(compile=compile), override(spec, [f"data.packing={layout}"])
        batch = np.resize(tokens, shape).astype(np.int64)
        cases[layout] = InnerLoop(model, run, torch.device(device), settings, print), batch, []
    for _ in range(1 + steps):
        for loop, batch, laps in cases.values():
            began = clock()
            loop.step(batch, 0, 0.0, lambda: False).item()
            laps.append(clock() - began)
    for layout, (_, batch, laps) in cases.items():
        rate = batch.size / statistics.median(laps[1:])
        print(f"{layout}: {rate:,.0f} tokens a second, {rate * (batch >= 0).mean():,.1f} learnt")
