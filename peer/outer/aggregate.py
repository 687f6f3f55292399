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
        if chunk in self._encoding.buffer_chunks:
            return self._of_buffers(chunk, parts)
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

    def _of_buffers(self, chunk: int, parts: Sequence[Bytes]) -> bytes:
        """The mean of each value over the senders that have it finite. It counts in nobody's norm.

        Summing in fp64 keeps a constant exact. Where no sender's value is finite, as in a mask, one of their
        infinities stands, or else NaN.
        """
        span = self._encoding.value_span(chunk)
        total, weight = np.zeros((2, span.stop - span.start))
        fallback = np.full(len(total), np.nan, np.float32)
        with np.errstate(all="ignore"):
            for part, share in zip(parts, map(float, self._shares), strict=True):
                values = self._encoding.decode(chunk, part)
                finite = np.isfinite(values)
                total[finite] += values[finite].astype(np.float64) * share
                weight[finite] += share
                fallback = np.fmin(fallback, values)
            mean = np.where(weight > 0, total / weight, fallback).astype(np.float32)
        return self._encoding.codec_of(chunk).encode(mean)
