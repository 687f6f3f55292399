"""Follows a run from outside. One peer speaks for all that it is linked with, and any other can take over."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

from dht import presence
from dht.addresses import by_peer, peer_id_of
from dht.channel import Channel
from dht.errors import NetworkError
from dht.node import DIAL_SECONDS, Node
from peer.errors import PeerFault
from peer.protocol.commit import MAX_PEERS
from peer.protocol.invitations import Invitation
from peer.storage.history import Row
from peer.swarm.gate import Refusal
from peer.swarm.meeting import Card, FoundRun, enter, meet, stream
from peer.swarm.summary import Summary, ask_page, ask_summary
from peer.swarm.tasks import any_of
from peer.watch.finding import GRACE_SECONDS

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
        self.rows: Sequence[Row] = ()  # replaced whole, so any thread may read them
        self._node, self._run_id, self._initial_peers = node, run.id, initial_peers
        self._known: dict[str, _Known] = {}
        self._banned = run.charter.banned if run.charter else frozenset()
        self._source: str | None = peer_id_of(run.addresses[0])
        self._pages: dict[int, tuple[tuple[str, str, int], list[Row]]] = {}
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
            card = await meet(self._node, peer, self.dialled(peer), Card(brief=True), self._invitation)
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
