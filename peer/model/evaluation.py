"""A loss on some sequences with its standard error, for the trainer's evaluations and for `peer.eval`.

Tokens of one text are not independent, so the error is taken from how the losses of whole groups of sequences
differ. It says how far the loss may be from that on all such text. Two rounds that are measured on the same
sequences can be told apart more finely, since they share most of that error.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

GROUPS = 16


def loss_with_error(
    loss_of: Callable[[NDArray[np.int64]], float], sequences: NDArray[np.int64]
) -> tuple[float, float | None]:
    """`loss_of` gives the mean over the tokens that are learnt. One sequence has no error to give."""
    groups = [each for each in np.array_split(sequences, GROUPS) if (each[:, 1:] >= 0).any()]
    counts = np.array([(each[:, 1:] >= 0).sum() for each in groups])
    losses, shares = np.array([loss_of(each) for each in groups]), counts / max(counts.sum(), 1)
    with np.errstate(all="ignore"):
        mean = float(losses @ shares)
        spread = float(np.square(shares * (losses - mean)).sum())
    return mean, math.sqrt(spread * len(groups) / (len(groups) - 1)) if len(groups) > 1 else None
