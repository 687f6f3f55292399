"""The device that a model runs on: which one, in what precision, and whether the model fits in its memory.

A CPU that runs out of memory gets the process killed without a word, so `require_memory` estimates the need
first, and refuses with a message. A GPU raises an error, which `explain_out_of_memory` turns into advice.

`quiet` and `evaluating` are here too, since nearly every call into transformers is made under one of them.
They change settings of the whole process, so use them only on the thread that builds and trains the model.
"""

import ctypes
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

# The host memory that one parameter takes, in bytes.
WEIGHT_BYTES = 4  # its value, which is all that a frozen parameter has
STATE_BYTES = 8  # the shared weight and the outer momentum, which every peer holds for a trained parameter
HOST_BYTES = WEIGHT_BYTES + STATE_BYTES  # A peer that trains builds its model on the host first.
CPU_TRAINING_BYTES = 24  # Training on the CPU adds the gradient, and 8 bytes of AdamW's state.

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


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
    """Whether to compute in bf16. Weights, gradients and optimizer state stay in fp32 either way."""
    if precision != "auto":
        return precision == "bf16"
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))


def release_freed_memory() -> None:
    """glibc keeps what the gradients took, for allocations of their size. A large array would come on top."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def set_up_processor(threads: int | None) -> None:
    """Call before torch computes anything, since its threads copy the mode of floats as they start."""
    # Training soon makes denormals, and Intel's processors are very slow on those.
    torch.set_flush_denormal(True)
    if threads:
        torch.set_num_threads(threads)


# Memory


def machine_bytes() -> int:
    """This machine's memory, or its container's limit if that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int(Path(path).read_text("utf-8")))
    return min(limits)


def require_memory(model: torch.nn.Module, bytes_each: int) -> None:
    """Refuse a model that can't fit, at `bytes_each` a trained parameter. It may be on the meta device."""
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
    """Refuse a run whose shared state, with so many trained parameters, can't fit on this machine."""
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
    """Turn torch's error for a lack of memory into a Failure with this message."""
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise Failure(message) from error
        raise


# Calling transformers


@contextmanager
def quiet() -> Iterator[None]:
    """Keep transformers' advice and progress bars off the terminal, which shows the run's own.

    This is cheap only inside another `quiet`. Changing a log level visits every logger, which takes 2% of a
    step of the `tiny` preset.
    """
    with warnings.catch_warnings(action="ignore"), ExitStack() as undo:
        if (verbosity := logging.get_verbosity()) != CRITICAL:
            logging.set_verbosity(CRITICAL)
            undo.callback(logging.set_verbosity, verbosity)
        if logging.is_progress_bar_enabled():
            logging.disable_progress_bar()
            undo.callback(logging.enable_progress_bar)
        yield


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Run the model quietly, without dropout or gradients. Its mode and the CPU's random state are kept."""
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad(), quiet(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        model.train(was_training)
