"""Uploads and tests of a link, between two real daemons."""

import asyncio
import os
import tempfile
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from dht.channel import NetworkError
from peer.errors import PeerFault
from peer.net.link_speed import LinkMeter
from peer.protocol.commit import Member
from peer.protocol.machine import StateMachine
from peer.protocol.messages import UpdateInfo
from peer.protocol.verdicts import decode_norm
from peer.storage.files import Spool
from peer.sync import uploads
from peer.sync.send_window import SendWindow
from peer.sync.spot_checks import SpotChecker
from peer.sync.uploads import UploadRequest, UploadServer, upload
from tests.dht.loopback import PATIENCE, in_loop, nodes
from tests.outer.samples import chunks_of, encoding_of, update_of
from tests.protocol.samples import CORPUS, ROOT, RULES, STATE, digest, offer

ENCODING = encoding_of("fp32", 100_000)
REQUEST = UploadRequest(UpdateInfo(offer().contribution, 0, ROOT.id, STATE, 1), "session")


class Update:
    """Notes which chunks are sent, and breaks off before one."""

    def __init__(self, breaks_at=None, spoils=None):
        self.whole, self.sent = update_of(ENCODING, np.ones(100_000, np.float32)), []
        self.encoding, self.request = ENCODING, self.whole.request
        self._breaks_at, self._spoils = breaks_at, spoils

    def chunk(self, index):
        if index == self._breaks_at:
            raise NetworkError("cut")
        self.sent.append(index)
        return b"short" if index == self._spoils else self.whole.chunk(index)


def temporary_file():
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


@asynccontextmanager
async def core_peer(monkeypatch, open_file=temporary_file):
    one_at_a_time = property(lambda window: not window._sent)
    monkeypatch.setattr(SendWindow, "has_room", one_at_a_time)  # so that a chunk that was sent has arrived
    async with nodes(2) as (core, edge):
        machine = StateMachine(core.peer_id, RULES, 0.0)
        machine.moved(ROOT, STATE)
        machine.link_up(edge.peer_id)
        machine.poll()
        server = UploadServer(
            machine,
            lambda event, *args: event(*args),
            ENCODING,
            lambda: Spool(open_file),
            print,
            SpotChecker(print),
        )

        async def serve(channel):
            with suppress(PeerFault):
                await server.serve(channel)

        async def send(update, request=REQUEST):
            with suppress(NetworkError), await edge.open(core.peer_id, "/upload", PATIENCE) as channel:
                return await upload(channel, request, update, SendWindow(), lambda: None)

        await core.serve("/upload", serve, PATIENCE)
        await edge.connect(core.peer_id, core.addresses)
        member = Member(edge.peer_id, 100, 10, CORPUS, core.peer_id)
        yield SimpleNamespace(
            send=send, held=machine.uploads.held, server=server, member=member, machine=machine
        )


@in_loop
async def test_a_broken_upload_resumes_and_a_whole_one_is_not_sent_again(monkeypatch):
    async with core_peer(monkeypatch) as core:
        first, second, third = Update(breaks_at=3), Update(), Update()
        assert not await core.send(first)
        assert not core.held
        assert await core.send(second)
        assert await core.send(third)
    assert (first.sent + second.sent, third.sent) == (list(range(ENCODING.chunks)), [])
    (stored,) = core.server.updates_of([core.member], None)
    assert [stored.chunk(index) for index in range(ENCODING.chunks)] == chunks_of(first.whole)
    assert decode_norm(core.held[core.member.peer][1]) == pytest.approx(100_000**0.5, rel=0.01)


@in_loop
async def test_a_restarted_peers_upload_is_not_spliced_onto_its_last(monkeypatch):
    async with core_peer(monkeypatch) as core:
        await core.send(Update(breaks_at=3))
        assert await core.send(again := Update(), replace(REQUEST, session="another"))
    assert again.sent == list(range(ENCODING.chunks))


@in_loop
async def test_a_malformed_upload_or_one_from_another_branch_is_not_held(monkeypatch):
    async with core_peer(monkeypatch) as core:
        assert not await core.send(Update(spoils=2))
        foreign = replace(REQUEST, update=replace(REQUEST.update, commit=digest("elsewhere")))
        assert not await core.send(refused := Update(), foreign)
    assert (core.held, refused.sent) == ({}, [])


@pytest.mark.parametrize("fits", [True, False])
@in_loop
async def test_with_a_full_disk_a_core_peer_holds_only_what_fits_in_memory_or_leaves_the_core(
    monkeypatch, fits
):
    monkeypatch.setattr(uploads, "MAX_BYTES_IN_MEMORY", 400_000 if fits else 200_000)
    async with core_peer(monkeypatch, lambda: os.open(os.devnull, os.O_RDONLY)) as core:
        delivered = await core.send(Update())
    core.machine.poll()
    assert (bool(delivered), bool(core.held), core.machine.tier.core) == (fits, fits, fits)


@in_loop
async def test_both_ends_of_a_link_learn_of_its_slower_direction():
    """A pause before each frame sets an upper limit on the speed, whatever the machine's load."""

    def meter(node, other):
        links = SimpleNamespace(statuses={other.peer_id: None}, is_invited=lambda _: True)
        machine = SimpleNamespace(rules=replace(RULES, update_bytes=2**20), links=links)
        return LinkMeter(SimpleNamespace(machine=machine, connections=SimpleNamespace(dial=dial)))

    async def dial(peer, _kind, timeout):
        channel = await asker.open(peer, "/speed", timeout)
        send = channel.send

        async def send_slowly(*parts):
            await asyncio.sleep(8 * sum(map(len, parts)) / 4e6)
            await send(*parts)

        channel.send = send_slowly
        return channel

    async with nodes(2) as (asker, answerer):
        ours, theirs = meter(asker, answerer), meter(answerer, asker)
        await answerer.serve("/speed", theirs.serve, PATIENCE)
        await asker.connect(answerer.peer_id, answerer.addresses)
        await ours._ask(answerer.peer_id)
    here, there = ours._samples[answerer.peer_id], theirs._samples[asker.peer_id]
    assert (here.up, here.down) == (there.down, there.up)
    assert 0 < here.up <= 2 * 4
