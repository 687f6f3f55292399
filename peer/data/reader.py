"""Gives the trainer its batches, from this peer's share of a local or a streamed corpus.

A corpus is divided into numbered units. Each commit deals every member a first number and a stride, so that
no two read the same text. As a round begins the trainer calls `DataLoader.deal`, and then `waiting` and
`read` for each step. The reader behind it, a `LocalReader` or a `StreamReader`, remembers its place across
rounds and restarts. Everything here runs on the training thread.
"""

import operator
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, ValidationError

from peer.config.spec import RunSpec
from peer.data.corpus import Corpus, own_start, unit_at
from peer.data.stream_corpus import StreamCorpus
from peer.data.stream_reader import StreamReader
from peer.protocol.commit import Commit
from peer.storage.notes import Tally
from peer.types import Count, DataRead, Deal, Event, Notice, Runs

MANY_EPOCHS = 5
_ADVICE = "A model then learns its text by heart. Give it more text, or fewer rounds."


class _Position(BaseModel, extra="forbid"):
    """Saved in the peer's folder, so its fields keep their names."""

    order: str  # what the unit numbers below refer to
    key: str | None = None
    deal: Deal | None = None
    dealt: Count = 0  # units taken under this deal
    undealt: Count = 0  # units ever taken under no deal
    unit: Count | None = None  # the number of the half-read unit
    offset: Count = 0  # the sequences already read from it
    reserved: list[Count] = Field(default=[], exclude_if=operator.not_)  # dealt and taken, but not begun


class LocalReader:
    """Reads one peer's share of a local corpus. `StreamReader` has the same methods."""

    def __init__(self, corpus: Corpus, seed: int, peer_id: str) -> None:
        self._corpus = corpus
        self._seed = seed
        self._own_start = own_start(peer_id, corpus.units)
        self._taken: list[tuple[int, bool]] = []
        self._at = _Position(order=f"{corpus.digest}/{corpus.seq_len}/{seed}")
        # The cursor of a round that did not count us, whose steps go into a later update.
        self._unreported = 0

    def deal(self, deal: Deal | None, key: str) -> None:
        """Start a round under the commit `key`. The same deal under the same key goes on where it was."""
        if self.is_new_deal(deal, key):
            self._unreported = 0 if deal else self.cursor
            self._at.deal, self._at.key, self._at.dealt = deal, key, 0

    def is_new_deal(self, deal: Deal | None, key: str) -> bool:
        return (deal, key) != (self._at.deal, self._at.key)

    @property
    def cursor(self) -> int:
        """One past the furthest unit taken under the last deal, or 0.

        The next commit's cursor must reach this, so that nobody is dealt a unit that we have begun.
        """
        at = self._at
        return (
            at.deal.first + (at.dealt - 1) * at.deal.stride + 1 if at.deal and at.dealt else self._unreported
        )

    def reserve(self, n: int) -> None:
        """Call before reporting `cursor`, if up to n more sequences will be read before the next deal."""
        at = self._at
        units = at.reserved if at.unit is None else [at.unit, *at.reserved]
        n -= sum(self._corpus.unit_length(self._index(unit)) for unit in units) - at.offset
        while at.deal and n > 0:
            at.reserved.append(self._take_unit())
            n -= self._corpus.unit_length(self._index(at.reserved[-1]))

    def release_from(self, cursor: int) -> None:
        """The run has not moved past these reserved units, as after a rollback, and so deals them again."""
        self._at.reserved = [unit for unit in self._at.reserved if unit < cursor]

    def read(self, n: int) -> NDArray[np.int64]:
        """The next n sequences. Half-read and reserved units come first, whichever deal they are from."""
        at, corpus = self._at, self._corpus
        batch = np.empty((n, corpus.seq_len), np.int64)
        filled = 0
        while filled < n:
            if at.unit is None:
                dealt = bool(at.reserved or at.deal)
                at.unit, at.offset = at.reserved.pop(0) if at.reserved else self._take_unit(), 0
                self._taken.append((at.unit, dealt))
            unit = corpus.unit(self._index(at.unit))
            sequences = unit[at.offset : at.offset + n - filled]
            batch[filled : filled + len(sequences)] = sequences
            filled += len(sequences)
            at.offset += len(sequences)
            if at.offset >= len(unit):
                at.unit, at.offset = None, 0
        return batch

    def position(self) -> dict[str, Any]:
        """Where this reader is, as JSON values. It is cheap enough to ask for before every step."""
        return self._at.model_dump(mode="json")

    def restore(self, position: object) -> None:
        """Go back to a position. A malformed one, or another corpus's, is ignored: some text may repeat."""
        try:
            at = _Position.model_validate(position)
        except ValidationError:
            return
        if at.order == self._at.order and (at.deal is None or (at.deal.first >= 0 and at.deal.stride > 0)):
            self._at = at

    def waiting(self, n: int) -> str | None:
        """Why `read(n)` would block, which local text never does."""
        return None

    def taken(self) -> list[tuple[int, bool]]:
        """The numbers of the units begun since the last call, and whether each was dealt.

        A unit may be named again if the read that began it was undone.
        """
        taken, self._taken = self._taken, []
        return taken

    def pop_notes(self) -> list[str]:
        """What the user should hear of since the last call."""
        return []

    def close(self) -> None:
        pass

    def _index(self, unit: int) -> int:
        return unit_at(unit, self._corpus.units, self._corpus.digest, self._seed)

    def _take_unit(self) -> int:
        at = self._at
        if at.deal is None:
            at.undealt += 1
            return self._own_start + at.undealt - 1
        at.dealt += 1
        return self.cursor - 1


BatchReader = LocalReader | StreamReader


class DataLoader:
    """One peer's batches, round by round. It also logs what was read, and warns when the text runs thin."""

    def __init__(
        self,
        me: str,
        spec: RunSpec,
        corpus: Corpus | StreamCorpus,
        reader: BatchReader,
        report: Callable[[Event], None],
    ) -> None:
        self.corpus, self.reader = corpus, reader
        self._me, self._spec, self._report = me, spec, report
        self._round, self._dealt_by = 0, ""
        self._wait_seconds, self._waiting_since = 0.0, 0.0
        self._warned: set[str] = set()
        self.epochs: LocalEpochs | StreamEpochs | None = None  # once a round has begun
        self.batch_size = spec.inner.batch_size  # The owner may order another.

    def deal(self, parent: Commit, tally: Tally) -> None:
        """Begins the round after `parent`, with the share of the text that this commit gives us."""
        self.log()
        self._round, self._waiting_since = parent.round + 1, 0.0
        corpus, reader, spec = self.corpus, self.reader, self._spec
        if parent.plan.merge and parent.plan.parent == self._dealt_by:  # It deals nothing, so we read on.
            reader.reserve(0)
            self._dealt_by = parent.id
            if isinstance(self.epochs, LocalEpochs):
                self.epochs.taken = tally.steps.get(corpus.digest, 0)
            return
        deal, cursor = parent.deal(self._me, corpus.digest), dict(parent.plan.cursors).get(corpus.digest, 0)
        if isinstance(reader, LocalReader) and reader.is_new_deal(deal, parent.id):
            reader.release_from(cursor)
        if isinstance(reader, StreamReader):
            deal = deal and self._newest_first(parent, tally, cursor)
            if parent.plan.parent == self._dealt_by:
                reader.keep_passed(cursor)
            self.epochs = StreamEpochs(reader)
        reader.deal(deal, parent.id)
        self._dealt_by = parent.id
        if isinstance(corpus, Corpus):
            self.epochs = LocalEpochs(self._me, spec, corpus, parent, tally)
            if corpus.split_chats:
                self._warn(
                    "long-chats",
                    f"{corpus.split_chats:,} of {corpus.chats:,} chats are longer than data.seq_len "
                    f"({spec.data.seq_len}), so their answers are learnt without all that came before.",
                )
        if deal is not None:
            self._warn_of_repeats(parent, deal)

    def _newest_first(self, parent: Commit, tally: Tally, cursor: int) -> Deal:
        """Our share of a stream, whose readers are in order of the tokens that they have given.

        In most rounds only the newest member needs a unit. From further back it would move the cursor past
        many, and 32 who join in turn would use up some 260 units, and so be dealt the same text again.
        """
        readers = [each.peer for each in parent.plan.members if each.corpus == self.corpus.digest]
        readers.sort(key=lambda peer: (tally.tokens.get(peer, 0), peer))
        return Deal(cursor + readers.index(self._me), len(readers))

    def _warn_of_repeats(self, parent: Commit, deal: Deal) -> None:
        spec, units = self._spec, self.corpus.units
        epochs = deal.first / units
        # Where max_epochs ends the run, its number of rounds says nothing.
        if isinstance(self.corpus, Corpus) and not (spec.inner.round_seconds or spec.data.max_epochs):
            steps_to_come = (spec.rounds - parent.round) * spec.inner.steps * deal.stride
            epochs += steps_to_come * spec.inner.batch_size * spec.data.seq_len / self.corpus.tokens
            if epochs >= MANY_EPOCHS:
                problem = f"This run is going to read its text about {epochs:,.0f} times over"
                self._warn("epochs", f"{problem}. {_ADVICE}")
        elif units < deal.stride:
            problem = f"{deal.stride} peers share {units} units of text, so some read the same"
            self._warn("files", f"{problem}. Split it into more files.")
        elif epochs >= max(MANY_EPOCHS, 2 * (spec.data.max_epochs or 0)):
            # How far timed rounds or remote files will go cannot be foreseen.
            self._warn("epochs", f"This run has been through its text {epochs:,.0f} times. {_ADVICE}")

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            self._report(Notice(kind, message))

    def waiting(self) -> str | None:
        """Why the next batch is not here yet."""
        began = self._waiting_since or time.monotonic()
        reason = self.reader.waiting(self.batch_size)
        self._wait_seconds += time.monotonic() - began
        self._waiting_since = time.monotonic() if reason else 0.0
        for note in self.reader.pop_notes():
            self._report(Notice("data", note))
        return reason

    def read(self) -> NDArray[np.int64]:
        began = time.monotonic()
        batch = self.reader.read(self.batch_size)
        self._wait_seconds += time.monotonic() - began
        return batch

    def log(self) -> None:
        """Reports the units that the round has read, and how long it waited for them."""
        if self._round:
            taken = dict.fromkeys(self.reader.taken())  # An interrupted step takes its units twice.
            dealt = as_runs(unit for unit, was_dealt in taken if was_dealt)
            undealt = as_runs(unit for unit, was_dealt in taken if not was_dealt)
            digest, units = self.corpus.digest, self.corpus.units
            self._report(DataRead(self._round, digest, units, dealt, undealt, self._wait_seconds))
        self._round, self._wait_seconds = 0, 0.0


class LocalEpochs:
    """How often a local corpus has been read as a round begins, which is what data.max_epochs limits.

    Local text is counted in the steps that commits credit to it, whoever took them. Its readers divide what
    is left, so the last round is only as long as it needs to be. A peer whose text is spent takes the one
    step a round that makes it a member, until the others' text is spent too.
    """

    def __init__(self, me: str, spec: RunSpec, corpus: Corpus, parent: Commit, tally: Tally) -> None:
        self._corpus, self._first = corpus.digest, parent.round == 0
        self._an_epoch = corpus.trained / spec.inner.batch_size  # in steps of the spec's batch, as is:
        self.taken = tally.steps.get(corpus.digest, 0)
        self._batch_size = spec.inner.batch_size
        readers = {each.peer for each in parent.plan.members if each.corpus == corpus.digest}
        self._readers = len(readers | {me})

    def after(self, sequences: int, peers: int = 1) -> float:
        """The epochs once we, and so each reader, have read that many sequences more.

        No commit says who reads what before the first, so until then all the `peers` count as readers.
        """
        steps = sequences / self._batch_size * (peers if self._first else self._readers)
        return (self.taken + steps) / self._an_epoch

    def epochs_at(self, commit: Commit) -> float:
        """The epochs that have been read at the commit that ends the round."""
        steps = sum(each.steps for each in commit.plan.members if each.corpus == self._corpus)
        steps += dict(commit.plan.merge.steps).get(self._corpus, 0) if commit.plan.merge else 0
        return (self.taken + steps) / self._an_epoch


class StreamEpochs:
    """The same for a streamed corpus. It counts whole units, since nobody knows how much they hold."""

    def __init__(self, reader: StreamReader) -> None:
        self._reader = reader

    def after(self, sequences: int, peers: int = 1) -> float:
        return self._reader.epochs

    def epochs_at(self, commit: Commit) -> float:
        return self._reader.epochs


def as_runs(numbers: Iterable[int]) -> Runs:
    """A round's units are evenly spaced, so thousands of them fit one range."""
    runs: list[range] = []
    for number in numbers:
        last = runs[-1] if runs else range(0)
        if last and number > last[-1] and (len(last) == 1 or number - last[-1] == last.step):
            runs[-1] = range(last.start, number + 1, number - last[-1])
        else:
            runs.append(range(number, number + 1))
    return tuple((run.start, run.stop, run.step) for run in runs)
