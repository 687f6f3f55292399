"""Hands the model to its users: as a Hugging Face folder, and as a sample of its text.

An export is written in a hidden folder inside its target, then moved into place file by file. The target
itself is never renamed, since it may be a mount, somebody's working directory or hold their own files.
config.json is the first to go and the last to arrive, so a mix of two exports never loads.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from peer.errors import BadInput, Failure
from peer.training.config_values import context_of
from peer.training.quiet import quiet

_MANIFEST = ".diloco-peer-export"  # names the files that are ours to replace, one a line
_STAGING = ".diloco-peer-partial"
_CONFIG = "config.json"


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


def export_model(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Write the weights, config and tokenizer. If that fails, the folder stays as it was."""
    check_export_folder(folder)
    existed, staging = folder.exists(), folder / _STAGING
    shutil.rmtree(staging, ignore_errors=True)  # left by an export that was killed
    try:
        (staging / "new").mkdir(parents=True)
        with quiet():
            model.save_pretrained(staging / "new")
            tokenizer.save_pretrained(staging / "new")
        _publish(staging, folder)
    except (OSError, SafetensorError) as error:
        raise Failure(f"Can't export to {folder}: {error}. Make room, or name another folder.") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        if not existed:
            with suppress(OSError):  # it stays unless it is empty
                folder.rmdir()


def _publish(staging: Path, folder: Path) -> None:
    present = set(os.listdir(folder))
    old = present & set((folder / _MANIFEST).read_text().splitlines()) if _MANIFEST in present else set()
    new = set(os.listdir(staging / "new"))
    if theirs := sorted(new & present - old):
        raise BadInput(
            f"{folder / theirs[0]} is not from an earlier export. Move it, or name another folder."
        )

    for name in new:
        # safetensors makes its files private, whatever the umask.
        shutil.copymode(staging / "new" / _CONFIG, staging / "new" / name)
        with (staging / "new" / name).open("r+b") as file:
            os.fsync(file.fileno())
    (staging / "manifest").write_text("".join(f"{name}\n" for name in sorted(new)))
    (staging / "old").mkdir()
    if _MANIFEST in present:
        shutil.copy(folder / _MANIFEST, staging / "old" / _MANIFEST)

    # The manifest changes in between, so that it always names whichever of our files are there.
    moves = [(folder / name, staging / "old" / name) for name in sorted(old, key=lambda n: n != _CONFIG)]
    moves += [(staging / "manifest", folder / _MANIFEST)]
    moves += [(staging / "new" / name, folder / name) for name in sorted(new, key=lambda n: n == _CONFIG)]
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


def loaded_ids(folder: Path, text: str) -> list[int]:
    """What a user of the export gets for this text."""
    with quiet():
        tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True)
        return list(tokenizer.encode(text, add_special_tokens=False))


def sample_text(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompt: str, max_tokens: int
) -> str:
    """The prompt and its continuation, the same each time for the same weights, and safe to print."""
    tokens = tokenizer.encode(prompt, add_special_tokens=False) or [tokenizer.eos_token_id]
    _, context = context_of(model.config) or ("", len(tokens) + max_tokens)
    # A prompt that leaves no room is read only as far back as half the context.
    seen = tokens if len(tokens) < context else tokens[-(context // 2) :]
    if (count := min(max_tokens, context - len(seen))) > 0:
        tokens = tokens + _continuation(model, seen, count)
    text = str(tokenizer.decode(tokens, skip_special_tokens=True))
    # Bytes from a model can spell a terminal's escape sequences.
    return "".join(c if c.isprintable() or c in "\n\t" else "\N{REPLACEMENT CHARACTER}" for c in text)


def _continuation(model: Any, tokens: list[int], count: int) -> list[int]:
    training = model.training
    model.eval()
    try:
        with quiet(), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            prompt = torch.tensor([tokens], device=model.device)
            output = model.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                min_new_tokens=count,  # a sample that ends at once shows nothing
                max_new_tokens=count,
                do_sample=True,
                top_k=20,
                temperature=0.8,
                remove_invalid_values=True,
            )
    finally:
        model.train(training)
    return list(output[0, len(tokens) :].tolist())
