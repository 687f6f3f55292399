"""One short trace for each rule of merges, and of the wait for unread text."""

from dataclasses import replace

import pytest

from dht.addresses import Key
from peer.errors import PeerFault
from peer.protocol.actions import CheckMerge, Finish, PrepareMerge, Stop, Train, Upload
from peer.protocol.commit import Merge
from peer.protocol.merges import MAX_LOSS, LossChange, MergeProposal
from peer.protocol.messages import MergeOffer
from peer.protocol.orders import NO_ADMIN_LOG, AdminLog, Order, RollbackTarget
from peer.protocol.planning import check_plan
from tests.protocol.samples import ROOT, RULES, STATE, A, B, C, D, E, child, digest
from tests.protocol.test_tiers import play, swarm

LOST = child(ROOT, tokens=70).head(STATE)
PROPOSAL = MergeProposal(
    Merge(LOST.commit, ((C, 50), (D, 20)), ()), (), (), True, 0.25, LossChange(4.0, (3.0,) * 3)
)
OWNER = Key(b"o" * 32)


def offer(table, peer):
    """Returns its core peer."""
    table[peer].merges.branch_lost()
    table.settle()
    job = table.did(peer, PrepareMerge)[-1].job
    table[peer].merges.prepared(job, MergeOffer(LOST, table.head(peer).commit, digest(peer)))
    table.settle()
    return table[peer].tier.via or peer


def check(table, holder, loss=None, proposal=PROPOSAL):
    table[holder].merges.checked(table.did(holder, CheckMerge)[-1], proposal, loss)
    table.wait(1)


def at_any_length(before, after):
    return LossChange(before, (after,) * 3)


def order(table, given):
    admin_log = AdminLog("0" * 64, OWNER.id).with_order(given, OWNER)
    for machine in table.machines.values():
        machine.links.admin_log = replace(machine.admin_log, owner=OWNER.id)
        machine.ordered(admin_log)
    table.settle()


@pytest.mark.parametrize("merger", [A, C])
def test_a_merge_is_committed_at_once_and_stops_nobodys_training(merger):
    table = swarm([A, B], [C])
    before, uploads = table[A].round.parent, table.did(C, Upload)
    for peer in table.machines:
        table.step(peer)
    check(table, offer(table, merger))
    table[merger].merges.prepared(table.did(merger, PrepareMerge)[-1].job, None)
    (commit,) = {table[peer].round.parent for peer in table.machines}
    assert (commit.plan.credits, commit.plan.members, commit.plan.core) == (
        {C: 50, D: 20},
        (),
        before.plan.core,
    )
    check_plan(commit.plan, before, commit.plan.parent_state, RULES, NO_ADMIN_LOG)
    assert not any(table.did(peer, Stop) for peer in table.machines)
    assert table.did(C, Upload) == uploads
    assert play(table, A, B, C).member_ids == (A, B, C)


def test_of_two_offers_of_one_head_only_the_first_is_committed():
    table = swarm([A, B], [C])
    first, second = offer(table, A), offer(table, B)
    for holder in (first, second):
        table[holder].merges.checked(table.did(holder, CheckMerge)[-1], PROPOSAL, None)
    table.wait(3)
    assert {table.head(peer).round for peer in table.machines} == {2}
    assert [len(table.did(peer, PrepareMerge)) for peer in (A, B)] == [2, 2], "each looks at what is left"


@pytest.mark.parametrize(
    ("theirs", "ours", "harmless"),
    [
        ((4, 3), (2, 2.3), True),  # a quarter of -1, and three quarters of 0.3
        ((4, 3), (2, 2.4), False),
        ((4, 4.2), (2, 1.9), True),
        ((4, 4.01), None, True),
        ((4, 4.1), None, False),
        ((MAX_LOSS, MAX_LOSS), (2, 1), False),
    ],
)
def test_a_merge_is_judged_by_the_loss_on_both_sides_text(theirs, ours, harmless):
    table = swarm([A], [C])
    check(
        table, offer(table, C), ours and at_any_length(*ours), replace(PROPOSAL, loss=at_any_length(*theirs))
    )
    assert table.head(C).round == 1 + harmless
    assert table.did(C, PrepareMerge)[-1].declined == (None if harmless else LOST.commit)


def test_a_step_that_would_do_harm_is_halved():
    table = swarm([A], [C])
    check(table, offer(table, C), LossChange(2, (3, 2.3, 2)))
    assert table[C].round.parent.plan.merge.halvings == 1


def test_a_declined_head_is_not_fetched_again_from_another_peer():
    table = swarm([A], [B, C])
    check(table, offer(table, B), at_any_length(2, 9))
    offer(table, C)
    assert (len(table.did(A, CheckMerge)), table.did(C, PrepareMerge)[-1].declined) == (1, LOST.commit)


@pytest.mark.parametrize("kind", ["ban", "rollback"])
def test_an_order_that_comes_during_the_check_stops_the_merge(kind):
    table = swarm([A], [C])
    offer(table, C)
    head = table.head(A)
    order(
        table,
        Order(ban=(D,)) if kind == "ban" else Order(rollback=RollbackTarget(1, head.commit, head.state)),
    )
    check(table, A)
    assert table.head(A) == head


def test_a_finished_run_stays_for_a_merge():
    table = swarm([A], [C], rounds=2)
    offer(table, C)
    play(table, A)
    table.wait(20)
    assert not table.did(A, Finish) + table.did(C, Finish)
    check(table, A)
    table[C].merges.prepared(table.did(C, PrepareMerge)[-1].job, None)
    table.wait(1)
    assert [(table.head(peer).round, len(table.did(peer, Finish))) for peer in (A, C)] == [(3, 1)] * 2


def test_a_plan_is_either_a_round_or_a_merge():
    plan = child(ROOT, tokens=70).plan
    for flawed in (replace(plan, merge=PROPOSAL.merge), replace(plan, members=(), total_tokens=0)):
        with pytest.raises(PeerFault, match="both a round and a merge"):
            check_plan(flawed, ROOT, STATE, RULES, NO_ADMIN_LOG)


# Unread text


def after_a_friend_has_left(*, unread):
    table = swarm([A], [B])
    table.corpora[B], table.unread = digest("B's"), {B} if unread else set()
    play(table, A, B)
    table.kill(B)
    table.spent.add(A)
    return table


@pytest.mark.parametrize("unread", [False, True])
def test_a_run_does_not_end_while_an_absent_friends_text_is_mostly_unread(unread):
    table = after_a_friend_has_left(unread=unread)
    assert play(table, A).last is not unread
    assert table[A].awaited_readers == [B] * unread


@pytest.mark.parametrize("given", [Order(finish=True), Order(ban=(B,))])
def test_the_owner_can_let_it_end(given):
    table = after_a_friend_has_left(unread=True)
    play(table, A)
    order(table, given)
    assert not table[A].awaited_readers
    assert play(table, A).last


def test_a_text_that_its_peer_has_replaced_is_not_waited_for():
    table = swarm([A], [B])
    table.corpora[B], table.unread = digest("draft"), {B}
    play(table, A, B)
    table.corpora[B], table.unread, table.spent = digest("mended"), set(), {A, B}
    assert play(table, A, B).last


def test_a_merge_reopens_a_finished_run_if_the_lost_branch_left_its_text_unread():
    table = swarm([A], [C])
    offer(table, C)
    table.spent = {A}
    assert play(table, A).last
    corpus = digest("C's")
    check(table, A, proposal=replace(PROPOSAL, cursors=((corpus, 9),), unread=((corpus, C),)))
    assert (table.head(A).last, table[A].awaited_readers) == (False, [C])


@pytest.mark.parametrize("spent", [False, True])
def test_a_merge_ends_the_run_only_if_both_branches_had_read_their_text(spent):
    table = swarm([A], [C])
    offer(table, C)
    table.spent = {A}
    play(table, A)
    check(table, A, proposal=replace(PROPOSAL, spent=spent))
    assert (table.head(A).round, table.head(A).last) == (3, spent)


def test_a_peer_never_waits_for_its_own_old_text():
    table = after_a_friend_has_left(unread=True)
    play(table, A)
    table[B].moved(table[A].round.parent, table.head(A).state)
    assert table[B].awaited_readers == []


def test_a_peer_does_not_train_until_its_merge_is_settled_or_long_overdue():
    table = swarm([A], [C])
    offer(table, C)
    play(table, A, C)
    rounds = len(table.did(C, Train))
    table.wait(RULES.wait_limit(busy=True) - 5)
    assert len(table.did(C, Train)) == rounds == 2
    table.wait(5)
    assert len(table.did(C, Train)) == 3


def test_an_offer_is_stale_once_a_peer_that_it_credits_has_been_a_member():
    table = swarm([A], [B, C])
    offer(table, B)
    play(table, A, B, C)
    check(table, A)
    assert (table.head(A).round, len(table.did(B, PrepareMerge))) == (2, 2)


def test_a_merge_ends_the_outstanding_update_of_a_peer_that_it_credits():
    table = swarm([A], [B, C, E])
    table.finish(C, E)
    check(table, offer(table, B))
    assert (table[A].uploads.held.keys(), table[C].outstanding) == ({E}, None)
