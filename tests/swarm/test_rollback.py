"""Going back to a round, on real replicas and with no network."""

import asyncio
from contextlib import suppress
from types import SimpleNamespace

from dht.signatures import Key
from peer.protocol.orders import Charter
from peer.storage.archive import ROLLBACK, Archive
from peer.swarm.catchup import CatchUp, Unavailable, rules_of
from peer.swarm.donor import Donor
from peer.trainer.rollback import rollback
from tests.network.loopback import in_loop
from tests.storage.samples import Stored


def end(inbox, outbox):
    async def send(data):
        outbox.put_nowait(bytes(data))

    return SimpleNamespace(send=send, receive=lambda *_, **__: inbox.get())


@in_loop
async def test_a_peer_at_the_target_replays_nothing_from_one_that_has_not_heard(tmp_path):
    ours, spoilt = Stored(tmp_path / "ours").found().train(2), Stored(tmp_path / "spoilt").found().train(4)
    order, owner, target = rollback(tmp_path / "ours", ours.spec, 2, None, print), Key(), ours.head
    assert [each.round for each in Archive(tmp_path / "ours" / ROLLBACK).checkpoints()] == [2]
    charter = Charter("a" * 64, owner.id).with_order(order, owner)
    catch_up = CatchUp(ours, rules_of(ours), asyncio.to_thread, print, print, lambda: charter)
    up, down = asyncio.Queue(), asyncio.Queue()
    donor = asyncio.create_task(Donor(spoilt, lambda: asyncio.sleep(0)).serve(end(up, down)))
    with suppress(Unavailable):
        await catch_up.fetch(end(down, up), lambda: 4)
    donor.cancel()
    assert ours.head == target
