"""What a peer makes of a head that it has lost, on real replicas and with no network."""

from dataclasses import replace

import numpy as np
import pytest

from dht.addresses import Key
from peer.protocol.commit import Attempt, Member, UpdateSize
from peer.protocol.merges import CheckedMerge, merge_commit
from peer.protocol.orders import NO_ADMIN_LOG, AdminLog, Order, RollbackTarget
from peer.runtime.merging import BranchMerger
from tests.protocol.samples import A, B, C, digest
from tests.storage.samples import Stored, flip

VALUES = 70_000  # more than one chunk of the state


def train(replica, tokens, steps=1, corpus=None, **changes):
    """One round, with these tokens by peer."""
    commit, gradient = replica.next_entry(sum(tokens.values()))
    members = tuple(Member(peer, count, steps, digest(corpus or peer)) for peer, count in tokens.items())
    replica.apply(replace(commit, plan=replace(commit.plan, members=members), **changes), gradient)
    return replica


@pytest.fixture
def fork(tmp_path):
    def make(lost, won, codec="int8", **changes):
        loser, winner = (train(Stored(tmp_path / name, codec, VALUES).found(), {A: 7, B: 7}) for name in "lw")
        old = train(loser, lost, **changes).snapshot.state.weights.copy()
        loser.adopt(train(winner, won).restarted().snapshot)
        return loser, old

    return make


def merger_of(replica, loss=lambda weights: float(np.square(weights).mean())):
    return BranchMerger(replica, loss, replica.notices.append)


def commit_to(replica, merge, halvings):
    proposal = replace(merge.proposal, merge=replace(merge.proposal.merge, halvings=halvings))
    shared, checked = replica.snapshot, CheckedMerge(merge.offer, proposal)
    replica.apply(
        merge_commit(shared.commit, shared.head, Attempt(1, A), checked, (), NO_ADMIN_LOG), merge.gradient
    )


@pytest.mark.parametrize(("codec", "halvings"), [("fp32", 0), ("int8", 2), ("int2", 1), ("topk", 0)])
def test_a_merge_moves_the_weights_by_the_share_that_the_run_lacked_and_replays(fork, codec, halvings):
    replica, lost = fork({A: 100, C: 40}, {B: 300, C: 40}, codec)
    won, momentum = (each.copy() for each in replica.snapshot.state.tensors.values())
    merge = merger_of(replica).prepare(NO_ADMIN_LOG, None)
    assert merge.proposal.loss == merger_of(replica).check(merge.gradient)
    commit_to(replica, merge, halvings)

    state, moved = replica.snapshot.state, (lost - won) / 4 / 2**halvings
    assert np.linalg.norm(state.weights - won - moved) < 0.01 * np.linalg.norm(moved)
    assert merge.proposal.loss.after[halvings] == pytest.approx(np.square(state.weights).mean(), rel=1e-5)
    assert np.array_equal(state.momentum, momentum)
    assert replica.snapshot.tally.tokens == {A: 107, B: 307, C: 40}
    assert replica.snapshot.tally.steps[digest(A)] == 2
    assert replica.restarted().head == replica.head
    assert merger_of(replica).prepare(NO_ADMIN_LOG, None) is None
    assert not replica.store.unmerged()


def test_another_attempt_at_the_same_round_has_nothing_to_merge(fork):
    replica, _ = fork({A: 100}, {A: 100, B: 100})
    assert replica.store.unmerged()
    assert merger_of(replica).prepare(NO_ADMIN_LOG, None) is None
    assert [notice.kind for notice in replica.notices] == ["fork"]


@pytest.mark.parametrize(
    "cause", ["validation loss", "rolled", "banned", "fail their hash", "another founder", "val_loss"]
)
def test_a_head_that_is_not_merged_is_kept_and_the_user_is_told_why(fork, cause):
    replica, _ = fork({A: 100}, {B: 300})
    (lost,), shared, key = replica.store.unmerged(), replica.snapshot, Key()
    orders = {
        "rolled": Order(rollback=RollbackTarget(2, shared.commit.id, shared.state.hash)),
        "banned": Order(ban=(A,)),
    }
    admin_log = AdminLog("0" * 64).with_order(orders[cause], key) if cause in orders else NO_ADMIN_LOG
    if cause == "fail their hash":
        flip(lost.path, -200)
    if cause == "another founder":
        shared.lineage = shared.lineage[-1:]
    merger = merger_of(replica, lambda _: None if cause == "val_loss" else 1.0)
    assert merger.prepare(admin_log, lost.commit if cause == "validation loss" else None) is None
    assert cause in replica.notices[-1].message
    assert (lost.path.exists(), replica.store.unmerged()) == (True, [])


def test_without_a_loss_a_branch_is_merged_if_it_is_as_near_as_a_few_rounds(fork):
    replica, _ = fork({A: 100}, {B: 300}, recent=UpdateSize(8, 1))
    assert merger_of(replica, lambda _: None).prepare(NO_ADMIN_LOG, None).proposal.loss is None


def test_a_merge_never_credits_more_steps_than_tokens(fork):
    replica, _ = fork({A: 100}, {A: 90, B: 300}, steps=100, corpus="a script's old name")
    commit_to(replica, merger_of(replica).prepare(NO_ADMIN_LOG, None), 0)
    assert replica.snapshot.commit.plan.merge.steps == ((digest("a script's old name"), 10),)


def test_no_round_before_a_merge_is_the_best(fork):
    replica, _ = fork({A: 100}, {B: 300})
    for loss in (1.0, 2.0):
        replica.nominate(head := replica.snapshot.head)
        replica.measured(head, loss, "text")
        if merge := merger_of(replica).prepare(NO_ADMIN_LOG, None):
            commit_to(replica, merge, 0)
    assert replica.notes_store.best.loss.round == 3
