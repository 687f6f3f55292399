"""Peers that lend only their link (--no-train), only their idle hours (--when-idle), or up to a cap."""

import time

from tests.model.folders import save_model
from tests.processes import faults
from tests.processes.lab import NEVER, assert_one_history, spec, together, until
from tests.processes.test_finetuning import tuning, write


def test_peers_that_do_not_train_found_carry_and_outlast_a_run(lab):
    base = save_model(lab.root / "base", hidden_size=64, intermediate_size=128)
    flags = tuning(base, rounds=3, swarm__access="open")
    founder = lab.founder("founder", *flags, "--no-train")
    heir = lab.joiner("heir", founder, "--no-train", sabotage=[faults.forbid_models()])
    heir.await_event("adopt", reason="join")
    founder.leave()

    # The trainer gets the tokenizer, the frozen weights and the state from it, and cannot reduce.
    data = write(lab.root / "data.jsonl", texts=60)
    trainer = lab.joiner("trainer", heir, "--client-mode", "--data", data)
    trainer.wait()
    heir.await_event("round", round=3)
    assert_one_history([heir, trainer])
    assert [(e["round"], e["members"], e["tokens"]) for e in heir.events("round")] == [
        (round, [trainer.id], 0) for round in (1, 2, 3)
    ]
    assert not (heir.folder / "inner.safetensors").exists()

    until(lambda: "stays to serve the model" in heir.output, "the run's end")
    output = lab.command("peer.export", "--initial-peers", heir.address, "--out", lab.root / "model").wait()
    assert f"(state {trainer.events('round')[-1]['state_hash'][:12]})" in output
    heir.leave()
    assert heir.events("stop", reason="finished")


def test_an_idle_peer_makes_way_frees_its_model_and_comes_back(lab):
    busy = lab.root / "busy"
    flags = spec(swarm__timeout_seconds=NEVER, swarm__grace_seconds=NEVER)
    steady = lab.founder("steady", *flags, sabotage=[faults.slow_steps(0.05)])
    busy.touch()
    idle = lab.joiner("idle", steady, "--when-idle", sabotage=[faults.outside_load(busy)])

    def models():
        return int(busy.with_suffix(".models").read_text()[-1])

    until(lambda: "Waiting until the machine is idle" in idle.output, "it to wait")
    assert (models(), idle.events("start")) == (0, [])
    for times in (1, 2):
        busy.unlink()
        together([steady, idle], after=steady.round)
        until(lambda: models() == 1, "a reading while it trains")
        busy.touch()
        until(lambda times=times: len(idle.events("stop", reason="paused")) == times, "it to leave")
        until(lambda: models() == 0, "its model to be freed")
        assert len(idle.family()) == 1
        together([steady], after=steady.round)

    idle.leave()
    assert_one_history([steady, idle])
    assert {event["tokens"] for event in steady.events("round")} == {4 * 4 * 32}
    assert "Leaving the run for now, because other programs use" in idle.output
    assert len({event["peer_id"] for event in idle.events("start")}) == 1


def test_a_peer_at_its_cap_pauses_across_restarts_and_the_run_goes_on(lab):
    lab.hurry()
    steady = lab.founder("steady", *spec(swarm__timeout_seconds=NEVER), sabotage=[faults.slow_steps(0.02)])
    capped = lab.joiner("capped", steady, "--max-gb-per-month", 0.001, "--max-mbps", 50)
    until(lambda: "Not taking part, because this peer has used its 0.001 GB" in capped.output, "a pause")
    assert "It pauses until 00:00 on 01 " in capped.output
    assert capped.events("stop", reason="paused")
    counted = sum(event["bytes_sent"] + event["bytes_received"] for event in capped.events("round"))
    assert 0.4e6 < counted < 1e6
    together([steady], after=steady.round)
    capped.leave()

    night = time.strftime("%H:00", time.localtime(time.time() + 7200))
    for flags, said in [
        (["--max-gb-per-month", 0.001], "for the month"),
        (["--hours", f"{night}-{night[:3]}30"], f"It pauses until {night} on"),
    ]:
        capped = lab.peer("capped", *flags)
        until(lambda capped=capped, said=said: said in capped.output, said)
        capped.leave()
        assert not capped.events("start")
    capped = lab.peer("capped", "--max-gb-per-month", 1)
    together([steady, capped], after=steady.round)
    assert_one_history([steady, capped])
