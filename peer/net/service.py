"""Everything that a peer does on the network besides rounds, wired together.

    discovery.py        finds the run's other peers, and exchanges a Hello (handshake.py) with each
    access.py           decides whether a peer may take part
    head_signatures.py  signs our head in a public run, or keeps its signature
    connections.py      keeps a link to each peer that may, and carries its messages
    reachability.py     finds out whether others can dial us
    link_speed.py       measures our link
    file_transfer.py    serves the tokenizer, the base model and shared text to newcomers
    status_server.py    answers monitors

The sync manager owns one `NetworkService`, and all of it runs on the network thread. The parts reach each
other through the service. Control messages go to the state machine through `tell`, and all-reduce data goes
to `on_bulk`. Files are written on another thread, by `write_later`, but for the owner's orders, which cannot
wait.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from dht.node import Node
from dht.thread import TaskSet
from peer.config.machine import MachineSettings
from peer.config.spec import run_id
from peer.errors import Failure
from peer.net.access import AccessControl
from peer.net.connections import ConnectionManager
from peer.net.discovery import DuplicateDetector, PeerDiscovery
from peer.net.file_transfer import FileServer
from peer.net.head_signatures import HeadSignatures
from peer.net.link_speed import LinkMeter
from peer.net.reachability import ReachabilityCheck
from peer.net.status_server import StatusServer
from peer.protocol import messages
from peer.protocol.invitations import Invitation
from peer.protocol.machine import StateMachine
from peer.protocol.orders import AdminLog
from peer.storage.folder import AccessStore, PeerFolder
from peer.storage.replica import Replica
from peer.types import Notice

ACCESS_CHECK_SECONDS = 1.0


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
    """Its background work runs in the `tasks` that it is given, and ends when their owner closes them."""

    def __init__(
        self,
        local: LocalPeer,
        machine: StateMachine,
        tasks: TaskSet,
        tell: Callable[..., Any],
        on_bulk: Callable[[str, bytes], Awaitable[None]],
        in_background: Callable[[Callable[[], Any]], None],
    ) -> None:
        """`tell(event, *args)` gives the machine an event. `in_background` runs disk writes, in order."""
        self.local, self.machine, self.tasks, self.tell, self.on_bulk = local, machine, tasks, tell, on_bulk
        self.node, self.run_id, self._in_background = local.node, run_id(local.replica.spec), in_background
        store = AccessStore(local.folder.path)
        save_seats = partial(self.write_later, store.save_seats)
        self.access = AccessControl(
            local.invitation,
            lambda: machine.admin_log,
            store.seats(),
            save_seats,
            public=machine.rules.public,
        )
        self.signatures = HeadSignatures(self)
        self.connections = ConnectionManager(self, machine.rules.timeout_seconds)
        self.duplicates = DuplicateDetector(local.identity, lambda peer, message: self.send([peer], message))
        self.discovery, self.meter = PeerDiscovery(self), LinkMeter(self)
        self.status_server = StatusServer(
            local.node, self.connections, machine, local.replica, local.settings, lambda: machine.rules, tasks
        )
        self.label = self.discovery.label
        self._last_warning: Notice | None = None

    async def start(
        self, initial_peers: Sequence[str], known: Sequence[str], remembered: Sequence[str]
    ) -> None:
        """Begin to answer and to dial. `known` addresses are fresh, and `remembered` ones from our folder."""
        self.access.check_own_access(self.local)
        if self.local.replica.snapshot:  # Whoever has our address may want to know the owner at once.
            self.access.save_orders(self.machine.admin_log, self.local)
        reachability = ReachabilityCheck(self)
        await self.status_server.start()
        await self.connections.start()
        await self.connections.serve("files", self.local.files.serve)
        await self.connections.serve("probe", reachability.serve)
        await self.connections.serve("speed", self.meter.serve)
        await self.discovery.start(initial_peers, known, remembered)
        self.tasks.spawn(reachability.run())
        self.tasks.spawn(self.meter.run())
        self.tasks.spawn(self._enforce_access())
        self.tasks.spawn(self._watch_daemon())

    async def _enforce_access(self) -> None:
        """An invitation may expire or be banned while its streams are open. That includes our own."""
        while True:
            await asyncio.sleep(ACCESS_CHECK_SECONDS)
            self.access.check_own_access(self.local)
            self.connections.close_refused()
            self.signatures.tell_machine()

    async def _watch_daemon(self) -> None:
        status = await self.node.wait_for_exit()
        raise Failure(f"our libp2p daemon died (status {status}). Run the same command again to resume")

    # The state machine's actions

    def send(self, peers: Sequence[str], message: messages.Message | messages.NewSession) -> None:
        """Never waits. A peer to which we have no link does not get the message."""
        frame = messages.encode(message)
        for peer in peers:
            self.connections.post(peer, frame)

    def drop(self, peer: str, *, unneeded: bool) -> None:
        """The state machine has no more use for this link, or its peer is silent or banned."""
        self.connections.drop(peer)
        if not (unneeded or peer in self.machine.admin_log.banned):
            message = f"Peer {self.label(peer)} has gone silent. Going on without it."
            self.local.notify(Notice("silent", message))
            self.tasks.spawn(self.node.disconnect(peer))

    def save_admin_log(self, admin_log: AdminLog) -> None:
        """Returns once the orders are on disk. Raises Failure if they shut this peer out."""
        self.access.save_orders(admin_log, self.local)
        self.connections.set_timeout(self.machine.rules.timeout_seconds)

    # For the parts

    async def on_message(self, peer: str, frame: bytes) -> None:
        """A frame from a control stream. Raises PeerFault if it is malformed or breaks the protocol."""
        message = messages.decode(frame)
        if isinstance(message, messages.NewSession):
            self.duplicates.receive(peer, message)
        else:
            self.tell(self.machine.receive, peer, message)

    def warn(self, kind: str, message: str) -> None:
        """Tell the user, unless this would only repeat the last warning."""
        if (notice := Notice(kind, message)) != self._last_warning:
            self._last_warning = notice
            self.local.notify(notice)

    def write_later(self, write: Callable[..., None], *args: Any, **options: Any) -> None:
        """Call `write` off the event loop. We can learn these facts again, so a full disk is ignored."""

        def attempt() -> None:
            with suppress(OSError):
                write(*args, **options)

        self._in_background(attempt)
