"""A port on loopback that passes one connection on to a peer, for `Node.connect`.

After each failed dial, libp2p refuses to try that address of that peer for a while: 5 s at first, and up to
5 minutes. Our daemon has no setting for this backoff. But it keeps one for each address, and forgets all of a
peer's once any connection with that peer is made. So we dial the peer ourselves, and if it answers, give the
daemon a fresh address that leads to it. The daemon still authenticates the peer, and we see only ciphertext.
That connection is closed at once, and the next dial is a direct one.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress

from dht.addresses import host_of, port_of

_CHUNK_BYTES = 65536


@asynccontextmanager
async def forwarded(address: str) -> AsyncIterator[str]:
    """A local address that leads to the daemon at `address`. Raises OSError or EOFError if none is there."""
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
        while data := await reader.read(_CHUNK_BYTES):
            writer.write(data)
            await writer.drain()
