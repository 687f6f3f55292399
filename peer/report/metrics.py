"""Writes and reads metrics.jsonl: one JSON object a line, each with `event` and `time`."""

import json
import math
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from io import FileIO
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from dht.addresses import split_invitation
from peer.report.output import Output
from peer.types import Adopted, Evaluated, Event, Notice, RoundApplied, Sampled, Started, Stopped, Wrote

_NAMES = {
    Started: "start",
    Adopted: "adopt",
    RoundApplied: "round",
    Evaluated: "eval",
    Wrote: "sample",
    Sampled: "data",
    Notice: "notice",
    Stopped: "stop",
}
_READERS: dict[str, TypeAdapter[Event]] = {name: TypeAdapter(kind) for kind, name in _NAMES.items()}


class MetricsFile:
    """Any thread may write. A line that cannot be written is lost, as metrics matter less than the run."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: FileIO | None = None  # opened by a write, since creating it can fail as well
        self._lock = threading.Lock()
        self._warned = False

    def write(self, event: Event) -> None:
        fields = {key: _finite(value) for key, value in asdict(event).items()}
        with self._lock:
            record = {"event": _NAMES[type(event)], "time": time.time(), **fields}
            try:
                if isinstance(event, Started) and any(split_invitation(each)[1] for each in event.addresses):
                    self._hide()
                self._append(json.dumps(record, allow_nan=False).encode() + b"\n")
            except OSError as error:
                self._warn(error)

    def close(self) -> None:
        with self._lock:
            file, self._file = self._file, None
            try:
                if file is not None:
                    file.close()
            except OSError as error:
                self._warn(error)

    def _hide(self) -> None:
        """From the machine's other users."""
        self._path.touch(0o600)
        with suppress(OSError):  # Some file systems have no permissions.
            self._path.chmod(0o600)

    def _append(self, line: bytes) -> None:
        if self._file is None:
            self._file = FileIO(self._path, "a+")
        size = self._file.seek(0, os.SEEK_END)
        # A kill or a power cut may have torn the last line.
        if size and os.pread(self._file.fileno(), 1, size - 1) != b"\n":
            line = b"\n" + line
        try:
            while line:
                line = line[self._file.write(line) :]
        except OSError:
            self._file.truncate(size)  # A full disk takes as much of the line as fits.
            raise

    def _warn(self, error: OSError) -> None:
        if not self._warned:
            self._warned = True
            Output(sys.stderr).write(
                f"warning: cannot write {self._path}: {error.strerror}. Metrics are lost meanwhile\n"
            )


def _finite(value: object) -> object:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """Skips torn lines, including one that is being written just now."""
    return _records(path.read_bytes() if path.exists() else b"")


def _records(data: bytes) -> list[dict[str, Any]]:
    records = []
    for line in data.splitlines():
        with suppress(ValueError):
            records.append(json.loads(line))
    return [record for record in records if isinstance(record, dict)]


class MetricsTail:
    """The events that a running peer of this release appends from now on."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = path.stat().st_size if path.exists() else 0

    def read(self) -> Iterator[Event]:
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            file.seek(self._offset)
            whole_lines, newline, _ = file.read().rpartition(b"\n")
        self._offset += len(whole_lines + newline)
        for record in _records(whole_lines):
            with suppress(ValidationError):  # such as a loss that was not finite
                yield _READERS[record["event"]].validate_python(record)
