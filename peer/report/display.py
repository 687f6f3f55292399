"""Shows a run as it goes: a live progress bar on a terminal, and plain lines anywhere else."""

import sys
import time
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
from peer.report.lines import count_peers, describe, out_of
from peer.report.output import Output
from peer.report.text import plain
from peer.types import Event

# The one value of `doing` that is not a wait.
TRAINING = "training"

_LONG_WAIT_SECONDS = 5.0


class Display:
    """Plain lines, for a pipe or a log file. Any thread may show and say."""

    def __init__(self, rounds: int, output: Output) -> None:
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
        if line := describe(event, self.rounds):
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
        """`round` counts the commits so far, and `fraction` is of the round after them.

        `spent` is the part of data.max_epochs that is used up, in a run that has such a limit.
        """
        now = time.monotonic()
        wait = round, doing.partition(" (")[0]  # A detail in brackets, such as progress, makes no new wait.
        if wait != self._wait:
            self._wait = wait
            self._tell_at = None if doing == TRAINING else now + _LONG_WAIT_SECONDS
        elif self._tell_at is not None and now > self._tell_at:
            self._tell_at = None
            self.say(plain(doing))

    def prepare(self, label: str, done: int, total: int) -> None:
        """The progress of work that comes before training."""
        if (now := time.monotonic()) >= self._prepare_at:
            self._prepare_at = now + _LONG_WAIT_SECONDS
            self.say(f"{label}: {done / max(total, 1):.0%} of {decimal(total)}")

    def _write(self, text: str) -> None:
        self._output.write(text)


@dataclass(frozen=True)
class _Progress:
    round: int
    fraction: float
    peers: int
    loss: float | None
    doing: str
    spent: float | None


class _TerminalDisplay(Display):
    """The same lines, above a bar. Rich's thread draws it, so an update only stores its values."""

    def __init__(self, rounds: int, output: Output, console: Console) -> None:
        super().__init__(rounds, output)
        self._progress: _Progress | None = None
        self._preparing: tuple[str, int, int] | None = None
        self._live = Live(
            console=console,
            get_renderable=self._render,
            refresh_per_second=5,
            transient=True,
            redirect_stderr=Output(sys.stderr).isatty(),  # else it goes to a file, and must stay there
        )

    def __enter__(self) -> Self:
        self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._live.stop()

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
        self._progress = _Progress(round, fraction, peers, loss, doing, spent)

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
            label += out_of(self.rounds)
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
    """A line from before or after the display."""
    Display(0, Output(sys.stdout)).say(text)


def open_display(rounds: int) -> Display:
    output = Output(sys.stdout)
    console = Console(file=cast(TextIO, output))
    if output.isatty() and console.is_interactive:
        return _TerminalDisplay(rounds, output, console)
    return Display(rounds, output)
