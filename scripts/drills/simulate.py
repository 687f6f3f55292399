"""Runs the simulator in tests/simulator for many more seeds than the tests have time for."""

import time
from collections import Counter
from functools import partial
from multiprocessing import Pool

from tests.simulator import Violation, simulate
from tests.simulator.large import LargeSwarm
from tests.simulator.public import Public, SoundCore
from tests.simulator.schedule import EdgeFaults, Forks, Outcome, Schedule
from tests.simulator.steered import Retuned, RetunedForks, Steered, SteeredForks


def attempt(
    seed: int, peers: int | None, kind: type[Schedule], trace: list[str] | None = None
) -> Outcome | str:
    try:
        return simulate(seed, peers, trace, kind)
    except Violation as violation:
        return str(violation)


def run(
    seeds: int,
    first: int,
    peers: int | None,
    orders: bool,
    changes: bool,
    edge: bool,
    forks: bool,
    public: bool,
    jobs: int | None,
    replay: int | None,
) -> bool:
    """The protocol under many simulated fault schedules, with no real peers.

    It fails if a schedule breaks one of the protocol's invariants. --replay then traces that schedule.
    """
    kind = Steered if orders else EdgeFaults if edge else Schedule
    if forks:
        kind = SteeredForks if orders else Forks
    if changes:
        kind = RetunedForks if forks else Retuned
    if public:
        kind = SoundCore if edge else Public
    if replay is not None:
        trace: list[str] = []
        outcome = attempt(replay, peers, kind, trace)
        print(*trace, outcome, sep="\n")
        return not isinstance(outcome, str)

    began, sizes, totals = time.monotonic(), Counter[int](), Counter[str]()
    with Pool(jobs) as pool:
        chosen = range(first, first + seeds)
        for outcome in pool.imap_unordered(partial(attempt, peers=peers, kind=kind), chosen, chunksize=20):
            if isinstance(outcome, str):
                print(outcome, flush=True)
                totals["violations"] += 1
            else:
                sizes[outcome.peers] += 1
                totals.update(faults=outcome.faults, commits=outcome.commits, merges=outcome.merges)
    print(f"schedules by swarm size: {dict(sorted(sizes.items()))}")
    print(
        f"{seeds} schedules, {totals['faults']} faults, {totals['commits']} commits, "
        f"{totals['merges']} merges, {totals['violations']} violations, {time.monotonic() - began:.0f} s"
    )
    return totals["violations"] == 0


def large(peers: int, rounds: int, core_trains: bool) -> bool:
    """A simulated swarm of volunteers on home links, who stay for 4 hours.

    The model has 1B parameters in topk, a round has 15 minutes of training, and a steady core of 8 is on
    1 Gbit/s. A swarm of 16 is shown beside it.
    """
    for size in (16, peers):
        each = LargeSwarm(size, core_trains=core_trains).run(rounds)
        print(
            f"{size} peers: {each.commits} of {each.attempts} attempts commit, "
            f"with {each.members:.0f} members, every {each.round_seconds:.0f} s\n"
            f"  {each.accepted:.1%} of the training is accepted\n"
            f"  volunteers train for {each.training:.0%} of their time\n"
            f"  an edge peer's control messages take {each.control_bytes:,.0f} bytes a minute",
            flush=True,
        )
    return each.commits > 0.95 * each.attempts and each.accepted > 0.9
