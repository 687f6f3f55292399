"""A user's script on several ranks is one peer. All of this runs on CPUs, over gloo."""

import json
import signal

import pytest
import torch
from safetensors.torch import load_file

from tests.processes.lab import LOOPBACK, NEVER, assert_one_history

RUN = {"rounds": 3, "host_maddrs": LOOPBACK, "grace_seconds": NEVER, "timeout_seconds": NEVER}


def start(lab, name, wrap, ranks=2, **options):
    return lab.island(name, ranks, json.dumps(RUN | options | {"wrap": wrap}), script="ranked")


def ended(script, *statuses):
    ranks = [script, *script.ranks]
    return [rank.wait(status) for rank, status in zip(ranks, statuses or [0] * len(ranks), strict=True)]


def weights(script, rank=0):
    return load_file(script.folder.with_suffix(f".{rank}"))


def test_ranks_under_ddp_and_fsdp_and_a_plain_script_end_with_the_same_bits(lab):
    plain = lab.script("plain", "ranked", **RUN, min_peers=3)
    scripts = [
        start(lab, wrap, wrap, data=data, initial_peers=plain.address)
        for wrap, data in [("ddp", 100), ("fsdp", 200)]
    ]
    plain.wait()
    for script in scripts:
        ended(script)
        assert [(len(e["members"]), e["tokens"]) for e in script.events("round")] == [(3, 4 * 12)] * 3
        for rank in range(2):
            torch.testing.assert_close(weights(script, rank), weights(plain), rtol=0, atol=0)
    assert_one_history([plain, *scripts])


def test_ranks_take_a_plain_scripts_steps_through_signals_and_restarts_on_other_ranks(lab):
    """With topk most of each update stays behind, so a rank that lost that, or Adam's state, would stray."""
    run = {"codec": "topk", "density": 0.1}
    plain = lab.script("plain", "ranked", **RUN, **run)
    ended(start(lab, "a", "fsdp", mishap=[1, 5, signal.SIGTERM], **run), 143, -signal.SIGTERM)
    ended(start(lab, "a", "ddp", mishap=[1, 7, 0], **run), 1, 3)
    script = start(lab, "a", "fsdp", ranks=3, **run)
    ended(script)
    plain.wait()
    assert not script.events("notice")
    torch.testing.assert_close(weights(script, 2), weights(plain), rtol=0, atol=1e-4)


def test_ranks_that_train_apart_are_refused(lab):
    script = start(lab, "a", "nothing")
    assert all("drifted apart" in output for output in ended(script, 2, 2))


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_an_error_on_one_rank_of_fsdp_ends_all_and_keeps_the_finished_rounds(lab, rank):
    ended(start(lab, "a", "fsdp", mishap=[rank, 6, 0]), *[3 if each == rank else 1 for each in range(2)])
    script = start(lab, "a", "fsdp")
    ended(script)
    assert [event["round"] for event in script.events("round")] == [2, 3]
