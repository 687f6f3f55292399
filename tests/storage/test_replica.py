"""In int8, which these use unless they say otherwise, every eighth round has a checkpoint."""

import pytest

from peer.errors import Failure
from peer.outer.codecs import CODECS
from peer.outer.encoding import leaf
from peer.outer.optimizer import OuterOptimizer, SharedState
from peer.storage import files
from peer.storage.files import Damaged
from tests.storage.samples import Stored, flip, full_disk


def contents(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


def kinds(replica):
    return [notice.kind for notice in replica.notices]


def test_an_empty_folder_restores_nothing(tmp_path):
    replica = Stored(tmp_path).restarted()
    assert replica.snapshot is None
    assert not replica.store.ever_used()


@pytest.mark.parametrize("codec", CODECS)
def test_checkpoint_and_log_restore_the_exact_head_after_every_round(tmp_path, codec):
    replica = Stored(tmp_path, codec).found()
    for _ in range(10):
        again = replica.train(1).restarted()
        assert (again.head, again.snapshot.lineage) == (replica.head, replica.snapshot.lineage)
        assert not again.notices


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "cut in the header": lambda path: path.write_bytes(path.read_bytes()[:100]),
    "one byte short": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "bit in the length": lambda path: flip(path, 5),
    "bit in the commit": lambda path: flip(path, path.read_bytes().index(b"total_tokens") + 15),
    "bit in the format": lambda path: flip(path, path.read_bytes().index(b'"format":"1"') + 10, 1),
    "bit in the data": lambda path: flip(path, -100),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_newest_checkpoint_falls_back_says_so_and_loses_no_round(tmp_path, damage):
    replica = Stored(tmp_path).found().train(9)
    newest = replica.store.checkpoints()[0].path
    DAMAGE[damage](newest)
    again = replica.restarted()
    assert again.head == replica.head
    assert kinds(again) == ["damaged"]
    assert newest.name in again.notices[0].message
    assert not replica.restarted().notices, "it is said once"


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_log_entry_ends_the_replay_before_it(tmp_path, damage):
    replica = Stored(tmp_path).found().train(2)
    sound = replica.head
    replica.train(2)
    DAMAGE[damage](tmp_path / "log/round-000003.safetensors")
    again = replica.restarted()
    assert (again.head, kinds(again)) == (sound, ["damaged"])
    assert again.train(1, tokens=5).restarted().head == again.head, "the old round 4 must not be replayed"


def test_no_flipped_bit_in_a_checkpoint_gives_another_state(tmp_path):
    replica = Stored(tmp_path, values=8).found()
    (checkpoint,) = replica.store.checkpoints()
    for at in range(checkpoint.path.stat().st_size):
        flip(checkpoint.path, at, at % 8)
        try:
            snapshot = checkpoint.load()[1]
        except Damaged:
            pass
        else:
            assert snapshot.commit == replica.snapshot.commit
            assert SharedState(snapshot.state.weights, snapshot.state.momentum).hash == replica.head.state
        flip(checkpoint.path, at, at % 8)


def test_a_read_only_replica_leaves_damage_in_place(tmp_path):
    replica = Stored(tmp_path).found().train(9)
    flip(replica.store.checkpoints()[0].path, -100)
    before = contents(tmp_path)
    assert replica.restarted(read_only=True).head == replica.head
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("codec", "interval"), [("fp32", 2), ("bf16", 4), ("int8", 8)])
def test_pruning_keeps_the_folder_bounded_and_every_kept_checkpoint_usable(tmp_path, codec, interval):
    replica = Stored(tmp_path, codec).found()
    for round in range(1, 36):
        replica.train(1)
        if round % 3 == 0:
            replica.checkpoint()  # as on leaving
        checkpoints = replica.store.checkpoints()
        assert len(checkpoints) <= 4
        assert len(list(tmp_path.glob("log/*"))) <= 3 * interval
    assert len(checkpoints) >= 3
    for checkpoint in checkpoints[:-1]:
        checkpoint.path.unlink()
        assert replica.restarted().head == replica.head


def test_a_full_disk_damages_nothing_is_said_once_and_is_made_up_for(tmp_path):
    replica = Stored(tmp_path).found().train(6)
    before, saved = contents(tmp_path), replica.head
    with full_disk():
        replica.train(4)
    assert (replica.head.round, replica.is_durable, kinds(replica)) == (10, False, ["disk"])
    assert contents(tmp_path) == before
    assert replica.restarted().head == saved
    assert replica.entry_after(9)[0] == replica.snapshot.commit, "a member may still need the last round"
    replica.train(1)
    assert (replica.is_durable, kinds(replica)) == (True, ["disk", "disk"])
    assert replica.restarted().head == replica.head


def test_a_step_that_fails_halfway_is_never_checkpointed(tmp_path, monkeypatch):
    def half_step(_optimizer, state, *_):
        state.weights[:100] = 0
        raise MemoryError

    replica = Stored(tmp_path / "ours").found().train(2)
    with monkeypatch.context() as patch:
        patch.setattr(OuterOptimizer, "step", half_step)
        with pytest.raises(MemoryError):
            replica.train(1)
    replica.checkpoint()
    assert replica.checkpoint_to_offer(None) is None
    assert replica.restarted().head == Stored(tmp_path / "twin").found().train(3).head


def test_a_losing_head_stays_on_disk_and_never_comes_back_by_itself(tmp_path):
    loser = Stored(tmp_path / "loser").found().train(9, tokens=1)
    winner, lost = Stored(tmp_path / "winner").found().train(2), loser.head
    assert loser.adopt(winner.snapshot)
    (fork,) = tmp_path.glob("loser/forks/*")
    assert str(fork) in loser.notices[0].message
    assert loser.restarted(fork).head == lost
    assert loser.restarted().head == winner.head


def test_a_head_that_cannot_be_set_aside_is_not_given_up(tmp_path):
    loser = Stored(tmp_path / "loser").found().train(3, tokens=1)
    winner, ours = Stored(tmp_path / "winner").found().train(2), loser.head
    with pytest.raises(Failure, match="Nothing was lost"), full_disk():
        loser.adopt(winner.snapshot)
    assert loser.head == loser.restarted().head == ours


def test_falling_behind_is_no_fork(tmp_path):
    behind, ahead = Stored(tmp_path / "behind").found().train(2), Stored(tmp_path / "ahead").found().train(5)
    assert not behind.adopt(ahead.snapshot)
    assert not behind.notices
    assert behind.restarted().head == ahead.head


def test_rebuilding_undoes_a_fault_in_memory_even_if_that_was_checkpointed(tmp_path):
    replica = Stored(tmp_path / "ours").found().train(7)
    assert replica.rebuild() is None
    replica.snapshot.state.weights[0] += 1
    replica.train(1)
    assert replica.rebuild().head == Stored(tmp_path / "twin").found().train(8).head != replica.head


def test_another_parameter_layout_is_refused_by_name(tmp_path):
    Stored(tmp_path).found()
    with pytest.raises(Failure, match="bias"):
        Stored(tmp_path, values=301).restore()


@pytest.mark.parametrize("rounds", [1, 8], ids=["log entry", "checkpoint"])
def test_a_later_format_asks_for_an_upgrade_and_is_left_alone(tmp_path, monkeypatch, rounds):
    replica = Stored(tmp_path).found()
    with monkeypatch.context() as patch:
        patch.setattr(files, "FORMAT", files.FORMAT + 1)
        replica.train(rounds)
    before = contents(tmp_path)
    with pytest.raises(Failure, match="Upgrade"):
        replica.restarted()
    assert contents(tmp_path) == before


@pytest.mark.parametrize("codec", ["fp32", "int2"])
def test_hashing_while_the_mean_arrives_changes_nothing_and_leaves_the_step_less_to_do(
    tmp_path, codec, monkeypatch
):
    replica = Stored(tmp_path, codec, values=3 * 65_536 + 100).found().train(1)
    before, hashed = replica.head, []
    for tokens in (7, 8):  # The first attempt fails.
        commit, mean = replica.next_entry(tokens)
        arrived = replica.hash_early(commit.plan, mean, 100, lambda job: job())
        for chunk in reversed(range(replica.encoding.chunks)):
            arrived(chunk)
    assert replica.head == before
    with monkeypatch.context() as patch:
        patch.setattr("peer.outer.optimizer.leaf", lambda data: hashed.append(None) or leaf(data))
        replica.apply(commit, mean)
    assert len(hashed) == 2 * 2  # The first chunk came last, and the last is short.
    assert replica.snapshot.head == replica.head == replica.restarted().head


@pytest.mark.parametrize(
    ("rounds", "hashed_tokens"), [(100, 8), (2, 7)], ids=["another attempt", "last round"]
)
def test_a_state_is_hashed_whole_where_early_hashes_would_not_do(
    tmp_path, rounds, hashed_tokens, monkeypatch
):
    replica, hashed = Stored(tmp_path, "int8", values=3 * 65_536 + 100).found().train(1), []
    entries = {tokens: replica.next_entry(tokens) for tokens in (7, 8)}
    commit, mean = entries[hashed_tokens]
    arrived = replica.hash_early(commit.plan, mean, rounds, lambda job: job())
    for chunk in range(replica.encoding.chunks):
        arrived(chunk)
    monkeypatch.setattr("peer.outer.optimizer.leaf", lambda data: hashed.append(None) or leaf(data))
    replica.apply(*entries[7])
    assert len(hashed) == 2 * 4
