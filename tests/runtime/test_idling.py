"""When an idle peer leaves and comes back, and whose work it makes way for."""

import os
import subprocess
import sys

import pytest

from peer.runtime.idle import IdlePolicy, SystemLoad


def moves(load):
    """The seconds at which a peer comes and leaves in turn. Each # is a busy second."""
    policy, found = IdlePolicy(), []
    for now, mark in enumerate(load):
        decide = policy.must_leave if len(found) % 2 else policy.may_join
        if decide("a core" if mark == "#" else None, now):
            found.append(now)
    return found


def test_it_ignores_blips_and_leaves_within_seconds():
    assert moves("." + "##..." * 20) == [0]
    assert moves("." * 10 + "#" * 60) == [0, 12]
    assert moves("." * 10 + "##." * 20) == [0, 13]


def test_it_waits_out_a_load_and_its_gaps():
    assert moves("#" * 10 + "." * 10 + "#" * 10 + "." * 30) == [44]


def test_a_load_that_keeps_returning_keeps_it_away_for_longer():
    assert moves(("." * 20 + "#" * 5) * 20) == [0, 22, 39, 47]
    assert moves(("." * 200 + "#" * 5) * 3) == [0, 202, 219, 407, 424, 612]


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    """Lists processes with these shares of the GPU, as nvidia-smi does."""
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(SystemLoad, "other_cores", lambda load: 0 * len(load._read_peers()))

    def show(shares, status=0):
        rows = "".join(f"  0 {pid} C {share} 1 - - python\n" for pid, share in shares.items())
        script = f"#!/bin/sh\necho '# gpu pid type sm mem enc dec command\n{rows}'\nexit {status}\n"
        (tmp_path / "nvidia-smi").write_text(script)
        (tmp_path / "nvidia-smi").chmod(0o755)

    return show


def test_only_other_programs_count_on_the_gpu(gpu, monkeypatch):
    load, other = SystemLoad("0", pytest.fail), os.getppid()
    gpu({os.getpid(): 90, other: 4, 2**30: 90, "-": "-"})
    assert load.need() is None
    gpu({os.getpid(): 50, other: 40})
    assert load.need() == "40% of the GPU"

    def need_beside(*words):
        command = [sys.executable, "-Sc", "print(flush=True); input()", *words]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            gpu({process.pid: 90})
            need = load.need()
            process.communicate(b"\n")
        return need

    assert need_beside() is None  # It is our child.
    monkeypatch.setattr(os, "getpid", lambda: -1)
    assert need_beside() == "90% of the GPU"
    assert need_beside("-m", "peer.run") is None
    assert need_beside("/bin/diloco-peer", "run") is None


def test_a_gpu_that_cannot_be_watched_is_reported_once(gpu):
    gpu({}, status=3)
    warnings = []
    load = SystemLoad("0", warnings.append)
    assert (load.need(), load.need()) == (None, None)
    assert ["watches only the processor" in warning for warning in warnings] == [True]
