"""What peers tell each other about rounds, and how that is encoded.

There are three messages. Every peer sends its `Status` to all that it is connected to, whenever that changes
and as a heartbeat. A leader sends its `Plan` to the peers that it has called. Anyone passes on the owner's
`AdminLog`. A status says how things are rather than what happened. So only the newest from each peer matters,
no message needs an answer or a retry, and a new connection needs no history.

The network thread calls `encode` and `decode`. The bytes come from other machines, so every field is bounded.
Field names are part of the wire format, which tests/golden pins.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any, Generic, TypeVar, cast

from pydantic import Field, TypeAdapter, ValidationError

from dht.addresses import PeerId
from peer.errors import PeerFault
from peer.protocol.commit import Attempt, Head, Peers, Plan, Suspensions
from peer.protocol.orders import AdminLog
from peer.types import Digest, Flag

VERSION = 2
MAX_MESSAGE_BYTES = 256 * 1024

T = TypeVar("T")
Session = Annotated[str, Field(max_length=32)]  # new at each start of a peer
Uptime = Annotated[float, Field(ge=0, le=1e10)]  # seconds since then
Positive = Annotated[int, Field(ge=1, lt=2**40)]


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
    """Describes a finished update. The update itself travels only in the all-reduce."""

    tokens: Positive
    steps: Positive
    corpus: Digest
    cursor: Annotated[int, Field(ge=0, lt=2**62)]  # one past the furthest unit of text that it read
    spent: Flag = False  # with this, its text has been read data.max_epochs times


@dataclass(frozen=True, slots=True)
class Offer:
    """A peer's answer to a leader's call."""

    contribution: Contribution | None  # None: it has no whole step, and can only watch
    unreached: Peers  # called peers that it has no connection with
    blames: PeerId | None  # who held up its last attempt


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
    mbps: Annotated[float, Field(ge=1e-3, le=1e6)] | None = None  # as stated by its user
    rejected: bool = False  # It finished that attempt and rejected an update, but still sends what it owes.
    outpaced: bool = False  # cannot catch up unless the run waits for it


Message = Status | Plan | AdminLog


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
    Plan: (b"P", WireFormat(TypeAdapter(Plan))),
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
