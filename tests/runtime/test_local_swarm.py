"""What peer.local passes to its peers and says about their saving, with a script in place of each peer."""

import sys
import threading
from types import SimpleNamespace

import pytest

from peer import run
from peer.cli.flags import machine_settings
from peer.config.loading import load_spec
from peer.config.machine import MachineSettings
from peer.errors import Failure
from peer.runtime.local_swarm import LocalSwarm


def stop_a_peer_that(leaves, folder, monkeypatch, **settings):
    script, ready, leaving = folder / "peer", folder / "ready", threading.Event()
    script.write_text(f"#!/bin/sh\ntrap '{leaves}' TERM\ntouch {ready}\nwhile :; do sleep 0.02; done\n")
    script.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(script))
    display = SimpleNamespace(update=lambda **_: ready.exists() and leaving.set())
    return LocalSwarm(folder, 1, load_spec("tiny", []), [], MachineSettings(**settings)).run(display, leaving)


def test_a_peer_that_saves_is_no_failure(tmp_path, monkeypatch):
    assert stop_a_peer_that("exit 0", tmp_path, monkeypatch) is None


def test_a_peer_that_cannot_save_is_named(tmp_path, monkeypatch):
    with pytest.raises(Failure, match=r"peer-0 .*the disk is full"):
        stop_a_peer_that("echo error: the disk is full >&2; exit 1", tmp_path, monkeypatch)


def test_a_peer_gets_the_settings_that_were_given(tmp_path, monkeypatch):
    given = {"data": ("a b", "-c"), "eval_data": ("d",), "allow_private_urls": True, "threads": 7}
    stop_a_peer_that(f'printf "%s\\n" "$@" >{tmp_path}/words; exit 0', tmp_path, monkeypatch, **given)
    words = (tmp_path / "words").read_text().splitlines()
    assert words[:2] == ["-m", "peer.run"]
    own = {"dir": tmp_path / "peer-0", "host_maddrs": "/ip4/127.0.0.1/tcp/0"}
    received = machine_settings(run.build_parser().parse_args(words[2:]))
    assert received.model_dump() == MachineSettings(**given, **own).model_dump()
