"""Reads one peer's share of a remote corpus, in which a unit is a file or, if files are few, a part of one.

A unit may last for hours, so two peers must not begin the same one. Commits deal the members different
units. A newcomer has no deal yet: it enters a random unit at a random place, and leaves it once it is dealt.

Units are begun only inside `waiting` and `read`, never by the thread that reads ahead. So none is begun
between reporting `cursor` and the next deal, when no commit would cover it.
"""

import time
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, ValidationError

from peer.data.order import own_start, stable_hash, unit_at
from peer.data.remote.corpus import RemoteCorpus
from peer.data.remote.read_ahead import Chunk, ReadAhead, Task
from peer.data.remote.source import WHOLE, Part, Place
from peer.types import Count, Deal

# The read-ahead is an eighth of what was read so far, so that a short visit downloads little.
MIN_BATCHES_AHEAD = 4
MAX_TOKENS_AHEAD = 1 << 20
WAIT_SECONDS = 0.05
MAX_KEPT_FILES = 4


class _Position(BaseModel, extra="forbid"):
    order: str  # what the numbers below refer to
    cursor: Count = 0
    undealt: Count = 0  # units ever begun under no deal
    tokens: Count = 0  # ever read
    kept: list[Count] = []  # dealt to us, passed by the cursor, and not yet begun
    units: list[Count] = []  # begun and not yet left behind, in order
    place: tuple[Count, Count] = (0, 0)  # of the next token, in the first of those
    # An undealt unit, and the count of `tokens` at which it is left.
    leaving: tuple[Count, Count] | None = Field(default=None, exclude_if=lambda value: value is None)
    # Units in a file. A position without it numbers whole files, and the one that it is in stays `whole`.
    parts: Count | None = Field(default=None, exclude_if=lambda value: value is None)
    whole: Count | None = Field(default=None, exclude_if=lambda value: value is None)


class _LastRead(NamedTuple):
    tokens_before: int
    place_before: tuple[int, int]
    units_left: list[int]
    chunks: list[Chunk]


class StreamReader:
    def __init__(self, corpus: RemoteCorpus, seed: int, peer_id: str, spool: Path) -> None:
        self._corpus, self._seed, self._spool = corpus, seed, spool
        self._own_start = own_start(peer_id, corpus.units)
        self._parts = corpus.source.parts
        self._at = _Position(
            order=f"{corpus.digest}/{corpus.source.tokenizer.digest}/{seed}", parts=self._parts
        )
        self._deal: Deal | None = None
        self._renumbered = False  # If so, the first deal may count files, and says nothing of their parts.
        self._taken: list[tuple[int, bool]] = []
        self._last_read: _LastRead | None = None
        self._ahead = ReadAhead(corpus, spool, [], {})

    def deal(self, deal: Deal | None, key: str) -> None:
        """The dealt units that were begun are finished first. Later ones come from this deal.

        The undealt unit that is being read ends soon, but not at once. A peer that ran dry could miss this
        round, and then no commit would keep others from the unit that it begins.
        """
        self._deal, at = deal, self._at
        settled = at.whole, at.leaving and at.leaving[0]
        limits = {unit: 0 for unit in at.units if self._is_undealt(unit) and unit not in settled}
        if deal and limits:
            first, seq_len = at.units[0], self._corpus.seq_len
            if first in limits:
                limits[first] = min(at.tokens // 2, MAX_TOKENS_AHEAD) // seq_len * seq_len
                at.leaving = first, at.tokens + limits[first]
            at.units[1:] = [unit for unit in at.units[1:] if unit not in limits]
            self._last_read = None
            self._ahead.limit(limits)

    def keep_passed(self, cursor: int) -> None:
        """Call with the cursor of the very next commit, before its deal.

        Members finish their units in different rounds, and each then moves the cursor past the others'
        units. Those stay theirs. Without this, most units would be skipped.
        """
        renumbered, self._renumbered = self._renumbered, False
        if (deal := self._deal) and not renumbered:
            passed = range(self._next_dealt(deal), cursor, deal.stride)
            room = max(0, MAX_KEPT_FILES * self._parts - len(self._at.kept))
            self._at.kept += passed[:room]

    def _is_undealt(self, unit: int) -> bool:
        return 0 <= unit - self._own_start < self._at.undealt

    def _next_dealt(self, deal: Deal) -> int:
        """The first of our share that is past all that we have begun."""
        return max(deal.first, self._at.cursor + (deal.first - self._at.cursor) % deal.stride)

    @property
    def cursor(self) -> int:
        """One past the furthest dealt unit ever begun: the round that began it may not have counted us."""
        return self._at.cursor

    @property
    def epochs(self) -> float:
        """How often the run has been through the corpus, going by the dealt unit that we are reading."""
        at = self._at
        if not at.units or self._is_undealt(at.units[0]):
            return 0.0
        return at.units[0] / self._corpus.units

    def waiting(self, n: int) -> str | None:
        needed, thread = n * self._corpus.seq_len, self._ahead
        ahead = max(MIN_BATCHES_AHEAD * needed, min(self._at.tokens // 8, MAX_TOKENS_AHEAD))
        deadline = time.monotonic() + WAIT_SECONDS
        while True:
            if thread.want(ahead):
                thread.add(self._task(self._begin_unit(), Place()))
            if thread.has(needed, deadline - time.monotonic()):
                return None
            if thread.error:
                raise thread.error
            if time.monotonic() >= deadline:
                return thread.reason

    def read(self, n: int) -> NDArray[np.int64]:
        """The next n sequences, however long they take."""
        while self.waiting(n):
            pass
        at, seq_len = self._at, self._corpus.seq_len
        chunks = self._ahead.take(n * seq_len)
        last = chunks[-1]
        left = at.units.index(last.unit)
        self._last_read = _LastRead(at.tokens, at.place, at.units[:left], chunks)
        at.tokens += n * seq_len
        at.units, at.place = at.units[left:], (last.place.piece, last.place.offset + len(last.tokens))
        sequences = np.concatenate([chunk.tokens for chunk in chunks]).reshape(n, seq_len)
        return self._corpus.source.tokenizer.with_start(sequences)

    def position(self) -> dict[str, Any]:
        return self._at.model_dump(mode="json")

    def restore(self, position: object) -> None:
        """Undoing the last read costs nothing. Any other position means decoding its file up to there."""
        try:
            to = _Position.model_validate(position)
        except ValidationError:
            return
        at, last = self._at, self._last_read
        if to.order != at.order or (at.units and (at.tokens, at.place) == (to.tokens, to.place)):
            return
        self._last_read = None
        if last and (last.tokens_before, last.place_before) == (to.tokens, to.place):
            # Units begun since then stay begun.
            at.tokens, at.place, at.units = to.tokens, to.place, last.units_left + at.units
            self._ahead.put_back(last.chunks)
            return
        if to.parts is None:
            self._divide(to)
        to.cursor = max(to.cursor, at.cursor)
        self._ahead.close()
        limits = {to.leaving[0]: max(0, to.leaving[1] - to.tokens)} if to.leaving else {}
        self._at = to
        tasks = [self._task(unit, Place() if i else Place(*to.place)) for i, unit in enumerate(to.units)]
        self._ahead = ReadAhead(self._corpus, self._spool, tasks, limits)

    def _divide(self, at: _Position) -> None:
        """Renumber a position from files to their parts."""
        parts = at.parts = self._parts
        self._renumbered = parts > 1
        at.cursor, at.undealt = at.cursor * parts, at.undealt * parts
        unread = [file for file in at.units[1:] if file * parts < at.cursor] + at.kept
        at.kept = [file * parts + part for file in unread for part in range(parts)]
        at.units = [file * parts for file in at.units[:1]]
        at.whole = next(iter(at.units), None)

    def taken(self) -> list[tuple[int, bool]]:
        taken, self._taken = self._taken, []
        return taken

    def pop_notes(self) -> list[str]:
        notes = self._ahead.notes
        return [notes.popleft() for _ in range(len(notes))]

    def close(self) -> None:
        self._ahead.close()

    def _begin_unit(self) -> int:
        at, deal = self._at, self._deal
        dealt = bool(at.kept or deal)
        if at.kept:
            unit = at.kept.pop(0)
        elif deal:
            unit = self._next_dealt(deal)
            at.cursor = unit + 1
        else:
            unit = self._own_start + at.undealt
            at.undealt += 1
        at.units.append(unit)
        self._taken.append((unit, dealt))
        return unit

    def _task(self, unit: int, place: Place) -> Task:
        """A file's parts are numbered together, so that each peer downloads it once an epoch."""
        corpus, parts = self._corpus, self._parts
        file = unit_at(unit // parts, corpus.files, corpus.digest, self._seed)
        skip = (
            Fraction(stable_hash(unit), 2**64)
            if unit == self._own_start and self._at.undealt
            else Fraction(0)
        )
        part = Part(unit_at(unit, parts, corpus.digest, self._seed), parts, skip)
        return Task(unit, file, WHOLE if unit == self._at.whole else part, place)
