"""Peers train on while their updates travel, and every step still counts at most once."""

import json
import signal

import pytest

from tests.processes import faults
from tests.processes.lab import LOOPBACK, NEVER, assert_one_history, spec, until
from tests.processes.owner import admin
from tests.processes.test_islands import ended
from tests.processes.test_library import assert_equal_weights
from tests.processes.test_tiers import TOKENS_A_STEP

STEPS, AHEAD, ROUNDS = 8, 3, 4
RUN = {"inner_steps": STEPS, "overlap": True, "rounds": ROUNDS, "grace_seconds": NEVER}
PLANTED = [faults.overlap_by(AHEAD)]


def lines(script, key):
    facts = map(json.loads, script.folder.with_suffix(".jsonl").read_text().splitlines())
    return [each for each in facts if key in each]


def pair(lab, halts=(None, None), planted=(), **options):
    """Each halts in round 2, at that step, until the file `go` exists."""
    first, second = ({"halt": step and [2, step, str(lab.root / "go")], "start_peers": 2} for step in halts)
    a = lab.script("a", "counter", [*PLANTED, *planted], slot=0, host_maddrs=LOOPBACK, **RUN, **first)
    return a, lab.script("b", "counter", PLANTED, slot=1, initial_peers=a.address, **second, **options)


def counted_steps(a, b):
    """By the first peer's account. Each update must hold just the steps that it claims."""
    totals = [0, 0]
    for line in lines(a, "mean"):
        claimed = [line["tokens"].get(peer.id, 0) for peer in (a, b)]
        weight = sum(steps**2 for steps in claimed) / sum(claimed) ** 2
        assert line["mean"] == pytest.approx([-weight * steps for steps in (*claimed, 0)], abs=1e-4)
        totals = [total + steps for total, steps in zip(totals, claimed, strict=True)]
    return totals


def await_halt(lab):
    until((lab.root / "go.reached").exists, "the peer to halt")


def restart(lab, a, b, held, number):
    """The second peer is away while a commit takes in its update."""
    await_halt(lab)
    until(held.with_suffix(".reached").exists, "a commit with the edge peer's update")
    b.signal(number)
    b.wait(-number)
    admin(lab, a, "set", "swarm.min_peers=2")
    a.await_event("notice", kind="order")
    held.touch()
    a.await_event("round", round=2)
    return lab.script("b", "counter", PLANTED, slot=1, client_mode=True)


def test_a_scripts_overlapped_steps_begin_its_next_round_and_it_still_sees_the_shared_weights(lab):
    a, b = pair(lab, client_mode=True)
    assert_equal_weights(a, b)
    assert counted_steps(a, b) == [ROUNDS * STEPS] * 2
    for script in a, b:
        assert [line["step"] for line in lines(script, "step")] == list(range(ROUNDS * STEPS))
        assert lines(script, "round") == [
            {"round": round, "weights": [round * STEPS / 2] * 2 + [0]} for round in range(1, ROUNDS + 1)
        ]
    log = a.folder.with_suffix(".jsonl").read_text()
    assert log[: log.index("mean")].count("step") == STEPS + AHEAD


def test_a_kill_in_an_overlapped_sync_costs_only_the_dead_peers_unsent_steps(lab):
    held = lab.root / "held"
    a, b = pair(lab, (None, STEPS + 2), [faults.pause_at_outer_step(2, held)], client_mode=True)
    again = restart(lab, a, b, held, signal.SIGKILL)
    assert_equal_weights(a, again)
    assert counted_steps(a, b) == [ROUNDS * STEPS] * 2
    assert len(lines(a, "step")) == ROUNDS * STEPS <= len(lines(b, "step")) - 2


def test_a_retry_sends_the_same_update_although_training_has_gone_on(lab):
    run = RUN | {"min_peers": 2, "host_maddrs": LOOPBACK}
    a = lab.script("a", "counter", [*PLANTED, faults.break_attempt(2, STEPS + AHEAD)], slot=0, **run)
    b = lab.script("b", "counter", PLANTED, slot=1, initial_peers=a.address)
    assert_equal_weights(a, b)
    assert a.events("round", round=2)[0]["attempts"] > 1
    assert counted_steps(a, b) == [len(lines(each, "step")) for each in (a, b)] == [ROUNDS * STEPS] * 2


def test_a_peer_that_leaves_in_an_overlapped_sync_keeps_the_steps_that_its_update_lacks(lab):
    held = lab.root / "held"
    a, b = pair(lab, (None, STEPS + 2), [faults.pause_at_outer_step(2, held)], client_mode=True)
    again = restart(lab, a, b, held, signal.SIGTERM)
    assert_equal_weights(a, again)
    assert counted_steps(a, b)[1] == len(lines(b, "step")) == ROUNDS * STEPS
    assert not (b.folder / "update.safetensors").exists()


def test_a_rollback_in_an_overlapped_sync_drops_the_steps_that_were_taken_on_the_void_weights(lab):
    a, b = pair(lab, (STEPS + 2, None))
    await_halt(lab)
    admin(lab, a, "rollback", "--round", 0)
    b.await_event("notice", kind="order")
    (lab.root / "go").touch()
    assert_equal_weights(a, b)
    assert all(each.events("adopt", reason="rollback") for each in (a, b))
    counted_steps(a, b)
    assert lines(a, "round")[-1]["weights"] == [ROUNDS * STEPS / 2] * 2 + [0]


def test_a_trainer_and_an_island_overlap_without_reading_any_text_twice(lab):
    flags = spec(rounds=ROUNDS, outer__overlap="true", swarm__grace_seconds=NEVER, eval__every_rounds=1)
    plain = lab.founder("plain", *flags, "--start-peers=2", sabotage=[faults.overlap_by(2)])
    joining = ["--initial-peers", plain.address, "--start-peers=2", "--shard"]
    island = lab.island("island", 2, *joining, sabotage=lambda rank: [faults.overlap_by(3)] * (rank == 0))
    plain.wait()
    ended(island)
    assert_one_history([plain, island])
    begun = [
        [sum(len(range(*run)) for run in event["dealt"] + event["undealt"]) for event in peer.events("data")]
        for peer in (plain, island)
    ]
    assert begun == [[6, 4, 4, 2], [7, 4, 4, 1]]  # A step reads one unit.
    units = [
        n for peer in (plain, island) for e in peer.events("data") for r in e["dealt"] for n in range(*r)
    ]
    assert len(units) == len(set(units))
    assert {e["tokens"] for peer in (plain, island) for e in peer.events("round")} == {4 * TOKENS_A_STEP}
    ours, theirs = ([event["val_loss"] for event in peer.events("eval")] for peer in (plain, island))
    assert ours == pytest.approx(theirs, rel=1e-5)
    assert len(ours) == ROUNDS + 1
