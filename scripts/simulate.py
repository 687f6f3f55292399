"""Run the protocol through many simulated fault schedules, or replay one with its trace.

python scripts/simulate.py --seeds 100000
python scripts/simulate.py --replay 1234
"""

import argparse
import sys
import time
from collections import Counter
from functools import partial
from multiprocessing import Pool
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tests.simulator import Violation, simulate
from tests.simulator.schedule import Outcome, Schedule
from tests.simulator.steered import Steered


def attempt(seed: int, peers: int | None, orders: bool, trace: list[str] | None = None) -> Outcome | str:
    try:
        return simulate(seed, peers, trace, Steered if orders else Schedule)
    except Violation as violation:
        return str(violation)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=1000, help="how many schedules")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--peers", type=int, help="a fixed swarm size (default: 2 to 16, by the seed)")
    parser.add_argument("--orders", action="store_true", help="the owner steers, and a member forges orders")
    parser.add_argument("--jobs", type=int, help="processes (default: one a core)")
    parser.add_argument("--replay", type=int, metavar="SEED", help="print all that happens in one schedule")
    args = parser.parse_args()
    if args.replay is not None:
        trace: list[str] = []
        outcome = attempt(args.replay, args.peers, args.orders, trace)
        print(*trace, outcome, sep="\n")
        return isinstance(outcome, str)

    began, sizes, totals = time.monotonic(), Counter[int](), Counter[str]()
    with Pool(args.jobs) as pool:
        seeds = range(args.first, args.first + args.seeds)
        for outcome in pool.imap_unordered(
            partial(attempt, peers=args.peers, orders=args.orders), seeds, chunksize=20
        ):
            if isinstance(outcome, str):
                print(outcome, flush=True)
                totals["violations"] += 1
            else:
                sizes[outcome.peers] += 1
                totals.update(faults=outcome.faults, commits=outcome.commits)
    print(f"schedules by swarm size: {dict(sorted(sizes.items()))}")
    print(
        f"{args.seeds} schedules, {totals['faults']} faults, {totals['commits']} commits, "
        f"{totals['violations']} violations, {time.monotonic() - began:.0f} s"
    )
    return totals["violations"] > 0


if __name__ == "__main__":
    sys.exit(main())
