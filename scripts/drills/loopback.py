"""Measures what faults cost real peers on loopback: kills, freezes, failed rounds and a Hub that is down.

The tests show that a swarm survives these. The drills repeat them more often, and time them for the docs.
"""

import gzip
import itertools
import signal
import statistics
import time
from pathlib import Path

from peer.report.metrics import read_metrics
from scripts.common.swarms import config_flags, new_lab
from tests.data.streams.hub import C4, StandIn
from tests.processes import faults
from tests.processes.lab import Peer, spec, struck, together, until

FREEZE_TIMEOUT_SECONDS = 5


def kills() -> bool:
    """What kill -9 of one peer costs the others, by its role and the phase."""
    return strikes(signal.SIGKILL, 30, limit=5)


def freezes() -> bool:
    """What a freeze of one peer costs the others, and how soon it is back."""
    return strikes(signal.SIGSTOP, FREEZE_TIMEOUT_SECONDS, limit=FREEZE_TIMEOUT_SECONDS + 5)


def strike(role: str, phase: str, number: int, timeout: float) -> tuple[float, float | None]:
    """Returns how much longer than usual the slowest round took, and the seconds from thaw to membership."""
    with new_lab() as lab:
        marker = lab.root / "strike"
        flags = spec(swarm__timeout_seconds=timeout, model__config__hidden_size=128)
        peers = lab.swarm(
            4, flags, lambda _: [faults.strike(role, phase, 8, number, marker), faults.slow_steps(0.05)]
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
    for role, phase in itertools.product(faults.ROLES, faults.PHASES):
        cost, back = strike(role, phase, number, timeout)
        print(
            f"{role:8}{phase:8} cost {cost:.2f} s" + (f", back after {back:.1f} s" if back else ""),
            flush=True,
        )
        costs.append(cost)
    print(f"median {statistics.median(costs):.2f} s, worst {max(costs):.2f} s, at timeout_seconds {timeout}")
    return max(costs) < limit


def print_resources(path: Path) -> None:
    readings = read_metrics(path)
    fifths = [readings[len(readings) * i // 5 : len(readings) * (i + 1) // 5] for i in range(5)]
    print(f"one peer and its daemon, through {readings[-1]['failed_attempts']} failed attempts, by fifths:")
    for what in ("megabytes", "descriptors", "threads", "tasks"):
        print(
            f"  {what:12}",
            *(f"{statistics.median(reading[what] for reading in fifth):5.0f}" for fifth in fifths),
        )


def failed_rounds() -> None:
    """Memory, descriptors and tasks over 200 failed attempts at a round."""
    with new_lab() as lab:
        readings = lab.root / "readings"
        planted = [[faults.gauge(readings)], [], [faults.break_reduces()]]
        flags = spec(
            model__config__hidden_size=256, model__config__intermediate_size=1024, outer__codec="fp32"
        )
        lab.swarm(3, flags, lambda i: [*planted[i], faults.slow_steps(0.15)])
        until(
            lambda: any(reading["failed_attempts"] >= 200 for reading in read_metrics(readings)),
            "200 failures",
            1200,
        )
        print_resources(readings)


def founders() -> None:
    """Four peers found one run at once, 20 times."""
    for trial in range(20):
        with new_lab() as lab:
            meeting = lab.bootstrap()
            peers = [lab.joiner(f"p{i}", meeting, *spec(rounds=10, inner__steps=10)) for i in range(4)]
            for peer in peers:
                peer.wait()
            together(peers, after=9)
            founded = sum(len(peer.events("adopt", reason="found")) for peer in peers)
            print(f"{trial + 1}: {founded} founded, and all four were members of the last round", flush=True)


def hub() -> bool:
    """Four peers stream from a stand-in for the Hub, through an outage."""
    with new_lab() as lab, StandIn() as server:
        server.add_c4(2000, 150)
        source = {"data.source": "hub", "data.dataset": C4, "data.subset": "en"}
        flags = config_flags("tiny", {"rounds": 10_000} | source)
        peers = [lab.founder("p0", *flags, "--start-peers=4", **lab.using(server, "p0"))]
        peers += [
            lab.joiner(f"p{i}", peers[0], "--start-peers=4", **lab.using(server, f"p{i}")) for i in (1, 2, 3)
        ]
        for round in (10, 20):
            together(peers, after=round)
        print_wait(peers)
        for fault, seconds in [("down", 60), ("429", 20)]:
            server.fault, before = fault, peers[0].round
            time.sleep(seconds)
            server.fault, ended, during = None, time.time(), peers[0].round
            back = together(peers, after=during + 1)["time"] - ended
            print(f"{fault} for {seconds} s: {during - before} rounds meanwhile, all back {back:.0f} s after")
        for _ in range(2):
            last = together(peers, after=peers[0].round + 10)
        for peer in peers:
            peer.leave()
        served = server.bytes_by_client
        print("shares of the bytes served:", *(f"{count / served.total():.1%}" for count in served.values()))
        files = [
            unit for peer in peers for e in peer.events("data") for run in e["dealt"] for unit in range(*run)
        ]
        print(f"{len(files)} files dealt, {len(files) - len(set(files))} of them twice")
        shard = server.commits[C4, server.main[C4]]["en/c4-train.00001-of-02000.json.gz"]
        trained = last["total_tokens"] * len(shard) / len(gzip.decompress(shard))
        print(f"{served.total():,} bytes served, for text trained on that takes about {trained:,.0f}")
    return len(files) == len(set(files))


def data_wait() -> None:
    """The share of training time that is spent waiting for local text."""
    with new_lab() as lab:
        peer = lab.founder("a", "--config=tiny")
        peer.wait()
        print_wait([peer])


def print_wait(peers: list[Peer]) -> None:
    waited = sum(event["wait_seconds"] for peer in peers for event in peer.events("data"))
    trained = sum(event["train_seconds"] for peer in peers for event in peer.events("round"))
    print(f"waiting for data took {waited / trained:.2%} of the training time", flush=True)
