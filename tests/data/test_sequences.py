"""Where packed texts end, and what a chat that is longer than a sequence keeps of its prompt."""

import json
import random

import numpy as np
import pytest

from peer.data.bundle import bundle_of
from peer.data.conversations import conversation
from peer.data.corpus import open_corpus
from peer.data.packing import SequencePacker, _windows, unpack
from peer.data.tokenizer import Tokenizer
from tests.data.test_chats import chat
from tests.model.folders import tokenizer_with

BYTES, END = Tokenizer(None), "<|endoftext|>"


@pytest.fixture(scope="module")
def starting(tmp_path_factory):
    """Its texts begin with a start token, and its end token is not that of a turn."""
    tokenizer_with(adds_start=True).save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return Tokenizer(bundle_of(str(folder), pretrained=True))


@pytest.fixture
def sequences_of(tmp_path):
    def read(records, packing, seq_len, tokenizer=BYTES):
        if not (path := tmp_path / "data.jsonl").exists():
            lines = [{"text" if isinstance(each, str) else "messages": each} for each in records]
            path.write_text("".join(json.dumps(line) + "\n" for line in lines))
        options = {"tokenizer": tokenizer, "packing": packing, "use": "sample"}
        return open_corpus([str(path)], "utf-8", seq_len, tmp_path / "cache", **options).first(1000)

    return read


def texts_in(sequences, tokenizer=BYTES):
    """For each sequence, the stretches that attend to one another. Padding is left out."""
    found = []
    for ids, learnt, boundaries in map(unpack, sequences):
        length = np.flatnonzero(learnt)[-1] + 1
        parts = np.split(ids[:length], np.flatnonzero(boundaries[: length - 1]) + 1)
        found.append([tokenizer.decode(part.tolist(), special=True) for part in parts])
    return found


def test_a_boundary_ends_each_text_and_no_turn_inside_a_chat(sequences_of):
    records = ["one", chat("a", "b", "c", "d"), chat("e", "f"), "two", "three"]
    first, second = (
        f"User:\na\nAssistant:\nb{END}User:\nc\nAssistant:\nd{END}",
        f"User:\ne\nAssistant:\nf{END}",
    )
    texts = [f"one{END}", first, second, f"two{END}", f"three{END}"]
    assert texts_in(sequences_of(records, "masked", 128)) == [texts]
    assert texts_in(sequences_of(records, "joined", 128)) == [["".join(texts)]]
    assert texts_in(sequences_of(records, "padded", 128)) == [
        texts[:1],
        [first],
        [second],
        ["".join(texts[3:])],
    ]


def test_plain_text_gains_boundaries_and_nothing_else(sequences_of):
    records = ["one", f"two{END}three", "four"]
    masked, joined = (sequences_of(records, packing, 19) for packing in ("masked", None))
    assert texts_in(masked) == [[f"{word}{END}" for word in ("one", "two", "three", "four")]]
    assert np.array_equal(unpack(masked).token_ids, joined)
    assert (masked >= 0).all()


def test_each_text_has_its_own_start_token(sequences_of, starting):
    records = [chat("a", "b"), "one", "two", chat("c", "d")]
    (texts,) = texts_in(sequences_of(records, "masked", 128, starting), starting)
    assert [text for text in texts if text != "<|start|>"] == [
        "<|start|><|turn|>user\na<|close|>\n<|turn|>assistant\nb<|close|>",
        "<|start|>one<|end|>",
        "<|start|>two<|end|>",
        "<|start|><|turn|>user\nc<|close|>\n<|turn|>assistant\nd<|close|>",
    ]


def test_a_document_that_spells_its_start_token_gets_no_second_one_after_a_chat(sequences_of, starting):
    (texts,) = texts_in(sequences_of([chat("a", "b"), "<|start|>one"], "masked", 128, starting), starting)
    assert texts[1:2] == ["<|start|>one<|end|>"]


def test_a_start_token_that_is_the_end_token_too_begins_each_masked_text(sequences_of, tmp_path):
    own = tokenizer_with()
    own.bos_token, own.add_bos_token = own.eos_token, True
    own.save_pretrained(tmp_path / "tokenizer")
    tokenizer = Tokenizer(bundle_of(str(tmp_path / "tokenizer"), pretrained=True))
    assert tokenizer.start_token == tokenizer.end_token
    (texts,) = texts_in(sequences_of(["one", "two", "<|end|>three"], "masked", 128, tokenizer), tokenizer)
    assert texts[1:3] == ["<|end|>two<|end|>", "<|end|>three<|end|>"]


@pytest.mark.parametrize("packing", ["masked", "padded", "joined"])
def test_an_answer_keeps_as_much_of_a_long_prompt_as_fits(sequences_of, packing):
    prompt = "".join(f"Rule {n}: keep the gate of pen {n} shut. " for n in range(1, 7)) + "Which pen is last?"
    whole = f"User:\n{prompt}\nAssistant:\nPen six.".encode()
    for seq_len in (54, 55, 88, len(whole)):
        ((ids, learnt, _),) = map(unpack, sequences_of([chat(prompt, "Pen six.")], packing, seq_len))
        assert ids.tolist() == [*whole, 256][-seq_len:]
        assert ids[learnt].tolist() == [*b"Pen six.", 256]


def test_every_part_of_a_long_chat_begins_with_the_start_token(starting):
    rows, messages = SequencePacker(starting, 16, "masked"), chat("why? " * 30, "because " * 30)
    ids, learnt, _ = unpack(np.concatenate([*rows.lay_out([conversation(messages, "")])]).reshape(-1, 16))
    assert set(ids[:, 0]) == {starting.start_token}
    assert rows.split == 1
    assert starting.decode(ids[learnt].tolist(), special=True) == ("because " * 30).strip() + "<|close|>"


@pytest.mark.parametrize("size", [2, 3, 16, 33])
def test_in_any_chat_each_token_is_learnt_once_with_its_prompt_and_at_a_bounded_cost(size):
    chance = random.Random(size)
    for _ in range(200):
        most = chance.choice([3, size, 3 * size])
        turns = [(chance.randint(1, most), chance.randint(1, most)) for _ in range(chance.randint(1, 9))]
        tokens = np.concatenate([[-1] * prompt + [1] * answer for prompt, answer in turns])
        windows = list(_windows(tokens, size))
        context = [
            (at, at - begin) for begin, first, end in windows for at in range(first, end) if tokens[at] > 0
        ]
        assert [at for at, _ in context] == np.flatnonzero(tokens > 0).tolist()
        assert all(seen >= min(at, size // 2) for at, seen in context)
        assert all(end - begin == min(size, end) for begin, _, end in windows)
        assert len(windows) <= (1 if len(tokens) <= size else 1 + 4 * len(tokens) / size)
        for end, (prompt, answer) in zip(np.cumsum(np.sum(turns, axis=1)), turns, strict=True):
            assert dict(context)[end - answer] >= min(prompt, size - answer)
