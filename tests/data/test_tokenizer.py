"""The saved tokenizer must agree with the corpus, or an exported model gets ids that it never saw."""

import hashlib

import numpy as np
import pytest
from transformers import AutoConfig, AutoTokenizer

from peer.data import passages
from peer.data.tokenizer import Tokenizer
from peer.data.tokens import END_MARK, tokenize
from tests.data.samples import END, PROSE, bpe_bundle, word_bundle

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
    monkeypatch.setattr(passages, "PASSAGE_BYTES", 50)
    assert tokenizer.encode(PROSE).tolist() == whole


@pytest.mark.parametrize("block", [1, 7, 51, 10_000])
def test_cuts_depend_only_on_the_text(block, monkeypatch):
    monkeypatch.setattr(passages, "PASSAGE_BYTES", 50)
    texts = [PROSE[:500], "日本語" * 99, " " * 120, "x" * 50, "café\n" * 40]
    packed = b"".join(text.encode() + END_MARK for text in texts)
    blocks = [packed[at : at + block] for at in range(0, len(packed), block)]
    assert max(len(text.encode()) for batch in passages.passages(blocks) for text, _ in batch) == 50

    tokenizer = Tokenizer(bpe_bundle())
    ids = np.concatenate(list(tokenizer.encode_packed(blocks))).tolist()
    assert ids == [id_ for text in texts for id_ in (*tokenizer.encode(text), tokenizer.end_token)]
    assert tokenizer.pretrained().decode(ids) == END.join([*texts, ""])
