"""Keeps this peer's account of the run, and gives it to whoever asks. No round waits for any of it.

Answers come from memory. All askers together get a fixed allowance of bytes, and a small one during a sync.
At the end of a run, a peer that is being watched stays until its watchers have read the last round.

Fetches the history of the rounds that this peer missed, so that it outlives those who were there.
"""

import asyncio
import math
import secrets
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from dht import presence
from dht.addresses import farthest_reaching
from dht.channel import Channel, NetworkError
from dht.node import Node
from dht.thread import TaskSet
from peer.config.machine import MachineSettings
from peer.config.spec import ENDLESS, run_id
from peer.errors import PeerFault
from peer.net.connections import ConnectionManager
from peer.net.metrics_gossip import Mark, MetricsAggregator, MetricsGossip, PeerProfile
from peer.net.summary import (
    MAX_DOING,
    MAX_QUESTION_BYTES,
    QUESTION,
    SUMMARY,
    Activity,
    ContributorSummary,
    PeerSummary,
    Rollback,
    StatusRequest,
    Summary,
    ask_page,
    ask_summary,
    rate,
    trend_of,
)
from peer.protocol.commit import Head, Rules
from peer.protocol.machine import StateMachine
from peer.protocol.messages import Phase, Status, Work
from peer.protocol.orders import AdminLog
from peer.protocol.peers import PeerTable
from peer.storage.history import MAX_FIGURE, MetricsHistory
from peer.storage.notes import NotesStore
from peer.storage.replica import Replica
from peer.storage.snapshot import Snapshot, short_id
from peer.types import Event, Started

FIRST_PAUSE_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 600.0  # Nobody may have what we lack.
SILENCE_SECONDS = 10.0


class HistoryBackfill:
    def __init__(
        self,
        mesh: ConnectionManager,
        links: PeerTable,
        aggregator: MetricsAggregator,
        notes_store: NotesStore,
    ) -> None:
        self._connections, self._links, self._aggregator, self._notes_store = (
            mesh,
            links,
            aggregator,
            notes_store,
        )
        self._missed = asyncio.Event()
        self._asked = Counter[str]()

    def missed(self) -> None:
        """We have reached a commit without taking part in it."""
        self._missed.set()

    async def run(self) -> None:
        pause, settled, introduced = FIRST_PAUSE_SECONDS, 0, False
        while True:
            if self._missed.is_set():
                self._missed.clear()
                pause = FIRST_PAUSE_SECONDS
            if (head := self._aggregator.head) and (donor := self._donor()):
                # The reports on rounds since the last look may be on their way.
                lacking, settled = list(self._aggregator.history.lacking(settled)), head.round
                if lacking or not introduced:  # Even a whole history may lack names and samples.
                    with suppress(NetworkError, PeerFault):
                        await self._fetch(donor, lacking)
                        introduced = True
                pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
            await asyncio.sleep(FIRST_PAUSE_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(pause - FIRST_PAUSE_SECONDS):
                    await self._missed.wait()

    def _donor(self) -> str | None:
        """In turn, beginning with whoever has done most, and so was probably there."""
        statuses, ours, tokens = self._links.statuses, self._aggregator.lineage, self._aggregator.tally.tokens
        self._asked = Counter({peer: self._asked[peer] for peer in statuses})
        # Its parent will do: in a fast run, the others are always a little ahead of a newcomer.
        fit = [
            peer
            for peer, status in statuses.items()
            if status.head and (short_id(status.head.commit) in ours or short_id(status.head.parent) in ours)
        ]
        return min(fit, key=lambda peer: (self._asked[peer], -tokens.get(peer, 0)), default=None)

    async def _fetch(self, donor: str, lacking: list[range]) -> None:
        self._asked[donor] += 1
        aggregator, began_at = self._aggregator, self._aggregator.lineage[-1]
        with await self._connections.dial(donor, "status", SILENCE_SECONDS) as channel:
            summary = await ask_summary(channel)
            names = {c.peer: c.name for c in summary.credits if c.peer in aggregator.tally.tokens}
            await asyncio.to_thread(lambda: self._notes_store.name(names | self._notes_store.notes.names))
            aggregator.heard_samples(summary.samples)
            for number, page in enumerate(summary.pages):
                if any(rounds.start <= page.last and page.first < rounds.stop for rounds in lacking):
                    rows = await ask_page(channel, number)
                    if began_at not in aggregator.lineage:
                        return
                    aggregator.take_over(rows)


SAVE_SECONDS = 2.0
FRESH_SECONDS = 0.25  # that a summary is used again
BYTES_A_SECOND = 2_000_000
BYTES_A_SECOND_IN_A_SYNC = 50_000
LEAST_BYTES = 4096  # that an answer counts as
WATCHER_SECONDS = 10.0  # since its last question, after which a watcher has probably gone
LONGEST_STAY_SECONDS = 20.0
MAX_WATCHERS = 256


class StatusServer:
    def __init__(
        self,
        node: Node,
        mesh: ConnectionManager,
        machine: StateMachine,
        replica: Replica,
        settings: MachineSettings,
        rules: Callable[[], Rules],
        tasks: TaskSet,
    ) -> None:
        self._me, self._connections, self._machine, self._replica = node.peer_id, mesh, machine, replica
        self._node, self._rules, self._tasks = node, rules, tasks
        self._history = MetricsHistory(replica.store.root)
        self._aggregator = MetricsAggregator(self._me, self._history)
        addresses = tuple(farthest_reaching(node.addresses)[0][: presence.MAX_ADDRESSES // 2])
        profile = PeerProfile(settings.name or "", "", addresses, settings.share_data)
        self._gossip = MetricsGossip(self._me, profile, mesh, machine.links, self._aggregator, tasks)
        self._backfill = HistoryBackfill(mesh, machine.links, self._aggregator, replica.notes_store)
        self._summaries, self._pages = asyncio.Lock(), asyncio.Lock()  # A long download delays no summary.
        self._summary, self._summary_at = b"", 0.0
        self._moved_at, self._session = time.monotonic(), secrets.token_hex(8)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._writing: asyncio.Future[bool] | None = None
        self._watchers: dict[str, float] = {}  # when each last asked, the newest last
        self._leaving = self._closed = False

    async def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._history.load()
        if snapshot := self._replica.snapshot:
            self.moved(snapshot)
        await self._connections.serve("status", self._serve)
        await self._gossip.start()
        self._tasks.spawn(self._backfill.run())
        self._tasks.spawn(self._keep_saved())

    async def close(self) -> None:
        """Call once the tasks have ended."""
        if self._writing:
            await self._writing
        if self._summarise().finished:
            await self._gossip.swap_last(self._node, run_id(self._replica.spec))
            await self._wait_for_watchers()
        self._closed = True
        self._history.save()

    async def _wait_for_watchers(self) -> None:
        self._leaving, self._summary_at = True, 0.0
        with suppress(TimeoutError):
            async with asyncio.timeout(LONGEST_STAY_SECONDS):
                while self._is_watched() and await self._node.responds():  # Ctrl-C ends our daemon too.
                    await asyncio.sleep(0.1)

    def _is_watched(self) -> bool:
        return any(time.monotonic() - asked_at < WATCHER_SECONDS for asked_at in self._watchers.values())

    def moved(self, snapshot: Snapshot) -> None:
        self._aggregator.moved(snapshot)
        self._moved_at, self._summary_at = time.monotonic(), 0.0
        if self._me not in snapshot.commit.plan.participants:
            self._backfill.missed()

    def note(self, event: Event) -> None:
        """For any thread."""
        if self._loop:
            with suppress(RuntimeError):  # The loop has ended.
                self._loop.call_soon_threadsafe(self._note, event, time.monotonic())

    def _note(self, event: Event, now: float) -> None:
        try:
            if isinstance(event, Started):
                self._gossip.profiles[self._me] = replace(
                    self._gossip.profiles[self._me], device=event.device[:64]
                )
            if isinstance(event, Started) or self._aggregator.note(event, now):
                self._gossip.publish()
            if self._closed:  # The training thread logs its last round after we have left.
                self._history.save()
        except Exception as error:
            self._tasks.on_crash(error)

    async def _keep_saved(self) -> None:
        while True:
            await asyncio.sleep(SAVE_SECONDS)
            for number, page in self._history.unsaved():
                self._writing = asyncio.ensure_future(asyncio.to_thread(self._history.write, number, page))
                if not await asyncio.shield(self._writing):
                    self._history.save_again(number)  # The replica tells the user of a full disk.
                    break

    # Answers

    async def _serve(self, channel: Channel) -> None:
        while True:
            question = QUESTION.decode(await channel.receive(MAX_QUESTION_BYTES))
            self._asked_by(channel.peer, question)
            page = question.page
            async with self._summaries if page is None else self._pages:
                answer = self._encoded_summary() if page is None else self._history.page(page)
                channel.post(answer)  # Not awaited, so that a frozen asker holds up no other.
                await self._pay_for(max(len(answer), LEAST_BYTES))

    def _asked_by(self, peer: str, question: StatusRequest) -> None:
        self._watchers.pop(peer, None)
        if question.watching:
            self._watchers[peer] = time.monotonic()
        if len(self._watchers) > MAX_WATCHERS:
            del self._watchers[next(iter(self._watchers))]

    async def _pay_for(self, size: float) -> None:
        while size > 0:
            syncing = self._machine.round and self._machine.round.phase is not Phase.IDLE
            speed = BYTES_A_SECOND_IN_A_SYNC if syncing else BYTES_A_SECOND
            await asyncio.sleep(min(size / speed, 0.02))
            size -= 0.02 * speed

    def _encoded_summary(self) -> bytes:
        if time.monotonic() - self._summary_at > FRESH_SECONDS:
            self._summary, self._summary_at = SUMMARY.encode(self._summarise()), time.monotonic()
        return self._summary

    def _summarise(self) -> Summary:
        aggregator, machine, rules = self._aggregator, self._machine, self._rules()
        head, names = aggregator.head, self._replica.notes_store.notes.names
        rounds = head.round if head and rules.ends_at(head) else rules.rounds
        statuses = {self._me: machine.status} | machine.links.statuses
        peers = tuple(self._seen(peer, status, rules) for peer, status in statuses.items())
        names = names | {seen.peer: seen.profile.name for seen in peers}
        left = rounds - (head.round if head else 0) if rounds < ENDLESS else math.inf
        return Summary(
            head=head,
            rounds=rounds,
            min_peers=rules.min_peers,
            doing=machine.doing[:MAX_DOING],
            head_seconds=min(round(time.monotonic() - self._moved_at, 1), MAX_FIGURE),
            marks=tuple(aggregator.marks),
            trend=trend_of(self._history.rows, left, self._replica.spec.data.max_epochs),
            peers=peers,
            credits=tuple(
                ContributorSummary(p, names.get(p, ""), tokens)
                for p, tokens in aggregator.tally.tokens.items()
            ),
            samples=aggregator.samples,
            pages=self._history.index(),
            session=self._session,
            rollback=_rollback(machine.admin_log, head),
            leaving=self._leaving,
        )

    def _seen(self, peer: str, status: Status, rules: Rules) -> PeerSummary:
        links, round, work = self._machine.links, self._machine.round, self._aggregator.newest_work(peer)
        profile = self._gossip.profiles.get(peer, PeerProfile())
        name = profile.name or self._replica.notes_store.notes.names.get(peer, "")
        head = self._aggregator.head if peer == self._me else status.head
        silence = links.now - links.heard_at.get(peer, links.now)
        return PeerSummary(
            peer=peer,
            profile=replace(profile, name=name),
            mark=Mark.of(head) if head else None,
            activity=_activity(status),
            listens=status.listens,
            benched=round.benched.reason(peer) if round else None,
            silent_seconds=float(int(silence)) if silence > rules.heartbeat_seconds + 1 else None,
            tokens_per_second=work and rate(work.tokens, work.figures.train_seconds),
            train_loss=work and work.figures.train_loss,
            mbps=status.mbps,
        )


def _rollback(admin_log: AdminLog, head: Head | None) -> Rollback | None:
    if admin_log.target is None or head is None or admin_log.voids(head):
        return None
    return Rollback(sum(order.rollback is not None for order, _ in admin_log.orders), admin_log.target.round)


_BY_WORK: dict[Work, Activity] = {
    Work.NONE: "helping",
    Work.STARTED: "starting",
    Work.STEPPED: "training",
    Work.DONE: "waiting",
}


def _activity(status: Status) -> Activity:
    if status.phase is Phase.FETCHING:
        return "catching up"
    # Watchers tell helpers from trainers by this, so a helper is helping even in a sync.
    return _BY_WORK[status.work] if status.phase is Phase.IDLE or status.work is Work.NONE else "syncing"
