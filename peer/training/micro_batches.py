"""Splits a batch into passes that fit in memory. The split changes a step only by rounding."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from peer.config.spec import RunSpec
from peer.errors import Failure
from peer.training.memory import is_out_of_memory
from peer.types import Notice

# Enough to keep each kind of device busy. Only CUDA reliably reports that memory has run out: elsewhere
# the system may swap or kill us instead, so those start small.
FIRST_TOKENS = {"cuda": 32_768, "mps": 4096, "cpu": 1024}

T = TypeVar("T")


def on_device(sequences: NDArray[np.int64], device: torch.device) -> torch.Tensor:
    tokens, on_cuda = torch.from_numpy(sequences.astype(np.int64)), device.type == "cuda"
    return (tokens.pin_memory() if on_cuda else tokens).to(device, non_blocking=on_cuda)


class MicroBatches:
    def __init__(
        self, spec: RunSpec, device: torch.device, most: int | None, notify: Callable[[Notice], None]
    ) -> None:
        self._size = most or max(1, FIRST_TOKENS[device.type] // spec.data.seq_len)
        self._device, self._notify = device, notify

    def run(self, sequences: NDArray[np.int64], work: Callable[[Sequence[torch.Tensor]], T]) -> T:
        """Calls `work` with the parts, and again with smaller ones for as long as memory runs out."""
        tokens, before = on_device(sequences, self._device), self._size
        while True:
            try:
                result = work(tokens.split(self._size) if len(tokens) > self._size else [tokens])
                break
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            # Outside the handler, whose traceback holds the activations.
            self._shrink(min(self._size, len(tokens)))
        if self._size < before:
            message = (
                f"{self._device} ran short of memory, so this peer now takes {self._size} sequences at a "
                "time. Its steps stay the same."
            )
            self._notify(Notice("memory", message))
        return result

    def _shrink(self, failed: int) -> None:
        if failed == 1:
            raise Failure(
                f"{self._device} has no room for even one sequence. Pass --gradient-checkpointing, free some "
                "memory, or use another --device."
            )
        self._size = (failed + 1) // 2
