"""Reads the documents of one file: plain text, JSON, CSV or Parquet, as the file's name says.

`documents` is the way in, both for local files (files.py) and for streamed ones (stream_corpus.py, on the
prefetch thread). A plain text file is one document. In the other formats each record is one, and columns.py
decides which of its fields make it.

The same text must give the same documents in every format: each line ends in a line feed, and records with no
text are skipped. Every error names the file and the line or row. Except for Parquet, a file is read in order,
at most one record and one piece ahead, and a record that passes MAX_RECORD_CHARACTERS is refused before its
end has been read.
"""

import csv
import json
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import chain
from pathlib import Path, PurePath
from typing import Any, BinaryIO

from peer.data.columns import ChatFields, FieldNames, OnBadRecord, find_columns, has_document
from peer.data.conversations import DECODER, MAX_RECORD_CHARACTERS, too_large
from peer.data.decoding import COMPRESSIONS, ByteSource, check_encoding, decode, require_room, unpacked
from peer.errors import BadInput

_PIECE_CHARACTERS = 1 << 16
_FIRST_RECORD_CHARACTERS = 1 << 20  # how far to look into a text that begins as JSON does
_JSON = {".json", ".jsonl", ".ndjson"}
_SEPARATORS = {".csv": ",", ".tsv": "\t"}

# Much of these would decode without an error, and the model would learn their syntax.
_OTHER_FORMATS = {".arrow", ".pdf", ".rtf", ".doc", ".docx", ".odt", ".epub", ".xls", ".xlsx"}
_ARCHIVES = {".lzma", ".lz4", ".zip", ".7z", ".rar", ".tar", ".tgz"}

_NOT_SPACE = re.compile(r"[^ \t\n\ufeff]")  # joined files have a byte-order mark where they meet
_LONGEST_WORD = 16  # A word, number or escape that is cut off fails at most this far from the end.

_CANDIDATE_SEPARATORS = ",;\t|"
_BEFORE_HEADER = re.compile(r'[\s,;|"]*|"?sep=."?\s*')  # an empty row, or Excel's hint
_HEADER_FIRST = " The first row must name the columns, so remove any title or comment above it."
_QUOTING = 'Put double quotes around text that holds a separator, a line break or a quote, and write " as "".'

_PARQUET_MAGIC = b"PAR1"
_BUFFER_BYTES = 1 << 20  # without a buffer, pyarrow reads a row group's whole column at once
_BATCH_ROWS = 64

RowRange = tuple[Fraction, Fraction]  # where to start and stop, as shares of a file's rows
ALL_ROWS: RowRange = (Fraction(0), Fraction(1))


def documents(
    file: BinaryIO,
    name: str,
    encoding: str | None,
    text_field: str,
    chat_fields: ChatFields = None,
    rows: RowRange = ALL_ROWS,
    on_bad_record: OnBadRecord = None,
) -> Iterator[Iterable[str]]:
    """Yields each document as its pieces. A record has one piece, which for a chat is a Conversation.

    A streamed file has no `encoding`: all peers must read it alike, so it is UTF-8. `rows` is only for
    Parquet, the one format that can be entered in the middle. `on_bad_record` is told of each record that
    parses but makes no document, which is then left out. What `file` raises passes through unchanged, and it
    stays open.
    """
    check_encoding(encoding or "utf-8")
    fields = FieldNames(text_field, chat_fields, on_bad_record)
    kind, compression = format_of(name)
    if kind == ".parquet":
        texts = _parquet_texts(file, name, compression, fields, rows)
    else:
        pieces = decode(unpacked(file, name, compression), name, encoding)
        if kind in _JSON:
            texts = _json_texts(pieces, name, fields)
        elif kind in _SEPARATORS:
            texts = _csv_texts(pieces, name, fields, _SEPARATORS[kind])
        else:
            yield _without_blank_ends(_unless_records(pieces, name, fields))
            return
    for text in texts:
        if text.strip():
            yield (text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text,)


def format_of(name: str) -> tuple[str, str | None]:
    """The extensions that name the format and the compression. Refuses the kinds that we don't read."""
    path = PurePath(name.lower())
    compression = path.suffix if path.suffix in COMPRESSIONS else None
    kind = PurePath(path.stem).suffix if compression else path.suffix
    if kind in _ARCHIVES or kind in COMPRESSIONS:
        raise BadInput(f"{name} is an archive of a kind that we don't read. Unpack it, and use its files.")
    if kind in _OTHER_FORMATS:
        raise BadInput(
            f"{name} is a {kind} file, which we don't read. "
            "Save its text as plain text, JSON Lines, CSV or Parquet, or leave it out."
        )
    return kind, compression


def _unless_records(pieces: Iterator[str], name: str, fields: FieldNames) -> Iterator[str]:
    """Passes plain text on, but refuses JSON or a table named .txt, as Notepad and Excel save them."""
    head, start = [], ""
    for piece in pieces:
        head.append(piece)
        start = (start + piece).lstrip()
        if len(start) >= (
            _FIRST_RECORD_CHARACTERS if start.startswith(("{", "[")) else _PIECE_CHARACTERS // 16
        ):
            break
    if kind := _kind_of_records(start, name, fields):
        raise BadInput(
            f"{name} holds records, but its name makes it plain text, so their syntax would be learnt too. "
            f"Rename it so that its extension is {kind}."
        )
    yield from chain(head, pieces)


def _kind_of_records(start: str, name: str, fields: FieldNames) -> str | None:
    """The extension that a file which begins like this should have, or None if it is plain text."""
    with suppress(BadInput, StopIteration):
        next(_json_texts(iter([start]), name, fields))
        return ".jsonl"
    header = start.partition("\n")[0].replace('"', "")
    # Prose has commas too, so only the name shows that they separate columns.
    separators = "\t,;|" if _SEPARATORS.keys() & PurePath(name.lower()).suffixes else "\t" * ("\t" in header)
    separator = next((each for each in separators if has_document(header.split(each), fields)), None)
    return separator and (".tsv" if separator == "\t" else ".csv")


def _without_blank_ends(pieces: Iterable[str]) -> Iterator[str]:
    """Editors add and drop blank lines around a text, and its last line feed. Those inside it stay."""
    begun, held = False, 0
    for piece in pieces:
        piece = piece if begun else piece.lstrip("\n")
        if body := piece.rstrip("\n"):
            for start in range(0, held, _PIECE_CHARACTERS):
                yield "\n" * min(_PIECE_CHARACTERS, held - start)
            yield body
            begun, held = True, 0
        held += len(piece) - len(body)
    yield "\n" * begun


def _json_texts(pieces: Iterator[str], name: str, fields: FieldNames) -> Iterator[str]:
    """Reads records that follow one another, as in JSON Lines, or that stand in arrays."""
    scanner = _JsonScanner(pieces, name)
    while scanner.peek():
        if not scanner.skip("["):
            yield scanner.text(fields)
        elif not scanner.skip("]"):
            yield scanner.text(fields)
            while scanner.skip(","):
                yield scanner.text(fields)
            if not scanner.skip("]"):
                raise scanner.unexpected("a comma or the array's closing ]")


class _JsonScanner:
    """Holds the part of a file that has the next record, so that an array is never whole in memory.

    The json module parses each record, and this class only steps over what lies between them. A streaming
    parser such as ijson won't do: it names no line, refuses the NaN that Python writes, and silently turns
    half of a character into a question mark.
    """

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
                line = self._line + self._buffer.count("\n", self._at, error.pos)
                problem = BadInput(
                    f"{place}: not valid JSON ({error.msg.removesuffix(' at')} at line {line}). Mend or "
                    "remove the record. If it is the last one, the file may be cut short: copy it again."
                )
                # Unless the error lies at the end of the buffer, more text can't mend it.
                if not error.msg.startswith("Unterminated") and error.pos < len(self._buffer) - _LONGEST_WORD:
                    raise problem from error
            if len(self._buffer) - self._at > MAX_RECORD_CHARACTERS:
                raise too_large(place)
            if not self._grow():
                raise problem
        if end - self._at > MAX_RECORD_CHARACTERS:
            raise too_large(place)
        self._advance(end)
        return pairs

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


def _csv_texts(pieces: Iterator[str], name: str, fields: FieldNames, usual_separator: str) -> Iterator[str]:
    """Reads the rows of a table. Its separator is the one that finds a text or a chat in the header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    lines = _CsvLines(pieces, name)
    unread = iter(lines)
    while (header := next(unread, "")) and _BEFORE_HEADER.fullmatch(header):
        lines.end_row()
    if not header:
        return
    try:
        separator = max(
            usual_separator + _CANDIDATE_SEPARATORS, key=lambda each: _separator_score(header, each, fields)
        )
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


def _separator_score(header: str, separator: str, fields: FieldNames) -> tuple[bool, int]:
    names = next(csv.reader([header], delimiter=separator, skipinitialspace=True))
    return has_document(names, fields), len(names)


def _tab_separated(rows: Iterator[list[str]], lines: "_CsvLines", width: int) -> Iterator[list[str]]:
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


class _CsvLines:
    """The file's lines, for the csv module. It knows where the current row began, and bounds its size."""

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


def _parquet_texts(
    file: BinaryIO, name: str, compression: str | None, fields: FieldNames, rows: RowRange
) -> Iterator[str]:
    """Reads only the columns that make the documents, one row group after another."""
    # People also put .gz after a Parquet file whose columns are compressed inside it.
    if compression is None or _is_parquet(file):
        yield from _unpacked_parquet_texts(file, name, fields, rows)
        return
    with tempfile.TemporaryFile() as whole:  # Parquet is read from its end
        for piece in unpacked(file, name, compression):
            require_room(Path(tempfile.gettempdir()), whole.tell(), name)
            whole.write(piece)
        yield from _unpacked_parquet_texts(whole, name, fields, rows)


def _is_parquet(file: BinaryIO) -> bool:
    start = ByteSource(file).read(len(_PARQUET_MAGIC))
    file.seek(0)
    return start == _PARQUET_MAGIC


def _unpacked_parquet_texts(file: BinaryIO, name: str, fields: FieldNames, rows: RowRange) -> Iterator[str]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    source = ByteSource(file)
    with source.blaming_the_content(name, "Parquet", OSError, pyarrow.ArrowException, UnicodeDecodeError):
        # No reading ahead and no threads: one that is still calling into Python hangs the exit.
        table = ParquetFile(
            source, pre_buffer=False, buffer_size=_BUFFER_BYTES, page_checksum_verification=True
        )
        names = table.schema_arrow.names
        columns = find_columns(names, fields, name)
        places = sorted(set(columns.places.values()))
        read = [names[index] for index in places]
        for row, cells in _parquet_rows(table, read, rows):
            place = f"{name}, row {row + 1}"
            try:
                values = [_without_nulls(cell.as_py(maps_as_pydicts="lossy")) for cell in cells]
            except UnicodeDecodeError as error:
                raise BadInput(
                    f"{place}: the text is not valid UTF-8, which Parquet requires. Remove the row."
                ) from error
            yield columns.document(dict(zip(places, values, strict=True)), place)


def _parquet_rows(table: Any, columns: list[str], rows: RowRange) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """Each row's number and cells. Row groups outside the range are never read, and so never downloaded."""
    start, stop = (int(share * table.metadata.num_rows) for share in rows)
    end = 0
    for group in range(table.num_row_groups):
        row, end = end, end + table.metadata.row_group(group).num_rows
        if max(row, start) >= min(end, stop):
            continue
        for batch in table.iter_batches(_BATCH_ROWS, [group], columns, use_threads=False):
            first, row = max(row, start), row + len(batch)
            if first < row:
                wanted = batch.slice(len(batch) - (row - first), stop - first)
                yield from enumerate(zip(*map(wanted.column, columns), strict=True), first)
            if row >= stop:
                return


def _without_nulls(value: object) -> object:
    """Parquet gives an object every key that any other in its column has, with null for those it lacks."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
