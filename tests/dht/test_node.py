import asyncio
import os
import random
import signal
import stat
import time
from types import SimpleNamespace

import pytest
from hivemind.dht.node import DHTNode
from hivemind.p2p import P2P, PeerID
from hivemind.proto.dht_pb2 import PingRequest

from dht import presence
from dht.addresses import without_id
from dht.channel import DaemonError, IdentityError, NetworkError
from dht.identity import ensure_identity
from dht.node import MAX_STREAMS_A_PEER, Node
from tests.dht.loopback import LOOPBACK, PATIENCE, dead_address, in_loop, nodes


async def id_from(path):
    async with nodes(1, identity_path=path) as (node,):
        return node.peer_id


async def seen_by(node):
    return {(record.peer, record.group, record.addresses) for record in await presence.look_up(node)}


def records(*announcers):
    return {(node.peer_id, "run", node.addresses) for node in announcers}


@in_loop
async def test_an_identity_is_private_and_lasts(tmp_path):
    path = tmp_path / "new" / "identity.key"
    first = await id_from(path)
    assert first.startswith("12D3Koo")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert list(path.parent.iterdir()) == [path]
    assert await id_from(path) == first != await id_from(tmp_path / "other.key")


@in_loop
async def test_hiveminds_own_rsa_key_keeps_its_id(tmp_path):
    path = tmp_path / "rsa.key"
    P2P.generate_identity(str(path))
    assert await id_from(path) == PeerID.from_identity(path.read_bytes()).to_base58()


@pytest.mark.parametrize("junk", [b"", b"my notes", bytes(68)])
def test_a_file_that_is_no_key_is_refused_and_left_alone(tmp_path, junk):
    (tmp_path / "key").write_bytes(junk)
    for path in (tmp_path / "key", tmp_path):
        with pytest.raises(IdentityError, match="not a libp2p key"):
            ensure_identity(path)
    assert (tmp_path / "key").read_bytes() == junk


@in_loop
async def test_a_truncated_key_is_a_typed_error(tmp_path):
    ensure_identity(path := tmp_path / "key")
    path.write_bytes(path.read_bytes()[:30])
    with pytest.raises((IdentityError, DaemonError)):
        await id_from(path)


@in_loop
async def test_a_port_in_use_is_refused():
    async with nodes(1) as (node,):
        with pytest.raises(DaemonError):
            await Node.start([node.addresses[0].partition("/p2p/")[0]])


@in_loop
async def test_scripts_with_one_seed_get_different_places_in_the_dht():
    places = set()
    for _ in range(2):
        random.seed(42)
        async with nodes(1) as (node,):
            places.add(node.dht.node_id)
    random.seed()
    assert len(places) == 2


@in_loop
async def test_dead_and_frozen_initial_peers_do_not_stop_a_join():
    async with nodes(3) as (joiner, live, frozen):
        with dead_address() as dead:
            assert await joiner.join([]) == await joiner.join([dead, *joiner.addresses]) == set()
            os.kill(pid := frozen._p2p._child.pid, signal.SIGSTOP)
            try:
                os.waitpid(pid, os.WUNTRACED)  # Its other threads go on until one has taken the signal.
                assert await joiner.join([*frozen.addresses, dead, *live.addresses]) == {live.peer_id}
                await presence.announce(joiner, "run")
                assert await seen_by(live) == records(joiner)
            finally:
                os.kill(pid, signal.SIGCONT)


@in_loop
async def test_a_peer_that_is_back_is_reached_by_the_next_dial_and_directly(tmp_path):
    async with nodes(1, identity_path=tmp_path / "key") as (peer,):
        host = without_id(peer.addresses[0])
    async with nodes(1, hosts=()) as (visitor,):
        with dead_address() as dead:
            addresses = [dead, *peer.addresses]
            for _ in range(2):
                with pytest.raises(NetworkError):
                    await visitor.connect(peer.peer_id, addresses)
            async with nodes(1, hosts=[host]):  # Somebody else has the port.
                with pytest.raises(NetworkError):
                    await visitor.connect(peer.peer_id, addresses)
            async with nodes(1, hosts=[host], identity_path=tmp_path / "key"):
                await visitor.connect(peer.peer_id, addresses)
                assert await visitor.ping(peer.peer_id)
                assert [str(each.addrs[0]) for each in await visitor._p2p.list_peers()] == [host]


@in_loop
async def test_a_plain_hivemind_node_serves_as_the_initial_peer():
    plain = await DHTNode.create(
        host_maddrs=LOOPBACK,
        nat_port_map=False,
        check_if_identity_free=False,
        use_relay=False,
        auto_nat=False,
    )
    try:
        initial = list(map(str, await plain.get_visible_maddrs()))
        async with nodes(2) as pair:
            for node in pair:
                assert await node.join(initial) == {plain.peer_id.to_base58()}
                await presence.announce(node, "run")
            assert await seen_by(pair[0]) == await seen_by(pair[1]) == records(*pair)
    finally:
        await plain.shutdown()


@in_loop
async def test_junk_in_or_over_the_presence_key_hides_records_only_until_they_are_renewed():
    async with nodes(2) as (node, other):
        await other.join(node.addresses)
        assert await seen_by(other) == set()
        await presence.announce(node, "run")
        for subkey, junk in enumerate([5, None, b"\xff", "{}", [1], '{"peer": "x", "group": "run"}']):
            await other.dht.store(presence.KEY, junk, time.time() + 100, subkey=str(subkey))
        assert await seen_by(other) == records(node)
        assert await other.dht.store(presence.KEY, "junk", time.time() + presence.LIFETIME_SECONDS)
        assert await seen_by(other) == set()
        await presence.announce(node, "run")
        assert await seen_by(other) == records(node)


@pytest.mark.parametrize("skew", [-60, 60])
@in_loop
async def test_clocks_a_minute_apart_do_not_matter(monkeypatch, skew):
    async with nodes(2) as (node, other):
        answer = node.dht.protocol.rpc_ping

        async def skewed_ping(*args):
            response = await answer(*args)
            response.dht_time += skew
            pings.append(response)
            return response

        pings = []
        name = type(node.dht.protocol)._get_handle_name(None, "rpc_ping")
        await node._p2p.remove_protobuf_handler(name)
        await node._p2p.add_protobuf_handler(name, skewed_ping, PingRequest)
        assert await other.join(node.addresses) == {node.peer_id}
        assert pings
        await presence.announce(other, "run")
        monkeypatch.setattr(presence, "time", SimpleNamespace(time=lambda: time.time() + skew))
        await presence.announce(node, "run")
        assert await seen_by(node) == await seen_by(other) == records(node, other)


@in_loop
async def test_a_peer_that_only_dials_out_is_called_back_over_its_own_connection():
    async def greet(channel):
        await channel.send(channel.peer.encode())
        await channel.wait_for_close()

    async with nodes(1) as (public,), nodes(1, hosts=()) as (hidden,):
        assert hidden.addresses == ()
        await hidden.serve("/greet", greet, PATIENCE)
        await hidden.join(public.addresses)
        with await public.open(hidden.peer_id, "/greet", PATIENCE) as channel:
            assert await channel.receive(100) == public.peer_id.encode()
        with pytest.raises(NetworkError):
            await public.open(hidden.peer_id, "/unknown", PATIENCE)


@in_loop
async def test_one_peer_holds_only_so_many_streams():
    ended = asyncio.Event()

    async def hold(channel):
        await channel.send(b"in")
        await channel.wait_for_close()
        ended.set()

    async with nodes(2) as (server, client):
        await server.serve("/hold", hold, PATIENCE)
        await client.connect(server.peer_id, server.addresses)

        async def enter():
            channel = await client.open(server.peer_id, "/hold", PATIENCE)
            assert await channel.receive(2) == b"in"
            return channel

        held = [await enter() for _ in range(MAX_STREAMS_A_PEER)]
        with pytest.raises(NetworkError):
            await enter()
        held[0].close()
        await ended.wait()
        await enter()


@in_loop
async def test_a_node_knows_when_its_own_daemon_has_died():
    async with nodes(1) as (node,):
        assert await node.responds()
        node._p2p._child.kill()
        assert await node.wait_for_exit() == -signal.SIGKILL
        assert not await node.responds()
