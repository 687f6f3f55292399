"""Shows a run as it goes: a live progress bar on a terminal, and plain lines anywhere else.

`open_display` picks between the two. The runtime then `show`s each event as a lasting line, from any thread,
and `update`s the progress from the training thread. Two things must hold for all that a command prints. Text
from peers, files and models goes through `plain`, so that it cannot control the terminal. And it is written
through `SafeStream`, so that losing the reader, such as a closed pipe, does not end training.
"""

import errno
import os
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Self, TextIO, cast

from rich.console import Console, Group, RenderableType
from rich.filesize import decimal
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.segment import Segment, Segments
from rich.table import Column, Table
from rich.text import Text

from peer.config.spec import ENDLESS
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
    replace_controls,
)

TRAINING = "training"  # the one value of `doing` that is not a wait
_LONG_WAIT_SECONDS = 5.0  # Without a terminal, only waits that last longer get a line.

_ADOPTED = {
    "found": "founded the run",
    "resume": "resumed",
    "join": "joined",
    "behind": "caught up",
    "fork": "changed to the winning branch",
    "rollback": "followed the owner's rollback, and is",
    "repair": "repaired the shared state",
}


def plain(text: str, *, keep_newlines: bool = False) -> str:
    """Spells out, as in `\\x1b`, every character that a terminal would obey instead of showing."""
    kept = "\t\n" if keep_newlines else "\t"
    return replace_controls(text, lambda each: each if each in kept else ascii(each)[1:-1])


class SafeStream:
    """Standard output or error that never raises. Any thread may write, and every write is flushed.

    It has as much of a text file's interface as rich needs.
    """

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


@dataclass(frozen=True)
class _Progress:
    """The arguments of the latest `Display.update`."""

    round: int
    fraction: float
    peers: int
    loss: float | None
    doing: str
    spent: float | None


class Display:
    """Plain lines, for a pipe or a log file.

    Any thread may call `show` and `say`. One thread at a time calls `update` and `prepare`, which are cheap.
    """

    def __init__(self, rounds: int, output: SafeStream) -> None:
        self.rounds = rounds
        self._output = output
        self._wait: tuple[int, str] | None = None
        self._tell_at: float | None = None
        self._prepare_at = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def show(self, event: Event) -> None:
        if line := _describe(event, self.rounds):
            self.say(line)

    def say(self, text: str) -> None:
        """Prints a lasting line, never wrapped or styled, so that it can be copied and pasted."""
        self._write(plain(text, keep_newlines=True) + "\n")

    def update(
        self,
        *,
        round: int,
        fraction: float,
        peers: int,
        loss: float | None,
        doing: str,
        spent: float | None = None,
    ) -> None:
        """Reports progress. `round` rounds are complete, and so is `fraction` of the next one.

        `doing` is TRAINING or the reason for a wait. `spent` is the part of data.max_epochs that is used up,
        in a run that has such a limit.
        """
        self._show_progress(_Progress(round, fraction, peers, loss, doing, spent))

    def _show_progress(self, progress: _Progress) -> None:
        """Says once what we are waiting for, if the wait is a long one."""
        now, doing = time.monotonic(), progress.doing
        wait = progress.round, doing.partition(" (")[0]  # A change within brackets makes no new wait.
        if wait != self._wait:
            self._wait = wait
            self._tell_at = None if doing == TRAINING else now + _LONG_WAIT_SECONDS
        elif self._tell_at is not None and now > self._tell_at:
            self._tell_at = None
            self.say(plain(doing))

    def prepare(self, label: str, done: int, total: int) -> None:
        """Reports the progress, in bytes, of work that comes before training, such as tokenizing."""
        if (now := time.monotonic()) >= self._prepare_at:
            self._prepare_at = now + _LONG_WAIT_SECONDS
            self.say(f"{label}: {done / max(total, 1):.0%} of {decimal(total)}")

    def _write(self, text: str) -> None:
        self._output.write(text)


class _TerminalDisplay(Display):
    """The same lines, above a bar. Rich's thread draws it, so an update only stores its values."""

    def __init__(self, rounds: int, output: SafeStream, console: Console) -> None:
        super().__init__(rounds, output)
        self._progress: _Progress | None = None
        self._preparing: tuple[str, int, int] | None = None
        self._live = Live(
            console=console,
            get_renderable=self._render,
            refresh_per_second=5,
            transient=True,
            redirect_stderr=SafeStream(sys.stderr).isatty(),  # else it goes to a file, and must stay there
        )

    def __enter__(self) -> Self:
        self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._live.stop()

    def _show_progress(self, progress: _Progress) -> None:
        self._progress = progress

    def prepare(self, label: str, done: int, total: int) -> None:
        self._preparing = (label, done, total) if done < total else None

    def _write(self, text: str) -> None:
        self._live.console.print(Segments([Segment(text)]), crop=False)

    def _render(self) -> RenderableType:
        now = self._progress
        if now is None:
            if (preparing := self._preparing) is None:
                return Text()
            label, count, total = preparing
            return _bar(plain(label), count / total, f"{count / total:.0%} of {decimal(total)}")
        done = min((now.round + min(max(now.fraction, 0.0), 1.0)) / self.rounds, 1.0)
        label = f"round {min(now.round + 1, self.rounds)}"
        if now.spent is None:
            label += _out_of(self.rounds)
        else:
            done = max(done, min(now.spent, 1.0))
        endless = self.rounds >= ENDLESS and now.spent is None
        figures = f"{int(100 * done):3}%  " * (not endless) + count_peers(now.peers)
        if now.loss is not None:
            figures += f"  loss {now.loss:.3f}"
        # With no end, the bar is that of the round.
        bar = _bar(label, now.fraction if endless else done, figures)
        return Group(bar, Text(plain(now.doing), style="dim"))


def _bar(label: str, done: float, figures: str) -> Table:
    row = Table.grid(Column(no_wrap=True), Column(ratio=1), Column(no_wrap=True), padding=(0, 1), expand=True)
    row.add_row(Text(label, style="bold"), ProgressBar(total=1.0, completed=done), Text(figures))
    return row


def say(text: str) -> None:
    """Prints a line on standard output, before a display is opened or after it has closed."""
    Display(0, SafeStream(sys.stdout)).say(text)


def open_display(rounds: int) -> Display:
    """The display that suits standard output. Use it as a context manager."""
    output = SafeStream(sys.stdout)
    console = Console(file=cast(TextIO, output))
    if output.isatty() and console.is_interactive:
        return _TerminalDisplay(rounds, output, console)
    return Display(rounds, output)


# The wording of events


def _describe(event: Event, rounds: int) -> str | None:
    """The line that tells a person about an event, if it deserves one."""
    match event:
        case Started() | DataRead():
            return None
        case Adopted():
            return plain(f"{_ADOPTED[event.reason]} at round {event.round} (run id {event.run_id[:12]})")
        case RoundApplied() if event.merged:
            return merge_line(event)
        case RoundApplied():
            loss = "no step taken here" if event.train_loss is None else f"loss {event.train_loss:.3f}"
            place = _out_of(rounds) if event.epochs is None else f", epoch {event.epochs:.2f}"
            return (
                f"round {event.round}{place}: {count_peers(len(event.members))}, {loss}, "
                f"{event.total_tokens:,} tokens, train {event.train_seconds:.1f} s, "
                f"sync {event.sync_seconds:.1f} s"
            )
        case Evaluated():
            caveat = "" if event.held_out else " (on text that is trained on)"
            error = "" if event.val_error is None else f" +- {event.val_error:.3f}"
            return f"validation loss {event.val_loss:.3f}{error} at round {event.round}{caveat}"
        case SampleGenerated():
            # On one line, so that a model's words can't pass for ours.
            return plain(f"sample at round {event.round}: {event.prompt} -> {event.text}")
        case Notice():
            return f"note: {plain(event.message)}"
        case Stopped():
            return f"stopped: {plain(event.reason)}"


def _out_of(rounds: int) -> str:
    return f"/{rounds}" if rounds < ENDLESS else ""


def count_peers(peers: int) -> str:
    return "1 peer" if peers == 1 else f"{peers} peers"


def merge_line(event: RoundApplied) -> str:
    return (
        f"round {event.round}: merged what {count_peers(len(event.members))} had trained on another branch. "
        f"The run now has {event.total_tokens:,} tokens"
    )
