"""A script's buffers: averaged as they are, whatever the codec and the outer step."""

from contextlib import suppress

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from peer import BadInput, export
from peer.inner.parameters import ScriptParameters, SharedBuffers, shareable_buffers
from peer.outer.aggregate import Aggregator
from peer.outer.codecs import CODECS
from peer.outer.encoding import CHUNK_VALUES, STATE_CHUNK_VALUES
from peer.outer.optimizer import SharedState
from peer.runtime import api
from tests.outer.samples import (
    encoding_of,
    joined,
    nesterov_step,
    update_of,
)
from tests.runtime.test_library import network, peer, take_step

INF, NAN, LOWEST = np.inf, np.nan, np.finfo(np.float32).min


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("parameters", [5, STATE_CHUNK_VALUES - 3])
def test_buffers_become_their_weighted_mean_and_count_in_no_norm(codec, parameters):
    shared, *local, expected = np.array(
        [
            [1e6, 1e-9, 1e-9, 1e-9, 1e-9],  # a variance that collapses
            [0, 7, 14, 28, 21],
            [1, 7, NAN, INF, 7],
            [3, NAN, NAN, NAN, 3],
            [INF, 2, 2, 2, 2],
            [-INF] * 5,
            [LOWEST] * 5,
            *([value] * 5 for value in np.random.default_rng(0).normal(size=CHUNK_VALUES)),
        ],
        np.float32,
    ).T

    def synced(buffers):
        size = parameters + buffers
        encoding = encoding_of(codec, size, buffers)
        weights = np.concatenate([np.ones(parameters, np.float32), shared])[:size]
        vectors = [np.concatenate([np.zeros(parameters, np.float32), each]) for each in local]
        gradients = [update_of(encoding, weights, v) for v in vectors]
        aggregator, state = Aggregator(encoding, [1, 2, 4]), SharedState(weights, np.zeros_like(weights))
        chunks = [aggregator.mean(n, [each.chunk(n) for each in gradients]) for n in range(encoding.chunks)]
        assert list(encoding.pieces(joined(encoding, chunks))) == chunks
        assert all(encoding.is_finite(*each) for each in enumerate(chunks))
        nesterov_step(state, encoding, joined(encoding, chunks), 0.7, 0.9)
        assert state.hash == SharedState(state.weights, state.momentum).hash
        return state.weights.tolist(), aggregator.squared_norms

    weights, norms = synced(0)
    assert synced(len(shared)) == (weights + expected.tolist(), norms)


def test_constants_stay_exact_in_any_precision():
    shared, model = np.array([0.1, -INF, LOWEST], np.float32), nn.Module()
    buffers = SharedBuffers(model, (("constant", (3,)),))
    for dtype in torch.bfloat16, torch.float16, torch.float64:
        constant = torch.tensor([0.1, -INF, float(LOWEST)], dtype=torch.float64).to(dtype)
        model.register_buffer("constant", constant.clone())
        buffers.load(shared)
        assert torch.equal(model.constant, constant)
        assert buffers.read(shared).tolist() == shared.tolist()


def trained(folder, model, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with peer(folder, model, optimizer, inner_steps=2, rounds=3, **options) as diloco:
        for step in diloco.batches(range(9)):
            diloco.step(loss=take_step(model, optimizer, step))
    return diloco


def exported(folder):
    assert export.main(["--dir", str(folder), "--out", str(folder / "out")]) == 0
    return load_file(folder / "out" / "model.safetensors")


def test_the_export_computes_what_the_trained_model_does(tmp_path):
    model, copy, inputs = network(), network(), torch.randn(4, 3)
    mask = torch.full((3, 3), -INF).triu(1)
    model.register_buffer("mask", mask.clone())
    model.register_buffer("cache", torch.zeros(2), persistent=False)
    trained(tmp_path, model, codec="int4", outer_lr=0.7, outer_momentum=0.9)
    tensors = exported(tmp_path)
    assert torch.equal(tensors.pop("mask"), mask)
    copy.load_state_dict(tensors)
    assert torch.equal(copy.eval()(inputs), model.eval()(inputs))


def test_a_newcomer_downloads_a_mask(tmp_path):
    model, newcomer, mask = network(), network(), torch.full((3, 3), -INF).triu(1)
    model.register_buffer("mask", mask)
    newcomer.register_buffer("mask", torch.zeros(3, 3))
    with (
        peer(tmp_path / "a", model) as founder,
        peer(tmp_path / "b", newcomer, initial_peers=founder.addresses),
    ):
        assert torch.equal(newcomer.mask, mask)


def test_a_run_that_was_founded_without_buffers_keeps_them_local(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(api, "shareable_buffers", lambda _: {})
        with peer(tmp_path, network(), inner_steps=2, rounds=3):
            pass
    model, again = network(), network()
    assert trained(tmp_path, model).round == trained(tmp_path, again).round == 3
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert exported(tmp_path).keys() == dict(model.named_parameters()).keys()


def test_a_buffer_may_be_replaced_or_resized_but_a_joiner_must_have_it(tmp_path):
    def with_scale(values):
        model = network()
        model.register_buffer("scale", values)
        return model

    model = with_scale(torch.arange(2.0))
    with suppress(KeyboardInterrupt), peer(tmp_path / "a", model, inner_steps=2) as founder:
        with pytest.raises(BadInput, match=r"scale is missing here and \(2,\) there"):
            peer(tmp_path / "b", network(), initial_peers=founder.addresses).__enter__()
        for values in torch.zeros(2), torch.tensor([3.0, 4]), *torch.ones(3, 5):
            model.scale = values
            founder.step()
        assert model.scale.tolist() == [1] * 5
        raise KeyboardInterrupt
    model = with_scale(torch.zeros(1).expand(2))
    with peer(tmp_path / "a", model):
        assert model.scale.tolist() == [3, 4]


def test_a_round_whose_steps_all_overlapped_the_last_sync_sends_the_buffers_that_they_left():
    model = nn.BatchNorm1d(2)
    parameters = ScriptParameters(model, [])
    parameters.share_buffers(tuple(shareable_buffers(model).items()))
    shared = parameters.vector()
    model(torch.arange(8.0).view(4, 2))
    learnt = parameters.vector()[4:].tolist()
    parameters.rebase(shared, ())
    assert model.running_mean.tolist() == [0, 0]
    assert parameters.reader()(4, 8).tolist() == learnt != shared[4:].tolist()
    parameters.return_remainder()
    assert parameters.reader()(4, 8).tolist() == shared[4:].tolist()
