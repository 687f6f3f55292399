"""Turns results.json into tables and plots."""

import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

Rows = dict[str, list[dict[str, Any]]]  # each row's figures, one set for each seed
COLOURS = {
    "one worker": "#777777",
    "synchronous": "#e08214",
    "synchronous, Muon": "#b2182b",
    "8 peers": "#2166ac",
    "Muon, int2, H = 35": "#2166ac",
    "Muon, int2, H = 70": "#67a9cf",
}
AGAINST_SYNCHRONOUS = {"from scratch": "headline", "the paper's recipe": "recipe"}  # with their plots' names
RING = 2 * 7 / 8  # of a gradient, that each of 8 workers sends in a ring all-reduce


def mean(seeds: list[dict[str, Any]], figure: str = "loss") -> float:
    return float(statistics.mean(seed[figure] for seed in seeds))


def share_of_gain(one_worker: float, synchronous: float, ours: float) -> float:
    return (one_worker - ours) / (one_worker - synchronous)


def times_fewer_bytes(figures: dict[str, Any]) -> float:
    """By the encoded update and mean, against an fp32 gradient up and another down at every step."""
    return float(
        2 * 4 * figures["parameters"] * figures["h"] / (figures["update_bytes"] + figures["mean_bytes"])
    )


def tables(experiments: dict[str, Rows], interface_bytes: dict[str, int]) -> str:
    lines = []
    for name, rows in experiments.items():
        lines += [f"\n## {name}\n", "| | Loss | Against the first | By seed | Tokens |", "|---" * 5 + "|"]
        first = mean(next(iter(rows.values())))
        for label, seeds in rows.items():
            each = ", ".join(f"{seed['loss']:.3f}" for seed in seeds)
            change = f"{mean(seeds) / first - 1:+.2%}"
            lines.append(
                f"| {label} | {mean(seeds):.3f} | {change} | {each} | {mean(seeds, 'tokens'):,.0f} |"
            )
        if name in AGAINST_SYNCHRONOUS:
            lines += _bytes_table(rows, interface_bytes)
    return "\n".join(lines)


def _bytes_table(rows: Rows, interface_bytes: dict[str, int]) -> Iterator[str]:
    """The last two columns are against a ring all-reduce, which is calculated and has no overhead."""
    yield "\n| | Share of the gain | Update | Mean | Fewer bytes: payload | sent by peers | on the links |"
    yield "|---" * 7 + "|"
    for label, seeds in rows.items():
        if not label.startswith(("one worker", "synchronous")):
            figures = {key: mean(seeds, key) for key in ("parameters", "h", "update_bytes", "mean_bytes")}
            ring = RING * 4 * figures["parameters"] * figures["h"]
            share = share_of_gain(mean(rows["one worker"]), mean(rows["synchronous"]), mean(seeds))
            sizes = figures["update_bytes"], figures["mean_bytes"], times_fewer_bytes(figures)
            sent = [mean(seeds, "bytes_a_round"), interface_bytes.get(label)]
            cells = [f"{each:,.0f}" for each in sizes] + [
                f"{ring / n:,.0f} ({n:,.0f})" if n else "" for n in sent
            ]
            yield f"| {label} | {share:.0%} | {' | '.join(cells)} |"


def draw(experiments: dict[str, Rows], folder: Path) -> None:
    for name, file in AGAINST_SYNCHRONOUS.items():
        if name in experiments:
            figure = Figure((7, 4), layout="constrained")
            _curves(
                figure.subplots(),
                {label: seeds for label, seeds in experiments[name].items() if label in COLOURS},
            )
            figure.savefig(folder / f"{file}.png", dpi=110)

    unsteady = {name: rows for name, rows in experiments.items() if "steady" in rows}
    panels = {name: experiments.get(name, {}) for name in ("peers", "H", "outer step", "text")}
    panels["H"] = dict(sorted(panels["H"].items(), key=lambda row: int(row[0])))
    panels["who is there"] = {
        label if label == name else f"steady, as many tokens ({name.split()[0]})": seeds
        for name, rows in unsteady.items()
        for label, seeds in rows.items()
    }
    figure = Figure((11, 7.5), layout="constrained")
    places = figure.subplot_mosaic([["peers", "H"], ["outer step", "who is there"], ["text", "who is there"]])
    for name, rows in panels.items():
        _dots(places[name], name, rows)
    figure.supxlabel("final loss on held-out text, in nats a byte (lower is better; a dot for each seed)")
    figure.savefig(folder / "variations.png", dpi=100)


def _curves(axes: Axes, rows: Rows) -> None:
    for label, seeds in rows.items():
        steps, by_step = (
            [step for step, _ in seeds[0]["curve"]][1:],
            zip(*(s["curve"][1:] for s in seeds), strict=True),
        )
        losses = [[loss for _, loss in points] for points in by_step]
        axes.plot(steps, list(map(statistics.mean, losses)), color=COLOURS[label], label=label, marker=".")
        axes.fill_between(
            steps, list(map(min, losses)), list(map(max, losses)), color=COLOURS[label], alpha=0.2
        )
    axes.set(xlabel="steps of each worker", ylabel="validation loss, in nats a byte")
    axes.legend(title=f"{mean(rows['one worker'], 'parameters'):,.0f} parameters", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)


def _dots(axes: Axes, name: str, rows: Rows) -> None:
    for label, seeds in rows.items():
        axes.plot([seed["loss"] for seed in seeds], [label] * len(seeds), "o", color="#2166ac", alpha=0.7)
    axes.set_title(name, loc="left", fontweight="bold")
    axes.invert_yaxis()
    axes.margins(0.15)
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
