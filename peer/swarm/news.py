"""Each peer tells those linked with it what it measures, so that any one of them can speak for all.

That covers the peers that nobody can dial, and a frozen one holds up no answer. It costs each link about
100 bytes a round, and as much again for an evaluation, on a stream that no round waits for.

The links close as soon as a peer has evaluated a finished run, which is sooner than its next bulletin. So it
then swaps last bulletins with each peer, on a stream that needs no link.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field, TypeAdapter

from dht import presence
from dht.channel import Channel
from dht.errors import FrameTooLarge, NetworkError
from dht.node import Node
from peer.errors import PeerFault
from peer.protocol.links import Links
from peer.protocol.messages import Wire, Work
from peer.storage.notes import Name
from peer.swarm.chronicle import KEPT_MEASURES, Chronicle, Measure, Samples
from peer.swarm.meeting import stream
from peer.swarm.mesh import Mesh
from peer.swarm.tasks import Tasks

MAX_BULLETIN_BYTES = 192 * 1024
SECONDS_APART = 1.0  # between bulletins, which matters only where rounds are shorter
FIRST_MEASURES = 32  # for a new link, since the history that it fetches may not have them yet
FAULT_PAUSE_SECONDS = 60.0
LAST_NEWS_SECONDS = 5.0  # for a peer that does not answer


@dataclass(frozen=True)
class Profile:
    name: Name = ""
    device: Name = ""
    addresses: presence.Addresses = ()
    shares_data: bool = False


@dataclass(frozen=True)
class Bulletin:
    """Holds only what has changed."""

    profile: Profile | None = None
    measures: Annotated[tuple[Measure, ...], Field(max_length=KEPT_MEASURES)] = ()
    samples: Samples = ()  # for peers that do not train, and so write none


BULLETIN = Wire(TypeAdapter(Bulletin), max_values=2**15, terse=True)


class News:
    def __init__(
        self, me: str, profile: Profile, mesh: Mesh, links: Links, chronicle: Chronicle, tasks: Tasks
    ) -> None:
        self.profiles = {me: profile}  # ours, and those of linked peers
        self._me, self._mesh, self._links, self._chronicle, self._tasks = me, mesh, links, chronicle, tasks
        self._followed: set[str] = set()
        self._changed = asyncio.Event()

    async def start(self) -> None:
        await self._mesh.serve("news", self._tell)
        await self._mesh.serve("last-news", self._answer_last)
        self._tasks.spawn(self._follow_links())

    def publish(self) -> None:
        """Our profile, measures or samples have changed."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def _tell(self, channel: Channel) -> None:
        peer, chronicle = channel.peer, self._chronicle
        link, profile, samples = self._mesh.links.get(peer), None, None
        told = set(list(chronicle.measures.get(self._me, {}).values())[:-FIRST_MEASURES])
        while link and self._mesh.links.get(peer) is link:
            changed, status = self._changed, self._links.statuses.get(peer)
            ours, measures = self.profiles[self._me], list(chronicle.measures.get(self._me, {}).values())
            wanted = chronicle.samples if status and status.work is Work.NONE else ()
            bulletin = Bulletin(
                None if ours == profile else ours,
                tuple(measure for measure in measures if measure not in told),
                () if wanted == samples else wanted,
            )
            profile, told, samples = ours, set(measures), wanted
            if bulletin != Bulletin():
                await channel.send(BULLETIN.encode(bulletin))
                await asyncio.sleep(SECONDS_APART)
            with suppress(TimeoutError):
                async with asyncio.timeout(5):  # The link may have ended.
                    await changed.wait()

    async def swap_last(self, node: Node, run_id: str) -> None:
        """With the peers that we were linked with, once the links are closed."""

        async def swap(peer: str) -> None:
            with (
                suppress(NetworkError, PeerFault),
                await node.open(peer, stream(run_id, "last-news"), LAST_NEWS_SECONDS) as channel,
            ):
                await channel.send(self._last_bulletin())
                self._take(peer, BULLETIN.decode(await channel.receive(MAX_BULLETIN_BYTES)))

        await asyncio.gather(*map(swap, self._followed))

    async def _answer_last(self, channel: Channel) -> None:
        if channel.peer in self._chronicle.tally.tokens or channel.peer in self._followed:
            bulletin = BULLETIN.decode(await channel.receive(MAX_BULLETIN_BYTES))
            self._take(channel.peer, replace(bulletin, profile=None))
            await channel.send(self._last_bulletin())
            await channel.wait_for_close()

    def _last_bulletin(self) -> bytes:
        measures = tuple(self._chronicle.measures.get(self._me, {}).values())
        return BULLETIN.encode(Bulletin(None, measures, self._chronicle.samples))

    async def _follow_links(self) -> None:
        while True:
            # A status shows that the other side has the link too.
            for peer in (self._mesh.links.keys() & self._links.statuses.keys()) - self._followed:
                self._followed.add(peer)
                self._tasks.spawn(self._follow(peer))
            await asyncio.sleep(0.25)

    async def _follow(self, peer: str) -> None:
        """Bad news costs a peer only our attention, since its training may be sound."""
        try:
            with await self._mesh.dial(peer, "news", 30) as channel:
                while True:
                    self._take(
                        peer, BULLETIN.decode(await channel.receive(MAX_BULLETIN_BYTES, may_idle=True))
                    )
                    await asyncio.sleep(SECONDS_APART / 2)
        except (PeerFault, FrameTooLarge):
            await asyncio.sleep(FAULT_PAUSE_SECONDS)
        except NetworkError:
            await asyncio.sleep(SECONDS_APART)
        self.profiles.pop(peer, None)
        self._followed.discard(peer)

    def _take(self, peer: str, bulletin: Bulletin) -> None:
        if bulletin.profile:
            self.profiles[peer] = bulletin.profile
        for measure in bulletin.measures:
            self._chronicle.heard(peer, measure)
        self._chronicle.heard_samples(bulletin.samples)
