"""Packs the text of a corpus into one file, whose SHA-256 is the corpus digest.

That file holds every document in UTF-8, each followed by the end mark. A chat is the chat mark and its
stored form. A source file's documents stay together and in order, and source files are ordered by the
SHA-256 of their part. Names, places, formats, encodings and the tokenizer therefore play no part. Files with
the same text count once, or a copy would put held-out text into training.
"""

import codecs
import hashlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from peer.data.columns import ChatFields
from peer.data.conversations import Conversation
from peer.data.files import Files, status_of, unreadable
from peer.data.progress import Meter, Progress
from peer.data.records import documents
from peer.data.tokenizer import BLOCK_BYTES
from peer.data.tokens import CHAT_MARK, END_MARK
from peer.errors import BadInput, Failure


def pack(
    files: Files,
    encoding: str,
    text_field: str,
    target: Path,
    progress: Progress | None,
    chat_fields: ChatFields = None,
) -> str:
    """Write the files' text to `target`, and return the corpus digest."""
    digest = hashlib.sha256()
    # The order is known only once all is decoded, so the text waits on disk.
    with tempfile.TemporaryFile(dir=target.parent) as spool, target.open("wb") as out:
        spans = _spool_files(files, encoding, text_field, chat_fields, spool, progress)
        meter = Meter(progress, "Packing text", sum(stop - start for start, stop in spans.values()))
        for _, (start, stop) in sorted(spans.items()):
            spool.seek(start)
            for at in range(start, stop, BLOCK_BYTES):
                block = spool.read(min(BLOCK_BYTES, stop - at))
                digest.update(block)
                out.write(block)
                meter.reach(out.tell())
    return digest.hexdigest()


def place_of(
    chat: Conversation, files: Files, encoding: str, text_field: str, chat_fields: ChatFields
) -> str | None:
    """The file and line of a chat. Packed text has no places, so this reads the files again."""
    pieces = (piece for path in files.paths for piece, _ in _pieces(path, encoding, text_field, chat_fields))
    return next((piece.place for piece in pieces if isinstance(piece, Conversation) and piece == chat), None)


def blocks_of(packed: Path, label: str, progress: Progress | None) -> Iterator[bytes]:
    try:
        meter = Meter(progress, label, packed.stat().st_size)
        with packed.open("rb") as file:
            while block := file.read(BLOCK_BYTES):
                yield block
                meter.reach(file.tell())
    except OSError as error:
        raise _not_the_corpus(packed, f"can't be read ({error.strerror})") from error


def verify(packed: Path, digest: str, progress: Progress | None) -> None:
    """Check a packed file from a stranger, who may have chosen the digest too."""
    actual, decoder = hashlib.sha256(), codecs.getincrementaldecoder("utf-8")()
    block = b""
    try:
        for block in blocks_of(packed, "Checking text", progress):
            actual.update(block)
            decoder.decode(block.replace(END_MARK, b"\n").replace(CHAT_MARK, b"\n"))
    except UnicodeDecodeError as error:
        raise _not_the_corpus(packed, "is not valid UTF-8") from error
    if actual.hexdigest() != digest:
        raise _not_the_corpus(packed, "does not match the corpus digest")
    if not block.endswith(END_MARK):
        raise _not_the_corpus(packed, "stops in the middle of a document")


def _not_the_corpus(packed: Path, problem: str) -> Failure:
    return Failure(
        f"The corpus text in {packed} {problem}. Delete that file and start again, or bring text with --data."
    )


def _spool_files(
    files: Files,
    encoding: str,
    text_field: str,
    chat_fields: ChatFields,
    spool: IO[bytes],
    progress: Progress | None,
) -> dict[bytes, tuple[int, int]]:
    """Where in the spool each distinct text starts and stops, by its digest."""
    sizes = [status_of(path).st_size for path in files.paths]
    meter, done = Meter(progress, "Reading files", sum(sizes)), 0
    spans = {}
    for path, size in zip(files.paths, sizes, strict=True):
        start, digest, blank = spool.tell(), hashlib.sha256(), True
        try:
            for piece, position in _pieces(path, encoding, text_field, chat_fields):
                text = END_MARK if piece is None else piece.encode()
                text = CHAT_MARK + text if isinstance(piece, Conversation) else text
                blank = blank and not (piece and piece.strip())
                digest.update(text)
                spool.write(text)
                meter.reach(done + position)
        except BadInput:
            if not files.skip_unreadable:
                raise
            blank = True
        if not blank:
            spans[digest.digest()] = (start, spool.tell())
        elif path in files.named:
            raise BadInput(f"{path} is empty of text. Put text in it, or leave it out of --data.")
        done += size
        meter.reach(done)
    if not spans:
        raise BadInput(f"There is no text in {', '.join(files.origin)}. Give --data files with text in them.")
    return spans


def _pieces(
    path: Path, encoding: str, text_field: str, chat_fields: ChatFields
) -> Iterator[tuple[str | None, int]]:
    """The file's text with None after each document, and how many of its bytes have been read."""
    try:
        with path.open("rb") as file:
            for document in documents(file, str(path), encoding, text_field, chat_fields):
                position = 0
                for piece in document:
                    position = file.tell()
                    yield piece, position
                yield None, position
    except OSError as error:
        raise unreadable(path, error) from error
