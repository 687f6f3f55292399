"""The spec's `model` section: an architecture or pretrained weights, and perhaps LoRA adapters.

`model.config` is handed to transformers, which acts on some config keys by importing, downloading or opening
what they name. A spec may come from a stranger, so `check_architecture` allows only small, plain data that
names no code and no paths. The founder's own spec is checked too, so that nobody founds a run that the others
would refuse.
"""

import itertools
import json
import math
import operator
import re
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, JsonValue, StrictStr, model_validator

from peer.config.values import HubName, Number, Section, Whole, read_exponent
from peer.types import Digest, Layout

ALL_LINEAR = "all-linear"
MAX_TRAINABLE_TOKENS = 256

# Limits on model.config.
MAX_DEPTH = 8
MAX_BYTES = 64 * 1024
_TOO_LARGE = f"it is larger than {MAX_BYTES // 1024} KiB. Keep only the keys that shape the model"

_KEY = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.*:+ -]{0,127}")
_MODEL_TYPE = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
_FORBIDDEN = re.compile(
    r"""
    _.*  # transformers' internals
    | auto_map | custom_(pipelines|generate) | trust_remote_code | code_revision
    | .*_impl(ementation)? | use_flash_attention_2
    | (.*_)?kernels | kernel_config | (chunkwise|sequence|step)_kernel  # but conv_kernel is a size
    | quantization(_config)? | compression_config | load_in_[48]bit
    | .*_(path|file|files|dir|folder|url) | subfolder | transformers_weights
    """,
    re.VERBOSE | re.IGNORECASE,
)

_Name = Annotated[StrictStr, Field(min_length=1, max_length=256)]
_Shape = Annotated[tuple[Annotated[Whole, Field(ge=0, lt=2**40)], ...], Field(max_length=8)]


def _check_targets(targets: object) -> object:
    """Names only: peft would run a lone string as a regular expression, and a spec may be a stranger's."""
    names = [name.strip() for name in targets.split(",")] if isinstance(targets, str) else targets
    if names == [ALL_LINEAR]:
        return ALL_LINEAR
    if not (
        isinstance(names, list | tuple)
        and 1 <= len(names) <= 256
        and all(isinstance(name, str) and re.fullmatch(r"[\w.]{1,200}", name, re.ASCII) for name in names)
    ):
        raise ValueError(
            f"{targets!r:.80} is not allowed. Give {ALL_LINEAR}, or layers' names such as [q_proj, v_proj]"
        )
    return tuple(sorted(set(names)))


def _check_config(config: object) -> object:
    return {} if config in (None, {}) else check_architecture(config)


class LoraSpec(Section):
    """Low-rank adapters, which are trained while the pretrained weights stay frozen."""

    r: Whole = Field(default=16, ge=1, le=4096, description="The rank of each adapter.")
    alpha: Number = Field(default=32.0, gt=0, le=10**6, description="Adapters are scaled by alpha / r.")
    target_modules: Annotated[str | tuple[str, ...], BeforeValidator(_check_targets)] = Field(
        default=ALL_LINEAR, description="The layers that get adapters: names such as [q_proj, v_proj]."
    )
    trainable_tokens: tuple[Annotated[Whole, Field(ge=0)], ...] | None = Field(
        default=None,
        max_length=MAX_TRAINABLE_TOKENS,
        exclude_if=lambda tokens: tokens is None,
        description="Token ids whose embedding and output rows are trained too. If null, founding takes "
        "the chat template's special tokens, unless the model already ends its replies.",
    )


class ModelSpec(Section):
    """One of three: a `config` to initialise, a `pretrained` model, or a script's own `parameters`."""

    config: Annotated[dict[str, JsonValue], BeforeValidator(_check_config)] = Field(
        default={},
        description="The transformers config of a causal language model, with its model_type. "
        "Founding fills it in for a pretrained model.",
    )
    pretrained: StrictStr | None = Field(
        default=None,
        min_length=1,
        max_length=1024,
        description="Instead of config, the model to start from: a Hub id, or a folder of the founder's.",
    )
    revision: HubName | None = Field(
        default=None, description="For a Hub id: a branch, tag or commit. Founding pins it to a commit."
    )
    branch: HubName | None = Field(
        default=None, description="Filled in by founding: the branch or tag that the commit was taken from."
    )
    folder_digest: Digest | None = Field(
        default=None, description="Filled in by founding, from the config and weights in a model's folder."
    )
    frozen_digest: Digest | None = Field(
        default=None, description="Filled in by founding, from the pretrained tensors that are not trained."
    )
    files_digest: Digest | None = Field(
        default=None,
        exclude_if=operator.not_,
        description="Filled in by founding, from the pretrained model's settings, tokenizer and licence.",
    )
    lora: LoraSpec | None = Field(
        default=None, description="Adapters to train instead of the pretrained weights."
    )
    parameters: dict[_Name, _Shape] = Field(
        default={},
        max_length=4096,  # so that the spec fits in a peer's Hello
        exclude_if=operator.not_,
        description="Filled in by the library, in place of config: the trained parameters' names and shapes.",
    )
    buffers: dict[_Name, _Shape] = Field(
        default={},
        max_length=4096,
        exclude_if=operator.not_,
        description="Filled in by the library: the names and shapes of the buffers that peers average.",
    )

    @model_validator(mode="after")
    def _check_origin(self) -> Self:
        if self.parameters:
            if self.config or self.pretrained or self.lora:
                raise ValueError("model.parameters is for the library's runs only. Remove it")
            if not self.parameters.keys().isdisjoint(self.buffers):
                raise ValueError("model.buffers names a parameter. Remove it")
            return self
        if self.buffers:
            raise ValueError("model.buffers is for the library's runs only. Remove it")
        if not self.config and not self.pretrained:
            raise ValueError("it needs either config or pretrained. Add one")
        if not self.pretrained:
            for key in ("lora", "revision", "branch", "folder_digest", "frozen_digest", "files_digest"):
                if getattr(self, key):
                    raise ValueError(f"model.{key} needs model.pretrained. Add that, or remove {key}")
        return self

    @property
    def layout(self) -> Layout:
        """A script's parameters, then its buffers. The layout of any other model is known only once built."""
        return *sorted(self.parameters.items()), *self.buffer_layout

    @property
    def buffer_layout(self) -> Layout:
        return tuple(sorted(self.buffers.items()))

    @property
    def buffer_values(self) -> int:
        return sum(map(math.prod, self.buffers.values()))

    @property
    def safe_lr(self) -> float | None:
        """The default inner.lr for pretrained weights, which the usual one would wreck within a round."""
        return None if self.pretrained is None else 5e-4 if self.lora else 5e-5


# Checking a transformers config


def is_forbidden(key: str) -> bool:
    """Whether a run may not set this key, at any depth of `model.config`."""
    return _FORBIDDEN.fullmatch(key) is not None


def check_architecture(config: object) -> dict[str, JsonValue]:
    """Returns a copy of a transformers config, in the form that a trip through JSON leaves unchanged."""
    if not isinstance(config, dict):
        raise ValueError("it must hold keys and values, such as {model_type: llama, hidden_size: 64}")
    count = itertools.count()  # A few YAML aliases can stand for billions of values, so we count as we go.

    def copy(value: object, path: tuple[str, ...]) -> Any:
        if next(count) > MAX_BYTES:
            raise ValueError(_TOO_LARGE)
        if len(path) > MAX_DEPTH:
            raise ValueError(f"{path[0]} is nested more than {MAX_DEPTH} deep. Flatten it")
        if isinstance(value, dict):
            return {_checked_key(key, path): copy(item, (*path, str(key))) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [copy(item, (*path, str(index))) for index, item in enumerate(value)]
        return _checked_scalar(read_exponent(value), path)

    checked: dict[str, JsonValue] = copy(config, ())
    if len(json.dumps(checked)) > MAX_BYTES:
        raise ValueError(_TOO_LARGE)
    model_type = checked.get("model_type")
    if not isinstance(model_type, str) or not _MODEL_TYPE.fullmatch(model_type):
        raise ValueError("it needs a model_type that names a transformers model, such as model_type: llama")
    return checked


def _checked_key(key: object, path: tuple[str, ...]) -> str:
    name = str(key) if type(key) is int else key  # as in id2label
    if not isinstance(name, str) or not _KEY.fullmatch(name):
        raise ValueError(f"{key!r:.80} is not a valid key. Write each as `key: value`")
    if is_forbidden(name):
        raise ValueError(
            f"{'.'.join((*path, name))} is not allowed, because a run may not choose code, kernels, "
            "quantization or files on other people's machines. Remove it"
        )
    return name


def _checked_scalar(value: object, path: tuple[str, ...]) -> JsonValue:
    not_finite = isinstance(value, float) and not math.isfinite(value)
    if not_finite or (isinstance(value, int) and abs(value) >= 2**63):
        raise ValueError(f"{'.'.join(path)} is out of range. Give a finite number")
    if value is None or isinstance(value, str | int | float):
        return value
    raise ValueError(f"{'.'.join(path)} is a {type(value).__name__}. Give a number, or text in quotes")


def without_local_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """Drops what transformers adds to a full config but a spec cannot carry: forbidden keys and infinities.

    No user can have set these, so each peer's transformers fills in the same again.
    """
    return {
        key: without_local_defaults(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not is_forbidden(str(key)) and not _holds_infinity(value)
    }


def _holds_infinity(value: object) -> bool:
    return any(map(_holds_infinity, value)) if isinstance(value, list | tuple) else value == math.inf
