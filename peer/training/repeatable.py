"""Makes a forward and backward pass give the same bits each time on one machine."""

import os
from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")


class Repeatable:
    """Asks torch for deterministic kernels, until the model turns out to need one that has none."""

    def __init__(self, device: torch.device, rank: int | None = None) -> None:
        """An island's rank gets dropout masks of its own, and never asks: it can't start a pass twice."""
        self._device, self._rank = device, rank or 0
        self._possible = rank is None
        # Some torch releases call cuBLAS deterministic only with this.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        # Deterministic mode would otherwise write to every new tensor first.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]

    def run(self, seed: int, work: Callable[[], T]) -> T:
        """`work` may be started twice."""
        if self._possible:
            mode = torch.get_deterministic_debug_mode()
            # Not "warn", under which CUDA's attention keeps its unrepeatable backward pass.
            torch.set_deterministic_debug_mode("error")
            try:
                self._seed(seed)
                return work()
            except RuntimeError as error:
                if "deterministic" not in str(error).lower():
                    raise
                self._possible = False
            finally:
                torch.set_deterministic_debug_mode(mode)
        self._seed(seed)
        return work()

    def _seed(self, seed: int) -> None:
        seed ^= self._rank
        # torch.manual_seed takes a stack trace for each kind of device that is not in use.
        torch.default_generator.manual_seed(seed)
        if self._device.type == "cuda":
            torch.cuda.default_generators[self._device.index or 0].manual_seed(seed)
        elif self._device.type == "mps":
            torch.mps.manual_seed(seed)
