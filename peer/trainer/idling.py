"""--when-idle: leaves the run while other programs need the machine, and joins it again afterwards."""

import gc
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from peer.config.machine import MachineSettings
from peer.trainer.load import Load
from peer.training.device import choose_device

READING_SECONDS = 1.0
READINGS, BUSY_READINGS = 4, 3  # Opening a window is no reason to leave.
CALM_SECONDS, MAX_CALM_SECONDS = 15.0, 480.0
SHORT_STAY_SECONDS = 120.0


class Manners:
    """Decides when to leave and when to come back. Each short stay doubles the calm that a return needs."""

    def __init__(self) -> None:
        self.calm_seconds = CALM_SECONDS
        self._needs: deque[str | None] = deque(maxlen=READINGS)
        self._busy_at = self._returned_at = -math.inf

    def must_leave(self, need: str | None, now: float) -> bool:
        if not self._is_busy(need, now):
            return False
        short = now - self._returned_at < SHORT_STAY_SECONDS
        self.calm_seconds = min(2 * self.calm_seconds, MAX_CALM_SECONDS) if short else CALM_SECONDS
        return True

    def may_come(self, need: str | None, now: float) -> bool:
        if self._is_busy(need, now) or need or now - self._busy_at < self.calm_seconds:
            return False
        if self._busy_at > -math.inf:  # The first start is no return.
            self._returned_at = now
        self._needs.clear()
        return True

    def _is_busy(self, need: str | None, now: float) -> bool:
        self._needs.append(need)
        busy = need is not None and sum(map(bool, self._needs)) >= BUSY_READINGS
        if busy:
            self._busy_at = now
        return busy


class Watch:
    def __init__(self, settings: MachineSettings, say: Callable[[str], None]) -> None:
        device = choose_device(settings.device)
        gpu = f"GPU-{torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else None
        self._load, self._manners = Load(gpu, lambda text: say(f"note: {text}")), Manners()
        self._say, self._compiles = say, settings.compile
        self._paused = False

    def await_calm(self) -> None:
        """Call once nothing refers to the model any more."""
        if self._paused:
            if self._compiles:
                torch.compiler.reset()
            gc.collect()
            torch.cuda.empty_cache()
            self._say(f"Paused until the machine has been idle for {self._manners.calm_seconds:g} s.")
        while True:
            time.sleep(READING_SECONDS)
            need = self._load.need()
            if self._manners.may_come(need, time.monotonic()):
                break
            if need and not self._paused:
                self._paused = True
                self._say(f"Waiting until the machine is idle: other programs use {need}.")
        if self._paused:
            self._say("The machine is idle. Joining the run.")

    @contextmanager
    def guarding(self, leave: Callable[[str], None]) -> Iterator[None]:
        """Inside, another thread calls `leave` with the reason, at most once."""
        done = threading.Event()

        def guard() -> None:
            while not done.wait(READING_SECONDS):
                need = self._load.need()
                if self._manners.must_leave(need, time.monotonic()):
                    self._paused = True
                    return leave(f"other programs use {need}")

        thread = threading.Thread(target=guard, name="when-idle", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
