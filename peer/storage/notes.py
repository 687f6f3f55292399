"""What a peer has learnt beside the shared state: others' names, its evaluations, and its best round.

None of it needs agreement. A damaged file counts as an empty one, and training goes on without one.

Sums over a branch's commits. They travel with its checkpoints, since old commits are not kept.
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

MAX_ENTRIES = 1024  # Beyond that, the smallest are forgotten.


@dataclass(frozen=True)
class Tally:
    tokens: Annotated[dict[PeerId, Count], Field(max_length=MAX_ENTRIES)] = field(default_factory=dict)
    steps: Annotated[dict[Digest, Count], Field(max_length=MAX_ENTRIES)] = field(
        default_factory=dict
    )  # by corpus

    def __bool__(self) -> bool:
        return bool(self.tokens or self.steps)

    def after(self, plan: Plan) -> "Tally":
        tokens, steps = Counter(self.tokens), Counter(self.steps)
        for member in plan.members:
            tokens[member.peer] += member.tokens
            steps[member.corpus] += member.steps
        return Tally(_largest(tokens), _largest(steps))

    def covers(self, other: "Tally") -> bool:
        """Whether everybody has at least as many tokens here as there."""
        return all(self.tokens.get(peer, 0) >= tokens for peer, tokens in other.tokens.items())

    def fits(self, plan: Plan) -> bool:
        """Whether the commits up to this one could have added up to it. A step has at least one token."""
        return max(sum(self.tokens.values()), sum(self.steps.values())) <= plan.total_tokens


def _largest(counts: Mapping[str, int]) -> dict[str, int]:
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:MAX_ENTRIES])


MAX_NAMES = 1024
MAX_LOSSES = 128

Name = Annotated[str, Field(max_length=64)]


class Loss(NamedTuple):
    round: Count
    commit: ShortId
    val_loss: Annotated[float, Field(allow_inf_nan=False)]


@dataclass(frozen=True)
class Notes:
    """For the model card. A donor sends its own along with a checkpoint."""

    names: Annotated[dict[PeerId, Name], Field(max_length=MAX_NAMES)] = field(default_factory=dict)
    losses: Annotated[tuple[Loss, ...], Field(max_length=MAX_LOSSES)] = ()  # the first, best and latest
    trained_on: Annotated[Flag, Field(exclude_if=operator.not_)] = False  # the text of those losses

    def __bool__(self) -> bool:
        return bool(self.names or self.losses)


@dataclass(frozen=True)
class Best:
    loss: Loss
    corpus: str  # the digest of the text that it was measured on


@dataclass(frozen=True)
class _Stored:
    notes: Notes = field(default_factory=Notes)
    best: Best | None = None


_STORED = TypeAdapter(_Stored)


class NotesStore:
    """Any thread may use it."""

    def __init__(self, root: Path, *, read_only: bool) -> None:
        self._path, self._read_only = root / "notes.json", read_only
        self._lock = threading.Lock()
        stored = _Stored()
        with suppress(OSError, ValidationError):
            stored = _STORED.validate_json(self._path.read_bytes())
        self.notes, self.best = stored.notes, stored.best

    def name(self, names: Mapping[str, str]) -> None:
        """A peer that comes back without a name keeps the one that it had."""
        with self._lock:
            merged = self.notes.names | {peer: name for peer, name in names.items() if name}
            self._save(replace(self.notes, names=dict(islice(merged.items(), MAX_NAMES))), self.best)

    def take_over(self, theirs: Notes) -> None:
        """A peer measures losses on its own text, so only an export has a use for another's."""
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
                draft.write_bytes(_STORED.dump_json(_Stored(notes, best)))
