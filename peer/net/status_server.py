"""Tells whoever asks how the run is going. This is the peer's side of `peer.status` and of its live page.

The network service owns one `StatusServer`. It learns of each commit and of this peer's own events, collects
the other peers' metrics (metrics_gossip.py), keeps the history saved, and answers requests (summary.py).
`HistoryBackfill` fetches the rounds that this peer missed, so that the history outlives those who were there.

It all runs on the network thread, except that the history is loaded and saved on worker threads. No round
waits for any of it: answers come from memory, and all askers together get a fixed number of bytes a second,
which is small during a sync. At the end of a run, a peer stays until its watchers have read the last round.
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
    MAX_CREDITS,
    MAX_DOING_LENGTH,
    MAX_REQUEST_BYTES,
    STATUS_REQUEST,
    SUMMARY,
    Activity,
    ContributorSummary,
    PeerSummary,
    Rollback,
    Standing,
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
from peer.protocol.peers import SMALL_SWARM, PeerTable
from peer.storage.checkpoints import Snapshot, short_id
from peer.storage.history import MAX_FIGURE, MetricsHistory
from peer.storage.notes import NotesStore
from peer.storage.replica import Replica
from peer.types import Event

SAVE_SECONDS = 2.0
SUMMARY_CACHE_SECONDS = 0.25
BYTES_A_SECOND = 2_000_000  # for summaries, and as much again for pages
BYTES_A_SECOND_IN_A_SYNC = 50_000
MIN_ANSWER_BYTES = 4096  # A shorter answer counts as this long.
WATCHER_SECONDS = 10.0  # since its last request, after which a watcher has probably gone
LONGEST_STAY_SECONDS = 20.0
MAX_WATCHERS = 256

FIRST_BACKFILL_PAUSE_SECONDS = 0.5
LONGEST_BACKFILL_PAUSE_SECONDS = 600.0  # It may be that nobody has what we lack.
BACKFILL_TIMEOUT_SECONDS = 10.0

_ACTIVITIES: dict[Work, Activity] = {
    Work.NONE: "helping",
    Work.STARTED: "starting",
    Work.STEPPED: "training",
    Work.DONE: "waiting",
}


class StatusServer:
    """Keeps this peer's view of the run, and serves it. Only `note` may be called from other threads."""

    def __init__(
        self,
        node: Node,
        connections: ConnectionManager,
        machine: StateMachine,
        replica: Replica,
        settings: MachineSettings,
        rules: Callable[[], Rules],
        tasks: TaskSet,
    ) -> None:
        self._me, self._run_id = node.peer_id, run_id(replica.spec)
        self._node, self._connections, self._tasks = node, connections, tasks
        self._machine, self._replica, self._rules = machine, replica, rules
        self._history = MetricsHistory(replica.store.root)
        self._aggregator = MetricsAggregator(self._me, self._history)
        addresses = tuple(farthest_reaching(node.addresses)[0][: presence.MAX_ADDRESSES // 2])
        profile = PeerProfile(settings.name or "", "", addresses, settings.share_data)
        self._gossip = MetricsGossip(self._me, profile, connections, machine.links, self._aggregator, tasks)
        self._backfill = HistoryBackfill(connections, machine, self._aggregator, replica.notes_store)
        # There are two locks, so that a long download of pages delays no summary.
        self._summary_lock, self._page_lock = asyncio.Lock(), asyncio.Lock()
        self._summary, self._summary_at = b"", 0.0
        self._moved_at, self._session = time.monotonic(), secrets.token_hex(8)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._watchers: dict[str, float] = {}  # when each last asked, the newest last
        self._leaving = False

    async def start(self) -> None:
        await asyncio.to_thread(self._history.load)
        self._loop = asyncio.get_running_loop()
        if snapshot := self._replica.snapshot:
            self.moved(snapshot)
        await self._connections.serve("status", self._serve)
        await self._gossip.start()
        self._tasks.spawn(self._backfill.run())
        self._saver = asyncio.create_task(self._keep_saved())

    async def close(self) -> None:
        """Call it once the tasks have ended. If the run is finished, it may wait for watchers."""
        if self._summarise().finished:
            core = self._machine.round.parent.plan.core_ids if self._machine.round else ()
            await self._gossip.exchange_last_updates(self._node, self._run_id, core)
            await self._wait_for_watchers()
        await asyncio.to_thread(self._history.save)

    def moved(self, snapshot: Snapshot) -> None:
        """The shared state is now this one."""
        self._aggregator.moved(snapshot)
        self._moved_at, self._summary_at = time.monotonic(), 0.0
        if self._me not in snapshot.commit.plan.participants:
            self._backfill.missed.set()

    def note(self, event: Event) -> None:
        """Takes one of this peer's own events, from any thread, even after `close`. It returns at once."""
        if self._loop:
            with suppress(RuntimeError):  # The loop has ended.
                self._loop.call_soon_threadsafe(self._note, event, time.monotonic())

    def _note(self, event: Event, now: float) -> None:
        try:
            self._gossip.note(event, now)
        except Exception as error:
            self._tasks.on_crash(error)

    async def _keep_saved(self) -> None:
        """This task must outlast `close`, because the training thread logs its last round after that.

        So it is not one of `tasks`. The network thread cancels it as it ends, and waits for the last save.
        """
        try:
            while True:
                await asyncio.sleep(SAVE_SECONDS)
                await asyncio.to_thread(self._history.save)
        except Exception as error:
            self._tasks.on_crash(error)
        finally:
            await asyncio.to_thread(self._history.save)

    # Answering requests

    async def _serve(self, channel: Channel) -> None:
        while True:
            request = STATUS_REQUEST.decode(await channel.receive(MAX_REQUEST_BYTES))
            self._track_watcher(channel.peer, request.watching)
            async with self._summary_lock if request.page is None else self._page_lock:
                answer = self._encoded_summary() if request.page is None else self._history.page(request.page)
                channel.post(answer)  # Not awaited, so that a frozen asker holds up no other.
                await self._throttle(max(len(answer), MIN_ANSWER_BYTES))

    async def _throttle(self, size: float) -> None:
        """Sleeps for as long as these bytes take, in short steps, since a sync may begin or end meanwhile."""
        while size > 0:
            syncing = self._machine.round and self._machine.round.phase is not Phase.IDLE
            speed = BYTES_A_SECOND_IN_A_SYNC if syncing else BYTES_A_SECOND
            await asyncio.sleep(min(size / speed, 0.02))
            size -= 0.02 * speed

    def _track_watcher(self, peer: str, watching: bool) -> None:
        self._watchers.pop(peer, None)
        if watching:
            self._watchers[peer] = time.monotonic()
        if len(self._watchers) > MAX_WATCHERS:
            del self._watchers[next(iter(self._watchers))]

    def _is_watched(self) -> bool:
        return any(time.monotonic() - asked_at < WATCHER_SECONDS for asked_at in self._watchers.values())

    async def _wait_for_watchers(self) -> None:
        self._leaving, self._summary_at = True, 0.0
        with suppress(TimeoutError):
            async with asyncio.timeout(LONGEST_STAY_SECONDS):
                while self._is_watched() and await self._node.responds():  # Ctrl-C ends our daemon too.
                    await asyncio.sleep(0.1)

    # The summary

    def _encoded_summary(self) -> bytes:
        if time.monotonic() - self._summary_at > SUMMARY_CACHE_SECONDS:
            self._summary, self._summary_at = SUMMARY.encode(self._summarise()), time.monotonic()
        return self._summary

    def _summarise(self) -> Summary:
        aggregator, machine, rules = self._aggregator, self._machine, self._rules()
        head, tokens = aggregator.head, aggregator.tally.tokens
        rounds = head.round if head and rules.ends_at(head) else rules.rounds
        statuses = {self._me: machine.status} | machine.links.statuses
        peers = tuple(self._summarise_peer(peer, status, rules) for peer, status in statuses.items())
        names = self._replica.notes_store.notes.names | {each.peer: each.profile.name for each in peers}
        credited = [peer for rank, peer in enumerate(tokens) if rank < MAX_CREDITS or peer in statuses]
        left = rounds - (head.round if head else 0) if rounds < ENDLESS else math.inf
        return Summary(
            head=head,
            rounds=rounds,
            min_peers=rules.min_peers,
            doing=machine.doing[:MAX_DOING_LENGTH],
            head_seconds=min(round(time.monotonic() - self._moved_at, 1), MAX_FIGURE),
            marks=tuple(aggregator.marks),
            trend=trend_of(self._history.rows, left, rules.max_epochs),
            max_epochs=rules.max_epochs,
            peers=peers,
            credits=tuple(ContributorSummary(peer, names.get(peer, ""), tokens[peer]) for peer in credited),
            samples=aggregator.samples,
            pages=self._history.index(),
            session=self._session,
            rollback=_rollback(machine.admin_log, head),
            leaving=self._leaving,
            swarm_size=machine.swarm_size,
        )

    def _summarise_peer(self, peer: str, status: Status, rules: Rules) -> PeerSummary:
        links, round = self._machine.links, self._machine.round
        work = next((each for each in reversed(self._aggregator.measures_of(peer)) if each.tokens), None)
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
            benched=round.suspensions.reason(peer) if round else None,
            silent_seconds=float(int(silence)) if silence > rules.heartbeat_seconds + 1 else None,
            tokens_per_second=work and rate(work.tokens, work.figures.train_seconds),
            train_loss=work and work.figures.train_loss,
            mbps=status.mbps or status.measured_mbps,
            core=status.core,
            edge_peers=status.edge.peers if status.edge else 0,
            standing=_standing(links, peer) if rules.public else None,
        )


def _rollback(admin_log: AdminLog, head: Head | None) -> Rollback | None:
    """The owner's newest rollback, once our head obeys it."""
    if admin_log.target is None or head is None or admin_log.voids(head):
        return None
    return Rollback(sum(order.rollback is not None for order, _ in admin_log.orders), admin_log.target.round)


def _standing(links: PeerTable, peer: str) -> Standing:
    return "invited" if links.is_invited(peer) else "proven" if peer in links.proven else "unproven"


def _activity(status: Status) -> Activity:
    if status.phase is Phase.FETCHING:
        return "catching up"
    # Watchers tell helpers from trainers by this, so a helper is helping even in a sync.
    syncing = status.phase is not Phase.IDLE and status.work is not Work.NONE
    return "syncing" if syncing else _ACTIVITIES[status.work]


class HistoryBackfill:
    """Fills the gaps in our history from other peers, and asks ever less often while nothing is missed.

    In a large swarm only the core does, since a summary grows with the swarm.
    """

    def __init__(
        self,
        connections: ConnectionManager,
        machine: StateMachine,
        aggregator: MetricsAggregator,
        notes: NotesStore,
    ) -> None:
        self.missed = asyncio.Event()  # Set it when we reach a commit without having taken part in it.
        self._connections, self._links, self._aggregator, self._notes = (
            connections,
            machine.links,
            aggregator,
            notes,
        )
        self._machine = machine
        self._times_asked = Counter[str]()

    async def run(self) -> None:
        pause, checked_round, has_fetched = FIRST_BACKFILL_PAUSE_SECONDS, 0, False
        while True:
            if self.missed.is_set():
                self.missed.clear()
                pause = FIRST_BACKFILL_PAUSE_SECONDS
            wanted = self._machine.tier.core or self._machine.swarm_size <= SMALL_SWARM
            if wanted and (head := self._aggregator.head) and (donor := self._choose_donor()):
                # The reports on rounds since the last check may still be on their way.
                lacking, checked_round = list(self._aggregator.history.lacking(checked_round)), head.round
                if lacking or not has_fetched:  # Even with a whole history, we may lack names and samples.
                    with suppress(NetworkError, PeerFault):
                        await self._fetch(donor, lacking)
                        has_fetched = True
                pause = min(2 * pause, LONGEST_BACKFILL_PAUSE_SECONDS)
            await asyncio.sleep(FIRST_BACKFILL_PAUSE_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(pause - FIRST_BACKFILL_PAUSE_SECONDS):
                    await self.missed.wait()

    def _choose_donor(self) -> str | None:
        """The peers on our branch take turns. The one with most tokens is first, as it was probably there."""
        statuses, ours, tokens = self._links.statuses, self._aggregator.lineage, self._aggregator.tally.tokens
        self._times_asked = asked = Counter({peer: self._times_asked[peer] for peer in statuses})
        # A head's parent will do: in a fast run, the others are always a little ahead of a newcomer.
        on_our_branch = [
            peer
            for peer, status in statuses.items()
            if self._links.is_invited(peer)
            and status.head
            and (short_id(status.head.commit) in ours or short_id(status.head.parent) in ours)
        ]
        return min(on_our_branch, key=lambda peer: (asked[peer], -tokens.get(peer, 0)), default=None)

    async def _fetch(self, donor: str, lacking: list[range]) -> None:
        self._times_asked[donor] += 1
        aggregator, began_at = self._aggregator, self._aggregator.lineage[-1]
        with await self._connections.dial(donor, "status", BACKFILL_TIMEOUT_SECONDS) as channel:
            summary = await ask_summary(channel)
            names = {c.peer: c.name for c in summary.credits if c.peer in aggregator.tally.tokens}
            await asyncio.to_thread(lambda: self._notes.name(names | self._notes.notes.names))
            aggregator.add_samples(summary.samples)
            for number, page in enumerate(summary.pages):
                if any(rounds.start <= page.last and page.first < rounds.stop for rounds in lacking):
                    rows = await ask_page(channel, number)
                    if began_at not in aggregator.lineage:  # We have changed branches meanwhile.
                        return
                    aggregator.add_rows(rows)
