"""Whole folders that a release wrote are exported, resumed and trained on by today's code.

`scripts/generate folders` made them, and the rule of test_golden.py holds here too. Each peer was stopped in
the middle of a round. It ends where the release's own code did only if it finds all that it saved: both
optimizers' states, the round's steps, int4's error, its place in the text and the owner's orders.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from peer.report.metrics import read_metrics
from tests.golden.folders import (
    FolderPeer,
    copy_folders,
    digest_of,
    exported,
    hold_out_text,
    records_of,
    start,
)
from tests.processes.lab import Lab

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the folders find their text through /proc")

# Of the distance that the weights move. Processors round differently, and a codec may then round one value
# the other way.
TOLERANCE = 0.02


class StoredRuns:
    def __init__(self, lab, source):
        self.lab, self.source = lab, source
        self.pins = json.loads((source / "pins.json").read_text())
        self._before = {}

    def export(self, *flags):
        return exported(self.lab.root / f"export-{len(list(self.lab.root.iterdir()))}", *flags)

    def default_folder(self, name):
        """Moves it to where the release put it."""
        folder = Path(self.lab.environment["XDG_DATA_HOME"], self.pins["default folders"][name])
        folder.parent.mkdir(parents=True)
        return (self.lab.root / name).rename(folder)

    def resume(self, name, *flags, command=None, folder=None):
        """Checks the export, then gives the command that made the folder, unless there is another."""
        pins, folder = self.pins["folders"][name], folder or self.lab.root / name
        weights = self.export("--dir", folder)
        # Merging an adapter rounds as the processor does.
        exact = self.export("--dir", folder, "--adapter") if name == "lora" else weights
        assert digest_of(exact) == pins["export"]
        self._before[name] = weights, records_of(folder)
        return FolderPeer(self.lab, folder, *(command or pins["command"]), *flags, sabotage=[hold_out_text])

    def assert_continued(self, name, peer, run=None):
        pins, (before, records) = self.pins["folders"][name], self._before[name]
        assert "damaged" not in peer.command.wait()
        assert not list(peer.folder.rglob("*.damaged"))
        assert peer.await_event("start")["peer_id"] == pins["peer_id"]
        (adopted,) = peer.events("adopt")
        assert adopted.items() >= (pins["head"] | {"reason": "resume"}).items()
        assert [event["total_tokens"] for event in peer.events("round")] == pins["total_tokens"]
        assert read_metrics(peer.folder / "metrics.jsonl")[: len(records)] == records

        ours = self.export("--dir", peer.folder)
        theirs = load_file(self.source / "continued" / f"{run or name}.safetensors")
        assert distance(ours, theirs) < TOLERANCE * distance(before, theirs)

    def hold(self, peer):
        """The finished run's peer, online again."""
        return FolderPeer(self.lab, peer.folder, "peer.run", "--dir", peer.folder, "--no-train")

    def assert_open(self, peer):
        assert "/invite/" not in peer.address
        bare = self.hold(peer).address.partition("/invite/")[0]
        assert digest_of(self.export("--initial-peers", bare)) == digest_of(self.export("--dir", peer.folder))


def distance(ours, theirs):
    assert ours.keys() == theirs.keys()
    return np.linalg.norm(np.concatenate([(ours[name] - theirs[name]).ravel() for name in ours]))


@pytest.fixture(params=sorted(Path(__file__).parent.glob("v*/folders")), ids=lambda path: path.parent.name)
def stored(request, tmp_path):
    with copy_folders(request.param, tmp_path), Lab(tmp_path) as lab:
        yield StoredRuns(lab, request.param)


def test_an_open_run_on_own_text_is_found_by_its_command_and_stays_open(stored):
    peer = stored.resume("plain", folder=stored.default_folder("plain"))
    stored.assert_continued("plain", peer)
    stored.assert_open(peer)


@pytest.mark.parametrize("name", ["int4", "lora"])
def test_a_folder_resumes_by_the_command_that_made_it(stored, name):
    """The int4 run is open and on its founder's text too, and was given a --dir."""
    peer = stored.resume(name)
    stored.assert_continued(name, peer)
    assert "/invite/" not in peer.address


def test_a_folder_resumes_by_its_path_alone(stored):
    command = ["peer.run", "--dir=plain", "--device=cpu", "--threads=1"]
    stored.assert_continued("plain", stored.resume("plain", command=command))


@pytest.mark.parametrize("given_dir", [False, True], ids=["default folder", "dir"])
def test_a_script_resumes_with_its_buffers_and_stays_open(stored, given_dir):
    if given_dir:
        peer = stored.resume("batchnorm", command=["script", json.dumps({"dir": "batchnorm"}), "0"])
    else:
        peer = stored.resume("batchnorm", folder=stored.default_folder("batchnorm"))
    stored.assert_continued("batchnorm", peer)
    ours = load_file(stored.lab.root / "buffers.safetensors")
    for name, theirs in load_file(stored.source / "continued" / "buffers.safetensors").items():
        np.testing.assert_allclose(ours[name], theirs, atol=1e-3, err_msg=name)
    stored.assert_open(peer)


def test_an_invite_run_keeps_its_orders_its_members_and_its_invitations(stored):
    """Its spec ends at round 3, so the rounds after that are there by the owner's order alone."""
    lab, invitations = stored.lab, stored.pins["invitations"]
    owner = stored.resume("owner")
    member = stored.resume("member", "--initial-peers", owner.address)  # Its folder has its invitation.
    stored.assert_continued("owner", owner)
    stored.assert_continued("member", member, run="owner")
    (set_aside,) = (member.folder / "forks").iterdir()  # by the rollback
    assert distance(stored.export("--dir", set_aside), stored.export("--dir", member.folder, "--round=3"))

    joining = ["peer.run", "--initial-peers", stored.hold(owner).address, "--no-train"]
    assert "takes an invitation" in start(lab, *joining, "--dir=stranger").wait(1)
    assert "banned" in start(lab, *joining, "--dir=banned", "--invite", invitations["banned"]).wait(1)
    guest = FolderPeer(lab, lab.root / "guest", *joining, "--dir=guest", "--invite", invitations["unused"])
    guest.await_event("round", state_hash=owner.events("round")[-1]["state_hash"])  # by the release's log
    start(lab, "peer.admin", "--dir=owner", "ban", "cy").wait()  # by the name that the release noted
    assert "banned" in guest.command.wait(1)
