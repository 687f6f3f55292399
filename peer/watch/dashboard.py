"""What the page shows just now. The network thread fills it in, and the web server's threads read it."""

import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from peer.storage.history import Row
from peer.watch.charts import charts_of
from peer.watch.overview import Overview
from peer.watch.wording import duration, words_for

LOST_SECONDS = 5.0  # overdue, which leaves time to turn to another peer


class Dashboard:
    def __init__(self, run: Overview) -> None:
        self.saw(run, 0.0)
        self._history: tuple[Sequence[Row], str] = (), ""

    def saw(self, run: Overview, next_in: float) -> None:
        self._sight = run, asdict(words_for(run)), time.monotonic(), next_in

    def read(self, rows: Sequence[Row]) -> None:
        if rows is not self._history[0]:
            self._history = rows, str(time.monotonic_ns())

    @property
    def lost(self) -> str | None:
        run, _, seen_at, next_in = self._sight
        if (silence := time.monotonic() - seen_at) < next_in + LOST_SECONDS:
            return None
        if run.doing == "finished":
            return "The run is finished, and its peers have left. This is how it was last seen."
        ending = run.seconds_left is not None and run.seconds_left <= (run.round_seconds or 0) + 2 * next_in
        return (
            f"Lost the swarm: no peer has answered for {duration(int(silence))}. "
            + "The run was about to end, so it has probably finished. " * ending
            + "This is how it was last seen. Still looking."
        )

    def status(self) -> dict[str, Any]:
        run, words, _, _ = self._sight
        return words | {
            "lost": self.lost,
            "progress": run.progress,
            "round": run.round,
            "history": self._history[1],
        }

    def charts(self, first: int, last: int) -> dict[str, Any]:
        names = {each.peer_id: each.name for each in self._sight[0].contributors}
        return charts_of(self._history[0], names, first, last)
