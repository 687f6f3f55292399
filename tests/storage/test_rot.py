"""Damage that leaves a file readable."""

import pytest

from peer.storage.folder import PeerFolder
from tests.storage.samples import Stored, flip


@pytest.mark.parametrize(("old", "new_text"), [(b"0.7", b"0.6"), (b'"lr"', b'"ls"')])
def test_one_flipped_bit_in_run_json_does_not_change_the_run(tmp_path, old, new_text):
    replica = Stored(tmp_path).found().train(1)
    PeerFolder(tmp_path).save_spec(replica.spec)
    path = tmp_path / "run.json"
    path.write_bytes(path.read_bytes().replace(old, new_text))
    assert PeerFolder(tmp_path).spec() == replica.spec


def test_damaged_chunk_hashes_are_noticed_on_restart(tmp_path):
    replica = Stored(tmp_path).found().train(9)
    flip(replica.store.checkpoints()[0].path, -1)
    assert [notice.kind for notice in replica.restarted().notices] == ["damaged"]
