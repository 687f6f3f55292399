"""Says that a model does not fit, before the system kills the process without a word."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from peer.errors import Failure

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
