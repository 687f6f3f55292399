"""What `peer.check` finds out. It prepares as `peer.run` would, in a folder that it then deletes."""

import asyncio
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dht.addresses import by_peer, without_id
from dht.errors import NetworkError
from dht.node import Node
from dht.thread import NetworkThread
from peer.config.machine import MachineSettings
from peer.config.resolved import run_id
from peer.config.spec import RunSpec
from peer.errors import PeerFault
from peer.report.display import Display
from peer.swarm.meeting import enter
from peer.swarm.reach import ASKED, can_be_dialled
from peer.trainer.enrolment import Enroller, Enrolment
from peer.trainer.listening import start_node
from peer.trainer.rehearsal import Rehearsal, rehearse
from peer.watch.forecast import Forecast, Member, forecast
from peer.watch.overview import Overview
from peer.watch.visit import look_once
from peer.watch.wording import duration

ASSUMED_MBPS = 20.0
PROBE_PAUSES_SECONDS = (0, 3, 6)  # A peer dials only a few back at once, and may be busy with others.
STATE_BYTES_EACH = 8  # a newcomer fetches the weights and the outer momentum


@dataclass(frozen=True)
class Reach:
    reachable: bool | None  # None: nobody tried to dial it
    explanation: str


@dataclass(frozen=True)
class Checkup:
    """Its fields are those of `peer.check --json`."""

    name: str
    run_id: str
    obstacle: str | None  # why this machine would be of no use to the run
    reach: Reach
    batch_size: int
    measured: Rehearsal
    predicted: Forecast
    joining_bytes: int
    assumptions: list[str]


def check_up(
    config: str | None, sets: Sequence[str], settings: MachineSettings, peers: int, display: Display
) -> Checkup:
    """`peers` is the size that is assumed of a run that has not begun."""
    with tempfile.TemporaryDirectory() as scratch:
        settings = settings.model_copy(update={"dir": Path(scratch)})
        enrolment = Enroller(config, sets, settings, display.say).enrol()
        try:
            with NetworkThread() as network:
                reach = network.run(_reach(enrolment, settings))
                visitor = settings.model_copy(update={"run": run_id(enrolment.spec)})
                live = None if enrolment.founds else network.run(look_once(visitor, history=False))[0]
            ours = rehearse(enrolment, settings, display)
        finally:
            enrolment.folder.release()

    spec, training = enrolment.spec, ours.training
    me = Member(bool(training), reach.reachable is not False, training.step_seconds if training else None)
    others = _members(live, spec, ours) if live else [Member(True, True, me.step_seconds)] * (peers - 1)
    mbps = settings.bandwidth_mbps or ASSUMED_MBPS
    predicted = forecast(spec, ours, me, others, mbps, live.round_seconds if live else None)
    assumptions = {
        f"a link of {mbps:g} Mbit/s each way (give yours with --bandwidth-mbps)": not settings.bandwidth_mbps,
        f"{peers} peers with this machine's speed and link (change that with --peers)": not live,
        "that this machine can be dialled": reach.reachable is None,
        "that all who can be dialled average equal shares (a slower link than theirs gets less)": me.reachable
        and live,
    }
    return Checkup(
        name=spec.name,
        run_id=run_id(spec),
        obstacle=_obstacle(spec, me, predicted, live),
        reach=reach,
        batch_size=spec.inner.batch_size,
        measured=ours,
        predicted=predicted,
        joining_bytes=STATE_BYTES_EACH * ours.parameters if live else 0,
        assumptions=[text for text, made in assumptions.items() if made],
    )


async def _reach(enrolment: Enrolment, settings: MachineSettings) -> Reach:
    if settings.client_mode:
        return Reach(False, "With --client-mode it only dials out, which is enough to take part.")
    node = await start_node(settings, enrolment.folder)
    try:
        reachable = await _probe(node, enrolment, settings)
    finally:
        await node.close()
    if reachable:
        return Reach(True, "A peer of the run dialled this machine back.")
    if reachable is None:
        why = "No peer of the run would try." if enrolment.contacts else "That takes a live run's peer."
        return Reach(None, f"{why} It would listen on {' '.join(map(without_id, node.addresses))}")
    return Reach(
        False,
        "It can take part by dialling out. To carry some of the traffic too, forward a TCP port on your "
        "router and add --announce-maddrs /ip4/YOUR_PUBLIC_IP/tcp/PORT",
    )


async def _probe(node: Node, enrolment: Enrolment, settings: MachineSettings) -> bool | None:
    """One no decides it, since a neighbour behind the same router would say yes."""
    contacts, initial = by_peer(enrolment.contacts), by_peer(settings.initial_peers)
    asked = sorted(contacts, key=lambda peer: peer not in initial)[:ASKED]

    async def ask(peer: str) -> bool | None:
        for pause in PROBE_PAUSES_SECONDS:
            await asyncio.sleep(pause)
            with suppress(NetworkError, PeerFault):
                await enter(node, peer, contacts[peer], enrolment.invitation)
                if (answer := await can_be_dialled(node, peer, run_id(enrolment.spec))) is not None:
                    return answer
        return None

    answers = [answer for answer in await asyncio.gather(*map(ask, asked)) if answer is not None]
    return all(answers) if answers else None


def _members(live: Overview, spec: RunSpec, ours: Rehearsal) -> list[Member]:
    # Peers report the tokens that they learn, and their text is taken to have as many of those as ours.
    tokens = ours.training.tokens_per_step if ours.training else spec.inner.batch_size * spec.data.seq_len
    return [
        Member(
            trains=peer.phase != "helping",
            reachable=peer.reachable or peer.peer_id == live.source,  # We dialled that one.
            step_seconds=tokens / peer.tokens_per_second if peer.tokens_per_second else None,
        )
        for peer in live.peers
    ]


def _obstacle(spec: RunSpec, me: Member, predicted: Forecast, live: Overview | None) -> str | None:
    if live and live.doing == "finished":
        return f"the run {spec.name} is finished. Fetch its model with python -m peer.export"
    if predicted.link_seconds > spec.swarm.max_sync_seconds:
        return (
            f"at {predicted.bandwidth_mbps:g} Mbit/s a sync takes {duration(predicted.link_seconds)}, and "
            f"the run allows {duration(spec.swarm.max_sync_seconds)} (swarm.max_sync_seconds). Use a faster "
            "link, or give its true speed with --bandwidth-mbps"
        )
    if me.step_seconds and not predicted.steps:
        return (
            f"a step takes {duration(me.step_seconds)} here, and faster peers close each round after "
            f"{duration(predicted.train_seconds or 0)}. Use a faster --device, or help with --no-train"
        )
    return None
