"""Real swarms compute what the paper says, and hold the same bits."""

import copy
import math
import os
import re
import signal
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from peer.faults import inject
from peer.inner.loop import InnerLoop
from peer.model.build import build_model
from peer.storage.checkpoints import CheckpointStore
from peer.storage.folder import PeerFolder
from peer.sync import allreduce
from tests.inner.test_loop import plain_adamw
from tests.model.folders import save_model
from tests.processes import faults
from tests.processes.lab import LOOPBACK, assert_one_history, spec, together, until
from tests.processes.test_finetuning import tuning, write


def export(lab, name, *source):
    lab.command("peer.export", *source, "--out", lab.root / name).wait()
    return lab.root / name


def print_capability():
    """Torch reads ATEN_CPU_CAPABILITY when it first computes, which the fork server must not have done."""
    print(f"capability: {torch.backends.cpu.get_cpu_capability()}", flush=True)


@pytest.mark.parametrize(
    "codec",
    [
        "int8",
        "topk",
        *(pytest.param(codec, marks=pytest.mark.slow) for codec in ("fp32", "bf16", "int4", "int2")),
    ],
)
def test_unlike_processors_hold_the_same_bits(lab, codec):
    # Asking for more than the processor has ends in an illegal instruction.
    middle = "avx2" if torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") else "default"

    def on(capability):
        return {"environment": {"ATEN_CPU_CAPABILITY": capability}, "sabotage": [print_capability]}

    founder = lab.founder("a", *spec(rounds=20, outer__codec=codec, swarm__min_peers=3), **on("default"))
    peers = [founder, lab.joiner("b", founder, **on(middle)), lab.joiner("c", founder)]  # c uses the best
    together(peers)
    for peer in peers:
        peer.wait()
        assert [(e["round"], len(e["members"])) for e in peer.events("round")] == [
            (r, 3) for r in range(1, 21)
        ]
        assert not peer.events("adopt", reason="repair")
    assert "capability: DEFAULT" in peers[0].output
    assert f"capability: {middle.upper()}" in peers[1].output
    assert_one_history(peers)
    exports = [export(lab, f"model-{i}", "--dir", peer.folder) for i, peer in enumerate(peers)]
    assert len({(folder / "model.safetensors").read_bytes() for folder in exports}) == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_gpu_and_cpu_peers_hold_the_same_bits_and_a_gpu_peer_resumes(lab):
    founder = lab.founder("a", *spec(swarm__min_peers=3, eval__every_rounds=20), device="cuda")
    peers = [
        founder,
        lab.joiner("b", founder, "--precision", "fp32", device="cuda"),
        lab.joiner("c", founder),
    ]
    together(peers, after=20)
    founder.kill()
    peers[0] = lab.peer("a", device="cuda")
    together(peers, after=40)
    assert_one_history([founder, *peers])
    assert "on cuda" in founder.output
    losses = [peer.await_event("eval", round=20)["val_loss"] for peer in peers[1:]]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    assert losses[0] < 0.6 * founder.events("eval")[0]["val_loss"]


def inner_steps(model, optimizer, run, batches, round, steps):
    inner = run.inner
    for step in range(steps):
        done = round * inner.steps + step
        decayed = max(done - inner.warmup_steps, 0) / (run.rounds * inner.steps - inner.warmup_steps)
        rate = min((done + 1) / inner.warmup_steps, 0.1 + 0.9 * (1 + math.cos(math.pi * decayed)) / 2)
        for group in optimizer.param_groups:
            group["lr"] = inner.lr * rate
        tokens = torch.from_numpy(np.load(batches / f"{round}-{step}.npy"))
        optimizer.zero_grad()
        model(input_ids=tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), inner.clip_norm)
        optimizer.step()


def assert_matches(model, initial, exported):
    ours = load_file(exported / "model.safetensors")
    expected = {name: value.detach().numpy() for name, value in model.named_parameters()}
    error = math.sqrt(sum(((ours[name] - value) ** 2).sum() for name, value in expected.items()))
    moved = math.sqrt(sum(((initial[name].numpy() - value) ** 2).sum() for name, value in expected.items()))
    assert error < 1e-4 * moved


def test_a_swarm_with_unequal_tokens_follows_algorithm_1_of_the_paper(lab):
    flags = spec(
        rounds=4,
        inner__steps=8,
        outer__codec="fp32",
        outer__lr=0.7,
        outer__momentum=0.9,
        swarm__min_peers=3,
        swarm__grace_seconds=0,
    )
    peers = lab.swarm(
        3, flags, lambda i: [faults.record_batches(lab.root / f"b{i}"), faults.slow_steps(i / 10)]
    )
    for peer in peers:
        peer.wait()
    run = PeerFolder(peers[0].folder).spec()
    tokens = [[event["tokens"] for event in peer.events("round")] for peer in peers]
    assert any(len(set(counts)) > 1 for counts in zip(*tokens, strict=True))

    shared = build_model(run.model.config, run.seed)
    initial = copy.deepcopy(shared.state_dict())
    outer = torch.optim.SGD(shared.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    workers = [copy.deepcopy(shared) for _ in peers]
    inner = [plain_adamw(worker, run.inner.weight_decay, run.inner.betas) for worker in workers]
    for round, counts in enumerate(zip(*tokens, strict=True)):
        for i, worker in enumerate(workers):
            worker.load_state_dict(shared.state_dict())
            inner_steps(worker, inner[i], run, lab.root / f"b{i}", round, counts[i] // (4 * 32))
        for theta, *local in zip(shared.parameters(), *(w.parameters() for w in workers), strict=True):
            theta.grad = sum(n * (theta.data - own.data) for n, own in zip(counts, local, strict=True)) / sum(
                counts
            )
        outer.step()

    assert_matches(shared, initial, export(lab, "model", "--dir", peers[2].folder))


def test_one_peer_without_outer_momentum_is_plain_adamw(lab):
    flags = spec(rounds=5, outer__codec="fp32", outer__lr=1, outer__momentum=0)
    peer = lab.founder("a", *flags, sabotage=[faults.record_batches(lab.root / "batches")])
    peer.wait()
    run = PeerFolder(peer.folder).spec()
    model = build_model(run.model.config, run.seed)
    initial = copy.deepcopy(model.state_dict())
    optimizer = plain_adamw(model, run.inner.weight_decay, run.inner.betas)
    for round in range(5):
        inner_steps(model, optimizer, run, lab.root / "batches", round, 4)
    assert_matches(model, initial, export(lab, "model", "--dir", peer.folder))


def test_a_lone_founder_reaches_the_same_bits_even_if_it_leaves_in_mid_round(lab):
    flags = spec(rounds=6, outer__codec="topk", inner__optimizer="muon")  # The remainder must be kept too.
    straight = lab.founder("a", *flags)
    first = lab.founder("b", *flags, sabotage=[faults.interrupt_outer_step(2)])
    first.wait()
    assert first.round == 2
    lab.peer("b", sabotage=[faults.signal_at(4, 2, signal.SIGINT)]).wait()
    resumed = lab.peer("b", sabotage=[faults.record_batches(lab.root / "batches")])
    straight.wait()
    resumed.wait()
    assert resumed.events("adopt", reason="resume", round=3)
    assert sorted(path.stem for path in (lab.root / "batches").glob("3-*")) == ["3-2", "3-3"]
    assert resumed.events("round")[-1]["state_hash"] == straight.events("round")[-1]["state_hash"]


def recorded(folder):
    return lambda round, name: np.load(folder / f"{round}-{name}.npy")


def test_the_remainder_outlasts_a_retry_and_is_dropped_with_a_refused_update_or_a_replaced_state(lab):
    planted = [[], [faults.spoil_weights(10.0, [3])], [faults.flip_bit(5)]]
    flags = spec(outer__codec="int2", swarm__grace_seconds=600)
    peers = lab.swarm(3, flags, lambda i: [faults.record_remainders(lab.root / f"r{i}"), *planted[i]])
    together(peers, after=7)
    steady, rejected, repaired = (recorded(lab.root / f"r{i}") for i in range(3))

    assert not steady(1, "begun").any()
    for round in range(2, 7):  # Round 3 took two attempts.
        left = steady(round - 1, "ended") - steady(round - 1, "sent")
        assert np.abs(left).max() > 1e-3
        np.testing.assert_allclose(steady(round, "begun"), left, rtol=0, atol=1e-6)
    # No round waits for a suspended peer, so round 4 may be over before it begins that.
    again = next(round for round in range(4, 9) if (lab.root / "r1" / f"{round}-begun.npy").exists())
    assert (rejected(2, "begun").any(), rejected(again, "begun").any()) == (True, False)
    assert peers[2].events("adopt", reason="repair", round=5)
    assert (repaired(5, "begun").any(), repaired(6, "begun").any()) == (True, False)


def test_steps_that_missed_their_round_go_out_later_unless_they_are_too_old(lab):
    flags, folder = spec(rounds=5, outer__codec="fp32", swarm__grace_seconds=0), lab.root / "r"
    steady = lab.founder("a", *flags, "--start-peers=2", sabotage=[faults.close_after(folder)])
    planted = [faults.record_remainders(folder), faults.sit_out([2, 3, 4], folder)]
    late = lab.joiner("b", steady, "--start-peers=2", sabotage=planted)
    late.wait()
    assert [late.id in event["members"] for event in late.events("round")] == [
        True,
        False,
        False,
        False,
        True,
    ]
    kept = [np.linalg.norm(recorded(folder)(round, "begun")) for round in (3, 4, 5)]
    assert 0 == kept[2] < kept[0] < kept[1]


def test_a_saved_remainder_is_not_sent_twice_after_a_kill(lab):
    first = lab.founder("a", *spec(outer__codec="int4"), sabotage=[faults.interrupt_outer_step(2)])
    first.wait()
    saved = (first.folder / "inner.safetensors").read_bytes()
    for round, name in [(4, "once"), (5, "again")]:
        (first.folder / "inner.safetensors").write_bytes(saved)  # as if killed before it could save again
        planted = [faults.record_remainders(lab.root / name), faults.signal_at(round, 0, signal.SIGINT)]
        lab.peer("a", sabotage=planted).wait()
    assert recorded(lab.root / "once")(3, "begun").any()
    assert not recorded(lab.root / "again")(4, "begun").any()


def test_each_round_is_evaluated_on_the_shared_weights(lab):
    flags = spec(eval__every_rounds=1, swarm__grace_seconds=600, rounds=3)
    peers = lab.swarm(2, flags)
    for peer in peers:
        peer.wait()
    ours, theirs = ([(e["round"], e["val_loss"]) for e in peer.events("eval")] for peer in peers)
    assert ours == theirs  # Their local weights differ.
    assert [round for round, _ in ours] == [0, 1, 2, 3]
    assert len({loss for _, loss in ours}) == 4


def count_denormals():
    faults.around(torch, "set_num_threads")(lambda set_threads, _: set_threads(2))

    @faults.around(InnerLoop, "step")
    def _(step, *args):
        products = torch.full((2**20,), 1e-30) * 1e-10  # enough for every thread
        kept = int(products.view(torch.int32).count_nonzero())
        os.write(1, f"{kept} denormals on {torch.get_num_threads()} threads\n".encode())
        return step(*args)


@pytest.mark.parametrize("pretrained", [False, True])
def test_inner_steps_flush_denormals_on_every_thread(lab, pretrained):
    flags = spec(rounds=1)
    if pretrained:
        base = save_model(lab.root / "base", "llama")
        flags = [*tuning(base, rounds=1), "--data", write(lab.root / "data.jsonl", 20, 60)]
    peer = lab.founder("a", *flags, sabotage=[count_denormals])
    assert set(re.findall(r"(\d+) denormals on 2 threads", peer.wait())) == {"0"}


def watch_the_syncs():
    @faults.around(allreduce, "window")
    def _(window, rate, round_trip, senders):
        os.write(1, b"round trip: known\n" if round_trip else b"")
        return window(rate, round_trip, senders)

    @faults.around(CheckpointStore, "append")
    def _(append, store, commit, mean, encoding, draft):
        inode = draft and draft._path.stat().st_ino
        append(store, commit, mean, encoding, draft)
        entry = store.root / f"log/round-{commit.round:06}.safetensors"
        os.write(1, f"logged on arrival: {entry.stat().st_ino == inode}\n".encode())


def test_a_sync_knows_its_round_trips_and_logs_the_mean_as_it_arrives(lab):
    peers = lab.swarm(2, spec(swarm__grace_seconds=600), lambda _: [watch_the_syncs])
    together(peers, after=2)
    for peer in peers:
        until(lambda peer=peer: "round trip: known" in peer.output, "a timed link")
    for peer in peers:
        assert set(re.findall(r"logged on arrival: (\w+)", peer.leave())) == {"True"}


def test_a_slow_link_carries_only_its_own_gradient(lab):
    flags = spec(rounds=3, model__config__hidden_size=256, outer__codec="fp32", swarm__min_peers=4)
    founder = lab.founder("a", *flags, "--bandwidth-mbps", 20)
    # Stated, since a test of the link would count among the bytes. The founder is fast enough for the core.
    peers = [founder, *(lab.joiner(name, founder, "--bandwidth-mbps", 70) for name in "bcd")]
    for peer in peers:
        peer.wait()
    gradient = 4 * sum(
        p.numel() for p in build_model(PeerFolder(founder.folder).spec().model.config, 0).parameters()
    )
    slow, *fast = (peer.events("round")[-1]["bytes_sent"] / gradient for peer in peers)
    assert slow == pytest.approx(1, abs=0.05)
    assert sum(fast) == pytest.approx(5, abs=0.15)


def test_peers_deal_the_text_among_them_without_overlap(lab):
    flags = spec(rounds=8, swarm__min_peers=3)
    for peer in lab.swarm(3, flags, lambda i: [faults.record_batches(lab.root / f"b{i}")]):
        peer.wait()
    # Joiners read from a place of their own until their first commit.
    batches = [np.load(path) for path in lab.root.glob("b?/[1-7]-*.npy")]
    rows = [row.tobytes() for batch in batches for row in batch if len(set(row)) > 16]
    assert len(rows) > 50
    assert len(set(rows)) == len(rows)


def wait_until_four_have_come(folder):
    """On a busy machine, one could otherwise come after the others have finished."""

    @inject("state restored")
    def _(_runtime):
        (folder / f"{os.getpid()}.came").touch()
        until(lambda: len(list(folder.glob("*.came"))) == 4, "the other peers")


def test_four_peers_started_at_once_end_in_one_run(lab):
    meeting, at_once = lab.bootstrap(), [partial(wait_until_four_have_come, lab.root)]
    flags = spec(rounds=10, inner__steps=10, swarm__grace_seconds=600)
    peers = [lab.joiner(f"p{i}", meeting, *flags, sabotage=at_once) for i in range(4)]
    for peer in peers:
        peer.wait()
    assert together(peers, after=9)["round"] == 10


@pytest.mark.early  # It is usually quick, but can take over half a minute.
def test_a_peer_that_only_dials_out_takes_part(lab):
    founder = lab.founder("a", *spec())
    clients = [lab.joiner(name, founder, "--client-mode") for name in "bc"]
    together([founder, *clients])
    assert clients[0].events("start")[0]["addresses"] == []

    founder.leave()
    last = founder.round
    founder = lab.peer("a", "--host-maddrs", LOOPBACK)
    together([founder, *clients], after=last)
    assert_one_history([founder, *clients])


def test_export_from_the_swarm_equals_export_from_a_folder(lab):
    peers = lab.swarm(2, spec(swarm__min_peers=2, outer__codec="int8"))
    peers[0].await_event("round", round=11)
    peers[1].leave()  # The founder now stands still, as it is short of peers.
    fetched = export(lab, "fetched", "--initial-peers", peers[0].address)
    stored = export(lab, "stored", "--dir", peers[0].folder)
    assert (fetched / "model.safetensors").read_bytes() == (stored / "model.safetensors").read_bytes()
    assert f"round {peers[0].round} " in lab.commands[-2].output
