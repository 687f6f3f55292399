"""Drives the state machine: turns the network into its events, and its actions into I/O.

It decides nothing about rounds. All of it runs on the network thread, but for `report_*`.

What the swarm tells the thread that trains.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from dht.addresses import by_peer
from dht.channel import NetworkError
from dht.node import Node
from dht.thread import TaskSet
from peer.config.machine import MachineSettings
from peer.config.spec import run_id
from peer.errors import Failure, PeerFault
from peer.net.access import OTHER_OWNER, REFUSALS, Refusal, Steward, stored_admin_log
from peer.net.connections import ConnectionManager
from peer.net.discovery import DuplicateDetector, PeerDiscovery
from peer.net.file_transfer import FileServer
from peer.net.reachability import ProbeServer, ReachabilityCheck, may_be_hidden
from peer.net.status_server import StatusServer
from peer.protocol import actions, messages
from peer.protocol.actions import Finish, LeftOut, Rejected, Stop, Train
from peer.protocol.commit import Commit, Plan, Rules
from peer.protocol.invitations import Invitation
from peer.protocol.machine import StateMachine
from peer.protocol.messages import Contribution, Phase, Work
from peer.protocol.orders import AdminLog
from peer.storage.checkpoints import PendingLogEntry
from peer.storage.folder import AccessStore, PeerFolder
from peer.storage.replica import Replica
from peer.storage.snapshot import Snapshot
from peer.sync.allreduce import AllReduce, AllReduceResult, Frame, Gradient, tag_of
from peer.sync.state_sync import (
    AdoptReason,
    DownloadPace,
    StateSyncClient,
    StateSyncServer,
    TooSlow,
    Unavailable,
    rules_of,
)
from peer.types import Event, Notice


@dataclass(frozen=True)
class StateChanged:
    """The shared state has changed, so any training under way is void."""

    commit: Commit
    state: str
    adopted: AdoptReason | None  # None: the commit was applied to its parent
    bytes_sent: int
    bytes_received: int


@dataclass(frozen=True)
class Crashed:
    error: BaseException


SyncEvent = Train | Stop | Rejected | LeftOut | Finish | StateChanged | Crashed


TICK_SECONDS = 0.1
# Linux's monotonic clock stops while a laptop sleeps, which would hide the sleep from us.
_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


class SyncManager:
    def __init__(
        self,
        node: Node,
        replica: Replica,
        settings: MachineSettings,
        file_server: FileServer,
        cue: Callable[[SyncEvent], None],
        notify: Callable[[Notice], None],
        folder: PeerFolder,
        invitation: Invitation | None,
    ) -> None:
        self._node, self._replica, self._cue, self._notify = node, replica, cue, notify
        self._file_server, self._mbps = file_server, settings.bandwidth_mbps
        self._folder, self._run_id, rules = folder, run_id(replica.spec), rules_of(replica)
        access_store, placed = AccessStore(folder.path), settings.host_maddrs or settings.announce_maddrs
        hidden = folder.memory().behind_router and may_be_hidden(node) and not placed
        self._machine = StateMachine(
            node.peer_id,
            rules,
            time.clock_gettime(_CLOCK),
            listens=bool(node.addresses) and not hidden,
            trains=not settings.no_train,
            mbps=self._mbps,
            admin_log=stored_admin_log(access_store, self._run_id, invitation),
            invited=invitation is not None,
        )
        identity = settings.identity_path or folder.identity
        self._steward = Steward(node.peer_id, identity, access_store, invitation, self._machine, notify)
        access_control, timeout = self._steward.access_control, self.rules.timeout_seconds
        self._tasks = TaskSet(self._crash)
        self._connections = ConnectionManager(node, self._run_id, timeout, self, self._tasks, access_control)
        self._worker = ThreadPoolExecutor(1, "replica")  # the one thread that changes the replica
        self._sessions = DuplicateDetector(
            identity, lambda peer, message: self._connections.post(peer, messages.encode(message))
        )
        self._contacts = PeerDiscovery(
            node,
            self._connections,
            replica,
            settings.name or "",
            self._tasks,
            access_control,
            self._sessions,
            self,
            lambda known: self._remember(known_peers=known),
        )
        self._state_sync = StateSyncClient(
            replica, rules, self._in_worker, self._moved, self._downloaded, access_control.admin_log
        )
        self._status_server = StatusServer(
            node, self._connections, self._machine, replica, settings, lambda: self.rules, self._tasks
        )
        self._pace = DownloadPace(replica.encoding.nbytes, rules.timeout_seconds)
        self._gradient: Gradient | None = None
        self._job: int | None = None
        self._reduce: tuple[AllReduce, asyncio.Task[None]] | None = None
        self._average: AllReduceResult | None = None
        self._draft: PendingLogEntry | None = None  # of the newest attempt's log entry
        self._polled = asyncio.Event()
        self._poll_due = self._halted = self._took_part = False
        self._counted = (0, 0)
        self._donor = ""
        self._complaint: Notice | None = None
        self.last_download_at = time.monotonic()

    async def start(
        self, initial_peers: Sequence[str], known: Sequence[str], remembered: Sequence[str]
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._steward.check_own_standing()
        if snapshot := self._replica.snapshot:
            self._machine.moved(snapshot.commit, snapshot.state.hash)
            self._machine.remember(by_peer(remembered))
            self._steward.keep(self._machine.admin_log)  # Whoever has our address may want the owner at once.
        await self._status_server.start()
        await self._connections.start()
        await self._connections.serve("files", self._file_server.serve)
        await self._connections.serve(
            "fetch", StateSyncServer(self._replica, partial(self._in_worker, self._replica.checkpoint)).serve
        )
        await self._connections.serve("probe", ProbeServer(self._contacts.addresses_of).serve)
        await self._contacts.start(initial_peers, known, remembered)
        reach = ReachabilityCheck(
            self._node, self._run_id, self._machine.links.statuses, self._notify, self._reached
        )
        self._tasks.spawn(reach.run(self._machine.listens))
        self._tasks.spawn(self._steward.patrol(self._connections.expel))
        self._tasks.spawn(self._keep_time())
        self._tasks.spawn(self._watch_daemon())

    async def close(self) -> None:
        """Leave at once, so that nobody waits for us. The replica is then at rest."""
        self._halted = True
        self._connections.close()
        await self._tasks.close()
        self._file_server.close()
        self._discard_draft()
        await asyncio.to_thread(self._worker.shutdown)
        # The replica finishes a change that it has begun, and the training thread must hear of it.
        round, snapshot = self._machine.round, self._replica.snapshot
        if round and snapshot and snapshot.head != round.head:
            self._announce(self._state_sync.adopting)
        await self._status_server.close()

    # For the training thread

    def report_step(self, job: int) -> None:
        self._loop.call_soon_threadsafe(self._tell, self._machine.stepped, job)

    def report_stop(self, job: int, contribution: Contribution, gradient: Gradient) -> None:
        self._loop.call_soon_threadsafe(self._stopped, job, contribution, gradient)

    def note(self, event: Event) -> None:
        """Any thread tells us each event of this peer, for those who ask after the run."""
        self._status_server.note(event)

    @property
    def rules(self) -> Rules:
        return self._machine.rules

    @property
    def doing(self) -> str:
        fraction = self._state_sync.fraction
        return self._machine.doing + ("" if fraction is None else f" ({fraction:.0%} downloaded)")

    @property
    def peers(self) -> int:
        """Those that hold the model, and ourselves."""
        return 1 + sum(status.head is not None for status in list(self._machine.links.statuses.values()))

    @property
    def behind(self) -> int:
        """Those that hold an earlier round than ours."""
        ours, heads = self._replica.snapshot, [s.head for s in list(self._machine.links.statuses.values())]
        return sum(head.round < ours.commit.round for head in heads if head and ours)

    @property
    def syncing(self) -> bool:
        round = self._machine.round
        return round is not None and round.phase is Phase.REDUCING

    # Events

    def _tell(self, event: Callable[..., None], *args: Any) -> None:
        self._machine.tick(time.clock_gettime(_CLOCK))
        event(*args)
        if not self._poll_due:
            self._poll_due = True
            self._loop.call_soon(self._poll)

    async def _keep_time(self) -> None:
        while True:
            self._tell(lambda: None)
            await asyncio.sleep(TICK_SECONDS)

    async def _watch_daemon(self) -> None:
        status = await self._node.wait_for_exit()
        raise Failure(f"our libp2p daemon died (status {status}). Run the same command again to resume")

    def _crash(self, error: BaseException) -> None:
        self._halted = True
        self._cue(Crashed(error))

    def _stopped(self, job: int, contribution: Contribution, gradient: Gradient) -> None:
        if job == self._job:
            self._gradient = gradient
            self._tell(self._machine.stopped, job, contribution)

    def link_up(self, peer: str) -> None:
        self._tell(self._machine.link_up, peer)

    def link_down(self, peer: str) -> None:
        self._tell(self._machine.link_down, peer)

    def faulted(self, peer: str, fault: Exception) -> None:
        self._complain(Notice("fault", f"Dropped peer {self._contacts.label(peer)}, which {fault}."))

    def _complain(self, notice: Notice) -> None:
        if notice != self._complaint:
            self._complaint = notice
            self._notify(notice)

    def message(self, peer: str, message: messages.Message | messages.NewSession) -> None:
        if isinstance(message, messages.NewSession):
            self._sessions.receive(peer, message)
        else:
            self._tell(self._machine.receive, peer, message)

    def ordered(self, admin_log: AdminLog) -> None:
        self._tell(self._machine.ordered, admin_log)
        if admin_log.owner != self._machine.admin_log.owner:
            self._complain(Notice("owner", OTHER_OWNER))

    def refused(self, peer: str, refusal: Refusal) -> None:
        self._steward.refused(refusal)
        self._complain(
            Notice("refused", f"Peer {self._contacts.label(peer)} refuses us: {REFUSALS[refusal]}.")
        )

    def other_protocol(self, version: int) -> None:
        who = "this machine" if version > messages.VERSION else "their machines"
        message = (
            f"Some peers of this run speak protocol version {version}, and this release speaks "
            f"{messages.VERSION}, so they train apart from us. Upgrade diloco-peer on {who}."
        )
        self._complain(Notice("protocol", message))

    def _reached(self, dialable: bool) -> None:
        self._machine.listens = dialable
        self._remember(behind_router=not dialable)

    def _remember(self, **changes: Any) -> None:
        self._in_background(partial(self._folder.remember, **changes))

    async def bulk(self, peer: str, data: bytes) -> None:
        frame, link = Frame.decode(data), self._connections.links.get(peer)
        self._machine.heard(peer)
        while self._awaits_plan(frame.tag):  # The sender got the plan before we did.
            self._polled.clear()
            await self._polled.wait()
        # Anything else is left over from an attempt that has ended.
        if self._reduce and self._reduce[0].tag == frame.tag and self._connections.links.get(peer) is link:
            self._reduce[0].accept(peer, frame)

    def _awaits_plan(self, tag: bytes) -> bool:
        round = self._machine.round
        if round is None or round.attempt is None or round.phase is not Phase.CALLED or self._halted:
            return False
        return tag == tag_of(round.head.commit, round.attempt)

    def _announce(self, adopted: AdoptReason | None) -> Snapshot:
        snapshot, traffic = self._replica.snapshot, self._node.traffic
        assert snapshot is not None
        sent, received = traffic.sent - self._counted[0], traffic.received - self._counted[1]
        self._counted = traffic.sent, traffic.received
        self._status_server.moved(snapshot)
        self._cue(StateChanged(snapshot.commit, snapshot.state.hash, adopted, sent, received))
        return snapshot

    def _moved(self, adopted: AdoptReason | None) -> None:
        # Not cancelled: a slower participant may still be receiving our shard.
        self._reduce = self._gradient = self._average = self._job = None
        self._state_sync.forget()
        snapshot = self._announce(adopted)
        self._tell(self._machine.moved, snapshot.commit, snapshot.state.hash)
        self._in_background(self._replica.checkpoint_if_due)

    def _downloaded(self, size: int) -> None:
        self.last_download_at = time.monotonic()
        self._pace.received(size, self._machine.links.now, self._donor_round())

    def _donor_round(self) -> int:
        status = self._machine.links.statuses.get(self._donor)
        return status.head.round if status and status.head else 0

    # Actions

    def _poll(self) -> None:
        self._poll_due = False
        try:
            if not self._halted:
                if self._reduce:
                    self._machine.lagging(self._reduce[0].laggard())
                for action in self._machine.poll():
                    self._perform(action)
        except Exception as error:
            self._crash(error)
        self._polled.set()

    def _perform(self, action: actions.Action) -> None:
        match action:
            case actions.Send(peers, message):
                frame = messages.encode(message)
                for peer in peers:
                    self._connections.post(peer, frame)
            case actions.SaveAdminLog(admin_log):
                self._steward.keep(admin_log)
                self._connections.retime(self.rules.timeout_seconds)
            case actions.Drop(peer) if peer in self._machine.admin_log.banned:
                self._connections.drop(peer)
            case actions.Drop(peer):
                self._notify(
                    Notice(
                        "silent", f"Peer {self._contacts.label(peer)} has gone silent. Going on without it."
                    )
                )
                self._connections.drop(peer)
                self._tasks.spawn(self._node.disconnect(peer))
            case actions.Reduce(plan):
                self._pace.reset()  # We have caught up, even if we never train.
                self._took_part = True
                self._start_reduce(plan)
            case actions.RoundDelayed(round, sync, cause, peer):
                who = (
                    "this peer" if peer == self._node.peer_id else f"peer {self._contacts.label(peer or '')}"
                )
                what = f"Attempt {sync} to sync round {round} failed" if sync else f"Round {round}"
                self._notify(Notice("retry", f"{what}: {cause.format(peer=who)}."))
            case actions.Outpaced(mbps, needed, awaited):
                facts = (
                    f"is not gaining on the run. From the fastest peer it downloads {mbps:.3g} Mbit/s, "
                    f"and it needs more than {needed:.3g} Mbit/s to catch up"
                )
                if not awaited:
                    raise Failure(f"this peer {facts}. Use a faster link, or ask the owner for longer rounds")
                trains = self._machine.status.work is not Work.NONE
                remedy = "It asks the others to wait for it" if trains else "It keeps trying"
                self._notify(Notice("donor", f"This peer {facts}. {remedy}."))
            case actions.Abort(keep_sending):
                if self._reduce and not keep_sending:
                    self._reduce[1].cancel()
                self._reduce = self._average = None
                self._discard_draft()
            case actions.Apply() | actions.Fetch() | actions.Recheck() | actions.Rewind():
                self._tasks.spawn(self._run_task(action))
            case actions.Train(job):
                self._job = job
                self._pace.reset()
                self._connections.time_links()
                self._cue(action)
            case _:
                self._cue(action)

    def _start_reduce(self, plan: Plan) -> None:
        def done(average: AllReduceResult) -> None:
            self._average = average
            self._tell(self._machine.reduced, plan, average.digest, average.squared_norms)

        me, encoding, progressed = self._node.peer_id, self._replica.encoding, self._machine.progressed
        self._discard_draft()
        draft = self._draft = self._replica.store.draft(plan, encoding)
        reduce = AllReduce(
            me,
            plan,
            encoding,
            self._gradient,
            self._connections.send_bulk,
            progressed,
            done,
            self._mbps,
            self._connections.round_trips(),
            lambda at, piece: self._worker.submit(draft.put, at, piece),
        )
        self._reduce = reduce, self._tasks.spawn(reduce.run())

    def _discard_draft(self) -> None:
        if self._draft:
            self._worker.submit(self._draft.discard)
        self._draft = None

    async def _run_task(self, task: actions.Task) -> None:
        if isinstance(task, actions.Apply):
            await self._apply(task.commit)
        elif isinstance(task, actions.Fetch):
            await self._fetch(task.donor, task.repair)
        elif isinstance(task, actions.Rewind):
            await self._state_sync.rewind(task.target)
        else:
            await self._state_sync.recheck()
        self._tell(self._machine.task_ended)

    async def _apply(self, commit: Commit) -> None:
        assert self._average is not None
        await self._in_worker(self._replica.apply, commit, self._average.encoded, self._draft)
        self._moved(None)

    async def _fetch(self, donor: str, repair: bool) -> None:
        self._donor = donor
        try:
            with await self._connections.dial(donor, "fetch", self.rules.timeout_seconds) as channel:
                await self._state_sync.fetch(channel, self._donor_round, repair=repair)
        except TooSlow as slow:
            self._pace.reset()
            who, ours = self._contacts.label(donor), self._replica.snapshot
            self._complain(Notice("donor", f"The download from {who} is slower than the run moves."))
            me = self._node.peer_id  # With --no-train it is in no tally.
            was_member = self._took_part or bool(ours and me in (ours.commit.plan.owner, *ours.tally.tokens))
            self._tell(partial(self._machine.too_slow, slow.mbps, slow.needed_mbps, was_member=was_member))
        except (NetworkError, PeerFault, Unavailable) as error:
            self._pace.reset()
            self._complain(
                Notice("donor", f"Could not catch up from {self._contacts.label(donor)}: {error}.")
            )

    async def _in_worker(self, function: Callable[..., Any], *args: Any) -> Any:
        return await self._loop.run_in_executor(self._worker, function, *args)

    def _in_background(self, function: Callable[..., Any], *args: Any) -> None:
        self._tasks.spawn(self._in_worker(function, *args))
