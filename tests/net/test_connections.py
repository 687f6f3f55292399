import asyncio
from types import SimpleNamespace

import pytest

from dht.channel import Channel
from dht.thread import TaskSet
from peer.net import connections
from peer.net.access import AccessControl
from peer.net.connections import ConnectionManager
from peer.protocol.orders import NO_ADMIN_LOG
from tests.dht.loopback import PATIENCE, in_loop, nodes


def manager_on(node, tasks, heard=None):
    """With a stand-in for the service, which puts the links' events and bulk frames in `heard`."""
    service = SimpleNamespace(
        node=node,
        run_id="run",
        tasks=tasks,
        access=AccessControl(None, lambda: NO_ADMIN_LOG),
        machine=SimpleNamespace(link_up="up", link_down="down", is_invited=True),
        tell=lambda event, *_: heard.put_nowait(event),
        on_message=None,
        on_bulk=lambda _peer, frame: heard.put(frame),
    )
    return ConnectionManager(service, PATIENCE)


@in_loop
async def test_a_sync_that_is_aborted_while_it_opens_the_bulk_stream_leaves_the_link_alone():
    heard = asyncio.Queue()
    tasks = TaskSet(heard.put_nowait)
    async with nodes(2) as (a, b):
        ours, theirs = (manager_on(node, tasks, heard) for node in (a, b))
        await theirs.start()
        await a.connect(b.peer_id, b.addresses)
        tasks.spawn(ours.open(b.peer_id))
        assert [await heard.get(), await heard.get()] == ["up", "up"]

        really_open = a.open

        async def open_and_be_aborted(*args):
            channel = await really_open(*args)
            sending.cancel()
            try:
                await asyncio.sleep(0.05)
            except asyncio.CancelledError:
                channel.close()  # as happens to a stream that nobody holds
                raise
            return channel

        a.open = open_and_be_aborted
        await asyncio.wait([sending := asyncio.create_task(ours.send_bulk(b.peer_id, b"aborted"))])
        await ours.send_bulk(b.peer_id, b"retried")
        assert await heard.get() == b"retried"
        await tasks.close()


@in_loop
async def test_a_links_round_trip_is_the_quickest_of_a_few_pings(monkeypatch):
    delays, clock, pinged = [0.4, 0.1, 0.3, 0.2, 0.5, 0.01], [0.0], asyncio.Queue()

    async def ping(_peer):
        clock[0] += delays.pop(0)
        pinged.put_nowait(None)
        return True

    monkeypatch.setattr(connections, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    ours = manager_on(SimpleNamespace(ping=ping), TaskSet(pinged.put_nowait))
    ours.links["far"] = connections.Link(Channel("far", None, None, PATIENCE, None))
    assert ours.round_trips() == {}
    for _ in range(connections.TIMED_PINGS):
        ours.time_links()
        assert await pinged.get() is None
    ours.time_links()
    await asyncio.sleep(0)
    assert ours.round_trips() == {"far": pytest.approx(0.1)}
