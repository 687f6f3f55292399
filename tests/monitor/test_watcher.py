"""A watcher among real nodes, which give it prepared answers."""

from dataclasses import replace

from peer.config.spec import from_wire, run_id
from peer.monitor import session
from peer.monitor.session import Watcher
from peer.net.handshake import FoundRun, Hello, stream
from peer.net.metrics_gossip import PeerProfile
from peer.net.summary import MAX_REQUEST_BYTES, STATUS_REQUEST, SUMMARY
from peer.protocol.orders import AdminLog, Order
from peer.storage.history import MetricsHistory
from tests.dht.loopback import PATIENCE, in_loop, nodes
from tests.golden import samples
from tests.protocol.samples import digest
from tests.storage.samples import wire_spec
from tests.storage.test_metrics_history import row

SPEC = from_wire(wire_spec())


async def answer(node, history, asked, **changes):
    mark = changes.get("marks", samples.SUMMARY.marks)[-1]
    me = replace(
        samples.SUMMARY.peers[0], peer=node.peer_id, mark=mark, profile=PeerProfile(addresses=node.addresses)
    )

    async def serve(channel):
        while True:
            page = STATUS_REQUEST.decode(await channel.receive(MAX_REQUEST_BYTES)).page
            summary = replace(samples.SUMMARY, peers=(me,), pages=history.index(), **changes)
            asked.append(page)
            await channel.send(SUMMARY.encode(summary) if page is None else history.page(page))

    await node.serve(stream(run_id(SPEC), "status"), serve, PATIENCE)


@in_loop
async def test_a_split_shows_and_only_the_changed_pages_of_the_heavier_side_are_fetched(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(session, "UNLISTED_SECONDS", PATIENCE)
    history, asked = MetricsHistory(tmp_path), []
    history.merge([row(round) for round in range(300)])
    async with nodes(3) as (visitor, light, heavy):
        await answer(light, MetricsHistory(tmp_path), [])
        head = replace(samples.SUMMARY.head, commit=digest("fork"), total_tokens=10**6)
        await answer(
            heavy, history, asked, head=head, marks=(samples.MARK._replace(commit=head.commit[:12]),)
        )
        hello = Hello(known=heavy.addresses, spec=wire_spec())
        run = FoundRun(run_id(SPEC), hello, answers=[(Hello(), light.addresses)])
        watcher = Watcher(visitor, run, light.addresses)

        async def pages_fetched():
            asked.clear()
            assert await watcher.read_history((await watcher.look())[0])
            assert watcher.rows == history.rows
            return [page for page in asked if page is not None]

        await watcher.look()
        seen = watcher.overview()
        assert (seen.source, seen.total_tokens, seen.hashes_agree) == (heavy.peer_id, 10**6, False)
        assert [peer.peer_id for peer in seen.peers if not peer.linked] == [light.peer_id]
        assert await pages_fetched() == [0, 1, 2]
        assert await pages_fetched() == []
        history.merge([row(300)])
        assert await pages_fetched() == [2]
        history.keep_only(100, [row(100).commit])
        assert await pages_fetched() == [0]

        run.admin_log = AdminLog(run.id, orders=((Order(ban=(heavy.peer_id,)), ""),))
        (only,) = await Watcher(visitor, run, light.addresses).look()
        assert only.peers[0].peer == light.peer_id
