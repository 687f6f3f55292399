"""Sizes the shards so that the all-reduce ends as early as the peers' links allow.

A participant moves one gradient each way whatever it reduces, and n - 2 more for a whole shard among
n participants. A link that is already the last to finish with its own gradient therefore gets no shard.
"""

import statistics
from collections.abc import Mapping
from itertools import accumulate

from peer.protocol.commit import Shard

USUAL_MBPS = 100.0


def cut_shards(stated_mbps: Mapping[str, float | None], participants: int, chunks: int) -> tuple[Shard, ...]:
    """`stated_mbps` has those who can reduce, in the order in which equals are preferred."""
    # Peers that state nothing are like most others. If most state nothing, a lone figure still counts.
    usual = statistics.median(mbps or USUAL_MBPS for mbps in stated_mbps.values())
    speeds = {peer: mbps or usual for peer, mbps in stated_mbps.items()}
    fastest = sorted(speeds, key=lambda peer: -speeds[peer])[:chunks]
    shares = _shares([speeds[peer] for peer in fastest], participants)
    edges = [0, *(int(chunks * share + 0.5) for share in accumulate(shares[:-1])), chunks]
    spans = zip(fastest, edges, edges[1:], strict=False)
    return tuple(Shard(peer, start, stop) for peer, start, stop in spans if start < stop)


def _shares(speeds: list[float], participants: int) -> list[float]:
    """For the first few of these falling speeds, such that all of them finish together."""
    extra = participants - 2
    if extra <= 0:
        return [1 / len(speeds)] * len(speeds)
    time = (extra + len(speeds)) / sum(speeds)
    if time * speeds[-1] <= 1:
        return _shares(speeds[:-1], participants)
    return [(time * speed - 1) / extra for speed in speeds]
