"""peer.local's word on what its peers saved, with a shell script in the place of each peer."""

import sys
import threading
from types import SimpleNamespace

import pytest

from peer.config.loading import load_spec
from peer.errors import Failure
from peer.runtime.local_swarm import LocalSwarm


def stop_a_peer_that(leaves, folder, monkeypatch):
    script, ready, leaving = folder / "peer", folder / "ready", threading.Event()
    script.write_text(f"#!/bin/sh\ntrap '{leaves}' TERM\ntouch {ready}\nwhile :; do sleep 0.02; done\n")
    script.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(script))
    display = SimpleNamespace(update=lambda **_: ready.exists() and leaving.set())
    return LocalSwarm(folder, 1, load_spec("tiny", []), [], []).run(display, leaving)


def test_a_peer_that_saves_is_no_failure(tmp_path, monkeypatch):
    assert stop_a_peer_that("exit 0", tmp_path, monkeypatch) is None


def test_a_peer_that_cannot_save_is_named(tmp_path, monkeypatch):
    with pytest.raises(Failure, match=r"peer-0 .*the disk is full"):
        stop_a_peer_that("echo error: the disk is full >&2; exit 1", tmp_path, monkeypatch)
