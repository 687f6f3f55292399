"""The saved tokenizer must agree with the corpus, or an exported model gets ids that it never saw."""

import hashlib

import numpy as np
import pytest
from transformers import AutoConfig, AutoTokenizer

from peer.data import tokenizer as tokenizer_module
from peer.data.bundle import bundle_of
from peer.data.corpus import open_corpus, open_packed
from peer.data.tokenizer import END_MARK, Tokenizer, tokenize
from tests.data.samples import END, PROSE, bpe_bundle, word_bundle
from tests.model.folders import CLOSE, START, TURN, tokenizer_with

# Every byte that UTF-8 can hold, and text that tokenizers like to tidy.
CODES = [*range(0x800), 0x800, *range(0x1000, 0xD001, 0x1000), 0xE000, *range(0xF000, 0x110000, 0x8000)]
TEXT = f" it 's  e\u0301 <|endoftext|> {END} ." + "".join(map(chr, CODES))


def test_byte_ids_are_the_corpus_ids_before_and_after_saving(tmp_path):
    ours = Tokenizer(None)
    assert (ours.digest, ours.end_token, ours.encode(TEXT).tolist()) == ("bytes", 256, list(TEXT.encode()))
    ours.pretrained().save_pretrained(tmp_path)
    for tokenizer in (ours.pretrained(), AutoTokenizer.from_pretrained(tmp_path, local_files_only=True)):
        ids = tokenizer(TEXT)["input_ids"]
        assert ids == list(TEXT.encode())
        assert [*ids, tokenizer.eos_token_id] == tokenize(TEXT.encode() + END_MARK).tolist()
        assert tokenizer.decode(ids) == TEXT
        assert (len(tokenizer), tokenizer.eos_token_id) == (257, 256)


def test_the_size_is_what_a_models_vocabulary_must_hold():
    assert (Tokenizer(None).size, Tokenizer(word_bundle(300)).size) == (257, 300)


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "qwen3"])
def test_a_bundles_ids_are_the_same_after_saving_beside_a_model(model_type, tmp_path):
    ours = Tokenizer(bpe_bundle())
    assert ours.digest == hashlib.sha256(bpe_bundle()).hexdigest()
    ours.pretrained().save_pretrained(tmp_path)
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    for tokenizer in (ours.pretrained(), AutoTokenizer.from_pretrained(tmp_path, local_files_only=True)):
        ids = tokenizer(TEXT + PROSE)["input_ids"]
        assert ids == ours.encode(TEXT + PROSE).tolist()
        assert tokenizer.decode(ids) == TEXT + PROSE
        assert tokenizer.eos_token_id == ours.end_token not in ids


def test_text_never_becomes_a_special_token_that_is_also_a_word():
    assert Tokenizer(word_bundle(10)).encode(f"w5 {END} w6 new").tolist() == [5, *[1] * len(END), 6, 1]


def test_an_empty_text_has_no_tokens():
    assert Tokenizer(None).encode("").size == Tokenizer(bpe_bundle()).encode("").size == 0


def test_cuts_between_words_change_no_token(monkeypatch):
    tokenizer = Tokenizer(bpe_bundle())
    whole = tokenizer.encode(PROSE).tolist()
    monkeypatch.setattr(tokenizer_module, "PASSAGE_BYTES", 50)
    assert tokenizer.encode(PROSE).tolist() == whole


@pytest.mark.parametrize("block", [1, 7, 51, 10_000])
def test_cuts_depend_only_on_the_text(block, monkeypatch):
    monkeypatch.setattr(tokenizer_module, "PASSAGE_BYTES", 50)
    texts = [PROSE[:500], "日本語" * 99, " " * 120, "x" * 50, "café\n" * 40]
    packed = b"".join(text.encode() + END_MARK for text in texts)
    blocks = [packed[at : at + block] for at in range(0, len(packed), block)]
    assert max(len(text.encode()) for batch in tokenizer_module.passages(blocks) for text, _ in batch) == 50

    tokenizer = Tokenizer(bpe_bundle())
    ids = np.concatenate(list(tokenizer.encode_packed(blocks))).tolist()
    assert ids == [id_ for text in texts for id_ in (*tokenizer.encode(text), tokenizer.end_token)]
    assert tokenizer.pretrained().decode(ids) == END.join([*texts, ""])


def packed_ids(tokenizer, *texts, block=1 << 20):
    packed = b"".join(text.encode() + END_MARK for text in texts)
    blocks = [packed[at : at + block] for at in range(0, len(packed), block)]
    return np.concatenate(list(tokenizer.encode_packed(blocks))).tolist()


@pytest.mark.parametrize("adds_start", [False, True])
@pytest.mark.parametrize("ending", ["", END, f"{END}\n"])
def test_rendered_chats_have_real_special_tokens_and_none_is_doubled(tmp_path, adds_start, ending):
    theirs = tokenizer_with(adds_start=adds_start)
    theirs.save_pretrained(tmp_path)
    text = f"{START}{TURN}user\nWho?{END}\n{TURN}assistant\nWe.{CLOSE}\nBye"
    ids = packed_ids(Tokenizer(bundle_of(str(tmp_path), pretrained=True)), text + ending, text + ending)
    assert ids == theirs.encode((text + END) * 2 + START * adds_start, add_special_tokens=False)


@pytest.mark.parametrize("bundle", [lambda: None, bpe_bundle])
def test_a_file_of_documents_with_end_tokens_between_them_and_a_peers_copy_of_it(tmp_path, bundle):
    tokenizer = Tokenizer(bundle())
    end, texts = tokenizer.decode([tokenizer.end_token], special=True), [PROSE[:40], PROSE[:50], PROSE[:60]]
    (tmp_path / "a.txt").write_text("".join(f"{text}\n{end}\n" for text in texts), encoding="utf-8")
    ours = open_corpus([str(tmp_path / "a.txt")], "utf-8", 1, tmp_path / "ours", tokenizer=tokenizer)
    theirs = open_packed(ours.text_path, ours.digest, 1, tmp_path / "theirs", tokenizer=tokenizer)
    (ids,) = tokenizer.encode_packed([ours.text_path.read_bytes()])
    assert (ids == tokenizer.end_token).sum() == 3
    assert [each.strip() for each in tokenizer.decode(ids.tolist(), special=True).split(end)] == [
        *(text.strip() for text in texts),
        "",
    ]
    assert ours.tokens == theirs.tokens == len(ids)
    assert packed_ids(tokenizer, f"a{end}", f"{end}b") == packed_ids(tokenizer, "a", "b")
    assert tokenizer.end_token not in tokenizer.encode(f"a{end}b")  # as for streamed text


@pytest.mark.parametrize("block", [1, 51, 10_000])
@pytest.mark.parametrize("bundle", [lambda: None, bpe_bundle])
def test_no_cut_falls_inside_a_special_token(monkeypatch, bundle, block):
    monkeypatch.setattr(tokenizer_module, "PASSAGE_BYTES", 50)
    tokenizer = Tokenizer(bundle())
    end = tokenizer.decode([tokenizer.end_token], special=True)
    texts = ["語" * 9 + "x" * length + end + "\n" for length in range(40)]
    assert packed_ids(tokenizer, *texts, block=block).count(tokenizer.end_token) == 40
    assert tokenizer.decode(packed_ids(tokenizer, *texts, block=block)) == "".join(
        text.removesuffix(end + "\n") for text in texts
    )
