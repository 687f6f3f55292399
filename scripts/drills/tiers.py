"""Measures what churn, a slow link and a core peer's death cost a swarm of two tiers, with real peers.

All but `core_kills` shape the links in network namespaces, as chaos.py does, and need root.
"""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence

from scripts.common import namespaces
from scripts.common.swarms import new_lab
from scripts.drills.chaos import Event, Hosts, scenario
from tests.processes import faults
from tests.processes.lab import Lab, Peer, assert_one_history, together, until
from tests.processes.test_tiers import kill_a_core_peer

# 1.1M parameters, in int8. Training is paced, and takes little of the processor.
KEYS: dict[str, object] = {
    "model.config.hidden_size": 128,
    "model.config.intermediate_size": 384,
    "model.config.num_hidden_layers": 5,
    "data.seq_len": 16,
    "inner.batch_size": 1,
    "inner.optimizer": "adamw",
    "inner.steps": 8,
    "eval.every_rounds": 1000,
}
UPDATE_MEGABITS = 9.2


def next_rounds(peer: Peer, count: int, meanwhile: Callable[[], None] = lambda: None) -> list[Event]:
    """The round under way, and `count` whole ones after it."""
    first = peer.round + 1

    def are_over() -> bool:
        meanwhile()
        assert peer.status is None, peer.output[-2000:]
        return peer.round >= first + count

    until(are_over, "the rounds", 3600)
    return [event for event in peer.events("round") if 0 <= event["round"] - first <= count]


def lengths(rounds: Sequence[Event]) -> list[float]:
    return [later["time"] - earlier["time"] for earlier, later in itertools.pairwise(rounds)]


def show(what: str, rounds: Sequence[Event]) -> None:
    print(f"{what}\n  seconds: ", *(f"{seconds:.1f}" for seconds in lengths(rounds)))
    print("  attempts:", *(event["attempts"] for event in rounds[1:]))
    print("  members: ", *(len(event["members"]) for event in rounds[1:]), flush=True)


def churn(hosts: Hosts, victims: Sequence[int], seconds: float) -> Callable[[], None]:
    """Call the result often. It kills the victims in turn, and starts each again at once."""
    turns, due = itertools.cycle(victims), time.monotonic()

    def kill_if_due() -> None:
        nonlocal due
        if time.monotonic() >= due:
            due, host = due + seconds, next(turns)
            hosts.peers[host].kill()
            hosts.start(host, hosts.peers[host].folder.name)

    return kill_if_due


@scenario
def edge_churn(lab: Lab) -> bool:
    """One reachable peer and four that only dial out, one of which is killed every 7 s. Needs root."""
    hosts = Hosts(lab, 5, KEYS, dial_out=range(1, 5))
    core, *edge = hosts.start_all(hosts.all)
    for host in hosts.all:
        namespaces.limit_both_ways(host, 5)
    next_rounds(core, 2)
    show("without churn", calm := next_rounds(core, 5))
    show("with churn", churned := next_rounds(core, 10, churn(hosts, [4], 7)))
    steady = {peer.id for peer in (core, *edge[:-1])}
    ratio = statistics.mean(lengths(churned)) / statistics.mean(lengths(calm))
    whole = sum(steady <= set(event["members"]) for event in churned)
    sync = statistics.median(event["sync_seconds"] for event in edge[0].events("round"))
    print(f"an edge peer's sync took {sync:.1f} s")
    print(f"rounds took {ratio:.2f} times as long, and {whole} of {len(churned)} had every steady peer")
    return ratio <= 1.3 and whole == len(churned) and all(event["attempts"] == 1 for event in churned)


@scenario
def open_churn(lab: Lab) -> bool:
    """Five reachable peers with a 20 s sync. One is steady, and every 15 s another is killed. Needs root."""
    hosts, mbps = Hosts(lab, 5, KEYS), 0.8
    steady, *_ = hosts.start_all(hosts.all)
    until(lambda: all(peer.events("round", tier="core") for peer in hosts.peers.values()), "a core of five")
    for host in hosts.all:
        namespaces.limit_both_ways(host, mbps)
    show("without churn", next_rounds(steady, 1))
    kill, began = churn(hosts, [1, 2, 3, 4], 15), time.time()
    show("with churn", rounds := next_rounds(steady, 8, kill))
    allowed = rounds[0]["train_seconds"] + 4 * UPDATE_MEGABITS / mbps
    print(f"the first commit came {rounds[0]['time'] - began:.0f} s after the churn began")
    print(
        f"then one in {statistics.mean(lengths(rounds)):.0f} s. The core's link allows one in {allowed:.0f} s"
    )
    return statistics.mean(lengths(rounds)) <= 2 * allowed


@scenario
def one_slow_link(lab: Lab) -> bool:
    """Four peers on 20 Mbit/s, and then a fifth on 2 Mbit/s. Nobody states a bandwidth. Needs root."""
    hosts = Hosts(lab, 5, KEYS | {"inner.round_seconds": 15})
    for host in hosts.all:
        namespaces.limit_both_ways(host, 2 if host == 4 else 20)
    fast = hosts.start_all(range(4))
    until(lambda: all(peer.events("round", tier="core") for peer in fast), "a core of four")

    def standstill(rounds: Sequence[Event]) -> float:
        numbers = {event["round"] for event in rounds[1:]}
        return statistics.mean(
            e["sync_seconds"] for p in fast for e in p.events("round") if e["round"] in numbers
        )

    show("without it", alone := next_rounds(fast[0], 5))
    slow = hosts.start(4, "slow", fast[0])
    together([*fast, slow])
    show("with it", shared := next_rounds(fast[0], 12))
    ours, theirs = (
        sum(e["tokens"] for e in p.events("round") if shared[0]["round"] < e["round"] <= shared[-1]["round"])
        for p in (slow, fast[0])
    )
    print(f"the others stood still for {standstill(alone):.2f} s a round, then {standstill(shared):.2f} s")
    print(
        f"it gave {ours / theirs:.0%} of a fast peer's tokens, from the",
        *{e["tier"] for e in slow.events("round")},
    )
    assert_one_history([*fast, slow])
    return standstill(shared) <= 1.5 * standstill(alone) and ours > 0


def core_kills() -> None:
    """Kills a core peer in each phase, and counts the steps of the edge peers."""
    for role, phase in itertools.product(("leader", "reducer"), faults.PHASES):
        with new_lab() as lab:
            print(
                f"{role:8}{phase:8} all {kill_a_core_peer(lab, role, phase)} steps counted once", flush=True
            )
