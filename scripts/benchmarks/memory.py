"""Measures what frozen weights and the loss take, and compares `peer.check`'s estimates with real peaks.

Each measurement has a new process, whose memory is read from Linux's /proc.
"""

import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import peer.model  # noqa: F401  It must load before transformers does.

# isort: split
import torch

from peer.config.loading import load_spec
from peer.model.build import build_model
from peer.model.device import release_freed_memory
from peer.model.frozen import VALUE_BYTES, bitsandbytes
from peer.model.loss import ChunkedLoss
from peer.report.display import Display, SafeStream
from peer.runtime.launch import complete
from peer.runtime.models import ModelLoader
from tests.processes.lab import LOOPBACK

SMALL, LARGER = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M-Instruct"
TUNING = "--config finetune --set data.seq_len=512 --set model.pretrained="
ESTIMATED = {
    "135M, fp32": f"{TUNING}{SMALL} --frozen-dtype fp32",
    "135M, bf16": f"{TUNING}{SMALL} --frozen-dtype bf16",
    "135M, nf4": f"{TUNING}{SMALL} --frozen-dtype nf4",
    "360M, nf4, checkpointing": f"{TUNING}{LARGER} --frozen-dtype nf4 --gradient-checkpointing",
    "360M, bf16, steps in bf16": f"{TUNING}{LARGER} --frozen-dtype bf16 --precision bf16",
    "135M, all weights": f"{TUNING}{SMALL} --set model.lora=null",
    "community": "--config community --set inner.batch_size=2",
    # The estimates were not fitted to these:
    "360M, fp32": f"{TUNING}{LARGER} --frozen-dtype fp32",
    "distilgpt2, bf16": f"{TUNING}distilbert/distilgpt2 --frozen-dtype bf16",
    "paper-60m": "--config paper-60m --set inner.batch_size=2",
}


def _bytes(field: str) -> int:
    lines = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(lines[field].split()[0])


def _reset_peak() -> int:
    release_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")
    return _bytes("VmRSS")


def _apart(function: Callable[..., Any], *args: object) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, args)


def frozen() -> None:
    """The bytes that a frozen parameter of SmolLM2-135M takes, by --frozen-dtype."""
    spec = complete(load_spec("finetune", [f"model.pretrained={SMALL}"]), own_data=True)[0]
    print(
        "| Bytes a parameter | The layers | All tensors | The process | Its peak while loading |\n"
        + "|---" * 5
        + "|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        ModelLoader(spec, Path(scratch, "frozen"), Display(0, SafeStream(None))).base()
        for dtype in VALUE_BYTES:
            figures = _apart(_held, spec, Path(scratch, "frozen"), dtype)
            print(f"| {dtype} | " + " | ".join(f"{each:.2f}" for each in figures) + " |")


def _held(spec: Any, path: Path, dtype: Any) -> list[float]:
    loader = ModelLoader(spec, path, Display(0, SafeStream(None)), frozen_dtype=dtype)
    empty, _ = loader.outline(), bitsandbytes()
    before = _reset_peak()
    model = loader.awaiting_state().model

    def total(module: torch.nn.Module, size: Callable[[torch.Tensor], int], *, trained: bool = False) -> int:
        return sum(
            size(each) for each in (*module.parameters(), *module.buffers()) if each.requires_grad == trained
        )

    def nbytes(tensor: torch.Tensor) -> int:
        return tensor.nbytes

    before += total(model, nbytes, trained=True)
    sizes = total(model, nbytes), _bytes("VmRSS") - before, _bytes("VmHWM") - before
    layers = total(model.model.layers, nbytes) / total(empty.model.layers, torch.numel)
    return [layers, *(each / total(empty, torch.numel) for each in sizes)]


def loss() -> None:
    """The memory and time of the `community` preset's loss at 4 x 1,024 tokens, whole and in chunks.

    The model has no layers here but its embedding and output, so that the loss is all that is measured.
    """
    results = {name: _apart(_loss_pass, name == "chunked") for name in ("whole", "chunked")}
    for name, (peak, seconds, value, _) in results.items():
        print(f"{name}: {peak / 1e6:,.0f} MB, {seconds:.2f} CPU seconds, loss {value:.6f}")
    whole, chunked = (torch.from_numpy(each[-1]) for each in results.values())
    print(f"the gradients differ by {(whole - chunked).norm() / whole.norm():.1e} of their norm")


def _loss_pass(in_chunks: bool) -> tuple[int, float, float, Any]:
    torch.set_num_threads(1)
    model = build_model(
        load_spec("community", []).model.config | {"vocab_size": 49_152, "num_hidden_layers": 1}, 0
    )
    del model.model.layers[0]
    chunked = ChunkedLoss(model, torch.device("cpu"))
    chunked.fits &= in_chunks
    tokens, times = torch.randint(49_152, (4, 1024), generator=torch.Generator().manual_seed(0)), []
    before = _reset_peak()
    for _ in range(3):
        model.zero_grad()
        began = time.process_time()
        with chunked.in_use():
            value = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        value.backward()
        times.append(time.process_time() - began)
    return _bytes("VmHWM") - before, min(times), value.item(), model.lm_head.weight.grad.numpy()


def estimates(only: str) -> None:
    """peer.check's estimate of a peer's memory on the CPU, beside the peak that it measures in real steps."""
    print("| GB | Estimated | Measured | Ratio |\n" + "|---" * 4 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "text.txt").write_text("\n".join(topics.values()))
        command = [
            sys.executable,
            "-m",
            "peer.check",
            "--json",
            "--device=cpu",
            "--data",
            f"{scratch}/text.txt",
        ]
        for name, flags in ESTIMATED.items():
            if only not in name:
                continue
            outputs = (
                subprocess.check_output(
                    [*command, "--host-maddrs", LOOPBACK, *flags.split(), *more], stderr=subprocess.DEVNULL
                )
                for more in (["--reachable=1"], [])
            )
            estimated, measured = (json.loads(each)["measured"]["memory"]["peak_bytes"] for each in outputs)
            print(
                f"| {name} | {estimated / 1e9:.2f} | {measured / 1e9:.2f} | {estimated / measured:.2f} |",
                flush=True,
            )
