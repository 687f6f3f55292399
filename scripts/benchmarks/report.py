"""Turns the measurements into the tables of docs/performance.md."""

from collections.abc import Iterable, Iterator
from statistics import median
from typing import Any

from peer.outer.codecs import CODECS
from scripts.benchmarks import inner, memory, sync
from scripts.benchmarks.swarms import parameters

Results = dict[str, dict[str, Any]]


def tables(results: Results) -> str:
    return "\n".join(line for table in (_sync, _inner, _memory) for line in ("", *table(results)))


def _row(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def _head(*cells: str) -> Iterable[str]:
    return _row(*cells), "|---" * len(cells) + "|"


def _sync(results: Results) -> Iterator[str]:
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


def _inner(results: Results) -> Iterator[str]:
    yield from _head("Tokens a second", "Peer", "Bare loop", "Ratio", "Range")
    for load in inner.LOADS:
        if found := results.get(f"inner, {load}"):
            ours, bare = (found["tokens"] / median(found[laps]) for laps in ("seconds", "bare_seconds"))
            ratios = sorted(b / a for a, b in zip(found["seconds"], found["bare_seconds"], strict=True))
            spread = f"{ratios[0]:.3f} to {ratios[-1]:.3f}"
            yield _row(load, f"{ours:,.0f}", f"{bare:,.0f}", f"{median(ratios):.3f}", spread)


def _memory(results: Results) -> Iterator[str]:
    sizes = (f"{millions}M" for millions in memory.SIZES)
    yield from _head("Peak and sync", *sizes, "Bytes a parameter", "Budget")
    for codec in memory.CODECS:
        found = [results.get(f"memory, {millions}M, {codec}") for millions in memory.SIZES]
        if all(found):
            peaks = [max(each["peaks"]) for each in found]
            cells = (f"{max(each['peaks']) / 1e9:.2f} GB, {median(each['seconds']):.2f} s" for each in found)
            slope = (peaks[-1] - peaks[0]) / (parameters(memory.SIZES[-1]) - parameters(memory.SIZES[0]))
            budget = 24 + 2 * CODECS[codec].size(1024) / 1024 + 4 * CODECS[codec].feeds_error_back
            yield _row(codec, *cells, f"{slope:.1f}", f"{budget:.1f}")
