"""The history of a branch: its bounds, its pages, and what a fork or a rollback does to it."""

import pytest

from peer.storage import history as module
from peer.storage.history import HistoryRow, MetricsHistory, RoundMetrics, decode_page
from tests.protocol.samples import PEERS, digest


def row(round, branch="", **figures):
    members = PEERS[round % 3 :] if round else ()
    return HistoryRow(
        round, digest((round, branch))[:12], 10 * round, members, min(round, 1), RoundMetrics(**figures)
    )


def filled(root, rows):
    history = MetricsHistory(root)
    for each in rows:
        history.merge([each])
    return history


def reloaded(history, root):
    history.save()
    again = MetricsHistory(root)
    again.load()
    return again


def test_a_round_changes_only_its_own_page(tmp_path):
    history = filled(tmp_path, map(row, range(300)))
    history.save()
    before = history.index()
    history.merge([row(300)])
    history.merge([row(5, val_loss=2.0)])
    history.merge([row(200)])
    assert [old == new for old, new in zip(before, history.index(), strict=True)] == [False, True, False]
    assert [number for number, _ in history.unsaved()] == [0, 2]
    assert [each for number in range(4) for each in decode_page(history.page(number))] == history.rows


def test_a_page_with_too_many_peers_can_still_be_read(monkeypatch):
    monkeypatch.setattr(module, "MAX_PAGE_PEERS", 2)
    (read,) = decode_page(module.encode_page([row(3)._replace(reports=len(PEERS))]))
    assert (len(read.members), read.reports) == (2, 2)


def test_a_long_run_is_thinned_evenly_and_keeps_its_ends_and_evaluations(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "MAX_ROWS", 256)
    monkeypatch.setattr(module, "RECENT_ROWS", 16)
    rows = [row(round, val_loss=1.0 if round % 101 == 0 else None) for round in range(5000)]
    history = filled(tmp_path, rows)
    kept = [each.round for each in history.rows]
    assert len(kept) <= 256
    assert history.rows == [rows[round] for round in kept]
    assert {*range(0, 5000, 101), *range(4984, 5000)} <= set(kept)
    assert list(history.lacking(5000)) == []
    assert reloaded(history, tmp_path).rows == history.rows


@pytest.mark.parametrize(
    ("round", "lineage", "kept"),
    [
        (320, [row(n, "other" * (n > 250)) for n in range(200, 321)], 251),
        (100, [row(n) for n in range(50, 101)], 101),
        (400, [row(n) for n in range(280, 401)], 300),
        (320, [row(n, "other") for n in range(200, 321)], 0),
    ],
    ids=["fork", "rollback", "behind", "fork older than the lineage"],
)
def test_only_the_rounds_that_lead_to_the_head_stay(tmp_path, round, lineage, kept):
    history = filled(tmp_path, map(row, range(300)))
    history.save()
    history.keep_only(round, [each.commit for each in lineage])
    assert history.rows == reloaded(history, tmp_path).rows == list(map(row, range(kept)))
    assert [page.last for page in history.index()][-1:] == [kept - 1][:kept]


def test_a_damaged_page_is_a_gap_that_can_be_filled(tmp_path):
    whole = filled(tmp_path, map(row, range(300)))
    whole.save()
    (tmp_path / "history" / "page-001.json").write_text('{"format":1,"pe')
    history = reloaded(MetricsHistory(tmp_path), tmp_path)
    history.merge([row(300)._replace(reports=0), row(301)._replace(reports=0)])
    assert list(history.lacking(300)) == [range(128, 256), range(300, 301)]
    history.merge(decode_page(whole.page(1)))
    assert reloaded(history, tmp_path).rows[:300] == whole.rows


def test_a_page_that_could_not_be_written_is_written_next_time(tmp_path):
    history = filled(tmp_path, map(row, range(3)))
    (tmp_path / "history").touch()  # A file is in the folder's way.
    history.save()
    (tmp_path / "history").unlink()
    assert reloaded(history, tmp_path).rows == history.rows


def test_figures_give_way_only_to_better_informed_ones_of_the_same_commit(tmp_path):
    history = filled(tmp_path, [row(3, train_loss=2.0)._replace(reports=2)])
    history.merge([row(3, train_loss=9.0, val_loss=3.0)])
    history.merge([row(3, "other", train_loss=8.0)._replace(reports=4)])
    assert history.get(3).figures == RoundMetrics(train_loss=2.0, val_loss=3.0)
    history.merge([row(3, train_loss=2.5)._replace(reports=3, tokens=1)])
    assert history.get(3) == row(3, train_loss=2.5, val_loss=3.0)._replace(reports=3)
