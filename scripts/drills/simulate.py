"""Runs the simulator in tests/simulator for many more seeds than the tests have time for."""

import time
from collections import Counter
from functools import partial
from multiprocessing import Pool

from tests.simulator import Violation, simulate
from tests.simulator.schedule import Outcome, Schedule
from tests.simulator.steered import Steered


def attempt(seed: int, peers: int | None, orders: bool, trace: list[str] | None = None) -> Outcome | str:
    try:
        return simulate(seed, peers, trace, Steered if orders else Schedule)
    except Violation as violation:
        return str(violation)


def run(
    seeds: int, first: int, peers: int | None, orders: bool, jobs: int | None, replay: int | None
) -> bool:
    """The protocol under many simulated fault schedules, with no real peers.

    It fails if a schedule breaks one of the protocol's invariants. --replay then traces that schedule.
    """
    if replay is not None:
        trace: list[str] = []
        outcome = attempt(replay, peers, orders, trace)
        print(*trace, outcome, sep="\n")
        return not isinstance(outcome, str)

    began, sizes, totals = time.monotonic(), Counter[int](), Counter[str]()
    with Pool(jobs) as pool:
        chosen = range(first, first + seeds)
        for outcome in pool.imap_unordered(
            partial(attempt, peers=peers, orders=orders), chosen, chunksize=20
        ):
            if isinstance(outcome, str):
                print(outcome, flush=True)
                totals["violations"] += 1
            else:
                sizes[outcome.peers] += 1
                totals.update(faults=outcome.faults, commits=outcome.commits)
    print(f"schedules by swarm size: {dict(sorted(sizes.items()))}")
    print(
        f"{seeds} schedules, {totals['faults']} faults, {totals['commits']} commits, "
        f"{totals['violations']} violations, {time.monotonic() - began:.0f} s"
    )
    return totals["violations"] == 0
