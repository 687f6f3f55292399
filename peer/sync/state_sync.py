"""Brings a peer up to another's head, whether it is new, has fallen behind, or has lost a fork.

The client replays the donor's log if that reaches back to its own head, and otherwise downloads a checkpoint
first. A checkpoint is downloaded beside our own state, and adopted only once it outweighs that. What has
arrived is kept when a donor fails, and the next donor goes on from there. Part of a log entry also outlasts a
restart. The server reads only from disk, so serving never holds up a round.

Both run on the network thread. Reading, hashing and changing the state are handed to other threads.
"""

import asyncio
import operator
from bisect import bisect_right
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, TypeAdapter

from dht.channel import Channel
from peer.config.spec import to_wire
from peer.errors import PeerFault
from peer.outer.codecs import CODECS, Bytes, Floats
from peer.outer.encoding import Encoded, Encoding, leaf, root
from peer.outer.optimizer import TENSORS, SharedState, state_chunks
from peer.protocol.commit import Commit, Head, Rules
from peer.protocol.messages import MAX_MESSAGE_BYTES, WireFormat
from peer.protocol.orders import AdminLog, RollbackTarget
from peer.protocol.planning import check_plan
from peer.protocol.signed_heads import SignedHead, record_of
from peer.storage.checkpoints import (
    COMMIT,
    LINEAGE_ROUNDS,
    MANIFEST,
    Manifest,
    OpenCheckpoint,
    Snapshot,
    first_difference,
    short_id,
)
from peer.storage.files import Damaged
from peer.storage.replica import Replica
from peer.sync.mean_transfer import DownloadQueue, receive_mean
from peer.sync.send_window import SendWindow
from peer.types import Count, Digest

WINDOW_ROUNDS = 8


class TooSlow(Exception):
    def __init__(self, mbps: float, needed_mbps: float) -> None:
        self.mbps, self.needed_mbps = mbps, needed_mbps


class DownloadPace:
    """Each round adds one encoded mean to what we lack. We gain only by downloading faster than that."""

    def __init__(self, min_seconds: float) -> None:
        self._min_seconds = min_seconds
        self.reset()

    def reset(self) -> None:
        self._start: tuple[float, int] | None = None
        self._bytes = 0

    def received(self, size: int, now: float, run_round: int, round_bytes: int) -> None:
        if self._start is None:
            self._start = now, run_round
            return
        self._bytes += size
        seconds, rounds = now - self._start[0], run_round - self._start[1]
        if rounds < WINDOW_ROUNDS or seconds < self._min_seconds:
            return
        have, need = (8e-6 * total / seconds for total in (self._bytes, rounds * round_bytes))
        if have <= need:
            raise TooSlow(have, need)
        self.reset()


MAX_REQUEST_BYTES = 1024
MAX_MANIFEST_BYTES = 4 * 1024 * 1024


@dataclass(frozen=True)
class EntryRequest:
    """Answered by the commit that follows this head, then its mean in chunks that we acknowledge."""

    round: Count
    commit: Digest
    state: Digest
    kind: Literal["entry"] = "entry"
    # The digest of a mean whose download broke off, and how many of its bytes we have.
    partial: Annotated[tuple[Digest, Count] | None, Field(exclude_if=operator.not_)] = None

    def first_chunk(self, commit: Commit, encoding: Encoding) -> int:
        digest, size = self.partial or (None, 0)
        size = size if digest == commit.gradient else 0
        return bisect_right(range(encoding.chunks), size, key=lambda chunk: encoding.byte_span(chunk).stop)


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
REQUEST = WireFormat[Request](TypeAdapter(Annotated[Request, Field(discriminator="kind")]))
NOT_HERE = b""


class StateSyncServer:
    """The donor's side. `checkpoint_head` saves our head, for a peer whose own state is wrong."""

    def __init__(
        self,
        replica: Replica,
        checkpoint_head: Callable[[], Awaitable[None]],
        joins_link: Callable[[Channel], bool] = lambda channel: False,
        is_invited: Callable[[str], bool] = lambda peer: True,
    ) -> None:
        """A stream that `joins_link` may stay open between rounds, since a fresh one starts slowly."""
        self._replica, self._checkpoint_head, self._joins_link = replica, checkpoint_head, joins_link
        self._is_invited, self._queue = is_invited, DownloadQueue()

    async def serve(self, channel: Channel) -> None:
        """Until the other side closes. Trouble with our disk ends this stream, and nothing else."""
        window, may_idle = SendWindow(), False
        with suppress(Damaged, OSError):
            while True:
                request = await _next_request(channel, may_idle=may_idle)
                if isinstance(request, EntryRequest):
                    await self._send_entry(channel, window, request)
                elif isinstance(request, ManifestRequest):
                    await self._send_checkpoint(channel, request)
                else:
                    raise PeerFault("asked for chunks out of turn")
                may_idle = self._joins_link(channel)

    async def _send_entry(self, channel: Channel, window: SendWindow, request: EntryRequest) -> None:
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
        encoding = self._replica.encoding.of(entry[0])
        first = request.first_chunk(entry[0], encoding)
        await self._queue.send_mean(channel, window, encoding, entry[1], first)

    async def _send_checkpoint(self, channel: Channel, request: ManifestRequest) -> None:
        wanted = request.wanted
        if request.at_head and self._is_invited(channel.peer):  # Each one displaces an older checkpoint.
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
        await channel.send(
            MANIFEST.encode(replace(checkpoint.manifest, notes=self._replica.notes_store.notes))
        )
        await channel.send(b"".join(checkpoint.leaves))
        request = await _next_request(channel)
        if not isinstance(request, ChunksRequest):
            raise PeerFault("did not ask for chunks")
        chunks = checkpoint.chunks(request.first)
        while chunk := await asyncio.to_thread(next, chunks, b""):
            await self.send_chunk(channel, chunk)

    async def send_chunk(self, channel: Channel, chunk: Bytes) -> None:
        await channel.send(chunk)


async def _next_request(channel: Channel, *, may_idle: bool = False) -> Request:
    return REQUEST.decode(await channel.receive(MAX_REQUEST_BYTES, may_idle=may_idle))


AdoptReason = Literal["join", "behind", "fork", "repair", "rollback"]


def rules_of(replica: Replica) -> Rules:
    spec = replica.spec
    swarm, inner = spec.swarm, spec.inner
    limits = swarm.min_peers, swarm.grace_seconds, swarm.timeout_seconds, swarm.max_sync_seconds
    encodings = {name: replica.encoding.with_codec(name) for name in CODECS}
    rules = Rules(
        spec.rounds,
        replica.encoding.chunks,
        *limits,
        core_peers=swarm.core_peers,
        update_bytes=replica.encoding.usual_bytes(1)[0],
        public=swarm.access == "public",
        round_steps=inner.steps,
        round_seconds=inner.round_seconds or 0,
        spec_batch_size=inner.batch_size,
        batch_size=inner.batch_size,
        step_tokens=0 if spec.model.parameters else inner.batch_size * spec.data.seq_len,
        max_epochs=spec.data.max_epochs or 0,
        codec_sizes=tuple((name, each.chunks, each.usual_bytes(1)[0]) for name, each in encodings.items()),
    )
    return replace(rules, steps=rules.most_steps)


class Unavailable(Exception):
    """The donor lacks what would take us to its head, through no fault of its own."""


class CheckpointDownload:
    def __init__(self, manifest: Manifest, leaves: list[bytes], values: int) -> None:
        self.manifest, self.leaves = manifest, leaves
        self.tensors = {name: np.empty(values, np.float32) for name in TENSORS}
        self.chunks_done = 0


class StateSyncClient:
    """It changes the replica only through `on_replica_thread`, and calls `on_move` after each change."""

    def __init__(
        self,
        replica: Replica,
        rules: Rules,
        on_replica_thread: Callable[..., Awaitable[Any]],
        on_move: Callable[[AdoptReason | None], None],
        on_bytes: Callable[[int], None],
        admin_log: Callable[[], AdminLog],
        in_background: Callable[[Callable[[], None]], None] = lambda job: None,
    ) -> None:
        """`rules` are the spec's own. `in_background` queues a job for the replica's thread."""
        self._in_background = in_background
        self.adopting: AdoptReason | None = None  # why the state is being replaced just now
        self._replica, self._rules, self._on_replica_thread = replica, rules, on_replica_thread
        self._on_move, self._on_bytes, self._admin_log = on_move, on_bytes, admin_log
        self._chunks = state_chunks(replica.encoding.values)
        # What each round adds to the download. A donor keeps its log for as long as if every mean were dense,
        # so a checkpoint must come at that pace even if means are sparse.
        self.round_bytes = replica.next_encoding.nbytes
        self.forget()

    def forget(self) -> None:
        self.download: CheckpointDownload | None = None
        self._staged: Snapshot | None = None  # a whole checkpoint, on its way to outweighing ours

    @property
    def fraction(self) -> float | None:
        return self.download.chunks_done / len(self._chunks) if self.download else None

    async def fetch(
        self, channel: Channel, donor_round: Callable[[], float], *, repair: bool = False
    ) -> None:
        """Raises NetworkError, PeerFault or Unavailable. Our state is then still that of some commit."""
        if not repair and await self._replay(channel, donor_round):
            return
        ours = self._replica.snapshot.head if self._replica.snapshot else None
        if repair or self._staged is None:
            await self._stage_checkpoint(channel, at_head=repair)
        staged = self._staged
        assert staged is not None
        repaired = ours.commit if repair and ours else None
        while not (self._admin_log().prefers(staged.head, ours) or staged.commit.id == repaired):
            entry = await self._entry(channel, staged)
            if entry is None:
                self._staged = None
                raise Unavailable("its log ends before its branch outweighs ours")
            await self._on_replica_thread(self._replica.advance, staged, *entry)
        await self._adopt_staged(staged, ours, repair=repair)
        await self._replay(channel, donor_round)

    async def fetch_signed(self, channel: Channel, signed: SignedHead | None) -> None:
        """Takes that very head and nothing else, so the donor need not be trusted. Raises as `fetch` does."""
        ours = self._replica.snapshot.head if self._replica.snapshot else None
        if signed is None or not self._admin_log().prefers(signed.head, ours):
            raise Unavailable("it has no signed head that outweighs ours")
        await self._stage_checkpoint(channel, at_head=True, signed=signed)
        assert self._staged is not None
        await self._adopt_staged(self._staged, ours, repair=False)

    async def _adopt_staged(self, staged: Snapshot, ours: Head | None, *, repair: bool) -> None:
        self._staged = None
        if staged.head == ours:
            raise Unavailable("its state is the same as ours")
        reason: AdoptReason = "join"
        if ours:
            # Having reached our commit, the donor's log would have served us if our state were right.
            reason = "repair" if repair or staged.commit.plan.parent == ours.commit else "behind"
            if self._replica.snapshot and not staged.descends_from(self._replica.snapshot):
                reason = "rollback" if self._admin_log().voids(ours) else "fork"
        await self._adopt(staged, reason)

    async def recheck(self) -> None:
        if rebuilt := await self._on_replica_thread(self._replica.rebuild):
            await self._adopt(rebuilt, "repair")

    async def rewind(self, target: RollbackTarget) -> None:
        found = await self._on_replica_thread(self._replica.earlier, target.round, target.commit)
        if found and found.state.hash == target.state:
            await self._adopt(found, "rollback")

    async def _adopt(self, snapshot: Snapshot, reason: AdoptReason) -> None:
        self.adopting = reason
        await self._on_replica_thread(partial(self._replica.adopt, snapshot, ordered=reason == "rollback"))
        self.adopting = None
        self._on_move(reason)

    async def _replay(self, channel: Channel, donor_round: Callable[[], float]) -> bool:
        moved = False
        while (snapshot := self._replica.snapshot) and snapshot.commit.round < donor_round():
            entry = await self._entry(channel, snapshot)
            if entry is None:
                break
            if self._admin_log().voids(entry[0].head("")) and not self._admin_log().voids(snapshot.head):
                break  # The donor has not heard of the rollback.
            await self._on_replica_thread(self._replica.apply, *entry)
            moved = True
            self.forget()
            self._on_move(None)
        return moved

    async def _receive(self, channel: Channel, size: int) -> bytes:
        data = await channel.receive(size)
        if len(data) != size:
            raise PeerFault("sent a chunk of the wrong size")
        self._on_bytes(size)
        return data

    async def _entry(self, channel: Channel, parent: Snapshot) -> tuple[Commit, Encoded] | None:
        head, store = parent.head, self._replica.store
        request = EntryRequest(head.round, head.commit, head.state, partial=store.partial_mean())
        await channel.send(REQUEST.encode(request))
        if (reply := await channel.receive(MAX_MESSAGE_BYTES)) == NOT_HERE:
            return None
        commit = COMMIT.decode(reply)
        check_plan(commit.plan, parent.commit, head.state, self._rules, self._admin_log())
        mean, encoding = store.mean_download(commit.gradient), self._replica.encoding.of(commit)
        first = request.first_chunk(commit, encoding)
        rounds = self._admin_log().amend(self._rules, commit.plan.orders).rounds
        on_chunk = self._replica.hash_early(commit.plan, mean, rounds, self._in_background)
        try:
            size = await receive_mean(
                channel, encoding, mean, commit.gradient, self._on_bytes, first, on_chunk
            )
        except PeerFault:  # The fault may lie in the part that we had.
            store.drop_partial_means()
            raise
        store.drop_partial_means()
        if not (first or commit.plan.merge):
            self.round_bytes = size
        return commit, mean

    async def _stage_checkpoint(
        self, channel: Channel, *, at_head: bool, signed: SignedHead | None = None
    ) -> None:
        self.round_bytes = self._replica.next_encoding.nbytes
        wanted = self.download.manifest.commit.id if self.download else None
        await channel.send(REQUEST.encode(ManifestRequest(wanted, at_head)))
        if (reply := await channel.receive(MAX_MANIFEST_BYTES)) == NOT_HERE:
            raise Unavailable("it has no checkpoint to offer")
        manifest = self._checked(MANIFEST.decode(reply))
        if signed and (signed.head, signed.record) != (
            manifest.commit.head(manifest.state),
            record_of(manifest.tally.tokens, manifest.tally.steps, manifest.lineage),
        ):
            raise PeerFault("sent another checkpoint than the one that was signed")
        await self._on_replica_thread(self._replica.notes_store.take_over, manifest.notes)
        hashes = await self._receive(channel, 32 * len(self._chunks))
        leaves = [hashes[at : at + 32] for at in range(0, len(hashes), 32)]
        if root(leaves) != manifest.state:
            raise PeerFault("sent chunk hashes that fail the state hash")

        # After a short fork, we have the donor's checkpoint ourselves.
        if local := await self._on_replica_thread(self._load_local, manifest):
            self._staged = manifest.snapshot(local)
            await channel.send(REQUEST.encode(ChunksRequest(len(self._chunks))))
            return

        if self.download is None or self.download.leaves != leaves:
            self.download = None  # Frees the old one first.
            self.download = CheckpointDownload(manifest, leaves, self._replica.encoding.values)
        download = self.download
        await channel.send(REQUEST.encode(ChunksRequest(download.chunks_done)))
        for name, span in self._chunks[download.chunks_done :]:
            data = await self._receive(channel, 4 * (span.stop - span.start))
            # Past the parameters come a script's buffers, where a mask may hold -inf.
            parameters = max(self._replica.encoding.parameters - span.start, 0)
            download.tensors[name][span] = await asyncio.to_thread(
                _checked_chunk, data, leaves[download.chunks_done], parameters
            )
            download.chunks_done += 1
        self.download = None
        weights, momentum = download.tensors.values()
        self._staged = manifest.snapshot(SharedState(weights, momentum, leaves))

    def _checked(self, manifest: Manifest) -> Manifest:
        commit = manifest.commit
        if manifest.spec != to_wire(self._replica.spec):
            raise PeerFault("sent a checkpoint of another run")
        if difference := first_difference(self._replica.layout, manifest.layout):
            raise Unavailable(
                f"its model has other parameters than ours ({difference}). "
                "Install its release of transformers"
            )
        if commit.plan.orders > len(admin_log := self._admin_log()):
            raise Unavailable("it follows orders that we have not seen")
        last_round = admin_log.most_rounds(self._rules) + (LINEAGE_ROUNDS if commit.plan.merge else 0)
        if manifest.lineage[-1] != short_id(commit.id) or commit.round > last_round:
            raise PeerFault("sent a manifest that contradicts itself")
        if commit.plan.total_tokens >= 2**62 or not manifest.tally.fits(commit.plan):
            # Later commits could not count on from there.
            raise PeerFault("sent a checkpoint with an impossible number of tokens")
        if commit.round == 0 and commit.plan.parent_state != manifest.state:
            raise PeerFault("sent other initial weights than commit 0 names")
        return manifest

    def _load_local(self, manifest: Manifest) -> SharedState | None:
        for checkpoint in self._replica.store.checkpoints():
            if checkpoint.commit == short_id(manifest.commit.id):
                with suppress(Damaged, OSError):
                    state = checkpoint.load()[1].state
                    return state if state.hash == manifest.state else None
        return None


def _checked_chunk(data: bytes, expected: bytes, parameters: int) -> Floats:
    values = np.frombuffer(data, "<f4")
    if leaf(data) != expected or not np.isfinite(values[:parameters]).all():
        raise PeerFault("sent a chunk that fails its hash, or is not finite")
    return values
