"""One short trace for each rule of the two tiers. The grace is 3 s and the timeout 8 s."""

import math
from collections import Counter
from dataclasses import replace

import pytest

from peer.protocol.actions import Abort, LeftOut, Reduce, Rejected, Stop, Train, Upload
from peer.protocol.commit import MAX_CORPORA, MAX_LATE_ROUNDS
from peer.protocol.machine import StateMachine
from peer.protocol.messages import MAX_MESSAGE_BYTES, Contribution, HeldUpdate, Nominee, Offer, decode, encode
from peer.protocol.peers import OwnLink
from peer.protocol.tiers import PROBATION_ROUNDS, VISIT_TIMEOUTS, Tier, next_core
from peer.types import MAX_MEMBERS
from tests.protocol.samples import ROOT, RULES, STATE, A, B, C, D, E, digest, offer, peer_id, planned
from tests.protocol.table import Table


def swarm(core, edge, **options):
    """After one round, so that a commit names the core."""
    table = Table(*core, *edge, dial_out=edge, dials=True, **options)
    play(table, *core, *edge)
    return table


def play(table, *peers):
    table.finish(*peers)
    for _ in range(30):
        if not table.reducing:
            table.wait(0.5)
    plan = table.complete()
    table.wait(0.5)
    return plan


def lateness(plan):
    return {member.peer: member.late for member in plan.members}


# Uploads


def test_peers_that_only_dial_out_upload_to_the_core_and_follow_its_log():
    table = swarm([A, B], [C, D, E])
    plan = play(table, A, B, C, D, E)
    assert (plan.member_ids, set(plan.participants)) == ((A, B, C, D, E), {A, B})
    assert len({table.head(peer) for peer in table.machines}) == 1
    for peer in (C, D, E):
        assert not table.did(peer, Reduce)
        assert list(table[peer].links.heard_at) == [plan.by_peer[peer].via]


def test_an_edge_peer_gives_the_steps_that_it_has_when_the_core_closes():
    table = swarm([A], [B])
    table.step(B, 3)
    table.finish(A)
    table.wait(3)
    assert table.did(B, Stop)
    assert table.complete().tokens_of(B) == 30


@pytest.mark.parametrize("uploaded", [False, True])
def test_an_edge_peers_death_costs_no_attempt_and_no_wait(uploaded):
    table = swarm([A, B], [C, D])
    table.slow_uploads = {} if uploaded else {C: None}
    table.finish(A, B, C, D)
    table.kill(C)
    plan = table.complete()
    assert (C in plan.member_ids, plan.retries) == (uploaded, 0)
    assert not table.did(A, Abort) + table.did(B, Abort)


def test_a_slow_upload_holds_nobody_up_and_counts_a_round_late():
    table = swarm([A], [B, C])
    table.slow_uploads[C] = None
    assert lateness(play(table, A, B, C)) == {A: 0, B: 0}
    assert table.did(C, Train)[-1].outstanding
    table.deliver(C)
    assert lateness(play(table, A, B)) == {A: 0, B: 0, C: 1}
    assert lateness(play(table, A, B, C)) == {A: 0, B: 0, C: 0}
    assert not table.did(C, LeftOut)


def test_an_upload_that_misses_too_many_rounds_is_given_up():
    table = swarm([A], [B, C])
    table.slow_uploads[C] = None
    table.finish(C)
    for _ in range(MAX_LATE_ROUNDS + 1):
        assert table[C].outstanding
        play(table, A, B)
    assert not table[C].outstanding
    table.deliver(C)
    assert play(table, A, B).member_ids == (A, B)


def test_min_peers_waits_for_any_upload():
    table = swarm([A], [B], min_peers=2)
    table.slow_uploads[B] = None
    table.finish(A, B)
    table.wait(100)
    assert not table.reducing
    table.deliver(B)
    assert table.complete().member_ids == (A, B)


@pytest.mark.parametrize("norm", [math.inf, 1000.0])
def test_an_edge_peers_bad_update_is_refused_before_the_all_reduce(norm):
    table = swarm([A, B], [C, D])
    table.norms[C] = norm
    plan = play(table, A, B, C, D)
    assert (plan.member_ids, plan.retries) == ((A, B, D), 0)
    assert len(table.did(C, Rejected)) == 1


# A core peer fails


def test_the_edge_peers_of_a_dead_core_peer_upload_to_another():
    table = swarm([A, B], [C, D, E])
    table.finish(A, B, C, D, E)
    victim = table[C].tier.via
    table.kill(victim)
    table.wait(3)
    plan = table.complete()
    assert (set(plan.member_ids), plan.retries) == ({A, B, C, D, E} - {victim}, 1)
    assert len({upload.update for upload in table.did(C, Upload)}) == 2, "one in each round"


@pytest.mark.parametrize("committed", [False, True])
def test_edge_peers_that_are_slow_to_find_another_core_peer_get_a_grace(committed):
    table = swarm([A, B], [C])
    victim = table[C].tier.via
    (survivor,) = {A, B} - {victim}
    table.finish(A, B, C)
    if committed:
        table.frozen.add(victim)
        table.complete(only=[survivor])
    table.dials = False
    table.kill(victim)
    if committed:
        table.finish(survivor)
    table.wait(4)
    assert survivor not in table.reducing
    table.wait(1.5)
    assert table.plan().member_ids == (survivor,)


def test_an_edge_peer_that_moves_before_its_core_peer_is_missed_is_not_waited_for_again():
    table = swarm([A, B], [C], grace_seconds=7)
    victim = table[C].tier.via
    (survivor,) = {A, B} - {victim}
    table.finish(A, B, C)
    table.frozen.add(victim)
    table.cut(C, victim)
    table.wait(1)
    assert table[C].tier.via == survivor
    table.kill(victim)
    table.wait(3)
    assert set(table.plan().member_ids) == {survivor, C}


@pytest.mark.parametrize("behind", [False, True])
def test_an_edge_peer_that_moves_to_a_better_core_peer_is_waited_for(behind):
    table = swarm([A, B], [C])
    better = table[C].tier.via
    (other,) = {A, B} - {better}
    table.dials = False
    table.cut(C, better)
    table.link(C, other)
    table.broken_donors = {A, B} if behind else set()
    play(table, A, B, C)
    table.cut(C, other)
    table.finish(A, B)
    assert not table.reducing
    table.link(C, better)
    table.wait(1)
    assert not table.reducing


def test_an_update_that_two_core_peers_hold_counts_once():
    table = swarm([A, B], [C])
    table.finish(C)
    first = table[C].tier.via
    table.cut(C, first)
    table.link(C, B if first == A else A)
    table.settle()
    assert C in table[A].uploads.held
    assert C in table[B].uploads.held
    assert play(table, A, B).member_ids == (A, B, C)
    assert play(table, A, B).member_ids == (A, B)


def test_a_reachable_edge_peer_stands_in_for_a_core_that_is_gone():
    table = Table(A, B, C, dial_out=[C], dials=True, core_peers=1)
    (core,) = play(table, A, B, C).core_ids
    survivors = sorted({A, B, C} - {core})
    table.finish(*survivors)
    table.kill(core)
    table.wait(4)
    plan = table.complete()
    assert (list(plan.member_ids), list(plan.core_ids)) == (survivors, survivors[:1])


# Who is core


def test_a_newcomer_counts_at_once_and_joins_the_core_once_it_is_steady():
    table = swarm([A, B], [])
    table.machines[C] = StateMachine(C, table.rules, table.clock)
    table.wait(1)
    plans = [play(table, A, B, C) for _ in range(PROBATION_ROUNDS + 2)]
    assert all(C in plan.member_ids for plan in plans)
    assert [C in plan.participants for plan in plans] == [False] * (PROBATION_ROUNDS + 1) + [True]


def test_two_peers_that_enter_the_first_core_unknown_to_each_other_still_link():
    table = Table(A, B, C, linked=False)
    table.link(A, B)
    table.settle()
    assert table[B].tier.wants(C, is_core=False)
    play(table, A, B)
    assert not table[B].tier.wants(C, is_core=False)


def test_the_core_has_at_most_core_peers():
    table = Table(A, B, C, D, E, dials=True, core_peers=2)
    for _ in range(6):
        plan = play(table, A, B, C, D, E)
        assert len(plan.core) == 2
    assert (len(plan.participants), len(plan.members)) == (2, 5)


def chosen(incumbents, ready=(), size=10, **rules):
    links = {peer: OwnLink(measured_mbps=mbps) for peer, mbps in incumbents.items()}
    return dict(next_core(links, ready, size, replace(RULES, update_bytes=10**8, **rules)))


def test_a_slow_link_stays_out_of_the_core_unless_the_others_cannot_hold_the_swarm():
    speeds = {A: 100, B: 120, C: 10}
    assert chosen(speeds) == {A: 1, B: 1}
    assert chosen(speeds, size=500) == {A: 8, B: 8, C: 1}


@pytest.mark.parametrize(("mbps", "steady", "winner"), [(150, True, A), (500, True, B), (500, False, A)])
def test_only_a_steady_and_far_faster_peer_takes_anothers_place(mbps, steady, winner):
    links, ready = {A: OwnLink(100)}, [Nominee(B, steady, mbps)]
    assert dict(next_core(links, ready, 10, replace(RULES, core_peers=1))).keys() == {winner}


def test_edge_peers_spread_over_the_core_by_its_shares():
    plan, picks = replace(planned({A: offer()}), core=((A, 1), (B, 3))), Counter()
    for number in range(400):
        tier = Tier(peer_id(f"edge {number}"), None)
        tier.moved(plan, ROOT.head(STATE))
        picks[tier._preferred()] += 1
    assert 270 < picks[B] < 330


def test_the_plan_of_a_full_run_fits_in_a_message_and_keeps_every_members_cursor():
    def held(number):
        return HeldUpdate(peer_id(number), Contribution(10**9, 10**4, digest(number), 10**9), 1, 0x3F80)

    old = tuple((digest(-number), 10**9) for number in range(1, MAX_CORPORA + 1))
    parent = replace(ROOT, plan=replace(ROOT.plan, cursors=old))
    groups = {peer_id(-at): map(held, range(5 + at, 5 + MAX_MEMBERS, 8)) for at in range(8)}
    plan = planned({peer: Offer(None, (), None, tuple(each)) for peer, each in groups.items()}, parent=parent)
    assert len(plan.members) == MAX_MEMBERS
    assert {member.corpus for member in plan.members} <= dict(plan.cursors).keys()
    assert len(data := encode(plan)) < MAX_MESSAGE_BYTES
    assert decode(data) == plan


def test_an_edge_peer_hears_of_a_branch_that_its_core_peer_is_cut_off_from():
    table = swarm([A, B], [C])
    ours = table[C].tier.via
    (other,) = {A, B} - {ours}
    table.cut(A, B)
    table[ours].tier.wants = table[other].tier.wants = lambda *_: False
    play(table, other)
    table.wait(VISIT_TIMEOUTS * table.rules.timeout_seconds)
    assert table.head(C) == table.head(ours) == table.head(other)
