"""What `auto` gives for the outer step."""

import pytest

from peer.config.loading import load_spec
from peer.config.spec import OuterSpec
from peer.outer.optimizer import outer_rates

AUTO, LATE = OuterSpec(), 1000


@pytest.mark.parametrize("round", [1, 2, LATE])
def test_a_lone_peer_takes_its_own_steps_unchanged(round):
    assert outer_rates(AUTO, round, [12_345]) == (1.0, 0.0)


def test_a_large_peer_among_tiny_ones_is_nearly_alone():
    assert outer_rates(AUTO, LATE, [10_000] + [10] * 7)[1] < 0.01


def test_momentum_rises_with_the_swarm_up_to_the_papers():
    momenta = [outer_rates(AUTO, LATE, [100] * peers)[1] for peers in (2, 4, 8, 16, 128)]
    assert momenta == pytest.approx([2 / 5, 2 / 3, 14 / 17, 0.9, 0.9])


def test_a_sparse_mean_gets_less_momentum_as_it_has_a_gain_of_its_own():
    momenta = [outer_rates(OuterSpec(codec="topk"), LATE, [100] * peers)[1] for peers in (1, 4, 8, 64, 128)]
    assert momenta == pytest.approx([0, 1 / 3, 0.5, 0.2, 0], abs=1e-3)


def test_momentum_warms_up():
    assert [outer_rates(AUTO, round, [100] * 64)[1] for round in (1, 4, 12)] == pytest.approx(
        [0.2, 0.5, 0.75]
    )


@pytest.mark.parametrize("tokens", [[1], [5, 7], [9] * 64])
@pytest.mark.parametrize("round", [1, LATE])
def test_numbers_are_used_as_given(round, tokens):
    assert outer_rates(OuterSpec(lr=0.7, momentum=0.9), round, tokens) == (0.7, 0.9)
    assert outer_rates(OuterSpec(lr=3), round, tokens)[0] == 3
    assert outer_rates(OuterSpec(momentum=0), round, tokens) == (1, 0)


@pytest.mark.parametrize("outer", [OuterSpec(lr=0.7), OuterSpec(momentum=0.9)])
@pytest.mark.parametrize(("peers", "gain"), [(1, 1), (4, 3)])
def test_an_auto_beside_a_number_keeps_the_gain(outer, peers, gain):
    lr, momentum = outer_rates(outer, LATE, [100] * peers)
    assert lr / (1 - momentum) == pytest.approx(gain)


@pytest.mark.parametrize("size", ["60m", "150m", "400m"])
def test_the_papers_presets_keep_the_papers_numbers(size):
    assert outer_rates(load_spec(f"paper-{size}", []).outer, 1, [1]) == (0.7, 0.9)
