"""Turns a spec's `model.config`, which may come from a stranger, into a transformers model."""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import (
    CONFIG_MAPPING,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.initialization import no_init_weights
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL_TYPES

from peer.config.architecture import check_architecture, is_forbidden, without_local_defaults
from peer.config.problems import unknown_key
from peer.errors import BadInput, Failure
from peer.training.config_keys import check_keys, declared_keys, unknown_keys
from peer.training.config_values import check_ranges, check_relations
from peer.training.memory import HOST_BYTES, WEIGHT_BYTES, require_memory
from peer.training.quiet import quiet

# Even on the meta device each takes time and memory. The largest real models have some thousands.
MAX_MODULES = 100_000

# These describe a saved file, not the model, and would make a run's id depend on the founder's machine.
_BOOKKEEPING = {"transformers_version", "dtype", "torch_dtype", "architectures"}
# Towers for other media would never train, and some load what their config names.
_MULTIMODAL = {"text_config", "vision_config", "audio_config", "audio_encoder", "audio_encoder_config"}
_UPGRADE = "upgrade with `pip install -U transformers`"


def resolve_model_config(
    config: Mapping[str, Any], tokenizer: PreTrainedTokenizerBase, seq_len: int
) -> dict[str, Any]:
    """The config as it travels: checked, with every default filled in and the tokenizer's vocabulary."""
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
        check_keys(kind, values)

        resolved = kind(**values)
        check_relations(resolved, seq_len)
        plain = _plain(resolved)
        skeleton(plain)
        return plain


def travelling_config(saved: str) -> dict[str, Any]:
    """The config as it travels, from the text of a pretrained model's config.json."""
    with quiet(), _blaming_the_config():
        values = without_local_defaults(json.loads(saved, object_hook=_portable))
        return _plain(transformers_config(values, pretrained=True))


def build_model(config: Mapping[str, Any], seed: int, *, pretrained: bool = False) -> PreTrainedModel:
    """A new model with random weights, in fp32 on the CPU, in train mode."""
    require_memory(skeleton(config, pretrained=pretrained), WEIGHT_BYTES if pretrained else HOST_BYTES)
    with quiet(), _blaming_the_config(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = _instantiate(config, pretrained)
    check_predicts_next_token(model)
    return model


def blank_model(config: Mapping[str, Any], *, pretrained: bool) -> PreTrainedModel:
    """On the CPU, with values that are to be filled in. Until then, the system gives them no memory."""
    with quiet():
        with no_init_weights():
            model = _instantiate(config, pretrained)
        model.tie_weights()
    return model


def skeleton(config: Mapping[str, Any], *, pretrained: bool = False) -> PreTrainedModel:
    """The model on the meta device, where it takes no memory."""
    with quiet(), _blaming_the_config(), torch.random.fork_rng(devices=[]):
        if (model_type := _checked_values(config)["model_type"]) not in CONFIG_MAPPING:
            raise Failure(
                f"This run's model is a {model_type}, which transformers {transformers.__version__} "
                f"does not have. To take part, {_UPGRADE}."
            )
        with torch.device("meta"), register_module_module_registration_hook(_module_counter()):
            return _instantiate(config, pretrained)


def _module_counter() -> Callable[..., None]:
    """Each architecture has its own names for how many blocks, experts or heads it builds one by one."""
    modules = itertools.count()

    def count(*_: object) -> None:
        if next(modules) > MAX_MODULES:
            raise BadInput(
                f"model.config makes over {MAX_MODULES:,} modules. Give it fewer layers or experts."
            )

    return count


def _plain(config: PreTrainedConfig) -> dict[str, Any]:
    plain: dict[str, Any] = json.loads(config.to_json_string(use_diff=False), object_hook=_portable)
    return plain


def _checked_values(config: Mapping[str, Any]) -> dict[str, Any]:
    """A copy that names no code or paths, with infinities as floats again."""
    values = check_architecture(dict(config))
    check_ranges(values)
    decoded: dict[str, Any] = json.loads(json.dumps(values), object_hook=_with_infinities)
    return {key: value for key, value in decoded.items() if key not in _BOOKKEEPING}


def _with_infinities(values: dict[str, Any]) -> object:
    """JSON has no infinity, so transformers writes {"__float__": "Infinity"}, and we drop the underscores."""
    return float(values["float"]) if list(values) == ["float"] else values


def _portable(values: dict[str, Any]) -> dict[str, Any]:
    if list(values) == ["__float__"]:
        return {"float": values["__float__"]}
    return {key: value for key, value in values.items() if key not in _BOOKKEEPING and not is_forbidden(key)}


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


def transformers_config(config: Mapping[str, Any], *, pretrained: bool) -> PreTrainedConfig:
    values = _checked_values(config)
    kind = _config_class(values["model_type"])
    # A founder with a later transformers fills in defaults that this one has never heard of. But some
    # pretrained models rely on a plain value that their config does not declare, as Qwen2 does on head_dim.
    for key in unknown_keys(kind, values):
        if not pretrained or hasattr(kind, key) or isinstance(values[key], dict):
            del values[key]
    return kind(**values)


def _instantiate(config: Mapping[str, Any], pretrained: bool) -> PreTrainedModel:
    model: PreTrainedModel = AutoModelForCausalLM.from_config(
        transformers_config(config, pretrained=pretrained), dtype=torch.float32, trust_remote_code=False
    )
    return model


@torch.no_grad()
def check_predicts_next_token(model: PreTrainedModel) -> None:
    """Some "causal" models see ahead, or expect shifted labels. Their loss falls, and means nothing."""

    def run(tokens: list[int], labels: list[int]) -> Any:
        return model(input_ids=torch.tensor([tokens]), labels=torch.tensor([labels]), use_cache=False)

    # The second token and the first label play no part in predicting the second token.
    with quiet(), _blaming_the_config(), torch.random.fork_rng(devices=[]):
        model.eval()
        plain, other_token, other_label = run([5, 6], [5, 6]), run([5, 7], [5, 6]), run([5, 6], [7, 6])
        model.train()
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
