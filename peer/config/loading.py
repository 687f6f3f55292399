"""Builds a run spec from a preset or a YAML file, with `--set KEY=VALUE` overrides on top.

Every mistake becomes a `BadInput` that says where it was made: a file and its line, or `--set`. The second
half of this module is the YAML reader behind that, which the machine settings use too. It is PyYAML with
these changes: it remembers the line of each key, it refuses a repeated key where PyYAML would silently keep
the last, it reads 050 as fifty, and it leaves names such as 007 as text.

ruamel.yaml would do the first two, but neither of its modes reads existing files to the same values. As YAML
1.2 it takes `yes` for text, and as YAML 1.1 it takes 050 for forty and the key `n` for false.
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

DEFAULT_PRESET = "tiny"
FINETUNE_PRESET = "finetune"
# For each released form of a preset that has changed since, the values that differ from today's.
_EARLIER_PRESETS: dict[str, list[dict[str, object]]] = {
    "tiny": [{"inner.optimizer": "adamw"}],
    "community": [{"inner.optimizer": "adamw", "outer.codec": "int8", "swarm.access": "open"}],
}

# These stay as they are written, even if they look like numbers or dates.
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

_INT, _NULL, _STR = (f"tag:yaml.org,2002:{kind}" for kind in ("int", "null", "str"))
_DECIMAL = re.compile(r"[-+]?[0-9]+$")
# Text that is pasted from a web page or a chat has these, and YAML takes them for letters.
_ODD_SPACE = re.compile("[\u00a0\u2000-\u200b\u202f\u205f\u3000]")


def presets() -> dict[str, Path]:
    """The YAML files that come with the package, by name."""
    package = Path(__file__).resolve().parents[1]
    in_wheel, in_checkout = package / "presets", package.parent / "configs"
    folder = in_wheel if in_wheel.is_dir() else in_checkout
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_spec(config: str | RunSpec | None, sets: Sequence[str], *, own_data: bool = False) -> RunSpec:
    """`config` is a preset's name, a file's path, a spec to start from, or None for the default preset.

    A preset is public only with its own text and model. If the user changes those, the run is private.
    """
    if isinstance(config, RunSpec):
        return override(config, sets)
    config, known = _default_preset(sets) if config is None else config, presets()
    if config not in known and not os.path.exists(os.path.expanduser(config)):
        raise BadInput(
            f"--config: {config!r} is not a preset, and no such file exists. "
            f"Give the path of a YAML file, or one of: {', '.join(known)}"
        )
    document = read_document(known.get(config, config), _TEXT_KEYS)
    changes = _read_sets(sets)
    is_own = own_data or changes.get("data.source") == "local" or changes.get("model.pretrained")
    if config in known and is_own and document.keys.get("swarm", {}).get("access") == "public":
        del document.keys["swarm"]["access"]
    return _build(document.keys, sets, document.place)


def earlier_specs(config: str | RunSpec | None, sets: Sequence[str]) -> list[RunSpec]:
    """What `load_spec` gave for the same command in earlier releases, where that was something else."""
    name, specs = _default_preset(sets) if config is None else config, []
    for values in _EARLIER_PRESETS.get(name, ()) if isinstance(name, str) else ():
        keys = read_document(presets()[str(name)], _TEXT_KEYS).keys
        for key, value in values.items():
            keys = _with_value(keys, key.split("."), value, key)
        specs.append(_build(keys, sets, lambda key: "--set"))
    return specs


def _default_preset(sets: Sequence[str]) -> str:
    """The usual one's tokenizer and rates would wreck a pretrained model."""
    return FINETUNE_PRESET if _read_sets(sets).get("model.pretrained") else DEFAULT_PRESET


def override(spec: RunSpec, sets: Sequence[str]) -> RunSpec:
    return _build(to_wire(spec), sets, lambda key: "--set")


def _build(keys: dict[Any, Any], sets: Sequence[str], place: Callable[[str], str]) -> RunSpec:
    """Applies `sets` to `keys` and validates the result. `place` says where one of `keys` was written."""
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
    if key == "eval.prompts" and not text.startswith("["):
        return [text]  # A question mark or a comma would trouble YAML, so a lone prompt is taken as typed.
    if key in _TEXT_KEYS and key != "eval.prompts" and text != "null":
        return text
    return _parse(text, f"--set {key}", ())[0]


def _check_settable(key: str) -> None:
    known = list(dotted_keys(RunSpec))
    if key != "model.lora" and (inside := [each for each in known if _is_inside(each, key)]):
        raise BadInput(f"--set: {key} is a whole section. Set one of its keys, such as {inside[0]}")
    if key not in known and not _is_inside(key, "model.config"):
        raise BadInput(f"--set: {unknown_key(key, known)}")


def _is_inside(key: str, section: str) -> bool:
    return key.startswith(f"{section}.")


def _with_value(keys: object, path: list[str], value: object, key: str) -> dict[Any, Any]:
    """Returns a changed copy, because YAML aliases may share one mapping between two places."""
    keys = {} if keys is None else keys
    if not isinstance(keys, dict):
        section = key.removesuffix("." + ".".join(path))
        raise BadInput(
            f"--set: {key} cannot be set, because {section} holds no keys. Change {section} itself"
        )
    first, *rest = path
    return {**keys, first: _with_value(keys.get(first), rest, value, key) if rest else value}


# Reading YAML


class _Loader(yaml.SafeLoader):
    """Reads 050 as fifty. To YAML 1.1 it is octal, and 080 is text."""

    def construct_decimal(self, node: yaml.ScalarNode) -> int:
        return int(node.value) if _DECIMAL.match(node.value) else self.construct_yaml_int(node)


_Loader.add_implicit_resolver(_INT, _DECIMAL, list("-+0"))
_Loader.add_constructor(_INT, _Loader.construct_decimal)


@dataclass(frozen=True)
class YamlDocument:
    """The contents of a YAML file, and the line on which each key was written."""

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


def _parse(content: bytes | str, origin: str, text_keys: Collection[str]) -> tuple[object, dict[str, int]]:
    try:
        loader = _Loader(content)
        _check_spaces(loader.buffer.removesuffix("\0"), origin)
        root = loader.get_single_node()
        if root is None:
            return None, {}
        lines = _key_lines(root, origin, text_keys)
        return loader.construct_document(root), lines
    except yaml.MarkedYAMLError as error:
        raise BadInput(_syntax_error(error, origin)) from None
    except yaml.reader.ReaderError as error:
        raise BadInput(
            f"{origin} is not text at position {error.position}: {error.reason}. Save it as UTF-8"
        ) from None
    except (ValueError, RecursionError) as error:  # such as the date 2025-13-01
        raise BadInput(f"{origin} has a value that YAML cannot read ({error}). Put it in quotes") from None


def _check_spaces(text: str, origin: str) -> None:
    """Refuses a look-alike of a space that is used as layout. One inside a value or a comment may stay."""
    if not _ODD_SPACE.search(text):
        return
    values: list[range] = []
    try:
        for token in yaml.scan(_ODD_SPACE.sub(" ", text)):
            if isinstance(token, yaml.ScalarToken) and token.start_mark and token.end_mark:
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


def _key_lines(root: yaml.Node, origin: str, text_keys: Collection[str]) -> dict[str, int]:
    """Finds the line of each dotted key, refuses repeated keys, and tags the values of `text_keys` as text.

    This works on the nodes before they become values, while they still have their lines and spelling.
    """
    lines: dict[str, int] = {}
    visited: set[yaml.Node] = set()  # Aliases share nodes, and can form loops.

    def visit(node: yaml.Node, key: str) -> None:
        if node in visited:
            return
        visited.add(node)
        if isinstance(node, yaml.MappingNode):
            own: dict[str, int] = {}
            for name, value in node.value:
                inner, line = f"{key}.{name.value}" if key else str(name.value), name.start_mark.line + 1
                if inner in own:
                    raise BadInput(
                        f"{origin}, line {line}: {inner} is given twice, first on line {own[inner]}. Keep one"
                    )
                own[inner] = line
                visit(value, inner)
            lines.update(own)
        elif isinstance(node, yaml.SequenceNode):
            for item in node.value:
                visit(item, key)
        elif key in text_keys and node.tag != _NULL:
            node.tag = _STR

    visit(root, "")
    return lines
