"""Runs the trials of experiments.py, a few at a time, and keeps their figures in results.json.

The baselines' learning rates are tuned first, since the other trials are compared with the best of them.
"""

import hashlib
import json
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch

from peer.storage.files import replacing
from scripts.common.swarms import new_lab
from scripts.reproduction import report
from scripts.reproduction.experiments import HEADLINE, PEERS, Experiment, experiments, tuning
from scripts.reproduction.trial import SPEC, Texts, Trial, TrialRun, prepare_texts

AT_ONCE = 2  # trials, so that a lone peer or a sync leaves no core idle


class Results:
    def __init__(self, folder: Path, texts: Texts) -> None:
        self._path = folder / "results.json"
        inputs = hashlib.sha256(b"".join(path.read_bytes() for path in (SPEC, *texts.train.values())))
        fresh = {"inputs": inputs.hexdigest(), "trials": {}}
        self.stored: dict[str, Any] = json.loads(self._path.read_bytes()) if self._path.exists() else fresh
        if self.stored["inputs"] != fresh["inputs"]:
            raise SystemExit(f"error: {self._path} is of another text or model. Give another --out")
        self.trials: dict[str, dict[str, Any]] = self.stored["trials"]

    def save(self) -> None:
        with replacing(self._path) as draft:
            draft.write_text(json.dumps(self.stored, indent=1))

    def finished(self, planned: dict[str, Experiment]) -> dict[str, report.Rows]:
        return {
            name: {label: [self.trials[trial.key] for trial in trials] for label, trials in rows.items()}
            for name, rows in planned.items()
            if all(trial.key in self.trials for trial in trials_of({name: rows}))
        }


def trials_of(planned: dict[str, Experiment]) -> list[Trial]:
    return list(
        dict.fromkeys(trial for rows in planned.values() for seeds in rows.values() for trial in seeds)
    )


@contextmanager
def started(trial: Trial, texts: Texts, out: Path) -> Iterator[TrialRun]:
    with new_lab() as lab:
        lab.environment["XDG_CACHE_HOME"] = str(out.absolute() / "cache")
        yield TrialRun(trial, texts, lab)


def run(trials: Iterable[Trial], texts: Texts, results: Results, out: Path) -> None:
    waiting = [trial for trial in trials if trial.key not in results.trials]
    running: dict[TrialRun, ExitStack] = {}
    with ExitStack() as everything:
        while waiting or running:
            if waiting and len(running) < AT_ONCE:
                stack = everything.enter_context(ExitStack())
                running[stack.enter_context(started(waiting.pop(0), texts, out))] = stack
            time.sleep(0.3)
            for each in [each for each in running if each.is_over()]:
                results.trials[each.trial.key] = figures = each.figures()
                results.save()
                running.pop(each).close()
                left = len(waiting) + len(running)
                print(
                    f"{figures['loss']:.4f}  {each.trial.key}  ({figures['seconds']} s, {left} to go)",
                    flush=True,
                )


def bytes_sent(texts: Texts, out: Path) -> dict[str, int]:
    """What peers say that they sent in rounds 3 to 6, and what an interface of our own carried."""
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    carried = {}
    with started(replace(HEADLINE, phases=((PEERS, 7 * HEADLINE.h),), curve=False), texts, out) as swarm:
        while not swarm.is_over():
            carried.setdefault(min(peer.round for peer in swarm.peers), psutil.net_io_counters().bytes_sent)
            time.sleep(0.1)
        counted = sum(
            e["bytes_sent"] for peer in swarm.peers for e in peer.events("round") if 3 <= e["round"] <= 6
        )
    return {"counters": counted, "interface": carried[6] - carried[2]}


def check_counters(results: Results) -> None:
    if "bytes" not in results.stored:
        command = ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv, "--count-bytes"]
        try:
            results.stored["bytes"] = json.loads(subprocess.check_output(command))
        except (OSError, subprocess.CalledProcessError):
            print("\nThe byte counters were not checked, which takes a Linux network namespace.")
            return
        results.save()
    counters, interface = results.stored["bytes"].values()
    print(
        f"\nThe interface carried {interface / counters:.3f} times the {counters:,} bytes that peers counted."
    )


def reproduce(out: Path, docs: Path, report_only: bool, count_bytes: bool) -> None:
    """Tests the DiLoCo paper's claims with swarms of real peers on loopback.

    docs/results.md has the outcome. Each trial's figures go to results.json as it ends, and the same command
    goes on from there. After changing the code, give another --out.
    """
    torch.set_num_threads(1)
    texts = prepare_texts(docs, out / "text")
    if count_bytes:
        print(json.dumps(bytes_sent(texts, out)))
        return

    results, planned = Results(out, texts), tuning()
    try:
        if not report_only:
            run(trials_of(planned), texts, results, out)
        if results.finished(planned):
            planned |= experiments(lambda trial: results.trials[trial.key]["loss"])
        if not report_only:
            run(trials_of(planned), texts, results, out)
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command goes on with the trials that are left.")
    print(report.tables(results.finished(planned)))
    report.draw(results.finished(planned), out)
    if not report_only or "bytes" in results.stored:
        check_counters(results)
    print(f"The figures and plots are in {out}")
