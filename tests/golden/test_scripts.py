"""What the library stores and sends beyond the command. The rule of test_golden.py holds here too."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file

from peer.config.options import asked_spec, founded_spec
from peer.config.spec import differences, from_wire, run_id, to_wire
from peer.inner.parameters import ScriptParameters
from peer.inner.script import ScriptState

HERE = Path(__file__).parent / "v1"


def script():
    model = torch.nn.BatchNorm1d(2)
    model.weight.requires_grad_(False)
    return model, torch.optim.Adam(model.parameters())


def test_a_scripts_run_id():
    model, optimizer = script()
    parameters, pinned = (
        ScriptParameters(model, [optimizer]),
        json.loads((HERE / "script.json").read_text()),
    )
    keys = {"parameters": dict(parameters.layout), "frozen_digest": parameters.frozen_digest()}
    founded = to_wire(founded_spec(asked_spec("club", keys, {"inner_steps": 500})))
    assert not differences(from_wire(founded), from_wire(pinned["spec"]))
    del founded["swarm"]["core_peers"]  # which the pinned spec is older than
    assert founded == pinned["spec"]
    assert run_id(from_wire(pinned["spec"])) == pinned["run id"]


def test_a_scripts_stored_state_still_opens():
    model, optimizer = script()
    ScriptState(model, [optimizer], print).load_state_dict(load_file(HERE / "script-state.safetensors"))
    state = {key: value.tolist() for key, value in optimizer.state[model.bias].items()}
    assert state == {"step": 3, "exp_avg": [0.5, -1], "exp_avg_sq": [2, 4]}
    assert model.running_mean.tolist() == [7, 8]
