"""Starts this peer's node, and tells the user how others can reach it."""

from collections.abc import Sequence
from contextlib import suppress

from dht.addresses import default_host, farthest_reaching, port_of
from dht.errors import DaemonError, IdentityError
from dht.node import Node
from peer.config.machine import MachineSettings
from peer.errors import BadInput
from peer.protocol.invitations import Invitation
from peer.storage.folder import Folder
from peer.trainer.admission import to_share


async def start_node(settings: MachineSettings, folder: Folder) -> Node:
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
