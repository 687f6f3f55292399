"""Who sits a round out. Commits and statuses carry the list, so no leader knows more than the rest."""

from collections.abc import Iterable

from peer.protocol.commit import MAX_PEERS, Bench, BenchReason

MAX_STRIKES = 7
MAX_SENTENCE_ROUNDS = 1 << (MAX_STRIKES - 1)
REJECTIONS = ("non-finite", "huge")

EXPLANATIONS: dict[BenchReason, str] = {
    "slow": "its link held up the sync (a faster link, or a larger swarm.max_sync_seconds, would help)",
    "unresponsive": "it did not answer in time (if its steps are long, try a smaller --micro-batch-size)",
    "non-finite": "its update was not finite",
    "huge": "its update was over 10 times the usual size for its steps",
}


class Benched:
    """The benches known during one round.

    A rejection is not among them, since no peer can check another's word for it. Each participant
    finds its own in the all-reduce, and they decide only whom its own plans take in.
    """

    def __init__(self, round: int, inherited: Iterable[Bench]) -> None:
        self._round = round
        # Strikes are forgotten after a good spell four times as long as the next sentence.
        self._known = {
            bench.peer: bench
            for bench in inherited
            if round - (4 << bench.strikes) <= bench.until < round + MAX_SENTENCE_ROUNDS
        }
        self._new: dict[str, Bench] = {}
        self._rejected: dict[str, Bench] = {}

    def __contains__(self, peer: str) -> bool:
        return peer in self._known and self._known[peer].until >= self._round

    def excludes(self, peer: str) -> bool:
        return peer in self or peer in self._rejected

    def reason(self, peer: str) -> BenchReason | None:
        return self._known[peer].reason if peer in self else None

    def disfavour(self, peer: str) -> int:
        return (1 + self._known[peer].strikes if peer in self else 0) + (peer in self._rejected)

    def add(self, peer: str, reason: BenchReason, counter: int) -> Bench:
        """A rejected update costs this round alone. Holding others up costs 1, 2, 4... rounds."""
        strikes = min(self._known[peer].strikes, MAX_STRIKES) if peer in self._known else 0
        if reason in REJECTIONS:
            bench = self._rejected[peer] = Bench(peer, self._round, counter, strikes, reason)
            return bench
        if peer not in self._new:
            strikes = min(strikes + 1, MAX_STRIKES)
        bench = Bench(peer, self._round + (1 << max(strikes - 1, 0)) - 1, counter, strikes, reason)
        self._record(bench)
        return bench

    def learn(self, benches: Iterable[Bench]) -> None:
        for bench in benches:
            current = self._round <= bench.until < self._round + MAX_SENTENCE_ROUNDS
            if current and bench.reason not in REJECTIONS:
                self._record(bench)

    def _record(self, bench: Bench) -> None:
        old = self._new.get(bench.peer)
        if _recency(bench) > _recency(old) if old else len(self._new) < MAX_PEERS:
            self._known[bench.peer] = self._new[bench.peer] = bench

    def new(self) -> tuple[Bench, ...]:
        return tuple(self._new.values())

    def for_commit(self) -> tuple[Bench, ...]:
        benches = self._known | {peer: bench for peer, bench in self._rejected.items() if peer not in self}
        return tuple(sorted(benches.values(), key=lambda bench: (-bench.until, bench.peer))[:MAX_PEERS])


def _recency(bench: Bench) -> tuple[int, int]:
    return bench.counter, bench.until
