import shutil

import pytest

from peer.outer.codecs import CHUNK_VALUES, CODECS
from peer.storage import checkpoints
from tests.storage.samples import Stored, full_disk


class Attempt:
    """Round 1 of a replica, whose gradient arrives in three chunks."""

    def __init__(self, replica, tokens=100):
        self.replica, (self.commit, self.gradient) = replica, replica.next_entry(tokens)
        self.draft = replica.store.draft(self.commit.plan, replica.encoding)

    def receive(self, *chunks):
        for span in map(self.replica.encoding.byte_span, chunks):
            self.draft.put(span.start, self.gradient[span])
        return self

    def assert_logged(self, draft=None):
        replica = self.replica
        replica.apply(self.commit, self.gradient, draft or self.draft)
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
    monkeypatch.delattr(checkpoints, "write_tensors")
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
    monkeypatch.delattr(checkpoints, "write_tensors")
    second.assert_logged()


def test_another_plans_draft_is_not_used(tmp_path):
    replica = founded(tmp_path)
    Attempt(replica, tokens=5).assert_logged(Attempt(replica).receive(0, 1, 2).draft)
