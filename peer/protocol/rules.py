"""The numbers that the protocol goes by: the run spec's, unless the owner has ordered others."""

from dataclasses import dataclass

from peer.protocol.commit import Head


@dataclass(frozen=True, slots=True)
class Rules:
    rounds: int
    chunks: int  # in an outer gradient
    min_peers: int
    grace_seconds: float
    timeout_seconds: float
    max_sync_seconds: float
    lr_scale: float = 1.0  # on the inner learning rate

    @property
    def heartbeat_seconds(self) -> float:
        return self.timeout_seconds / 4

    def ends_at(self, head: Head) -> bool:
        return head.last or head.round >= self.rounds

    def patience(self, *, busy: bool) -> float:
        """How long a linked peer may hold us up: longer than any deadline that it may be waiting on."""
        return 2 * self.timeout_seconds + (self.max_sync_seconds if busy else self.grace_seconds)
