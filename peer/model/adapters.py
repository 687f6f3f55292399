"""Puts LoRA adapters on a model through peft, after checking what peft would let pass.

Every peer of a run with `model.lora` calls `add_adapters` as it builds its model. The base is then frozen, so
only the adapters are trained and shared. An export saves them alone, or takes `merged_tensors`.

Adapters leave the embedding and the output layer alone. A base model has often never trained its chat
template's special tokens, whose rows there are then all but equal, so no adapter can make it pick the one
that ends a reply. The rows of `model.lora.trainable_tokens` are therefore trained beside the adapters.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from peer.config.model import ALL_LINEAR, LoraSpec, ModelSpec
from peer.errors import BadInput
from peer.model.device import evaluating, quiet, require_room_for_state
from peer.model.frozen import bitsandbytes

if TYPE_CHECKING:
    from peft import PeftModel

_ADAPTER = "default"  # peft's name for a model's only one


def add_adapters(model: PreTrainedModel, lora: LoraSpec, seed: int) -> "PeftModel":
    """Changes `model`, in which only adapters and token rows then train. The wrapper saves or merges them."""
    from peft import LoraConfig, PeftModel, get_peft_model  # Slow to load.

    bitsandbytes()
    layers = _adaptable_layers(model)
    if lora.target_modules == ALL_LINEAR:
        head = model.get_output_embeddings()
        wanted = [name for name, layer in layers.items() if layer is not head]
    else:
        wanted = [name for target in lora.target_modules for name in _matching(model, layers, target)]
    # Before peft allocates them: at a high rank they can be far larger than the model.
    require_room_for_state(lora.r * sum(sum(model.get_parameter(f"{name}.weight").shape) for name in wanted))
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.r,
        lora_alpha=lora.alpha,  # type: ignore[arg-type]
        target_modules=wanted,
        trainable_token_indices=_token_rows(model, layers.keys() - set(wanted), lora) or None,
    )
    try:
        with quiet(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            adapted = get_peft_model(model, config)
    except ValueError as error:
        cause = " ".join(str(error).split())[:300]
        raise BadInput(f"model.lora does not fit this model ({cause}). {_choices(layers)}") from error
    assert isinstance(adapted, PeftModel)
    return adapted


def _adaptable_layers(model: PreTrainedModel) -> dict[str, torch.nn.Module]:
    """The linear layers with a weight of their own. Merging into a tied weight would change both uses."""
    uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear | Conv1D) and uses[id(layer.weight)] == 1
    }


def _matching(model: PreTrainedModel, layers: dict[str, torch.nn.Module], target: str) -> list[str]:
    """The layers that one target names. It must name some, whereas peft is content if any target does."""
    named = [name for name, _ in model.named_modules() if f".{name}".endswith(f".{target}")]
    if not named or not layers.keys() >= set(named):
        problem = "is not a linear layer with a weight of its own" if named else "matches no layer"
        raise BadInput(f"model.lora.target_modules: {target} {problem} in this model. {_choices(layers)}")
    return named


def _choices(layers: dict[str, torch.nn.Module]) -> str:
    names = sorted({name.rpartition(".")[2] for name in layers})
    return f"Give {ALL_LINEAR}, or some of: {', '.join(names)}."


def _token_rows(model: PreTrainedModel, unadapted: set[str], lora: LoraSpec) -> dict[str, list[int]]:
    """The rows to train, by layer. peft itself sees to an output layer that is tied to the embedding."""
    if not (tokens := sorted(set(lora.trainable_tokens or ()))):
        return {}
    names = {layer: name for name, layer in model.named_modules()}
    embedding, head = names[model.get_input_embeddings()], names.get(model.get_output_embeddings())
    layers = [embedding, head] if head in unadapted else [embedding]
    if tokens[-1] >= (rows := min(len(model.get_parameter(f"{name}.weight")) for name in layers)):
        raise BadInput(
            f"model.lora.trainable_tokens: the model has no token {tokens[-1]}. Give ids below {rows}."
        )
    return dict.fromkeys(layers, tokens)


def fill_token_rows(model: torch.nn.Module, values_of: Callable[[torch.nn.Parameter], torch.Tensor]) -> None:
    """Start the trained rows from their pretrained values, which a blank model did not have for peft."""
    for layer in model.modules():
        if (tokens := getattr(layer, "token_adapter", None)) and not tokens.tied_adapter:
            rows = values_of(tokens.base_layer.weight)[tokens.token_indices[_ADAPTER]]
            tokens.trainable_tokens_delta[_ADAPTER].data.copy_(rows)


def adapted_weight(layer: Any, base: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The weight and bias with which a layer computes, whether it has an adapter, trained rows or neither.

    `base` stands in for its frozen weight.
    """
    layer = getattr(layer, "token_adapter", layer)
    plain = getattr(layer, "base_layer", layer)
    weight = plain.weight if base is None else base
    if hasattr(layer, "lora_A"):
        weight = weight + layer.get_delta_weight(_ADAPTER)
    elif hasattr(layer, "token_indices"):
        rows = torch.tensor(layer.token_indices[_ADAPTER], device=weight.device)
        weight = weight.index_copy(0, rows, layer.trainable_tokens_delta[_ADAPTER].to(weight))
    return weight, getattr(plain, "bias", None)


def merged_tensors(
    model: torch.nn.Module, base: Mapping[str, torch.Tensor]
) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors of `base` in fp32, one at a time, with the model's adapters and trained rows merged in."""
    layers = {
        f"{name}.weight": layer
        for name, layer in model.named_modules()
        if hasattr(layer, "lora_A") or hasattr(layer, "token_adapter")
    }
    assert layers.keys() - base.keys() <= _tied_layers(layers)
    for name in base:
        values = base[name]
        values = values.float() if values.is_floating_point() else values
        yield name, adapted_weight(layers[name], values)[0].detach() if name in layers else values


def _tied_layers(layers: Mapping[str, Any]) -> set[str]:
    """An output layer whose weight and trained rows are the embedding's."""
    return {
        name
        for name, each in layers.items()
        if hasattr(each, "token_adapter") and each.token_adapter.tied_adapter
    }


def naming_its_base(adapted: "PeftModel", spec: ModelSpec) -> "PeftModel":
    """For saving the adapters alone."""
    config = adapted.active_peft_config
    config.base_model_name_or_path, config.revision = spec.revision and spec.pretrained, spec.revision
    return adapted


def next_token_probability(model: PreTrainedModel, token: int, after: list[int]) -> float:
    """The probability that the model gives to this token as the next."""
    with evaluating(model):
        return float(model(input_ids=torch.tensor([after]), use_cache=False).logits[0, -1].softmax(0)[token])
