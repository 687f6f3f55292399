"""What a peer knows of a run besides its weights: who gave how much, and how good each round was.

A `Tally` follows from the commits, so all peers have the same. `Notes` are one peer's own: the names of those
it has met, and the validation losses that it has measured. Both go into an exported model's card, and the
best loss tells the replica which round to keep on disk.

Notes need no agreement, and training goes on without them. So a damaged notes.json counts as an empty one.
"""

import math
import operator
import threading
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field, TypeAdapter, ValidationError

from dht.addresses import PeerId
from peer.protocol.commit import Plan
from peer.storage.files import replacing
from peer.types import Count, Digest, Flag, ShortId

MAX_ENTRIES = 16_384  # in a tally. Beyond that, the smallest are forgotten.
MAX_NAMES = 4096
MAX_LOSSES = 128

Name = Annotated[str, Field(max_length=64)]


@dataclass(frozen=True)
class Tally:
    """Sums over a branch's commits: tokens by peer, and steps by corpus.

    They are stored in each checkpoint, since old commits are not kept.
    """

    tokens: Annotated[dict[PeerId, Count], Field(max_length=MAX_ENTRIES)] = field(default_factory=dict)
    steps: Annotated[dict[Digest, Count], Field(max_length=MAX_ENTRIES)] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.tokens or self.steps)

    def after(self, plan: Plan) -> "Tally":
        tokens, steps = Counter(self.tokens), Counter(self.steps)
        tokens.update(plan.credits)
        for member in plan.members:
            steps[member.corpus] += member.steps
        if plan.merge:
            steps.update(dict(plan.merge.steps))
        return Tally(_largest(tokens), _largest(steps))

    def beyond(self, other: "Tally") -> "Tally":
        """What each peer and corpus has here, over what it has there."""
        return Tally(Counter(self.tokens) - Counter(other.tokens), Counter(self.steps) - Counter(other.steps))

    def covers(self, other: "Tally") -> bool:
        """Whether everybody has at least as many tokens here as there."""
        return all(self.tokens.get(peer, 0) >= tokens for peer, tokens in other.tokens.items())

    def fits(self, plan: Plan) -> bool:
        """Whether the commits up to this one could have added up to it. A step has at least one token."""
        return max(sum(self.tokens.values()), sum(self.steps.values())) <= plan.total_tokens


def _largest(counts: Mapping[str, int]) -> dict[str, int]:
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:MAX_ENTRIES])


class Loss(NamedTuple):
    round: Count
    commit: ShortId
    val_loss: Annotated[float, Field(allow_inf_nan=False)]


@dataclass(frozen=True)
class Notes:
    """For the model card. A peer that serves a checkpoint sends its own along with it."""

    names: Annotated[dict[PeerId, Name], Field(max_length=MAX_NAMES)] = field(default_factory=dict)
    losses: Annotated[tuple[Loss, ...], Field(max_length=MAX_LOSSES)] = ()  # the first, best and latest
    trained_on: Annotated[Flag, Field(exclude_if=operator.not_)] = False  # their text was not held out

    def __bool__(self) -> bool:
        return bool(self.names or self.losses)


@dataclass(frozen=True)
class Best:
    """The round with the lowest validation loss so far."""

    loss: Loss
    corpus: str  # the digest of the text that it was measured on


@dataclass(frozen=True)
class _NotesFile:
    notes: Notes = field(default_factory=Notes)
    best: Best | None = None


_NOTES_FILE = TypeAdapter(_NotesFile)


class NotesStore:
    """Keeps notes.json. Any thread may use it: `notes` and `best` are replaced, never changed in place."""

    def __init__(self, root: Path, *, read_only: bool) -> None:
        self._path, self._read_only = root / "notes.json", read_only
        self._lock = threading.Lock()
        stored = _NotesFile()
        with suppress(OSError, ValidationError):
            stored = _NOTES_FILE.validate_json(self._path.read_bytes())
        self.notes, self.best = stored.notes, stored.best

    def name(self, names: Mapping[str, str]) -> None:
        """Record these peers' names. One that comes back without a name keeps the one that it had."""
        with self._lock:
            merged = self.notes.names | {peer: name for peer, name in names.items() if name}
            self._save(replace(self.notes, names=dict(islice(merged.items(), MAX_NAMES))), self.best)

    def take_over(self, theirs: Notes) -> None:
        """Take in another peer's notes. Only an export uses its losses, since a peer measures its own."""
        self.name(theirs.names | self.notes.names)
        if self._read_only:
            self.notes = replace(self.notes, losses=theirs.losses, trained_on=theirs.trained_on)

    def measured(self, loss: Loss, corpus: str, *, held_out: bool = True) -> None:
        if not math.isfinite(loss.val_loss):
            return
        with self._lock:
            best, losses = self.best, self.notes.losses
            if best and best.corpus != corpus:  # Losses on other text can't be compared.
                best, losses = None, ()
            if best is None or loss.val_loss < best.loss.val_loss:
                best = Best(loss, corpus)
            losses = (*(each for each in losses if each.round < loss.round), loss)
            if len(losses) > MAX_LOSSES:
                dropped = next(each for each in losses[1:] if each != best.loss)
                losses = tuple(each for each in losses if each != dropped)
            self._save(replace(self.notes, losses=losses, trained_on=not held_out), best)

    def forget_best(self) -> None:
        with self._lock:
            self._save(self.notes, None)

    def keep_only(self, lineage: tuple[str, ...]) -> None:
        """After a fork, forget the rounds of the branch that lost."""
        with self._lock:
            # The lineage may not reach back to the first losses, but those lead to any that it has.
            shared = max((each.round for each in self.notes.losses if each.commit in lineage), default=-1)
            losses = tuple(each for each in self.notes.losses if each.round <= shared)
            best = self.best
            if best and best.loss not in losses and best.loss.commit not in lineage:
                best = None
            self._save(replace(self.notes, losses=losses), best)

    def _save(self, notes: Notes, best: Best | None) -> None:
        changed, self.notes, self.best = (notes, best) != (self.notes, self.best), notes, best
        if changed and not self._read_only:
            with suppress(OSError), replacing(self._path, durable=False) as draft:
                draft.write_bytes(_NOTES_FILE.dump_json(_NotesFile(notes, best)))
