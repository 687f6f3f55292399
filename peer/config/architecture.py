"""Checks that `model.config` is small, plain data, and names no code or paths.

A spec may come from a stranger, and transformers acts on some config keys by importing, downloading or
opening what they name. The founder's spec is checked too, so that nobody founds a run that others refuse.
"""

import json
import math
import re
from typing import Any

from pydantic import JsonValue

from peer.config.values import read_exponent

MAX_DEPTH = 8
MAX_BYTES = 64 * 1024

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


def is_forbidden(key: str) -> bool:
    """Whether a run may not set this key, at any depth of `model.config`."""
    return _FORBIDDEN.fullmatch(key) is not None


def check_architecture(config: object) -> dict[str, JsonValue]:
    """Returns a copy in the form that a trip through JSON leaves unchanged."""
    if not isinstance(config, dict):
        raise ValueError("it must hold keys and values, such as {model_type: llama, hidden_size: 64}")
    checked = _Copier().mapping(config, ())
    if len(json.dumps(checked)) > MAX_BYTES:
        raise _too_large()
    model_type = checked.get("model_type")
    if not isinstance(model_type, str) or not _MODEL_TYPE.fullmatch(model_type):
        raise ValueError("it needs a model_type that names a transformers model, such as model_type: llama")
    return checked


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


def _too_large() -> ValueError:
    return ValueError(f"it is larger than {MAX_BYTES // 1024} KiB. Keep only the keys that shape the model")


class _Copier:
    """Counts values as it goes, because a few YAML aliases can stand for billions of them."""

    def __init__(self) -> None:
        self._values = 0

    def mapping(self, mapping: dict[object, object], path: tuple[str, ...]) -> dict[str, JsonValue]:
        copy: dict[str, JsonValue] = {}
        for key, value in mapping.items():
            name = str(key) if type(key) is int else key  # as in id2label
            if not isinstance(name, str) or not _KEY.fullmatch(name):
                raise ValueError(f"{key!r:.80} is not a valid key. Write each as `key: value`")
            if is_forbidden(name):
                raise ValueError(
                    f"{'.'.join((*path, name))} is not allowed, because a run may not choose code, kernels, "
                    "quantization or files on other people's machines. Remove it"
                )
            copy[name] = self._value(value, (*path, name))
        return copy

    def _value(self, value: object, path: tuple[str, ...]) -> JsonValue:
        self._values += 1
        if self._values > MAX_BYTES:
            raise _too_large()
        if len(path) > MAX_DEPTH:
            raise ValueError(f"{path[0]} is nested more than {MAX_DEPTH} deep. Flatten it")
        if isinstance(value, dict):
            return self.mapping(value, path)
        if isinstance(value, list | tuple):
            return [self._value(item, (*path, str(index))) for index, item in enumerate(value)]
        value = read_exponent(value)
        if (isinstance(value, float) and not math.isfinite(value)) or (
            isinstance(value, int) and abs(value) >= 2**63
        ):
            raise ValueError(f"{'.'.join(path)} is out of range. Give a finite number")
        if value is None or isinstance(value, str | int | float):
            return value
        raise ValueError(f"{'.'.join(path)} is a {type(value).__name__}. Give a number, or text in quotes")
