"""Puts real load beside a --when-idle peer, and times how it makes way. Needs an idle machine.

It takes about two minutes, and fails if the peer still works 10 s into the load, or holds up the other.
"""

import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tests.processes.lab import Lab, Peer, spec, together, until

LOAD_SECONDS, LIMIT_SECONDS = 15, 10
WORKING_CORES = 0.05


def cpu_seconds(peer: Peer) -> float:
    return float(sum(psutil.Process(peer.pid).cpu_times()[:4]))


def under_load(peer: Peer) -> tuple[float, float]:
    """How long the peer went on working, and the cores that it used once the limit had passed."""
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as load:
        try:
            samples = [(time.monotonic(), cpu_seconds(peer))]
            while samples[-1][0] - samples[0][0] < LOAD_SECONDS:
                time.sleep(0.5)
                samples.append((time.monotonic(), cpu_seconds(peer)))
        finally:
            load.kill()
    began, (end, used) = samples[0][0], samples[-1]
    working = [b[0] for a, b in itertools.pairwise(samples) if b[1] - a[1] > WORKING_CORES * (b[0] - a[0])]
    limit, used_by_then = next(sample for sample in samples if sample[0] - began > LIMIT_SECONDS)
    return max(working) - began, (used - used_by_then) / (end - limit)


def main() -> int:
    with tempfile.TemporaryDirectory() as root, Lab(Path(root)) as lab:
        flags = spec(model__config__hidden_size=128, inner__steps=100, swarm__grace_seconds=600)
        steady = lab.founder("steady", *flags, fresh=True)
        idle = lab.joiner("idle", steady, "--when-idle", fresh=True)
        together([steady, idle], after=together([steady, idle])["round"] + 8)
        first = steady.round
        stopped, cores = under_load(idle)
        ended, last = time.time(), steady.round
        until(lambda: len(idle.events("start")) > 1, "it to come back")
        back = together([steady, idle], after=steady.round)["time"] - ended
        time.sleep(10)
        pauses, rounds = len(idle.events("stop")), steady.events("round")

    loaded = [each for each in rounds if first < each["round"] <= last]
    usual = statistics.median(each["sync_seconds"] for each in rounds if len(each["members"]) == 2)
    longest, short = max(each["sync_seconds"] for each in loaded), {each["tokens"] for each in rounds}
    print(f"stopped working {stopped:.1f} s into the load, and then used {cores:.3f} cores")
    print(f"the other peer stood still for at most {longest:.2f} s a round ({usual:.2f} s without load)")
    print(f"its rounds were {'whole' if len(short) == 1 else 'cut short'}")
    print(f"a member again {back:.1f} s after the load ended; pauses: {pauses}")
    return int(stopped > LIMIT_SECONDS or longest > LIMIT_SECONDS or len(short) > 1 or pauses != 1)


if __name__ == "__main__":
    sys.exit(main())
