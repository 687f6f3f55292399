"""Turns results.json into tables and plots."""

import statistics
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

Rows = dict[str, list[dict[str, Any]]]  # each row's figures, one set for each seed
COLOURS = {"one worker": "#777777", "synchronous": "#e08214", "8 peers": "#2166ac"}
AGAINST_SYNCHRONOUS = ("from scratch", "the paper's recipe")


def mean(seeds: list[dict[str, Any]], figure: str = "loss") -> float:
    return float(statistics.mean(seed[figure] for seed in seeds))


def share_of_gain(rows: Rows) -> float:
    one, synchronous, ours = (mean(rows[name]) for name in COLOURS)
    return (one - ours) / (one - synchronous)


def times_fewer_bytes(rows: Rows) -> float:
    """Than a ring all-reduce of fp32 gradients at every step, which is calculated and has no overhead."""
    swarm = rows["8 peers"]
    a_step = 2 * 7 / 8 * 4 * mean(swarm, "parameters")
    return a_step * mean(swarm, "h") / mean(swarm, "bytes_a_round")


def tables(experiments: dict[str, Rows]) -> str:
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
            lines.append(f"\n{_headline(rows)}, at {times_fewer_bytes(rows):,.0f} times fewer bytes.")
    return "\n".join(lines)


def _headline(rows: Rows) -> str:
    h = mean(rows["8 peers"], "h")
    return f"Syncing every {h:.0f} steps, 8 peers get {share_of_gain(rows):.0%} of the synchronous gain"


def draw(experiments: dict[str, Rows], folder: Path) -> None:
    for name, file in zip(AGAINST_SYNCHRONOUS, ("headline", "recipe"), strict=True):
        if name in experiments:
            figure = Figure((7, 4), layout="constrained")
            _curves(figure.subplots(), experiments[name])
            figure.savefig(folder / f"{file}.png", dpi=110)

    unsteady = {name: rows for name, rows in experiments.items() if "steady" in rows}
    panels = {name: experiments.get(name, {}) for name in ("peers", "H", "outer step", "codec", "text")}
    panels["H"] = dict(sorted(panels["H"].items(), key=lambda row: int(row[0])))
    panels["who is there"] = {
        label if label == name else f"steady, as many tokens ({name.split()[0]})": seeds
        for name, rows in unsteady.items()
        for label, seeds in rows.items()
    }
    figure = Figure((11, 7.5), layout="constrained")
    for axes, (name, rows) in zip(figure.subplots(3, 2).flat, panels.items(), strict=True):
        _dots(axes, name, rows)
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
    axes.set(title=_headline(rows), xlabel="steps of each worker", ylabel="validation loss, in nats a byte")
    axes.legend(title=f"{mean(rows['8 peers'], 'parameters'):,.0f} parameters", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)


def _dots(axes: Axes, name: str, rows: Rows) -> None:
    for label, seeds in rows.items():
        axes.plot([seed["loss"] for seed in seeds], [label] * len(seeds), "o", color="#2166ac", alpha=0.7)
    axes.set_title(name, loc="left", fontweight="bold")
    axes.invert_yaxis()
    axes.margins(0.15)
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
