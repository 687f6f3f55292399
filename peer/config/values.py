"""The base model and the kinds of value that the run spec and the machine settings are made of.

The names that a spec may hold. None of them can be taken for a path.

Turns what is wrong with a config into lines that name the key, the cause and the fix.
"""

import re
from collections.abc import Iterable, Iterator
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

_EXPONENT = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]+")


class Section(BaseModel):
    """Keys that never change once they are loaded."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _allow_empty(cls, keys: object) -> object:
        """YAML reads a section whose keys are all commented out as null."""
        return {} if keys is None else keys


def read_exponent(value: object) -> object:
    """YAML 1.1 reads 4e-4 as a string, for want of a decimal point."""
    return float(value) if isinstance(value, str) and _EXPONENT.fullmatch(value) else value


def _read_whole(value: object) -> object:
    value = read_exponent(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


# Strict, because Python would take `true` for 1.
Number = Annotated[float, Strict(), BeforeValidator(read_exponent)]
Whole = Annotated[int, Strict(), BeforeValidator(_read_whole)]


def or_auto(bounds: object) -> BeforeValidator:
    """Checks the number on its own, since a union would give one complaint for each alternative."""
    number = TypeAdapter[float](Annotated[Number, bounds], config=ConfigDict(allow_inf_nan=False))

    def check(value: object) -> object:
        if isinstance(read_exponent(value), str) and value != "auto":
            raise ValueError(f"{value!r:.80} is not allowed. Give auto, or a number without quotes")
        return value if value == "auto" else number.validate_python(value)

    return BeforeValidator(check)


def supported(*values: object) -> BeforeValidator:
    """Refuses all other values of a key to which a later release gives more."""

    def check(value: object) -> object:
        if value not in values:
            choices = " or ".join("null" if each is None else str(each) for each in values if each != ())
            raise ValueError(f"{value!r:.80} is not supported by this release. Use {choices}")
        return value

    return BeforeValidator(check)


# Stands for a folder on the founder's machine, whose path stays there.
FOLDER = "folder"


def is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", name, re.ASCII)) and ".." not in name


def _check_run_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", name):
        raise ValueError(
            f"{name!r:.80} cannot name a run. Use 1 to 64 of A-Z, a-z, 0-9, '.', '_' and '-', "
            "beginning with a letter or digit"
        )
    return name


def _check_dataset_id(name: str) -> str:
    if not is_hub_id(name):
        raise ValueError(f"{name!r:.80} is not a Hub id. Write OWNER/NAME, or give files with --data")
    return name


def _check_hub_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w./+=-]{0,199}", name, re.ASCII) or ".." in name:
        raise ValueError(f"{name!r:.80} is not allowed. Give the name as its page on the Hub has it")
    return name


def _check_url(url: str) -> str:
    if not re.fullmatch(r"https?://[!-~]{1,2000}", url):
        raise ValueError(f"{url!r:.80} is not a URL. Write https://HOST/PATH, or give files with --data")
    return url


RunName = Annotated[StrictStr, AfterValidator(_check_run_name)]
DatasetId = Annotated[StrictStr, AfterValidator(_check_dataset_id)]
HubName = Annotated[StrictStr, AfterValidator(_check_hub_name)]
Url = Annotated[StrictStr, AfterValidator(_check_url)]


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
