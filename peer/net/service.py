"""Everything that a peer does on the network besides rounds, wired together.

It finds the other peers, admits them, keeps a connection to each, and serves files, probes and the run's
status. Whatever arrives on those connections is passed to the state machine through `tell`, or to the
all-reduce through `on_bulk`. The sync manager owns one of these, and all of it runs on the network thread.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from dht.node import Node
from dht.thread import TaskSet
from peer.config.machine import MachineSettings
from peer.config.spec import run_id
from peer.errors import Failure
from peer.net.access import OTHER_OWNER, REFUSALS, Refusal, Steward
from peer.net.connections import ConnectionManager
from peer.net.discovery import DuplicateDetector, PeerDiscovery
from peer.net.file_transfer import FileServer
from peer.net.reachability import ProbeServer, ReachabilityCheck
from peer.net.status_server import StatusServer
from peer.protocol import messages
from peer.protocol.invitations import Invitation
from peer.protocol.machine import StateMachine
from peer.protocol.orders import AdminLog
from peer.storage.folder import AccessStore, PeerFolder
from peer.storage.replica import Replica
from peer.types import Notice


@dataclass(frozen=True)
class LocalPeer:
    """What this peer brings to the network. `notify` may be called from any thread."""

    node: Node
    settings: MachineSettings
    folder: PeerFolder
    replica: Replica
    invitation: Invitation | None
    files: FileServer
    notify: Callable[[Notice], None]

    @property
    def identity(self) -> Path:
        return self.settings.identity_path or self.folder.identity


class NetworkService:
    def __init__(
        self,
        local: LocalPeer,
        machine: StateMachine,
        tasks: TaskSet,
        tell: Callable[..., None],
        on_bulk: Callable[[str, bytes], Awaitable[None]],
        in_background: Callable[[Callable[[], Any]], None],
    ) -> None:
        """`tell(event, *args)` gives the machine an event. `in_background` takes disk writes."""
        self._local, self._machine, self._tasks, self._tell, self.bulk = local, machine, tasks, tell, on_bulk
        self._in_background, self._run_id = in_background, run_id(local.replica.spec)
        node, store = local.node, AccessStore(local.folder.path)
        self._steward = Steward(node.peer_id, local.identity, store, local.invitation, machine, local.notify)
        access, timeout = self._steward.access_control, machine.rules.timeout_seconds
        self.connections = ConnectionManager(node, self._run_id, timeout, self, tasks, access)
        self._duplicates = DuplicateDetector(local.identity, lambda peer, message: self.send([peer], message))
        self._discovery = PeerDiscovery(
            node,
            self.connections,
            local.replica,
            local.settings.name or "",
            tasks,
            access,
            self._duplicates,
            self,
            lambda known: self._remember(known_peers=known),
        )
        self.status_server = StatusServer(
            node, self.connections, machine, local.replica, local.settings, lambda: machine.rules, tasks
        )
        self.label = self._discovery.label
        self._last_warning: Notice | None = None

    async def start(
        self, initial_peers: Sequence[str], known: Sequence[str], remembered: Sequence[str]
    ) -> None:
        local, machine = self._local, self._machine
        self._steward.check_own_standing()
        if local.replica.snapshot:  # Whoever has our address may want to know the owner at once.
            self._steward.keep(machine.admin_log)
        await self.status_server.start()
        await self.connections.start()
        await self.connections.serve("files", local.files.serve)
        await self.connections.serve("probe", ProbeServer(self._discovery.addresses_of).serve)
        await self._discovery.start(initial_peers, known, remembered)
        check = ReachabilityCheck(
            local.node, self._run_id, machine.links.statuses, local.notify, self._reached
        )
        self._tasks.spawn(check.run(machine.listens))
        self._tasks.spawn(self._steward.patrol(self.connections.expel))
        self._tasks.spawn(self._watch_daemon())

    def send(self, peers: Sequence[str], message: messages.Message | messages.NewSession) -> None:
        frame = messages.encode(message)
        for peer in peers:
            self.connections.post(peer, frame)

    def drop(self, peer: str) -> None:
        """The state machine has given up on a peer that is silent or banned."""
        self.connections.drop(peer)
        if peer not in self._machine.admin_log.banned:
            message = f"Peer {self.label(peer)} has gone silent. Going on without it."
            self._local.notify(Notice("silent", message))
            self._tasks.spawn(self._local.node.disconnect(peer))

    def save_admin_log(self, admin_log: AdminLog) -> None:
        """Raises Failure if it shuts this peer out."""
        self._steward.keep(admin_log)
        self.connections.retime(self._machine.rules.timeout_seconds)

    def warn(self, kind: str, message: str) -> None:
        """Says nothing if it would only repeat itself."""
        if (notice := Notice(kind, message)) != self._last_warning:
            self._last_warning = notice
            self._local.notify(notice)

    # Called by the connections, and by discovery

    def link_up(self, peer: str) -> None:
        self._tell(self._machine.link_up, peer)

    def link_down(self, peer: str) -> None:
        self._tell(self._machine.link_down, peer)

    def message(self, peer: str, message: messages.Message | messages.NewSession) -> None:
        if isinstance(message, messages.NewSession):
            self._duplicates.receive(peer, message)
        else:
            self._tell(self._machine.receive, peer, message)

    def faulted(self, peer: str, fault: Exception) -> None:
        self.warn("fault", f"Dropped peer {self.label(peer)}, which {fault}.")

    def ordered(self, admin_log: AdminLog) -> None:
        self._tell(self._machine.ordered, admin_log)
        if admin_log.owner != self._machine.admin_log.owner:
            self.warn("owner", OTHER_OWNER)

    def refused(self, peer: str, refusal: Refusal) -> None:
        self._steward.refused(refusal)
        self.warn("refused", f"Peer {self.label(peer)} refuses us: {REFUSALS[refusal]}.")

    def other_protocol(self, version: int) -> None:
        who = "this machine" if version > messages.VERSION else "their machines"
        message = (
            f"Some peers of this run speak protocol version {version}, and this release speaks "
            f"{messages.VERSION}, so they train apart from us. Upgrade diloco-peer on {who}."
        )
        self.warn("protocol", message)

    def _reached(self, dialable: bool) -> None:
        self._machine.listens = dialable
        self._remember(behind_router=not dialable)

    def _remember(self, **changes: Any) -> None:
        self._in_background(partial(self._local.folder.remember, **changes))

    async def _watch_daemon(self) -> None:
        status = await self._local.node.wait_for_exit()
        raise Failure(f"our libp2p daemon died (status {status}). Run the same command again to resume")
