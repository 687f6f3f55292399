"""The first exchange between two peers. Each sends a `Hello`: who it is, its run, and whom it knows.

This is the dialling side, and discovery.py answers. Members of a run use it to meet. So do visitors, which
are nodes with a temporary identity that only look: a newcomer before it joins, a monitor, an export. `survey`
is how a newcomer learns which runs there are. It all runs on the event loop of the node that asks.

The name of this stream and the `protocol` field must never change, so that any two releases can tell which of
them must upgrade.
"""

import asyncio
import operator
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from dht import presence
from dht.addresses import PeerAddress, by_peer, peer_id_of
from dht.channel import NetworkError
from dht.node import DIAL_SECONDS, STRAGGLER_SECONDS, Node
from dht.thread import any_of
from peer.config.spec import RunSpec, from_wire, run_id
from peer.errors import BadInput, Failure, PeerFault, option
from peer.net.access import Refusal, check_credential, explain_refusal
from peer.protocol.commit import MAX_PEERS, Peers
from peer.protocol.invitations import Credential, Invitation
from peer.protocol.messages import VERSION, Session, Uptime, WireFormat
from peer.protocol.orders import AdminLog
from peer.protocol.signed_heads import SignedHead
from peer.storage.folder import Seats
from peer.types import MAX_MEMBERS, Count, Digest, Flag

MEET = "/diloco-peer/meet"
MAX_HELLO_BYTES = 1024 * 1024
MAX_KNOWN_ADDRESSES = MAX_PEERS * presence.MAX_ADDRESSES
_MAX_ASKED_PEERS = 16  # of each run, in a survey
_MAX_ASKED_RUNS = 16
_IF_ANY = Field(exclude_if=operator.not_)  # The field is left off the wire when it is empty.


def stream(run: str, purpose: str) -> str:
    """The protocol string of one kind of stream. Peers of another run or version cannot open it."""
    return f"/diloco-peer/{VERSION}/{run}/{purpose}"


@dataclass(frozen=True)
class Hello:
    """What each side says in the handshake. The names of its fields are on the wire."""

    protocol: Count = VERSION
    run_id: Digest | None = None  # None: a visitor, who is sent the spec
    session: Session = ""  # random, and new at each start of the process
    addresses: presence.Addresses = ()  # its own
    # Addresses of other peers of the run.
    known: Annotated[tuple[PeerAddress, ...], Field(max_length=MAX_KNOWN_ADDRESSES)] = ()
    spec: dict[str, Any] | None = None
    name: Annotated[str, Field(max_length=64)] = ""
    total_tokens: Count = 0  # that its newest model has been trained on
    shown: Annotated[Credential | None, _IF_ANY] = None  # proof that it has an invitation
    charter: Annotated[AdminLog | None, _IF_ANY] = None  # the admin log, under its name on the wire
    seats: Annotated[Seats, _IF_ANY] = ()  # which peers have used which invitations
    refusal: Annotated[Refusal | None, _IF_ANY] = None  # The spec then has only its name.
    brief: Flag = False  # a visitor that wants only to be let in
    uptime: Annotated[Uptime, _IF_ANY] = 0
    copied: Annotated[Digest | None, _IF_ANY] = None  # proof that an older process has the asker's key
    core: Annotated[Peers, _IF_ANY] = ()  # the core peers that it knows of, which may include itself
    busy: Flag = False  # It has no room for another edge peer.
    full: Flag = False  # The run has no room for another peer.
    signed: Annotated[SignedHead | None, _IF_ANY] = None  # its head, if it is a volunteer in a public run


HELLO = WireFormat(TypeAdapter(Hello), max_values=2**15)


async def meet(
    node: Node, peer: str, addresses: Sequence[str], hello: Hello, invitation: Invitation | None = None
) -> Hello:
    """Dial the peer, send our Hello, and return its answer. Raises NetworkError or PeerFault.

    If we have an invitation, whoever answers for its run must show one too, unless that run is public.
    """
    if invitation:
        hello = replace(hello, shown=invitation.credential_for(node.peer_id))
    await node.connect(peer, addresses)
    with await node.open(peer, MEET, DIAL_SECONDS) as channel:
        await channel.send(HELLO.encode(hello))
        theirs = HELLO.decode(await channel.receive(MAX_HELLO_BYTES))
    is_volunteer = invitation and invitation.permit.public and theirs.shown is None
    if (
        invitation
        and not is_volunteer
        and (theirs.protocol, theirs.run_id) == (VERSION, invitation.permit.run_id)
    ):
        flaw = check_credential(theirs.shown, peer, invitation.permit.run_id, invitation.permit.owner)
        if flaw and not flaw == theirs.refusal == "other run":
            raise PeerFault("has no invitation to the run")
        if theirs.shown and theirs.shown.permit.has_expired(time.time()):
            raise PeerFault("has an invitation that has expired")
    return theirs


async def enter(node: Node, peer: str, addresses: Sequence[str], invitation: Invitation | None) -> None:
    """What a visitor does before it opens one of the run's streams."""
    if invitation is None:
        await node.connect(peer, addresses)
    elif refusal := (await meet(node, peer, addresses, Hello(brief=True), invitation)).refusal:
        raise NetworkError(f"refused us, since {explain_refusal(refusal)}")


@dataclass
class FoundRun:
    """A run as a visitor sees it, put together from the answers of its peers."""

    id: str
    hello: Hello  # the answer that knows best whether we are welcome
    direct: bool = False  # an initial peer is itself in this run
    answers: list[tuple[Hello, Sequence[str]]] = field(default_factory=list)  # with each peer's addresses
    admin_log: AdminLog | None = None  # the most orders that any of them could prove
    # Of a public run, once it is `vetted`:
    owner: str | None = None
    only_volunteers: bool = False  # have answered

    def heard(self, hello: Hello, addresses: Sequence[str]) -> None:
        """Add an answer. The peer with the most orders knows best whether we are welcome."""
        self.answers.append((hello, addresses))
        ours = self.admin_log or AdminLog(self.id, hello.shown.permit.owner if hello.shown else None)
        with suppress(PeerFault):
            self.admin_log = ours.updated_by(hello.charter or ours)
        self.hello = max(
            self.hello, hello, key=lambda c: (not c.refusal or c.refusal == "banned", len(c.charter or ()))
        )

    @property
    def is_public(self) -> bool:
        return any(map(self._has_public_spec, (hello for hello, _ in self.answers)))

    def _has_public_spec(self, hello: Hello) -> bool:
        with suppress(Failure):
            return (spec := from_wire(hello.spec)).swarm.access == "public" and run_id(spec) == self.id
        return False

    def unasked_core(self) -> dict[str, Sequence[str]]:
        """The addresses of core peers that the answers name, unless one of those has answered."""
        core = {peer for hello, _ in self.answers for peer in hello.core}
        if any(hello.shown and peer_id_of(own[0]) in core for hello, own in self.answers):
            return {}
        known = by_peer([address for hello, _ in self.answers for address in hello.known])
        return dict(islice(((peer, own) for peer, own in known.items() if peer in core), _MAX_ASKED_PEERS))

    def vetted(self, owner: str | None, initial_peers: Sequence[str]) -> "FoundRun":
        """In a public run anyone may answer, so only the invited peers' answers count, if there are any.

        Without `owner`, the first is taken on trust, and the initial peers are asked first.
        """
        if not self.is_public:
            if owner and self.direct and self.hello.protocol == VERSION and not self.hello.refusal:
                raise BadInput(
                    f"the peer at this address is in the run {self.name}, which is no public run of {owner}. "
                    "Ask that owner for another address"
                )
            return self
        initial = by_peer(initial_peers)
        answers = sorted(self.answers, key=lambda answer: peer_id_of(answer[1][0]) not in initial)
        owners = [
            (peer, hello.shown.permit.owner)
            for hello, addresses in answers
            if hello.shown and hello.shown.is_genuine(peer := peer_id_of(addresses[0]))
        ]
        owner = owner or next((each for _, each in owners), None)
        admin_log = AdminLog(self.id, owner)
        for hello, _ in answers if owner else ():
            with suppress(PeerFault):
                admin_log = admin_log.updated_by(hello.charter or admin_log)
        invited = [each for each in answers if shows_invitation(each[0], peer_id_of(each[1][0]), admin_log)]
        if not invited and (
            rival := next((each for peer, each in owners if peer in initial and each != owner), None)
        ):
            raise BadInput(
                f"the run {self.name} at this address belongs to {rival}, and not to {owner}. Ask its owner "
                f"for the address, and give another {option('--dir')} if this one has that of another owner"
            )
        counted = invited or [each for each in answers if self._has_public_spec(each[0])]
        run = FoundRun(self.id, counted[0][0], self.direct, owner=owner, only_volunteers=not invited)
        for hello, addresses in counted:
            run.heard(hello if invited else replace(hello, refusal=None, full=False), addresses)
        return replace(run, admin_log=admin_log, hello=run.hello if invited else run.answers[0][0])

    @property
    def addresses(self) -> list[str]:
        """Of the peers that answered and are not banned, the furthest ahead first."""
        banned = self.admin_log.banned if self.admin_log else frozenset()
        return [
            address
            for hello, own in sorted(self.answers, key=lambda answer: -answer[0].total_tokens)
            for address in own
            if peer_id_of(address) not in banned and not (hello.shown and hello.shown.permit.key in banned)
        ]

    @property
    def name(self) -> str:
        return str((self.hello.spec or {}).get("name"))[:64]

    def spec(self) -> RunSpec:
        """The run's spec, checked against its id. Raises Failure, with advice, if we cannot join."""
        if self.hello.protocol != VERSION:
            who = "this machine" if self.hello.protocol > VERSION else "the run's peers"
            raise Failure(
                f"the run speaks protocol version {self.hello.protocol}, and this release speaks {VERSION}. "
                f"Upgrade diloco-peer on {who}"
            )
        if self.hello.refusal:
            raise Failure(f"the run {self.name} refuses us: {explain_refusal(self.hello.refusal)}")
        if self.answers and not self.addresses:
            raise Failure(
                f"the owner of {self.name} has banned the peers that answered. Ask for another address"
            )
        spec = from_wire(self.hello.spec)
        if run_id(spec) != self.id:
            raise Failure(
                "the peer sent a spec that is not its run's. Ask the run's owner for another address"
            )
        return spec

    def require_room(self) -> None:
        if self.hello.full:
            raise run_is_full()


def shows_invitation(hello: Hello, peer: str, admin_log: AdminLog) -> bool:
    """In a public run: whether this peer is invited, or promoted, by the owner of these orders."""
    has_invitation = hello.shown is not None and hello.shown.admits(peer, admin_log, time.time())
    return admin_log.invites(peer, has_invitation=has_invitation)


def run_is_full() -> Failure:
    return Failure(f"the run is full: {MAX_MEMBERS:,} peers are online, which is the limit. Try again later")


@dataclass
class RunSearch:
    answered: set[str]  # initial peers' ids
    runs: list[FoundRun]

    def vetted(self, owner: str | None, initial_peers: Sequence[str]) -> "RunSearch":
        """Anyone can list a run in the DHT. So if we know the owner, others' runs are left out."""
        runs = [run.vetted(owner, initial_peers) for run in self.runs]
        owned = [run for run in runs if run.direct or (run.owner and not run.only_volunteers)]
        return RunSearch(self.answered, owned if owner else runs)


async def survey(
    initial_peers: Sequence[str], invitation: Invitation | None = None, owner: str | None = None
) -> RunSearch:
    """The runs with a live peer behind these addresses. A temporary identity asks, and leaves no trace."""
    async with await Node.start() as node:
        answered = await node.join(initial_peers)
        groups: dict[str, dict[str, Sequence[str]]] = {}
        for record in await presence.look_up(node) if answered else ():
            if record.addresses and len(group := groups.setdefault(record.group, {})) < _MAX_ASKED_PEERS:
                group[record.peer] = record.addresses
        runs: dict[str, FoundRun] = {}

        async def visit(peer: str, addresses: Sequence[str]) -> bool:
            with suppress(NetworkError, PeerFault):
                hello = await meet(node, peer, addresses, Hello(), invitation)
                if hello.run_id is not None:
                    run = runs.setdefault(hello.run_id, FoundRun(hello.run_id, hello))
                    run.heard(hello, addresses)
                    run.direct |= peer in answered
                    return True
            return False

        async def visit_any(group: dict[str, Sequence[str]]) -> None:
            # Records outlive their peers, so don't wait for them all.
            await any_of((visit(peer, addresses) for peer, addresses in group.items()), STRAGGLER_SECONDS)

        await asyncio.gather(
            *(visit(peer, own) for peer, own in by_peer(initial_peers).items() if peer in answered),
            *(visit_any(group) for group in list(groups.values())[:_MAX_ASKED_RUNS]),
        )
        for run in [run for run in runs.values() if run.direct and run.is_public]:
            await visit_any(run.unasked_core())  # Among many volunteers, we may have met no invited peer.
        return RunSearch(answered, list(runs.values())).vetted(owner, initial_peers)
