"""Checks what docs/volunteer.md promises: peer.check's forecast, --when-idle, the caps, and a home router.

These need real load, real links or real routers, which the tests only stage. Each starts real peers, on
loopback or in network namespaces.
"""

import itertools
import json
import math
import signal
import statistics
import subprocess
import sys
import time

import numpy as np
import psutil

from scripts.common import namespaces
from scripts.common.swarms import new_lab, peer_on_host, run_flags
from tests.processes import faults
from tests.processes.lab import Lab, Peer, assert_one_history, spec, together, until

MBPS = 20
ROUNDS = 4
TOLERANCE = 0.25
LINK = ["--bandwidth-mbps", MBPS]

LOAD_SECONDS, LIMIT_SECONDS = 15, 10
WORKING_CORES = 0.05

CAP_MBPS, CAP_GB, CAP_TOLERANCE = 8, 0.1, 0.05
SPAN_SECONDS = {"up": 3, "down": 30}  # A receiver can hold back only what its buffers do not take.

HOMES = (1, 2, 3)
AWAY_SECONDS = 5


# The forecast


def forecast(case: str) -> bool:
    """peer.check's predictions hold over shaped links. Needs root.

    config    four peers with timed rounds, predicted from the spec alone
    live      a third peer joins a run that counts steps

    Each needs an idle machine for one to three minutes, and fails if a round's time or bytes are over
    25% off.
    """
    namespaces.isolate()
    for host in range(4):
        namespaces.add_host(host)
    with new_lab() as lab:
        predicted, peers = from_config(lab) if case == "config" else from_live_run(lab)
        real = observe(peers)
    errors = {key: predicted[key] / real[key] - 1 for key in real}
    for key, error in errors.items():
        print(f"{key:15} predicted {predicted[key]:13,.2f}  real {real[key]:13,.2f}  {error:+.1%}")
    return all(abs(errors[key]) <= TOLERANCE for key in ("round_seconds", "bytes_sent", "bytes_received"))


def shape(hosts: range) -> None:
    for host in hosts:
        namespaces.limit_both_ways(host, MBPS)


def predict(lab: Lab, host: int, *flags: object) -> dict[str, float]:
    planted = [faults.enter_namespace(f"h{host}")]
    check = lab.command(
        "peer.check", "--json", "--threads=1", "--device=cpu", *LINK, *flags, sabotage=planted
    )
    return dict(json.loads(check.wait().splitlines()[-1])["predicted"])


def from_config(lab: Lab) -> tuple[dict[str, float], list[Peer]]:
    flags = run_flags(5, inner__round_seconds=3, swarm__grace_seconds=2)
    predicted = predict(lab, 0, *flags, "--peers=4")
    peers = [peer_on_host(lab, 0, *LINK, *flags, "--start-peers=4")]
    peers += [
        peer_on_host(lab, host, *LINK, "--initial-peers", peers[0].address, "--start-peers=4")
        for host in (1, 2, 3)
    ]
    together(peers)
    shape(range(4))  # Not sooner, so that joining takes no time.
    return predicted, peers


def from_live_run(lab: Lab) -> tuple[dict[str, float], list[Peer]]:
    """Only two of the three train, so that each has a core of its own on a small machine."""
    shape(range(3))
    sizes = {"model__config__hidden_size": 256, "model__config__intermediate_size": 768}
    founder = peer_on_host(lab, 0, *LINK, *spec(**sizes, outer__codec="fp32", inner__steps=100))
    joining = ["--initial-peers", founder.address]
    helper = peer_on_host(lab, 1, *LINK, *joining, "--no-train")
    helper.await_event("round", lambda event: event["bytes_sent"] > 1e6)
    predicted = predict(lab, 2, *joining)
    peers = [founder, peer_on_host(lab, 2, *LINK, *joining)]
    together(peers)
    return predicted, peers


def observe(peers: list[Peer]) -> dict[str, float]:
    """The last peer's means, from the next round on."""
    first = together(peers, after=peers[-1].round)["round"]
    together(peers, after=first + ROUNDS - 1)
    before, *rounds = [each for each in peers[-1].events("round") if first <= each["round"] <= first + ROUNDS]
    assert [len(each["members"]) for each in rounds] == [len(peers)] * ROUNDS
    keys = "bytes_sent", "bytes_received", "train_seconds", "sync_seconds"
    means = {key: statistics.mean(each[key] for each in rounds) for key in keys}
    return {"round_seconds": (rounds[-1]["time"] - before["time"]) / ROUNDS} | means


# The caps


def caps() -> bool:
    """A peer keeps within 5% of --max-mbps and --max-gb-per-month. Needs root, and takes three minutes.

    The kernel counts the IP packets on its link, which has packets of 1,500 bytes. The peer is in the core
    in one run and at the edge in another, and is restarted once in each. A rate is the highest over 3 s for
    sending, and over 30 s for receiving. A burst is the most that any span carries beyond the cap.
    """
    namespaces.isolate()
    errors = []
    for host in range(3):
        name = namespaces.add_host(host)
        namespaces.run(f"ip netns exec {name} ip link set eth0 gso_max_segs 1")
    for host, placement in [(1, []), (2, ["--client-mode"])]:
        with new_lab() as lab:
            founder = peer_on_host(lab, 0, *run_flags(5, swarm__min_peers=2))
            flags = [
                "--initial-peers",
                founder.address,
                f"--max-mbps={CAP_MBPS}",
                f"--max-gb-per-month={CAP_GB}",
            ]
            counts = [(time.monotonic(), *ip_bytes(host))]
            for share in (0.7, math.inf):
                listen = [] if placement else ["--host-maddrs", f"/ip4/{namespaces.address(host)}/tcp/0"]
                peer = lab.peer(
                    "capped", *flags, *listen, *placement, sabotage=[faults.enter_namespace(f"h{host}")]
                )
                while sum(counts[-1][1:]) < share * 1e9 * CAP_GB and "Not taking part" not in peer.output:
                    assert peer.status is None, peer.output
                    time.sleep(0.1)
                    counts.append((time.monotonic(), *ip_bytes(host)))
                peer.leave()
        used, times = sum(ip_bytes(host)) / 1e9, np.array([each[0] for each in counts])
        print(f"{'edge' if placement else 'core'} peer: {used:.4f} GB in all, for a cap of {CAP_GB}")
        errors.append(used / CAP_GB - 1)
        for way, (name, seconds) in enumerate(SPAN_SECONDS.items(), 1):
            megabits, lag = 8e-6 * np.array([each[way] for each in counts]), 10 * seconds
            rates = (megabits[lag:] - megabits[:-lag]) / (times[lag:] - times[:-lag])
            most, ahead = rates.max(), megabits - CAP_MBPS * times
            burst = np.max(ahead - np.minimum.accumulate(ahead)) / 8
            print(
                f"  {name}: {most:.2f} Mbit/s over {seconds} s (cap {CAP_MBPS}); bursts of {burst:.2f} MB",
                flush=True,
            )
            errors.append(most / CAP_MBPS - 1)
    return bool(np.max(np.abs(errors)) <= CAP_TOLERANCE)


def ip_bytes(host: int) -> tuple[int, int]:
    """What that host has sent and received, without Ethernet's 14 bytes a packet."""
    link = psutil.net_io_counters(pernic=True, nowrap=False)[f"v{host}"]
    return link.bytes_recv - 14 * link.packets_recv, link.bytes_sent - 14 * link.packets_sent


# --when-idle


def when_idle() -> bool:
    """A --when-idle peer makes way for real load, and comes back.

    It needs an idle machine for about two minutes. It fails if the peer still works 10 s into the load, or
    holds up the other peer.
    """
    with new_lab() as lab:
        flags = spec(model__config__hidden_size=128, inner__steps=100, swarm__grace_seconds=600)
        steady = lab.founder("steady", *flags, fresh=True)
        idle = lab.joiner("idle", steady, "--when-idle", fresh=True)
        together([steady, idle], after=together([steady, idle])["round"] + 8)
        first = steady.round
        stopped, cores = under_load(idle)
        ended, last = time.time(), steady.round
        until(lambda: len(idle.events("start")) > 1, "it to come back")
        back = together([steady, idle], after=steady.round)["time"] - ended
        time.sleep(10)
        pauses, rounds = len(idle.events("stop")), steady.events("round")

    loaded = [each for each in rounds if first < each["round"] <= last]
    usual = statistics.median(each["sync_seconds"] for each in rounds if len(each["members"]) == 2)
    longest, sizes = max(each["sync_seconds"] for each in loaded), {each["tokens"] for each in rounds}
    print(f"stopped working {stopped:.1f} s into the load, and then used {cores:.3f} cores")
    print(f"the other peer stood still for at most {longest:.2f} s a round ({usual:.2f} s without load)")
    print(f"its rounds were {'whole' if len(sizes) == 1 else 'cut short'}")
    print(f"a member again {back:.1f} s after the load ended; pauses: {pauses}")
    return max(stopped, longest) <= LIMIT_SECONDS and len(sizes) == 1 and pauses == 1


def cpu_seconds(peer: Peer) -> float:
    return float(sum(psutil.Process(peer.pid).cpu_times()[:4]))


def under_load(peer: Peer) -> tuple[float, float]:
    """How long the peer went on working, and the cores that it used once the limit had passed."""
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as load:
        try:
            samples = [(time.monotonic(), cpu_seconds(peer))]
            while samples[-1][0] - samples[0][0] < LOAD_SECONDS:
                time.sleep(0.5)
                samples.append((time.monotonic(), cpu_seconds(peer)))
        finally:
            load.kill()
    began, (end, used) = samples[0][0], samples[-1]
    working = [b[0] for a, b in itertools.pairwise(samples) if b[1] - a[1] > WORKING_CORES * (b[0] - a[0])]
    limit, used_by_then = next(sample for sample in samples if sample[0] - began > LIMIT_SECONDS)
    return max(working) - began, (used - used_by_then) / (end - limit)


# NATs


def behind_nats() -> None:
    """Three peers behind separate NATs train together. Needs root.

    They do so through one reachable --no-train peer, which is restarted twice. It takes about a minute, and
    fails unless each of the three, and peer.check, finds that it cannot be dialled, and all keep one history.
    """
    namespaces.isolate()
    planted = [faults.enter_namespace(namespaces.add_host(0))]
    with new_lab() as lab:
        flags = [*spec(inner__steps=20), "--no-train"]
        reachable = lab.peer("reachable", *flags, sabotage=planted)
        addresses = reachable.await_event("start")["addresses"]
        address = next(each for each in addresses if f"/{namespaces.address(0)}/" in each)
        began, homes = time.time(), []
        for router in HOMES:
            home = namespaces.add_home(router)
            homes.append(lab.joiner(home, address, sabotage=[faults.enter_namespace(home)]))
        print(f"start: {train_on(reachable, homes, began)}", flush=True)
        # Its neighbour in that home can dial it, which must not count.
        asking = ["--json", "--no-train", "--initial-peers", homes[-1].address, address]
        check = lab.command("peer.check", *asking, sabotage=[faults.enter_namespace(home)])
        assert json.loads(check.wait().splitlines()[-1])["reach"]["reachable"] is False, check.output
        for peer in homes:
            notice = peer.await_event("notice", kind="reach")
            assert "cannot dial this one" in notice["message"], notice
            waited = notice["time"] - peer.await_event("start")["time"]
            print(f"{peer.folder.name}: says after {waited:.1f} s that it cannot be dialled", flush=True)

        for number in (signal.SIGTERM, signal.SIGKILL):
            reachable.signal(number)
            reachable.wait(0 if number == signal.SIGTERM else -number)
            time.sleep(AWAY_SECONDS)
            reachable = lab.peer("reachable", *flags, sabotage=planted)
            restarted = reachable.await_event("start")["time"]
            print(f"{number.name}: {train_on(reachable, homes, restarted)}", flush=True)

        for peer in [*homes, reachable]:
            peer.leave()
        started = [each for each in lab.commands if isinstance(each, Peer)]
        assert_one_history(started)
        assert not any(peer.events("adopt", reason="fork") for peer in started)
        print(f"one history of {reachable.round} rounds, and no fork")


def train_on(reachable: Peer, homes: list[Peer], since: float) -> str:
    """Waits for ten rounds of all three, and for the reachable peer to hold the same state."""
    first = together(homes, after=max(peer.round for peer in homes))
    last = together(homes, after=first["round"] + 9)
    reachable.await_event("round", round=last["round"], state_hash=last["state_hash"])
    return (
        f"all three are members after {first['time'] - since:.1f} s, "
        f"and all four hold {last['state_hash'][:12]} at round {last['round']}"
    )
