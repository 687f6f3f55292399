"""Codecs turn a chunk of an update, or of a mean, into bytes.

    codec   bits a value
    fp32    32
    bf16    16
    int8    8.125
    int4    4.25
    int2    2.125
    topk    0.28, for the largest 3% of the values

Only decoding has to give the same bits on every machine, because all peers decode the bytes that one reducer
encoded. What a codec rounds off or leaves out stays in its sender's weights, and is sent later (update.py).
Codecs have no state, and any thread may use them. docs/protocol.md describes their bytes.

To add a codec, subclass `Codec` and enter it in `CODECS`. CONTRIBUTING.md has an example.
"""

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from peer.errors import PeerFault

if TYPE_CHECKING:
    import torch  # Commands that only read a folder should not wait for it to load.

_SMALLEST_NORMAL = np.float32(2.0**-126)  # numpy 2.2's finfo warns while denormals are flushed.
# For each byte, its bits from the top: as masks of 16 bits, and as the signs of bf16 values.
_BIT_MASKS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1) * np.uint16(0xFFFF)
_SIGN_BITS = _BIT_MASKS & 0x8000

Floats = NDArray[np.float32]
Indices = NDArray[np.intp]
Bytes = bytes | bytearray | memoryview


class Codec(ABC):
    """Encodes one chunk. Values that are not finite must stay so, for the reducer to notice."""

    lossless = False
    sparse = False  # whether a zero in an update means that its sender has not sent that value yet

    @abstractmethod
    def size(self, count: int) -> int:
        """The bytes that `count` values take, or the most that they can."""

    @abstractmethod
    def encode(self, values: Floats) -> bytes: ...

    @abstractmethod
    def _decode(self, data: Bytes, count: int) -> Floats: ...

    def decode(self, data: Bytes, count: int) -> Floats:
        """Raises PeerFault for bytes that no encoder gives."""
        self._check_length(data, count)
        with np.errstate(all="ignore"):
            return self._decode(data, count)

    def decode_sent(self, data: Bytes, count: int) -> "tuple[Indices | slice, Floats]":
        """The values that the chunk holds, and their places. Any others are zero."""
        return slice(count), self.decode(data, count)

    def encode_update(self, shared: Floats, local: "torch.Tensor") -> bytes:
        """`local` is on the training device."""
        return self.encode(shared - local.cpu().numpy())

    def length(self, data: Bytes, count: int) -> int:
        """The bytes of the chunk with which `data` begins. Override it if chunks vary in length."""
        return self.size(count)

    def check(self, data: Bytes, count: int) -> None:
        """Raises whatever `decode` would, in less time."""
        self._check_length(data, count)

    def is_finite(self, data: Bytes, count: int) -> bool:
        """Whether all the values are. Raises whatever `decode` would."""
        return bool(np.isfinite(self.decode(data, count)).all())

    def usual_size(self, count: int, share: float) -> int:
        """For forecasts: the bytes that `count` values take if this share of them is not zero."""
        return self.size(count)

    def pair(self, density: float) -> "tuple[Codec, Codec]":
        """The codecs of the updates and of the mean, in a run with this `outer.density`."""
        return self, self

    def _check_length(self, data: Bytes, count: int) -> None:
        if len(data) != self.length(data, count):
            raise PeerFault(
                f"sent a chunk of the wrong size: {len(data)} bytes for {self.length(data, count)}"
            )


class Fp32(Codec):
    lossless = True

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
        return to_bf16(values).astype("<u2", copy=False).tobytes()

    def _decode(self, data: Bytes, count: int) -> Floats:
        return from_bf16(np.frombuffer(data, "<u2"))


class Int8(Codec):
    """One fp32 scale for each block, then one signed byte for each value."""

    BLOCK = 256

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


class Int2(Codec):
    """Two bf16 sizes for each block, then for each value a bit that picks its size, then one for its sign.

    A value above its block's root mean square takes the larger size. Each size is the mean of the magnitudes
    that take it. For normal values that is within 0.1% of the best that two bits can do.
    """

    BLOCK = 256

    def size(self, count: int) -> int:
        return 4 * -(-count // self.BLOCK) + 2 * -(-count // 8)

    def encode(self, values: Floats) -> bytes:
        magnitudes = _in_blocks(np.abs(values), self.BLOCK)
        counts = np.minimum(len(values) - self.BLOCK * np.arange(len(magnitudes)), self.BLOCK)
        with np.errstate(all="ignore"):
            rms = np.sqrt(np.einsum("ij,ij->i", magnitudes, magnitudes) / counts).astype(np.float32)
            is_large = magnitudes > rms[:, None]
            share = np.float32(1 / self.BLOCK)  # of each value, so that no sum overflows
            picks = is_large * share
            of_large = np.einsum("ij->i", picks)
            large = np.einsum("ij,ij->i", magnitudes, picks) / np.maximum(of_large, share)
            small = np.einsum("ij,ij->i", magnitudes, share - picks) / np.maximum(
                counts * share - of_large, share
            )
            sizes = to_bf16(np.stack([small, large], axis=1).astype(np.float32))
        planes = np.packbits(is_large.reshape(-1)[: len(values)]), np.packbits(np.signbit(values))
        return b"".join(each.tobytes() for each in (sizes.astype("<u2", copy=False), *planes))

    def _decode(self, data: Bytes, count: int) -> Floats:
        blocks = -(-count // self.BLOCK)
        small, large = np.frombuffer(data, "<u2", 2 * blocks).reshape(-1, 2, 1).transpose(1, 0, 2)
        planes = np.frombuffer(data, np.uint8, offset=4 * blocks).reshape(2, -(-count // 8))
        if short_by := blocks * self.BLOCK // 8 - planes.shape[1]:
            planes = np.pad(planes, ((0, 0), (0, short_by)))
        bits = _BIT_MASKS.take(planes[0], axis=0).reshape(-1, self.BLOCK)
        bits &= small ^ large
        bits ^= small
        bits ^= _SIGN_BITS.take(planes[1], axis=0).reshape(-1, self.BLOCK)
        return from_bf16(bits).reshape(-1)[:count]

    def is_finite(self, data: Bytes, count: int) -> bool:
        self._check_length(data, count)
        sizes = from_bf16(np.frombuffer(data, "<u2", 2 * -(-count // self.BLOCK)))
        return bool(np.isfinite(sizes).all()) or super().is_finite(data, count)


class Sparse(Codec):
    """How many values are not zero, in four bytes, then their indices, then those values in a dense codec.

    The indices are in Elias-Fano code, which takes about half a bit more for each than the least possible. A
    chunk that would be no shorter this way is sent whole, with no indices.
    """

    sparse = True

    def __init__(self, dense: Codec) -> None:
        self._dense = dense

    def most(self, count: int) -> int:
        """How many values a chunk may hold."""
        return count

    def size(self, count: int) -> int:
        return self._size(self.most(count), count)

    def length(self, data: Bytes, count: int) -> int:
        return min(self._size(min(_sent(data), count), count), self.size(count))

    def usual_size(self, count: int, share: float) -> int:
        return min(self._size(round(share * count), count), self.size(count))

    def encode(self, values: Floats) -> bytes:
        indices = np.flatnonzero(values != 0)
        if self._size(len(indices), len(values)) >= self.size(len(values)):
            indices = np.arange(len(values))
        return self._pack(indices, values[indices], len(values))

    def check(self, data: Bytes, count: int) -> None:
        super().check(data, count)
        self._indices(data, count)

    def decode_sent(self, data: Bytes, count: int) -> tuple[Indices, Floats]:
        self._check_length(data, count)
        if not (sent := len(indices := self._indices(data, count))):
            return indices, np.zeros(0, np.float32)
        return indices, self._dense.decode(data[-self._dense.size(sent) :], sent)

    def _decode(self, data: Bytes, count: int) -> Floats:
        (indices, sent), values = self.decode_sent(data, count), np.zeros(count, np.float32)
        values[indices] = sent
        return values

    def _size(self, sent: int, count: int) -> int:
        return 4 + _index_bytes(sent, count) + self._dense.size(sent)

    def _pack(self, indices: Indices, values: Floats, count: int) -> bytes:
        rest = _encode_indices(indices, count) + self._dense.encode(values) if len(indices) else b""
        return len(indices).to_bytes(4, "little") + rest

    def _indices(self, data: Bytes, count: int) -> Indices:
        if (sent := _sent(data)) > self.most(count) or len(data) != self._size(sent, count):
            raise PeerFault(f"sent {sent} values in a chunk that has no room for them")
        return _decode_indices(data[4 : 4 + _index_bytes(sent, count)], sent, count)


class TopK(Sparse):
    """The largest few values of each tile of an update, in two bits each, as in SparseLoCo.

    The mean holds every value that any member sent, in four bits. So it is sparse too while members are few,
    and at most as large as int4's.
    """

    TILE = 4096

    def __init__(self, density: float = 0.03) -> None:
        super().__init__(Int2())
        self.density = density

    def pair(self, density: float) -> tuple[Codec, Codec]:
        return TopK(density), Sparse(Int4())

    def most(self, count: int) -> int:
        tiles, rest = divmod(count, self.TILE)
        return tiles * math.ceil(self.density * self.TILE) + math.ceil(self.density * rest)

    def usual_size(self, count: int, share: float) -> int:
        return self.size(count)

    def encode(self, values: Floats) -> bytes:
        import torch

        return self._select(torch.tensor(values))

    def encode_update(self, shared: Floats, local: "torch.Tensor") -> bytes:
        """Only the values that are sent leave the device."""
        return self._select(local.new_tensor(shared).sub_(local))

    def _select(self, values: "torch.Tensor") -> bytes:
        import torch

        count, chosen = len(values), []
        # Magnitudes sort as their bits do, with NaN on top. The lowest 12 give way to the place in the
        # tile. That settles ties alike on all devices, and lets numpy's faster partition find the indices.
        keys = values.view(torch.int32) & (2**31 - self.TILE)
        whole = count - count % self.TILE
        for start, stop, tile in (0, whole, self.TILE), (whole, count, count - whole):
            if stop > start:
                rows, most = keys[start:stop].view(-1, tile), self.most(tile)
                rows |= torch.arange(tile, dtype=torch.int32, device=keys.device)
                if rows.is_cpu:
                    top = np.partition(rows.numpy(), -most)[:, -most:]
                else:
                    top = rows.topk(most, sorted=False).indices.cpu().numpy()
                chosen.append((np.sort(top % self.TILE) + np.arange(start, stop, tile)[:, None]).reshape(-1))
        indices = np.concatenate(chosen)
        sent = values[torch.from_numpy(indices)].cpu().numpy()
        return self._pack(indices[sent != 0], sent[sent != 0], count)


def _sent(data: Bytes) -> int:
    return int.from_bytes(data[:4], "little")


# Elias-Fano code stores the low bits of the sorted indices as they are, a plane for each bit. Before those,
# it has a bitmap in which the i-th index sets the bit at i plus the value of its high bits.


def _index_shape(sent: int, count: int) -> tuple[int, int]:
    """The number of low bits, and the length of the bitmap."""
    low = (count // sent).bit_length() - 1
    return low, sent + ((count - 1) >> low)


def _index_bytes(sent: int, count: int) -> int:
    if sent in (0, count):
        return 0
    low, bitmap = _index_shape(sent, count)
    return -(-(bitmap + low * sent) // 8)


def _encode_indices(indices: Indices, count: int) -> bytes:
    if (sent := len(indices)) == count:
        return b""
    low, length = _index_shape(sent, count)
    bitmap = np.zeros(length, np.uint8)
    bitmap[(indices >> low) + np.arange(sent)] = 1
    planes = [(indices >> bit).astype(np.uint8) & 1 for bit in range(low)]
    return np.packbits(np.concatenate([bitmap, *planes])).tobytes()


def _decode_indices(data: Bytes, sent: int, count: int) -> Indices:
    if sent in (0, count):
        return np.arange(sent)
    low, length = _index_shape(sent, count)
    bits = np.unpackbits(np.frombuffer(data, np.uint8))
    indices = np.flatnonzero(bits[:length].view(bool))
    if len(indices) != sent:
        raise PeerFault(f"sent {len(indices)} indices for {sent} values")
    indices = (indices - np.arange(sent)) << low
    for bit, plane in enumerate(bits[length : length + low * sent].reshape(low, sent)):
        indices |= plane.astype(np.intp) << bit
    if indices[-1] >= count or (indices[1:] <= indices[:-1]).any():
        raise PeerFault("sent indices that are repeated, out of order or beyond their chunk")
    return indices


def to_bf16(values: Floats) -> NDArray[np.uint16]:
    import torch

    return (
        torch.from_numpy(np.require(values, requirements="W"))
        .bfloat16()
        .view(torch.int16)
        .numpy()
        .view(np.uint16)
    )


def from_bf16(bits: NDArray[np.uint16]) -> Floats:
    wide = bits.astype(np.uint32)
    wide <<= 16
    return wide.view(np.float32)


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


CODECS: dict[str, Codec] = {
    "fp32": Fp32(),
    "bf16": Bf16(),
    "int8": Int8(),
    "int4": Int4(),
    "int2": Int2(),
    "topk": TopK(),
}
