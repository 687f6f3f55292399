"""Real peers with a model of a given size, that train as little as they can between syncs."""

import sysconfig
from pathlib import Path
from typing import Any

from peer.faults import inject
from scripts.benchmarks.stopwatch import Runner
from tests.processes.lab import spec

WIDTH, INNER_WIDTH = 256, 740
LAYERS = {5: 6, 15: 18, 25: 30, 50: 60, 150: 180}  # by millions of parameters


def parameters(millions: int) -> int:
    layer = 4 * WIDTH**2 + 3 * WIDTH * INNER_WIDTH + 2 * WIDTH
    return LAYERS[millions] * layer + (2 * 257 + 1) * WIDTH


def run_flags(millions: int, **keys: object) -> list[str]:
    return spec(
        **{
            "model.config.hidden_size": WIDTH,
            "model.config.intermediate_size": INNER_WIDTH,
            "model.config.num_hidden_layers": LAYERS[millions],
            "data.seq_len": 16,
            "inner.batch_size": 1,
            "inner.steps": 1,
            "inner.lr": 1e-4,
            # All peers share a few cores, so none is left out for being slow.
            "swarm.grace_seconds": 600,
            "swarm.timeout_seconds": 600,
        }
        | keys
    )


def little_text(folder: Path) -> Path:
    """So little that evaluating at the start takes no time."""
    path = folder / "text.txt"
    path.write_bytes(Path(sysconfig.get_path("stdlib"), "os.py").read_bytes()[:4000])
    return path


def time_syncs(stopwatch: Path) -> None:
    """Planted in a peer. A lap runs from the end of its last step to the beginning of its next."""
    runner = Runner(stopwatch)

    inject("round closing")(lambda _worker: runner.wait())

    @inject("step")
    def _(worker: Any) -> None:
        if worker.task.commit.round and not worker.progress.steps:
            runner.wait()
