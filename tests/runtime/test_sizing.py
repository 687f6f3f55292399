"""What founding chooses for a text: its sequences, epochs and rounds, and the validation text."""

import json

import numpy as np
import pytest

from peer.config.loading import load_spec
from peer.config.machine import MachineSettings
from peer.data.corpus import Corpus
from peer.model.evaluation import loss_with_error
from peer.runtime.launch import complete, disagreement
from tests.model.folders import save_model


@pytest.fixture
def found(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    base, path = save_model(tmp_path / "base", max_position_embeddings=1024), tmp_path / "chats.jsonl"

    def found(chats, words, *sets):
        turns = [[("user", f"Q{n}?"), ("assistant", "a" * words)] for n in range(chats)]
        records = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns]
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        asked = load_spec("finetune", [f"model.pretrained={base}", *sets])
        spec, _ = complete(asked, own_data=True, text=MachineSettings(data=[str(path)]))
        assert disagreement(asked, spec, own_data=True) == []
        plain = load_spec("finetune", [f"model.pretrained={base}"])
        assert len(disagreement(plain, spec, own_data=True)) == len(sets), "a trial passes for the real run"
        return spec.data.seq_len, spec.data.max_epochs, spec.inner.steps

    return found


def test_a_small_text_gets_short_sequences_many_epochs_and_short_rounds(found):
    seq_len, epochs, steps = found(50, 3)
    assert (seq_len, epochs) == (128, 20)
    assert steps < 10
    assert found(600, 300) == (512, 3, 37)


def test_long_chats_stay_whole_as_far_as_the_model_allows(found):
    assert found(20, 700)[0] == found(20, 1500)[0] == 1024


def test_what_is_given_stays(found):
    assert found(50, 20, "data.seq_len=64", "data.max_epochs=null", "inner.steps=7") == (64, None, 7)


@pytest.mark.parametrize(
    ("sets", "tokens"),
    [
        ([], 16_384),
        (["inner.steps=2000"], 2000 * 16 * 128 // 20),
        (["inner.steps=999999"], 262_144),
        (["eval.tokens=99"], 99),
    ],
)
def test_the_validation_text_grows_with_the_training_between_evaluations(sets, tokens):
    asked = load_spec("tiny", ["inner.batch_size=16", "data.seq_len=128", "eval.every_rounds=1", *sets])
    assert complete(asked, own_data=False)[0].validation_tokens == tokens


@pytest.mark.parametrize(("size", "held_out"), [(10**6, 16_384), (2**26, 65_536)])
def test_only_a_large_corpus_gives_up_more_text(size, held_out):
    corpus = Corpus("0" * 64, np.zeros(size, np.uint8), 1024, None, validation_tokens=65_536)
    assert corpus.validation().size == held_out


def test_the_error_of_a_loss_is_how_much_it_varies_between_samples_of_text():
    random = np.random.default_rng(0)
    texts = [np.repeat(random.integers(100, size=(64, 1)), 9, axis=1) for _ in range(400)]
    losses, errors = np.transpose([loss_with_error(np.mean, text) for text in texts])
    assert list(losses) == pytest.approx([text.mean() for text in texts])
    assert errors.mean() == pytest.approx(losses.std(), rel=0.1)
    assert loss_with_error(np.mean, texts[0][:1])[1] is None
