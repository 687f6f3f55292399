"""Keeps the downloaded stretches of one remote file on disk, so that a restart need not fetch them again.

A stretch is a file named by its first byte's offset. Its size says how far it goes, even after a kill.
"""

import hashlib
import shutil
from bisect import bisect_right, insort
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel, ValidationError

from peer.data.room import require_room
from peer.errors import Failure
from peer.types import Count

_SUFFIX = ".spool"


class Version(BaseModel):
    """What the server has said about the file."""

    size: Count | None = None
    tag: str | None = None


class Spool:
    def __init__(self, root: Path, url: str) -> None:
        self._folder, self._url = _folder(root, url), url
        with self._disk():
            self._folder.mkdir(parents=True, exist_ok=True)
            try:
                self.version = Version.model_validate_json((self._folder / "version").read_bytes())
            except (FileNotFoundError, ValidationError):
                self.version = Version()
                for unknown in self._folder.iterdir():
                    unknown.unlink()
            stretches = [path for path in self._folder.iterdir() if path.name.isdecimal()]
            self._stops = {int(path.name): int(path.name) + path.stat().st_size for path in stretches}
        self._starts = sorted(self._stops)
        self._held = sum(stop - start for start, stop in self._stops.items())

    def set_version(self, version: Version) -> None:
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
    for folder in set(root.glob(f"*{_SUFFIX}")) - {_folder(root, url) for url in urls}:
        shutil.rmtree(folder, ignore_errors=True)


def discard(root: Path, url: str) -> None:
    shutil.rmtree(_folder(root, url), ignore_errors=True)


def _folder(root: Path, url: str) -> Path:
    return root / (hashlib.sha256(url.encode()).hexdigest()[:16] + _SUFFIX)
