"""Codecs turn an update into bytes: 4 a value in fp32, 2 in bf16, 1.016 in int8 and 0.531 in int4.

An update is cut into chunks that are encoded alone, so its bytes do not depend on who reduces what.
`Encoding` says where each chunk lies. Only decoding has to give the same bits on every machine, because all
peers decode the bytes that one reducer encoded. Codecs have no state, and any thread may use them.

To add a codec, subclass `Codec`, enter it in `CODECS`, and add its name to `CodecName` in peer/types.py.
CONTRIBUTING.md lists the tests and pages that must follow.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from peer.errors import PeerFault

CHUNK_VALUES = 16_384
# A chunk costs about 0.2 ms whatever its size, so large models have larger ones where the codec is small.
# Small models don't, as they would have too few to share among their reducers.
LARGE_MODEL_VALUES = 2**22
STATE_CHUNK_VALUES = 65_536  # The outer step works on, and hashes, this many values at a time.
MAX_CHUNK_BYTES = 65 * 1024
_SMALLEST_NORMAL = np.float32(2.0**-126)  # numpy 2.2's finfo warns while denormals are flushed.

Floats = NDArray[np.float32]
Bytes = bytes | bytearray | memoryview


class Codec(ABC):
    """Encodes one chunk. Values that are not finite must stay so, for the reducer to notice."""

    large_chunk_values: int  # It must divide STATE_CHUNK_VALUES, and its encoding must fit MAX_CHUNK_BYTES.
    feeds_error_back = False  # whether a sender adds what rounding took to its next update

    @abstractmethod
    def size(self, count: int) -> int:
        """The bytes that `count` values take, or the most that they can."""

    def fits(self, length: int, count: int) -> bool:
        """Override it for chunks that vary in length. Such a codec can encode updates, but not means."""
        return length == self.size(count)

    @abstractmethod
    def encode(self, values: Floats) -> bytes: ...

    @abstractmethod
    def _decode(self, data: Bytes, count: int) -> Floats: ...

    def decode(self, data: Bytes, count: int) -> Floats:
        if not self.fits(len(data), count):
            raise PeerFault(f"sent {len(data)} bytes for a chunk of {self.size(count)}")
        with np.errstate(all="ignore"):
            return self._decode(data, count)


class Fp32(Codec):
    large_chunk_values = CHUNK_VALUES

    def size(self, count: int) -> int:
        return 4 * count

    def encode(self, values: Floats) -> bytes:
        return values.astype("<f4", copy=False).tobytes()

    def _decode(self, data: Bytes, count: int) -> Floats:
        return np.frombuffer(data, "<f4")


class Bf16(Codec):
    large_chunk_values = 2 * CHUNK_VALUES

    def size(self, count: int) -> int:
        return 2 * count

    def encode(self, values: Floats) -> bytes:
        return to_bf16(values).astype("<u2", copy=False).tobytes()

    def _decode(self, data: Bytes, count: int) -> Floats:
        return from_bf16(np.frombuffer(data, "<u2"))


class Int8(Codec):
    """One fp32 scale for each block, then one signed byte for each value."""

    BLOCK = 256
    large_chunk_values = 4 * CHUNK_VALUES

    def size(self, count: int) -> int:
        return 4 * -(-count // self.BLOCK) + count

    def encode(self, values: Floats) -> bytes:
        blocks = _in_blocks(values, self.BLOCK)
        with np.errstate(all="ignore"):
            scales = _largest(blocks) / np.float32(127)
            levels = _levels(blocks, scales, 127)
        return scales.astype("<f4", copy=False).tobytes() + levels[: len(values)].tobytes()

    def _decode(self, data: Bytes, count: int) -> Floats:
        scales = np.frombuffer(data, "<f4", -(-count // self.BLOCK))
        return _scaled(np.frombuffer(data, np.int8, offset=scales.nbytes), scales, self.BLOCK)[:count]


class Int4(Codec):
    """One bf16 scale for each block, then two signed values to a byte.

    The low halves of the bytes hold the first half of the values, and the high halves the rest.
    """

    BLOCK = 64
    large_chunk_values = 4 * CHUNK_VALUES
    feeds_error_back = True

    def size(self, count: int) -> int:
        return (2 + self.BLOCK // 2) * -(-count // self.BLOCK)

    def encode(self, values: Floats) -> bytes:
        blocks = _in_blocks(values, self.BLOCK)
        with np.errstate(all="ignore"):
            scales = to_bf16(_largest(blocks) / np.float32(7))
            low, high = _levels(blocks, from_bf16(scales), 7).view(np.uint8).reshape(2, -1)
        return scales.astype("<u2", copy=False).tobytes() + bytes(low & 15 | high * 16)

    def _decode(self, data: Bytes, count: int) -> Floats:
        scales = np.frombuffer(data, "<u2", -(-count // self.BLOCK))
        pairs = np.frombuffer(data, np.int8, offset=scales.nbytes)
        return _scaled(np.concatenate([pairs * 16, pairs]) >> 4, from_bf16(scales), self.BLOCK)[:count]


def to_bf16(values: Floats) -> NDArray[np.uint16]:
    import torch  # Commands that only read a folder should not wait for it to load.

    return (
        torch.from_numpy(np.require(values, requirements="W"))
        .bfloat16()
        .view(torch.int16)
        .numpy()
        .view(np.uint16)
    )


def from_bf16(bits: NDArray[np.uint16]) -> Floats:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _in_blocks(values: Floats, block: int) -> Floats:
    if short_by := -len(values) % block:
        values = np.pad(values, (0, short_by))
    return values.reshape(-1, block)


def _largest(blocks: Floats) -> Floats:
    """Magnitudes sort as their bits do, with NaN on top, and integers compare several times faster."""
    magnitudes = blocks.view(np.int32).reshape(-1) & 0x7FFFFFFF
    starts = np.arange(0, blocks.size, blocks.shape[1])
    largest: Floats = np.maximum.reduceat(magnitudes, starts).view(np.float32)
    return largest


def _levels(blocks: Floats, scales: Floats, top: int) -> NDArray[np.int8]:
    levels = blocks / scales[:, None]
    # Only a scale that is zero, denormal or not finite can put a level out of range.
    if len(odd := np.flatnonzero(~((scales >= _SMALLEST_NORMAL) & (scales < np.inf)))):
        levels[odd] = np.nan_to_num(levels[odd], posinf=0, neginf=0).clip(-top, top)
    np.rint(levels, out=levels)
    return levels.astype(np.int8).reshape(-1)


def _scaled(levels: NDArray[np.signedinteger], scales: Floats, block: int) -> Floats:
    blocks = _in_blocks(levels.astype(np.float32), block)
    blocks *= scales[:, None]
    return blocks.reshape(-1)


CODECS: dict[str, Codec] = {"fp32": Fp32(), "bf16": Bf16(), "int8": Int8(), "int4": Int4()}
_FP32 = CODECS["fp32"]


class Encoding:
    """Where each chunk lies in a vector of `values` values, and in the encoded mean.

    Updates go to the reducers in `update_codec`, and the mean comes back in `codec`. A spec names only one
    codec so far, which serves for both. They are kept apart because home links upload far more slowly than
    they download.

    The last `buffers` values are a script's buffers. They have chunks of their own, which are always in fp32,
    and hold the buffers' values themselves and not their change.
    """

    def __init__(self, codec: str, values: int, buffers: int = 0, update_codec: str | None = None) -> None:
        self.update_codec = CODECS[update_codec or codec]
        self.codec, self.values, self.parameters = CODECS[codec], values, values - buffers
        most = min(self.codec.large_chunk_values, self.update_codec.large_chunk_values)
        self._chunk_values = most if self.parameters >= LARGE_MODEL_VALUES else CHUNK_VALUES
        assert STATE_CHUNK_VALUES % self._chunk_values == 0
        self._chunk_bytes = self.codec.size(self._chunk_values)
        whole, rest = divmod(self.parameters, self._chunk_values)
        self._parameter_bytes = whole * self._chunk_bytes + self.codec.size(rest)
        first = whole + bool(rest)
        self.buffer_chunks = range(first, first + -(-buffers // CHUNK_VALUES))
        self.chunks, self.nbytes = self.buffer_chunks.stop, self._parameter_bytes + _FP32.size(buffers)

    def value_span(self, chunk: int) -> slice:
        if chunk in self.buffer_chunks:
            return _span(chunk - self.buffer_chunks.start, CHUNK_VALUES, self.parameters, self.values)
        return _span(chunk, self._chunk_values, 0, self.parameters)

    def chunks_in(self, values: slice) -> range:
        """The parameters' chunks that begin in this span, which itself begins with one."""
        size = self._chunk_values
        return range(self.buffer_chunks.start)[values.start // size : values.stop // size]

    def byte_span(self, chunk: int) -> slice:
        if chunk in self.buffer_chunks:
            size = _FP32.size(CHUNK_VALUES)
            return _span(chunk - self.buffer_chunks.start, size, self._parameter_bytes, self.nbytes)
        return _span(chunk, self._chunk_bytes, 0, self._parameter_bytes)

    def codec_of(self, chunk: int, *, update: bool = False) -> Codec:
        return _FP32 if chunk in self.buffer_chunks else self.update_codec if update else self.codec

    def count(self, chunk: int) -> int:
        return len(range(self.values)[self.value_span(chunk)])

    def decode(self, chunk: int, data: Bytes, *, update: bool = False) -> Floats:
        return self.codec_of(chunk, update=update).decode(data, self.count(chunk))

    def is_finite(self, chunk: int, data: Bytes) -> bool:
        """Buffers always pass, since a mask may hold -inf."""
        values = self.decode(chunk, data)
        return chunk in self.buffer_chunks or bool(np.isfinite(values).all())

    def pieces(self, encoded: Bytes) -> Iterable[memoryview]:
        return (memoryview(encoded)[self.byte_span(chunk)] for chunk in range(self.chunks))

    def digest(self, encoded: Bytes) -> str:
        return root(map(leaf, self.pieces(encoded)))


def _span(index: int, size: int, start: int, stop: int) -> slice:
    return slice(start + index * size, min(start + (index + 1) * size, stop))


def leaf(data: Bytes) -> bytes:
    return hashlib.sha256(data).digest()


def root(leaves: Iterable[bytes]) -> str:
    """A digest over chunk hashes, so that chunks can be hashed and verified in any order."""
    return hashlib.sha256(b"".join(leaves)).hexdigest()
