"""A volunteer's caps on speed, traffic and hours, by a clock that the test sets."""

import math
from datetime import datetime

import pytest

from dht import channel, limits
from dht.channel import NetworkError
from dht.limits import SMALL_BYTES, TrafficLimits
from peer.config.machine import load_machine
from peer.errors import BadInput
from peer.runtime import caps
from peer.runtime.caps import COUNT_FILE, UsageCaps, next_start
from peer.storage.folder import PeerFolder
from tests.dht.loopback import in_loop
from tests.dht.test_channel import channel_and_socket


@pytest.fixture
def start(tmp_path, monkeypatch):
    """As a new process would."""

    def start(clock, **flags):
        monkeypatch.setattr(caps, "LIMITS", TrafficLimits())
        return UsageCaps(load_machine(None, flags), PeerFolder(tmp_path), lambda: datetime(*clock))

    return start


@pytest.mark.parametrize(
    ("hours", "now", "expected"),
    [
        ("22:00-07:00", (31, 22, 0), None),
        ("22:00-07:00", (31, 6, 59), None),
        ("22:00-07:00", (31, 7, 0), (31, 22, 0)),
        ("9:30 \N{EN DASH} 17:00", (30, 17, 0), (31, 9, 30)),
        ("18:00-24:00", (30, 23, 59), None),
        ("18:00-24:00", (30, 0, 0), (30, 18, 0)),
    ],
)
def test_hours_may_cross_midnight(hours, now, expected):
    assert next_start(hours, datetime(2027, 1, *now, 30)) == (expected and datetime(2027, 1, *expected))


@pytest.mark.parametrize("hours", ["22-7", "22:00", "25:00-07:00", "07:00-07:00", "10pm-7am"])
def test_other_hours_are_refused(hours):
    with pytest.raises(BadInput, match="like 22:00-07:00"):
        load_machine(None, {"hours": hours})


def test_the_months_count_outlasts_a_restart_and_ends_with_the_month(start):
    clock = [2026, 12, 30]
    for _ in range(2):
        usage = start(clock, max_gb_per_month=1, hours="00:00-23:00")
        assert usage.pause() is None
        caps.LIMITS.used_bytes += 0.495e9
        usage.save()
    usage = start(clock, max_gb_per_month=1, hours="22:00-23:00")
    assert str(usage.pause()).endswith(
        "1 GB for the month (--max-gb-per-month). It pauses until 22:00 on 01 Jan 2027"
    )
    usage = start(clock, max_gb_per_month=1)
    assert usage.pause(syncing=True) is None, "a sync may use the last of it"
    assert start(clock, max_gb_per_month=2).pause() is None

    usage = start(clock, max_gb_per_month=1)
    clock[:] = 2027, 1, 1
    assert usage.pause() is start(clock, max_gb_per_month=1).pause() is None


@pytest.mark.parametrize(
    "content", ["", "[]", '{"month": 3, "bytes": 9e9}', '{"bytes": NaN}', '{"bytes": 1e999}']
)
def test_a_damaged_count_begins_again(start, tmp_path, content):
    (tmp_path / COUNT_FILE).write_text(content)
    assert start([2027, 1, 1], max_gb_per_month=1).pause() is None


def test_large_frames_are_paced_in_each_direction_and_small_ones_pass(monkeypatch):
    monkeypatch.setattr(limits.time, "monotonic", lambda: 100.0)
    link = TrafficLimits()
    link.mbps = 8
    waits = [link.charge(10**6, outgoing=True) for _ in range(3)]
    assert waits == pytest.approx([1.04, 2.08, 3.12], rel=0.03)
    assert link.charge(SMALL_BYTES, outgoing=True) == 0
    assert link.charge(10**6, outgoing=False) == pytest.approx(1.04, rel=0.1)


@in_loop
async def test_at_the_cap_a_channel_carries_only_small_frames(monkeypatch):
    monkeypatch.setattr(channel, "LIMITS", link := TrafficLimits())
    link.max_bytes, large = 10_000, bytes(10_000)
    async with channel_and_socket(timeout=0.2) as (ours, theirs):
        await ours.send(large)
        await ours.send(b"small")
        with pytest.raises(NetworkError, match="cap on traffic"):
            await ours.send(large)
        theirs.sendall(len(large).to_bytes(4) + large)
        with pytest.raises(NetworkError, match="cap on traffic"):
            await ours.receive(math.inf)
