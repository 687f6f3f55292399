"""Refuses the config values that transformers accepts, only to fail later or train nothing."""

import re
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

from peer.errors import BadInput

# Even on the meta device, each layer takes time and memory to build.
MAX_LAYERS = 1024
MAX_LISTED = 1 << 16

_LAYERS = re.compile(r"(n|num|num_hidden|decoder|encoder)_layers?")
_LISTED = re.compile(r"(n|num)_(.*_)?(layers?|blocks|labels)")  # A config makes lists as long as these.
_SIZE = re.compile(
    r"(hidden|intermediate|vocab)_size|n_(embd|inner|positions)|d_model|ffn_dim|head_dim"
    r"|max_position_embeddings|(n|num|num_attention|num_key_value)_heads?"
)
_PROBABILITY = re.compile(r".*(dropout|dropout_prob|pdrop)")
_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


def check_ranges(values: Mapping[str, Any], section: str = "model.config") -> None:
    for key, value in values.items():
        if isinstance(value, dict):
            check_ranges(value, f"{section}.{key}")
        elif key == "attention_types" and isinstance(value, list):  # GPT-Neo repeats a list so many times.
            for item in value:
                check_ranges({key: item}, section)
        elif isinstance(value, int | float) and (wanted := _wanted_instead(key, value)):
            raise BadInput(f"{section}.{key}: {value} is not allowed. Give {wanted}.")


def _wanted_instead(key: str, value: float) -> str | None:
    if _LAYERS.fullmatch(key) and not 1 <= value <= MAX_LAYERS:
        return f"a number from 1 to {MAX_LAYERS}"
    if key == "attention_types" and value > MAX_LAYERS:
        return f"at most {MAX_LAYERS}"
    if _LISTED.fullmatch(key) and value > MAX_LISTED:
        return f"at most {MAX_LISTED}"
    if _SIZE.fullmatch(key) and value < 1:
        return "at least 1"
    if _PROBABILITY.fullmatch(key) and not 0 <= value < 1:
        return "a number from 0 to below 1"
    if key.endswith(("_eps", "_epsilon", "rope_theta")) and value <= 0:
        return "a number above 0"
    return None


def check_relations(config: PreTrainedConfig, seq_len: int) -> None:
    heads, shared = (_number(config, key) for key in ("num_attention_heads", "num_key_value_heads"))
    if heads and shared and heads % shared:
        raise BadInput(
            f"model.config: num_key_value_heads ({shared}) does not divide num_attention_heads ({heads}). "
            "Set it to a number that does."
        )
    width = _number(config, "head_dim")
    if width and width % 2 and vars(config).get("rope_parameters"):
        raise BadInput(
            f"model.config: each head is {width} wide, and rotary positions need an even width. "
            "Change hidden_size, num_attention_heads or head_dim."
        )
    if (context := context_of(config)) and seq_len > context[1]:
        raise BadInput(
            f"data.seq_len ({seq_len}) is past the model's context ({context[1]}). "
            f"Lower it, or raise model.config.{context[0]}."
        )


def context_of(config: PreTrainedConfig) -> tuple[str, int] | None:
    """The key that limits a sequence's length, and the limit. Recurrent models have none."""
    for key in _CONTEXT_KEYS:
        if limit := _number(config, key):
            return config.attribute_map.get(key, key), limit
    return None


def _number(config: PreTrainedConfig, key: str) -> int | None:
    # Not getattr, which may raise where the layers of a model differ.
    value = vars(config).get(config.attribute_map.get(key, key))
    return value if isinstance(value, int) and value > 0 else None
