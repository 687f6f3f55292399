"""The base model and the kinds of value that the run spec and the machine settings are made of."""

import re
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Strict, TypeAdapter, model_validator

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
