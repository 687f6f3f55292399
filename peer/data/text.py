"""Reads a plain text file as one document, a piece at a time, the same however it was saved."""

import io
from collections.abc import Iterator
from pathlib import Path

import webencodings

from peer.data.files import unreadable
from peer.errors import BadInput

PIECE_BYTES = 1 << 20


def check_encoding(encoding: str) -> None:
    if webencodings.lookup(encoding) is None:
        raise BadInput(
            f"--encoding {encoding} is not known. "
            "Use a name that web pages use, such as utf-8, utf-16le, latin1, windows-1252 or shift_jis."
        )


def read_text(path: Path, encoding: str) -> Iterator[str]:
    """The file's text, without a byte-order mark and with every line ending in a line feed."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    try:
        with path.open("rb") as file:
            try:
                chunks = iter(lambda: file.read(PIECE_BYTES), b"")
                pieces, _ = webencodings.iter_decode(chunks, encoding, errors="strict")
                for piece in map(newlines.decode, pieces):
                    if "\0" in piece:
                        raise _binary(path, line + piece.count("\n", 0, piece.index("\0")))
                    line += piece.count("\n")
                    yield piece
                yield newlines.decode("", final=True)
            except UnicodeDecodeError as error:
                before = newlines.decode(error.object[: error.start].decode(error.encoding, "ignore"), True)
                offset = file.tell() - len(error.object) + error.start
                raise BadInput(
                    f"{path}, line {line + before.count(chr(10))}: "
                    f"byte 0x{error.object[error.start]:02x} at offset {offset} is not valid "
                    f"{encoding if error.encoding == 'charmap' else error.encoding}. "
                    "Name the file's encoding with --encoding (often windows-1252), or save it as UTF-8. "
                    "If it is not text, leave it out of --data."
                ) from error
    except OSError as error:
        raise unreadable(path, error) from error


def _binary(path: Path, line: int) -> BadInput:
    return BadInput(
        f"{path}, line {line}: a zero byte, so this is a binary file. Leave it out of --data. "
        "If it is text, save it as UTF-8, or for UTF-16 without a byte-order mark pass --encoding utf-16le."
    )
