"""Real peers that take turns, each with a text of its own."""

import signal

import pytest
from safetensors.torch import load_file

from peer.storage.checkpoints import CheckpointStore
from tests.processes import faults
from tests.processes.lab import LOOPBACK, NEVER, spec, together

TOKENS_A_ROUND = 4 * 4 * 32


def text_of(lab, name, lines=400):
    path = lab.root / f"{name}.txt"
    words = {"ann": "the club meets on day", "bo": "{ [ X_Y = 0x"}[name]
    path.write_text("".join(f"{words} {i * i}\n" for i in range(lines)))
    return ["--data", path]


def leaving_after(round):
    return faults.signal_at(round + 1, 0, signal.SIGTERM)


def train_in_turns(lab, flags, last_rounds):
    """After a first round together. Returns each one's flags."""
    own, both = {name: text_of(lab, name) for name in last_rounds}, ["--start-peers", 2]
    ann = lab.founder("ann", *flags, *own["ann"], *both, sabotage=[faults.take_no_step(1)])
    bo = lab.joiner("bo", ann, *own["bo"], *both, sabotage=[faults.take_no_step(1)])
    together([ann, bo])
    for peer in (ann, bo):
        peer.leave()
    for name, last in last_rounds.items():
        lab.hurry()
        lab.peer(name, *own[name], sabotage=[faults.impatient(), leaving_after(last)]).wait()
    return own


def tally_of(peer):
    return CheckpointStore(peer.folder).checkpoints()[0].load()[0].tally.tokens


def test_friends_who_took_turns_are_both_in_the_model_and_go_on_together(lab):
    own = train_in_turns(lab, spec(swarm__grace_seconds=NEVER, outer__codec="int2"), {"ann": 5, "bo": 9})
    ann = lab.peer("ann", *own["ann"], "--start-peers", 2)
    bo = lab.joiner("bo", ann, *own["bo"], "--start-peers", 2)
    merge = bo.await_event("round", lambda event: event["merged"])
    assert merge["members"] == [ann.id]
    assert ann.await_event("round", commit=merge["commit"])["tokens"] == 4 * TOKENS_A_ROUND
    together([ann, bo], after=merge["round"])
    assert "merged what 1 peer had trained" in ann.leave()
    assert [event["round"] for event in bo.events("round") if event["merged"]] == [merge["round"]]
    assert not CheckpointStore(ann.folder).unmerged()


@pytest.mark.parametrize("harmful", [False, True])
def test_two_sides_that_each_finished_the_run_are_merged_unless_that_does_harm(lab, harmful):
    own = train_in_turns(lab, spec(rounds=6, swarm__grace_seconds=NEVER), {"ann": 6, "bo": 6})
    # Only the winner, whoever that is, finds the harm.
    planted = [faults.find_merges_harmful()] * harmful
    ann = lab.peer("ann", *own["ann"], "--start-peers", 2, sabotage=planted)
    bo = lab.joiner("bo", ann, *own["bo"], "--start-peers", 2, sabotage=planted)
    output = ann.wait() + bo.wait()
    assert ("would raise the validation loss" in output, ann.round, bo.round) == (harmful, *[7 - harmful] * 2)
    assert tally_of(ann) == tally_of(bo)
    assert sorted(tally_of(ann).values()) == [(1 if harmful else 6) * TOKENS_A_ROUND, 6 * TOKENS_A_ROUND]
    if not harmful:
        lab.command("peer.export", "--dir", ann.folder, "--out", lab.root / "model").wait()


@pytest.mark.parametrize("comes_back", [False, True])
def test_a_fine_tune_waits_for_a_friends_unread_text_until_the_owner_lets_it_end(lab, comes_back):
    flags, both = (
        spec(data__max_epochs=1, swarm__grace_seconds=5 if comes_back else NEVER),
        ["--start-peers", 2],
    )
    ann = lab.founder("ann", *flags, *text_of(lab, "ann", 80), *both)
    theirs = [*text_of(lab, "bo", 250), "--name", "bo"]
    bo = lab.joiner("bo", ann, *theirs, *both, sabotage=[faults.take_no_step(1)])
    together([ann, bo])
    bo.leave()
    lab.hurry()
    assert f"bo ({bo.id[-6:]})" in ann.await_event("notice", kind="unread")["message"]
    waiting_at = ann.round
    if comes_back:
        (bo := lab.peer("bo", *theirs)).wait()
        assert bo.events("round")[-1]["epochs"] >= 1
    else:
        assert (
            "waiting: for bo to read their text"
            in lab.command("peer.status", "--initial-peers", ann.address, "--json").wait()
        )
        lab.command("peer.admin", "--dir", ann.folder, "finish").wait()
    ann.wait()
    assert comes_back or ann.round == waiting_at + 1


def test_scripts_merge_by_their_val_loss(lab):
    options = {"host_maddrs": LOOPBACK, "rounds": 3, "grace_seconds": NEVER}
    ann = lab.script("ann", "apart", pace=1, steps=4, start_peers=2, **options)
    lab.script("bo", "apart", pace=3, steps=4, start_peers=2, initial_peers=ann.address, **options).wait()
    ann.wait()
    lab.script("ann", "apart", pace=1, steps=8, **options).wait()
    lab.script("bo", "apart", pace=5, steps=8, tokens=3, **options).wait()
    ann = lab.script("ann", "apart", pace=0, steps=0, start_peers=2, **options)
    bo = lab.script("bo", "apart", pace=0, steps=0, start_peers=2, initial_peers=ann.address, **options)
    for peer in (ann, bo):
        peer.wait()
        # Both were at 8. Ann went on to 16, and Bo to 48 with three times her tokens.
        assert load_file(peer.folder / "final.safetensors")["weight"].unique().tolist() == [40]
