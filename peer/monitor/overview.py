"""Combines the summaries that peers sent into one `Overview` of a run's progress, peers and contributors.

The first summary gives the run's figures, and the peer that sent it is called the source. Any others add
the edge peers of other core peers, and peers that are cut off from the source. Nothing here does I/O.
`peer.status --json` prints an overview as it is, so users' scripts rely on the fields of these classes. Names
are as their peers gave them, and text.py makes them safe to show.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from dht.addresses import farthest_reaching, peer_id_of, short, with_owner
from peer.config.spec import ENDLESS, RunSpec, run_id
from peer.net.metrics_gossip import Mark, Sample
from peer.net.summary import PeerSummary, Standing, Summary
from peer.protocol.machine import NO_INVITED_PEER, UNREAD
from peer.storage.history import HistoryRow

JOIN_PEERS = 2  # the addresses in the command to join with


@dataclass(frozen=True)
class OnlinePeer:
    peer_id: str
    name: str
    tokens: int  # accepted, over the whole run
    device: str
    tokens_per_second: float | None
    train_loss: float | None
    reachable: bool
    tier: Literal["core", "edge"]
    bandwidth_mbps: float | None  # as stated by its user, or else measured
    phase: str
    benched: str | None  # why it is suspended from rounds
    silent_seconds: float | None
    linked: bool  # with the peer whose view this is, directly or through the core
    round: int | None
    state_hash: str | None
    agrees: bool | None  # None: its head could not be compared
    standing: Standing | None = None  # in a public run


@dataclass(frozen=True)
class Contributor:
    peer_id: str
    name: str
    tokens: int
    share: float
    online: bool


@dataclass(frozen=True)
class Overview:
    """The run as its source sees it. docs/monitoring.md explains each field."""

    name: str
    run_id: str
    round: int | None  # None: no peer that answered has the model yet
    rounds: int | None  # None: it has no last round
    progress: float | None  # towards the nearer of its limits
    commit: str | None
    state_hash: str | None
    total_tokens: int
    train_loss: float | None
    val_loss: float | None
    val_round: int | None
    epochs: float | None
    tokens_per_second: float | None
    round_seconds: float | None
    sync_share: float | None
    seconds_left: float | None
    seconds_in_round: float
    doing: str
    hashes_agree: bool | None
    peers: list[OnlinePeer]
    unlisted_peers: int  # that are online too, but whose core peers did not answer
    contributors: list[Contributor]
    samples: tuple[Sample, ...]
    private: bool  # It takes an invitation. That is a secret, so no field holds it.
    join: str | None
    source: str


def overview_of(
    spec: RunSpec,
    summaries: Sequence[Summary],
    dialled: Callable[[str], Sequence[str]],
    *,
    closed: bool = False,
    owner: str | None = None,
) -> Overview:
    """`dialled` gives the addresses that we know for a peer, the one that worked first.

    `closed` means that the owner has made an open run private. `owner` is that of a public run.
    """
    main, head, private = summaries[0], summaries[0].head, closed or spec.swarm.access == "invite"
    seen: dict[str, PeerSummary] = {}
    for summary in summaries:
        seen = {each.peer: each for each in summary.peers} | seen
    # A peer that is leaving has closed its links, so those that it does not list are not cut off.
    linked = set(seen) if main.leaving else {each.peer for each in main.peers}
    for summary in sorted(summaries, key=lambda each: each.peers[0].peer not in linked):
        if any(each.peer in linked for each in summary.peers):
            linked.update(each.peer for each in summary.peers)
    for summary in summaries:
        if summary.leaving:
            seen.pop(summary.peers[0].peer, None)
    # A summary lists only the largest contributors, and its own peers.
    on_our_branch = [each for each in summaries if each.head and Mark.of(each.head) in main.marks]
    credits = {each.peer: each for summary in (*on_our_branch, main) for each in summary.credits}
    tokens, total = {peer: each.tokens for peer, each in credits.items()}, head.total_tokens if head else 0
    peers = [
        OnlinePeer(
            peer_id=each.peer,
            name=each.profile.name or short(each.peer),
            tokens=tokens.get(each.peer, 0),
            device=each.profile.device,
            tokens_per_second=each.tokens_per_second,
            train_loss=each.train_loss,
            reachable=each.listens,
            tier="core" if each.core else "edge",
            bandwidth_mbps=each.mbps,
            phase=each.activity,
            benched=each.benched,
            silent_seconds=each.silent_seconds,
            linked=each.peer in linked,
            round=each.mark.round if each.mark else None,
            state_hash=each.mark.state if each.mark else None,
            agrees=_agrees(each.mark, main.marks),
            standing=each.standing,
        )
        for each in sorted(seen.values(), key=lambda each: (-tokens.get(each.peer, 0), each.peer))
    ]
    contributors = [
        Contributor(peer, name or short(peer), count, count / max(total, count, 1), peer in seen)
        for peer, name, count in sorted(credits.values(), key=lambda credit: (-credit.tokens, credit.peer))
    ]
    unanswered = {each.peer for each in seen.values() if each.core} - {
        each.peers[0].peer for each in summaries
    }
    return Overview(
        name=spec.name,
        run_id=run_id(spec),
        round=head.round if head else None,
        rounds=main.rounds if main.rounds < ENDLESS else None,
        progress=_progress(main),
        commit=head.commit if head else None,
        state_hash=head.state if head else None,
        total_tokens=total,
        **asdict(main.trend),
        seconds_in_round=main.head_seconds,
        doing=_doing(main, peers),
        hashes_agree=_all_agree(peers) if head else None,
        peers=peers,
        unlisted_peers=max(main.swarm_size - len(peers), 0) if unanswered else 0,
        contributors=contributors,
        samples=main.samples,
        private=private,
        join=_join_command(spec, [seen[peer.peer_id] for peer in peers], dialled, owner, private=private),
        source=main.peers[0].peer,
    )


def without_peers(run: Overview) -> Overview:
    """What still holds once no peer answers."""
    return replace(
        run,
        peers=[],
        unlisted_peers=0,
        contributors=[replace(c, online=False) for c in run.contributors],
        join=None,
    )


def training_record(rows: Sequence[HistoryRow]) -> list[dict[str, Any]]:
    """The records of `peer.status --json --history`."""
    return [
        {k: v for k, v in row._asdict().items() if k != "figures"} | row.figures._asdict() for row in rows
    ]


def _progress(main: Summary) -> float | None:
    parts = [(main.trend.epochs or 0) / main.max_epochs] if main.max_epochs else []
    if main.rounds < ENDLESS:
        parts.append(main.head.round / max(main.rounds, 1) if main.head else 0)
    return min(max(parts), 1.0) if parts else None


def _agrees(mark: Mark | None, ours: Sequence[Mark]) -> bool | None:
    """Whether a peer's head equals the source's of the same round. None if the source lists no such head."""
    return next((mark == each for each in ours if mark and each.round == mark.round), None)


def _all_agree(peers: Sequence[OnlinePeer]) -> bool | None:
    """A linked peer that is merely ahead or behind raises no doubt. One that is cut off may be on a fork."""
    if any(peer.agrees is False and peer.standing != "unproven" for peer in peers):
        return False
    return None if any(not p.linked and p.state_hash and p.agrees is None for p in peers) else True


def _doing(main: Summary, peers: Sequence[OnlinePeer]) -> str:
    """What the round waits for. The source's own reason counts only once it has done its part."""
    source, linked = main.peers[0], [peer.phase for peer in peers if peer.linked]
    trainers = sum(phase != "helping" for phase in linked)
    if main.finished:
        return "finished"
    if main.doing == NO_INVITED_PEER:
        return main.doing
    if main.head and trainers < main.min_peers:
        return f"waiting: {trainers} of the {main.min_peers} training peers that a round needs are online"
    activities = set(linked) - {"helping", "catching up"}
    if activities == {"starting"}:
        return "starting: no peer has finished a step yet"
    is_training = source.activity in ("starting", "training") or (
        activities and activities <= {"starting", "training"}
    )
    if is_training and not main.doing.endswith(UNREAD):
        return "training"
    if main.doing.endswith("still training"):
        late = [p.name for p in peers if p.linked and p.phase in ("starting", "training", "catching up")]
        more = f" and {len(late) - 3} more" if late[3:] else ""
        return f"waiting: for {', '.join(late[:3])}{more} to finish training" if late else "training"
    # The source calls peers by their short ids, and we know their names.
    names = {short(each.peer): each.name for each in main.credits if each.name}
    names |= {short(peer.peer_id): peer.name for peer in peers}
    return re.sub(r"(?:(?<=for )|(?<=from ))\w{6}\b", lambda match: names.get(match[0], match[0]), main.doing)


def _join_command(
    spec: RunSpec,
    online: Sequence[PeerSummary],
    dialled: Callable[[str], Sequence[str]],
    owner: str | None,
    *,
    private: bool,
) -> str | None:
    addresses = [
        address
        for seen in online
        if seen.listens and seen.silent_seconds is None and seen.standing in (None, "invited")
        for address in (*dialled(seen.peer)[:1], *seen.own_addresses)
    ]
    firsts: dict[str, str] = {}
    for address in farthest_reaching(addresses)[0]:
        firsts.setdefault(peer_id_of(address), address)
    if not firsts:
        return None
    initial = [with_owner(each, owner) if owner else each for each in firsts.values()][:JOIN_PEERS]
    if spec.model.parameters:  # Only the run's script can train its model.
        return f"initial_peers={initial}" + ", invite='YOUR_INVITATION'" * private
    needs_data = spec.data.source == "local" and not any(seen.profile.shares_data for seen in online)
    return (
        f"python -m peer.run --initial-peers {' '.join(initial)}"
        + " --invite YOUR_INVITATION" * private
        + " --data YOUR_TEXT" * needs_data
    )
