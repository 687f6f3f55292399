"""Carries an edge peer's update to its core peer, which keeps it on disk until a commit has it.

The edge peer names the update, and the core peer answers with the number of chunks that it has already. So a
broken upload resumes. Each chunk is checked and acknowledged, so that the sender can keep the link's queue
short (send_window.py).

Whether an upload is taken, and whether it counts, is for the state machine to say (protocol/collector.py).
All this runs on the network thread, but for decoding and writing.
"""

import asyncio
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from pydantic import TypeAdapter

from dht.channel import Channel, NetworkError
from peer import faults
from peer.outer.aggregate import squared_norm
from peer.outer.codecs import Bytes, Floats
from peer.outer.encoding import MAX_CHUNK_BYTES, Encoding
from peer.outer.update import Update
from peer.protocol.commit import MAX_EDGE_PEERS, MAX_UNPROVEN, Member
from peer.protocol.machine import StateMachine
from peer.protocol.messages import Session, UpdateInfo, WireFormat
from peer.protocol.standings import Outcome
from peer.storage.files import Spool
from peer.sync.send_window import ACKNOWLEDGED, SendWindow
from peer.sync.spot_checks import SpotChecker
from peer.types import Notice

MAX_REQUEST_BYTES = 1024
MAX_BYTES_IN_MEMORY = 2**29  # of uploads, where the disk has no room for them
YES, NO = b"1", b""


@dataclass(frozen=True)
class UploadRequest:
    update: UpdateInfo
    session: Session  # An update's serial begins again with each start of its peer.


UPLOAD_REQUEST = WireFormat(TypeAdapter(UploadRequest))


class Chunks(Protocol):
    def chunk(self, index: int) -> Bytes: ...


async def ready_chunk(update: Update, index: int) -> Bytes:
    """The training thread may still be encoding it."""
    if not (ready := update.request(index)).done():
        await asyncio.wrap_future(ready)
    return update.chunk(index)


async def upload(
    channel: Channel,
    request: UploadRequest,
    update: Update,
    window: SendWindow,
    on_answer: Callable[[], None],
) -> bool:
    """Returns whether the core peer has no more need of it. Raises NetworkError or PeerFault."""
    await channel.send(UPLOAD_REQUEST.encode(request))
    if (answer := await channel.receive(4)) == NO:
        return False

    async def read(index: int) -> Bytes:
        chunk = await ready_chunk(update, index)
        faults.reached("chunk uploaded", index)
        return chunk

    missing = range(int.from_bytes(answer), update.encoding.chunks)
    await window.send_chunks(channel, missing, read, lambda _: on_answer())
    return await channel.receive(len(YES)) == YES


async def measure(update: Update) -> float:
    """The squared norm of our own update, as a reducer would find it."""
    await ready_chunk(update, update.encoding.chunks - 1)
    chunks = range(update.encoding.buffer_chunks.start)
    return await asyncio.to_thread(lambda: sum(squared_norm(update.decode(chunk)) for chunk in chunks))


class ReceivedUpdate:
    """As much of an upload as has arrived. One stream at a time adds to it, and holds `lock`."""

    def __init__(self, request: UploadRequest, encoding: Encoding, store: Spool) -> None:
        self.request, self.squared_norm = request, 0.0
        self.lock = asyncio.Lock()
        self.channel: Channel | None = None
        self.encoding, self._store, self._ends = encoding, store, [0]

    def __len__(self) -> int:
        return len(self._ends) - 1

    @property
    def bytes_in_memory(self) -> int:
        """At most."""
        return self._ends[-1] if self._store.error else 0

    def append(self, data: bytes) -> None:
        """Raises PeerFault, having changed nothing, for bytes that no encoder gives."""
        _, values = self.encoding.decode_sent(len(self), data)
        if len(self) not in self.encoding.buffer_chunks:
            self.squared_norm += squared_norm(values)
        span = slice(self._ends[-1], self._ends[-1] + len(data))
        self._store[span] = data
        self._ends.append(span.stop)

    def chunk(self, index: int) -> Bytes:
        return self._store[self._ends[index] : self._ends[index + 1]]

    def decode(self, index: int) -> Floats:
        return self.encoding.decode(index, self.chunk(index), update=True)


class UploadServer:
    """The core peer's side. It has the bytes of every upload that the state machine says is held."""

    def __init__(
        self,
        machine: StateMachine,
        tell: Callable[..., Any],
        encoding: Encoding,
        spool: Callable[[], Spool],
        notify: Callable[[Notice], None],
        checker: SpotChecker,
    ) -> None:
        """`tell(event, *args)` gives the machine an event, and returns its answer."""
        self._machine, self._tell, self._spec_encoding, self._spool = machine, tell, encoding, spool
        self._notify, self._checker = notify, checker
        self._arriving: dict[str, ReceivedUpdate] = {}
        self._held: dict[str, ReceivedUpdate] = {}

    @property
    def _encoding(self) -> Encoding:
        """That of every update which the state machine admits just now."""
        round = self._machine.round
        return self._spec_encoding.after(round.parent) if round else self._spec_encoding

    def updates_of(self, members: Sequence[Member], own: Update | None) -> list[Chunks]:
        updates = [self._held[member.peer] if member.via else own for member in members]
        return [update for update in updates if update is not None]

    def prune(self) -> None:
        """Call after each commit. A file is deleted with its last reference."""
        uploads = self._machine.uploads
        self._held = {peer: each for peer, each in self._held.items() if peer in uploads.held}
        self._arriving = {
            peer: each
            for peer, each in self._arriving.items()
            if uploads.lateness(peer, each.request.update) is not None
        }

    async def serve(self, channel: Channel) -> None:
        peer, machine = channel.peer, self._machine
        request = UPLOAD_REQUEST.decode(await channel.receive(MAX_REQUEST_BYTES))
        if not self._tell(machine.admits, peer, request.update):
            await channel.send(NO)
        elif peer in machine.uploads.held:
            await channel.send(self._encoding.chunks.to_bytes(4))
            await channel.send(YES)
        else:
            update = await self._receive(channel, request)
            outcome = await self._check(peer, update)
            if self._arriving.get(peer) is update:
                del self._arriving[peer]
            was_held = peer in machine.uploads.held
            settled = self._tell(machine.received, peer, request.update, update.squared_norm, outcome)
            if peer in machine.uploads.held and not was_held:
                self._held[peer] = update
            await channel.send(YES if settled else NO)
        await channel.wait_for_close()

    async def _check(self, peer: str, update: ReceivedUpdate) -> Outcome:
        if not math.isfinite(update.squared_norm):
            return "non-finite"
        trusted = self._machine.links.is_trusted(peer)
        return await self._checker.check(
            update.request.update, update.encoding, update.decode, trusted=trusted
        )

    async def _receive(self, channel: Channel, request: UploadRequest) -> ReceivedUpdate:
        peer, update = channel.peer, self._arriving.pop(channel.peer, None)
        if update is not None and update.channel:
            update.channel.close()
        if update is None or update.request != request:
            update = ReceivedUpdate(request, self._encoding, self._spool())
        self._arriving[peer], update.channel = update, channel
        unproven = [each for each in self._arriving if not self._machine.links.is_trusted(each)]
        if len(self._arriving) > MAX_EDGE_PEERS or len(unproven) > MAX_UNPROVEN:
            dropped = self._arriving.pop(next(iter(unproven or self._arriving)))
            if dropped.channel:
                dropped.channel.close()
        async with update.lock:
            await channel.send(len(update).to_bytes(4))
            while len(update) < update.encoding.chunks:
                await asyncio.to_thread(update.append, await channel.receive(MAX_CHUNK_BYTES))
                self._machine.receiving(peer)
                if self._arriving.get(peer) is not update:
                    raise NetworkError("was too late with the rest of its update")
                if update.bytes_in_memory:
                    self._require_room()
                await channel.send(ACKNOWLEDGED)
        return update

    def _require_room(self) -> None:
        """Uploads that neither the disk nor our memory can take must go to another core peer."""
        held = (*self._held.values(), *self._arriving.values())
        if sum(each.bytes_in_memory for each in held) > MAX_BYTES_IN_MEMORY:
            self._arriving.clear()
            self._tell(self._machine.out_of_room)
            message = (
                "The disk has no room for other peers' updates, so this peer leaves the core for a while."
            )
            self._notify(Notice("disk", message))
            raise NetworkError("sent more than we have room for")
