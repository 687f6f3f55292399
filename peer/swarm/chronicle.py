"""Turns commits, this peer's events and the others' measures into the rows of the history."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median_high
from typing import Annotated, NamedTuple

from pydantic import Field

from peer.protocol.commit import MAX_PEERS, Amount, Head
from peer.report.text import plain
from peer.storage.history import MAX_FIGURE, Figures, History, Row
from peer.storage.snapshot import Snapshot, short_id
from peer.storage.tally import Tally
from peer.types import Adopted, Count, Digest, Evaluated, Event, RoundApplied, ShortId, Wrote

KEPT_MEASURES = 128  # of each peer, since they may come before or after the commit
KEPT_MARKS = 32
MAX_SAMPLES = 16
MAX_PROMPT, MAX_TEXT = 256, 1024


class Measure(NamedTuple):
    """What one peer says of one round. It is sent again once that round's weights are evaluated."""

    round: Count
    commit: ShortId
    tokens: Amount
    figures: Figures


class Mark(NamedTuple):
    """A head, in brief."""

    round: Count
    commit: ShortId
    state: Digest

    @classmethod
    def of(cls, head: Head) -> "Mark":
        return cls(head.round, short_id(head.commit), head.state)


@dataclass(frozen=True)
class Sample:
    round: Count
    prompt: Annotated[str, Field(max_length=MAX_PROMPT)]
    text: Annotated[str, Field(max_length=MAX_TEXT)]


Samples = Annotated[tuple[Sample, ...], Field(max_length=MAX_SAMPLES)]


class Chronicle:
    def __init__(self, me: str, history: History) -> None:
        self.history = history
        self.head: Head | None = None
        self.tally = Tally()
        self.marks: deque[Mark] = deque(maxlen=KEPT_MARKS)  # the newest heads of this branch
        self.lineage: tuple[str, ...] = ()
        self.measures: dict[str, dict[str, Measure]] = {}  # by peer and commit, the newest last
        self.samples: tuple[Sample, ...] = ()
        self._me = me
        self._own: Measure | None = None  # at the head that the training thread has got to
        self._own_at: float | None = None

    def moved(self, snapshot: Snapshot) -> None:
        before, head, plan = self.head, snapshot.head, snapshot.commit.plan
        self.head, self.tally, self.lineage = head, snapshot.tally, snapshot.lineage
        if before is None or before.commit != head.parent:
            self.history.keep_only(head.round, self.lineage)
            self.marks.clear()
            if before and short_id(before.commit) not in self.lineage:
                self.samples = ()
        self.marks.append(Mark.of(head))
        members = plan.senders if head.round else ()
        tokens = sum(member.tokens for member in plan.members)
        self.history.merge([Row(head.round, short_id(head.commit), tokens, tuple(sorted(members)))])
        self._sum_up(head.round)

    def take_over(self, rows: Sequence[Row]) -> None:
        """From a peer on our branch, which may have left it meanwhile."""
        assert self.head is not None
        ours, newest = set(self.lineage), self.head.round
        forgotten = newest - len(self.lineage)
        self.history.merge(
            [row for row in rows if row.round <= forgotten or (row.commit in ours and row.round <= newest)]
        )

    def note(self, event: Event, now: float) -> bool:
        """Takes one of our own events, and returns whether the others should hear of it."""
        own = self._own
        if isinstance(event, Adopted):
            self._own, self._own_at = Measure(event.round, short_id(event.commit), 0, Figures()), None
        elif isinstance(event, RoundApplied):
            # The wait before our first round, for peers or for a download, is no part of it.
            seconds = event.train_seconds + event.sync_seconds if self._own_at is None else now - self._own_at
            measured = seconds, event.train_seconds, event.sync_seconds, event.train_loss, None, event.epochs
            figures = Figures(*map(_figure, measured)) if event.tokens else Figures()
            self._own, self._own_at = Measure(event.round, short_id(event.commit), event.tokens, figures), now
            if event.tokens:
                self.heard(self._me, self._own)
                return True
        elif isinstance(event, Evaluated) and own and own.round == event.round:
            self.heard(self._me, own._replace(figures=own.figures._replace(val_loss=_figure(event.val_loss))))
            return True
        elif isinstance(event, Wrote):
            prompt, text = (plain(each, keep_newlines=True) for each in (event.prompt, event.text))
            earlier = (sample for sample in self.samples if sample.round == event.round)
            new = Sample(event.round, prompt[:MAX_PROMPT], text[:MAX_TEXT])
            self.samples = tuple(dict.fromkeys([*earlier, new]))[:MAX_SAMPLES]
            return True
        return False

    def heard(self, peer: str, measure: Measure) -> None:
        theirs = self.measures[peer] = self.measures.pop(peer, {})
        theirs.pop(measure.commit, None)
        theirs[measure.commit] = measure
        if len(theirs) > KEPT_MEASURES:
            del theirs[next(iter(theirs))]
        if len(self.measures) > 2 * MAX_PEERS:
            del self.measures[next(iter(self.measures))]
        self._sum_up(measure.round)

    def heard_samples(self, samples: tuple[Sample, ...]) -> None:
        ours = self.samples[0].round if self.samples else -1
        # The sender may have the next commit just before we do.
        if samples and self.head and ours <= samples[0].round <= self.head.round + 1:
            self.samples = samples if samples[0].round > ours else max(self.samples, samples, key=len)

    def newest_work(self, peer: str) -> Measure | None:
        return next((each for each in reversed(self.measures.get(peer, {}).values()) if each.tokens), None)

    def _sum_up(self, round: int) -> None:
        if (row := self.history.get(round)) is None:
            return
        said = {peer: theirs[row.commit] for peer, theirs in self.measures.items() if row.commit in theirs}
        work = [said[peer] for peer in row.members if peer in said and said[peer].tokens]

        def given(name: str, measures: Sequence[Measure] = work) -> list[float]:
            return [value for each in measures if (value := getattr(each.figures, name)) is not None]

        def mean(values: list[float], weights: list[int] | None = None) -> float | None:
            return _figure(fmean(values, weights)) if values else None

        figures = Figures(
            # A peer that came in the middle of the round saw only a part of it.
            seconds=median_high(seconds) if (seconds := given("seconds")) else None,
            train_seconds=mean(given("train_seconds")),
            sync_seconds=mean(given("sync_seconds")),
            train_loss=mean(
                given("train_loss"), [m.tokens for m in work if m.figures.train_loss is not None]
            ),
            val_loss=mean(given("val_loss", list(said.values()))),
            epochs=min(given("epochs"), default=None),
        )
        self.history.merge([row._replace(reports=len(work), figures=figures)])


def _figure(value: float | None) -> float | None:
    """Six digits keep messages short."""
    if value is None or not math.isfinite(value):
        return None
    return float(f"{min(max(value, 0.0), MAX_FIGURE):.6g}")
