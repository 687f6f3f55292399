"""Unpacks a file a piece at a time, and tells damaged content from a failure to read it."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from peer.errors import BadInput

PIECE_BYTES = 1 << 16


class Source(io.RawIOBase):
    """Lends a file to a library, which can then neither close it nor disguise its errors."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._failure: BaseException | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        with self._watching():
            data = bytearray(self._file.read(size))
            # A file that downloads may give less than was asked for, which pyarrow takes for the end.
            while 0 < len(data) < size and (more := self._file.read(size - len(data))):
                data += more
            return bytes(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        with self._watching():
            return self._file.seek(offset, whence)

    @contextmanager
    def refusing(self, name: str, kind: str, *errors: type[Exception]) -> Iterator[None]:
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
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._failure = error
            raise


def _open_zstd(source: Source) -> Any:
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
    source = Source(file)
    with (
        source.refusing(name, compression, OSError, EOFError, zlib.error, lzma.LZMAError),
        COMPRESSIONS[compression](source) as stream,
    ):
        yield from iter(lambda: stream.read(PIECE_BYTES), b"")
