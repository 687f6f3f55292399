"""Real peers come and go. Where a fault must cost no timeout, the timeout is longer than any test."""

import os
import resource
import signal
from functools import partial

import psutil
import pytest

from peer.protocol.round import Round
from peer.report.metrics import read_metrics
from peer.runtime.checkpointer import LocalStore
from peer.storage.checkpoints import CheckpointStore, PendingLogEntry
from peer.storage.folder import PeerFolder
from peer.storage.history import MetricsHistory
from tests.processes import faults
from tests.processes.lab import NEVER, assert_one_history, spec, struck, together, until


@pytest.fixture(autouse=True)
def _without_pauses(lab):
    """These faults must meet a run at its full speed."""
    lab.hurry()


@pytest.mark.parametrize(
    ("role", "phase"),
    [*((role, phase) for role in ("leader", "reducer") for phase in faults.PHASES), ("founder", "gather")],
)
def test_survivors_of_a_kill_keep_their_work_and_wait_for_no_timeout(lab, role, phase):
    marker = lab.root / "strike"
    flags = spec(swarm__timeout_seconds=NEVER, swarm__grace_seconds=NEVER, model__config__num_hidden_layers=3)
    peers = lab.swarm(3, flags, lambda _: [faults.strike(role, phase, 3, signal.SIGKILL, marker)])
    _, round, survivors = struck(peers, marker)
    together(survivors, after=round + 1)
    assert_one_history(survivors)
    for peer in survivors:
        assert peer.events("round", round=round)[0]["tokens"] == 4 * 4 * 32


@pytest.mark.parametrize(("role", "phase"), [("leader", "plan"), ("reducer", "scatter")])
def test_a_frozen_peer_is_left_behind_and_rejoins_by_itself(lab, role, phase):
    marker = lab.root / "strike"
    peers = lab.swarm(
        3, spec(swarm__timeout_seconds=3), lambda _: [faults.strike(role, phase, 3, signal.SIGSTOP, marker)]
    )
    victim, round, survivors = struck(peers, marker)
    woken_at = together(survivors, after=round + 40)["round"]  # further than the log reaches back
    victim.signal_group(signal.SIGCONT)
    together(peers, after=woken_at)
    assert_one_history(survivors)
    assert victim.events("adopt")[-1]["reason"] in ("behind", "fork")


def test_a_slow_peer_gives_the_steps_that_it_has_and_a_slower_one_is_told_why_not(lab):
    flags = spec(inner__steps=1000, inner__round_seconds=0.6, swarm__grace_seconds=0.1)
    fast, slow, slowest = lab.swarm(3, flags, lambda i: [faults.slow_steps([0, 0.2, 2.5][i])])
    event = together([fast, slow], after=3)
    assert 0 < slow.events("round", round=event["round"])[0]["tokens"] < event["tokens"] < 1000 * 4 * 32
    assert "had not finished one step" in slowest.await_event("notice", kind="left-out")["message"]
    assert_one_history([fast, slow, slowest])


def test_a_newcomer_whose_download_lasts_rounds_outlives_its_donor(lab):
    marker = lab.root / "donor"
    flags = spec(
        model__config__hidden_size=256, model__config__intermediate_size=256, swarm__grace_seconds=0.5
    )
    donors = lab.swarm(3, flags, lambda _: [faults.slow_donor(3, marker)])
    together(donors, after=8)
    marker.with_suffix(".armed").touch()
    newcomer = lab.joiner("new", donors[0], sabotage=[faults.record_batches(lab.root / "batches")])
    killed = int(until(lambda: marker.exists() and marker.read_text(), "the donor's death"))
    joined = newcomer.await_event("adopt", reason="join")
    survivors = [peer for peer in donors if peer.pid != killed]
    first = together([*survivors, newcomer], after=joined["round"])
    assert first["round"] >= joined["round"] + 3
    assert len(marker.with_suffix(".chunks").read_text()) <= 2 * 10 + 2, "it started over"
    assert_one_history([*survivors, newcomer])
    # It takes up the learning rate where the run is.
    assert min(int(path.stem.split("-")[0]) for path in (lab.root / "batches").iterdir()) >= joined["round"]


def test_a_newcomer_leaves_a_donor_that_the_run_outpaces_for_another(lab):
    marker = lab.root / "donor"
    flags = spec(swarm__timeout_seconds=4, swarm__grace_seconds=0.1)
    # On a fast machine the log would be pruned, which ends the download before it can be judged too slow.
    keeping, planted = ["--keep-checkpoints", 1000, "--start-peers", 2], [faults.outpaced_donor(marker)]
    donors = [lab.founder("p0", *flags, *keeping, sabotage=planted)]
    donors.append(lab.joiner("p1", donors[0], *keeping, sabotage=planted))
    together(donors)
    marker.with_suffix(".armed").touch()
    newcomer = lab.joiner("new", donors[0])
    together([*donors, newcomer])
    assert "slower than the run moves" in newcomer.output


def test_both_sides_of_a_partition_go_on_and_then_hold_the_heavier_branch(lab):
    switch = lab.root / "partition"
    peers = lab.swarm(
        4,
        spec(swarm__timeout_seconds=2),
        lambda i: [faults.partition(switch, i // 2), faults.slow_steps(i // 2 / 10)],
    )
    winners, losers = peers[:2], peers[2:]
    before = together(peers, after=2)["round"]
    (lab.root / "sides").write_text(
        "\n".join(" ".join(peer.id for peer in side) for side in (winners, losers))
    )
    (lab.root / "sides").rename(switch)
    lost = together(losers, after=before + 3)
    until(lambda: winners[0].round > losers[0].round + 10, "one side to pull ahead")
    switch.unlink()
    together(peers, after=winners[0].round)

    assert_one_history(winners)
    for peer in losers:
        assert peer.events("adopt", reason="fork")
        # This partition lets a close through, so only the end whose deadline comes first sees silence.
        assert (
            f"Peer first ({winners[0].id[-6:]}) has gone silent" in peer.output
            or f"Peer {peer.id[-6:]} has gone silent" in winners[0].output
        )
        (kept,) = (peer.folder / "forks").iterdir()
        assert str(kept) in peer.events("notice", kind="fork")[0]["message"]
        assert lost["commit"][:12] in CheckpointStore(kept).checkpoints()[0].load()[0].lineage
    lab.command("peer.export", "--dir", kept, "--out", lab.root / "model").wait()

    def story(peer, rounds):
        history = MetricsHistory(peer.folder)
        history.load()
        return [(row.round, row.commit) for row in history.rows[1:] if row.reports][:rounds]

    won = [(event["round"], event["commit"][:12]) for event in winners[0].events("round")]
    until(lambda: story(losers[0], len(won)) == won, "a loser's history to be the winners'")


@pytest.mark.parametrize("size", [2, 3])
def test_a_peer_with_a_wrong_state_repairs_itself(lab, size):
    peers = lab.swarm(size, spec(swarm__grace_seconds=NEVER), lambda i: [faults.flip_bit(8)] * (i == 1))
    together(peers, after=10)
    wrong, right = (peer.events("round", round=8)[0]["state_hash"] for peer in (peers[1], peers[0]))
    assert wrong != right
    assert [e["state_hash"] for e in peers[1].events("adopt", reason="repair")] == [right]
    assert not peers[0].events("adopt", reason="repair")


@pytest.mark.parametrize(("factor", "reason"), [(float("nan"), "not finite"), (10.0, "over 10 times")])
def test_a_bad_update_is_left_out_and_its_sender_starts_afresh(lab, factor, reason):
    flags = spec(swarm__grace_seconds=NEVER)
    peers = lab.swarm(3, flags, lambda i: [faults.spoil_weights(factor, [3])] * (i == 2))
    together(peers, after=3)
    assert peers[0].events("round", round=3)[0]["members"] == sorted(peer.id for peer in peers[:2])
    assert reason in peers[2].events("notice", kind="rejected")[0]["message"]
    retry = peers[0].events("notice", kind="retry")[0]["message"]
    assert retry.startswith(f"Attempt 1 to sync round 3 failed: peer {peers[2].id[-6:]} was rejected")
    assert_one_history(peers)


def never_commit(abort):
    """The whole mean arrives, and then the attempt either stays open or is given up for good."""

    @faults.around(Round, "reduced")
    def _(reduced, round, *args):
        os.write(1, b"drafted\n")
        round.advance = lambda *_: None
        if abort:
            round.leave_attempt()

    @faults.around(PendingLogEntry, "discard")
    def _(discard, draft):
        discard(draft)
        os.write(1, b"discarded\n")


@pytest.mark.parametrize("abort", [True, False], ids=["aborted", "left"])
def test_an_attempt_that_is_not_committed_leaves_nothing_in_the_log(lab, abort):
    peer = lab.founder("a", *spec(), sabotage=[partial(never_commit, abort)])
    until(lambda: "drafted" in peer.output, "the mean")
    if abort:
        until(lambda: "discarded" in peer.output, "the abort")
    peer.leave()
    assert not list((peer.folder / "log").iterdir())


def test_a_peer_that_keeps_diverging_exits_and_leaves_the_model_unharmed(lab):
    peer = lab.founder("a", *spec(), sabotage=[faults.spoil_weights(float("inf"), [3])])
    assert "3 times running, because its update was not finite" in peer.wait(1)
    assert peer.round == 2
    assert lab.peer("a").await_event("round", round=3)["train_loss"] < 6


@pytest.mark.parametrize("lane", ["malformed", "oversized", "bulk"])
def test_rubbish_costs_its_sender_the_connection_and_others_nothing(lab, lane):
    flags = spec(swarm__timeout_seconds=NEVER)
    *honest, rogue = lab.swarm(
        3, flags, lambda i: [faults.garble(lane, 3), faults.slow_steps(0.1)] * (i == 2)
    )
    together(honest, after=10)
    assert_one_history(honest)
    assert rogue.id[-6:] in honest[0].await_event("notice", kind="fault")["message"]


def test_failed_rounds_leave_no_tasks_or_descriptors_behind(lab):
    signs = lab.root / "signs"
    planted = [[faults.gauge(signs)], [], [faults.break_reduces()]]
    peers = lab.swarm(3, spec(), lambda i: [*planted[i], faults.slow_steps(0.02)])
    until(lambda: [sign for sign in read_metrics(signs) if sign["failed_attempts"] >= 16], "16 failures")
    assert_one_history(peers[:2])
    for what in ("tasks", "descriptors"):
        early, late = (
            [s[what] for s in read_metrics(signs) if s["failed_attempts"] in r]
            for r in (range(1, 5), range(12, 99))
        )
        assert min(late) <= max(early), what


def test_clocks_a_minute_apart_do_not_matter(lab):
    meeting = lab.bootstrap()
    early = lab.joiner("a", meeting, *spec(), sabotage=[faults.skew_clock(-60)])
    early.await_event("round")
    late = lab.joiner("b", meeting, sabotage=[faults.skew_clock(60)])
    together([early, late])


def test_the_run_outlives_its_founder_and_its_initial_peer(lab):
    meeting = lab.bootstrap()
    founder = lab.joiner("a", meeting, *spec(swarm__timeout_seconds=NEVER))
    founder.await_event("round")
    peers = [lab.joiner(name, meeting) for name in "bc"]
    together([founder, *peers])
    for process in (meeting, founder, peers[1]):
        process.kill()
    # The same command again, though the only address in it is dead.
    peers[1] = lab.joiner("c", meeting)
    resumed = peers[1].await_event("adopt", reason="resume")
    together(peers, after=resumed["round"])
    newcomer = lab.joiner("d", peers[0])
    together([*peers, newcomer])


def test_a_killed_peer_resumes_at_its_last_round_with_its_moments_and_its_place_in_the_text(lab):
    first = lab.founder("a", *spec(), sabotage=[faults.record_batches(lab.root / "before")])
    first.await_event("round", round=13)
    first.kill()
    moments = LocalStore(PeerFolder(first.folder)).load().optimizer
    assert moments["progress"][0] >= 4
    last = first.events("round")[-1]["round"]  # The next start writes to the same file.

    second = lab.peer("a", sabotage=[faults.record_batches(lab.root / "after")])
    resumed = second.await_event("adopt", reason="resume")
    assert resumed["round"] - last in (0, 1)
    assert second.address == first.events("start")[0]["addresses"][0]
    second.await_event("round", round=resumed["round"] + 3)
    second.leave()
    steps = len(list((lab.root / "after").iterdir()))
    assert (
        LocalStore(PeerFolder(first.folder)).load().optimizer["progress"][0] == moments["progress"][0] + steps
    )
    counted = {
        path.read_bytes() for r in range(resumed["round"]) for path in (lab.root / "before").glob(f"{r}-*")
    }
    assert not counted & {path.read_bytes() for path in (lab.root / "after").iterdir()}


def test_a_damaged_newest_checkpoint_falls_back_and_says_so(lab):
    first = lab.founder("a", *spec(rounds=11))
    first.wait()
    last = first.events("round")[-1]
    newest = CheckpointStore(first.folder).checkpoints()[0].path
    os.truncate(newest, newest.stat().st_size // 2)
    second = lab.peer("a")
    assert f"{newest} is damaged" in second.wait()
    assert second.events("adopt")[0]["state_hash"] == last["state_hash"]


def test_fresh_weights_never_replace_trained_ones(lab):
    first = lab.founder("a", *spec(rounds=3))
    first.wait()
    for checkpoint in CheckpointStore(first.folder).checkpoints():
        checkpoint.path.write_bytes(b"")
    for _ in range(2):
        assert "no sound checkpoint" in lab.founder("a", *spec(rounds=3)).wait(1)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_full_disk_damages_nothing(lab):
    # The limit below stops every checkpoint and log entry of this model, but not the metrics.
    peers = lab.swarm(
        2, spec(model__config__hidden_size=256, outer__codec="fp32"), lambda _: [faults.slow_steps(0.05)]
    )
    together(peers, after=2)
    resource.prlimit(peers[1].pid, resource.RLIMIT_FSIZE, (500_000, resource.RLIM_INFINITY))
    peers[1].await_event("notice", lambda e: "Cannot write" in e["message"], kind="disk")
    full_at = together(peers, after=peers[1].round + 4)["round"]
    checkpoints = CheckpointStore(peers[1].folder).checkpoints()
    assert checkpoints[0].round < full_at
    for checkpoint in checkpoints:
        checkpoint.load()

    resource.prlimit(peers[1].pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    peers[1].await_event("notice", lambda e: "can be written again" in e["message"], kind="disk")
    peers[1].kill()
    assert lab.peer("p1").await_event("adopt", reason="resume")["round"] >= full_at


def test_a_peer_whose_daemon_dies_exits_clearly_and_makes_no_fork(lab):
    peers = lab.swarm(2, spec(swarm__grace_seconds=NEVER))
    together(peers, after=3)
    (daemon,) = psutil.Process(peers[1].pid).children()
    daemon.kill()
    assert "libp2p daemon died" in peers[1].wait(1)
    assert all(len(event["members"]) == 2 for event in peers[1].events("round"))
    peers[1] = lab.joiner("p1", peers[0])
    together(peers, after=peers[0].round)


def test_wait_outlasts_an_initial_peer_that_is_not_up_yet(lab):
    founder = lab.founder("a", *spec())
    address = founder.address
    founder.leave()
    early = lab.joiner("b", address, "--wait")
    until(lambda: "waiting for an initial peer" in early.output, "the joiner to wait")
    together([lab.peer("a"), early])
