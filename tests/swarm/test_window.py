"""How many chunks a sender keeps in flight."""

import pytest

from peer.swarm.window import Window, limit


def fill(window, now):
    sent = 0
    while window.is_open:
        window.sent(now)
        sent += 1
    return sent


def size_after(chunks_a_second, *round_trips):
    window = Window(chunks_a_second, senders=4)
    for round_trip in round_trips:
        for _ in range(fill(window, 0)):
            window.answered(round_trip)
    return fill(window, 0)


@pytest.mark.parametrize(("rate", "round_trip", "size"), [(10, 0.01, 2), (100, 0.02, 6), (100, 0.2, 33)])
def test_it_grows_with_speed_and_distance(rate, round_trip, size):
    assert size_after(rate, round_trip) == size


def test_a_hiccup_changes_nothing():
    assert size_after(100, 0.2, 5.0) == size_after(100, 5.0, 0.2) == size_after(100, 0.2)


def test_it_stays_within_what_a_reducer_accepts():
    assert size_after(10**6, 1.0) == limit(4)
