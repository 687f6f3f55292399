"""Drives the state machine: turns the network into its events, and its actions into I/O.

It decides nothing about rounds. All of it runs on the network thread, but for `report_*`.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from dht.addresses import by_peer
from dht.errors import NetworkError
from dht.node import Node
from peer.config.machine import MachineSettings
from peer.config.resolved import run_id
from peer.errors import Failure, PeerFault
from peer.protocol import actions, messages
from peer.protocol.commit import Commit, Plan
from peer.protocol.invitations import Invitation
from peer.protocol.machine import Machine
from peer.protocol.messages import Contribution, Phase, Work
from peer.protocol.orders import Charter
from peer.protocol.rules import Rules
from peer.storage.draft import Draft
from peer.storage.folder import Folder
from peer.storage.papers import Papers
from peer.storage.replica import Replica
from peer.storage.snapshot import Snapshot
from peer.swarm.allreduce import AllReduce, Average, Frame, Gradient, tag_of
from peer.swarm.catchup import AdoptReason, CatchUp, Unavailable, rules_of
from peer.swarm.contacts import Contacts
from peer.swarm.cues import Crashed, Cue, Moved
from peer.swarm.desk import Desk
from peer.swarm.donor import Donor
from peer.swarm.duplicates import Sessions
from peer.swarm.gate import REFUSALS, Refusal
from peer.swarm.mesh import Mesh
from peer.swarm.pace import Pace, TooSlow
from peer.swarm.reach import Prober, Reach, may_be_hidden
from peer.swarm.sharing import Shelf
from peer.swarm.steward import OTHER_OWNER, Steward, stored_charter
from peer.swarm.tasks import Tasks
from peer.types import Event, Notice

TICK_SECONDS = 0.1
# Linux's monotonic clock stops while a laptop sleeps, which would hide the sleep from us.
_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


class Swarm:
    def __init__(
        self,
        node: Node,
        replica: Replica,
        settings: MachineSettings,
        shelf: Shelf,
        cue: Callable[[Cue], None],
        notify: Callable[[Notice], None],
        folder: Folder,
        invitation: Invitation | None,
    ) -> None:
        self._node, self._replica, self._cue, self._notify = node, replica, cue, notify
        self._shelf, self._mbps = shelf, settings.bandwidth_mbps
        self._folder, self._run_id, rules = folder, run_id(replica.spec), rules_of(replica)
        papers, placed = Papers(folder.path), settings.host_maddrs or settings.announce_maddrs
        hidden = folder.memory().behind_router and may_be_hidden(node) and not placed
        self._machine = Machine(
            node.peer_id,
            rules,
            time.clock_gettime(_CLOCK),
            listens=bool(node.addresses) and not hidden,
            trains=not settings.no_train,
            mbps=self._mbps,
            charter=stored_charter(papers, self._run_id, invitation),
            invited=invitation is not None,
        )
        identity = settings.identity_path or folder.identity
        self._steward = Steward(node.peer_id, identity, papers, invitation, self._machine, notify)
        gate, timeout = self._steward.gate, self.rules.timeout_seconds
        self._tasks = Tasks(self._crash)
        self._mesh = Mesh(node, self._run_id, timeout, self, self._tasks, gate)
        self._worker = ThreadPoolExecutor(1, "replica")  # the one thread that changes the replica
        self._sessions = Sessions(
            identity, lambda peer, message: self._mesh.post(peer, messages.encode(message))
        )
        self._contacts = Contacts(
            node,
            self._mesh,
            replica,
            settings.name or "",
            self._tasks,
            gate,
            self._sessions,
            self,
            lambda known: self._remember(known_peers=known),
        )
        self._catch_up = CatchUp(replica, rules, self._in_worker, self._moved, self._downloaded, gate.charter)
        self._desk = Desk(node, self._mesh, self._machine, replica, settings, lambda: self.rules, self._tasks)
        self._pace = Pace(replica.encoding.nbytes, rules.timeout_seconds)
        self._gradient: Gradient | None = None
        self._job: int | None = None
        self._reduce: tuple[AllReduce, asyncio.Task[None]] | None = None
        self._average: Average | None = None
        self._draft: Draft | None = None  # of the newest attempt's log entry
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
            self._steward.keep(self._machine.charter)  # Whoever has our address may want the owner at once.
        await self._desk.start()
        await self._mesh.start()
        await self._mesh.serve("files", self._shelf.serve)
        await self._mesh.serve(
            "fetch", Donor(self._replica, partial(self._in_worker, self._replica.checkpoint)).serve
        )
        await self._mesh.serve("probe", Prober(self._contacts.addresses_of).serve)
        await self._contacts.start(initial_peers, known, remembered)
        reach = Reach(self._node, self._run_id, self._machine.links.statuses, self._notify, self._reached)
        self._tasks.spawn(reach.run(self._machine.listens))
        self._tasks.spawn(self._steward.patrol(self._mesh.expel))
        self._tasks.spawn(self._keep_time())
        self._tasks.spawn(self._watch_daemon())

    async def close(self) -> None:
        """Leave at once, so that nobody waits for us. The replica is then at rest."""
        self._halted = True
        self._mesh.close()
        await self._tasks.close()
        self._shelf.close()
        self._discard_draft()
        await asyncio.to_thread(self._worker.shutdown)
        # The replica finishes a change that it has begun, and the training thread must hear of it.
        round, snapshot = self._machine.round, self._replica.snapshot
        if round and snapshot and snapshot.head != round.head:
            self._announce(self._catch_up.adopting)
        await self._desk.close()

    # For the training thread

    def report_step(self, job: int) -> None:
        self._loop.call_soon_threadsafe(self._tell, self._machine.stepped, job)

    def report_stop(self, job: int, contribution: Contribution, gradient: Gradient) -> None:
        self._loop.call_soon_threadsafe(self._stopped, job, contribution, gradient)

    def note(self, event: Event) -> None:
        """Any thread tells us each event of this peer, for those who ask after the run."""
        self._desk.note(event)

    @property
    def rules(self) -> Rules:
        return self._machine.rules

    @property
    def doing(self) -> str:
        fraction = self._catch_up.fraction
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

    def ordered(self, charter: Charter) -> None:
        self._tell(self._machine.ordered, charter)
        if charter.owner != self._machine.charter.owner:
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
        frame, link = Frame.decode(data), self._mesh.links.get(peer)
        self._machine.heard(peer)
        while self._awaits_plan(frame.tag):  # The sender got the plan before we did.
            self._polled.clear()
            await self._polled.wait()
        # Anything else is left over from an attempt that has ended.
        if self._reduce and self._reduce[0].tag == frame.tag and self._mesh.links.get(peer) is link:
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
        self._desk.moved(snapshot)
        self._cue(Moved(snapshot.commit, snapshot.state.hash, adopted, sent, received))
        return snapshot

    def _moved(self, adopted: AdoptReason | None) -> None:
        # Not cancelled: a slower participant may still be receiving our shard.
        self._reduce = self._gradient = self._average = self._job = None
        self._catch_up.forget()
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
                    self._mesh.post(peer, frame)
            case actions.Keep(charter):
                self._steward.keep(charter)
                self._mesh.retime(self.rules.timeout_seconds)
            case actions.Drop(peer) if peer in self._machine.charter.banned:
                self._mesh.drop(peer)
            case actions.Drop(peer):
                self._notify(
                    Notice(
                        "silent", f"Peer {self._contacts.label(peer)} has gone silent. Going on without it."
                    )
                )
                self._mesh.drop(peer)
                self._tasks.spawn(self._node.disconnect(peer))
            case actions.Reduce(plan):
                self._pace.reset()  # We have caught up, even if we never train.
                self._took_part = True
                self._start_reduce(plan)
            case actions.Setback(round, sync, cause, peer):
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
                self._mesh.time_links()
                self._cue(action)
            case _:
                self._cue(action)

    def _start_reduce(self, plan: Plan) -> None:
        def done(average: Average) -> None:
            self._average = average
            self._tell(self._machine.reduced, plan, average.digest, average.squared_norms)

        me, encoding, progressed = self._node.peer_id, self._replica.encoding, self._machine.progressed
        self._discard_draft()
        draft = self._draft = self._replica.archive.draft(plan, encoding)
        reduce = AllReduce(
            me,
            plan,
            encoding,
            self._gradient,
            self._mesh.send_bulk,
            progressed,
            done,
            self._mbps,
            self._mesh.round_trips(),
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
            await self._catch_up.rewind(task.target)
        else:
            await self._catch_up.recheck()
        self._tell(self._machine.task_ended)

    async def _apply(self, commit: Commit) -> None:
        assert self._average is not None
        await self._in_worker(self._replica.apply, commit, self._average.encoded, self._draft)
        self._moved(None)

    async def _fetch(self, donor: str, repair: bool) -> None:
        self._donor = donor
        try:
            with await self._mesh.dial(donor, "fetch", self.rules.timeout_seconds) as channel:
                await self._catch_up.fetch(channel, self._donor_round, repair=repair)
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
