"""What peers keep in the user's directories: a shared cache, and their folders when no --dir is given."""

import hashlib
import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path, user_data_path

from peer.config.resolved import run_id
from peer.config.spec import RunSpec
from peer.errors import Failure
from peer.storage.folder import Folder, InUse


def corpus_cache() -> Path:
    return user_cache_path("diloco-peer") / "corpora"


def _home() -> Path:
    return user_data_path("diloco-peer") / "runs"


def default_folder(spec: RunSpec, data: Sequence[str]) -> Folder:
    """Claims the first free one for this run and these --data paths."""
    key = "\0".join([run_id(spec), *sorted(map(os.path.abspath, data))])
    name = f"{spec.name}-{hashlib.sha256(os.fsencode(key)).hexdigest()[:8]}"
    for slot in itertools.count(1):
        with suppress(InUse):
            return Folder(_home() / (name if slot == 1 else f"{name}-{slot}")).claim()
    raise AssertionError


def earlier_folders(data: Sequence[str]) -> Iterator[tuple[Folder, RunSpec]]:
    """Those that are free and were used with these --data paths, the most recent first."""
    paths = sorted(map(os.path.abspath, data))
    for metrics in sorted(_home().glob("*/metrics.jsonl"), key=lambda path: -path.stat().st_mtime):
        folder, spec = Folder(metrics.parent), None
        if sorted(folder.memory().data) == paths:
            with suppress(Failure):  # in use, damaged or a later release's
                folder.claim().release()
                spec = folder.spec()
        if spec:
            yield folder, spec
