"""Muon, an inner optimizer for a model's matrices (https://kellerjordan.github.io/posts/muon/).

It takes Nesterov momentum of the gradient, and then sets all singular values of that step to about 1, so that
rare directions are learnt as fast as common ones. The step is scaled to the size of AdamW's, so the two share
one learning rate. Its state is 4 bytes a parameter, which is half of AdamW's.

The result is that of `torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`. That class is not used, as it
takes no stacks of experts, and always iterates in bf16, which most CPUs only emulate.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from peer.inner.sharding import sharded_like, whole

ITERATIONS = 5
COEFFICIENTS = 3.4445, -4.775, 2.0315  # of x, x^3 and x^5 in the polynomial that each iteration applies
ADAMW_RMS = 0.2  # of a typical AdamW step, at a learning rate of 1
# Small matrices of one shape are iterated together, up to this many values, to save calls.
BATCH_VALUES = 2**18


class Muon(torch.optim.Optimizer):
    """A parameter with more than two dimensions is a stack of matrices. Under FSDP, all ranks must step."""

    def __init__(
        self, parameters: Iterable[Tensor], lr: float, momentum: float, weight_decay: float, *, bf16: bool
    ) -> None:
        super().__init__(parameters, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        self._dtype = torch.bfloat16 if bf16 else torch.float32

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            lr, momentum = group["lr"], group["momentum"]
            for batch in _by_shape(
                each for each in group["params"] if each.grad is not None and each.numel()
            ):
                directions = torch.stack([whole(self._direction(each, momentum)) for each in batch])
                steps = orthogonalise(directions, self._dtype)
                scale = ADAMW_RMS * math.sqrt(max(steps.shape[-2:]))
                for parameter, step in zip(batch, steps, strict=True):
                    parameter.mul_(1 - lr * group["weight_decay"])
                    parameter.add_(sharded_like(parameter, step), alpha=-lr * scale)

    def _direction(self, parameter: Tensor, momentum: float) -> Tensor:
        state, gradient = self.state[parameter], parameter.grad
        assert gradient is not None
        if not state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        return gradient.lerp(state["momentum_buffer"].lerp_(gradient, 1 - momentum), momentum)


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Newton-Schulz iteration, which brings each matrix's singular values to between about 0.7 and 1.2."""
    tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.flatten(0, -3)
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype)
    x = x.mT if tall else x
    linear, cubic, quintic = COEFFICIENTS
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return (x.mT if tall else x).to(matrices.dtype).reshape(matrices.shape)


def _by_shape(parameters: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    shapes: dict[torch.Size, list[Tensor]] = defaultdict(list)
    for each in parameters:
        shapes[each.shape].append(each)
    for shape, alike in shapes.items():
        count = max(BATCH_VALUES // shape.numel(), 1)
        yield from (alike[at : at + count] for at in range(0, len(alike), count))
