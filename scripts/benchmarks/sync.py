"""Times one system's sync over shaped links. Call it inside `namespaces.isolate`."""

import os
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from peer.outer.codecs import CODECS
from scripts import namespaces
from scripts.benchmarks.delay import delayed_pair
from scripts.benchmarks.rivals import RIVALS
from scripts.benchmarks.stopwatch import LAPS, WARM_UPS, Stopwatch
from scripts.benchmarks.swarms import little_text, parameters, run_flags, time_syncs
from tests.processes import faults
from tests.processes.lab import REPOSITORY, Lab, assert_one_history

OURS = ("fp32", "int8", "int4")
SYSTEMS = (*OURS, *RIVALS)
# Beside the environment, since hivemind and these need different releases of protobuf.
TORCHFT = ["opentelemetry-exporter-otlp-proto-http==1.39.1", "importlib-metadata==8.7.0"]


@dataclass(frozen=True)
class Case:
    mbps: tuple[int, ...] = (100,) * 4  # of each peer's link, each way
    millions: int = 25
    round_trip_ms: int = 0

    def wire_seconds(self, codec: str) -> float:
        """The best that any all-reduce can do: the slowest link moves one gradient, and all 2(n - 1)."""
        megabits = CODECS[codec].size(parameters(self.millions)) * 8 / 1e6
        return megabits * max(1 / min(self.mbps), 2 * (len(self.mbps) - 1) / sum(self.mbps))


CASES = {
    "base": Case(),
    "2 peers": Case(mbps=(100,) * 2),
    "8 peers": Case(mbps=(100,) * 8),
    "5M parameters": Case(millions=5),
    "150 ms": Case(round_trip_ms=150),
    "20 Mbit": Case(mbps=(20,) * 4),
    "one slow peer": Case(mbps=(100, 100, 100, 20)),
}


def install_torchft(folder: Path) -> None:
    if not (folder / "torchft").exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", str(folder)]
        subprocess.run([*pip, *TORCHFT], check=True)
        subprocess.run([*pip, "--no-deps", "torchft==0.2.0"], check=True)


def measure(case: Case, system: str, root: Path, torchft: Path) -> dict[str, object]:
    cable = (
        partial(delayed_pair, seconds=case.round_trip_ms / 2000) if case.round_trip_ms else namespaces.veth
    )
    hosts = [namespaces.add_host(host, cable) for host in range(len(case.mbps))]
    stopwatch = Stopwatch(root / "stopwatch")

    def shape(lap: int) -> None:
        if not lap:  # Not sooner, so that joining takes no time.
            for host, mbps in enumerate(case.mbps):
                namespaces.limit_download(host, mbps)
                namespaces.limit_upload(host, mbps)

    if system in RIVALS:
        rivals = [_start_rival(case, system, rank, stopwatch, torchft) for rank in range(len(hosts))]
        stopwatch.admit(len(hosts), lambda: _check([rival.poll() for rival in rivals]))
        seconds = stopwatch.laps(shape)[WARM_UPS:]
        stopwatch.dismiss()
        for rival in rivals:
            rival.wait()
        return {"seconds": seconds, "wrong": len(list(root.glob("wrong-*")))}

    with Lab(root) as lab:
        for i, host in enumerate(hosts):
            flags = ["--host-maddrs", f"/ip4/{namespaces.address(i)}/tcp/0", "--data", little_text(root)]
            flags += ["--start-peers", len(hosts), "--bandwidth-mbps", case.mbps[i]]
            if i:
                flags += ["--initial-peers", lab.commands[0].address]
            else:
                flags += run_flags(case.millions, outer__codec=system)
            planted = [faults.enter_namespace(host), partial(time_syncs, stopwatch.path)]
            lab.peer(host, *flags, sabotage=planted)
        stopwatch.admit(len(hosts), lambda: _check([peer.status for peer in lab.commands]))
        seconds = stopwatch.laps(shape)[WARM_UPS:]
        assert_one_history(lab.commands)
        for peer in lab.commands:
            members = [len(event["members"]) for event in peer.events("round")]
            assert members == [len(hosts)] * (WARM_UPS + LAPS), peer.output
            assert f"{parameters(case.millions):,} parameters" in peer.output
        return {"seconds": seconds}


def _start_rival(
    case: Case, rival: str, rank: int, stopwatch: Stopwatch, torchft: Path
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
