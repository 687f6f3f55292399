"""Length-prefixed frames on a libp2p stream, with a size limit and a deadline on every wait.

A killed peer looks like a clean end of stream, hence the lengths. Closing a stream can lose what
was last written to it, so the side that reads last is the one to close.

What can go wrong on the network.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Self


class NetworkError(Exception):
    """A peer could not be reached, went silent or closed its stream."""


class FrameTooLarge(NetworkError):
    """No accident of the network causes this, so the sender is at fault."""


class DaemonError(Exception):
    """Our own libp2p daemon would not start."""


class IdentityError(Exception):
    """The identity file is not a libp2p key."""


MAX_UNSENT_BYTES = 4 * 1024 * 1024

Bytes = bytes | bytearray | memoryview


@dataclass
class Traffic:
    sent: int = 0
    received: int = 0


class Channel:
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
        if self.closed:
            raise NetworkError("closed the connection")
        if self._writer.transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
            raise NetworkError("stopped reading")
        size = sum(map(len, parts))
        self._writer.write(b"".join((size.to_bytes(4, "big"), *parts)))
        self._traffic.sent += 4 + size

    async def send(self, *parts: Bytes) -> None:
        self.post(*parts)
        async with _deadline(self.timeout):
            await self._writer.drain()

    async def receive(self, max_bytes: int, *, may_idle: bool = False) -> bytes:
        """The next frame. With `may_idle`, the caller sees to it that a silent peer is closed."""
        async with _deadline(None if may_idle else self.timeout):
            size = int.from_bytes(await self._reader.readexactly(4), "big")
        if size > max_bytes:
            raise FrameTooLarge(f"sent a frame of {size} bytes, over the limit of {max_bytes}")
        async with _deadline(self.timeout):
            frame = await self._reader.readexactly(size)
        self._traffic.received += 4 + size
        return frame

    async def wait_for_close(self) -> None:
        async with _deadline(self.timeout):
            await self._reader.read(1)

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
