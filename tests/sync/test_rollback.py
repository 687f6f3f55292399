"""Going back to a round, on real replicas and with no network."""

import asyncio
from contextlib import suppress
from types import SimpleNamespace

from dht.addresses import Key
from peer.protocol.orders import AdminLog
from peer.runtime.admin import rollback
from peer.storage.checkpoints import ROLLBACK, CheckpointStore
from peer.sync.state_sync import StateSyncClient, StateSyncServer, Unavailable, rules_of
from tests.dht.loopback import in_loop
from tests.storage.samples import Stored


def end(inbox, outbox):
    async def send(data):
        outbox.put_nowait(bytes(data))

    return SimpleNamespace(peer="other", send=send, receive=lambda *_, **__: inbox.get())


@in_loop
async def test_a_peer_at_the_target_replays_nothing_from_one_that_has_not_heard(tmp_path):
    ours, spoilt = Stored(tmp_path / "ours").found().train(2), Stored(tmp_path / "spoilt").found().train(4)
    order, owner, target = rollback(tmp_path / "ours", ours.spec, 2, None, print), Key(), ours.head
    assert [each.round for each in CheckpointStore(tmp_path / "ours" / ROLLBACK).checkpoints()] == [2]
    admin_log = AdminLog("a" * 64, owner.id).with_order(order, owner)
    catch_up = StateSyncClient(ours, rules_of(ours), asyncio.to_thread, print, print, lambda: admin_log)
    up, down = asyncio.Queue(), asyncio.Queue()
    donor = asyncio.create_task(StateSyncServer(spoilt, lambda: asyncio.sleep(0)).serve(end(up, down)))
    with suppress(Unavailable):
        await catch_up.fetch(end(down, up), lambda: 4)
    donor.cancel()
    assert ours.head == target
