"""One attempt's all-reduce, pipelined chunk by chunk.

Each sender streams every shard of its update, or of its bundle, to that shard's reducer. As soon as a reducer
has a chunk from every sender, it sends the encoded mean to every participant, and it ends with a digest and
the senders' norms. If a reducer dies, nothing here notices: the state machine sees its connection end
(protocol/round.py), and the manager cancels this attempt. It all runs on the network thread, but for
averaging and hashing.

A sender stays at most a window of chunks ahead of the means that come back, which bounds a reducer's memory.
Too small a window leaves a distant link idle. Too large a one overflows a slow link's queue, and each lost
packet stalls every peer that waits for its chunk. So the size follows the link's speed and its round trip,
as they were known before. A window that adapts during the sync, as an upload's does, lets the streams drift
out of step, and was slower.
"""

import asyncio
import hashlib
import struct
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from dht.channel import NetworkError
from peer import faults
from peer.errors import PeerFault
from peer.outer.aggregate import Aggregator
from peer.outer.codecs import Bytes
from peer.outer.encoding import Encoded, Writable, leaf, root
from peer.outer.update import Update
from peer.protocol.commit import Attempt, Plan
from peer.protocol.planning import USUAL_MBPS
from peer.sync.uploads import Chunks, ready_chunk

# The window holds what the link carries in this time.
ROUND_TRIPS, SPARE_SECONDS = 1.5, 0.05
USUAL_ROUND_TRIP_SECONDS = 0.03
SMALLEST = 2
MOST_BUFFERED_CHUNKS = 1024  # by one reducer, over all senders


def limit(senders: int) -> int:
    """A reducer refuses a sender that is further ahead."""
    return MOST_BUFFERED_CHUNKS // max(senders, 4)


def window(chunks_a_second: float, round_trip: float | None, senders: int) -> int:
    """`chunks_a_second` is this reducer's share of what our link carries."""
    seconds = ROUND_TRIPS * (round_trip or USUAL_ROUND_TRIP_SECONDS) + SPARE_SECONDS
    return min(max(round(chunks_a_second * seconds), SMALLEST), limit(senders))


HEADER = struct.Struct(">16scI")  # the attempt's tag, the kind of frame, the chunk
PART, MEAN, END = b"p", b"m", b"e"


def tag_of(parent: str, attempt: Attempt) -> bytes:
    return hashlib.sha256(f"{parent}/{attempt.counter}/{attempt.leader}".encode()).digest()[:16]


@dataclass(frozen=True)
class Frame:
    tag: bytes
    kind: bytes
    chunk: int
    payload: Bytes

    @classmethod
    def decode(cls, data: bytes) -> "Frame":
        if len(data) < HEADER.size:
            raise PeerFault("sent a truncated frame")
        tag, kind, chunk = HEADER.unpack_from(data)
        return cls(tag, kind, chunk, data[HEADER.size :])


@dataclass(frozen=True)
class AllReduceResult:
    encoded: Encoded
    digest: str
    squared_norms: tuple[float, ...]


class AllReduce:
    """`on_done` is called at most once, with the same bytes on every participant that gets that far."""

    def __init__(
        self,
        me: str,
        plan: Plan,
        aggregator: Aggregator,
        update: Update | None,
        send: Callable[[str, bytes, Bytes], Awaitable[None]],
        on_progress: Callable[[], None],
        on_done: Callable[[AllReduceResult], None],
        mbps: float | None = None,
        round_trips: Mapping[str, float] | None = None,
        store: Writable | None = None,
        bundle: Sequence[Chunks] = (),
        on_mean: Callable[[int], None] = lambda chunk: None,
    ) -> None:
        """Each chunk of the mean is written once to `store`, or else to memory, and `on_mean` is then told.

        `bundle` has the updates of our group, in the plan's order, unless we send only our own `update`.
        """
        self.plan, self.tag = plan, tag_of(plan.parent, plan.attempt)
        self._encoding = encoding = aggregator.encoding
        self._me, self._aggregator, self._update, self._bundle = me, aggregator, update, bundle
        self._send, self._on_progress, self._on_done = send, on_progress, on_done
        self._on_mean = on_mean
        self._shards = {shard.reducer: range(shard.start, shard.stop) for shard in plan.shards}
        self._own = self._shards.get(me, range(0))
        updates_a_second = (mbps or USUAL_MBPS) * 1e6 / 8 / (sum(encoding.usual_bytes(len(plan.members))) / 2)
        self._windows = {
            peer: window(updates_a_second * len(shard), (round_trips or {}).get(peer), len(plan.senders))
            for peer, shard in self._shards.items()
        }
        self._norms_format = struct.Struct(f">{len(plan.senders)}d")
        self._mean = store or bytearray(encoding.nbytes)
        self._leaves = [b""] * encoding.chunks
        self._parts: dict[str, deque[Bytes]] = {peer: deque() for peer in plan.senders if peer != me}
        self._means = dict.fromkeys(self._shards, 0)  # how many of each reducer's we hold
        self._verifying: set[str] = set()  # the reducers whose latest chunk another thread is storing
        self._norms: dict[str, tuple[float, ...]] = {}  # of the shards that have ended
        self._wakeups = {peer: asyncio.Event() for peer in plan.participants}

    async def run(self) -> None:
        """Ends when all is sent, which for a slow receiver may be long after `on_done`."""
        async with asyncio.TaskGroup() as group:
            for peer in self.plan.participants:
                group.create_task(self._reduce() if peer == self._me else self._send_to(peer))

    def laggard(self) -> str | None:
        """The peer that has sent the smallest part of what it owes us, if any owes anything."""
        arrived = {}
        for peer in sorted(self.plan.needed_by(self._me)):
            sends = bool(self._own) and peer in self._parts
            have = self._means.get(peer, 0) + (self._means[self._me] + len(self._parts[peer]) if sends else 0)
            owed = len(self._shards.get(peer, ())) + (len(self._own) if sends else 0)
            if have < owed or (peer in self._shards and peer not in self._norms):
                arrived[peer] = have / owed
        return min(arrived, key=arrived.__getitem__, default=None)

    # Receiving

    async def accept(self, peer: str, frame: Frame) -> None:
        """Raises PeerFault for anything but the very frame that this peer owes us next."""
        if frame.kind == PART and peer in self._parts and self._own:
            self._expect(frame, self._own, self._means[self._me] + len(self._parts[peer]))
            if len(self._parts[peer]) >= limit(len(self.plan.senders)):
                raise PeerFault("sent chunks beyond the window")
            self._aggregator.check(self.plan.senders.index(peer), frame.chunk, frame.payload)
            self._parts[peer].append(frame.payload)
            self._wakeups[self._me].set()
        elif frame.kind == MEAN and peer in self._shards:
            self._expect(frame, self._shards[peer], self._means[peer])
            if peer in self._verifying:
                raise PeerFault("sent chunks on two streams at once")
            self._verifying.add(peer)
            digest = await asyncio.to_thread(self._keep_mean, frame)
            self._verifying.remove(peer)
            self._count_mean(peer, frame.chunk, digest)
        elif frame.kind == END and peer in self._shards and peer not in self._norms:
            self._accept_end(peer, frame.payload)
        else:
            raise PeerFault("sent bulk data out of turn")
        self._on_progress()

    def _expect(self, frame: Frame, shard: range, received: int) -> None:
        if frame.chunk != shard.start + received or frame.chunk not in shard:
            raise PeerFault("sent a chunk out of order")

    def _keep_mean(self, frame: Frame) -> bytes:
        if not self._encoding.is_finite(frame.chunk, frame.payload):
            raise PeerFault("sent a mean that is not finite")
        self._encoding.put(self._mean, frame.chunk, frame.payload)
        return leaf(frame.payload)

    def _count_mean(self, reducer: str, chunk: int, digest: bytes) -> None:
        self._leaves[chunk] = digest
        self._means[reducer] += 1
        self._on_mean(chunk)
        self._wakeups[reducer].set()

    def _accept_end(self, reducer: str, payload: Bytes) -> None:
        if self._means[reducer] < len(self._shards[reducer]) or payload[:32] != self._shard_digest(reducer):
            raise PeerFault("sent a shard that fails its digest")
        norms = (
            self._norms_format.unpack(payload[32:]) if len(payload) == 32 + self._norms_format.size else ()
        )
        if not norms or not all(norm >= 0 for norm in norms):
            raise PeerFault("sent impossible norms")
        self._end(reducer, norms)

    def _shard_digest(self, reducer: str) -> bytes:
        return bytes.fromhex(root(self._leaves[chunk] for chunk in self._shards[reducer]))

    def _end(self, reducer: str, norms: tuple[float, ...]) -> None:
        self._norms[reducer] = norms
        if len(self._norms) == len(self._shards) and not faults.reached("all-reduce done"):
            # In plan order, so that all participants reach the same verdict on each sender.
            totals = [0.0] * len(norms)
            for shard in self._shards:
                totals = [total + norm for total, norm in zip(totals, self._norms[shard], strict=True)]
            self._on_done(AllReduceResult(self._mean, root(self._leaves), tuple(totals)))

    # Reducing and sending

    async def _reduce(self) -> None:
        def average(chunk: int, parts: list[Bytes]) -> bytes:
            mean = self._aggregator.mean(chunk, parts)
            self._encoding.put(self._mean, chunk, mean)
            return leaf(mean)

        for chunk in self._own:
            while not all(self._parts.values()):
                await self._wait(self._me)
            parts = [
                await self._own_chunk(chunk) if peer == self._me else self._parts[peer][0]
                for peer in self.plan.senders
            ]
            self._count_mean(self._me, chunk, await asyncio.to_thread(average, chunk, parts))
            for waiting in self._parts.values():
                waiting.popleft()
            if chunk == self._own[-1]:
                self._end(self._me, tuple(self._aggregator.squared_norms))
            for wakeup in self._wakeups.values():
                wakeup.set()
            self._on_progress()

    async def _send_to(self, peer: str) -> None:
        theirs = self._shards.get(peer, range(0)) if self._me in self.plan.senders else range(0)
        parts = means = 0
        with suppress(NetworkError):  # The state machine hears of it when the link ends.
            while parts < len(theirs) or means < len(self._own):
                if means < self._means.get(self._me, 0):
                    mean = self._encoding.piece(self._mean, self._own[means])
                    await self._send_chunk(peer, MEAN, self._own[means], mean)
                    means += 1
                elif parts < len(theirs) and parts - self._means[peer] < self._windows[peer]:
                    await self._send_chunk(peer, PART, theirs[parts], await self._own_chunk(theirs[parts]))
                    parts += 1
                else:
                    await self._wait(peer)
            if self._own:
                ending = self._shard_digest(self._me) + self._norms_format.pack(*self._norms[self._me])
                await self._send(peer, HEADER.pack(self.tag, END, 0), ending)

    async def _send_chunk(self, peer: str, kind: bytes, chunk: int, payload: Bytes) -> None:
        await self._send(peer, HEADER.pack(self.tag, kind, chunk), payload)
        faults.reached("chunk sent", kind)

    async def _own_chunk(self, chunk: int) -> Bytes:
        if not self._bundle:
            assert self._update is not None, "a sender has an update"
            return await ready_chunk(self._update, chunk)
        codec = self._aggregator.bundles[self.plan.senders.index(self._me)]
        return await asyncio.to_thread(
            lambda: codec.encode(
                chunk, [each.chunk(chunk) for each in self._bundle], exact=chunk in self._own
            )
        )

    async def _wait(self, peer: str) -> None:
        self._wakeups[peer].clear()
        await self._wakeups[peer].wait()
