"""Invitations and the owner's orders, between real peers."""

import asyncio
import json
import os
import re
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial

import pytest

from dht.addresses import Key, split_invitation
from dht.channel import NetworkError
from dht.identity import signing_key
from dht.node import Node
from peer.inner import loop as inner
from peer.inner.optimizer import InnerOptimizer
from peer.net.file_transfer import FILE_REQUEST, FileRequest
from peer.net.handshake import Hello, meet, stream
from peer.net.reachability import can_be_dialled
from peer.net.summary import STATUS_REQUEST, StatusRequest
from peer.protocol.invitations import issue, parse
from peer.storage.folder import AccessStore
from peer.sync.state_sync import REQUEST, ManifestRequest
from tests.processes import faults
from tests.processes.lab import LOOPBACK, spec, together, until
from tests.processes.owner import admin, invite

ASKED = {
    "control": b"",
    "fetch": REQUEST.encode(ManifestRequest(None, False)),
    "files": FILE_REQUEST.encode(FileRequest("corpus", 0)),
    "status": STATUS_REQUEST.encode(StatusRequest()),
}


async def try_to_enter(peer, run, invitation, **fields):
    """As a client that ignores a refusal would. Returns the peer's Hello, and the streams that answered."""
    node, answered = await Node.start(), set()
    try:
        shown = invitation and invitation.credential_for(node.peer_id)
        hello = await meet(node, peer.id, [split_invitation(peer.address)[0]], Hello(shown=shown, **fields))
        for purpose, request in ASKED.items():
            with suppress(NetworkError), await node.open(peer.id, stream(run, purpose), 60) as channel:
                if request:
                    await channel.send(request)
                await channel.receive(2**24)
                answered.add(purpose)
        return hello, answered
    finally:
        await node.close()


def test_only_the_invited_get_anything_and_the_owner_may_be_away(lab, tmp_path):
    owner = lab.founder("owner", *spec(swarm__access="invite"))
    run = owner.await_event("adopt")["run_id"]
    ann, bob, cy = (invite(lab, owner, name) for name in ("ann", "bob", "cy"))
    (tmp_path / "ann.txt").write_text(ann + "\r\n", encoding="utf-16")
    a = lab.joiner("a", owner, "--invite", tmp_path / "ann.txt")
    a.await_event("round")
    owner.leave()
    b = lab.joiner("b", a, "--invite", bob)
    together([a, b])
    assert "took it" in admin(lab, owner, "ban", "cy")

    key, good = signing_key(owner.folder / "identity.key"), parse(bob)
    expired = issue(key, run, "late", 1, expires=int(time.time()) - 1)
    for invitation, refusal in [
        (None, "uninvited"),
        (expired, "expired"),
        (replace(expired, permit=replace(expired.permit, expires=None)), "invalid"),
        (parse(cy), "banned"),
        (issue(key, "0" * 64, "lost", 1), "other run"),
        (issue(Key(), run, "self-made", 1), "other run"),
    ]:
        hello, answered = asyncio.run(try_to_enter(a, run, invitation))
        assert (hello.refusal, hello.spec, hello.known, answered) == (refusal, {"name": "tiny"}, (), set())
    assert asyncio.run(try_to_enter(a, run, good))[1] == {"fetch", "files", "status"}, (
        "a visitor is no member"
    )

    at = ["--initial-peers", a.address]
    refused = {
        "takes an invitation": lab.joiner("none", a),
        "has expired": lab.command("peer.export", *at, "--out", tmp_path / "x", "--invite", expired),
        "banned": lab.command("peer.status", *at, "--invite", cy),
        "used up": lab.joiner("second", a, "--invite", bob),
    }
    for why, command in refused.items():
        assert why in command.wait(1)
    assert not (tmp_path / "second" / "checkpoints").exists()
    assert "altered or cut short" in lab.joiner("cut", a, "--invite", bob[:-5]).wait(2)
    lab.command("peer.export", *at, "--out", tmp_path / "model", "--invite", bob).wait()
    status = json.loads(lab.command("peer.status", *at, "--json", "--invite", bob).wait())
    assert {each["peer_id"] for each in status["peers"]} == {a.id, b.id}

    b.leave()
    b = lab.peer("b")  # The folder has the invitation.
    together([a, b], after=a.round)
    assert "is not the key of the run's owner" in admin(lab, a, "ban", b.id, status=2)
    admin(lab, owner, "ban", b.id[-6:])
    assert "banned" in b.wait(1)


def spoil():
    """Climbs the loss, with updates of an ordinary size."""
    faults.around(inner, "learning_rate")(lambda rate, *args: -rate(*args))


def test_ban_and_rollback_restore_every_peer_even_one_that_was_away_with_more_tokens(lab):
    keep = ["--keep-checkpoints", 1000]
    owner = lab.founder("owner", *spec(swarm__timeout_seconds=5), *keep)
    friend, away = lab.joiner("friend", owner, *keep), lab.joiner("away", owner, "--keep-checkpoints", 1)
    good = together([owner, friend, away])
    vandal = lab.joiner("vandal", owner, "--name", "vandal", sabotage=[spoil])
    spoilt = together([owner, friend, away, vandal])
    lab.hurry(to_round=spoilt["round"] + 17)
    away.await_event("round", lambda event: event["round"] > spoilt["round"] + 16)
    # It has pruned the good round by now. The others stop first, so it holds the most tokens.
    for peer in (owner, friend, vandal):
        peer.leave()
    ahead = max(peer.round for peer in (owner, friend, vandal))
    away.await_event("round", lambda event: event["round"] > ahead)
    away.leave()

    assert "Rounds that can still be had: 0 to" in admin(lab, owner, "rollback", "--round", 9999, status=2)
    assert "No peer could be reached" in admin(lab, owner, "set", "swarm.min_peers=3")
    owner, friend = lab.peer("owner"), lab.peer("friend")
    vandal = lab.peer("vandal", "--start-peers", 9)
    for peer in (friend, vandal):
        peer.await_event("notice", kind="order")
    admin(lab, owner, "ban", "vandal")
    assert "banned" in vandal.wait(1)
    admin(lab, owner, "rollback", "--round", good["round"])
    away = lab.peer("away")
    for peer in (owner, friend, away):
        back = peer.await_event("adopt", reason="rollback")
        assert (back["round"], back["state_hash"]) == (good["round"], good["state_hash"])
        assert list((peer.folder / "forks").iterdir()), "the old head is kept"
    ids = sorted(peer.id for peer in (owner, friend, away))
    first = [
        peer.await_event("round", round=good["round"] + 1, members=ids) for peer in (owner, friend, away)
    ]
    assert len({event["state_hash"] for event in first}) == 1
    assert len(AccessStore(away.folder).admin_log(good["run_id"])) == 3


def note_rates(path):
    @faults.around(inner.InnerLoop, "_update")
    def _(update, loop, round, fraction, spent, scale):
        update(loop, round, fraction, spent, scale)
        planned = inner.learning_rate(loop._spec.inner, loop._spec.rounds, round, fraction)
        with path.open("a") as file:
            print(round, loop._optimizer.param_groups[0]["lr"] / planned, file=file)


def test_a_change_takes_effect_at_one_commit_and_can_lengthen_a_finished_run(lab, tmp_path):
    owner = lab.founder("owner", *spec(rounds=3, swarm__min_peers=2), "--no-train")

    def trainers():
        return [lab.joiner(n, owner, sabotage=[partial(note_rates, tmp_path / f"{n}.txt")]) for n in "ab"]

    for peer in trainers():
        peer.wait()
    assert "cannot be changed" in admin(lab, owner, "set", "data.seq_len=3", status=2)
    assert "greater than 0" in admin(lab, owner, "set", "inner.lr_scale=0", status=2)
    admin(lab, owner, "set", "rounds=7", "inner.lr_scale=0.25")
    for peer in trainers():
        peer.wait()
        assert peer.round == 7
        lines = (tmp_path / f"{peer.folder.name}.txt").read_text().splitlines()
        scales = {(int(line.split()[0]), round(float(line.split()[1]), 6)) for line in lines}
        assert scales == {(n, 1 if n <= 3 else 0.25) for n in range(7)}
    until(lambda: owner.round == 7, "the last round")


def test_a_probe_tells_a_listener_from_a_peer_that_only_dials_out(lab):
    peer = lab.founder("p", *spec(), "--no-train")
    run = peer.await_event("adopt")["run_id"]

    async def verdict(*announced):
        node = await Node.start([LOOPBACK], announced)
        try:
            await node.connect(peer.id, [peer.address])
            return await can_be_dialled(node, peer.id, run)
        finally:
            await node.close()

    assert asyncio.run(verdict()) is True
    # Our own peer's port, where another key answers, stands in for a router's closed one.
    assert asyncio.run(verdict(peer.address.partition("/p2p/")[0])) is False


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("".join(f"{n} cubed is {n**3}.\n" for n in range(1000)))
    return tmp_path / "text.txt"


def test_a_run_on_ones_own_text_is_private_and_one_address_still_joins_it(lab, text, tmp_path):
    owner = lab.founder("owner", *spec(), "--data", text, "--share-data", "--name", "olga")
    run, (plain, token) = owner.await_event("adopt")["run_id"], split_invitation(owner.address)
    hello, answered = asyncio.run(try_to_enter(owner, run, None))
    assert (hello.refusal, hello.spec, answered) == ("uninvited", {"name": "tiny"}, set())
    assert f"--initial-peers {owner.address}\n" in until(
        lambda: "join with" in owner.output and owner.output, "it"
    )
    a = lab.joiner("a", owner)
    assert a.address.endswith(f"{a.id}/invite/{token}"), "a member passes on the one that it came with"
    b = lab.joiner("b", a)
    together([owner, a, b])
    b.leave()
    assert token not in (b.folder / "memory.json").read_text()

    for flags, named in [
        (["--dir", a.folder], False),
        (["--initial-peers", a.address, "--contributors"], True),
    ]:
        lab.command("peer.export", *flags, "--out", tmp_path / "model").wait()
        written = (tmp_path / "model" / "README.md").read_text()
        assert ("olga" in written, owner.id in written, token in written) == (named, named, False)

    new = admin(lab, owner, "ban", "address").split()[-1]
    assert new.startswith(f"{plain}/invite/")
    assert new != owner.address
    assert "banned" in a.wait(1)
    assert asyncio.run(try_to_enter(owner, run, parse(token)))[0].refusal == "banned"
    assert asyncio.run(try_to_enter(owner, run, None, protocol=1, run_id=run))[0] == Hello(
        run_id=run, spec={"name": "tiny"}
    )
    assert "Upgrade diloco-peer on their" in owner.await_event("notice", kind="protocol")["message"]
    until(lambda: new in owner.output, "the owner's peer to print the new address")
    together([owner, lab.joiner("a", new)], after=owner.round)


def test_an_order_closes_an_open_run_even_to_a_member_that_was_away(lab, text, tmp_path):
    owner = lab.founder("owner", *spec(swarm__access="open"), "--data", text, "--share-data")
    run = owner.await_event("adopt")["run_id"]
    assert owner.await_event("notice", kind="open")["message"].endswith(f"--dir {owner.folder} close")
    friend, away = lab.joiner("friend", owner), lab.joiner("away", owner)
    together([owner, friend, away])
    away.leave()
    assert asyncio.run(try_to_enter(owner, run, None))[1] >= {"fetch", "files", "status"}

    said = admin(lab, owner, "close")
    assert "took it" in said
    assert "its owner has closed it" in friend.wait(1)
    assert "its owner has closed it" in lab.peer("away").wait(1)
    hello, answered = asyncio.run(try_to_enter(owner, run, None))
    assert (hello.refusal, hello.spec, answered) == ("closed", {"name": "tiny"}, set())
    assert "already" in admin(lab, owner, "close", status=2)

    address = said.split()[-1]
    owner.leave()
    owner = lab.peer("owner", "--share-data")
    assert owner.address == address
    guest = invite(lab, owner, "guest")
    joiners = [
        lab.joiner("friend", address),
        lab.joiner("new", split_invitation(address)[0], "--invite", guest),
    ]
    assert together([owner, *joiners])["run_id"] == run
    assert "/invite/" not in joiners[1].address, "a personal invitation is not passed on"
    lab.command("peer.export", "--dir", friend.folder, "--out", tmp_path / "model").wait()
    assert owner.id not in (tmp_path / "model" / "README.md").read_text()


def print_rates():
    @faults.around(InnerOptimizer, "step")
    def _(step, optimizer, rate):
        os.write(1, f"rate {rate:.5f}\n".encode())
        step(optimizer, rate)


def test_wsd_moves_its_decay_when_the_owner_orders_more_rounds(lab):
    flags = spec(rounds=2, inner__schedule="wsd", inner__warmup_steps=0, inner__lr=0.001, swarm__min_peers=2)
    owner = lab.founder("owner", *flags, "--no-train")
    admin(lab, owner, "set", "rounds=5", "swarm.min_peers=1")
    peer = lab.joiner("peer", owner, sabotage=[print_rates])
    rates = list(map(float, re.findall(r"rate (0\.\d+)", peer.wait())))
    assert rates == pytest.approx([0.001] * 17 + [0.000775, 0.00055, 0.000325], abs=1e-5)
