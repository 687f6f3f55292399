"""Giving up on a peer must hit the right one, and must never be for good."""

from dataclasses import replace

import pytest

from peer.protocol.actions import Abort, Finish
from peer.protocol.messages import Phase
from peer.protocol.peers import DISTRUST_ROUNDS
from tests.protocol.samples import A, B, C, D
from tests.protocol.table import Table
from tests.protocol.test_rounds import trickle


def stick(table, peer, phase):
    table.step(peer)
    table.heartbeat_only.add(peer)
    table.last_status[peer] = replace(table.last_status[peer], phase=phase)
    table.wait(1)


def test_a_peer_that_was_given_up_on_counts_again_once_it_recovers_and_min_peers_needs_it():
    table = Table(A, B, min_peers=2)
    stick(table, B, Phase.FETCHING)
    table.finish(A)
    table.wait(70)
    table.heartbeat_only.clear()
    table.finish(B)
    table.wait(3)
    assert table.complete().senders == (A, B)


@pytest.mark.parametrize("phase", [Phase.FETCHING, Phase.REDUCING])
def test_a_stuck_peer_is_suspended_and_not_the_leader_that_waits_for_it(phase):
    table = Table(B, C, A, D)
    stick(table, D, phase)
    table.finish(A, B, C)
    table.wait(62)
    plan = table.complete()
    assert set(plan.senders) == {A, B, C}
    assert [each.peer for each in plan.benched] == [D]


def test_a_follower_waits_for_a_leader_that_is_held_by_a_peer_out_of_its_sight():
    table = Table(A, B, C, linked=False)
    table.link(A, B)
    table.link(A, C)
    stick(table, C, Phase.FETCHING)
    table.finish(A, B)
    table.wait(25)
    table.heartbeat_only.clear()
    table.finish(C)
    assert set(table.complete().senders) == {A, B, C}


def test_a_leader_is_not_blamed_for_a_finisher_that_it_cannot_see():
    table = Table(A, B, C, linked=False)
    table.link(A, B)
    table.link(B, C)
    table.step(A)
    table.step(B)
    table.finish(C)
    table.wait(25)
    table.finish(A, B)
    plan = table.complete()
    assert (set(plan.senders), plan.benched) == ({A, B}, ())


def test_the_last_round_waits_for_a_participant_whose_link_broke():
    table = Table(A, B, rounds=1)
    table.finish(A, B)
    table.complete(only=[A])
    table.cut(A, B)
    table.wait(2)
    assert not table.did(A, Finish)
    table.link(A, B)
    table.settle()
    assert table.head(A) == table.head(B)
    assert table.did(A, Finish)


def test_a_slow_sync_runs_to_its_end_when_min_peers_needs_the_slow_peer():
    table = Table(A, B, min_peers=2)
    table.finish(A, B)
    table.wait(300, trickle(table, B))
    assert len(table.did(A, Abort)) == 1
    assert table.complete().senders == (A, B)


def test_a_slow_peer_that_claims_a_fast_link_loses_its_shard_and_no_healthy_peer_is_suspended():
    table = Table(A, B, C, D, mbps={D: 1000}, rounds=100, dials=True)
    table.finish(A, B, C, D)
    assert table.plan().reducers == (D,)
    table.wait(40.5, trickle(table, D))
    assert (set(table.plan().reducers), table.plan().benched) == ({A, B, C, D}, ())
    table.complete()

    table.finish(A, B, C, D)
    assert set(table.plan().reducers) == {A, B, C, D}, "it is not believed again at once"
    table.wait(40.5, trickle(table, D))
    assert [each.peer for each in table.complete().benched] == [D]

    for _ in range(DISTRUST_ROUNDS):
        table.wait(0.5)
        table.finish(D, A, B, C)
        plan = table.complete()
    assert plan.reducers == (D,)


def test_a_sole_reducer_that_sends_nothing_cannot_hold_the_round_open():
    table = Table(A, B, C, D, mbps={D: 1000})
    table.finish(A, B, C, D)
    for _ in range(100):
        table.wait(
            0.5, lambda: [machine.lagging(D if peer != D else A) for peer, machine in table.machines.items()]
        )
        if D not in table.plan().participants:
            break
    assert table.complete().senders == (A, B, C)


def test_a_sole_reducer_does_not_lead_every_round():
    """A peer with no link to it would otherwise never be a member."""
    table, leaders = Table(A, B, C, D, mbps={D: 1000}, rounds=100), set()
    for _ in range(20):
        table.finish(A, B, C, D)
        leaders.add(table.complete().attempt.leader)
    assert len(leaders) > 1
