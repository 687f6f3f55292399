"""Which trials with real peers test which claim. Their rates were tuned by the sweeps of grids.py."""

from dataclasses import replace
from typing import Any

from scripts.reproduction.trial import Trial

PEERS = 8
LR = 3e-3
SEEDS = (0, 1, 2)
LONG_STEPS, SHORT_STEPS = 5040, 1200
PLAIN: dict[str, Any] = {"outer": (1.0, 0.0), "codec": "fp32"}  # A lone peer is then exactly AdamW.

# One peer with eight times the batch computes what eight workers do that all-reduce at every step.
ONE_WORKER = Trial(((1, LONG_STEPS),), h=504, lr=2e-3, curve=True, **PLAIN)
SYNCHRONOUS = replace(ONE_WORKER, lr=LR, batch_size=PEERS * ONE_WORKER.batch_size)
MUON = Trial(((PEERS, LONG_STEPS),), h=35, lr=LR, optimizer="muon", codec="int2", curve=True)
# H = 35 and 70 are the most frequent syncs that divide the steps and take 500 and 1,000 times fewer bytes.
SWARMS = {
    "Muon, int2, H = 35": MUON,
    "Muon, int2, H = 70": replace(MUON, h=70),
    "AdamW, int4, H = 15": replace(MUON, optimizer="adamw", codec="int4", h=15),
    "AdamW, topk, H = 15": replace(MUON, optimizer="adamw", codec="topk", h=15),
}
BASE = Trial(((4, SHORT_STEPS),), h=50, lr=LR)

Experiment = dict[str, list[Trial]]  # each row's trials, which differ only by seed


def seeded(trial: Trial) -> list[Trial]:
    return [replace(trial, seed=seed) for seed in SEEDS]


def of_size(peers: int, **changes: Any) -> Trial:
    return replace(BASE, phases=((peers, SHORT_STEPS),), **changes)


def steady_like(trial: Trial) -> Trial:
    """The steady swarm that trains on as many tokens, in most nearly as many rounds."""
    member_rounds = sum(trial.members)
    peers = round(member_rounds / len(trial.members))
    return replace(BASE, phases=((peers, round(member_rounds / peers) * BASE.h),))


def experiments() -> dict[str, Experiment]:
    """Each experiment's rows are compared with its first."""
    alone, after = 1500, 4000
    recipe = {"phases": ((1, alone + after),), "h": 500}
    growing = tuple((peers, SHORT_STEPS // 4) for peers in (1, 2, 5, 8))
    unsteady = {f"{share:.0%} of rounds missed": replace(BASE, missed=share) for share in (0.1, 0.3, 0.5)}
    unsteady |= {"growing": replace(BASE, phases=growing), "shrinking": replace(BASE, phases=growing[::-1])}
    return {
        "from scratch": {
            "one worker": seeded(ONE_WORKER),
            "synchronous": seeded(SYNCHRONOUS),
            "one worker, Muon": seeded(replace(ONE_WORKER, optimizer="muon", lr=LR)),
            "synchronous, Muon": seeded(replace(SYNCHRONOUS, optimizer="muon")),
            **{name: seeded(trial) for name, trial in SWARMS.items()},
        },
        "peers": {
            "plain AdamW": seeded(of_size(1, **PLAIN)),
            **{str(peers): seeded(of_size(peers)) for peers in (1, 2, 4, PEERS)},
            "1, outer 0.7/0.9": seeded(of_size(1, outer=(0.7, 0.9))),
        },
        "text": {text: [replace(BASE, text=text)] for text in ("mixed", "kinds")},
        **{name: {"steady": [steady_like(trial)], name: [trial]} for name, trial in unsteady.items()},
        "outer step": {
            "auto": [BASE],
            "Nesterov 0.7/0.9": [replace(BASE, outer=(0.7, 0.9))],
            "federated averaging": [replace(BASE, outer=(1.0, 0.0))],
        },
        "H": {str(h): [replace(BASE, h=h)] for h in (BASE.h, 20, 120, 400)},
        "the paper's recipe": {
            "one worker": [replace(ONE_WORKER, **recipe)],
            "synchronous": [replace(SYNCHRONOUS, **recipe, small_batch_steps=alone)],
            "8 peers": [Trial(((1, alone), (PEERS, after)), h=500, lr=LR, curve=True)],
        },
    }
