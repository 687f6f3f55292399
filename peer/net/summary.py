"""The messages of the status stream, which gives one peer's view of the whole run to whoever asks.

An asker sends a `StatusRequest`, and gets either a `Summary` or one page of the history. `StatusServer`
answers. The askers are `peer.status`, `peer.check`, and peers that fill gaps in their own history. Any peer
may send anything, so every field has a bound. The fields' names are sent too, and must not change.

The second half reads the run's losses, speed and time left off the end of its history.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, TypeAdapter

from dht.addresses import PeerId, peer_id_of
from dht.channel import Channel
from peer.net.connections import MAX_LINKS
from peer.net.metrics_gossip import KEPT_MARKS, Mark, PeerProfile, Samples
from peer.protocol.commit import Head, SuspensionReason
from peer.protocol.messages import WireFormat
from peer.storage.history import MAX_PAGE_BYTES, MAX_PAGES, Figure, HistoryRow, PageEntry, decode_page
from peer.storage.notes import Name
from peer.types import Count

MAX_REQUEST_BYTES = 256
MAX_SUMMARY_BYTES = 1024 * 1024
MAX_CREDITS = 1024  # the largest contributors, to whom a summary adds the peers that it lists
MAX_DOING_LENGTH = 256
MAX_RATE = 1e18
TREND_ROUNDS = 10
STALL_FACTOR = 3  # A round that takes this many times the usual has stalled.

Activity = Literal["starting", "training", "waiting", "syncing", "catching up", "helping"]
Standing = Literal["invited", "proven", "unproven"]
Rate = Annotated[float, Field(ge=0, le=MAX_RATE)]


@dataclass(frozen=True)
class StatusRequest:
    page: Annotated[int, Field(ge=0, lt=MAX_PAGES)] | None = None  # None: the summary
    watching: bool = False  # The asker will ask again, so a peer of a finished run waits for it to.


@dataclass(frozen=True)
class PeerSummary:
    """A peer that is online."""

    peer: PeerId
    profile: PeerProfile
    mark: Mark | None
    activity: Activity
    listens: bool
    benched: SuspensionReason | None = None
    silent_seconds: Figure | None = None  # once it has missed a heartbeat
    tokens_per_second: Rate | None = None  # while it trained, in its last round
    train_loss: Figure | None = None
    mbps: Annotated[float, Field(ge=1e-3, le=1e6)] | None = None  # as stated by its user, or else measured
    core: bool = False
    edge_peers: Count = 0  # of a core peer, whose own summary lists them
    standing: Standing | None = None  # in a public run

    @property
    def own_addresses(self) -> list[str]:
        """Where it can be dialled. An address that it gives for another peer does not count."""
        return [each for each in self.profile.addresses if self.listens and peer_id_of(each) == self.peer]


class ContributorSummary(NamedTuple):
    """A peer that has had tokens accepted, whether or not it is still online."""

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
    """One peer's view of the run, which covers itself and every peer that it is linked with."""

    head: Head | None  # None: it has no model yet
    rounds: Count
    min_peers: Count
    doing: Annotated[str, Field(max_length=MAX_DOING_LENGTH)]
    head_seconds: Figure  # since the head last moved
    marks: Annotated[
        tuple[Mark, ...], Field(max_length=KEPT_MARKS)
    ]  # its newest heads, to compare others' with
    trend: Trend
    peers: Annotated[tuple[PeerSummary, ...], Field(min_length=1, max_length=1 + MAX_LINKS)]  # itself first
    credits: Annotated[tuple[ContributorSummary, ...], Field(max_length=MAX_CREDITS + 1 + MAX_LINKS)]
    samples: Samples
    pages: Annotated[tuple[PageEntry, ...], Field(max_length=MAX_PAGES)]
    session: Annotated[str, Field(max_length=32)]  # new at each start, like the pages' stamps
    rollback: Rollback | None = None  # once the head obeys it
    leaving: bool = False  # The run is finished, and this peer stays only until its watchers have read this.
    swarm_size: Count = 0  # with the peers that it is not linked with
    max_epochs: Figure = 0  # as it stands. 0: no such limit

    @property
    def finished(self) -> bool:
        return self.head is not None and self.head.round >= self.rounds

    @property
    def rollbacks(self) -> int:
        return self.rollback.number if self.rollback else 0


STATUS_REQUEST = WireFormat(TypeAdapter(StatusRequest), terse=True)
SUMMARY = WireFormat(TypeAdapter(Summary), max_values=2**17, terse=True)  # Commas in names count too.


async def ask_summary(channel: Channel, *, watching: bool = False) -> Summary:
    await channel.send(STATUS_REQUEST.encode(StatusRequest(watching=watching)))
    return SUMMARY.decode(await channel.receive(MAX_SUMMARY_BYTES))


async def ask_page(channel: Channel, number: int, *, watching: bool = False) -> list[HistoryRow]:
    await channel.send(STATUS_REQUEST.encode(StatusRequest(number, watching)))
    return decode_page(await channel.receive(MAX_PAGE_BYTES))


# The trend


def rate(amount: float, seconds: float | None) -> float | None:
    """The quotient, to six digits and within the bound of a `Rate`. None if there is no divisor."""
    return float(f"{min(amount / seconds, MAX_RATE):.6g}") if seconds else None


def tokens_per_second(rows: Sequence[HistoryRow]) -> float | None:
    timed = [row for row in rows if row.figures.seconds]
    return rate(sum(row.tokens for row in timed), sum(row.figures.seconds or 0 for row in timed))


def sync_share(rows: Sequence[HistoryRow]) -> float | None:
    syncing = sum(row.figures.sync_seconds or 0 for row in rows)
    return rate(syncing, syncing + sum(row.figures.train_seconds or 0 for row in rows))


def _usual_seconds(rows: Sequence[HistoryRow]) -> float:
    """The mean length of these rounds, without stalls, one of which would outweigh all the rest."""
    lengths = [row.figures.seconds or 0 for row in rows]
    limit = STALL_FACTOR * median_low(lengths)
    usual = [seconds for seconds in lengths if seconds <= limit]
    return rate(sum(usual), len(usual)) or 0.0


def trend_of(rows: Sequence[HistoryRow], rounds_left: float, max_epochs: float | None) -> Trend:
    """`rounds_left` is infinite in a run with no last round."""
    evaluated = next((row for row in reversed(rows) if row.figures.val_loss is not None), None)
    val_loss, val_round = (evaluated.figures.val_loss, evaluated.round) if evaluated else (None, None)
    # The very newest rounds may still await their members' reports.
    recent = [row for row in rows[-16 * TREND_ROUNDS :] if row.figures.seconds][-TREND_ROUNDS:]
    if not recent:
        return Trend(val_loss=val_loss, val_round=val_round)
    first, last = recent[0], recent[-1]
    seconds = _usual_seconds(recent)
    left, epochs = float(rounds_left), last.figures.epochs
    if max_epochs and epochs:
        # The epochs may run out before the rounds do, at the pace of the recent rounds.
        since, before = (first.round, first.figures.epochs or 0) if first is not last else (0, 0)
        if epochs > before:
            left = min(left, max(max_epochs - epochs, 0) * (last.round - since) / (epochs - before))
    return Trend(
        train_loss=last.figures.train_loss,
        val_loss=val_loss,
        val_round=val_round,
        epochs=epochs,
        tokens_per_second=tokens_per_second(recent),
        round_seconds=seconds,
        sync_share=sync_share(recent),
        seconds_left=rate(left * seconds, 1) if left < math.inf else None,
    )
