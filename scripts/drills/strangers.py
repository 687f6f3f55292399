"""A public run of real peers on loopback: what its checks cost, and what a crowd of new keys does to it."""

import asyncio
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import psutil

from dht.addresses import split_invitation
from dht.channel import NetworkError
from dht.node import Node
from peer.config.spec import RunSpec, run_id
from peer.net.handshake import Hello, meet, stream
from peer.outer.encoding import Encoding
from peer.outer.spot_check import Reference
from peer.protocol import messages
from peer.protocol.messages import Contribution, Phase, Status, UpdateInfo, Work
from peer.runtime.gradients import GradientSampler
from peer.storage.folder import PeerFolder
from peer.sync.uploads import UPLOAD_REQUEST, UploadRequest
from scripts.common.swarms import config_flags
from tests.processes.faults import around
from tests.processes.lab import Lab, Peer, assert_one_history

PARAMETERS = 115_136  # of `tiny`
STEPS, ROUNDS = 50, 10


def time_checks(path: Path) -> None:
    """Planted in the core peer."""

    def timed(work: Any, *args: Any) -> Any:
        began, result = time.monotonic(), work(*args)
        with path.open("a") as file:
            print(time.time(), time.monotonic() - began, file=file)
        return result

    around(GradientSampler, "reference")(timed)
    around(Reference, "examine")(timed)


async def misbehave(number: int, core: Peer, spec: RunSpec) -> None:
    """In each round it claims to have finished, and uploads zeros, or noise, or an update without its end."""
    run, encoding = run_id(spec), Encoding(spec.outer, PARAMETERS)
    values = np.random.default_rng(number).standard_normal(PARAMETERS, np.float32) * (number % 3) / 100
    chunks = [
        encoding.update_codec.encode(values[encoding.value_span(each)]) for each in range(encoding.chunks)
    ]
    async with await Node.start() as node:
        await meet(node, core.id, [split_invitation(core.address)[0]], Hello(run_id=run, session="stranger"))
        with await node.open(core.id, stream(run, "control"), 60) as control:
            seen, upload = None, None
            while True:
                status = messages.decode(await control.receive(messages.MAX_MESSAGE_BYTES))
                if not (isinstance(status, Status) and (head := status.head)):
                    continue
                await control.send(messages.encode(Status(head, Work.DONE, Phase.IDLE, False, via=core.id)))
                if head != seen:
                    seen = head
                    if upload:
                        upload.close()
                    update = UpdateInfo(
                        Contribution(10**9, 10**6, "0" * 64, 0), head.round, head.commit, head.state, 0
                    )
                    with suppress(NetworkError):
                        upload = await node.open(core.id, stream(run, "upload"), 60)
                        await upload.send(UPLOAD_REQUEST.encode(UploadRequest(update, "stranger")))
                        for chunk in chunks[: -1 if number % 3 == 2 else None]:
                            await upload.send(chunk)


def run(keys: int) -> bool:
    """The owner and two volunteers train a public run, and then a crowd of new keys joins and misbehaves.

    It prints the share of the owner's time that the checks take. It fails if the crowd costs a retry.
    """
    flags = config_flags(
        "tiny", {"swarm.access": "public", "inner.steps": STEPS, "rounds": 1000, "eval.every_rounds": 1000}
    )
    with tempfile.TemporaryDirectory() as root, Lab(Path(root)) as lab:
        owner = lab.founder(
            "owner", *flags, "--start-peers", 3, sabotage=[partial(time_checks, lab.root / "checks")]
        )
        honest = [owner, *(lab.joiner(name, owner, "--start-peers", 3) for name in "ab")]
        spec = PeerFolder(owner.folder).spec()

        def report(what: str, first: int) -> None:
            ended = owner.await_event("round", round=first + ROUNDS)["time"]
            began = owner.await_event("round", round=first)["time"]
            rounds = [each for each in owner.events("round") if first < each["round"] <= first + ROUNDS]
            checks = np.loadtxt(lab.root / "checks")
            share = checks[(began < checks[:, 0]) & (checks[:, 0] < ended), 1].sum() / (ended - began)
            ids = {peer.id for peer in honest}
            print(
                f"{what}: {(ended - began) / ROUNDS:.1f} s a round, {share:.1%} of it in checks, "
                f"{median(len(ids & {*each['members']}) for each in rounds):g} honest members, "
                f"{sum(len({*each['members']} - ids) for each in rounds)} strangers' updates taken, "
                f"{psutil.Process(owner.pid).memory_info().rss / 1e6:.0f} MB"
            )

        async def with_crowd() -> None:
            crowd = []
            for number in range(keys):
                crowd.append(asyncio.create_task(misbehave(number, owner, spec)))
                await asyncio.sleep(0.3)
            await asyncio.to_thread(report, f"with {keys} new keys", owner.round + 2)
            print(f"{sum(not each.done() for each in crowd)} of them are still linked")
            for each in crowd:
                each.cancel()
            print({repr(each) for each in await asyncio.gather(*crowd, return_exceptions=True)})

        report("honest", 2)
        asyncio.run(with_crowd())
        assert_one_history(honest)
        return {each["attempts"] for each in owner.events("round")} == {1}
