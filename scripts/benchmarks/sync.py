"""Measures a sync of real peers: its time over shaped links beside other systems', and its peak memory.

suite.py calls `measure_time` and `measure_memory`, each in a process of its own. The peers take one tiny step
in a round, so a round is almost all sync.
"""

import os
import re
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from peer.faults import inject
from peer.outer.codecs import CODECS
from peer.runtime.diloco import DiLoCoWorker
from scripts.benchmarks.rivals import RIVALS
from scripts.benchmarks.stopwatch import LAPS, WARM_UPS, Stopwatch, StopwatchClient
from scripts.common import namespaces
from scripts.common.swarms import parameters, peer_on_host, run_flags
from tests.processes.faults import around, enter_namespace
from tests.processes.lab import REPOSITORY, Lab, assert_one_history, together

OURS = ("fp32", "int8", "int4", "int2")
SYSTEMS = (*OURS, *RIVALS)
# Beside the environment, since hivemind and these need different releases of protobuf.
TORCHFT = ["opentelemetry-exporter-otlp-proto-http==1.39.1", "importlib-metadata==8.7.0"]
MEMORY_SIZES = (15, 50)  # millions of parameters


@dataclass(frozen=True)
class SyncCase:
    mbps: tuple[float, ...] = (100,) * 4  # of each core peer's link, each way
    millions: int = 25
    round_trip_ms: int = 0
    edge_mbps: tuple[tuple[int, int], ...] = ()  # of each edge peer's link: up, and down
    # As in many homes: Cubic, a router that queues a second of data, and no --bandwidth-mbps.
    household: bool = False

    @property
    def links(self) -> list[tuple[int, int]]:
        return [*((mbps, mbps) for mbps in self.mbps), *self.edge_mbps]

    @property
    def systems(self) -> tuple[str, ...]:
        """The rivals have no edge peers."""
        return OURS if self.edge_mbps else SYSTEMS

    def wire_seconds(self, codec: str) -> float:
        """The best that any all-reduce can do: the slowest link moves one gradient, and all 2(n - 1).

        With edge peers, it is their uploads and then their downloads, on their own links or the core's.
        """
        megabits = CODECS[codec].size(parameters(self.millions)) * 8 / 1e6
        if self.edge_mbps:
            core = sum(self.mbps) / len(self.edge_mbps)
            return sum(megabits / min(core, *speeds) for speeds in zip(*self.edge_mbps, strict=True))
        return megabits * max(1 / min(self.mbps), 2 * (len(self.mbps) - 1) / sum(self.mbps))


HOME_LINK = 20, 200
CASES = {
    "base": SyncCase(),
    "2 peers": SyncCase(mbps=(100,) * 2),
    "8 peers": SyncCase(mbps=(100,) * 8),
    "5M parameters": SyncCase(millions=5),
    "150 ms": SyncCase(round_trip_ms=150),
    "20 Mbit": SyncCase(mbps=(20,) * 4),
    "one slow peer": SyncCase(mbps=(100, 100, 100, 20)),
    "star": SyncCase(mbps=(100,), edge_mbps=((100, 100),) * 3),
    "edge": SyncCase(mbps=(1000,), edge_mbps=(HOME_LINK,), round_trip_ms=150),
    "edge of a distant core": SyncCase(mbps=(1000,) * 2, edge_mbps=(HOME_LINK,), round_trip_ms=150),
    "household at the edge": SyncCase((1000,) * 2, round_trip_ms=30, edge_mbps=(HOME_LINK,), household=True),
    "household in the core": SyncCase((20,) * 4, millions=5, round_trip_ms=30, household=True),
}


def install_torchft(folder: Path) -> None:
    if not (folder / "torchft").exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", str(folder)]
        subprocess.run([*pip, *TORCHFT], check=True)
        subprocess.run([*pip, "--no-deps", "torchft==0.2.0"], check=True)


def measure_time(case: SyncCase, system: str, root: Path, torchft: Path) -> dict[str, object]:
    namespaces.isolate()
    hosts = add_hosts(case)
    stopwatch, pings = Stopwatch(root / "stopwatch"), root / "pings"

    def shape(lap: int) -> None:
        if not (lap or case.household):  # Not sooner, so that joining takes no time.
            limit_links(case)
        if lap == WARM_UPS and case.household:
            target = namespaces.address(0)
            ping = ["ip", "netns", "exec", hosts[-1], "stdbuf", "-oL", "ping", "-i", "0.05", target]
            subprocess.Popen(ping, stdout=pings.open("w"))

    if case.household:  # Its peers measure their links as they join.
        limit_links(case)
    if system in RIVALS:
        rivals = [_start_rival(case, system, rank, stopwatch, torchft) for rank in range(len(hosts))]
        stopwatch.accept(len(hosts), lambda: _check([rival.poll() for rival in rivals]))
        seconds = stopwatch.laps(shape)[WARM_UPS:]
        stopwatch.disconnect()
        for rival in rivals:
            rival.wait()
        return {"seconds": seconds, "wrong": len(list(root.glob("wrong-*")))}

    with Lab(root) as lab:
        run = run_flags(case.millions, outer__codec=system, outer__overlap="false")
        start_peers(
            lab, case, run, "--data", little_text(root), planted=(partial(time_syncs, stopwatch.path),)
        )
        stopwatch.accept(len(hosts), lambda: _check([peer.status for peer in lab.commands]))
        seconds = stopwatch.laps(shape)[WARM_UPS:]
        assert_one_history(lab.commands)
        for peer in lab.commands:
            members = [len(event["members"]) for event in peer.events("round")]
            assert members == [len(hosts)] * (WARM_UPS + LAPS), peer.output
            assert f"{parameters(case.millions):,} parameters" in peer.output
        times = re.findall(r"time=([\d.]+)", pings.read_text()) if case.household else []
        return {"seconds": seconds, "ping_ms": list(map(float, times))}


def add_hosts(case: SyncCase) -> list[str]:
    delayed = partial(namespaces.delayed_pair, seconds=case.round_trip_ms / 2000)
    connect = delayed if case.round_trip_ms else namespaces.veth
    hosts = [namespaces.add_host(host, connect) for host in range(len(case.links))]
    for host in range(len(hosts)):
        namespaces.use_congestion_control(host, "cubic" if case.household else "bbr")
    return hosts


def limit_links(case: SyncCase) -> None:
    queue_ms = 1000 if case.household else 50
    for host, (up, down) in enumerate(case.links):
        namespaces.limit_upload(host, up, queue_ms)
        namespaces.limit_download(host, down, queue_ms)


def start_peers(lab: Lab, case: SyncCase, run: list[str], *common: object, planted: tuple[Any, ...]) -> None:
    for host, (up, _) in enumerate(case.links):
        flags = [*common, "--start-peers", len(case.links)]
        flags += ["--initial-peers", lab.commands[0].address] if host else run
        if host >= len(case.mbps):
            lab.peer(f"h{host}", *flags, "--client-mode", sabotage=[enter_namespace(f"h{host}"), *planted])
        else:
            peer_on_host(lab, host, *flags, *["--bandwidth-mbps", up] * (not case.household), planted=planted)


def _start_rival(
    case: SyncCase, rival: str, rank: int, stopwatch: Stopwatch, torchft: Path
) -> subprocess.Popen[bytes]:
    figures = rank, len(case.mbps), parameters(case.millions), case.mbps[rank]
    command = [sys.executable, "-m", "scripts.benchmarks.rivals", rival, stopwatch.path, *map(str, figures)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "eth0", "TORCHFT_USE_OTEL": "false"}
    if rival == "torchft":
        environment["PYTHONPATH"] = str(torchft)
    return subprocess.Popen(["ip", "netns", "exec", f"h{rank}", *command], env=environment, cwd=REPOSITORY)


def _check(statuses: list[int | None]) -> None:
    if any(status is not None for status in statuses):
        raise RuntimeError(f"a process ended before the benchmark began: {statuses}")


def measure_memory(millions: int, codec: str, overlap: str, root: Path) -> dict[str, object]:
    """Two peers sync on loopback, and serve a newcomer. Then the founder leaves, and resumes."""
    text = ["--data", little_text(root)]
    flags = [*text, "--start-peers", 2]
    with Lab(root) as lab:
        run = run_flags(
            millions, outer__codec=codec, eval__every_rounds=7, outer__overlap=overlap, inner__steps=2
        )
        founder = lab.founder("a", *flags, *run, sabotage=[partial(note_peak, root / "peak-founder")])
        peers = [founder, lab.joiner("b", founder, *flags)]
        together(peers, after=5)
        peers.append(lab.joiner("newcomer", founder, *text))
        together(peers)
        peaks = [peak_bytes(peer.pid) for peer in peers[1:]]
        founder.leave()
        peers[0] = lab.peer("a", sabotage=[partial(note_peak, root / "peak-resumed")])
        together(peers)
        peers[0].leave()
        peaks += [int((root / f"peak-{name}").read_text()) for name in ("founder", "resumed")]
        return {"peaks": peaks}


def note_peak(path: Path) -> None:
    """Planted in a peer. Its peak is read once it has saved, as it leaves."""

    @around(DiLoCoWorker, "save")
    def _(save: Any, worker: DiLoCoWorker) -> Any:
        saved = save(worker)
        path.write_text(str(peak_bytes(os.getpid())))
        return saved


def peak_bytes(pid: int) -> int:
    """The kernel's high-water mark, which misses no spike and counts mapped files too."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def little_text(folder: Path) -> Path:
    """So little that evaluating at the start takes no time."""
    path = folder / "text.txt"
    path.write_bytes(Path(sysconfig.get_path("stdlib"), "os.py").read_bytes()[:4000])
    return path


def time_syncs(stopwatch: Path) -> None:
    """Planted in a peer. A lap runs from the end of its last step to the beginning of its next."""
    client = StopwatchClient(stopwatch)

    inject("round closing")(lambda _worker: client.wait())

    @inject("step")
    def _(worker: Any) -> None:
        if worker.task.commit.round and not worker.progress.steps:
            client.wait()
