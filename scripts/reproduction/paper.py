"""Runs the trials of experiments.py, a few at a time, and keeps their figures in results.json."""

import hashlib
import json
import re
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
from scripts.reproduction.experiments import PEERS, SWARMS, Experiment, experiments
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


def interface_bytes(trial: Trial, texts: Texts, out: Path) -> int:
    """What an interface of our own carried for each peer and round, from round 3 to round 10."""
    carried: dict[int, int] = {}
    with started(replace(trial, phases=((PEERS, 12 * trial.h),), curve=False), texts, out) as swarm:
        while not swarm.is_over():
            carried.setdefault(swarm.peers[0].round, psutil.net_io_counters().bytes_sent)
            time.sleep(0.02)
    first, last = min(r for r in carried if r >= 2), max(r for r in carried if r <= 10)
    return (carried[last] - carried[first]) // (last - first) // PEERS


def count_interface_bytes(results: Results) -> None:
    if "interface" not in results.stored:
        command = ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv, "--count-bytes"]
        try:
            results.stored["interface"] = json.loads(subprocess.check_output(command))
        except (OSError, subprocess.CalledProcessError):
            print("The bytes on the links were not counted, which takes a Linux network namespace.")
            return
        results.save()


def reproduce(out: Path, docs: Path, only: str, report_only: bool, count_bytes: bool) -> None:
    """Tests the DiLoCo paper's claims with swarms of real peers on loopback.

    docs/results.md has the outcome. Each trial's figures go to results.json as it ends, and the same command
    goes on from there. After changing the code, give another --out.
    """
    torch.set_num_threads(1)
    texts = prepare_texts(docs, out / "text")
    if count_bytes:
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        print(json.dumps({name: interface_bytes(trial, texts, out) for name, trial in SWARMS.items()}))
        return

    results, planned = Results(out, texts), experiments()
    try:
        if not report_only:
            run(
                trials_of({name: rows for name, rows in planned.items() if re.search(only, name)}),
                texts,
                results,
                out,
            )
            count_interface_bytes(results)
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command goes on with the trials that are left.")
    print(report.tables(results.finished(planned), results.stored.get("interface", {})))
    report.draw(results.finished(planned), out)
    print(f"The figures and plots are in {out}")
