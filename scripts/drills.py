"""Measures real peers on loopback.

python scripts/drills.py kills            what kill -9 costs the survivors, by role and phase
python scripts/drills.py freezes          the same for a freeze, and how soon the peer is back
python scripts/drills.py failed-rounds    memory, descriptors and tasks over 200 failed attempts
python scripts/drills.py founders         four peers found one run at once, 20 times
"""

import argparse
import itertools
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from peer.report.metrics import read_metrics
from tests.processes import sabotage
from tests.processes.lab import Lab, spec, struck, together, until

FREEZE_TIMEOUT_SECONDS = 5


@contextmanager
def new_lab() -> Iterator[Lab]:
    with tempfile.TemporaryDirectory() as root, Lab(Path(root)) as lab:
        yield lab


def strike(role: str, phase: str, number: int, timeout: float) -> tuple[float, float | None]:
    """Returns how much longer than usual the slowest round took, and the seconds from thaw to membership."""
    with new_lab() as lab:
        marker = lab.root / "strike"
        flags = spec(swarm__timeout_seconds=timeout, model__config__hidden_size=128)
        peers = lab.swarm(
            4, flags, lambda _: [sabotage.strike(role, phase, 8, number, marker), sabotage.slow_steps(0.05)]
        )
        victim, round, survivors = struck(peers, marker)
        together(survivors, after=round + 2)
        cost = 0.0
        for peer in survivors:
            times = [event["time"] for event in peer.events("round") if event["round"] >= 3]
            gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
            cost = max(cost, max(gaps) - statistics.median(gaps))
        if number == signal.SIGKILL:
            return cost, None
        victim.signal_group(signal.SIGCONT)
        thawed = time.time()
        return cost, together(peers, after=round + 2)["time"] - thawed


def strikes(number: int, timeout: float, limit: float) -> bool:
    costs = []
    for role, phase in itertools.product(sabotage.ROLES, sabotage.PHASES):
        cost, back = strike(role, phase, number, timeout)
        print(
            f"{role:8}{phase:8} cost {cost:.2f} s" + (f", back after {back:.1f} s" if back else ""),
            flush=True,
        )
        costs.append(cost)
    print(f"median {statistics.median(costs):.2f} s, worst {max(costs):.2f} s, at timeout_seconds {timeout}")
    return max(costs) < limit


def print_signs(path: Path) -> None:
    signs = read_metrics(path)
    fifths = [signs[len(signs) * i // 5 : len(signs) * (i + 1) // 5] for i in range(5)]
    print(f"one peer and its daemon, through {signs[-1]['failed_attempts']} failed attempts, by fifths:")
    for what in ("megabytes", "descriptors", "threads", "tasks"):
        print(
            f"  {what:12}", *(f"{statistics.median(sign[what] for sign in fifth):5.0f}" for fifth in fifths)
        )


def failed_rounds() -> bool:
    with new_lab() as lab:
        signs = lab.root / "signs"
        planted = [[sabotage.gauge(signs)], [], [sabotage.break_reduces()]]
        flags = spec(
            model__config__hidden_size=256, model__config__intermediate_size=1024, outer__codec="fp32"
        )
        lab.swarm(3, flags, lambda i: [*planted[i], sabotage.slow_steps(0.15)])
        until(
            lambda: any(sign["failed_attempts"] >= 200 for sign in read_metrics(signs)), "200 failures", 1200
        )
        print_signs(signs)
    return True


def founders() -> bool:
    for trial in range(20):
        with new_lab() as lab:
            meeting = lab.bootstrap()
            peers = [lab.joiner(f"p{i}", meeting, *spec(rounds=10, inner__steps=10)) for i in range(4)]
            for peer in peers:
                peer.wait()
            together(peers, after=9)
            founded = sum(len(peer.events("adopt", reason="found")) for peer in peers)
            print(f"{trial + 1}: {founded} founded, and all four were members of the last round", flush=True)
    return True


def main() -> int:
    drills = {
        "kills": lambda: strikes(signal.SIGKILL, 30, limit=5),
        "freezes": lambda: strikes(signal.SIGSTOP, FREEZE_TIMEOUT_SECONDS, limit=FREEZE_TIMEOUT_SECONDS + 5),
        "failed-rounds": failed_rounds,
        "founders": founders,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("drill", choices=drills)
    return not drills[parser.parse_args().drill]()


if __name__ == "__main__":
    sys.exit(main())
