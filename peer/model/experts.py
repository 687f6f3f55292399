"""Reads the models that `peer.merge` joins, and refuses those that don't belong together.

merge.py calls this in two stages, so that most mistakes are reported before any long work. `open_expert` and
`check_alike` read only configs and tokenizers. `open_weights` and `check_one_base` then turn to the tensors.

A whole model's tensors are read from its own files, one at a time. An adapter has to be merged into its base
first, and a checkpoint whose tensors transformers renames has to be converted. Such a model is loaded alone,
saved in a scratch folder, and read from there. So at most one model is ever in memory.
"""

import gc
import json
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from transformers import PreTrainedModel

from peer.config.values import is_hub_id
from peer.data.bundle import bundle_of
from peer.data.tokenizer import Tokenizer
from peer.errors import BadInput
from peer.model.build import skeleton
from peer.model.device import evaluating, quiet, release_freed_memory
from peer.model.export_files import PROBE
from peer.model.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    INDEX,
    TOKENIZER_FILES,
    Files,
    ModelFiles,
    in_folder,
    on_hub,
    read_folder,
    read_hub,
)
from peer.model.frozen import bitsandbytes
from peer.model.pretrained import load_pretrained, read_config
from peer.report.display import Display

# Keys of a config, by a part of their name, that training scripts change and that leave the logits alone.
# Tying shows in the tensors, and is dealt with there.
_FREE_KEYS = ("use_cache", "_token_id", "dropout", "pdrop", "initializer_range", "tie_word_embeddings")

# The cosine between two models' weights is near 1 if they share a base, and near 0 if they don't.
MIN_SIMILARITY = 0.3
CLOSE_SIMILARITY = 0.999  # SmolLM2-135M and its instruct version have 0.997.
_COMPARED_MATRICES = 16

_ONE_BASE = "Merge only models that were tuned from one base"
_MERGE_IT = "Merge it into its base with peft's merge_and_unload, and name the folder that you save that in"


@dataclass(frozen=True)
class Expert:
    """One of the models to merge, as far as its small files tell."""

    folder: Path
    model: ModelFiles  # the folder itself, or an adapter's base
    adapter: dict[str, Any] | None  # peft's settings
    config: dict[str, Any]
    tokenizer: Tokenizer
    files: Files  # the small ones, for the result to carry


def open_expert(folder: Path, base: str | None, display: Display) -> Expert:
    """`base` takes the place of the one that an adapter names."""
    model, adapter, files = in_folder(str(folder)), None, read_folder(folder)
    source = model
    if (folder / ADAPTER_CONFIG).exists():
        adapter = _adapter_settings(folder)
        model = _base_of(folder, adapter, base, display)
        inherited = read_hub(model.name, model.commit) if model.commit else read_folder(model.folder)
        if files.keys() & TOKENIZER_FILES:
            inherited = {name: data for name, data in inherited.items() if name not in TOKENIZER_FILES}
        else:
            source = model
        files = inherited | files
    config = read_config(model)
    try:
        bundle = bundle_of(source.name, source.commit, pretrained=True, rows=config.get("vocab_size"))
    except BadInput as error:
        cause = str(error).partition(" Set tokenizer to")[0]  # which is advice for a run
        raise BadInput(f"{cause} Save the model's tokenizer in {folder}, with save_pretrained") from error
    return Expert(folder, model, adapter, config, Tokenizer(bundle), files)


def _adapter_settings(folder: Path) -> dict[str, Any]:
    try:
        settings = dict(json.loads((folder / ADAPTER_CONFIG).read_bytes()))
    except (ValueError, TypeError) as error:
        raise BadInput(f"The {ADAPTER_CONFIG} of {folder} is malformed ({error}). Save it again") from None
    # Megatron's settings name a module for peft to import.
    if settings.get("peft_type") != "LORA" or settings.get("megatron_config"):
        raise BadInput(f"{folder} is not a plain LoRA adapter. {_MERGE_IT}")
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise BadInput(f"{folder} has no {ADAPTER_WEIGHTS}. Load it with peft, and save it again")
    return settings


def _base_of(folder: Path, adapter: dict[str, Any], given: str | None, display: Display) -> ModelFiles:
    named = str(adapter.get("base_model_name_or_path") or "")
    if not (name := given or named):
        raise BadInput(f"{folder} is an adapter that does not name its base. Give that model as --base")
    if named and name != named:
        display.say(f"note: {folder} names {named} as its base, and is put on {name}")
    if os.path.isdir(os.path.expanduser(name)):
        return in_folder(name)
    advice = "Give its folder or Hub id as --base"
    if not is_hub_id(name):
        raise BadInput(f"The base of {folder}, {name}, is neither a folder nor a Hub id. {advice}")
    try:
        return on_hub(name, str((name == named and adapter.get("revision")) or "main"), display.prepare)
    except BadInput as error:
        raise BadInput(f"The base of {folder}: {str(error).replace('model.pretrained', '--base')}") from error


def check_alike(experts: Sequence[Expert]) -> None:
    """Refuse models whose architectures or tokenizers differ, and adapters of different bases."""
    first, *others = experts
    for other in others:
        pair = f"{first.folder} and {other.folder}"
        for key in ["model_type", *sorted(first.config.keys() & other.config.keys())]:
            ours, theirs = first.config[key], other.config[key]
            if ours != theirs and not any(part in key for part in _FREE_KEYS):
                raise BadInput(f"{pair} differ in {key}: {ours!s:.80} and {theirs!s:.80}. {_ONE_BASE}")
        traits = _traits(other.tokenizer)
        for name, trait in _traits(first.tokenizer).items():
            if trait != traits[name]:
                raise BadInput(
                    f"The tokenizers of {pair} differ in their {name}. {_ONE_BASE}, with one tokenizer"
                )
    adapters = list({each.model.folder.resolve(): each for each in experts if each.adapter}.values())
    for other in adapters[1:]:
        if other.model.digest() != adapters[0].model.digest():
            raise BadInput(
                f"{adapters[0].folder} is an adapter of {adapters[0].model.name}, and {other.folder} of "
                f"{other.model.name}, whose files differ. {_ONE_BASE}"
            )


def _traits(tokenizer: Tokenizer) -> dict[str, object]:
    return {
        "vocabulary": tokenizer.pretrained().get_vocab(),
        "way of splitting text": tokenizer.encode(PROBE).tolist(),
        "start or end token": (tokenizer.start_token, tokenizer.end_token),
    }


# The tensors


class Checkpoint:
    """A model's safetensors files. A file is open only during a read, or its pages would stay in memory."""

    def __init__(self, name: str, files: ModelFiles) -> None:
        self.name = name
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.tied: dict[str, str] = {}  # the stored tensor that stands for each one that is left out
        self._paths: dict[str, Path] = {}
        for path in (path for path in files.weights() if path.name != INDEX):
            try:
                with safe_open(path, "pt") as file:
                    shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
            except SafetensorError as error:
                raise BadInput(f"{path} is damaged ({error}). Copy or export it again") from None
            self.shapes |= shapes
            self._paths |= dict.fromkeys(shapes, path)

    def read(self, name: str) -> torch.Tensor:
        """A copy, in fp32 unless it holds integers."""
        name = self.tied.get(name, name)
        with safe_open(self._paths[name], "pt") as file:
            stored: torch.Tensor = file.get_tensor(name)
            values = stored.to(torch.float32 if stored.is_floating_point() else stored.dtype, copy=True)
        if not values.sum().isfinite():  # which takes no memory, unlike a look at each value
            raise BadInput(f"{self.name} has values that are not finite in {name}. Export an earlier round")
        return values


def open_weights(expert: Expert, scratch: Path, display: Display) -> Checkpoint:
    """The expert's tensors, with any adapter merged in. `scratch` is a folder that this may make and fill."""
    name, empty = str(expert.folder), skeleton(expert.config, pretrained=True)
    tied = _tied_names(empty)
    shapes = {key: tuple(each.shape) for key, each in empty.state_dict().items() if key not in tied}
    if expert.adapter or (weights := Checkpoint(name, expert.model)).shapes != shapes:
        display.say(f"Merging {name} into {expert.model.name}" if expert.adapter else f"Converting {name}")
        _save_plain(expert, scratch)
        gc.collect()  # peft's layers refer to one another.
        release_freed_memory()
        weights = Checkpoint(name, in_folder(str(scratch)))
    weights.tied = {key: kept for key, kept in tied.items() if key not in weights.shapes}
    return weights


def _tied_names(model: PreTrainedModel) -> dict[str, str]:
    first = {id(each): name for name, each in model.named_parameters()}
    every = model.named_parameters(remove_duplicate=False)
    return {name: first[id(each)] for name, each in every if name != first[id(each)]}


def _save_plain(expert: Expert, folder: Path) -> None:
    model = load_pretrained(expert.model, expert.config)
    with quiet():
        if expert.adapter:
            model = _with_adapter(model, expert)
        model.save_pretrained(folder, max_shard_size="200MB")


def _with_adapter(base: PreTrainedModel, expert: Expert) -> PreTrainedModel:
    """The merged model. peft would only warn of tensors that don't fit, or of a merge that changes it."""
    from peft import LoraConfig, get_peft_model, set_peft_model_state_dict  # Slow to load.

    bitsandbytes()
    misfit = f"The adapter {expert.folder} does not fit {expert.model.name}"
    advice = "Give the model that it was tuned on as --base"
    probe = torch.tensor(expert.tokenizer.encode(PROBE)[None, :16].tolist())
    try:
        config = LoraConfig.from_pretrained(str(expert.folder))
        adapted: Any = get_peft_model(base, config)
        report: Any = set_peft_model_state_dict(adapted, load_file(expert.folder / ADAPTER_WEIGHTS))
        with evaluating(adapted):
            before = adapted(input_ids=probe).logits
        merged: PreTrainedModel = adapted.merge_and_unload()
    except SafetensorError as error:
        path = expert.folder / ADAPTER_WEIGHTS
        raise BadInput(f"{path} is damaged ({error}). Copy or export it again") from None
    except Exception as error:  # peft raises many kinds
        raise BadInput(f"{misfit} ({' '.join(str(error).split())[:300]}). {advice}") from error
    if odd := [*report.unexpected_keys, *(key for key in report.missing_keys if ".lora_" in key)]:
        raise BadInput(f"{misfit}: only one of them has {odd[0]}. {advice}")
    with evaluating(merged):
        if (merged(input_ids=probe).logits - before).abs().max() > 1e-3 * before.abs().max():
            raise BadInput(
                f"The adapter {expert.folder} computes something else once it is merged into its base, as "
                "one on a tied embedding does. Tune it again, with adapters on the linear layers alone"
            )
    return merged


def mean_of(checkpoints: Sequence[Checkpoint], name: str) -> torch.Tensor:
    """A running mean, so a tensor that no expert changed keeps its bits. Integers are the first expert's."""
    mean = checkpoints[0].read(name)
    for count, other in enumerate(checkpoints[1:] if mean.is_floating_point() else (), 2):
        mean.lerp_(other.read(name), 1 / count)
    return mean


def check_one_base(checkpoints: Sequence[Checkpoint], display: Display) -> None:
    """Refuse models with other tensors, or with unrelated values: the mean of those would be noise."""
    first, *others = checkpoints
    matrices = [name for name, shape in first.shapes.items() if len(shape) == 2 and min(shape) > 1]
    matrices = matrices[:: max(1, len(matrices) // _COMPARED_MATRICES)]
    for other in others:
        pair = f"{first.name} and {other.name}"
        for name in sorted(first.shapes | other.shapes):
            ours, theirs = (each.shapes.get(each.tied.get(name, name)) for each in (first, other))
            if ours != theirs:
                raise BadInput(f"{pair} differ in the shape of {name}: {ours} and {theirs}. {_ONE_BASE}")
        similarity = statistics.median(_cosine(first.read(name), other.read(name)) for name in matrices)
        if similarity < MIN_SIMILARITY:
            raise BadInput(
                f"{pair} have unrelated weights (their cosine similarity is {similarity:.2f}), so they come "
                f"from different bases. {_ONE_BASE}"
            )
        if similarity < CLOSE_SIMILARITY:
            display.say(
                f"warning: the weights of {pair} are far apart (their cosine similarity is "
                f"{similarity:.4f}). Check that they have one base, and try the result before you rely on it"
            )


def _cosine(one: torch.Tensor, other: torch.Tensor) -> float:
    if torch.equal(one, other):  # Both may be zero.
        return 1.0
    return float(one.flatten() @ other.flatten() / (one.norm() * other.norm()).clamp(min=1e-30))
