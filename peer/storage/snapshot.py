"""The shared state at one commit, in memory (`Snapshot`) and as a checkpoint's header (`Manifest`).

The shared state is the weights and the outer momentum, which are the same to the bit on every peer at that
commit. A snapshot adds the commit itself, and its lineage: the ids of the commits that led to it.

A snapshot is changed in place, and has no lock. The one in use belongs to the replica, whose lock guards it.
A peer that is catching up builds a second one beside it.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from peer.config.spec import RunSpec, to_wire
from peer.outer.codecs import Bytes
from peer.outer.optimizer import OuterOptimizer, SharedState
from peer.protocol.commit import Commit, Head
from peer.protocol.messages import WireFormat
from peer.storage.notes import Notes, Tally
from peer.types import Digest, Layout, ShortId

LINEAGE_ROUNDS = 4096


def short_id(commit_id: str) -> str:
    return commit_id[:12]


@dataclass(frozen=True)
class Manifest:
    """A checkpoint's header. It is also sent ahead of the chunks, to a peer that downloads them."""

    spec: dict[str, Any]
    layout: Layout
    commit: Commit
    state: Digest
    # The commits that lead here, ending with this one. They tell falling behind from losing a fork.
    lineage: Annotated[tuple[ShortId, ...], Field(min_length=1, max_length=LINEAGE_ROUNDS)]
    tally: Annotated[Tally, Field(exclude_if=operator.not_)] = field(default_factory=Tally)
    notes: Annotated[Notes, Field(exclude_if=operator.not_)] = field(
        default_factory=Notes
    )  # sent, not stored

    def snapshot(self, state: SharedState) -> "Snapshot":
        return Snapshot(self.commit, state, self.lineage, self.tally)


MANIFEST = WireFormat(TypeAdapter(Manifest), max_values=2**17)  # room for some 20,000 tensors
COMMIT = WireFormat(TypeAdapter(Commit))


class Snapshot:
    """A commit, the state after it, and what is known of the commits before it."""

    def __init__(
        self, commit: Commit, state: SharedState, lineage: Sequence[str] = (), tally: Tally | None = None
    ) -> None:
        self.commit, self.state, self.tally = commit, state, tally or Tally()
        self.lineage = tuple(lineage) or (short_id(commit.id),)

    @property
    def head(self) -> Head:
        return self.commit.head(self.state.hash)

    def manifest(self, spec: RunSpec, layout: Layout) -> Manifest:
        return Manifest(to_wire(spec), layout, self.commit, self.state.hash, self.lineage, self.tally)

    def is_parent_of(self, commit: Commit) -> bool:
        return (commit.plan.parent, commit.plan.parent_state) == (self.commit.id, self.state.hash)

    def descends_from(self, earlier: "Snapshot") -> bool:
        """Beyond the lineage's reach, a head counts as an ancestor if we have all its contributors' work."""
        if self.commit.round - earlier.commit.round < LINEAGE_ROUNDS:
            return short_id(earlier.commit.id) in self.lineage
        return self.commit.plan.owner == earlier.commit.plan.owner and self.tally.covers(earlier.tally)

    def advance(self, commit: Commit, mean: Bytes, optimizer: OuterOptimizer) -> None:
        """Take the outer step to the next commit, in place."""
        assert self.is_parent_of(commit)
        optimizer.step(self.state, commit, mean)
        self.commit, self.lineage = commit, (*self.lineage, short_id(commit.id))[-LINEAGE_ROUNDS:]
        self.tally = self.tally.after(commit.plan)


def first_difference(ours: Layout, theirs: Layout) -> str | None:
    """How two lists of parameters differ, for an error message, or None if they are the same."""
    here, there = dict(ours), dict(theirs)
    for name in sorted(here.keys() | there.keys()):
        if here.get(name) != there.get(name):
            return f"{name[:200]} is {here.get(name, 'missing')} here and {there.get(name, 'missing')} there"
    return None if ours == theirs else "they are in another order"
