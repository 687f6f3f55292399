"""The run spec, its travelling form and the run id."""

import functools
import hashlib
import json
import math

import pytest
from pydantic import BaseModel, ValidationError

from peer.config.machine import MachineSettings
from peer.config.spec import RunSpec, differences, from_wire, resolve, run_id, to_wire
from peer.config.values import dotted_keys
from peer.errors import Failure

LLAMA = {"model_type": "llama", "hidden_size": 64}


def wire(config=None, **keys):
    return {"model": {"config": LLAMA | (config or {})}, **keys}


def make(config=None, **keys):
    return RunSpec.model_validate(wire(config, **keys))


def test_specs_are_frozen():
    with pytest.raises(ValidationError, match="frozen"):
        make().inner.lr = 1.0


def test_every_key_is_described():
    def check(model):
        for name, field in model.model_fields.items():
            assert field.description, name
            if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
                check(field.annotation)

    check(RunSpec)
    check(MachineSettings)


FORBIDDEN = """auto_map _name_or_path _attn_implementation _anything attn_implementation attn_impl
experts_implementation use_kernels use_mamba_kernels kernel_config step_kernel quantization_config
trust_remote_code name_or_path custom_pipelines custom_generate gguf_file transformers_weights"""


@pytest.mark.parametrize("key", FORBIDDEN.split())
def test_a_run_names_no_code_or_paths_at_any_depth(key):
    for config in ({key: "x"}, {"text_config": {key: "x"}}, {"layers": [{"inner": {key: "x"}}]}):
        with pytest.raises(Failure, match=f"{key} is not allowed"):
            from_wire(wire(config))


def test_sizes_of_convolution_kernels_are_allowed():
    sizes = {"conv_kernel": 4, "kernel_size": 3, "linear_conv_kernel_dim": 4}
    assert make(sizes).model.config == LLAMA | sizes


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"a": "x" * 70_000}, "larger than"),
        ({"a": [[[0] * 1000] * 1000] * 1000}, "larger than"),
        ({"a": json.loads("[" * 20 + "]" * 20)}, "nested"),
        ({"a": math.nan}, "finite"),
        ({"a": ["1e999"]}, "finite"),
        ({"a": 2**64}, "out of range"),
        ({"a": b"bytes"}, "is a bytes"),
        ({"a\x1b[2J": 1}, "not a valid key"),
        ({"model_type": None}, "needs a model_type"),
        ({"model_type": "../llama"}, "needs a model_type"),
    ],
)
def test_the_model_config_is_small_plain_data(config, cause):
    with pytest.raises(Failure, match=cause):
        from_wire(wire(config))


def test_resolving_sets_every_key():
    model = {"pretrained": "a/b", "lora": {"trainable_tokens": []}, "files_digest": "a" * 64}
    spec = make(rounds=7, model=model, data={"packing": "masked", "fit_to_text": True})
    keys = to_wire(resolve(spec, LLAMA | {"vocab_size": 257}))
    for key in dotted_keys(RunSpec):
        *sections, name = key.split(".")
        # A script's shapes are left out of any other run, whose id they would change.
        assert (name in functools.reduce(dict.get, sections, keys)) == (
            key not in ("model.parameters", "model.buffers")
        )
    assert keys["inner"]["decay_rounds"] == 7
    assert keys["model"]["config"] == LLAMA | {"vocab_size": 257}
    assert resolve(make(rounds=7, inner={"decay_rounds": 3}), LLAMA).inner.decay_rounds == 3


def test_resolving_drops_the_defaults_of_transformers_that_cannot_travel():
    full = {"_name_or_path": "", "time_step_limit": (0.0, math.inf), "sub": {"attn_impl": "torch", "a": 1}}
    assert resolve(make(), LLAMA | full).model.config == LLAMA | {"sub": {"a": 1}}


def test_the_run_id_survives_the_wire():
    spec = resolve(make(), LLAMA | {"id2label": {0: "é", 10: "b", 2: "c"}, "pair": (1, 2.0), "eps": 1e-6})
    arrived = from_wire(json.loads(json.dumps(to_wire(spec))))
    assert arrived == spec
    assert run_id(arrived) == run_id(spec)


def test_absent_keys_are_not_hashed():
    canonical = b'{"model":{"config":{"hidden_size":64,"model_type":"llama"}},"outer":{"lr":1.0}}'
    assert run_id(from_wire(wire(outer={"lr": 1}))) == hashlib.sha256(canonical).hexdigest()


def test_golden_run_id():
    """That of a spec founded without the keys that a release has added since."""
    stored = to_wire(resolve(make(outer={"lr": 0.7, "momentum": 0.7}), LLAMA | {"rms_norm_eps": 1e-6}))
    del stored["tokenizer_digest"]
    stored["model"] = {key: stored["model"][key] for key in ("config", "pretrained", "lora")}
    stored["data"] = {key: stored["data"][key] for key in ("source", "text_field", "seq_len")}
    for section, keys in {
        "inner": ("optimizer", "betas", "schedule"),
        "outer": ("optimizer", "density", "overlap"),
        "swarm": ("core_peers",),
        "eval": ("tokens",),
    }.items():
        stored[section] = {key: value for key, value in stored[section].items() if key not in keys}
    assert run_id(from_wire(stored)) == "9a25b72f02d3337b7f502a07dc28699b3afdf976dd1d8454be16736e7eac0cc4"


def test_the_run_id_follows_values_not_their_spelling():
    def identify(**keys):
        return run_id(resolve(make(**keys), LLAMA))

    assert identify() == identify(inner={"lr": "3e-3", "clip_norm": 1}, seed=0)
    assert identify() != identify(seed=1)


@pytest.mark.parametrize("keys", [{"spec_version": 2}, {"overlap": True}, {"inner": {"dropout": 0.1}}])
def test_a_later_releases_spec_asks_for_an_upgrade(keys):
    with pytest.raises(Failure, match="Upgrade diloco-peer on this machine") as caught:
        from_wire(wire(**keys))
    assert caught.value.exit_status == 1


@pytest.mark.parametrize("data", [None, [], "tiny", {}, {1: 2}, wire(rounds=0), wire(name="../up")])
def test_a_damaged_spec_is_a_failure_but_not_the_users(data):
    with pytest.raises(Failure) as caught:
        from_wire(data)
    assert caught.value.exit_status == 1


def test_differences_name_keys_that_both_sides_have():
    ours = resolve(make(), LLAMA | {"only_ours": 1})
    theirs = resolve(make(inner={"lr": 0.001}), LLAMA | {"hidden_size": 32, "only_theirs": 1})
    assert differences(ours, ours) == []
    assert differences(ours, theirs) == [
        "inner.lr: 0.003 here, 0.001 in the run",
        "model.config.hidden_size: 64 here, 32 in the run",
    ]
