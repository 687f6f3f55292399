"""What the scripts share for starting real peers, beyond the tests' `Lab`, which does the starting.

A function that is "planted in a peer" is pickled by its module's name, and runs in that peer's process before
the peer starts. So it must be at the top level of its module.
"""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from scripts.common import namespaces
from tests.processes import faults
from tests.processes import lab as lab_module
from tests.processes.lab import Lab, Peer, spec

WIDTH, INNER_WIDTH = 256, 740
LAYERS = {1: 1, 5: 6, 15: 18, 25: 30, 50: 60, 150: 180}  # by millions of parameters


@contextmanager
def new_lab(*, slow: bool = False) -> Iterator[Lab]:
    """A lab in a temporary folder. A slow one waits for up to an hour, as real models on a CPU need."""
    if slow:
        lab_module.PATIENCE = 3600
    with tempfile.TemporaryDirectory() as root, Lab(Path(root)) as lab:
        yield lab


def config_flags(config: object, keys: Mapping[str, object]) -> list[str]:
    """Flags for a run of this preset or file, with these keys changed."""
    return [f"--config={config}", *(f"--set={key}={value}" for key, value in keys.items())]


def peer_on_host(lab: Lab, host: int, *flags: object, planted: tuple[Any, ...] = ()) -> Peer:
    """Starts a peer in a host that `namespaces.add_host` has made, listening on that host's address."""
    listen = ["--host-maddrs", f"/ip4/{namespaces.address(host)}/tcp/0"]
    return lab.peer(f"h{host}", *listen, *flags, sabotage=[faults.enter_namespace(f"h{host}"), *planted])


def parameters(millions: int) -> int:
    """The exact count, for the model that `run_flags` gives."""
    layer = 4 * WIDTH**2 + 3 * WIDTH * INNER_WIDTH + 2 * WIDTH
    return LAYERS[millions] * layer + (2 * 257 + 1) * WIDTH


def run_flags(millions: int, **keys: object) -> list[str]:
    """Flags for a run with a model of this size, whose peers train as little as they can between syncs."""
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
