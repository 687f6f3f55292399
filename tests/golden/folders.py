"""Starts peers in a copy of a release's stored folders.

`scripts/generate folders` does so with that release's code, to record what it gives, and test_folders.py
with today's. Everything here goes through commands and documented files, so that both can run it.
"""

import hashlib
import json
import os
import re
import shutil
import site
import socket
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from peer import export
from peer.data import corpus
from tests.processes.lab import Command, Lab, until

# A folder remembers the absolute path of its text, and its default name is a hash of that path. This one
# is the same on every Linux machine, and leads into the directory that the peer was started in.
ROOT = "/proc/self/cwd"
TEXT = f"{ROOT}/text.txt"

Tensors = dict[str, np.ndarray]


class FolderPeer:
    """A command that runs in the lab's root, and the events that it adds to the metrics of `folder`."""

    def __init__(self, lab: Lab, folder: Path, module: str, *args: object, sabotage: Any = ()) -> None:
        self.folder, self._before = folder, len(records_of(folder))
        self.command = start(lab, module, *args, sabotage=sabotage)

    def events(self, kind: str) -> list[dict[str, Any]]:
        return [each for each in records_of(self.folder)[self._before :] if each["event"] == kind]

    def await_event(self, kind: str, **fields: object) -> dict[str, Any]:
        def found() -> dict[str, Any] | None:
            ended = self.command.status is not None
            event = next((each for each in self.events(kind) if fields.items() <= each.items()), None)
            assert event or not ended, f"{self.folder} has no new {kind} {fields}:\n{self.command.output}"
            return event

        return until(found, f"{kind} {fields} in {self.command.log}")

    @property
    def address(self) -> str:
        return self.await_event("start")["addresses"][0]


def start(lab: Lab, module: str, *args: object, sabotage: Any = ()) -> Command:
    """In the lab's root, where the module `script` is found too."""
    inside = [partial(os.chdir, lab.root), partial(site.addsitedir, str(lab.root))]
    return lab.command(module, *args, sabotage=[*inside, *sabotage])


def hold_out_text() -> None:
    """Planted in a peer. The first release held validation text out of a corpus of any size.

    A small one is now trained on whole, and weights can be compared only after the same batches.
    """
    corpus.LARGE_TOKENS = 0


def records_of(folder: Path) -> list[dict[str, Any]]:
    with suppress(FileNotFoundError):
        return list(map(json.loads, (folder / "metrics.jsonl").read_bytes().split(b"\n")[:-1]))
    return []


def copy_folders(source: Path, root: Path) -> socket.socket:
    """Points each remembered address at a port that refuses all calls while the returned socket is open.

    Peers dial the addresses in their folders, and any program may have those ports by now. Each peer's own
    port becomes that one too, so that it finds it taken, and two tests' copies of it never share one.
    """
    shutil.copytree(source, root, dirs_exist_ok=True)
    unanswered = socket.socket()
    unanswered.bind(("127.0.0.1", 0))
    port = unanswered.getsockname()[1]
    ours = b"/ip4/127.0.0.1/tcp/%d/p2p/" % port
    for path in (root / each.relative_to(source) for each in source.rglob("*") if each.is_file()):
        data = re.sub(rb"/ip4/127\.0\.0\.1/tcp/\d+/p2p/", ours, path.read_bytes())
        others = data.replace(ours, b"").replace(b"/ip4/127.0.0.1/tcp/0", b"")
        assert not re.search(rb"/(ip[46]|dns\w*)/", others), f"{path} has an address that is not loopback"
        path.write_bytes(re.sub(rb'"port": \d+', b'"port": %d' % port, data))
    return unanswered


def exported(out: Path, *flags: object) -> Tensors:
    assert export.main([*map(str, flags), "--out", str(out)]) == 0
    (path,) = out.glob("*.safetensors")
    return load_file(path)


def digest_of(tensors: Tensors) -> str:
    digest = hashlib.sha256()
    for name, values in sorted(tensors.items()):
        digest.update(f"{name} {values.dtype} {values.shape}".encode() + values.tobytes())
    return digest.hexdigest()
