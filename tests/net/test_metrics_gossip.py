"""From commits, events and measures to rows, and from rows to the run's pace."""

import threading
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from dht.thread import NetworkThread, TaskSet
from peer.config.machine import MachineSettings
from peer.config.spec import from_wire
from peer.net.metrics_gossip import KEPT_MEASURES, Measure, MetricsAggregator, Sample
from peer.net.status_server import StatusServer
from peer.net.summary import trend_of
from peer.protocol.commit import Member
from peer.storage.checkpoints import Snapshot
from peer.storage.history import HistoryRow, MetricsHistory, RoundMetrics
from peer.types import Adopted, Evaluated, RoundApplied, SampleGenerated
from tests.protocol.samples import CORPUS, ROOT, STATE, A, B, C, child, digest
from tests.storage.samples import wire_spec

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


def measured(snapshot, tokens=300, **figures):
    return Measure(snapshot.commit.round, snapshot.lineage[-1], tokens, RoundMetrics(**figures))


@pytest.fixture
def aggregator(tmp_path):
    aggregator = MetricsAggregator(A, MetricsHistory(tmp_path))
    aggregator.moved(START)
    aggregator.note(Adopted("", 0, ROOT.id, STATE, "found"), 0.0)
    return aggregator


def test_a_row_is_the_mean_of_its_members_in_whatever_order_they_report(aggregator):
    first = after(START)
    aggregator.add_measure(
        B, measured(first, seconds=5.0, train_seconds=5.0, sync_seconds=0.0, train_loss=2.0)
    )
    aggregator.add_measure(C, measured(first, train_loss=99.0))  # no member
    aggregator.moved(first)
    aggregator.note(applied(first, 4.0), 1000.0)
    aggregator.note(Evaluated(1, 1.5), 1001.0)
    assert aggregator.history.get(1) == HistoryRow(
        1, first.lineage[-1], 400, (A, B), 2, RoundMetrics(5, 4, 0.5, 2.5, 1.5)
    )

    second = after(first)
    aggregator.moved(second)
    aggregator.note(applied(second, float("nan")), 1007.0)
    assert aggregator.history.get(2).figures == RoundMetrics(7, 3, 1)


def test_nothing_of_a_lost_branch_shows_on_the_winner(aggregator):
    shared = after(START)
    loser, winner = after(shared, "loser"), after(after(shared))
    for snapshot in (shared, loser):
        aggregator.moved(snapshot)
        aggregator.note(applied(snapshot, 4.0), 0.0)
    aggregator.note(SampleGenerated(2, "a", "b"), 0.0)
    aggregator.moved(winner)
    aggregator.note(Evaluated(2, 0.1), 0.0)
    aggregator.add_rows([HistoryRow(2, loser.lineage[-1], 400, (A, B))])
    assert ([row.round for row in aggregator.history.rows], aggregator.samples) == ([0, 1, 3], ())
    aggregator.add_rows(
        theirs := [HistoryRow(2, winner.lineage[-2], 400, (A, B)), HistoryRow(4, "0" * 12, 1, (A,))]
    )
    assert aggregator.history.rows[2:-1] == theirs[:1]

    aggregator.moved(shared)  # rolled back
    assert [row.round for row in aggregator.history.rows] == [0, 1]
    assert [mark.round for mark in aggregator.marks] == [1]


def test_a_peer_that_floods_displaces_only_its_own_measures(aggregator):
    first = after(START)
    aggregator.add_measure(B, measured(first, train_loss=2.0))
    for number in range(3 * KEPT_MEASURES):
        aggregator.add_measure(C, Measure(1, digest(number)[:12], 1, RoundMetrics()))
    aggregator.add_samples((Sample(10**6, "from", "the future"),))
    aggregator.moved(first)
    assert (len(aggregator.measures[C]), aggregator.samples) == (KEPT_MEASURES, ())
    assert aggregator.history.get(1).figures.train_loss == 2.0


def test_a_round_logged_after_the_close_is_saved_and_never_on_the_network_thread(tmp_path, monkeypatch):
    save, threads, first = MetricsHistory.save, set(), after(START)

    def traced_save(history):
        threads.add(threading.current_thread().name)
        save(history)

    monkeypatch.setattr(MetricsHistory, "save", traced_save)
    monkeypatch.setattr(StatusServer, "_summarise", lambda _: Mock(finished=False))
    replica = Mock(spec=["snapshot", "store", "notes_store"], snapshot=first, store=Mock(root=tmp_path))
    replica.spec, tasks = from_wire(wire_spec()), TaskSet(crashed := Mock())
    node, connections = Mock(peer_id=A, addresses=()), AsyncMock(links={})
    machine = Mock(links=Mock(statuses={}))
    server = StatusServer(node, connections, machine, replica, MachineSettings(), Mock(), tasks)
    with NetworkThread() as network:
        for step in (server.start, tasks.close, server.close):
            network.run(step())
        server.note(applied(first, 4.0))
    stored = MetricsHistory(tmp_path)
    stored.load()
    assert stored.get(1).figures.train_loss == 4.0
    assert "network" not in threads
    crashed.assert_not_called()


def test_a_stall_is_no_part_of_the_usual_pace():
    def pace(*lengths):
        trend = trend_of(
            [HistoryRow(n, "", 100, (A,), 1, RoundMetrics(each)) for n, each in enumerate(lengths)], 10, None
        )
        return trend.round_seconds, trend.seconds_left

    assert pace(4, 4, 600, 4, 4) == pace(600, 4) == (4, 40)
    assert pace(4, 4, 4, 8) == (5, 50), "a round that is only slower counts"


def test_the_pace_comes_from_the_newest_rounds_and_the_nearer_limit():
    slow = [
        HistoryRow(n, "", 100, (A,), 1, RoundMetrics(50, 25, 25, 3.0, 2.0, n / 100)) for n in range(1, 11)
    ]
    fast = [HistoryRow(n, "", 100, (A,), 1, RoundMetrics(4, 3, 1, 2.5, None, n / 100)) for n in range(11, 21)]
    rows = [*slow, *fast, HistoryRow(21, "", 100, (A,))]
    trend = trend_of(rows, 500, None)
    assert (trend.train_loss, trend.val_loss, trend.val_round) == (2.5, 2.0, 10)
    assert (trend.tokens_per_second, trend.sync_share, trend.seconds_left) == (25, 0.25, 2000)
    assert trend_of(rows, 500, max_epochs=1).seconds_left == pytest.approx(320)
    assert trend_of(rows, float("inf"), None).seconds_left is None
    assert trend_of(rows[-1:], 500, None).seconds_left is None
