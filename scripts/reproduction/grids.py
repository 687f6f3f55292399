"""The sweeps in one process that docs/results.md reports, and its plot of loss against bytes.

A setting is written as for `--set`, with spaces between its keys. Each one's figures go into a file of their
own as it ends. So the same command goes on from where it was stopped, and two can share a folder.
"""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from peer.outer.codecs import CODECS
from scripts.reproduction.report import times_fewer_bytes
from scripts.reproduction.sweep import simulate
from scripts.reproduction.trial import prepare_texts

OPTIMIZERS = {"adamw": "AdamW", "muon": "Muon"}
ALONE = "peers=1 outer.codec=fp32 inner.steps=504"
SYNCHRONOUS = f"{ALONE} inner.batch_size=32"
MUON, INT2 = "inner.optimizer=muon", "outer.codec=int2 inner.steps=35"
BETA2 = "inner.betas=[0.9,0.99]"
LARGER = "steps=1680 inner.lr=2e-3 model.config.n_embd=128 model.config.n_inner=512 model.config.n_layer=6"
HALF = "steps=2520"
BASELINES = {"adamw": f"{HALF} {SYNCHRONOUS}", "muon": f"{HALF} {SYNCHRONOUS} {MUON}"}


def swarm(optimizer: str, codec: str, h: int) -> str:
    return f"inner.optimizer={optimizer} outer.codec={codec} inner.steps={h}"


GRIDS = {
    "tuning": [
        *(f"{ALONE} {BETA2} {each}" for each in ("inner.lr=1.4e-3", "inner.lr=2e-3", "")),
        *(f"{ALONE} {MUON} {BETA2} {each}" for each in ("inner.lr=2e-3", "", "inner.lr=5e-3")),
        *(f"{SYNCHRONOUS} {each}" for each in ("", "inner.lr=2e-3", BETA2, "inner.weight_decay=0.2")),
        f"{SYNCHRONOUS} inner.betas=[0.9,0.95]",
        f"{SYNCHRONOUS} inner.betas=[0.95,0.99] inner.warmup_steps=400",
        f"{SYNCHRONOUS} {BETA2} inner.lr=4e-3 inner.weight_decay=0.03",
        f"{SYNCHRONOUS} {MUON}",
        *(
            f"{base} {BETA2} {each}"
            for base in (SYNCHRONOUS, f"{INT2} {MUON}")
            for each in ("", "inner.lr=6e-3", "inner.schedule=wsd")
        ),
        *(f"{SYNCHRONOUS} {MUON} {BETA2} {each}" for each in ("", "inner.lr=6e-3")),
        *(f"{base} {MUON} inner.betas=[0.95,0.999]" for base in (SYNCHRONOUS, INT2)),
        f"{INT2} {MUON} inner.betas=[0.8,0.999]",
        f"{INT2} {MUON}",
        INT2,
        f"{INT2} {BETA2}",
    ],
    "codecs": [
        *BASELINES.values(),
        *(f"{HALF} {swarm(optimizer, codec, 35)}" for optimizer in OPTIMIZERS for codec in CODECS),
    ],
    "auto": [
        f"peers={peers} steps=400 {swarm(optimizer, codec, 10)}"
        for peers in (1, 8, 64)
        for codec in reversed(CODECS)
        for optimizer in OPTIMIZERS
    ],
    "overlap": [
        f"peers=4 inner.optimizer={optimizer} seed={seed} {each}"
        for optimizer in OPTIMIZERS
        for each in (
            "steps=1920 inner.steps=60",
            *(f"steps=2400 inner.steps=60 late={late}" for late in (0, 12, 30, 60)),
            *(f"steps=2400 inner.steps=60 fragments=4 late={late}" for late in (3, 15)),
        )
        for seed in (0, 1)
    ],
    "larger": [
        *(
            f"{LARGER} {each}"
            for each in (
                f"{ALONE} inner.steps=420",
                f"{SYNCHRONOUS} inner.steps=420",
                f"{SYNCHRONOUS} {MUON} inner.steps=420",
            )
        ),
        *(f"{LARGER} {swarm(*each)}" for each in [("muon", "int2", 35), ("adamw", "int2", 35)]),
    ],
}


def keys_of(setting: str) -> dict[str, str]:
    return dict(each.split("=") for each in setting.split())


def path_of(setting: str, out: Path) -> Path:
    keys = json.dumps({"inner.optimizer": "adamw"} | keys_of(setting), sort_keys=True)
    return out / "sweeps" / f"{hashlib.sha256(keys.encode()).hexdigest()[:16]}.json"


def run(out: Path, docs: Path, only: str, fast: bool, report_only: bool) -> None:
    """Runs the sweeps in one process that docs/results.md reports, and draws loss against bytes.

    The same command goes on from the figures in --out. After changing the code, give another.
    """
    torch.set_num_threads(1)
    texts = prepare_texts(docs, out / "text")
    (out / "sweeps").mkdir(exist_ok=True)
    figures: dict[str, dict[str, Any]] = {}
    for name, settings in GRIDS.items():
        print(f"\n## {name}\n\n| Setting | Loss | Fewer bytes |\n|---|---|---|")
        for setting in settings:
            path = path_of(setting, out)
            if not (path.exists() or report_only) and re.search(only, name):
                path.write_text(json.dumps(simulate(keys_of(setting), texts, fast=fast)))
            if path.exists():
                figures[setting] = own = json.loads(path.read_bytes())
                fewer = "" if "peers=1 " in setting else f"{times_fewer_bytes(own):,.0f}"
                print(f"| {setting.strip()} | {own['loss']:.3f} | {fewer} |", flush=True)
    if figures.keys() >= set(GRIDS["codecs"]):
        _draw(figures).savefig(out / "bytes.png", dpi=110)


def _draw(figures: dict[str, dict[str, Any]]) -> Figure:
    figure = Figure((7, 4.5), layout="constrained")
    axes = figure.subplots()
    for (optimizer, name), colour in zip(OPTIMIZERS.items(), ("#e08214", "#2166ac"), strict=True):
        points = {codec: figures[f"{HALF} {swarm(optimizer, codec, 35)}"] for codec in CODECS}
        places = {codec: (times_fewer_bytes(each), each["loss"]) for codec, each in points.items()}
        axes.plot(*zip(*places.values(), strict=True), "o-", color=colour, label=f"8 peers, {name}")
        for codec, place in places.items():
            axes.annotate(codec, place, (0, 7), textcoords="offset points", ha="center", fontsize=9)
        loss = figures[BASELINES[optimizer]]["loss"]
        axes.axhline(loss, color=colour, linestyle=":", label=f"synchronous {name}")
    axes.set(
        xscale="log",
        xlabel="times fewer bytes than fp32 at every step, with 35 steps in a round",
        ylabel="final loss on held-out text, in nats a byte",
    )
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.legend(frameon=False, loc="upper left", ncols=2)
    axes.margins(y=0.2)
    axes.spines[["top", "right"]].set_visible(False)
    return figure
