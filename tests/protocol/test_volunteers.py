"""Short traces of a public run's rules. The grace is 3 s, the timeout 8 s, and max_sync_seconds 40."""

from dataclasses import replace

import pytest

from peer.protocol.actions import Fetch, LeftOut, Rejected, Stop
from peer.protocol.commit import MAX_UNPROVEN, Standing
from peer.protocol.machine import NO_INVITED_PEER
from peer.protocol.messages import MAX_CHECKED, UpdateInfo, decode, encode
from tests.protocol.samples import ROOT, STATE, A, B, C, D, child, offer, peer_id
from tests.protocol.table import Table
from tests.protocol.test_tiers import play

PARENT = child(ROOT)


def public(*volunteers, proven=(), **options):
    standings = tuple(Standing(peer, 11, 1) for peer in proven)
    head = replace(PARENT, plan=replace(PARENT.plan, standings=standings))
    table = Table(A, *volunteers, volunteers=volunteers, head=head, linked=False, **options)
    for peer in volunteers:
        table.link(A, peer)
    table.wait(3)
    return table


def closes(table, seconds):
    table.wait(seconds)
    return bool(table.reducing)


def test_it_takes_most_of_the_trusted_peers_to_close_a_round():
    table = public(B, C, D, proven=(B, C))
    for peer in (A, C):
        table.step(peer)
    table.finish(B, D)
    assert not closes(table, 20)
    table.finish(C)
    assert closes(table, 4)


def test_trusted_peers_that_never_finish_do_not_stop_the_run():
    table = public(B, C, proven=(C,), watching=[A])
    table.finish(B)
    assert not closes(table, 39)
    assert closes(table, 10)


def test_with_nobody_trusted_a_timed_round_lasts_its_time():
    table = public(B, C, watching=[A], round_seconds=30)
    table.step(C)
    table.finish(B)
    assert not closes(table, 20)
    assert not table.did(C, Stop)
    assert closes(table, 12)
    assert table.plan().member_ids == (B, C)


@pytest.mark.parametrize(
    ("outcome", "norm", "points", "told"),
    [
        ("harmful", 1, -3, "raise the loss"),
        ("passed", 0, -3, "changes nothing"),
        ("unchecked", 1, None, "cannot check"),
    ],
)
def test_a_refused_volunteer_is_told_why_and_is_not_waited_for(outcome, norm, points, told):
    table = public(B)
    table.outcomes[B], table.norms[B] = outcome, norm
    plan = play(table, B, A)
    assert (plan.member_ids, plan.points.get(B)) == ((A,), points)
    assert told in table.did(B, LeftOut)[0].reason


def test_a_thousandfold_update_is_refused_once_recent_ones_are_known():
    table = public(B)
    play(table, A, B)
    table.norms[B] = 1000
    assert play(table, B, A).member_ids == (A,)
    assert table.did(B, Rejected)[0].suspension.reason == "huge"


def test_new_keys_without_end_take_bounded_memory_and_leave_room_for_the_proven():
    table = public(B, proven=[B])
    core, head = table[A], table.head(A)
    update = UpdateInfo(offer().contribution, head.round, head.commit, STATE, 1)
    for number in range(10, 1500):
        core.link_up(peer := peer_id(number))
        core.receive(peer, table.last_status[B])
        if core.admits(peer, update):
            core.receiving(peer)
            core.received(peer, update, 1.0, "passed" if number > 1000 else "copied")
        core.poll()
        core.link_down(peer)
    assert (len(core.uploads.held), len(core.uploads.points)) == (MAX_UNPROVEN, MAX_CHECKED)
    assert max(len(each) for each in vars(core.uploads).values() if hasattr(each, "__len__")) == MAX_CHECKED
    plan = play(table, B, A)
    assert {A, B} < set(plan.member_ids)
    assert decode(encode(plan)) == plan


def test_without_an_invited_peer_volunteers_form_no_core_and_keep_their_update():
    table = public(B, C)
    table.link(B, C)
    table.kill(A)
    table.finish(B, C)
    assert not closes(table, 60)
    assert table[B].doing == NO_INVITED_PEER
    assert table[B].outstanding


def test_a_volunteers_heavier_head_is_fetched_only_if_it_is_signed_and_never_for_long():
    table = public(B)
    table.broken_donors.add(B)
    table[B].moved(heavier := child(table[B].round.parent), STATE)
    table.wait(10)
    assert not table.did(A, Fetch)
    table[A].signed(B, heavier.head(STATE))
    table.wait(3)
    assert table.did(A, Fetch)[0] == Fetch(B, repair=False, signed=True)
    table.finish(A)
    assert closes(table, 10)
