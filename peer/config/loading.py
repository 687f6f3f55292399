"""Builds a run spec from a preset or YAML file and `--set` overrides."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from peer.config.documents import read_document, read_value
from peer.config.problems import dotted_keys, problems, unknown_key
from peer.config.resolved import to_wire
from peer.config.spec import RunSpec
from peer.errors import BadInput

DEFAULT_PRESET = "tiny"
FINETUNE_PRESET = "finetune"

_TEXT_KEYS = (
    "name",
    "model.pretrained",
    "model.revision",
    "model.branch",
    "tokenizer",
    "data.text_field",
    "data.prompt_field",
    "data.response_field",
    "data.dataset",
    "data.subset",
    "data.split",
    "data.revision",
    "data.branch",
    "eval.prompts",
)


def presets() -> dict[str, Path]:
    package = Path(__file__).resolve().parents[1]
    in_wheel, in_checkout = package / "presets", package.parent / "configs"
    folder = in_wheel if in_wheel.is_dir() else in_checkout
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_spec(config: str | RunSpec | None, sets: Sequence[str]) -> RunSpec:
    if isinstance(config, RunSpec):
        return override(config, sets)
    if config is None:  # The usual default's tokenizer and rates would wreck a pretrained model.
        config = FINETUNE_PRESET if _read_sets(sets).get("model.pretrained") else DEFAULT_PRESET
    document = read_document(_find(config), _TEXT_KEYS)
    return _build(document.keys, sets, document.place)


def override(spec: RunSpec, sets: Sequence[str]) -> RunSpec:
    return _build(to_wire(spec), sets, lambda key: "--set")


def _find(config: str) -> str | Path:
    known = presets()
    if config in known:
        return known[config]
    if not os.path.exists(os.path.expanduser(config)):
        raise BadInput(
            f"--config: {config!r} is not a preset, and no such file exists. "
            f"Give the path of a YAML file, or one of: {', '.join(known)}"
        )
    return config


def _build(keys: dict[Any, Any], sets: Sequence[str], place: Callable[[str], str]) -> RunSpec:
    changes = _read_sets(sets)
    for key, value in changes.items():
        keys = _with_value(keys, key.split("."), value, key)
    try:
        return RunSpec.model_validate(keys)
    except ValidationError as error:
        lines = []
        for key, message in problems(error, RunSpec):
            origin = place(key)
            if key in changes:
                origin = "--set"
            elif any(_is_inside(changed, key) for changed in changes) and origin != "--set":
                origin += " or --set"
            lines.append(f"{origin}: {message}")
        raise BadInput("\n".join(lines)) from None


def _read_sets(sets: Sequence[str]) -> dict[str, object]:
    changes: dict[str, object] = {}
    for assignment in sets:
        key, _, text = (part.strip() for part in assignment.partition("="))
        if not key or not text:
            raise BadInput(f"--set {assignment!r} lacks a key or a value. Write it like --set inner.lr=4e-4")
        _check_settable(key)
        for earlier in changes:
            if key == earlier or _is_inside(key, earlier) or _is_inside(earlier, key):
                raise BadInput(f"--set: {max(key, earlier)} is given twice. Keep one")
        changes[key] = _value_of(key, text)
    return changes


def _value_of(key: str, text: str) -> object:
    if key == "eval.prompts":  # A question mark or a comma would trouble YAML, so a lone one is as typed.
        return read_value(text, f"--set {key}") if text.startswith("[") else [text]
    return text if key in _TEXT_KEYS and text != "null" else read_value(text, f"--set {key}")


def _check_settable(key: str) -> None:
    known = list(dotted_keys(RunSpec))
    if key != "model.lora" and (inside := [each for each in known if _is_inside(each, key)]):
        raise BadInput(f"--set: {key} is a whole section. Set one of its keys, such as {inside[0]}")
    if key not in known and not _is_inside(key, "model.config"):
        raise BadInput(f"--set: {unknown_key(key, known)}")


def _is_inside(key: str, section: str) -> bool:
    return key.startswith(f"{section}.")


def _with_value(keys: object, path: list[str], value: object, key: str) -> dict[Any, Any]:
    """A changed copy: YAML aliases may share one mapping between two places."""
    keys = {} if keys is None else keys
    if not isinstance(keys, dict):
        section = key.removesuffix("." + ".".join(path))
        raise BadInput(
            f"--set: {key} cannot be set, because {section} holds no keys. Change {section} itself"
        )
    first, *rest = path
    return {**keys, first: _with_value(keys.get(first), rest, value, key) if rest else value}
