"""Fetches the history of the rounds that this peer missed, so that it outlives those who were there."""

import asyncio
from collections import Counter
from contextlib import suppress

from dht.errors import NetworkError
from peer.errors import PeerFault
from peer.protocol.links import Links
from peer.storage.notes import Notebook
from peer.storage.snapshot import short_id
from peer.swarm.chronicle import Chronicle
from peer.swarm.mesh import Mesh
from peer.swarm.summary import ask_page, ask_summary

FIRST_PAUSE_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 600.0  # Nobody may have what we lack.
SILENCE_SECONDS = 10.0


class Backfill:
    def __init__(self, mesh: Mesh, links: Links, chronicle: Chronicle, notebook: Notebook) -> None:
        self._mesh, self._links, self._chronicle, self._notebook = mesh, links, chronicle, notebook
        self._missed = asyncio.Event()
        self._asked = Counter[str]()

    def missed(self) -> None:
        """We have reached a commit without taking part in it."""
        self._missed.set()

    async def run(self) -> None:
        pause, settled, introduced = FIRST_PAUSE_SECONDS, 0, False
        while True:
            if self._missed.is_set():
                self._missed.clear()
                pause = FIRST_PAUSE_SECONDS
            if (head := self._chronicle.head) and (donor := self._donor()):
                # The reports on rounds since the last look may be on their way.
                lacking, settled = list(self._chronicle.history.lacking(settled)), head.round
                if lacking or not introduced:  # Even a whole history may lack names and samples.
                    with suppress(NetworkError, PeerFault):
                        await self._fetch(donor, lacking)
                        introduced = True
                pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
            await asyncio.sleep(FIRST_PAUSE_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(pause - FIRST_PAUSE_SECONDS):
                    await self._missed.wait()

    def _donor(self) -> str | None:
        """In turn, beginning with whoever has done most, and so was probably there."""
        statuses, ours, tokens = self._links.statuses, self._chronicle.lineage, self._chronicle.tally.tokens
        self._asked = Counter({peer: self._asked[peer] for peer in statuses})
        # Its parent will do: in a fast run, the others are always a little ahead of a newcomer.
        fit = [
            peer
            for peer, status in statuses.items()
            if status.head and (short_id(status.head.commit) in ours or short_id(status.head.parent) in ours)
        ]
        return min(fit, key=lambda peer: (self._asked[peer], -tokens.get(peer, 0)), default=None)

    async def _fetch(self, donor: str, lacking: list[range]) -> None:
        self._asked[donor] += 1
        chronicle, began_at = self._chronicle, self._chronicle.lineage[-1]
        with await self._mesh.dial(donor, "status", SILENCE_SECONDS) as channel:
            summary = await ask_summary(channel)
            names = {c.peer: c.name for c in summary.credits if c.peer in chronicle.tally.tokens}
            await asyncio.to_thread(lambda: self._notebook.name(names | self._notebook.notes.names))
            chronicle.heard_samples(summary.samples)
            for number, page in enumerate(summary.pages):
                if any(rounds.start <= page.last and page.first < rounds.stop for rounds in lacking):
                    rows = await ask_page(channel, number)
                    if began_at not in chronicle.lineage:
                        return
                    chronicle.take_over(rows)
