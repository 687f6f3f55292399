import math
from dataclasses import replace

import pytest

from peer.protocol.commit import Member, UpdateSize
from peer.protocol.verdicts import HALVING_ROUNDS, bad_updates, recent_size
from tests.protocol.samples import CORPUS, ROOT, A, child, peer_id
from tests.protocol.table import Table

PLAN = child(ROOT).plan
ONE = UpdateSize(0, 10)  # ten steps have moved the weights by 1


def judge(function, steps, norms, recent=None, **plan):
    members = tuple(Member(peer_id(n), 1, count, CORPUS) for n, count in enumerate(steps))
    squares = [norm**2 for norm in norms]
    return function(replace(PLAN, members=members, **plan), squares, replace(ROOT, recent=recent))


@pytest.mark.parametrize(
    ("steps", "norms", "recent", "rejected"),
    [
        ([10, 10, 10], [1, 2, 20], None, []),
        ([10, 10, 10], [1, 2, 21], None, [2]),
        ([10, 10, 10, 1], [1, 1, 1, 11], None, [3]),
        ([10] * 4, [1, 1, 1e6, 1e6], None, [2, 3]),
        pytest.param([10, 10], [1, 11], None, [1], id="two members"),
        pytest.param([100] + [40] * 7, [1e6] + [1] * 7, None, [0], id="one has far more steps"),
        pytest.param([100] + [40] * 7, [25] + [1] * 7, None, [], id="and has moved further for them"),
        pytest.param([100, 1, 1], [5050, 1, 1], None, [], id="while the rate warms up"),
        pytest.param([100, 1, 1], [5050, 1, 1], UpdateSize(-1, 100), [0], id="which recent rounds rule out"),
        pytest.param([10, 10, 10], [0, 0, 1], None, [], id="the others have not moved"),
        pytest.param([10, 10], [1e-9, 1], ONE, [], id="the other has hardly moved"),
        pytest.param([1] * 3, [2, 0.01, 0.01], ONE, [], id="a remainder beside newcomers' first steps"),
        pytest.param([1] * 3, [2.1, 0.01, 0.01], ONE, [0], id="more than a remainder"),
        pytest.param([10, 10], [1e6, 1e6], ONE, [0, 1], id="both are huge"),
        pytest.param([10], [1001], ONE, [0], id="alone"),
        pytest.param([10], [1000], ONE, [], id="alone, after a change of rate"),
        pytest.param([10], [1e6], None, [], id="alone, with nothing to go by"),
    ],
)
def test_an_update_is_judged_for_its_steps_by_the_others_and_by_recent_rounds(steps, norms, recent, rejected):
    assert judge(bad_updates, steps, norms, recent) == {peer_id(n): "huge" for n in rejected}


@pytest.mark.parametrize("norm", [math.inf, math.nan])
def test_an_update_that_is_not_finite_is_no_measure_for_the_others(norm):
    assert judge(bad_updates, [10] * 3, [1, norm, 1000]) == {peer_id(1): "non-finite", peer_id(2): "huge"}


def test_an_order_ends_the_comparison_with_earlier_rounds():
    assert not judge(bad_updates, [10], [1e6], ONE, orders=1)
    assert not judge(bad_updates, [10, 10], [1, 0.01], ONE, orders=1), "a remainder beside a newcomer"
    assert judge(recent_size, [10], [1e-3], ONE, orders=1) == UpdateSize(-9, 10)


def test_the_recent_size_rises_at_once_and_falls_slowly():
    assert judge(recent_size, [10, 10, 10, 1], [3, 7, 20, 0.1], ONE) == UpdateSize(3, 10)
    assert judge(recent_size, [10], [1e-3], ONE) == ONE
    assert judge(recent_size, [10], [1e-3], ONE, round=HALVING_ROUNDS) == UpdateSize(-1, 10)
    assert judge(recent_size, [10], [0], ONE, round=HALVING_ROUNDS) == ONE
    assert judge(recent_size, [10], [0]) is None


def test_a_lone_peer_is_held_to_its_own_earlier_rounds():
    table = Table(A)
    for norm in (1, 1e6):
        table.finish(A)
        table.complete(norms={A: norm})
    assert table.head(A).round == 1
