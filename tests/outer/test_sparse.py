"""topk's updates, and the sparse mean of them."""

import math
import struct

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from peer.config.spec import OuterSpec
from peer.errors import PeerFault
from peer.outer.aggregate import Aggregator
from peer.outer.codecs import CODECS, TopK
from peer.outer.encoding import CHUNK_VALUES, Encoding
from tests.model.conftest import device  # noqa: F401
from tests.outer.samples import chunks_of, encoding_of, update_of

TOPK, MEAN = CODECS["topk"].pair(0.03)
repeatable = settings(derandomize=True, deadline=None, database=None, max_examples=200)


def normal(count, seed=0):
    return np.random.default_rng(seed).normal(size=count).astype(np.float32)


def through(codec, values):
    return codec.decode(codec.encode(values), len(values))


@pytest.mark.parametrize("density", [0.001, 0.03, 0.25])
@pytest.mark.parametrize("count", [1, 33, 4095, 4096, 4097, CHUNK_VALUES, 65_536])
def test_each_tile_sends_its_largest_values_with_their_signs(count, density):
    values = normal(count) * np.float32(10) ** (np.arange(count) // 4096 % 3).astype(np.float32)
    sent = through(TopK(density), values)
    for at in range(0, count, 4096):
        tile, chosen = np.abs(values[at : at + 4096]), sent[at : at + 4096] != 0
        assert chosen.sum() == math.ceil(density * len(tile))
        assert tile[chosen].min() * (1 + 2**-11) >= tile[~chosen].max(initial=0)
    assert (sent * values >= 0).all()


def test_an_update_takes_under_three_tenths_of_a_bit_a_value_and_a_twelfth_of_int4s():
    count = 7 * CHUNK_VALUES + 3904
    size = sum(map(len, chunks_of(update_of(encoding_of("topk", count), normal(count)))))
    assert size == encoding_of("topk", count).usual_bytes(1)[0]
    assert 8 * size < 0.3 * count
    assert 12 * size < encoding_of("int4", count).nbytes


def test_the_spec_sets_the_density():
    encoding = Encoding(OuterSpec(codec="topk", density=0.125), 8192)
    assert np.count_nonzero(update_of(encoding, normal(8192)).decode(0)) == 1024
    with pytest.raises(ValueError, match=r"outer\.density would go unread"):
        OuterSpec(density=0.125)


def test_selection_on_the_device_gives_the_same_bytes(device):  # noqa: F811
    shared, local = normal(CHUNK_VALUES + 5), normal(CHUNK_VALUES + 5, 1)
    assert TOPK.encode_update(shared, torch.tensor(local, device=device)) == TOPK.encode(shared - local)


@pytest.mark.parametrize("codec", [TOPK, MEAN])
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_is_sent(codec, poison):
    values = normal(5000)
    values[77] = poison
    assert not np.isfinite(through(codec, values)[77])


def test_byte_layout():
    values = np.zeros(64, np.float32)
    values[[5, 50]] = 2, -8
    # With five low bits, the high ones are 0 and 1. So the bitmap is 101, and the planes 10 01 10 00 01.
    assert TOPK.encode(values) == struct.pack(
        "<I2B2H2B", 2, 0b101_10_01_1, 0b0_00_01_000, 0x4000, 0x4100, 64, 64
    )
    assert TOPK.encode(0 * values) == MEAN.encode(0 * values) == bytes(4)


@pytest.mark.parametrize(
    ("indices", "why"),
    [
        ([0b111_00000, 0], "3 indices for 2"),
        ([0b100_00000, 0], "1 indices for 2"),
        ([0b110_00000, 0], "repeated"),
        ([0b110_10000, 0], "out of order"),
        ([0b10001_010, 0b1_01_01_000], "beyond"),  # 63, of 60 values, which have four low bits
    ],
)
def test_wrong_indices_are_a_fault(indices, why):
    data, count = struct.pack("<I2B6x", 2, *indices), 60 if why == "beyond" else 64
    for look in (TOPK.check, TOPK.decode):
        with pytest.raises(PeerFault, match=why):
            look(data, count)


def test_an_update_with_more_values_than_the_runs_density_is_a_fault():
    with pytest.raises(PeerFault):
        TOPK.check(TopK(0.04).encode(normal(4096)), 4096)


@pytest.mark.parametrize("codec", [TOPK, MEAN])
@repeatable
@given(st.integers(1, 700), st.floats(0, 1), st.lists(st.integers(0, 10**6), max_size=3), st.integers(-1, 1))
def test_damaged_bytes_decode_or_are_a_fault_and_check_agrees(codec, count, share, flips, excess):
    data = bytearray(codec.encode(normal(count) * (np.random.default_rng(1).random(count) < share)))
    assert len(data) <= codec.size(count)
    for flip in flips:
        data[flip // 8 % len(data)] ^= 1 << flip % 8
    data = (data + b"x")[: len(data) + excess]
    try:
        codec.check(data, count)
    except PeerFault:
        assert flips or excess
        with pytest.raises(PeerFault):
            codec.decode(data, count)
    else:
        assert codec.decode(data, count).shape == (count,)


@pytest.mark.parametrize("members", [1, 2, 8, 32, 64])
def test_the_mean_keeps_every_value_that_was_sent_and_is_never_much_larger_than_int4s(members):
    encoding = encoding_of("topk", CHUNK_VALUES)
    updates = [update_of(encoding, normal(CHUNK_VALUES, seed)) for seed in range(members)]
    mean = Aggregator(encoding, range(1, members + 1)).mean(0, [update.chunk(0) for update in updates])
    expected = np.average([update.decode(0) for update in updates], axis=0, weights=range(1, members + 1))
    senders = np.average([update.decode(0) != 0 for update in updates], axis=0, weights=range(1, members + 1))
    expected[senders > 0] /= np.sqrt(senders[senders > 0])
    values = encoding.decode(0, mean)
    np.testing.assert_allclose(values, expected, rtol=0, atol=np.abs(expected).max() / 13.9)
    assert not values[expected == 0].any()
    assert len(mean) == pytest.approx(encoding.usual_bytes(members)[1], rel=0.03)
    assert len(mean) <= CODECS["int4"].size(CHUNK_VALUES) + 4
