"""Puts real peers in network namespaces, and cuts, slows and kills them.

Unlike on loopback, packets are really dropped and links are really slow, so libp2p's own timeouts take part.
It needs root, iproute2 and nftables. Logs and folders are kept, in a folder whose name is printed first.
"""

import itertools
import math
import random
import re
import signal
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

from peer.report.metrics import read_metrics
from scripts.common import namespaces
from scripts.common.swarms import config_flags
from scripts.drills.loopback import print_resources
from tests.processes import faults
from tests.processes.lab import Lab, Peer, together, until

Event = dict[str, Any]
# Steps are paced, so that all the peers fit two cores and none is starved by the others.
PACE_SECONDS = 0.25
FAULTS = ["kill", "freeze", "join", "partition", "one way"]
JOIN_LINE = r"-m peer.run (--initial-peers .*)\n"


def scenario(function: Callable[..., bool]) -> Callable[..., bool]:
    """Runs the function away from the real network, with a lab as its first argument."""

    def run(**options: int) -> bool:
        namespaces.isolate()
        with Lab(Path(tempfile.mkdtemp(prefix="chaos-"))) as lab:
            print(f"logs and folders: {lab.root}", flush=True)
            return function(lab, **options)

    return run


class Hosts:
    """One run on several hosts, each of which has at most one peer at a time."""

    def __init__(self, lab: Lab, size: int, keys: dict[str, object], dial_out: Container[int] = ()) -> None:
        self.lab, self.all, self._dial_out = lab, range(size), dial_out
        self._flags = config_flags("tiny", {"rounds": 100_000} | keys)
        self.peers: dict[int, Peer] = {}
        self.folders: set[Path] = set()
        for host in self.all:
            namespaces.add_host(host)

    def start(self, host: int, name: str, through: Peer | None = None, pace: float = PACE_SECONDS) -> Peer:
        """With no flag but the printed join line, as a volunteer would."""
        planted = [faults.enter_namespace(f"h{host}"), faults.slow_steps(pace)]
        planted += [faults.gauge(self.lab.root / "readings")] if host == 1 else []
        flags = [] if self.peers else self._flags
        if through:
            join_line = until(lambda: re.search(JOIN_LINE, through.output), "the join line")
            flags = join_line[1].split()
        mode = ["--client-mode"] * (host in self._dial_out)
        peer = self.peers[host] = self.lab.peer(name, *flags, *mode, sabotage=planted)
        self.folders.add(peer.folder)
        peer.await_event("start")
        return peer

    def start_all(self, hosts: range) -> list[Peer]:
        founder = self.start(0, "p0")
        peers = [founder, *(self.start(host, f"p{host}", founder) for host in hosts[1:])]
        together(peers)
        return peers

    def partition(self, side: list[int], *, both_ways: bool = True) -> None:
        rest = [host for host in self.all if host not in side]
        namespaces.drop_packets(side, rest)
        if both_ways:
            namespaces.drop_packets(rest, side)


def winning_chain(folders: set[Path], head: str) -> list[Event]:
    """The first `round` event of each commit that leads to the head."""
    first: dict[str, Event] = {}
    parents: dict[str, str] = {}
    for folder in folders:
        before = ""
        for event in read_metrics(folder / "metrics.jsonl"):
            if event["event"] == "round":
                parents[event["commit"]] = before
                earliest = first.setdefault(event["commit"], event)
                assert earliest["state_hash"] == event["state_hash"], f"two states at {event['commit']}"
                first[event["commit"]] = min(earliest, event, key=lambda e: e["time"])
            before = event.get("commit", before)
    chain = []
    while head in first:
        chain.append(first[head])
        head = parents[head]
    return chain[::-1]


@scenario
def random_faults(lab: Lab, minutes: int, seed: int) -> bool:
    """Six peers in two tiers, under random kills, freezes, joins and partitions. Needs root.

    Two of them only dial out, and the core has room for three of the others.
    """
    keys = {"inner.round_seconds": 4, "inner.decay_rounds": 15 * minutes, "swarm.timeout_seconds": 5}
    hosts = Hosts(lab, 6, keys | {"eval.every_rounds": 5, "swarm.core_peers": 3}, dial_out=(4, 5))
    rng = random.Random(seed)
    healthy: dict[str, list[list[float]]] = defaultdict(list)  # peer id -> spans of time
    for peer in hosts.start_all(hosts.all):
        healthy[peer.id].append([time.time(), math.inf])
    counts: Counter[str] = Counter()
    end = time.time() + 60 * minutes
    while time.time() < end:
        fault, lasts = rng.choice(FAULTS), rng.uniform(1, 14)
        # Host 1 is never killed, so that its memory can be watched throughout.
        eligible = [host for host in hosts.all if host != 1 or fault not in ("kill", "join")]
        victims = rng.sample(eligible, rng.choice([1, 1, 2]))
        print(
            f"{time.time():.1f} {fault} of {[hosts.peers[v].folder.name for v in victims]}, {lasts:.0f} s",
            flush=True,
        )
        for victim in victims:
            healthy[hosts.peers[victim].id][-1][1] = time.time()
        inflict(hosts, fault, victims, lasts, f"n{counts.total()}")
        for victim in victims:
            healthy[hosts.peers[victim].id].append([time.time(), math.inf])
        counts[fault] += 1
        time.sleep(rng.uniform(3, 10))

    peers = list(hosts.peers.values())
    last = together(peers, after=max(peer.round for peer in peers))
    chain = winning_chain(hosts.folders, last["commit"])
    due = [
        (peer, event)
        for before, event in itertools.pairwise(chain)
        for peer, spans in healthy.items()
        if not event["merged"]
        and any(start <= before["time"] and event["time"] <= stop for start, stop in spans)
    ]
    missed = [(peer[-6:], event["round"]) for peer, event in due if peer not in event["members"]]
    share = 1 - len(missed) / len(due)
    records = [record for folder in hosts.folders for record in read_metrics(folder / "metrics.jsonl")]
    losses = sorted({r["round"]: r["val_loss"] for r in records if r["event"] == "eval"}.items())
    fifths = [
        statistics.mean(loss for _, loss in losses[len(losses) * i // 5 : len(losses) * (i + 1) // 5])
        for i in range(5)
    ]
    print(f"faults: {counts.total()} {dict(counts)}")
    print(f"all {len(peers)} peers at round {last['round']}, state {last['state_hash'][:12]}")
    print(f"adoptions: {dict(Counter(r['reason'] for r in records if r['event'] == 'adopt'))}")
    print(f"merges: {sum(bool(event['merged']) for event in chain)}")
    print(f"healthy peers were members in {share:.1%} of {len(due)} peer-rounds; missed: {missed}")
    print("validation loss in each fifth of the run:", *(f"{loss:.3f}" for loss in fifths))
    print_resources(lab.root / "readings")
    return share >= 0.95 and fifths[-1] < fifths[-2]


def inflict(hosts: Hosts, fault: str, victims: list[int], lasts: float, new_name: str) -> None:
    peers = [hosts.peers[victim] for victim in victims]
    for peer in peers:
        assert peer.status is None, f"a peer ended by itself:\n{peer.output[-2000:]}"
        if fault in ("kill", "join"):
            peer.kill()
        elif fault == "freeze":
            peer.signal_group(signal.SIGSTOP)
    if fault in ("partition", "one way"):
        hosts.partition(victims, both_ways=fault == "partition")
    time.sleep(lasts)
    namespaces.heal(hosts.all)
    for victim, peer in zip(victims, peers, strict=True):
        if fault == "freeze":
            peer.signal_group(signal.SIGCONT)
        elif fault == "kill":
            hosts.start(victim, peer.folder.name)
        elif fault == "join":  # A stranger takes the place of a peer that has gone for good.
            hosts.start(victim, f"{new_name}-{victim}", hosts.peers[1])


@scenario
def split(lab: Lab) -> bool:
    """Four peers are split two and two for a minute. Needs root."""
    hosts = Hosts(lab, 4, {"inner.steps": 8})
    peers = hosts.start_all(hosts.all)
    hosts.partition([0, 1])
    before = peers[0].round
    time.sleep(60)
    heads = [side.events("round")[-1] for side in (peers[0], peers[2])]
    namespaces.heal(hosts.all)
    healed = time.time()
    whole = together(peers, after=before + 1)
    chain = {event["commit"] for event in winning_chain(hosts.folders, whole["commit"])}
    switched = [event["time"] - healed for peer in peers for event in peer.events("adopt", reason="fork")]
    kept = [fork.name for peer in peers for fork in peer.folder.glob("forks/*")]
    for head in heads:
        outcome = "won" if head["commit"] in chain else "lost"
        print(f"{outcome}: from round {before} to {head['round']}, with {head['total_tokens']:,} tokens")
    print(f"the losers switched {max(switched):.1f} s after healing, and kept {kept}")
    print(f"all four were members {whole['time'] - healed:.1f} s after healing")
    return max(switched) < 30 and all(head["round"] > before + 1 for head in heads)


@scenario
def newcomer(lab: Lab) -> bool:
    """A newcomer's slow download loses its donor halfway. Needs root."""
    keys = {"model.config.hidden_size": 256, "model.config.intermediate_size": 768, "inner.batch_size": 1}
    hosts = Hosts(lab, 4, keys | {"inner.round_seconds": 4, "eval.every_rounds": 1000})
    donors = hosts.start_all(range(3))
    together(donors, after=7)
    namespaces.limit_download(3, 6)  # 15 MB of state then takes 20 s
    late = hosts.start(3, "late", donors[0])
    began, first_round = time.time(), donors[0].round
    donor = until(lambda: re.search(r"catching up from (\w+)", late.output), "the download")[1]
    time.sleep(max(0.0, began + 10 - time.time()))
    (victim,) = [peer for peer in donors if peer.id.endswith(donor)]
    victim.kill()
    survivors = [peer for peer in donors if peer is not victim]
    joined = late.await_event("adopt", reason="join")
    print(f"the download took {joined['time'] - began:.0f} s, or {survivors[0].round - first_round} rounds")
    member = together([*survivors, late])
    print(f"with its donor killed after 10 s, it was a member after {member['time'] - began:.0f} s")
    return True


@scenario
def slow_links(lab: Lab) -> bool:
    """Five peers whose sync outlasts their training. Needs root."""
    keys = {"inner.steps": 1, "inner.batch_size": 1, "swarm.grace_seconds": 0.3, "eval.every_rounds": 1000}
    hosts = Hosts(lab, 5, keys | {"model.config.hidden_size": 128, "model.config.intermediate_size": 384})
    founder, *_, last = hosts.start_all(hosts.all)
    for host in hosts.all:
        namespaces.limit_both_ways(host, 2)

    def members(rounds: int) -> list[int]:
        first = founder.round + 1
        until(lambda: founder.round >= first + rounds, "the rounds", 600)
        return [len(e["members"]) for e in founder.events("round") if 0 <= e["round"] - first < rounds]

    print("members in each round:", *(steady := members(10)), flush=True)
    last.kill()
    members(1)
    hosts.start(4, last.folder.name)
    print("after one peer was killed and started again:", *(healing := members(20)))
    return steady[-1] == healing[-1] == 5
