"""Hands the model to its users: as a Hugging Face folder.

An export is written in a hidden folder inside its target, then moved into place file by file. The target
itself is never renamed, since it may be a mount, somebody's working directory or hold their own files.
The config is the first to go and the last to arrive, so a mix of two exports never loads.
"""

import hashlib
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors import SafetensorError
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from peer.errors import BadInput, Failure
from peer.training.quiet import quiet

if TYPE_CHECKING:
    from peft import PeftModel

CARD = "README.md"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_MANIFEST = ".diloco-peer-export"  # names the files that are ours to replace, one a line
_STAGING = ".diloco-peer-partial"
_CONFIGS = {"config.json", "adapter_config.json"}


def check_export_folder(folder: Path) -> None:
    """Refuse a place that an export can't or mustn't be written to."""
    try:
        nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
        if not nearest.is_dir():
            raise BadInput(f"Can't export to {folder}: {nearest} is a file. Name a new or empty folder.")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise BadInput(f"Can't export to {folder}: {nearest} is not writable. Name another folder.")
        names = set(os.listdir(folder)) if nearest == folder else set()
    except OSError as error:
        raise BadInput(f"Can't export to {folder}: {error.strerror}. Name another folder.") from error
    if names - {_STAGING, ".DS_Store"} and _MANIFEST not in names:
        raise BadInput(f"{folder} holds files that are not an earlier export. Name a new or empty folder.")


def cast(name: str, tensor: torch.Tensor, dtype: str) -> torch.Tensor:
    """Refuses a value that would become infinite."""
    result = tensor.to(DTYPES[dtype])
    if result is not tensor and (result.isinf() & tensor.isfinite()).any():
        wider = "bf16" if dtype == "fp16" else "fp32"
        raise BadInput(
            f"{name} holds {tensor.abs().max():.3g}, and {dtype} reaches only "
            f"{torch.finfo(result.dtype).max:.3g}. Export with --dtype {wider}."
        )
    return result


def cast_model(model: torch.nn.Module, dtype: str) -> None:
    """In place. Buffers stay in fp32, as do the parameters that transformers never loads in less."""
    exact = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    for name, parameter in model.named_parameters():
        if not any(part in name for part in exact):
            parameter.data = cast(name, parameter.data, dtype)


def export_model(
    model: "PreTrainedModel | PeftModel",
    tokenizer: PreTrainedTokenizerBase,
    folder: Path,
    card: str = "",
    finish: Callable[[Path], None] = lambda _: None,
) -> dict[str, str]:
    """Write the weights, config, tokenizer and card. If that fails, the folder stays as it was.

    `finish` may edit the files before they are moved into place. A card, Modelfile or licence that the user
    wrote or edited stays, and ours goes beside it. The result has the names of both.
    """
    check_export_folder(folder)
    existed, staging = folder.exists(), folder / _STAGING
    shutil.rmtree(staging, ignore_errors=True)  # left by an export that was killed
    try:
        (staging / "new").mkdir(parents=True)
        with quiet():
            if isinstance(model, PreTrainedModel):
                model.save_pretrained(staging / "new")
            else:  # Left to decide about the embeddings, peft would ask the Hub.
                model.save_pretrained(str(staging / "new"), save_embedding_layers=False)
            tokenizer.save_pretrained(staging / "new")
        (staging / "new" / CARD).write_text(card, "utf-8")
        finish(staging / "new")
        spares = {}
        for path in sorted(filter(_is_editable, (staging / "new").iterdir())):
            if (folder / path.name).exists() and _fingerprint(folder / path.name) not in _ours(folder):
                spares[path.name] = path.replace(path.with_stem(f"{path.stem}.new")).name
        _publish(staging, folder)
        return spares
    except (OSError, SafetensorError) as error:
        raise Failure(f"Can't export to {folder}: {error}. Make room, or name another folder.") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        if not existed:
            with suppress(OSError):  # it stays unless it is empty
                folder.rmdir()


def _ours(folder: Path) -> set[str]:
    manifest = folder / _MANIFEST
    return set(manifest.read_text("utf-8").splitlines()) if manifest.exists() else set()


def _is_editable(path: Path) -> bool:
    """Whether it is prose or a Modelfile, and not a spare one."""
    prose = path.suffix.lower() in ("", ".md", ".txt") and path.name != "merges.txt"
    return prose and not path.stem.endswith(".new") and not path.is_dir()


def _fingerprint(path: Path) -> str:
    """What the manifest calls a file: its name, and if people edit it, its digest too."""
    if not _is_editable(path):
        return path.name
    with path.open("rb") as file:
        return f"{path.name} {hashlib.file_digest(file, 'sha256').hexdigest()}"


def _publish(staging: Path, folder: Path) -> None:
    present = set(os.listdir(folder))
    ours = _ours(folder)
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
