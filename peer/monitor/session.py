"""Follows a run from outside, without joining it. `peer.status` and `peer.check` come in here.

`open_watcher` starts a node under a temporary identity, finds the run behind the given addresses, and gives a
`Watcher`, which asks the run's peers for summaries and for the history. Each core peer answers for its own
edge peers, and any can take over as the source of the run's figures. `look_once` asks one time. `watch` keeps
asking, and feeds the live page. All of this runs on the network thread, and no frozen peer may hold it up for
long.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import NoReturn

from dht import presence
from dht.addresses import by_peer, peer_id_of
from dht.channel import Channel, NetworkError
from dht.node import DIAL_SECONDS, Node
from dht.thread import any_of
from peer.config.machine import MachineSettings
from peer.errors import Failure, PeerFault
from peer.monitor.dashboard import BranchChanges, Dashboard, PageServer
from peer.monitor.overview import Overview, overview_of
from peer.net.access import Refusal, given_invitation
from peer.net.handshake import FoundRun, Hello, RunSearch, enter, meet, shows_invitation, stream
from peer.net.summary import Summary, ask_page, ask_summary
from peer.protocol.commit import MAX_PEERS
from peer.protocol.invitations import Invitation
from peer.protocol.orders import AdminLog
from peer.runtime.launch import choose_run, is_named, no_run
from peer.storage.history import HistoryRow, join_pages

GRACE_SECONDS = 0.3  # that we wait for the other answers, once one has come
ASKED_AT_ONCE = 8  # peers of one run
ASKED_RUNS = 16
MAX_KNOWN_PEERS = 4 * MAX_PEERS
SOURCE_SECONDS = 3.0  # that we wait for the source, before we ask others
UNLISTED_SECONDS = 0.7  # that we wait for the peers that no answer covers
UNLISTED_PAUSE_SECONDS = 15.0  # before we ask such a peer again, if it did not answer
PAGE_SECONDS = 30.0

SHORTEST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 1.0, 5.0  # between the live page's looks
SUMMARY_BYTES_A_SECOND = 10_000  # So a large swarm is looked at less often.
SEARCH_SECONDS = 60.0  # between searches for new peers
LOST_SEARCH_SECONDS = 3.0  # the same, while no peer answers


async def look_once(settings: MachineSettings, *, history: bool) -> tuple[Overview, Sequence[HistoryRow]]:
    async with open_watcher(settings) as watcher:
        if history and not await watcher.read_history(watcher.summaries[0]):
            raise Failure("the peer that was sending the history went away. Try again")
        return watcher.overview(), watcher.rows


@asynccontextmanager
async def open_watcher(settings: MachineSettings, *, watching: bool = False) -> AsyncIterator["Watcher"]:
    """Gives a watcher that has had its first answer, or raises an error that tells the user why not."""
    invitation = given_invitation(settings.invite)
    node = await Node.start()
    try:
        run = await RunFinder(node, settings.run, invitation).find(settings.initial_peers, settings.owner)
        watcher = Watcher(node, run, settings.initial_peers, invitation, watching=watching)
        if not await watcher.look():
            name = watcher.spec.name
            raise Failure(f"the run {name} is there, but none of its peers sent its status. Try again")
        yield watcher
    finally:
        await node.close()


class RunFinder:
    """Finds the run behind some addresses, quickly even where a peer is frozen.

    A peer that joins waits for every answer, since it might otherwise found a second run. This does not.
    """

    def __init__(self, node: Node, wanted: str | None, invitation: Invitation | None) -> None:
        self._node, self._wanted, self._invitation = node, wanted, invitation
        self._answered: set[str] = set()
        self._runs: dict[str, FoundRun] = {}

    async def find(self, initial_peers: Sequence[str], owner: str | None = None) -> FoundRun:
        await any_of((self._try(peer, own) for peer, own in by_peer(initial_peers).items()), GRACE_SECONDS)
        for core in [run.unasked_core() for run in self._runs.values() if run.is_public]:
            await any_of((self._greet(peer, own, direct=False) for peer, own in core.items()), GRACE_SECONDS)
        found = RunSearch(self._answered, list(self._runs.values())).vetted(owner, initial_peers)
        if run := choose_run(found, self._wanted):
            return run
        raise no_run(found, initial_peers, self._wanted)

    async def _try(self, peer: str, addresses: Sequence[str]) -> bool:
        """An initial peer is either in the run itself, or a way into the DHT, where the run's peers are."""
        try:
            await self._node.connect(peer, addresses)
        except NetworkError:
            return False
        if await self._greet(peer, addresses, direct=True):
            self._answered.add(peer)
            return True
        if not await self._node.ping(peer):
            return False
        self._answered.add(peer)
        await asyncio.sleep(0.01)  # hivemind adds the peer to our routing table in a task of its own.
        return await self._search(thorough=False) or await self._search(thorough=True)

    async def _search(self, *, thorough: bool) -> bool:
        groups: dict[str, list[presence.Presence]] = {}
        for record in await presence.look_up(self._node, thorough=thorough):
            if record.addresses:
                groups.setdefault(record.group, []).append(record)
        asked = [record for group in list(groups.values())[:ASKED_RUNS] for record in group[:ASKED_AT_ONCE]]
        return await any_of(
            (self._greet(record.peer, record.addresses, direct=False) for record in asked), GRACE_SECONDS
        )

    async def _greet(self, peer: str, addresses: Sequence[str], *, direct: bool) -> bool:
        """Whether the peer is in a run that may be the wanted one."""
        with suppress(NetworkError, PeerFault):
            hello = await meet(self._node, peer, addresses, Hello(), self._invitation)
            if hello.run_id is not None:
                run = self._runs.setdefault(hello.run_id, FoundRun(hello.run_id, hello))
                run.heard(hello, addresses)
                run.direct |= direct
                return not self._wanted or is_named(self._wanted, run.name, run.id)
        return False


@dataclass
class _KnownPeer:
    addresses: tuple[str, ...] = ()
    is_invited: bool = False  # to a public run
    failures: int = 0  # in a row
    failed_at: float = float("-inf")


class Watcher:
    """Asks one peer, the source, about the run, and turns to another if that one fails or falls behind."""

    def __init__(
        self,
        node: Node,
        run: FoundRun,
        initial_peers: Sequence[str],
        invitation: Invitation | None = None,
        *,
        watching: bool = False,
    ) -> None:
        """If `watching`, the peers that we ask wait for us at the end of the run, until `release`."""
        self.node, self.spec = node, run.spec()
        self.admin_log = run.admin_log or AdminLog(run.id, run.owner)  # as it was when we came
        self._public_owner = None if self.admin_log.closed else run.owner
        self.summaries: list[Summary] = []  # from the last look that got an answer
        self.rows: Sequence[HistoryRow] = ()  # They are replaced whole, so any thread may read them.
        self._run_id, self._initial_peers = run.id, initial_peers
        self._invitation, self._watching = invitation, watching
        self._known: dict[str, _KnownPeer] = {}
        self._source: str | None = peer_id_of(run.addresses[0])
        self._pages: dict[int, list[HistoryRow]] = {}
        self._page_versions: dict[int, tuple[str, str, int]] = {}  # the peer, its session and its stamp
        self._learn([*run.addresses, *run.hello.known])

    def overview(self) -> Overview:
        return overview_of(
            self.spec,
            self.summaries,
            self._addresses_of,
            closed=self.admin_log.closed,
            owner=self._public_owner,
        )

    async def look(self) -> list[Summary]:
        """The best peer's view, then those of any peers that it does not cover. Empty if nobody answers."""
        answers: dict[str, Summary] = {}
        if self._source:
            await self._ask_all(SOURCE_SECONDS, [self._source], answers)
        if not answers:
            likeliest = sorted(self._known, key=lambda peer: self._known[peer].failures)[:ASKED_AT_ONCE]
            await any_of((self._ask(peer, answers) for peer in likeliest), GRACE_SECONDS)
        if not answers:
            self._source = None
            return []
        asked = set(answers)
        for _ in range(2):  # An edge peer lists one core peer, which lists the rest.
            asked.update(core := self._core_to_ask(answers, asked))
            await self._ask_all(DIAL_SECONDS, core, answers)
        await self._ask_all(UNLISTED_SECONDS, self._unlisted(answers), answers)
        # A volunteer could report anything.
        answers = {peer: each for peer, each in answers.items() if self._is_invited(peer)} or answers
        # Sticking with one source spares us fetching its history again.
        ranked = sorted(
            answers,
            key=lambda peer: (_weight(answers[peer]), answers[peer].peers[0].core, peer == self._source),
            reverse=True,
        )
        self._source, self.summaries = ranked[0], [answers[peer] for peer in ranked]
        return self.summaries

    async def release(self, peer: str) -> None:
        """Tells a peer that is leaving that we have all that we need of it."""
        with suppress(NetworkError, PeerFault), await self._open(peer, DIAL_SECONDS) as channel:
            await ask_summary(channel, watching=False)

    async def search(self) -> Refusal | None:
        """Looks for new peers, since those that we knew may all have gone.

        Returns why the peers that it dialled turn us away, if they do.
        """
        answered = await self.node.join([*self._initial_peers, *self._addresses_of(self._source or "")])
        records = await presence.look_up(self.node) if answered else []
        self._learn(address for r in records if r.group == self._run_id for address in r.addresses)
        refusals = await asyncio.gather(*map(self._refusal_of, answered & self._known.keys()))
        return next(filter(None, refusals), None)

    async def _refusal_of(self, peer: str) -> Refusal | None:
        with suppress(NetworkError, PeerFault):
            hello = await meet(self.node, peer, self._addresses_of(peer), Hello(brief=True), self._invitation)
            return hello.refusal if hello.run_id == self._run_id else None
        return None

    async def read_history(self, summary: Summary) -> bool:
        """Fetches the pages that have changed, and returns whether it got them all."""
        source = summary.peers[0].peer
        wanted = {number: (source, summary.session, page.stamp) for number, page in enumerate(summary.pages)}
        if wanted == self._page_versions:
            return True
        try:
            with await self._open(source, PAGE_SECONDS) as channel:
                for number, version in wanted.items():
                    if self._page_versions.get(number) != version:
                        self._pages[number] = await ask_page(channel, number, watching=self._watching)
                        self._page_versions[number] = version
        except (NetworkError, PeerFault):
            return False
        self._pages, self._page_versions = {number: self._pages[number] for number in wanted}, wanted
        # Pages may have shifted as we read them. The next look mends that.
        self.rows = join_pages(self._pages.values())
        return True

    def _core_to_ask(self, answers: dict[str, Summary], asked: set[str]) -> list[str]:
        """The core peers that know of peers which the answers may not list."""
        return sorted(
            {
                each.peer
                for summary in answers.values()
                for each in summary.peers
                if each.core
                and each.silent_seconds is None
                and (each.edge_peers or not summary.peers[0].core)
            }
            - asked
        )

    def _unlisted(self, answers: dict[str, Summary]) -> list[str]:
        """Peers to ask directly: those that no answer lists, and any that are far ahead of the answers."""
        best = max(summary.head.round if summary.head else -2 for summary in answers.values())
        seen = [each for summary in answers.values() for each in summary.peers]
        covered = {each.peer for each in seen if not each.mark or each.mark.round <= best + 1}
        since = time.monotonic() - UNLISTED_PAUSE_SECONDS
        due = [
            peer
            for peer, known in self._known.items()
            if peer not in covered and peer not in answers and known.failed_at < since
        ]
        return sorted(due, key=lambda peer: self._known[peer].failures)[:ASKED_AT_ONCE]

    async def _ask_all(self, seconds: float, peers: Sequence[str], answers: dict[str, Summary]) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await asyncio.gather(*(self._ask(peer, answers) for peer in peers))

    async def _ask(self, peer: str, answers: dict[str, Summary]) -> bool:
        known = self._known.get(peer, _KnownPeer())
        known.failures, known.failed_at = known.failures + 1, time.monotonic()  # We may be cancelled.
        with suppress(NetworkError, PeerFault), await self._open(peer, DIAL_SECONDS) as channel:
            if self._public_owner and not known.is_invited:
                hello = await meet(self.node, peer, known.addresses, Hello(), self._invitation)
                self.admin_log = self.admin_log.updated_by(hello.charter or self.admin_log)
                known.is_invited = shows_invitation(hello, peer, self.admin_log)
            summary = await ask_summary(channel, watching=self._watching)
            if summary.peers[0].peer == peer:
                answers[peer], known.failures, known.failed_at = summary, 0, float("-inf")
                self._learn(address for each in summary.peers for address in each.own_addresses)
                return True
        return False

    async def _open(self, peer: str, timeout: float) -> Channel:
        await enter(self.node, peer, self._addresses_of(peer), self._invitation)
        return await self.node.open(peer, stream(self._run_id, "status"), timeout)

    def _is_invited(self, peer: str) -> bool:
        return peer in self._known and self._known[peer].is_invited

    def _addresses_of(self, peer: str) -> tuple[str, ...]:
        return self._known[peer].addresses if peer in self._known else ()

    def _learn(self, addresses: Iterable[str]) -> None:
        """Remembers where peers can be dialled. If there are too many, the least reliable is forgotten."""
        for peer, heard in by_peer(list(addresses)).items():
            if peer in self.admin_log.banned:  # Its branch may well be the heaviest.
                continue
            if peer not in self._known and len(self._known) >= MAX_KNOWN_PEERS:
                del self._known[max(self._known, key=lambda each: self._known[each].failures)]
            known = self._known.setdefault(peer, _KnownPeer())
            if new := [address for address in heard if address not in known.addresses]:
                # The first one worked, or was given to us. Of the rest, the newest stay.
                kept = [*known.addresses[:1], *new, *known.addresses[1:]]
                known.addresses, known.failures = tuple(dict.fromkeys(kept))[: presence.MAX_ADDRESSES], 0


def _weight(summary: Summary) -> tuple[int, int]:
    """The heaviest branch is the run. But a rollback voids those of peers that have not heard of it."""
    return summary.rollbacks, summary.head.total_tokens if summary.head else -1


# The live page


async def watch(settings: MachineSettings, server: PageServer, say: Callable[[str], None]) -> None:
    """Starts the server, and keeps its page up to date until this is cancelled."""
    async with open_watcher(settings, watching=True) as watcher:
        dashboard, looked = Dashboard(watcher.overview()), asyncio.Event()
        server.start(dashboard)
        warning = " Anyone who can reach that port sees the run, and how to join it." * (
            not server.is_private
        )
        say(f"Watching {watcher.spec.name} at {server.url} until you press Ctrl-C.{warning}")
        loops = [
            _keep_looking(watcher, dashboard, looked, say),
            _keep_reading(watcher, dashboard, looked),
            _keep_searching(watcher, dashboard),
            _watch_daemon(watcher.node),
        ]
        await any_of(loops, grace=0)  # None of them returns, and the first to fail ends the others.


async def _keep_looking(
    watcher: Watcher, dashboard: Dashboard, looked: asyncio.Event, say: Callable[[str], None]
) -> NoReturn:
    lost, changes = False, BranchChanges(watcher.summaries[0])
    while True:
        pause = SHORTEST_PAUSE_SECONDS
        if summaries := await watcher.look():
            size = sum(300 * len(each.peers) + 80 * len(each.credits) for each in summaries)  # roughly
            pause = min(max(size / SUMMARY_BYTES_A_SECOND, pause), LONGEST_PAUSE_SECONDS)
            dashboard.update(watcher.overview(), pause, changes.after(summaries[0], time.time()))
            looked.set()
        if lost != dashboard.is_silent:
            lost = not lost
            why = "The run is finished, and its peers have left." if watcher.summaries[0].finished else None
            say((why or "No peer answers. Still looking.") if lost else "Found the swarm again.")
        await asyncio.sleep(pause)


async def _keep_reading(watcher: Watcher, dashboard: Dashboard, looked: asyncio.Event) -> NoReturn:
    """The history is read apart from the looks, since a long one may take a while to come."""
    while True:
        await looked.wait()
        looked.clear()
        summaries = watcher.summaries
        complete = await watcher.read_history(summaries[0])
        dashboard.set_history(watcher.rows)
        if complete:
            await asyncio.gather(*(watcher.release(s.peers[0].peer) for s in summaries if s.leaving))


async def _keep_searching(watcher: Watcher, dashboard: Dashboard) -> NoReturn:
    searched_at = time.monotonic()
    while True:
        await asyncio.sleep(LOST_SEARCH_SECONDS)
        if dashboard.is_silent or time.monotonic() - searched_at > SEARCH_SECONDS:
            dashboard.refusal, searched_at = await watcher.search(), time.monotonic()


async def _watch_daemon(node: Node) -> NoReturn:
    status = await node.wait_for_exit()
    await asyncio.sleep(1)  # Ctrl-C reaches it too, and we are then stopped meanwhile.
    raise Failure(f"our libp2p daemon died (status {status}). Run the same command again")
