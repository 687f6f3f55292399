"""Finding out whether others can dial us.

A link proves nothing, since a connection that we made carries streams both ways. So a peer of the run
tries from a fresh daemon. A peer that cannot be dialled never leads, and so never goes on alone.

Starts this peer's node, and tells the user how others can reach it.
"""

import asyncio
import random
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from pydantic import TypeAdapter

from dht import presence
from dht.addresses import default_host, farthest_reaching, peer_id_of, port_of, scope_of
from dht.channel import Channel, DaemonError, IdentityError, NetworkError
from dht.node import DIAL_SECONDS, Node
from peer.config.machine import MachineSettings
from peer.errors import BadInput, PeerFault
from peer.net.access import to_share
from peer.net.handshake import stream
from peer.protocol.invitations import Invitation
from peer.protocol.messages import Status, WireFormat
from peer.storage.folder import PeerFolder
from peer.types import Notice

ADDRESSES = WireFormat[presence.Addresses](TypeAdapter(presence.Addresses))
YES, NO = b"1", b"0"
MAX_REQUEST_BYTES = 4096
PROBES_AT_ONCE = 3  # each is a daemon of some 50 MB
ASKED = 3
RETRY_SECONDS = 15.0
RECHECK_SECONDS = 1800.0
ALONE_SECONDS = 20.0

NOBODY_LISTENS = (
    "No peer in sight accepts connections, and the run needs one that does. This peer waits, and keeps "
    "dialling. If none comes back, somebody must forward a port (and give --announce-maddrs), "
    "or all must join one VPN, or somebody must rent a small machine and run a peer there with --no-train."
)


def may_be_hidden(node: Node) -> bool:
    """Within one machine there is nothing to find out."""
    return any(scope_of(address) != "loopback" for address in node.addresses)


async def can_be_dialled(node: Node, peer: str, run_id: str) -> bool | None:
    """Asks a peer that we have met. None if it gave no answer."""
    with suppress(NetworkError), await node.open(peer, stream(run_id, "probe"), 3 * DIAL_SECONDS) as channel:
        await channel.send(ADDRESSES.encode(node.addresses[: presence.MAX_ADDRESSES]))
        return {YES: True, NO: False}.get(await channel.receive(1))
    return None


class ProbeServer:
    def __init__(self, known_addresses: Callable[[str], Sequence[str]]) -> None:
        """A machine in a cloud may not know its public address, but whoever was given it does."""
        self._known_addresses, self._running = known_addresses, 0

    async def serve(self, channel: Channel) -> None:
        claimed = ADDRESSES.decode(await channel.receive(MAX_REQUEST_BYTES))
        if any(peer_id_of(address) != channel.peer for address in claimed):
            raise PeerFault("asked us to dial another peer")
        if self._running < PROBES_AT_ONCE:
            self._running += 1
            try:
                with suppress(DaemonError, OSError):
                    reached = await _dial(channel.peer, [*claimed, *self._known_addresses(channel.peer)])
                    await channel.send(YES if reached else NO)
                    await channel.wait_for_close()
            finally:
                self._running -= 1


async def _dial(peer: str, addresses: Sequence[str]) -> bool:
    node = await Node.start()
    try:
        await node.connect(peer, addresses)
    except NetworkError:
        return False
    finally:
        await node.close()
    return True


class ReachabilityCheck:
    def __init__(
        self,
        node: Node,
        run_id: str,
        statuses: Mapping[str, Status],
        notify: Callable[[Notice], None],
        on_change: Callable[[bool], None],
    ) -> None:
        self._node, self._run_id, self._statuses = node, run_id, statuses
        self._notify, self._on_change = notify, on_change

    async def run(self, listens: bool) -> None:
        """`listens` is what we believe so far."""
        probes = may_be_hidden(self._node)
        probed_at, company_at, told, warned = -RECHECK_SECONDS, time.monotonic(), None, False
        while True:
            await asyncio.sleep(0.5)
            now, others_listen = time.monotonic(), any(status.listens for status in self._statuses.values())
            if listens or others_listen:
                company_at, warned = now, False
            elif now - company_at > ALONE_SECONDS and not warned:
                warned = True
                self._notify(Notice("reach", NOBODY_LISTENS))
            # Of two linked peers, one was dialled. If neither thinks it can be, one is wrong.
            pause = RECHECK_SECONDS if told is not None and (listens or others_listen) else RETRY_SECONDS
            if probes and self._statuses and now - probed_at > pause:
                verdict, probed_at = await self._probe(), time.monotonic()
                if verdict is not None and verdict != told:
                    listens = told = verdict
                    self._on_change(verdict)
                    self._notify(Notice("reach", self._words(verdict)))

    async def _probe(self) -> bool | None:
        """One no decides, since a neighbour behind our own router always gets through."""
        # Not the global generator, which is a script's to seed.
        peers = random.Random().sample(list(self._statuses), min(len(self._statuses), ASKED))
        verdict = None
        for peer in peers:
            if (answer := await can_be_dialled(self._node, peer, self._run_id)) is not None:
                verdict = answer
            if verdict is False:
                break
        return verdict

    def _words(self, dialable: bool) -> str:
        if dialable:
            return "Other peers can dial this one."
        port = port_of(farthest_reaching(self._node.addresses)[0][0])
        return (
            "Other peers cannot dial this one, so it takes part by dialling out. That is fine. To carry "
            f"some of the traffic too, forward TCP port {port} on your router, and add --announce-maddrs "
            f"/ip4/YOUR_PUBLIC_IP/tcp/{port}"
        )


async def start_node(settings: MachineSettings, folder: PeerFolder) -> Node:
    """Where any port will do, take the last one again, so that our old address keeps working."""
    memory = folder.memory()
    usual = default_host(settings.initial_peers or memory.initial_peers)
    hosts = () if settings.client_mode else settings.host_maddrs or memory.host_maddrs or (usual,)
    free_choice = len(hosts) == 1 and port_of(hosts[0]) == 0 and not settings.announce_maddrs

    async def start(*addresses: str) -> Node:
        identity = settings.identity_path or folder.identity
        return await Node.start(addresses, settings.announce_maddrs, identity, settings.nat_port_map)

    try:
        if len(hosts) == 1 and port_of(hosts[0]) == 0 and settings.announce_maddrs:
            # Others will dial the announced port, so any other would leave us unreachable.
            return await start(_on_port(hosts[0], port_of(settings.announce_maddrs[0])))
        if free_choice and memory.port:
            with suppress(DaemonError):
                return await start(_on_port(hosts[0], memory.port))
        node = await start(*hosts)
    except IdentityError as error:
        raise BadInput(str(error)) from None
    except DaemonError as error:
        raise BadInput(
            f"cannot listen on {' '.join(hosts)}: {error}. Check --host-maddrs and --identity-path"
        ) from None
    if free_choice and node.addresses:
        folder.remember(port=port_of(node.addresses[0]))
    return node


def _on_port(address: str, port: int) -> str:
    return f"{address.rpartition('/')[0]}/{port}"


def how_to_join(own: Sequence[str], carried: Invitation | None, *, needs_data: bool, private: bool) -> str:
    addresses, reach = farthest_reaching(own)
    if not addresses:
        return f"{reach} Others join through a peer that does."
    flags = " --data THEIR_TEXT" * needs_data + " --invite THEIR_INVITATION" * (private and not carried)
    command = f"python -m peer.run --initial-peers {' '.join(to_share(addresses, carried))}{flags}"
    secret = (
        "\nThe run is private, and this address is a secret: whoever has it can join, and take the model."
    )
    return f"Others join with:\n  {command}\n{reach}" + secret * bool(carried)
