"""The inner learning rate, which depends on how far the run is and not on a peer's age."""

import math

from peer.config.spec import InnerSpec

FLOOR = 0.1  # of the peak
MAX_WARMUP = 0.1  # of data.max_epochs, which for a small text may be only a few steps


def learning_rate(inner: InnerSpec, rounds: int, round: int, fraction: float, spent: float = 0.0) -> float:
    """A linear warm-up, a cosine down to the floor, then flat.

    `round` counts the commits so far, and `fraction` is the part of this round that has passed. A timed
    round counts as `inner.steps` steps, however many a peer takes in it. The cosine follows `spent`, the part
    of data.max_epochs that is used up, if that is further along.
    """
    step = (round + fraction) * inner.steps
    if step < inner.warmup_steps and spent < MAX_WARMUP:
        return inner.lr * min(1.0, max((step + 1) / inner.warmup_steps, spent / MAX_WARMUP))
    decay_steps = (inner.decay_rounds or rounds) * inner.steps - inner.warmup_steps
    progress = min(1.0, (step - inner.warmup_steps) / decay_steps) if decay_steps > 0 else 1.0
    progress = max(progress, min(spent, 1.0))
    return inner.lr * (FLOOR + (1 - FLOOR) * (1 + math.cos(math.pi * progress)) / 2)
