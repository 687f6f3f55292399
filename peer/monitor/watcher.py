"""Follows a run from outside. One peer speaks for all that it is linked with, and any other can take over.

Finds the run behind some addresses, quickly even where a peer is frozen.

A peer that joins waits for every answer, since it might otherwise found a second run. A look need not.
"""

import asyncio
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

from dht import presence
from dht.addresses import by_peer, peer_id_of
from dht.channel import Channel, NetworkError
from dht.node import DIAL_SECONDS, Node
from dht.thread import any_of
from peer.errors import PeerFault
from peer.net.access import Refusal
from peer.net.handshake import FoundRun, Hello, RunSearch, enter, meet, stream
from peer.net.summary import Summary, ask_page, ask_summary
from peer.protocol.commit import MAX_PEERS
from peer.protocol.invitations import Invitation
from peer.runtime.launch import choose_run, is_named, no_run
from peer.storage.history import HistoryRow

GRACE_SECONDS = 0.3  # for the other answers, once one has come
ASKED_A_RUN = 8
ASKED_RUNS = 16


class RunFinder:
    def __init__(
        self, node: Node, initial_peers: Sequence[str], wanted: str | None, invitation: Invitation | None
    ) -> None:
        self._invitation = invitation
        self._node, self._initial_peers, self._wanted = node, initial_peers, wanted
        self._answered: set[str] = set()
        self._runs: dict[str, FoundRun] = {}

    async def find(self) -> FoundRun:
        await any_of(
            (self._enter(peer, own) for peer, own in by_peer(self._initial_peers).items()), GRACE_SECONDS
        )
        found = RunSearch(self._answered, list(self._runs.values()))
        if run := choose_run(found, self._wanted):
            return run
        raise no_run(found, self._initial_peers, self._wanted)

    async def _enter(self, peer: str, addresses: Sequence[str]) -> bool:
        try:
            await self._node.connect(peer, addresses)
        except NetworkError:
            return False
        if await self._visit(peer, addresses, direct=True):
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
        asked = [record for group in list(groups.values())[:ASKED_RUNS] for record in group[:ASKED_A_RUN]]
        return await any_of(
            (self._visit(record.peer, record.addresses, direct=False) for record in asked), GRACE_SECONDS
        )

    async def _visit(self, peer: str, addresses: Sequence[str], *, direct: bool) -> bool:
        """Whether the peer is in a run that may be the wanted one."""
        with suppress(NetworkError, PeerFault):
            card = await meet(self._node, peer, addresses, Hello(), self._invitation)
            if card.run_id is not None:
                run = self._runs.setdefault(card.run_id, FoundRun(card.run_id, card))
                run.heard(card, addresses)
                run.direct |= direct
                return not self._wanted or is_named(self._wanted, run.name, run.id)
        return False


MAX_KNOWN = 4 * MAX_PEERS
ASKED_AT_ONCE = 8
SOURCE_SECONDS = 3.0  # before others are asked as well
STRANGER_SECONDS = 0.7
STRANGER_PAUSE_SECONDS = 15.0
PAGE_SECONDS = 30.0


@dataclass
class _Known:
    addresses: tuple[str, ...] = ()
    failures: int = 0  # running
    failed_at: float = float("-inf")


class Watcher:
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
        self._invitation, self._watching = invitation, watching
        self.refusal: Refusal | None = None  # why the initial peers turned us away, at the last search
        self.rows: Sequence[HistoryRow] = ()  # replaced whole, so any thread may read them
        self._node, self._run_id, self._initial_peers = node, run.id, initial_peers
        self._known: dict[str, _Known] = {}
        self._banned = run.admin_log.banned if run.admin_log else frozenset()
        self._source: str | None = peer_id_of(run.addresses[0])
        self._pages: dict[int, tuple[tuple[str, str, int], list[HistoryRow]]] = {}
        self._learn([*run.addresses, *run.card.known])

    def dialled(self, peer: str) -> tuple[str, ...]:
        return self._known[peer].addresses if peer in self._known else ()

    async def look(self) -> list[Summary]:
        """The best peer's view, then those of any peers that it does not speak for. Empty if none answers."""
        answers: dict[str, Summary] = {}
        if self._source:
            await self._within(SOURCE_SECONDS, [self._source], answers)
        if not answers:
            likeliest = sorted(self._known, key=lambda peer: self._known[peer].failures)[:ASKED_AT_ONCE]
            await any_of((self._ask(peer, answers) for peer in likeliest), GRACE_SECONDS)
        if not answers:
            self._source = None
            return []
        await self._within(STRANGER_SECONDS, self._strangers(answers), answers)
        # Sticking with one source spares us fetching its history again.
        ranked = sorted(
            answers, key=lambda peer: (_weight(answers[peer]), peer == self._source), reverse=True
        )
        self._source = ranked[0]
        return [answers[peer] for peer in ranked]

    async def release(self, peer: str) -> None:
        """Tells a peer that is leaving that we have all that we need of it."""
        with suppress(NetworkError, PeerFault), await self._open(peer, DIAL_SECONDS) as channel:
            await ask_summary(channel, watching=False)

    async def search(self) -> None:
        """The peers that we knew may all have gone, and others have come."""
        answered = await self._node.join([*self._initial_peers, *self.dialled(self._source or "")])
        records = await presence.look_up(self._node) if answered else []
        self._learn(address for r in records if r.group == self._run_id for address in r.addresses)
        refusals = await asyncio.gather(*map(self._refusal_of, answered & self._known.keys()))
        self.refusal = next(filter(None, refusals), None)

    async def _refusal_of(self, peer: str) -> Refusal | None:
        with suppress(NetworkError, PeerFault):
            card = await meet(self._node, peer, self.dialled(peer), Hello(brief=True), self._invitation)
            return card.refusal if card.run_id == self._run_id else None
        return None

    async def read_history(self, summary: Summary) -> bool:
        """Fetches the pages that have changed, and returns whether it got them all."""
        source = summary.peers[0].peer
        wanted = {number: (source, summary.session, page.stamp) for number, page in enumerate(summary.pages)}
        stale = [number for number, key in wanted.items() if self._pages.get(number, (None,))[0] != key]
        if not stale and len(self._pages) == len(wanted):
            return True
        try:
            with await self._open(source, PAGE_SECONDS) as channel:
                for number in stale:
                    page = await ask_page(channel, number, watching=self._watching)
                    self._pages[number] = wanted[number], page
        except (NetworkError, PeerFault):
            return False
        self._pages = {number: self._pages[number] for number in wanted}
        # Pages may have shifted as we read them. The next look mends that.
        rows = {row.round: row for _, page in self._pages.values() for row in page}
        self.rows = sorted(rows.values())
        return True

    def _strangers(self, answers: dict[str, Summary]) -> list[str]:
        """Peers that our answers don't speak for: the unlinked, and any that are far ahead."""
        best = max(summary.head.round if summary.head else -2 for summary in answers.values())
        seen = chain.from_iterable(summary.peers for summary in answers.values())
        covered = {each.peer for each in seen if not each.mark or each.mark.round <= best + 1}
        since = time.monotonic() - STRANGER_PAUSE_SECONDS
        due = [
            peer
            for peer, known in self._known.items()
            if peer not in covered and peer not in answers and known.failed_at < since
        ]
        return sorted(due, key=lambda peer: self._known[peer].failures)[:ASKED_AT_ONCE]

    async def _within(self, seconds: float, peers: Sequence[str], answers: dict[str, Summary]) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await asyncio.gather(*(self._ask(peer, answers) for peer in peers))

    async def _ask(self, peer: str, answers: dict[str, Summary]) -> bool:
        known = self._known.get(peer, _Known())
        known.failures, known.failed_at = known.failures + 1, time.monotonic()  # We may be cancelled.
        with suppress(NetworkError, PeerFault), await self._open(peer, DIAL_SECONDS) as channel:
            summary = await ask_summary(channel, watching=self._watching)
            if summary.peers[0].peer == peer:
                answers[peer], known.failures, known.failed_at = summary, 0, float("-inf")
                for seen in summary.peers:
                    self._learn(
                        a for a in seen.profile.addresses if seen.listens and peer_id_of(a) == seen.peer
                    )
                return True
        return False

    async def _open(self, peer: str, timeout: float) -> Channel:
        await enter(self._node, peer, self.dialled(peer), self._invitation)
        return await self._node.open(peer, stream(self._run_id, "status"), timeout)

    def _learn(self, addresses: Iterable[str]) -> None:
        for peer, heard in by_peer(list(addresses)).items():
            if peer in self._banned:  # Its branch may well be the heaviest.
                continue
            if peer not in self._known and len(self._known) >= MAX_KNOWN:
                del self._known[max(self._known, key=lambda each: self._known[each].failures)]
            known = self._known.setdefault(peer, _Known())
            if new := [address for address in heard if address not in known.addresses]:
                # The first one worked, or was given to us. Of the rest, the newest stay.
                kept = [*known.addresses[:1], *new, *known.addresses[1:]]
                known.addresses, known.failures = tuple(dict.fromkeys(kept))[: presence.MAX_ADDRESSES], 0


def _weight(summary: Summary) -> tuple[int, int]:
    """A rollback voids the branches of peers that have not heard of it, however heavy."""
    return summary.rollbacks, summary.head.total_tokens if summary.head else -1
