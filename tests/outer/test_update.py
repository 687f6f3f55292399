"""A peer's update, and the error that int4 feeds back."""

import numpy as np
import pytest

from peer.outer.codecs import CHUNK_VALUES, CODECS, Encoding, from_bf16
from peer.outer.update import ErrorFeedback, Update
from tests.storage.samples import encoded, numbers

COUNT = 2 * CHUNK_VALUES + 7


def gradient_of(name, shared, local, carried=None):
    return Update(Encoding(name, len(shared))).encode(shared, lambda start, stop: local[start:stop], carried)


def sent(name, gradient):
    encoding = Encoding(name, COUNT)
    return np.concatenate([encoding.decode(chunk, gradient.chunk(chunk).result()) for chunk in range(3)])


@pytest.mark.parametrize("name", CODECS)
def test_it_is_shared_minus_local(name):
    shared, local = numbers(COUNT, 0), numbers(COUNT, 1)
    gradient = gradient_of(name, shared, local)
    assert b"".join(gradient.chunk(n).result() for n in range(3)) == encoded(
        Encoding(name, COUNT), shared - local
    )
    assert (gradient.residual is not None) == (name == "int4")


def test_what_int4_rounds_away_is_sent_later():
    wanted = np.full(COUNT, 0.01, np.float32)  # far below half a level
    wanted[::64] = 1
    total, carried = np.zeros(COUNT), None
    for _ in range(100):
        gradient = gradient_of("int4", wanted, np.zeros_like(wanted), carried)
        total += sent("int4", gradient)
        carried = gradient.residual
    np.testing.assert_allclose(total, 100 * wanted, atol=0.08)
    np.testing.assert_allclose(total + from_bf16(carried), 100 * wanted, atol=0.01)


def test_an_update_depends_on_neither_the_weights_nor_the_carried_error_once_it_is_made():
    shared, local = numbers(COUNT, 2), numbers(COUNT, 3)
    first = gradient_of("int4", numbers(COUNT, 0), numbers(COUNT, 1))
    carried = first.residual.copy()
    gradient = gradient_of("int4", shared, local, first.residual)
    np.testing.assert_array_equal(first.residual, carried)
    once, residual = sent("int4", gradient), gradient.residual.copy()
    shared[:] = local[:] = first.residual[:] = 0
    np.testing.assert_array_equal(sent("int4", gradient), once)
    np.testing.assert_array_equal(gradient.residual, residual)


@pytest.mark.parametrize(("state", "kept"), [("saved", True), ("later", False)])
def test_a_saved_residual_is_used_only_at_the_state_where_it_was_saved(state, kept):
    before, after = ErrorFeedback(), ErrorFeedback()
    before.committed(gradient_of("int4", numbers(COUNT, 0), numbers(COUNT, 1)))
    after.load_state_dict(before.state_dict("saved"))
    assert after.state_dict("later")[0] == "saved"  # It left again before any round began.
    after.begin_round(state)
    assert after.residual is (before.residual if kept else None)


def test_a_chunk_that_is_asked_for_is_encoded_first_and_each_only_once():
    update, read = Update(Encoding("int8", COUNT)), []
    asked = update.chunk(2)
    assert not asked.cancel()  # as when its attempt is given up
    update.chunk(2)
    for _ in range(2):
        update.encode(numbers(COUNT, 0), lambda start, _stop: read.append(start // CHUNK_VALUES) or 0)
    assert read == [2, 0, 1]
    assert asked.done()
