"""Starts a peer's node, restores or founds its model, joins the other peers, and saves on the way out.

Every kind of peer has one `PeerRuntime`: `peer.run`, with or without training, and a user's script. It goes
through two nested blocks. Inside `start` the node is up and the state is restored, so a caller can load its
optimizer. Inside `join` the peer takes part in rounds. However those blocks end, the others need not wait for
us, and all work is saved. It belongs to the main thread, but for `report`.
"""

import shlex
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

import numpy as np

from dht.addresses import by_peer, peer_id_of, short
from dht.node import Node
from dht.thread import NetworkThread
from peer import faults
from peer.config.machine import MachineSettings
from peer.config.spec import run_id
from peer.errors import BadInput, Failure, option
from peer.net.access import (
    address_invitation,
    invite_by_address,
    is_private,
    member_invitation,
    shareable_addresses,
)
from peer.net.discovery import is_running, key_in_use
from peer.net.file_transfer import FileServer
from peer.net.reachability import how_to_join, start_node
from peer.net.service import LocalPeer
from peer.outer.codecs import Floats
from peer.outer.optimizer import SharedState
from peer.protocol.actions import Finish
from peer.protocol.commit import Plan, first_commit
from peer.protocol.invitations import Invitation
from peer.protocol.limits import clip_factor
from peer.protocol.orders import AdminLog
from peer.protocol.standings import CHECK_MACHINE
from peer.report.display import Display
from peer.report.metrics import open_metrics
from peer.runtime.launch import ResolvedRun, is_users_own
from peer.storage.checkpoints import CheckpointStore, Snapshot
from peer.storage.folder import AccessStore
from peer.storage.replica import Replica
from peer.sync.manager import Crashed, StateChanged, SyncEvent, SyncManager
from peer.types import Adopted, Event, Layout, Notice, RoundApplied, Started, Stopped

if TYPE_CHECKING:
    from peer.runtime.assets import RunAssets

# Peers that found one run at the same moment need this long to meet, and a short run could end sooner.
CO_FOUNDER_SECONDS = 3.0
RISKY_LR_FACTOR = 10
NOTICEABLE_CLIP = 0.5
OWNERS_OLDER_GB = 10  # of checkpoints. Only an owner's are needed for a rollback.

IDLE_SECONDS = 0.2  # how long to wait for an event
NO_CORPUS = "0" * 64  # in place of a digest, where the run deals out no text


class EventQueue:
    """Any thread may put, and one takes, whatever signal arrives meanwhile.

    Neither of Python's queues will do. SimpleQueue's timed get waits for ever if a signal carries it past its
    deadline, and Queue stays locked if a script's Ctrl-C is raised just as it takes its lock.
    """

    def __init__(self) -> None:
        self._events: deque[SyncEvent] = deque()
        self._ready = threading.Lock()  # released to signal, so putting never waits

    def put(self, event: SyncEvent) -> None:
        self._events.append(event)
        with suppress(RuntimeError):  # It is released already.
            self._ready.release()

    def empty(self) -> bool:
        return not self._events

    def take(self, timeout: float = 0.0) -> SyncEvent | None:
        while not self._events:
            if not self._ready.acquire(timeout=timeout):
                return None
        return self._events.popleft()


class PeerRuntime:
    """One stay in a run. A process that pauses, as with --when-idle, has a new one each time it is back."""

    node: Node  # These two are there inside `start`,
    replica: Replica
    sync: SyncManager  # and this inside `join`.

    def __init__(self, run: ResolvedRun, settings: MachineSettings, display: Display) -> None:
        self.run, self.settings, self.display = run, settings, display
        self._spec, self._folder = run.spec, run.folder
        self._memory = memory = run.folder.memory()
        # Fresh weights must never take the place of trained ones.
        self.founds = run.founds and not CheckpointStore(run.folder.path).ever_used()
        self.addresses: tuple[str, ...] = ()  # what others give to join through us, once we are online
        self.events, self.leaving = EventQueue(), threading.Event()  # Any thread may set the second.
        self.why_leaving = "interrupted"
        self.round, self.finished = 0, False  # as far as the main thread has heard
        self.gathered = False  # whether --start-peers was met
        self._keep = settings.keep_checkpoints or memory.keep_checkpoints
        given, self._owns = settings.older_checkpoints_gb, run.founds
        self._older_gb = memory.older_checkpoints_gb if given is None else given
        self._initial_peers = settings.initial_peers or memory.initial_peers
        self._identity = settings.identity_path or run.folder.identity
        self._start_at = 0.0
        self._joined = False
        self._is_proven: bool | None = None  # as last reported, by a volunteer

    @contextmanager
    def start(
        self, layout: Layout, device: str, initial_weights: Callable[[], Floats], assets: "RunAssets | None"
    ) -> Iterator[None]:
        """It writes to the folder, so rule out bad input first. Only a founder is asked for weights."""
        folder, settings, self._device = self._folder, self.settings, device
        with ExitStack() as stack:
            self._network = network = stack.enter_context(NetworkThread())
            try:
                self.node = node = network.run(start_node(settings, folder))
            except BadInput:
                if self.leaving.is_set():  # Ctrl-C reaches the daemon too, and ends it as it starts.
                    raise KeyboardInterrupt from None
                raise
            stack.callback(lambda: network.run(node.close()))
            self.peer_id = node.peer_id
            self._require_own_key(network)
            self.replica = Replica(
                folder.path, self._spec, layout, self.report, keep=self._keep, older_bytes=self._older_bytes
            )
            self._metrics = open_metrics(folder.metrics, settings, self._spec)
            stack.callback(self._metrics.close)
            reason = "failed"
            try:
                files = self._prepare_folder(assets)
                invitation = member_invitation(
                    self._spec,
                    folder.path,
                    self.run.invitation,
                    self._identity,
                    me=node.peer_id,
                    founds=self.founds,
                )
                self._local = LocalPeer(node, settings, folder, self.replica, invitation, files, self.report)
                corpus = assets.corpus.digest if assets and assets.corpus else NO_CORPUS
                self._restore(initial_weights, corpus)
                faults.reached("state restored", self)
                yield
                reason = "finished" if self.finished else self.why_leaving
            except Failure as failure:
                reason = f"failed: {failure}"
                raise
            except KeyboardInterrupt:  # in a user's script, whose signals we leave alone
                reason = "interrupted"
                raise
            finally:
                self._metrics.write(Stopped(reason))

    def _older_bytes(self) -> float:
        """Asked at each checkpoint, since a peer may be made a co-owner while it runs."""
        store = AccessStore(self._folder.path)
        self._owns = self._owns or store.admin_log(run_id(self._spec)).is_owner(self.peer_id)
        return 1e9 * (OWNERS_OLDER_GB * self._owns if self._older_gb is None else self._older_gb)

    @contextmanager
    def join(self, save_local: Callable[[], bool]) -> Iterator[None]:
        """`save_local` is called once the network is closed, and returns whether it could save."""
        replica, path, snapshot = self.replica, self._folder.path, self.replica.snapshot
        head = snapshot.head if snapshot else None
        self.round = head.round if head else 0
        self.sync, self._joined = SyncManager(self._local, self.events.put), True
        try:
            # Whoever reads our address from the log may dial at once, so it comes out once we answer.
            self._network.run(
                self.sync.start(self._initial_peers, self.run.contacts, self._memory.known_peers)
            )
            carried = self._renew_addresses()
            self.report(Started(self.peer_id, self.addresses, self._device))
            if head:
                where = run_id(self._spec), head.round, head.commit, head.state
                self.report(Adopted(*where, "found" if self.founds else "resume"))
            self._tell_how_to_join(carried)
            yield
        finally:
            self._network.run(self.sync.close())
            replica.checkpoint()
            saved = save_local()
            if not replica.is_durable:
                raise Failure(
                    f"the newest rounds could not be saved in {path}. Free some space, then run the "
                    "same command again to fetch them from other peers, or to train them again"
                )
        # Where the work is done, only the optimizer's state is lost, and a notice has said so.
        if not (saved or self.finished):
            raise Failure(
                f"the round under way and the optimizer's state could not be saved in {path}. Free "
                "some space, then run the same command again to resume from the last round"
            )

    # Inside `join`

    def next_event(self, *, wait: bool) -> SyncEvent | None:
        """Raises whatever has crashed the network thread."""
        match event := self.events.take(IDLE_SECONDS if wait else 0.0):
            case StateChanged():
                self.round, self.finished = event.commit.round, False  # The owner may have the run go on.
            case Finish():
                self.finished = True
            # Ctrl-C reaches our daemon too, and its death is then no failure.
            case Crashed(error) if not self.leaving.wait(IDLE_SECONDS):
                raise error
        return event

    def last_changes(self) -> Iterator[StateChanged]:
        """Once the network is closed: the rounds that it still applied."""
        while event := self.events.take():
            if isinstance(event, StateChanged):
                self.round, self.finished = event.commit.round, False
                yield event

    def log_round(
        self,
        change: StateChanged,
        train_loss: float | None = None,
        train_seconds: float = 0.0,
        sync_seconds: float = 0.0,
        epochs: float | None = None,
    ) -> None:
        commit, plan = change.commit, change.commit.plan
        head = run_id(self._spec), commit.round, commit.id, change.state
        if change.adopted:
            return self.report(Adopted(*head, change.adopted))
        if plan.merge and plan.merge.halvings and self.peer_id in plan.credits:
            message = (
                "The branches have drifted far apart, so ours is merged at only "
                f"1/{2**plan.merge.halvings} of its weight. More would raise the validation loss."
            )
            self.report(Notice("merge", message))
        self._report_standing(plan)
        self.report(
            RoundApplied(
                *head,
                members=tuple(plan.credits),
                tokens=plan.tokens_of(self.peer_id),
                total_tokens=plan.total_tokens,
                train_loss=train_loss,
                train_seconds=train_seconds,
                sync_seconds=sync_seconds,
                bytes_sent=change.bytes_sent,
                bytes_received=change.bytes_received,
                epochs=epochs,
                tier="core" if change.core else "edge",
                attempts=plan.retries + 1,
                merged=plan.merge.head if plan.merge else None,
            )
        )

    def _report_standing(self, plan: Plan) -> None:
        """Says why this peer's work counts for less, if it does."""
        me, messages = self.peer_id, []
        if member := plan.by_peer.get(me):
            if member.claimed:
                messages.append(
                    f"Round {plan.round} credits {member.tokens:,} of this peer's {member.claimed[0]:,} "
                    "tokens, which is the most that the run's settings and the other peers' speed allow."
                )
            if (factor := clip_factor(member)) < NOTICEABLE_CLIP:
                messages.append(
                    f"In round {plan.round}, this peer's update was far larger than the others', and counts "
                    f"at {factor:.2g} of its size. {CHECK_MACHINE}."
                )
        if me in plan.points and (is_proven := me in plan.proven) != self._is_proven:
            self._is_proven = is_proven
            messages.append(
                "This peer is proven: its updates have passed their spot checks, and have their full weight."
                if is_proven
                else "This peer is not proven, so its updates may count for less. It will be once a few in a "
                "row have passed their spot checks."
            )
        for message in messages:
            self.report(Notice("standing", message))

    def names_of(self, peers: Sequence[str]) -> str:
        names = self.replica.notes_store.notes.names
        labels = [f"{names[peer]} ({short(peer)})" if names.get(peer) else short(peer) for peer in peers[:3]]
        return ", ".join(labels) + (f" and {len(peers) - 3} more" if len(peers) > 3 else "")

    def show(
        self, doing: str, fraction: float = 0.0, loss: float | None = None, spent: float | None = None
    ) -> None:
        self.display.rounds, peers = self.sync.rules.rounds, self.sync.peers
        self.display.update(
            round=self.round, fraction=fraction, peers=peers, loss=loss, doing=doing, spent=spent
        )

    def wait_reason(self) -> str | None:
        """Why we may not train yet. Raises Failure if nobody sends us the model."""
        sync, wanted, limit = self.sync, self.settings.start_peers, 4 * self._spec.swarm.timeout_seconds
        starved = self.replica.snapshot is None and time.monotonic() - sync.last_download_at > limit
        if starved and not (self.settings.wait or self._memory.known_peers or sync.rules.public):
            raise Failure(
                f"no peer has sent us the model for {limit:g} s. "
                f"With {option('--wait')}, this peer keeps trying"
            )
        self.gathered |= sync.peers >= wanted
        if not self.gathered:
            return f"waiting: {sync.peers} of {wanted} peers connected ({option('--start-peers')})"
        return "looking for peers" if time.monotonic() < self._start_at else None

    def report(self, event: Event) -> None:
        """To the metrics, the display and the status server. Any thread may call it inside `start`."""
        self._metrics.write(event)
        self.display.show(event)
        if self._joined:
            self.sync.network.status_server.note(event)
        # Closing the run, or banning its address, gives the owner a new one.
        if isinstance(event, Notice) and event.kind == "order" and self.addresses:
            before, carried = self.addresses, self._renew_addresses()
            if carried and self.addresses != before:
                self._tell_how_to_join(carried)

    def pause(self, reason: str) -> None:
        """From any thread."""
        self.why_leaving = "paused"
        self.leaving.set()
        if self._joined:
            self.report(Notice("busy", f"Leaving the run for now, because {reason}."))

    @property
    def has_joined(self) -> bool:
        return self._joined

    # Starting

    def _require_own_key(self, network: NetworkThread) -> None:
        """If this folder is a copy, the original still listens where the folder last did."""
        node = self.node
        elsewhere = [
            a for a in by_peer(self._memory.addresses).get(node.peer_id, ()) if a not in node.addresses
        ]
        answered = node.peer_id in by_peer(self.run.contacts)
        if answered or (elsewhere and network.run(is_running(node.peer_id, elsewhere))):
            raise key_in_use(self._identity)
        self._folder.remember(addresses=node.addresses)

    def _renew_addresses(self) -> Invitation | None:
        """Returns the invitation that they carry."""
        carried = address_invitation(self._spec, self._folder.path, self._identity, self.node.peer_id)
        self.addresses = shareable_addresses(self.node.addresses, carried, self._public_owner)
        return carried

    @property
    def _public_owner(self) -> str | None:
        return self.sync.machine.admin_log.owner if self._spec.swarm.access == "public" else None

    def _tell_how_to_join(self, carried: Invitation | None) -> None:
        spec, path = self._spec, self._folder.path
        needs_data = spec.data.source == "local" and not self.settings.share_data
        private, in_script = is_private(spec, path), bool(spec.model.parameters and self._device)
        self.display.say(
            how_to_join(
                self.node.addresses,
                carried,
                needs_data=needs_data,
                private=private,
                in_script=in_script,
                owner=self._public_owner,
            )
        )
        admin = f"python -m peer.admin --dir {shlex.quote(str(path))}"
        owns = AccessStore(path).admin_log(run_id(spec)).owner == self.node.peer_id
        if private and self.founds and not carried:
            self.display.say(f"Invite each with:\n  {admin} invite --name NAME")
        elif self._public_owner and self.founds:
            self.display.say(
                "The run is public: anyone may join and take the model. Its rounds need an invited peer "
                f"online, such as this one. Invite more with:\n  {admin} invite --name NAME"
            )
        elif (
            owns
            and self._spec.swarm.access == "open"
            and not private
            and is_users_own(spec, own_data=bool(self.settings.data))
        ):
            message = (
                "This run is open: anyone who finds its port can take the model, and with it what the model "
                f"learns of your data. To close it:\n  {admin} close"
            )
            self.report(Notice("open", message))

    def _prepare_folder(self, assets: "RunAssets | None") -> FileServer:
        """Writes what a later start needs, and returns the files that others may fetch."""
        spec, folder, device = self._spec, self._folder, self._device
        if assets:
            assets.save()
        if self.founds and self.run.invites_by_address:
            invite_by_address(spec, folder.path, self._identity)
        folder.save_spec(spec)
        if self.run.owner:
            AccessStore(folder.path).save_admin_log(AdminLog(run_id(spec), self.run.owner))
        folder.remember(
            initial_peers=self._initial_peers,
            host_maddrs=self.settings.host_maddrs or self._memory.host_maddrs,
            keep_checkpoints=self._keep,
            older_checkpoints_gb=self._older_gb,
        )
        self.replica.notes_store.name({self.node.peer_id: self.settings.name or ""})
        trained = f"{self.replica.encoding.parameters:,} {'adapter ' * bool(spec.model.lora)}parameters"
        where = f"on {device}" + f", {assets}" * bool(assets) if device else "held without training"
        self.display.say(f"run {spec.name} ({run_id(spec)[:12]}): {trained} {where}\nfolder: {folder.path}")
        if self.founds and spec.data.fit_to_text:
            epochs = f", for {spec.data.max_epochs:g} epochs" if spec.data.max_epochs else ""
            self.display.say(
                f"sequences of {spec.data.seq_len:,} tokens, {spec.inner.steps} steps a round{epochs}"
            )
        if (safe := spec.model.safe_lr) and spec.inner.lr > RISKY_LR_FACTOR * safe:
            message = (
                f"inner.lr is {spec.inner.lr:g}, which may wreck the pretrained model. {safe:g} is safe."
            )
            self.report(Notice("rate", message))
        return assets.file_server() if assets else FileServer({})

    def _restore(self, initial_weights: Callable[[], Floats], corpus: str) -> None:
        replica, me = self.replica, self.peer_id
        replica.restore()
        if self.founds:
            weights = initial_weights()
            state = SharedState(weights, np.zeros_like(weights))
            commit = first_commit(run_id(self._spec), state.hash, me, corpus, replica.encoding.chunks)
            replica.adopt(Snapshot(commit, state))
            self._start_at = time.monotonic() + (CO_FOUNDER_SECONDS if self._initial_peers else 0)
        if not (
            replica.snapshot or {*map(peer_id_of, self._initial_peers + self._memory.known_peers)} - {me}
        ):
            raise Failure(
                f"{self._folder.path} has no sound checkpoint. Give {option('--initial-peers')} to fetch the "
                f"model from other peers, or another {option('--dir')} to begin again"
            )
