"""What peers tell each other about rounds, and how that is encoded.

There are five messages. Every peer sends its `Status` to all that it is connected to, whenever that changes
and as a heartbeat. A leader sends its `Plan` to the peers that it has called. Anyone passes on the owner's
`AdminLog`. A core peer sends an `UpdateRefused` or a `MergeRefused` to an edge peer whose update or merge
will never count. A status says how things are rather than what happened. So only the newest from each peer
matters, no message needs an answer or a retry, and a new connection needs no history.

The network thread calls `encode` and `decode`. The bytes come from other machines, so every field is bounded.
Field names are part of the wire format, which tests/golden pins.
"""

import operator
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Annotated, Any, Generic, Literal, TypeVar, cast

from pydantic import Field, TypeAdapter, ValidationError

from dht.addresses import PeerId, Signature
from peer.errors import PeerFault
from peer.protocol.commit import (
    MAX_EDGE_PEERS,
    MAX_PEERS,
    Amount,
    Attempt,
    Head,
    Lateness,
    Norm,
    Peers,
    Plan,
    Points,
    Suspensions,
)
from peer.protocol.orders import AdminLog
from peer.types import MAX_MEMBERS, Count, Digest, Flag

VERSION = 2
MAX_MESSAGE_BYTES = 1536 * 1024
MAX_PLAN_VALUES = 26 * MAX_MEMBERS
MAX_CHECKED = 2 * MAX_EDGE_PEERS  # volunteers, in one offer

T = TypeVar("T")
Session = Annotated[str, Field(max_length=32)]  # new at each start of a peer
Uptime = Annotated[float, Field(ge=0, le=1e10)]  # seconds since then
Positive = Annotated[int, Field(ge=1, lt=2**40)]
Mbps = Annotated[float, Field(ge=1e-3, le=1e6)]
Seconds = Annotated[float, Field(ge=0, le=1e10)]
# Why a core peer does not take an update. All but the first three are for volunteers (standings.py).
RefusalReason = Literal[
    "expired", "non-finite", "huge", "empty", "copied", "harmful", "unclear", "unchecked", "probation"
]


class Work(StrEnum):
    """How far a peer's own training has come in this round."""

    NONE = "none"  # does not train
    STARTED = "started"  # no whole step yet
    STEPPED = "stepped"
    DONE = "done"  # stopped, with its update ready


class Phase(StrEnum):
    """Where a peer is in the agreement on this round. round.py draws the transitions."""

    IDLE = "idle"  # in no attempt
    CALLED = "called"  # has answered a call, and awaits the plan
    REDUCING = "reducing"  # lasts until the commit is applied
    FETCHING = "fetching"  # its head is about to change


@dataclass(frozen=True, slots=True)
class Contribution:
    """Describes a finished update. The update itself travels on streams of its own."""

    tokens: Positive
    steps: Positive
    corpus: Digest
    cursor: Annotated[int, Field(ge=0, lt=2**62)]  # one past the furthest unit of text that it read
    spent: Flag = False  # with this, its text has been read data.max_epochs times
    unread: Flag = False  # even with this, it has been read under half as often
    norm: Annotated[Norm, Field(exclude_if=operator.not_)] = 0  # as its peer estimates it. 0: not known
    epochs_order: Annotated[Count, Field(exclude_if=operator.not_)] = 0  # under which `spent` was judged


@dataclass(frozen=True, slots=True)
class UpdateInfo:
    """One update of one peer, with the head that it was trained from."""

    contribution: Contribution
    round: Count
    commit: Digest
    state: Digest
    serial: Count  # differs between the updates of one process


@dataclass(frozen=True, slots=True)
class HeldUpdate:
    """An update that a core peer has on its disk, whole."""

    peer: PeerId
    contribution: Contribution
    late: Lateness
    norm: Norm


@dataclass(frozen=True, slots=True)
class Nominee:
    """A reachable edge peer, as its core peer puts it forward for the next core."""

    peer: PeerId
    steady: Flag = False
    mbps: Mbps | None = None
    measured_mbps: Mbps | None = None


@dataclass(frozen=True, slots=True)
class Offer:
    """A peer's answer to a leader's call. In a status that has no attempt, it is a standing offer."""

    contribution: Contribution | None  # None: it has no whole step, or its update is among `held`
    unreached: Peers  # called peers that it has no connection with
    blames: PeerId | None  # who held up its last attempt
    held: Annotated[tuple[HeldUpdate, ...], Field(max_length=MAX_EDGE_PEERS + 1)] = ()
    nominees: Annotated[tuple[Nominee, ...], Field(max_length=MAX_PEERS)] = ()
    retries: Amount = 0  # the all-reduces of this round that it has seen fail
    # Of each volunteer whose update it holds or has refused, after the check.
    points: Annotated[tuple[tuple[PeerId, Points], ...], Field(max_length=MAX_CHECKED)] = ()


@dataclass(frozen=True, slots=True)
class EdgeSummary:
    """How far a core peer's edge peers have come in this round. Only other core peers are told."""

    peers: Amount = 0  # that have a model
    trainers: Amount = 0
    ready: Amount = 0  # have a whole step, or have uploaded an update
    training: Amount = 0  # have not finished, and get their grace
    held: Amount = 0  # have uploaded an update
    finished: Flag = False  # One of them has finished training.
    collecting: Flag = False  # The core peer still waits for an upload.
    transfer_seconds: Seconds | None = None  # the median of its trainers'. None: most have not uploaded yet.
    # In a public run: the trainers that are invited or proven, and those of them that have finished.
    trusted: Amount = 0
    trusted_done: Amount = 0


@dataclass(frozen=True, slots=True)
class MergeOffer:
    """A peer has a lost branch to merge. Its core peer fetches the rest."""

    head: Head  # of that branch
    base: Digest  # the commit that it was compared with
    gradient: Digest  # of the encoded step towards it


@dataclass(frozen=True, slots=True)
class Status:
    """All that the others need to know of a peer. Its call or its offer is a part of this."""

    head: Head | None  # None: it has no model yet
    work: Work
    phase: Phase
    listens: bool  # accepts connections
    checked: bool = False  # stands by its state hash in a dispute
    can_lead: bool = False
    follows: PeerId | None = None  # the leader that it has chosen, which may be itself
    attempt: Attempt | None = None  # the newest that it answered at this head
    called: Peers = ()  # the peers that a leader asks to join its attempt
    offer: Offer | None = None
    benched: Suspensions = ()  # the suspensions that it has learnt of since this head
    held_by: PeerId | None = None  # whom a leader waits for before it can call
    mbps: Mbps | None = None  # as stated by its user
    rejected: bool = False  # It finished that attempt and rejected an update, but still sends what it owes.
    outpaced: bool = False  # cannot catch up unless the run waits for it
    measured_mbps: Mbps | None = None  # the slower direction of its link
    transfer_seconds: Seconds | None = None  # for its last update and mean. None: it has sent no update yet.
    core: bool = False
    merging: bool = False  # It prepares, offers or checks a merge, so a finished run is not over yet.
    signature: Signature | None = None  # of its head, by an invited peer of a public run (signed_heads.py)
    # Of a core peer:
    closing: bool = False  # Training is over, so its edge peers should upload.
    edge: EdgeSummary | None = None
    swarm_size: Amount = 0  # the peers that have a model, in both tiers
    leads_merge: bool = False  # It has a merge to commit, so it is the leader.
    # Of an edge peer:
    via: PeerId | None = None  # its core peer
    steady: bool = False  # It has been there for long enough to join the core.
    merge: MergeOffer | None = None

    def for_edge_peers(self) -> "Status":
        """Without the parts that grow with the swarm."""
        return replace(self, called=(), offer=None, benched=(), held_by=None, edge=None)

    def from_volunteer(self) -> "Status":
        """Only the parts that an edge peer needs, so that a volunteer has no voice in a round."""
        return Status(
            self.head,
            self.work,
            Phase.FETCHING if self.phase is Phase.FETCHING else Phase.IDLE,
            self.listens,
            mbps=self.mbps,
            outpaced=self.outpaced,
            measured_mbps=self.measured_mbps,
            transfer_seconds=self.transfer_seconds,
            via=self.via,
        )


@dataclass(frozen=True, slots=True)
class UpdateRefused:
    update: UpdateInfo
    reason: RefusalReason
    commit: Digest  # the sender's head


@dataclass(frozen=True, slots=True)
class MergeRefused:
    offer: MergeOffer
    reason: Literal["worse", "stale"]  # A stale one may be prepared again.


Message = Status | Plan | AdminLog | UpdateRefused | MergeRefused


@dataclass(frozen=True, slots=True)
class NewSession:
    """Tells a peer that another process has shown its key. It is no part of a round."""

    session: Session
    uptime: Uptime
    proof: Digest | None = None  # in the answer


class WireFormat(Generic[T]):
    """The JSON form of one type. Whatever the bytes, decoding gives a value or a PeerFault."""

    def __init__(self, adapter: TypeAdapter[T], max_values: int = 8192, *, terse: bool = False) -> None:
        """A terse form leaves out the fields that have their defaults."""
        self._adapter, self._max_values, self._terse = adapter, max_values, terse

    def encode(self, value: T) -> bytes:
        return self._adapter.dump_json(value, exclude_defaults=self._terse)

    def decode(self, data: bytes) -> T:
        # Counted first, since each value that fails costs the validator kilobytes.
        if sum(map(data.count, (b",", b"[", b"{"))) > self._max_values:
            raise PeerFault("sent a message with too many values")
        try:
            return self._adapter.validate_json(data, strict=True)
        except ValidationError as error:
            raise PeerFault(f"sent a malformed {error.title[:40]}") from None


ADMIN_LOG = WireFormat(TypeAdapter(AdminLog), terse=True)

# A message is one byte for its kind, and then its JSON.
_KINDS: dict[type, tuple[bytes, WireFormat[Any]]] = {
    Status: (b"S", WireFormat(TypeAdapter(Status), terse=True)),
    Plan: (b"P", WireFormat(TypeAdapter(Plan), MAX_PLAN_VALUES)),
    UpdateRefused: (b"R", WireFormat(TypeAdapter(UpdateRefused))),
    MergeRefused: (b"M", WireFormat(TypeAdapter(MergeRefused))),
    AdminLog: (b"C", ADMIN_LOG),
    NewSession: (b"N", WireFormat(TypeAdapter(NewSession))),
}


def encode(message: Message | NewSession) -> bytes:
    kind, wire_format = _KINDS[type(message)]
    return kind + wire_format.encode(message)


def decode(data: bytes) -> Message | NewSession:
    for kind, wire_format in _KINDS.values():
        if data[:1] == kind:
            return cast("Message | NewSession", wire_format.decode(data[1:]))
    raise PeerFault("sent a message of an unknown kind")
