"""Peers whose downloads take longer than the others' training."""

from dataclasses import replace

import pytest

from dht.addresses import short
from peer.protocol.actions import Fetch, Outpaced
from peer.protocol.machine import StateMachine
from peer.protocol.messages import Phase, Status, Work
from tests.protocol.samples import ROOT, RULES, STATE, A, B, C, D, child
from tests.protocol.table import Table


def with_c_still_downloading():
    table = Table(A, B, C)
    table.finish(A, B, C)
    table.complete(only=[A, B])
    plan = table.reducing.pop(C)
    table.finish(A, B)
    return table, plan


def test_the_round_waits_for_the_last_download_and_gives_that_peer_its_own_grace():
    table, plan = with_c_still_downloading()
    table.wait(20, table[C].progressed)
    assert not table.reducing
    assert table[A].doing == f"waiting: for {short(C)} to catch up"
    table.reducing[C] = plan
    table.complete()
    table.wait(2)
    table.step(C)
    table.wait(1)
    assert table.plan().senders == (A, B, C)


def test_a_peer_that_never_catches_up_is_suspended_and_nobody_else():
    table, _ = with_c_still_downloading()
    table.heartbeat_only.add(C)
    table.wait(3 + 40)
    assert not table.reducing
    table.wait(1)
    assert [(each.peer, each.reason) for each in table.complete().benched] == [(C, "slow")]


@pytest.mark.parametrize("outpaced", [False, True])
def test_a_peer_further_behind_is_waited_for_only_if_it_cannot_gain(outpaced):
    table = Table(A, B, head=child(child(ROOT)))
    table.heartbeat_only.add(B)
    table.last_status[B] = Status(ROOT.head(STATE), Work.STARTED, Phase.FETCHING, True, outpaced=outpaced)
    table.wait(1)
    table.finish(A)
    table.wait(10)
    assert bool(table.reducing) != outpaced


def downloads(speeds, was_member):
    """What D does as each donor turns out too slow. A is the first to show each new round."""
    machine, done = StateMachine(D, RULES, 0.0), []
    status = Status(child(ROOT).head(STATE), Work.STARTED, Phase.IDLE, True)
    for donor in speeds:
        machine.link_up(donor)
        machine.receive(donor, status)
    machine.receive(A, replace(status, head=child(child(ROOT)).head(STATE)))
    for _ in range(8):
        done += [action for action in machine.poll() if isinstance(action, Fetch | Outpaced)]
        machine.too_slow(speeds[done[-1].donor], 8, was_member=was_member)
        machine.task_ended()
    return machine, done


@pytest.mark.parametrize("was_member", [False, True])
def test_every_donor_is_tried_before_the_run_counts_as_too_fast(was_member):
    machine, done = downloads({A: 1, B: 4, C: 2}, was_member)
    assert {fetch.donor for fetch in done[:3]} == {A, B, C}
    assert done[3:5] == [Outpaced(4, 8, was_member), Fetch(B, repair=False)]
    assert machine.status.outpaced is was_member


def test_a_member_that_is_outpaced_goes_on_with_the_fastest_donor_and_says_so_once():
    _, done = downloads({A: 1, B: 4, C: 2}, was_member=True)
    assert done[4:] == [Fetch(B, repair=False)] * 5
