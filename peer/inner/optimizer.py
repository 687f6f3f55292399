"""The inner optimizer, which a peer steps alone between syncs, and its learning-rate schedule.

`build_optimizers` returns one torch optimizer for each kind of parameter: AdamW for all, or Muon (muon.py)
for the matrices and AdamW for the rest. CONTRIBUTING.md says how to add another. `InnerOptimizer` steps all
of them, scales each one's base rate by the schedule, and saves and restores whatever state they keep, on a
single device and on an island alike. An optimizer fits here if:

- each value of its state is a tensor that is a scalar or has its parameter's shape;
- a state of zeros means the same to it as no state, since zeros are saved for an unused parameter;
- for --shard, it can step DTensors, which is what FSDP makes of the parameters.

`InnerLoop` (loop.py) calls all of this on the training thread. The state never leaves its peer, but it is
saved in the peer's folder, so the names of its tensors must stay readable. A script that uses the library
brings its own optimizers, which script.py looks after.
"""

import math
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from peer.config.spec import InnerSpec
from peer.inner.muon import Muon
from peer.model.frozen import is_matrix

FLOOR = 0.1  # the last learning rate, as a part of the peak
MAX_WARMUP = 0.1  # of data.max_epochs, which for a small text may be only a few steps
WSD_DECAY = 0.2  # the part of the run in which `wsd` decays

Parameters = Mapping[str, torch.nn.Parameter]  # by name


def build_optimizers(
    parameters: Parameters, inner: InnerSpec, matrices: Collection[str], *, bf16: bool
) -> list[torch.optim.Optimizer]:
    """Give each parameter to exactly one optimizer, whose `lr` is its rate at the peak of the schedule.

    Choose by a parameter's name and its number of dimensions, not by its size. This is also called with small
    stand-ins for the parameters, to find out what state the optimizers keep. `matrices` is what
    `hidden_matrices` gave, and `bf16` is whether this peer computes in that.
    """
    for_muon = [name for name in parameters if name in matrices and inner.optimizer == "muon"]
    rest = {name: each for name, each in parameters.items() if name not in for_muon}
    # Decay would pull a norm's gains towards 0, whereas their neutral value is 1.
    decayed = [rest.pop(name) for name in list(rest) if rest[name].ndim >= 2 and not name.endswith("bias")]
    groups: list[dict[str, Any]] = [
        {"params": decayed, "weight_decay": inner.weight_decay},
        {"params": list(rest.values()), "weight_decay": 0.0},
    ]
    optimizers: list[torch.optim.Optimizer] = []
    if groups := [group for group in groups if group["params"]]:
        optimizers.append(torch.optim.AdamW(groups, inner.lr, inner.betas, fused=True))
    if for_muon:
        own = [parameters[name] for name in for_muon]
        optimizers.append(Muon(own, inner.lr, inner.betas[0], inner.weight_decay, bf16=bf16))
    return optimizers


def hidden_matrices(model: PreTrainedModel) -> set[str]:
    """The names of the weights of linear layers, adapters and fused experts, but not of the output layer.

    The other parameters, such as embeddings, are not maps from one hidden state to the next.
    """
    head = getattr(model.get_output_embeddings(), "weight", None)
    return {
        f"{prefix}.{name}"
        for prefix, layer in model.named_modules()
        for name, each in layer.named_parameters(recurse=False)
        if is_matrix(prefix, layer, each) and each is not head
    }


def learning_rate(inner: InnerSpec, rounds: int, round: int, fraction: float, spent: float = 0.0) -> float:
    """A linear warm-up, the schedule's way down to the floor, then flat. It follows the run, not this peer.

    `round` counts the commits so far, and `fraction` is the part of this round that has passed. A timed round
    counts as `inner.steps` steps, however many a peer takes in it. The schedule follows `spent`, the part of
    data.max_epochs that is used up, if that is further along.
    """
    step = (round + fraction) * inner.steps
    if step < inner.warmup_steps and spent < MAX_WARMUP:
        return inner.lr * min(1.0, max((step + 1) / inner.warmup_steps, spent / MAX_WARMUP))
    decay_steps = (inner.decay_rounds or rounds) * inner.steps - inner.warmup_steps
    progress = min(1.0, (step - inner.warmup_steps) / decay_steps) if decay_steps > 0 else 1.0
    progress = max(progress, min(spent, 1.0))
    if inner.schedule == "wsd":
        return inner.lr * min(1.0, FLOOR + (1 - FLOOR) * (1 - progress) / WSD_DECAY)
    return inner.lr * (FLOOR + (1 - FLOOR) * (1 + math.cos(math.pi * progress)) / 2)


class InnerOptimizer:
    """The optimizers of `build_optimizers`, as one. Their state is a dict of tensors named KEY/PARAMETER.

    KEY is the optimizer's own, such as AdamW's `step`, `exp_avg` and `exp_avg_sq`. torch's
    `get_optimizer_state_dict` is not used: it steps an optimizer that has no state yet, and omits the
    parameters that have had no gradient, whereas we need every name and shape before any step.
    """

    def __init__(
        self, parameters: Parameters, inner: InnerSpec, matrices: Collection[str], *, bf16: bool = False
    ) -> None:
        self._parameters, self._inner = parameters, inner
        self._build = partial(build_optimizers, inner=inner, matrices=matrices, bf16=bf16)
        self._templates = _state_templates(parameters, self._build)
        self.reset_state()

    def reset_state(self) -> None:
        self._optimizers = self._build(self._parameters)
        for group in self.param_groups:
            group["initial_lr"] = group["lr"]

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def step(self, rate: float) -> None:
        """`rate` is what the schedule has made of `inner.lr`. Each base rate is scaled in proportion."""
        for group in self.param_groups:
            # In this order, a group whose base rate is inner.lr gets `rate` to the last bit.
            group["lr"] = rate * (group["initial_lr"] / self._inner.lr)
        for optimizer in self._optimizers:
            optimizer.step()

    def templates(self) -> dict[str, torch.Tensor]:
        """For each name in the state, a tensor with its shape and sharding. The values mean nothing."""
        return {
            f"{key}/{name}": like for name, state in self._templates.items() for key, like in state.items()
        }

    def state_dict(self) -> dict[str, torch.Tensor]:
        """The optimizers' own tensors, not copies. A parameter that has had no gradient gets zeros."""
        states = {each: state for optimizer in self._optimizers for each, state in optimizer.state.items()}
        tensors = {}
        for name, parameter in self._parameters.items():
            state = states.get(parameter)
            for key, like in self._templates[name].items():
                tensors[f"{key}/{name}"] = state[key] if state else torch.zeros(like.shape)
        return tensors

    def load_state_dict(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """`tensors` must match `templates`. torch moves them to the devices where it wants them."""
        names = {parameter: name for name, parameter in self._parameters.items()}
        for optimizer in self._optimizers:
            own = [names[each] for group in optimizer.param_groups for each in group["params"]]
            state = {
                index: {key: tensors[f"{key}/{name}"] for key in self._templates[name]}
                for index, name in enumerate(own)
            }
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def _state_templates(
    parameters: Parameters, build: Callable[[Parameters], list[torch.optim.Optimizer]]
) -> dict[str, dict[str, torch.Tensor]]:
    """By parameter and key, a tensor that is shaped as that piece of state: the parameter, or a scalar.

    torch creates an optimizer's state in its first step, so one step is taken on stand-ins.
    """
    stand_ins = {name: torch.nn.Parameter(torch.zeros([2] * each.ndim)) for name, each in parameters.items()}
    for each in stand_ins.values():
        each.grad = torch.ones_like(each)
    states: dict[torch.Tensor, dict[str, torch.Tensor]] = {}
    for optimizer in build(stand_ins):
        optimizer.step()
        states |= optimizer.state
    templates = {}
    for name, stand_in in stand_ins.items():
        like = {stand_in.shape: parameters[name], torch.Size(): torch.zeros(())}
        state = states.get(stand_in, {})
        assert all(value.shape in like for value in state.values()), f"{name}'s state has an unusable shape"
        templates[name] = {key: like[value.shape] for key, value in state.items()}
    return templates
