"""From commits, events and measures to rows, and from rows to the run's pace."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from peer.protocol.commit import Member
from peer.storage.history import Figures, History, Row
from peer.storage.snapshot import Snapshot
from peer.swarm.chronicle import KEPT_MEASURES, Chronicle, Measure, Sample
from peer.swarm.trend import trend_of
from peer.types import Adopted, Evaluated, RoundApplied, Wrote
from tests.protocol.samples import CORPUS, ROOT, STATE, A, B, C, child, digest

START = Snapshot(ROOT, SimpleNamespace(hash=STATE))


def after(parent, branch=""):
    """A commit with 100 tokens of A's and 300 of B's."""
    commit = child(parent.commit, tokens=400, gradient=digest(branch))
    members = Member(A, 100, 1, CORPUS), Member(B, 300, 3, CORPUS)
    commit = replace(commit, plan=replace(commit.plan, members=members))
    return Snapshot(commit, parent.state, (*parent.lineage, commit.id[:12]))


def applied(snapshot, loss):
    head = snapshot.head
    return RoundApplied(
        "", head.round, head.commit, STATE, (A, B), 100, head.total_tokens, loss, 3.0, 1.0, 0, 0
    )


def said(snapshot, tokens=300, **figures):
    return Measure(snapshot.commit.round, snapshot.lineage[-1], tokens, Figures(**figures))


@pytest.fixture
def chronicle(tmp_path):
    chronicle = Chronicle(A, History(tmp_path))
    chronicle.moved(START)
    chronicle.note(Adopted("", 0, ROOT.id, STATE, "found"), 0.0)
    return chronicle


def test_a_row_is_the_mean_of_its_members_in_whatever_order_they_report(chronicle):
    first = after(START)
    chronicle.heard(B, said(first, seconds=5.0, train_seconds=5.0, sync_seconds=0.0, train_loss=2.0))
    chronicle.heard(C, said(first, train_loss=99.0))  # no member
    chronicle.moved(first)
    chronicle.note(applied(first, 4.0), 1000.0)
    chronicle.note(Evaluated(1, 1.5), 1001.0)
    assert chronicle.history.get(1) == Row(1, first.lineage[-1], 400, (A, B), 2, Figures(5, 4, 0.5, 2.5, 1.5))

    second = after(first)
    chronicle.moved(second)
    chronicle.note(applied(second, float("nan")), 1007.0)
    assert chronicle.history.get(2).figures == Figures(7, 3, 1)


def test_nothing_of_a_lost_branch_shows_on_the_winner(chronicle):
    shared = after(START)
    loser, winner = after(shared, "loser"), after(after(shared))
    for snapshot in (shared, loser):
        chronicle.moved(snapshot)
        chronicle.note(applied(snapshot, 4.0), 0.0)
    chronicle.note(Wrote(2, "a", "b"), 0.0)
    chronicle.moved(winner)
    chronicle.note(Evaluated(2, 0.1), 0.0)
    chronicle.take_over([Row(2, loser.lineage[-1], 400, (A, B))])
    assert ([row.round for row in chronicle.history.rows], chronicle.samples) == ([0, 1, 3], ())
    chronicle.take_over(theirs := [Row(2, winner.lineage[-2], 400, (A, B)), Row(4, "0" * 12, 1, (A,))])
    assert chronicle.history.rows[2:-1] == theirs[:1]

    chronicle.moved(shared)  # rolled back
    assert [row.round for row in chronicle.history.rows] == [0, 1]
    assert [mark.round for mark in chronicle.marks] == [1]


def test_a_peer_that_floods_displaces_only_its_own_measures(chronicle):
    first = after(START)
    chronicle.heard(B, said(first, train_loss=2.0))
    for number in range(3 * KEPT_MEASURES):
        chronicle.heard(C, Measure(1, digest(number)[:12], 1, Figures()))
    chronicle.heard_samples((Sample(10**6, "from", "the future"),))
    chronicle.moved(first)
    assert (len(chronicle.measures[C]), chronicle.samples) == (KEPT_MEASURES, ())
    assert chronicle.history.get(1).figures.train_loss == 2.0


def test_a_stall_is_no_part_of_the_usual_pace():
    def pace(*lengths):
        trend = trend_of(
            [Row(n, "", 100, (A,), 1, Figures(each)) for n, each in enumerate(lengths)], 10, None
        )
        return trend.round_seconds, trend.seconds_left

    assert pace(4, 4, 600, 4, 4) == pace(600, 4) == (4, 40)
    assert pace(4, 4, 4, 8) == (5, 50), "a round that is only slower counts"


def test_the_pace_comes_from_the_newest_rounds_and_the_nearer_limit():
    slow = [Row(n, "", 100, (A,), 1, Figures(50, 25, 25, 3.0, 2.0, n / 100)) for n in range(1, 11)]
    fast = [Row(n, "", 100, (A,), 1, Figures(4, 3, 1, 2.5, None, n / 100)) for n in range(11, 21)]
    rows = [*slow, *fast, Row(21, "", 100, (A,))]
    trend = trend_of(rows, 500, None)
    assert (trend.train_loss, trend.val_loss, trend.val_round) == (2.5, 2.0, 10)
    assert (trend.tokens_per_second, trend.sync_share, trend.seconds_left) == (25, 0.25, 2000)
    assert trend_of(rows, 500, max_epochs=1).seconds_left == pytest.approx(320)
    assert trend_of(rows, float("inf"), None).seconds_left is None
    assert trend_of(rows[-1:], 500, None).seconds_left is None
