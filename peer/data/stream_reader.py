"""Reads one peer's share of a streamed corpus, in which a unit is a file or, if files are few, a part of one.

`DataLoader` calls `StreamReader` on the training thread. The reader chooses the units, and its `Prefetcher`
downloads and tokenizes them on a thread of its own, a bounded way ahead of training.

A unit may last for hours, so two peers must not begin the same one. Commits deal the members different units.
A newcomer has no deal yet: it enters a random unit at a random place, and leaves it once it is dealt.

Units are begun only inside `waiting` and `read`, never by the prefetch thread. A peer that trains on after
reporting `cursor` calls `reserve` first. So no unit is begun before the next deal that no commit would cover.
"""

import atexit
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import closing
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, ValidationError

from peer.data.corpus import own_start, stable_hash, unit_at
from peer.data.download import FileChanged, discard, keep_only
from peer.data.stream_corpus import WHOLE, FilePart, FilePosition, StreamCorpus
from peer.data.web import AccessDenied, HttpClient, Retrier
from peer.errors import BadInput
from peer.types import Count, Deal

# The read-ahead is an eighth of what was read so far, so that a short visit downloads little.
MIN_BATCHES_AHEAD = 4
MAX_TOKENS_AHEAD = 1 << 20
WAIT_SECONDS = 0.05
MAX_KEPT_FILES = 4
CLOSE_SECONDS = 2.0
MAX_SKIPS_COUNTED = 100_000  # records that were left out
_DOWNLOADING = "waiting: for data (downloading)"
_UNDEALT = "syncing: the next commit deals this peer more text"


class PrefetchTask(NamedTuple):
    """A unit to read, from this place on."""

    unit: int
    file: int
    part: FilePart
    place: FilePosition


class TokenChunk(NamedTuple):
    """Tokens of one unit, the first of which is at this place."""

    unit: int
    place: FilePosition
    tokens: NDArray[np.int64]


class _StreamPosition(BaseModel, extra="forbid"):
    """Saved in the peer's folder, so its fields keep their names."""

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
    """What it takes to undo the last read."""

    tokens_before: int
    place_before: tuple[int, int]
    units_left: list[int]
    chunks: list[TokenChunk]


class StreamReader:
    """Has the methods of `LocalReader`, with the same promises. All calls come from one thread."""

    def __init__(self, corpus: StreamCorpus, seed: int, peer_id: str, spool: Path) -> None:
        self._corpus, self._seed, self._spool = corpus, seed, spool
        self._own_start = own_start(peer_id, corpus.units)
        self._parts = corpus.source.parts
        order = f"{corpus.digest}/{corpus.source.tokenizer.digest}/{seed}"
        self._at = _StreamPosition(order=order, parts=self._parts)
        self._deal: Deal | None = None
        self._is_cursor_fixed = False
        self._renumbered = False  # If so, the first deal may count files, and says nothing of their parts.
        self._taken: list[tuple[int, bool]] = []
        self._last_read: _LastRead | None = None
        self._prefetcher = Prefetcher(corpus, spool, [], {})

    def deal(self, deal: Deal | None, key: str) -> None:
        """The dealt units that were begun are finished first. Later ones come from this deal.

        The undealt unit that is being read ends soon, but not at once. A peer that ran dry could miss this
        round, and then no commit would keep others from the unit that it begins.
        """
        self._deal, self._is_cursor_fixed, at = deal, False, self._at
        settled = at.whole, at.leaving and at.leaving[0]
        limits = {unit: 0 for unit in at.units if self._is_undealt(unit) and unit not in settled}
        if deal and limits:
            first, seq_len = at.units[0], self._corpus.seq_len
            if first in limits:
                limits[first] = min(at.tokens // 2, MAX_TOKENS_AHEAD) // seq_len * seq_len
                at.leaving = first, at.tokens + limits[first]
            at.units[1:] = [unit for unit in at.units[1:] if unit not in limits]
            self._last_read = None
            self._prefetcher.limit(limits)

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

    def reserve(self, n: int) -> None:
        """Units are too large to take in advance. So while n is above 0, we wait if ours run out."""
        self._is_cursor_fixed = n > 0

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
        """Why `read(n)` would block, or None, within 0.1 s. Raises Failure if waiting can't help."""
        needed, prefetcher = n * self._corpus.seq_len, self._prefetcher
        ahead = max(MIN_BATCHES_AHEAD * needed, min(self._at.tokens // 8, MAX_TOKENS_AHEAD))
        deadline = time.monotonic() + WAIT_SECONDS
        while True:
            is_dry = prefetcher.want(ahead)
            if is_dry and not (self._is_cursor_fixed and self._deal and not self._at.kept):
                prefetcher.add(self._task(self._begin_unit(), FilePosition()))
            elif is_dry and not prefetcher.has(needed, 0):
                return _UNDEALT
            if prefetcher.has(needed, deadline - time.monotonic()):
                return None
            if prefetcher.error:
                raise prefetcher.error
            if time.monotonic() >= deadline:
                return prefetcher.reason

    def read(self, n: int) -> NDArray[np.int64]:
        """The next n sequences, however long they take."""
        while self.waiting(n):
            pass
        at, seq_len = self._at, self._corpus.seq_len
        chunks = self._prefetcher.take(n * seq_len)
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
            to = _StreamPosition.model_validate(position)
        except ValidationError:
            return
        at, last = self._at, self._last_read
        if to.order != at.order or (at.units and (at.tokens, at.place) == (to.tokens, to.place)):
            return
        self._last_read = None
        if last and (last.tokens_before, last.place_before) == (to.tokens, to.place):
            # Units begun since then stay begun.
            at.tokens, at.place, at.units = to.tokens, to.place, last.units_left + at.units
            self._prefetcher.put_back(last.chunks)
            return
        if to.parts is None:
            self._renumber(to)
        to.cursor = max(to.cursor, at.cursor)
        self._prefetcher.close()
        limits = {to.leaving[0]: max(0, to.leaving[1] - to.tokens)} if to.leaving else {}
        self._at = to
        tasks = [self._task(unit, FilePosition(*to.place)) for unit in to.units[:1]]
        tasks += [self._task(unit, FilePosition()) for unit in to.units[1:]]
        self._prefetcher = Prefetcher(self._corpus, self._spool, tasks, limits)

    def _renumber(self, at: _StreamPosition) -> None:
        """Brings a position that numbers whole files to one that numbers their parts."""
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
        notes = self._prefetcher.notes
        return [notes.popleft() for _ in range(len(notes))]

    def close(self) -> None:
        """Returns promptly, whatever the network does."""
        self._prefetcher.close()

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

    def _task(self, unit: int, place: FilePosition) -> PrefetchTask:
        """A file's parts are numbered together, so that each peer downloads it once an epoch."""
        corpus, parts = self._corpus, self._parts
        file = unit_at(unit // parts, corpus.files, corpus.digest, self._seed)
        is_newcomers_first = unit == self._own_start and self._at.undealt
        skip = Fraction(stable_hash(unit) if is_newcomers_first else 0, 2**64)
        part = FilePart(unit_at(unit, parts, corpus.digest, self._seed), parts, skip)
        return PrefetchTask(unit, file, WHOLE if unit == self._at.whole else part, place)


class Prefetcher:
    """Turns the units that it is given into tokens, in order, on a thread that it starts.

    The public methods are for the training thread, and only `has` and `close` wait, each for a bounded time.
    The prefetch thread sets `reason` and `error` and appends to `notes`, which the other may read at any
    time.
    """

    def __init__(
        self, corpus: StreamCorpus, spool: Path, tasks: Sequence[PrefetchTask], limits: Mapping[int, int]
    ) -> None:
        self.reason = _DOWNLOADING
        self.error: Exception | None = None  # what ended the thread
        self.notes: deque[str] = deque()
        self._corpus, self._spool = corpus, spool
        self._retrier = Retrier(self._on_wait)
        self._empty_parts: set[tuple[int, int]] = set()  # files and their parts
        self._problems: dict[int, str] = {}  # the latest of each file
        self._skipped: set[int] = set()  # hashes of errors, since each part of a file meets the same records
        self._found = False  # whether the present unit has given any tokens
        self._changed = threading.Condition()  # guards the five below
        self._tasks = deque(tasks)  # The first is being read.
        self._chunks: deque[TokenChunk] = deque()
        self._tokens = 0
        self._wanted = 0
        self._limits = dict(limits)  # how many more tokens some units may add
        self._thread = threading.Thread(target=self._run, name="data-prefetch", daemon=True)
        self._thread.start()
        # A thread that is still inside pyarrow can hang or abort the interpreter's exit.
        atexit.register(self.close)

    def want(self, tokens: int) -> bool:
        """Sets how far to read ahead. Returns whether that takes another task."""
        with self._changed:
            self._wanted = tokens
            self._changed.notify_all()
            return not self._tasks and self._tokens < tokens

    def add(self, task: PrefetchTask) -> None:
        with self._changed:
            self._tasks.append(task)
            self._changed.notify_all()

    def limit(self, limits: Mapping[int, int]) -> None:
        """These units end after so many more tokens have been taken, however far they have been read."""
        with self._changed:
            self._limits |= limits
            chunks, self._chunks, self._tokens = self._chunks, deque(), 0
            for chunk in chunks:
                self._append(chunk)
            self._changed.notify_all()

    def has(self, tokens: int, seconds: float) -> bool:
        """Whether that many tokens are ready within `seconds`. It does not wait for an idle thread."""
        with self._changed:
            self._changed.wait_for(lambda: self._tokens >= tokens or not self._tasks or self.error, seconds)
            return self._tokens >= tokens

    def take(self, tokens: int) -> list[TokenChunk]:
        """Removes exactly that many tokens, which `has` must have promised."""
        taken = []
        with self._changed:
            self._tokens -= tokens
            while tokens:
                unit, place, values = self._chunks.popleft()
                if len(values) > tokens:
                    self._chunks.appendleft(TokenChunk(unit, place.plus(tokens), values[tokens:]))
                taken.append(TokenChunk(unit, place, values[:tokens]))
                tokens -= len(taken[-1].tokens)
            self._changed.notify_all()
        return taken

    def put_back(self, chunks: Sequence[TokenChunk]) -> None:
        with self._changed:
            self._chunks.extendleft(reversed(chunks))
            self._tokens += sum(len(chunk.tokens) for chunk in chunks)

    def close(self) -> None:
        atexit.unregister(self.close)
        with self._changed:
            self._retrier.cancelled.set()
            self._changed.notify_all()
        self._thread.join(CLOSE_SECONDS)

    def _run(self) -> None:
        source = self._corpus.source
        previous: list[int] = []  # A saved position may still lie in it.
        try:
            with closing(source.connect()) as client:
                while True:
                    with self._changed:
                        while not self._tasks:
                            self._wait()
                        task, files = self._tasks[0], [task.file for task in self._tasks]
                    keep_only(self._spool, [source.urls[file] for file in previous + files])
                    self._read_or_skip(task, client)
                    previous = [task.file]
                    with self._changed:
                        self._tasks.popleft()
                        self._changed.notify_all()
        except Exception as error:
            with self._changed:
                self.error = error
                self._changed.notify_all()

    def _read_or_skip(self, task: PrefetchTask, client: HttpClient) -> None:
        """A malformed file is skipped with a note. Only a corpus with no good file at all is an error."""
        url, problem = self._corpus.source.urls[task.file], ""
        # A unit that was entered in the middle may well be at its end.
        self._found = task.place != FilePosition() or task.part.skip > 0
        try:
            self._read(task, client)
        except AccessDenied:
            raise
        except BadInput as error:
            self._retrier.check()
            problem, changed = f" {error}", isinstance(error, FileChanged)
            if task.file not in self._problems:
                self.notes.append(f"Skipped the rest of a file. {error}")
            if changed or self._problems.get(task.file) != problem:
                discard(self._spool, url)  # The fault may be the disk's, unless it has come again.
            self._problems[task.file] = problem
            self._found |= changed
        if not self._found and task.unit not in self._limits:
            self._empty_parts.add((task.file, task.part.number))
        if len(self._empty_parts) == self._corpus.units:
            raise BadInput(f"Every file of the run's data is malformed or has no text to train on.{problem}")

    def _on_skip(self, error: BadInput) -> None:
        """Tells the user of the 1st record that is left out, the 10th, the 100th and so on."""
        if hash(str(error)) not in self._skipped and len(self._skipped) < MAX_SKIPS_COUNTED:
            self._skipped.add(hash(str(error)))
            if str(count := len(self._skipped)).rstrip("0") == "1":
                self.notes.append(f"Left out a record that cannot be trained on ({count:,} so far). {error}")

    def _read(self, task: PrefetchTask, client: HttpClient) -> None:
        start = self._corpus.start(task.file, task.part) if task.place == FilePosition() else task.place
        if start is None or self._limits.get(task.unit) == 0:
            return
        source = self._corpus.source
        pieces = source.pieces(task.file, start, client, self._spool, self._retrier, task.part, self._on_skip)
        with closing(pieces):
            for place, tokens in pieces:
                self._found, self.reason = True, _DOWNLOADING
                with self._changed:
                    self._append(TokenChunk(task.unit, place, tokens))
                    self._changed.notify_all()
                    while self._tokens >= self._wanted:
                        self._wait()
                    if self._limits.get(task.unit) == 0:
                        return

    def _append(self, chunk: TokenChunk) -> None:
        tokens = chunk.tokens[: self._limits.get(chunk.unit)]
        if chunk.unit in self._limits:
            self._limits[chunk.unit] -= len(tokens)
        if len(tokens):
            self._chunks.append(chunk._replace(tokens=tokens))
            self._tokens += len(tokens)

    def _wait(self) -> None:
        self._retrier.check()
        self._changed.wait()

    def _on_wait(self, reason: str) -> None:
        self.reason = reason
