"""A reducer's arithmetic: the token-weighted mean of one chunk."""

import math
from collections.abc import Sequence

import numpy as np

from peer.outer.codecs import Bytes, Encoding


class WeightedMean:
    def __init__(self, encoding: Encoding, tokens: Sequence[int]) -> None:
        self._encoding = encoding
        self._shares = [np.float32(count / sum(tokens)) for count in tokens]
        self.squared_norms = [0.0] * len(tokens)  # of each sender's chunks so far

    def of(self, chunk: int, parts: Sequence[Bytes]) -> bytes:
        """The encoded mean, summed in fp32 in the order given.

        A part that is not finite shows in its sender's norm and stays out of the sum. An honest
        reducer's bytes are therefore always finite, and others can insist on it.
        """
        span = self._encoding.value_span(chunk)
        total = np.zeros(span.stop - span.start, np.float32)
        with np.errstate(all="ignore"):
            for sender, (part, share) in enumerate(zip(parts, self._shares, strict=True)):
                values = self._encoding.decode(chunk, part)
                square = float(np.square(values).sum())
                if math.isfinite(square):
                    total += values * share
                self.squared_norms[sender] += square if math.isfinite(square) else math.inf
        return self._encoding.codec.encode(total)
