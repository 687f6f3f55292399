"""How many chunks a sender keeps in flight."""

import pytest

from peer.sync.allreduce import limit, window


@pytest.mark.parametrize(("rate", "round_trip", "size"), [(10, 0.01, 2), (100, 0.02, 8), (100, 0.2, 35)])
def test_it_grows_with_speed_and_distance(rate, round_trip, size):
    assert window(rate, round_trip, senders=4) == size


def test_it_stays_within_what_a_reducer_accepts():
    assert window(10**6, 1.0, senders=4) == limit(4)
