"""Serving checkpoints and log entries from disk to peers that are catching up."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from dht.channel import Bytes, Channel
from peer.errors import PeerFault
from peer.protocol.messages import Wire
from peer.storage.archive import OpenCheckpoint
from peer.storage.files import Damaged
from peer.storage.replica import Replica
from peer.storage.snapshot import COMMIT, MANIFEST
from peer.types import Count, Digest

MAX_REQUEST_BYTES = 1024
MAX_MANIFEST_BYTES = 4 * 1024 * 1024


@dataclass(frozen=True)
class EntryRequest:
    """Answered by the commit that follows this head, then its gradient a chunk a frame."""

    round: Count
    commit: Digest
    state: Digest
    kind: Literal["entry"] = "entry"


@dataclass(frozen=True)
class ManifestRequest:
    """Answered by a checkpoint's manifest, then its chunk hashes."""

    wanted: Digest | None  # the commit of a download that is under way
    at_head: bool  # a checkpoint made for the purpose, which needs no replay
    kind: Literal["manifest"] = "manifest"


@dataclass(frozen=True)
class ChunksRequest:
    """Must follow a manifest. Answered by its chunks from `first` on, which may be none."""

    first: Count
    kind: Literal["chunks"] = "chunks"


Request = EntryRequest | ManifestRequest | ChunksRequest
REQUEST = Wire[Request](TypeAdapter(Annotated[Request, Field(discriminator="kind")]))
NOT_HERE = b""


class Donor:
    def __init__(self, replica: Replica, checkpoint_head: Callable[[], Awaitable[None]]) -> None:
        self._replica, self._checkpoint_head = replica, checkpoint_head

    async def serve(self, channel: Channel) -> None:
        """Until the other side closes. Trouble with our disk ends this stream, and nothing else."""
        with suppress(Damaged, OSError):
            while True:
                request = await _next_request(channel)
                if isinstance(request, EntryRequest):
                    await self._send_entry(channel, request)
                elif isinstance(request, ManifestRequest):
                    await self._send_checkpoint(channel, request)
                else:
                    raise PeerFault("asked for chunks out of turn")

    async def _send_entry(self, channel: Channel, request: EntryRequest) -> None:
        entry = None
        with suppress(Damaged):
            entry = await asyncio.to_thread(self._replica.entry_after, request.round)
        if entry is None or (entry[0].plan.parent, entry[0].plan.parent_state) != (
            request.commit,
            request.state,
        ):
            await channel.send(NOT_HERE)
            return
        await channel.send(COMMIT.encode(entry[0]))
        for piece in self._replica.encoding.pieces(entry[1]):
            await channel.send(piece)

    async def _send_checkpoint(self, channel: Channel, request: ManifestRequest) -> None:
        wanted = request.wanted
        if request.at_head:
            await self._checkpoint_head()
            wanted = self._replica.snapshot.commit.id if self._replica.snapshot else None
        checkpoint = await asyncio.to_thread(self._replica.checkpoint_to_offer, wanted)
        if checkpoint is None:
            await channel.send(NOT_HERE)
            return
        try:
            with checkpoint.open_chunks() as opened:
                await self._send_contents(channel, opened)
        except Damaged as damage:
            self._replica.on_damage(checkpoint.path, damage)
            raise

    async def _send_contents(self, channel: Channel, checkpoint: OpenCheckpoint) -> None:
        await channel.send(MANIFEST.encode(replace(checkpoint.manifest, notes=self._replica.notebook.notes)))
        await channel.send(b"".join(checkpoint.leaves))
        request = await _next_request(channel)
        if not isinstance(request, ChunksRequest):
            raise PeerFault("did not ask for chunks")
        for chunk in checkpoint.chunks(request.first):
            await self.send_chunk(channel, chunk)

    async def send_chunk(self, channel: Channel, chunk: Bytes) -> None:
        await channel.send(chunk)
        await asyncio.sleep(0)  # A fast link never blocks, and the round must get its turn.


async def _next_request(channel: Channel) -> Request:
    return REQUEST.decode(await channel.receive(MAX_REQUEST_BYTES))
