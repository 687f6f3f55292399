"""Pins the smaller files of a peer's folder, with every field in use."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from dht.addresses import Key
from dht.identity import signing_key
from peer.data import reader as local
from peer.data import stream_reader
from peer.outer.update import Update
from peer.report.metrics import MetricsTail
from peer.runtime.checkpointer import LocalStore, RoundProgress
from peer.storage.files import Damaged
from peer.storage.folder import PeerFolder, SavedSettings
from peer.storage.notes import Best, Loss, Notes, NotesStore
from peer.types import Adopted, DataRead, Evaluated, Notice, RoundApplied, SampleGenerated, Started, Stopped
from tests.outer.samples import encoding_of

HERE = Path(__file__).parent / "v1"
PINNED = HERE / "keepsakes"
KEY = Key(b"k" * 32)
ADDRESS = f"/ip4/127.0.0.1/tcp/1/p2p/{KEY.id}"
LOSS = Loss(3, "a" * 12, 1.5)
MEMORY = SavedSettings(
    port=1,
    host_maddrs=("/ip4/127.0.0.1/tcp/0",),
    initial_peers=(ADDRESS,),
    known_peers=(ADDRESS,),
    data=("text",),
    encoding="latin1",
    keep_checkpoints=5,
    behind_router=True,
)
EFFORT = RoundProgress("c", "s", 2, 3.5, 1.25, 64)
EVENTS = [
    Started(KEY.id, (ADDRESS,), "cpu"),
    Adopted("r", 0, "c", "s", "rollback"),
    RoundApplied("r", 1, "c", "s", (KEY.id,), 10, 20, 2.5, 1.0, 0.5, 3, 4, 0.25),
    Evaluated(1, 2.25),
    SampleGenerated(1, "a", "b"),
    DataRead(1, "corpus", 9, ((0, 4, 2),), ((5, 6, 1),), 0.5),
    Notice("kind", "message"),
    Stopped("finished"),
]


@pytest.fixture
def folder(tmp_path):
    return PeerFolder(shutil.copytree(PINNED, tmp_path / "folder"))


def test_identity_memory_and_notes(folder):
    assert signing_key(folder.identity).id == KEY.id
    assert folder.memory() == MEMORY
    notes_store = NotesStore(folder.path, read_only=True)
    assert (notes_store.notes, notes_store.best) == (Notes({KEY.id: "é"}, (LOSS,)), Best(LOSS, "corpus"))


def test_an_unfinished_round_and_the_error_of_int4(folder):
    kept = LocalStore(folder).load()
    assert (kept.unfinished[0], kept.unfinished[1].tolist()) == (EFFORT, [1.0, 2.0])
    assert (kept.residual[0], kept.residual[1].tolist(), kept.residual[1].dtype) == ("s", [1, 2], np.uint16)


def test_places_in_the_data(folder):
    """A reader ignores a position that it cannot parse, so nothing else would notice."""
    for position, stored_in in [
        (stream_reader._StreamPosition, folder),
        (local._Position, PeerFolder(next(HERE.glob("*/checkpoints")).parent)),
    ]:
        stored = LocalStore(stored_in).load_position()
        assert position.model_validate(stored).model_dump(mode="json") == stored


def test_metrics(tmp_path):
    tail = MetricsTail(tmp_path / "metrics.jsonl")
    shutil.copy(PINNED / "metrics.jsonl", tmp_path)
    assert list(tail.read()) == EVENTS


def test_the_update_of_an_overlapped_sync(folder):
    update = Update(encoding_of("int8", 3))
    saved = LocalStore(folder).load_update(update)
    assert (saved.closed, saved.left, saved.contribution.steps) == (EFFORT, ("c", 2, 1.25), 2)
    assert update.decode(0).tolist() == [127, 0, -1]
    with pytest.raises(Damaged, match="another codec"):
        LocalStore(folder).load_update(Update(encoding_of("fp32", 100_000)))
