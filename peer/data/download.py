"""A remote file that reads like a local one. Its bytes are fetched when first asked for, and kept on disk.

stream_corpus.py hands a `RemoteFile` to the same parsers that read local files. A read blocks through outages
until the retrier gives up or is cancelled. Each request runs on a thread of the retrier's while the reader
waits, so only one thread at a time uses a file and its spool.

The `Spool` keeps what was downloaded, so that a restart need not fetch it again. All that is read from one
spool comes from one version of the file: if the server's size or tag changes, FileChanged is raised.
"""

import hashlib
import io
import re
import shutil
from bisect import bisect_right, insort
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import httpx2
from pydantic import BaseModel, ValidationError

from dht.limits import LIMITS, TrafficSpent
from peer.data.decoding import require_room
from peer.data.web import HttpClient, Retrier, TransientError
from peer.errors import BadInput, Failure
from peer.types import Count

# A file that is read in order is fetched in blocks of an eighth of what came before, within these bounds.
# One open-ended request would fill socket buffers with megabytes, then idle until the server hangs up.
MIN_BLOCK_BYTES = 1 << 16
MAX_BLOCK_BYTES = 1 << 22

_SUFFIX = ".spool"


class FileChanged(BadInput):
    """The file is no longer the one whose start we have."""


class RemoteFile(io.RawIOBase):
    def __init__(
        self, url: str, client: HttpClient, spool: Path, retrier: Retrier, *, in_order: bool, pinned: bool
    ) -> None:
        """`spool` is the folder of all spools. A file that is read `in_order` is fetched in growing blocks.

        A `pinned` file can't change, whatever the tags of the mirrors that serve it say.
        """
        self._url, self._client, self._retrier = url, client, retrier
        self._in_order, self._pinned = in_order, pinned
        self._at = 0
        # Stays open between fetches only if the server ignores ranges and sends the whole file.
        self._reply: httpx2.Response | None = None
        self._body: Iterator[bytes] = iter(())
        self._body_at = 0
        self._spool = Spool(spool, url)  # Last, since it may fail, and `close` is called even then.

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            offset += self.size()
        self._at = max(0, offset + (self._at if whence == io.SEEK_CUR else 0))
        return self._at

    def readinto(self, buffer: Any) -> int:
        """Always fills the buffer if the file can, so what is decoded never depends on what was spooled."""
        view, filled = memoryview(buffer).cast("B"), 0
        while filled < len(view) and self._ensure(self._at, len(view) - filled):
            data = self._spool.read(self._at, len(view) - filled)
            view[filled : filled + len(data)] = data
            filled += len(data)
            self._at += len(data)
        return filled

    def close(self) -> None:
        self._close_reply()
        super().close()

    def size(self, at_most: int = 2**62) -> int:
        at = 0
        while (size := self._spool.version.size) is None:  # The first reply nearly always says.
            if at > at_most:
                return at_most
            self._ensure(at, 1)
            at = 2 * at + 1
        return min(size, at_most)

    def _ensure(self, at: int, wanted: int) -> bool:
        """Get this byte and some that follow into the spool. False if the file ends before it."""
        if self._in_order:
            wanted = max(wanted, at // 8, MIN_BLOCK_BYTES)
        while not self._spool.holds(at):
            size = self._spool.version.size
            if size is not None and at >= size:
                return False
            stop = self._spool.gap_stop(at, at + min(wanted, MAX_BLOCK_BYTES))
            self._retrier.run(partial(self._fetch, at, stop))
        return True

    def _fetch(self, start: int, stop: int) -> None:
        try:
            with self._client.classifying_errors(self._url):
                self._receive(self._reply or self._request(start, stop), stop)
            size = self._spool.version.size
            if not self._spool.holds(start) and (size is None or start < size):
                raise TransientError("the server sent other bytes than were asked for")
        except TrafficSpent:
            self._close_reply()
            raise TransientError("this peer is at its cap on traffic") from None
        except TransientError:
            self._close_reply()
            if not self._spool.holds(start):  # Progress is no reason to back off.
                raise

    def _request(self, start: int, stop: int) -> httpx2.Response:
        reply = self._reply = self._client.get(self._url, start, stop)
        self._retrier.check()
        headers, self._body, self._body_at = reply.headers, reply.iter_raw(), 0
        tag, size = headers.get("ETag") or headers.get("Last-Modified"), headers.get("Content-Length", "")
        if reply.status_code == 416:  # The file ends before `start`.
            self._body, tag, size = iter(()), None, str(start)
        elif reply.status_code == 206:
            match = re.fullmatch(r"bytes (\d{1,18})-\d+/(\d+|\*)", headers.get("Content-Range", ""))
            if not match or int(match[1]) != start:
                raise TransientError("the server sent other bytes than were asked for")
            self._body_at, size = start, match[2]
        self._check_version(
            int(size) if re.fullmatch(r"[0-9]{1,18}", size) else None, None if self._pinned else tag
        )
        return reply

    def _receive(self, reply: httpx2.Response, stop: int) -> None:
        whole = reply.status_code == 200
        for data in self._body:
            self._retrier.check()  # By now the spool may be another reader's.
            self._spool.add(self._body_at, data)
            self._body_at += len(data)
            LIMITS.downloaded(len(data))
            if whole and self._body_at >= stop:
                return
            if self._body_at > stop:
                break
        if whole:
            self._check_version(self._body_at, None)
        self._close_reply()

    def _check_version(self, size: int | None, tag: str | None) -> None:
        """Records what a reply says about the file, which must agree with the earlier ones."""
        known = self._spool.version
        if len({known.size, size} - {None}) > 1 or len({known.tag, tag} - {None}) > 1:
            raise FileChanged(f"{self._url} changed while it was being read.")
        self._spool.set_version(FileVersion(size=known.size if size is None else size, tag=tag or known.tag))

    def _close_reply(self) -> None:
        reply, self._reply = self._reply, None
        if reply is not None:
            reply.close()


class FileVersion(BaseModel):
    """What the server has said about the file."""

    size: Count | None = None
    tag: str | None = None


class Spool:
    """The downloaded stretches of one remote file, in a folder of their own under `root`.

    A stretch is a file named by its first byte's offset. Its size says how far it goes, even after a kill.
    """

    def __init__(self, root: Path, url: str) -> None:
        self._folder, self._url = _folder(root, url), url
        with self._disk():
            self._folder.mkdir(parents=True, exist_ok=True)
            try:
                self.version = FileVersion.model_validate_json((self._folder / "version").read_bytes())
            except (FileNotFoundError, ValidationError):
                self.version = FileVersion()
                for unknown in self._folder.iterdir():
                    unknown.unlink()
            stretches = [path for path in self._folder.iterdir() if path.name.isdecimal()]
            self._stops = {int(path.name): int(path.name) + path.stat().st_size for path in stretches}
        self._starts = sorted(self._stops)
        self._held = sum(stop - start for start, stop in self._stops.items())

    def set_version(self, version: FileVersion) -> None:
        if version != self.version:
            with self._disk():
                (self._folder / "version").write_text(version.model_dump_json(), "utf-8")
            self.version = version

    def holds(self, at: int) -> bool:
        return at < self._stretch(at)[1]

    def gap_stop(self, at: int, stop: int) -> int:
        """Where the next stretch after `at` starts, if that is before `stop`."""
        index = bisect_right(self._starts, at)
        return min([stop, *self._starts[index : index + 1]])

    def read(self, at: int, size: int) -> bytes:
        """At least one byte from a place that the spool holds."""
        start, stop = self._stretch(at)
        with self._disk(), (self._folder / str(start)).open("rb") as file:
            file.seek(at - start)
            if not (data := file.read(min(size, stop - at))):
                raise OSError(0, "a file there was cut short")
        return data

    def add(self, at: int, data: bytes) -> None:
        """Keep those of the bytes that are new. Stretches never overlap."""
        with self._disk():
            require_room(self._folder.parent, self._held, self._url)
        end = at + len(data)
        while at < end:
            start, stop = self._stretch(at)
            if stop <= at:
                start, stop = start if stop == at else at, self.gap_stop(at, end)
                with self._disk(), (self._folder / str(start)).open("ab") as file:
                    self._held += file.write(data[: stop - at])
                if start not in self._stops:
                    insort(self._starts, start)
                self._stops[start] = stop
            at, data = stop, data[stop - at :]

    def _stretch(self, at: int) -> tuple[int, int]:
        """The last one that starts at or before `at`."""
        index = bisect_right(self._starts, at)
        return (self._starts[index - 1], self._stops[self._starts[index - 1]]) if index else (-1, -1)

    @contextmanager
    def _disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Failure(
                f"Can't keep downloaded text in {self._folder.parent}: {error.strerror}. "
                "Make that folder writable, with room for two of the data's files."
            ) from error


def keep_only(root: Path, urls: Iterable[str]) -> None:
    """Deletes the spools of all other files."""
    for folder in set(root.glob(f"*{_SUFFIX}")) - {_folder(root, url) for url in urls}:
        shutil.rmtree(folder, ignore_errors=True)


def discard(root: Path, url: str) -> None:
    shutil.rmtree(_folder(root, url), ignore_errors=True)


def _folder(root: Path, url: str) -> Path:
    return root / (hashlib.sha256(url.encode()).hexdigest()[:16] + _SUFFIX)
