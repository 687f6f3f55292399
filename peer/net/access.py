"""The invitation that a command shows: the one that it is given, the one in its folder, or an owner's own.

Who may use this peer's streams. A peer shows its pass when we meet, and each stream then asks here.

Carries out what the owner has decided of who takes part: keeps the orders, and shuts out the unwelcome.
"""

import asyncio
import os
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

import webencodings

from dht.addresses import Key, with_invitation
from dht.channel import IdentityError
from dht.identity import ensure_identity, signing_key
from peer.config.spec import RunSpec, run_id
from peer.errors import BadInput, Failure
from peer.protocol.invitations import (
    PREFIX,
    Credential,
    Invitation,
    Permit,
    issue_for_address,
    issue_for_owner,
    parse,
)
from peer.protocol.machine import StateMachine
from peer.protocol.orders import AdminLog
from peer.storage.folder import MAX_SEATS, AccessStore, Seats
from peer.types import Notice

Refusal = Literal["uninvited", "closed", "invalid", "other run", "expired", "banned", "used up"]

_ASK = "Ask the run's owner for a new one, and give it with --invite"
REFUSALS: dict[Refusal, str] = {
    "uninvited": "it takes an invitation. Ask the run's owner for one, and give it with --invite, "
    "or give the whole address if that ends in /invite/TOKEN",
    "closed": "its owner has closed it, so it takes an invitation. Ask the owner for the new address, and "
    "give that as --initial-peers",
    "invalid": f"the invitation is not as the owner signed it. {_ASK}",
    "other run": f"the invitation is for another run. {_ASK}",
    "expired": f"the invitation has expired. {_ASK}",
    "banned": "its owner has banned this peer, or its invitation. Ask the owner",
    "used up": f"other peers have used up the invitation. If one was yours, give its --dir. Or else: {_ASK}",
}
MAX_GUESTS = 4096


def flaw_in(shown: Credential | None, peer: str, run_id: str, owner: str | None) -> Refusal | None:
    if shown is None:
        return "uninvited"
    if not shown.is_genuine(peer):
        return "invalid"
    return None if (shown.permit.run_id, shown.permit.owner) == (run_id, owner) else "other run"


class AccessControl:
    def __init__(
        self,
        invitation: Invitation | None,
        admin_log: Callable[[], AdminLog],
        seats: Seats = (),
        on_seats: Callable[[Seats], None] = lambda _: None,
    ) -> None:
        """`invitation` is our own. Without one the run is open until it is closed, and only bans count."""
        self.invitation, self.seats = invitation, seats
        self.admin_log, self._on_seats = admin_log, on_seats
        # The oldest of each are forgotten, and must show their passes again.
        self._visitors, self._members = OrderedDict[str, Permit](), OrderedDict[str, Permit]()

    def meet(self, peer: str, shown: Credential | None, *, member: bool) -> Refusal | None:
        """Only a member takes up one of its invitation's uses. A visitor looks, under a passing identity."""
        if self.invitation is None:
            return self.refusal(peer)
        ours = self.invitation.permit
        if flaw := flaw_in(shown, peer, ours.run_id, ours.owner):
            return flaw if shown else self._uninvited
        assert shown is not None
        permit = shown.permit
        if refusal := self.objection(peer, permit):
            return refusal
        if member and permit.uses:
            seated = [each for key, each in self.seats if key == permit.key]
            if peer not in seated and (len(seated) >= permit.uses or len(self.seats) >= MAX_SEATS):
                return "used up"
            self.learn(((permit.key, peer),))
        admitted = self._members if member else self._visitors
        admitted[peer] = permit
        admitted.move_to_end(peer)
        if len(admitted) > MAX_GUESTS:
            admitted.popitem(last=False)
        return None

    def refusal(self, peer: str, *, member: bool = False) -> Refusal | None:
        permit = self._members.get(peer) or (None if member else self._visitors.get(peer))
        return self.objection(peer, permit)

    @property
    def _uninvited(self) -> Refusal | None:
        return "closed" if self.admin_log().closed else "uninvited" if self.invitation else None

    def objection(self, peer: str, permit: Permit | None) -> Refusal | None:
        """What may come to stand against a pass that was sound, or against having none."""
        banned = self.admin_log().banned
        if peer in banned or (permit and permit.key in banned):
            return "banned"
        if permit is None:
            return self._uninvited
        return "expired" if permit.has_expired(time.time()) else None

    def learn(self, seats: Seats) -> None:
        """Members tell each other of the seats, so that an invitation stays used while its peer is away."""
        merged = tuple(dict.fromkeys((*self.seats, *seats)))[:MAX_SEATS]
        if self.invitation and merged != self.seats:
            self.seats = merged
            self._on_seats(merged)


PATROL_SECONDS = 1.0
OTHER_OWNER = (
    "A peer follows the orders of another founder of this run, so its branch and ours stay apart. "
    "To go over to it, join it with a new --dir."
)


def stored_admin_log(access_store: AccessStore, run_id: str, invitation: Invitation | None) -> AdminLog:
    stored = access_store.admin_log(run_id)
    return AdminLog(run_id, invitation.permit.owner).updated_by(stored) if invitation else stored


class Steward:
    def __init__(
        self,
        me: str,
        identity: Path,
        access_store: AccessStore,
        invitation: Invitation | None,
        machine: StateMachine,
        notify: Callable[[Notice], None],
    ) -> None:
        self.access_control = AccessControl(
            invitation, lambda: machine.admin_log, access_store.seats(), self._save_seats
        )
        self._me, self._access_store, self._machine, self._notify = me, access_store, machine, notify
        self._identity, self._told = identity, machine.admin_log.orders
        self._conflict: str | None = None  # Told at each start too, since the owner may have missed it.

    def keep(self, admin_log: AdminLog) -> None:
        with suppress(OSError):  # The replica tells of a full disk, and other peers have the orders.
            self._access_store.save_admin_log(admin_log)
        for number, signed in enumerate(admin_log.orders, 1):
            if signed not in self._told:
                self._notify(Notice("order", f"The owner's order {number}: {signed[0]}."))
        if admin_log.conflict and admin_log.conflict != self._conflict:
            self._notify(Notice("overruled", admin_log.conflict))
        self._told, self._conflict = admin_log.orders, admin_log.conflict
        self.check_own_standing()

    def _invite_owner(self) -> None:
        """Once the run is closed, its owner's peer needs an invitation too."""
        admin_log = self._machine.admin_log
        if admin_log.closed and admin_log.owner == self._me and self.access_control.invitation is None:
            self.access_control.invitation = own = issue_for_owner(
                signing_key(self._identity), admin_log.run_id
            )
            with suppress(OSError):
                self._access_store.save_invitation(own)

    def check_own_standing(self) -> None:
        self._invite_owner()
        invitation = self.access_control.invitation
        if refusal := self.access_control.objection(self._me, invitation.permit if invitation else None):
            raise Failure(f"this peer cannot take part in the run: {REFUSALS[refusal]}")

    def refused(self, refusal: Refusal) -> None:
        """In an invite run it is a member who says so. Going on alone would only make a fork."""
        if self.access_control.invitation and refusal == "used up" and not self._machine.links.heard_at:
            raise Failure(f"this peer cannot take part in the run: {REFUSALS[refusal]}")

    async def patrol(self, expel: Callable[[], None]) -> None:
        """Invitations run out, and are banned, while their streams are open."""
        while True:
            await asyncio.sleep(PATROL_SECONDS)
            self.check_own_standing()
            expel()

    def _save_seats(self, seats: Seats) -> None:
        with suppress(OSError):
            self._access_store.save_seats(seats)


def given_invitation(text_or_path: str | None) -> Invitation | None:
    """What --invite names, or an address carries."""
    if text_or_path is None:
        return None
    path, text = os.path.expanduser(text_or_path), text_or_path
    what = "--invite, or what follows /invite/ in the address,"
    if os.path.isfile(path):
        text, what = webencodings.decode(Path(path).read_bytes(), "utf-8")[0], f"the text in {path}"
    elif not text.strip().startswith(PREFIX):
        raise BadInput(f"{what} is neither a file nor an invitation, which begins with {PREFIX}")
    if (invitation := parse(text)) is None:
        raise BadInput(
            f"{what} is not an invitation as its owner signed it: it is altered or cut short. Copy it again"
        )
    return invitation


def owners_key(path: Path) -> Key:
    try:
        ensure_identity(path)
        return signing_key(path)
    except IdentityError as error:
        raise BadInput(f"{error}. Give another --identity-path") from None


def check_fit(invitation: Invitation | None, spec: RunSpec, owner: str | None = None) -> None:
    if invitation and (
        invitation.permit.run_id != run_id(spec) or owner not in (None, invitation.permit.owner)
    ):
        fix = "If it is open, drop --invite" if spec.swarm.access == "open" else "Ask its owner for one"
        raise BadInput(f"the invitation is for another run than {spec.name}. {fix}")


def is_private(spec: RunSpec, folder: Path) -> bool:
    """Whether the run takes an invitation, as far as this folder knows."""
    access_store = AccessStore(folder)
    return (
        spec.swarm.access == "invite"
        or bool(access_store.invitation())
        or access_store.admin_log(run_id(spec)).closed
    )


def folders_invitation(spec: RunSpec, folder: Path, identity: Path) -> Invitation | None:
    """The one that it keeps. An owner who lacks it, as after a restore, invites itself again."""
    if not is_private(spec, folder):
        return None
    access_store = AccessStore(folder)
    if kept := access_store.invitation():
        return kept
    owner = access_store.admin_log(run_id(spec)).owner
    is_owners = owner and identity.exists() and owners_key(identity).id == owner
    return _owners_invitation(spec, identity) if is_owners else None


def members_invitation(
    spec: RunSpec, folder: Path, given: Invitation | None, identity: Path, *, me: str, founds: bool
) -> Invitation | None:
    """It stays in the folder. A founder invites itself, so that every peer has one to show."""
    if given is None and not is_private(spec, folder):
        return None
    owns = given.permit.owner == me if given else founds and spec.swarm.access == "invite"
    if given and owns and given.permit.uses is None:
        invite_by_address(spec, folder, identity)  # A restored folder may not know that it does.
        given = None  # The owner must outlast a ban of the address's invitation.
    # With --when-idle, a founder's first life makes the invitation after it has enrolled.
    invitation = given or folders_invitation(spec, folder, identity)
    if invitation is None and not owns:
        refusal = REFUSALS["uninvited" if spec.swarm.access == "invite" else "closed"]
        raise BadInput(f"this peer cannot take part in the run {spec.name}: {refusal}")
    invitation = invitation or _owners_invitation(spec, identity)
    AccessStore(folder).save_invitation(invitation)
    return invitation


def _owners_invitation(spec: RunSpec, identity: Path) -> Invitation:
    return issue_for_owner(owners_key(identity), run_id(spec))


def invite_by_address(spec: RunSpec, folder: Path, identity: Path) -> None:
    """From now on, the addresses that this owner prints carry an invitation."""
    access_store, permit = AccessStore(folder), issue_for_address(owners_key(identity), run_id(spec)).permit
    if permit not in access_store.issued():
        access_store.note_issued(permit)


def address_invitation(spec: RunSpec, folder: Path, identity: Path, me: str) -> Invitation | None:
    """The one that this peer's addresses carry. A personal invitation is never passed on."""
    access_store = AccessStore(folder)
    kept, admin_log = access_store.invitation(), access_store.admin_log(run_id(spec))
    if kept and kept.permit.uses is None:
        return kept
    owner = kept.permit.owner if kept else admin_log.owner
    if owner == me and (admin_log.closed or any(each.uses is None for each in access_store.issued())):
        return issue_for_address(owners_key(identity), run_id(spec), admin_log.banned)
    return None


def to_share(addresses: Sequence[str], carried: Invitation | None) -> tuple[str, ...]:
    return tuple(with_invitation(each, str(carried)) if carried else each for each in addresses)
