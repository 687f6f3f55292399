"""A peer's outer gradient, and the error that int4 feeds back."""

import numpy as np
import pytest

from peer.outer.codecs import CHUNK_VALUES, CODECS, Encoding, from_bf16
from peer.outer.update import OuterGradient
from tests.storage.samples import encoded, numbers

COUNT = 2 * CHUNK_VALUES + 7


def gradient_of(name, shared, local, carried=None):
    return OuterGradient(Encoding(name, len(shared)), shared, lambda start, stop: local[start:stop], carried)


def sent(name, gradient):
    encoding = Encoding(name, COUNT)
    return np.concatenate([encoding.decode(chunk, gradient.chunk(chunk)) for chunk in range(3)])


@pytest.mark.parametrize("name", CODECS)
def test_it_is_shared_minus_local(name):
    shared, local = numbers(COUNT, 0), numbers(COUNT, 1)
    gradient = gradient_of(name, shared, local)
    assert b"".join(map(gradient.chunk, range(3))) == encoded(Encoding(name, COUNT), shared - local)
    assert (gradient.residue is not None) == (name == "int4")


def test_what_int4_rounds_away_is_sent_later():
    wanted = np.full(COUNT, 0.01, np.float32)  # far below half a level
    wanted[::64] = 1
    total, carried = np.zeros(COUNT), None
    for _ in range(100):
        gradient = gradient_of("int4", wanted, np.zeros_like(wanted), carried)
        total += sent("int4", gradient)
        carried = gradient.residue
    np.testing.assert_allclose(total, 100 * wanted, atol=0.08)
    np.testing.assert_allclose(total + from_bf16(carried), 100 * wanted, atol=0.01)


def test_a_retry_sends_the_same_bytes_and_leaves_the_carried_error_alone():
    first = gradient_of("int4", numbers(COUNT, 0), numbers(COUNT, 1))
    sent("int4", first)
    carried = first.residue.copy()
    gradient = gradient_of("int4", numbers(COUNT, 2), numbers(COUNT, 3), first.residue)
    once, residue = sent("int4", gradient), gradient.residue.copy()
    np.testing.assert_array_equal(sent("int4", gradient), once)
    np.testing.assert_array_equal(gradient.residue, residue)
    np.testing.assert_array_equal(first.residue, carried)
