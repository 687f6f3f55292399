"""Works out what a round will cost one peer, and the core, in a swarm of any size.

`peer.check` calls `forecast` with this machine's timings and what it knows of the other peers. The core and
its shards are chosen by the protocol's own functions. Everything here is pure.
"""

import math
import statistics
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from peer.config.spec import RunSpec
from peer.monitor.benchmark import MachineBenchmark
from peer.outer.aggregate import BundleCodec
from peer.outer.encoding import Encoding
from peer.outer.update import overlap_share
from peer.protocol.collector import WAIT_FACTOR
from peer.protocol.commit import Rules
from peer.protocol.peers import OwnLink
from peer.protocol.planning import cut_shards
from peer.protocol.tiers import next_core

WIRE_FACTOR = 1.15  # for TCP's headers and acknowledgements, and the pipeline's start and end
AGREEING_SECONDS = 0.1  # to close, plan and log a round
STREAM_BYTES_A_SECOND = 120e6  # what a peer's streams carry on a link that is no limit
DAY_SECONDS = 86_400
CHUNKS = 2**40  # so many that rounding to whole ones doesn't show


@dataclass(frozen=True)
class ForecastMember:
    """What the forecast needs to know of one peer."""

    trains: bool
    reachable: bool
    step_seconds: float | None = None  # if it is known
    mbps: float | None = None  # if it is stated or measured
    core: bool = False  # in a live run


@dataclass(frozen=True)
class RoundForecast:
    """One round, as this peer would see it. The fields are those of `predicted` in `peer.check --json`."""

    peers: int
    reachable_peers: int
    core_peers: int
    tier: Literal["core", "edge"]  # this peer's
    core_bytes_sent: int  # by the busiest core peer
    core_bytes_received: int
    core_disk_bytes: int  # for the uploads that it holds
    bandwidth_mbps: float
    bytes_sent: int
    bytes_received: int
    sync_seconds: float
    link_seconds: float  # the part of the sync that this peer's own link needs
    # These are None where no peer's speed is known.
    round_seconds: float | None = None
    train_seconds: float | None = None
    steps: int | None = None  # that this peer finishes before the round closes
    training_share: float | None = None
    bytes_a_day: int | None = None  # both ways together


def forecast(
    spec: RunSpec,
    benchmark: MachineBenchmark,
    me: ForecastMember,
    others: list[ForecastMember],
    mbps: float,
    seen_seconds: float | None,
) -> RoundForecast:
    """Works out what a round costs this peer, from its own timings and what is known of the others.

    The core and its shards are chosen as a leader would. A peer of unknown speed is taken to have a link like
    ours, of `mbps`, unless `seen_seconds`, the length of a live run's rounds without us, shows how fast they
    are.
    """
    swarm = [me, *others]
    sizes = _sizes(spec, benchmark, swarm)
    traffic = _traffic(spec, swarm, sizes)
    ours, core = traffic[0], [each for each in traffic if each.core]
    sent, received = round(ours.sent), round(ours.received)
    fixed = benchmark.outer_seconds + AGREEING_SECONDS * bool(others)
    link, theirs = _own_link_seconds(me, ours, mbps), _sync_seconds(swarm, traffic, mbps)
    before = _sync_seconds(others, _traffic(spec, others, sizes), mbps) if others else 0.0
    if seen_seconds and before and (opened := _open_seconds(spec, others)):
        # The rest of a live round is spent on their links, which corrects our guess at those.
        theirs *= max(seen_seconds - opened - fixed, 0) / before
    sync = max(link, theirs, benchmark.codec_seconds) + fixed
    if benchmark.training:  # It evaluates during the sync, and only the excess holds it up.
        sync += max(benchmark.training.evaluation_seconds - sync, 0) / spec.eval.every_rounds
    busiest = max(core, key=lambda each: each.sent + each.received, default=ours)
    known = RoundForecast(
        peers=len(swarm),
        reachable_peers=sum(member.reachable for member in swarm),
        core_peers=len(core),
        tier="core" if ours.core else "edge",
        core_bytes_sent=round(busiest.sent),
        core_bytes_received=round(busiest.received),
        core_disk_bytes=round(busiest.uploads),
        bandwidth_mbps=mbps,
        bytes_sent=sent,
        bytes_received=received,
        sync_seconds=sync,
        link_seconds=link,
    )
    if (opened := _open_seconds(spec, swarm)) is None:  # No peer's speed is known.
        return known
    seconds, steps, train = opened + sync, 0, 0.0
    if me.step_seconds:
        train = min(_own_seconds(spec, me.step_seconds), opened)
        steps = int(train / me.step_seconds + 1e-6)
    seconds -= min(sync, opened * overlap_share(spec.outer, len(swarm), opened, sync))
    a_day = int((sent + received) * DAY_SECONDS / seconds)
    share = steps * (me.step_seconds or 0) / seconds
    return replace(
        known,
        round_seconds=seconds,
        train_seconds=train,
        steps=steps,
        training_share=share,
        bytes_a_day=a_day,
    )


class _Sizes(NamedTuple):
    update: float
    mean: float
    largest_bundle: float


class _Traffic(NamedTuple):
    """One peer's bytes in a round, in the order in which they move."""

    core: bool
    uploads: float  # which an edge peer sends, and a core peer receives
    sent_to_core: float  # in the all-reduce
    received_from_core: float
    means: float  # which a core peer sends, and an edge peer receives

    @property
    def phases(self) -> tuple[float, float, float]:
        return self.uploads, max(self.sent_to_core, self.received_from_core), self.means

    @property
    def sent(self) -> float:
        return self.sent_to_core + (self.means if self.core else self.uploads)

    @property
    def received(self) -> float:
        return self.received_from_core + (self.uploads if self.core else self.means)


def _sizes(spec: RunSpec, benchmark: MachineBenchmark, swarm: list[ForecastMember]) -> _Sizes:
    """The mean is as large as an update, unless updates are sparse."""
    encoding = Encoding(spec.outer, benchmark.parameters)
    update, mean = encoding.usual_bytes(max(sum(member.trains for member in swarm), 1))
    bundle = BundleCodec(encoding, [1]).sum_size(0) * benchmark.parameters / encoding.count(0)
    return _Sizes(
        *(benchmark.gradient_bytes * (size / update) for size in (update, mean, max(bundle, update)))
    )


def _core_of(spec: RunSpec, swarm: list[ForecastMember], update: float) -> dict[int, int]:
    """Each core peer's share of the edge peers, by its place in `swarm`. A live core keeps its places."""
    rules = Rules(1, 1, 1, 0, 1, 1, core_peers=spec.swarm.core_peers, update_bytes=int(update))
    places = sorted(
        (at for at, each in enumerate(swarm) if each.reachable), key=lambda at: not swarm[at].core
    )
    links = {f"{rank:05}": OwnLink(swarm[at].mbps) for rank, at in enumerate(places)}
    return {places[int(rank)]: share for rank, share in next_core(links, (), len(swarm), rules)}


def _traffic(spec: RunSpec, swarm: list[ForecastMember], sizes: _Sizes) -> list[_Traffic]:
    core = _core_of(spec, swarm, sizes.update)
    edge = [member for at, member in enumerate(swarm) if at not in core]
    uploads = {at: sum(m.trains for m in edge) * share / sum(core.values()) for at, share in core.items()}
    brought = {at: min((uploads[at] + swarm[at].trains) * sizes.update, sizes.largest_bundle) for at in core}
    shards = cut_shards({str(at): swarm[at].mbps for at in core}, len(core), CHUNKS) if core else ()
    reduced = {int(shard.reducer): (shard.stop - shard.start) / CHUNKS for shard in shards}
    traffic = [_Traffic(False, member.trains * sizes.update, 0, 0, sizes.mean) for member in swarm]
    for at, share in core.items():
        part = reduced.get(at, 0.0)
        # It sends the others their shards of what it brings, and the mean of its own shard.
        sent = (1 - part) * brought[at] + part * (len(core) - 1) * sizes.mean
        received = (1 - part) * sizes.mean + part * (sum(brought.values()) - brought[at])
        means = len(edge) * share / sum(core.values()) * sizes.mean
        traffic[at] = _Traffic(True, uploads[at] * sizes.update, sent, received, means)
    return traffic


def _phase_seconds(member: ForecastMember, traffic: _Traffic, mbps: float) -> list[float]:
    speed = min((member.mbps or mbps) * 1e6 / 8, STREAM_BYTES_A_SECOND)
    return [WIRE_FACTOR * size / speed for size in traffic.phases]


def _own_link_seconds(me: ForecastMember, traffic: _Traffic, mbps: float) -> float:
    return sum(_phase_seconds(me, traffic, mbps))


def _sync_seconds(swarm: list[ForecastMember], traffic: list[_Traffic], mbps: float) -> float:
    """Uploads, the all-reduce and the downloads follow each other. Each takes as long as its slowest link."""
    seconds = [_phase_seconds(member, own, mbps) for member, own in zip(swarm, traffic, strict=True)]
    # The core does not wait for an edge peer that is far slower than most.
    limit = WAIT_FACTOR * statistics.median_high(map(sum, seconds))
    awaited = [each for each, own in zip(seconds, traffic, strict=True) if own.core or sum(each) <= limit]
    return math.fsum(map(max, zip(*awaited, strict=True)))


def _own_seconds(spec: RunSpec, step_seconds: float) -> float:
    """How long a peer trains if nobody closes the round early."""
    if limit := spec.inner.round_seconds:
        return -(-limit // step_seconds) * step_seconds  # The step that crosses the limit is finished.
    return spec.inner.steps * step_seconds


def _open_seconds(spec: RunSpec, swarm: list[ForecastMember]) -> float | None:
    """How long a round stays open: until all finish or the grace is over, and min_peers have a step."""
    steps = sorted(member.step_seconds for member in swarm if member.step_seconds)
    if not steps:
        return spec.inner.round_seconds
    finishes = [_own_seconds(spec, seconds) for seconds in steps]
    return max(min(max(finishes), min(finishes) + spec.swarm.grace_seconds), *steps[: spec.swarm.min_peers])
