"""Finds the other peers of a run, and finds them again after any outage.

Addresses come from the DHT, from other peers' Hellos and from our own disk. We keep dialling every known peer
to which we have no link, and exchange a Hello with it (handshake.py). If each admits the other, the one with
the lower id opens the link, over a connection that either side may have made. The handshake is also where we
learn of a second process that uses this peer's key, which `DuplicateDetector` then proves.

The network service starts discovery, and it runs on the network thread. What others say about third peers is
only a hint: it takes bounded memory, and never displaces what a peer has told us about itself.
"""

import asyncio
import hmac
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from dht import presence
from dht.addresses import by_peer, peer_id_of, short
from dht.channel import Channel, NetworkError
from dht.node import DIAL_SECONDS, Node
from peer.config.spec import to_wire
from peer.errors import BadInput, PeerFault, option
from peer.net.access import Refusal, explain_refusal, shut_out
from peer.net.handshake import HELLO, MAX_HELLO_BYTES, MEET, Hello, meet
from peer.protocol.commit import MAX_PEERS
from peer.protocol.messages import VERSION, NewSession

if TYPE_CHECKING:
    from peer.net.service import NetworkService

MAX_CONTACTS = 4 * MAX_PEERS
MAX_CONTACT_ADDRESSES = 2 * presence.MAX_ADDRESSES
MAX_DIALS = 32  # at once
ANSWER_SECONDS = DIAL_SECONDS / 2  # for proof of a copy, while the copy waits DIAL_SECONDS for our Hello


@dataclass
class Contact:
    """What we know of one other peer, whether or not we have a link to it."""

    addresses: tuple[str, ...] = ()
    met: bool = False  # now or before a restart, so we have not only heard of it
    session: str | None = None  # which changes when its process restarts
    name: str = ""
    failures: int = 0  # dials in a row
    due_at: float = 0.0  # when to dial it next
    dialling: bool = False

    def is_new_session(self, hello: Hello) -> bool:
        return self.session not in (None, hello.session)


class PeerDiscovery:
    """Keeps the list of contacts, dials them, and answers the handshakes of peers and visitors."""

    def __init__(self, service: "NetworkService") -> None:
        self._service, self._local, self._run_id = service, service.local, service.run_id
        self._node, self._connections, self._access = service.node, service.connections, service.access
        self._contacts: dict[str, Contact] = {}

    async def start(
        self, initial_peers: Sequence[str], heard: Sequence[str], remembered: Sequence[str]
    ) -> None:
        self._learn([*remembered, *heard, *initial_peers])
        for peer in by_peer(remembered).keys() & self._contacts.keys():
            self._contacts[peer].met = True
        await self._node.serve(MEET, self._answer, DIAL_SECONDS)
        await presence.announce(self._node, self._run_id)
        self._service.tasks.spawn(self._search_dht(initial_peers))
        self._service.tasks.spawn(self._keep_dialling())

    # The contacts

    def label(self, peer: str) -> str:
        """How messages to the user name this peer."""
        name = self._contacts.get(peer, Contact()).name
        return f"{name} ({short(peer)})" if name else short(peer)

    def addresses_of(self, peer: str) -> tuple[str, ...]:
        return self._contacts.get(peer, Contact()).addresses

    def _addresses_where(self, wanted: Callable[[Contact], bool]) -> tuple[str, ...]:
        best = sorted(filter(wanted, self._contacts.values()), key=lambda c: c.failures)[:MAX_PEERS]
        return tuple(address for c in best for address in c.addresses[: presence.MAX_ADDRESSES])

    def _learn(self, addresses: Sequence[str]) -> None:
        """Add addresses that we have heard of, behind those that the peer gave us itself."""
        for peer, heard in by_peer(addresses).items():
            if peer != self._node.peer_id:
                contact = self._contact(peer)
                merged = tuple(dict.fromkeys([*contact.addresses, *heard]))[:MAX_CONTACT_ADDRESSES]
                if merged != contact.addresses:  # A new address is worth a dial at once.
                    contact.addresses, contact.due_at = merged, 0.0

    def _contact(self, peer: str) -> Contact:
        """Adds it if need be. When the list is full, the least promising one without a link makes room."""
        contacts = self._contacts
        if peer not in contacts and len(contacts) >= MAX_CONTACTS:
            unlinked = contacts.keys() - self._connections.links.keys()
            del contacts[max(unlinked, key=lambda p: (not contacts[p].met, contacts[p].failures))]
        return contacts.setdefault(peer, Contact())

    async def _search_dht(self, initial_peers: Sequence[str]) -> None:
        """Read the records and renew ours. Often at first, as peers that start together miss each other."""
        pause, refresh_at = 0.5, 0.0
        while True:
            refresh = time.monotonic() >= refresh_at or not self._connections.links
            if refresh:
                await self._node.join(initial_peers)
            records = [each for each in await presence.look_up(self._node) if each.group == self._run_id]
            self._learn([address for record in records for address in record.addresses])
            if refresh or self._node.peer_id not in (record.peer for record in records):
                await presence.announce(self._node, self._run_id)
                refresh_at = time.monotonic() + min(presence.REFRESH_SECONDS, 6 * pause)
            await asyncio.sleep(pause)
            pause = min(1.5 * pause, 10)

    # Handshakes that we begin

    async def _keep_dialling(self) -> None:
        while True:
            now = time.monotonic()
            unlinked = [item for item in self._contacts.items() if item[0] not in self._connections.links]
            room = MAX_DIALS - sum(contact.dialling for contact in self._contacts.values())
            due = [(p, c) for p, c in unlinked if c.addresses and not c.dialling and c.due_at <= now]
            for peer, contact in sorted(due, key=lambda item: item[1].failures)[: max(room, 0)]:
                contact.dialling = True
                self._service.tasks.spawn(self._dial(peer, contact))
            await asyncio.sleep(0.2)

    async def _dial(self, peer: str, contact: Contact) -> None:
        try:
            ours = self._public_hello() if self._access.refusal(peer) else self._full_hello()
            theirs = await meet(self._node, peer, contact.addresses, ours, self._access.invitation)
            self._service.duplicates.check(theirs.copied)
            self._warn_of_other_protocol(theirs)
            met = self._is_member(theirs) and not (
                self._admit(peer, theirs) or theirs.refusal or theirs.copied
            )
            if met:
                self._on_met(peer, theirs)
            elif theirs.refusal and self._is_member(theirs):
                self._on_refused(peer, theirs.refusal)
        except (NetworkError, PeerFault):
            met = False
        contact.dialling = False
        contact.failures = 0 if met else contact.failures + 1
        # A second apart at first, and a minute for peers that have been gone for hours.
        contact.due_at = time.monotonic() + min(1 + contact.failures / 5, 60)

    def _on_refused(self, peer: str, refusal: Refusal) -> None:
        # In a private run it is a proven member who says so. Going on alone would only make a fork.
        if self._access.invitation and refusal == "used up" and not self._service.machine.links.heard_at:
            raise shut_out(refusal)
        self._service.warn("refused", f"Peer {self.label(peer)} refuses us: {explain_refusal(refusal)}.")

    # Handshakes that others begin

    async def _answer(self, channel: Channel) -> None:
        with suppress(PeerFault):
            theirs = HELLO.decode(await channel.receive(MAX_HELLO_BYTES))
            ours = await self._reply(channel.peer, theirs)
            await channel.send(HELLO.encode(ours))
            if self._is_member(theirs) and not (ours.refusal or ours.copied):
                self._on_met(channel.peer, theirs)
            await channel.wait_for_close()

    async def _reply(self, peer: str, theirs: Hello) -> Hello:
        spec = self._local.replica.spec
        name_only = {"name": spec.name}
        if theirs.protocol != VERSION:  # It gets only what every release can read.
            self._warn_of_other_protocol(theirs)
            return Hello(run_id=self._run_id, spec=name_only)
        if refusal := self._admit(peer, theirs):
            # Only signed orders will convince a peer that was a member.
            admin_log = self._access.admin_log() if refusal in ("banned", "closed") else None
            anonymous = replace(self._public_hello(), name="", total_tokens=0)
            return replace(anonymous, refusal=refusal, spec=name_only, charter=admin_log)
        if theirs.brief:
            return self._public_hello()
        if theirs.run_id is None:  # a visitor
            return replace(self._full_hello(), spec=to_wire(spec))
        restarted, proof = self._contacts.get(peer, Contact()).is_new_session(theirs), None
        if restarted and self._is_member(theirs) and peer in self._connections.links:  # Or it is a copy.
            proof = await self._service.duplicates.ask(peer, theirs)
        return replace(self._full_hello(), copied=proof)

    # Both sides of a handshake

    def _public_hello(self) -> Hello:
        """What we may tell a peer that has not shown an invitation yet."""
        snapshot, invitation = self._local.replica.snapshot, self._access.invitation
        return Hello(
            run_id=self._run_id,
            session=self._service.duplicates.session,
            uptime=self._service.duplicates.uptime,
            addresses=self._node.addresses[: presence.MAX_ADDRESSES],
            name=self._local.settings.name or "",
            total_tokens=snapshot.commit.plan.total_tokens if snapshot else 0,
            shown=invitation.credential_for(self._node.peer_id) if invitation else None,
        )

    def _full_hello(self) -> Hello:
        """An admitted peer also gets our live contacts, the owner's orders and the seats."""
        known = self._addresses_where(lambda contact: contact.session is not None and contact.failures == 0)
        access = self._access
        return replace(self._public_hello(), known=known, charter=access.admin_log(), seats=access.seats)

    def _is_member(self, hello: Hello) -> bool:
        """Whether its sender claims to take part in our run, with our version of the protocol."""
        return (hello.protocol, hello.run_id) == (VERSION, self._run_id)

    def _warn_of_other_protocol(self, hello: Hello) -> None:
        if hello.run_id == self._run_id and hello.protocol != VERSION:
            who = "this machine" if hello.protocol > VERSION else "their machines"
            message = (
                f"Some peers of this run speak protocol version {hello.protocol}, and this release speaks "
                f"{VERSION}, so they train apart from us. Upgrade diloco-peer on {who}."
            )
            self._service.warn("protocol", message)

    def _admit(self, peer: str, hello: Hello) -> Refusal | None:
        """Returns why not. Its orders are taken first, since signed orders hold whoever brings them."""
        machine, admin_log = self._service.machine, hello.charter
        if admin_log and admin_log.run_id == self._run_id:
            self._service.tell(machine.ordered, admin_log)
            if admin_log.owner != machine.admin_log.owner:
                message = (
                    "A peer follows the orders of another founder of this run, so its branch and ours stay "
                    f"apart. To go over to it, join it with a new {option('--dir')}."
                )
                self._service.warn("owner", message)
        return self._access.meet(peer, hello.shown, member=self._is_member(hello))

    def _on_met(self, peer: str, hello: Hello) -> None:
        """Each side has admitted the other. Note what it said, and open the link if that falls to us."""
        self._access.learn(hello.seats)
        service, contact, we_open = self._service, self._contact(peer), self._node.peer_id < peer
        if we_open and contact.is_new_session(hello):
            self._connections.drop(peer)  # It has restarted, and we still hold a link to its old process.
        own = [address for address in hello.addresses if peer_id_of(address) == peer]
        contact.addresses = tuple(dict.fromkeys([*own, *contact.addresses]))[:MAX_CONTACT_ADDRESSES]
        contact.met, contact.session, contact.name, contact.failures = True, hello.session, hello.name, 0
        self._learn(hello.known)
        service.write_later(self._local.replica.notes_store.name, {peer: hello.name})
        service.write_later(self._local.folder.remember, known_peers=self._addresses_where(lambda c: c.met))
        if we_open:
            service.tasks.spawn(self._connections.open(peer))


class DuplicateDetector:
    """Stops a second process that runs under one peer's key, as when a folder was copied.

    To a third peer, a copy looks like a restart: a Hello with a new session, while the old link still stands.
    So the third peer passes that session over the old link (`ask`). A process that is still there, and has
    run for longer, answers with a MAC that only a holder of the key can make or check (`receive`). The copy
    stops on seeing that (`check`), and so never on another peer's word.
    """

    def __init__(self, identity: Path, send: Callable[[str, NewSession], None]) -> None:
        self.session = secrets.token_hex(8)
        self._identity, self._secret, self._send = identity, identity.read_bytes(), send
        self._began = time.monotonic()
        self._asked: dict[tuple[str, str], asyncio.Future[str]] = {}

    @property
    def uptime(self) -> float:
        return round(time.monotonic() - self._began, 3)

    async def ask(self, peer: str, hello: Hello) -> str | None:
        """Proof that the process at the other end of our link with this peer still runs."""
        key = peer, hello.session
        answer = self._asked[key] = asyncio.Future[str]()
        self._send(peer, NewSession(hello.session, hello.uptime))
        try:
            return await asyncio.wait_for(answer, ANSWER_SECONDS)
        except TimeoutError:
            return None
        finally:
            self._asked.pop(key, None)

    def receive(self, peer: str, message: NewSession) -> None:
        """A message with a proof answers our question. One without asks us about a possible copy of us."""
        if message.proof:
            if (answer := self._asked.get((peer, message.session))) and not answer.done():
                answer.set_result(message.proof)
        elif message.session != self.session and message.uptime < self.uptime:
            self._send(peer, NewSession(message.session, message.uptime, self._mac(message.session)))

    def check(self, proof: str | None) -> None:
        """Raises if it shows that we are the copy."""
        if proof and hmac.compare_digest(proof, self._mac(self.session)):
            raise key_in_use(self._identity)

    def _mac(self, session: str) -> str:
        return hmac.digest(self._secret, f"diloco-peer session: {session}".encode(), "sha256").hex()


def key_in_use(identity: Path) -> BadInput:
    return BadInput(
        f"another running peer has the key in {identity}, as when a peer's folder is copied. Stop that peer "
        "first. Or, if this is the copy, delete that file to give it an identity of its own, and give it the "
        f"run's address as {option('--initial-peers')}"
    )


async def is_running(peer: str, addresses: Sequence[str]) -> bool:
    """Whether a process with this id answers there. This finds the original of a copy even if it is alone.

    It asks under a temporary identity, since no node can dial its own id.
    """
    async with await Node.start() as node:
        with suppress(NetworkError, PeerFault):
            await meet(node, peer, addresses, Hello(brief=True))
            return True
    return False
