"""Decodes a file's bytes, a piece at a time, to the same text however it was saved."""

import io
from collections.abc import Iterable, Iterator

import webencodings

from peer.errors import BadInput

_STREAMED = "A streamed file must be text in UTF-8, so whoever publishes it has to save it as that."


def check_encoding(encoding: str) -> None:
    if webencodings.lookup(encoding) is None:
        raise BadInput(
            f"--encoding {encoding} is not known. "
            "Use a name that web pages use, such as utf-8, utf-16le, latin1, windows-1252 or shift_jis."
        )


def decode(chunks: Iterable[bytes], name: str, encoding: str | None) -> Iterator[str]:
    """The text, without a byte-order mark and with every line ending in a line feed.

    A streamed file has no `encoding`, and no flag changes how it is read.
    """
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line, taken = 1, 0

    def counted() -> Iterator[bytes]:
        nonlocal taken
        for chunk in chunks:
            taken += len(chunk)
            yield chunk

    try:
        pieces, _ = webencodings.iter_decode(counted(), encoding or "utf-8", errors="strict")
        for piece in map(newlines.decode, pieces):
            if "\0" in piece:
                raise _binary(name, line + piece.count("\n", 0, piece.index("\0")), encoding)
            line += piece.count("\n")
            yield piece
        yield newlines.decode("", final=True)
    except UnicodeDecodeError as error:
        before = newlines.decode(error.object[: error.start].decode(error.encoding, "ignore"), True)
        offset = taken - len(error.object) + error.start
        advice = (
            "Name the file's encoding with --encoding (often windows-1252), or save it as UTF-8. "
            "If it is not text, leave it out of --data."
        )
        raise BadInput(
            f"{name}, line {line + before.count(chr(10))}: "
            f"byte 0x{error.object[error.start]:02x} at offset {offset} is not valid "
            f"{encoding if error.encoding == 'charmap' else error.encoding}. "
            + (advice if encoding else _STREAMED)
        ) from error


def _binary(name: str, line: int, encoding: str | None) -> BadInput:
    advice = (
        "Leave it out of --data. "
        "If it is text, save it as UTF-8, or for UTF-16 without a byte-order mark pass --encoding utf-16le."
    )
    return BadInput(
        f"{name}, line {line}: a zero byte, so this is a binary file. {advice if encoding else _STREAMED}"
    )
