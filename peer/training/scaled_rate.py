"""Applies the owner's factor to a script's learning rate, only during each step, so no scheduler sees it."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

PATIENCE_STEPS = 50  # A gradient scaler skips its first steps, and a second optimizer may step rarely.


class ScaledRate:
    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._optimizers, self._hooks = optimizers, ExitStack()
        self._own: list[tuple[dict[str, Any], Any]] = []  # the script's rates, during a step
        self._unused: dict[int, str] = {}  # the kinds of those whose hook has yet to run, by place
        self.factor, self._steps = 1.0, 0

    def set(self, factor: float) -> list[str]:
        """Returns the optimizers that cannot be scaled. At 1, they are all left as they were found."""
        self._hooks.close()
        self._restore()
        self.factor, self._steps, self._unused, unscaled = factor, 0, {}, []
        for place, each in enumerate(self._optimizers) if factor != 1 else ():
            has_rate = all(group.get("lr") is not None for group in each.param_groups)
            if has_rate and hasattr(each, "_optimizer_step_pre_hooks"):  # Some wrappers skip torch's set-up.
                self._unused[place] = type(each).__name__
                self._hooks.enter_context(each.register_step_pre_hook(partial(self._scale, place)))
                self._hooks.enter_context(each.register_step_post_hook(self._restore))
            else:
                unscaled.append(type(each).__name__)
        return unscaled

    def count_step(self) -> list[str]:
        """Returns, once for each factor, the optimizers whose step() the script seems never to call."""
        self._steps += 1
        return list(self._unused.values()) if self._steps == PATIENCE_STEPS else []

    def _scale(self, place: int, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._unused.pop(place, None)
        self._restore()  # A step that raised has had no second hook, and a subclass's may run both twice.
        self._own = [(group, group["lr"]) for group in optimizer.param_groups]
        for group, rate in self._own:
            group["lr"] = rate * self.factor

    def _restore(self, *_: object) -> None:
        for group, rate in self._own:
            group["lr"] = rate
        self._own = []
