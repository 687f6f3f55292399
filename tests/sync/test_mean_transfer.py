"""A donor's uplink, shared equally among the downloads whose turn it is, on a simulated clock."""

import asyncio
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest

from peer.outer.encoding import CHUNK_VALUES
from peer.sync import mean_transfer
from peer.sync.send_window import SendWindow
from tests.dht.loopback import in_loop
from tests.outer.samples import encoded, encoding_of

CHUNKS, TICK = 4000, 0.01


@pytest.fixture
def finish_times(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(mean_transfer, "time", clock)

    def run(uplink, downlinks):
        """Speeds are in chunks a second."""
        queue, ends = mean_transfer.DownloadQueue(), []
        downloads = [SimpleNamespace(speed=speed, got=0.0, stack=ExitStack()) for speed in downlinks]
        for each in downloads:
            each.turn = each.stack.enter_context(queue.place())
        while downloads:
            clock.now += TICK
            served, left = sorted((d for d in downloads if d.turn.is_set()), key=lambda d: d.speed), uplink
            for at, each in enumerate(served):
                speed = min(each.speed, left / (len(served) - at))
                before, each.got, left = each.got, each.got + speed * TICK, left - speed
                for _ in range(int(each.got) - int(before)):
                    queue.acknowledged(1)
                if each.got >= CHUNKS:
                    each.stack.close()
                    downloads.remove(each)
                    ends.append(clock.now)
        return ends

    return run


def test_where_the_donor_is_the_limit_most_peers_are_done_long_before_the_last(finish_times):
    ends = finish_times(100, [100] * 16)
    assert ends[-1] < 1.01 * 640
    assert ends[7] < 0.55 * 640


def test_where_the_peers_are_the_limit_nobody_waits_for_long(finish_times):
    assert finish_times(10_000, [50] * 32)[-1] < 1.05 * 80


def test_slow_peers_at_the_front_do_not_keep_the_link_idle(finish_times):
    ends = finish_times(100, [5, 5, 100, 100, 100, 100])
    assert ends[3] < 1.25 * 160


@in_loop
async def test_a_peer_that_waits_gets_only_enough_to_keep_its_stream_alive(monkeypatch):
    monkeypatch.setattr(mean_transfer, "MAX_SECONDS", 3600)
    encoding = encoding_of("int8", 6 * CHUNK_VALUES)
    mean, queue = encoded(encoding, np.ones(encoding.values, np.float32)), mean_transfer.DownloadQueue()

    async def send(timeout):
        frames = []

        async def record(frame):
            frames.append(bytes(frame))

        channel = SimpleNamespace(timeout=timeout, send=record, receive=lambda _: asyncio.sleep(0))
        return frames, asyncio.create_task(queue.send_mean(channel, SendWindow(), encoding, mean))

    with queue.place():  # a download that is ahead of both
        (waiting, patient), (kept_alive, impatient) = await send(3600), await send(0.1)
        await impatient
        assert len(waiting) == mean_transfer.UNQUEUED_CHUNKS
    await patient
    assert b"".join(waiting) == b"".join(kept_alive) == bytes(mean)
