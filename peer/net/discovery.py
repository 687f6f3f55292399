"""Finds the other peers of a run, and finds them again after any outage.

Addresses come from the DHT, from other peers' Hellos and from our own disk. We keep dialling the peers to
which our tier needs a link (protocol/tiers.py), and exchange a Hello with each (handshake.py). If each admits
the other, the one with the lower id opens the link, over a connection that either side may have made. An edge
peer that has its core peer leaves the DHT alone, and greets each other core peer once.

The handshake is also where we learn of a second process that uses this peer's key, which `DuplicateDetector`
then proves.

The network service starts discovery, and it runs on the network thread. What others say about third peers is
only a hint: it takes bounded memory, and never displaces what a peer has told us about itself.
"""

import asyncio
import hmac
import secrets
import time
from collections import deque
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
from peer.net.handshake import HELLO, MAX_HELLO_BYTES, MEET, Hello, meet, run_is_full
from peer.protocol.commit import MAX_EDGE_PEERS, MAX_PEERS, Commit
from peer.protocol.messages import VERSION, NewSession
from peer.types import MAX_MEMBERS

if TYPE_CHECKING:
    from peer.net.service import NetworkService

MAX_CONTACTS = 4 * MAX_PEERS
MAX_CONTACT_ADDRESSES = 2 * presence.MAX_ADDRESSES
MAX_DIALS = 32  # at once
FEW_DIALS = 4  # that begin together, of peers outside the core
PASSED_ON = 32  # contacts, in a Hello
ASK_SECONDS = 2.0  # between Hellos to our core peer, while we lack the address of another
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
    core: bool = False  # as far as we have last heard

    def is_new_session(self, hello: Hello) -> bool:
        return self.session not in (None, hello.session)


class PeerDiscovery:
    """Keeps the list of contacts, dials them, and answers the handshakes of peers and visitors."""

    def __init__(self, service: "NetworkService") -> None:
        self._service, self._local, self._run_id = service, service.local, service.run_id
        self._node, self._connections, self._access = service.node, service.connections, service.access
        self._contacts: dict[str, Contact] = {}
        self._machine = service.machine
        self._known: tuple[str, ...] = ()  # the addresses to dial after a restart
        self._unsaved: deque[tuple[str, str]] = deque()  # the peers that we have just met, with their names
        self._noted: Commit | None = None  # whose core the contacts know of

    async def start(
        self, initial_peers: Sequence[str], heard: Sequence[str], remembered: Sequence[str]
    ) -> None:
        self._learn([*remembered, *heard, *initial_peers])
        for peer in by_peer(remembered).keys() & self._contacts.keys():
            self._contacts[peer].met = True
        await self._node.serve(MEET, self._answer, DIAL_SECONDS)
        await presence.announce(self._node, self._run_id)
        self._service.tasks.spawn(self._keep_addresses())
        self._service.tasks.spawn(self._search_dht(initial_peers))
        self._service.tasks.spawn(self._keep_dialling())

    # The contacts

    def label(self, peer: str) -> str:
        """How messages to the user name this peer."""
        name = self._contacts.get(peer, Contact()).name
        return f"{name} ({short(peer)})" if name else short(peer)

    def addresses_of(self, peer: str) -> tuple[str, ...]:
        return self._contacts.get(peer, Contact()).addresses

    def _addresses_where(self, wanted: Callable[[Contact], bool], count: int) -> tuple[str, ...]:
        """The core and its standby come first, then our links, and then the peers that we met last."""
        listed, links = self._listed(), self._connections.links
        contacts = [(peer, c) for peer, c in reversed(self._contacts.items()) if c.addresses and wanted(c)]
        contacts.sort(key=lambda item: (item[0] not in listed, item[1].failures, item[0] not in links))
        return tuple(
            address for _, c in contacts[:count] for address in c.addresses[: presence.MAX_ADDRESSES]
        )

    def _listed(self) -> set[str]:
        """The other peers that our head names as the core, or as next in line for it."""
        round = self._machine.round
        listed = {*round.parent.plan.core_ids, *round.parent.plan.standby} if round else set()
        return listed - {self._node.peer_id}

    def _remember(self, peer: str, name: str) -> None:
        """Hundreds may greet us at once, and the outer step must not queue behind a write for each."""
        self._known = self._addresses_where(lambda c: c.met or c.core, MAX_PEERS)
        self._unsaved.append((peer, name))
        self._service.write_later(self._save_contacts)

    def _save_contacts(self) -> None:
        """On the thread that writes. The first of the queued calls does the work of them all."""
        if names := dict(self._unsaved.popleft() for _ in range(len(self._unsaved))):
            self._local.folder.remember(known_peers=self._known)
            self._local.replica.notes_store.name(names)

    async def _keep_addresses(self) -> None:
        """An edge peer must know where the rest of the core and its standby are before it needs them."""
        asked: set[str] = set()
        while True:
            await asyncio.sleep(0.2)
            listed, via = self._listed(), self._machine.tier.via
            asked &= listed
            unknown = {peer for peer in listed - asked if not self.addresses_of(peer)}
            if unknown and via and not (contact := self._contact(via)).dialling:
                asked |= unknown
                await self._dial(via, contact)
                await asyncio.sleep(ASK_SECONDS)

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
            unlinked = contacts.keys() - self._connections.links.keys() - self._listed()
            del contacts[max(unlinked, key=lambda p: (not contacts[p].met, contacts[p].failures))]
        return contacts.setdefault(peer, Contact())

    async def _search_dht(self, initial_peers: Sequence[str]) -> None:
        """Read the records and renew ours. Often at first, as peers that start together miss each other."""
        pause, refresh_at = 0.5, 0.0
        while True:
            while self._machine.tier.via:
                await asyncio.sleep(1)
            refresh = time.monotonic() >= refresh_at or not self._connections.links
            if refresh:
                await self._node.join(initial_peers)
            records = [each for each in await presence.look_up(self._node) if each.group == self._run_id]
            self._learn([address for record in records for address in record.addresses])
            if self._machine.tier.core:  # One that we have never met may be in another part of a split run.
                for peer in {record.peer for record in records} & self._contacts.keys():
                    self._contacts[peer].core |= self._contacts[peer].session is None
            if refresh or self._node.peer_id not in (record.peer for record in records):
                await presence.announce(self._node, self._run_id)
                refresh_at = time.monotonic() + min(presence.REFRESH_SECONDS, 6 * pause)
            await asyncio.sleep(pause)
            pause = min(1.5 * pause, 10)

    # Handshakes that we begin

    async def _keep_dialling(self) -> None:
        while True:
            now = time.monotonic()
            self._note_tiers()
            room = MAX_DIALS - sum(contact.dialling for contact in self._contacts.values())
            due = [(p, c) for p, c in self._contacts.items() if c.due_at <= now and self._should_dial(p, c)]
            due.sort(key=lambda item: (item[1].failures, not item[1].core))
            # A peer that looks for any link at all needs only a few answers.
            others = [item for item in due if not item[1].core][:FEW_DIALS]
            for peer, contact in [*(item for item in due if item[1].core), *others][: max(room, 0)]:
                contact.dialling = True
                self._service.tasks.spawn(self._dial(peer, contact))
            await asyncio.sleep(0.2)

    def _note_tiers(self) -> None:
        """So that we know whom to dial again if a link ends."""
        for peer, status in self._machine.links.statuses.items():
            if peer in self._contacts:
                self._contacts[peer].core = status.core
        if (round := self._machine.round) and round.parent is not self._noted:
            self._noted = round.parent
            for peer in self._contacts.keys() & round.parent.plan.core_ids:
                self._contacts[peer].core = True

    def _should_dial(self, peer: str, contact: Contact) -> bool:
        if contact.dialling or not contact.addresses or peer in self._connections.links:
            return False
        # Each core peer hears once of our invitation and our name.
        is_new = contact.core and contact.session is None and not contact.failures
        return is_new or self._machine.tier.wants(peer, contact.core)

    async def _dial(self, peer: str, contact: Contact) -> None:
        contact.dialling = True
        try:
            ours = self._public_hello() if self._access.refusal(peer) else self._full_hello()
            theirs = await meet(self._node, peer, contact.addresses, ours, self._access.invitation)
            self._service.duplicates.check(theirs.copied)
            self._warn_of_other_protocol(theirs)
            met = self._is_member(theirs) and not (
                self._admit(peer, theirs) or theirs.refusal or theirs.copied
            )
            if met and theirs.full and self._access.is_invited(peer):
                raise run_is_full()
            if met:
                met = not theirs.busy and self._connections.has_room_for(peer)
                failures = contact.failures
                self._on_met(peer, theirs, link=met)
                contact.failures = failures * (not self._access.is_invited(peer))
            elif theirs.refusal and self._is_member(theirs):
                self._on_refused(peer, theirs.refusal)
        except (NetworkError, PeerFault):
            met = False
        if not met:
            self._service.tell(self._machine.unreachable, peer)
        contact.dialling = False
        contact.failures = 0 if met else contact.failures + 1
        # A second apart at first, and a minute for peers that have been gone for hours.
        contact.due_at = time.monotonic() + min(1 + contact.failures / 5, 60)

    def _on_refused(self, peer: str, refusal: Refusal) -> None:
        # In a private run it is a proven member who says so. Going on alone would only make a fork.
        is_proven = self._access.invitation and self._access.is_invited(peer)
        if is_proven and refusal == "used up" and not self._service.machine.links.heard_at:
            raise shut_out(refusal)
        self._service.warn("refused", f"Peer {self.label(peer)} refuses us: {explain_refusal(refusal)}.")

    # Handshakes that others begin

    async def _answer(self, channel: Channel) -> None:
        with suppress(PeerFault):
            theirs = HELLO.decode(await channel.receive(MAX_HELLO_BYTES))
            ours = await self._reply(channel.peer, theirs)
            await channel.send(HELLO.encode(ours))
            if self._is_member(theirs) and not (ours.refusal or ours.copied):
                self._on_met(channel.peer, theirs, link=not (ours.busy or ours.full))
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
        is_full = self._machine.swarm_size >= MAX_MEMBERS
        if theirs.run_id is None:  # a visitor
            return replace(self._full_hello(), spec=to_wire(spec), full=is_full)
        restarted, proof = self._contacts.get(peer, Contact()).is_new_session(theirs), None
        if restarted and self._is_member(theirs) and peer in self._connections.links:  # Or it is a copy.
            proof = await self._service.duplicates.ask(peer, theirs)
        links = self._connections.links
        is_core = peer in self._listed() or (peer in theirs.core and self._access.is_invited(peer))
        has_place, is_crowded = (
            peer in links or is_core,
            len(links) >= MAX_EDGE_PEERS + self._machine.rules.core_peers,
        )
        busy = not has_place and (is_crowded or not self._connections.has_room_for(peer))
        # Only a peer that is not in the run yet is turned away.
        full = is_full and not (has_place or theirs.total_tokens)
        return replace(self._full_hello(), copied=proof, busy=busy, full=full)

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
        known = self._addresses_where(
            lambda c: (c.session is not None or c.core) and not c.failures, PASSED_ON
        )
        machine, access = self._machine, self._access
        core = (*[self._node.peer_id] * machine.tier.core, *machine.links.core())
        if machine.round and not machine.tier.core:
            core += tuple(peer for peer in machine.round.parent.plan.core_ids if peer != self._node.peer_id)
        return replace(
            self._public_hello(),
            known=known,
            charter=access.admin_log(),
            seats=access.seats,
            signed=self._service.signatures.own,
            core=tuple(dict.fromkeys(core))[:MAX_PEERS],
        )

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
        self._service.signatures.met(peer, hello.signed)
        return self._access.meet(peer, hello.shown, member=self._is_member(hello))

    def _on_met(self, peer: str, hello: Hello, *, link: bool) -> None:
        """Each side has admitted the other. Note what it said, and open the link if that falls to us."""
        is_invited = self._access.is_invited(peer)
        self._access.learn(hello.seats if is_invited else ())
        service, contact, we_open = self._service, self._contact(peer), self._node.peer_id < peer
        if we_open and contact.is_new_session(hello):
            self._connections.drop(peer)  # It has restarted, and we still hold a link to its old process.
        own = [address for address in hello.addresses if peer_id_of(address) == peer]
        contact.addresses = tuple(dict.fromkeys([*own, *contact.addresses]))[:MAX_CONTACT_ADDRESSES]
        contact.met, contact.session, contact.name, contact.failures = True, hello.session, hello.name, 0
        self._learn(hello.known)
        for other in self._contacts.keys() & hello.core:
            self._contacts[other].core = True
        contact.core = is_invited and peer in hello.core
        self._remember(peer, hello.name)
        if we_open and link:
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
