"""What the library needs in order to work with a model and optimizers that a user's script owns.

`DiLoCo` (runtime/api.py) does not run the script's loop, and can assume little about it. It uses:

- `UnwrappedModel` and `unwrapped_optimizer`, to see through wrappers, which may differ from peer to peer;
- `ScriptState`, to save and restore the optimizers' state and the buffers that peers do not share;
- `RateScaler`, to apply the factor that the run's owner has set to the script's learning rates;
- `WorkDigest`, to notice that two peers are training on the very same batches.

All of this runs on the script's thread, and removes its hooks when it is done. The shared weights themselves
are in parameters.py. This module must not load transformers.
"""

import hashlib
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch

from peer.errors import BadInput
from peer.inner.parameters import ScriptParameters, persistent_buffers
from peer.inner.sharding import is_sharded, sharded_like, whole
from peer.types import Notice

# What torch.compile and activation checkpointing add to the name of a tensor.
_WRAPPER = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)\.")

_TREE = "tree"  # the stored tensor that holds the JSON
_STATEFUL_OPTIONS = "amsgrad", "centered", "momentum"  # Each adds to the state of one of torch's optimizers.

# The steps after which an optimizer that has not stepped is reported. A gradient scaler skips its first
# steps, and a second optimizer may step rarely.
UNUSED_OPTIMIZER_STEPS = 50

STEPS = 4  # the first steps, whose inputs make up a WorkDigest


# Wrappers


class UnwrappedModel(torch.nn.Module):
    """A model's tensors under the names that they have without wrappers, even one put on a layer later."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        if not isinstance(model, torch.nn.Module):
            raise BadInput(f"the model is a {type(model).__name__}. Give a torch.nn.Module")
        model = getattr(model, "_orig_mod", model)
        parallel = isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel)
        self._model = model.get_submodule("module") if parallel else model

    def named_parameters(self, *args: Any, **keys: Any) -> Iterator[tuple[str, torch.nn.Parameter]]:
        return ((_WRAPPER.sub("", name), each) for name, each in self._model.named_parameters(*args, **keys))

    def named_buffers(self, *args: Any, **keys: Any) -> Iterator[tuple[str, torch.Tensor]]:
        return ((_WRAPPER.sub("", name), each) for name, each in self._model.named_buffers(*args, **keys))

    def state_dict(self) -> dict[str, Any]:  # type: ignore[override]
        return {_WRAPPER.sub("", name): each for name, each in self._model.state_dict().items()}


def unwrapped_optimizer(optimizer: Any) -> torch.optim.Optimizer:
    """Accelerate's wrapper, which the Trainer uses, hides the optimizer's kind and takes no hooks."""
    while hasattr(optimizer, "accelerator_state"):
        optimizer = optimizer.optimizer
    if not hasattr(optimizer, "param_groups"):
        raise BadInput("the second argument must be a torch optimizer, or a list of them")
    if hasattr(optimizer, "consolidate_state_dict"):
        raise BadInput("a ZeroRedundancyOptimizer's state cannot be saved. Use a plain optimizer, or FSDP2")
    return optimizer  # type: ignore[no-any-return]


# Saved state


class ScriptState:
    """What a script's peer keeps to itself across restarts: its optimizers' state and its unshared buffers.

    It works with any optimizer. The state is stored without pickle, as the bytes of each tensor and a JSON
    tree that names them.
    """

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
        self._initial = {name: tensor.clone() for name, tensor in self.state_dict().items()}
        # A script may use NaN for "none yet".
        self._without_nan = persistent_buffers(model).keys() - self._with_nan()

    def state_dict(self) -> dict[str, torch.Tensor]:
        tensors: dict[str, torch.Tensor] = {}
        tree = {
            "kinds": self._kinds(),
            "options": self._options(),
            "states": [self._packed_state(optimizer, tensors) for optimizer in self._optimizers],
            "buffers": _pack(self._buffers(), tensors),
        }
        return tensors | {_TREE: torch.frombuffer(bytearray(json.dumps(tree).encode()), dtype=torch.uint8)}

    def load_state_dict(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Restore all that still fits. If the script's optimizers have changed, then raise ValueError."""
        if tensors and (changed := self._restore(tensors)):
            now, before = [type(each).__name__ for each in changed], [k[0] for k in _tree(tensors)["kinds"]]
            how = "" if set(now).isdisjoint(before) else " with other parameters or options"
            raise ValueError(f"the script has {' and '.join(now)} where it had {' and '.join(before)}{how}")

    def reset_state(self) -> None:
        """Go back to the state at the start. Buffers do too, as a running mean never recovers from a NaN."""
        for changed in self._restore({name: tensor.clone() for name, tensor in self._initial.items()}):
            changed.state.clear()

    def _restore(self, tensors: Mapping[str, torch.Tensor]) -> list[torch.optim.Optimizer]:
        """Returns the optimizers that no saved state fits."""
        tree, buffers, options, changed = _tree(tensors), self._buffers(), self._options(), []
        for name, saved in _unpack(tree["buffers"], tensors).items():
            if name in buffers and buffers[name].shape == saved.shape:
                buffers[name].detach().copy_(saved)
        keys, states = list(zip(tree["kinds"], tree.get("options", options), strict=False)), tree["states"]
        for optimizer, key in zip(self._optimizers, zip(self._kinds(), options, strict=True), strict=True):
            if key in keys:
                state = _unpack(states.pop(keys.index(key)), tensors)
                keys.remove(key)
                own = [each for group in optimizer.param_groups for each in group["params"]]
                state = {index: _sharded_state(own[index], values) for index, values in state.items()}
                # The groups hold the learning rate, which is the script's to set.
                optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
            else:
                changed.append(optimizer)
        return changed

    def has_new_nan(self) -> bool:
        """Whether a buffer that had no NaN at the start has one now."""
        return not self._without_nan.isdisjoint(self._with_nan())

    def _with_nan(self) -> set[str]:
        buffers = persistent_buffers(self._model).items()
        return {name for name, each in buffers if each.is_floating_point() and each.isnan().any()}

    def _kinds(self) -> list[Any]:
        """Each optimizer's class and its parameters' names in order, as torch lists a state by position."""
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
            return _pack(optimizer.state_dict()["state"], tensors)
        except TypeError as error:
            if not self._warned:
                self._warned = True
                problem = f"{type(optimizer).__name__}'s state holds {error}, which cannot be saved"
                self._notify(Notice("optimizer", f"{problem}. After a restart, it starts afresh."))
            return _pack({}, tensors)


def _sharded_state(parameter: torch.Tensor, state: Any) -> Any:
    """Under FSDP2, what has the shape of its parameter is divided among the ranks as that is."""
    if not is_sharded(parameter):
        return state
    return {
        key: sharded_like(parameter, each)
        if torch.is_tensor(each) and each.shape == parameter.shape
        else each
        for key, each in state.items()
    }


def _tree(tensors: Mapping[str, torch.Tensor]) -> Any:
    return json.loads(tensors[_TREE].numpy().tobytes())


def _pack(value: object, tensors: dict[str, torch.Tensor]) -> Any:
    """Turn a state into JSON values. Its tensors are added to `tensors` as bytes, since numpy has no bf16."""
    if isinstance(value, torch.Tensor):
        key = str(len(tensors))
        tensors[key] = whole(value).to_dense().cpu().contiguous().reshape(-1).view(torch.uint8)
        return {"tensor": key, "dtype": str(value.dtype).removeprefix("torch."), "shape": list(value.shape)}
    if isinstance(value, dict):
        return {"dict": [[_pack(key, tensors), _pack(item, tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [_pack(item, tensors) for item in value]}
    if value is None or isinstance(value, int | float | str):
        return value
    raise TypeError(f"a {type(value).__name__}")


def _unpack(packed: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    match packed:
        case {"tensor": key, "dtype": dtype, "shape": shape}:
            data, kind = tensors[key], getattr(torch, dtype)
            return data.view(kind).reshape(shape) if len(data) else torch.empty(shape, dtype=kind)
        case {"dict": items}:
            return {_unpack(key, tensors): _unpack(item, tensors) for key, item in items}
        case {"list": items}:
            return [_unpack(item, tensors) for item in items]
        case {"tuple": items}:
            return tuple(_unpack(item, tensors) for item in items)
    return packed


# The owner's learning-rate factor


class RateScaler:
    """Applies the owner's factor to a script's learning rates.

    Hooks scale each rate just before `optimizer.step()` and put it back just after, so no scheduler sees the
    factor.
    """

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._optimizers, self._hooks = optimizers, ExitStack()
        self._script_rates: list[tuple[dict[str, Any], Any]] = []  # the script's rates, during a step
        self._unused: dict[int, str] = {}  # the classes of the optimizers that have not stepped, by position
        self.factor, self._steps = 1.0, 0

    def set(self, factor: float) -> list[str]:
        """Use this factor, and return the optimizers that can't be scaled. At 1, the hooks are removed."""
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
        return list(self._unused.values()) if self._steps == UNUSED_OPTIMIZER_STEPS else []

    def _scale(self, place: int, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._unused.pop(place, None)
        self._restore()  # A step that raised has had no second hook, and a subclass's may run both twice.
        self._script_rates = [(group, group["lr"]) for group in optimizer.param_groups]
        for group, rate in self._script_rates:
            group["lr"] = rate * self.factor

    def _restore(self, *_: object) -> None:
        for group, rate in self._script_rates:
            group["lr"] = rate
        self._script_rates = []


# Repeated work


class WorkDigest:
    """A digest of a script's first steps, by which peers notice that they repeat each other's work.

    It covers what the model is called with, so it also matches a peer that joined later, or computes on other
    hardware. Where that says nothing, because the model is never called as a whole, or its inputs are
    constant or not tensors, it covers what one step does to the weights. That matches only peers that began
    together.

    Call `before_step` and `after_step` around each step. `value` is None at first, and never changes once it
    is known.
    """

    def __init__(self, model: torch.nn.Module, parameters: ScriptParameters) -> None:
        self.value: str | None = None
        self._parameters, self._inputs, self._hooks = parameters, _InputHasher(), ExitStack()
        self._seen: list[bytes] = []  # the inputs of each of the first steps
        self._steps, self._due, self._weights = 0, STEPS, b""
        with suppress(RuntimeError):  # A TorchScript module takes no hooks.
            self._hooks.enter_context(model.register_forward_pre_hook(self._inputs, with_kwargs=True))

    def close(self) -> None:
        self._hooks.close()

    def before_step(self) -> None:
        if self.value is None and self._steps + 1 == self._due and not self._inputs_vary():
            self._weights = self._parameters.digest()

    def after_step(self) -> None:
        self._steps += 1
        if self._steps <= STEPS:
            self._seen.append(self._inputs.take())
        if self.value or self._steps < self._due:
            return
        self.close()
        if self._inputs_vary():
            self.value = hashlib.sha256(b"".join(self._seen)).hexdigest()
        elif self._weights not in (b"", after := self._parameters.digest()) and self._parameters.are_finite():
            self.value = hashlib.sha256(self._weights + after).hexdigest()
        else:  # A warm-up or a gradient scaler has left the weights as they were.
            self._due *= 2

    def _inputs_vary(self) -> bool:
        return self._inputs.readable and len(set(self._seen)) > 1


class _InputHasher:
    """A forward hook that hashes the inputs. A copy of the model, or its pickle, gets one that is idle."""

    def __init__(self, readable: bool = True) -> None:
        self.readable, self._hash = readable, hashlib.sha256()

    def __reduce__(self) -> tuple[Any, ...]:
        return _InputHasher, (False,)

    def __call__(self, model: torch.nn.Module, args: object, kwargs: object) -> None:
        if not torch.compiler.is_compiling() and self.readable and torch.is_grad_enabled():
            try:
                for piece in _pieces([args, kwargs]):
                    self._hash.update(piece)
            except (TypeError, RuntimeError):  # Sparse tensors and those inside vmap have no plain bytes.
                self.readable = False

    def take(self) -> bytes:
        """The digest of the inputs since the last call."""
        taken, self._hash = self._hash, hashlib.sha256()
        return taken.digest()


def _pieces(value: object) -> Iterator[bytes]:
    if isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _pieces(each)
    elif isinstance(value, str | int | float | None):
        yield repr(value).encode()
    elif isinstance(value, torch.Tensor) and not (value.is_cuda and torch.cuda.is_current_stream_capturing()):
        yield value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
    else:
        raise TypeError
