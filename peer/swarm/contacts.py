"""Finding the other peers of a run, and finding them again after any outage.

Addresses come from the DHT, from other peers' cards and from our own disk. Whoever lacks a link keeps
dialling. The peer with the lower id then opens it, over a connection that either side may have made.
"""

import asyncio
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from dht import presence
from dht.addresses import by_peer, peer_id_of, short
from dht.channel import Channel
from dht.errors import NetworkError
from dht.node import DIAL_SECONDS, Node
from peer.config.resolved import run_id, to_wire
from peer.errors import PeerFault
from peer.protocol.commit import MAX_PEERS
from peer.protocol.messages import VERSION
from peer.storage.replica import Replica
from peer.swarm.meeting import CARD, MAX_CARD_BYTES, MEET, Card, meet
from peer.swarm.mesh import Mesh
from peer.swarm.tasks import Tasks

MAX_CONTACTS = 4 * MAX_PEERS
MAX_DIALS = 32


@dataclass
class Contact:
    addresses: tuple[str, ...] = ()
    met: bool = False  # now or before a restart, so it is more than hearsay
    session: str | None = None
    name: str = ""
    failures: int = 0
    due_at: float = 0.0
    dialling: bool = False


class Contacts:
    def __init__(
        self,
        node: Node,
        mesh: Mesh,
        replica: Replica,
        name: str,
        tasks: Tasks,
        on_change: Callable[[tuple[str, ...]], None],
    ) -> None:
        self._node, self._mesh, self._replica, self._name = node, mesh, replica, name
        self._tasks, self._on_change = tasks, on_change
        self._run_id, self._session = run_id(replica.spec), secrets.token_hex(8)
        self._contacts: dict[str, Contact] = {}

    def label(self, peer: str) -> str:
        name = self._contacts.get(peer, Contact()).name
        return f"{name} ({short(peer)})" if name else short(peer)

    async def start(
        self, initial_peers: Sequence[str], heard: Sequence[str], remembered: Sequence[str]
    ) -> None:
        self._learn([*remembered, *heard, *initial_peers])
        for peer in by_peer(remembered).keys() & self._contacts.keys():
            self._contacts[peer].met = True
        await self._node.serve(MEET, self._answer, DIAL_SECONDS)
        await presence.announce(self._node, self._run_id)
        self._tasks.spawn(self._search(initial_peers))
        self._tasks.spawn(self._dial())

    async def _search(self, initial_peers: Sequence[str]) -> None:
        """Often at first, since peers that start together miss each other's records."""
        pause, refresh_at = 0.5, 0.0
        while True:
            refresh = time.monotonic() >= refresh_at or not self._mesh.links
            if refresh:
                await self._node.join(initial_peers)
            records = [
                record for record in await presence.look_up(self._node) if record.group == self._run_id
            ]
            self._learn([address for record in records for address in record.addresses])
            if refresh or self._node.peer_id not in (record.peer for record in records):
                await presence.announce(self._node, self._run_id)
                refresh_at = time.monotonic() + min(presence.REFRESH_SECONDS, 6 * pause)
            await asyncio.sleep(pause)
            pause = min(1.5 * pause, 10)

    def _learn(self, addresses: Sequence[str]) -> None:
        """Hearsay adds addresses, and never pushes out those that a peer gave us itself."""
        for peer, heard in by_peer(addresses).items():
            if peer != self._node.peer_id:
                contact = self._contact(peer)
                if new := [address for address in heard if address not in contact.addresses]:
                    contact.addresses = (*contact.addresses, *dict.fromkeys(new))[
                        : 2 * presence.MAX_ADDRESSES
                    ]
                    contact.due_at = 0.0 if new[0] in contact.addresses else contact.due_at

    def _contact(self, peer: str) -> Contact:
        if peer not in self._contacts and len(self._contacts) >= MAX_CONTACTS:
            unlinked = self._contacts.keys() - self._mesh.links.keys()
            del self._contacts[
                max(unlinked, key=lambda p: (not self._contacts[p].met, self._contacts[p].failures))
            ]
        return self._contacts.setdefault(peer, Contact())

    async def _dial(self) -> None:
        while True:
            now = time.monotonic()
            waiting = [item for item in self._contacts.items() if item[0] not in self._mesh.links]
            room = MAX_DIALS - sum(contact.dialling for contact in self._contacts.values())
            due = [(p, c) for p, c in waiting if c.addresses and not c.dialling and c.due_at <= now]
            for peer, contact in sorted(due, key=lambda item: item[1].failures)[: max(room, 0)]:
                contact.dialling = True
                self._tasks.spawn(self._approach(peer, contact))
            await asyncio.sleep(0.2)

    async def _approach(self, peer: str, contact: Contact) -> None:
        try:
            met = self._met(peer, await meet(self._node, peer, contact.addresses, self._card()))
        except (NetworkError, PeerFault):
            met = False
        contact.dialling = False
        contact.failures = 0 if met else contact.failures + 1
        # A second apart at first, and a minute for peers that have been gone for hours.
        contact.due_at = time.monotonic() + min(1 + contact.failures / 5, 60)

    async def _answer(self, channel: Channel) -> None:
        with suppress(PeerFault):
            theirs = CARD.decode(await channel.receive(MAX_CARD_BYTES))
            await channel.send(CARD.encode(self._card(with_spec=theirs.run_id is None)))
            self._met(channel.peer, theirs)
            await channel.wait_for_close()

    def _card(self, *, with_spec: bool = False) -> Card:
        snapshot = self._replica.snapshot
        return Card(
            run_id=self._run_id,
            session=self._session,
            addresses=self._node.addresses[: presence.MAX_ADDRESSES],
            known=self._known(lambda contact: contact.session is not None and contact.failures == 0),
            spec=to_wire(self._replica.spec) if with_spec else None,
            name=self._name,
            total_tokens=snapshot.commit.plan.total_tokens if snapshot else 0,
        )

    def _known(self, wanted: Callable[[Contact], bool]) -> tuple[str, ...]:
        met = sorted((c for c in self._contacts.values() if wanted(c)), key=lambda c: c.failures)
        return tuple(address for c in met[:MAX_PEERS] for address in c.addresses[: presence.MAX_ADDRESSES])

    def _met(self, peer: str, card: Card) -> bool:
        if (card.protocol, card.run_id) != (VERSION, self._run_id):
            return False
        contact = self._contact(peer)
        if contact.session not in (None, card.session) and peer > self._node.peer_id:
            self._mesh.drop(peer)  # It has restarted, and we still hold a link to what it was.
        own = [address for address in card.addresses if peer_id_of(address) == peer]
        contact.addresses = tuple(dict.fromkeys([*own, *contact.addresses]))[: presence.MAX_ADDRESSES]
        contact.met, contact.session, contact.name, contact.failures = True, card.session, card.name, 0
        self._replica.notebook.name({peer: card.name})
        self._learn(card.known)
        self._on_change(self._known(lambda contact: contact.met))
        if peer > self._node.peer_id:
            self._tasks.spawn(self._mesh.open(peer))
        return True
