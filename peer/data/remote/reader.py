"""Reads one peer's share of a remote corpus, in which a unit is a whole file.

Units are begun only inside `waiting` and `read`, never by the thread that reads ahead. So none is begun
between reporting `cursor` and the next deal, when no commit would cover it.
"""

import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from peer.data.order import own_start, unit_at
from peer.data.remote.corpus import RemoteCorpus
from peer.data.remote.read_ahead import Chunk, ReadAhead, Task
from peer.data.remote.source import Place
from peer.types import Count, Deal

# The read-ahead is an eighth of what was read so far, so that a short visit downloads little.
MIN_BATCHES_AHEAD = 4
MAX_TOKENS_AHEAD = 1 << 20
WAIT_SECONDS = 0.05
MAX_KEPT_UNITS = 4


class _Position(BaseModel, extra="forbid"):
    order: str  # what the numbers below refer to
    cursor: Count = 0
    undealt: Count = 0  # units ever begun under no deal
    tokens: Count = 0  # ever read
    kept: list[Count] = []  # dealt to us, passed by the cursor, and not yet begun
    units: list[Count] = []  # begun and not yet left behind, in order
    place: tuple[Count, Count] = (0, 0)  # of the next token, in the first of those


class _LastRead(NamedTuple):
    tokens_before: int
    place_before: tuple[int, int]
    units_left: list[int]
    chunks: list[Chunk]


class StreamReader:
    def __init__(self, corpus: RemoteCorpus, seed: int, peer_id: str, spool: Path) -> None:
        self._corpus, self._seed, self._spool = corpus, seed, spool
        self._own_start = own_start(peer_id, corpus.files)
        self._at = _Position(order=f"{corpus.digest}/{corpus.source.tokenizer.digest}/{seed}")
        self._deal: Deal | None = None
        self._taken: list[tuple[int, bool]] = []
        self._last_read: _LastRead | None = None
        self._ahead = ReadAhead(corpus, spool, [])

    def deal(self, deal: Deal | None, key: str) -> None:
        """The units that were begun are finished first. Later ones come from this deal."""
        self._deal = deal

    def keep_passed(self, cursor: int) -> None:
        """Call with the cursor of the very next commit, before its deal.

        Members finish their files in different rounds, and each then moves the cursor past the others'
        units. Those stay theirs. Without this, most files would be skipped.
        """
        if deal := self._deal:
            passed = range(self._next_dealt(deal), cursor, deal.stride)
            self._at.kept = [*self._at.kept, *passed[:MAX_KEPT_UNITS]][:MAX_KEPT_UNITS]

    def _next_dealt(self, deal: Deal) -> int:
        """The first of our share that is past all that we have begun."""
        return max(deal.first, self._at.cursor + (deal.first - self._at.cursor) % deal.stride)

    @property
    def cursor(self) -> int:
        """One past the furthest dealt unit ever begun: the round that began it may not have counted us."""
        return self._at.cursor

    @property
    def epochs(self) -> float:
        """How often the run has been through the corpus, going by the dealt file that we are reading."""
        at = self._at
        if not at.units or 0 <= at.units[0] - self._own_start < at.undealt:
            return 0.0
        return at.units[0] / self._corpus.files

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
        self._ahead.close()
        to.cursor = max(to.cursor, at.cursor)
        tasks = [self._task(unit, Place() if i else Place(*to.place)) for i, unit in enumerate(to.units)]
        self._at, self._ahead = to, ReadAhead(self._corpus, self._spool, tasks)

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
        return Task(unit, unit_at(unit, self._corpus.files, self._corpus.digest, self._seed), place)
