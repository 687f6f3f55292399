import asyncio
import hashlib
import random
import struct
from collections import defaultdict, deque
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dht.channel import NetworkError
from peer.errors import PeerFault
from peer.net.connections import MAX_FRAME_BYTES
from peer.outer.aggregate import Aggregator
from peer.outer.codecs import CODECS
from peer.outer.encoding import CHUNK_VALUES
from peer.protocol.commit import Attempt, Member, Shard
from peer.sync import allreduce
from peer.sync.allreduce import END, HEADER, MEAN, PART, AllReduce, Frame, tag_of
from tests.dht.loopback import in_loop
from tests.outer.samples import (
    decoded,
    encoding_of,
    sent,
    update_of,
)
from tests.protocol.samples import CORPUS, PEERS, ROOT, A, B, C, D, E, digest
from tests.storage.samples import numbers

VALUES = 5 * CHUNK_VALUES + 300


@pytest.fixture(autouse=True, scope="module")
def no_threads():
    """So that the order of events follows from the seed. Real peers test the threads."""

    async def inline(function, *args):
        await asyncio.sleep(0)
        return function(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(asyncio, "to_thread", inline)
        yield


def plan_of(senders, reducers, edges, watchers=()):
    members = tuple(Member(peer, 1 + 1000 * i * i, 1, CORPUS) for i, peer in enumerate(senders))
    shards = tuple(Shard(peer, *span) for peer, span in zip(reducers, pairwise(edges), strict=True))
    return replace(ROOT.plan, members=members, shards=shards, watchers=watchers)


class Wired:
    """Each pair of peers has a queue each way. Which queue delivers next is random."""

    def __init__(self, plan, codec="fp32", values=VALUES, poisoned=None):
        self.plan, self.encoding = plan, encoding_of(codec, values)
        self.queues, self.results, self.gone = defaultdict(deque), {}, set()
        inputs = {peer: numbers(values, PEERS.index(peer)) for peer in plan.senders}
        if poisoned:
            inputs[poisoned][-1] = np.nan
        self.updates = {peer: update_of(self.encoding, own) for peer, own in inputs.items()}
        self.peers = {peer: self._start(peer) for peer in plan.participants}

    def _start(self, me):
        async def send(peer, *parts):
            if peer in self.gone:
                raise NetworkError("is gone")
            self.queues[me, peer].append(b"".join(parts))

        done = partial(self.results.__setitem__, me)
        aggregator = Aggregator(self.encoding, [member.tokens for member in self.plan.members])
        return AllReduce(me, self.plan, aggregator, self.updates.get(me), send, lambda: None, done)

    async def run(self, seed=0, held=()):
        """Until nothing more can move. Frames from the `held` peers stay on their way."""
        if not hasattr(self, "tasks"):
            self.tasks = [asyncio.create_task(peer.run()) for peer in self.peers.values()]
        chance, idle = random.Random(seed), 0
        while idle < 50:
            await asyncio.sleep(0)
            idle += 1
            for _ in range(chance.randrange(1, 6)):
                if ready := [pair for pair, queue in self.queues.items() if queue and pair[0] not in held]:
                    sender, receiver = chance.choice(ready)
                    data, idle = self.queues[sender, receiver].popleft(), 0
                    assert len(data) <= MAX_FRAME_BYTES
                    await self.peers[receiver].accept(sender, Frame.decode(data))
        if not held:
            await asyncio.gather(*self.tasks)
        return self.results


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("count", range(1, 6))
@in_loop
async def test_all_get_the_same_bytes_of_the_weighted_mean_whatever_the_shards(codec, count):
    senders, watchers = PEERS[:count], PEERS[count:]
    plans = [
        plan_of(senders, senders, [*range(count), 6]),
        plan_of(senders, senders[-1:], [0, 6]),
        plan_of(senders, PEERS[::-1], [0, 2, 3, 4, 5, 6], watchers),
        plan_of(senders, [A], [0, 6], watchers),
    ]
    outcomes = set()
    for seed, plan in enumerate(plans):
        wired = Wired(plan, codec)
        results = await wired.run(seed)
        assert results.keys() == set(plan.participants)
        assert len({result.squared_norms for result in results.values()}) == 1
        outcomes |= {(bytes(result.encoded), result.digest) for result in results.values()}
    ((average, its_digest),) = outcomes
    assert its_digest == wired.encoding.digest(average)
    inputs = np.array([sent(wired.updates[peer]) for peer in senders], np.float64)
    expected = np.average(inputs, axis=0, weights=[member.tokens for member in plan.members])
    if codec == "topk":
        share = np.average(inputs != 0, axis=0, weights=[member.tokens for member in plan.members])
        expected[share > 0] /= np.sqrt(share[share > 0])
    error = {"fp32": 1e-6, "int4": 1 / 14, "topk": 1 / 14, "int2": 0.4}.get(codec, 0.004)
    np.testing.assert_allclose(decoded(wired.encoding, average), expected, rtol=0, atol=error)
    np.testing.assert_allclose(results[A].squared_norms, (inputs**2).sum(axis=1), rtol=1e-5)


@pytest.mark.parametrize("codec", CODECS)
@in_loop
async def test_everybody_learns_whose_update_was_not_finite(codec):
    results = await Wired(plan_of([A, B, C], [A, B], [0, 3, 6], (D,)), codec, poisoned=C).run()
    assert [np.isfinite(result.squared_norms).tolist() for result in results.values()] == [
        [True, True, False]
    ] * 4


@in_loop
async def test_a_sparse_mean_is_sent_without_the_zeros_that_fill_its_slots():
    wired = Wired(plan_of([A, B], [A], [0, 6]), "topk")
    await wired.run(held=[A])
    first = Frame.decode(wired.queues[A, B][0])
    assert (first.kind, first.chunk) == (MEAN, 0)
    assert len(first.payload) < wired.encoding.byte_span(0).stop / 5
    assert len(await wired.run()) == 2


@in_loop
async def test_an_update_with_wrong_indices_is_its_senders_fault_as_it_arrives():
    wired = Wired(plan_of([A, B], [A], [0, 6]), "topk")
    part = bytearray(wired.updates[B].chunk(0))
    part[4] ^= 1
    with pytest.raises(PeerFault, match="indices"):
        await wired.peers[A].accept(B, Frame(b"", PART, 0, part))


@in_loop
async def test_a_second_stream_cannot_overwrite_a_mean_that_is_being_stored():
    reduce = receiver()
    frames = [Frame(b"", MEAN, 4, WHOLE), Frame(b"", MEAN, 4, b"\1" * len(WHOLE))]
    first, second = await asyncio.gather(*(reduce.accept(B, each) for each in frames), return_exceptions=True)
    assert first is None
    assert "two streams" in str(second)


@in_loop
async def test_a_vanished_watcher_holds_nobody_up():
    wired = Wired(plan_of([A, B], [A, B], [0, 3, 6], (C,)))
    wired.gone.add(C)
    assert (await wired.run()).keys() == {A, B}


@in_loop
async def test_a_fast_sender_stays_one_window_ahead_of_a_slow_one_who_is_named(monkeypatch):
    monkeypatch.setattr(allreduce, "MOST_BUFFERED_CHUNKS", 40)
    wired = Wired(plan_of([A, B, C], [A], [0, 25]), "int8", 25 * CHUNK_VALUES)
    assert not await wired.run(held=[C])
    assert len(wired.queues[C, A]) == 10
    assert wired.peers[A].laggard() == C
    with pytest.raises(PeerFault, match="window"):
        await wired.peers[A].accept(B, Frame(b"", PART, 10, bytes(CODECS["int8"].size(CHUNK_VALUES))))
    assert len(await wired.run()) == 3
    assert wired.peers[A].laggard() is None


def test_each_attempt_has_its_own_tag():
    attempts = [Attempt(1, A), Attempt(2, A), Attempt(1, B)]
    assert len({tag_of(digest(parent), attempt) for parent in range(2) for attempt in attempts}) == 6


# A reduces chunks 0 to 3 and B chunks 4 and 5. C only sends, D only watches and E is an outsider.
PLAN = plan_of([A, B, C], [A, B], [0, 4, 6], (D,))
WHOLE, LAST = bytes(4 * CHUNK_VALUES), bytes(4 * 300)
DIGEST = hashlib.sha256(hashlib.sha256(WHOLE).digest() + hashlib.sha256(LAST).digest()).digest()
MEANS = [(B, MEAN, 4, WHOLE), (B, MEAN, 5, LAST)]
ENDING = (B, END, 0, DIGEST + struct.pack(">3d", 1, 1, 1))


def receiver(me=A):
    return AllReduce(
        me, PLAN, Aggregator(encoding_of("fp32", VALUES), [1] * 3), None, None, lambda: None, pytest.fail
    )


OUT_OF_TURN = {
    "unknown kind": [(B, b"x", 0, WHOLE)],
    "part from a watcher": [(D, PART, 0, WHOLE)],
    "part from an outsider": [(E, PART, 0, WHOLE)],
    "part skipped": [(C, PART, 1, WHOLE)],
    "part repeated": [(C, PART, 0, WHOLE)] * 2,
    "part of another shard": [(C, PART, chunk, WHOLE) for chunk in range(5)],
    "part too short": [(C, PART, 0, WHOLE[:-1])],
    "mean from a mere sender": [(C, MEAN, 4, WHOLE)],
    "mean of our own shard": [(B, MEAN, 0, WHOLE)],
    "mean skipped": MEANS[1:],
    "mean repeated": MEANS[:1] * 2,
    "mean past the end": [*MEANS, (B, MEAN, 6, b"")],
    "mean too long": [MEANS[0], (B, MEAN, 5, WHOLE)],
    "mean not finite": [(B, MEAN, 4, WHOLE[:-4] + struct.pack("<f", np.inf))],
    "end from a mere sender": [*MEANS, (C, *ENDING[1:])],
    "end too early": [
        MEANS[0],
        (B, END, 0, hashlib.sha256(hashlib.sha256(WHOLE).digest()).digest() + bytes(24)),
    ],
    "end repeated": [*MEANS, ENDING, ENDING],
    "end with another digest": [*MEANS, (B, END, 0, bytes(32 + 24))],
    "end with too few norms": [*MEANS, (B, END, 0, DIGEST + bytes(16))],
    "end with a negative norm": [*MEANS, (B, END, 0, DIGEST + struct.pack(">3d", 1, -1, 1))],
    "end with a NaN norm": [*MEANS, (B, END, 0, DIGEST + struct.pack(">3d", 1, 1, np.nan))],
}


@pytest.mark.parametrize("case", OUT_OF_TURN)
@in_loop
async def test_a_frame_out_of_turn_is_a_fault(case):
    reduce, (*fine, (culprit, *bad)) = receiver(), OUT_OF_TURN[case]
    for peer, *frame in fine:
        await reduce.accept(peer, Frame(reduce.tag, *frame))
    with pytest.raises(PeerFault):
        await reduce.accept(culprit, Frame(reduce.tag, *bad))


@in_loop
async def test_a_peer_that_reduces_nothing_takes_no_parts():
    with pytest.raises(PeerFault):
        await receiver(C).accept(B, Frame(b"", PART, 0, WHOLE))


headers = st.builds(
    HEADER.pack, st.just(b""), st.sampled_from([PART, MEAN, END]), st.integers(0, 6) | st.just(2**32 - 1)
)
payloads = st.sampled_from([WHOLE, LAST, ENDING[3], b"\xff" * len(WHOLE)]) | st.binary(max_size=60).map(
    DIGEST.__add__
)
frames = st.binary(max_size=40) | st.builds(bytes.__add__, headers, payloads)


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(0, 2), st.lists(st.tuples(st.sampled_from([B, B, C, D, E]), frames), max_size=12))
@in_loop
async def test_any_bytes_are_accepted_or_a_fault(means, arrivals):
    progress = []
    reduce = AllReduce(
        A,
        PLAN,
        Aggregator(encoding_of("fp32", VALUES), [1] * 3),
        None,
        None,
        lambda: progress.append(1),
        pytest.fail,
    )
    for peer, *frame in MEANS[:means]:
        await reduce.accept(peer, Frame(reduce.tag, *frame))
    for peer, data in arrivals:
        progress.clear()
        try:
            await reduce.accept(peer, Frame.decode(data))
        except PeerFault:
            assert not progress, "junk must not keep an attempt alive"
