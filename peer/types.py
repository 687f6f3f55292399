"""The few values that sibling packages share."""

import operator
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

# SHA-256, in hexadecimal.
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
ShortId = Annotated[str, Field(pattern=r"^[0-9a-f]{12}$")]  # how a commit's id begins
Count = Annotated[int, Field(ge=0, lt=2**63)]
# Left out of a message unless it is true.
Flag = Annotated[bool, Field(exclude_if=operator.not_)]

# The trained parameters' names and shapes, in the order in which the flat shared state holds them.
Layout = tuple[tuple[str, tuple[int, ...]], ...]


@dataclass(frozen=True)
class Deal:
    """A member's share of a corpus for one round: the units first, first + stride, first + 2 * stride..."""

    first: int
    stride: int


@dataclass(frozen=True)
class Started:
    peer_id: str
    addresses: tuple[str, ...]
    device: str = ""


@dataclass(frozen=True)
class Adopted:
    run_id: str
    round: int
    commit: str
    state_hash: str
    reason: Literal["found", "resume", "join", "behind", "fork", "repair", "rollback"]


@dataclass(frozen=True)
class RoundApplied:
    run_id: str
    round: int
    commit: str
    state_hash: str
    members: tuple[str, ...]
    tokens: int
    total_tokens: int
    train_loss: float | None  # None if this peer took no step in the round
    train_seconds: float
    sync_seconds: float
    bytes_sent: int
    bytes_received: int
    epochs: float | None = None  # of this peer's text, in a run with data.max_epochs


@dataclass(frozen=True)
class Evaluated:
    round: int
    val_loss: float


@dataclass(frozen=True)
class Wrote:
    """What the shared weights make of one of eval.prompts."""

    round: int
    prompt: str
    text: str


Runs = tuple[tuple[int, int, int], ...]  # numbers, as (start, stop, step) ranges


@dataclass(frozen=True)
class Sampled:
    """The units that this peer began to read in a round. Unit n is in epoch n // units."""

    round: int
    corpus: str
    units: int
    dealt: Runs
    undealt: Runs
    wait_seconds: float  # that training stood still for data


@dataclass(frozen=True)
class Notice:
    """Something that the volunteer should know, such as why a round did not count their work."""

    kind: str
    message: str


@dataclass(frozen=True)
class Stopped:
    reason: str


Event = Started | Adopted | RoundApplied | Evaluated | Wrote | Sampled | Notice | Stopped
