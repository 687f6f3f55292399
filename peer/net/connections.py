"""One link with each peer of the run: a control stream both ways, and a bulk stream each way.

Bulk data has streams of its own so that statuses never queue behind it. They last as long as the link,
because a fresh stream starts slowly.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Protocol

from dht.channel import Bytes, Channel, FrameTooLarge, NetworkError
from dht.node import Node
from dht.thread import TaskSet
from peer import faults
from peer.errors import PeerFault
from peer.net.access import AccessControl
from peer.net.handshake import stream
from peer.outer.codecs import MAX_CHUNK_BYTES
from peer.protocol import messages
from peer.protocol.commit import MAX_PEERS

MAX_FRAME_BYTES = MAX_CHUNK_BYTES + 64  # with room for the all-reduce's header
FAULT_PAUSE_SECONDS = 5.0  # long enough for the retry to go ahead without the peer
TIMED_PINGS = 5  # of each link. The quickest counts, since the others may have stood in a queue.


class ConnectionListener(Protocol):
    def link_up(self, peer: str) -> None: ...
    def link_down(self, peer: str) -> None: ...
    def faulted(self, peer: str, fault: Exception) -> None: ...
    def message(self, peer: str, message: messages.Message | messages.NewSession) -> None: ...
    def bulk(self, peer: str, frame: bytes, /) -> Awaitable[None]: ...


class Link:
    def __init__(self, control: Channel) -> None:
        self.peer, self.control = control.peer, control
        self.bulk_out: Channel | None = None
        self.opening_bulk = asyncio.Lock()
        self.channels = {control}  # closed with the link
        self.pings_left, self.round_trips = TIMED_PINGS, list[float]()


class ConnectionManager:
    def __init__(
        self,
        node: Node,
        run_id: str,
        timeout: float,
        listener: ConnectionListener,
        tasks: TaskSet,
        access_control: AccessControl,
    ) -> None:
        self.links: dict[str, Link] = {}
        self._node, self._run_id, self._timeout = node, run_id, timeout
        self._listener, self._tasks, self._access_control = listener, tasks, access_control
        self._served: set[Channel] = set()
        self._opening: set[str] = set()
        self._refused_until: dict[str, float] = {}
        self._closed = False

    async def start(self) -> None:
        await self.serve("control", self._hold)
        await self.serve("bulk", self._read_bulk)

    async def serve(self, purpose: str, handler: Callable[[Channel], Awaitable[None]]) -> None:
        """Every stream of the run comes in here, and so past the gate."""

        async def supervised(channel: Channel) -> None:
            if self._access_control.refusal(channel.peer):
                return
            channel.timeout = self._timeout
            self._served.add(channel)
            try:
                await handler(channel)
            except (NetworkError, PeerFault):
                pass
            except Exception as error:
                self._tasks.on_crash(error)
            finally:
                self._served.discard(channel)

        await self._node.serve(stream(self._run_id, purpose), supervised, self._timeout)

    def expel(self) -> None:
        """End the links and streams that the gate would no longer let in."""
        for peer in [peer for peer in self.links if self._access_control.refusal(peer, member=True)]:
            self.drop(peer)
        for channel in self._served:
            if self._access_control.refusal(channel.peer):
                channel.close()

    def retime(self, timeout: float) -> None:
        for channel in self._served.union(*(link.channels for link in self.links.values())):
            channel.timeout *= timeout / self._timeout
        self._timeout = timeout

    async def open(self, peer: str) -> None:
        if peer in self.links or peer in self._opening or not self._admits(peer):
            return
        self._opening.add(peer)
        try:
            channel = await self._node.open(peer, stream(self._run_id, "control"), self._timeout)
        except NetworkError:
            return
        finally:
            self._opening.discard(peer)
        with channel:
            await self._hold(channel)

    def _admits(self, peer: str) -> bool:
        now = time.monotonic()
        self._refused_until = {p: until for p, until in self._refused_until.items() if until > now}
        room = peer in self.links or len(self.links) < MAX_PEERS - 1
        welcome = peer not in self._refused_until and not self._access_control.refusal(peer, member=True)
        return room and welcome and not (self._closed or faults.reached("connect", peer))

    async def _hold(self, control: Channel) -> None:
        peer = control.peer
        if not self._admits(peer):
            return
        self.drop(peer)
        link = self.links[peer] = Link(control)
        self._listener.link_up(peer)
        self._tasks.spawn(self._ping(link))

        async def read() -> None:
            frame = await control.receive(messages.MAX_MESSAGE_BYTES, may_idle=True)
            if self.links.get(peer) is link:
                self._listener.message(peer, messages.decode(frame))

        await self._pump(link, read)

    async def _ping(self, link: Link) -> None:
        """This also puts each of us in the other's DHT table."""
        link.pings_left -= 1
        began = time.monotonic()
        if await self._node.ping(link.peer):
            link.round_trips.append(time.monotonic() - began)

    def time_links(self) -> None:
        """Call when they are likely to be idle."""
        for link in self.links.values():
            if link.pings_left > 0:
                self._tasks.spawn(self._ping(link))

    def round_trips(self) -> dict[str, float]:
        return {peer: min(link.round_trips) for peer, link in self.links.items() if link.round_trips}

    async def _read_bulk(self, channel: Channel) -> None:
        if link := self.links.get(channel.peer):
            link.channels.add(channel)

            async def read() -> None:
                frame = await channel.receive(MAX_FRAME_BYTES, may_idle=True)
                if self.links.get(link.peer) is link:
                    await self._listener.bulk(link.peer, frame)

            await self._pump(link, read)

    async def _pump(self, link: Link, read: Callable[[], Awaitable[None]]) -> None:
        try:
            while self.links.get(link.peer) is link:
                await read()
        except (PeerFault, FrameTooLarge) as fault:
            self._refused_until[link.peer] = time.monotonic() + FAULT_PAUSE_SECONDS
            self._listener.faulted(link.peer, fault)
            self._end(link)
        except NetworkError:
            await self._lose(link)

    async def _lose(self, link: Link) -> None:
        # If it is our own daemon that died, going on alone would only make a fork.
        while self.links.get(link.peer) is link and not await self._node.responds():
            await asyncio.sleep(1)
        self._end(link)

    def post(self, peer: str, frame: bytes) -> None:
        if (link := self.links.get(peer)) and not faults.reached("send", peer, frame):
            try:
                link.control.post(frame)
            except NetworkError:
                link.control.close()  # Its reader then ends the link.

    async def send_bulk(self, peer: str, *parts: Bytes) -> None:
        """Raises NetworkError, and ends the link, if the frame cannot be sent."""
        link = self.links.get(peer)
        if link is None:
            raise NetworkError("is gone")
        try:
            # Shielded: an aborted sync would drop the half-opened stream, and the peer would end the link.
            channel = link.bulk_out or await asyncio.shield(self._open_bulk(link))
            await channel.send(*parts)
        except NetworkError:
            link.control.close()
            raise

    async def _open_bulk(self, link: Link) -> Channel:
        async with link.opening_bulk:
            # A peer that awaits the plan stops reading, for up to one timeout.
            link.bulk_out = link.bulk_out or await self.dial(link.peer, "bulk", 2 * self._timeout)
            return link.bulk_out

    async def dial(self, peer: str, purpose: str, timeout: float) -> Channel:
        """A stream that is closed at once if the link with the peer ends."""
        link = self.links.get(peer)
        channel = await self._node.open(peer, stream(self._run_id, purpose), timeout)
        if link is None or self.links.get(peer) is not link:
            channel.close()
            raise NetworkError("is gone")
        link.channels = {channel, *(other for other in link.channels if not other.closed)}
        return channel

    def drop(self, peer: str) -> None:
        if link := self.links.get(peer):
            self._end(link)

    def _end(self, link: Link) -> None:
        for channel in link.channels:
            channel.close()
        if self.links.get(link.peer) is link:
            del self.links[link.peer]
            self._listener.link_down(link.peer)

    def close(self) -> None:
        self._closed = True
        for link in list(self.links.values()):
            self._end(link)
