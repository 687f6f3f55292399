"""Measures what overlap gains: the share of the time that real peers train, and the loss that they reach.

A few cores cannot give each peer its own. So the steps are small, and each is paced to last a set time.
suite.py calls `measure`, in a process of its own.
"""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from peer.inner.loop import InnerLoop
from peer.runtime.export import in_peer_folder
from scripts.benchmarks import sync
from scripts.common import namespaces
from scripts.common.swarms import config_flags, parameters, run_flags
from scripts.reproduction.trial import SPEC, held_out_loss, prepare_texts
from tests.processes import lab as lab_module
from tests.processes.faults import around
from tests.processes.lab import Lab, assert_one_history

DOCS = Path("/usr/share/doc/python3.11/html")
SETTINGS = "auto", "false"


@dataclass(frozen=True)
class OverlapCase:
    peers: int
    mbps: float
    round_seconds: float  # of training
    steps: int
    rounds: Mapping[str, int]  # by setting
    codec: str = "int8"
    millions: int = 0  # 0: the model and the text of docs/results.md, whose loss is measured
    seeds: int = 1


def scaled(preset_millions: int, round_seconds: float, codec: str, millions: int) -> OverlapCase:
    """A preset among 8 peers at 20 Mbit/s, with its model and its round made smaller by the same factor."""
    factor = parameters(millions) / (preset_millions * 1e6)
    return OverlapCase(8, 20, factor * round_seconds, 100, dict.fromkeys(SETTINGS, 4), codec, millions)


CASES = {
    # The run with overlap has as many more rounds as fit in the same time.
    "a fifth of a round": OverlapCase(4, 1.4, 6, 60, {"auto": 37, "false": 30}, seeds=3),
    "longer than a round": OverlapCase(4, 0.4, 3, 60, dict.fromkeys(SETTINGS, 12)),
    "community": scaled(70, 900, "int4", millions=5),
    "paper": scaled(150, 4720, "fp32", millions=1),
}


def measure(case: OverlapCase, setting: str, seed: int, root: Path) -> dict[str, Any]:
    namespaces.isolate()
    lab_module.PATIENCE = 3600
    links = sync.SyncCase((case.mbps,) * case.peers)
    sync.add_hosts(links)
    keys = {"seed": seed, "rounds": case.rounds[setting], "inner.steps": case.steps}
    keys |= {"outer.codec": case.codec, "outer.overlap": setting, "eval.every_rounds": 1000}
    texts = None if case.millions else prepare_texts(DOCS, root / "text")
    run = config_flags(SPEC, keys) if texts else run_flags(case.millions, **keys)
    with Lab(root) as lab:
        planted = (partial(pace_steps, case.round_seconds / case.steps, root),)
        text = texts.train["manual"] if texts else sync.little_text(root)
        sync.start_peers(lab, links, run, "--data", text, planted=planted)
        for peer in lab.commands:
            peer.await_event("eval", round=0)
        for host in range(case.peers):  # Not sooner, so that joining takes no time.
            namespaces.limit_upload(host, case.mbps, queue_ms=1000, burst_kb=4)
            namespaces.limit_download(host, case.mbps, queue_ms=1000, burst_kb=4)
        for peer in lab.commands:
            peer.wait()
        assert_one_history(lab.commands)
        founder = lab.commands[0]
        rounds = founder.events("round")
        assert {len(event["members"]) for event in rounds} == {case.peers}
        steps = [_steps_in(root / f"steps-{peer.pid}") for peer in lab.commands]
        return {
            "share": min(_share(own[case.steps :], case.steps) for own in steps),
            "seconds": rounds[-1]["time"] - steps[0][0][0],
            "sync_seconds": median(event["sync_seconds"] for event in rounds),
            "loss": texts
            and held_out_loss(in_peer_folder(founder.folder, print).export().model, texts.held_out["manual"]),
        }


def _steps_in(path: Path) -> list[tuple[float, ...]]:
    return [tuple(map(float, line.split())) for line in path.read_text().splitlines()]


def _share(steps: list[tuple[float, ...]], a_round: int) -> float:
    """Over whole rounds with their syncs. The first sync is left out, as nothing is known of it before."""
    return sum(end - start for start, end in steps[a_round:]) / (steps[-1][1] - steps[a_round - 1][1])


def pace_steps(seconds: float, folder: Path) -> None:
    """Planted in a peer. It notes when each whole step began and ended."""

    @around(InnerLoop, "step")
    def _(step: Any, *args: Any) -> Any:
        began = time.time()
        if (loss := step(*args)) is not None:
            time.sleep(max(began + seconds - time.time(), 0))
            with (folder / f"steps-{os.getpid()}").open("a") as file:
                print(began, time.time(), file=file)
        return loss
