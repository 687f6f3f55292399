"""Which trials test which of the paper's claims."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from scripts.reproduction.trial import Trial

PEERS = 8
LR = 3e-3
SEEDS = (0, 1, 2)
LONG_STEPS, SHORT_STEPS = 5040, 1200
PLAIN: dict[str, Any] = {"outer": (1.0, 0.0), "codec": "fp32"}  # A lone peer is then exactly AdamW.

# The most frequent sync that still takes 500 times fewer bytes, the protocol's own messages included.
HEADLINE = Trial(((PEERS, LONG_STEPS),), h=84, lr=LR, codec="int4", curve=True)
# One peer with eight times the batch computes what eight workers do that all-reduce at every step.
ONE_WORKER = replace(HEADLINE, phases=((1, LONG_STEPS),), **PLAIN)
SYNCHRONOUS = replace(ONE_WORKER, batch_size=PEERS * ONE_WORKER.batch_size)
BASE = Trial(((4, SHORT_STEPS),), h=50, lr=LR)
RATES = {"one worker": (ONE_WORKER, (1e-3, 2e-3, 4e-3)), "synchronous": (SYNCHRONOUS, (1.5e-3, 3e-3, 6e-3))}

Experiment = dict[str, list[Trial]]  # each row's trials, which differ only by seed


def seeded(trial: Trial) -> list[Trial]:
    return [replace(trial, seed=seed) for seed in SEEDS]


def of_size(peers: int, **changes: Any) -> Trial:
    return replace(BASE, phases=((peers, SHORT_STEPS),), **changes)


def tuning() -> dict[str, Experiment]:
    return {
        "baselines' learning rates": {
            f"{name}, {lr:g}": [replace(trial, lr=lr)]
            for name, (trial, rates) in RATES.items()
            for lr in rates
        }
    }


def steady_like(trial: Trial) -> Trial:
    """The steady swarm that trains on as many tokens, in most nearly as many rounds."""
    member_rounds = sum(trial.members)
    peers = round(member_rounds / len(trial.members))
    return replace(BASE, phases=((peers, round(member_rounds / peers) * BASE.h),))


def experiments(loss_of: Callable[[Trial], float]) -> dict[str, Experiment]:
    """`loss_of` knows the trials of `tuning`. Each experiment's rows are compared with its first."""
    one_worker, synchronous = (
        min((replace(trial, lr=lr) for lr in rates), key=loss_of) for trial, rates in RATES.values()
    )
    alone, after = 1500, 4000
    recipe = {"phases": ((1, alone + after),), "h": 500}
    growing = tuple((peers, SHORT_STEPS // 4) for peers in (1, 2, 5, 8))
    unsteady = {f"{share:.0%} of rounds missed": replace(BASE, missed=share) for share in (0.1, 0.3, 0.5)}
    unsteady |= {"growing": replace(BASE, phases=growing), "shrinking": replace(BASE, phases=growing[::-1])}
    return {
        "from scratch": {
            "one worker": seeded(one_worker),
            "synchronous": seeded(synchronous),
            "8 peers": seeded(HEADLINE),
        },
        "peers": {
            "plain AdamW": seeded(of_size(1, **PLAIN)),
            **{str(peers): seeded(of_size(peers)) for peers in (1, 2, 4, PEERS)},
            "1, outer 0.7/0.9": seeded(of_size(1, outer=(0.7, 0.9))),
        },
        "codec": {codec: seeded(replace(BASE, codec=codec)) for codec in ("fp32", "int8", "int4")},
        "bf16": {codec: [replace(BASE, codec=codec)] for codec in ("fp32", "bf16")},
        "text": {text: [replace(BASE, text=text)] for text in ("mixed", "kinds")},
        **{name: {"steady": [steady_like(trial)], name: [trial]} for name, trial in unsteady.items()},
        "outer step": {
            "auto": [BASE],
            "Nesterov 0.7/0.9": [replace(BASE, outer=(0.7, 0.9))],
            "federated averaging": [replace(BASE, outer=(1.0, 0.0))],
        },
        "H": {str(h): [replace(BASE, h=h)] for h in (BASE.h, 20, 120, 400)},
        "the paper's recipe": {
            "one worker": [replace(one_worker, **recipe)],
            "synchronous": [replace(synchronous, **recipe, small_batch_steps=alone)],
            "8 peers": [replace(HEADLINE, phases=((1, alone), (PEERS, after)), h=500, codec="int8")],
        },
    }
