"""What a model.config resolves to and builds, and what is refused."""

import json

import pytest
import torch
from torch.nn.utils import parameters_to_vector

from peer.config.spec import RunSpec
from peer.errors import BadInput, Failure
from peer.model import device
from peer.model.build import build_model, resolve_model_config


def test_a_resolved_config_is_complete_portable_and_final(resolve, base, tokenizer):
    config = resolve(base, vocab_size=50_000, eos_token_id=2, dtype="bfloat16", architectures=["X"])
    assert (config["vocab_size"], config["eos_token_id"], config["pad_token_id"]) == (257, 256, None)
    assert config["initializer_range"] == 0.02
    assert not {"transformers_version", "dtype", "architectures"} & set(config)
    assert not [key for key in config if key.startswith("_")]
    assert RunSpec(model={"config": config}).model.config == json.loads(json.dumps(config)) == config
    assert resolve_model_config(config, tokenizer, 16) == config == resolve(base)


def test_aliases_and_legacy_keys_take_effect(resolve):
    assert resolve("gpt2")["n_embd"] == 16
    assert resolve(rope_theta=500.0)["rope_parameters"]["rope_theta"] == 500
    assert resolve(model_type="gpt_neox", rotary_pct=0.5)["rope_parameters"]["partial_rotary_factor"] == 0.5


def test_the_callers_config_is_left_alone(resolve):
    rope = {"rope_type": "linear", "factor": 2.0}
    resolve(rope_scaling=rope)
    assert rope == {"rope_type": "linear", "factor": 2.0}


def test_an_infinite_default_travels_as_json(tokenizer):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_heads": 2, "head_dim": 16, "n_groups": 1}
    config = resolve_model_config({"model_type": "mamba2", "chunk_size": 4, **sizes}, tokenizer, 16)
    travelled = json.loads(RunSpec(model={"config": config}).model_dump_json())["model"]["config"]
    assert resolve_model_config(travelled, tokenizer, 16) == config
    assert build_model(travelled, 0).config.time_step_limit[1] == float("inf")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "lama"}, "unknown model_type 'lama'. Did you mean 'llama'"),
        ({"model_type": "t5"}, "not a causal"),
        ({"model_type": "gemma3"}, "gemma3_text"),
        ({"hiden_size": 8}, "hiden_size'. Did you mean 'model.config.hidden_size'"),
        ({"temperature": 0.5}, "unknown key"),
        ({"attribute_map": {}}, "unknown key"),
        ({"base": "gpt2", "rope_theta": 5.0}, "unknown key"),
        ({"base": "gpt2", "n_embd": 32}, "two names"),
        ({"base": "gpt2", "num_attention_heads": 3}, "divisible"),
        ({"base": "gpt2", "max_position_embeddings": 15}, r"seq_len \(16\).*n_positions"),
        ({"num_attention_heads": 3}, "not a multiple"),
        ({"num_attention_heads": 0}, "num_attention_heads: 0"),
        ({"num_key_value_heads": 3}, "does not divide"),
        ({"hidden_size": 18}, "even"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers: 0"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"attention_dropout": 1.5}, "attention_dropout"),
        ({"hidden_act": "sulu"}, "sulu"),
    ],
)
def test_a_bad_config_is_refused(resolve, changes, message):
    with pytest.raises(BadInput, match=message):
        resolve(**changes)


def test_a_seed_gives_the_same_fp32_model_in_train_mode(make_model, base):
    state = torch.get_rng_state()
    models = [make_model(base, seed) for seed in (1, 1, 2**63 - 1)]
    first, again, other = (parameters_to_vector(model.parameters()) for model in models)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert (first.dtype, first.device.type) == (torch.float32, "cpu")
    assert all(module.training for module in models[0].modules())
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "key", ["auto_map", "attn_implementation", "_attn_implementation", "name_or_path", "quantization_config"]
)
def test_a_config_cannot_name_code_or_paths(resolve, key):
    with pytest.raises(BadInput, match=f"{key} is not allowed"):
        build_model(resolve() | {key: "eager"}, 0)


def test_a_later_releases_keys_are_dropped_and_its_models_ask_for_an_upgrade(resolve):
    assert not hasattr(build_model(resolve() | {"added_later": 1}, 0).config, "added_later")
    with pytest.raises(Failure, match="upgrade") as caught:
        build_model({"model_type": "llama99"}, 0)
    assert caught.value.exit_status == 1


def test_a_model_that_would_learn_to_copy_is_refused(make_model, tokenizer):
    make_model(model_type="bert")
    with pytest.raises(BadInput, match="not a causal"):
        make_model(model_type="bert", is_decoder=False, initializer_range=0.2)
    bart = {"model_type": "bart", "d_model": 16, "decoder_layers": 1, "decoder_ffn_dim": 16}
    with pytest.raises(BadInput, match="not a causal"):
        build_model(resolve_model_config(bart, tokenizer, 16), 0)


def test_a_model_too_large_fails_before_it_is_allocated(resolve):
    with pytest.raises(Failure, match="GB of memory") as caught:
        build_model(resolve(hidden_size=2**22), 0)
    assert caught.value.exit_status == 1


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    (tmp_path / "none").write_text("max\n"), (tmp_path / "some").write_text("1000\n")
    monkeypatch.setattr(device, "_CONTAINER_LIMITS", [tmp_path / name for name in ("no", "none", "some")])
    assert device.machine_bytes() == 1000


def test_a_nested_key_is_checked_too(tokenizer):
    with pytest.raises(BadInput, match=r"Did you mean 'model\.config\.attn_config\.alibi'"):
        resolve_model_config({"model_type": "mpt", "attn_config": {"alibbi": True}}, tokenizer, 16)
