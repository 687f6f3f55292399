"""Shards follow the peers' stated bandwidths."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from peer.protocol.planning import cut_shards


def sizes(speeds, chunks=120, others=0):
    shards = cut_shards(dict(enumerate(speeds)), len(speeds) + others, chunks)
    assert [chunk for shard in shards for chunk in range(shard.start, shard.stop)] == list(range(chunks))
    assert all(shard.start < shard.stop for shard in shards)
    return [
        sum(shard.stop - shard.start for shard in shards if shard.reducer == i) for i in range(len(speeds))
    ]


def seconds(speeds, sizes):
    """Each sends all but its own shard, and its shard's mean to everybody else."""
    return max(
        (sum(sizes) - own + own * (len(sizes) - 1)) / speed for speed, own in zip(speeds, sizes, strict=True)
    )


@pytest.mark.parametrize(
    ("speeds", "expected"),
    [
        ([None] * 4, [30] * 4),
        ([100, 20, 100, 100], [40, 0, 40, 40]),
        ([None, 20, None, None], [40, 0, 40, 40]),
        ([20, 20, 20, None], [30] * 4),
        ([None, None, None, 1000], [0, 0, 0, 120]),
        ([5, 500], [60, 60]),
    ],
)
def test_a_slow_link_carries_only_its_own_gradient(speeds, expected):
    assert sizes(speeds) == expected


@pytest.mark.parametrize("speeds", [(100, 80, 60, 20), (10, 12, 14, 16), (50, 50, 70), (30, 90, 100)])
def test_no_other_split_is_faster(speeds):
    splits = (split for split in itertools.product(range(25), repeat=len(speeds) - 1) if sum(split) <= 24)
    best = min(seconds(speeds, [*split, 24 - sum(split)]) for split in splits) / 24
    assert seconds(speeds, sizes(speeds, 24_000)) / 24_000 <= best * 1.001


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.none() | st.floats(1e-3, 1e6), min_size=1, max_size=20),
    st.integers(1, 10**6),
    st.integers(0, 3),
)
def test_any_speeds_tile_the_gradient(speeds, chunks, others):
    assert sum(sizes(speeds, chunks % 3000 + 1, others)) == chunks % 3000 + 1
