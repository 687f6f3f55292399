"""Presets, YAML files and --set, and what a user is told when they are wrong."""

import pytest

from peer.config import loading
from peer.config.loading import load_spec, override
from peer.config.spec import resolve, run_id
from peer.errors import BadInput

MODEL = "model:\n  config: {model_type: llama}\n"

EVERY_KEY = """
name: tiny
seed: 0
rounds: 30
model:
  config: {model_type: llama, hidden_size: 64, num_hidden_layers: 2,
           num_attention_heads: 2, intermediate_size: 128}
  pretrained: null
  lora: null
tokenizer: bytes
data: {source: builtin, text_field: text, seq_len: 128}
inner:
  steps: 50
  round_seconds: null
  batch_size: 8
  lr: 3.0e-3
  weight_decay: 0.1
  clip_norm: 1.0
  warmup_steps: 50
  decay_rounds: null
outer: {lr: 0.7, momentum: 0.9, codec: int8}
swarm: {min_peers: 1, grace_seconds: 2.0, timeout_seconds: 30.0, max_sync_seconds: 1800.0, access: open}
eval: {every_rounds: 1, prompts: []}
"""


@pytest.fixture
def load(tmp_path):
    def load(content, *sets):
        path = tmp_path / "run.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_spec(str(path), sets)

    return load


def test_the_default_is_the_tiny_preset_from_any_folder(tmp_path, monkeypatch):
    (tmp_path / "tiny").mkdir()
    monkeypatch.chdir(tmp_path)
    assert load_spec(None, []) == load_spec("tiny", [])
    assert load_spec(None, []).model.config["model_type"] == "llama"


def test_an_installed_wheel_has_its_presets_inside_the_package(tmp_path, monkeypatch):
    (tmp_path / "peer/presets").mkdir(parents=True)
    (tmp_path / "peer/presets/tiny.yaml").write_text(MODEL + "seed: 5")
    monkeypatch.setattr(loading, "__file__", str(tmp_path / "peer/config/loading.py"))
    assert load_spec(None, []).seed == 5


def test_the_defaults_are_the_documented_ones(load):
    written = load(EVERY_KEY)
    assert written.outer.momentum == 0.9
    left_out = load(MODEL, "outer.lr=0.7", "outer.momentum=0.9")
    config = written.model.config
    assert run_id(resolve(left_out, config)) == run_id(resolve(written, config))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(load, encoding):
    assert load(("# café" + EVERY_KEY).replace("\n", "\r\n").encode(encoding)) == load(EVERY_KEY)


def test_values_mean_what_people_mean(load):
    spec = load(
        "model: {config: {model_type: llama, rms_norm_eps: 1e-5}}\n"
        "name: 007\nseed: 080\nrounds: 1e3\ninner: {lr: 4e-4, steps: 050}\nouter:\n  # lr: 1\n"
    )
    assert (spec.name, spec.seed, spec.rounds) == ("007", 80, 1000)
    assert (spec.inner.lr, spec.inner.steps, spec.outer.lr) == (0.0004, 50, "auto")
    assert spec.model.config["rms_norm_eps"] == 0.00001


@pytest.mark.parametrize(
    ("assignment", "fix"),
    [
        ("outer.lr=atuo", "Give auto, or a number"),
        ("outer.lr=0", "a number above 0"),
        ("outer.lr=true", "Give a number"),
        ("outer.momentum=1", "a number below 1"),
        ("outer.momentum=.nan", "not allowed"),
    ],
)
def test_an_outer_setting_is_auto_or_a_number_in_range(assignment, fix):
    with pytest.raises(BadInput, match=fix) as caught:
        load_spec(None, [assignment])
    assert "\n" not in str(caught.value)


def test_an_odd_space_in_a_value_or_a_comment_stays(load):
    spec = load(MODEL + "eval:  #\u00a0note\n  prompts: [Qui\u00a0est là, '\u3000a']")
    assert spec.eval.prompts == ("Qui\u00a0est là", "\u3000a")


def test_set_changes_only_its_key(load):
    spec = load(
        MODEL + "rounds: 0\ninner: {steps: 9, round_seconds: 5}",
        *("name=123", "rounds=2", "inner.lr=4e-4", "inner.round_seconds=null", "swarm.min_peers=3"),
        "model.config.rope_parameters.rope_theta=1e4",
    )
    assert (spec.name, spec.rounds, spec.swarm.min_peers) == ("123", 2, 3)
    assert (spec.inner.steps, spec.inner.lr, spec.inner.round_seconds) == (9, 0.0004, None)
    assert spec.model.config == {"model_type": "llama", "rope_parameters": {"rope_theta": 10000.0}}


def test_override_leaves_the_original_alone(load):
    spec = resolve(load(MODEL), {"model_type": "llama", "hidden_size": 8})
    assert override(spec, ["model.config.hidden_size=16"]).model.config["hidden_size"] == 16
    assert spec.model.config["hidden_size"] == 8
    assert run_id(override(spec, [])) == run_id(spec)
    with pytest.raises(BadInput, match="--set: rounds: 0 is not allowed"):
        override(spec, ["rounds=0"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("# nothing\n", "is empty"),
        ("- rounds: 3", "holds no keys"),
        ("rounds=3", "holds no keys"),
        ("rounds: 3", "model: it is missing"),
        (MODEL + "inner:\n\tlr: 1", "line 4: not valid YAML"),
        (MODEL + "seed: !!python/name:os.getcwd", "line 3: not valid YAML"),
        (MODEL + "data:\u00a0\n  seq_len: 64", "line 3: there is an invisible no-break space (U+00A0)"),
        (
            (MODEL + "data:\r\n  seq_len:\u202f64").encode("utf-16"),
            "line 4: there is an invisible narrow no-",
        ),
        (MODEL + "data:\n\u3000seq_len: 64", "line 4: there is an invisible ideographic space"),
        (MODEL + "eval: {prompts: ['#',\u00a0b]}", "line 3: there is an invisible no-break space"),
        (MODEL + "---\nseed: 1", "single document"),
        (MODEL + "seed: 2025-13-01", "Put it in quotes"),
        (MODEL.encode() + b"# caf\xe9 \n", "Save it as UTF-8"),
        (MODEL + "inner:\n  lr: 1\n  lr: 2", "line 5: inner.lr is given twice, first on line 4"),
        ("model: {config: {model_type: a, model_type: b}}", "model.config.model_type is given twice"),
        ("model: {config: &loop {model_type: a, b: *loop}}", "nested more than"),
        ("model: {config: {model_type: a, auto_map: {}}}", "auto_map is not allowed"),
        (MODEL + "inner:\n  stpes: 1", "line 4: unknown key 'inner.stpes'. Did you mean 'inner.steps'?"),
        (MODEL + "inner: {seq_len: 1}", "Did you mean 'data.seq_len'?"),
        (MODEL + "momentum: 0.9", "Did you mean 'outer.momentum'?"),
        (MODEL + "inner.lr: 0.1", "on an indented line"),
        (MODEL + "inner: 5", "inner: 5 is not allowed. Give keys and values"),
        (MODEL + "rounds: true", "line 3: rounds: true is not allowed. Give a whole number"),
        (MODEL + "rounds:", "rounds: an empty value is not allowed"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(load, content, message):
    with pytest.raises(BadInput) as caught:
        load(content)
    assert "run.yaml" in str(caught.value)
    assert message in str(caught.value)
    assert "pydantic" not in str(caught.value)


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        ("rounds", "lacks a key or a value"),
        ("rounds=", "lacks a key or a value"),
        ("rounds=1 rounds=1", "rounds is given twice"),
        ("model.config.a=1 model.config={}", "model.config.a is given twice"),
        ("iner.lr=1", "Did you mean 'inner.lr'?"),
        ("batch-size=1", "Did you mean 'inner.batch_size'?"),
        ("inner=1", "whole section"),
        ("model.config.model_type.a=1", "model.config.model_type holds no keys"),
        ("model.config._name_or_path=x", "_name_or_path is not allowed"),
        ("rounds=[", "not valid YAML"),
        ("rounds=1.5", "Give a whole number"),
        ("inner.lr=0", "inner.lr: 0 is not allowed. Give a number above 0"),
        ("inner.lr=true", "Give a number"),
        ("inner.lr=0,003", "Give a number"),
        ("inner.clip_norm=.inf", "Give a finite number"),
        ("inner.round_seconds=.nan", "inner.round_seconds: nan is not allowed"),
        ("outer.momentum=1", "Give a number below 1"),
        ("swarm.min_peers=2049", "Give at most 2048"),
        ("swarm.timeout_seconds=0.5", "Give at least 1"),
        ("name=..", "cannot name a run"),
        ("name=a/b", "cannot name a run"),
        ("name=" + "a" * 65, "cannot name a run"),
    ],
)
def test_a_bad_set_is_named_with_the_cause(load, sets, message):
    with pytest.raises(BadInput) as caught:
        load(MODEL, *sets.split())
    assert "--set" in str(caught.value)
    assert message in str(caught.value)


def test_a_later_spec_version_is_refused():
    with pytest.raises(BadInput, match="not supported by this release"):
        load_spec(None, ["spec_version=2"])


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(BadInput, match=r"'tinny' is not a preset.*tiny"):
        load_spec("tinny", [])
    with pytest.raises(BadInput, match="is a folder"):
        load_spec(str(tmp_path), [])
