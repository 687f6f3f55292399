"""Carries rounds over the network: it drives the state machine, and does what the machine decides.

The machine (protocol/machine.py) makes every decision about rounds, and touches no socket, disk or clock.
This module tells it what has happened and performs its actions: upload an update, run an all-reduce, apply a
commit, or fetch a head from another peer. The training thread `submit`s updates, and hears of the outcome
through `SyncEvent`s.

It runs on the network thread, but for the methods marked for other threads. The replica is changed only on
one further thread, which this module owns, so an outer step or a checkpoint never keeps a message waiting.
"""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from dht.addresses import by_peer
from dht.channel import Channel, NetworkError
from dht.thread import TaskSet
from peer import faults
from peer.config.spec import run_id
from peer.errors import Failure, PeerFault
from peer.net.access import stored_admin_log
from peer.net.reachability import may_be_hidden
from peer.net.service import LocalPeer, NetworkService
from peer.outer.aggregate import Aggregator
from peer.outer.update import Update
from peer.protocol import actions
from peer.protocol.commit import Commit, Plan, Rules
from peer.protocol.machine import StateMachine
from peer.protocol.merges import LossChange
from peer.protocol.messages import Contribution, Work
from peer.protocol.verdicts import verdict
from peer.storage.checkpoints import PendingLogEntry, Snapshot
from peer.storage.folder import AccessStore
from peer.sync.allreduce import AllReduce, AllReduceResult, Frame, tag_of
from peer.sync.merges import MergeArrived, MergeTransfer, PreparedMerge
from peer.sync.send_window import SendWindow
from peer.sync.spot_checks import GradientWanted, SpotChecker
from peer.sync.state_sync import (
    AdoptReason,
    DownloadPace,
    StateSyncClient,
    StateSyncServer,
    TooSlow,
    Unavailable,
    rules_of,
)
from peer.sync.uploads import UploadRequest, UploadServer, measure, upload
from peer.types import Notice

TICK_SECONDS = 0.1
HAND_OVER_SECONDS = 5.0  # Whatever stops a peer may kill it after ten.
REBASE_SECONDS = 5.0  # for which a download waits for the training thread
# Linux's monotonic clock stops while a laptop sleeps, which would hide the sleep from us.
_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


@dataclass(frozen=True)
class StateChanged:
    """The shared state is now that of this commit, so the round under way is over."""

    commit: Commit
    state: str
    adopted: AdoptReason | None  # None: the commit was applied to its parent
    bytes_sent: int
    bytes_received: int
    core: bool = False  # whether we were in the core in that round


@dataclass(frozen=True)
class RebaseDue:
    """Another commit is about to be applied, and the local weights can follow only the newest."""

    done: Future[None]


@dataclass(frozen=True)
class Crashed:
    error: BaseException


# What the training thread is told, in the order in which it happened.
SyncEvent = (
    actions.Train
    | actions.Stop
    | actions.Rejected
    | actions.LeftOut
    | actions.Finish
    | StateChanged
    | RebaseDue
    | actions.PrepareMerge
    | MergeArrived
    | GradientWanted
    | Crashed
)


@dataclass
class UpdateHandle:
    """If a commit takes the update in, `commit` is set before that commit's StateChanged is sent."""

    update: Update
    contribution: Contribution
    round: int  # of the head that it was trained from
    commit: Commit | None = None

    def is_in(self, plan: Plan, me: str) -> bool:
        """A commit may also name an update that we sent before a restart, and have since added to."""
        member, ours = plan.by_peer.get(me), (self.contribution.tokens, self.contribution.steps, self.round)
        member = member and member.as_offered()
        return member is not None and (member.tokens, member.steps, plan.round - 1 - member.late) == ours


@dataclass
class _Attempt:
    all_reduce: AllReduce
    task: asyncio.Task[None]
    log_entry: PendingLogEntry  # which is written while the mean arrives
    result: AllReduceResult | None = None


class SyncManager:
    def __init__(self, local: LocalPeer, emit: Callable[[SyncEvent], None]) -> None:
        """`emit` must not block."""
        self._local, self._emit, self.peer_id = local, emit, local.node.peer_id
        self._replica, settings, rules = local.replica, local.settings, rules_of(local.replica)
        placed = settings.host_maddrs or settings.announce_maddrs
        hidden = local.folder.memory().behind_router and may_be_hidden(local.node) and not placed
        store = AccessStore(local.folder.path)
        self.machine = machine = StateMachine(
            self.peer_id,
            rules,
            time.clock_gettime(_CLOCK),
            listens=bool(local.node.addresses) and not hidden,
            trains=not settings.no_train,
            mbps=settings.bandwidth_mbps and min(settings.bandwidth_mbps, settings.max_mbps or math.inf),
            admin_log=stored_admin_log(store, run_id(self._replica.spec), local.invitation),
            invited=local.invitation is not None,
            start_peers=settings.start_peers,
        )
        self._tasks = TaskSet(self._crash)
        self._replica_thread = ThreadPoolExecutor(1, "replica")  # the one thread that changes the replica
        self.network = NetworkService(
            local, machine, self._tasks, self._tell, self._on_bulk, self._in_background
        )
        self._state_sync = StateSyncClient(
            self._replica,
            rules,
            self._after_rebase,
            self._state_changed,
            self._downloaded,
            lambda: machine.admin_log,
            self._queue_job,
        )
        self._checker = SpotChecker(emit)
        self._uploads = UploadServer(
            machine,
            self._tell,
            self._replica.encoding,
            self._replica.store.spool,
            local.notify,
            self._checker,
        )
        self._merges = MergeTransfer(self.network, emit)
        self._upload: asyncio.Task[None] | None = None  # of our own update
        self._upload_window = "", SendWindow()  # with the peer whose path it has measured
        self._idle_fetch: Channel | None = None  # to our core peer, since a fresh stream starts slowly
        self._pace = DownloadPace(rules.timeout_seconds)
        self._job: int | None = None  # the number of the training that the machine has asked for
        self._submitted: UpdateHandle | None = None
        self._attempt: _Attempt | None = None
        self._polled = asyncio.Event()
        self._poll_due = self._halted = self._closed = self._took_part = False
        self._counted = (0, 0)  # the bytes sent and received up to the last change of state
        self._donor = ""
        self._rebase: RebaseDue | None = None
        self.last_download_at = time.monotonic()
        self.last_sync_seconds = 0.0  # from the close of the last round, or our upload, to its outer step
        self._syncing_since: float | None = None

    async def start(
        self, initial_peers: Sequence[str], known: Sequence[str], remembered: Sequence[str]
    ) -> None:
        self._loop = asyncio.get_running_loop()
        if snapshot := self._replica.snapshot:
            self.network.signatures.moved(snapshot)
            self.machine.moved(snapshot.commit, snapshot.state.hash)
            self.machine.remember(by_peer(remembered))
            self._merges.look_for_lost_branches()
        checkpoint = partial(self._on_replica_thread, self._replica.checkpoint)
        server = StateSyncServer(
            self._replica, checkpoint, self.network.connections.add_to_link, self.machine.links.is_invited
        )
        await self.network.connections.serve("fetch", server.serve)
        await self.network.connections.serve("upload", self._uploads.serve)
        await self.network.connections.serve("merge", self._merges.serve)
        await self.network.start(initial_peers, known, remembered)
        self._tasks.spawn(self._keep_time())

    async def close(self) -> None:
        """Leave as soon as may be, so that nobody waits for us. The replica is then at rest."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._hand_over(), HAND_OVER_SECONDS)
        self._halted = True
        self.network.connections.close()
        await self._tasks.close()
        self._local.files.close()
        self._end_attempt()
        self._closed = True
        await asyncio.to_thread(self._replica_thread.shutdown)
        # The replica finishes a change that it has begun, and the training thread must hear of it.
        round, snapshot = self.machine.round, self._replica.snapshot
        if round and snapshot and snapshot.head != round.head:
            self._announce(self._state_sync.adopting)
        await self.network.status_server.close()

    async def _hand_over(self) -> None:
        """A commit that only we hold would leave with us, and the others would go on without it."""
        while self.machine.is_applying and not self._halted:
            await asyncio.sleep(0.01)
        self._poll()  # which tells them of it
        self._halted = True
        while self.machine.holds_head_alone:
            await asyncio.sleep(0.01)

    # For other threads

    def report_step(self, job: int) -> None:
        """We have a whole step, and so something to give if the round closes."""
        self._loop.call_soon_threadsafe(self._tell, self.machine.stepped, job)

    def submit(self, task: actions.Train, contribution: Contribution, update: Update) -> UpdateHandle:
        """Returns at once, so the caller can encode it. It is sent until a commit has it, or none can."""
        handle = UpdateHandle(update, contribution, task.commit.round)

        def offer() -> None:
            if task.job == self._job:
                self._submitted = handle
                self._tell(self.machine.stopped, task.job, contribution)

        self._loop.call_soon_threadsafe(offer)
        return handle

    def report_stop(self, job: int) -> None:
        """Training has stopped, but an earlier update is still outstanding."""
        self._loop.call_soon_threadsafe(self._tell, self.machine.stopped, job, None)

    def offer_merge(self, job: int, merge: PreparedMerge | None) -> None:
        self._loop.call_soon_threadsafe(self._merges.offer, job, merge)

    def report_merge_loss(self, arrived: MergeArrived, loss: LossChange | None) -> None:
        answer = self.machine.merges.checked, arrived.check, arrived.merge.proposal, loss
        self._loop.call_soon_threadsafe(self._tell, *answer)

    @property
    def rules(self) -> Rules:
        return self.machine.rules

    @property
    def doing(self) -> str:
        fraction = self._state_sync.fraction
        return self.machine.doing + ("" if fraction is None else f" ({fraction:.0%} downloaded)")

    @property
    def peers(self) -> int:
        """Those that hold the model, and ourselves."""
        return self.machine.swarm_size

    @property
    def behind(self) -> int:
        """Those that hold an earlier round than ours."""
        ours, heads = self._replica.snapshot, [s.head for s in list(self.machine.links.statuses.values())]
        return sum(head.round < ours.commit.round for head in heads if head and ours)

    @property
    def syncing(self) -> bool:
        return self.machine.is_syncing

    # Driving the state machine

    def _tell(self, event: Callable[..., Any], *args: Any) -> Any:
        self.machine.tick(time.clock_gettime(_CLOCK))
        answer = event(*args)
        if not self._poll_due:
            self._poll_due = True
            self._loop.call_soon(self._poll)
        return answer

    async def _keep_time(self) -> None:
        while True:
            self._tell(lambda: None)
            await asyncio.sleep(TICK_SECONDS)

    def _poll(self) -> None:
        self._poll_due = False
        try:
            if not self._halted:
                if self._attempt:
                    self.machine.lagging(self._attempt.all_reduce.laggard())
                for action in self.machine.poll():
                    if not faults.reached("action", self, action):
                        self._perform(action)
                        faults.reached("action done", self, action)
                if self.machine.round and self.machine.checks_uploads:
                    self._checker.prepare(self.machine.round.head.commit)
                if self._syncing_since is None and self.machine.is_syncing:
                    self._syncing_since = time.monotonic()
        except Exception as error:
            self._crash(error)
        self._polled.set()

    def _crash(self, error: BaseException) -> None:
        self._halted = True
        self._emit(Crashed(error))

    def _perform(self, action: actions.Action) -> None:
        match action:
            case actions.Send(peers, message):
                self.network.send(peers, message)
            case actions.SaveAdminLog(admin_log):
                self.network.save_admin_log(admin_log)
            case actions.Drop(peer, unneeded):
                self.network.drop(peer, unneeded=unneeded)
            case actions.Train(job):
                self._job = job
                self._pace.reset()
                self.network.connections.time_links()
                self._emit(action)
            case actions.Upload():
                self._cancel_upload()
                self._took_part = True
                self._upload = self._tasks.spawn(self._send_update(action))
            case actions.Reduce(plan):
                self._pace.reset()  # We have caught up, even if we never train.
                self._took_part = True
                self._start_all_reduce(plan)
            case actions.Abort(keep_sending):
                if self._attempt and not keep_sending:
                    self._attempt.task.cancel()
                self._end_attempt()
            case actions.CheckMerge():
                self._tasks.spawn(self._merges.check(action))
            case actions.RoundDelayed(round, sync, cause, peer):
                who = "this peer" if peer == self.peer_id else f"peer {self.network.label(peer or '')}"
                what = f"Attempt {sync} to sync round {round} failed" if sync else f"Round {round}"
                self._local.notify(Notice("retry", f"{what}: {cause.format(peer=who)}."))
            case actions.Outpaced():
                self._outpaced(action)
            case actions.Apply() | actions.Fetch() | actions.Recheck() | actions.Rewind():
                self._tasks.spawn(self._change_state(action))
            case _:
                self._emit(action)

    # Our upload

    async def _send_update(self, action: actions.Upload) -> None:
        if self._submitted is None or self.machine.outstanding != action.update:
            return
        peer, update, network = action.peer, self._submitted.update, self.network
        if peer == self.peer_id:
            square = await measure(update)
            self._tell(self.machine.received, peer, action.update, square)
            if math.isfinite(square):  # This only shows the checker what an honest update is like.
                await self._checker.check(action.update, update.encoding, update.decode, trusted=True)
            return
        if self._upload_window[0] != peer:
            self._upload_window = peer, SendWindow()
        request, delivered = UploadRequest(action.update, network.duplicates.session), False
        with (
            suppress(NetworkError, PeerFault),
            await network.connections.dial(peer, "upload", self.rules.timeout_seconds) as channel,
        ):
            heard = partial(self.machine.heard, peer)
            delivered = await upload(channel, request, update, self._upload_window[1], heard)
        self._tell(self.machine.uploaded, peer, action.update, delivered)

    def _cancel_upload(self) -> None:
        if self._upload:
            self._upload.cancel()
        self._upload = None

    # The all-reduce

    def _start_all_reduce(self, plan: Plan) -> None:
        assert self.machine.round is not None
        parent, encoding = self.machine.round.parent, self._replica.encoding.with_codec(plan.codec)
        me, own = self.peer_id, self._submitted.update if self._submitted else None
        is_bundle = me in plan.groups and not plan.sends_alone(me)
        link, traffic = self.machine.links.own, self._local.node.traffic
        began, sent, received = time.monotonic(), traffic.sent, traffic.received

        def current() -> _Attempt | None:
            """Looked up and not captured, since a cycle would keep the update and the mean in memory."""
            return self._attempt if self._attempt and self._attempt.log_entry is log_entry else None

        def done(result: AllReduceResult) -> None:
            if attempt := current():
                attempt.result = result
                self.network.meter.passed(
                    traffic.sent - sent, traffic.received - received, time.monotonic() - began
                )
                self._tell(
                    self.machine.reduced, plan, result.digest, verdict(plan, result.squared_norms, parent)
                )

        self._end_attempt()
        log_entry, connections = self._replica.store.draft(plan, encoding), self.network.connections
        all_reduce = AllReduce(
            me,
            plan,
            Aggregator.for_plan(encoding, plan),
            own,
            connections.send_bulk,
            self.machine.progressed,
            done,
            link.mbps or link.measured_mbps,
            connections.round_trips(),
            log_entry.mean,
            self._uploads.updates_of(plan.groups[me], own) if is_bundle else (),
            self._replica.hash_early(plan, log_entry.mean, self.rules.rounds, self._queue_job),
        )
        self._attempt = _Attempt(all_reduce, self._tasks.spawn(all_reduce.run()), log_entry)

    def _end_attempt(self) -> None:
        """Its task is not cancelled here, since a slower participant may still be receiving our shard."""
        if self._attempt:
            self._replica_thread.submit(self._attempt.log_entry.discard)
        self._attempt = None

    async def _on_bulk(self, peer: str, data: bytes) -> None:
        frame, links = Frame.decode(data), self.network.connections.links
        link = links.get(peer)
        self.machine.heard(peer)
        while self._awaits_plan(frame.tag):  # The sender got the plan before we did.
            self._polled.clear()
            await self._polled.wait()
        # Anything else is left over from an attempt that has ended.
        if self._attempt and self._attempt.all_reduce.tag == frame.tag and links.get(peer) is link:
            await self._attempt.all_reduce.accept(peer, frame)

    def _awaits_plan(self, tag: bytes) -> bool:
        round = self.machine.round
        if round is None or self._halted:
            return False
        return any(tag == tag_of(round.head.commit, attempt) for attempt in round.may_be_planned())

    # Changing the shared state

    async def _change_state(self, task: actions.Task) -> None:
        match task:
            case actions.Apply(commit) if commit.plan.merge:
                assert self._merges.taken
                await self._after_rebase(self._replica.apply, commit, self._merges.taken.gradient)
                self._state_changed(None)
            case actions.Apply(commit):
                assert self._attempt
                assert self._attempt.result
                mean, log_entry = self._attempt.result.encoded, self._attempt.log_entry
                await self._on_replica_thread(self._replica.apply, commit, mean, log_entry)
                self._state_changed(None)
            case actions.Fetch(donor, signed=True):
                await self._fetch_signed(donor)
            case actions.Fetch(donor, repair):
                await self._fetch(donor, repair)
            case actions.Rewind(target):
                await self._state_sync.rewind(target)
            case actions.Recheck():
                await self._state_sync.recheck()
        self._tell(self.machine.task_ended)

    def _state_changed(self, adopted: AdoptReason | None) -> None:
        if self._syncing_since is not None:
            self.last_sync_seconds, self._syncing_since = time.monotonic() - self._syncing_since, None
        snapshot = self._announce(adopted)
        self._end_attempt()
        self._job = None
        self._state_sync.forget()
        self.network.signatures.moved(snapshot)
        self._tell(self.machine.moved, snapshot.commit, snapshot.state.hash)
        self._uploads.prune()
        self._merges.prune()
        if adopted:
            self._merges.look_for_lost_branches()
        if self.machine.outstanding is None:
            self._submitted = None
            self._cancel_upload()
        self._in_background(self._replica.checkpoint_if_due)

    def _announce(self, adopted: AdoptReason | None) -> Snapshot:
        snapshot, traffic = self._replica.snapshot, self._local.node.traffic
        assert snapshot is not None
        if (handle := self._submitted) and not adopted and handle.is_in(snapshot.commit.plan, self.peer_id):
            handle.commit = snapshot.commit
        sent, received = traffic.sent - self._counted[0], traffic.received - self._counted[1]
        self._counted = traffic.sent, traffic.received
        self.network.status_server.moved(snapshot)
        self._emit(
            StateChanged(
                snapshot.commit, snapshot.state.hash, adopted, sent, received, self.machine.tier.core
            )
        )
        return snapshot

    async def _on_replica_thread(self, function: Callable[..., Any], *args: Any) -> Any:
        return await self._loop.run_in_executor(self._replica_thread, function, *args)

    def _queue_job(self, job: Callable[[], None]) -> None:
        """For work that only saves time later, so nobody waits for it."""
        if not self._closed:
            self._replica_thread.submit(job)

    def _in_background(self, function: Callable[[], Any]) -> None:
        """A write that is still queued when we close is not cancelled, but waited for."""
        if self._closed:  # A peer may still greet us while we leave.
            return
        written = asyncio.shield(self._loop.run_in_executor(self._replica_thread, function))
        self._tasks.spawn(asyncio.wait_for(written, None))

    # Catching up

    async def _fetch(self, donor: str, repair: bool) -> None:
        self._donor, network = donor, self.network
        try:
            with ExitStack() as stack:
                channel = stack.enter_context(await self._fetch_stream(donor))
                await self._state_sync.fetch(channel, self._donor_round, repair=repair)
                if donor == self.machine.tier.via:
                    self._idle_fetch = channel
                    stack.pop_all()
        except TooSlow as slow:
            self._pace.reset()
            network.warn("donor", f"The download from {network.label(donor)} is slower than the run moves.")
            ours = self._replica.snapshot  # With --no-train we are in no tally.
            was_member = self._took_part or bool(
                ours and self.peer_id in (ours.commit.plan.owner, *ours.tally.tokens)
            )
            self._tell(partial(self.machine.too_slow, slow.mbps, slow.needed_mbps, was_member=was_member))
        except (NetworkError, PeerFault, Unavailable) as error:
            self._pace.reset()
            network.warn("donor", f"Could not catch up from {network.label(donor)}: {error}.")

    async def _fetch_signed(self, donor: str) -> None:
        """From a volunteer, which gets no more than max_sync_seconds."""
        self._donor, network = donor, self.network
        try:
            with await network.connections.dial(donor, "fetch", self.rules.timeout_seconds) as channel:
                deadline = self._loop.call_later(self.rules.max_sync_seconds, channel.close)
                try:
                    await self._state_sync.fetch_signed(channel, network.signatures.shown_by(donor))
                finally:
                    deadline.cancel()
        except (NetworkError, PeerFault, Unavailable) as error:
            network.warn("donor", f"Could not catch up from {network.label(donor)}: {error}.")

    async def _fetch_stream(self, donor: str) -> Channel:
        idle, self._idle_fetch = self._idle_fetch, None
        if idle and idle.peer == donor and not idle.closed:
            return idle
        if idle:
            idle.close()
        return await self.network.connections.dial(donor, "fetch", self.rules.timeout_seconds)

    async def _after_rebase(self, function: Callable[..., Any], *args: Any) -> Any:
        """A training thread that has taken a step has rebased. One that is away is not asked again."""
        is_away = self._rebase is not None and not self._rebase.done.done()
        if self.machine.round and self.machine.status.work is Work.STARTED and not is_away:
            self._rebase = RebaseDue(Future())
            self._emit(self._rebase)
            await asyncio.wait([asyncio.wrap_future(self._rebase.done)], timeout=REBASE_SECONDS)
        return await self._on_replica_thread(function, *args)

    def _downloaded(self, size: int) -> None:
        self.last_download_at = time.monotonic()
        self.machine.heard(self._donor)
        self._pace.received(size, self.machine.links.now, self._donor_round(), self._state_sync.round_bytes)

    def _donor_round(self) -> int:
        status = self.machine.links.statuses.get(self._donor)
        return (
            status.head.round if status and status.head and self.machine.links.is_invited(self._donor) else 0
        )

    def _outpaced(self, report: actions.Outpaced) -> None:
        facts = (
            f"is not gaining on the run. From the fastest peer it downloads {report.mbps:.3g} Mbit/s, "
            f"and it needs more than {report.needed_mbps:.3g} Mbit/s to catch up"
        )
        if not report.awaited:
            raise Failure(f"this peer {facts}. Use a faster link, or ask the owner for longer rounds")
        trains = self.machine.status.work is not Work.NONE
        remedy = "It asks the core to wait for it" if trains else "It keeps trying"
        self._local.notify(Notice("donor", f"This peer {facts}. {remedy}."))
