"""Finding the other peers of a run, and finding them again after any outage.

Addresses come from the DHT, from other peers' cards and from our own disk. Whoever lacks a link keeps
dialling. The peer with the lower id then opens it, over a connection that either side may have made.

Stops a second process that runs under one peer's key, as when a folder was copied.

To a third peer, a copy looks like a restart: a card with a new session, while the old link still stands.
So it passes that session over the old link. A process that is still there, and has run for longer,
answers with a MAC that only a holder of the key can make or check. The copy stops on seeing that, and so
never on another peer's word.
"""

import asyncio
import hmac
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from dht import presence
from dht.addresses import by_peer, peer_id_of, short
from dht.channel import Channel, NetworkError
from dht.node import DIAL_SECONDS, Node
from dht.thread import TaskSet
from peer.config.spec import run_id, to_wire
from peer.errors import BadInput, PeerFault
from peer.net.access import AccessControl, Refusal
from peer.net.connections import ConnectionManager
from peer.net.handshake import HELLO, MAX_HELLO_BYTES, MEET, Hello, meet
from peer.protocol.commit import MAX_PEERS
from peer.protocol.messages import VERSION, NewSession
from peer.protocol.orders import AdminLog
from peer.storage.replica import Replica

ANSWER_SECONDS = DIAL_SECONDS / 2  # The peer whose card it is waits for DIAL_SECONDS.


def key_in_use(identity: Path) -> BadInput:
    return BadInput(
        f"another running peer has the key in {identity}, as when a peer's folder is copied. Stop that peer "
        "first. Or, if this is the copy, delete that file to give it an identity of its own, and give it the "
        "run's address as --initial-peers"
    )


async def is_running(peer: str, addresses: Sequence[str]) -> bool:
    """Asks under a passing identity, since no node can dial its own. This finds a peer that is alone."""
    node = await Node.start()
    try:
        await meet(node, peer, addresses, Hello(brief=True))
    except (NetworkError, PeerFault):
        return False
    finally:
        await node.close()
    return True


class DuplicateDetector:
    def __init__(self, identity: Path, send: Callable[[str, NewSession], None]) -> None:
        self.ours = secrets.token_hex(8)
        self._identity, self._secret, self._send = identity, identity.read_bytes(), send
        self._began = time.monotonic()
        self._asked: dict[tuple[str, str], asyncio.Future[str]] = {}

    @property
    def uptime(self) -> float:
        return round(time.monotonic() - self._began, 3)

    async def ask(self, peer: str, card: Hello) -> str | None:
        """Proof that the process at the other end of our link with this peer still runs."""
        key = peer, card.session
        answer = self._asked[key] = asyncio.Future[str]()
        self._send(peer, NewSession(card.session, card.uptime))
        try:
            return await asyncio.wait_for(answer, ANSWER_SECONDS)
        except TimeoutError:
            return None
        finally:
            self._asked.pop(key, None)

    def receive(self, peer: str, message: NewSession) -> None:
        if message.proof:
            if (answer := self._asked.get((peer, message.session))) and not answer.done():
                answer.set_result(message.proof)
        elif message.session != self.ours and message.uptime < self.uptime:
            self._send(peer, NewSession(message.session, message.uptime, self._mac(message.session)))

    def check(self, proof: str | None) -> None:
        """Raises if it shows that we are the copy."""
        if proof and hmac.compare_digest(proof, self._mac(self.ours)):
            raise key_in_use(self._identity)

    def _mac(self, session: str) -> str:
        return hmac.digest(self._secret, f"diloco-peer session: {session}".encode(), "sha256").hex()


MAX_CONTACTS = 4 * MAX_PEERS
MAX_DIALS = 32


class DiscoveryListener(Protocol):
    def ordered(self, admin_log: AdminLog) -> None: ...
    def refused(self, peer: str, refusal: Refusal) -> None: ...
    def other_protocol(self, version: int) -> None: ...


@dataclass
class Contact:
    addresses: tuple[str, ...] = ()
    met: bool = False  # now or before a restart, so it is more than hearsay
    session: str | None = None
    name: str = ""
    failures: int = 0
    due_at: float = 0.0
    dialling: bool = False


class PeerDiscovery:
    def __init__(
        self,
        node: Node,
        mesh: ConnectionManager,
        replica: Replica,
        name: str,
        tasks: TaskSet,
        access_control: AccessControl,
        sessions: DuplicateDetector,
        host: DiscoveryListener,
        on_change: Callable[[tuple[str, ...]], None],
    ) -> None:
        self._node, self._connections, self._replica, self._name = node, mesh, replica, name
        self._tasks, self._access_control, self._host, self._on_change = (
            tasks,
            access_control,
            host,
            on_change,
        )
        self._run_id, self._sessions = run_id(replica.spec), sessions
        self._contacts: dict[str, Contact] = {}

    def label(self, peer: str) -> str:
        name = self._contacts.get(peer, Contact()).name
        return f"{name} ({short(peer)})" if name else short(peer)

    def addresses_of(self, peer: str) -> tuple[str, ...]:
        return self._contacts.get(peer, Contact()).addresses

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
            refresh = time.monotonic() >= refresh_at or not self._connections.links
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
            unlinked = self._contacts.keys() - self._connections.links.keys()
            del self._contacts[
                max(unlinked, key=lambda p: (not self._contacts[p].met, self._contacts[p].failures))
            ]
        return self._contacts.setdefault(peer, Contact())

    async def _dial(self) -> None:
        while True:
            now = time.monotonic()
            waiting = [item for item in self._contacts.items() if item[0] not in self._connections.links]
            room = MAX_DIALS - sum(contact.dialling for contact in self._contacts.values())
            due = [(p, c) for p, c in waiting if c.addresses and not c.dialling and c.due_at <= now]
            for peer, contact in sorted(due, key=lambda item: item[1].failures)[: max(room, 0)]:
                contact.dialling = True
                self._tasks.spawn(self._approach(peer, contact))
            await asyncio.sleep(0.2)

    async def _approach(self, peer: str, contact: Contact) -> None:
        try:
            ours = self._bare_hello() if self._access_control.refusal(peer) else self._card()
            theirs = await meet(self._node, peer, contact.addresses, ours, self._access_control.invitation)
            self._sessions.check(theirs.copied)
            self._note_protocol(theirs)
            welcome = not (theirs.refusal or theirs.copied)
            met = self._is_ours(theirs) and not self._judge(peer, theirs) and welcome
            if met:
                self._met(peer, theirs)
            elif theirs.refusal and self._is_ours(theirs):
                self._host.refused(peer, theirs.refusal)
        except (NetworkError, PeerFault):
            met = False
        contact.dialling = False
        contact.failures = 0 if met else contact.failures + 1
        # A second apart at first, and a minute for peers that have been gone for hours.
        contact.due_at = time.monotonic() + min(1 + contact.failures / 5, 60)

    async def _answer(self, channel: Channel) -> None:
        with suppress(PeerFault):
            theirs = HELLO.decode(await channel.receive(MAX_HELLO_BYTES))
            ours = await self._reply(channel.peer, theirs)
            await channel.send(HELLO.encode(ours))
            if self._is_ours(theirs) and not (ours.refusal or ours.copied):
                self._met(channel.peer, theirs)
            await channel.wait_for_close()

    async def _reply(self, peer: str, theirs: Hello) -> Hello:
        name_only = {"name": self._replica.spec.name}
        if theirs.protocol != VERSION:  # It gets only what every release can read.
            self._note_protocol(theirs)
            return Hello(run_id=self._run_id, spec=name_only)
        if refusal := self._judge(peer, theirs):
            # Only signed orders will convince a peer that was a member.
            admin_log = self._access_control.admin_log() if refusal in ("banned", "closed") else None
            bare = replace(self._bare_hello(), name="", total_tokens=0)
            return replace(bare, refusal=refusal, spec=name_only, charter=admin_log)
        if theirs.brief:
            return self._bare_hello()
        if theirs.run_id is None:  # a visitor
            return replace(self._card(), spec=to_wire(self._replica.spec))
        copied = await self._proof_of_copy(peer, theirs)
        return replace(self._card(), copied=copied)

    def _note_protocol(self, card: Hello) -> None:
        if card.run_id == self._run_id and card.protocol != VERSION:
            self._host.other_protocol(card.protocol)

    async def _proof_of_copy(self, peer: str, card: Hello) -> str | None:
        is_new = self._contacts.get(peer, Contact()).session not in (None, card.session)
        if is_new and self._is_ours(card) and peer in self._connections.links:
            return await self._sessions.ask(peer, card)
        return None

    def _is_ours(self, card: Hello) -> bool:
        return (card.protocol, card.run_id) == (VERSION, self._run_id)

    def _judge(self, peer: str, card: Hello) -> Refusal | None:
        """Orders speak for themselves, whoever brings them."""
        if card.charter and card.charter.run_id == self._run_id:
            self._host.ordered(card.charter)
        return self._access_control.meet(peer, card.shown, member=self._is_ours(card))

    def _bare_hello(self) -> Hello:
        """For a peer that has not shown an invitation yet."""
        snapshot, invitation = self._replica.snapshot, self._access_control.invitation
        return Hello(
            run_id=self._run_id,
            session=self._sessions.ours,
            uptime=self._sessions.uptime,
            addresses=self._node.addresses[: presence.MAX_ADDRESSES],
            name=self._name,
            total_tokens=snapshot.commit.plan.total_tokens if snapshot else 0,
            shown=invitation.pass_for(self._node.peer_id) if invitation else None,
        )

    def _card(self) -> Hello:
        known = self._known(lambda contact: contact.session is not None and contact.failures == 0)
        return replace(
            self._bare_hello(),
            known=known,
            charter=self._access_control.admin_log(),
            seats=self._access_control.seats,
        )

    def _known(self, wanted: Callable[[Contact], bool]) -> tuple[str, ...]:
        met = sorted((c for c in self._contacts.values() if wanted(c)), key=lambda c: c.failures)
        return tuple(address for c in met[:MAX_PEERS] for address in c.addresses[: presence.MAX_ADDRESSES])

    def _met(self, peer: str, card: Hello) -> None:
        self._access_control.learn(card.seats)
        contact = self._contact(peer)
        if contact.session not in (None, card.session) and peer > self._node.peer_id:
            self._connections.drop(peer)  # It has restarted, and we still hold a link to what it was.
        own = [address for address in card.addresses if peer_id_of(address) == peer]
        contact.addresses = tuple(dict.fromkeys([*own, *contact.addresses]))[: 2 * presence.MAX_ADDRESSES]
        contact.met, contact.session, contact.name, contact.failures = True, card.session, card.name, 0
        self._replica.notes_store.name({peer: card.name})
        self._learn(card.known)
        self._on_change(self._known(lambda contact: contact.met))
        if peer > self._node.peer_id:
            self._tasks.spawn(self._connections.open(peer))
