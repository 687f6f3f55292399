"""A visit to a run, under a passing identity: one look, or a watch that lasts until it is stopped.

Notices when the run that a watcher sees is not a continuation of what it saw before, and says why.

The owner may have rolled the run back, another branch may have won a fork, or the only peers that answer may
be behind. Each takes rounds and tokens off the page. We compare summaries, rather than ask a peer what
happened to it, because the change may lie between two peers that we asked in turn.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from dht.node import Node
from peer.config.machine import MachineSettings
from peer.config.spec import RunSpec
from peer.errors import Failure
from peer.monitor.dashboard import Dashboard, PageServer
from peer.monitor.overview import Overview, overview_of
from peer.monitor.watcher import RunFinder, Watcher
from peer.net.access import given_invitation
from peer.net.summary import Summary
from peer.protocol.orders import AdminLog
from peer.storage.history import HistoryRow
from peer.storage.notes import MAX_ENTRIES


class BranchChanges:
    def __init__(self, first: Summary) -> None:
        self._furthest = first  # of the branch that is shown
        self._change = ""  # the newest

    def after(self, summary: Summary, now: float) -> str:
        """Takes the newest summary and the Unix time, and returns what the page should say, if anything."""
        before, head = self._furthest.head, summary.head
        when = time.strftime("At %H:%M on %d %b", time.localtime(now))
        if before and head:
            lost, gained = (
                _has_more_tokens(self._furthest, summary),
                _has_more_tokens(summary, self._furthest),
            )
            if summary.rollback and summary.rollbacks > self._furthest.rollbacks:
                change = f"the owner rolled the run back to round {summary.rollback.round:,}"
                self._change = f"{when}, {change}. The later rounds and their tokens were dropped."
            elif _commits_differ(self._furthest, summary) or (lost and gained):
                change = f"the run had split, and this page changed to another branch at round {head.round:,}"
                self._change = f"{when}, {change}. Rounds and tokens that only the old one had were dropped."
            elif lost:
                return (
                    f"The run had reached round {before.round:,}, but the peers that answer are at round "
                    f"{head.round:,}. The later rounds and their tokens are not shown."
                )
        if head:
            self._furthest = summary
        return self._change


def _commits_differ(one: Summary, other: Summary) -> bool:
    commits = {mark.round: mark.commit for mark in one.marks}
    return any(commits.get(mark.round, mark.commit) != mark.commit for mark in other.marks)


def _has_more_tokens(one: Summary, other: Summary) -> bool:
    """In all, or for any contributor. Along one branch, none of these ever shrinks."""
    assert one.head
    assert other.head
    if one.head.total_tokens > other.head.total_tokens:
        return True
    if MAX_ENTRIES in (len(one.credits), len(other.credits)):  # A full list drops its smallest.
        return False
    tokens = {each.peer: each.tokens for each in other.credits}
    return any(each.tokens > tokens.get(each.peer, 0) for each in one.credits)


SHORTEST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 1.0, 5.0
BYTES_A_SECOND = 10_000  # of summaries. A large swarm is looked at less often.
SEARCH_SECONDS = 60.0
LOST_SEARCH_SECONDS = 3.0


@dataclass
class WatchSession:
    node: Node
    spec: RunSpec
    admin_log: AdminLog  # as it was when we came
    watcher: Watcher
    summaries: list[Summary]  # the newest that we got

    def overview(self) -> Overview:
        return overview_of(self.spec, self.summaries, self.watcher.dialled, closed=self.admin_log.closed)


@asynccontextmanager
async def visiting(settings: MachineSettings, *, watching: bool = False) -> AsyncIterator[WatchSession]:
    invitation = given_invitation(settings.invite)
    node = await Node.start()
    try:
        run = await RunFinder(node, settings.initial_peers, settings.run, invitation).find()
        spec, watcher = run.spec(), Watcher(node, run, settings.initial_peers, invitation, watching=watching)
        if not (summaries := await watcher.look()):
            raise Failure(f"the run {spec.name} is there, but none of its peers sent its status. Try again")
        yield WatchSession(node, spec, run.admin_log or AdminLog(run.id), watcher, summaries)
    finally:
        await node.close()


async def look_once(settings: MachineSettings, *, history: bool) -> tuple[Overview, Sequence[HistoryRow]]:
    async with visiting(settings) as visit:
        if history and not await visit.watcher.read_history(visit.summaries[0]):
            raise Failure("the peer that was sending the history went away. Try again")
        return visit.overview(), visit.watcher.rows


async def watch(settings: MachineSettings, server: PageServer, say: Callable[[str], None]) -> None:
    async with visiting(settings, watching=True) as visit:
        dashboard, looked = Dashboard(visit.overview()), asyncio.Event()
        server.start(dashboard)
        others = (
            "" if server.is_private else " Anyone who can reach that port sees the run, and how to join it."
        )
        say(f"Watching {visit.spec.name} at {server.url} until you press Ctrl-C.{others}")
        tasks = [
            asyncio.create_task(_keep_looking(visit, dashboard, looked, say)),
            asyncio.create_task(_keep_reading(visit, dashboard, looked)),
            asyncio.create_task(_keep_searching(visit, dashboard)),
            asyncio.create_task(_watch_daemon(visit.node)),
        ]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()


async def _keep_looking(
    visit: WatchSession, dashboard: Dashboard, looked: asyncio.Event, say: Callable[[str], None]
) -> None:
    lost, changes = False, BranchChanges(visit.summaries[0])
    while True:
        pause = SHORTEST_PAUSE_SECONDS
        if summaries := await visit.watcher.look():
            size = sum(300 * len(each.peers) + 80 * len(each.credits) for each in summaries)
            pause = min(max(size / BYTES_A_SECOND, pause), LONGEST_PAUSE_SECONDS)
            visit.summaries = summaries
            dashboard.saw(visit.overview(), pause, changes.after(summaries[0], time.time()))
            looked.set()
        if lost != dashboard.is_silent:
            lost = not lost
            why = "The run is finished, and its peers have left." if visit.summaries[0].finished else None
            say((why or "No peer answers. Still looking.") if lost else "Found the swarm again.")
        await asyncio.sleep(pause)


async def _keep_reading(visit: WatchSession, dashboard: Dashboard, looked: asyncio.Event) -> None:
    """Apart from the looks, since a long history may take a while to come."""
    while True:
        await looked.wait()
        looked.clear()
        summaries = visit.summaries
        whole = await visit.watcher.read_history(summaries[0])
        dashboard.read(visit.watcher.rows)
        if whole:
            await asyncio.gather(*(visit.watcher.release(s.peers[0].peer) for s in summaries if s.leaving))


async def _keep_searching(visit: WatchSession, dashboard: Dashboard) -> None:
    searched_at = time.monotonic()
    while True:
        await asyncio.sleep(LOST_SEARCH_SECONDS)
        if dashboard.is_silent or time.monotonic() - searched_at > SEARCH_SECONDS:
            await visit.watcher.search()
            dashboard.refusal, searched_at = visit.watcher.refusal, time.monotonic()


async def _watch_daemon(node: Node) -> None:
    status = await node.wait_for_exit()
    await asyncio.sleep(1)  # Ctrl-C reaches it too, and we are then stopped meanwhile.
    raise Failure(f"our libp2p daemon died (status {status}). Run the same command again")
