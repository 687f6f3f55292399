"""Public runs of real peers, among which some misbehave. As a rule, only the founder is invited."""

import json

import pytest

from dht.addresses import split_invitation
from peer.protocol.machine import NO_INVITED_PEER
from tests.processes import faults
from tests.processes.lab import NEVER, assert_one_history, spec, together, until
from tests.processes.owner import admin, invite

STEPS = 20
ROUND_TOKENS = STEPS * 4 * 32


def public(**keys):
    return spec(**{"swarm__access": "public", "inner__steps": STEPS, "inner__warmup_steps": 20} | keys)


def notices(peer, kind):
    return " ".join(event["message"] for event in peer.events("notice", kind=kind))


def status_of(lab, peer):
    output = lab.command("peer.status", "--initial-peers", peer.address, "--json").wait()
    return json.loads(output[output.index("{") :])


def await_proof(peer):
    peer.lab.hurry()
    peer.await_event("notice", lambda event: "is proven" in event["message"], kind="standing")


# Of ten rounds. One check may err, and a betrayer first earns its standing.
MOST_CREDITED = {"reversed": 1, "random": 2, "zero": 0, "copied": 0, "betrayal": 7}
# With what each is told.
BAD_UPDATES = [
    {"reversed": "would raise the loss", "random": "could not tell", "zero": "changes nothing"},
    {"copied": "nearly the same", "betrayal": "would raise the loss"},
]


@pytest.mark.parametrize("told", BAD_UPDATES, ids=", ".join)
def test_bad_updates_earn_nothing_and_cost_no_retry(lab, told):
    size = ["--start-peers", 2 + len(told)]
    founder = lab.founder("owner", *public(rounds=10, swarm__grace_seconds=1), *size)
    honest = lab.joiner("honest", founder, *size)
    hostile = {each: lab.joiner(each, founder, *size, sabotage=[faults.misbehave(each)]) for each in told}
    founder.wait()
    honest.wait()
    assert_one_history([founder, honest])
    rounds = founder.events("round")
    assert {event["attempts"] for event in rounds} == {1}
    assert {event["tier"] for event in honest.events("round")} == {"edge"}
    assert "is proven" in notices(honest, "standing")
    for conduct, peer in hostile.items():
        credited = [event["round"] for event in rounds if peer.id in event["members"]]
        assert len(credited) <= MOST_CREDITED[conduct], conduct
        assert told[conduct] in notices(peer, "left-out")


def test_false_claims_huge_updates_forged_heads_and_endless_uploads_move_nothing(lab):
    founder = lab.founder("owner", *public(swarm__grace_seconds=0.5, swarm__timeout_seconds=NEVER))
    founder.await_event("round")
    liar, huge, endless = (
        lab.joiner(each, founder, sabotage=[faults.misbehave(each)])
        for each in ("false tokens", "thousandfold", "endless upload")
    )
    forger = lab.joiner("forger", founder, sabotage=[faults.forge_head()])
    lab.hurry()
    liar.await_event("notice", lambda event: "of this peer's" in event["message"], kind="standing")
    until(
        lambda: "far larger" in notices(huge, "standing") or notices(huge, "rejected"),
        "the huge update's limit",
    )
    founder.await_event(
        "round", round=max(each.await_event("adopt")["round"] for each in (endless, forger)) + 4
    )
    rounds = founder.events("round")
    assert {event["attempts"] for event in rounds} == {1}
    assert [event["reason"] for event in founder.events("adopt")] == ["found"]
    assert not any(endless.id in event["members"] for event in rounds)
    assert max(event["tokens"] for event in liar.events("round")) <= 4 * ROUND_TOKENS
    losses = [event["train_loss"] for event in rounds]
    assert losses[-1] < losses[0]


def test_a_core_that_does_not_train_proves_volunteers_and_the_status_shows_it(lab):
    founder = lab.founder("owner", *public(), "--no-train")
    assert founder.address.endswith(f"/owner/{founder.id}")
    pinned = lab.joiner("pinned", founder)
    trusting = lab.joiner("trusting", split_invitation(founder.address)[0], "--client-mode")
    for peer in (pinned, trusting):
        await_proof(peer)
    assert f"trusts the first that it has seen, {founder.id}" in trusting.output
    assert "trusts the first" not in pinned.output
    status = status_of(lab, pinned)
    assert (status["source"], status["private"]) == (founder.id, False)
    assert status["join"].endswith(founder.address)
    assert {each["peer_id"]: each["standing"] for each in status["peers"]} == {
        founder.id: "invited",
        pinned.id: "proven",
        trusting.id: "proven",
    }
    wrong = founder.address.replace(f"/owner/{founder.id}", f"/owner/{pinned.id}")
    assert f"belongs to {founder.id}" in lab.joiner("misled", wrong).wait(2)
    lab.command("peer.export", "--initial-peers", pinned.address, "--out", lab.root / "model").wait()


def test_volunteers_wait_for_an_invited_peer_and_give_it_the_rounds_that_it_missed(lab):
    founder = lab.founder("owner", *public(swarm__grace_seconds=NEVER, swarm__timeout_seconds=6))
    guest = lab.joiner("guest", founder, "--no-train", "--invite", invite(lab, founder, "guest"))
    volunteer = lab.joiner("volunteer", founder)
    guest.await_event("adopt")
    guest.leave()
    together([founder, volunteer], after=guest.round + 2)
    founder.leave()
    until(lambda: status_of(lab, volunteer)["doing"] == NO_INVITED_PEER, "the volunteer to wait")
    out = ["--out", lab.root / "model"]
    assert "no invited peer" in lab.command("peer.export", "--initial-peers", volunteer.address, *out).wait(1)
    volunteer.leave()
    last, volunteer = volunteer.round, lab.peer("volunteer")
    guest = lab.joiner("guest", volunteer, "--no-train")
    assert guest.await_event("adopt", reason="behind")["round"] == last
    assert guest.await_event("round", round=last + 1)["members"] == [volunteer.id]
    assert not (volunteer.folder / "forks").exists()


def test_the_owner_promotes_a_volunteer_and_takes_that_back(lab):
    founder = lab.founder("owner", *public())
    volunteer = lab.joiner("volunteer", founder, "--name", "attic")
    together([founder, volunteer])
    assert volunteer.id in admin(lab, founder, "promote", "attic", status=2)
    admin(lab, founder, "promote", volunteer.id)
    lab.hurry()
    promoted = volunteer.await_event("round", tier="core")["round"]
    admin(lab, founder, "demote", volunteer.id)
    after = volunteer.await_event("round", lambda event: event["round"] > promoted, tier="edge")["round"]
    later = together([founder, volunteer], after=max(after, founder.round) + 8)["round"]
    assert volunteer.await_event("round", round=later)["tier"] == "edge"
