"""Writes a file whole or not at all, and gives all our large files one layout.

`replacing` writes to a draft and then renames it, so a kill or a full disk never leaves half a file. A large
file is a safetensors file whose metadata holds a format number, a JSON header and a checksum of both. A
reader raises `Damaged` for a bad file, so that its caller can fall back on an older one. For a later
release's file it raises `Failure`, which asks the user to upgrade.

Any thread may call these functions. They do not load torch.
"""

import hashlib
import json
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from peer.errors import Failure, PeerFault

FORMAT = 1
DRAFT_PREFIX = ".draft-"


class Damaged(Exception):
    """A stored file is not what was written."""


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yields a draft that then takes the place of `path`. If `durable`, that outlasts a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # A folder, because safetensors makes drafts of its own next to its target.
    with tempfile.TemporaryDirectory(prefix=DRAFT_PREFIX, dir=path.parent) as drafts:
        draft = Path(drafts, path.name)
        yield draft
        if durable:
            _sync(draft)
        draft.replace(path)
    if durable:
        _sync(path.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Spool:
    """Chunks of bytes that are kept in a file, so that an update or a mean takes no memory while it waits.

    Each chunk is written once, and read by the same span. Any thread may do either. A chunk that the disk
    refuses stays in memory, and `error` says why. The file is closed when the last reference goes.
    """

    def __init__(self, open_file: Callable[[], int], start: int = 0) -> None:
        """`open_file` gives a file descriptor. The chunks begin at `start` in that file."""
        self.error: OSError | None = None
        self._start, self._descriptor = start, -1
        self._unwritten: dict[int, bytes] = {}
        try:
            self._descriptor = open_file()
            weakref.finalize(self, os.close, self._descriptor)
        except OSError as error:
            self.error = error.with_traceback(None)

    def __getitem__(self, span: slice) -> bytes:
        if span.start in self._unwritten:
            return self._unwritten[span.start]
        return os.pread(self._descriptor, span.stop - span.start, self._start + span.start)

    def __setitem__(self, span: slice, data: bytes | bytearray | memoryview) -> None:
        try:
            rest = memoryview(data)
            while rest:
                rest = rest[os.pwrite(self._descriptor, rest, self._start + span.stop - len(rest)) :]
        except OSError as error:
            self.error, self._unwritten[span.start] = self.error or error.with_traceback(None), bytes(data)


def check_format(path: Path, found: object) -> None:
    if isinstance(found, int) and found > FORMAT:
        raise Failure(f"{path} was written by a later release (format {found}). Upgrade diloco-peer")
    if found != FORMAT:
        raise Damaged("it has no known format")


def _checksum(version: str, header: bytes) -> str:
    return hashlib.sha256(version.encode() + header).hexdigest()


def metadata_for(header: bytes) -> dict[str, str]:
    return {"format": str(FORMAT), "header": header.decode(), "checksum": _checksum(str(FORMAT), header)}


def write_tensors(
    path: Path, header: bytes, tensors: Mapping[str, NDArray[Any]], *, durable: bool = True
) -> None:
    with replacing(path, durable=durable) as draft:
        try:
            save_file(dict(tensors), draft, metadata_for(header))
        except SafetensorError as error:
            raise OSError(str(error).partition("I/O error: ")[2] or str(error)) from None


@contextmanager
def read_tensors(path: Path) -> Iterator[tuple[bytes, Any]]:
    """Yields the header and the open file, which stays readable even if it is deleted meanwhile."""
    try:
        file = safe_open(path, "numpy", backend="pread")  # Mapped pages would count as our memory.
    except SafetensorError as error:
        raise Damaged(str(error)) from None
    with file:
        metadata = file.metadata() or {}
        version, header = metadata.get("format", ""), metadata.get("header", "").encode()
        if metadata.get("checksum") != _checksum(version, header):
            raise Damaged("its header fails its checksum")
        check_format(path, int(version))
        yield header, file


def tensor_offsets(file: BinaryIO) -> dict[str, int]:
    """Where each tensor's bytes begin. safetensors reads or maps a whole tensor to give a slice of it."""
    size = int.from_bytes(file.read(8), "little")
    entries = json.loads(file.read(size))
    return {name: 8 + size + entry["data_offsets"][0] for name, entry in entries.items() if "shape" in entry}


@contextmanager
def parsing() -> Iterator[None]:
    """Turns a decoder's errors into `Damaged`: what is a peer's fault on the network is damage on disk."""
    try:
        yield
    except (PeerFault, SafetensorError, ValueError, TypeError) as error:
        raise Damaged(str(error).removeprefix("sent ")) from None
