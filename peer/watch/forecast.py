"""Works out what a round costs one peer, from its own timings and what is known of the others.

Shards are cut as a leader would cut them. A peer that states no speed is taken to have a link like ours,
unless a live run's syncs show how fast the others are.
"""

from dataclasses import dataclass

from peer.config.spec import RunSpec
from peer.protocol.shards import cut_shards
from peer.trainer.rehearsal import Rehearsal

WIRE_FACTOR = 1.15  # for TCP's headers and acknowledgements, and the pipeline's start and end
AGREEING_SECONDS = 0.1  # to close, plan and log a round
STREAM_BYTES_A_SECOND = 120e6  # what a peer's streams carry on a link that is no limit
DAY_SECONDS = 86_400
CHUNKS = 2**20  # so many that rounding to whole ones doesn't show


@dataclass(frozen=True)
class Member:
    trains: bool
    reachable: bool
    step_seconds: float | None = None  # if it is known
    mbps: float | None = None  # if its user states it


@dataclass(frozen=True)
class Forecast:
    peers: int
    reachable_peers: int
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
    spec: RunSpec, ours: Rehearsal, me: Member, others: list[Member], mbps: float, seen_seconds: float | None
) -> Forecast:
    """`seen_seconds` is how long the others' rounds take without us."""
    swarm, gradient = [me, *others], ours.gradient_bytes
    sent, received = _traffic(swarm)[0]
    fixed = ours.outer_seconds + AGREEING_SECONDS * bool(others)
    link, *their_links = _link_seconds(swarm, gradient, mbps)
    theirs, before = max(their_links, default=0.0), max(_link_seconds(others, gradient, mbps), default=0.0)
    if seen_seconds and before and (opened := _open_seconds(spec, others)):
        theirs *= max(seen_seconds - opened - fixed, 0) / before
    sync = max(link, theirs, ours.codec_seconds) + fixed
    if ours.training:  # It evaluates during the sync, and only the excess holds it up.
        sync += max(ours.training.evaluation_seconds - sync, 0) / spec.eval.every_rounds
    known = len(swarm), sum(m.reachable for m in swarm), mbps, int(sent * gradient), int(received * gradient)
    if (opened := _open_seconds(spec, swarm)) is None:
        return Forecast(*known, sync, link)
    seconds, steps, train = opened + sync, 0, 0.0
    if me.step_seconds:
        train = min(_own_seconds(spec, me.step_seconds), opened)
        steps = int(train / me.step_seconds + 1e-6)
    a_day = int((sent + received) * gradient * DAY_SECONDS / seconds)
    share = steps * (me.step_seconds or 0) / seconds
    return Forecast(*known, sync, link, seconds, train, steps, share, a_day)


def _traffic(swarm: list[Member]) -> list[tuple[float, float]]:
    """The gradients that each member sends and receives in a round."""
    stated = {str(at): member.mbps for at, member in enumerate(swarm) if member.reachable}
    shards = cut_shards(stated, len(swarm), CHUNKS) if stated else ()
    shares = {int(shard.reducer): (shard.stop - shard.start) / CHUNKS for shard in shards}
    trainers, traffic = sum(member.trains for member in swarm), []
    for at, member in enumerate(swarm):
        share = shares.get(at, 0.0)
        sent = (1 - share) * member.trains + share * (len(swarm) - 1)
        traffic.append((sent, (1 - share) + share * (trainers - member.trains)))
    return traffic


def _link_seconds(swarm: list[Member], gradient_bytes: int, mbps: float) -> list[float]:
    speeds = (min((member.mbps or mbps) * 1e6 / 8, STREAM_BYTES_A_SECOND) for member in swarm)
    return [
        WIRE_FACTOR * max(gradients) * gradient_bytes / speed
        for gradients, speed in zip(_traffic(swarm), speeds, strict=True)
    ]


def _own_seconds(spec: RunSpec, step_seconds: float) -> float:
    if limit := spec.inner.round_seconds:
        return -(-limit // step_seconds) * step_seconds  # The step that crosses the limit is finished.
    return spec.inner.steps * step_seconds


def _open_seconds(spec: RunSpec, swarm: list[Member]) -> float | None:
    """How long a round stays open: until all finish or the grace is over, and min_peers have a step."""
    steps = sorted(member.step_seconds for member in swarm if member.step_seconds)
    if not steps:
        return spec.inner.round_seconds
    finishes = [_own_seconds(spec, seconds) for seconds in steps]
    return max(min(max(finishes), min(finishes) + spec.swarm.grace_seconds), *steps[: spec.swarm.min_peers])
