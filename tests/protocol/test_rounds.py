"""One short trace for each rule. The grace is 3 s, the timeout 8 s and the longest sync 40 s.

A founded the run and is commit 0's only reducer, so it leads round 1.
"""

import hashlib
import math
from dataclasses import replace

import pytest

from dht.addresses import short
from peer.errors import PeerFault
from peer.protocol.actions import (
    Abort,
    Apply,
    Drop,
    Fetch,
    Finish,
    LeftOut,
    Recheck,
    Reduce,
    Rejected,
    RoundDelayed,
    Stop,
    Train,
)
from peer.protocol.commit import Commit, Member, UpdateSize
from peer.protocol.machine import StateMachine
from peer.protocol.messages import Phase
from peer.protocol.planning import explain_suspension
from tests.protocol.samples import CORPUS, ROOT, STATE, A, B, C, D, child, digest, offer, planned, reduced
from tests.protocol.table import Table


def by_salted_hash(commit, peers):
    return sorted(peers, key=lambda peer: hashlib.sha256((commit.id + peer).encode()).digest())


def reducing(*peers, **options):
    table = Table(*peers, **options)
    table.finish(*peers)
    return table


def rounds(table):
    return [table.head(peer).round for peer in table.machines]


def trickle(table, slowest):
    """Bytes keep arriving, and everybody is waiting for `slowest`."""

    def each_tick():
        for peer, machine in table.machines.items():
            machine.progressed()
            machine.lagging(slowest if peer != slowest else A)

    return each_tick


# Close


def test_round_closes_at_once_when_all_have_finished():
    table = Table(A, B, C)
    table.finish(A, B)
    assert not table.reducing
    table.finish(C)
    plan = table.complete()
    assert (plan.senders, plan.total_tokens) == ((A, B, C), 300)
    assert {table.head(peer).commit for peer in (A, B, C)} == {
        Commit(plan, digest("gradient"), UpdateSize(1, 10)).id
    }
    assert [train.commit.round for train in table.did(C, Train)] == [0, 1]


def test_round_stays_open_until_somebody_finishes():
    table = Table(A, B)
    table.step(A)
    table.step(B)
    table.wait(100)
    assert not table.reducing
    assert not table.did(B, Stop)


def test_after_the_grace_a_slow_peer_contributes_its_whole_steps():
    table = Table(A, B)
    table.step(B, 3)
    table.wait(5)
    table.finish(A)
    table.wait(2.5)
    assert not table.did(B, Stop)
    table.wait(0.5)
    assert len(table.did(B, Stop)) == 1
    assert table.plan().members == (Member(A, 100, 10, CORPUS), Member(B, 30, 3, CORPUS))


def test_round_waits_for_min_peers_to_have_a_step_and_says_so():
    table = Table(A, B, min_peers=2)
    table.finish(A)
    table.wait(100)
    assert not table.reducing
    assert "1 of 2 peers ready" in table[A].doing
    table.step(B)
    table.wait(3)
    assert table.plan().senders == (A, B)


def test_a_peer_without_a_step_gets_the_commit_and_is_told_why_it_did_not_count():
    table = Table(A, B)
    table.finish(A)
    table.wait(3)
    assert table.complete().watchers == (B,)
    assert table.head(B) == table.head(A)
    assert table.did(B, LeftOut) == [LeftOut(1, "it had not finished one step when the round closed")]
    assert not table.did(A, LeftOut)


def test_a_peer_that_does_not_train_is_not_waited_for():
    table = Table(A, B, watching=[B])
    table.finish(A)
    table.complete()
    assert rounds(table) == [1, 1]
    assert not table.did(B, (Train, LeftOut))


def test_a_late_report_from_the_last_round_counts_for_nothing():
    table = reducing(A)
    stale = table.jobs[A]
    table.complete()
    table[A].stopped(stale, offer().contribution)
    table.wait(5)
    assert not table.reducing


# Plan


def test_the_parents_reducers_lead_in_the_order_of_their_salted_hashes():
    table = reducing(A, B, C, D)
    assert table.complete().attempt.leader == A
    leaders = set()
    for _ in range(8):
        expected = by_salted_hash(table[A].round.parent, (A, B, C, D))[0]
        table.finish(A, B, C, D)
        assert table.complete().attempt.leader == expected
        leaders.add(expected)
    assert len(leaders) > 1


def test_without_the_parents_reducers_another_listener_leads():
    first, second, third = by_salted_hash(ROOT, (B, C, D))
    assert reducing(first, second, third).plan().attempt.leader == first
    assert reducing(first, second, third, dial_out=[first]).plan().attempt.leader == second


def test_peers_that_only_dial_out_wait():
    table = reducing(B, dial_out=[B])
    table.wait(100)
    assert not table.reducing
    assert "accepts connections" in table[B].doing


def test_a_refused_leader_sits_the_round_out_and_then_follows_the_commit():
    refused, between = by_salted_hash(ROOT, (B, C))
    table = Table(A, B, C)
    table.cut(A, refused)
    table.finish(refused, between, A)
    assert table.last_status[between].follows == A
    assert table.last_status[refused].attempt is None
    assert table.complete().participants == (A, between)
    assert not table.did(refused, Reduce)
    assert table.head(refused) == table.head(A)
    assert short(A) in table.did(refused, LeftOut)[0].reason


def test_only_peers_that_everybody_reaches_are_reducers():
    table = Table(A, B, C, D)
    table.cut(B, C)
    table.finish(A, B, C, D)
    assert table.plan().senders == (A, B, C, D)
    assert set(table.plan().reducers) == {A, D}


def test_a_plan_from_a_peer_that_does_not_lead_it_is_a_fault():
    table = Table(A, B, C)
    table.settle()
    with pytest.raises(PeerFault, match="out of turn"):
        table[C].receive(B, planned({A: offer()}))


@pytest.mark.parametrize(
    ("plan", "flaw"),
    [
        (planned({A: offer(), B: offer(99)}), "never offered"),
        (replace(planned({A: offer(), B: offer()}), round=7), "does not follow"),
    ],
)
def test_a_called_peer_refuses_a_bad_plan(plan, flaw):
    table = Table(A, B, C)
    table.unstoppable.add(C)
    table.step(C)
    table.finish(A, B)
    table.wait(3)
    with pytest.raises(PeerFault, match=flaw):
        table[B].receive(A, plan)
    table.settle()
    assert not table.reducing


# Retry


@pytest.mark.parametrize("victim", [A, B])
def test_a_closed_link_means_a_retry_at_once_with_the_same_work(victim):
    table = reducing(A, B, C)
    table.kill(victim)
    plan = table.plan()
    assert (plan.attempt.counter, set(plan.participants)) == (2, {A, B, C} - {victim})
    assert plan.total_tokens == 200
    assert len(table.did(C, Train)) == 1


def test_a_link_that_comes_back_at_once_still_means_a_retry():
    table = reducing(A, B)
    table.cut(A, B)
    table.link(A, B)
    table.settle()
    assert table.did(A, Abort) == table.did(B, Abort) == [Abort()]


def test_a_peer_that_could_still_apply_an_attempt_holds_back_the_next():
    table = reducing(A, B, C)
    table.heartbeat_only.add(B)
    table.kill(C)
    table.wait(30)
    assert table.last_status[A].attempt.counter == 1
    assert f"{short(B)} to finish syncing" in table[A].doing


def test_a_peer_that_left_an_attempt_never_applies_it():
    table = reducing(A, B, C)
    old = table.plan()
    table.kill(C)
    reduced(table[B], old, digest("gradient"), [1, 1, 1])
    table.settle()
    assert not table.did(B, Apply)


def test_if_one_peer_applied_the_others_fetch_its_commit_instead_of_retrying():
    table = reducing(A, B, C)
    table.complete(only=[B])
    assert not table.did(A, Fetch), "the commit is still on its way to A"
    table.kill(C)
    assert table.did(A, Fetch) == [Fetch(B, repair=False)]
    assert len(table.did(A, Reduce)) == 1
    assert table.head(A) == table.head(B)


@pytest.mark.parametrize(("norm", "reason"), [(math.inf, "non-finite"), (10.5, "huge")])
def test_a_bad_update_is_left_out_and_its_sender_trains_again(norm, reason):
    table = reducing(A, B, C)
    table.complete(norms={B: norm})
    assert rounds(table) == [0, 0, 0]
    assert [(r.suspension.reason, r.times) for r in table.did(B, Rejected)] == [(reason, 1)]
    assert len(table.did(B, Train)) == 2
    assert table.complete().senders == (A, C)
    table.finish(A, B, C)
    assert table.plan().member_ids == (A, B, C)


def test_the_others_go_on_sending_until_the_sender_of_a_bad_update_has_seen_it_too():
    table = reducing(A, B, C)
    plan = table.complete(only=[A, C], norms={B: math.inf})
    table.wait(5)
    assert table.did(A, Abort) == [Abort(keep_sending=True)]
    assert table.reducing == {B: plan}
    table.complete(norms={B: math.inf})
    assert len(table.did(B, Rejected)) == 1
    assert table.complete().senders == (A, C)


def test_each_retry_is_told_with_its_cause_and_shows_in_what_the_peer_is_doing():
    table = reducing(A, B, C, D)
    assert table[A].doing == "syncing: averaging"
    table.kill(D)
    table.wait(40.5, trickle(table, C))
    assert [(each.round, each.sync, each.cause, each.peer) for each in table.did(A, RoundDelayed)] == [
        (1, 1, "the connection with {peer} was lost", D),
        (1, 2, "it ran out of time (swarm.max_sync_seconds), with least received from {peer}", C),
        (1, None, "{peer} is left out, since " + explain_suspension("slow"), C),
    ]
    assert table[A].doing == "syncing: averaging (attempt 3)"


def test_no_peer_is_said_to_wait_for_itself():
    table = reducing(A, B, C)
    table.heartbeat_only.add(A)
    table.kill(C)
    assert table[B].doing == f"waiting: for {short(A)} to finish syncing"


def test_rejections_are_counted_until_an_update_is_accepted():
    table = Table(A)
    for norm in (math.inf, math.inf, 1, math.inf):
        table.finish(A)
        table.complete(norms={A: norm})
    assert [rejected.times for rejected in table.did(A, Rejected)] == [1, 2, 1]


def test_past_max_sync_seconds_the_slowest_leaves_the_core_for_one_two_then_four_rounds_at_least():
    table, lengths = Table(A, B, C, dials=True), []
    table.finish(A, B, C)
    for _ in range(3):
        table.wait(40, trickle(table, C))
        assert C in table.plan().senders
        table.wait(0.5, trickle(table, C))
        (suspension,) = table.plan().benched
        lengths.append(suspension.until + 1 - table.plan().round)
        while C not in (plan := table.plan()).participants:
            assert plan.round < suspension.until + 10
            table.complete()
            table.wait(1)
            table.finish(C, A, B)
            assert C in table.plan().member_ids, "its work counts from the edge"
        assert plan.round > suspension.until
    assert lengths == [1, 2, 4]


def test_a_suspended_peer_takes_part_if_min_peers_needs_it():
    table = reducing(A, B, C, min_peers=3)
    table.wait(40.5, trickle(table, C))
    plan = table.plan()
    assert [each.peer for each in plan.benched] == [C]
    assert (plan.senders, set(plan.reducers)) == ((A, B, C), {A, B})


def test_an_all_reduce_without_progress_ends_after_the_timeout():
    table = reducing(A, B)
    table.wait(8)
    assert not table.did(A, Abort)
    table.wait(0.5)
    assert table.plan().attempt.counter == 2


# Liveness


def test_a_member_that_never_stops_training_is_suspended_after_the_timeout():
    table = Table(A, B)
    table.unstoppable.add(B)
    table.step(B)
    table.finish(A)
    table.wait(3 + 8)
    assert not table.reducing
    table.wait(0.5)
    assert table.complete().participants == (A,)
    assert "did not answer in time" in table.did(B, LeftOut)[0].reason


@pytest.mark.parametrize("heartbeat_only", [A, B], ids=["leader", "member"])
def test_a_peer_that_only_sends_heartbeats_cannot_hold_the_round(heartbeat_only):
    table = Table(A, B, C)
    table.step(heartbeat_only)
    table.heartbeat_only.add(heartbeat_only)
    others = sorted({A, B, C} - {heartbeat_only})
    table.finish(*others)
    for _ in range(3 + 2 * 8 + 3 + 2):
        if not table.reducing:
            table.wait(1)
    assert list(table.plan().participants) == others
    assert not table.did(C, Drop)


def test_a_silent_peer_is_dropped_after_the_timeout_and_an_idle_one_never():
    table = Table(A, B, C)
    table.settle()
    table.frozen.add(C)
    table.wait(8)
    assert not table.did(A, Drop)
    table.wait(0.5)
    assert table.did(A, Drop) == [Drop(C)]
    table.wait(100)
    assert table.did(A, Drop) == [Drop(C)]


def test_bulk_data_counts_as_a_heartbeat():
    table = reducing(A, B)
    table.frozen.add(B)
    table.wait(30, lambda: (table[A].heard(B), table[A].progressed()))
    assert not table.did(A, (Drop, Abort))


def test_a_peer_that_slept_times_nobody_out():
    table = reducing(A, B, C)
    table.frozen |= {B, C}
    table.clock += 3600
    table.wait(1)
    assert not table.did(A, (Drop, Abort))


def assert_commits_alone_only_after_redialling(table):
    table.finish(A)
    table.wait(7)
    assert not table.reducing
    assert "redialling" in table[A].doing
    table.wait(1.5)
    assert table.plan().participants == (A,)


def test_a_peer_that_slept_redials_when_it_finds_its_links_closed():
    table = Table(A, B, C)
    table.clock += 3600
    table.wait(0.5)
    table.kill(B)
    table.kill(C)
    assert_commits_alone_only_after_redialling(table)


def after_a_round(*peers):
    table = reducing(*peers)
    table.complete()
    return table


def test_silently_losing_most_members_means_redialling_before_a_commit():
    table = after_a_round(A, B, C)
    table.frozen |= {B, C}
    table.wait(8.5)
    assert_commits_alone_only_after_redialling(table)


def test_silently_losing_a_minority_or_closed_links_mean_no_redialling():
    table = after_a_round(A, B, C)
    table.frozen.add(C)
    table.wait(8.5)
    table.kill(B)
    table.finish(A)
    assert table.plan().participants == (A,)


def test_a_resumed_peer_redials_those_it_remembers():
    table = Table(A)
    table[A].remember([B, C])
    assert_commits_alone_only_after_redialling(table)


def test_redialling_ends_once_most_are_back():
    table = Table(A, B)
    table[A].remember([B, C])
    table.finish(A, B)
    assert table.plan().attempt.leader == A


# Forks and disputes


def forked(ours, theirs):
    table = Table(A, B, linked=False)
    table[A].moved(ours, STATE)
    table[B].moved(theirs, STATE)
    table.link(A, B)
    return table


def test_the_branch_with_more_tokens_wins_even_with_fewer_rounds():
    heavy, long = child(ROOT, tokens=201), child(child(ROOT))
    table = forked(long, heavy)
    table.settle()
    assert table.head(A).commit == table.head(B).commit == heavy.id
    assert not table.did(B, Fetch)


def test_equal_branches_go_to_the_lower_hash():
    commits = [child(ROOT, gradient=digest(n)) for n in range(2)]
    for pair in (commits, commits[::-1]):
        table = forked(*pair)
        table.settle()
        assert table.head(A).commit == table.head(B).commit == min(commit.id for commit in commits)


def test_the_losing_side_stops_committing_and_resumes_if_the_winner_cannot_be_fetched():
    table = forked(child(ROOT), child(ROOT, tokens=1000))
    table.broken_donors.add(B)
    table.finish(A)
    assert len(table.did(A, Fetch)) == 1
    assert not table.did(A, Reduce)
    table.wait(5)
    assert len(table.did(A, Fetch)) == 3
    assert table.plan().participants == (A,)


def test_a_newcomer_fetches_the_head_from_another_donor_if_one_fails():
    first, second = sorted((A, B), key=lambda peer: digest(C + peer))
    table = Table(A, B, head=child(ROOT))
    table.broken_donors.add(first)
    table.machines[C] = StateMachine(C, table.rules, table.clock)
    table.link(C, A)
    table.link(C, B)
    table.settle()
    assert [fetch.donor for fetch in table.did(C, Fetch)] == [first, second]
    assert table.did(C, Train)[0].commit == child(ROOT)


LOW, HIGH = "1" * 64, "2" * 64


def test_a_dispute_is_first_settled_from_disk():
    table = Table(A, B, states={A: LOW, B: HIGH})
    table.rechecks[A] = HIGH
    table.settle()
    assert table.head(A).state == table.head(B).state == HIGH
    assert not table.did(A, Fetch) + table.did(B, Fetch)


def test_the_state_hash_with_most_holders_stands():
    table = Table(A, B, C, states={A: HIGH, B: HIGH, C: LOW})
    table.settle()
    assert {table.head(peer).state for peer in (A, B, C)} == {HIGH}
    assert [type(task) for task in table.did(C, (Recheck, Fetch))] == [Recheck, Fetch]
    assert table.did(C, Fetch)[0].repair


@pytest.mark.parametrize("states", [{A: LOW, B: HIGH}, {A: HIGH, B: LOW}])
def test_a_tied_dispute_goes_to_the_lower_hash(states):
    table = Table(A, B, states=states)
    table.settle()
    assert table.head(A).state == table.head(B).state == LOW


# The end


def test_peers_linger_until_the_others_have_the_last_commit():
    table = reducing(A, B, rounds=1)
    table.complete(only=[A])
    table.wait(30, table[B].progressed)
    assert not table.did(A, Finish)
    table.complete()
    table.wait(5)
    assert table.did(A, Finish) == table.did(B, Finish) == [Finish()]
    assert len(table.did(A, Train)) == 1


def test_a_run_ends_once_the_text_of_every_member_is_spent():
    table = Table(A, B)
    for peer, last in [(A, False), (B, True)]:
        table.spent.add(peer)
        table.finish(A, B)
        assert table.complete().last is last
        table.wait(1)
        assert table.did(A, Finish) == table.did(B, Finish) == [Finish()] * last
    assert len(table.did(A, Train)) == 2


def test_lingering_is_not_for_ever():
    table = reducing(A, B, rounds=1)
    table.heartbeat_only.add(B)
    table.complete(only=[A])
    table.wait(2 * 8 + 40 + 1)
    assert table.did(A, Finish)


def test_peers_that_were_never_linked_do_not_wait_for_each_other_at_the_end():
    table = Table(A, B, C, dial_out=(B, C), rounds=1)
    table.cut(B, C)
    table.finish(A, B, C)
    assert table.complete().member_ids == (A, B, C)
    assert all(table.did(peer, Finish) for peer in (A, B, C))


def second_round(*peers):
    table = reducing(*peers)
    table.complete()
    leader = table[A].round.follows
    return table, leader, [peer for peer in peers if peer != leader]


def test_where_all_have_finished_the_plan_is_the_call():
    table, leader, others = second_round(A, B, C)
    table.log.clear()
    table.finish(*others, leader)
    statuses = [getattr(action, "message", None) for actions in table.log.values() for action in actions]
    assert Phase.CALLED not in {getattr(status, "phase", None) for status in statuses}
    assert table.complete().member_ids == (A, B, C)
    assert rounds(table) == [2, 2, 2]


def test_a_peer_that_has_withdrawn_its_standing_offer_costs_a_retry_and_no_timeout():
    table, leader, (steady, fickle) = second_round(A, B, C)
    table.finish(steady, fickle)
    table[fickle].round.leave_attempt()  # The leader hears of that only after its plan.
    table[leader].stopped(table.jobs[leader], offer().contribution)
    for action in table[leader].poll():
        table._perform(leader, action)
    assert fickle in table.reducing[leader].participants
    table.wait(3)
    assert table.plan().attempt.counter == 2
