"""What `peer.check` finds out: whether this machine can take part in a run, and what a round will cost it.

`run_check` prepares as `peer.run` would, in a folder that it then deletes. It asks the run's peers to dial
this machine, looks at the live run if there is one, and times this machine (benchmark.py). forecast.py works
out a round from all that, and `text_of` puts the result into words. Nothing here joins the run, or uses up an
invitation. It runs on the main thread, and starts a network thread only to ask the peers.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from rich.filesize import decimal

from dht.addresses import by_peer, without_id
from dht.channel import NetworkError
from dht.node import Node
from dht.thread import NetworkThread
from peer.config.machine import MachineSettings
from peer.config.spec import RunSpec, run_id
from peer.errors import PeerFault
from peer.monitor.benchmark import MachineBenchmark, MemoryUse, TrainingSpeed, benchmark_machine
from peer.monitor.data_preview import scratch_run, short_form
from peer.monitor.forecast import ForecastMember, RoundForecast, forecast
from peer.monitor.overview import OnlinePeer, Overview
from peer.monitor.session import open_watcher
from peer.monitor.text import duration
from peer.net.handshake import enter, run_is_full
from peer.net.reachability import PEERS_ASKED, can_be_dialled, start_node
from peer.outer.encoding import Encoding
from peer.protocol.commit import MAX_EDGE_PEERS
from peer.protocol.orders import KEYS, AdminLog
from peer.report.display import Display, count_peers
from peer.runtime.launch import ResolvedRun
from peer.types import MAX_MEMBERS

ASSUMED_MBPS = 20.0
PROBE_PAUSES_SECONDS = (0, 3, 6)  # A peer dials only a few back at once, and may be busy with others.
STATE_BYTES_EACH = 8  # For each parameter, a newcomer fetches the weight and the outer momentum.

_REACHABLE = {True: "yes", False: "no", None: "not tested"}


@dataclass(frozen=True)
class Reachability:
    reachable: bool | None  # None: nobody tried to dial it
    explanation: str


@dataclass(frozen=True)
class CheckResult:
    """Its fields are those of `peer.check --json`, and users' scripts rely on them."""

    name: str
    run_id: str
    obstacle: str | None  # why this machine would be of no use to the run
    reach: Reachability
    batch_size: int
    measured: MachineBenchmark
    predicted: RoundForecast
    joining_bytes: int
    joining_mbps: float | None  # a slower download falls further behind with each round
    assumptions: list[str]


class PlannedSwarm(NamedTuple):
    """What is assumed of a run that has not begun."""

    peers: int
    reachable: int | None = None  # If given, the forecast is the organiser's, and no model is built.
    core_mbps: float | None = None  # of the reachable peers

    def others(self, me: ForecastMember) -> list[ForecastMember]:
        listening = (self.reachable or self.peers) - me.reachable
        reachable = ForecastMember(True, True, me.step_seconds, self.core_mbps or me.mbps)
        hidden = ForecastMember(True, False, me.step_seconds, me.mbps)
        return [reachable if at < listening else hidden for at in range(self.peers - 1)]


def run_check(
    config: str | None,
    sets: Sequence[str],
    settings: MachineSettings,
    planned: PlannedSwarm,
    display: Display,
) -> CheckResult:
    peers, reachable = planned.peers, planned.reachable
    if reachable:  # Founding would try the model out to choose this, which changes no forecast.
        sets = [*sets, "data.packing=padded"]
    with scratch_run(config, sets, settings, display, weights=not reachable) as (resolved, settings):
        with NetworkThread() as network:
            reach = network.run(_check_reachability(resolved, settings))
            live, spec = (None, resolved.spec) if resolved.founds else network.run(_look(resolved, settings))
        benchmark = benchmark_machine(resolved, spec, settings, display, build=reachable is None)

    training, stated = benchmark.training, settings.bandwidth_mbps
    step_seconds = training.step_seconds if training else None
    listens = reach.reachable is not False and reachable in (None, peers)
    me = ForecastMember(not settings.no_train, listens, step_seconds, stated)
    others = _live_members(live, spec, training) if live else planned.others(me)
    mbps, seen_seconds = stated or ASSUMED_MBPS, live.round_seconds if live else None
    predicted = forecast(spec, benchmark, me, others, mbps, seen_seconds)
    buffers = spec.model.buffer_values
    logged_bytes = Encoding(spec.outer, benchmark.parameters + buffers, buffers).nbytes  # in a round
    assumptions = {
        f"a link of {mbps:g} Mbit/s each way (give yours with --bandwidth-mbps)": not stated,
        f"{peers} peers with this machine's speed and link (change that with --peers)": not live,
        "that this machine can be dialled": reach.reachable is None and listens,
        "that the reachable peers have that link too (give theirs with --core-mbps)": reachable
        and not (listens or planned.core_mbps),
        "that it is steady enough to be in the core (see the edge with --reachable)": not live
        and predicted.core_peers < peers
        and predicted.tier == "core",
        "that it trains on the CPU": reachable and me.trains,
    }
    return CheckResult(
        name=spec.name,
        run_id=run_id(resolved.spec),
        obstacle=_obstacle(spec, me, predicted, live),
        reach=reach,
        batch_size=spec.inner.batch_size,
        measured=benchmark,
        predicted=predicted,
        joining_bytes=STATE_BYTES_EACH * benchmark.parameters if live else 0,
        joining_mbps=8e-6 * logged_bytes / seen_seconds if seen_seconds else None,
        assumptions=[text for text, made in assumptions.items() if made],
    )


async def _look(resolved: ResolvedRun, settings: MachineSettings) -> tuple[Overview, RunSpec]:
    async with open_watcher(settings.model_copy(update={"run": run_id(resolved.spec)})) as watcher:
        return watcher.overview(), _with_admin_changes(watcher.spec, watcher.admin_log)


def _with_admin_changes(spec: RunSpec, admin_log: AdminLog) -> RunSpec:
    """The spec with what the owner has ordered since. It no longer hashes to the run's id."""
    changes = admin_log.changes(len(admin_log))
    for key, name in KEYS.items():
        section, _, field = key.partition(".")
        if name in changes and field and field in type(part := getattr(spec, section)).model_fields:
            spec = spec.model_copy(update={section: part.model_copy(update={field: changes[name]})})
    return spec


async def _check_reachability(resolved: ResolvedRun, settings: MachineSettings) -> Reachability:
    if settings.client_mode:
        return Reachability(False, "With --client-mode it only dials out, which is enough to take part.")
    node = await start_node(settings, resolved.folder)
    try:
        reachable = await _probe(node, resolved, settings)
    finally:
        await node.close()
    if reachable:
        return Reachability(True, "A peer of the run dialled this machine back.")
    if reachable is None:
        why = "No peer of the run would try." if resolved.contacts else "That takes a live run's peer."
        return Reachability(None, f"{why} It would listen on {' '.join(map(without_id, node.addresses))}")
    return Reachability(
        False,
        "It can take part by dialling out. To carry some of the traffic too, forward a TCP port on your "
        "router and add --announce-maddrs /ip4/YOUR_PUBLIC_IP/tcp/PORT",
    )


async def _probe(node: Node, resolved: ResolvedRun, settings: MachineSettings) -> bool | None:
    """Whether the run's peers can dial us.

    A single failure decides it, since a neighbour behind the same router would succeed.
    """
    contacts, initial = by_peer(resolved.contacts), by_peer(settings.initial_peers)
    asked = sorted(contacts, key=lambda peer: peer not in initial)[:PEERS_ASKED]

    async def ask(peer: str) -> bool | None:
        for pause in PROBE_PAUSES_SECONDS:
            await asyncio.sleep(pause)
            with suppress(NetworkError, PeerFault):
                await enter(node, peer, contacts[peer], resolved.invitation)
                if (answer := await can_be_dialled(node, peer, run_id(resolved.spec))) is not None:
                    return answer
        return None

    answers = [answer for answer in await asyncio.gather(*map(ask, asked)) if answer is not None]
    return all(answers) if answers else None


def _live_members(live: Overview, spec: RunSpec, training: TrainingSpeed | None) -> list[ForecastMember]:
    # Peers report the tokens that they learn, and their text is taken to have as many of those as ours.
    tokens = training.tokens_per_step if training else spec.inner.batch_size * spec.data.seq_len

    def step_seconds(peer: OnlinePeer) -> float | None:
        if peer.phase == "helping" or not peer.tokens_per_second:
            return None
        if spec.model.parameters:  # A script's steps have any number of tokens.
            return (live.round_seconds or 0) * (1 - (live.sync_share or 0)) / spec.inner.steps
        return tokens / peer.tokens_per_second

    return [
        ForecastMember(
            trains=peer.phase != "helping",
            reachable=peer.reachable or peer.peer_id == live.source,  # We dialled that one.
            step_seconds=step_seconds(peer),
            mbps=peer.bandwidth_mbps,
            core=peer.tier == "core",
        )
        for peer in live.peers
    ]


def _obstacle(
    spec: RunSpec, me: ForecastMember, predicted: RoundForecast, live: Overview | None
) -> str | None:
    if live and live.doing == "finished":
        return f"the run {spec.name} is finished. Fetch its model with python -m peer.export"
    if predicted.peers > MAX_MEMBERS:
        return str(run_is_full())
    if 0 < predicted.core_peers < (needed := -(-predicted.peers // (1 + MAX_EDGE_PEERS))):
        return (
            f"{predicted.peers:,} peers need a core of {needed}, and this one has {predicted.core_peers}. "
            "Add peers that accept connections, up to swarm.core_peers"
        )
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


# The report


def text_of(result: CheckResult) -> str:
    measured, training = result.measured, result.measured.training
    facts = {"Reachable": f"{_REACHABLE[result.reach.reachable]}. {result.reach.explanation}"}
    if training:
        facts |= _device_facts(training, result.batch_size)
    facts["Memory"] = _memory(measured.memory)
    if least := measured.memory.least_gpu_bytes:
        sizes = (decimal(size) + f" in {dtype}" * (len(least) > 1) for dtype, size in least.items())
        facts["A GPU"] = f"needs about {', or '.join(sizes)}"
    facts |= _round_facts(result.predicted, trains=bool(training))
    if result.joining_bytes:
        facts["Joining"] = f"fetches {decimal(result.joining_bytes)} of weights and momentum"
        if result.joining_mbps:
            facts["Joining"] += f", and gains on the run only above {result.joining_mbps:.3g} Mbit/s down"
    lines = [f"Run {result.name} ({result.run_id[:12]}): {measured.parameters:,} trained parameters", ""]
    lines += [f"{label:11}{fact}" for label, fact in facts.items()]
    if result.assumptions:
        lines += ["", "This assumes", *(f"  - {each}" for each in result.assumptions)]
    if training:
        lines += ["", f"Data: {training.text}. Some sequences, as the model sees them:"]
        lines += [line for sequence in training.preview for line in ("", *short_form(sequence))]
    fits = measured.memory.peak_bytes <= measured.memory.machine_bytes
    verdict = "This machine can take part." if fits else "This machine has too little memory for that."
    return "\n".join(lines + ([] if result.obstacle else ["", verdict]))


def _device_facts(training: TrainingSpeed, batch_size: int) -> dict[str, str]:
    threads = f", {training.threads} thread{'s' * (training.threads > 1)}" * (training.device == "cpu")
    speed = training.tokens_per_step / training.step_seconds
    scaled = f" (scaled up from {training.timed_sequences:,} of its {batch_size:,} sequences)"
    return {
        "Device": f"{training.device}, in {training.precision}{threads}"
        + f", with frozen weights in {training.frozen_dtype}" * bool(training.frozen_dtype)
        + ", with gradient checkpointing" * training.gradient_checkpointing,
        "A step": f"{duration(training.step_seconds)}, or {speed:,.0f} tokens a second"
        + scaled * (training.timed_sequences < batch_size),
    }


def _memory(memory: MemoryUse) -> str:
    text = f"{decimal(memory.peak_bytes)} of the machine's {decimal(memory.machine_bytes)}"
    if memory.gpu_peak_bytes and memory.gpu_bytes:
        text += f", and {decimal(memory.gpu_peak_bytes)} of the GPU's {decimal(memory.gpu_bytes)}"
    return text


def _round_facts(round: RoundForecast, *, trains: bool) -> dict[str, str]:
    facts = {
        "Swarm": f"{count_peers(round.peers)} with this one, of which {round.reachable_peers} can be dialled",
        "A round": f"{duration(round.sync_seconds)} of syncing at {round.bandwidth_mbps:g} Mbit/s",
        "Traffic": f"{decimal(round.bytes_sent)} up and {decimal(round.bytes_received)} down a round",
    }
    if round.core_peers < round.peers:
        facts["Swarm"] += f". This one is {'in the core' if round.tier == 'core' else 'at the edge'}"
        facts["The core"] = (
            f"{count_peers(round.core_peers)}, each with up to {decimal(round.core_bytes_sent)} up and "
            f"{decimal(round.core_bytes_received)} down a round, and {decimal(round.core_disk_bytes)} of "
            "uploads on disk"
        )
    if round.round_seconds and round.bytes_a_day is not None:
        facts["A round"] = f"{duration(round.round_seconds)}, with {facts['A round']}"
        facts["Traffic"] += f", and {decimal(round.bytes_a_day)} in all a day"
    if trains:
        facts["Training"] = f"{round.training_share:.0%} of the time, for {round.steps:,} steps a round"
    return facts
