"""Reads the text column of a table. The separator is the one that finds that column in the header."""

import csv
import re
from collections.abc import Iterator
from itertools import chain

from peer.data.columns import find_columns, has_document
from peer.data.fields import MAX_RECORD_CHARACTERS, too_large
from peer.errors import BadInput

_SEPARATORS = ",;\t|"
_BEFORE_HEADER = re.compile(r'[\s,;|"]*|"?sep=."?\s*')  # an empty row, or Excel's hint
_HEADER_FIRST = " The first row must name the columns, so remove any title or comment above it."
_QUOTING = 'Put double quotes around text that holds a separator, a line break or a quote, and write " as "".'


def csv_texts(pieces: Iterator[str], name: str, text_field: str, usual_separator: str) -> Iterator[str]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    lines = _Lines(pieces, name)
    unread = iter(lines)
    while (header := next(unread, "")) and _BEFORE_HEADER.fullmatch(header):
        lines.end_row()
    if not header:
        return
    try:
        separator = max(usual_separator + _SEPARATORS, key=lambda each: _fit(header, each, text_field))
        # Spaces after a separator are text, unless the header shows that they are layout.
        spaced = 0 < header.count(separator) == header.count(separator + " ")
        rows = csv.reader(chain([header], unread), delimiter=separator, skipinitialspace=spaced, strict=True)
        names = next(rows)
        columns = find_columns(names, text_field, lines.place, _HEADER_FIRST)
        lines.end_row()
        for row in rows:
            if len(row) == len(names):
                yield columns.document(row, text_field, lines.place)
            elif any(map(str.strip, row)):
                raise BadInput(
                    f"{lines.place}: the row has {len(row)} fields, and the header has {len(names)} "
                    f"(separated by {separator!r}). Mend or remove the row. {_QUOTING}"
                )
            lines.end_row()
    except csv.Error as error:
        raise BadInput(
            f"{lines.place}: the row's quotes don't balance ({error}). {_QUOTING} "
            "If it is the last row, the file may be cut short: copy it again."
        ) from error


def _fit(header: str, separator: str, text_field: str) -> tuple[bool, int]:
    names = next(csv.reader([header], delimiter=separator, skipinitialspace=True))
    return has_document(names, text_field), len(names)


class _Lines:
    """The file's lines, refused as soon as those of one row pass the limit."""

    def __init__(self, pieces: Iterator[str], name: str) -> None:
        self._pieces, self._name = pieces, name
        self._given = 0
        self.end_row()

    def end_row(self) -> None:
        self.place = f"{self._name}, line {self._given + 1}"
        self._row_characters = 0

    def __iter__(self) -> Iterator[str]:
        parts: list[str] = []
        for piece in self._pieces:
            *ended, rest = piece.split("\n")
            for end in ended:
                self._count(end + "\n")
                self._given += 1
                yield "".join([*parts, end, "\n"])
                parts.clear()
            self._count(rest)
            parts.append(rest)
        if any(parts):
            yield "".join(parts)

    def _count(self, part: str) -> None:
        self._row_characters += len(part)
        if self._row_characters > MAX_RECORD_CHARACTERS:
            raise too_large(self.place)
