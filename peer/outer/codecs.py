"""How an outer gradient becomes bytes: 4 a value in fp32, 2 in bf16 and 1.016 in int8.

The gradient is cut into chunks that are encoded alone, so the bytes do not depend on who reduces
what. Only decoding has to give the same bits everywhere: every peer decodes the reducer's bytes.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray

from peer.errors import PeerFault

CHUNK_VALUES = 16_384
BLOCK_VALUES = 256

Floats = NDArray[np.float32]
Bytes = bytes | bytearray | memoryview


class Codec(ABC):
    """Values that are not finite stay so, for the reducer to notice."""

    @abstractmethod
    def size(self, count: int) -> int: ...

    @abstractmethod
    def encode(self, values: Floats) -> bytes: ...

    @abstractmethod
    def _decode(self, data: Bytes, count: int) -> Floats: ...

    def decode(self, data: Bytes, count: int) -> Floats:
        if len(data) != self.size(count):
            raise PeerFault(f"sent {len(data)} bytes for a chunk of {self.size(count)}")
        with np.errstate(all="ignore"):
            return self._decode(data, count)


class Fp32(Codec):
    def size(self, count: int) -> int:
        return 4 * count

    def encode(self, values: Floats) -> bytes:
        return values.astype("<f4", copy=False).tobytes()

    def _decode(self, data: Bytes, count: int) -> Floats:
        return np.frombuffer(data, "<f4")


class Bf16(Codec):
    def size(self, count: int) -> int:
        return 2 * count

    def encode(self, values: Floats) -> bytes:
        return torch.tensor(values).bfloat16().view(torch.int16).numpy().astype("<i2", copy=False).tobytes()

    def _decode(self, data: Bytes, count: int) -> Floats:
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)


class Int8(Codec):
    """One fp32 scale for each block, then one signed byte for each value."""

    def size(self, count: int) -> int:
        return 4 * _block_count(count) + count

    def encode(self, values: Floats) -> bytes:
        blocks = _in_blocks(values)
        with np.errstate(all="ignore"):
            scales = np.abs(blocks).max(axis=1) / np.float32(127)
            usable = (scales > 0) & np.isfinite(scales)
            levels = np.rint(blocks / np.where(usable, scales, np.float32(1))[:, None])
            levels[~usable] = 0
            levels = levels.clip(-127, 127).astype(np.int8)
        return bytes(scales.astype("<f4").tobytes() + levels.reshape(-1)[: len(values)].tobytes())

    def _decode(self, data: Bytes, count: int) -> Floats:
        scales = np.frombuffer(data, "<f4", _block_count(count))
        blocks = _in_blocks(np.frombuffer(data, np.int8, offset=scales.nbytes).astype(np.float32))
        blocks *= scales[:, None]
        return blocks.reshape(-1)[:count]


def _block_count(count: int) -> int:
    return -(-count // BLOCK_VALUES)


def _in_blocks(values: Floats) -> Floats:
    if short_by := -len(values) % BLOCK_VALUES:
        values = np.pad(values, (0, short_by))
    return values.reshape(-1, BLOCK_VALUES)


CODECS: dict[str, Codec] = {"fp32": Fp32(), "bf16": Bf16(), "int8": Int8()}


class Encoding:
    """Where each chunk of a gradient of `values` values lies, in the vector and in its encoded form."""

    def __init__(self, codec: str, values: int) -> None:
        self.codec, self.values = CODECS[codec], values
        self.chunks = -(-values // CHUNK_VALUES)
        self._chunk_bytes = self.codec.size(CHUNK_VALUES)
        self.nbytes = values // CHUNK_VALUES * self._chunk_bytes + self.codec.size(values % CHUNK_VALUES)

    def value_span(self, chunk: int) -> slice:
        return slice(chunk * CHUNK_VALUES, min((chunk + 1) * CHUNK_VALUES, self.values))

    def byte_span(self, chunk: int) -> slice:
        return slice(chunk * self._chunk_bytes, min((chunk + 1) * self._chunk_bytes, self.nbytes))

    def decode(self, chunk: int, data: Bytes) -> Floats:
        span = self.value_span(chunk)
        return self.codec.decode(data, span.stop - span.start)

    def is_finite(self, chunk: int, data: Bytes) -> bool:
        return bool(np.isfinite(self.decode(chunk, data)).all())

    def pieces(self, encoded: Bytes) -> Iterable[memoryview]:
        return (memoryview(encoded)[self.byte_span(chunk)] for chunk in range(self.chunks))

    def digest(self, encoded: Bytes) -> str:
        return root(map(leaf, self.pieces(encoded)))


def leaf(data: Bytes) -> bytes:
    return hashlib.sha256(data).digest()


def root(leaves: Iterable[bytes]) -> str:
    """A digest over chunk hashes, so that chunks can be hashed and verified in any order."""
    return hashlib.sha256(b"".join(leaves)).hexdigest()
