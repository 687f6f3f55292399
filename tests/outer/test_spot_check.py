"""What a spot check makes of updates whose relation to the gradient is known."""

import numpy as np
import pytest

from peer.outer import spot_check
from peer.outer.codecs import CODECS
from peer.outer.spot_check import Reference, choose_places, outcome_of
from tests.outer.samples import encoding_of, update_of

SIZE = 200_000
GRADIENT, MEAN, MOMENTUM, NOISE = np.random.default_rng(0).standard_normal((4, SIZE), np.float32)
HONEST = NOISE + 0.1 * GRADIENT + 0.5 * MEAN
UNLIKE = NOISE + 0.3 * GRADIENT * np.repeat(np.resize(np.float32([1, -1]), SIZE // 2000), 2000)
SPIKED = np.concatenate([HONEST[:-1], np.float32([1e4])])


def check(values, codec="int8", *, same_text=True, typical=0.1):
    encoding, places = encoding_of(codec, SIZE), choose_places(SIZE, np.random.default_rng(0))
    reference = Reference("commit", "corpus", places, GRADIENT[places], [MEAN[places], MOMENTUM[places]])
    evidence = reference.examine(encoding, update_of(encoding, values).decode)
    return outcome_of(evidence, typical, same_text=same_text)


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("sample", [SIZE, SIZE // 3], ids=["whole", "sampled"])
def test_honest_reversed_and_random_updates_are_told_apart(codec, sample, monkeypatch):
    monkeypatch.setattr(spot_check, "MAX_SAMPLE", sample)
    outcomes = [check(each, codec, typical=None) for each in (HONEST, -HONEST, NOISE)]
    assert outcomes == ["passed", "harmful", "unclear"]


@pytest.mark.parametrize(
    "values", [MEAN, -3 * MOMENTUM, MEAN + 0.5 * MOMENTUM], ids=["mean", "momentum", "step"]
)
def test_what_any_peer_knows_is_a_copy(values):
    assert check(values) == "copied"


def test_another_text_need_not_help_ours_but_must_be_more_than_noise_and_not_undo_it():
    assert check(UNLIKE) == "unclear"
    outcomes = [check(each, same_text=False) for each in (UNLIKE, UNLIKE - 0.04 * GRADIENT, NOISE, -HONEST)]
    assert outcomes == ["passed", "passed", "unclear", "harmful"]


def test_a_spike_is_seen_even_outside_the_sample(monkeypatch):
    monkeypatch.setattr(spot_check, "MAX_SAMPLE", SIZE // 10)
    assert check(SPIKED, "fp32") == "huge"


def test_an_update_of_zeros_does_not_pass():
    assert check(np.zeros(SIZE, np.float32)) == "unclear"
