"""Orders that change how a live run trains, and a second owner, between real peers."""

import json

import pytest

from peer.runtime.export import in_peer_folder
from tests.processes.lab import LOOPBACK, NEVER, assert_one_history, spec, together
from tests.processes.owner import admin, invite
from tests.processes.test_finetuning import write

STEP_TOKENS = 4 * 32


def test_codec_length_and_batch_change_in_a_live_run_and_its_log_replays(lab):
    flags = spec(swarm__grace_seconds=NEVER, outer__overlap="true")
    owner = lab.founder("owner", *flags, "--keep-checkpoints", 1000)
    peers = [owner, lab.joiner("core", owner), lab.joiner("edge", owner, "--client-mode")]
    first = together(peers)

    def after(*changes):
        """The edge peer's figures of a round that was wholly trained under these."""
        admin(lab, owner, "set", *changes)
        shared = together(peers, after=max(peer.round for peer in peers) + 3)
        return peers[-1].await_event("round", commit=shared["commit"])

    wide = after("outer.codec=fp32", "inner.steps=2")
    narrow = after("outer.codec=int2", "inner.batch_size=7")
    assert (wide["tokens"], narrow["tokens"]) == (2 * STEP_TOKENS, 2 * 7 * 32)
    assert narrow["bytes_sent"] < wide["bytes_sent"] / 4
    timed = after("outer.codec=topk", "inner.round_seconds=0.4")
    assert timed["tokens"] > narrow["tokens"]
    assert "are timed" in admin(lab, owner, "set", "inner.steps=3", status=2)
    assert "Use one of" in admin(lab, owner, "set", "outer.codec=zip", status=2)

    peers[1].kill()
    admin(lab, owner, "set", "outer.codec=int8", "inner.round_seconds=null")
    peers[1] = lab.peer("core")
    peers.append(lab.joiner("new", owner))
    together(peers, after=owner.round + 2)
    for peer in peers:
        peer.leave()
    assert_one_history(peers)
    for event in (first, wide, narrow, timed):
        stored = in_peer_folder(owner.folder, print, event["round"]).export()
        assert stored.history.state_hash == event["state_hash"]


def test_a_finished_run_gets_more_epochs_with_the_same_invitations(lab):
    text = ["--data", write(lab.root / "text.jsonl", texts=40)]
    owner = lab.founder("owner", *spec(data__max_epochs=1, swarm__min_peers=2), *text)
    friend = lab.joiner("friend", owner, "--invite", invite(lab, owner, "friend"), *text)
    for peer in (owner, friend):
        peer.wait()
    ended = owner.events("round")[-1]

    admin(lab, owner, "set", "data.max_epochs=3", "inner.batch_size=8")
    owner = lab.peer("owner", *text, "--share-data")
    asking = ["--initial-peers", owner.address, "--host-maddrs", LOOPBACK, "--json", "--threads=1"]
    assert json.loads(lab.command("peer.check", *asking).wait().splitlines()[-1])["batch_size"] == 8
    friend = lab.peer("friend")  # It has not heard of the order, and its own head is the last.
    for peer in (owner, friend):
        peer.wait()
    assert_one_history([owner, friend])
    last = friend.events("round")[-1]
    assert 3 <= last["epochs"] < 3.6
    assert last["total_tokens"] / ended["total_tokens"] == pytest.approx(last["epochs"] / ended["epochs"])
    assert owner.events("round")[-1]["state_hash"] == last["state_hash"]


def test_a_co_owner_invites_and_rolls_back_far_while_the_founder_is_away(lab):
    flags = spec(swarm__access="invite", inner__steps=1, outer__codec="fp32", eval__prompts="a")
    founder = lab.founder("founder", *flags)
    deputy = lab.joiner("deputy", founder, "--invite", invite(lab, founder, "deputy"))
    together([founder, deputy])
    assert "is not the key of the run's owner" in admin(lab, deputy, "set", "rounds=9", status=2)
    admin(lab, founder, "add-owner", deputy.id)
    deputy.await_event("notice", kind="order")
    founder.leave()
    assert "only the run's founder" in admin(lab, deputy, "add-owner", founder.id, status=2)

    guest = lab.joiner("guest", deputy, "--invite", invite(lab, deputy, "guest"))
    early = together([deputy, guest])
    guest.leave()
    deputy.await_event("round", round=early["round"] + 60)
    back = min(int(path.name.split("-")[1]) for path in (deputy.folder / "checkpoints").glob("round-*"))
    assert back <= early["round"]
    assert "who cannot be banned" in admin(lab, deputy, "ban", founder.id, status=2)
    admin(lab, deputy, "rollback", "--round", back)
    adopted = deputy.await_event("adopt", reason="rollback", round=back)
    deputy.await_event("sample", lambda event: event["time"] >= adopted["time"], round=back)
    peers = [deputy, lab.joiner("founder", deputy), lab.joiner("guest", deputy)]
    together(peers, after=back)
    admin(lab, peers[1], "ban", "deputy")  # which names its invitation
    deputy.await_event("notice", lambda event: "ban" in event["message"], kind="order")
    together(peers, after=deputy.round + 2)
