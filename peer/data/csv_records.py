"""Reads the rows of a table. The separator is the one that finds a text or a chat in the header."""

import csv
import re
from collections.abc import Iterator
from itertools import chain

from peer.data.columns import FieldNames, find_columns, has_document
from peer.data.fields import MAX_RECORD_CHARACTERS, too_large
from peer.errors import BadInput

_SEPARATORS = ",;\t|"
_BEFORE_HEADER = re.compile(r'[\s,;|"]*|"?sep=."?\s*')  # an empty row, or Excel's hint
_HEADER_FIRST = " The first row must name the columns, so remove any title or comment above it."
_QUOTING = 'Put double quotes around text that holds a separator, a line break or a quote, and write " as "".'


def csv_texts(pieces: Iterator[str], name: str, fields: FieldNames, usual_separator: str) -> Iterator[str]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    lines = _Lines(pieces, name)
    unread = iter(lines)
    while (header := next(unread, "")) and _BEFORE_HEADER.fullmatch(header):
        lines.end_row()
    if not header:
        return
    try:
        separator = max(usual_separator + _SEPARATORS, key=lambda each: _fit(header, each, fields))
        # Spaces after a separator are text, unless the header shows that they are layout.
        spaced = 0 < header.count(separator) == header.count(separator + " ")
        rows = csv.reader(chain([header], unread), delimiter=separator, skipinitialspace=spaced, strict=True)
        names = next(rows)
        columns = find_columns(names, fields, lines.place, _HEADER_FIRST)
        lines.end_row()
        for row in _tab_separated(rows, lines, len(names)) if separator == "\t" else rows:
            if len(row) == len(names):
                yield columns.document(row, lines.place)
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


def _fit(header: str, separator: str, fields: FieldNames) -> tuple[bool, int]:
    names = next(csv.reader([header], delimiter=separator, skipinitialspace=True))
    return has_document(names, fields), len(names)


def _tab_separated(rows: Iterator[list[str]], lines: "_Lines", width: int) -> Iterator[list[str]]:
    """Spreadsheets quote a TSV file's cells as CSV's. Most other programs write a quote as any character."""
    while True:
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error:
            # A cell such as `"Mind the ice," she said.` can only be meant as it stands.
            row = lines.row[0].removesuffix("\n").split("\t")
            if len(lines.row) > 1 or len(row) != width or lines.row[0].count('"') % 2:
                raise
        # Tabs that indent a quoted text don't make its lines look like rows.
        if min(width, len(lines.row)) > 1 and all(
            line.count("\t") == width - 1 and not line.startswith("\t") for line in lines.row if line.strip()
        ):
            raise BadInput(
                f'{lines.place}: a cell begins with a quote ("), which joins {len(lines.row)} lines that '
                f"each look like a row. {_QUOTING} If the lines are one text, save the table as CSV."
            )
        yield row


class _Lines:
    """The file's lines, refused as soon as those of one row pass the limit."""

    def __init__(self, pieces: Iterator[str], name: str) -> None:
        self._pieces, self._name = pieces, name
        self._given = 0
        self.end_row()

    def end_row(self) -> None:
        self.place = f"{self._name}, line {self._given + 1}"
        self.row: list[str] = []  # the lines given since
        self._row_characters = 0

    def __iter__(self) -> Iterator[str]:
        parts: list[str] = []
        for piece in self._pieces:
            *ended, rest = piece.split("\n")
            for end in ended:
                self._count(end + "\n")
                self._given += 1
                self.row.append("".join([*parts, end, "\n"]))
                yield self.row[-1]
                parts.clear()
            self._count(rest)
            parts.append(rest)
        if any(parts):
            self.row.append("".join(parts))
            yield self.row[-1]

    def _count(self, part: str) -> None:
        self._row_characters += len(part)
        if self._row_characters > MAX_RECORD_CHARACTERS:
            raise too_large(self.place)
