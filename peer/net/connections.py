"""The links to other peers of the run, and the access check on every stream that comes in.

A link is a control stream, which carries the state machine's messages both ways, and a bulk stream in each
direction for the all-reduce. Bulk data has streams of its own so that control messages never queue behind it.
They last as long as the link, because a fresh stream starts slowly. If any of them fails, the whole link
ends, and discovery makes a new one.

Discovery opens the links, and the sync manager sends on them. Everything here runs on the network thread.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from dht.channel import Bytes, Channel, FrameTooLarge, NetworkError
from peer import faults
from peer.errors import PeerFault
from peer.net.handshake import stream
from peer.outer.encoding import MAX_CHUNK_BYTES
from peer.protocol import messages
from peer.protocol.commit import MAX_EDGE_PEERS, MAX_UNPROVEN

if TYPE_CHECKING:
    from peer.net.service import NetworkService

MAX_FRAME_BYTES = 2 * MAX_CHUNK_BYTES + 64  # with room for a bundle, and the all-reduce's header
MAX_LINKS = MAX_EDGE_PEERS + 64  # with room for the core, and for peers on their way to another
FAULT_PAUSE_SECONDS = 5.0  # long enough for the retry to go ahead without the peer
MAX_UNPROVEN_STREAMS = 2 * MAX_UNPROVEN  # of one kind, which leaves the node room for trusted peers'
INVITED_ONLY = ("bulk", "merge")  # kinds of stream
TIMED_PINGS = 5  # of each link. The quickest counts, since the others may have stood in a queue.


class Link:
    """The streams that we share with one peer."""

    def __init__(self, control: Channel) -> None:
        self.peer, self.control = control.peer, control
        self.bulk_out: Channel | None = None
        self.opening_bulk = asyncio.Lock()
        self.channels = {control}  # closed with the link
        self.pings_left, self.round_trips = TIMED_PINGS, list[float]()


class ConnectionManager:
    """Keeps at most one link to each peer, and tells the state machine when one comes up or goes down.

    Nothing from a link is delivered after it has gone down.
    """

    def __init__(self, service: "NetworkService", timeout: float) -> None:
        self.links: dict[str, Link] = {}
        self._service, self._timeout, self._run_id = service, timeout, service.run_id
        self._node, self._tasks, self._access = service.node, service.tasks, service.access
        self._served: set[Channel] = set()  # the incoming streams that are open
        self._opening: set[str] = set()
        self._refused_until: dict[str, float] = {}  # peers that have broken the protocol
        self._closed = False

    async def start(self) -> None:
        await self.serve("control", self._run_link)
        await self.serve("bulk", self._read_bulk)

    async def serve(self, purpose: str, handler: Callable[[Channel], Awaitable[None]]) -> None:
        """Answer one kind of the run's streams. They all come in here, so that none skips access control.

        A peer's fault only ends its stream. Any other exception is our own bug, and stops this peer.
        """

        unproven: set[Channel] = set()

        async def supervised(channel: Channel) -> None:
            peer = channel.peer
            if self._access.refusal(peer) or (purpose in INVITED_ONLY and not self._access.is_invited(peer)):
                return
            if not self._is_trusted(peer):
                if len(unproven) >= MAX_UNPROVEN_STREAMS:
                    return
                unproven.add(channel)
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
                unproven.discard(channel)

        await self._node.serve(stream(self._run_id, purpose), supervised, self._timeout)

    def set_timeout(self, timeout: float) -> None:
        """The owner may change the run's timeout. Open streams keep their own multiple of it."""
        for channel in self._served.union(*(link.channels for link in self.links.values())):
            channel.timeout *= timeout / self._timeout
        self._timeout = timeout

    # Making links, and reading from them

    async def open(self, peer: str) -> None:
        """Make a link to a peer that we have met, unless there is one. Returns when the link ends."""
        if peer in self.links or peer in self._opening or not self._may_link(peer):
            return
        self._opening.add(peer)
        try:
            channel = await self._node.open(peer, stream(self._run_id, "control"), self._timeout)
        except NetworkError:
            return
        finally:
            self._opening.discard(peer)
        with channel:
            await self._run_link(channel)

    def _may_link(self, peer: str) -> bool:
        now = time.monotonic()
        self._refused_until = {p: until for p, until in self._refused_until.items() if until > now}
        room = peer in self.links or (len(self.links) < MAX_LINKS and self.has_room_for(peer))
        allowed = peer not in self._refused_until and not self._access.refusal(peer, member=True)
        return room and allowed and not (self._closed or faults.reached("connect", peer))

    def has_room_for(self, peer: str) -> bool:
        """In a public run, volunteers link only with invited peers, which take only so many unproven ones."""
        if not self._service.machine.is_invited:
            return self._access.is_invited(peer)
        return self._is_trusted(peer) or sum(not self._is_trusted(each) for each in self.links) < MAX_UNPROVEN

    def _is_trusted(self, peer: str) -> bool:
        return self._access.is_invited(peer) or peer in self._service.machine.links.proven

    async def _run_link(self, control: Channel) -> None:
        """Either side's end of a new control stream. It replaces any older link to that peer."""
        peer = control.peer
        if not self._may_link(peer):
            return
        self.drop(peer)
        link = self.links[peer] = Link(control)
        self._service.tell(self._service.machine.link_up, peer, self._access.credential_of(peer) is not None)
        self._tasks.spawn(self._ping(link))
        await self._read(link, control, messages.MAX_MESSAGE_BYTES, self._service.on_message)

    async def _read_bulk(self, channel: Channel) -> None:
        if link := self.links.get(channel.peer):
            link.channels.add(channel)
            await self._read(link, channel, MAX_FRAME_BYTES, self._service.on_bulk)

    async def _read(
        self, link: Link, channel: Channel, max_bytes: int, deliver: Callable[[str, bytes], Awaitable[None]]
    ) -> None:
        """Deliver one stream's frames until the link ends. The state machine notices a silent peer."""
        peer, service = link.peer, self._service
        try:
            while self._is_current(link):
                frame = await channel.receive(max_bytes, may_idle=True)
                if self._is_current(link):
                    await deliver(peer, frame)
        except (PeerFault, FrameTooLarge) as fault:
            self._refused_until[peer] = time.monotonic() + FAULT_PAUSE_SECONDS
            service.warn("fault", f"Dropped peer {service.label(peer)}, which {fault}.")
            self._end(link)
        except NetworkError:
            # If it is our own daemon that died, going on alone would only make a fork.
            while self._is_current(link) and not await self._node.responds():
                await asyncio.sleep(1)
            self._end(link)

    def _is_current(self, link: Link) -> bool:
        """False once the link has ended, or a newer one to that peer has replaced it."""
        return self.links.get(link.peer) is link

    # Sending

    def post(self, peer: str, frame: bytes) -> None:
        """Queue a control message without waiting. If that fails, the link ends."""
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
        if link is None or not self._is_current(link):
            channel.close()
            raise NetworkError("is gone")
        self.add_to_link(channel)
        return channel

    def add_to_link(self, channel: Channel) -> bool:
        """Returns whether we have a link with its peer. If so, the stream is closed when that ends."""
        if link := self.links.get(channel.peer):
            link.channels = {channel, *(other for other in link.channels if not other.closed)}
        return link is not None

    # Round-trip times, from which the all-reduce chooses how much to keep in flight

    async def _ping(self, link: Link) -> None:
        """This also puts each of us in the other's DHT table."""
        link.pings_left -= 1
        began = time.monotonic()
        if await self._node.ping(link.peer):
            link.round_trips.append(time.monotonic() - began)

    def time_links(self) -> None:
        """Ping the links that still need it. Call this when they are likely to be idle."""
        for link in self.links.values():
            if link.pings_left > 0:
                self._tasks.spawn(self._ping(link))

    def round_trips(self) -> dict[str, float]:
        """In seconds, by peer."""
        return {peer: min(link.round_trips) for peer, link in self.links.items() if link.round_trips}

    # Ending links

    def drop(self, peer: str) -> None:
        if link := self.links.get(peer):
            self._end(link)

    def _end(self, link: Link) -> None:
        for channel in link.channels:
            channel.close()
        if self._is_current(link):
            del self.links[link.peer]
            self._service.tell(self._service.machine.link_down, link.peer)

    def close_refused(self) -> None:
        """End the links and streams that access control would no longer let in."""
        for peer in list(self.links):
            # A link may come up just before the Hello that shows its peer's invitation.
            is_mistaken = self._access.is_invited(peer) != self._service.machine.links.is_invited(peer)
            if is_mistaken or self._access.refusal(peer, member=True):
                self.drop(peer)
        for channel in self._served:
            if self._access.refusal(channel.peer):
                channel.close()

    def close(self) -> None:
        """End all links, and accept no new ones."""
        self._closed = True
        for link in list(self.links.values()):
            self._end(link)
