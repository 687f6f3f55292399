"""What peers keep in the user's directories: a shared cache, and their folders when no --dir is given."""

import hashlib
import itertools
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path, user_data_path

from peer.config.machine import MachineSettings
from peer.config.resolved import run_id
from peer.config.spec import RunSpec
from peer.errors import Failure
from peer.storage.folder import Folder, InUse


def corpus_cache() -> Path:
    return user_cache_path("diloco-peer") / "corpora"


def _home() -> Path:
    return user_data_path("diloco-peer") / "runs"


def default_folder(spec: RunSpec, settings: MachineSettings) -> Folder:
    """Claims the first free one for this run and these --data paths.

    Founding never lands in a folder that joined: it would dial that swarm, and offer it our text.
    """
    way = "joined" if settings.initial_peers else "founded"
    key = "\0".join([run_id(spec), way, *sorted(map(os.path.abspath, settings.data))])
    name = f"{spec.name}-{hashlib.sha256(os.fsencode(key)).hexdigest()[:8]}"
    for slot in itertools.count(1):
        with suppress(InUse):
            return Folder(_home() / (name if slot == 1 else f"{name}-{slot}")).claim()
    raise AssertionError


def earlier_folders(settings: MachineSettings) -> Iterator[tuple[Folder, RunSpec]]:
    """Those that are free and were used with these --data paths, the most recent first."""
    paths, joins = sorted(map(os.path.abspath, settings.data)), bool(settings.initial_peers)
    for metrics in sorted(_home().glob("*/metrics.jsonl"), key=lambda path: -path.stat().st_mtime):
        folder, spec = Folder(metrics.parent), None
        memory = folder.memory()
        if (sorted(memory.data), bool(memory.initial_peers)) == (paths, joins):
            with suppress(Failure):  # in use, damaged or a later release's
                folder.claim().release()
                spec = folder.spec()
        if spec:
            yield folder, spec
