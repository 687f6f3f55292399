import shutil

import pytest

from peer.outer.codecs import CODECS
from peer.outer.encoding import CHUNK_VALUES
from peer.storage import checkpoints
from tests.storage.samples import Stored, full_disk


class Attempt:
    """Round 1 of a replica, whose gradient arrives in three chunks."""

    def __init__(self, replica, tokens=100):
        self.replica, (self.commit, self.gradient) = replica, replica.next_entry(tokens)
        self.draft = replica.store.draft(self.commit.plan, replica.encoding)

    def receive(self, *chunks):
        for span in map(self.replica.encoding.byte_span, chunks):
            self.draft.mean[span] = self.gradient[span]
        return self

    def assert_logged(self):
        replica = self.replica
        replica.apply(self.commit, self.draft.mean, self.draft)
        assert (replica.store.root / "log/round-000001.safetensors").stat().st_mode & 0o077 == 0
        again = replica.restarted()
        assert (again.head, again.head.round, again.notices, replica.notices) == (replica.head, 1, [], [])
        assert [path.name for path in (replica.store.root / "log").iterdir()] == ["round-000001.safetensors"]


def founded(root, codec="int8"):
    return Stored(root, codec, 2 * CHUNK_VALUES + 7).found()


@pytest.mark.parametrize("codec", CODECS)
def test_chunks_in_any_order_make_the_entry_without_a_second_write(tmp_path, codec, monkeypatch):
    attempt = Attempt(founded(tmp_path, codec)).receive(2, 0, 1)
    assert attempt.replica.restarted().head.round == 0
    monkeypatch.delattr(checkpoints.CheckpointStore, "draft")
    attempt.assert_logged()


def test_a_chunk_that_did_not_fit_leaves_no_hole(tmp_path):
    attempt = Attempt(founded(tmp_path)).receive(0)
    with full_disk():
        attempt.receive(1)
    attempt.receive(2).assert_logged()


def test_a_draft_that_was_deleted_is_written_again(tmp_path):
    attempt = Attempt(founded(tmp_path)).receive(0, 1, 2)
    shutil.rmtree(tmp_path / "log")
    attempt.assert_logged()


def test_an_attempt_that_was_given_up_does_not_touch_the_next(tmp_path, monkeypatch):
    replica = founded(tmp_path)
    first, second = Attempt(replica).receive(2), Attempt(replica, tokens=5)
    first.draft.discard()
    second.receive(0, 1, 2)
    first.receive(0).draft.discard()
    monkeypatch.delattr(checkpoints.CheckpointStore, "draft")
    second.assert_logged()


def test_another_plans_draft_is_not_used(tmp_path):
    replica = founded(tmp_path)
    ours, other = Attempt(replica, tokens=5), Attempt(replica).receive(0, 1, 2)
    replica.apply(ours.commit, ours.gradient, other.draft)
    assert (replica.restarted().head, replica.head.round) == (replica.head, 1)


def test_a_full_disk_keeps_the_mean_in_memory_and_the_round_is_still_applied(tmp_path):
    replica, steady = founded(tmp_path / "a"), founded(tmp_path / "b").train(1)
    with full_disk():
        attempt = Attempt(replica).receive(0, 1, 2)
        replica.apply(attempt.commit, attempt.draft.mean, attempt.draft)
    assert replica.head == steady.head
    assert [notice.kind for notice in replica.notices] == ["disk"]
    assert not list((tmp_path / "a/log").iterdir())


def test_a_spool_works_without_a_file_and_leaves_none_behind(tmp_path):
    for root in (tmp_path, tmp_path / "missing"):
        spool = checkpoints.CheckpointStore(root).spool()
        spool[3:5], spool[0:3] = b"de", b"abc"
        assert (spool[0:3], spool[3:5], bool(spool.error)) == (b"abc", b"de", root != tmp_path)
        assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("codec", CODECS)
def test_the_log_of_a_model_that_is_a_whole_number_of_chunks_replays(tmp_path, codec):
    replica = Stored(tmp_path, codec, 2 * CHUNK_VALUES).found().train(1)
    again = replica.restarted()
    assert (again.head, again.notices) == (replica.head, [])
