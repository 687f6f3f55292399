"""This peer's outer gradient, encoded a chunk at a time as the all-reduce asks for it.

Encoding thus overlaps sending, and takes no memory. A retry asks again, and gets the same bytes.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from peer.outer.codecs import Encoding, Floats, from_bf16, to_bf16

# What rounding took from each value, in bf16. Its own rounding is 256 times smaller again.
Residue = NDArray[np.uint16]


class OuterGradient:
    """Shared weights minus local weights. Neither may change until the round is committed or given up.

    With a codec that feeds its error back, `carried` is the residue of our last committed gradient. It
    is only read here: the caller puts `residue` in its place if this gradient is committed.
    """

    def __init__(
        self,
        encoding: Encoding,
        shared: Floats,
        read_local: Callable[[int, int], Floats],
        carried: Residue | None = None,
    ) -> None:
        self._encoding, self._shared, self._read_local, self._carried = encoding, shared, read_local, carried
        self.residue = np.zeros(encoding.values, np.uint16) if encoding.codec.feeds_error_back else None

    def chunk(self, chunk: int) -> bytes:
        span = self._encoding.value_span(chunk)
        if chunk in self._encoding.buffer_chunks:
            return self._encoding.codec_of(chunk).encode(self._read_local(span.start, span.stop))
        with np.errstate(all="ignore"):
            values = self._shared[span] - self._read_local(span.start, span.stop)
            if self._carried is not None:
                values += from_bf16(self._carried[span])
            encoded = self._encoding.codec.encode(values)
            if self.residue is not None:
                self.residue[span] = to_bf16(values - self._encoding.decode(chunk, encoded))
        return encoded
