"""The learning rate at known points of a run."""

import pytest

from peer.config.spec import InnerSpec
from peer.inner.optimizer import learning_rate


@pytest.mark.parametrize(
    ("changes", "step", "expected"),
    [
        ({}, 0, 0.05),
        ({}, 9, 0.5),
        ({}, 19, 1),
        ({}, 19.5, 1),
        ({}, 20, 1),
        ({}, 40, 0.1 + 0.9 * 0.8535534),
        ({}, 60, 0.55),
        ({}, 100, 0.1),
        ({}, 150, 0.1),
        ({"decay_rounds": 4}, 30, 0.55),
        ({"decay_rounds": 4}, 55, 0.1),
        ({"decay_rounds": 2}, 20, 0.1),
        ({"schedule": "wsd"}, 9, 0.5),
        ({"schedule": "wsd"}, 84, 1),
        ({"schedule": "wsd"}, 92, 0.55),
        ({"schedule": "wsd"}, 100, 0.1),
        ({"schedule": "wsd"}, 150, 0.1),
        ({"warmup_steps": 0}, 0, 1),
        ({"warmup_steps": 200}, 99, 0.5),
    ],
)
def test_warm_up_then_the_schedule_then_flat(changes, step, expected):
    inner = InnerSpec(**{"steps": 10, "lr": 0.5, "warmup_steps": 20} | changes)
    assert learning_rate(inner, 10, int(step // 10), step % 10 / 10) == pytest.approx(expected * 0.5)
