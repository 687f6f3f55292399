"""Sums over a branch's commits. They travel with its checkpoints, since old commits are not kept."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from dht.addresses import PeerId
from peer.protocol.commit import Plan
from peer.types import Count, Digest

MAX_ENTRIES = 1024  # Beyond that, the smallest are forgotten.


@dataclass(frozen=True)
class Tally:
    tokens: Annotated[dict[PeerId, Count], Field(max_length=MAX_ENTRIES)] = field(default_factory=dict)
    steps: Annotated[dict[Digest, Count], Field(max_length=MAX_ENTRIES)] = field(
        default_factory=dict
    )  # by corpus

    def __bool__(self) -> bool:
        return bool(self.tokens or self.steps)

    def after(self, plan: Plan) -> "Tally":
        tokens, steps = Counter(self.tokens), Counter(self.steps)
        for member in plan.members:
            tokens[member.peer] += member.tokens
            steps[member.corpus] += member.steps
        return Tally(_largest(tokens), _largest(steps))

    def covers(self, other: "Tally") -> bool:
        """Whether everybody has at least as many tokens here as there."""
        return all(self.tokens.get(peer, 0) >= tokens for peer, tokens in other.tokens.items())

    def fits(self, plan: Plan) -> bool:
        """Whether the commits up to this one could have added up to it. A step has at least one token."""
        return max(sum(self.tokens.values()), sum(self.steps.values())) <= plan.total_tokens


def _largest(counts: Mapping[str, int]) -> dict[str, int]:
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:MAX_ENTRIES])
