"""Runs the sync, overlap, inner-loop and memory benchmarks, and prints the tables of docs/performance.md.

Each measurement runs in a process of its own, which is this command again with `--measure`. Its figures go
into a file as it ends, so the same command goes on from where it was stopped.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import torch

from peer.outer.codecs import CODECS
from scripts.benchmarks import inner, overlap, sync
from scripts.common import namespaces
from scripts.common.swarms import parameters

Measurement = Callable[[Path], dict[str, Any]]  # takes a scratch folder
Results = dict[str, dict[str, Any]]  # each measurement's figures, by its name


def run_sync(**options: Any) -> bool:
    """Sync time over shaped links, beside other systems'. Needs root.

    The others are hivemind's averager, gloo and torchft, which is installed into --out if it is needed.
    The same command goes on from the measurements in --out. After changing the code, give another.
    """
    return run(["sync"], **options)


def run_overlap(**options: Any) -> bool:
    """The share of the time spent training, and the loss, with overlap and without. Needs root.

    It also needs Debian's python3.11-doc. The steps are paced, so --jobs 3 fits two cores.
    The same command goes on from the measurements in --out. After changing the code, give another.
    """
    return run(["overlap"], **options)


def run_inner(**options: Any) -> bool:
    """A peer's training speed, beside a bare PyTorch loop's.

    The same command goes on from the measurements in --out. After changing the code, give another.
    """
    return run(["inner"], **options)


def run_memory(**options: Any) -> bool:
    """A peer's peak memory, by the model's size.

    The same command goes on from the measurements in --out. After changing the code, give another.
    """
    return run(["memory"], **options)


def run_all(**options: Any) -> bool:
    """sync, overlap, inner and memory. Needs root, and takes some hours.

    The same command goes on from the measurements in --out. After changing the code, give another.
    """
    return run(["sync", "overlap", "inner", "memory"], **options)


def run(
    kinds: list[str], out: Path, only: str, jobs: int, report_only: bool, measure: str | None, scratch: Path
) -> bool:
    out = out.absolute()
    planned = measurements(out / "rivals")
    if measure:
        figures = planned[measure](scratch) | conditions()
        (out / f"{measure}.json").write_text(json.dumps(figures))
        return True

    def missing() -> list[str]:
        wanted = [name for name in planned if name.partition(",")[0] in kinds and re.search(only, name)]
        return [] if report_only else [name for name in wanted if not (out / f"{name}.json").exists()]

    out.mkdir(parents=True, exist_ok=True)
    if any(name.endswith("torchft") for name in missing()):
        sync.install_torchft(out / "rivals")
    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(partial(take, out=out), missing()))
    results = {path.stem: json.loads(path.read_bytes()) for path in out.glob("*.json")}
    tables = {"sync": _sync_table, "overlap": _overlap_table, "inner": _inner_table, "memory": _memory_table}
    for kind in kinds:
        print("", *tables[kind](results), sep="\n")
    return not missing()


def measurements(torchft: Path) -> dict[str, Measurement]:
    planned: dict[str, Measurement] = {}
    for name, case in sync.CASES.items():
        for system in case.systems:
            planned[f"sync, {name}, {system}"] = partial(sync.measure_time, case, system, torchft=torchft)
    for name, paced in overlap.CASES.items():
        for seed, setting in product(range(paced.seeds), overlap.SETTINGS):
            planned[f"overlap, {name}, {setting}, {seed}"] = partial(overlap.measure, paced, setting, seed)
    for name, load in inner.WORKLOADS.items():
        if load.device == "cpu" or torch.cuda.is_available():
            planned[f"inner, {name}"] = partial(inner.measure, load)
    for codec, setting, millions in product(CODECS, ("false", "true"), sync.MEMORY_SIZES):
        name = f"memory, {millions}M, {codec}, overlap {setting}"
        planned[name] = partial(sync.measure_memory, millions, codec, setting)
    return planned


def conditions() -> dict[str, object]:
    return {"cores": os.cpu_count(), "torch": torch.__version__}


def take(name: str, out: Path) -> None:
    """In a process of its own. A sync's namespaces take all that it started with them."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, *sys.argv, "--measure", name, "--scratch", scratch]
        if name.startswith(("sync", "overlap")):
            command = [*namespaces.ISOLATED, *command]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    outcome = (
        f"failed:\n{done.stderr[-3000:]}" if done.returncode else (out / f"{name}.json").read_text()[:200]
    )
    print(f"{name}: {outcome}", flush=True)


def _row(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def _head(*cells: str) -> Iterable[str]:
    return _row(*cells), "|---" * len(cells) + "|"


def _sync_table(results: Results) -> Iterator[str]:
    yield from _head("Seconds", "Wire limit, fp32", *(f"Ours, {codec}" for codec in sync.OURS), *sync.RIVALS)
    for name, case in sync.CASES.items():
        cells = []
        for system in sync.SYSTEMS:
            found = results.get(f"sync, {name}, {system}")
            cells.append(f"{median(found['seconds']):.2f}" if found else "")
            if found and system in sync.OURS:
                cells[-1] += f" ({median(found['seconds']) / case.wire_seconds(system):.2f}x)"
            if found and found.get("wrong"):
                cells[-1] += f" ({found['wrong']} wrong)"
        yield _row(name, f"{case.wire_seconds('fp32'):.2f}", *cells)
    yield from ("", *_head("Added to a ping, ms", "Median", "95th percentile", "Most"))
    for name, found in sorted(results.items()):
        if pings := found.get("ping_ms"):
            idle = sync.CASES[name.split(", ")[1]].round_trip_ms
            figures = median(pings), quantiles(pings, n=20)[-1], max(pings)
            yield _row(name, *(f"{each - idle:.0f}" for each in figures))


def _overlap_table(results: Results) -> Iterator[str]:
    yield from _head("Case", "Time spent training", "Waiting in a round, s", "The whole run, s", "Loss")
    for name, found in sorted(results.items()):
        if name.startswith("overlap"):
            times = f"{found['share']:.1%}", f"{found['sync_seconds']:.2f}", f"{found['seconds']:.0f}"
            yield _row(name.partition(", ")[2], *times, f"{found['loss']:.3f}" if found["loss"] else "")


def _inner_table(results: Results) -> Iterator[str]:
    yield from _head("Tokens a second", "Peer", "Bare loop", "Ratio", "Range")
    for load in inner.WORKLOADS:
        if found := results.get(f"inner, {load}"):
            ours, bare = (found["tokens"] / median(found[laps]) for laps in ("seconds", "bare_seconds"))
            ratios = sorted(b / a for a, b in zip(found["seconds"], found["bare_seconds"], strict=True))
            spread = f"{ratios[0]:.3f} to {ratios[-1]:.3f}"
            yield _row(load, f"{ours:,.0f}", f"{bare:,.0f}", f"{median(ratios):.3f}", spread)


def _memory_table(results: Results) -> Iterator[str]:
    sizes = (f"{millions}M" for millions in sync.MEMORY_SIZES)
    yield from _head("Peak, GB", *sizes, "Bytes a parameter")
    for codec, setting in product(CODECS, ("false", "true")):
        found = [results.get(f"memory, {size}M, {codec}, overlap {setting}") for size in sync.MEMORY_SIZES]
        if all(found):
            peaks = [max(each["peaks"]) for each in found]
            cells = (f"{peak / 1e9:.2f}" for peak in peaks)
            slope = (peaks[-1] - peaks[0]) / (
                parameters(sync.MEMORY_SIZES[-1]) - parameters(sync.MEMORY_SIZES[0])
            )
            yield _row(f"{codec}, overlap {setting}", *cells, f"{slope:.1f}")
