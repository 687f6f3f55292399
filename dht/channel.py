"""Length-prefixed frames on a libp2p stream, and the errors that this package raises.

Everything that we send to a peer, apart from the DHT's own messages, goes through a `Channel`. `Node.open`
and `Node.serve` make them, and they are used only on that node's event loop. Every read has a size limit and
every wait has a deadline, so another peer can cost us only bounded time and memory.

A killed peer looks like a clean end of stream, which is why each frame carries its length. Closing a stream
can lose what was last written to it, so the side that reads last closes it, and the other calls
`wait_for_close`.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Self

from dht.limits import LIMITS, TrafficSpent

MAX_UNSENT_BYTES = 4 * 1024 * 1024

Bytes = bytes | bytearray | memoryview


class NetworkError(Exception):
    """A peer could not be reached, went silent or closed its stream.

    The message has no subject, as in "closed the connection", so that it can follow the peer's name.
    """


class FrameTooLarge(NetworkError):
    """No accident of the network causes this, so the sender is at fault."""


class DaemonError(Exception):
    """Our own libp2p daemon would not start."""


class IdentityError(Exception):
    """The identity file is not a libp2p key."""


@dataclass
class Traffic:
    """The bytes that have passed through all of a node's channels."""

    sent: int = 0
    received: int = 0


class Channel:
    """A two-way stream of frames with one peer. A `with` block closes it.

    Sending and receiving raise NetworkError if the stream has ended, or after a wait of `timeout` seconds.
    """

    def __init__(
        self,
        peer: str,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        timeout: float,
        traffic: Traffic,
    ) -> None:
        self.peer = peer  # as authenticated by libp2p
        self._reader, self._writer, self.timeout, self._traffic = reader, writer, timeout, traffic

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def closed(self) -> bool:
        return self._writer.transport.is_closing()

    def post(self, *parts: Bytes) -> None:
        """Queue one frame, made of these parts, without waiting."""
        self._write(parts)
        LIMITS.charge(sum(map(len, parts)), outgoing=True, may_wait=False)

    def _write(self, parts: Sequence[Bytes]) -> None:
        if self.closed:
            raise NetworkError("closed the connection")
        if self._writer.transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
            raise NetworkError("stopped reading")
        size = sum(map(len, parts))
        self._writer.write(b"".join((size.to_bytes(4, "big"), *parts)))
        self._traffic.sent += 4 + size

    async def send(self, *parts: Bytes) -> None:
        """Queue one frame, and wait until the peer has taken enough to make room for more."""
        await self._turn(sum(map(len, parts)), outgoing=True)
        self._write(parts)
        async with _deadline(self.timeout):
            await self._writer.drain()

    async def receive(self, max_bytes: int, *, may_idle: bool = False) -> bytes:
        """The next frame. With `may_idle`, the caller sees to it that a silent peer is closed."""
        async with _deadline(None if may_idle else self.timeout):
            size = int.from_bytes(await self._reader.readexactly(4), "big")
        if size > max_bytes:
            raise FrameTooLarge(f"sent a frame of {size} bytes, over the limit of {max_bytes}")
        await self._turn(size, outgoing=False)  # The sender is held back as the buffers fill.
        async with _deadline(self.timeout):
            frame = await self._reader.readexactly(size)
        self._traffic.received += 4 + size
        return frame

    async def wait_for_close(self) -> None:
        async with _deadline(self.timeout):
            await self._reader.read(1)

    async def _turn(self, size: int, *, outgoing: bool) -> None:
        try:
            if seconds := LIMITS.charge(size, outgoing=outgoing):
                await asyncio.sleep(seconds)
        except TrafficSpent:
            # The peer is about to leave. If its links failed first, it would go on alone, on a fork.
            await asyncio.sleep(self.timeout or 0)
            raise NetworkError("was cut off at this peer's cap on traffic") from None

    def close(self) -> None:
        # Not close(), which would wait for ever on a frozen peer to flush.
        self._writer.transport.abort()


@asynccontextmanager
async def _deadline(seconds: float | None) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise NetworkError(f"was silent for {seconds or 0:g} s") from None
    except (asyncio.IncompleteReadError, OSError):
        raise NetworkError("closed the connection") from None
