"""Reads the text of JSON records: one after another, as in JSON Lines, or in an array.

The json module parses each record. Here we only step over what lies between them, so that an array is
never whole in memory.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from peer.data.columns import FieldNames, find_columns
from peer.data.conversations import DECODER
from peer.data.fields import MAX_RECORD_CHARACTERS, too_large
from peer.errors import BadInput

_NOT_SPACE = re.compile(r"[^ \t\n\ufeff]")  # joined files have a byte-order mark where they meet
_LONGEST_WORD = 16  # a word, number or escape that is cut fails at its start, within this of the end


def json_texts(pieces: Iterator[str], name: str, fields: FieldNames) -> Iterator[str]:
    window = _Window(pieces, name)
    while window.peek():
        if not window.skip("["):
            yield window.text(fields)
        elif not window.skip("]"):
            yield window.text(fields)
            while window.skip(","):
                yield window.text(fields)
            if not window.skip("]"):
                raise window.unexpected("a comma or the array's closing ]")


class _Window:
    """The stretch of the file that holds the next record."""

    def __init__(self, pieces: Iterator[str], name: str) -> None:
        self._pieces, self._name = pieces, name
        self._buffer, self._at = "", 0
        self._line, self._records = 1, 0

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while not (found := _NOT_SPACE.search(self._buffer, self._at)):
            self._advance(len(self._buffer))
            if not self._grow():
                return ""
        self._advance(found.start())
        return found[0]

    def skip(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def text(self, fields: FieldNames) -> str:
        if self.peek() != "{":
            raise self.unexpected(f'a record such as {{"{fields.text}": "..."}}')
        self._records += 1
        place = f"{self._name}, line {self._line} (record {self._records})"
        pairs = self._record(place)
        columns = find_columns([key for key, _ in pairs], fields, place)
        return columns.document([value for _, value in pairs], place)

    def unexpected(self, wanted: str) -> BadInput:
        found = self._buffer[self._at : self._at + 20].partition("\n")[0]
        return BadInput(
            f"{self._name}, line {self._line}: expected {wanted}, "
            + (f"but found {found!r}. Mend or remove it." if found else "but the file ends. Copy it again.")
        )

    def _record(self, place: str) -> Any:
        """The (key, value) pairs of the object that starts here."""
        while True:
            try:
                pairs, end = DECODER.raw_decode(self._buffer, self._at)
                break
            except RecursionError:
                raise BadInput(f"{place}: the record is nested too deeply. Remove it.") from None
            except json.JSONDecodeError as error:
                if not error.msg.startswith("Unterminated") and error.pos < len(self._buffer) - _LONGEST_WORD:
                    raise self._invalid(place, error) from error
                problem = self._invalid(place, error)
            if len(self._buffer) - self._at > MAX_RECORD_CHARACTERS:
                raise too_large(place)
            if not self._grow():
                raise problem
        if end - self._at > MAX_RECORD_CHARACTERS:
            raise too_large(place)
        self._advance(end)
        return pairs

    def _invalid(self, place: str, error: json.JSONDecodeError) -> BadInput:
        line = self._line + self._buffer.count("\n", self._at, error.pos)
        return BadInput(
            f"{place}: not valid JSON ({error.msg.removesuffix(' at')} at line {line}). "
            "Mend or remove the record. If it is the last one, the file may be cut short: copy it again."
        )

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _grow(self) -> bool:
        """At least double what is unread, so that parsing a long record again and again stays linear."""
        parts, added = [self._buffer[self._at :]], 0
        for piece in self._pieces:
            parts.append(piece)
            added += len(piece)
            if added > len(parts[0]):
                break
        self._buffer, self._at = "".join(parts), 0
        return added > 0
