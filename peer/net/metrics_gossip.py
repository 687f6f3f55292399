"""Shares each peer's losses, timings and samples with the others, and sums them up into the run's history.

`MetricsGossip` streams what this peer measures to every peer that it is linked with, and a core peer passes
its edge peers' measures on to the rest of the core. Any core peer can then answer `peer.status` for the whole
run, which covers the peers that nobody can dial, and a frozen peer holds up no answer. It costs an edge peer
about 100 bytes a round, and as much again for an evaluation. `MetricsAggregator` turns the commits and
everybody's measures into rows of the history.

The status server owns both, and they run on the network thread. No round waits for them. Nothing checks what
a peer reports, so training must never depend on it, and what is kept of each peer is bounded.
"""

import asyncio
import math
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import fmean, median_high
from typing import Annotated, NamedTuple

from pydantic import Field, TypeAdapter

from dht import presence
from dht.addresses import PeerId
from dht.channel import Channel, FrameTooLarge, NetworkError
from dht.node import Node
from dht.thread import TaskSet
from peer.errors import PeerFault
from peer.net.connections import ConnectionManager
from peer.net.handshake import stream
from peer.protocol.commit import MAX_EDGE_PEERS, Amount, Head
from peer.protocol.messages import WireFormat, Work
from peer.protocol.peers import PeerTable
from peer.report.display import plain
from peer.storage.checkpoints import Snapshot, short_id
from peer.storage.history import MAX_FIGURE, HistoryRow, MetricsHistory, RoundMetrics, on_branch
from peer.storage.notes import Name, Tally
from peer.types import (
    MAX_MEMBERS,
    Adopted,
    Count,
    Digest,
    Evaluated,
    Event,
    RoundApplied,
    SampleGenerated,
    ShortId,
    Started,
)

KEPT_MEASURES = 128  # of each peer, since they may come before or after the commit
FIRST_MEASURES = 32  # sent on a new link, since the history that the peer fetches may not have them yet
KEPT_IN_ALL = 2**16  # In a large swarm, fewer are kept of each peer.
MAX_RELAYED = 2 * MAX_EDGE_PEERS
KEPT_MARKS = 32
MAX_SAMPLES = 16
MAX_PROMPT, MAX_TEXT = 256, 1024
MAX_UPDATE_BYTES = 192 * 1024
UPDATE_SECONDS = 1.0  # between updates on one link, which matters only where rounds are shorter
FAULT_PAUSE_SECONDS = 60.0
LAST_UPDATE_SECONDS = 5.0  # that we wait at the end for a peer that does not answer


class Measure(NamedTuple):
    """What one peer reports of one round. It is sent again once that round's weights are evaluated."""

    round: Count
    commit: ShortId
    tokens: Amount
    figures: RoundMetrics


class Mark(NamedTuple):
    """A head in brief: enough to tell whether two peers hold the same model."""

    round: Count
    commit: ShortId
    state: Digest

    @classmethod
    def of(cls, head: Head) -> "Mark":
        return cls(head.round, short_id(head.commit), head.state)


@dataclass(frozen=True)
class Sample:
    """What the model wrote for one of `eval.prompts`."""

    round: Count
    prompt: Annotated[str, Field(max_length=MAX_PROMPT)]
    text: Annotated[str, Field(max_length=MAX_TEXT)]


Samples = Annotated[tuple[Sample, ...], Field(max_length=MAX_SAMPLES)]


@dataclass(frozen=True)
class PeerProfile:
    """What a peer says about itself."""

    name: Name = ""
    device: Name = ""
    addresses: presence.Addresses = ()
    shares_data: bool = False


@dataclass(frozen=True)
class MetricsUpdate:
    """The one message of the gossip. It holds only what has changed since the last on its stream."""

    profile: PeerProfile | None = None
    measures: Annotated[tuple[Measure, ...], Field(max_length=KEPT_MEASURES)] = ()
    samples: Samples = ()  # for peers that do not train, and so write none
    relayed: Annotated[tuple[tuple[PeerId, Measure], ...], Field(max_length=MAX_RELAYED)] = ()  # edge peers'

    def without(self, sent: "MetricsUpdate") -> "MetricsUpdate":
        old = {*sent.measures, *sent.relayed}
        return MetricsUpdate(
            None if self.profile == sent.profile else self.profile,
            tuple(measure for measure in self.measures if measure not in old),
            () if self.samples == sent.samples else self.samples,
            tuple(each for each in self.relayed if each not in old),
        )


METRICS_UPDATE = WireFormat(TypeAdapter(MetricsUpdate), max_values=2**15, terse=True)


class MetricsAggregator:
    """Keeps the history in step with this peer's head, and sums up each round's measures into its row.

    Measures may come in any order, before or after their commit. Nothing of a branch that lost stays.
    """

    def __init__(self, me: str, history: MetricsHistory) -> None:
        self.history = history
        self.head: Head | None = None
        self.tally = Tally()
        self.marks: deque[Mark] = deque(maxlen=KEPT_MARKS)  # the newest heads of this branch
        self.lineage: tuple[str, ...] = ()
        self.measures: dict[str, dict[str, Measure]] = {}  # by peer and commit, the newest last
        self.samples: tuple[Sample, ...] = ()
        self._me = me
        self._own: Measure | None = None  # at the head that the training thread has got to
        self._own_at: float | None = None

    def moved(self, snapshot: Snapshot) -> None:
        """The shared state is now this one, through a commit, a download or a rollback."""
        before, head, plan = self.head, snapshot.head, snapshot.commit.plan
        self.head, self.tally, self.lineage = head, snapshot.tally, snapshot.lineage
        if before is None or before.commit != head.parent:
            self.history.keep_only(head.round, self.lineage)
            self.marks.clear()
            if before and short_id(before.commit) not in self.lineage:
                self.samples = ()
        self.marks.append(Mark.of(head))
        members = map(sys.intern, plan.credits) if head.round else ()
        tokens = sum(plan.credits.values())
        self.history.merge([HistoryRow(head.round, short_id(head.commit), tokens, tuple(sorted(members)))])
        self._sum_up(head.round)

    def add_rows(self, rows: Sequence[HistoryRow]) -> None:
        """The rows come from a peer on our branch, which may have left that branch meanwhile."""
        assert self.head is not None
        self.history.merge(on_branch(rows, self.head.round, self.lineage))

    def note(self, event: Event, now: float) -> bool:
        """Takes one of our own events, and returns whether the others should hear of it."""
        own = self._own
        if isinstance(event, Adopted):
            self._own, self._own_at = Measure(event.round, short_id(event.commit), 0, RoundMetrics()), None
        elif isinstance(event, RoundApplied):
            # The wait before our first round, for peers or for a download, is no part of it.
            seconds = event.train_seconds + event.sync_seconds if self._own_at is None else now - self._own_at
            measured = seconds, event.train_seconds, event.sync_seconds, event.train_loss, None, event.epochs
            figures = RoundMetrics(*map(_figure, measured)) if event.tokens else RoundMetrics()
            self._own, self._own_at = Measure(event.round, short_id(event.commit), event.tokens, figures), now
            if event.tokens:
                self.add_measure(self._me, self._own)
                return True
        elif isinstance(event, Evaluated) and own and own.round == event.round:
            self.add_measure(
                self._me, own._replace(figures=own.figures._replace(val_loss=_figure(event.val_loss)))
            )
            return True
        elif isinstance(event, SampleGenerated):
            prompt, text = (plain(each, keep_newlines=True) for each in (event.prompt, event.text))
            earlier = (sample for sample in self.samples if sample.round == event.round)
            new = Sample(event.round, prompt[:MAX_PROMPT], text[:MAX_TEXT])
            self.samples = tuple(dict.fromkeys([*earlier, new]))[:MAX_SAMPLES]
            return True
        return False

    def add_measure(self, peer: str, measure: Measure) -> None:
        self.add_measures([(peer, measure)])

    def add_measures(self, measures: Sequence[tuple[str, Measure]]) -> None:
        """A peer that floods us displaces only its own measures."""
        for peer, measure in measures:
            theirs = self.measures[peer] = self.measures.pop(peer, {})
            theirs.pop(measure.commit, None)
            theirs[measure.commit] = measure
            while len(theirs) > min(KEPT_MEASURES, KEPT_IN_ALL // len(self.measures)):
                del theirs[next(iter(theirs))]
            if len(self.measures) > MAX_MEMBERS:
                del self.measures[next(iter(self.measures))]
        for round in {measure.round for _, measure in measures}:
            self._sum_up(round)

    def add_samples(self, samples: tuple[Sample, ...]) -> None:
        """Keeps those of the newest round, and of two sets for one round the larger."""
        ours = self.samples[0].round if self.samples else -1
        # The sender may have the next commit just before we do.
        if samples and self.head and ours <= samples[0].round <= self.head.round + 1:
            self.samples = samples if samples[0].round > ours else max(self.samples, samples, key=len)

    def measures_of(self, peer: str) -> tuple[Measure, ...]:
        """The newest comes last."""
        return tuple(self.measures.get(peer, {}).values())

    def _sum_up(self, round: int) -> None:
        if (row := self.history.get(round)) is None:
            return
        reported = {
            peer: theirs[row.commit] for peer, theirs in self.measures.items() if row.commit in theirs
        }
        work = [reported[peer] for peer in row.members if peer in reported and reported[peer].tokens]

        def given(name: str, measures: Sequence[Measure] = work) -> list[float]:
            return [value for each in measures if (value := getattr(each.figures, name)) is not None]

        def mean(values: list[float], weights: list[int] | None = None) -> float | None:
            return _figure(fmean(values, weights)) if values else None

        figures = RoundMetrics(
            # A peer that came in the middle of the round saw only a part of it.
            seconds=median_high(seconds) if (seconds := given("seconds")) else None,
            train_seconds=mean(given("train_seconds")),
            sync_seconds=mean(given("sync_seconds")),
            train_loss=mean(
                given("train_loss"), [m.tokens for m in work if m.figures.train_loss is not None]
            ),
            val_loss=mean(given("val_loss", list(reported.values()))),
            epochs=min(given("epochs"), default=None),
        )
        self.history.merge([row._replace(reports=len(work), figures=figures)])


def _figure(value: float | None) -> float | None:
    """The value within the bounds of a `Figure`, and to six digits, which keeps messages short."""
    if value is None or not math.isfinite(value):
        return None
    return float(f"{min(max(value, 0.0), MAX_FIGURE):.6g}")


class MetricsGossip:
    """Reads a stream of updates from each linked peer into the aggregator, and serves ours to each."""

    def __init__(
        self,
        me: str,
        profile: PeerProfile,
        connections: ConnectionManager,
        links: PeerTable,
        aggregator: MetricsAggregator,
        tasks: TaskSet,
    ) -> None:
        self.profiles = {me: profile}  # ours, and those of linked peers
        self._me, self._connections, self._links = me, connections, links
        self._aggregator, self._tasks = aggregator, tasks
        self._followed: set[str] = set()
        self._changed = asyncio.Event()

    async def start(self) -> None:
        await self._connections.serve("news", self._send_updates)
        await self._connections.serve("last-news", self._answer_last_update)
        self._tasks.spawn(self._follow_links())

    def note(self, event: Event, now: float) -> None:
        """Takes one of our own events, and passes it on if the others should hear of it."""
        if isinstance(event, Started):
            self.profiles[self._me] = replace(self.profiles[self._me], device=event.device[:64])
        if isinstance(event, Started) or self._aggregator.note(event, now):
            self._changed.set()
            self._changed = asyncio.Event()

    def _of_our_edge_peers(self) -> tuple[tuple[str, Measure], ...]:
        peers = list(self._links.attached())[:MAX_RELAYED]
        count = min(MAX_RELAYED // max(len(peers), 1), FIRST_MEASURES)
        return tuple((peer, each) for peer in peers for each in self._aggregator.measures_of(peer)[-count:])

    async def _send_updates(self, channel: Channel) -> None:
        peer, aggregator = channel.peer, self._aggregator
        link = self._connections.links.get(peer)
        sent = MetricsUpdate(measures=aggregator.measures_of(self._me)[:-FIRST_MEASURES])
        while link and self._connections.links.get(peer) is link:
            changed, status = self._changed, self._links.statuses.get(peer)
            samples = aggregator.samples if status and status.work is Work.NONE else ()
            relayed = self._of_our_edge_peers() if status and status.core else ()
            current = MetricsUpdate(
                self.profiles[self._me], aggregator.measures_of(self._me), samples, relayed
            )
            update, sent = current.without(sent), current
            if update != MetricsUpdate():
                await channel.send(METRICS_UPDATE.encode(update))
                await asyncio.sleep(UPDATE_SECONDS)
            with suppress(TimeoutError):
                # The link may have ended, or our edge peers may have reported.
                async with asyncio.timeout(UPDATE_SECONDS if status and status.core else 5):
                    await changed.wait()

    async def _follow_links(self) -> None:
        while True:
            # A status shows that the other side has the link too.
            for peer in (self._connections.links.keys() & self._links.statuses.keys()) - self._followed:
                self._followed.add(peer)
                self._tasks.spawn(self._follow(peer))
            await asyncio.sleep(0.25)

    async def _follow(self, peer: str) -> None:
        """A peer that sends a bad update is only ignored for a while, since its training may be sound."""
        try:
            with await self._connections.dial(peer, "news", 30) as channel:
                while True:
                    self._apply(peer, await _receive_update(channel, may_idle=True))
                    await asyncio.sleep(UPDATE_SECONDS / 2)
        except (PeerFault, FrameTooLarge):
            await asyncio.sleep(FAULT_PAUSE_SECONDS)
        except NetworkError:
            await asyncio.sleep(UPDATE_SECONDS)
        self.profiles.pop(peer, None)
        self._followed.discard(peer)

    def _apply(self, peer: str, update: MetricsUpdate) -> None:
        if update.profile:
            self.profiles[peer] = update.profile
        if not self._links.is_trusted(peer):  # Any new key could otherwise set the run's curve.
            return
        linked = self._links.statuses
        relayed = update.relayed if peer in linked and linked[peer].core else ()
        self._aggregator.add_measures(
            [
                *((peer, measure) for measure in update.measures),
                *(each for each in relayed if each[0] != self._me and each[0] not in linked),
            ]
        )
        self._aggregator.add_samples(update.samples)

    # At the end of a run

    async def exchange_last_updates(self, node: Node, run_id: str, core: Sequence[str]) -> None:
        """Trades one more update with the core and our other links, on a stream that needs no link.

        The links close as soon as a peer has evaluated a finished run, which is sooner than its next update.
        """

        async def exchange(peer: str) -> None:
            with (
                suppress(NetworkError, PeerFault),
                await node.open(peer, stream(run_id, "last-news"), LAST_UPDATE_SECONDS) as channel,
            ):
                await self._send_last_update(channel)
                self._apply(peer, await _receive_update(channel))

        await asyncio.gather(*map(exchange, {*self._followed, *core} - {self._me}))

    async def _answer_last_update(self, channel: Channel) -> None:
        if channel.peer in self._aggregator.tally.tokens or channel.peer in self._followed:
            self._apply(channel.peer, replace(await _receive_update(channel), profile=None))
            await self._send_last_update(channel)
            await channel.wait_for_close()

    async def _send_last_update(self, channel: Channel) -> None:
        update = MetricsUpdate(None, self._aggregator.measures_of(self._me), self._aggregator.samples)
        await channel.send(METRICS_UPDATE.encode(update))


async def _receive_update(channel: Channel, *, may_idle: bool = False) -> MetricsUpdate:
    return METRICS_UPDATE.decode(await channel.receive(MAX_UPDATE_BYTES, may_idle=may_idle))
