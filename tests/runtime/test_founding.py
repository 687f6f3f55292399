"""What is pinned at founding, and what a later command may differ in."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from peer.config.loading import earlier_specs, load_spec
from peer.config.machine import MachineSettings
from peer.config.spec import from_wire, to_wire
from peer.data.reader import as_runs
from peer.errors import BadInput, Failure
from peer.runtime.launch import RunResolver, complete, disagreement

HUB = ["data.source=hub", "data.dataset=allenai/c4"]


@pytest.fixture
def pinned(monkeypatch):
    monkeypatch.setattr("peer.data.web.pin_revision", lambda *_: "a" * 40)
    return complete(load_spec(None, HUB), own_data=False)[0]


def test_a_branch_that_has_moved_is_no_disagreement_but_another_commit_is(pinned):
    def against(*sets, own_data=False):
        return disagreement(load_spec(None, sets), pinned, own_data=own_data)

    assert against(*HUB) == against(*HUB, "data.revision=main") == against(own_data=True) == []
    assert "data.revision" in against(*HUB, f"data.revision={'b' * 40}")[0]
    assert against(*HUB, "data.revision=v2") == ['data.branch: "v2" here, "main" in the run']
    assert against(*HUB, "tokenizer=some/other") == ['tokenizer: "some/other" here, "bytes" in the run']


def test_a_runs_tokenizer_is_never_looked_up_on_disk(pinned, tmp_path):
    theirs = from_wire(to_wire(pinned) | {"tokenizer": str(tmp_path), "tokenizer_digest": "0" * 64})
    assert disagreement(theirs, theirs, own_data=False) == []


@pytest.mark.parametrize(
    ("sets", "own_data", "access"),
    [
        ([], False, "open"),
        ([], True, "invite"),
        (["data.source=local"], False, "invite"),
        (["swarm.access=open"], True, "open"),
    ],
)
def test_a_run_on_own_text_is_private_unless_it_is_asked_to_be_open(sets, own_data, access):
    assert complete(load_spec(None, sets), own_data=own_data)[0].swarm.access == access


def test_a_run_keeps_its_access_for_a_command_that_names_none():
    for access, other in [("open", "invite"), ("invite", "open")]:
        theirs, _ = complete(load_spec(None, [f"swarm.access={access}"]), own_data=True)
        assert disagreement(load_spec(None, []), theirs, own_data=True) == []
        assert (
            "swarm.access"
            in disagreement(load_spec(None, [f"swarm.access={other}"]), theirs, own_data=True)[0]
        )


def test_a_run_from_before_a_key_or_a_change_of_its_preset_is_still_what_its_command_means():
    (earlier,) = earlier_specs(None, ["rounds=5"])
    wire = to_wire(complete(earlier, own_data=False)[0])
    del wire["inner"]["optimizer"], wire["inner"]["betas"], wire["outer"]["density"]

    def differing(config, *sets):
        resolver = RunResolver(config, ["rounds=5", *sets], MachineSettings(), print)
        return [line.partition(":")[0] for line in resolver._disagreement(from_wire(wire))]

    assert differing("tiny") == differing(None) == []
    assert differing("tiny", "inner.optimizer=muon") == ["inner.optimizer"]
    assert differing("tiny", "inner.betas=[0.9,0.95]") == ["inner.betas"]


@pytest.mark.parametrize(
    ("setting", "fix"),
    [
        ("inner.betas=0.9", r"Write it like \[0.9"),
        ("inner.betas=[0.9,1]", "inner.betas"),
        ("inner.optimizer=adam", "muon"),
        ("outer.codec=top-k", "Use one of: .*topk"),
        ("outer.optimizer=sgd", "Use one of: nesterov"),
        ("outer.density=0.1", "Set outer.codec to topk"),
    ],
)
def test_a_wrong_optimizer_or_codec_is_told_the_fix(setting, fix):
    with pytest.raises(BadInput, match=fix):
        load_spec(None, [setting])


def test_own_data_replaces_a_presets_source():
    spec, _ = complete(load_spec(None, HUB), own_data=True)
    assert (spec.data.source, spec.data.dataset) == ("local", None)


@pytest.mark.parametrize(
    "change",
    [
        {"revision": "main"},
        {"dataset": "/etc"},
        {"dataset": "../data"},
        {"subset": "../x"},
        {"urls": ["file:///x"]},
    ],
)
def test_a_remote_spec_names_no_path_and_nothing_that_can_move(pinned, change):
    wire = to_wire(pinned)
    assert from_wire(wire) == pinned
    with pytest.raises(Failure):
        from_wire(wire | {"data": wire["data"] | change})
    with pytest.raises(Failure, match="tokenizer"):
        from_wire(wire | {"tokenizer": "/home/somebody"})


@pytest.mark.parametrize(
    ("sets", "fix"),
    [
        (["data.source=hub"], "data.dataset"),
        (["data.source=urls"], "data.urls"),
        (HUB[1:], "data.source to hub"),
    ],
)
def test_a_source_and_its_keys_go_together(sets, fix):
    with pytest.raises(BadInput, match=fix):
        load_spec(None, sets)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 12)))
def test_sample_ids_survive_being_written_as_ranges(numbers):
    assert [number for run in as_runs(numbers) for number in range(*run)] == numbers
    assert as_runs(range(3, 4000, 4)) == ((3, 4000, 4),)


@pytest.mark.parametrize(
    ("sets", "own_data", "access"),
    [([], False, "public"), ([], True, "invite"), (["swarm.access=public"], True, "public")],
)
def test_the_community_preset_is_public_only_on_its_own_text_unless_asked(
    sets, own_data, access, monkeypatch
):
    monkeypatch.setattr("peer.data.web.pin_revision", lambda *_: "a" * 40)
    spec = load_spec(
        "community", [*sets, "tokenizer=bytes", "model.config.num_hidden_layers=1"], own_data=own_data
    )
    assert complete(spec, own_data=own_data)[0].swarm.access == access


def test_a_public_run_cannot_end_by_what_strangers_claim_to_have_read():
    with pytest.raises(BadInput, match="strangers end a public run"):
        complete(load_spec(None, ["swarm.access=public", "data.max_epochs=1"]), own_data=False)
