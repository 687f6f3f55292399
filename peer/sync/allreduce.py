"""One attempt's all-reduce, pipelined chunk by chunk.

Members stream each shard to its reducer. As soon as the reducer has a chunk from every member, it
sends the encoded mean to every participant, and it ends with a digest and the senders' norms. A member
stays at most a window of chunks ahead of the means that come back, which bounds the reducer's memory.

How many chunks a sender runs ahead of the means that come back from one reducer.

Too few leave a distant link idle. Too many overflow a slow link's queue, and each lost packet stalls every
peer that waits for its chunk. The size follows the link's stated speed and its round trip when idle. Both
do worse if measured during the sync: a hiccup would shrink the window, and its own queue would widen it.
"""

import asyncio
import hashlib
import struct
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from dht.channel import NetworkError
from peer.errors import PeerFault
from peer.outer.aggregate import WeightedMean
from peer.outer.codecs import Bytes, Encoding, leaf, root
from peer.protocol.commit import Attempt, Plan
from peer.protocol.planning import USUAL_MBPS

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

Gradient = Callable[[int], Bytes]  # gives one of our chunks, encoded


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
    encoded: Bytes
    digest: str
    squared_norms: tuple[float, ...]


class AllReduce:
    def __init__(
        self,
        me: str,
        plan: Plan,
        encoding: Encoding,
        gradient: Gradient | None,
        send: Callable[[str, bytes, Bytes], Awaitable[None]],
        on_progress: Callable[[], None],
        on_done: Callable[[AllReduceResult], None],
        mbps: float | None = None,
        round_trips: Mapping[str, float] | None = None,
        on_mean: Callable[[int, Bytes], object] = lambda at, mean: None,
    ) -> None:
        """`on_mean` gets each chunk of the average once, with its offset. Those bytes never change."""
        self.plan, self.tag = plan, tag_of(plan.parent, plan.attempt)
        self._me, self._encoding, self._gradient = me, encoding, gradient
        self._send, self._on_progress, self._on_done, self._on_mean = send, on_progress, on_done, on_mean
        self._shards = {shard.reducer: range(shard.start, shard.stop) for shard in plan.shards}
        self._own = self._shards.get(me, range(0))
        gradients_a_second = (mbps or USUAL_MBPS) * 1e6 / 8 / encoding.nbytes
        self._windows = {
            peer: window(gradients_a_second * len(shard), (round_trips or {}).get(peer), len(plan.members))
            for peer, shard in self._shards.items()
        }
        self._norms_format = struct.Struct(f">{len(plan.members)}d")
        self._average = np.empty(encoding.nbytes, np.uint8).data  # Zeroing it would delay the first chunk.
        self._leaves = [b""] * encoding.chunks
        self._parts: dict[str, deque[Bytes]] = {peer: deque() for peer in plan.senders if peer != me}
        self._means = dict.fromkeys(self._shards, 0)  # how many of each reducer's we hold
        self._norms: dict[str, tuple[float, ...]] = {}  # of the shards that have ended
        self._gossip = {peer: asyncio.Event() for peer in plan.participants}

    async def run(self) -> None:
        """Ends when all is sent, which for a slow receiver may be long after `on_done`."""
        async with asyncio.TaskGroup() as group:
            for peer in self.plan.participants:
                group.create_task(self._reduce() if peer == self._me else self._feed(peer))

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

    def accept(self, peer: str, frame: Frame) -> None:
        """Raises PeerFault for anything but the very frame that this peer owes us next."""
        if frame.kind == PART and peer in self._parts and self._own:
            self._accept_part(peer, frame)
        elif frame.kind == MEAN and peer in self._shards:
            self._expect(frame, self._shards[peer], self._means[peer])
            if not self._encoding.is_finite(frame.chunk, frame.payload):
                raise PeerFault("sent a mean that is not finite")
            self._keep_mean(peer, frame.chunk, frame.payload)
        elif frame.kind == END and peer in self._shards and peer not in self._norms:
            self._accept_end(peer, frame.payload)
        else:
            raise PeerFault("sent bulk data out of turn")
        self._on_progress()

    def _expect(self, frame: Frame, shard: range, received: int) -> None:
        span = self._encoding.byte_span(frame.chunk)
        if frame.chunk != shard.start + received or frame.chunk not in shard:
            raise PeerFault("sent a chunk out of order")
        if len(frame.payload) != span.stop - span.start:
            raise PeerFault("sent a chunk of the wrong size")

    def _accept_part(self, peer: str, frame: Frame) -> None:
        waiting = self._parts[peer]
        self._expect(frame, self._own, self._means[self._me] + len(waiting))
        if len(waiting) >= limit(len(self.plan.members)):
            raise PeerFault("sent chunks beyond the window")
        waiting.append(frame.payload)
        self._gossip[self._me].set()

    def _keep_mean(self, reducer: str, chunk: int, mean: Bytes) -> None:
        span = self._encoding.byte_span(chunk)
        self._average[span] = mean
        self._on_mean(span.start, self._average[span])
        self._leaves[chunk] = leaf(mean)
        self._means[reducer] += 1
        self._gossip[reducer].set()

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
        if len(self._norms) == len(self._shards):
            # In plan order, so that all participants reach the same verdict on each sender.
            totals = [0.0] * len(norms)
            for shard in self._shards:
                totals = [total + norm for total, norm in zip(totals, self._norms[shard], strict=True)]
            self._on_done(AllReduceResult(self._average, root(self._leaves), tuple(totals)))

    # Reducing and sending

    async def _reduce(self) -> None:
        mean = WeightedMean(self._encoding, [member.tokens for member in self.plan.members])
        for chunk in self._own:
            while not all(self._parts.values()):
                await self._wait(self._me)
            parts = [
                self._own_part(chunk) if peer == self._me else self._parts[peer].popleft()
                for peer in self.plan.senders
            ]
            self._keep_mean(self._me, chunk, mean.of(chunk, parts))
            if chunk == self._own[-1]:
                self._end(self._me, tuple(mean.squared_norms))
            for news in self._gossip.values():
                news.set()
            self._on_progress()
            await asyncio.sleep(0)

    async def _feed(self, peer: str) -> None:
        theirs = self._shards.get(peer, range(0)) if self._me in self.plan.senders else range(0)
        parts = means = 0
        with suppress(NetworkError):  # The state machine hears of it when the link ends.
            while parts < len(theirs) or means < len(self._own):
                if means < self._means.get(self._me, 0):
                    mean = self._average[self._encoding.byte_span(self._own[means])]
                    await self._send_chunk(peer, MEAN, self._own[means], mean)
                    means += 1
                elif parts < len(theirs) and parts - self._means[peer] < self._windows[peer]:
                    await self._send_chunk(peer, PART, theirs[parts], self._own_part(theirs[parts]))
                    parts += 1
                else:
                    await self._wait(peer)
            if self._own:
                ending = self._shard_digest(self._me) + self._norms_format.pack(*self._norms[self._me])
                await self._send(peer, HEADER.pack(self.tag, END, 0), ending)

    async def _send_chunk(self, peer: str, kind: bytes, chunk: int, payload: Bytes) -> None:
        await self._send(peer, HEADER.pack(self.tag, kind, chunk), payload)

    def _own_part(self, chunk: int) -> Bytes:
        assert self._gradient is not None, "a member has a gradient"
        return self._gradient(chunk)

    async def _wait(self, peer: str) -> None:
        self._gossip[peer].clear()
        await self._gossip[peer].wait()
