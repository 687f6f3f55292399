"""A peer's update, and the rule that keeps what it did not send."""

from functools import partial

import numpy as np
import pytest
import torch

from peer.config.spec import OuterSpec
from peer.outer.aggregate import Aggregator
from peer.outer.codecs import CODECS
from peer.outer.encoding import CHUNK_VALUES
from peer.outer.optimizer import Nesterov, Rates, SharedState
from peer.outer.update import Update, local_shifts, overlap_share
from tests.outer.samples import chunks_of, encoding_of, joined, sent, update_of
from tests.storage.samples import numbers

COUNT = 2 * CHUNK_VALUES + 7


@pytest.mark.parametrize("name", CODECS)
def test_it_is_shared_minus_local_and_then_depends_on_neither(name):
    shared, local, encoding = numbers(COUNT, 0), numbers(COUNT, 1) / 3, encoding_of(name, COUNT)
    expected = [CODECS[name].encode((shared - local)[encoding.value_span(n)]) for n in range(3)]
    update = update_of(encoding, shared, local)
    shared[:] = local[:] = 0
    assert chunks_of(update) == expected


def take_round(encoding, state, locals, rates, members):
    """Changes `state` and `locals`, and returns the updates."""
    updates, outer = (
        [update_of(encoding, state.weights, own) for own in locals],
        Nesterov(OuterSpec(), encoding),
    )
    aggregator, parts = (
        Aggregator(encoding, [1] * members),
        zip(*map(chunks_of, updates[:members]), strict=True),
    )
    mean = joined(encoding, (aggregator.mean(*each) for each in enumerate(parts)))
    outer.step(state, mean, rates)
    for peer, own in enumerate(locals):
        descent = partial(outer.last_descent, state, mean, rates)
        for span, shift in local_shifts(encoding, descent, updates[peer] if peer < members else None):
            own[span] += shift
    return updates


@pytest.mark.parametrize("name", CODECS)
def test_local_weights_keep_exactly_what_the_commit_lacks(name):
    encoding, state = encoding_of(name, COUNT), SharedState(numbers(COUNT, 0), numbers(COUNT, 1))
    locals = [numbers(COUNT, 2 + peer) / 3 for peer in range(3)]
    before = [state.weights - own for own in locals]
    updates = take_round(encoding, state, locals, Rates(0.7, 0.9), members=2)
    expected = [before[0] - sent(updates[0]), before[1] - sent(updates[1]), before[2]]
    np.testing.assert_allclose([state.weights - own for own in locals], expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize(("name", "behind"), [("int4", 0.08), ("int2", 0.1), ("topk", 1.5)])
def test_what_a_codec_leaves_out_is_sent_later(name, behind):
    progress = np.full(4096, 0.01, np.float32)  # far below half a level, and never among the largest
    progress[::64] = 1
    encoding, local = encoding_of(name, len(progress)), np.zeros_like(progress)
    state = SharedState(local.copy(), local.copy())
    for _ in range(300):
        local += progress
        take_round(encoding, state, [local], Rates(1, 0), members=1)
    np.testing.assert_allclose(state.weights[1::64], 3, atol=behind)


def test_a_chunk_that_is_asked_for_is_encoded_first_and_each_only_once():
    update, read = Update(encoding_of("int8", COUNT)), []
    asked = update.request(2)
    assert not asked.cancel()  # as when its attempt is given up
    update.request(2)
    for _ in range(2):
        update.encode(
            numbers(COUNT, 0), lambda start, _: read.append(start // CHUNK_VALUES) or torch.zeros(())
        )
    assert read == [2, 0, 1]
    assert asked.done()


@pytest.mark.parametrize(
    ("overlap", "peers", "sync_seconds", "share"),
    [
        ("auto", 4, 20, 0.5),
        ("auto", 1, 20, 0),  # alone
        ("auto", 4, 0.9, 0),  # short
        ("auto", 4, 120, 0),  # longer than the round's training
        (True, 1, 0, 1),
        (False, 4, 20, 0),
    ],
)
def test_auto_overlaps_only_where_that_pays(overlap, peers, sync_seconds, share):
    assert overlap_share(OuterSpec(overlap=overlap), peers, 100, sync_seconds) == share
