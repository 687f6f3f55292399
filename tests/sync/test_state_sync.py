"""Donors and newcomers on real nodes. The state is 6 chunks, and a gradient 9."""

import asyncio
import itertools
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

import numpy as np
import pytest

from dht.addresses import Key
from dht.channel import NetworkError
from peer.errors import PeerFault
from peer.outer.encoding import STATE_CHUNK_VALUES
from peer.outer.optimizer import SharedState
from peer.protocol.commit import Member
from peer.protocol.orders import NO_ADMIN_LOG, AdminLog, Order, RuleChanges
from peer.storage.checkpoints import Snapshot
from peer.storage.notes import Tally
from peer.sync.state_sync import (
    REQUEST,
    ChunksRequest,
    DownloadPace,
    ManifestRequest,
    StateSyncClient,
    StateSyncServer,
    TooSlow,
    Unavailable,
    rules_of,
)
from tests.dht.loopback import PATIENCE, in_loop, nodes
from tests.protocol.samples import CORPUS, A, B
from tests.storage import samples
from tests.storage.samples import Stored, encoded, flip

VALUES = 2 * STATE_CHUNK_VALUES + 100
STATE_BYTES = 8 * VALUES
STREAMS = itertools.count()


class Tampering:
    """A donor's channel, which misbehaves at its nth frame."""

    def __init__(self, channel, at=None, how=None):
        self.receive, self._channel, self._left, self._how = channel.receive, channel, at, how
        self.timeout, self.peer = channel.timeout, channel.peer

    async def send(self, data):
        if self._left is not None:
            self._left -= 1
        if self._left == 0:
            data = await self._how(bytes(data))
        await self._channel.send(data)


async def corrupt(data):
    return data[:-1] + bytes([data[-1] ^ 1])


async def shorten(data):
    return data[:-4]


class Taker:
    def __init__(self, server, client, replica):
        self.replica, self.moves, self.bytes = replica, [], 0
        self._server, self._client, self.admin_log = server, client, NO_ADMIN_LOG
        self._counted = asyncio.Event()
        self.catch_up = StateSyncClient(
            replica,
            rules_of(replica),
            asyncio.to_thread,
            self.moves.append,
            self._count,
            lambda: self.admin_log,
        )

    def _count(self, size):
        self.bytes += size
        self._counted.set()

    def hang_up_after(self, size):
        async def hang_up(_):
            while self.bytes < size:  # Closing any sooner could lose what was sent.
                self._counted.clear()
                await self._counted.wait()
            raise NetworkError("is gone")

        return hang_up

    async def dial(self, donor, **tampering):
        async def serve(channel):
            with suppress(PeerFault):
                await StateSyncServer(donor, lambda: asyncio.to_thread(donor.checkpoint)).serve(
                    Tampering(channel, **tampering)
                )

        protocol = f"/fetch/{next(STREAMS)}"
        await self._server.serve(protocol, serve, PATIENCE)
        return await self._client.open(self._server.peer_id, protocol, PATIENCE)

    async def fetch(self, donor, *, repair=False, **tampering):
        with await self.dial(donor, **tampering) as channel:
            await self.catch_up.fetch(channel, lambda: donor.snapshot.commit.round, repair=repair)


@pytest.fixture
def new(tmp_path_factory):
    return lambda codec="int8", values=VALUES: Stored(tmp_path_factory.mktemp("peer"), codec, values)


@asynccontextmanager
async def network():
    async with nodes(2) as (server, client):
        await client.connect(server.peer_id, server.addresses)
        yield lambda replica: Taker(server, client, replica)


@in_loop
async def test_a_peer_a_little_behind_only_replays(new):
    donor = new().found().train(5)
    async with network() as taking:
        await (taker := taking(new().found().train(2))).fetch(donor)
    assert taker.replica.head == taker.replica.restarted().head == donor.head
    assert (taker.moves, taker.bytes) == ([None] * 3, 3 * donor.encoding.nbytes)


@in_loop
async def test_sparse_means_are_fetched_without_their_padding_and_set_the_pace(new, monkeypatch):
    monkeypatch.setattr(
        samples, "numbers", lambda count, salt: np.float32(np.arange(count) % 50 == salt % 50)
    )
    donor = new("topk").found().train(3)
    async with network() as taking:
        await (taker := taking(new("topk").found())).fetch(donor)
    assert taker.replica.head == taker.replica.restarted().head == donor.head
    assert taker.bytes / 3 == pytest.approx(taker.catch_up.round_bytes, rel=0.01)
    assert taker.bytes < donor.encoding.nbytes / 4


@in_loop
async def test_a_newcomer_or_a_peer_behind_the_log_takes_a_checkpoint_and_then_the_log(new):
    donor = new("fp32").found().train(9)
    async with network() as taking:
        for replica, reason in [(new("fp32"), "join"), (new("fp32").found().train(1), "behind")]:
            await (taker := taking(replica)).fetch(donor)
            assert replica.head == replica.restarted().head == donor.head
            assert (taker.moves, replica.notices) == ([reason, None], [])


@in_loop
async def test_a_download_ends_at_the_head_though_the_run_moves_on_and_prunes_its_checkpoint(new):
    donor = new("fp32").found()

    async def move_on(data):
        donor.train(5)
        donor.store.checkpoints()[-1].path.unlink()
        return data

    async with network() as taking:
        await (taker := taking(new("fp32"))).fetch(donor, at=4, how=move_on)
    assert taker.replica.head == donor.head
    assert taker.moves == ["join", *[None] * 5]


@in_loop
async def test_a_bad_or_missing_last_chunk_never_changes_our_state(new):
    donor = new().found().train(1)
    last_entry_chunk = donor.encoding.codec.size(100)
    async with network() as taking:
        for how, error in [(corrupt, PeerFault), (shorten, PeerFault), (None, NetworkError)]:
            behind = taking(new().found())
            before, hang_up = (
                behind.replica.head,
                behind.hang_up_after(donor.encoding.nbytes - last_entry_chunk),
            )
            with pytest.raises(error):
                await behind.fetch(donor, at=1 + 9, how=how or hang_up)
            assert behind.replica.head == behind.replica.restarted().head == before

            newcomer = taking(new())
            with pytest.raises(error):
                await newcomer.fetch(
                    donor, at=2 + 6, how=how or newcomer.hang_up_after(6 * 32 + STATE_BYTES - 400)
                )
            assert newcomer.replica.snapshot is None
            assert not newcomer.replica.store.ever_used()
            assert behind.moves == newcomer.moves == []
        with pytest.raises(PeerFault, match="fail the state hash"):
            await taking(new()).fetch(donor, at=2, how=corrupt)


@in_loop
async def test_a_second_donor_goes_on_where_the_first_stopped_though_it_has_a_newer_checkpoint(new):
    first, second = new().found().train(3), new().found().train(9)
    async with network() as taking:
        taker = taking(new())
        with pytest.raises(NetworkError):
            await taker.fetch(first, at=2 + 4, how=taker.hang_up_after(6 * 32 + STATE_BYTES // 2))
        assert taker.catch_up.fraction == 0.5
        await taker.fetch(second)
    assert taker.replica.head == second.head
    assert taker.bytes == 2 * 6 * 32 + STATE_BYTES + 9 * second.encoding.nbytes


@in_loop
async def test_a_newcomer_that_vanishes_or_misbehaves_does_the_donor_no_harm(new):
    donor = new().found().train(1)
    head = donor.head
    async with network() as taking:
        taker = taking(new())
        with await taker.dial(donor) as channel:
            await channel.send(REQUEST.encode(ManifestRequest(None, at_head=False)))
            await channel.send(REQUEST.encode(ChunksRequest(0)))
            await channel.receive(2**20)
        for request in (b"junk", REQUEST.encode(ChunksRequest(0)), bytes(2000)):
            with await taker.dial(donor) as channel:
                await channel.send(request)
                with pytest.raises(NetworkError, match="closed"):
                    await channel.receive(2**20)
        await taker.fetch(donor)
    assert taker.replica.head == donor.head == head


@in_loop
async def test_a_losing_head_is_set_aside_and_a_shared_checkpoint_is_not_downloaded(new):
    winner, loser = new().found().train(3), new().found().train(4, tokens=40)
    lost = loser.head
    async with network() as taking:
        await (taker := taking(loser)).fetch(winner)
    assert loser.head == loser.restarted().head == winner.head
    assert (taker.moves, taker.bytes) == (["fork", None], 6 * 32 + 3 * winner.encoding.nbytes)
    (fork,) = loser.store.root.glob("forks/*")
    assert loser.restarted(fork).head == lost


@in_loop
async def test_a_peer_behind_the_whole_lineage_has_forked_only_if_the_run_lacks_its_work(new, monkeypatch):
    monkeypatch.setattr("peer.storage.checkpoints.LINEAGE_ROUNDS", 4)
    donor, behind, forked = (new("fp32", 300).found().train(rounds) for rounds in (16, 2, 2))
    commit, gradient = forked.next_entry()
    forked.apply(replace(commit, plan=replace(commit.plan, members=(Member(B, 100, 10, CORPUS),))), gradient)
    async with network() as taking:
        for replica, reason, forks in [(behind, "behind", 0), (forked, "fork", 1)]:
            await (taker := taking(replica)).fetch(donor)
            assert replica.head == replica.restarted().head == donor.head
            assert (taker.moves[0], len(list(replica.store.root.glob("forks/*")))) == (reason, forks)


@in_loop
async def test_a_wrong_state_is_repaired(new):
    donor, wrong = new().found().train(3), new().found().train(2)
    wrong.snapshot.state.momentum[5] += 1
    wrong.train(1)
    async with network() as taking:
        await (taker := taking(wrong)).fetch(donor, repair=True)
    assert wrong.head == wrong.restarted().head == donor.head
    assert taker.moves == ["repair"]


@in_loop
async def test_what_a_donor_cannot_be_followed_with(new):
    miscounting, poisoning, poisoned = (new().found() for _ in range(3))
    commit, gradient = miscounting.next_entry()
    miscounting.apply(replace(commit, plan=replace(commit.plan, total_tokens=10**9)), gradient)
    infinite = np.full(VALUES, np.inf, np.float32)
    gradient = encoded(poisoning.encoding, infinite)
    poisoning.apply(replace(commit, gradient=poisoning.encoding.digest(gradient)), gradient)
    poisoned.adopt(Snapshot(commit, SharedState(infinite, infinite)))
    cases = [
        (new(), Unavailable, "no checkpoint"),
        (new().found().train(2, tokens=1), Unavailable, "before its branch outweighs"),
        (new(values=300).found(), Unavailable, "other parameters"),
        (new("bf16").found(), PeerFault, "another run"),
        (poisoned, PeerFault, "not finite"),
    ]
    async with network() as taking:
        for donor, error, cause in [
            *cases,
            (miscounting, PeerFault, "miscounts"),
            (poisoning, PeerFault, "not finite"),
        ]:
            ours = new().found().train(0 if donor in (miscounting, poisoning) else 1, tokens=50)
            before, taker = ours.head, taking(ours)
            with await taker.dial(donor) as channel, pytest.raises(error, match=cause):
                await taker.catch_up.fetch(channel, lambda: 100)
            assert (ours.head, taker.moves) == (before, [])


@in_loop
async def test_a_checkpoint_past_the_runs_end_needs_an_order_though_that_may_be_overruled(new):
    donor, owner = new(values=300).found(), Key()
    commit, _ = donor.next_entry()
    late = replace(commit, plan=replace(commit.plan, round=donor.spec.rounds + 1, orders=1))
    donor.adopt(Snapshot(late, donor.snapshot.state))
    empty = AdminLog("a" * 64, owner.id)
    async with network() as taking:
        taker = taking(new(values=300))
        taker.admin_log = empty.with_order(Order(), owner).with_order(Order(), owner)
        with pytest.raises(PeerFault, match="contradicts itself"):
            await taker.fetch(donor)
        taker.admin_log = taker.admin_log.updated_by(
            empty.with_order(Order(RuleChanges(rounds=late.round)), owner)
        )
        await taker.fetch(donor)
    assert taker.replica.head == donor.head


def download(pace, bytes_a_second, seconds_a_round):
    for second in range(1000):
        pace.received(bytes_a_second, second, second // seconds_a_round, round_bytes=10**7)


def test_a_download_that_is_not_gaining_ends_with_the_bandwidth_that_it_needs():
    with pytest.raises(TooSlow) as slow:
        download(DownloadPace(min_seconds=30), 500_000, seconds_a_round=10)
    assert (slow.value.mbps, slow.value.needed_mbps) == pytest.approx((4, 8))


def test_a_newcomer_that_gains_however_slowly_goes_on():
    download(DownloadPace(min_seconds=30), 1_100_000, seconds_a_round=10)
    download(DownloadPace(min_seconds=30), 1, seconds_a_round=10**6)


@in_loop
async def test_a_donor_whose_checkpoint_rotted_falls_back_to_the_one_before(new):
    donor = new().found().train(9)
    flip(donor.store.checkpoints()[0].path, -1000)
    async with network() as taking:
        taker = taking(new())
        with pytest.raises(NetworkError):
            await taker.fetch(donor)
        await taker.fetch(donor)
    assert taker.replica.head == donor.head


@in_loop
async def test_a_newcomer_gets_the_tally_and_the_names_but_no_impossible_tally(new):
    donor = new().found().train(10)
    donor.notes_store.name({A: "Ann"})
    liar = new().found().train(7)
    liar.snapshot.tally = Tally({A: 2**63 - 1000})
    async with network() as taking:
        taker = taking(new())
        with pytest.raises(PeerFault, match="impossible"):
            await taker.fetch(liar.train(1))
        await taker.fetch(donor)
    newcomer = taker.replica.restarted()
    assert (newcomer.snapshot.tally.tokens, newcomer.notes_store.notes.names) == ({A: 1000}, {A: "Ann"})


@pytest.mark.parametrize("damaged", [False, True])
@in_loop
async def test_a_log_entry_resumes_after_a_restart(new, damaged):
    donor, ours = new().found().train(1), new().found()
    kept = donor.encoding.byte_span(2).stop
    async with network() as taking:
        taker = taking(ours)
        with pytest.raises(NetworkError):
            await taker.fetch(donor, at=5, how=taker.hang_up_after(kept))
        taker = taking(ours.restarted())
        if damaged:
            flip(next(ours.store.root.glob("log/*.part")), 2000)
            with pytest.raises(PeerFault, match="digest"):
                await taker.fetch(donor)
            taker.bytes = kept = 0
        await taker.fetch(donor)
    assert (taker.replica.restarted().head, taker.bytes) == (donor.head, donor.encoding.nbytes - kept)
    assert not list(ours.store.root.glob("log/*.part"))
