"""Real peers in two tiers. Where a fault must cost no timeout, the timeout is longer than any test."""

import signal
from functools import partial

import pytest

from peer.net import discovery
from tests.processes import faults
from tests.processes.lab import NEVER, assert_one_history, spec, struck, together

TOKENS_A_STEP = 4 * 32


def counting_steps(lab, name):
    return [faults.record_batches(lab.root / f"batches-{name}")]


def assert_all_counted_once(lab, peer):
    steps = len(list((lab.root / f"batches-{peer.folder.name}").iterdir()))
    assert sum(event["tokens"] for event in peer.events("round")) == steps * TOKENS_A_STEP
    return steps


def kill_a_core_peer(lab, role, phase, edge_peers=3):
    """Returns the steps that the edge peers took."""
    marker, size = lab.root / "strike", ["--start-peers", 2 + edge_peers]
    flags = spec(
        rounds=10,
        swarm__timeout_seconds=NEVER,
        swarm__grace_seconds=NEVER,
        model__config__num_hidden_layers=3,
    )
    strike = [faults.strike(role, phase, 3, signal.SIGKILL, marker)]
    core = [lab.founder("a", *flags, *size, sabotage=strike)]
    core.append(lab.joiner("b", core[0], *size, sabotage=strike))
    edge = [
        lab.joiner(name, core[0], *size, "--client-mode", sabotage=counting_steps(lab, name))
        for name in "cdefg"[:edge_peers]
    ]
    _, _, survivors = struck(core, marker)
    for peer in (*survivors, *edge):
        peer.wait()
    assert_one_history([*survivors, *edge])
    assert {event["tier"] for peer in edge for event in peer.events("round")} == {"edge"}
    return sum(assert_all_counted_once(lab, peer) for peer in edge)


@pytest.mark.parametrize(("role", "phase"), [("leader", "plan"), ("reducer", "gather")])
def test_a_core_peers_death_loses_no_edge_peers_step_and_counts_none_twice(lab, role, phase):
    assert kill_a_core_peer(lab, role, phase, edge_peers=2) >= 2 * 8 * 4


def test_the_run_outlives_its_whole_core(lab):
    founder = lab.founder("a", *spec(swarm__core_peers=1, swarm__timeout_seconds=NEVER))
    founder.await_event("round")
    others = [lab.joiner("b", founder), lab.joiner("c", founder, "--client-mode")]
    together([founder, *others], after=together([founder, *others])["round"] + 1)
    assert not others[0].events("round", tier="core")
    founder.kill()
    assert together(others, after=founder.round + 1)["tier"] == "core"
    assert_one_history(others)


def test_an_upload_that_misses_its_round_counts_in_the_next_with_the_steps_taken_meanwhile(lab):
    size = ["--start-peers", 3]
    flags = spec(rounds=8, swarm__grace_seconds=0.5)
    founder = lab.founder("a", *flags, *size, sabotage=[faults.slow_steps(0.1)])
    lab.joiner("b", founder, *size, "--client-mode")
    planted = [*counting_steps(lab, "c"), faults.late_upload(4)]
    slow = lab.joiner("c", founder, *size, "--client-mode", sabotage=planted)
    slow.wait()
    assert not slow.events("round", round=4)[0]["tokens"]
    assert_all_counted_once(lab, slow)
    assert {event["attempts"] for event in slow.events("round")} == {1}


def test_steps_that_are_not_sent_yet_outlast_two_commits_in_a_row(lab):
    size = ["--start-peers", 2]
    flags = spec(rounds=8, swarm__grace_seconds=0.5)
    founder = lab.founder("a", *flags, *size, sabotage=[faults.slow_steps(0.3)])
    planted = [*counting_steps(lab, "b"), faults.late_upload(3), faults.fall_behind(4)]
    slow = lab.joiner("b", founder, *size, "--client-mode", sabotage=planted)
    slow.wait()
    assert [bool(slow.events("round", round=round)[0]["tokens"]) for round in (3, 4, 5)] == [
        False,
        True,
        False,
    ]
    assert_all_counted_once(lab, slow)


def limit_peers(count):
    discovery.MAX_MEMBERS = count


def test_a_peer_past_the_limit_is_told_so_at_once(lab):
    founder = lab.founder("a", *spec(), sabotage=[partial(limit_peers, 1)])
    assert "the run is full" in lab.joiner("b", founder).wait(1)
