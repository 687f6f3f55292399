"""Records a peer's events in metrics.jsonl, and optionally in TensorBoard and Weights & Biases.

The runtime calls `open_metrics` once, and then writes events from any thread. metrics.jsonl has one JSON
object a line, with `event`, `time` and the event's own fields. It is written at once, and other commands read
it with `read_metrics` or `MetricsTail`. The two dashboards count their steps in rounds, and each is written
by a thread of its own. Metrics matter less than the run, so a failure to record them costs only a warning.
"""

import importlib
import json
import math
import os
import queue
import secrets
import sys
import textwrap
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from io import FileIO
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from dht.addresses import split_invitation
from peer.config.machine import MachineSettings
from peer.config.spec import RunSpec, run_id, to_wire
from peer.errors import BadInput, option
from peer.report.display import SafeStream, plain
from peer.types import (
    Adopted,
    DataRead,
    Evaluated,
    Event,
    Notice,
    RoundApplied,
    SampleGenerated,
    Started,
    Stopped,
)

MAX_WAITING_EVENTS = 10_000  # for a dashboard that does not keep up
CLOSE_SECONDS = 30.0  # for a dashboard to finish

_NAMES = {
    Started: "start",
    Adopted: "adopt",
    RoundApplied: "round",
    Evaluated: "eval",
    SampleGenerated: "sample",
    DataRead: "data",
    Notice: "notice",
    Stopped: "stop",
}
_READERS: dict[str, TypeAdapter[Event]] = {name: TypeAdapter(kind) for kind, name in _NAMES.items()}


class MetricsWriters:
    """Passes each event to all outputs. Any thread may write, and never waits for a dashboard."""

    def __init__(self, outputs: list["MetricsFile | _DashboardThread"]) -> None:
        self._outputs = outputs

    def write(self, event: Event) -> None:
        for output in self._outputs:
            output.write(event)

    def close(self) -> None:
        for output in self._outputs:
            output.close()


def open_metrics(metrics: Path, settings: MachineSettings, spec: RunSpec) -> MetricsWriters:
    """Opens the file at `metrics`, and the dashboards that the settings ask for."""
    dashboards: list[_TensorBoard | _WeightsAndBiases] = []
    if settings.tensorboard:
        dashboards.append(_TensorBoard(metrics.with_name("tensorboard"), spec))
    if settings.wandb:
        try:
            dashboards.append(_WeightsAndBiases(settings.wandb, metrics.parent, settings.name, spec))
        except BadInput:
            raise
        except Exception as error:  # Its outage must not end a peer that comes back unattended.
            _warn(_WeightsAndBiases.name, error)
    return MetricsWriters([MetricsFile(metrics), *map(_DashboardThread, dashboards)])


# metrics.jsonl


class MetricsFile:
    """Appends whole lines, from any thread. A line that cannot be written is lost, with one warning."""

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
                    self._make_private()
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

    def _make_private(self) -> None:
        """Hides the file from the machine's other users, before an invitation is written to it."""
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
            SafeStream(sys.stderr).write(
                f"warning: cannot write {self._path}: {error.strerror}. Metrics are lost meanwhile\n"
            )


def _finite(value: object) -> object:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """All records of a metrics.jsonl. It skips torn lines, including one that is being written just now."""
    return _records(path.read_bytes() if path.exists() else b"")


def _records(data: bytes) -> list[dict[str, Any]]:
    records = []
    for line in data.splitlines():
        with suppress(ValueError):
            records.append(json.loads(line))
    return [record for record in records if isinstance(record, dict)]


class MetricsTail:
    """Follows a metrics.jsonl, like `tail -f`. The peer that writes it must be of this release."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = path.stat().st_size if path.exists() else 0

    def read(self) -> Iterator[Event]:
        """The events that were appended since the last call. It does not wait for more."""
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            file.seek(self._offset)
            whole_lines, newline, _ = file.read().rpartition(b"\n")
        self._offset += len(whole_lines + newline)
        for record in _records(whole_lines):
            with suppress(ValidationError):  # such as a loss that was not finite
                yield _READERS[record["event"]].validate_python(record)


# TensorBoard and Weights & Biases


def _scalars_of(event: RoundApplied | Evaluated) -> dict[str, float]:
    values: dict[str, float | None]
    if isinstance(event, Evaluated):
        values = {"loss/validation": event.val_loss}
    else:
        busy = event.train_seconds + event.sync_seconds
        values = {
            "loss/train": event.train_loss,
            "run/total_tokens": event.total_tokens,
            "run/members": len(event.members),
            "run/epochs": event.epochs,
            "peer/tokens": event.tokens,
            "peer/tokens_per_second": event.tokens / event.train_seconds if event.train_seconds else None,
            "peer/train_seconds": event.train_seconds,
            "peer/sync_seconds": event.sync_seconds,
            "peer/sync_share": event.sync_seconds / busy if busy else None,
            "peer/bytes_sent": event.bytes_sent,
            "peer/bytes_received": event.bytes_received,
        }
    return {name: value for name, value in values.items() if value is not None and math.isfinite(value)}


def _sample_of(event: SampleGenerated, spec: RunSpec) -> tuple[str, str]:
    """A sample's name, which is its prompt's place in eval.prompts, and its text."""
    name = f"samples/{spec.eval.prompts.index(event.prompt) + 1}"
    return name, plain(f"{event.prompt} -> {event.text}", keep_newlines=True)


def _missing(extra: str) -> BadInput:
    flag = option(f"--{extra}")
    return BadInput(f'{flag} needs that extra. In your clone of diloco-peer, run: pip install ".[{extra}]"')


class _TensorBoard:
    name = "TensorBoard"

    def __init__(self, folder: Path, spec: RunSpec) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise _missing("tensorboard") from None
        self._open = partial(SummaryWriter, str(folder), flush_secs=10)
        self._writer: Any = None
        self._spec, self._round = spec, -1

    def write(self, event: Event) -> None:
        if isinstance(event, Adopted | RoundApplied):
            # After a fork or a rollback, TensorBoard must hide the rounds that we logged beyond this one.
            if self._writer is None or event.round <= self._round:
                self.close()
                self._writer = self._open(purge_step=event.round + isinstance(event, Adopted))
            self._round = event.round
        if isinstance(event, RoundApplied | Evaluated):
            for name, value in _scalars_of(event).items():
                self._writer.add_scalar(name, value, event.round)
        elif isinstance(event, SampleGenerated):
            name, text = _sample_of(event, self._spec)
            # It is read as Markdown, in which an indented block stays text.
            self._writer.add_text(name, textwrap.indent(text, "    "), event.round)

    def close(self) -> None:
        if self._writer:
            self._writer.close()


class _WeightsAndBiases:
    name = "Weights & Biases"

    def __init__(self, project: str, folder: Path, peer_name: str | None, spec: RunSpec) -> None:
        try:
            wandb = importlib.import_module("wandb")
        except ImportError:
            raise _missing("wandb") from None
        # A folder called wandb in the working directory imports too.
        if not hasattr(wandb, "init"):
            raise _missing("wandb")
        config = to_wire(spec)
        config.get("data", {}).pop("urls", None)  # They may hold a token.
        try:
            self._run = wandb.init(
                project=project,
                group=f"{spec.name}-{run_id(spec)[:12]}",
                name=peer_name,
                dir=str(folder),
                config=config,
                # A script may have a run of its own, which we must neither write to nor finish.
                reinit="create_new",
                id=secrets.token_hex(4),  # else WANDB_RUN_ID would name that run again
                # Our output and command line hold addresses and invitations.
                settings=wandb.Settings(console="off", x_disable_meta=True, disable_git=True, quiet=True),
            )
        except (wandb.errors.UsageError, wandb.errors.AuthenticationError) as error:
            raise BadInput(
                f"Weights & Biases would not start: {str(error).rstrip('.')}. Check the project's name, "
                "and run `wandb login`, or set WANDB_MODE=offline"
            ) from None
        # Its own step counter cannot go back, as the round does after a late evaluation or a rollback.
        self._run.define_metric("*", step_metric="round")
        self._spec = spec

    def write(self, event: Event) -> None:
        if isinstance(event, RoundApplied | Evaluated):
            self._run.log({"round": event.round, **_scalars_of(event)})
        elif isinstance(event, SampleGenerated):
            name, text = _sample_of(event, self._spec)
            self._run.log({"round": event.round, name: text})

    def close(self) -> None:
        self._run.finish()


def _warn(dashboard: str, cause: object) -> None:
    why = plain(str(cause) or type(cause).__name__).rstrip(".")
    SafeStream(sys.stderr).write(f"warning: {dashboard} misses some metrics: {why}. See metrics.jsonl\n")


class _DashboardThread:
    """Writes to a dashboard on a thread of its own, so that it can neither hold up training nor end it."""

    def __init__(self, dashboard: _TensorBoard | _WeightsAndBiases) -> None:
        self._dashboard, self._warned = dashboard, False
        self._events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=dashboard.name, daemon=True)
        self._thread.start()

    def write(self, event: Event) -> None:
        if self._events.qsize() < MAX_WAITING_EVENTS:
            self._events.put(event)
        else:
            self._warn("it does not keep up")

    def close(self) -> None:
        self._events.put(None)
        self._thread.join(CLOSE_SECONDS)
        if self._thread.is_alive():
            self._warn("it did not finish in time")

    def _run(self) -> None:
        while event := self._events.get():
            try:
                self._dashboard.write(event)
            except Exception as error:  # These libraries raise whatever their disk or network does.
                self._warn(error)
        with suppress(Exception):
            self._dashboard.close()

    def _warn(self, cause: object) -> None:
        if not self._warned:
            self._warned = True
            _warn(self._dashboard.name, cause)
