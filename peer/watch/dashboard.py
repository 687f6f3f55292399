"""What the page shows just now. The network thread fills it in, and the web server's threads read it."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from peer.storage.history import Row
from peer.swarm.gate import REFUSALS, Refusal
from peer.watch.charts import charts_of
from peer.watch.overview import Overview, without_peers
from peer.watch.wording import duration, words_for

LOST_SECONDS = 5.0  # overdue, which leaves time to turn to another peer


@dataclass(frozen=True)
class _LastLook:
    run: Overview
    words: dict[str, Any]
    unanswered: dict[str, Any]  # those of the words that change once no peer answers
    seen_at: float
    next_in: float


class Dashboard:
    def __init__(self, run: Overview) -> None:
        self.saw(run, 0.0)
        self.refusal: Refusal | None = None  # why peers that are there do not answer us
        self._history: tuple[Sequence[Row], str] = (), ""

    def saw(self, run: Overview, next_in: float, branch_change: str = "") -> None:
        words, gone = asdict(words_for(run)), asdict(words_for(without_peers(run)))
        unanswered = {key: value for key, value in gone.items() if value != words[key]}
        words["branch_change"] = branch_change
        self._look = _LastLook(run, words, unanswered, time.monotonic(), next_in)

    def read(self, rows: Sequence[Row]) -> None:
        if rows is not self._history[0]:
            self._history = rows, str(time.monotonic_ns())

    @property
    def is_silent(self) -> bool:
        look = self._look
        return time.monotonic() - look.seen_at >= look.next_in + LOST_SECONDS

    def _why_lost(self, look: _LastLook) -> str | None:
        run = look.run
        if self.refusal:
            return f"The run refuses this page: {REFUSALS[self.refusal]}. This is how it was last seen."
        if run.doing == "finished":
            return None
        ending = (
            run.seconds_left is not None and run.seconds_left <= (run.round_seconds or 0) + 2 * look.next_in
        )
        return (
            f"Lost the swarm: no peer has answered for {duration(int(time.monotonic() - look.seen_at))}. "
            + "The run was about to end, so it may have finished. " * ending
            + "This is how it was last seen. Still looking."
        )

    def status(self) -> dict[str, Any]:
        """`unanswered` is for the page to put in place itself, should it lose us."""
        look, silent = self._look, self.is_silent
        return (
            look.words
            | (look.unanswered if silent else {})
            | {
                "unanswered": look.unanswered,
                "lost": self._why_lost(look) if silent else None,
                "progress": look.run.progress,
                "round": look.run.round,
                "history": self._history[1],
            }
        )

    def charts(self, first: int, last: int) -> dict[str, Any]:
        names = {each.peer_id: each.name for each in self._look.run.contributors}
        return charts_of(self._history[0], names, first, last)
