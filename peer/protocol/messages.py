"""The protocol's messages: a Status, which every peer keeps all others told of, a Plan, and a Charter.

A status says how things are rather than what happened, so only the newest one from each peer
matters, and a new link needs no history.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Generic, TypeVar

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
    NONE = "none"  # does not train
    STARTED = "started"  # no whole step yet
    STEPPED = "stepped"
    DONE = "done"  # stopped, with its outer gradient ready


class Phase(StrEnum):
    IDLE = "idle"  # in no attempt
    CALLED = "called"  # has answered a call, and awaits the plan
    REDUCING = "reducing"  # lasts until the commit is applied
    FETCHING = "fetching"  # its head is about to change


@dataclass(frozen=True, slots=True)
class Contribution:
    tokens: Positive
    steps: Positive
    corpus: Digest
    cursor: Annotated[int, Field(ge=0, lt=2**62)]  # one past the furthest dealt unit that it took
    spent: Flag = False  # with this, its text has been read data.max_epochs times


@dataclass(frozen=True, slots=True)
class Offer:
    contribution: Contribution | None
    unreached: Peers  # called peers that it has no link with
    blames: PeerId | None  # who held up its last attempt


@dataclass(frozen=True, slots=True)
class Status:
    head: Head | None
    work: Work
    phase: Phase
    listens: bool  # accepts connections
    checked: bool = False  # stands by its state hash in a dispute
    can_lead: bool = False
    follows: PeerId | None = None
    attempt: Attempt | None = None  # the newest that it answered at this head
    called: Peers = ()  # a leader's call
    offer: Offer | None = None
    benched: Suspensions = ()  # since this head
    held_by: PeerId | None = None  # whom a leader waits for before it can call
    mbps: Annotated[float, Field(ge=1e-3, le=1e6)] | None = None  # as stated by its user
    rejected: bool = False  # an update of that attempt, having finished it, and still sends what it owes
    outpaced: bool = False  # cannot catch up unless the run waits for it


Message = Status | Plan | AdminLog


@dataclass(frozen=True, slots=True)
class NewSession:
    """Another process has shown your key. It shares the control stream, but is no part of a round."""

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


_STATUS = WireFormat(TypeAdapter(Status), terse=True)
_PLAN = WireFormat(TypeAdapter(Plan))
_NEW_SESSION = WireFormat(TypeAdapter(NewSession))
ADMIN_LOG = WireFormat(TypeAdapter(AdminLog), terse=True)


def encode(message: Message | NewSession) -> bytes:
    if isinstance(message, NewSession):
        return b"N" + _NEW_SESSION.encode(message)
    if isinstance(message, AdminLog):
        return b"C" + ADMIN_LOG.encode(message)
    return b"S" + _STATUS.encode(message) if isinstance(message, Status) else b"P" + _PLAN.encode(message)


def decode(data: bytes) -> Message | NewSession:
    if data[:1] == b"S":
        return _STATUS.decode(data[1:])
    if data[:1] == b"P":
        return _PLAN.decode(data[1:])
    if data[:1] == b"C":
        return ADMIN_LOG.decode(data[1:])
    if data[:1] == b"N":
        return _NEW_SESSION.decode(data[1:])
    raise PeerFault("sent a message of an unknown kind")
