"""The few types that packages share although none of them may import the other.

There are three groups: small value types, the rule for what a name or any printed text may hold, and the
events in which a peer reports what it does. Events are immutable, so they can be passed between threads. The
display prints them, and metrics.jsonl stores them under their fields' names, which therefore must not change.
"""

import operator
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

MAX_MEMBERS = 2048  # in one commit, and online in one run

# SHA-256, in hexadecimal.
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
ShortId = Annotated[str, Field(pattern=r"^[0-9a-f]{12}$")]  # how a commit's id begins
Count = Annotated[int, Field(ge=0, lt=2**63)]
# A boolean that is left out of a message unless it is true.
Flag = Annotated[bool, Field(exclude_if=operator.not_)]

# The trained parameters' names and shapes, in the order in which the flat shared state holds them.
Layout = tuple[tuple[str, tuple[int, ...]], ...]
# A set of numbers, as (start, stop, step) ranges.
Runs = tuple[tuple[int, int, int], ...]

# How documents and chats share a sequence. None is a run that was founded without the choice.
Packing = Literal["masked", "padded", "joined"] | None
# Set in the id of a document's or a chat's last token, where no later token may attend across it.
BOUNDARY = 1 << 30

MAX_NAME = 64  # characters

# These are listed, because `str.isprintable` also rejects the joiners and spaces that many scripts and emoji
# are spelt with, and every character that is newer than this Python.
_CONTROLS = re.compile(
    r"(?P<flag>\U0001f3f4[\U000e0030-\U000e007a]{3,7}\U000e007f)"  # Scotland's, say: the one use of tags
    r"|[\x00-\x1f\x7f-\x9f\u2028\u2029"  # escapes and line breaks
    r"\u061c\u200e\u200f\u202a-\u202e\u2066-\u206f"  # changes of direction
    r"\ufeff\ufff9-\ufffb\U000e0000-\U000e007f"  # the byte-order mark, and what hides text
    r"\ud800-\udfff\ufffe\uffff]"  # not characters at all
)
# Letters, symbols and reserved characters that are drawn as nothing.
_BLANKS = re.compile(r"[\u115f\u1160\u2065\u2800\u3164\uffa0\ufff0-\ufff8\U000e0080-\U000e0fff]")


def replace_controls(text: str, replacement: Callable[[str], str]) -> str:
    """Replaces each character that a terminal or a browser would obey instead of showing."""
    return _CONTROLS.sub(lambda found: found["flag"] or replacement(found[0]), text)


def is_name(text: str) -> bool:
    """Whether it has 1 to 64 characters, of which none is a control and at least one can be seen."""
    kinds = set(map(unicodedata.category, _BLANKS.sub("", text)))
    visible = bool(kinds - {"Zs", "Cf", "Mn", "Me"})  # spaces, joiners, and marks with no letter to sit on
    return visible and len(text) <= MAX_NAME and replace_controls(text, lambda _: "") == text


@dataclass(frozen=True)
class Deal:
    """A member's share of a corpus for one round: the units first, first + stride, first + 2 * stride..."""

    first: int
    stride: int


# Events


@dataclass(frozen=True)
class Started:
    """The peer is online, and can be reached at these addresses."""

    peer_id: str
    addresses: tuple[str, ...]
    device: str = ""


@dataclass(frozen=True)
class Adopted:
    """The peer has taken on a whole shared state, instead of reaching it by an outer step."""

    run_id: str
    round: int
    commit: str
    state_hash: str
    reason: Literal["found", "resume", "join", "behind", "fork", "repair", "rollback"]


@dataclass(frozen=True)
class RoundApplied:
    """A round is over, and its outer step has been applied to the shared weights."""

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
    tier: Literal["core", "edge"] = "core"  # this peer's, in that round
    attempts: int = 1  # the all-reduces that the round took
    merged: str | None = None  # the head of the lost branch, if this commit took one in instead of updates


@dataclass(frozen=True)
class Evaluated:
    """The loss of the shared weights on this peer's validation text."""

    round: int
    val_loss: float
    held_out: bool = True  # If not, this peer also trains on that text.
    val_error: float | None = None  # the standard error of the loss. None: there is only one sequence.


@dataclass(frozen=True)
class SampleGenerated:
    """What the shared weights make of one of eval.prompts."""

    round: int
    prompt: str
    text: str


@dataclass(frozen=True)
class DataRead:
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
    """The peer has left the run. This is its last event."""

    reason: str


Event = Started | Adopted | RoundApplied | Evaluated | SampleGenerated | DataRead | Notice | Stopped
