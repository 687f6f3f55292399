"""Any peer from start to stop: take up the state, go online in some role, and leave."""

import shlex
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Protocol, TypeVar

import numpy as np

from dht.addresses import by_peer, peer_id_of
from dht.thread import NetworkThread
from peer.config.machine import MachineSettings
from peer.config.spec import run_id
from peer.errors import BadInput, Failure
from peer.net.access import (
    address_invitation,
    invite_by_address,
    is_private,
    members_invitation,
    to_share,
)
from peer.net.discovery import is_running, key_in_use
from peer.net.file_transfer import FileServer
from peer.net.reachability import how_to_join, start_node
from peer.outer.codecs import Floats
from peer.outer.optimizer import SharedState
from peer.protocol.commit import first_commit
from peer.protocol.invitations import Invitation
from peer.report.display import Display
from peer.report.metrics import open_outputs
from peer.runtime.diloco import Follower, Post
from peer.runtime.launch import ResolvedRun, is_users_own
from peer.storage.checkpoints import CheckpointStore
from peer.storage.folder import AccessStore
from peer.storage.replica import Replica
from peer.storage.snapshot import Snapshot
from peer.sync.manager import SyncManager
from peer.types import Adopted, Event, Layout, Notice, Started, Stopped

# Peers that found one run at the same moment need this long to meet, and a short run could end sooner.
CO_FOUNDER_SECONDS = 3.0
RISKY_LR_FACTOR = 10

F_co = TypeVar("F_co", bound=Follower, covariant=True)


class Role(Protocol[F_co]):
    """What a peer does in a run. Making one does all that bad input can stop, and overwrites nothing."""

    layout: Layout
    device: str
    corpus: str  # its digest
    summary: str  # follows the number of parameters

    def initial_weights(self) -> Floats:
        """Asked of a founder only."""

    def settle_in(self) -> FileServer:
        """Write to the folder what a later start needs, and return the files that others may fetch."""

    def follower(self, post: Post) -> F_co: ...


class PeerRuntime:
    def __init__(self, resolved: ResolvedRun, settings: MachineSettings, display: Display) -> None:
        self.resolved, self.settings, self.display = resolved, settings, display
        self._spec, self._folder = resolved.spec, resolved.folder
        self._memory = memory = self._folder.memory()
        # Fresh weights must never take the place of trained ones.
        self.founds = resolved.founds and not CheckpointStore(self._folder.path).ever_used()
        self.addresses: tuple[str, ...] = ()  # what others give to join through us, once we are online
        self.why_leaving = "interrupted"
        self.gathered = False  # whether --start-peers was met
        self._keep = settings.keep_checkpoints or memory.keep_checkpoints
        self._initial_peers = settings.initial_peers or memory.initial_peers
        self._identity = settings.identity_path or self._folder.identity
        self._start_at = 0.0
        self._swarm: SyncManager | None = None

    @contextmanager
    def online(self, role: Role[F_co], leaving: threading.Event) -> Iterator[F_co]:
        """The swarm runs inside. However that ends, the others need not wait, and our work is saved."""
        folder, settings = self._folder, self.settings
        self._replica = Replica(folder.path, self._spec, role.layout, self.report, keep=self._keep)
        with ExitStack() as stack:
            network = stack.enter_context(NetworkThread())
            try:
                self.node = node = network.run(start_node(settings, folder))
            except BadInput:
                if leaving.is_set():  # Ctrl-C reaches the daemon too, and ends it as it starts.
                    raise KeyboardInterrupt from None
                raise
            stack.callback(lambda: network.run(node.close()))
            self._require_own_key(network)
            self._metrics = open_outputs(folder.metrics, settings, self._spec)
            stack.callback(self._metrics.close)
            reason = "failed"
            try:
                with self._taking_part(role, network, leaving) as follower:
                    yield follower
                reason = "finished" if follower.finished else self.why_leaving
            except Failure as failure:
                reason = f"failed: {failure}"
                raise
            except KeyboardInterrupt:  # in a user's script, whose signals we leave alone
                reason = "interrupted"
                raise
            finally:
                self._metrics.write(Stopped(reason))

    def _require_own_key(self, network: NetworkThread) -> None:
        """If this folder is a copy, the original still listens where the folder last did."""
        node = self.node
        elsewhere = [
            a for a in by_peer(self._memory.addresses).get(node.peer_id, ()) if a not in node.addresses
        ]
        answered = node.peer_id in by_peer(self.resolved.contacts)
        if answered or (elsewhere and network.run(is_running(node.peer_id, elsewhere))):
            raise key_in_use(self._identity)
        self._folder.remember(addresses=node.addresses)

    @contextmanager
    def _taking_part(
        self, role: Role[F_co], network: NetworkThread, leaving: threading.Event
    ) -> Iterator[F_co]:
        spec, folder, node, replica = self._spec, self._folder, self.node, self._replica
        file_server = role.settle_in()
        self._settle_in(role)
        invited = members_invitation(
            spec, folder.path, self.resolved.invitation, self._identity, me=node.peer_id, founds=self.founds
        )
        adopted = self._take_up_state(role)
        follower = role.follower(
            Post(node.peer_id, replica, self.report, self.display, leaving, self._held_back)
        )
        self._swarm = follower.swarm = swarm = SyncManager(
            node,
            replica,
            self.settings,
            file_server,
            follower.cues.put,
            self.report,
            folder,
            invited,
        )
        try:
            # Whoever reads our address from the log may dial at once, so it comes out once we answer.
            network.run(swarm.start(self._initial_peers, self.resolved.contacts, self._memory.known_peers))
            carried = self._renew_addresses()
            self.report(Started(node.peer_id, self.addresses, role.device))
            if adopted:
                self.report(adopted)
            self._tell_how_to_join(carried)
            yield follower
        finally:
            network.run(swarm.close())
            replica.checkpoint()
            follower.wind_down()
            if not replica.is_durable:
                raise Failure(
                    f"the newest rounds could not be saved in {folder.path}. Free some space, then run the "
                    "same command again to fetch them from other peers, or to train them again"
                )
        # Where the work is done, only the optimizer's state is lost, and a notice has said so.
        if not (follower.saved or follower.finished):
            raise Failure(
                f"the round under way and the optimizer's state could not be saved in {folder.path}. Free "
                "some space, then run the same command again to resume from the last round"
            )

    def _renew_addresses(self) -> Invitation | None:
        """Returns the invitation that they carry."""
        carried = address_invitation(self._spec, self._folder.path, self._identity, self.node.peer_id)
        self.addresses = to_share(self.node.addresses, carried)
        return carried

    def _tell_how_to_join(self, carried: Invitation | None) -> None:
        spec, path = self._spec, self._folder.path
        needs_data = spec.data.source == "local" and not self.settings.share_data
        private = is_private(spec, path)
        self.display.say(how_to_join(self.node.addresses, carried, needs_data=needs_data, private=private))
        admin = f"python -m peer.admin --dir {shlex.quote(str(path))}"
        owns = AccessStore(path).admin_log(run_id(spec)).owner == self.node.peer_id
        if private and self.founds and not carried:
            self.display.say(f"Invite each with:\n  {admin} invite --name NAME")
        elif owns and not private and is_users_own(spec, own_data=bool(self.settings.data)):
            message = (
                "This run is open: anyone who finds its port can take the model, and with it what the model "
                f"learns of your data. To close it:\n  {admin} close"
            )
            self.report(Notice("open", message))

    def _settle_in(self, role: Role[Follower]) -> None:
        spec, folder = self._spec, self._folder
        if self.founds and self.resolved.invites_by_address:
            invite_by_address(spec, folder.path, self._identity)
        folder.save_spec(spec)
        folder.remember(
            initial_peers=self._initial_peers,
            host_maddrs=self.settings.host_maddrs or self._memory.host_maddrs,
            keep_checkpoints=self._keep,
        )
        self._replica.notes_store.name({self.node.peer_id: self.settings.name or ""})
        trained = f"{self._replica.encoding.parameters:,} {'adapter ' * bool(spec.model.lora)}parameters"
        self.display.say(
            f"run {spec.name} ({run_id(spec)[:12]}): {trained} {role.summary}\nfolder: {folder.path}"
        )
        if (safe := spec.model.safe_lr) and spec.inner.lr > RISKY_LR_FACTOR * safe:
            message = (
                f"inner.lr is {spec.inner.lr:g}, which may wreck the pretrained model. {safe:g} is safe."
            )
            self.report(Notice("rate", message))

    def _take_up_state(self, role: Role[Follower]) -> Adopted | None:
        replica, me, founds = self._replica, self.node.peer_id, self.founds
        replica.restore()
        if founds:
            weights = role.initial_weights()
            state = SharedState(weights, np.zeros_like(weights))
            commit = first_commit(run_id(self._spec), state.hash, me, role.corpus, replica.encoding.chunks)
            replica.adopt(Snapshot(commit, state))
            self._start_at = time.monotonic() + (CO_FOUNDER_SECONDS if self._initial_peers else 0)
        if replica.snapshot:
            head = replica.snapshot.head
            return Adopted(
                run_id(self._spec), head.round, head.commit, head.state, "found" if founds else "resume"
            )
        if not {*map(peer_id_of, self._initial_peers + self._memory.known_peers)} - {me}:
            raise Failure(
                f"{self._folder.path} has no sound checkpoint. Give --initial-peers to fetch the model from "
                "other peers, or another --dir to begin again"
            )
        return None

    def _held_back(self) -> str | None:
        """Why we may not train yet."""
        swarm, wanted = self._swarm, self.settings.start_peers
        assert swarm is not None
        patience = 4 * self._spec.swarm.timeout_seconds
        starved = self._replica.snapshot is None and time.monotonic() - swarm.last_download_at > patience
        if starved and not (self.settings.wait or self._memory.known_peers):
            raise Failure(
                f"no peer has sent us the model for {patience:g} s. With --wait, this peer keeps trying"
            )
        self.gathered |= swarm.peers >= wanted
        if not self.gathered:
            return f"waiting: {swarm.peers} of {wanted} peers connected (--start-peers)"
        return "looking for peers" if time.monotonic() < self._start_at else None

    def report(self, event: Event) -> None:
        """From any thread, while we are online."""
        self._metrics.write(event)
        self.display.show(event)
        if self._swarm:
            self._swarm.note(event)
        # Closing the run, or banning its address, gives the owner a new one.
        if isinstance(event, Notice) and event.kind == "order" and self.addresses:
            before, carried = self.addresses, self._renew_addresses()
            if carried and self.addresses != before:
                self._tell_how_to_join(carried)
