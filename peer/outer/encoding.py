"""How a run cuts its vector into chunks, which are encoded, sent and hashed one by one.

Each chunk is encoded alone, so an update's bytes do not depend on who reduces what. Everything here follows
from the run's spec, and is the same on all peers. It is immutable, so any thread may use it.
"""

import hashlib
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Protocol

from peer.config.spec import OuterSpec
from peer.outer.codecs import CODECS, Bytes, Codec, Floats, Indices
from peer.protocol.commit import Commit

CHUNK_VALUES = 16_384
# A chunk costs about 0.2 ms whatever its size, so large models have larger ones where the codec is small.
# Small models don't, as they would have too few to share among their reducers.
LARGE_MODEL_VALUES = 2**22
STATE_CHUNK_VALUES = 65_536  # The outer step works on, and hashes, this many values at a time.
MAX_CHUNK_BYTES = 65 * 1024
_FP32 = CODECS["fp32"]


class Encoded(Protocol):
    """An encoded mean or update, which is read a chunk at a time. It may be in memory or in a file."""

    def __getitem__(self, span: slice, /) -> Bytes: ...


class Writable(Encoded, Protocol):
    def __setitem__(self, span: slice, data: Bytes, /) -> None: ...


class Encoding:
    """Where each chunk lies in a vector of `values` values, and in the encoded mean.

    Updates go to the reducers in `update_codec`, and the mean comes back in `codec`. In the encoded mean,
    each chunk has a slot of the most bytes that it can take. A shorter one is followed by zeros, which are
    neither sent nor hashed.

    The last `buffers` values are a script's buffers. They have chunks of their own, which are always in fp32,
    and hold the buffers' values themselves and not their change.
    """

    def __init__(self, outer: OuterSpec, values: int, buffers: int = 0) -> None:
        self.outer, self._others = outer, dict[str, Encoding]()
        self.update_codec, self.codec = CODECS[outer.codec].pair(outer.density)
        self.values, self.parameters, self._density = values, values - buffers, outer.density
        self._chunk_values = STATE_CHUNK_VALUES if self.parameters >= LARGE_MODEL_VALUES else CHUNK_VALUES
        while (
            max(each.size(self._chunk_values) for each in (self.update_codec, self.codec)) > MAX_CHUNK_BYTES
        ):
            self._chunk_values //= 2
        self._chunk_bytes = self.codec.size(self._chunk_values)
        self._parameter_bytes = self._total(self.codec.size)
        first = -(-self.parameters // self._chunk_values)
        self.buffer_chunks = range(first, first + -(-buffers // CHUNK_VALUES))
        self.chunks, self.nbytes = self.buffer_chunks.stop, self._parameter_bytes + _FP32.size(buffers)

    @cached_property
    def for_merges(self) -> "Encoding":
        """Nobody sends later what a merge's codec has left out, so that has at least 8 bits."""
        least, codec = CODECS["int8"], self.update_codec
        if codec is self.codec and not codec.sparse and codec.size(1024) >= least.size(1024):
            return self
        return Encoding(OuterSpec(codec="int8"), self.values, self.values - self.parameters)

    def of(self, commit: Commit) -> "Encoding":
        """That of this commit's log entry."""
        return self.for_merges if commit.plan.merge else self.with_codec(commit.plan.codec)

    def after(self, commit: Commit) -> "Encoding":
        """That of the updates which are trained from this commit."""
        return self.with_codec(commit.plan.next_codec)

    def with_codec(self, name: str | None) -> "Encoding":
        """For the spec's own encoding, once the owner has ordered another codec."""
        if name is None or name == self.outer.codec:
            return self
        if name not in self._others:
            outer = self.outer.model_copy(update={"codec": name})
            self._others.setdefault(name, Encoding(outer, self.values, self.values - self.parameters))
        return self._others[name]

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

    def decode_sent(self, chunk: int, update: Bytes) -> tuple[Indices | slice, Floats]:
        return self.codec_of(chunk, update=True).decode_sent(update, self.count(chunk))

    def check_update(self, chunk: int, data: Bytes) -> None:
        self.codec_of(chunk, update=True).check(data, self.count(chunk))

    def is_finite(self, chunk: int, data: Bytes) -> bool:
        """Buffers always pass, since a mask may hold -inf."""
        return self.codec_of(chunk).is_finite(data, self.count(chunk)) or chunk in self.buffer_chunks

    def piece(self, mean: Encoded, chunk: int) -> memoryview:
        """One chunk of the encoded mean, as it is sent."""
        slot = memoryview(mean[self.byte_span(chunk)])
        return slot[: self.codec_of(chunk).length(slot, self.count(chunk))]

    def pieces(self, mean: Encoded) -> Iterable[memoryview]:
        return (self.piece(mean, chunk) for chunk in range(self.chunks))

    def put(self, mean: Writable, chunk: int, piece: Bytes) -> None:
        span = self.byte_span(chunk)
        mean[span] = bytes(piece).ljust(span.stop - span.start, b"\0")

    def decode_mean(self, mean: Encoded, chunk: int) -> Floats:
        return self.decode(chunk, self.piece(mean, chunk))

    def usual_bytes(self, members: int) -> tuple[int, int]:
        """For forecasts: the size of an update, and of the mean if members choose their values at random."""
        share = 1 - (1 - self._density) ** members
        update = self._total(partial(self.update_codec.usual_size, share=self._density))
        mean = self._total(partial(self.codec.usual_size, share=share))
        buffers = self.nbytes - self._parameter_bytes
        return update + buffers, mean + buffers

    def _total(self, size: Callable[[int], int]) -> int:
        """Over the parameters' chunks."""
        whole, rest = divmod(self.parameters, self._chunk_values)
        return whole * size(self._chunk_values) + (size(rest) if rest else 0)

    def digest(self, encoded: Encoded) -> str:
        return root(map(leaf, self.pieces(encoded)))


def _span(index: int, size: int, start: int, stop: int) -> slice:
    return slice(start + index * size, min(start + (index + 1) * size, stop))


def leaf(data: Bytes) -> bytes:
    return hashlib.sha256(data).digest()


def root(leaves: Iterable[bytes]) -> str:
    """A digest over chunk hashes, so that chunks can be hashed and verified in any order."""
    return hashlib.sha256(b"".join(leaves)).hexdigest()
