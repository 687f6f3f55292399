"""Turns a file's bytes into text, a piece at a time: first decompression, then the character encoding.

records.py calls this for local and streamed files alike, so no file is ever whole in memory. The same text
comes out however it was saved, whatever its byte-order mark or line endings. Damaged content raises BadInput
and names the place. An error of the file object itself, such as a failed download, passes through unchanged,
so that an outage is never mistaken for a bad file.

An untrusted file may be endless, or unpack to any size. Whoever writes one to disk calls `require_room`.
"""

import bz2
import gzip
import io
import lzma
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import webencodings

from peer.errors import BadInput, Failure

PIECE_BYTES = 1 << 16
RESERVE_BYTES = 1 << 30  # left for checkpoints, and for the machine's owner
SMALL_FILE_BYTES = 1 << 26  # may use the reserve

_ADVICE_IF_STREAMED = "A streamed file must be text in UTF-8, so whoever publishes it has to save it as that."
_ADVICE_IF_INVALID = (
    "Name the file's encoding with --encoding (often windows-1252), or save it as UTF-8. "
    "If it is not text, leave it out of --data."
)
_ADVICE_IF_BINARY = (
    "Leave it out of --data. "
    "If it is text, save it as UTF-8, or for UTF-16 without a byte-order mark pass --encoding utf-16le."
)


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
                line += piece.count("\n", 0, piece.index("\0"))
                advice = _ADVICE_IF_BINARY if encoding else _ADVICE_IF_STREAMED
                raise BadInput(f"{name}, line {line}: a zero byte, so this is a binary file. {advice}")
            line += piece.count("\n")
            yield piece
        yield newlines.decode("", final=True)
    except UnicodeDecodeError as error:
        before = newlines.decode(error.object[: error.start].decode(error.encoding, "ignore"), True)
        offset = taken - len(error.object) + error.start
        raise BadInput(
            f"{name}, line {line + before.count(chr(10))}: "
            f"byte 0x{error.object[error.start]:02x} at offset {offset} is not valid "
            f"{encoding if error.encoding == 'charmap' else error.encoding}. "
            + (_ADVICE_IF_INVALID if encoding else _ADVICE_IF_STREAMED)
        ) from error


class ByteSource(io.RawIOBase):
    """Wraps a file for a library, which can then neither close it nor disguise its errors as its own."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._failure: BaseException | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        with self._recording_errors():
            data = bytearray(self._file.read(size))
            # A file that downloads may give less than was asked for, which pyarrow takes for the end.
            while 0 < len(data) < size and (more := self._file.read(size - len(data))):
                data += more
            return bytes(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        with self._recording_errors():
            return self._file.seek(offset, whence)

    @contextmanager
    def blaming_the_content(self, name: str, kind: str, *errors: type[Exception]) -> Iterator[None]:
        """Blame the content for these errors, unless the file itself failed."""
        try:
            yield
        except errors as error:
            if self._failure is None:
                raise BadInput(
                    f"{name} is cut short, damaged or not a {kind} file ({str(error).strip()}). "
                    "Copy or download it again, or give it the extension of what it holds."
                ) from error
        if self._failure is not None:
            raise self._failure

    @contextmanager
    def _recording_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._failure = error
            raise


def _open_zstd(source: ByteSource) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(source, "zstd")


COMPRESSIONS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}


def unpacked(file: BinaryIO, name: str, compression: str | None) -> Iterator[bytes]:
    """The file's content. `compression` is one of COMPRESSIONS, or None."""
    if compression is None:
        yield from iter(lambda: file.read(PIECE_BYTES), b"")
        return
    source = ByteSource(file)
    with (
        source.blaming_the_content(name, compression, OSError, EOFError, zlib.error, lzma.LZMAError),
        COMPRESSIONS[compression](source) as stream,
    ):
        yield from iter(lambda: stream.read(PIECE_BYTES), b"")


def require_room(folder: Path, held: int, name: str) -> None:
    """Call before adding to a file of which `held` bytes are in the folder already."""
    if held > SMALL_FILE_BYTES and shutil.disk_usage(folder).free < RESERVE_BYTES:
        raise Failure(
            f"{name} would fill the disk: it has taken {held / 1e9:.1f} GB of {folder}, and less than "
            f"{RESERVE_BYTES >> 30} GiB is left. Free some space, or use data in smaller files."
        )
