"""The leader's limits on members, and the standings that its plan carries."""

from dataclasses import replace

import numpy as np
import pytest

from peer.outer.aggregate import Aggregator, member_weights
from peer.protocol.commit import PROVEN_POINTS, Commit, Standing, UpdateSize
from peer.protocol.limits import clip_factor
from peer.protocol.messages import Contribution, HeldUpdate, Offer
from peer.protocol.planning import is_offered
from peer.protocol.standings import MAX_ABSENT, points_after, refusal
from peer.protocol.verdicts import encode_norm, verdict
from tests.outer.samples import encoding_of, update_of
from tests.protocol.samples import CORPUS, PEERS, ROOT, RULES, A, B, C, D, child, digest, peer_id, planned

LIMITED = replace(RULES, steps=10, step_tokens=10)
PARENT = child(ROOT)  # with A as its member


def held(peer, norm=1.0, tokens=100, steps=10, late=0, corpus=CORPUS, **claims):
    contribution = Contribution(tokens, steps, corpus, claims.pop("cursor", 0), **claims)
    return HeldUpdate(peer, contribution, late, encode_norm(norm**2))


def plan_of(*updates, points=None, parent=PARENT, rules=LIMITED):
    offer = Offer(None, (), None, updates, points=tuple((points or {}).items()))
    plan = planned({A: offer}, parent=parent, rules=rules)
    assert all(is_offered(member, A, offer) for member in plan.members)
    return plan


def test_claims_are_capped_by_the_rounds_since_a_peers_last_update():
    before = Commit(plan_of(held(A), held(B, late=1), held(D), points={D: 1}), digest("mean"))
    claims = {"tokens": 10**6, "steps": 10**4}
    plan = plan_of(
        held(A, **claims), held(B, **claims), held(C, **claims), held(D, tokens=999), parent=before
    )
    assert plan.credits == {A: 100, B: 200, C: 400, D: 100}
    assert plan.total_tokens == before.plan.total_tokens + 800


def test_a_scripts_tokens_are_cut_only_with_its_steps():
    rules = replace(LIMITED, step_tokens=0)
    assert plan_of(held(A, tokens=10**6), rules=rules).credits == {A: 10**6}
    assert plan_of(held(A, tokens=10**6, steps=20), rules=rules).credits == {A: 5 * 10**5}


@pytest.mark.parametrize("length", [{"round_seconds": 60}, {"round_steps": 10}])
def test_once_rounds_were_timed_a_volunteers_speed_is_capped_by_the_trusted_peers(length):
    rules, points = replace(LIMITED, steps=10**7, **length), {B: 8, C: 8}
    before = Commit(plan_of(held(A), held(B), held(C), points=points), digest("mean"))
    fast = {"tokens": 10**5, "steps": 10**4}
    assert (
        plan_of(held(A), held(B, **fast), held(C), points=points, parent=before, rules=rules).credits[B]
        == 400
    )
    assert plan_of(held(A, **fast), held(B), held(C), parent=before, rules=rules).credits[A] == 10**5


def test_a_long_update_is_clipped_where_it_is_outnumbered():
    factors = [clip_factor(each) for each in plan_of(held(A), held(B), held(C, 8), held(D, 2.5)).members]
    assert factors == [1, 1, 3 / 8, 1]
    assert not any(each.clip for each in plan_of(held(A), held(B, 8)).members)


def test_an_update_that_travels_alone_is_clipped_by_the_norm_that_its_peer_states():
    norms = dict(zip(PEERS, (1, 1, 6), strict=False))
    offers = {
        p: Offer(Contribution(100, 10, CORPUS, 0, norm=encode_norm(n**2)), (), None) for p, n in norms.items()
    }
    assert Aggregator.for_plan(encoding_of("fp32", 4), planned(offers)).clips == [1, 1, 0.5]


@pytest.mark.parametrize("codec", ["fp32", "topk"])
def test_a_clipped_update_moves_the_mean_as_one_of_that_size_would(codec):
    encoding, ours, theirs = encoding_of(codec, 64), *np.eye(64, dtype=np.float32)[:2]

    def mean(size):
        aggregator = Aggregator.for_plan(encoding, plan_of(held(A), held(B, size), points={B: 8}))
        updates = [update_of(encoding, each).chunk(0) for each in (ours, size * theirs)]
        return encoding.decode(0, aggregator.mean(0, [aggregator.bundles[0].encode(0, updates, exact=True)]))

    assert mean(2**20).tolist() == mean(2).tolist() != mean(1).tolist()


def test_with_no_trusted_member_a_volunteers_speed_is_capped_by_recent_rounds():
    rules, parent = replace(LIMITED, steps=10**7, round_seconds=60), replace(PARENT, recent=UpdateSize(1, 10))
    plan = plan_of(
        held(B, tokens=10**7, steps=10**6),
        held(C, steps=1, tokens=10),
        points={B: 2, C: 2},
        parent=parent,
        rules=rules,
    )
    assert plan.credits == {B: 2 * 4 * 100, C: 10}


def test_a_crowd_of_new_keys_gets_a_quarter_of_the_weight_and_moves_no_measure():
    crowd = list(map(peer_id, range(10, 60)))
    updates = [held(peer, 512, steps=1, tokens=10, corpus=digest(peer)) for peer in crowd]
    plan = plan_of(held(A), held(B, 1.5), *updates, points=dict.fromkeys(crowd, 2) | {B: PROVEN_POINTS})
    weights = member_weights(plan.members)
    assert (weights[A], weights[B]) == (100, 100)
    assert 40 < sum(plan.by_peer[peer].weight for peer in crowd) <= 200 / 3
    assert {512 * clip_factor(plan.by_peer[peer]) for peer in crowd} == {1.5}
    assert verdict(plan, [1.0], PARENT).recent == UpdateSize(1, 10)


def test_a_volunteers_update_costs_no_retry_however_large():
    plan = plan_of(held(A), held(B), held(C, 1e6), points={C: 8})
    assert verdict(plan, [1.0], PARENT).rejected == {}
    assert clip_factor(plan.by_peer[C]) == pytest.approx(2e-6, rel=0.02)


def test_with_no_trusted_member_recent_rounds_are_the_measure():
    parent = replace(PARENT, recent=UpdateSize(1, 10))
    plan = plan_of(held(B, 64), held(C, 64), points={B: 1, C: 1}, parent=parent)
    assert [clip_factor(each) for each in plan.members] == [1 / 32] * 2
    assert verdict(plan, [1.0], parent).recent == parent.recent


def test_volunteers_neither_end_the_run_nor_use_up_its_text():
    plan = plan_of(held(B, spent=True, cursor=2**61), points={B: 8})
    assert not plan.last
    assert dict(plan.cursors)[CORPUS] == 101


def standing_after(*outcomes):
    points, taken = 0, []
    for outcome in outcomes:
        taken.append(refusal(points, outcome) is None)
        points = points_after(points, outcome)
    return points >= PROVEN_POINTS, taken


def test_standing_is_earned_lost_and_earned_back():
    good = ["passed"] * 3
    assert standing_after(*good[1:]) == (False, [True] * 2)
    assert standing_after(*good, "harmful", "harmful") == (True, [True] * 3 + [False] * 2)
    assert standing_after(*good, *good, *["unclear"] * 11) == (False, [True] * 16 + [False])
    assert standing_after("copied", "empty", *good, *good) == (True, [False] * 5 + [True] * 3)


def test_a_plan_keeps_the_proven_however_many_new_keys_fail():
    parent = replace(PARENT, plan=replace(PARENT.plan, standings=(Standing(B, 8, 0), Standing(C, 8, 0))))
    plan = plan_of(held(A), held(C), points={peer_id(n): -3 for n in range(10, 500)}, parent=parent)
    assert plan.proven == {B}  # C has been promoted.
    assert len(plan.standings) == 1 + MAX_ABSENT
