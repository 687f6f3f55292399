"""Standard output or error that cannot fail, because losing the reader must not end training."""

import errno
import os
import threading
from contextlib import suppress
from typing import TextIO


class Output:
    """Flushes every write. It has as much of a text file's interface as rich needs."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream  # None if the process was started with it closed
        self._lock = threading.RLock()  # a signal handler may write in the middle of a write
        self.encoding: str = getattr(stream, "encoding", None) or "utf-8"

    def isatty(self) -> bool:
        return self._stream is not None and self._stream.isatty()

    def write(self, text: str) -> None:
        if self._stream is None:
            return
        with self._lock:
            try:
                self._stream.write(text.encode(self.encoding, "backslashreplace").decode(self.encoding))
                self._stream.flush()
            except OSError as error:
                if error.errno in (errno.EPIPE, errno.EIO):  # gone for good, unlike a full disk
                    _discard(self._stream)

    def flush(self) -> None:
        pass


def _discard(stream: TextIO) -> None:
    """Python flushes the stream once more as it exits, and would turn a failure into status 120."""
    with suppress(OSError), open(os.devnull, "wb") as null:
        os.dup2(null.fileno(), stream.fileno())
