"""What the status stream carries: one peer's view of the whole run, and the pages of its history."""

from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, TypeAdapter

from dht.addresses import PeerId
from dht.channel import Channel
from peer.protocol.commit import MAX_PEERS, BenchReason, Head
from peer.protocol.messages import Wire
from peer.storage.history import MAX_PAGE_BYTES, MAX_PAGES, Figure, PageEntry, Row, decode_page
from peer.storage.notes import Name
from peer.storage.tally import MAX_ENTRIES
from peer.swarm.chronicle import KEPT_MARKS, Mark, Samples
from peer.swarm.news import Profile
from peer.types import Count

MAX_QUESTION_BYTES = 256
MAX_SUMMARY_BYTES = 1024 * 1024
MAX_DOING = 256
MAX_RATE = 1e18

Activity = Literal["starting", "training", "waiting", "syncing", "catching up", "helping"]
Rate = Annotated[float, Field(ge=0, le=MAX_RATE)]


@dataclass(frozen=True)
class Question:
    page: Annotated[int, Field(ge=0, lt=MAX_PAGES)] | None = None  # None: the summary
    watching: bool = False  # The asker will ask again, so a peer of a finished run waits for it to.


@dataclass(frozen=True)
class Seen:
    """A peer that is online."""

    peer: PeerId
    profile: Profile
    mark: Mark | None
    activity: Activity
    listens: bool
    benched: BenchReason | None = None
    silent_seconds: Figure | None = None  # once it has missed a heartbeat
    tokens_per_second: Rate | None = None  # while it trained, in its last round
    train_loss: Figure | None = None
    mbps: Annotated[float, Field(ge=1e-3, le=1e6)] | None = None  # as stated by its user


class Credit(NamedTuple):
    peer: PeerId
    name: Name
    tokens: Count


@dataclass(frozen=True)
class Trend:
    """The newest losses, and the pace of the last few rounds."""

    train_loss: Figure | None = None
    val_loss: Figure | None = None
    val_round: Count | None = None
    epochs: Figure | None = None
    tokens_per_second: Rate | None = None
    round_seconds: Figure | None = None
    sync_share: Annotated[float, Field(ge=0, le=1)] | None = None
    seconds_left: Rate | None = None


class Rollback(NamedTuple):
    number: Count  # how many the owner has ordered
    round: Count  # that the newest went back to


@dataclass(frozen=True)
class Summary:
    head: Head | None  # None: it has no model yet
    rounds: Count
    min_peers: Count
    doing: Annotated[str, Field(max_length=MAX_DOING)]
    head_seconds: Figure  # since the head last moved
    marks: Annotated[tuple[Mark, ...], Field(max_length=KEPT_MARKS)]
    trend: Trend
    peers: Annotated[tuple[Seen, ...], Field(min_length=1, max_length=MAX_PEERS)]  # itself first
    credits: Annotated[tuple[Credit, ...], Field(max_length=MAX_ENTRIES)]
    samples: Samples
    pages: Annotated[tuple[PageEntry, ...], Field(max_length=MAX_PAGES)]
    session: Annotated[str, Field(max_length=32)]  # new at each start, like the pages' stamps
    rollback: Rollback | None = None  # once the head obeys it
    leaving: bool = False  # The run is finished, and this peer stays only until its watchers have read this.

    @property
    def finished(self) -> bool:
        return self.head is not None and self.head.round >= self.rounds

    @property
    def rollbacks(self) -> int:
        return self.rollback.number if self.rollback else 0


QUESTION = Wire(TypeAdapter(Question), terse=True)
SUMMARY = Wire(TypeAdapter(Summary), max_values=2**17, terse=True)  # Commas in names count too.


async def ask_summary(channel: Channel, *, watching: bool = False) -> Summary:
    await channel.send(QUESTION.encode(Question(watching=watching)))
    return SUMMARY.decode(await channel.receive(MAX_SUMMARY_BYTES))


async def ask_page(channel: Channel, number: int, *, watching: bool = False) -> list[Row]:
    await channel.send(QUESTION.encode(Question(number, watching)))
    return decode_page(await channel.receive(MAX_PAGE_BYTES))
