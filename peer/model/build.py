"""Turns a spec's `model.config` into a transformers model, with random weights or with none.

The founder calls `resolve_model_config` once. It checks the user's config and fills in every default, so that
peers with other releases of transformers still build the same model. The result, the portable config, is
plain JSON that names no code, paths or versions. It goes into the run's spec, and every peer makes its model
from it with `build_model`, `blank_model` or `skeleton`, before training starts.

A config may come from a stranger. So it is checked whenever it is used, its sizes are bounded, and the model
is tried on the meta device before any memory is taken. The checks also refuse what transformers would accept
and then ignore, such as a misspelt key, and values that would fail later or train nothing.
"""

import copy
import dataclasses
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from transformers import (
    CONFIG_MAPPING,
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL_TYPES

from peer.config.model import check_architecture, is_forbidden, without_local_defaults
from peer.config.values import unknown_key
from peer.errors import BadInput, Failure
from peer.model.device import HOST_BYTES, WEIGHT_BYTES, evaluating, quiet, require_memory

# Older spellings that transformers folds into `rope_parameters`.
_ROPE_KEYS = {"rope_theta", "rope_scaling", "partial_rotary_factor"}

# Even on the meta device, each layer and each module takes time and memory to build.
MAX_LAYERS = 1024
MAX_MODULES = 100_000  # The largest real models have some thousands.
MAX_LISTED = 1 << 16  # for the keys that _LISTED matches

_LAYERS = re.compile(r"(n|num|num_hidden|decoder|encoder)_layers?")
_LISTED = re.compile(r"(n|num)_(.*_)?(layers?|blocks|labels)")  # A config makes lists as long as these.
_SIZE = re.compile(
    r"(hidden|intermediate|vocab)_size|n_(embd|inner|positions)|d_model|ffn_dim|head_dim"
    r"|max_position_embeddings|(n|num|num_attention|num_key_value)_heads?"
)
_PROBABILITY = re.compile(r".*(dropout|dropout_prob|pdrop)")
_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")

# These describe a saved file, not the model, and would make a run's id depend on the founder's machine.
_BOOKKEEPING = {"transformers_version", "dtype", "torch_dtype", "architectures"}
# Towers for other media would never train, and some load what their config names.
_MULTIMODAL = {"text_config", "vision_config", "audio_config", "audio_encoder", "audio_encoder_config"}
_UPGRADE = "upgrade with `pip install -U transformers`"


def build_model(config: Mapping[str, Any], seed: int, *, pretrained: bool = False) -> PreTrainedModel:
    """A new model with random weights, in fp32 on the CPU, in train mode."""
    require_memory(skeleton(config, pretrained=pretrained), WEIGHT_BYTES if pretrained else HOST_BYTES)
    with quiet(), _blaming_the_config(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = instantiate(config, pretrained)
    check_predicts_next_token(model)
    model.train()
    return model


def blank_model(config: Mapping[str, Any], *, pretrained: bool) -> PreTrainedModel:
    """On the CPU, with parameters that are to be filled in. Until then, the system gives them no memory."""
    model = without_parameters(config, pretrained)
    for each in model.parameters():
        torch.utils.swap_tensors(each, torch.nn.Parameter(torch.empty(each.shape), each.requires_grad))
    return model


def without_parameters(config: Mapping[str, Any], pretrained: bool) -> PreTrainedModel:
    """The parameters are on the meta device, and the buffers have their real values."""

    def without_values(module: torch.nn.Module, name: str, new: torch.nn.Parameter) -> Any:
        return new if new.is_meta else torch.nn.Parameter(new.to("meta"), new.requires_grad)

    with (
        quiet(),
        torch.random.fork_rng(devices=[]),
        register_module_parameter_registration_hook(without_values),
    ):
        return instantiate(config, pretrained)


def skeleton(config: Mapping[str, Any], *, pretrained: bool = False) -> PreTrainedModel:
    """The model on the meta device, where it takes no memory."""
    modules = itertools.count()

    # Each architecture has its own names for how many blocks, experts or heads it builds one by one.
    def count_module(*_: object) -> None:
        if next(modules) > MAX_MODULES:
            raise BadInput(
                f"model.config makes over {MAX_MODULES:,} modules. Give it fewer layers or experts."
            )

    with quiet(), _blaming_the_config(), torch.random.fork_rng(devices=[]):
        if (model_type := _checked_values(config)["model_type"]) not in CONFIG_MAPPING:
            raise Failure(
                f"This run's model is a {model_type}, which transformers {transformers.__version__} "
                f"does not have. To take part, {_UPGRADE}."
            )
        with torch.device("meta"), register_module_module_registration_hook(count_module):
            return instantiate(config, pretrained)


def instantiate(config: Mapping[str, Any], pretrained: bool) -> PreTrainedModel:
    """The model on torch's default device, with no check of its size and no seed."""
    model: PreTrainedModel = AutoModelForCausalLM.from_config(
        transformers_config(config, pretrained=pretrained), dtype=torch.float32, trust_remote_code=False
    )
    return model


def check_predicts_next_token(model: PreTrainedModel) -> None:
    """Some "causal" models see ahead, or expect shifted labels. Their loss falls, and means nothing."""

    def run(tokens: list[int], labels: list[int]) -> Any:
        return model(input_ids=torch.tensor([tokens]), labels=torch.tensor([labels]), use_cache=False)

    # The second token and the first label play no part in predicting the second token.
    with evaluating(model), _blaming_the_config():
        plain, other_token, other_label = run([5, 6], [5, 6]), run([5, 7], [5, 6]), run([5, 6], [7, 6])
    if not plain.loss.isfinite():
        raise BadInput("model.config: the new model's loss is not finite. Check its scales and ranges.")
    leak = (plain.logits[0, 0] - other_token.logits[0, 0]).abs().max()
    if leak > 1e-4 * plain.logits.abs().max() or not torch.isclose(plain.loss, other_label.loss):
        raise BadInput(
            f"model.config: this {model.config.model_type} is not a causal language model, as its loss is "
            "not that of predicting each token from those before it. Use one that is, such as llama."
        )


@contextmanager
def _blaming_the_config() -> Iterator[None]:
    """transformers meets an impossible value with whatever exception the arithmetic happens to raise."""
    try:
        yield
    except Failure:
        raise
    except Exception as error:
        cause = " ".join(str(error.__cause__ or error).split())[:400].rstrip(".")
        if isinstance(error, KeyError):
            cause = f"{cause} is not known"
        raise BadInput(f"model.config does not make a model: {cause}. Correct that value.") from error


# The portable config


def resolve_model_config(
    config: Mapping[str, Any], tokenizer: PreTrainedTokenizerBase, seq_len: int
) -> dict[str, Any]:
    """The portable config: checked, with every default filled in and the tokenizer's vocabulary."""
    with quiet(), _blaming_the_config():
        values = _checked_values(config)
        if values["model_type"] not in CONFIG_MAPPING:
            nearest = unknown_key(values["model_type"], CAUSAL_TYPES).removeprefix("unknown key")
            raise BadInput(f"model.config: unknown model_type{nearest} If it is a new one, {_UPGRADE}.")
        kind = _config_class(values["model_type"])
        declared = declared_keys(kind)

        from_tokenizer = {
            "vocab_size": len(tokenizer),
            "bos_token_id": tokenizer.bos_token_id,
            "eos_token_id": tokenizer.eos_token_id,
            "pad_token_id": tokenizer.pad_token_id,
        }
        values |= {key: value for key, value in from_tokenizer.items() if key in declared}
        if "is_decoder" in declared:
            values.setdefault("is_decoder", True)  # or BERT and its kin would see the future
        _check_keys(kind, values)

        resolved = kind(**values)
        _check_relations(resolved, seq_len)
        portable = _as_dict(resolved)
        skeleton(portable)
        return portable


def portable_config(saved: str) -> dict[str, Any]:
    """The portable config of a pretrained model, from the text of its config.json."""
    with quiet(), _blaming_the_config():
        values = without_local_defaults(json.loads(saved, object_hook=_portable_object))
        return _as_dict(transformers_config(values, pretrained=True))


def transformers_config(config: Mapping[str, Any], *, pretrained: bool) -> PreTrainedConfig:
    """The object that transformers wants, from a portable config, which is checked again."""
    values = _checked_values(config)
    kind = _config_class(values["model_type"])
    # A founder with a later transformers fills in defaults that this one has never heard of. But some
    # pretrained models rely on a plain value that their config does not declare, as Qwen2 does on head_dim.
    for key in _unknown_keys(kind, values):
        if not pretrained or hasattr(kind, key) or isinstance(values[key], dict):
            del values[key]
    return kind(**values)


def _config_class(model_type: str) -> type[PreTrainedConfig]:
    if model_type not in CAUSAL_TYPES:
        raise BadInput(f"model.config: {model_type} is not a causal language model. Use one, such as llama.")
    if model_type == "rwkv":  # it ignores USE_HUB_KERNELS
        raise BadInput(
            "model.config: rwkv would download compiled code on peers with CUDA. Use another type."
        )
    kind: type[PreTrainedConfig] = CONFIG_MAPPING[model_type]
    if _MULTIMODAL & set(kind.sub_configs):
        text_type = f"{model_type}_text" if f"{model_type}_text" in CAUSAL_TYPES else "llama"
        raise BadInput(f"model.config: {model_type} is multimodal. Use a text model, such as {text_type}.")
    return kind


def _checked_values(config: Mapping[str, Any]) -> dict[str, Any]:
    """A copy that names no code or paths, with infinities as floats again."""
    values = check_architecture(dict(config))
    _check_ranges(values)
    decoded: dict[str, Any] = json.loads(json.dumps(values), object_hook=_with_infinities)
    return {key: value for key, value in decoded.items() if key not in _BOOKKEEPING}


def _with_infinities(values: dict[str, Any]) -> object:
    """JSON has no infinity, so transformers writes {"__float__": "Infinity"}, and we drop the underscores."""
    return float(values["float"]) if list(values) == ["float"] else values


def _as_dict(config: PreTrainedConfig) -> dict[str, Any]:
    plain: dict[str, Any] = json.loads(config.to_json_string(use_diff=False), object_hook=_portable_object)
    return plain


def _portable_object(values: dict[str, Any]) -> dict[str, Any]:
    """A hook for json.loads, which drops what a portable config must not hold."""
    if list(values) == ["__float__"]:
        return {"float": values["__float__"]}
    return {key: value for key, value in values.items() if key not in _BOOKKEEPING and not is_forbidden(key)}


# Checks of its keys


def _check_keys(
    kind: type[PreTrainedConfig], values: Mapping[str, Any], section: str = "model.config"
) -> None:
    """Refuse the keys that transformers would accept and then ignore."""
    for alias, key in kind.attribute_map.items():
        if alias != key and alias in values and key in values and values[alias] != values[key]:
            raise BadInput(f"{section}: {alias} and {key} are two names for one key. Keep one of them.")
    for key in _unknown_keys(kind, values):
        known = (f"{section}.{name}" for name in declared_keys(kind) if not name.startswith("_"))
        raise BadInput(unknown_key(f"{section}.{key}", known))
    for key, part in kind.sub_configs.items():
        if isinstance(values.get(key), dict):
            set_by_parent = set(kind().to_dict().get(key) or ()) - declared_keys(part)
            own = {name: value for name, value in values[key].items() if name not in set_by_parent}
            _check_keys(part, own, f"{section}.{key}")


def declared_keys(kind: type[PreTrainedConfig]) -> set[str]:
    keys = {field.name for field in dataclasses.fields(kind)}
    if "rope_parameters" in keys:
        keys |= _ROPE_KEYS
    return keys | set(kind.attribute_map) | set(kind.attribute_map.values()) | {"model_type"}


def _unknown_keys(kind: type[PreTrainedConfig], values: Mapping[str, Any]) -> list[str]:
    """The keys that this kind of config neither declares, derives from others, nor converts."""
    declared = declared_keys(kind)
    base = {key: value for key, value in values.items() if key in declared}
    derived = _make_config(kind, base).to_dict()
    generation = vars(GenerationConfig())  # dropped without a trace

    def is_converted(key: str) -> bool:
        """A legacy key is consumed. Any other is merely kept as an attribute."""
        if key in generation or (hasattr(kind, key) and key != "torch_dtype"):
            return False
        return key not in vars(_make_config(kind, base | {key: values[key]}))

    return [key for key in values if key not in declared and key not in derived and not is_converted(key)]


def _make_config(kind: type[PreTrainedConfig], values: Mapping[str, Any]) -> PreTrainedConfig:
    return kind(**copy.deepcopy(dict(values)))  # configs change the dicts that they are given


# Checks of its values


def _check_ranges(values: Mapping[str, Any], section: str = "model.config") -> None:
    """Refuse the numbers that transformers accepts, only to fail later or train nothing."""
    for key, value in values.items():
        if isinstance(value, dict):
            _check_ranges(value, f"{section}.{key}")
        elif key == "attention_types" and isinstance(value, list):  # GPT-Neo repeats a list so many times.
            for item in value:
                _check_ranges({key: item}, section)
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


def _check_relations(config: PreTrainedConfig, seq_len: int) -> None:
    """Refuse values that are possible alone, but not together."""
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
