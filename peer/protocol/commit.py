"""The chain of commits that a run is made of.

A commit is a plan plus the digest of the averaged outer gradient, so any peer that holds the plan
and every shard derives it alone, with no vote.

The numbers that the protocol goes by: the run spec's, unless the owner has ordered others.
"""

import hashlib
import operator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from dht.addresses import PeerId
from peer.types import Count, Deal, Digest, Flag

MAX_PEERS = 128
MAX_CORPORA = 1024
NO_GRADIENT = "0" * 64

Peers = Annotated[tuple[PeerId, ...], Field(max_length=MAX_PEERS)]
# Small enough that sums of them over any real run still fit a Count.
Amount = Annotated[int, Field(ge=0, lt=2**40)]
SuspensionReason = Literal["slow", "unresponsive", "non-finite", "huge"]


@dataclass(frozen=True, slots=True, order=True)
class Attempt:
    """One try at a round. A peer that answers an attempt never applies an older one."""

    counter: Count
    leader: PeerId


@dataclass(frozen=True, slots=True)
class Member:
    peer: PeerId
    tokens: Amount  # its weight in the mean
    steps: Amount
    corpus: Digest


@dataclass(frozen=True, slots=True)
class Shard:
    """The chunks of the outer gradient, from start up to stop, that one reducer averages."""

    reducer: PeerId
    start: Count
    stop: Count


@dataclass(frozen=True, slots=True)
class Suspension:
    """A peer that sits out up to and including round `until`, unless min_peers needs it."""

    peer: PeerId
    until: Count
    counter: Count  # of the attempt in which it earned this
    strikes: Annotated[int, Field(ge=0, le=16)]
    reason: SuspensionReason


Suspensions = Annotated[tuple[Suspension, ...], Field(max_length=MAX_PEERS)]


@dataclass(frozen=True)
class Plan:
    round: Count
    parent: Digest  # commit 0 has the run id here
    parent_state: Digest  # commit 0 has the initial state's hash here
    owner: PeerId
    attempt: Attempt
    members: Annotated[tuple[Member, ...], Field(min_length=1, max_length=MAX_PEERS)]
    watchers: Peers  # have no gradient to give, but receive the average and may reduce
    shards: Annotated[tuple[Shard, ...], Field(min_length=1, max_length=MAX_PEERS)]
    cursors: Annotated[tuple[tuple[Digest, Count], ...], Field(max_length=MAX_CORPORA)]
    total_tokens: Count
    benched: Suspensions
    # Peers that all could reach, but that got no shard. They take their turn at leading, like the reducers.
    spares: Annotated[Peers, Field(exclude_if=operator.not_)] = ()
    last: Flag = False  # every member's text is spent, so the run ends here
    orders: Annotated[Count, Field(exclude_if=operator.not_)] = 0  # how many of the owner's it cites

    @cached_property
    def senders(self) -> tuple[str, ...]:
        return tuple(member.peer for member in self.members)

    @cached_property
    def reducers(self) -> tuple[str, ...]:
        return tuple(shard.reducer for shard in self.shards)

    @cached_property
    def participants(self) -> tuple[str, ...]:
        return self.senders + self.watchers

    def needed_by(self, peer: str) -> set[str]:
        """The others whose bytes `peer` cannot finish without."""
        return {*self.reducers, *(self.senders if peer in self.reducers else ())} - {peer}

    def tokens_of(self, peer: str) -> int:
        return sum(member.tokens for member in self.members if member.peer == peer)


@dataclass(frozen=True, slots=True, order=True)
class UpdateSize:
    """The norm of an update of this many steps, rounded up to a power of two. An id hashes no float."""

    log2_norm: Annotated[int, Field(ge=-600, le=600)]
    steps: Annotated[Amount, Field(ge=1)]


@dataclass(frozen=True)
class Verdict:
    """What every participant of an all-reduce makes of its updates. With any rejected, it is tried again."""

    rejected: dict[str, SuspensionReason]
    recent: UpdateSize | None = None  # for the commit


@dataclass(frozen=True)
class Commit:
    plan: Plan
    gradient: Digest
    recent: Annotated[UpdateSize | None, Field(exclude_if=operator.not_)] = None  # see outer/aggregate.py

    @cached_property
    def id(self) -> str:
        # Defaults are left out, so that a later optional field changes no earlier id.
        return hashlib.sha256(_COMMIT.dump_json(self, exclude_defaults=True)).hexdigest()

    @property
    def round(self) -> int:
        return self.plan.round

    def head(self, state: str) -> "Head":
        plan = self.plan
        return Head(
            self.id, state, plan.round, plan.total_tokens, plan.parent, plan.attempt, plan.last, plan.orders
        )

    def deal(self, peer: str, corpus: str) -> Deal | None:
        """The units that `peer` reads next, or None if it was no member with this corpus."""
        readers = [member.peer for member in self.plan.members if member.corpus == corpus]
        if peer not in readers:
            return None
        return Deal(dict(self.plan.cursors).get(corpus, 0) + readers.index(peer), len(readers))


_COMMIT = TypeAdapter(Commit)


@dataclass(frozen=True, slots=True)
class Head:
    """Where a peer stands. Peers share a round only if both commit and state hash are equal."""

    commit: Digest
    state: Digest
    round: Count = field(compare=False)
    total_tokens: Count = field(compare=False)
    parent: Digest = field(compare=False)
    attempt: Attempt = field(compare=False)
    last: Flag = field(default=False, compare=False)
    orders: Annotated[Count, Field(exclude_if=operator.not_)] = field(default=0, compare=False)

    def outweighs(self, other: "Head | None") -> bool:
        """The fork rule. Every commit adds tokens, so a descendant outweighs its ancestors too."""
        if other is None:
            return True
        if self.total_tokens != other.total_tokens:
            return self.total_tokens > other.total_tokens
        return self.commit < other.commit


def first_commit(run_id: str, state: str, founder: str, corpus: str, chunks: int) -> Commit:
    plan = Plan(
        round=0,
        parent=run_id,
        parent_state=state,
        owner=founder,
        attempt=Attempt(0, founder),
        members=(Member(founder, 0, 0, corpus),),
        watchers=(),
        shards=(Shard(founder, 0, chunks),),
        cursors=((corpus, 0),),
        total_tokens=0,
        benched=(),
    )
    return Commit(plan, NO_GRADIENT)


@dataclass(frozen=True, slots=True)
class Rules:
    rounds: int
    chunks: int  # in an outer gradient
    min_peers: int
    grace_seconds: float
    timeout_seconds: float
    max_sync_seconds: float
    lr_scale: float = 1.0  # on the inner learning rate

    @property
    def heartbeat_seconds(self) -> float:
        return self.timeout_seconds / 4

    def ends_at(self, head: Head) -> bool:
        return head.last or head.round >= self.rounds

    def patience(self, *, busy: bool) -> float:
        """How long a linked peer may hold us up: longer than any deadline that it may be waiting on."""
        return 2 * self.timeout_seconds + (self.max_sync_seconds if busy else self.grace_seconds)
