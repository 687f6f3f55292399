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
from peer.protocol.orders import Charter
from peer.report.display import Display
from peer.swarm.meeting import enter
from peer.swarm.reach import ASKED, can_be_dialled
from peer.trainer.enrolment import Enroller, Enrolment
from peer.trainer.listening import start_node
from peer.trainer.rehearsal import Rehearsal, rehearse
from peer.watch.forecast import Forecast, Member, forecast
from peer.watch.overview import Overview, Peer
from peer.watch.visit import visiting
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
    joining_mbps: float | None  # a slower download falls further behind with each round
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
                live, spec = (None, enrolment.spec) if enrolment.founds else network.run(_look(visitor))
            ours = rehearse(enrolment, settings, display)
        finally:
            enrolment.folder.release()

    step_seconds, stated = ours.training.step_seconds if ours.training else None, settings.bandwidth_mbps
    me = Member(bool(ours.training), reach.reachable is not False, step_seconds, stated)
    others = _members(live, spec, ours) if live else [Member(True, True, step_seconds, stated)] * (peers - 1)
    mbps, seen_seconds = stated or ASSUMED_MBPS, live.round_seconds if live else None
    predicted = forecast(spec, ours, me, others, mbps, seen_seconds)
    assumptions = {
        f"a link of {mbps:g} Mbit/s each way (give yours with --bandwidth-mbps)": not stated,
        f"{peers} peers with this machine's speed and link (change that with --peers)": not live,
        "that this machine can be dialled": reach.reachable is None,
        "that peer.run gets the same --bandwidth-mbps, which sizes its share": stated and me.reachable,
    }
    return Checkup(
        name=spec.name,
        run_id=run_id(enrolment.spec),
        obstacle=_obstacle(spec, me, predicted, live),
        reach=reach,
        batch_size=spec.inner.batch_size,
        measured=ours,
        predicted=predicted,
        joining_bytes=STATE_BYTES_EACH * ours.parameters if live else 0,
        joining_mbps=8e-6 * ours.gradient_bytes / seen_seconds if seen_seconds else None,
        assumptions=[text for text, made in assumptions.items() if made],
    )


async def _look(settings: MachineSettings) -> tuple[Overview, RunSpec]:
    async with visiting(settings) as visit:
        return visit.overview(), _as_ordered(visit.spec, visit.charter)


def _as_ordered(spec: RunSpec, charter: Charter) -> RunSpec:
    """With the limits that the owner has ordered since. It no longer hashes to the run's id."""
    limits = {
        key: value
        for order, _ in charter.orders
        for key, value in (order.changes.given() if order.changes else {}).items()
        if key in type(spec.swarm).model_fields
    }
    return spec.model_copy(update={"swarm": spec.swarm.model_copy(update=limits)})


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

    def step_seconds(peer: Peer) -> float | None:
        if peer.phase == "helping" or not peer.tokens_per_second:
            return None
        if spec.model.parameters:  # A script's steps have any number of tokens.
            return (live.round_seconds or 0) * (1 - (live.sync_share or 0)) / spec.inner.steps
        return tokens / peer.tokens_per_second

    return [
        Member(
            trains=peer.phase != "helping",
            reachable=peer.reachable or peer.peer_id == live.source,  # We dialled that one.
            step_seconds=step_seconds(peer),
            mbps=peer.bandwidth_mbps,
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
