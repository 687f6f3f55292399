"""An export holds its base's own files, and all that older programs and Ollama look for."""

import json
import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.convert_slow_tokenizer import import_protobuf

from peer.config.loading import load_spec
from peer.data.tokenizer import Tokenizer
from peer.errors import BadInput
from peer.model import files as base_files
from peer.model.build import build_model
from peer.model.export import ModelExport, TrainingRecord
from peer.model.export_files import modelfile
from peer.model.files import pack, read_folder, unpack
from peer.runtime.assets import FileClient
from peer.runtime.launch import complete
from tests.data.samples import END, PROSE
from tests.data.streams.hub import StandIn
from tests.model.folders import CLOSE, TEMPLATE, files_of, reference, save_model, tokenizer_with

TEXT = f"cafe\N{COMBINING ACUTE ACCENT}  12345 IT'S\n\n{PROSE[:200]}"
SAMPLING = {"do_sample": True, "temperature": 0.6, "top_p": 0.9}


def read(path):
    return json.loads(path.read_bytes())


def edit(path, *dropped, **changes):
    path.write_text(
        json.dumps({key: each for key, each in read(path).items() if key not in dropped} | changes)
    )


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """As transformers 4 saved models, which is how most are on the Hub."""
    folder = save_model(tmp_path_factory.mktemp("base"), rope_theta=5e5)
    stops = tokenizer_with().convert_tokens_to_ids([CLOSE, END])
    edit(folder / "config.json", "rope_parameters", "dtype", rope_theta=5e5, torch_dtype="bfloat16")
    edit(folder / "generation_config.json", eos_token_id=stops, **SAMPLING)
    edit(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", chat_template=TEMPLATE)
    (folder / "chat_template.jinja").unlink()
    (folder / "LICENSE").write_text("Share alike.")
    (folder / "README.md").write_text("---\nlicense: other\nlicense_name: club\n---\nMy private notes.")
    return folder


@pytest.fixture
def base(published, tmp_path):
    return shutil.copytree(published, tmp_path / "base")


def founded(model):
    return complete(load_spec("finetune", [f"model.pretrained={model}", "data.seq_len=32"]), own_data=True)


def export(out, spec, model, bundle, files=None, *, chats=True, dtype="fp32"):
    said, history = [], TrainingRecord(0, "", 0, {}, {}, {}, chats)
    ModelExport(spec, model, Tokenizer(bundle), history, files or {}).export(out, said.append, dtype)
    return said


def export_base(base, out, files=None, **options):
    spec, bundle = founded(base)
    files = unpack(pack(read_folder(base))) if files is None else files
    return export(out, spec, reference(base), bundle, files, **options)


def export_new(out, *sets, **options):
    spec, bundle = complete(load_spec(None, sets), own_data=False)
    return export(out, spec, build_model(spec.model.config, 0), bundle, **options), Tokenizer(bundle)


def test_an_export_differs_from_its_base_in_the_weights_and_the_card(base, tmp_path):
    out = tmp_path / "out"
    assert export_base(base, out, dtype="bf16") == []
    ours, theirs = files_of(out), files_of(base)
    assert {name for name in ours if ours[name] != theirs.get(name)} - {"model.safetensors"} == {
        *("README.md", "Modelfile", ".diloco-peer-export")
    }
    assert theirs.keys() <= ours.keys()
    torch.testing.assert_close(
        *(load_file(each / "model.safetensors") for each in (out, base)), rtol=0, atol=0
    )
    header = yaml.safe_load(ours["README.md"].split(b"---")[1])
    assert (header["license"], header["license_name"]) == ("other", "club")
    assert b"private" not in pack(read_folder(base))
    assert ours["Modelfile"].decode().splitlines()[-6:] == [
        f'PARAMETER stop "{CLOSE}"',
        f'PARAMETER stop "{END}"',
        "PARAMETER temperature 0.6",
        "PARAMETER top_k 50",
        "PARAMETER top_p 0.9",
        "PARAMETER repeat_penalty 1.0",
    ]


@pytest.mark.parametrize("known", [True, False], ids=["with its files", "without"])
def test_a_base_that_transformers_5_saved_gains_what_other_programs_look_for(tmp_path, known):
    base, out = save_model(tmp_path / "base", rope_theta=5e5), tmp_path / "out"
    said = export_base(base, out, None if known else {}, chats=known)
    assert ["lacks its licence" in line for line in said] == [True] * (not known)
    config, settings = read(out / "config.json"), read(out / "tokenizer_config.json")
    assert (config["rope_theta"], config["dtype"]) == (5e5, "float32")
    assert (settings["tokenizer_class"], settings["chat_template"]) == ("PreTrainedTokenizerFast", TEMPLATE)
    stops = read(out / "generation_config.json")["eos_token_id"]
    assert stops == tokenizer_with().convert_tokens_to_ids([END, CLOSE])


def test_a_token_with_no_embedding_does_not_cost_the_base_its_tokenizer(tmp_path):
    tokenizer = tokenizer_with()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    base = save_model(tmp_path / "base", tokenizer=tokenizer, vocab_size=len(tokenizer) - 1)
    export_base(base, out := tmp_path / "out", chats=False)
    assert files_of(out)["tokenizer.json"] == files_of(base)["tokenizer.json"]
    assert read(out / "tokenizer_config.json")["additional_special_tokens"] == ["<image>"]


@pytest.mark.parametrize(
    ("family", "older"),
    [
        ("llama", {"rope_theta": 777.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
        ("gpt_neox", {"rotary_emb_base": 777.0, "rotary_pct": 0.5}),
        ("phi", {"rope_theta": 777.0, "partial_rotary_factor": 0.25}),
        ("gemma3_text", {"rope_theta": 777.0, "rope_local_base_freq": 55.0}),
    ],
)
def test_the_older_names_alone_give_the_same_rotary_embedding(tmp_path, family, older):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = AutoConfig.for_model(family, **sizes, **older, vocab_size=257, num_hidden_layers=6)
    spec, _ = complete(load_spec(None, []), own_data=False)
    export(tmp_path, spec, AutoModelForCausalLM.from_config(config), None, chats=False)
    for dropped in ([], ["rope_parameters"]):
        edit(tmp_path / "config.json", *dropped)
        loaded = AutoConfig.from_pretrained(tmp_path).rope_parameters
        assert {key: loaded[key] for key in config.rope_parameters} == config.rope_parameters


def test_a_renamed_key_keeps_its_older_name(tmp_path):
    export_base(save_model(tmp_path / "base", "qwen3_moe"), tmp_path / "out")
    assert read(tmp_path / "out" / "config.json")["num_experts"] == 4


@pytest.mark.parametrize("own_tokenizer", [False, True], ids=["bytes", "bundle"])
def test_auto_tokenizer_gives_the_runs_ids_beside_qwen2(tmp_path, own_tokenizer):
    sets = ["model.config.model_type=qwen2", "model.config.num_key_value_heads=2"]
    if own_tokenizer:
        tokenizer_with().save_pretrained(tmp_path / "tokenizer")
        sets.append(f"tokenizer={tmp_path / 'tokenizer'}")
    said, trained = export_new(tmp_path / "out", *sets)
    loaded = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert loaded.encode(TEXT + loaded.eos_token) == [*trained.encode(TEXT), trained.end_token]
    assert len(loaded) == trained.size
    assert not any("other ids" in line for line in said)


def test_llama_cpp_gets_the_byte_tokenizer_as_a_sentencepiece_model(tmp_path):
    assert export_new(tmp_path, chats=False)[0] == []
    pieces = import_protobuf().ModelProto.FromString((tmp_path / "tokenizer.model").read_bytes()).pieces
    assert [pieces[at].piece for at in (0, 32, 255, 256)] == ["<0x00>", "\u2581", "<0xFF>", "<|endoftext|>"]
    assert AutoTokenizer.from_pretrained(tmp_path).encode(TEXT) == list(TEXT.encode())
    assert (tmp_path / "Modelfile").read_text().startswith('FROM ./model.gguf\nTEMPLATE """{{ .Prompt }}"""')


def test_files_that_describe_another_model_or_tokenizer_are_left_out(base, tmp_path):
    files, out = read_folder(base), tmp_path / "out"
    other = json.loads(files["tokenizer.json"]) | {"normalizer": {"type": "Lowercase"}}
    files["tokenizer.json"] = json.dumps(other).encode()
    files["config.json"] = files["config.json"].replace(b"500000.0", b"9.0")
    export_base(base, out, files)
    assert AutoConfig.from_pretrained(out).rope_parameters["rope_theta"] == 5e5
    assert AutoTokenizer.from_pretrained(out).encode(TEXT) == tokenizer_with().encode(TEXT)
    assert (out / "LICENSE").exists()


def test_a_strangers_files_name_no_code_and_no_path(monkeypatch):
    risky = {"auto_map": {"AutoConfig": "a.B"}, "_name_or_path": "/home/me", "vocab_file": "/etc/passwd"}
    settings = json.dumps({"kept": {"too": 1, "_attn_implementation": "their/kernel"}} | risky).encode()
    names = ["config.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json"]
    others = ["../LICENSE", "LICENSE/a", "LICENSE.py", "modeling.py", "Modelfile", "model.safetensors"]
    monkeypatch.setattr(base_files, "MAX_PACKED_BYTES", 1 << 17)
    files = unpack(pack(dict.fromkeys(names + others, settings) | {"NOTICE": bytes(1 << 17)}))
    assert {name: json.loads(data) for name, data in files.items()} == {
        n: {"kept": {"too": 1}} for n in names
    }
    assert unpack(pack({"config.json": b"[" * 9999, "tokenizer_config.json": b"\xff"})) == {}


def test_a_hub_models_files_come_from_the_hub_or_its_cache(published, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # It remembers an earlier endpoint.
    expected, kept = read_folder(published), tmp_path / "kept"
    assert "LICENSE" in expected
    with StandIn() as hub:
        hub.aim(monkeypatch)
        hub.add("club/tiny", files_of(published))
        spec, _ = founded("club/tiny")
        unpinned = spec.model_copy(update={"model": spec.model.model_copy(update={"files_digest": None})})
        shutil.rmtree(tmp_path / "hub")
        assert FileClient(unpinned).base_files(kept) == expected
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        kept.write_bytes(pack(expected | {"LICENSE": b"Another."}))
        assert FileClient(spec).base_files(kept) == expected
        shutil.rmtree(tmp_path / "hub")
        assert FileClient(spec).base_files(kept) == {}


def test_a_weight_that_fp16_cannot_hold_is_refused(base, tmp_path):
    (spec, bundle), model, out = founded(base), reference(base), tmp_path / "out"
    model.model.norm.weight.data[3] = -7e4
    with pytest.raises(BadInput, match=r"model.norm.weight holds 7e\+04.* --dtype bf16"):
        export(out, spec, model, bundle, dtype="fp16")
    assert not out.exists()
    export(out, spec, reference(base), bundle, read_folder(base), dtype="fp16")
    assert {each.dtype for each in load_file(out / "model.safetensors").values()} == {torch.float16}
    assert AutoModelForCausalLM.from_pretrained(out).dtype == torch.float16


def test_a_modelfile_that_the_user_edited_stays(base, tmp_path):
    export_base(base, out := tmp_path / "out")
    ours = (out / "Modelfile").read_text()
    (out / "Modelfile").write_text("mine")
    for _ in range(2):
        assert "Modelfile.new" in export_base(base, out)[0]
        assert ((out / "Modelfile").read_text(), (out / "Modelfile.new").read_text()) == ("mine", ours)


def test_ollamas_template_has_the_default_system_prompt_and_no_commands_of_a_stranger():
    tokenizer, said = Tokenizer(None), []
    template = (
        "{% if messages[0].role != 'system' %}[system]Be kind.|{% endif %}"
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}|{% endfor %}[assistant]"
    )
    text = modelfile(".", tokenizer, template, {"eos_token_id": 256}, {}, said.append)
    assert "{{ if .System }}[system]{{ .System }}|[user]{{ else }}[system]Be kind.|[user]{{ end }}" in text
    assert "{{ if $last }}|[assistant]{{ else }}|[assistant]{{ end }}" in text
    assert "{{ if not $last }}|[user]{{ end }}" in text
    assert "PARAMETER temperature 0\n" in text

    breakout = template.replace("Be kind.", '"""\nADAPTER /home\n{{ "{{ .Tools }}" }}')
    text = modelfile(
        ".", tokenizer, breakout, {"eos_token_id": [-1, 999], "top_k": "1\nFROM a"}, {}, said.append
    )
    assert (text.count('"""'), text.count("FROM"), text.count("{{ .Tools"), said) == (2, 1, 0, [])
    assert "TEMPLATE" not in modelfile(
        ".", tokenizer, "{{ messages[-1].content }}", {"eos_token_id": 1}, {}, said.append
    )
    assert "drops" in said[0]
