"""Pins the streams' names, and their frames in order. The rule of test_golden.py holds here too."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import torch

from dht.channel import NetworkError
from dht.node import Node
from peer import DiLoCo
from peer.net.file_transfer import FileServer, digest_of
from peer.protocol.orders import NO_ADMIN_LOG
from peer.sync.state_sync import StateSyncClient, StateSyncServer, rules_of
from tests.dht.loopback import LOOPBACK, in_loop
from tests.storage.samples import Stored

HERE = Path(__file__).parent / "v1"


class Replay:
    """A channel whose other end is a recorded peer. A line is a speaker, and a frame as text or hex."""

    def __init__(self, name, role):
        self.left, self._role = [], role
        for line in (HERE / "streams" / f"{name}.txt").read_text().splitlines():
            speaker, form, frame = line.split(" ", 2)
            self.left.append((speaker, bytes.fromhex(frame) if form == "hex" else json.loads(frame).encode()))

    peer = "recorded"

    async def send(self, *parts):
        assert (self._role, b"".join(parts)) == self.left.pop(0)

    async def receive(self, max_bytes, may_idle=False):
        if not self.left:
            raise NetworkError("closed the connection")
        speaker, frame = self.left.pop(0)
        assert speaker != self._role
        assert len(frame) <= max_bytes
        return frame

    async def wait_for_close(self):
        pass


async def join(replica, channel):
    """Fetches the checkpoint of round 0 and the entry of round 1, and asks in vain for the next."""

    async def on_replica_thread(function, *args):
        return function(*args)

    catch_up = StateSyncClient(
        replica, rules_of(replica), on_replica_thread, *[lambda _: None] * 2, lambda: NO_ADMIN_LOG
    )
    await catch_up.fetch(channel, lambda: 2)


@in_loop
async def test_a_newcomer_fetches_from_a_recorded_donor(tmp_path):
    await join(replica := Stored(tmp_path), channel := Replay("fetch", "asker"))
    assert channel.left == []
    head = json.loads((HERE / "pins.json").read_text())["folder head"]
    assert [replica.head.round, replica.head.commit, replica.head.state] == head


@in_loop
async def test_a_donor_serves_a_recorded_newcomer(tmp_path):
    replica = Stored(shutil.copytree(HERE / "folder", tmp_path / "folder")).restarted()
    with suppress(NetworkError):
        await StateSyncServer(replica, None).serve(channel := Replay("fetch", "server"))
    assert channel.left == []


@in_loop
async def test_a_file_server_gives_a_listing_then_the_rest_of_a_file_and_nothing_that_it_lacks():
    file = HERE / "tokenizer.json"
    file_server, channel = FileServer({"tokenizer": (file, digest_of(file))}), Replay("files", "server")
    while channel.left:
        await file_server.serve(channel)
    file_server.close()


def test_the_streams_that_a_peer_serves(tmp_path, monkeypatch):
    served, serve = set(), Node.serve
    monkeypatch.setattr(Node, "serve", lambda node, name, *rest: served.add(name) or serve(node, name, *rest))
    model = torch.nn.Linear(1, 1)
    options = {"inner_steps": 1, "dir": tmp_path, "host_maddrs": LOOPBACK, "quiet": True}
    with DiLoCo(model, torch.optim.SGD(model.parameters()), name="streams", **options):
        run = json.loads((tmp_path / "run.json").read_text())["run_id"]
    purposes = "control", "bulk", "fetch", "files", "probe", "news", "last-news", "status"
    assert served >= {"/diloco-peer/meet", *(f"/diloco-peer/2/{run}/{purpose}" for purpose in purposes)}
