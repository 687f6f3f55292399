"""Builds a run spec from a preset or YAML file and `--set` overrides.

Reads YAML, and refuses a repeated key where PyYAML would keep the last without a word.
"""

import os
import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from peer.config.spec import RunSpec, to_wire
from peer.config.values import dotted_keys, problems, unknown_key
from peer.errors import BadInput

_INT, _NULL, _STR = (f"tag:yaml.org,2002:{kind}" for kind in ("int", "null", "str"))
_DECIMAL = re.compile(r"[-+]?[0-9]+$")
# Text that is pasted from a web page or a chat has these, and YAML takes them for letters.
_ODD_SPACE = re.compile("[\u00a0\u2000-\u200b\u202f\u205f\u3000]")


class _Loader(yaml.SafeLoader):
    """Reads 050 as fifty. To YAML 1.1 it is octal, and 080 is text."""

    def construct_decimal(self, node: yaml.ScalarNode) -> int:
        return int(node.value) if _DECIMAL.match(node.value) else self.construct_yaml_int(node)


_Loader.add_implicit_resolver(_INT, _DECIMAL, list("-+0"))
_Loader.add_constructor(_INT, _Loader.construct_decimal)


@dataclass(frozen=True)
class YamlDocument:
    path: Path
    keys: dict[Any, Any]
    lines: dict[str, int]  # by dotted key

    def place(self, key: str) -> str:
        return f"{self.path}, line {self.lines[key]}" if key in self.lines else str(self.path)


def read_document(name: str | Path, text_keys: Collection[str]) -> YamlDocument:
    """The values of `text_keys` stay as they are written, even if they look like numbers or dates."""
    path = Path(os.path.expanduser(name))
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        raise BadInput(f"{path} does not exist. Give the path of a YAML file") from None
    except IsADirectoryError:
        raise BadInput(f"{path} is a folder. Give the path of a YAML file") from None
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}. Check its path and permissions") from None
    keys, lines = _parse(content, str(path), text_keys)
    if keys is None:
        raise BadInput(f"{path} is empty. Write its settings as `key: value`, one on each line")
    if not isinstance(keys, dict):
        raise BadInput(f"{path} holds no keys. Write its settings as `key: value`, one on each line")
    return YamlDocument(path, keys, lines)


def read_value(text: str, origin: str) -> object:
    return _parse(text, origin, ())[0]


def _parse(content: bytes | str, origin: str, text_keys: Collection[str]) -> tuple[object, dict[str, int]]:
    try:
        loader = _Loader(content)
        _check_spaces(loader.buffer.removesuffix("\0"), origin)
        root = loader.get_single_node()
        if root is None:
            return None, {}
        walk = _Walk(origin, text_keys)
        walk.visit(root, "")
        return loader.construct_document(root), walk.lines
    except yaml.MarkedYAMLError as error:
        raise BadInput(_syntax_error(error, origin)) from None
    except yaml.reader.ReaderError as error:
        raise BadInput(
            f"{origin} is not text at position {error.position}: {error.reason}. Save it as UTF-8"
        ) from None
    except (ValueError, RecursionError) as error:  # such as the date 2025-13-01
        raise BadInput(f"{origin} has a value that YAML cannot read ({error}). Put it in quotes") from None


def _check_spaces(text: str, origin: str) -> None:
    """Refuses an odd space that stands where a plain one would be layout. In a value or comment it stays."""
    if not _ODD_SPACE.search(text):
        return
    values: list[range] = []
    try:
        for token in yaml.scan(_ODD_SPACE.sub(" ", text)):
            if isinstance(token, yaml.ScalarToken):
                values.append(range(token.start_mark.index, token.end_mark.index))
    except yaml.YAMLError:
        return  # Something else is wrong, which parsing will name.
    for odd in _ODD_SPACE.finditer(text):
        at = odd.start()
        since = max([text.rfind("\n", 0, at) + 1, *(value.stop for value in values if value.stop <= at)])
        if "#" not in text[since:at] and not any(at in value for value in values):
            raise BadInput(
                f"{origin}, line {text.count(chr(10), 0, at) + 1}: there is an invisible "
                f"{unicodedata.name(odd[0]).lower()} (U+{ord(odd[0]):04X}), which YAML takes for a letter. "
                "Type a plain space in its place or, if it is part of a value, put that in quotes"
            )


def _syntax_error(error: yaml.MarkedYAMLError, origin: str) -> str:
    place = f"{origin}, line {error.problem_mark.line + 1}" if error.problem_mark else origin
    cause = error.problem
    if error.context and error.context_mark:
        cause = f"{error.context} (line {error.context_mark.line + 1}), {cause}"
    return f"{place}: not valid YAML: {cause}. Check the brackets, quotes and indentation (spaces, not tabs)"


class _Walk:
    """Goes through the nodes before they become values, while they still have their lines and spelling."""

    def __init__(self, origin: str, text_keys: Collection[str]) -> None:
        self.lines: dict[str, int] = {}
        self._origin = origin
        self._text_keys = text_keys
        self._visited: set[yaml.Node] = set()  # aliases share nodes, and can form loops

    def visit(self, node: yaml.Node, key: str) -> None:
        if node in self._visited:
            return
        self._visited.add(node)
        if isinstance(node, yaml.MappingNode):
            self._visit_mapping(node, f"{key}." if key else "")
        elif isinstance(node, yaml.SequenceNode):
            for item in node.value:
                self.visit(item, key)
        elif key in self._text_keys and node.tag != _NULL:
            node.tag = _STR

    def _visit_mapping(self, node: yaml.MappingNode, prefix: str) -> None:
        own: dict[str, int] = {}
        for name, value in node.value:
            key, line = f"{prefix}{name.value}", name.start_mark.line + 1
            if key in own:
                raise BadInput(
                    f"{self._origin}, line {line}: {key} is given twice, first on line {own[key]}. Keep one"
                )
            own[key] = line
            self.visit(value, key)
        self.lines |= own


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
