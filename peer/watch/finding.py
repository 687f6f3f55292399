"""Finds the run behind some addresses, quickly even where a peer is frozen.

A peer that joins waits for every answer, since it might otherwise found a second run. A look need not.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from dht import presence
from dht.addresses import by_peer
from dht.errors import NetworkError
from dht.node import Node
from peer.errors import PeerFault
from peer.protocol.invitations import Invitation
from peer.swarm.meeting import Card, FoundRun, Survey, meet
from peer.swarm.tasks import any_of
from peer.trainer.choosing import choose_run, is_named, no_run

GRACE_SECONDS = 0.3  # for the other answers, once one has come
ASKED_A_RUN = 8
ASKED_RUNS = 16


class Finder:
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
        found = Survey(self._answered, list(self._runs.values()))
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
            card = await meet(self._node, peer, addresses, Card(), self._invitation)
            if card.run_id is not None:
                run = self._runs.setdefault(card.run_id, FoundRun(card.run_id, card))
                run.heard(card, addresses)
                run.direct |= direct
                return not self._wanted or is_named(self._wanted, run.name, run.id)
        return False
