"""Writes a run's model where its users can load it: as a Hugging Face folder, with a model card.

runtime/export.py builds a `ModelExport`, for `peer.export` or at the end of a run, and calls its `export`.
For a script's run it builds a `TensorExport`. export_files.py decides what goes beside the weights.

An export never costs the user a file, and one that fails leaves the folder as it was. It is written in a
hidden folder inside its target, then moved into place file by file. The target itself is never renamed, since
it may be a mount, somebody's working directory or hold their own files. A manifest lists the files that are
ours to replace. The config is the first to go and the last to arrive, so a mix of two exports never loads.
"""

import hashlib
import itertools
import json
import math
import os
import re
import shutil
import textwrap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import yaml
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from peer.config.spec import RunSpec, run_id, to_wire
from peer.data.tokenizer import Tokenizer
from peer.errors import BadInput, Failure
from peer.model.device import DTYPES, quiet
from peer.model.export_files import ExportFiles
from peer.model.files import INDEX, MODEL_CARD, WEIGHTS, Files, card_licence
from peer.outer.optimizer import SharedState
from peer.report.display import plain
from peer.storage.checkpoints import Snapshot
from peer.storage.files import replacing
from peer.storage.notes import Notes

if TYPE_CHECKING:
    from peft import PeftModel

NamedTensors = Iterable[tuple[str, torch.Tensor]]

SHARD_BYTES = 1 << 30  # of an export that is written a tensor at a time
_MANIFEST = ".diloco-peer-export"  # names the files that are ours to replace, one a line
_STAGING = ".diloco-peer-partial"
_CONFIGS = {"config.json", "adapter_config.json"}

_STATE_KEY = "diloco-peer state"  # in the metadata of a TensorExport's file


@dataclass(frozen=True)
class TrainingRecord:
    """What is known of the run up to the exported round."""

    round: int
    state_hash: str
    total_tokens: int
    tokens: Mapping[str, int]  # by peer id
    names: Mapping[str, str]
    losses: Mapping[int, float]  # by round
    had_chats: bool
    credited: bool = False  # whether the card may say who contributed
    held_out: bool = True  # the text that the losses were measured on


def training_record(spec: RunSpec, snapshot: Snapshot, notes: Notes, *, credited: bool) -> TrainingRecord:
    """The record up to this snapshot, without the losses of any fork that the run has left."""
    tally, total = snapshot.tally, snapshot.commit.plan.total_tokens
    forgotten = snapshot.commit.round - len(snapshot.lineage)
    losses = {
        each.round: each.val_loss
        for each in notes.losses
        if each.commit in snapshot.lineage or each.round <= forgotten
    }
    # Only chats have tokens that are read and don't count.
    had_chats = total < sum(tally.steps.values()) * spec.inner.batch_size * spec.data.seq_len
    return TrainingRecord(
        snapshot.commit.round,
        snapshot.state.hash,
        total,
        tally.tokens,
        notes.names,
        losses,
        had_chats,
        credited,
        not notes.trained_on,
    )


@dataclass(frozen=True)
class ModelExport:
    """A run's model at one round, with all that its export holds: tokenizer, base files and history."""

    spec: RunSpec
    model: "PreTrainedModel | PeftModel"  # the second only where the adapter alone was asked for
    tokenizer: Tokenizer
    history: TrainingRecord
    base: Files = field(default_factory=dict)  # the small files of the pretrained model
    # Where the model is on the meta device, its tensors. They are made one by one, as they are written.
    tensors: Callable[[], NamedTensors] | None = None

    def export(self, folder: Path, say: Callable[[str], None], dtype: str = "fp32") -> None:
        """Write the folder, and `say` what the user should know. The model's parameters stay in `dtype`."""
        whole, pretrained = isinstance(self.model, PreTrainedModel), bool(self.spec.model.pretrained)
        _cast_model(self.model, dtype)
        card = model_card(self.spec, self.history, adapter=not whole, licence=card_licence(self.base))
        files = ExportFiles(self.tokenizer, self.base, pretrained, self.history.had_chats, say)
        tensors = cast_tensors(self.tensors(), dtype, exact_names(self.model)) if self.tensors else None
        alternates = export_model(
            self.model, self.tokenizer.pretrained(chats=True), folder, card, files.finish, tensors
        )
        for name, alternate in alternates.items():
            say(f"note: {folder / name} is yours, so the new one is in {alternate}")
        if pretrained and not self.base:
            say(
                "note: the pretrained model's own files are out of reach, so the export lacks its licence "
                "and its settings for sampling. Copy those from it, or export with --initial-peers"
            )


@dataclass(frozen=True)
class TensorExport:
    """The export of a script's run. Only the script can build its model, so this is its tensors by name."""

    spec: RunSpec
    state: SharedState
    history: TrainingRecord

    def export(self, folder: Path, say: Callable[[str], None], dtype: str = "fp32") -> None:
        state = self.state
        if (folder / WEIGHTS).exists() and not holds_tensors(folder):
            raise BadInput(f"{folder / WEIGHTS} is not from a script's run. Name a new or empty folder")
        tensors, start = {}, 0
        for name, shape in self.spec.model.layout:
            values = torch.tensor(state.weights[start : (start := start + math.prod(shape))]).reshape(shape)
            tensors[name] = values if name in self.spec.model.buffers else cast_tensor(name, values, dtype)
        try:
            with replacing(folder / WEIGHTS) as draft:
                draft.touch()
                mode = draft.stat().st_mode  # safetensors makes its files private, whatever the umask.
                save_file(tensors, draft, {"format": "pt", _STATE_KEY: state.hash})
                draft.chmod(mode)
        except (OSError, SafetensorError) as error:
            raise Failure(f"Can't export to {folder}: {error}. Make room, or name another folder") from error
        buffers = "the shared buffers, but no" if self.spec.model.buffers else "no buffers or"
        say(
            f"note: {WEIGHTS} has the trained parameters and {buffers} frozen parameters. "
            "Load it with model.load_state_dict(safetensors.torch.load_file(path), strict=False)"
        )


def holds_tensors(folder: Path) -> bool:
    """Whether an earlier `TensorExport` is in this folder."""
    with suppress(OSError, SafetensorError), safe_open(folder / WEIGHTS, "numpy") as file:
        return _STATE_KEY in (file.metadata() or {})
    return False


def _cast_model(model: torch.nn.Module, dtype: str) -> None:
    """Cast in place. Buffers stay in fp32, as do the parameters that transformers never loads in less."""
    parameters = dict(model.named_parameters())
    for name, values in cast_tensors(
        ((name, each.data) for name, each in parameters.items()), dtype, exact_names(model)
    ):
        parameters[name].data = values


def exact_names(model: torch.nn.Module) -> list[str]:
    """Parts of the names of the tensors that stay in fp32."""
    return [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ()), *dict(model.named_buffers())]


def cast_tensors(tensors: NamedTensors, dtype: str, exact: Collection[str]) -> NamedTensors:
    for name, tensor in tensors:
        stays = not tensor.is_floating_point() or any(part in name for part in exact)
        yield name, tensor if stays else cast_tensor(name, tensor, dtype)


def cast_tensor(name: str, tensor: torch.Tensor, dtype: str) -> torch.Tensor:
    """The tensor in that type. A value that would become infinite is refused."""
    result = tensor.to(DTYPES[dtype])
    if result is not tensor and not tensor.is_meta and (result.isinf() & tensor.isfinite()).any():
        wider = "bf16" if dtype == "fp16" else "fp32"
        raise BadInput(
            f"{name} holds {tensor.abs().max():.3g}, and {dtype} reaches only "
            f"{torch.finfo(result.dtype).max:.3g}. Export with --dtype {wider}."
        )
    return result


# Writing the folder


def check_export_folder(folder: Path, *, replace: bool = True) -> None:
    """Refuse a place that an export can't or mustn't be written to. It may `replace` an earlier one."""
    try:
        nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
        if not nearest.is_dir():
            raise BadInput(f"Can't export to {folder}: {nearest} is a file. Name a new or empty folder.")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise BadInput(f"Can't export to {folder}: {nearest} is not writable. Name another folder.")
        names = set(os.listdir(folder)) if nearest == folder else set()
    except OSError as error:
        raise BadInput(f"Can't export to {folder}: {error.strerror}. Name another folder.") from error
    names -= {_STAGING, ".DS_Store"}
    if names and not replace:
        raise BadInput(f"{folder} is not empty. Name a new or empty folder.")
    if names and _MANIFEST not in names:
        raise BadInput(f"{folder} holds files that are not an earlier export. Name a new or empty folder.")


def export_model(
    model: "PreTrainedModel | PeftModel",
    tokenizer: PreTrainedTokenizerBase,
    folder: Path,
    card: str = "",
    finish: Callable[[Path], None] = lambda _: None,
    tensors: NamedTensors | None = None,
) -> dict[str, str]:
    """Write the weights, config, tokenizer and card. If that fails, the folder stays as it was.

    `finish` may edit the files before they are moved into place. A card, Modelfile or licence that the user
    wrote or edited stays, and ours goes beside it. The result has the names of both. `tensors` take the place
    of the model's own.
    """
    with staged(folder) as new:
        with quiet():
            if isinstance(model, PreTrainedModel) and tensors:
                write_shards(
                    new, tensors, SHARD_BYTES, lambda part: model.save_pretrained(new, state_dict=part)
                )
            elif isinstance(model, PreTrainedModel):
                model.save_pretrained(new)
            else:  # Left to decide about the embeddings, peft would ask the Hub.
                model.save_pretrained(str(new), save_embedding_layers=False)
            tokenizer.save_pretrained(new)
        (new / MODEL_CARD).write_text(card, "utf-8")
        finish(new)
        alternates = {}
        for path in sorted(filter(_is_editable, new.iterdir())):
            if (folder / path.name).exists() and _fingerprint(folder / path.name) not in _read_manifest(
                folder
            ):
                alternates[path.name] = path.replace(path.with_stem(f"{path.stem}.new")).name
    return alternates


def write_shards(
    folder: Path, tensors: NamedTensors, limit: int, save: Callable[[dict[str, torch.Tensor]], object]
) -> None:
    """Write the files that save_pretrained would, holding about `limit` bytes at a time.

    `save` writes some tensors as the folder's model.safetensors. A layer's are never parted, since
    transformers may join some as it saves them.
    """
    shards: list[Path] = []
    pending: dict[str, torch.Tensor] = {}

    def flush() -> None:
        save(dict(pending))
        shards.append((folder / WEIGHTS).rename(folder / f"shard-{len(shards)}"))
        pending.clear()

    for _, layer in itertools.groupby(tensors, lambda each: re.split(r"(?<=\d)\.", each[0])[0]):
        pending.update(layer)
        if sum(each.nbytes for each in pending.values()) >= limit:
            flush()
    if pending:
        flush()
    if len(shards) == 1:
        shards[0].rename(folder / WEIGHTS)
        return
    places: dict[str, str] = {}
    size = sum(shard.stat().st_size for shard in shards)
    for at, shard in enumerate(shards):
        path = shard.rename(folder / f"model-{at + 1:05}-of-{len(shards):05}.safetensors")
        with safe_open(path, "pt", backend="pread") as file:
            places |= dict.fromkeys(file.keys(), path.name)
    index = {"metadata": {"total_size": size}, "weight_map": places}
    (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n", "utf-8")


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields a hidden folder, whose files are moved into `folder` unless the block fails."""
    check_export_folder(folder)
    existed, staging = folder.exists(), folder / _STAGING
    shutil.rmtree(staging, ignore_errors=True)  # left by an export that was killed
    try:
        (staging / "new").mkdir(parents=True)
        yield staging / "new"
        _publish(staging, folder)
    except (OSError, SafetensorError) as error:
        raise Failure(f"Can't export to {folder}: {error}. Make room, or name another folder.") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        if not existed:
            with suppress(OSError):  # it stays unless it is empty
                folder.rmdir()


def _publish(staging: Path, folder: Path) -> None:
    """Swap the earlier export's files for the staged ones. If any move fails, all are undone."""
    present = set(os.listdir(folder))
    ours = _read_manifest(folder)
    listed = present & {line.partition(" ")[0] for line in ours}
    old = {name for name in listed if _fingerprint(folder / name) in ours}
    new = set(os.listdir(staging / "new"))
    if theirs := sorted(new & present - old):
        raise BadInput(
            f"{folder / theirs[0]} is not from an earlier export. Move it, or name another folder."
        )

    (staging / "manifest").write_text(
        "".join(f"{_fingerprint(staging / 'new' / n)}\n" for n in sorted(new)), "utf-8"
    )
    for name in new:
        # safetensors makes its files private, whatever the umask.
        shutil.copymode(staging / "manifest", staging / "new" / name)
        with (staging / "new" / name).open("r+b") as file:
            os.fsync(file.fileno())
    (staging / "old").mkdir()
    if _MANIFEST in present:
        shutil.copy(folder / _MANIFEST, staging / "old" / _MANIFEST)

    # The manifest changes in between, so that it always names whichever of our files are there.
    moves = [(folder / name, staging / "old" / name) for name in sorted(old, key=lambda n: n not in _CONFIGS)]
    moves += [(staging / "manifest", folder / _MANIFEST)]
    moves += [(staging / "new" / name, folder / name) for name in sorted(new, key=lambda n: n in _CONFIGS)]
    try:
        for source, target in moves:
            source.replace(target)
    except BaseException:
        for source, target in reversed(moves):
            if not os.path.lexists(source):
                target.replace(source)
        if _MANIFEST in present:
            (staging / "old" / _MANIFEST).replace(folder / _MANIFEST)
        raise


def exported_files(folder: Path) -> list[str]:
    """The names of the export's files. Where the user has edited one, it is theirs, and not our .new copy."""
    if holds_tensors(folder):
        return [WEIGHTS]
    return sorted(line.partition(" ")[0].replace(".new", "") for line in _read_manifest(folder))


def _read_manifest(folder: Path) -> set[str]:
    manifest = folder / _MANIFEST
    return set(manifest.read_text("utf-8").splitlines()) if manifest.exists() else set()


def _fingerprint(path: Path) -> str:
    """What the manifest calls a file: its name, and if people edit it, its digest too."""
    if not _is_editable(path):
        return path.name
    with path.open("rb") as file:
        return f"{path.name} {hashlib.file_digest(file, 'sha256').hexdigest()}"


def _is_editable(path: Path) -> bool:
    """Whether it is prose or a Modelfile, and not the .new copy of one."""
    prose = path.suffix.lower() in ("", ".md", ".txt") and path.name != "merges.txt"
    return prose and not path.stem.endswith(".new") and not path.is_dir()


# The model card


def model_card(
    spec: RunSpec, history: TrainingRecord, *, adapter: bool, licence: Mapping[str, str] | None = None
) -> str:
    """The README.md of an export. `licence` has the licence's keys from the base model's card."""
    model = spec.model
    header: dict[str, object] = {
        "library_name": "peft" if adapter else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["diloco-peer"],
        **(licence or {}),
    }
    origin = "trained from random weights"
    if model.pretrained:
        base = f"`{model.pretrained}`" if model.revision else "a model in its founder's folder"
        origin = f"tuned from {base}" + " with LoRA" * bool(model.lora)
    if model.revision:
        header["base_model"] = model.pretrained
    if spec.data.dataset:
        header["datasets"] = [spec.data.dataset]
    parts = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {escape_markdown(spec.name)}",
        f"{'An adapter' if adapter else 'A language model'} {origin} by diloco-peer, in {history.round:,} "
        f"rounds on {history.total_tokens:,} tokens."
        + " The licence of the model that it started from applies to it."
        * bool(model.pretrained),
        f"Run id: `{run_id(spec)}`\n\nState hash: `{history.state_hash}`",
        "## Loss",
        _loss_section(history),
        "## Contributors",
        _contributor_section(history),
        "## Settings",
        _settings_section(spec),
    ]
    return "\n\n".join(parts) + "\n"


def _loss_section(history: TrainingRecord) -> str:
    known = {round: loss for round, loss in history.losses.items() if round <= history.round}
    if not known:
        return "The peer that this export came from had evaluated no round up to this one."
    shown = sorted({min(known), min(known, key=known.__getitem__), max(known)})
    rows = "".join(f"\n| {round} | {known[round]:.4f} |" for round in shown)
    late = "" if history.round in known else f" It had not evaluated round {history.round}."
    text = "the held-out text" if history.held_out else "a sample of the training text"
    return (
        f"In nats a token, on {text} of the peer that this export came from.{late}\n\n"
        f"| Round | Validation loss |\n|---|---|{rows}"
    )


def _contributor_section(history: TrainingRecord) -> str:
    if not history.credited:
        count = len(history.tokens)
        return f"{count:,} peer{'s' * (count != 1)} contributed. The run is private, so this card names none."
    ranked = sorted(history.tokens.items(), key=lambda item: (-item[1], item[0]))
    rows = [(escape_markdown(history.names.get(peer, "")), f"`{peer}`", tokens) for peer, tokens in ranked]
    if rest := history.total_tokens - sum(history.tokens.values()):
        rows.append(("others", "", rest))
    return "| Name | Peer id | Tokens | Share |\n|---|---|---|---|" + "".join(
        f"\n| {name} | {peer} | {tokens:,} | {tokens / max(history.total_tokens, 1):.1%} |"
        for name, peer, tokens in rows
    )


def _settings_section(spec: RunSpec) -> str:
    """Without URLs and prompts, which may be private, and without what config.json has."""
    keys = to_wire(spec)
    for section, key in [("model", "config"), ("data", "urls"), ("eval", "prompts")]:
        keys.get(section, {}).pop(key, None)
    return textwrap.indent(yaml.safe_dump(_without_nulls(keys), sort_keys=False), "    ").rstrip()


def _without_nulls(value: object) -> object:
    if not isinstance(value, dict):
        return value
    return {key: _without_nulls(each) for key, each in value.items() if each is not None}


def escape_markdown(text: str) -> str:
    """A name is a stranger's text, and must not become a link, a tag or a table's next cell."""
    return re.sub(r"[\\`*_\[\]<>|&~:@$#!]|(?<=www)\.", r"\\\g<0>", plain(text))
