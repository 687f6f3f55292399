import asyncio
import socket
import tracemalloc
from contextlib import asynccontextmanager

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dht.channel import MAX_UNSENT_BYTES, Channel, NetworkError, Traffic
from tests.dht.loopback import PATIENCE, in_loop


@asynccontextmanager
async def channel_and_socket(timeout=PATIENCE, traffic=None):
    ours, theirs = socket.socketpair()
    reader, writer = await asyncio.open_connection(sock=ours)
    with theirs, Channel("peer", reader, writer, timeout, traffic or Traffic()) as channel:
        yield channel, theirs


@in_loop
async def test_frames_are_length_prefixed_and_counted():
    traffic = Traffic()
    async with channel_and_socket(traffic=traffic) as (channel, other):
        await channel.send(b"ab", memoryview(b"c"))
        assert other.recv(100) == b"\0\0\0\3abc"
        other.sendall(b"\0\0\0\0\0\0\0\2hi")
        assert [await channel.receive(2), await channel.receive(2)] == [b"", b"hi"]
    assert traffic == Traffic(sent=7, received=10)


@pytest.mark.parametrize("length", [101, 2**32 - 1])
@in_loop
async def test_an_oversized_frame_is_refused_on_its_length_alone(length):
    async with channel_and_socket() as (channel, other):
        other.sendall(length.to_bytes(4, "big"))
        with pytest.raises(NetworkError, match="over the limit"):
            await channel.receive(100)


@pytest.mark.parametrize(("sent", "may_idle"), [(b"", False), (b"\0\0", False), (b"\0\0\0\5abc", True)])
@in_loop
async def test_silence_ends_at_the_deadline(sent, may_idle):
    async with channel_and_socket(timeout=0.01) as (channel, other):
        other.sendall(sent)
        with pytest.raises(NetworkError, match="silent"):
            await channel.receive(100, may_idle=may_idle)


@in_loop
async def test_a_channel_that_may_idle_outlasts_the_deadline_between_frames():
    async with channel_and_socket(timeout=0.01) as (channel, other):
        asyncio.get_running_loop().call_later(0.05, other.sendall, b"\0\0\0\1x")
        assert await channel.receive(100, may_idle=True) == b"x"


@in_loop
async def test_a_peer_that_stops_reading_costs_bounded_time_and_memory():
    async with channel_and_socket(timeout=0.01) as (channel, _):
        with pytest.raises(NetworkError, match="silent"):
            await channel.wait_for_close()
        with pytest.raises(NetworkError, match="silent"):
            await channel.send(bytes(MAX_UNSENT_BYTES))
        channel.post(bytes(MAX_UNSENT_BYTES))
        with pytest.raises(NetworkError, match="stopped reading"):
            channel.post(b"x")


@in_loop
async def test_closing_wakes_the_reader_and_refuses_writes():
    async with channel_and_socket() as (channel, _):
        asyncio.get_running_loop().call_soon(channel.close)
        with pytest.raises(NetworkError, match="closed"):
            await channel.receive(100, may_idle=True)
        with pytest.raises(NetworkError, match="closed"):
            await channel.send(b"x")


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.binary(max_size=20), max_size=4), st.binary(max_size=12), st.integers(0, 6))
@in_loop
async def test_any_bytes_give_whole_frames_and_then_a_network_error(frames, junk, cut):
    data = b"".join(len(frame).to_bytes(4, "big") + frame for frame in frames) + junk
    data = data[: max(len(data) - cut, 0)]
    async with channel_and_socket() as (channel, other):
        other.sendall(data)
        other.close()
        tracemalloc.start()
        try:
            while len(data) >= 4 and (size := int.from_bytes(data[:4], "big")) <= min(16, len(data) - 4):
                assert await channel.receive(16) == data[4 : 4 + size]
                data = data[4 + size :]
            with pytest.raises(NetworkError):
                await channel.receive(16)
            assert tracemalloc.get_traced_memory()[1] < 2**20
        finally:
            tracemalloc.stop()
