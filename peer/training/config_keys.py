"""Finds the keys that transformers would accept in a config and then ignore."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig

from peer.config.problems import unknown_key
from peer.errors import BadInput

# Older spellings that transformers folds into `rope_parameters`.
_ROPE_KEYS = {"rope_theta", "rope_scaling", "partial_rotary_factor"}


def declared_keys(kind: type[PreTrainedConfig]) -> set[str]:
    keys = {field.name for field in dataclasses.fields(kind)}
    if "rope_parameters" in keys:
        keys |= _ROPE_KEYS
    return keys | set(kind.attribute_map) | set(kind.attribute_map.values()) | {"model_type"}


def unknown_keys(kind: type[PreTrainedConfig], values: Mapping[str, Any]) -> list[str]:
    """The keys that this kind of config neither declares, derives from others, nor converts."""
    declared = declared_keys(kind)
    base = {key: value for key, value in values.items() if key in declared}
    derived = _make(kind, base).to_dict()
    generation = vars(GenerationConfig())  # dropped without a trace

    def is_converted(key: str) -> bool:
        """A legacy key is consumed. Any other is merely kept as an attribute."""
        if key in generation or (hasattr(kind, key) and key != "torch_dtype"):
            return False
        return key not in vars(_make(kind, base | {key: values[key]}))

    return [key for key in values if key not in declared and key not in derived and not is_converted(key)]


def check_keys(
    kind: type[PreTrainedConfig], values: Mapping[str, Any], section: str = "model.config"
) -> None:
    for alias, key in kind.attribute_map.items():
        if alias != key and alias in values and key in values and values[alias] != values[key]:
            raise BadInput(f"{section}: {alias} and {key} are two names for one key. Keep one of them.")
    for key in unknown_keys(kind, values):
        known = (f"{section}.{name}" for name in declared_keys(kind) if not name.startswith("_"))
        raise BadInput(unknown_key(f"{section}.{key}", known))
    for key, part in kind.sub_configs.items():
        if isinstance(values.get(key), dict):
            set_by_parent = set(kind().to_dict().get(key) or ()) - declared_keys(part)
            own = {name: value for name, value in values[key].items() if name not in set_by_parent}
            check_keys(part, own, f"{section}.{key}")


def _make(kind: type[PreTrainedConfig], values: Mapping[str, Any]) -> PreTrainedConfig:
    return kind(**copy.deepcopy(dict(values)))  # configs change the dicts that they are given
