"""Several ranks are one peer. All of this runs on CPUs, over gloo."""

import math
import shutil
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

from peer.report.metrics import read_metrics
from peer.runtime.checkpointer import LocalStore
from peer.storage.checkpoints import CheckpointStore
from peer.storage.folder import PeerFolder
from tests.model.folders import save_model
from tests.processes import faults
from tests.processes.lab import (
    LOOPBACK,
    NEVER,
    REPOSITORY,
    assert_one_history,
    is_running,
    spec,
    together,
    until,
)
from tests.processes.test_finetuning import tuning, write
from tests.processes.test_merges import train_in_turns

HOST = ["--host-maddrs", LOOPBACK]
EXACT = {"outer__codec": "fp32", "outer__lr": 1, "outer__momentum": 0}


def ended(island, expected=0):
    output = island.wait(expected)
    assert [rank.wait() for rank in island.ranks] == [""] * len(island.ranks)
    return output


def assert_same_progress(island, plain):
    """Both have moved their weights alike since round 0, and measured the same losses on the way."""

    def progress(peer):
        weights = {
            each.round: each.load()[1].state.weights for each in CheckpointStore(peer.folder).checkpoints()
        }
        return weights[0] - weights[peer.round]

    ours, theirs = progress(island), progress(plain)
    print(f"relative difference: {(error := np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)):.1e}")
    assert error < 1e-4
    for kind, field in [
        ("round", "tokens"),
        ("round", "train_loss"),
        ("eval", "val_loss"),
        ("sample", "text"),
    ]:
        ours, theirs = (
            {e["round"]: e[field] for e in read_metrics(peer.folder / "metrics.jsonl") if e["event"] == kind}
            for peer in (island, plain)
        )
        assert ours == (theirs if field == "text" else pytest.approx(theirs, rel=1e-4))


def test_two_islands_and_a_plain_peer_hold_equal_hashes_and_outlive_a_rank(lab):
    flags = spec(inner__steps=2, swarm__grace_seconds=NEVER, swarm__timeout_seconds=NEVER)
    gauge, stalled, listed = lab.root / "gauge", lab.root / "stalled", lab.root / "listed"
    plain = lab.founder("plain", *flags, "--start-peers=3", sabotage=[faults.gauge(gauge)])
    joining = ["--initial-peers", plain.address, "--start-peers=3"]
    copied = lab.island("ddp", 2, *joining, sabotage=lambda rank: [faults.die_at(21, 1, listed)] * rank)
    sharded = lab.island("fsdp", 2, *joining, "--shard", sabotage=lambda _: [faults.stall_sync(22, stalled)])
    together([plain, copied, sharded])
    family = copied.family()
    listed.touch()
    together([plain, sharded], after=20)
    assert "rank 1 of this island has ended" in copied.wait(1)
    assert [len(e["members"]) for e in copied.events("round")] == [3] * 20
    assert LocalStore(PeerFolder(copied.folder)).load().unfinished[0].steps == 1

    family += sharded.family()
    until(stalled.exists, "the sync of round 22")
    sharded.ranks[0].kill()
    assert "rank 1 of this island has ended" in sharded.wait(1)
    together([plain], after=22)
    assert_one_history([plain, copied, sharded])
    assert {e["tokens"] for e in plain.events("round")} == {2 * 4 * 32}
    assert read_metrics(gauge)[-1]["failed_attempts"] == 1  # A death outside a sync costs none.
    until(lambda: not any(map(is_running, family)), "every process of both islands to end")


@pytest.mark.parametrize("optimizer", ["muon", pytest.param("adamw", marks=pytest.mark.slow)])
def test_an_island_takes_a_plain_peers_steps_whatever_its_ranks_and_restarts(lab, optimizer):
    # Five sequences do not divide among the ranks, so one's last pass is empty.
    text = ["--data", write(lab.root / "text.jsonl", texts=200)]
    flags = text + spec(
        rounds=3, inner__batch_size=5, inner__optimizer=optimizer, eval__every_rounds=2, **EXACT
    )
    plain = lab.founder("plain", *flags)

    def leaving_at(round, step):
        return lambda rank: [faults.signal_at(round, step, signal.SIGINT)] * (rank == 0)

    ended(lab.island("a", 2, *HOST, *flags, "--micro-batch-size=2", sabotage=leaving_at(1, 2)))
    ended(lab.island("a", 3, "--shard", sabotage=leaving_at(2, 1)))
    island = lab.island("a", 2, "--shard")
    ended(island)
    plain.wait()
    assert_same_progress(island, plain)


@pytest.mark.parametrize("flags", [["--shard"], pytest.param([], marks=pytest.mark.slow)])
def test_every_rank_of_an_island_keeps_the_remainder(lab, flags):
    """With one step in a round, a rank that lost it would compute another gradient than a plain peer."""
    run = spec(rounds=3, inner__steps=1, outer__codec="topk", outer__density=0.001)
    plain, island = lab.founder("plain", *run), lab.island("island", 2, *HOST, *run, *flags)
    plain.wait()
    ended(island)
    ours, theirs = ([e["train_loss"] for e in peer.events("round")] for peer in (island, plain))
    assert ours == pytest.approx(theirs, rel=1e-4)
    assert ours[-1] < ours[0] - 0.02


def test_a_signal_to_any_rank_makes_the_island_leave_and_rank_0s_death_ends_all(lab):
    island = lab.island("a", 2, *HOST, *spec(swarm__min_peers=2), "--shard")
    until(lambda: (island.folder / "inner.safetensors").exists(), "it to wait for a second peer")
    island.ranks[0].signal(signal.SIGTERM)
    assert "all work saved" in ended(island)
    assert LocalStore(PeerFolder(island.folder)).load().unfinished[0].steps == 4

    island = lab.island("a", 2)
    island.await_event("start")
    island.kill()
    island.ranks[0].wait(1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "lora", "flags"),
    [
        ("llama", "{}", []),
        ("llama", "{}", ["--shard", "--gradient-checkpointing"]),
        ("llama", "null", ["--shard"]),
        ("glm4_moe", "null", ["--gradient-checkpointing"]),
        ("glm4_moe", "null", ["--shard"]),
    ],
)
def test_an_island_tunes_a_pretrained_model_on_chats_as_a_plain_peer_does(lab, family, lora, flags):
    base, data = save_model(lab.root / "base", family), write(lab.root / "data.jsonl", 20, 60)
    run = [*tuning(base, model__lora=lora, rounds=2, eval__prompts="Who?", **EXACT), "--data", data]
    plain, island = lab.founder("plain", *run), lab.island("island", 2, *HOST, *run, *flags)
    plain.wait()
    ended(island)
    assert_same_progress(island, plain)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--shard"]])
def test_ranks_stop_on_one_step_when_a_round_closes_early(lab, flags):
    lab.hurry()
    plain = lab.founder("plain", *spec(inner__steps=40, swarm__grace_seconds=0))
    slow = [faults.slow_steps(0.02)]
    island = lab.island(
        "a", 2, "--initial-peers", plain.address, "--micro-batch-size=1", *flags, sabotage=lambda _: slow
    )
    together([plain, island], after=together([plain, island])["round"] + 10)
    assert any(0 < e["tokens"] < 40 * 4 * 32 for e in island.events("round"))
    assert all(math.isfinite(e["train_loss"] or 0) for e in island.events("round"))
    assert_one_history([plain, island])


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_under_torchrun_no_process_is_left_behind(lab, number):
    if (
        not shutil.which("unshare")
        or subprocess.run(["unshare", "-n", "ip", "link", "set", "lo", "up"]).returncode
    ):
        pytest.skip("needs a network namespace, since torchrun listens on all interfaces")
    folder, log = lab.root / "island", lab.root / "torchrun.log"
    command = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable]
    command += ["-m", "torch.distributed.run", "--nproc-per-node=2", "-m", "peer.run", "--dir", folder]
    with log.open("wb") as output:
        torchrun = psutil.Popen(
            [*command, *HOST, *spec(), "--shard"],
            cwd=REPOSITORY,
            env=psutil.Process().environ() | lab.environment,
            stdout=output,
            stderr=output,
        )
    try:
        until(lambda: "round 3/" in log.read_text() or torchrun.poll(), "three rounds")
        family = torchrun.children(recursive=True)
        second = next(each for each in family if each.environ().get("RANK") == "1")
        (second if number == signal.SIGKILL else torchrun).send_signal(number)
        torchrun.wait(60)
    finally:
        if torchrun.poll() is None:
            torchrun.terminate()
    until(lambda: not any(map(is_running, family)), "every process to end", 10)
    reason = read_metrics(folder / "metrics.jsonl")[-1]["reason"]
    assert reason.startswith("failed: rank 1" if number == signal.SIGKILL else "interrupted"), log.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("shard", [[], ["--shard"]])
def test_an_island_merges_its_lost_branch_and_goes_on_at_the_edge(lab, shard):
    own = train_in_turns(lab, spec(swarm__grace_seconds=NEVER), {"ann": 4, "bo": 9})
    bo = lab.peer("bo", *own["bo"], "--start-peers=2")
    island = lab.island("ann", 2, *own["ann"], *shard, "--client-mode", "--initial-peers", bo.address)
    merge = bo.await_event("round", lambda event: event["merged"])
    assert merge["members"] == [island.id]
    together([bo, island], after=merge["round"] + 2)
    assert {event["tier"] for event in island.events("round")} == {"edge"}
