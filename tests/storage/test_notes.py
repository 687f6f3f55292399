"""What a folder keeps of earlier rounds: the tally, the losses, and the way to the best one."""

from dataclasses import replace
from itertools import pairwise

import pytest

from peer.storage import notes
from peer.storage import notes as tally
from peer.storage.checkpoints import KEPT_CHECKPOINTS, MAX_OLDER_CHECKPOINTS
from peer.storage.notes import Tally
from tests.golden.samples import PLAN
from tests.protocol.samples import CORPUS, A, B, C
from tests.storage.samples import Stored


def evaluated(replica, losses, corpus=CORPUS):
    """As a peer does it: each result comes only after the next round. Returns the heads."""
    heads = []
    for loss in losses:
        heads.append(head := replica.head)
        replica.nominate(head)
        replica.train(1)
        replica.measured(head, loss, corpus)
    return heads


def at_round(replica, round):
    again = Stored(replica.store.root, replica.spec.outer.codec, read_only=True)
    again.restore_round(round)
    return again.snapshot and again.head


def test_the_tally_outlasts_the_commits_that_it_counts(tmp_path):
    replica = Stored(tmp_path).found().train(30, tokens=7)
    assert at_round(replica, 1) is None
    assert replica.restarted().snapshot.tally.tokens == {A: 210}


def test_a_full_tally_forgets_the_smallest(monkeypatch):
    monkeypatch.setattr(tally, "MAX_ENTRIES", 2)
    after = Tally({C: 5000, B: 1}).after(PLAN)
    assert after == Tally({A: 25600, C: 5000}, {CORPUS: 28})
    assert after.fits(PLAN)
    assert not after.fits(replace(PLAN, total_tokens=30_000))


@pytest.mark.parametrize("keep", [1, 3, 5])
@pytest.mark.parametrize("best", [0, 7, 8, 11])
def test_the_best_round_stays_in_reach_besides_the_kept_checkpoints(tmp_path, keep, best):
    replica = Stored(tmp_path, keep=keep).found()
    heads = evaluated(replica, [abs(round - best) for round in range(30)])
    replica = replica.restarted(keep=keep)
    heads += evaluated(replica, [9.0, float("nan")] * 15)
    assert replica.notes_store.best.loss.round == best
    assert [each.round for each in replica.store.checkpoints()] == [
        *range(56, 56 - 8 * max(keep, 2), -8),
        best // 8 * 8,
    ]
    held = [round for span in replica.store.rounds() for round in span]
    assert best in held
    assert [round for round in range(60) if at_round(replica, round) == heads[round]] == held[:-1]


def test_a_fork_keeps_the_best_round_only_if_the_winner_has_it(tmp_path):
    for name, losses, kept in [("early", [3, 2, 1, 2, 2, 2], 2), ("late", [3, 2, 2, 2, 2, 1], None)]:
        loser = Stored(tmp_path / name).found()
        heads = evaluated(loser, losses)
        loser.adopt(Stored(tmp_path / f"{name}-winner").found().train(3).train(4, tokens=999).snapshot)
        loser.train(40)
        best = loser.notes_store.best
        assert (best and best.loss.round) == kept
        assert [each.round for each in loser.notes_store.notes.losses] == [0, 1, 2, 3]
        assert at_round(loser, 2) == (kept and heads[2])


def test_a_fork_keeps_the_first_and_best_losses_that_are_older_than_the_lineage(tmp_path):
    notes_store, commits = notes.NotesStore(tmp_path, read_only=True), [f"{round:012}" for round in range(5)]
    for round, loss in enumerate([9, 1, 5, 5, 5]):
        notes_store.measured(notes.Loss(round, commits[round], loss), CORPUS)
    notes_store.keep_only((*commits[2:4], "f" * 12))
    assert [each.round for each in notes_store.notes.losses] == [0, 1, 2, 3]
    assert notes_store.best.loss.round == 1


def test_losses_on_other_text_are_not_compared(tmp_path):
    replica = Stored(tmp_path).found()
    evaluated(replica, [1.0])
    evaluated(replica, [5.0, 6.0], corpus="other")
    assert replica.notes_store.best.loss.round == 1


def test_the_losses_are_bounded_and_keep_the_first_and_the_best(tmp_path, monkeypatch):
    monkeypatch.setattr(notes, "MAX_LOSSES", 4)
    replica = Stored(tmp_path).found()
    evaluated(replica, [9, 8, 1, 5, 5, 5, 5, 5])
    assert [each.round for each in replica.notes_store.notes.losses] == [0, 2, 6, 7]
    (tmp_path / "notes.json").write_text("{")
    assert replica.restarted().notes_store.best is None


@pytest.mark.parametrize(("budget", "count"), [(8000, 1), (48_000, 6), (10**6, MAX_OLDER_CHECKPOINTS)])
def test_older_checkpoints_stay_at_widening_intervals_within_their_budget(tmp_path, budget, count):
    replica = Stored(tmp_path, "fp32", older_bytes=lambda: budget).found()
    heads = evaluated(replica, [1 / (round + 1) for round in range(200)])
    kept = sorted(replica.store.checkpoints())[:-KEPT_CHECKPOINTS]
    assert sum(each.path.stat().st_size for each in kept) <= budget
    assert len(older := [each.round for each in kept]) == count
    assert [at_round(replica, round) for round in older] == [heads[round] for round in older]
    if count > 1:
        assert older[0] == 0
        assert older[1] > 4 * (older[-1] - older[-2])
        assert all(200 - earlier < 4 * (200 - later) for earlier, later in pairwise(older))
