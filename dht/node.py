"""A peer's place on the network: one libp2p daemon, and the hivemind DHT node on top of it.

The daemon is a child process that makes the TCP connections, encrypts them and proves each side's peer id. A
`Node` dials peers through it, and opens and serves streams, each of which is named by a protocol string. One
connection carries streams in both directions, so a peer behind a router can be called back once it has
dialled.

A training peer has one node for as long as it runs. Commands that only look at a run start a temporary one,
with a new identity. A node lives in the event loop that started it, and must be used only there.
"""

import asyncio
import logging
import os
import resource
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from typing import Any, Self

from hivemind.dht.node import DHTNode
from hivemind.dht.routing import DHTID
from hivemind.p2p import P2P, P2PDaemonError, PeerID
from hivemind.p2p.p2p_daemon_bindings.utils import ControlFailure
from hivemind.utils.multiaddr import Multiaddr

from dht.addresses import by_peer, host_of, is_peer_address, port_of, without_id
from dht.channel import Channel, DaemonError, NetworkError, Traffic
from dht.identity import ensure_identity

DIAL_SECONDS = 8.0
STRAGGLER_SECONDS = 1.0  # how long a join waits for the other initial peers, once one has answered
MAX_STREAMS_A_PEER = 4  # incoming, for each protocol
MAX_STREAMS = 384
MAX_FILES = 8192
_COPY_BYTES = 65536
_FAILURES = (ControlFailure, P2PDaemonError, OSError, EOFError, ValueError)  # of a call into hivemind

if "HIVEMIND_LOGLEVEL" not in os.environ:
    # It logs each failed dial, and those are routine here.
    logging.getLogger("hivemind").setLevel(logging.CRITICAL)
# With port reuse, two daemons share one port unawares, and peers that dial each other at once both fail.
os.environ.setdefault("LIBP2P_TCP_REUSEPORT", "false")


class Node:
    """Make one with `start`, and end it with `close` or an `async with` block.

    Every call to another peer has a deadline, and one that fails raises NetworkError unless it returns a
    bool.
    """

    def __init__(self, p2p: P2P, dht: DHTNode, addresses: tuple[str, ...]) -> None:
        self.peer_id: str = p2p.peer_id.to_base58()
        self.addresses = addresses
        self.traffic = Traffic()  # on channels; the DHT's own messages are not counted
        self.dht = dht
        self._p2p = p2p
        self._joining: set[asyncio.Task[bool]] = set()

    @classmethod
    async def start(
        cls,
        host_maddrs: Sequence[str] = (),
        announce_maddrs: Sequence[str] = (),
        identity_path: Path | None = None,
        nat_port_map: bool = False,
    ) -> Self:
        """Without host addresses the node only dials out. Without a path it gets a temporary identity.

        Raises IdentityError for a bad key file, and DaemonError if the daemon cannot start or listen.
        """
        _allow_many_files()
        if identity_path is not None:
            await asyncio.to_thread(ensure_identity, identity_path)
        try:
            p2p = await P2P.create(
                host_maddrs=list(host_maddrs),
                announce_maddrs=list(announce_maddrs) or None,
                no_listen=not host_maddrs,
                dht_mode="server" if host_maddrs else "client",
                identity_path=identity_path and str(identity_path),
                nat_port_map=nat_port_map,
                # That check starts a second daemon, which probes the router whatever we say.
                check_if_identity_free=False,
                use_relay=False,
                auto_nat=False,
                startup_timeout=60,
            )
        except (P2PDaemonError, ConnectionError, EOFError) as error:
            raise DaemonError(str(error).removeprefix("Daemon failed to start: ")) from None
        # No caches: a cached list of presence records hides the peers that came since.
        dht = await DHTNode.create(
            p2p=p2p,
            node_id=DHTID.generate(os.urandom(32)),  # By default, scripts with one seed would share an id.
            client_mode=not host_maddrs,
            cache_locally=False,
            cache_nearest=0,
            cache_on_store=False,
        )
        visible = map(str, await p2p.get_visible_maddrs()) if host_maddrs else ()
        return cls(p2p, dht, tuple(filter(is_peer_address, visible)))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def join(self, initial_peers: Sequence[str]) -> set[str]:
        """Enter the DHT through these addresses, and return the ids of the peers that answered."""
        addresses = by_peer(initial_peers)
        addresses.pop(self.peer_id, None)
        tries = {asyncio.create_task(self._enter(peer, own)): peer for peer, own in addresses.items()}
        for task in tries:  # Stragglers go on in the background.
            self._joining.add(task)
            task.add_done_callback(self._joining.discard)
        for outcome in asyncio.as_completed(tries):
            if await outcome:
                await asyncio.wait(tries, timeout=STRAGGLER_SECONDS)
                await _or_none(self.dht.find_nearest_nodes([self.dht.node_id]))
                break
        return {peer for task, peer in tries.items() if task.done() and task.result()}

    async def _enter(self, peer: str, addresses: Sequence[str]) -> bool:
        try:
            await self.connect(peer, addresses)
        except NetworkError:
            return False
        return await self.ping(peer)

    async def ping(self, peer: str) -> bool:
        """Put a connected peer in our routing table, and us in its."""
        return await _or_none(self.dht.protocol.call_ping(PeerID.from_base58(peer))) is not None

    async def connect(self, peer: str, addresses: Sequence[str]) -> None:
        """Each call really dials, however many have failed before. Callers choose how often to try."""
        async with guarded():
            try:
                await self._dial(peer, addresses)
            except _FAILURES as error:
                if "dial backoff" not in str(error) or not await self._clear_backoff(peer, addresses):
                    raise
                await self._dial(peer, addresses)

    async def _dial(self, peer: str, addresses: Sequence[str]) -> None:
        hosts = [Multiaddr(without_id(address)) for address in addresses]
        await self._p2p._client.connect(PeerID.from_base58(peer), hosts)

    async def _clear_backoff(self, peer: str, addresses: Sequence[str]) -> bool:
        """Make the daemon willing to dial this peer again. Returns whether it answered at any address.

        After each failed dial, libp2p refuses to try that address of that peer for a while: 5 s at first, and
        up to 5 minutes. Our daemon has no setting for this backoff. But it keeps one for each address, and
        forgets all of a peer's once any connection with that peer is made. So we dial the peer ourselves, and
        if it answers, give the daemon a fresh address that leads to it. The daemon still authenticates the
        peer, and we see only ciphertext. That connection is closed at once, and the next dial is a direct
        one.
        """
        turn, detour = asyncio.Lock(), None

        async def through(address: str) -> None:
            nonlocal detour
            with suppress(*_FAILURES):
                async with _forwarded(address) as local_address, turn:
                    await self._dial(peer, [local_address])
                    detour = Multiaddr(local_address)
                    for other in set(tries) - {asyncio.current_task()}:
                        other.cancel()

        async with asyncio.TaskGroup() as group:
            tries = [group.create_task(through(address)) for address in addresses]
        # The forwarding has ended. Until the daemon notices, it would take that connection for a live one.
        while detour and any(detour in each.addrs for each in await self._p2p.list_peers()):
            await asyncio.sleep(0.01)
        return detour is not None

    async def disconnect(self, peer: str) -> None:
        """Forget a connection that has gone silent, so that the next dial makes a new one."""
        await _or_none(self._p2p._client.disconnect(PeerID.from_base58(peer)))

    async def open(self, peer: str, protocol: str, timeout: float) -> Channel:
        """A new stream to a peer that is already connected. The caller closes it."""
        async with guarded(timeout):
            _, reader, writer = await self._p2p.call_binary_stream_handler(PeerID.from_base58(peer), protocol)
        return Channel(peer, reader, writer, timeout, self.traffic)

    async def serve(
        self, protocol: str, handler: Callable[[Channel], Awaitable[None]], timeout: float
    ) -> None:
        """Run `handler` on each incoming stream, and close the stream when it returns.

        Streams beyond the limits are closed at once.
        """
        streams: Counter[str] = Counter()

        async def accept(info: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            nonlocal streams
            peer = info.peer_id.to_base58()
            with Channel(peer, reader, writer, timeout, self.traffic) as channel, suppress(NetworkError):
                if streams[peer] < MAX_STREAMS_A_PEER and streams.total() < MAX_STREAMS:
                    streams[peer] += 1
                    try:
                        await handler(channel)
                    finally:
                        streams -= Counter([peer])

        async with guarded():
            await self._p2p.add_binary_stream_handler(protocol, accept)

    async def responds(self) -> bool:
        """Whether our own daemon is there. Its death closes every stream, as if all peers had left."""
        return await _or_none(self._p2p._client.identify()) is not None

    async def wait_for_exit(self) -> int:
        """Returns the daemon's exit status, once it has ended."""
        status: int = await self._p2p._child.wait()
        return status

    async def close(self) -> None:
        for task in self._joining:
            task.cancel()
        self.dht.is_alive = False
        try:
            await asyncio.wait_for(self._p2p.shutdown(), 3)
        except TimeoutError:
            self._p2p._child.kill()
            await self.wait_for_exit()


def _allow_many_files() -> None:
    """Each stream is a socket to the daemon, and systems often start a process with room for 256 or 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < MAX_FILES:
        with suppress(ValueError, OSError):
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (MAX_FILES if hard < 0 else min(MAX_FILES, hard), hard)
            )


@asynccontextmanager
async def guarded(seconds: float = DIAL_SECONDS) -> AsyncIterator[None]:
    """Give a call into hivemind a deadline, and its failures one type."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise NetworkError(f"did not answer within {seconds:g} s") from None
    except _FAILURES as error:
        raise NetworkError(f"could not be reached: {str(error)[:200]}") from None


async def _or_none(call: Awaitable[object]) -> object:
    """The result of a call into hivemind, or None if it fails or takes too long."""
    with suppress(NetworkError):
        async with guarded():
            return await call
    return None


@asynccontextmanager
async def _forwarded(address: str) -> AsyncIterator[str]:
    """A loopback address that passes one connection on to the daemon at `address`.

    Raises OSError or EOFError if no daemon is there.
    """
    from_peer, to_peer = await asyncio.open_connection(host_of(address), port_of(address))
    used = False

    async def accept(from_daemon: asyncio.StreamReader, to_daemon: asyncio.StreamWriter) -> None:
        nonlocal used
        with closing(to_daemon):
            if not used:
                used = True
                to_daemon.write(greeting)
                await asyncio.gather(_copy(from_daemon, to_peer), _copy(from_peer, to_daemon))

    try:
        # A frozen peer's system accepts connections too, and so does a tunnel that leads nowhere.
        greeting = await from_peer.readexactly(1)
        with closing(await asyncio.start_server(accept, "127.0.0.1", 0)) as server:
            yield f"/ip4/127.0.0.1/tcp/{server.sockets[0].getsockname()[1]}"
    finally:
        to_peer.transport.abort()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(OSError):
        while data := await reader.read(_COPY_BYTES):
            writer.write(data)
            await writer.drain()
