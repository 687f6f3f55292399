"""The outer learning rate and momentum of one round, and what `auto` means for each.

Momentum makes a steady gradient count lr / (1 - momentum) times: its gain. A lone peer's AdamW steps are
already as long as their noise allows, so its gain is 1. The mean of more peers is less noisy, and bears more.
docs/results.md has the measurements.

Every peer must derive the same bits, so there are only integers and basic operations here, which round
alike everywhere. `pow` and `exp` do not.
"""

from collections.abc import Sequence

from peer.config.spec import OuterSpec

MAX_MOMENTUM = 0.9  # the paper's
RAMP_ROUNDS = 4  # The first rounds move far, in directions that are soon stale.


def effective_peers(tokens: Sequence[int]) -> float:
    """How many equal peers would give a mean as noisy. One large peer among tiny ones is nearly alone."""
    return sum(tokens) ** 2 / sum(count**2 for count in tokens)


def outer_rates(outer: OuterSpec, round: int, tokens: Sequence[int]) -> tuple[float, float]:
    """A number in the spec is used as given. An `auto` beside it then keeps the gain, as far as it can."""
    gain = min((2 * effective_peers(tokens) + 1) / 3, 1 + round / RAMP_ROUNDS)
    lr, momentum = outer.lr, outer.momentum
    if lr == "auto":
        lr = 1.0 if momentum == "auto" else min(gain * (1 - momentum), 1.0)
    if momentum == "auto":
        momentum = min(max(1 - lr / gain, 0.0), MAX_MOMENTUM)
    return lr, momentum
