"""Loads a pretrained model as the very model that other peers build from its config, or refuses it."""

import json
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from transformers import (
    CONFIG_MAPPING,
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL_TYPES

from peer.errors import BadInput
from peer.training.config_values import context_of
from peer.training.memory import WEIGHT_BYTES, require_memory
from peer.training.model import (
    check_predicts_next_token,
    skeleton,
    transformers_config,
    travelling_config,
)
from peer.training.model_files import CONFIG, ModelFiles
from peer.training.quiet import quiet

_NAMED = 3


def read_config(files: ModelFiles) -> dict[str, Any]:
    """As it travels."""
    text = files.config_text()
    try:
        saved = json.loads(text)
        model_type, own_code = str(saved.get("model_type")), dict(saved.get("auto_map") or {})
    except (ValueError, TypeError, AttributeError) as error:
        raise BadInput(f"The {CONFIG} of {files.name} is malformed ({error}). Mend it.") from None
    # Some models still carry a copy of the code that transformers has since taken in.
    own_class = str(own_code.get("AutoModelForCausalLM")).rpartition(".")[2]
    if own_code and own_class != CAUSAL_TYPES.get(model_type):
        raise BadInput(
            f"{files.name} needs remote code (the auto_map in its {CONFIG}), which peers never run. "
            "Choose a model that transformers supports by itself."
        )
    if model_type not in CONFIG_MAPPING:
        raise BadInput(
            f"{files.name} has the model_type {model_type!r:.80}, which transformers "
            f"{transformers.__version__} does not know. Upgrade that, or choose another model."
        )
    if saved.get("quantization_config") or saved.get("compression_config"):
        raise BadInput(f"{files.name} is quantized, so it can't be trained. Name its original instead.")
    try:
        return travelling_config(text)
    except BadInput as error:
        raise BadInput(f"{files.name} can't be trained: {error}") from error


def check_fit(model: PreTrainedModel, name: str, tokenizer: PreTrainedTokenizerBase, seq_len: int) -> None:
    """`model` may be on the meta device."""
    rows = len(model.get_input_embeddings().weight)  # type: ignore[arg-type]
    if len(tokenizer) > rows:
        raise BadInput(
            f"The tokenizer has {len(tokenizer):,} tokens, and the embedding of {name} only {rows:,}. "
            "Use the tokenizer that the model was trained with, or resize the embedding and save the model."
        )
    if (context := context_of(model.config)) and seq_len > context[1]:
        raise BadInput(f"data.seq_len ({seq_len}) is past the context of {name} ({context[1]}). Lower it.")


def load_pretrained(files: ModelFiles, config: Mapping[str, Any]) -> PreTrainedModel:
    """In fp32 on the CPU, in train mode. Its config says whether the embeddings turned out to be tied."""
    require_memory(skeleton(config, pretrained=True), WEIGHT_BYTES)
    files.weights()
    settings = transformers_config(config, pretrained=True)
    try:
        with quiet(), torch.random.fork_rng(devices=[]):
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                files.folder,
                config=settings,
                generation_config=GenerationConfig.from_model_config(settings),  # as all other peers have it
                dtype=torch.float32,  # In bf16, most of a small update would be rounded away.
                use_safetensors=True,
                local_files_only=True,
                trust_remote_code=False,
                ignore_mismatched_sizes=True,  # They are refused below, by name.
                output_loading_info=True,
            )
    except Exception as error:  # transformers raises many kinds for a broken file
        cause = " ".join(str(error).split())[:300]
        raise BadInput(f"{files.name} does not load ({cause}). Copy or download it again.") from error
    model: PreTrainedModel = loaded[0]
    _check_complete(model, files.name, loaded[1])

    # Where the files hold two different tensors, transformers unties them, whatever the config says.
    parameters = dict(model.named_parameters())
    if parameters.keys() != dict(skeleton(config, pretrained=True).named_parameters()).keys():
        config = {**config, "tie_word_embeddings": False}
        model.config.tie_word_embeddings = False
    built = dict(skeleton(config, pretrained=True).named_parameters())
    if odd := sorted(parameters.keys() ^ built.keys()):
        raise BadInput(f"{files.name} ties other weights than its config does, such as {odd[0]}. Mend that.")
    for name, parameter in parameters.items():
        parameter.requires_grad_(built[name].requires_grad)
    check_predicts_next_token(model)
    return model


def _check_complete(model: PreTrainedModel, name: str, report: Mapping[str, Any]) -> None:
    """transformers would only warn, and go on with random weights or without a layer."""
    own = f"{model.base_model_prefix}."
    flaws = {
        "lacks": report["missing_keys"],
        "has another shape for": [each[0] for each in report["mismatched_keys"]],
        # A head for another task is no loss.
        "has no place for": [
            key for key in report["unexpected_keys"] if key.startswith(own) and "weight" in key
        ],
        "has values that are not finite in": [
            key for key, values in model.named_parameters() if not values.isfinite().all()
        ],
    }
    for flaw, keys in flaws.items():
        if keys:
            more = f" and {len(keys) - _NAMED} more" if len(keys) > _NAMED else ""
            raise BadInput(
                f"{name} {flaw} {', '.join(sorted(keys)[:_NAMED])}{more}. "
                f"Name a whole causal language model, whose weights match its {CONFIG}."
            )
