"""Turns commits, this peer's events and the others' measures into the rows of the history.

Each peer tells those linked with it what it measures, so that any one of them can speak for all.

That covers the peers that nobody can dial, and a frozen one holds up no answer. It costs each link about
100 bytes a round, and as much again for an evaluation, on a stream that no round waits for.

The links close as soon as a peer has evaluated a finished run, which is sooner than its next bulletin. So it
then swaps last bulletins with each peer, on a stream that needs no link.
"""

import asyncio
import math
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import fmean, median_high
from typing import Annotated, NamedTuple

from pydantic import Field, TypeAdapter

from dht import presence
from dht.channel import Channel, FrameTooLarge, NetworkError
from dht.node import Node
from dht.thread import TaskSet
from peer.errors import PeerFault
from peer.net.connections import ConnectionManager
from peer.net.handshake import stream
from peer.protocol.commit import MAX_PEERS, Amount, Head
from peer.protocol.messages import WireFormat, Work
from peer.protocol.peers import PeerTable
from peer.report.display import plain
from peer.storage.history import MAX_FIGURE, HistoryRow, MetricsHistory, RoundMetrics
from peer.storage.notes import Name, Tally
from peer.storage.snapshot import Snapshot, short_id
from peer.types import Adopted, Count, Digest, Evaluated, Event, RoundApplied, SampleGenerated, ShortId

KEPT_MEASURES = 128  # of each peer, since they may come before or after the commit
KEPT_MARKS = 32
MAX_SAMPLES = 16
MAX_PROMPT, MAX_TEXT = 256, 1024


class Measure(NamedTuple):
    """What one peer says of one round. It is sent again once that round's weights are evaluated."""

    round: Count
    commit: ShortId
    tokens: Amount
    figures: RoundMetrics


class Mark(NamedTuple):
    """A head, in brief."""

    round: Count
    commit: ShortId
    state: Digest

    @classmethod
    def of(cls, head: Head) -> "Mark":
        return cls(head.round, short_id(head.commit), head.state)


@dataclass(frozen=True)
class Sample:
    round: Count
    prompt: Annotated[str, Field(max_length=MAX_PROMPT)]
    text: Annotated[str, Field(max_length=MAX_TEXT)]


Samples = Annotated[tuple[Sample, ...], Field(max_length=MAX_SAMPLES)]


class MetricsAggregator:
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
        before, head, plan = self.head, snapshot.head, snapshot.commit.plan
        self.head, self.tally, self.lineage = head, snapshot.tally, snapshot.lineage
        if before is None or before.commit != head.parent:
            self.history.keep_only(head.round, self.lineage)
            self.marks.clear()
            if before and short_id(before.commit) not in self.lineage:
                self.samples = ()
        self.marks.append(Mark.of(head))
        members = plan.senders if head.round else ()
        tokens = sum(member.tokens for member in plan.members)
        self.history.merge([HistoryRow(head.round, short_id(head.commit), tokens, tuple(sorted(members)))])
        self._sum_up(head.round)

    def take_over(self, rows: Sequence[HistoryRow]) -> None:
        """From a peer on our branch, which may have left it meanwhile."""
        assert self.head is not None
        ours, newest = set(self.lineage), self.head.round
        forgotten = newest - len(self.lineage)
        self.history.merge(
            [row for row in rows if row.round <= forgotten or (row.commit in ours and row.round <= newest)]
        )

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
                self.heard(self._me, self._own)
                return True
        elif isinstance(event, Evaluated) and own and own.round == event.round:
            self.heard(self._me, own._replace(figures=own.figures._replace(val_loss=_figure(event.val_loss))))
            return True
        elif isinstance(event, SampleGenerated):
            prompt, text = (plain(each, keep_newlines=True) for each in (event.prompt, event.text))
            earlier = (sample for sample in self.samples if sample.round == event.round)
            new = Sample(event.round, prompt[:MAX_PROMPT], text[:MAX_TEXT])
            self.samples = tuple(dict.fromkeys([*earlier, new]))[:MAX_SAMPLES]
            return True
        return False

    def heard(self, peer: str, measure: Measure) -> None:
        theirs = self.measures[peer] = self.measures.pop(peer, {})
        theirs.pop(measure.commit, None)
        theirs[measure.commit] = measure
        if len(theirs) > KEPT_MEASURES:
            del theirs[next(iter(theirs))]
        if len(self.measures) > 2 * MAX_PEERS:
            del self.measures[next(iter(self.measures))]
        self._sum_up(measure.round)

    def heard_samples(self, samples: tuple[Sample, ...]) -> None:
        ours = self.samples[0].round if self.samples else -1
        # The sender may have the next commit just before we do.
        if samples and self.head and ours <= samples[0].round <= self.head.round + 1:
            self.samples = samples if samples[0].round > ours else max(self.samples, samples, key=len)

    def newest_work(self, peer: str) -> Measure | None:
        return next((each for each in reversed(self.measures.get(peer, {}).values()) if each.tokens), None)

    def _sum_up(self, round: int) -> None:
        if (row := self.history.get(round)) is None:
            return
        said = {peer: theirs[row.commit] for peer, theirs in self.measures.items() if row.commit in theirs}
        work = [said[peer] for peer in row.members if peer in said and said[peer].tokens]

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
            val_loss=mean(given("val_loss", list(said.values()))),
            epochs=min(given("epochs"), default=None),
        )
        self.history.merge([row._replace(reports=len(work), figures=figures)])


def _figure(value: float | None) -> float | None:
    """Six digits keep messages short."""
    if value is None or not math.isfinite(value):
        return None
    return float(f"{min(max(value, 0.0), MAX_FIGURE):.6g}")


MAX_METRICS_UPDATE_BYTES = 192 * 1024
SECONDS_APART = 1.0  # between bulletins, which matters only where rounds are shorter
FIRST_MEASURES = 32  # for a new link, since the history that it fetches may not have them yet
FAULT_PAUSE_SECONDS = 60.0
LAST_NEWS_SECONDS = 5.0  # for a peer that does not answer


@dataclass(frozen=True)
class PeerProfile:
    name: Name = ""
    device: Name = ""
    addresses: presence.Addresses = ()
    shares_data: bool = False


@dataclass(frozen=True)
class MetricsUpdate:
    """Holds only what has changed."""

    profile: PeerProfile | None = None
    measures: Annotated[tuple[Measure, ...], Field(max_length=KEPT_MEASURES)] = ()
    samples: Samples = ()  # for peers that do not train, and so write none


METRICS_UPDATE = WireFormat(TypeAdapter(MetricsUpdate), max_values=2**15, terse=True)


class MetricsGossip:
    def __init__(
        self,
        me: str,
        profile: PeerProfile,
        mesh: ConnectionManager,
        links: PeerTable,
        aggregator: MetricsAggregator,
        tasks: TaskSet,
    ) -> None:
        self.profiles = {me: profile}  # ours, and those of linked peers
        self._me, self._connections, self._links, self._aggregator, self._tasks = (
            me,
            mesh,
            links,
            aggregator,
            tasks,
        )
        self._followed: set[str] = set()
        self._changed = asyncio.Event()

    async def start(self) -> None:
        await self._connections.serve("news", self._tell)
        await self._connections.serve("last-news", self._answer_last)
        self._tasks.spawn(self._follow_links())

    def publish(self) -> None:
        """Our profile, measures or samples have changed."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def _tell(self, channel: Channel) -> None:
        peer, aggregator = channel.peer, self._aggregator
        link, profile, samples = self._connections.links.get(peer), None, None
        told = set(list(aggregator.measures.get(self._me, {}).values())[:-FIRST_MEASURES])
        while link and self._connections.links.get(peer) is link:
            changed, status = self._changed, self._links.statuses.get(peer)
            ours, measures = self.profiles[self._me], list(aggregator.measures.get(self._me, {}).values())
            wanted = aggregator.samples if status and status.work is Work.NONE else ()
            bulletin = MetricsUpdate(
                None if ours == profile else ours,
                tuple(measure for measure in measures if measure not in told),
                () if wanted == samples else wanted,
            )
            profile, told, samples = ours, set(measures), wanted
            if bulletin != MetricsUpdate():
                await channel.send(METRICS_UPDATE.encode(bulletin))
                await asyncio.sleep(SECONDS_APART)
            with suppress(TimeoutError):
                async with asyncio.timeout(5):  # The link may have ended.
                    await changed.wait()

    async def swap_last(self, node: Node, run_id: str) -> None:
        """With the peers that we were linked with, once the links are closed."""

        async def swap(peer: str) -> None:
            with (
                suppress(NetworkError, PeerFault),
                await node.open(peer, stream(run_id, "last-news"), LAST_NEWS_SECONDS) as channel,
            ):
                await channel.send(self._last_bulletin())
                self._take(peer, METRICS_UPDATE.decode(await channel.receive(MAX_METRICS_UPDATE_BYTES)))

        await asyncio.gather(*map(swap, self._followed))

    async def _answer_last(self, channel: Channel) -> None:
        if channel.peer in self._aggregator.tally.tokens or channel.peer in self._followed:
            bulletin = METRICS_UPDATE.decode(await channel.receive(MAX_METRICS_UPDATE_BYTES))
            self._take(channel.peer, replace(bulletin, profile=None))
            await channel.send(self._last_bulletin())
            await channel.wait_for_close()

    def _last_bulletin(self) -> bytes:
        measures = tuple(self._aggregator.measures.get(self._me, {}).values())
        return METRICS_UPDATE.encode(MetricsUpdate(None, measures, self._aggregator.samples))

    async def _follow_links(self) -> None:
        while True:
            # A status shows that the other side has the link too.
            for peer in (self._connections.links.keys() & self._links.statuses.keys()) - self._followed:
                self._followed.add(peer)
                self._tasks.spawn(self._follow(peer))
            await asyncio.sleep(0.25)

    async def _follow(self, peer: str) -> None:
        """Bad news costs a peer only our attention, since its training may be sound."""
        try:
            with await self._connections.dial(peer, "news", 30) as channel:
                while True:
                    self._take(
                        peer,
                        METRICS_UPDATE.decode(await channel.receive(MAX_METRICS_UPDATE_BYTES, may_idle=True)),
                    )
                    await asyncio.sleep(SECONDS_APART / 2)
        except (PeerFault, FrameTooLarge):
            await asyncio.sleep(FAULT_PAUSE_SECONDS)
        except NetworkError:
            await asyncio.sleep(SECONDS_APART)
        self.profiles.pop(peer, None)
        self._followed.discard(peer)

    def _take(self, peer: str, bulletin: MetricsUpdate) -> None:
        if bulletin.profile:
            self.profiles[peer] = bulletin.profile
        for measure in bulletin.measures:
            self._aggregator.heard(peer, measure)
        self._aggregator.heard_samples(bulletin.samples)
