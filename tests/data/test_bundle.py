"""What the founder puts in a bundle, and what a peer refuses in a stranger's."""

import json
import shutil

import pytest
from tokenizers import processors
from transformers import GPT2Config, LlamaConfig, PreTrainedTokenizerFast

from peer.data.bundle import MAX_BUNDLE_BYTES, bundle_of
from peer.data.tokenizer import Tokenizer
from peer.errors import BadInput, Failure
from tests.data.samples import END, PROSE, bpe_bundle, trained_bpe, word_bundle


def save(folder, backend=None, **options):
    PreTrainedTokenizerFast(tokenizer_object=backend or trained_bpe(), **options).save_pretrained(folder)
    return str(folder)


def test_a_bundle_is_the_same_from_any_place_layout_or_export(tmp_path):
    bundle = bundle_of(save(tmp_path / "a", eos_token=END, pad_token="<pad>"))
    moved = shutil.move(tmp_path / "a", tmp_path / "b") / "tokenizer.json"
    moved.write_text(json.dumps(json.loads(moved.read_text()), indent=7))
    assert bundle_of(str(moved.parent)) == bundle
    exported = Tokenizer(bundle).pretrained()
    assert (exported.eos_token, exported.pad_token, exported.bos_token) == (END, "<pad>", None)
    exported.save_pretrained(tmp_path / "c")
    assert bundle_of(str(tmp_path / "c")) == bundle


def test_nothing_is_added_cut_or_left_to_chance(tmp_path):
    backend = trained_bpe()
    expected = backend.encode(PROSE).ids
    backend.add_special_tokens([END])
    backend.post_processor = processors.TemplateProcessing(f"{END} $A", special_tokens=[(END, 300)])
    backend.enable_truncation(5)
    backend.model.dropout = 0.5
    tokenizer = Tokenizer(bundle_of(save(tmp_path, backend, eos_token=END)))
    assert tokenizer.encode(PROSE).tolist() == tokenizer.pretrained()(PROSE)["input_ids"] == expected


def test_a_folder_without_a_usable_tokenizer_is_refused(tmp_path):
    (tmp_path / "empty").mkdir()
    GPT2Config().save_pretrained(tmp_path / "gpt2")
    LlamaConfig().save_pretrained(tmp_path / "llama")
    save(tmp_path / "endless")
    save(tmp_path / "code", eos_token=END)
    settings = tmp_path / "code/tokenizer_config.json"
    own_code = {"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | own_code))
    for name, message in {
        **dict.fromkeys(["empty", "gpt2", "llama"], "holds no tokenizer"),
        "missing": "is not a folder",
        "endless/tokenizer.json": "is not a folder",
        "endless": "no end token",
        "code": "needs code of its own",
    }.items():
        with pytest.raises(BadInput, match=message):
            bundle_of(str(tmp_path / name))


def test_an_id_that_cannot_be_fetched_is_refused(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(BadInput, match=r"Can't get tokenizer nobody/nothing .*gated"):
        bundle_of("nobody/nothing")


def changed(path, value, bundle=None):
    content = node = json.loads(bundle or bpe_bundle())
    *parents, last = path.split("/")
    for key in parents:
        node = node[key]
    node[last] = value
    return json.dumps(content).encode()


MALFORMED = {
    "empty": lambda: b"",
    "binary": lambda: b"\xff\0",
    "deep": lambda: b"[" * 100_000,
    "large": lambda: bpe_bundle() + b" " * MAX_BUNDLE_BYTES,
    "newer": lambda: changed("format", 2),
    "code": lambda: changed("auto_map", {}),
    "argument": lambda: changed("special_tokens/tokenizer_file", "tokenizer.json"),
    "path": lambda: changed("tokenizer/model/vocab", "vocab.json"),
    "no end": lambda: changed("special_tokens/eos_token", None),
    "unknown end": lambda: changed("special_tokens/eos_token", "<other>"),
    "huge id": lambda: changed("tokenizer/model/vocab/far", 2**31),
    "dropout": lambda: changed("tokenizer/model/dropout", 0.5),
    "cuts": lambda: changed("tokenizer/truncation", {"max_length": 5, "strategy": "OnlyFirst", "stride": 0}),
    "panic": lambda: changed("tokenizer/normalizer", {"type": "Precompiled", "precompiled_charsmap": ""}),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_bundle_is_a_failure(name):
    with pytest.raises(Failure, match="tokenizer can't be used"):
        Tokenizer(MALFORMED[name]())


def test_a_bundle_that_fails_on_some_text_is_a_failure():
    tokenizer = Tokenizer(changed("tokenizer/model/unk_token", "absent", word_bundle(10)))
    with pytest.raises(Failure, match="tokenizer can't be used"):
        tokenizer.encode("new")
