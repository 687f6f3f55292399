"""Who takes part in a round is apart from who is connected. Here A, B and C are the only candidates."""

import pytest

from peer.protocol.actions import Drop, Fetch, Reduce, RoundDelayed, Send
from peer.protocol.commit import Plan
from peer.protocol.messages import Phase, Status, Work
from peer.protocol.peers import PeerTable
from tests.protocol.samples import ROOT, STATE, A, B, C, D, child
from tests.protocol.table import Table


@pytest.fixture(autouse=True)
def d_is_no_candidate(monkeypatch):
    everybody = PeerTable.candidates
    monkeypatch.setattr(PeerTable, "candidates", lambda self: everybody(self) - {D})


@pytest.mark.parametrize("progress", [Table.step, Table.finish])
def test_a_connected_peer_that_is_no_candidate_is_neither_called_nor_waited_for(progress):
    table = Table(A, B, C, D)
    progress(table, D)
    table.finish(A, B, C)
    plan = table.complete()  # No time has passed, so there was no grace.
    assert (plan.participants, plan.benched) == ((A, B, C), ())

    sent = table.did(A, Send)
    assert {send.message.called for send in sent if isinstance(send.message, Status)} == {(), (B, C)}
    assert [set(send.peers) for send in sent if isinstance(send.message, Plan)] == [{B, C}]
    assert table.did(D, Fetch), "it is still connected, and follows the run"
    assert table.head(D) == table.head(A)


def test_no_round_is_held_for_its_download():
    table = Table(A, D, head=child(ROOT))
    table.heartbeat_only.add(D)
    table.last_status[D] = Status(ROOT.head(STATE), Work.STARTED, Phase.FETCHING, listens=True)
    table.wait(1)
    table.finish(A)
    assert table.plan().participants == (A,)


def test_it_does_not_count_towards_min_peers():
    table = Table(A, D, min_peers=2)
    table.finish(A, D)
    table.wait(100)
    assert table[A].doing == "waiting: 1 of 2 peers ready (swarm.min_peers)"


def test_it_neither_closes_the_round_nor_commits_alone():
    table = Table(A, B, D)
    table.step(A)
    table.step(B)
    table.finish(D)
    table.wait(100)
    assert not any(table.did(peer, Reduce | RoundDelayed | Drop) for peer in (A, B, D))
