"""What a script's peer keeps to itself across restarts: any optimizers' state, and its unshared buffers.

It is stored without pickle, as the bytes of each tensor and a JSON tree that names them.
"""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from peer.training.buffers import persistent_buffers
from peer.types import Notice

_TREE = "tree"
_STATEFUL_OPTIONS = "amsgrad", "centered", "momentum"  # Each adds to the state of one of torch's optimizers.


class LocalState:
    def __init__(
        self,
        model: torch.nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        notify: Callable[[Notice], None],
        shared: Collection[str] = (),
    ) -> None:
        """`shared` names the buffers that are part of the run's state, and so are not kept here."""
        self._model, self._optimizers, self._notify = model, optimizers, notify
        self._shared, self._warned = shared, False
        # Some optimizers, such as Adagrad, cannot begin from an empty state.
        self._fresh = {name: tensor.clone() for name, tensor in self.moments().items()}
        # A script may use NaN for "none yet".
        self._sound = persistent_buffers(model).keys() - self._with_nan()

    def moments(self) -> dict[str, torch.Tensor]:
        tensors: dict[str, torch.Tensor] = {}
        tree = {
            "kinds": self._kinds(),
            "options": self._options(),
            "states": [self._packed_state(optimizer, tensors) for optimizer in self._optimizers],
            "buffers": pack(self._buffers(), tensors),
        }
        return tensors | {_TREE: torch.frombuffer(bytearray(json.dumps(tree).encode()), dtype=torch.uint8)}

    def restore_moments(self, tensors: Mapping[str, torch.Tensor]) -> None:
        if tensors and (changed := self._restore(tensors)):
            now, before = [type(each).__name__ for each in changed], [k[0] for k in _tree(tensors)["kinds"]]
            how = "" if set(now).isdisjoint(before) else " with other parameters or options"
            raise ValueError(f"the script has {' and '.join(now)} where it had {' and '.join(before)}{how}")

    def clear_moments(self) -> None:
        """Buffers go back too, since a running mean never recovers from a NaN."""
        for changed in self._restore({name: tensor.clone() for name, tensor in self._fresh.items()}):
            changed.state.clear()

    def _restore(self, tensors: Mapping[str, torch.Tensor]) -> list[torch.optim.Optimizer]:
        """Returns the optimizers that no saved state fits."""
        tree, buffers, options, changed = _tree(tensors), self._buffers(), self._options(), []
        for name, saved in unpack(tree["buffers"], tensors).items():
            if name in buffers and buffers[name].shape == saved.shape:
                buffers[name].detach().copy_(saved)
        keys, states = list(zip(tree["kinds"], tree.get("options", options), strict=False)), tree["states"]
        for optimizer, key in zip(self._optimizers, zip(self._kinds(), options, strict=True), strict=True):
            if key in keys:
                state = unpack(states.pop(keys.index(key)), tensors)
                keys.remove(key)
                # The groups hold the learning rate, which is the script's to set.
                optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
            else:
                changed.append(optimizer)
        return changed

    def has_new_nan(self) -> bool:
        return not self._sound.isdisjoint(self._with_nan())

    def _with_nan(self) -> set[str]:
        buffers = persistent_buffers(self._model).items()
        return {name for name, each in buffers if each.is_floating_point() and each.isnan().any()}

    def _kinds(self) -> list[Any]:
        """A state is listed by the parameters' places in the groups."""
        names = {id(each): name for name, each in self._model.named_parameters()}
        return [
            [type(optimizer).__name__]
            + [names.get(id(each)) for group in optimizer.param_groups for each in group["params"]]
            for optimizer in self._optimizers
        ]

    def _options(self) -> list[list[str]]:
        return [
            [key for key in _STATEFUL_OPTIONS if any(group.get(key) for group in optimizer.param_groups)]
            for optimizer in self._optimizers
        ]

    def _buffers(self) -> dict[str, torch.Tensor]:
        buffers = persistent_buffers(self._model)
        return {name: each for name, each in buffers.items() if name not in self._shared}

    def _packed_state(self, optimizer: torch.optim.Optimizer, tensors: dict[str, torch.Tensor]) -> Any:
        try:
            return pack(optimizer.state_dict()["state"], tensors)
        except TypeError as error:
            if not self._warned:
                self._warned = True
                problem = f"{type(optimizer).__name__}'s state holds {error}, which cannot be saved"
                self._notify(Notice("optimizer", f"{problem}. After a restart, it starts afresh."))
            return pack({}, tensors)


def _tree(tensors: Mapping[str, torch.Tensor]) -> Any:
    return json.loads(tensors[_TREE].numpy().tobytes())


def pack(value: object, tensors: dict[str, torch.Tensor]) -> Any:
    """As JSON values. Its tensors are added to `tensors` as bytes, since numpy has no bf16."""
    if isinstance(value, torch.Tensor):
        key = str(len(tensors))
        tensors[key] = value.detach().to_dense().cpu().contiguous().reshape(-1).view(torch.uint8)
        return {"tensor": key, "dtype": str(value.dtype).removeprefix("torch."), "shape": list(value.shape)}
    if isinstance(value, dict):
        return {"dict": [[pack(key, tensors), pack(item, tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [pack(item, tensors) for item in value]}
    if value is None or isinstance(value, int | float | str):
        return value
    raise TypeError(f"a {type(value).__name__}")


def unpack(packed: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    match packed:
        case {"tensor": key, "dtype": dtype, "shape": shape}:
            data, kind = tensors[key], getattr(torch, dtype)
            return data.view(kind).reshape(shape) if len(data) else torch.empty(shape, dtype=kind)
        case {"dict": items}:
            return {unpack(key, tensors): unpack(item, tensors) for key, item in items}
        case {"list": items}:
            return [unpack(item, tensors) for item in items]
        case {"tuple": items}:
            return tuple(unpack(item, tensors) for item in items)
    return packed
