"""The commands as a user meets them: finding runs and folders, bad input, and leaving."""

import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import threading

import pytest

from dht import __version__
from peer.errors import BadInput
from peer.runtime import peer as runtime
from peer.runtime.checkpointer import LocalCheckpointer
from peer.storage import files
from peer.storage.folder import PeerFolder
from tests.processes import faults
from tests.processes.lab import LOOPBACK, REPOSITORY, assert_one_history, is_running, spec, together, until

# Port 1 on loopback, where nothing listens.
DEAD = "/ip4/127.0.0.1/tcp/1/p2p/12D3KooWE42qnnxoaMUBdDVjLLxRwjHDDydc4TwHWfit3DSaRMpC"
COMMANDS = ["peer.run", "peer.local", "peer.status", "peer.export", "dht.bootstrap", "peer"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def folder_of(command):
    return until(lambda: re.search(r"^folder: (.*)$", command.output, re.M), "the folder's name")[1]


@pytest.mark.parametrize("module", COMMANDS)
@pytest.mark.parametrize(("flag", "expected"), [("--help", "usage:"), ("--version", __version__)])
def test_help_and_version_answer_without_torch(module, flag, expected):
    command = [sys.executable, "-X", "importtime", "-m", module, flag]
    done = subprocess.run(command, capture_output=True, text=True, cwd=REPOSITORY, check=True)
    assert expected in done.stdout
    assert "torch" not in done.stderr


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (["--initial-peers", "192.168.1.5:4001"], "/ip4/HOST/tcp/PORT/p2p/ID"),
        (["--set", "inner.lrr=1"], "inner.lr"),
        (["--set", "rounds=2", "--set", "rounds=3"], "twice"),
        (["--set", "inner.steps=0"], "inner.steps"),
        (["--set", "model.config.hiden_size=8"], "hidden_size"),
        (["--set", "model.config.num_attention_heads=5"], "model.config"),
        (["--config", "missing.yaml"], "missing.yaml"),
        (["--data", "missing.txt"], "missing.txt"),
        (["--data", "EMPTY"], "empty"),
        (["--set", "data.source=local"], "--data"),
        (["--identity-path", "EMPTY"], "not a libp2p key"),
        (["--run", "other"], "--initial-peers"),
    ],
)
def test_bad_input_exits_2_and_founds_nothing(lab, args, expected):
    (lab.root / "empty.txt").touch()
    peer = lab.founder("a", *(lab.root / "empty.txt" if arg == "EMPTY" else arg for arg in args))
    assert expected in peer.wait(2)
    assert {path.name for path in peer.folder.glob("*")} <= {"lock"}


def test_unreachable_initial_peers_are_named(lab):
    for command in (lab.joiner("a", DEAD), lab.joiner("b", DEAD, "--config", "tiny")):
        assert DEAD in command.wait(1)
        assert not command.events("adopt")
    assert DEAD in lab.command("peer.export", "--initial-peers", DEAD, "--out", lab.root / "out").wait(1)
    assert DEAD in lab.command("dht.bootstrap", "--initial-peers", DEAD).wait(1)


def test_a_folder_in_use_or_of_another_run_is_refused_untouched(lab):
    peer = lab.founder("a", *spec(swarm__min_peers=2))
    other = lab.founder("b", *spec(name="other", swarm__min_peers=2))
    peer.await_event("adopt")
    assert "in use" in lab.founder("a", *spec(swarm__min_peers=2)).wait(2)
    assert "cannot listen" in lab.peer("c", "--host-maddrs", peer.address.partition("/p2p")[0]).wait(2)
    peer.leave()
    before = contents(peer.folder)
    assert "inner.lr: 0.001 here, 0.005 in the run" in lab.founder(
        "a", *spec(swarm__min_peers=2, inner__lr=0.001)
    ).wait(2)
    assert "initial peers train other" in lab.joiner("a", other).wait(2)
    assert contents(peer.folder) == before


def test_the_printed_line_joins_and_dead_or_silent_addresses_beside_it_do_no_harm(lab):
    founder, frozen = lab.founder("a", *spec()), lab.bootstrap()
    frozen.signal_group(signal.SIGSTOP)
    line = until(lambda: re.search(r"python -m peer.run (.*)\n(.*)\n", founder.output), "the join line")
    assert "only on this machine" in line[2]
    joiner = lab.peer("b", "--initial_peers", DEAD, frozen.address, *line[1].split())
    together([founder, joiner])
    assert all(address.startswith("/ip4/127.0.0.1/") for address in joiner.events("start")[0]["addresses"])


def test_several_runs_share_a_meeting_point(lab):
    meeting = lab.bootstrap()
    first, second = (
        lab.joiner(name, meeting, *spec(name=name, swarm__min_peers=2)) for name in ("one", "two")
    )
    ids = [peer.await_event("adopt")["run_id"] for peer in (first, second)]

    def listing():
        undecided = lab.command(
            "peer.export", "--initial-peers", meeting.address, "--run", "?", "--out", lab.root / "out"
        )
        until(lambda: undecided.status is not None, "the listing")
        return all(id[:12] in undecided.output for id in ids)

    until(listing, "both runs to be announced")
    assert "several runs" in lab.joiner("x", meeting).wait(2)
    assert "rounds: 7 here, 10000 in the run" in lab.joiner(
        "x", meeting, *spec(name="two", swarm__min_peers=2, rounds=7)
    ).wait(2)
    together([second, lab.joiner("by-name", meeting, "--run", "two")])
    assert lab.joiner("by-id", meeting, "--run", ids[0][:12]).await_event("adopt")["run_id"] == ids[0]
    assert lab.joiner("by-address", first).await_event("adopt")["run_id"] == ids[0]


def test_the_same_command_finds_its_default_folder_and_a_second_peer_gets_its_own(lab):
    founder = lab.founder("a", *spec())
    command = ["peer.run", "--threads", 1, "--initial-peers", founder.address]
    first = lab.command(*command)
    until(lambda: "round " in first.output, "a round")
    second = lab.command(*command)
    assert folder_of(first) != folder_of(second)
    assert folder_of(first).startswith(str(lab.root / "data")) or sys.platform == "darwin"
    second.kill()
    until(lambda: "2 peers" in first.output, "a shared round")
    first.leave()
    again = lab.command(*command)
    assert folder_of(again) == folder_of(first)
    until(lambda: "resumed" in again.output, "the resume")
    again.leave()
    founder.kill()
    assert folder_of(lab.command(*command)) == folder_of(first)


def test_founding_finds_its_default_folder_again_but_never_one_that_joined(lab):
    founder = lab.founder("a", *spec())
    joiner = lab.command("peer.run", "--threads", 1, "--initial-peers", founder.address)
    until(lambda: "joined at" in joiner.output, "the join")
    joiner.leave()
    folders = []
    for expected in ("founded the run", "resumed"):
        own = lab.command("peer.run", "--threads", 1, "--host-maddrs", LOOPBACK, *spec())
        until(lambda own=own: "Others join" in own.output, "the start")
        assert expected in own.leave()
        folders.append(folder_of(own))
    assert folders[0] == folders[1] != folder_of(joiner)


def test_a_copy_of_a_running_peer_stops_and_the_run_goes_on(lab):
    def copy_of(peer):
        name = f"copy-of-{peer.folder.name}"
        peer.signal(signal.SIGSTOP)
        shutil.copytree(peer.folder, lab.root / name)
        peer.signal(signal.SIGCONT)
        return lab.peer(name)

    founder = lab.founder("a", *spec())
    founder.await_event("round")
    same_key = lab.joiner("b", founder, "--identity-path", founder.folder / "identity.key")
    for copy in (same_key, copy_of(founder)):  # No third peer can tell these.
        assert "another running peer has the key" in copy.wait(2)

    hidden = lab.joiner("hidden", founder, "--client-mode")  # Nobody can dial this one.
    together([founder, hidden])
    until(lambda: PeerFolder(hidden.folder).memory().known_peers, "it to remember the founder")
    copy = copy_of(hidden)
    assert "another running peer has the key" in copy.wait(2)
    assert not copy.events("round")
    together([founder, hidden], after=founder.round)
    assert_one_history([founder, hidden])


def test_peers_bring_their_own_text(lab):
    for name, word in [("a.txt", "apple"), ("b.txt", "berry")]:
        (lab.root / name).write_text("".join(f"{word} number {i}\n" for i in range(3000)))
    founder = lab.founder("a", *spec(), "--data", lab.root / "a.txt")
    assert "Give yours with --data" in lab.joiner("b", founder).wait(2)
    together([founder, lab.joiner("b", founder, "--data", lab.root / "b.txt")])
    founder.leave()
    # Without --data, it goes on with the text that it had.
    resumed = lab.peer("a")
    resumed.await_event("start")
    assert re.search(r"[\d,]+ tokens of text", founder.output)[0] in resumed.output


@pytest.mark.parametrize(
    "module", ["peer.run", pytest.param("peer.local", marks=pytest.mark.early), "dht.bootstrap"]
)
@pytest.mark.parametrize("to_group", [True, False], ids=["ctrl-c", "sigterm"])
def test_leaving_exits_0_and_leaves_no_process(lab, module, to_group):
    args = {
        "peer.run": ["--host-maddrs", LOOPBACK, *spec()],
        "peer.local": ["--peers", 2, "--dir", lab.root / "local", *spec()],
        "dht.bootstrap": ["--host-maddrs", LOOPBACK],
    }[module]
    command = lab.command(module, *args)
    until(lambda: ("/p2p/" if module == "dht.bootstrap" else "round 2/") in command.output, "it to run")
    family = command.family()
    assert len(family) >= 2
    command.signal_group(signal.SIGINT) if to_group else command.signal(signal.SIGTERM)
    assert "error" not in command.wait()
    assert not any(map(is_running, family))
    if module == "peer.local":
        assert sorted(path.name for path in (lab.root / "local").iterdir()) == ["peer-0", "peer-1"]


def fill_the_disk_on_leaving():
    @faults.around(LocalCheckpointer, "save_on_leaving")
    def _(save, *args):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))  # room for the metrics alone
        return save(*args)


def test_a_peer_that_cannot_save_the_round_under_way_exits_1(lab):
    peer = lab.founder("a", *spec(), sabotage=[fill_the_disk_on_leaving])
    peer.await_event("round", round=1)
    peer.signal(signal.SIGTERM)
    assert "error: the round under way and the optimizer's state could not be saved" in peer.wait(1)


def interrupt_the_daemons_start():
    @faults.around(runtime, "start_node")
    async def _(start, *args):
        os.kill(os.getpid(), signal.SIGINT)
        until(leaving[0].is_set, "the signal")
        raise BadInput("cannot listen")

    leaving = []
    faults.around(runtime.PeerRuntime, "start")(
        lambda start, *args: leaving.append(args[0].leaving) or start(*args)
    )


def test_ctrl_c_that_ends_the_daemon_as_it_starts_is_no_error(lab):
    assert "error" not in lab.founder("a", *spec(), sabotage=[interrupt_the_daemons_start]).wait()


def hang_while_saving():
    """With a draft on disk, and as deaf to signals as a long call into torch."""
    leaving = []
    faults.around(LocalCheckpointer, "save_on_leaving")(
        lambda save, *args: (leaving.append(None), save(*args))
    )

    @faults.around(files, "_sync")
    def _(sync, path):
        if leaving:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            os.write(1, b"hanging\n")
            threading.Event().wait()
        sync(path)


def test_a_second_ctrl_c_ends_a_peer_that_is_slow_to_leave_and_damages_nothing(lab):
    peer = lab.founder("a", *spec(), sabotage=[hang_while_saving])
    peer.await_event("round", round=2)
    family = peer.family()
    peer.signal(signal.SIGINT)  # Not to its daemon, which the peer must end itself.
    until(lambda: "hanging" in peer.output and "press Ctrl-C again" in peer.output, "the offer")
    peer.signal(signal.SIGINT)
    assert "without saving the round under way" in peer.wait(1)
    until(lambda: not any(map(is_running, family)), "its daemon to end")

    last, again = peer.events("round")[-1], lab.peer("a")
    assert again.await_event("adopt", reason="resume")["state_hash"] == last["state_hash"]
    assert "damaged" not in again.leave()
    assert not list(peer.folder.rglob(f"{files.DRAFT_PREFIX}*"))
