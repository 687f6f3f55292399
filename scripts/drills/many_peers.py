"""Runs hundreds of real peers on loopback, under churn.

Each is the library's `DiLoCo` on a thread, with a daemon and a folder of its own. They share a few processes,
since torch takes far more memory than their model does.
"""

import json
import multiprocessing
import os
import random
import signal
import statistics
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from dht.channel import DaemonError
from peer import DiLoCo, Failure
from peer.report.metrics import read_metrics
from scripts.common.swarms import new_lab
from tests.processes.lab import LOOPBACK, until

PEERS_A_PROCESS = 16
REACHABLE_EVERY = 8
WARM_UP_ROUNDS, LAST_ROUNDS = 2, 3
KILL_SECONDS = 5
# All of them share a few cores, so the deadlines are long.
RUN: dict[str, Any] = {
    "name": "many",
    "inner_steps": 4,
    "grace_seconds": 10,
    "timeout_seconds": 120,
    "quiet": True,
}


@contextmanager
def _unless_killed() -> Iterator[None]:
    try:
        yield
    except DaemonError:
        pass
    except Failure as failure:
        if "daemon" not in str(failure):
            print(f"a peer failed, and starts again: {failure}", flush=True)


def take_part(folder: Path, options: dict[str, Any]) -> None:
    """Until the run is over. If its daemon is killed, the peer starts again from its folder."""
    model = torch.nn.Linear(64, 64)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    while True:
        with _unless_killed(), DiLoCo(model, optimizer, dir=folder, wait=True, **RUN, **options) as diloco:
            generator = torch.Generator().manual_seed(diloco.seed)
            for _ in diloco.batches(range(10**9)):
                time.sleep(2)
                inputs = torch.randn(8, 64, generator=generator)
                optimizer.zero_grad()
                (model(inputs) - inputs).square().mean().backward()
                optimizer.step()
                diloco.step(8)
            return
        options.pop("start_peers", None)
        time.sleep(3)


def host(root: Path, numbers: range, options: dict[str, Any]) -> None:
    os.setsid()
    torch.set_num_threads(1)
    threads = []
    for number in numbers:
        link = {"client_mode": True} if number % REACHABLE_EVERY else {"host_maddrs": [LOOPBACK]}
        threads.append(threading.Thread(target=take_part, args=(root / f"p{number}", options | link)))
        threads[-1].start()
        until(lambda number=number: events(root / f"p{number}", "start"), "a peer to start")
    for thread in threads:
        thread.join()


def events(folder: Path, *kinds: str) -> list[dict[str, Any]]:
    return [event for event in read_metrics(folder / "metrics.jsonl") if event["event"] in kinds]


def run(peers: int, rounds: int) -> bool:
    """Hundreds of real peers, one of which is killed every 5 s. Needs about 90 MB for each.

    One in eight accepts connections. Any but the founder may be killed, and starts again 3 s later.
    """
    last = WARM_UP_ROUNDS + rounds + LAST_ROUNDS
    with new_lab(slow=True) as lab:
        os.environ.update(lab.environment)
        root, founder, options = lab.root, lab.root / "p0", {"rounds": last, "start_peers": peers}
        context, hosts = multiprocessing.get_context("forkserver"), []

        def start(numbers: range) -> None:
            hosts.append(context.Process(target=host, args=(root, numbers, options)))
            hosts[-1].start()
            until(lambda: events(root / f"p{numbers[-1]}", "start"), "a process to start its peers")

        try:
            start(range(1))
            options["initial_peers"] = events(founder, "start")[0]["addresses"]
            for first in range(1, peers, PEERS_A_PROCESS):
                start(range(first, min(first + PEERS_A_PROCESS, peers)))
            print(f"{peers} peers have started, in {root}", flush=True)
            until(lambda: len(events(founder, "round")) >= WARM_UP_ROUNDS, "the first rounds")
            kills, rng = 0, random.Random(0)
            while len(events(founder, "round")) < WARM_UP_ROUNDS + rounds:
                daemons = [each for process in hosts[1:] for each in psutil.Process(process.pid).children()]
                with suppress(psutil.NoSuchProcess):
                    rng.choice(daemons).kill()
                    kills += 1
                time.sleep(KILL_SECONDS)
            for process in hosts:
                process.join(600)
        finally:
            for process in hosts:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        return report([root / f"p{number}" for number in range(peers)], kills, last)


def report(folders: list[Path], kills: int, last: int) -> bool:
    rounds = events(folders[0], "round")[WARM_UP_ROUNDS - 1 : last - LAST_ROUNDS]
    ends = Counter(
        json.dumps([e["round"], e["state_hash"]]) for f in folders for e in events(f, "round", "adopt")[-1:]
    )
    edge = [e for folder in folders[1::REACHABLE_EVERY] for e in events(folder, "round")[1:] if e["tokens"]]
    print(f"{kills} kills in {len(rounds) - 1} rounds and {rounds[-1]['time'] - rounds[0]['time']:.0f} s")
    print("members: ", *(len(event["members"]) for event in rounds[1:]))
    print("attempts:", *(event["attempts"] for event in rounds[1:]))
    sent, received = (
        statistics.median(event[key] for event in edge) for key in ("bytes_sent", "bytes_received")
    )
    print(f"an edge peer sent {sent:,.0f} bytes a round and received {received:,.0f}")
    print(f"peers by their last round and state: {dict(ends)}")
    return list(ends.values()) == [len(folders)]
