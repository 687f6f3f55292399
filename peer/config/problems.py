"""Turns what is wrong with a config into lines that name the key, the cause and the fix."""

from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from typing import get_args

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

# What each of pydantic's kinds of error asks for, with its context in braces.
_WANTED = {
    "greater_than": "a number above {gt}",
    "greater_than_equal": "at least {ge}",
    "less_than": "a number below {lt}",
    "less_than_equal": "at most {le}",
    "finite_number": "a finite number",
    "float_type": "a number, such as 0.5 or 4e-4, without quotes",
    "int_type": "a whole number, without quotes",
    "bool_type": "true or false",
    "string_type": "text",
    "string_too_short": "some text",
    "string_too_long": "at most {max_length} characters",
    "path_type": "a path",
    "literal_error": "{expected}",
    "tuple_type": "a list, such as [one, two]",
    "too_long": "at most {max_length} items",
    "model_type": "keys and values, each on an indented line as `key: value`",
}


def dotted_keys(model: type[BaseModel]) -> Iterator[str]:
    """Every key of the model and of its sections, such as `inner` and `inner.lr`."""
    for name, field in model.model_fields.items():
        yield name
        if section := section_of(field):
            yield from (f"{name}.{key}" for key in dotted_keys(section))


def section_of(field: FieldInfo) -> type[BaseModel] | None:
    """The keys that this key holds, if it is a section or an optional one."""
    kinds = field.annotation, *get_args(field.annotation)
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)), None)


def unknown_key(key: str, known: Iterable[str]) -> str:
    """The message for a key that is not among `known`. It names the nearest, in whichever section."""

    def likeness(candidate: str) -> float:
        ours, theirs = key.lower(), candidate.lower()
        last_parts = SequenceMatcher(None, ours.rpartition(".")[2], theirs.rpartition(".")[2]).ratio()
        same_section = ours.rpartition(".")[0] == theirs.rpartition(".")[0]
        return last_parts + SequenceMatcher(None, ours, theirs).ratio() / 2 + same_section / 8

    key = key[:200]
    nearest = max(sorted(known), key=likeness, default=None)
    if nearest is None:
        return f"unknown key {key!r}. Remove it"
    if nearest == key:
        return f"unknown key {key!r}. Write each part after a dot on an indented line of its own"
    return f"unknown key {key!r}. Did you mean {nearest!r}?"


def problems(error: ValidationError, model: type[BaseModel]) -> list[tuple[str, str]]:
    """Each problem's dotted key and its message. Unknown keys come first, as they explain missing ones."""
    found = []
    for details in sorted(error.errors(), key=lambda each: each["type"] != "extra_forbidden"):
        key = ".".join(part for part in details["loc"] if isinstance(part, str))
        if details["type"] == "extra_forbidden":
            found.append((key, unknown_key(key, dotted_keys(model))))
        else:
            found.append((key, f"{key}: {_cause(details)}" if key else _cause(details)))
    return found


def _cause(details: ErrorDetails) -> str:
    """What is wrong with a value, and what to give instead."""
    context = details.get("ctx", {})
    if details["type"] == "value_error":
        return str(context["error"])
    if details["type"] == "missing":
        return "it is missing. Add it"
    if wanted := _WANTED.get(details["type"]):
        return f"{_shown(details['input'])} is not allowed. Give {wanted.format(**context)}"
    return f"{_shown(details['input'])} is not allowed. {details['msg']}"


def _shown(value: object) -> str:
    if value is None:
        return "an empty value"
    if isinstance(value, dict | list):
        return "a list" if isinstance(value, list) else "a section"
    return str(value).lower() if isinstance(value, bool) else f"{value!r:.80}"
