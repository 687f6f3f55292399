"""The rules that every format of records shares: which field is the text, and what it may hold."""

from collections.abc import Sequence

from peer.errors import BadInput

# A record is whole in memory, and a stray quote would otherwise make one of the rest of the file.
MAX_RECORD_CHARACTERS = 16_000_000

_LISTED_FIELDS = 20


def matching(names: Sequence[str], text_field: str) -> list[int]:
    """The fields with exactly that name or, if there is none, with that name in any case and spacing."""
    exact = [index for index, name in enumerate(names) if name == text_field]
    wanted = text_field.strip().casefold()
    return exact or [index for index, name in enumerate(names) if name.strip().casefold() == wanted]


def find_field(names: Sequence[str], text_field: str, place: str, hint: str = "") -> int:
    found = matching(names, text_field)
    if len(found) > 1:
        raise BadInput(f"{place}: {len(found)} fields are called {text_field!r}. Rename all but one of them.")
    if not found:
        listed = ", ".join(repr(name[:60]) for name in names[:_LISTED_FIELDS]) or "none"
        more = ", ..." if len(names) > _LISTED_FIELDS else ""
        raise BadInput(
            f"{place}: there is no field {text_field!r}. The fields are: {listed}{more}. "
            f"Name the one with the text by --set data.text_field=NAME, or rename it in the file.{hint}"
        )
    return found[0]


def checked_text(value: object, text_field: str, place: str) -> str:
    if not isinstance(value, str):
        raise BadInput(
            f"{place}: field {text_field!r} is {'null' if value is None else 'not a string'}. "
            "Make it a string or remove the record, or name another field by --set data.text_field=NAME."
        )
    if len(value) > MAX_RECORD_CHARACTERS:
        raise too_large(place)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise BadInput(
            f"{place}: the text holds \\u{ord(value[error.start]):04x}, which is half of a character "
            "(a lone surrogate). Remove it, or the record."
        ) from error
    return value


def too_large(place: str) -> BadInput:
    return BadInput(
        f"{place}: the record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters. "
        "Look for a quote that is never closed. Otherwise split the record, "
        "or save its text as a .txt file, which may have any size."
    )
