"""Founding on a pretrained model: every peer gets that very model, or the founder hears why not."""

import shutil

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from peer.config.loading import load_spec
from peer.config.machine import MachineSettings
from peer.config.spec import from_wire, run_id, to_wire
from peer.data.tokenizer import Tokenizer
from peer.errors import BadInput, Failure
from peer.inner.loop import InnerLoop
from peer.inner.parameters import FlatParameters, trained_parameters
from peer.model.export import TrainingRecord
from peer.model.files import on_hub
from peer.model.pretrained import frozen_digest
from peer.report.display import Display, SafeStream
from peer.runtime.export import export_of
from peer.runtime.launch import complete, disagreement
from peer.runtime.models import ModelLoader
from tests.data.samples import END
from tests.data.streams.hub import StandIn
from tests.model.folders import (
    CLOSE,
    FAMILIES,
    START,
    TURN,
    edit_config,
    files_of,
    logits_of,
    reference,
    save_model,
    tokenizer_with,
)
from tests.outer.test_state import flushing

SILENT = Display(0, SafeStream(None))
FULL = "model.lora=null"


def asked(model, *sets):
    return load_spec("finetune", [f"model.pretrained={model}", "data.seq_len=32", *sets])


def found(model, *sets):
    return from_wire(to_wire(complete(asked(model, *sets), own_data=True)[0]))


def both_models(spec, folder, frozen):
    """The founder's, and that of a newcomer who has only the spec, the frozen file and the shared state."""
    founder = ModelLoader(spec, frozen, SILENT, origin=str(folder)).initial().model
    newcomer = ModelLoader(spec, frozen, SILENT).awaiting_state().model
    shared = FlatParameters(founder)
    assert FlatParameters(newcomer).layout == shared.layout
    FlatParameters(newcomer).load(shared.read(0, shared.size))
    return founder, newcomer


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with StandIn() as stand_in:
        stand_in.aim(monkeypatch)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # It remembers an earlier endpoint.
        yield stand_in


@pytest.mark.parametrize("sets", [[], [FULL]], ids=["lora", "full"])
@pytest.mark.parametrize("family", FAMILIES)
def test_founder_and_newcomer_hold_the_pretrained_model_in_fp32(tmp_path, family, sets):
    folder = save_model(tmp_path / "model", family)
    spec = found(folder, *sets)
    assert str(tmp_path) not in spec.model_dump_json()
    assert (spec.model.frozen_digest is None) == (sets == [FULL] and family != "glm4_moe")
    for model in both_models(spec, folder, tmp_path / "frozen"):
        assert model.training
        assert {each.dtype for each in model.parameters()} == {torch.float32}
        added = {"lora_" in name or "trainable_tokens" in name for name in trained_parameters(model)}
        assert added == {not sets}
        assert torch.equal(logits_of(model), logits_of(reference(folder)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_frozen_base_is_exact_and_no_larger_than_its_checkpoint(tmp_path, dtype):
    folder = save_model(tmp_path / "model", dtype=dtype, shard="20KB")
    edit_config(folder, dtype="bfloat16")  # which may be untrue
    for model in both_models(found(folder), folder, tmp_path / "frozen"):
        assert torch.equal(logits_of(model), logits_of(reference(folder)))
    shards = list(folder.glob("*.safetensors"))
    assert len(shards) > 1
    assert (tmp_path / "frozen").stat().st_size <= sum(shard.stat().st_size for shard in shards)


def test_a_parameter_that_the_architecture_freezes_stays_frozen_and_pretrained(folder, tmp_path, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    build = LlamaRMSNorm.__init__

    def frozen(norm, *args, **options):
        build(norm, *args, **options)
        norm.weight.requires_grad_(False)

    monkeypatch.setattr(LlamaRMSNorm, "__init__", frozen)
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {"model.norm.weight": torch.rand(32)}, folder / "model.safetensors")
    for model in both_models(found(folder, FULL), folder, tmp_path / "frozen"):
        assert not any("norm" in name for name in trained_parameters(model))
        assert torch.equal(logits_of(model), logits_of(reference(folder)))


def test_embeddings_that_only_the_config_ties_stay_apart(tmp_path):
    folder = save_model(tmp_path / "model", tie_word_embeddings=False)
    expected = logits_of(reference(folder))
    edit_config(folder, tie_word_embeddings=True)
    for model in both_models(found(folder, FULL), folder, tmp_path / "frozen"):
        assert torch.equal(logits_of(model), expected)


def test_a_base_that_fails_its_digest_is_never_used(folder, tmp_path):
    spec, frozen = found(folder), tmp_path / "frozen"
    both_models(spec, folder, frozen)
    frozen.write_bytes(frozen.read_bytes()[:-1] + b"\1")
    with pytest.raises(Failure, match="missing or damaged"):
        ModelLoader(spec, frozen, SILENT).awaiting_state()
    other = save_model(tmp_path / "other", dtype=torch.float32)
    with pytest.raises(BadInput, match="does not name that folder as it was"):
        ModelLoader(spec, frozen, SILENT, origin=str(other)).initial()
    forged = spec.model_copy(update={"model": spec.model.model_copy(update={"frozen_digest": "0" * 64})})
    with pytest.raises(Failure, match="other frozen weights"):
        ModelLoader(forged, frozen, SILENT, origin=str(folder)).initial()


def test_a_hub_model_is_pinned_and_never_taken_from_a_local_folder(hub, saved, tmp_path, monkeypatch):
    commit = hub.add("club/tiny", files_of(saved))
    spec = found("club/tiny")
    assert (spec.model.revision, spec.model.branch, spec.tokenizer) == (commit, "main", "club/tiny")

    monkeypatch.chdir(tmp_path)
    hub.add("club/tiny", files_of(save_model(tmp_path / "club" / "tiny", dtype=torch.float32)))
    shutil.rmtree(tmp_path / "hub")
    said = []
    display = Display(0, SafeStream(None))
    monkeypatch.setattr(display, "prepare", lambda label, *_: said.append(label))
    newcomer = ModelLoader(spec, tmp_path / "frozen", display).awaiting_state().model
    assert torch.equal(logits_of(newcomer), logits_of(reference(saved)))
    assert "downloading club/tiny/model.safetensors" in said
    assert disagreement(asked("club/tiny"), spec, own_data=True) == []


def offer_broken_xet(hub, tmp_path, monkeypatch):
    hub.xet = True
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", False)


def test_weights_that_xet_fails_to_give_come_over_http(hub, saved, tmp_path, monkeypatch):
    hub.add("club/tiny", files_of(saved))
    offer_broken_xet(hub, tmp_path, monkeypatch)
    assert found("club/tiny").model.frozen_digest == found(saved).model.frozen_digest
    assert hub.xet_requests


@pytest.mark.parametrize("fault", ["gated", "xet and the CDN"])
def test_a_newcomer_whom_the_hub_refuses_asks_its_peers(hub, saved, tmp_path, monkeypatch, fault):
    hub.add("club/tiny", files_of(saved))
    spec = found("club/tiny")
    ModelLoader(spec, tmp_path / "founders", SILENT).initial()
    shutil.rmtree(tmp_path / "hub")
    if fault == "gated":
        hub.gated.add("club/tiny")
    else:
        on_hub("club/tiny", spec.model.revision)  # The config came before the fault.
        offer_broken_xet(hub, tmp_path, monkeypatch)
        hub.fault = "403"
        with pytest.raises(Failure, match=r"^Can't get the model.safetensors .*403(?!.*\.bin)"):
            ModelLoader(spec, tmp_path / "frozen", SILENT).initial()
        offer_broken_xet(hub, tmp_path, monkeypatch)
    offered = {("frozen", spec.model.frozen_digest): tmp_path / "founders"}
    monkeypatch.setattr(
        "peer.runtime.assets.FileClient.fetch",
        lambda _, kind, _folder, _size, digest, _progress: offered[kind, digest],
    )
    newcomer = ModelLoader(spec, tmp_path / "frozen", SILENT).awaiting_state().model
    assert torch.equal(logits_of(newcomer), logits_of(reference(saved)))


def test_a_newcomer_downloads_no_more_than_the_model_can_need(hub, saved, tmp_path, monkeypatch):
    hub.add("club/tiny", files_of(saved))
    spec = found("club/tiny")
    commit = hub.add("club/tiny", files_of(saved) | {"model.safetensors": bytes(10**6)})
    spec = spec.model_copy(update={"model": spec.model.model_copy(update={"revision": commit})})
    monkeypatch.setattr("peer.runtime.models.SPARE_DOWNLOAD_BYTES", 0)
    with pytest.raises(Failure, match="far larger"):
        ModelLoader(spec, tmp_path / "frozen", SILENT).initial()


@pytest.mark.parametrize("family", FAMILIES)
def test_adapters_train_and_both_exports_give_the_model_that_was_trained(tmp_path, family):
    folder = save_model(tmp_path / "model", family, tokenizer=tokenizer_with(None))
    spec, bundle = complete(asked(folder, "inner.lr=0.02", "inner.warmup_steps=0"), own_data=True)
    built = ModelLoader(spec, tmp_path / "frozen", SILENT, origin=str(folder)).initial()
    settings = MachineSettings(gradient_checkpointing=True, precision="bf16" if family == "llama" else "fp32")
    InnerLoop(built.model, spec, torch.device("cpu"), settings, print).step(np.arange(32)[None], 0, 0.0, bool)
    trained, history = logits_of(built.model), TrainingRecord(1, "", 0, {}, {}, {}, False)
    assert (trained - logits_of(reference(folder))).abs().max() > 0.01
    for name in ("adapter", "merged"):
        loader = ModelLoader(spec, tmp_path / "frozen", SILENT)
        export_of(loader, built, Tokenizer(bundle), history, {}, adapter=name == "adapter").export(
            tmp_path / name, print
        )
    for model in (
        reference(tmp_path / "merged"),
        PeftModel.from_pretrained(reference(folder), tmp_path / "adapter"),
    ):
        torch.testing.assert_close(logits_of(model), trained, atol=1e-5, rtol=1e-4)
    assert AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template is None, "it saw no chat"


def test_the_same_command_means_the_same_run_until_the_folder_changes(folder):
    spec = found(folder)
    assert run_id(found(folder)) == run_id(spec)
    assert disagreement(asked(folder), spec, own_data=True) == []
    assert disagreement(asked(folder, "model.lora.r=4"), spec, own_data=True) == [
        "model.lora.r: 4 here, 16 in the run"
    ]
    save_model(folder, dtype=torch.float32)
    assert "model.folder_digest" in disagreement(asked(folder), spec, own_data=True)[0]


def test_rates_are_safe_unless_given(saved):
    rates = [found(saved, *sets).inner.lr for sets in ([], [FULL], [FULL, "inner.lr=3e-3"])]
    assert rates == [5e-4, 5e-5, 3e-3]
    assert load_spec(None, [f"model.pretrained={saved}"]).name == "finetune"


@pytest.mark.parametrize(
    "change",
    [
        {"pretrained": "/home/somebody/model"},
        {"pretrained": "../model", "revision": "a" * 40},
        {"pretrained": "club/tiny", "revision": "main"},
        {"frozen_digest": None},
        {"config": {}},
        {"lora": {"target_modules": "(a+)+$"}},
    ],
)
def test_a_remote_spec_names_no_path_no_pattern_and_nothing_that_can_move(saved, change):
    wire = to_wire(found(saved))
    with pytest.raises(Failure):
        from_wire(wire | {"model": wire["model"] | change})


@pytest.mark.parametrize(
    ("sets", "cause"),
    [
        (["model.lora.target_modules=[q_proj, query]"], "query matches no layer.* q_proj, up_proj"),
        (["model.lora.target_modules=lm_head"], "lm_head is not a linear layer with a weight of its own"),
        (["model.lora.target_modules=mlp"], "mlp is not a linear layer"),
        (["model.lora.rank=4"], "Did you mean 'model.lora."),
        (["model.config={model_type: llama}"], "both given"),
        (["model.revision=main"], "is a folder"),
        (["tokenizer=bytes"], "other ids"),
    ],
)
def test_a_bad_key_is_refused_with_the_cause(saved, sets, cause):
    with pytest.raises(BadInput, match=cause):
        found(saved, *sets)


def test_a_sequence_past_the_context_is_refused(saved):
    with pytest.raises(BadInput, match=r"seq_len \(512\) is past the context of .* \(128\)"):
        complete(load_spec("finetune", [f"model.pretrained={saved}", "data.seq_len=512"]), own_data=True)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "needs remote code"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.BetterLlama"}}, "needs remote code"),
        ({"model_type": "llama99"}, "does not know"),
        ({"model_type": "t5"}, "not a causal language model"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantized"),
        ({"num_hidden_layers": 2}, "lacks model.layers.1"),
        ({"intermediate_size": 64}, "another shape for model.layers.0.mlp"),
    ],
)
def test_a_model_that_is_not_what_it_seems_is_refused(folder, changes, cause):
    edit_config(folder, **changes)
    with pytest.raises(BadInput, match=cause):
        found(folder)


def test_layers_that_the_config_leaves_out_are_not_dropped(tmp_path):
    edit_config(save_model(tmp_path, num_hidden_layers=2), num_hidden_layers=1)
    with pytest.raises(BadInput, match=r"no place for model\.layers\.1"):
        found(tmp_path)


def test_a_copy_of_code_that_transformers_has_is_ignored(folder):
    edit_config(folder, auto_map={"AutoModelForCausalLM": "modeling_llama.LlamaForCausalLM"})
    (folder / "modeling_llama.py").write_text("raise SystemExit('remote code ran')")
    assert "auto_map" not in found(folder).model.config


def test_unused_special_tokens_past_the_embedding_are_only_text(tmp_path):
    """Gemma 3 1B has such a token for images, and other models have one for padding."""
    tokenizer = tokenizer_with()
    folder = save_model(tmp_path / "model", tokenizer=tokenizer, vocab_size=len(tokenizer))
    plain = Tokenizer(complete(asked(folder), own_data=True)[1])
    tokenizer.add_special_tokens({"pad_token": "[PAD]", "extra_special_tokens": ["<image_soft_token>"]})
    tokenizer.save_pretrained(folder)
    spec, bundle = complete(asked(folder), own_data=True)
    assert bundle == plain.bundle
    assert Tokenizer(bundle).size == spec.model.config["vocab_size"] == len(tokenizer) - 2
    tokenizer.save_pretrained(apart := tmp_path / "tokenizer")
    assert disagreement(asked(folder, f"tokenizer={apart}"), spec, own_data=True) == []

    tokenizer.chat_template += "<image_soft_token>"
    tokenizer.save_pretrained(folder)
    with pytest.raises(BadInput, match="306 tokens, and the embedding"):
        found(folder)


def test_a_tokenizer_larger_than_the_embedding_is_refused(folder):
    tokenizer = tokenizer_with()
    tokenizer.add_tokens([f"new{n}" for n in range(9)])
    tokenizer.save_pretrained(folder)
    with pytest.raises(BadInput, match=r"313 tokens, and the embedding of .* only 312"):
        found(folder)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("model.safetensors", None, "no .bin"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1", "does not load"),
        ("config.json", None, "has no config.json"),
        ("config.json", b"{", "malformed"),
        ("adapter_config.json", b"{}", "holds an adapter"),
    ],
)
def test_a_broken_folder_is_refused(folder, name, content, cause):
    (folder / name).unlink(missing_ok=True)
    if content:
        (folder / name).write_bytes(content)
    with pytest.raises(BadInput, match=cause):
        found(folder)


def test_what_the_hub_will_not_give_is_refused(hub, saved):
    files = files_of(saved)
    hub.add("club/gated", files)
    hub.gated.add("club/gated")
    del files["model.safetensors"]
    hub.add("club/pickled", files | {"pytorch_model.bin": b""})
    hub.add(
        "club/escaping",
        files | {"model.safetensors.index.json": b'{"weight_map": {"a": "../a.safetensors"}}'},
    )
    for name, sets, cause in [
        ("club/unknown", [], "has no model club/unknown"),
        ("club/gated", [], "is gated"),
        ("club/pickled", [], "no .bin"),
        ("club/pickled", ["model.revision=v9"], "no revision v9"),
        ("club/escaping", [], "malformed"),
        ("./nowhere", [], "neither a folder nor a Hub id"),
    ]:
        with pytest.raises(BadInput, match=cause):
            found(name, *sets)


def test_the_frozen_digest_is_the_same_where_denormals_are_flushed():
    tensors = {"lost in bf16": torch.tensor([0, 1e-44]), "kept in bf16": torch.tensor([0, 2.0**-130])}
    plain = frozen_digest(tensors)
    with flushing():
        assert frozen_digest(tensors) == plain


@pytest.mark.parametrize("family", ["llama", "qwen3"], ids=["tied", "untied"])
def test_lora_teaches_a_base_model_to_stop_and_both_exports_hold_the_rows(tmp_path, family):
    folder, tokenizer = save_model(tmp_path / "model", family, initializer_range=0.2), tokenizer_with()
    special = sorted(tokenizer.convert_tokens_to_ids([END, START, TURN, CLOSE]))
    # Rows that were never trained are all alike, so that none of them can be the likeliest.
    weights = load_file(folder / "model.safetensors")
    for name in {"model.embed_tokens.weight", "lm_head.weight"} & weights.keys():
        weights[name][special] = weights[name][special[0]].clone()
    save_file(weights, folder / "model.safetensors")
    messages = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Me"}]
    question = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"]
    reply = tokenizer.encode(f"Me{CLOSE}")

    def tuned(*sets):
        spec, bundle = complete(asked(folder, "inner.lr=0.01", "inner.warmup_steps=0", *sets), own_data=True)
        built = ModelLoader(spec, tmp_path / "frozen", SILENT, origin=str(folder)).initial()
        loop = InnerLoop(built.model, spec, torch.device("cpu"), MachineSettings(), print)
        for _ in range(25):
            loop.step(np.array([[~each for each in question] + reply]), 0, 0.0, bool)
        return spec, bundle, built, loop.write(question, len(reply), reply[-1:])

    assert tuned("model.lora.trainable_tokens=[]")[-1] != reply
    spec, bundle, built, written = tuned()
    assert (list(spec.model.lora.trainable_tokens), written) == (special, reply)
    both_models(spec, folder, tmp_path / "frozen")
    trained, history = logits_of(built.model, question + reply), TrainingRecord(1, "", 0, {}, {}, {}, True)
    for name in ("adapter", "merged"):
        loader = ModelLoader(spec, tmp_path / "frozen", SILENT)
        export_of(loader, built, Tokenizer(bundle), history, {}, adapter=name == "adapter").export(
            tmp_path / name, print
        )
    for model in (
        reference(tmp_path / "merged"),
        PeftModel.from_pretrained(reference(folder), tmp_path / "adapter"),
    ):
        torch.testing.assert_close(logits_of(model, question + reply), trained, atol=1e-5, rtol=1e-4)


def test_no_rows_are_trained_where_the_model_ends_its_replies_or_the_run_is_older(folder, monkeypatch):
    wire = to_wire(found(folder))
    del wire["model"]["lora"]["trainable_tokens"]
    earlier = from_wire(wire)
    assert to_wire(earlier) == wire
    assert disagreement(asked(folder), earlier, own_data=True) == []
    assert disagreement(asked(folder, "model.lora.trainable_tokens=[5]"), earlier, own_data=True)
    assert all(
        ".lora_" in name
        for name, _ in FlatParameters(ModelLoader(earlier, folder, SILENT).hollow().model).layout
    )
    with pytest.raises(BadInput, match="has no token 99999"):
        found(folder, "model.lora.trainable_tokens=[99999]")

    # The last hidden state is its norm's bias, which points at the closing token's row.
    model, close = reference(save_model(folder, "gpt2")), tokenizer_with().convert_tokens_to_ids(CLOSE)
    model.transformer.ln_f.weight.data.zero_()
    model.transformer.ln_f.bias.data = 1e4 * model.lm_head.weight.data[close]
    model.save_pretrained(folder)
    assert found(folder).model.lora.trainable_tokens == ()
