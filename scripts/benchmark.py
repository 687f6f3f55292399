"""Measures the sync beside its rivals, the inner loop, and memory. docs/performance.md has the outcome.

It needs Linux and root, for network namespaces. Each measurement is kept in a file of its own as it
ends, and the same command goes on from there. After changing the code, give another --out.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch

from scripts import namespaces
from scripts.benchmarks import inner, memory, report, sync

Measurement = Callable[[Path], dict[str, Any]]  # takes a scratch folder


def measurements(torchft: Path) -> dict[str, Measurement]:
    planned: dict[str, Measurement] = {}
    for name, case in sync.CASES.items():
        for system in sync.SYSTEMS:
            planned[f"sync, {name}, {system}"] = partial(sync.measure, case, system, torchft=torchft)
    for name, load in inner.LOADS.items():
        if load.device == "cpu" or torch.cuda.is_available():
            planned[f"inner, {name}"] = partial(inner.measure, load)
    for codec in memory.CODECS:
        for millions in memory.SIZES:
            planned[f"memory, {millions}M, {codec}"] = partial(memory.measure, millions, codec)
    return planned


def conditions() -> dict[str, object]:
    congestion = Path("/proc/sys/net/ipv4/tcp_congestion_control").read_text().strip()
    return {"congestion control": congestion, "cores": os.cpu_count(), "torch": torch.__version__}


def take(name: str, out: Path) -> None:
    """In a process of its own. A sync's namespaces take all that it started with them."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, __file__, "--out", out, "--measure", name, "--scratch", scratch]
        if name.startswith("sync"):
            command = [*namespaces.ISOLATED, *command]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    outcome = f"failed:\n{done.stderr[-3000:]}" if done.returncode else (out / f"{name}.json").read_text()
    print(f"{name}: {outcome}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"), help="Default: %(default)s")
    parser.add_argument("--only", default="", help="A regular expression, such as 'base, int8' or ^memory.")
    parser.add_argument(
        "--jobs", type=int, default=1, help="Measurements at once. Slow links leave cores idle."
    )
    parser.add_argument("--report-only", action="store_true", help="Show what has finished, and run nothing.")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    out = args.out.absolute()
    planned = measurements(out / "rivals")
    if args.measure:
        if args.measure.startswith("sync"):
            namespaces.isolate()
        figures = planned[args.measure](args.scratch) | conditions()
        (out / f"{args.measure}.json").write_text(json.dumps(figures))
        return 0

    def missing() -> list[str]:
        wanted = [] if args.report_only else [name for name in planned if re.search(args.only, name)]
        return [name for name in wanted if not (out / f"{name}.json").exists()]

    out.mkdir(parents=True, exist_ok=True)
    if any(name.endswith("torchft") for name in missing()):
        sync.install_torchft(out / "rivals")
    with ThreadPoolExecutor(args.jobs) as pool:
        list(pool.map(partial(take, out=out), missing()))
    print(report.tables({path.stem: json.loads(path.read_bytes()) for path in out.glob("*.json")}))
    return bool(missing())


if __name__ == "__main__":
    sys.exit(main())
