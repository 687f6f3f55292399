import json
from contextlib import nullcontext
from unittest.mock import AsyncMock

import pytest

from dht import presence
from dht.addresses import Key
from peer.config.spec import from_wire, run_id
from peer.errors import BadInput, Failure, PeerFault
from peer.net.handshake import HELLO, MAX_HELLO_BYTES, MEET, FoundRun, Hello, meet, survey
from peer.protocol.invitations import issue
from peer.protocol.messages import VERSION
from peer.protocol.orders import AdminLog, Order
from tests.dht.loopback import PATIENCE, in_loop, nodes
from tests.protocol.samples import A, B
from tests.storage.samples import wire_spec

RUN = run_id(from_wire(wire_spec()))


async def answer_with(node, hello):
    async def answer(channel):
        await channel.receive(MAX_HELLO_BYTES)
        await channel.send(json.dumps(hello).encode())
        await channel.wait_for_close()

    await node.serve(MEET, answer, PATIENCE)


@pytest.mark.parametrize(
    ("version", "who"), [(VERSION + 1, "this machine"), (VERSION - 1, "the run's peers")]
)
@in_loop
async def test_another_protocol_version_is_told_which_side_must_upgrade(version, who):
    async with nodes(1) as (node,):
        await answer_with(node, {"protocol": version, "run_id": RUN, "spec": {"new": 1}, "a_new_field": []})
        (run,) = (await survey(node.addresses)).runs
    assert run.direct
    with pytest.raises(Failure, match=f"Upgrade diloco-peer on {who}"):
        run.spec()


@in_loop
async def test_a_run_is_found_behind_a_bare_dht_node_and_a_garbled_hello_is_ignored():
    async with nodes(3) as (bare, trainer, garbled):
        for node, hello in [(trainer, {"run_id": RUN, "spec": wire_spec()}), (garbled, {"run_id": 5})]:
            await answer_with(node, hello)
            await node.join(bare.addresses)
            await presence.announce(node, node.peer_id)
        found = await survey(bare.addresses)
    (run,) = found.runs
    assert (found.answered, run.direct, run.addresses) == ({bare.peer_id}, False, list(trainer.addresses))
    assert run.spec() == from_wire(wire_spec())


def test_a_spec_that_is_not_the_runs_is_refused():
    with pytest.raises(Failure, match="not its run's"):
        FoundRun(RUN, Hello(run_id=RUN, spec=wire_spec("fp32"))).spec()


def test_a_visitor_takes_nothing_from_a_banned_peer_or_on_forged_orders():
    owner, honest, vandal = Key(), Key(), Key()
    empty = AdminLog("a" * 64, owner.id)
    forged = empty.with_order(Order(ban=(honest.id,)), vandal).with_order(Order(), vandal)
    run = FoundRun(empty.run_id, Hello())
    run.heard(Hello(total_tokens=9, charter=forged), [f"/ip4/127.0.0.1/tcp/1/p2p/{vandal.id}"])
    address = f"/ip4/127.0.0.1/tcp/1/p2p/{honest.id}"
    run.heard(Hello(total_tokens=1, charter=empty.with_order(Order(ban=(vandal.id,)), owner)), [address])
    assert run.addresses == [address]


def test_a_run_whose_only_answering_peer_is_banned_by_its_invitation_is_refused():
    owner, vandal = Key(), Key()
    invitation = issue(owner, RUN, "vandal", 1)
    admin_log = AdminLog(RUN, owner.id).with_order(Order(ban=(invitation.permit.key,)), owner)
    hello = Hello(run_id=RUN, spec=wire_spec(), shown=invitation.credential_for(vandal.id), charter=admin_log)
    run = FoundRun(RUN, hello)
    run.heard(hello, [f"/ip4/127.0.0.1/tcp/1/p2p/{vandal.id}"])
    with pytest.raises(Failure, match="has banned the peers that answered"):
        run.spec()


@in_loop
async def test_whoever_answers_for_an_invite_run_needs_a_sound_invitation_too():
    owner, host, channel = Key(), Key(), AsyncMock()
    node = AsyncMock(peer_id=Key().id, open=AsyncMock(return_value=nullcontext(channel)))
    for theirs, flaw in [
        (issue(owner, RUN, "late", 1, expires=1), "has expired"),
        (issue(Key(), RUN, "self-made", 1), "no invitation"),
    ]:
        channel.receive.return_value = HELLO.encode(Hello(run_id=RUN, shown=theirs.credential_for(host.id)))
        with pytest.raises(PeerFault, match=flaw):
            await meet(node, host.id, (), Hello(), issue(owner, RUN, "ours", 1))


def test_a_public_runs_visitor_believes_only_those_whom_the_pinned_owner_invited():
    owner, stranger = Key(b"o" * 32), Key(b"x" * 32)
    spec = wire_spec() | {"swarm": {"access": "public"}}
    run = run_id(from_wire(spec))

    def answer(peer, inviter, **more):
        shown = issue(inviter, run, "guest", 1, public=True).credential_for(peer)
        return Hello(run_id=run, spec=spec, shown=shown, **more), [f"/ip4/192.0.2.1/tcp/1/p2p/{peer}"]

    ban = AdminLog(run, stranger.id).with_order(Order(ban=(A,)), stranger)
    answers = [answer(B, stranger, charter=ban, full=True, total_tokens=10**9), answer(A, owner)]
    found = FoundRun(run, answers[0][0], direct=True)
    for each in answers:
        found.heard(*each)
    for vetted in (found.vetted(owner.id, answers[0][1]), found.vetted(None, answers[1][1])):
        assert (vetted.owner, vetted.addresses, vetted.hello.full) == (owner.id, answers[1][1], False)
    impostor = FoundRun(run, Hello(run_id=run, spec=wire_spec()), direct=True)
    with pytest.raises(BadInput, match="no public run of"):
        impostor.vetted(owner.id, ())
