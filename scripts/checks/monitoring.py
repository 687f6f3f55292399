"""Times peer.status and its page against real peers on loopback, and takes the docs' screenshot.

A long run of many peers is staged: three real peers are given a made-up history, and list 61 more as online.
"""

import json
import math
import random
import signal
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import mean, median, stdev
from typing import Any
from urllib.request import urlopen

import psutil

from peer.net.summary import SUMMARY, Summary
from peer.storage.checkpoints import CheckpointStore, short_id
from peer.storage.history import HistoryRow, MetricsHistory, RoundMetrics
from peer.storage.notes import NotesStore, Tally
from scripts.common.swarms import new_lab
from tests.processes import faults
from tests.processes.browser import Tab, chromium, serve_page
from tests.processes.lab import REPOSITORY, Lab, Peer, spec, together, until
from tests.protocol.samples import digest, peer_id

ROUNDS, PEERS, REAL_PEERS = 10_000, 64, 3
MADE_UP_IDS = [peer_id(number) for number in range(PEERS)]
STEP_SECONDS = 0.05  # slept, as a GPU's would be, so that the machine has room for the watchers


def check(case: str) -> None:
    """Times peer.status and its page against real peers.

    frozen    how soon status answers with one peer frozen
    outage    how soon the page and a peer find one that was long away
    page      how soon the page shows 10,000 rounds of 64 peers (needs Chromium)
    rounds    what watching that run adds to a round
    """
    with new_lab() as lab:
        {"frozen": frozen, "outage": outage, "page": page, "rounds": rounds}[case](lab)


def paced(*more: Any) -> dict[str, Any]:
    return {"sabotage": [faults.slow_steps(STEP_SECONDS), *more]}


def spread(seconds: list[float]) -> str:
    return f"median {median(seconds):.2f} s, worst {max(seconds):.2f} s of {len(seconds)}"


def frozen(lab: Lab) -> None:
    meeting_point = lab.bootstrap()
    founder = lab.joiner("a", meeting_point, *spec(swarm__timeout_seconds=600), **paced())
    peers = [founder, *(lab.joiner(name, founder, **paced()) for name in "bcd")]
    together(peers)
    founder.leave()
    live, victim = peers[1:3]
    for name, asked in {
        "a live peer": [live],
        "the frozen peer and a live one": [victim, live],
        "a meeting point": [meeting_point],
    }.items():
        seconds = []
        victim.signal_group(signal.SIGSTOP)
        for _ in range(3):
            began, addresses = time.monotonic(), [each.address for each in asked]
            printed = lab.command("peer.status", "--json", "--initial-peers", *addresses, fresh=True).wait()
            seconds.append(time.monotonic() - began)
            assert len(json.loads(printed)["peers"]) == 3
        print(f"through {name}: {spread(seconds)}")
        victim.signal_group(signal.SIGCONT)  # before libp2p gives up on it
        together(peers[1:], live.round)


def outage(lab: Lab, seconds: float = 200.0) -> None:
    """The one peer that accepts connections goes away. It can't dial the others, so they must find it."""
    founder = lab.founder("a", *spec(), **paced())
    hidden = lab.joiner("b", founder, "--client-mode", **paced())
    together([founder, hidden])
    server = serve_page(lab, founder.address)
    founder.leave()
    time.sleep(seconds)
    founder = lab.founder("a", **paced())
    back_at = founder.await_event("start")["time"]
    until(lambda: not json.load(urlopen(f"{server.url}status.json"))["lost"], "the page to find it")
    print(f"after {seconds:g} s away, it was on the page in {time.time() - back_at:.1f} s")
    print(f"and in a round with the other peer in {together([founder, hidden])['time'] - back_at:.1f} s")


def backdate(folder: Path) -> None:
    """Gives a stopped founder a made-up past, in which every round has other members."""
    chance, rows, tokens = random.Random(0), [], dict.fromkeys(MADE_UP_IDS, 0)
    for number in range(ROUNDS + 1):
        online = [
            peer for at, peer in enumerate(MADE_UP_IDS) if math.sin(number / (200 + 9 * at) + at) > -0.7
        ]
        members = tuple(sorted(peer for peer in online if number and chance.random() < 0.97))
        tokens |= {peer: tokens[peer] + 512 for peer in members}
        loss, sync = 2 + 3.5 / (1 + number / 300), chance.uniform(4, 8)
        measured = 60 + sync, 60, sync, chance.gauss(loss, 0.05), loss + 0.1
        figures = RoundMetrics(*(round(each, 5) for each in measured))
        rows.append(
            HistoryRow(number, digest(number)[:12], 512 * len(members), members, len(members), figures)
        )
    store = CheckpointStore(folder)
    manifest, snapshot = store.checkpoints()[0].load()
    plan = replace(manifest.commit.plan, round=ROUNDS, total_tokens=sum(tokens.values()))
    commit = replace(manifest.commit, plan=plan)
    rows[-1] = rows[-1]._replace(commit=short_id(commit.id))
    lineage = tuple(row.commit for row in rows[-4096:])
    store.write_checkpoint(
        replace(manifest, commit=commit, lineage=lineage, tally=Tally(tokens)), snapshot.state
    )
    history = MetricsHistory(folder)
    history.merge(rows)
    history.save()
    NotesStore(folder, read_only=False).name({peer: f"machine-{at}" for at, peer in enumerate(MADE_UP_IDS)})


def list_made_up_peers() -> None:
    """Planted in a peer, whose summary then lists 64 peers as online."""

    @faults.around(SUMMARY, "encode")
    def _(encode: Any, summary: Summary) -> bytes:
        me = summary.peers[0]
        others = [
            replace(me, peer=peer, listens=False, profile=replace(me.profile, name=f"machine-{at}"))
            for at, peer in enumerate(MADE_UP_IDS[: PEERS - len(summary.peers)])
        ]
        return encode(replace(summary, peers=(*summary.peers, *others)))


def long_run(lab: Lab) -> list[Peer]:
    """The last peer is a newcomer, which has its history from the others."""
    founder = lab.founder("a", *spec(rounds=2 * ROUNDS), **paced())
    founder.await_event("round")
    founder.leave()
    backdate(founder.folder)
    peers = [lab.founder("a", **paced(list_made_up_peers))]
    peers += [lab.joiner(f"p{i}", peers[0], **paced(list_made_up_peers)) for i in range(1, REAL_PEERS)]
    together(peers, ROUNDS)
    until(lambda: len(list(peers[-1].folder.glob("history/page-*"))) > ROUNDS // 128, "the history to come")
    size = sum(path.stat().st_size for path in peers[-1].folder.glob("history/page-*"))
    print(f"a newcomer holds {size / 1e6:.2f} MB of history")
    return peers


def whole_run_drawn(tab: Tab) -> None:
    tab.wait("body[data-drawn]:not([data-drawn='0'])")
    tab.page.evaluate("new Promise((painted) => requestAnimationFrame(() => setTimeout(painted)))")


def page(lab: Lab) -> None:
    peers = long_run(lab)
    peers[0].leave()
    server = serve_page(lab, peers[-1].address)
    began = time.monotonic()
    until(lambda: json.load(urlopen(f"{server.url}charts.json"))["rounds"], "the history to come")
    print(f"peer.status had the history {time.monotonic() - began:.2f} s after it printed its address")
    seconds = []
    with chromium() as browser:
        for _ in range(7):
            tab = Tab(browser, server.url)  # with an empty cache
            whole_run_drawn(tab)
            seconds.append(time.monotonic() - tab.opened_at)
            assert tab.plotted("loss")[0][-1] > 0.99 * ROUNDS
            assert (len(tab.texts("#peers tbody tr")), tab.errors) == (PEERS, [])
            assert len(tab.texts("#lane-names div")) >= PEERS
            tab.page.close()
    print(f"from opening the page until all is drawn: {spread(seconds)}")


def rounds(lab: Lab, watchers: int = 4, turns: int = 6, turn_seconds: float = 5.0) -> None:
    """The watchers are stopped and let go in turn, so that a drift of the machine falls on both alike."""
    peers = long_run(lab)
    asked = peers[-1]
    process = psutil.Process(asked.pid)
    laps: dict[str, list[list[float]]] = {"unwatched": [], "watched": []}
    cpu = dict.fromkeys(laps, 0.0)

    def lengths(began: float) -> list[float]:
        times = [event["time"] for event in asked.events("round") if event["time"] > began]
        return [later - earlier for earlier, later in pairwise(times)]

    began = time.time()
    servers = [serve_page(lab, asked.address) for _ in range(watchers)]
    for server in servers:
        until(lambda url=server.url: json.load(urlopen(f"{url}charts.json"))["rounds"], "the history")
    first = lengths(began)
    for _ in range(turns):
        for name, number in [("unwatched", signal.SIGSTOP), ("watched", signal.SIGCONT)]:
            for server in servers:
                server.signal(number)
            began, used = time.time(), sum(process.cpu_times()[:2])
            time.sleep(turn_seconds)
            laps[name].append(lengths(began))
            cpu[name] += sum(process.cpu_times()[:2]) - used
    print(
        f"while {watchers} watchers start and fetch it all: {len(first)} rounds, {1000 * mean(first):.1f} ms"
    )
    for name, each in laps.items():
        means = [1000 * mean(lap) for lap in each]
        print(
            f"{name}: {sum(map(len, each))} rounds, {mean(means):.1f} ms "
            f"± {stdev(means) / math.sqrt(turns):.1f}, the asked peer using "
            f"{cpu[name] / turns / turn_seconds:.1%} of a core"
        )


def screenshot() -> None:
    """Writes docs/dashboard.png, from a run of four real peers. Needs Chromium."""
    with new_lab() as lab:
        keys = ["name=club", "rounds=200", "inner.steps=10", 'eval.prompts=["def "]', "eval.every_rounds=5"]
        founder = lab.founder("a", *(f"--set={key}" for key in keys), "--name", "attic-desktop")
        founder.await_event("round", round=4)
        laptop = lab.joiner("b", founder, "--name", "library-laptop", "--client-mode")
        helper = lab.joiner("c", founder, "--name", "rented-server", "--no-train")
        founder.await_event("round", round=16)
        tower = lab.joiner("d", founder, "--name", "office-tower")
        founder.await_event("round", round=30)
        founder.leave()
        server = serve_page(lab, helper.address)
        together([laptop, tower], 46)
        with chromium() as browser:
            tab = Tab(browser, server.url, height=1000)
            whole_run_drawn(tab)
            tab.page.screenshot(path=REPOSITORY / "docs" / "dashboard.png", full_page=True)
