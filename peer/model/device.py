"""The device that a model runs on: which one, in what precision, and whether the model fits in its memory.

A CPU that runs out of memory gets the process killed without a word, so `require_memory` estimates the need
first, and refuses with a message. A GPU raises an error, which `explain_out_of_memory` turns into advice.

`quiet` and `evaluating` are here too, since nearly every call into transformers is made under one of them.
They change settings of the whole process, so use them only on the thread that builds and trains the model.
"""

import ctypes
import gc
import os
import platform
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from logging import CRITICAL
from pathlib import Path

import torch
from transformers.utils import logging

from peer.errors import BadInput, Failure
from peer.model.torch_builds import gpu_advice

# The host memory that one parameter takes, in bytes.
WEIGHT_BYTES = 4  # its value
STATE_BYTES = 8  # the shared weight and the outer momentum, which every peer holds for a trained parameter
HOST_BYTES = WEIGHT_BYTES + STATE_BYTES  # A peer that trains builds its model on the host first.
CPU_TRAINING_BYTES = 24  # Training on the CPU adds the gradient, and 8 bytes of AdamW's state.
SPARE_GPU_BYTES = 300_000_000  # for what CUDA allocates past torch, and for a desktop that grows

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_M_MMAP_THRESHOLD = -3  # in glibc's malloc.h
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def choose_device(name: str | None, warn: Callable[[str], None] = lambda _: None) -> torch.device:
    """The named device or, with no name, the best one: CUDA, then MPS, then the CPU.

    `warn` is told why, if the machine has a GPU that this torch cannot use.
    """
    wanted = {"cuda": "cuda:0", "mps:0": "mps", "cpu:0": "cpu"}.get(name or "", name)
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count() * _has_cuda())]
    available, fault = gpus + ["mps"] * torch.backends.mps.is_available() + ["cpu"], None
    for each in [each for each in available if wanted in (None, each)]:
        if each not in gpus or not (fault := _gpu_fault(each)):
            if wanted is None and each == "cpu" and (advice := gpu_advice(torch.__version__, fault)):
                warn(f"This peer uses the CPU, which is far slower, because {advice}")
            return torch.device(each)
        available.remove(each)
    advice = (
        gpu_advice(torch.__version__, fault) if str(name).startswith("cuda") and (fault or not gpus) else None
    )
    raise BadInput(
        f"--device {name} is not available{f', because {advice}' if advice else '.'} "
        f"Leave the flag out, or use one of: {', '.join(available)}."
    )


def _has_cuda() -> bool:
    with warnings.catch_warnings(action="ignore"):  # of an old driver, which `gpu_advice` explains
        return torch.cuda.is_available()


def _gpu_fault(name: str) -> str | None:
    """torch lists a card for which it has no kernels, and fails only when one is launched."""
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device=name).add(1).item()
    except RuntimeError as error:
        return str(error).strip().partition("\n")[0][:200]
    return None


def choose_precision(device: torch.device, precision: str) -> str:
    """What to compute in. Trained weights, gradients and optimizer state stay in fp32 either way."""
    if precision != "auto":
        return precision
    if device.type != "cuda":
        return "fp32"
    with torch.cuda.device(device):
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def claim_memory(device: torch.device) -> int:
    """The bytes of the device that this process may use.

    Under WSL2, a GPU that is full spills into the system's memory and crawls, where Linux raises an error. So
    torch is there given a limit, at which it raises that error itself.
    """
    if device.type != "cuda":
        return torch.mps.recommended_max_memory() if device.type == "mps" else machine_bytes()
    free, whole = torch.cuda.mem_get_info(device)
    usable = max(free + torch.cuda.memory_reserved(device) - SPARE_GPU_BYTES, 0)
    if "microsoft" in platform.release().lower():
        torch.cuda.set_per_process_memory_fraction(usable / whole, device)
    return usable


def release_freed_memory() -> None:
    """glibc keeps what the gradients took, for allocations of their size. A large array would come on top."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def release_model_memory() -> None:
    """For a pause. Drop all references to the model first."""
    if "torch._dynamo" in sys.modules:  # Compiled code holds on to its model.
        torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    release_freed_memory()


def keep_no_freed_memory() -> None:
    """Makes glibc give each large block back at once, which costs time.

    Under gradient checkpointing its heap would otherwise keep most of what that saves, in pieces.
    """
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_MMAP_THRESHOLD, 1 << 18)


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
    needed = sum(
        each.numel() * bytes_each if each.requires_grad else each.nbytes for each in model.parameters()
    )
    require_bytes(model, needed + sum(buffer.nbytes for buffer in model.buffers()))


def require_bytes(model: torch.nn.Module, needed: float) -> None:
    if needed > (available := machine_bytes()):
        parameters = sum(parameter.numel() for parameter in model.parameters())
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
    """Only CUDA's allocator has an exception of its own. cuBLAS and cuDNN allocate past it."""
    signs = "out of memory", "can't allocate memory", "STATUS_ALLOC_FAILED", "DEVICE_ALLOCATION_FAILED"
    return isinstance(error, torch.OutOfMemoryError) or any(words in str(error) for words in signs)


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
