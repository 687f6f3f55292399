"""Users' scripts train together through the library."""

import re
import signal

import pytest
import torch
from safetensors.torch import load_file

from tests.processes.lab import LOOPBACK, NEVER, assert_one_history, together


def weights_of(script):
    script.wait()
    return load_file(script.folder / "final.safetensors")


def assert_equal_weights(first, *others):
    for other in others:
        torch.testing.assert_close(weights_of(other), weights_of(first), rtol=0, atol=0)


def test_two_plain_loops_reach_equal_weights_and_a_late_one_catches_up(lab):
    both = {"rounds": 8, "start_peers": 2, "hold": True}
    first = lab.script("a", "plain_loop", host_maddrs=LOOPBACK, grace_seconds=NEVER, **both)
    second = lab.script("b", "plain_loop", initial_peers=[first.address], **both)
    together([first, second], after=2)
    late = lab.script("c", "plain_loop", initial_peers=[second.address], rounds=8)

    assert_equal_weights(first, second, late)
    assert_one_history([first, second, late])
    assert "1.running_var" in weights_of(late)
    assert late.events("adopt", reason="join")
    assert together([first, second, late], after=7)["tokens"] == 20 * 64
    assert float(re.search(r"accuracy: ([\d.]+)%", late.output)[1]) > 90
    assert f"initial_peers=['{first.address}']" in first.output


def test_two_trainers_reach_equal_weights(lab):
    both = {"rounds": 3, "start_peers": 2}
    first = lab.script("a", "with_trainer", host_maddrs=LOOPBACK, grace_seconds=NEVER, **both)
    second = lab.script("b", "with_trainer", initial_peers=[first.address], **both)
    assert_equal_weights(first, second)
    assert together([first, second], after=2)["total_tokens"] == 3 * 2 * 20 * 8
    assert float(re.search(r"^loss: ([\d.]+)", second.output, re.MULTILINE)[1]) < 2.5  # from 4.2


def test_loops_that_end_in_mid_round_share_their_last_steps_weighed_by_tokens(lab):
    first = lab.script("a", "drift", pace=1, steps=10, host_maddrs=LOOPBACK, min_peers=2, grace_seconds=NEVER)
    assert "--no-train" in lab.joiner("refused", first).wait(2)
    helper = lab.joiner("helper", first, "--no-train")
    helper.await_event("adopt", reason="join")
    second = lab.script("b", "drift", pace=5, steps=10, tokens=3, initial_peers=helper.address)
    assert_equal_weights(first, second)
    assert weights_of(first)["weight"].unique().tolist() == [10 * (1 + 3 * 5) / 4]
    assert [event["tokens"] for event in second.events("round")] == [12, 12, 6]
    helper.await_event("round", round=3)
    assert_one_history([first, second, helper])


def test_a_script_that_never_says_goodbye_still_saves_its_steps(lab):
    lab.script("a", "drift", pace=1, steps=6, dies=True, host_maddrs=LOOPBACK).wait(3)
    assert weights_of(lab.script("a", "drift", pace=1, steps=1))["weight"].unique().tolist() == [7]


@pytest.mark.parametrize(("number", "block"), [(signal.SIGTERM, True), (signal.SIGHUP, False)])
def test_a_terminated_script_saves_its_steps_and_ends_by_that_signal(lab, number, block):
    script = lab.script("a", "terminated", number=number, block=block, host_maddrs=LOOPBACK)
    script.wait(-number)
    assert script.events("stop", reason="interrupted")
    assert weights_of(lab.script("a", "drift", pace=1, steps=1))["weight"].unique().tolist() == [7]
