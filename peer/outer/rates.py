"""The outer learning rate and momentum of one round."""

from collections.abc import Sequence

from peer.config.spec import OuterSpec


def outer_rates(outer: OuterSpec, round: int, tokens: Sequence[int]) -> tuple[float, float]:
    peers = sum(tokens) ** 2 / sum(count**2 for count in tokens)
    momentum = min((peers - 1) / (peers + 1), 0.9) if outer.momentum == "auto" else outer.momentum
    return 1.0 if outer.lr == "auto" else outer.lr, momentum
