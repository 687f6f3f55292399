"""Chooses where, and in what precision, this peer trains.

Keeps transformers' advice and progress bars off the terminal, which shows the run's own.

Says that a model does not fit, before the system kills the process without a word.
"""

import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from logging import CRITICAL
from pathlib import Path
from typing import Literal

import torch
from transformers.utils import logging

from peer.errors import BadInput, Failure


@contextmanager
def quiet() -> Iterator[None]:
    """Cheap only inside another: changing a level visits every logger, and takes 2% of a `tiny` step."""
    with warnings.catch_warnings(action="ignore"), ExitStack() as undo:
        if (verbosity := logging.get_verbosity()) != CRITICAL:
            logging.set_verbosity(CRITICAL)
            undo.callback(logging.set_verbosity, verbosity)
        if logging.is_progress_bar_enabled():
            logging.disable_progress_bar()
            undo.callback(logging.enable_progress_bar)
        yield


def set_up_processor(threads: int | None) -> None:
    """Call before torch computes anything, since its threads copy the mode of floats as they start."""
    # Training soon makes denormals, and Intel's processors are very slow on those.
    torch.set_flush_denormal(True)
    if threads:
        torch.set_num_threads(threads)


def choose_device(name: str | None) -> torch.device:
    """The named device or, with no name, the best one: CUDA, then MPS, then the CPU."""
    available = [f"cuda:{index}" for index in range(torch.cuda.device_count() * torch.cuda.is_available())]
    available += ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    if name is None:
        return torch.device(available[0])
    wanted = {"cuda": "cuda:0", "mps:0": "mps", "cpu:0": "cpu"}.get(name, name)
    if wanted not in available:
        build = name.startswith("cuda") and not torch.backends.cuda.is_built()
        raise BadInput(
            f"--device {name} is not available{' (this torch was built without CUDA)' if build else ''}. "
            f"Leave the flag out, or use one of: {', '.join(available)}."
        )
    return torch.device(wanted)


def use_bf16(device: torch.device, precision: Literal["auto", "fp32", "bf16"]) -> bool:
    """Whether to compute in bf16. Weights, gradients and moments stay in fp32 either way."""
    if precision != "auto":
        return precision == "bf16"
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))


WEIGHT_BYTES = 4  # and a frozen parameter takes no more
# Bytes a trained parameter. Every peer's host holds the shared weights and the outer momentum, and one that
# trains builds the model there. Training on the CPU adds the gradient and Adam's two moments.
STATE_BYTES = 8
HOST_BYTES = WEIGHT_BYTES + STATE_BYTES
CPU_TRAINING_BYTES = 24

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def machine_bytes() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int(Path(path).read_text("utf-8")))
    return min(limits)


def require_memory(model: torch.nn.Module, bytes_each: int) -> None:
    """`model` may be on the meta device."""
    parameters = sum(parameter.numel() for parameter in model.parameters())
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    needed = trained * bytes_each + (parameters - trained) * WEIGHT_BYTES
    needed += sum(buffer.nbytes for buffer in model.buffers())
    if needed > (available := machine_bytes()):
        raise Failure(
            f"A model of {parameters:,} parameters needs at least {needed / 1e9:.1f} GB of memory, and this "
            f"machine has {available / 1e9:.1f} GB. Use a larger machine, or found a run with model.lora or "
            "a smaller model (a size that model.config leaves out gets transformers' large default)."
        )


def require_room_for_state(trained: int) -> None:
    if (needed := trained * STATE_BYTES) > (available := machine_bytes()):
        raise Failure(
            f"Holding {trained:,} parameters needs at least {needed / 1e9:.1f} GB of memory, and this "
            f"machine has {available / 1e9:.1f} GB. Use a larger machine."
        )


def is_out_of_memory(error: RuntimeError) -> bool:
    # Only CUDA's allocator has an exception of its own.
    return isinstance(error, torch.OutOfMemoryError) or any(
        words in str(error) for words in ("out of memory", "can't allocate memory")
    )


@contextmanager
def explain_out_of_memory(message: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise Failure(message) from error
        raise
