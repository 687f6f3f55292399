from contextlib import contextmanager

import numpy as np
import pytest
import torch

from peer.outer.aggregate import Aggregator
from peer.outer.codecs import CODECS
from peer.outer.encoding import (
    CHUNK_VALUES,
    LARGE_MODEL_VALUES,
    MAX_CHUNK_BYTES,
    STATE_CHUNK_VALUES,
)
from peer.outer.optimizer import SharedState, state_chunks
from tests.outer.samples import (
    decoded,
    encoded,
    encoding_of,
    nesterov_step,
)

COUNT = CHUNK_VALUES + 300


def normal(seed, count=COUNT, scale=1.0):
    return (np.random.default_rng(seed).normal(size=count) * scale).astype(np.float32)


@contextmanager
def flushing():
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush denormals")
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def tiny_product():
    return (np.array([1e-30], np.float32) * np.float32(1e-10)).view(np.uint32)[0]


@pytest.mark.parametrize("name", CODECS)
def test_step_is_torchs_nesterov_sgd_within_rounding(name):
    state, encoding = SharedState(normal(0), np.zeros(COUNT, np.float32)), encoding_of(name, COUNT)
    weights = torch.tensor(normal(0), dtype=torch.float64, requires_grad=True)
    sgd = torch.optim.SGD([weights], lr=0.7, momentum=0.9, nesterov=True)
    for seed in range(1, 6):
        gradient = encoded(encoding_of(name, COUNT), normal(seed))
        nesterov_step(state, encoding, gradient, 0.7, 0.9)
        weights.grad = torch.tensor(decoded(encoding, gradient), dtype=torch.float64)
        sgd.step()
    np.testing.assert_allclose(state.weights, weights.detach(), atol=1e-5, rtol=0)
    np.testing.assert_allclose(state.momentum, sgd.state[weights]["momentum_buffer"], atol=1e-5, rtol=0)


def test_step_rounds_each_product_and_sum_to_fp32():
    def rounded(values):
        return np.asarray(values).astype(np.float32).astype(np.float64)

    w, m, g, eta, mu = map(rounded, (normal(0), normal(1), normal(2), 0.7, 0.9))
    m = rounded(rounded(mu * m) + g)
    w = rounded(w - rounded(eta * rounded(g + rounded(mu * m))))
    state = SharedState(normal(0), normal(1))
    nesterov_step(state, encoding_of("fp32", COUNT), encoded(encoding_of("fp32", COUNT), normal(2)), 0.7, 0.9)
    assert np.array_equal(state.weights, w)
    assert np.array_equal(state.momentum, m)


@pytest.mark.parametrize("name", CODECS)
def test_step_gives_the_same_bits_when_the_caller_flushes_denormals(name):
    plain, flushed = (SharedState(normal(0, scale=1e-39), normal(1, scale=1e-39)) for _ in range(2))
    encoding, gradient = encoding_of(name, COUNT), encoded(encoding_of(name, COUNT), normal(2, scale=1e-38))
    nesterov_step(plain, encoding, gradient, 0.7, 0.9)
    assert tiny_product() != 0
    with flushing():
        nesterov_step(flushed, encoding, gradient, 0.7, 0.9)
        assert tiny_product() == 0, "the caller's setting must come back"
    assert flushed.weights.tobytes() == plain.weights.tobytes()
    assert flushed.momentum.tobytes() == plain.momentum.tobytes()


def test_a_denormal_rate_survives_a_caller_that_flushes():
    state, gradient = (
        SharedState(normal(0, scale=0), normal(1)),
        encoded(encoding_of("fp32", COUNT), normal(2)),
    )
    with flushing():
        nesterov_step(state, encoding_of("fp32", COUNT), gradient, 1e-40, 0.9)
    assert state.weights.any()


def test_step_keeps_the_hash_current():
    state = SharedState(normal(0), normal(1))
    before = state.hash
    nesterov_step(state, encoding_of("fp32", COUNT), encoded(encoding_of("fp32", COUNT), normal(2)), 0.7, 0.9)
    assert before != state.hash == SharedState(state.weights.copy(), state.momentum.copy()).hash


@pytest.mark.parametrize("count", [1, STATE_CHUNK_VALUES, 2 * STATE_CHUNK_VALUES + 5])
def test_state_chunks_cover_every_value_once(count):
    seen = {"weights": np.zeros(count), "momentum": np.zeros(count)}
    for name, span in state_chunks(count):
        seen[name][span] += 1
    assert all((times == 1).all() for times in seen.values())


def test_hash_sees_one_bit_of_weights_or_momentum_at_every_edge():
    count = 2 * STATE_CHUNK_VALUES + 5
    tensors = [normal(0, count), normal(1, count)]
    hashes = [SharedState(*tensors).hash, SharedState(*reversed(tensors)).hash]
    for tensor in tensors:
        for at in (0, 777, STATE_CHUNK_VALUES - 1, STATE_CHUNK_VALUES, 2 * STATE_CHUNK_VALUES, count - 1):
            for bit in (1, 1 << 31):
                tensor.view(np.uint32)[at] ^= bit
                hashes.append(SharedState(*tensors).hash)
                tensor.view(np.uint32)[at] ^= bit
    assert len(set(hashes)) == len(hashes)


@pytest.mark.parametrize(("name", "tolerance"), [("fp32", 1e-6), ("bf16", 0.02), ("int8", 0.02)])
def test_mean_is_weighted_by_tokens(name, tolerance):
    encoding, tokens = encoding_of(name, COUNT), [1000, 10, 3000]
    gradients = [encoded(encoding_of(name, COUNT), normal(seed)) for seed in range(3)]
    aggregator = Aggregator(encoding, tokens)
    parts = zip(*map(encoding.pieces, gradients), strict=True)
    result = decoded(encoding, b"".join(aggregator.mean(chunk, own) for chunk, own in enumerate(parts)))
    inputs = np.array([decoded(encoding, gradient) for gradient in gradients], np.float64)
    np.testing.assert_allclose(result, np.average(inputs, axis=0, weights=tokens), atol=tolerance, rtol=0)
    np.testing.assert_allclose(aggregator.squared_norms, (inputs**2).sum(axis=1), rtol=1e-5)


@pytest.mark.parametrize("name", CODECS)
@pytest.mark.parametrize("poison", [np.nan, -np.inf, 3e38])
def test_a_poisoned_part_shows_in_its_senders_norm_and_never_in_the_mean(name, poison):
    encoding, good, bad = encoding_of(name, 300), np.ones(300, np.float32), np.ones(300, np.float32)
    bad[7] = poison
    aggregator = Aggregator(encoding, [1, 1])
    parts = [CODECS[name].encode(each) for each in (good, bad)]
    assert np.isfinite(decoded(encoding, aggregator.mean(0, parts))).all()
    assert aggregator.squared_norms == [
        pytest.approx(9 if name == "topk" else 300, rel=0.01 if name == "int4" else 1e-6),
        np.inf,
    ]


@pytest.mark.parametrize("name", CODECS)
def test_a_large_models_chunks_and_threads_change_no_bit(name, monkeypatch):
    count = LARGE_MODEL_VALUES + 300
    encoding, values, (weights, momentum) = encoding_of(name, count), normal(0, count), normal(1, (2, count))
    mean = encoded(encoding, values)
    size = len(encoding.piece(mean, 0))
    assert size <= MAX_CHUNK_BYTES
    assert size > MAX_CHUNK_BYTES / 2 or encoding.count(0) == STATE_CHUNK_VALUES
    g = encoding.codec.decode(encoding.codec.encode(values), count)
    m = momentum * np.float32(0.9) + g
    expected = SharedState(weights - np.float32(0.7) * (g + np.float32(0.9) * m), m)

    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    state = SharedState(weights, momentum)
    nesterov_step(state, encoding, mean, 0.7, 0.9)
    assert state.hash == expected.hash == SharedState(weights, momentum).hash
