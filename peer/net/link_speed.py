"""Measures this peer's link, so that nobody has to state a bandwidth.

Only a peer that could be in the core needs to know. It times a short exchange with each of up to three core
peers, and both sides keep the result. An exchange shows the slower of the two links, and other traffic makes
it seem slower still. So every figure is a lower bound, and the highest counts. An all-reduce gives one more.

Each side sends bursts of doubling size, until one takes a while or is half an update. That never leaves more
than about a second of data in a slow link's queue. The network service owns one `LinkMeter`.
"""

import asyncio
import struct
import time
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from dht.channel import Channel, NetworkError
from peer.errors import PeerFault
from peer.protocol.planning import salted_hash

if TYPE_CHECKING:
    from peer.net.service import NetworkService

SMALLEST_UPDATE_BYTES = 256 * 1024  # Below this, no link is slow enough to matter.
FRAME_BYTES = 32 * 1024
MAX_BURST_BYTES = 8 * 1024 * 1024
ENOUGH_SECONDS = 0.4  # for one burst
PEERS_ASKED = 3
FRESH_SECONDS = 1800.0
DATA, END_OF_BURST, RESULT, GO = b"d", b"e", b"r", b"1"
_MBPS = struct.Struct(">d")


class Sample(NamedTuple):
    up: float  # in Mbit/s
    down: float
    at: float


class LinkMeter:
    def __init__(self, service: "NetworkService") -> None:
        self._service, self._machine = service, service.machine
        self._samples: dict[str, Sample] = {}  # the newest with each peer, and our last all-reduce's
        self._busy = False  # Two exchanges at once would halve both results.

    async def run(self) -> None:
        machine, me = self._machine, self._service.node.peer_id
        if machine.links.own.mbps or machine.rules.update_bytes < SMALLEST_UPDATE_BYTES:
            return
        while True:
            await asyncio.sleep(0.2)
            since = time.monotonic() - FRESH_SECONDS
            fresh = {peer: each for peer, each in self._samples.items() if each.at > since}
            asked = sorted(machine.links.core(), key=lambda peer: salted_hash(me, peer))[:PEERS_ASKED]
            due = [peer for peer in asked if peer not in fresh] if machine.listens else []
            if due and machine.round and not (self._busy or machine.is_syncing):
                await self._ask(due[0])
            elif asked and fresh and not due:
                self._samples = fresh
                mbps = min(max(each.up for each in fresh.values()), max(each.down for each in fresh.values()))
                machine.measured(float(f"{min(max(mbps, 1e-3), 1e6):.3g}"))

    def passed(self, sent: int, received: int, seconds: float) -> None:
        """An all-reduce has moved this many bytes."""
        if seconds >= ENOUGH_SECONDS:
            self._keep("", 8e-6 * sent / seconds, 8e-6 * received / seconds)

    def _keep(self, peer: str, up: float, down: float) -> None:
        if not peer or self._machine.links.is_invited(peer):
            self._samples[peer] = Sample(up, down, time.monotonic())

    async def _ask(self, peer: str) -> None:
        self._busy, pause = True, 5.0
        with (
            suppress(NetworkError, PeerFault),
            await self._service.connections.dial(
                peer, "speed", self._machine.rules.timeout_seconds
            ) as channel,
        ):
            if await channel.receive(len(GO)) == GO:
                self._keep(peer, await self._send(channel), await self._receive(channel))
            # It is busy, perhaps asking us. So each peer pauses for a time of its own.
            pause = salted_hash(peer, str(time.monotonic()))[0] / 256
        self._busy = False
        await asyncio.sleep(pause)

    async def serve(self, channel: Channel) -> None:
        if self._busy or channel.peer not in self._machine.links.statuses:
            await channel.send(b"")
        else:
            self._busy = True
            try:
                async with asyncio.timeout(self._machine.rules.timeout_seconds):
                    await channel.send(GO)
                    down = await self._receive(channel)
                    self._keep(channel.peer, await self._send(channel), down)
            except TimeoutError:
                return
            finally:
                self._busy = False
        await channel.wait_for_close()

    async def _send(self, channel: Channel) -> float:
        async def burst(size: int) -> float:
            began = time.monotonic()
            for _ in range(size // FRAME_BYTES):
                await channel.send(DATA, bytes(FRAME_BYTES))
            await channel.send(END_OF_BURST)
            await channel.receive(0)
            return time.monotonic() - began

        round_trip, size = min([await burst(0) for _ in range(2)]), FRAME_BYTES
        most = min(self._machine.rules.update_bytes // 2, MAX_BURST_BYTES)
        while (seconds := await burst(size)) - round_trip < ENOUGH_SECONDS and 2 * size <= most:
            size *= 2
        mbps = 8e-6 * size / max(seconds - round_trip, seconds / 2)
        await channel.send(RESULT, _MBPS.pack(mbps))
        return mbps

    async def _receive(self, channel: Channel) -> float:
        for _ in range(4 * MAX_BURST_BYTES // FRAME_BYTES):
            frame = await channel.receive(1 + FRAME_BYTES)
            if frame == END_OF_BURST:
                await channel.send(b"")
            elif frame[:1] == RESULT and len(frame) == 1 + _MBPS.size:
                mbps: float = _MBPS.unpack(frame[1:])[0]
                return mbps if mbps > 0 else 0.0
        raise PeerFault("sent too much in a test of the link")
