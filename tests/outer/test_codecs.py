import hashlib
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from peer.config.spec import OuterSpec
from peer.errors import PeerFault
from peer.outer.codecs import CODECS
from peer.outer.encoding import CHUNK_VALUES
from tests.outer.samples import encoding_of

each_codec = pytest.mark.parametrize("name", CODECS)
each_dense = pytest.mark.parametrize("name", [name for name, codec in CODECS.items() if not codec.sparse])
COUNTS = [1, 255, 256, 257, 1000, CHUNK_VALUES]
SMALLEST = 2.0**-149
repeatable = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def through(name, values):
    values = np.asarray(values, np.float32)
    return CODECS[name].decode(CODECS[name].encode(values), len(values))


def allowed_error(name, values):
    sizes = np.abs(np.asarray(values, np.float64))
    if name == "fp32":
        return 0 * sizes
    if name == "bf16":  # half a step of 8 significant bits, or of bf16's smallest denormal
        return np.maximum(sizes * 2.0**-8, 2.0**-134)
    block = {"int8": 256, "int4": 64, "int2": 256}[name]
    peaks = np.array([sizes[at - at % block :][:block].max() for at in range(len(sizes))])
    if name == "int2":  # The tests below bound it on average.
        return peaks * (1 + 2.0**-7) + 2.0**-133
    if name == "int4":  # half a level, with a scale that is rounded to bf16
        return peaks / 14 * (1 + 2.0**-7) + 7 * 2.0**-133
    return peaks / 254 * 1.0001 + 127 * SMALLEST  # half a level, and a denormal scale's rounding


def assert_close(name, values):
    values = np.asarray(values, np.float32)
    decoded = through(name, values)
    assert (decoded.dtype, decoded.shape) == (np.float32, values.shape)
    assert (np.abs(decoded.astype(np.float64) - values) <= allowed_error(name, values)).all()


@each_dense
@pytest.mark.parametrize("count", COUNTS)
def test_error_is_within_half_a_step_even_where_blocks_differ_in_size(name, count):
    scales = 10.0 ** (np.arange(count) // 256 % 9 - 6)
    assert_close(name, np.random.default_rng(count).normal(size=count) * scales)


@each_dense
@repeatable
@given(st.lists(st.floats(-(2.0**126), 2.0**126, width=32), min_size=1, max_size=300))
def test_error_bound_holds_for_any_finite_values(name, values):
    assert_close(name, values)


@each_dense
@pytest.mark.parametrize("peak", [1, 60, 127, 190, 1000, 2**22])
def test_denormals_stay_small_and_keep_their_sign(name, peak):
    values = np.linspace(-peak, peak, 300).round() * SMALLEST
    assert_close(name, values)
    assert (np.sign(through(name, values)) * np.sign(values) >= 0).all()


@pytest.mark.parametrize("count", COUNTS)
def test_sizes(count):
    sizes = {"fp32": 4 * count, "bf16": 2 * count, "int8": count + 4 * len(range(0, count, 256))}
    sizes["int4"] = 34 * len(range(0, count, 64))
    sizes["int2"] = 4 * len(range(0, count, 256)) + 2 * len(range(0, count, 8))
    sizes["topk"] = {1: 10, 255: 17, 256: 17, 257: 17, 1000: 43, CHUNK_VALUES: 569}[count]
    assert {name: codec.size(count) for name, codec in CODECS.items()} == sizes
    assert {name: len(codec.encode(np.ones(count, np.float32))) for name, codec in CODECS.items()} == sizes


@each_codec
def test_zeros_stay_zeros_alone_or_among_other_values(name):
    values = np.zeros(600)
    values[300] = 5
    assert np.flatnonzero(through(name, values)).tolist() == [300]


@each_dense
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("at", [0, 255, 599])
def test_a_value_that_is_not_finite_stays_so_and_spoils_only_its_block(name, poison, at):
    values = np.ones(600)
    values[at] = poison
    spoilt = np.flatnonzero(~np.isfinite(through(name, values)))
    assert at in spoilt
    assert set(spoilt // 256) == {at // 256}


@each_codec
def test_encoding_leaves_its_input_alone(name):
    values = np.arange(512, dtype=np.float32)
    CODECS[name].encode(values)
    assert values.tolist() == list(range(512))


def test_byte_layouts():
    values = np.array([127, -63.75, 0.25], np.float32)
    assert CODECS["fp32"].encode(values) == struct.pack("<3f", *values)
    assert CODECS["bf16"].encode(values) == struct.pack("<3H", 0x42FE, 0xC27F, 0x3E80)
    assert CODECS["int8"].encode(values) == struct.pack("<f3b", 1.0, 127, -64, 0)
    values = np.zeros(34, np.float32)
    values[[0, 1, 32, 33]] = 14, -2.4, -14, 5.5
    assert CODECS["int4"].encode(values) == struct.pack("<H2B30x", 0x4000, 0x97, 0x3F)
    values = np.array([1, -3, -8, 2], np.float32)  # The sizes are 2 and 8.
    assert CODECS["int2"].encode(values) == struct.pack("<2H2B", 0x4000, 0x4100, 0b0010_0000, 0b0110_0000)


@pytest.mark.parametrize("count", [200, CHUNK_VALUES])
def test_int2_loses_little_more_of_normal_values_than_the_best_two_bits(count):
    values = np.random.default_rng(0).normal(size=count)
    assert np.square(through("int2", values) - values).sum() < 0.122 * np.square(values).sum()  # best: 0.1175


@each_codec
def test_a_lone_members_gradient_loses_nothing_more_at_its_reducer(name):
    once = through(name, np.random.default_rng(0).normal(size=CHUNK_VALUES))
    np.testing.assert_allclose(through(name, once), once, rtol=1e-6)


@each_dense
@repeatable
@given(st.integers(1, 600), st.binary(min_size=1, max_size=64), st.sampled_from([0, 0, -1, 1, 4]))
def test_any_bytes_of_the_right_size_decode_and_all_others_are_a_fault(name, count, pattern, excess):
    size = CODECS[name].size(count) + excess
    data = (pattern * size)[:size]
    if excess:
        with pytest.raises(PeerFault):
            CODECS[name].decode(data, count)
    else:
        decoded = CODECS[name].decode(data, count)
        assert (decoded.dtype, decoded.shape) == (np.float32, (count,))


@each_dense
@pytest.mark.parametrize(
    "count", [1, CHUNK_VALUES - 1, CHUNK_VALUES, CHUNK_VALUES + 1, 2 * CHUNK_VALUES + 300]
)
def test_chunks_tile_the_values_and_the_bytes(name, count):
    encoding, values = encoding_of(name, count), np.arange(count, dtype=np.float32)
    pieces = [CODECS[name].encode(values[at : at + CHUNK_VALUES]) for at in range(0, count, CHUNK_VALUES)]
    encoded = b"".join(pieces)
    assert (encoding.chunks, encoding.nbytes) == (len(pieces), len(encoded))
    assert list(map(bytes, encoding.pieces(encoded))) == pieces
    decoded = np.concatenate([encoding.decode(chunk, piece) for chunk, piece in enumerate(pieces)])
    assert np.array_equal(decoded, through(name, values))
    leaves = b"".join(hashlib.sha256(piece).digest() for piece in pieces)
    assert encoding.digest(encoded) == hashlib.sha256(leaves).hexdigest()


def test_a_codec_needs_only_its_entry_in_the_table_for_a_spec_to_name_it(monkeypatch):
    with pytest.raises(ValueError, match="Use one of: fp32, bf16, int8, int4, int2, topk"):
        OuterSpec(codec="half")
    monkeypatch.setitem(CODECS, "half", CODECS["bf16"])
    assert encoding_of("half", 10).nbytes == 20
