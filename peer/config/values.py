"""The building blocks of the run spec and the machine settings, and the messages for mistakes in them.

Both are pydantic models made of `Section`s. The value types here are strict, so `true` is not taken for 1,
but they accept what people mean by `4e-4` or `1e3`. A spec may come from a stranger, so none of the name
types can be taken for a path. `problems` turns pydantic's errors into lines that name the key, the cause and
the fix, so a user never sees pydantic's own report.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from difflib import SequenceMatcher
from typing import Annotated, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Strict,
    StrictStr,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from peer.errors import option

# In a spec, this stands for a folder on the founder's machine, so that its path never leaves that machine.
FOLDER = "folder"

_EXPONENT = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]+")
_RUN_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_URL = re.compile(r"https?://[!-~]{1,2000}")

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


class Section(BaseModel):
    """A group of keys. It refuses unknown ones and is immutable, so any thread may read it."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _allow_empty(cls, keys: object) -> object:
        """YAML reads a section whose keys are all commented out as null."""
        return {} if keys is None else keys


def read_exponent(value: object) -> object:
    """Makes a number of 4e-4, which YAML 1.1 reads as a string because it has no decimal point."""
    return float(value) if isinstance(value, str) and _EXPONENT.fullmatch(value) else value


def _read_whole(value: object) -> object:
    value = read_exponent(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


# Strict, because Python would take `true` for 1.
Number = Annotated[float, Strict(), BeforeValidator(read_exponent)]
Whole = Annotated[int, Strict(), BeforeValidator(_read_whole)]


def or_auto(bounds: object) -> BeforeValidator:
    """Allows `auto` or a number within bounds. A plain union would complain once for each alternative."""
    number = TypeAdapter[float](Annotated[Number, bounds], config=ConfigDict(allow_inf_nan=False))

    def check(value: object) -> object:
        if isinstance(read_exponent(value), str) and value != "auto":
            raise ValueError(f"{value!r:.80} is not allowed. Give auto, or a number without quotes")
        return value if value == "auto" else number.validate_python(value)

    return BeforeValidator(check)


def text_check(is_valid: Callable[[str], object], complaint: str) -> AfterValidator:
    """Refuses text that `is_valid` rejects. The message is the start of that text, then the complaint."""

    def check(text: str) -> str:
        if not is_valid(text):
            raise ValueError(f"{text!r:.80} {complaint}")
        return text

    return AfterValidator(check)


def is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", name, re.ASCII)) and ".." not in name


def _is_hub_name(name: str) -> bool:
    """Whether it can name a branch, a subset or a split."""
    return bool(re.fullmatch(r"\w[\w./+=-]{0,199}", name, re.ASCII)) and ".." not in name


RunName = Annotated[
    StrictStr,
    text_check(
        _RUN_NAME.fullmatch,
        "cannot name a run. Use 1 to 64 of A-Z, a-z, 0-9, '.', '_' and '-', beginning with a letter or digit",
    ),
]
DatasetId = Annotated[
    StrictStr, text_check(is_hub_id, "is not a Hub id. Write OWNER/NAME, or give files with --data")
]
HubName = Annotated[
    StrictStr, text_check(_is_hub_name, "is not allowed. Give the name as its page on the Hub has it")
]
Url = Annotated[
    StrictStr, text_check(_URL.fullmatch, "is not a URL. Write https://HOST/PATH, or give files with --data")
]


# Error messages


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
            found.append((key, f"{option(key)}: {_cause(details)}" if key else _cause(details)))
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
