"""Reads the documents of one file, in the format that its name says.

The same text gives the same documents in every format: each line ends in a line feed, and records with
no text are skipped. Parquet apart, the file is read in order, at most one record and one piece ahead.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import PurePath
from typing import BinaryIO

from peer.data.columns import ChatFields, FieldNames, OnBadRecord, has_document
from peer.data.compression import COMPRESSIONS, unpacked
from peer.data.csv_records import csv_texts
from peer.data.json_records import json_texts
from peer.data.parquet_records import ALL_ROWS, RowRange, parquet_texts
from peer.data.text import check_encoding, decode
from peer.errors import BadInput

_PIECE = 1 << 16
_FIRST_RECORD = 1 << 20  # how far to look into a text that begins as JSON does
_JSON = {".json", ".jsonl", ".ndjson"}
_SEPARATORS = {".csv": ",", ".tsv": "\t"}

# Much of these would decode without an error, and the model would learn their syntax.
_OTHER_FORMATS = {".arrow", ".pdf", ".rtf", ".doc", ".docx", ".odt", ".epub", ".xls", ".xlsx"}
_ARCHIVES = {".lzma", ".lz4", ".zip", ".7z", ".rar", ".tar", ".tgz"}


def documents(
    file: BinaryIO,
    name: str,
    encoding: str | None,
    text_field: str,
    chat_fields: ChatFields = None,
    rows: RowRange = ALL_ROWS,
    on_bad_record: OnBadRecord = None,
) -> Iterator[Iterable[str]]:
    """Each document as its pieces, of which a chat has one, a Conversation.

    A streamed file has no `encoding`: all peers must read it alike, so it is UTF-8.
    `rows` is only for Parquet, the one format that can be entered in the middle.
    `on_bad_record` is told of each record that parses but makes no document, which is then left out.
    What `file` raises passes through unchanged, and it stays open.
    """
    check_encoding(encoding or "utf-8")
    fields = FieldNames(text_field, chat_fields, on_bad_record)
    kind, compression = format_of(name)
    if kind == ".parquet":
        texts = parquet_texts(file, name, compression, fields, rows)
    else:
        pieces = decode(unpacked(file, name, compression), name, encoding)
        if kind in _JSON:
            texts = json_texts(pieces, name, fields)
        elif kind in _SEPARATORS:
            texts = csv_texts(pieces, name, fields, _SEPARATORS[kind])
        else:
            yield _without_blank_ends(_unless_records(pieces, name, fields))
            return
    for text in texts:
        if text.strip():
            yield (text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text,)


def _unless_records(pieces: Iterator[str], name: str, fields: FieldNames) -> Iterator[str]:
    """Refuses records under a text's name, as Notepad and Excel save them."""
    head, start = [], ""
    for piece in pieces:
        head.append(piece)
        start = (start + piece).lstrip()
        if len(start) >= (_FIRST_RECORD if start.startswith(("{", "[")) else _PIECE // 16):
            break
    if kind := _kind_of_records(start, name, fields):
        raise BadInput(
            f"{name} holds records, but its name makes it plain text, so their syntax would be learnt too. "
            f"Rename it so that its extension is {kind}."
        )
    yield from chain(head, pieces)


def _kind_of_records(start: str, name: str, fields: FieldNames) -> str | None:
    with suppress(BadInput, StopIteration):
        next(json_texts(iter([start]), name, fields))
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
            for start in range(0, held, _PIECE):
                yield "\n" * min(_PIECE, held - start)
            yield body
            begun, held = True, 0
        held += len(piece) - len(body)
    yield "\n" * begun


def format_of(name: str) -> tuple[str, str | None]:
    """The extensions that name the format and the compression, unless we don't read that kind of file."""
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
