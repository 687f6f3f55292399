"""How many chunks a sender keeps in flight."""

from collections import deque

import pytest

from peer.sync.allreduce import limit, window
from peer.sync.send_window import SendWindow

CHUNK = 66_000


@pytest.mark.parametrize(("rate", "round_trip", "size"), [(10, 0.01, 2), (100, 0.02, 8), (100, 0.2, 35)])
def test_it_grows_with_speed_and_distance(rate, round_trip, size):
    assert window(rate, round_trip, senders=4) == size


def test_it_stays_within_what_a_reducer_accepts():
    assert window(10**6, 1.0, senders=4) == limit(4)


def transfer(window, mbps, round_trip, chunks, now=0.0):
    """Through an endless queue. Returns the time at the end, and how long each chunk stood in that queue."""
    acks, waits, free_at = deque(), [], now
    while len(waits) < chunks or acks:
        if len(waits) < chunks and window.has_room:
            window.sent(CHUNK, now)
            waits.append(max(free_at - now, 0))
            free_at = max(free_at, now) + 8e-6 * CHUNK / mbps
            acks.append(free_at + round_trip)
        else:
            window.acknowledged(now := max(now, acks.popleft()))
    return now, waits


@pytest.mark.parametrize("round_trip", [0.001, 0.03, 0.15, 0.6])
@pytest.mark.parametrize("mbps", [2, 20, 200])
def test_a_transfer_fills_any_link_and_keeps_its_queue_short(mbps, round_trip):
    window, chunks, one = SendWindow(), 100 * mbps, 8e-6 * CHUNK / mbps
    first, _ = transfer(window, mbps, round_trip, chunks)
    assert first < chunks * one + 12 * round_trip + 0.1
    second, waits = transfer(window, mbps, round_trip, chunks, first + 900)
    assert second - first - 900 < 1.01 * chunks * one + round_trip
    assert max(waits[chunks // 10 :]) < 0.035 + one


@pytest.mark.parametrize(("mbps", "round_trip"), [(20, 0.4), (4, 0.03), (100, 0.03)])
def test_it_follows_a_link_that_changes(mbps, round_trip):
    window, chunks, one = SendWindow(), 100 * mbps, 8e-6 * CHUNK / mbps
    changed, _ = transfer(window, 20, 0.03, 1000)
    settled, _ = transfer(window, mbps, round_trip, chunks, changed)
    end, waits = transfer(window, mbps, round_trip, chunks, settled)
    assert end - settled < 1.05 * chunks * one + round_trip
    assert max(waits[chunks // 10 :]) < 0.2 + one
