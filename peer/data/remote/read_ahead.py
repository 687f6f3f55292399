"""The thread that turns the units it is given into tokens, a bounded way ahead of training."""

import atexit
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from peer.data.remote.corpus import RemoteCorpus
from peer.data.remote.download import Changed
from peer.data.remote.patience import Patience
from peer.data.remote.source import Part, Place
from peer.data.remote.spool import discard, keep_only
from peer.data.remote.web import Refused, Web
from peer.errors import BadInput

CLOSE_SECONDS = 2.0
MAX_COUNTED = 100_000  # records that were left out
_DOWNLOADING = "waiting: for data (downloading)"


class Task(NamedTuple):
    unit: int
    file: int
    part: Part
    place: Place


class Chunk(NamedTuple):
    unit: int
    place: Place
    tokens: NDArray[np.int64]


class ReadAhead:
    def __init__(
        self, corpus: RemoteCorpus, spool: Path, tasks: Sequence[Task], limits: Mapping[int, int]
    ) -> None:
        self.reason = _DOWNLOADING
        self.error: Exception | None = None  # ended the thread
        self.notes: deque[str] = deque()
        self._corpus, self._spool = corpus, spool
        self._patience = Patience(self._on_wait)
        self._useless: set[tuple[int, int]] = set()  # files and their parts
        self._problems: dict[int, str] = {}  # the latest of each file
        self._skipped: set[int] = set()  # hashes of errors, since each part of a file meets the same records
        self._found = False  # whether the present unit has given any tokens
        self._changed = threading.Condition()  # guards the five below
        self._tasks = deque(tasks)  # The first is being read.
        self._chunks: deque[Chunk] = deque()
        self._tokens = 0
        self._wanted = 0
        self._limits = dict(limits)  # how many more tokens some units may add
        self._thread = threading.Thread(target=self._run, name="data-feed", daemon=True)
        self._thread.start()
        # A thread that is still inside pyarrow can hang or abort the interpreter's exit.
        atexit.register(self.close)

    def want(self, tokens: int) -> bool:
        """Read this far ahead. True if that takes another task."""
        with self._changed:
            self._wanted = tokens
            self._changed.notify_all()
            return not self._tasks and self._tokens < tokens

    def add(self, task: Task) -> None:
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
        """Waits for them that long, unless the thread has nothing to do."""
        with self._changed:
            self._changed.wait_for(lambda: self._tokens >= tokens or not self._tasks or self.error, seconds)
            return self._tokens >= tokens

    def take(self, tokens: int) -> list[Chunk]:
        taken = []
        with self._changed:
            self._tokens -= tokens
            while tokens:
                unit, place, values = self._chunks.popleft()
                if len(values) > tokens:
                    self._chunks.appendleft(Chunk(unit, place.plus(tokens), values[tokens:]))
                taken.append(Chunk(unit, place, values[:tokens]))
                tokens -= len(taken[-1].tokens)
            self._changed.notify_all()
        return taken

    def put_back(self, chunks: Sequence[Chunk]) -> None:
        with self._changed:
            self._chunks.extendleft(reversed(chunks))
            self._tokens += sum(len(chunk.tokens) for chunk in chunks)

    def close(self) -> None:
        atexit.unregister(self.close)
        with self._changed:
            self._patience.called_off.set()
            self._changed.notify_all()
        self._thread.join(CLOSE_SECONDS)

    def _run(self) -> None:
        source = self._corpus.source
        previous: list[int] = []  # A saved position may still lie in it.
        try:
            with closing(source.connect()) as web:
                while True:
                    with self._changed:
                        while not self._tasks:
                            self._wait()
                        task, files = self._tasks[0], [task.file for task in self._tasks]
                    keep_only(self._spool, [source.urls[file] for file in previous + files])
                    self._read_or_skip(task, web)
                    previous = [task.file]
                    with self._changed:
                        self._tasks.popleft()
                        self._changed.notify_all()
        except Exception as error:
            with self._changed:
                self.error = error
                self._changed.notify_all()

    def _read_or_skip(self, task: Task, web: Web) -> None:
        url, problem = self._corpus.source.urls[task.file], ""
        # A unit that was entered in the middle may well be at its end.
        self._found = task.place != Place() or task.part.skip > 0
        try:
            self._read(task, web)
        except Refused:
            raise
        except BadInput as error:
            self._patience.check()
            problem, changed = f" {error}", isinstance(error, Changed)
            if task.file not in self._problems:
                self.notes.append(f"Skipped the rest of a file. {error}")
            if changed or self._problems.get(task.file) != problem:
                discard(self._spool, url)  # The fault may be the disk's, unless it has come again.
            self._problems[task.file] = problem
            self._found |= changed
        if not self._found and task.unit not in self._limits:
            self._useless.add((task.file, task.part.number))
        if len(self._useless) == self._corpus.units:
            raise BadInput(f"Every file of the run's data is malformed or has no text to train on.{problem}")

    def _on_skip(self, error: BadInput) -> None:
        """Tells of the 1st, the 10th, the 100th and so on."""
        if hash(str(error)) not in self._skipped and len(self._skipped) < MAX_COUNTED:
            self._skipped.add(hash(str(error)))
            if str(count := len(self._skipped)).rstrip("0") == "1":
                self.notes.append(f"Left out a record that cannot be trained on ({count:,} so far). {error}")

    def _read(self, task: Task, web: Web) -> None:
        start = self._corpus.start(task.file, task.part) if task.place == Place() else task.place
        if start is None or self._limits.get(task.unit) == 0:
            return
        pieces = self._corpus.source.pieces(
            task.file, start, web, self._spool, self._patience, task.part, self._on_skip
        )
        with closing(pieces):
            for place, tokens in pieces:
                self._found, self.reason = True, _DOWNLOADING
                with self._changed:
                    self._append(Chunk(task.unit, place, tokens))
                    self._changed.notify_all()
                    while self._tokens >= self._wanted:
                        self._wait()
                    if self._limits.get(task.unit) == 0:
                        return

    def _append(self, chunk: Chunk) -> None:
        tokens = chunk.tokens[: self._limits.get(chunk.unit)]
        if chunk.unit in self._limits:
            self._limits[chunk.unit] -= len(tokens)
        if len(tokens):
            self._chunks.append(chunk._replace(tokens=tokens))
            self._tokens += len(tokens)

    def _wait(self) -> None:
        self._patience.check()
        self._changed.wait()

    def _on_wait(self, reason: str) -> None:
        self.reason = reason
