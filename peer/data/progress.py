"""Tells the caller how far a long step has got, seldom enough to cost nothing."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]  # a label, bytes done, bytes in all

_STEP_BYTES = 1 << 18


class Meter:
    def __init__(self, progress: Progress | None, label: str, total: int) -> None:
        self._progress, self._label, self._total = progress, label, total
        self._shown = -_STEP_BYTES
        self.reach(0)

    def reach(self, done: int) -> None:
        done = min(done, self._total)  # a file may grow while it is read
        if self._progress and (done >= self._shown + _STEP_BYTES or self._shown < done == self._total):
            self._shown = done
            self._progress(self._label, done, self._total)
