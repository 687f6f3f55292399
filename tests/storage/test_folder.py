import json
import os
import subprocess
import sys

import numpy as np
import pytest

from peer.config.spec import from_wire, wire_id
from peer.errors import BadInput, Failure
from peer.runtime.checkpointer import LocalCheckpoint, LocalStore, RoundProgress
from peer.storage import files
from peer.storage.files import Damaged, replacing
from peer.storage.folder import FolderInUse, PeerFolder, SavedSettings
from tests.protocol.samples import A
from tests.storage.samples import Stored, flip, numbers, wire_spec

SPEC = from_wire(wire_spec())
MOMENTS = {"exp_avg": numbers(40, 1), "exp_avg_sq": numbers(40, 2), "step": np.array([7.0], np.float32)}


def test_one_peer_at_a_time_holds_a_folder(tmp_path):
    first = PeerFolder(tmp_path).claim()
    with pytest.raises(FolderInUse, match="--dir"):
        PeerFolder(tmp_path).claim()
    first.release()
    PeerFolder(tmp_path).claim().release()


def test_a_killed_holder_frees_the_folder(tmp_path, pytestconfig):
    script = (
        "import sys, pathlib; from peer.storage.folder import PeerFolder; "
        "held = PeerFolder(pathlib.Path(sys.argv[1])).claim(); print(flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path], cwd=pytestconfig.rootpath, **pipes
    ) as holder:
        holder.stdout.readline()
        with pytest.raises(FolderInUse):
            PeerFolder(tmp_path).claim()
        holder.kill()
    PeerFolder(tmp_path).claim().release()


def test_a_file_is_no_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(BadInput, match="it is a file"):
        PeerFolder(tmp_path / "file").claim()


def test_claiming_clears_the_drafts_of_a_killed_peer_and_nothing_else(tmp_path):
    for name in (".draft-1/x", "log/.draft-2/x", "checkpoints/.draft-3/x", "notes.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    PeerFolder(tmp_path).claim().release()
    assert not list(tmp_path.rglob(".draft-*"))
    assert (tmp_path / "notes.txt").exists()


def test_the_old_file_stands_until_the_new_one_is_whole(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with replacing(path) as draft:
        draft.write_text("new")
        assert path.read_text() == "old"
    assert path.read_text() == "new"
    assert list(tmp_path.iterdir()) == [path]


def test_the_spec_comes_back(tmp_path):
    assert PeerFolder(tmp_path / "absent").spec() is None
    PeerFolder(tmp_path).save_spec(SPEC)
    assert PeerFolder(tmp_path).spec() == SPEC


@pytest.mark.parametrize("text", ["", '{"format": 1, "sp', "[]", '{"format": 0}', '{"format": 1}'])
def test_a_damaged_run_file_is_refused_unless_a_checkpoint_knows_the_spec(tmp_path, text):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(BadInput, match="damaged"):
        PeerFolder(tmp_path).spec()
    Stored(tmp_path).found()
    assert PeerFolder(tmp_path).spec() == SPEC


@pytest.mark.parametrize(
    "stored", [{"format": 99, "spec": wire_spec()}, {"format": 1, "spec": wire_spec() | {"spec_version": 99}}]
)
def test_a_later_run_file_asks_for_an_upgrade(tmp_path, stored):
    (tmp_path / "run.json").write_text(json.dumps(stored | {"run_id": wire_id(stored["spec"])}))
    with pytest.raises(Failure, match="Upgrade"):
        PeerFolder(tmp_path).spec()


def test_memory_keeps_what_it_is_not_told_to_change_and_damage_empties_it(tmp_path):
    known = (f"/ip4/127.0.0.1/tcp/1/p2p/{A}",)
    PeerFolder(tmp_path).remember(port=4001)
    PeerFolder(tmp_path).remember(known_peers=known)
    assert PeerFolder(tmp_path).memory() == SavedSettings(port=4001, known_peers=known)
    PeerFolder(tmp_path).remember(data=(os.fsdecode(b"caf\xe9"), "café"))
    assert PeerFolder(tmp_path).memory().data == (os.fsdecode(b"caf\xe9"), "café")
    for text in (b"\xff", b'{"known_peers": ["junk"]}'):
        (tmp_path / "memory.json").write_bytes(text)
        assert PeerFolder(tmp_path).memory() == SavedSettings()


@pytest.fixture
def store(tmp_path):
    return LocalStore(PeerFolder(tmp_path))


def test_inner_store_returns_moments_and_an_unfinished_round(store):
    assert store.load() == LocalCheckpoint({})
    effort = RoundProgress("commit", "state", 3, 7.5, 1.25)
    for kept in (
        LocalCheckpoint(MOMENTS, (effort, numbers(40, 3)), ("state", np.arange(40, dtype=np.uint16))),
        LocalCheckpoint(MOMENTS),
    ):
        store.save(kept)
        np.testing.assert_equal(store.load(), kept)


def test_inner_store_keeps_a_round_whose_loss_is_not_finite(store):
    store.save(LocalCheckpoint(MOMENTS, (RoundProgress("commit", "state", 3, float("inf")), numbers(40, 3))))
    assert store.load().unfinished[0] == RoundProgress("commit", "state", 3)


def test_inner_store_notices_every_flipped_bit(store):
    store.save(LocalCheckpoint(MOMENTS, (RoundProgress("commit", "state", 3), numbers(40, 3))))
    for at in range(store.path.stat().st_size):
        flip(store.path, at, at % 8)
        with pytest.raises(Damaged):
            store.load()
        flip(store.path, at, at % 8)


def test_inner_store_of_a_later_format_asks_for_an_upgrade(store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(files, "FORMAT", files.FORMAT + 1)
        store.save(LocalCheckpoint(MOMENTS))
    with pytest.raises(Failure, match="Upgrade"):
        store.load()


def test_a_missing_or_torn_position_is_none(store, tmp_path):
    assert store.load_position() is None
    store.save_position({"unit": 3})
    assert store.load_position() == {"unit": 3}
    (tmp_path / "position.json").write_bytes(b'{"un\xff')
    assert store.load_position() is None
