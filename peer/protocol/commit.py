"""The chain of commits that a run is made of, and the terms that the rest of the protocol uses.

In each round, peers train apart, average their updates in an all-reduce, and take one outer step.

    plan      Says how a round's all-reduce goes: whose updates count and how much, and who averages what.
    commit    The record of a finished round: its plan, and the digest of the mean. It names its parent, the
              commit before it, as in git. Commit 0 names the initial weights.
    head      Where a peer stands: its newest commit, and the hash of the weights and outer momentum after it.
    attempt   One try at a round. If it fails, as when a peer dies, the next one has a new plan.
    leader    The peer that starts an attempt and writes its plan. It has no other power, and the peers take
              turns. It is not the run's owner, which is the peer that founded the run.
    call      The leader's word that an attempt begins, so that the others stop training.
    offer     A peer's answer to a call: the steps and tokens of the update that it has.
    member    A peer whose update is in the mean.
    merge     A commit with no members, which takes in the work of a branch that lost a fork (merges.py).
    core      The few reachable peers that run the all-reduce. Each commit names those of the next round.
    edge      Every other peer. It uploads its update to one core peer, and fetches the commit afterwards.
    sender    A core peer that brings updates to the all-reduce: its own, its edge peers', or both.
    watcher   A core peer that brings none, but receives the mean. Senders and watchers are the participants.
    reducer   A participant that receives one shard (a slice) from every sender, averages it, and sends the
              result to all participants.
    volunteer In a public run, a peer without an invitation. It stays at the edge (standings.py).

Any peer that holds the plan and every shard of the mean derives the same commit by itself, so there is no
vote. Peers that lose touch may make different commits, and `Head.outweighs` says which branch then stands.

These values are immutable, so any thread may read them. A commit's id is the hash of its JSON, and plans and
heads are sent to other peers. So their fields must keep their names and order, and a new one needs a default.
"""

import hashlib
import math
import operator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, Field, TypeAdapter

from dht.addresses import PeerId
from peer.config.spec import known_codec
from peer.types import MAX_MEMBERS, Count, Deal, Digest, Flag

MAX_PEERS = 128  # in one all-reduce
MAX_EDGE_PEERS = 256  # of one core peer
MAX_UNPROVEN = 128  # of those, in a public run
MAX_LATE_ROUNDS = 2  # by which an update may miss its own round, and still count
MAX_STEPS_A_SECOND = 100_000  # far beyond any real peer's
PROVEN_POINTS = 5  # of a volunteer's standing
MIN_POINTS, MAX_POINTS = -8, 14
MAX_HALVINGS = 2  # of a merge's step
MAX_CORPORA = MAX_MEMBERS + 1024  # Each member may have its own.
NO_GRADIENT = "0" * 64  # in place of the digest of a mean, as in commit 0

Peers = Annotated[tuple[PeerId, ...], Field(max_length=MAX_PEERS)]
# Small enough that sums of them over any real run still fit a Count.
Amount = Annotated[int, Field(ge=0, lt=2**40)]
SuspensionReason = Literal["slow", "unresponsive", "non-finite", "huge"]
Lateness = Annotated[int, Field(ge=0, le=MAX_LATE_ROUNDS)]
Norm = Annotated[int, Field(ge=0, le=0x7F80)]  # the bits of a bf16, since an id hashes no float
Points = Annotated[int, Field(ge=MIN_POINTS, le=MAX_POINTS)]
CodecName = Annotated[str, Field(max_length=32), AfterValidator(known_codec)]
_IF_ANY = Field(exclude_if=operator.not_)
ByCorpus = Annotated[tuple[tuple[Digest, Count], ...], Field(max_length=MAX_CORPORA)]
# The corpora of which under half of data.max_epochs is read, each with the peer that last read it.
Unread = Annotated[tuple[tuple[Digest, PeerId], ...], Field(max_length=MAX_PEERS)]


@dataclass(frozen=True, slots=True, order=True)
class Attempt:
    """Attempts are ordered, and a peer that has answered one never applies an older one."""

    counter: Count
    leader: PeerId


@dataclass(frozen=True, slots=True)
class Member:
    peer: PeerId
    tokens: Amount
    steps: Amount
    corpus: Digest  # of the text that it trained on
    via: Annotated[PeerId | None, _IF_ANY] = None  # the core peer that holds its update, unless it does
    late: Annotated[Lateness, _IF_ANY] = 0  # the commits that there have been since it began the update
    # As its holder measured it. None: the update travels alone, so the reducers measure it.
    norm: Annotated[Norm | None, Field(exclude_if=lambda norm: norm is None)] = None
    # The leader's limits on it (limits.py):
    claimed: Annotated[tuple[Amount, Amount] | None, _IF_ANY] = None  # tokens and steps, if they were capped
    clip: Annotated[Annotated[int, Field(ge=1, lt=0x3F80)] | None, _IF_ANY] = None  # a factor, as a `Norm`
    weight: Annotated[Annotated[Amount, Field(ge=1)] | None, _IF_ANY] = None  # in tokens, if it is unproven

    @property
    def counted_tokens(self) -> int:
        return self.weight or self.tokens

    def as_offered(self) -> "Member":
        tokens, steps = self.claimed or (self.tokens, self.steps)
        return Member(self.peer, tokens, steps, self.corpus, self.via, self.late, self.norm)


class Standing(NamedTuple):
    """How a volunteer's updates have done in the spot checks."""

    peer: PeerId
    points: Points
    round: Count  # in which it trained the last of them


class CorePeer(NamedTuple):
    peer: PeerId
    share: Annotated[int, Field(ge=1, le=1024)]  # It takes edge peers in proportion to this.


@dataclass(frozen=True, slots=True)
class Shard:
    """The chunks of an update, from `start` up to `stop`, that one reducer averages."""

    reducer: PeerId
    start: Count
    stop: Count


@dataclass(frozen=True, slots=True)
class Suspension:
    """A peer that is kept out of the core up to and including round `until`, unless the run needs it."""

    peer: PeerId
    until: Count
    counter: Count  # of the attempt in which it was suspended
    strikes: Annotated[int, Field(ge=0, le=16)]  # how often it has lately been suspended
    reason: SuspensionReason


Suspensions = Annotated[tuple[Suspension, ...], Field(max_length=MAX_PEERS)]


@dataclass(frozen=True, slots=True)
class Merge:
    """The work of a lost branch that the run lacked: tokens by peer, and steps by corpus."""

    head: Digest  # that branch's last commit
    tokens: Annotated[tuple[tuple[PeerId, Amount], ...], Field(min_length=1, max_length=MAX_MEMBERS)]
    steps: Annotated[tuple[tuple[Digest, Amount], ...], Field(max_length=MAX_MEMBERS)]
    halvings: Annotated[int, Field(ge=0, le=MAX_HALVINGS), _IF_ANY] = 0  # of its step, lest that do harm


@dataclass(frozen=True)
class Plan:
    """Written by the leader with `make_plan`, and checked by all who follow it with `check_plan`."""

    round: Count
    parent: Digest  # commit 0 has the run id here
    parent_state: Digest  # commit 0 has the initial state's hash here
    owner: PeerId
    attempt: Attempt
    members: Annotated[tuple[Member, ...], Field(max_length=MAX_MEMBERS)]
    watchers: Peers
    shards: Annotated[tuple[Shard, ...], Field(min_length=1, max_length=MAX_PEERS)]
    cursors: ByCorpus  # how far the run has read each
    total_tokens: Count  # of this round and all before it
    benched: Suspensions  # with those that have lately ended, whose strikes still count
    # Peers that all could reach, but that got no shard. They take their turn at leading, like the reducers.
    spares: Annotated[Peers, Field(exclude_if=operator.not_)] = ()
    last: Flag = False  # every member's text is spent, and none is unread, so the run ends here
    orders: Annotated[Count, Field(exclude_if=operator.not_)] = 0  # how many orders its leader knew
    # The core of the next round. Commit 0 and those of protocol 1 name none, so any reachable peer may be it.
    core: Annotated[tuple[CorePeer, ...], Field(max_length=MAX_PEERS), _IF_ANY] = ()
    standby: Annotated[Peers, _IF_ANY] = ()  # the reachable edge peers that are next in line for the core
    retries: Annotated[Count, _IF_ANY] = 0  # the all-reduces of this round that had failed before
    unread: Annotated[Unread, _IF_ANY] = ()
    waits: Flag = False  # The run would end here, but for the unread corpora.
    merge: Annotated[Merge | None, _IF_ANY] = None
    # Of every member that is a volunteer, and of other volunteers as far as there is room.
    standings: Annotated[tuple[Standing, ...], Field(max_length=MAX_MEMBERS), _IF_ANY] = ()
    # Of this round's updates and mean, and of the next round's. None: the spec's.
    codec: Annotated[CodecName | None, _IF_ANY] = None
    next_codec: Annotated[CodecName | None, _IF_ANY] = None

    @property
    def changes_codec(self) -> bool:
        """No update from before such a commit fits a later one."""
        return self.merge is None and self.codec != self.next_codec

    @cached_property
    def points(self) -> dict[str, int]:
        return {each.peer: each.points for each in self.standings}

    @cached_property
    def proven(self) -> frozenset[str]:
        return frozenset(each.peer for each in self.standings if each.points >= PROVEN_POINTS)

    @cached_property
    def member_ids(self) -> tuple[str, ...]:
        return tuple(member.peer for member in self.members)

    @cached_property
    def groups(self) -> dict[str, tuple[Member, ...]]:
        """The members whose updates each sender brings to the all-reduce."""
        groups: dict[str, list[Member]] = {}
        for member in self.members:
            groups.setdefault(member.via or member.peer, []).append(member)
        return {sender: tuple(group) for sender, group in groups.items()}

    @cached_property
    def senders(self) -> tuple[str, ...]:
        return tuple(self.groups)

    def sends_alone(self, sender: str) -> bool:
        """Whether it brings only its own update. Otherwise it sends a bundle of those that it holds."""
        return [member.peer for member in self.groups[sender]] == [sender]

    @cached_property
    def core_ids(self) -> tuple[str, ...]:
        return tuple(each.peer for each in self.core)

    @cached_property
    def reducers(self) -> tuple[str, ...]:
        return tuple(shard.reducer for shard in self.shards)

    @cached_property
    def participants(self) -> tuple[str, ...]:
        return self.senders + self.watchers

    def needed_by(self, peer: str) -> set[str]:
        """The others whose bytes `peer` cannot finish without."""
        return {*self.reducers, *(self.senders if peer in self.reducers else ())} - {peer}

    @cached_property
    def by_peer(self) -> dict[str, Member]:
        return {member.peer: member for member in self.members}

    @cached_property
    def credits(self) -> dict[str, int]:
        """The tokens that this commit adds, by the peer that trained on them."""
        return dict(self.merge.tokens) if self.merge else {each.peer: each.tokens for each in self.members}

    def tokens_of(self, peer: str) -> int:
        return self.credits.get(peer, 0)


@dataclass(frozen=True, slots=True, order=True)
class UpdateSize:
    """The norm of an update of this many steps, rounded up to a power of two. An id hashes no float."""

    log2_norm: Annotated[int, Field(ge=-600, le=600)]
    steps: Annotated[Amount, Field(ge=1)]


@dataclass(frozen=True)
class Verdict:
    """What each participant concludes about the updates. If any is rejected, the round is tried again."""

    rejected: dict[str, SuspensionReason]
    recent: UpdateSize | None = None  # for the commit


@dataclass(frozen=True)
class Commit:
    plan: Plan
    gradient: Digest  # of the encoded mean
    recent: Annotated[UpdateSize | None, Field(exclude_if=operator.not_)] = None  # see verdicts.py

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
        """Which units of its corpus `peer` reads next, or None if it was no member with this corpus."""
        readers = [member.peer for member in self.plan.members if member.corpus == corpus]
        if peer not in readers:
            return None
        return Deal(dict(self.plan.cursors).get(corpus, 0) + readers.index(peer), len(readers))


_COMMIT = TypeAdapter(Commit)


@dataclass(frozen=True, slots=True)
class Head:
    """Two heads are equal, and their peers share a round, only if commit and state hash are both equal."""

    commit: Digest
    state: Digest
    round: Count = field(compare=False)
    total_tokens: Count = field(compare=False)
    parent: Digest = field(compare=False)
    attempt: Attempt = field(compare=False)
    last: Flag = field(default=False, compare=False)
    orders: Annotated[Count, Field(exclude_if=operator.not_)] = field(default=0, compare=False)

    def outweighs(self, other: "Head | None") -> bool:
        """The fork rule: more tokens win. Every commit adds some, so it outweighs its own ancestors too."""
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
    """The numbers that the protocol goes by: the run spec's, unless the owner has ordered others."""

    rounds: int
    chunks: int  # in an update
    min_peers: int
    grace_seconds: float  # how long a round stays open after the first peer has finished training
    timeout_seconds: float  # of silence from a peer, or without progress in an all-reduce
    max_sync_seconds: float  # for a whole all-reduce
    lr_scale: float = 1.0  # on the inner learning rate
    core_peers: int = 8  # at most
    update_bytes: int = 0  # of one encoded update
    public: bool = False  # Peers without an invitation take part, as volunteers.
    round_steps: int = 0  # inner.steps
    round_seconds: float = 0  # 0: rounds are not timed.
    # Steps are reported in the spec's batches, so that they can be added up across an order for another size.
    spec_batch_size: int = 1
    batch_size: int = 1
    steps: int = 0  # the most that a round has ever been allowed. 0: no limit is known.
    step_tokens: int = 0  # the most in one step. 0: no limit is known, as with scripts.
    max_epochs: float = 0  # 0: no such limit
    epochs_order: int = 0  # the number of the newest order that has set that
    codec: str | None = None  # as ordered
    codec_sizes: tuple[tuple[str, int, int], ...] = ()  # each codec's name, `chunks` and `update_bytes`

    @property
    def most_steps(self) -> int:
        """That a round can have under these very rules, in the spec's batches."""
        steps = self.round_seconds * MAX_STEPS_A_SECOND or self.round_steps
        return math.ceil(steps * self.batch_size / self.spec_batch_size)

    def with_sizes_of(self, codec: str | None) -> "Rules":
        """For the spec's own rules. A commit says which codec holds, and not the orders that we know."""
        for name, chunks, update_bytes in self.codec_sizes:
            if name == codec:
                return replace(self, chunks=chunks, update_bytes=update_bytes)
        return self

    @property
    def heartbeat_seconds(self) -> float:
        return self.timeout_seconds / 4

    def update_seconds(self, mbps: float) -> float:
        """How long one update takes on such a link."""
        return 8e-6 * self.update_bytes / mbps

    def ends_at(self, head: Head) -> bool:
        return (head.last and head.orders >= self.epochs_order) or head.round >= self.rounds

    def wait_limit(self, *, busy: bool) -> float:
        """How long a connected peer may hold us up: longer than any deadline that it may be waiting on."""
        return 2 * self.timeout_seconds + (self.max_sync_seconds if busy else self.grace_seconds)
