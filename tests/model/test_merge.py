"""`peer.merge` on tiny models. transformers and peft alone say what its results should compute."""

import json
import random
import shutil
import signal

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from peer import merge as command
from peer.model import merge as merging
from peer.model import mixture
from peer.report.display import Display
from tests.model.folders import (
    TEMPLATE,
    edit_config,
    files_of,
    logits_of,
    reference,
    save_model,
    tokenizer_with,
)

ALPHABETS = {"a": "abcdefgh", "b": "0123456789", "c": "QRSTUVWXYZ"}
TWO = ["--expert", "a=a.txt", "--expert", "b=b.txt"]


def text_of(name, seed=0, words=150):
    choose = random.Random(seed).choices
    return " ".join("".join(choose(ALPHABETS[name], k=6)) for _ in range(words))


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("gc.freeze", lambda: None)
    for name in ALPHABETS:
        (tmp_path / f"{name}.txt").write_text(text_of(name))
    return tmp_path


@pytest.fixture(scope="module")
def tokenizer():
    return tokenizer_with()


@pytest.fixture
def make_base(here, tokenizer):
    def make_base(family="llama", **config):
        # With weights this large, every layer shows in the logits.
        config = {"num_hidden_layers": 2, "initializer_range": 0.2, "tokenizer": tokenizer} | config
        return save_model(here / "base", family, **config)

    return make_base


@torch.no_grad()
def tune(base, name, only="", noise=0.02):
    """A stand-in for tuning, which moves the weights that have `only` in their name."""
    model = reference(base)
    torch.manual_seed(ord(name[0]))
    for key, parameter in model.named_parameters():
        parameter += torch.randn_like(parameter) * noise * (only in key)
    folder = shutil.copytree(base, base.parent / name, ignore=shutil.ignore_patterns("model*"))
    model.save_pretrained(folder)
    return folder


@torch.no_grad()
def adapt(base, name, **settings):
    """Saves an adapter as peft does, without a tokenizer, and returns the adapted model."""
    model = get_peft_model(reference(base), LoraConfig(r=2, **{"target_modules": "all-linear"} | settings))
    for parameter in model.parameters():
        parameter += torch.randn_like(parameter) * 0.03 * parameter.requires_grad
    model.save_pretrained(base.parent / name, save_embedding_layers=False)
    return model


@pytest.fixture
def two(make_base):
    base = make_base()
    return tune(base, "a"), tune(base, "b")


def merged(*flags):
    assert command.main([*flags, "--out", "out"]) == 0
    model, report = AutoModelForCausalLM.from_pretrained("out", dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    return model


@pytest.fixture
def refusal(here, capsys):
    def refusal(*flags):
        capsys.readouterr()
        assert command.main([*flags, "--out", "out"]) == 2
        assert not (here / "out").exists()
        return capsys.readouterr().err

    return refusal


def assert_same_logits(one, other):
    torch.testing.assert_close(logits_of(one), logits_of(other), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "config", "form"),
    [
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}}, "mixtral"),
        ("llama", {"sliding_window": 4, "tie_word_embeddings": False}, "mixtral"),  # Llama ignores that key.
        ("mistral", {"sliding_window": 4}, "mixtral"),
        ("qwen2", {}, "qwen2_moe"),
        ("qwen3", {"attention_bias": True, "tie_word_embeddings": True}, "qwen3_moe"),
    ],
)
def test_a_mixture_of_identical_experts_computes_what_the_dense_model_does(make_base, family, config, form):
    dense = tune(make_base(family, **config), "a")
    model = merged("--expert", "a=a.txt", "a=b.txt", "a=c.txt")
    assert (model.config.model_type, model.config.num_experts) == (form, 3)
    assert_same_logits(model, reference(dense))
    assert AutoTokenizer.from_pretrained("out").chat_template == TEMPLATE
    assert "auto_map" not in json.loads((dense.parent / "out" / "config.json").read_text())


def test_unseen_text_of_each_kind_goes_to_its_own_expert(make_base, tokenizer, here, monkeypatch, capsys):
    monkeypatch.setattr(merging, "SHARD_BYTES", 30_000)
    base = make_base()
    experts = {name: reference(tune(base, name, only="mlp")) for name in ALPHABETS}
    shown = []
    monkeypatch.setattr(Display, "prepare", lambda _, label, done, total: shown.append((label, done / total)))
    (here / "c.txt").write_text(text_of("c", words=30))  # It must not be outvoted.
    model = merged(*TWO, "--expert", "c=c.txt")
    assert len(list(here.glob("out/model-*-of-*.safetensors"))) > 2
    for name in ALPHABETS:
        ids = tokenizer(text_of(name, seed=1, words=12)).input_ids
        gaps = {key: (logits_of(model, ids) - logits_of(each, ids)).norm() for key, each in experts.items()}
        assert 2.5 * gaps.pop(name) < min(gaps.values())
    progress = [part for label, part in shown if label == "Merging"]
    assert progress == sorted(set(progress))
    assert progress[0] < 0.5 < progress[-1] == 1
    assert "warning" not in capsys.readouterr().out


def test_routers_are_fitted_on_what_the_whole_model_gives_them(make_base, tokenizer, here, monkeypatch):
    seen, fit = [], mixture.fit_router
    monkeypatch.setattr(mixture, "fit_router", lambda *args: seen.append(args) or fit(*args))
    base = make_base()
    dense = [reference(tune(base, name, only="mlp")) for name in "ab"][1]
    (here / "b.txt").write_text(text := text_of("b", words=5) + "\n")
    merged(*TWO)
    inputs = []
    dense.model.layers[1].mlp.register_forward_pre_hook(lambda _, args: inputs.append(args[0][0]))
    logits_of(dense, [*tokenizer(text).input_ids, tokenizer.eos_token_id])
    features, owners = seen[1]
    torch.testing.assert_close(features[owners == 1], inputs[0], atol=1e-4, rtol=0)  # with no padding


@pytest.mark.parametrize(
    ("family", "method"), [("llama", "moe"), ("gpt2", "average"), ("mixtral", "average")]
)
def test_what_is_not_an_expert_is_the_mean(make_base, family, method):
    base = make_base(family)
    experts = [reference(tune(base, name)).state_dict() for name in ALPHABETS]
    result = merged(*TWO, "--expert", "c=c.txt", "--method", method).state_dict()
    for name in experts[0]:
        if method == "average" or ".mlp." not in name:
            torch.testing.assert_close(result[name], sum(each[name] for each in experts) / 3)


@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True, "use_rslora": True},
        {"trainable_token_indices": [5, 6]},
        {"modules_to_save": ["lm_head"]},  # which unties it
    ],
)
def test_an_adapter_counts_as_the_model_that_peft_makes_of_it(make_base, settings):
    adapted = adapt(make_base(), "a", **settings)
    assert_same_logits(merged("--expert", "a=a.txt", "a=b.txt"), adapted)


def test_a_tied_model_and_an_untied_one_give_an_untied_one(make_base):
    head = adapt(base := make_base(), "a", modules_to_save=["lm_head"]).merge_and_unload().lm_head.weight
    model, tied = merged("--expert", "base", "a", "--method=average"), reference(base).lm_head.weight
    torch.testing.assert_close(model.lm_head.weight, (head + tied) / 2)
    assert torch.equal(model.model.embed_tokens.weight, tied)


def test_paths_with_an_equals_sign_other_fields_and_half_precision(make_base, here, refusal):
    base = make_base(shard="20KB")
    tune(base, "lr=1")
    (here / "x=y.csv").write_text(f"one,other\n{text_of('a', words=5)},{text_of('a', words=5)}\n")
    flags = ["--expert", "lr=1=x=y.csv", "base=b.txt", "--dtype=bf16"]
    assert "--set data.text_field=NAME" in refusal(*flags)
    (here / "lr").mkdir()
    assert "lr and lr=1 are both folders. Put a / after" in refusal(*flags)
    flags[1] = "lr=1/=x=y.csv"
    merged(*flags, "--set=data.prompt_field=one", "--set=data.response_field=other")
    assert {each.dtype for each in load_file("out/model.safetensors").values()} == {torch.bfloat16}
    assert json.loads((here / "out/config.json").read_text())["dtype"] == "bfloat16"


def test_doubtful_input_gets_a_warning(make_base, capsys):
    tune(base := make_base(), "a", only="attn", noise=0.1)
    edit_config(base, use_cache=False)  # which is no difference
    (tune(base, "b", only="attn") / "chat_template.jinja").write_text(TEMPLATE + " ")
    merged("--expert", "a=a.txt", "b=a.txt")
    output = capsys.readouterr().out
    for words in (
        "are far apart",
        "b has another chat template",
        "given the same text",
        "same feed-forward layers",
    ):
        assert words in output


def test_bad_flags_are_refused(two, here, refusal):
    (here / "empty.txt").write_text("")
    (here / "hollow").mkdir()
    for flags, words in {
        "": "two or more",
        "b": "Give --expert b=DATA, or --method average",
        "b=": "names no text",
        "z=b.txt": "there is no folder 'z'",
        "b=gone.txt": "The text of b: gone.txt does not exist",
        "b=gone.txt --method=average": "gone.txt does not exist",
        "b=empty.txt": "empty of text",
        "hollow=b.txt": "hollow has no config.json",
        "b=b.txt --base=base": "--base is for adapters",
        "b=b.txt --set=inner.lr=1": "has no use in this command",
    }.items():
        message = refusal("--expert", "a=a.txt", *flags.split())
        assert words in message
        assert "--data" not in message


def test_an_earlier_result_is_never_replaced(two, here, capsys):
    merged(*TWO)
    before = files_of(here / "out")
    assert not any(name.startswith(".diloco-peer-partial") for name in before)
    assert command.main([*TWO, "--method=average", "--out=out"]) == 2
    assert "out is not empty" in capsys.readouterr().err
    assert files_of(here / "out") == before


def test_an_interrupted_merge_fails_and_leaves_nothing(two, here, monkeypatch):
    monkeypatch.setattr(merging, "SHARD_BYTES", 1)  # Some are written by then.
    monkeypatch.setattr(mixture, "fit_router", lambda *_: signal.raise_signal(signal.SIGINT))
    assert command.main([*TWO, "--out=out"]) == 1
    assert not (here / "out").exists()


def edit_weights(path, change):
    tensors = load_file(path)
    change(tensors)
    save_file(tensors, path, {"format": "pt"})


def other_values(folder):
    edit_weights(folder / "model.safetensors", lambda tensors: [t.normal_() for t in tensors.values()])


def not_finite(folder):
    edit_weights(folder / "model.safetensors", lambda t: t["model.norm.weight"][:1].fill_(torch.nan))


def other_vocabulary(folder):
    tokenizer = tokenizer_with()
    tokenizer.add_tokens(["more"])
    tokenizer.save_pretrained(folder)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (other_values, "they come from different bases"),
        (not_finite, "b has values that are not finite in model.norm.weight"),
        (other_vocabulary, "differ in their vocabulary"),
        (lambda b: tokenizer_with(adds_start=True).save_pretrained(b), "differ in their start or end token"),
        (lambda b: [each.unlink() for each in b.glob("token*")], "Save the model's tokenizer in b"),
        (lambda b: edit_config(b, intermediate_size=64), "differ in intermediate_size: 48 and 64"),
        (lambda b: edit_config(b, rms_norm_eps=0.1), "differ in rms_norm_eps"),
        (lambda b: edit_config(b, auto_map={"AutoModelForCausalLM": "own.Model"}), "needs remote code"),
        (lambda b: edit_weights(b / "model.safetensors", lambda t: t.pop("model.norm.weight")), "b lacks"),
        (lambda b: (b / "model.safetensors").write_bytes(b"cut short"), "is damaged"),
    ],
)
def test_models_that_dont_belong_together_are_refused(two, refusal, spoil, words):
    spoil(two[1])
    assert words in refusal(*TWO)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("gpt2", {}),
        ("llama", {"mlp_bias": True}),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}),
    ],
)
def test_an_architecture_with_no_mixture_form_is_offered_the_average(make_base, refusal, family, config):
    make_base(family, **config)
    message = refusal("--expert", "base=a.txt", "base=b.txt")
    assert "no form as a mixture of experts" in message
    assert "--method average" in message


def test_adapters_that_dont_fit_are_refused(make_base, here, refusal):
    adapt(base := make_base(), "a")
    adapt(tune(base, "c"), "b")
    assert "whose files differ" in refusal(*TWO)
    settings = json.loads((path := here / "b/adapter_config.json").read_text())
    settings["base_model_name_or_path"] = str(base)
    for change, words in [
        ({"base_model_name_or_path": None}, "Give that model as --base"),
        ({"base_model_name_or_path": "/gone"}, "neither a folder nor a Hub id"),
        ({"peft_type": "PROMPT_TUNING"}, "not a plain LoRA adapter"),
        ({"r": 3}, "does not fit"),
        ({"target_modules": ["q_proj"]}, "only one of them has"),
    ]:
        path.write_text(json.dumps(settings | change))
        assert words in refusal("--expert", "b=b.txt", "base=a.txt")
    path.write_text(json.dumps(settings))
    edit_weights(here / "b/adapter_model.safetensors", lambda tensors: tensors.popitem())
    assert "only one of them has" in refusal("--expert", "b=b.txt", "base=a.txt")


def test_an_adapter_that_merging_would_change_is_refused(make_base, refusal):
    adapt(make_base(), "a", target_modules=["embed_tokens"])
    assert "computes something else" in refusal("--expert", "a=a.txt", "base=b.txt")
