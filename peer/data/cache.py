"""Keeps packed tokens on disk, at two bytes each, for all the peers of a machine.

An entry is one file, named ORIGIN-STATE-DIGEST-SIZE.tokens: what was asked for, the state of those files
when they were read, the corpus digest and the entry's own size. One rename publishes all of that at once.
"""

import hashlib
import json
import os
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from peer.data.files import Files, unreadable
from peer.data.pack import pack
from peer.data.tokens import TOKEN_TYPE
from peer.errors import Failure

_FORMAT = 1


def cached_tokens(files: Files, encoding: str, cache: Path) -> tuple[str, NDArray[np.uint16]]:
    """The corpus digest and the memory-mapped tokens, packed first unless the cache has them."""
    origin = _key(files.origin)
    prefix = f"{origin}-{_key([_FORMAT, encoding, [_state(path) for path in files.paths]])}"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / f"{origin}.lock"):
            entry = next(filter(_is_whole, cache.glob(f"{prefix}-*.tokens")), None)
            if entry is None:
                # A peer that has mapped a stale entry keeps its tokens when the name goes.
                for stale in cache.glob(f"{origin}-*"):
                    stale.unlink()
                entry = _write_entry(files, encoding, cache, prefix)
            return entry.stem.split("-")[2], np.memmap(entry, TOKEN_TYPE, mode="r")
    except OSError as error:
        raise Failure(
            f"Can't keep the prepared text in {cache}: {error.strerror}. "
            "Make that folder writable, with room for three times the text."
        ) from error


def _write_entry(files: Files, encoding: str, cache: Path, prefix: str) -> Path:
    partial = cache / f"{prefix}.partial"
    try:
        digest = pack(files, encoding, partial)
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        return partial.replace(cache / f"{prefix}-{digest}-{partial.stat().st_size}.tokens")
    finally:
        partial.unlink(missing_ok=True)


def _is_whole(entry: Path) -> bool:
    return entry.stem.endswith(f"-{entry.stat().st_size}")


def _state(path: Path) -> tuple[str, int, int, int]:
    try:
        status = path.stat()
    except OSError as error:
        raise unreadable(path, error) from error
    # ctime also moves when a tool puts the old mtime back.
    return str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _key(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
