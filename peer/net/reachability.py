"""Where this peer listens, whether others can really dial it there, and what we tell the user about that.

A link proves nothing, since a connection that we made carries streams both ways. So we ask a peer of the run
to dial us from a fresh daemon, which is called a probe. The answer matters because a peer that cannot be
dialled never leads a round, and so never goes on alone.

The runtime calls `start_node` and `how_to_join` as a peer starts. The network service runs a
`ReachabilityCheck`, and `peer.check` asks for a probe of its own. The coroutines run on the network thread.
"""

import asyncio
import random
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from pydantic import TypeAdapter

from dht import presence
from dht.addresses import default_host, farthest_reaching, peer_id_of, port_of, scope_of
from dht.channel import Channel, DaemonError, IdentityError, NetworkError
from dht.node import DIAL_SECONDS, Node
from peer.config.machine import MachineSettings
from peer.errors import BadInput, PeerFault, option
from peer.net.access import shareable_addresses
from peer.net.handshake import stream
from peer.protocol.invitations import Invitation
from peer.protocol.messages import WireFormat
from peer.storage.folder import PeerFolder
from peer.types import Notice

if TYPE_CHECKING:
    from peer.net.service import NetworkService

ADDRESSES = WireFormat[presence.Addresses](TypeAdapter(presence.Addresses))
YES, NO = b"1", b"0"
MAX_REQUEST_BYTES = 4096
PROBES_AT_ONCE = 3  # each is a daemon of some 50 MB
PEERS_ASKED = 3  # peers, in one check
RETRY_SECONDS = 15.0  # between checks, while the answer is in doubt
RECHECK_SECONDS = 1800.0
ALONE_SECONDS = 20.0  # with no peer that listens, before we warn

NOBODY_LISTENS = (
    "No peer in sight accepts connections, and the run needs one that does. This peer waits, and keeps "
    "dialling. If none comes back, somebody must forward a port (and give {}), "
    "or all must join one VPN, or somebody must rent a small machine and run a peer there with --no-train."
)


class ReachabilityCheck:
    """Has others probe this peer now and then (`run`), and probes those that ask us (`serve`)."""

    def __init__(self, service: "NetworkService") -> None:
        self._service, self._node, self._machine = service, service.node, service.machine
        self._probes_running = 0

    async def run(self) -> None:
        """Keeps `machine.listens` true to the facts, and warns if no peer in sight can be dialled."""
        machine, needs_probes = self._machine, may_be_hidden(self._node)
        probed_at, listener_seen_at, reported, warned = -RECHECK_SECONDS, time.monotonic(), None, False
        while True:
            await asyncio.sleep(0.5)
            # One word from a stranger must not take this peer out of the core.
            statuses = {
                peer: s for peer, s in machine.links.statuses.items() if machine.links.is_invited(peer)
            }
            now = time.monotonic()
            anyone_listens = machine.listens or any(status.listens for status in statuses.values())
            if anyone_listens:
                listener_seen_at, warned = now, False
            elif now - listener_seen_at > ALONE_SECONDS and not warned:
                warned = True
                self._service.local.notify(
                    Notice("reach", NOBODY_LISTENS.format(option("--announce-maddrs")))
                )
            # Of two linked peers, one was dialled. If neither thinks it can be, one is wrong.
            pause = RECHECK_SECONDS if reported is not None and anyone_listens else RETRY_SECONDS
            if needs_probes and statuses and now - probed_at > pause:
                dialable, probed_at = await self._ask(list(statuses)), time.monotonic()
                if dialable is not None and dialable != reported:
                    machine.listens = reported = dialable
                    self._report(dialable)

    async def _ask(self, peers: Sequence[str]) -> bool | None:
        """One no decides, since a neighbour behind our own router always gets through."""
        verdict = None
        # Not the global generator, which is a script's to seed.
        for peer in random.Random().sample(peers, min(len(peers), PEERS_ASKED)):
            answer = await can_be_dialled(self._node, peer, self._service.run_id)
            if answer is False:
                return False
            verdict = answer or verdict
        return verdict

    def _report(self, dialable: bool) -> None:
        """To the user, and to the folder, so that the next start begins with the right belief."""
        local, message = self._service.local, "Other peers can dial this one."
        if not dialable:
            port = port_of(farthest_reaching(self._node.addresses)[0][0])
            message = (
                "Other peers cannot dial this one, so it takes part by dialling out. That is fine. To carry "
                f"some of the traffic too, forward TCP port {port} on your router, and add "
                f"{option('--announce-maddrs')} /ip4/YOUR_PUBLIC_IP/tcp/{port}"
            )
        self._service.write_later(local.folder.remember, behind_router=not dialable)
        local.notify(Notice("reach", message))

    async def serve(self, channel: Channel) -> None:
        """Probe the peer that asks. If we are busy or have no daemon to try with, it gets no answer."""
        peer, claimed = channel.peer, ADDRESSES.decode(await channel.receive(MAX_REQUEST_BYTES))
        if any(peer_id_of(address) != peer for address in claimed):
            raise PeerFault("asked us to dial another peer")
        if self._probes_running < PROBES_AT_ONCE:
            self._probes_running += 1
            try:
                with suppress(DaemonError, OSError):
                    # A machine in a cloud may not know its public address, but whoever was given it does.
                    reached = await _probe(peer, [*claimed, *self._service.discovery.addresses_of(peer)])
                    await channel.send(YES if reached else NO)
                    await channel.wait_for_close()
            finally:
                self._probes_running -= 1


async def _probe(peer: str, addresses: Sequence[str]) -> bool:
    async with await Node.start() as node:
        with suppress(NetworkError):
            await node.connect(peer, addresses)
            return True
    return False


def may_be_hidden(node: Node) -> bool:
    """Whether a router may be in the way. Within one machine there is nothing to find out."""
    return any(scope_of(address) != "loopback" for address in node.addresses)


async def can_be_dialled(node: Node, peer: str, run_id: str) -> bool | None:
    """Ask a peer that we have met to probe us. None if it gave no answer."""
    with suppress(NetworkError), await node.open(peer, stream(run_id, "probe"), 3 * DIAL_SECONDS) as channel:
        await channel.send(ADDRESSES.encode(node.addresses[: presence.MAX_ADDRESSES]))
        return {YES: True, NO: False}.get(await channel.receive(1))
    return None


async def start_node(settings: MachineSettings, folder: PeerFolder) -> Node:
    """Start this peer's own node. Raises BadInput if its key is bad or it cannot listen.

    Where any port will do, it takes the last one again, so that our old address keeps working.
    """
    memory = folder.memory()
    usual = default_host(settings.initial_peers or memory.initial_peers)
    hosts = () if settings.client_mode else settings.host_maddrs or memory.host_maddrs or (usual,)
    any_port = len(hosts) == 1 and port_of(hosts[0]) == 0

    async def start(*addresses: str) -> Node:
        identity = settings.identity_path or folder.identity
        return await Node.start(addresses, settings.announce_maddrs, identity, settings.nat_port_map)

    try:
        if any_port and settings.announce_maddrs:
            # Others will dial the announced port, so any other would leave us unreachable.
            return await start(_on_port(hosts[0], port_of(settings.announce_maddrs[0])))
        if any_port and memory.port:
            with suppress(DaemonError):
                return await start(_on_port(hosts[0], memory.port))
        node = await start(*hosts)
    except IdentityError as error:
        raise BadInput(str(error)) from None
    except DaemonError as error:
        raise BadInput(
            f"cannot listen on {' '.join(hosts)}: {error}. "
            f"Check {option('--host-maddrs')} and {option('--identity-path')}"
        ) from None
    if any_port and node.addresses:
        folder.remember(port=port_of(node.addresses[0]))  # Nothing else runs on the event loop yet.
    return node


def _on_port(address: str, port: int) -> str:
    return f"{address.rpartition('/')[0]}/{port}"


def how_to_join(
    own: Sequence[str],
    carried: Invitation | None,
    *,
    needs_data: bool,
    private: bool,
    in_script: bool = False,
    owner: str | None = None,
) -> str:
    """What others give to join through this peer, and where it will work."""
    addresses, reach = farthest_reaching(own, option)
    if not addresses:
        return f"{reach} Others join through a peer that does."
    shared, needs_invitation = shareable_addresses(addresses, carried, owner), private and not carried
    if in_script:
        command = f"initial_peers={list(shared)}" + ", invite=THEIR_INVITATION" * needs_invitation
    else:
        flags = " --data THEIR_TEXT" * needs_data + " --invite THEIR_INVITATION" * needs_invitation
        command = f"python -m peer.run --initial-peers {' '.join(shared)}{flags}"
    secret = (
        "\nThe run is private, and this address is a secret: whoever has it can join, and take the model."
    )
    return f"Others join with:\n  {command}\n{reach}" + secret * bool(carried)
