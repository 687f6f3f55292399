"""Which fields of a record make its document: its text, or the turns of its chat."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from peer.data.conversations import FIELD, conversation
from peer.data.fields import checked_text, find_field, matching

_USUAL_TEXT = "text"
_CHATS = f" A chat goes in a field {FIELD!r}."


class Columns(NamedTuple):
    """Places among a record's fields."""

    text: int | None
    messages: int | None
    system: int | None  # Some formats keep the system turn apart.

    def document(self, values: Sequence[object], text_field: str, place: str) -> str:
        text, messages, system = (None if index is None else values[index] for index in self)
        # A table that mixes both kinds has both columns, and leaves one empty in each row.
        if self.text is None or _is_chat(messages):
            return "" if messages == "" else conversation(messages, place, system)
        if isinstance(text, list) and text and isinstance(text[0], dict | tuple):
            return conversation(text, place, system)
        return (
            checked_text(text, text_field, place) if text or not messages else conversation(messages, place)
        )


def find_columns(names: Sequence[str], text_field: str, place: str, hint: str = "") -> Columns:
    text, messages, system = _matches(tuple(names), text_field)
    # Whoever names a field means that one, even if there are chats beside it.
    if not messages or (text and text_field not in (_USUAL_TEXT, FIELD)):
        only = text[0] if len(text) == 1 else find_field(names, text_field, place, _CHATS + hint)
        return Columns(only, None, system[0] if system else None)
    return Columns(
        find_field(names, text_field, place) if text and text != messages else None,
        find_field(names, FIELD, place),
        system[0] if system else None,
    )


def has_document(names: Sequence[str], text_field: str) -> bool:
    return any(_matches(tuple(names), text_field)[:2])


@lru_cache(maxsize=1)  # One record is like the next.
def _matches(names: tuple[str, ...], text_field: str) -> tuple[list[int], ...]:
    return tuple(matching(names, field) for field in (text_field, FIELD, "system"))


def _is_chat(messages: object) -> bool:
    """As opposed to nothing, or to a count of messages."""
    if isinstance(messages, str):
        return messages.lstrip().startswith(("[", "{")) and messages.strip() != "[]"
    return isinstance(messages, list | tuple | dict) and bool(messages)
