"""Boils a stretch of the history down to as many points as a chart can show."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain, groupby
from statistics import fmean
from typing import Any

from dht.addresses import short
from peer.report.text import plain
from peer.storage.history import Row
from peer.swarm.trend import sync_share, tokens_per_second

MAX_COLUMNS = 250
MAX_LANES = 128


def charts_of(rows: Sequence[Row], names: Mapping[str, str], first: int, last: int) -> dict[str, Any]:
    """Each column stands for `width` rounds, and lies at the middle of those that have a row."""
    rows = [row for row in rows if first <= row.round <= last]
    trained = [row for row in rows if row.round]
    span = trained[-1].round - trained[0].round + 1 if trained else 1
    width = -(-span // MAX_COLUMNS)
    grouped = {at: list(group) for at, group in groupby(trained, lambda row: (row.round - 1) // width)}
    # In a thinned history, a column may have no row.
    places = range(min(grouped), max(grouped) + 1) if grouped else range(0)
    columns = [grouped.get(at, []) for at in places]
    return {
        "width": width,
        "first": places.start * width + 1,
        "rounds": [(column[0].round + column[-1].round) / 2 if column else None for column in columns],
        "train_loss": [_mean([row.figures.train_loss for row in column]) for column in columns],
        "tokens_per_second": [tokens_per_second(column) for column in columns],
        "sync_share": [sync_share(column) for column in columns],
        **_evaluations(rows, width),
        **_lanes(columns, names),
    }


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return round(fmean(known), 5) if known else None


def _evaluations(rows: Sequence[Row], width: int) -> dict[str, Any]:
    """The last of each column, unchanged. Round 0 has a column to itself."""
    evaluated = {(row.round - 1) // width: row for row in rows if row.figures.val_loss is not None}.values()
    return {
        "val_rounds": [row.round for row in evaluated],
        "val_loss": [row.figures.val_loss for row in evaluated],
    }


def _lanes(columns: Sequence[Sequence[Row]], names: Mapping[str, str]) -> dict[str, Any]:
    """For each peer, in the order of `names`, the percentage of each column's rounds that it was in."""
    counts = [Counter(chain.from_iterable(row.members for row in column)) for column in columns]
    present: set[str] = set().union(*counts)
    peers = [peer for peer in names if peer in present] + sorted(present - names.keys())
    lanes = [
        {
            "name": plain(names.get(peer) or short(peer)),
            "percent": [
                -(-100 * count[peer] // len(column)) if column else None
                for count, column in zip(counts, columns, strict=True)
            ],
        }
        for peer in peers[:MAX_LANES]
    ]
    return {"lanes": lanes, "more_lanes": len(peers) - len(lanes)}
