"""Who may take part in a run, and which invitation this peer shows to the others.

A run is open to all but the banned, or else it takes an invitation that its owner has signed (see
protocol/invitations.py). An invitation's permit may limit how many peers use it, and each such use is a
"seat". The owner bans peers and closes the run with signed orders, whose list is the admin log
(protocol/orders.py). A public run admits all but the banned too, and an invitation there makes a peer more
than a volunteer.

`AccessControl` enforces all this for a running peer, on the network thread. The functions after it choose an
invitation from the command line and the peer's folder, and commands call them as they start. This module must
not load torch, so that `peer.admin` answers at once.
"""

import os
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import webencodings

from dht.addresses import Key, with_invitation, with_owner
from dht.channel import IdentityError
from dht.identity import ensure_identity, signing_key
from peer.config.spec import RunSpec, run_id
from peer.errors import BadInput, Failure, option
from peer.protocol.invitations import (
    PREFIX,
    Credential,
    Invitation,
    Permit,
    issue_as,
    issue_for_address,
    issue_for_owner,
    parse,
)
from peer.protocol.orders import AdminLog
from peer.storage.folder import MAX_SEATS, AccessStore, Seats
from peer.types import Notice

if TYPE_CHECKING:
    from peer.net.service import LocalPeer

Refusal = Literal["uninvited", "closed", "invalid", "other run", "expired", "banned", "used up"]

MAX_ADMITTED = 4096  # members, and as many visitors


def explain_refusal(refusal: Refusal) -> str:
    """Why a run refuses this peer, and what to do about it."""
    invite = option("--invite")
    ask = f"Ask the run's owner for a new one, and give it with {invite}"
    return {
        "uninvited": f"it takes an invitation. Ask the run's owner for one, and give it with {invite}, "
        "or give the whole address if that ends in /invite/TOKEN",
        "closed": "its owner has closed it, so it takes an invitation. Ask the owner for the new address, "
        f"and give that as {option('--initial-peers')}",
        "invalid": f"the invitation is not as the owner signed it. {ask}",
        "other run": f"the invitation is for another run. {ask}",
        "expired": f"the invitation has expired. {ask}",
        "banned": "its owner has banned this peer, or its invitation. Ask the owner",
        "used up": "other peers have used up the invitation. If one was yours, give its "
        f"{option('--dir')}. Or else: {ask}",
    }[refusal]


class AccessControl:
    """Admits or refuses other peers, and stops this one if it is no longer welcome itself.

    A peer shows its credential once, in the handshake (`meet`). Each stream that it opens later is checked
    with `refusal`, which also sees any ban or expiry since then. Both return the reason to refuse, or None.
    """

    def __init__(
        self,
        invitation: Invitation | None,
        admin_log: Callable[[], AdminLog],
        seats: Seats = (),
        on_seats: Callable[[Seats], None] = lambda _: None,
        *,
        public: bool = False,
    ) -> None:
        """`invitation` is our own. Without one the run is open until it is closed, and only bans count.

        `admin_log` returns the orders now in force. `on_seats` is told when the seats change, and must not
        block.
        """
        self.invitation, self.seats, self._public = invitation, seats, public
        self.admin_log, self._on_seats = admin_log, on_seats
        # The oldest of each are forgotten, and must show their credentials again.
        self._visitors, self._members = OrderedDict[str, Credential](), OrderedDict[str, Credential]()
        self._reported_orders = admin_log().orders
        self._reported_conflict: str | None = None  # Reported at each start, as the owner may have missed it.

    # Other peers' access

    def meet(self, peer: str, shown: Credential | None, *, member: bool) -> Refusal | None:
        """A member takes part in the run, and so takes a seat. A visitor only looks or downloads."""
        if shown is None or not (self.invitation or self._public):
            if self._public:
                self._members.pop(peer, None)
            return self._check_permit(peer, None)
        ours = self.invitation.permit if self.invitation else self.admin_log()
        permit = shown.permit
        if refusal := check_credential(shown, peer, ours.run_id, ours.owner) or self._check_permit(
            peer, permit
        ):
            return refusal
        if member and permit.uses:
            seated = [each for key, each in self.seats if key == permit.key]
            if peer not in seated and (len(seated) >= permit.uses or len(self.seats) >= MAX_SEATS):
                return "used up"
            self.learn(((permit.key, peer),))
        admitted = self._members if member else self._visitors
        admitted[peer] = shown
        admitted.move_to_end(peer)
        if len(admitted) > MAX_ADMITTED:
            admitted.popitem(last=False)
        return None

    def refusal(self, peer: str, *, member: bool = False) -> Refusal | None:
        shown = self._members.get(peer) or (None if member else self._visitors.get(peer))
        return self._check_permit(peer, shown.permit if shown else None)

    def credential_of(self, peer: str) -> Credential | None:
        """The one that this member was admitted with."""
        return self._members.get(peer)

    def is_invited(self, peer: str) -> bool:
        """False for a public run's volunteers, and for any peer there that has not been met."""
        return not self._public or self.admin_log().invites(peer, has_invitation=peer in self._members)

    @property
    def _uninvited(self) -> Refusal | None:
        if self.admin_log().closed:
            return "closed"
        return "uninvited" if self.invitation and not self._public else None

    def _check_permit(self, peer: str, permit: Permit | None) -> Refusal | None:
        """The checks whose outcome can change with time, for a genuine permit or for having none."""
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

    # This peer's own access

    def save_orders(self, admin_log: AdminLog, local: "LocalPeer") -> None:
        """Write the owner's orders, and tell the user of new ones. Raises Failure if they shut us out.

        This small and rare write blocks the event loop on purpose. An order must be on disk before the peer
        acts on it or exits because of it, or else a restart would undo it.
        """
        with suppress(OSError):  # The replica reports a full disk, and other peers have the orders.
            AccessStore(local.folder.path).save_admin_log(admin_log)
        for number, signed in enumerate(admin_log.orders, 1):
            if signed not in self._reported_orders:
                local.notify(Notice("order", f"The owner's order {number}: {signed[0]}."))
        if admin_log.conflict and admin_log.conflict != self._reported_conflict:
            local.notify(Notice("overruled", admin_log.conflict))
        self._reported_orders, self._reported_conflict = admin_log.orders, admin_log.conflict
        self.check_own_access(local)

    def check_own_access(self, local: "LocalPeer") -> None:
        """Raises Failure if the others would refuse this peer. An owner invites itself instead."""
        admin_log, me = self.admin_log(), local.node.peer_id
        if admin_log.is_owner(me) and self._check_permit(
            me, self.invitation.permit if self.invitation else None
        ):
            self.invitation = issue_as(
                signing_key(local.identity), admin_log, "owner", 1, public=self._public
            )
            with suppress(OSError):
                AccessStore(local.folder.path).save_invitation(self.invitation)
        if refusal := self._check_permit(me, self.invitation.permit if self.invitation else None):
            raise shut_out(refusal)


def check_credential(shown: Credential | None, peer: str, run_id: str, owner: str | None) -> Refusal | None:
    """Why this is not the owner's credential for this peer and run. Bans and expiry are not checked."""
    if shown is None:
        return "uninvited"
    if not shown.is_genuine(peer):
        return "invalid"
    return None if (shown.permit.run_id, shown.permit.owner) == (run_id, owner) else "other run"


def shut_out(refusal: Refusal) -> Failure:
    return Failure(f"this peer cannot take part in the run: {explain_refusal(refusal)}")


def stored_admin_log(store: AccessStore, run_id: str, invitation: Invitation | None) -> AdminLog:
    """The orders that a peer starts with. If it has an invitation, only that owner's count."""
    stored = store.admin_log(run_id)
    return AdminLog(run_id, invitation.permit.owner).updated_by(stored) if invitation else stored


# Choosing an invitation


def given_invitation(text_or_path: str | None) -> Invitation | None:
    """What --invite names, or an address carries."""
    if text_or_path is None:
        return None
    path, text = os.path.expanduser(text_or_path), text_or_path
    what = f"{option('--invite')}, or what follows /invite/ in the address,"
    if os.path.isfile(path):
        text, what = webencodings.decode(Path(path).read_bytes(), "utf-8")[0], f"the text in {path}"
    elif not text.strip().startswith(PREFIX):
        raise BadInput(f"{what} is neither a file nor an invitation, which begins with {PREFIX}")
    if (invitation := parse(text)) is None:
        raise BadInput(
            f"{what} is not an invitation as its owner signed it: it is altered or cut short. Copy it again"
        )
    return invitation


def owner_key(path: Path) -> Key:
    """The key that signs orders and invitations, which is the founder's identity. Created if missing."""
    try:
        ensure_identity(path)
        return signing_key(path)
    except IdentityError as error:
        raise BadInput(f"{error}. Give another {option('--identity-path')}") from None


def check_invitation(invitation: Invitation | None, spec: RunSpec, owner: str | None = None) -> None:
    """Raises BadInput if the invitation is for another run, or from another owner."""
    if invitation and (
        invitation.permit.run_id != run_id(spec) or owner not in (None, invitation.permit.owner)
    ):
        fix = (
            f"If it is open, drop {option('--invite')}"
            if spec.swarm.access == "open"
            else "Ask its owner for one"
        )
        raise BadInput(f"the invitation is for another run than {spec.name}. {fix}")


def is_private(spec: RunSpec, folder: Path) -> bool:
    """Whether the run takes an invitation, as far as this folder knows."""
    store = AccessStore(folder)
    is_invited = spec.swarm.access == "invite" or (spec.swarm.access == "open" and store.invitation())
    return bool(is_invited) or store.admin_log(run_id(spec)).closed


def stored_invitation(spec: RunSpec, folder: Path, identity: Path) -> Invitation | None:
    """The one that the folder keeps. An owner who lacks it, as after a restore, invites itself again."""
    if spec.swarm.access == "open" and not is_private(spec, folder):
        return None
    store = AccessStore(folder)
    kept, admin_log = store.invitation(), store.admin_log(run_id(spec))
    is_usable = kept and kept.permit.key not in admin_log.banned
    if is_usable or not (
        admin_log.owner and identity.exists() and admin_log.is_owner(owner_key(identity).id)
    ):
        return kept
    return issue_as(owner_key(identity), admin_log, "owner", 1, public=spec.swarm.access == "public")


def _owners_invitation(spec: RunSpec, identity: Path) -> Invitation:
    return issue_for_owner(owner_key(identity), run_id(spec), public=spec.swarm.access == "public")


def member_invitation(
    spec: RunSpec, folder: Path, given: Invitation | None, identity: Path, *, me: str, founds: bool
) -> Invitation | None:
    """The one that this peer takes part with, which is saved in its folder. None if it needs none.

    A founder invites itself, so that every peer of a private run has one to show.
    """
    owns = given.permit.owner == me if given else founds and spec.swarm.access != "open"
    if given and owns and given.permit.uses is None:
        invite_by_address(spec, folder, identity)  # A restored folder may not know that it does.
        given = None  # The owner must outlast a ban of the address's invitation.
    # With --when-idle, a founder's invitation is made after the run was resolved, so look in the folder.
    invitation = given or stored_invitation(spec, folder, identity)
    if invitation is None and not owns:
        if not is_private(spec, folder):
            return None
        refusal = explain_refusal("uninvited" if spec.swarm.access == "invite" else "closed")
        raise BadInput(f"this peer cannot take part in the run {spec.name}: {refusal}")
    invitation = invitation or _owners_invitation(spec, identity)
    AccessStore(folder).save_invitation(invitation)
    return invitation


def invite_by_address(spec: RunSpec, folder: Path, identity: Path) -> None:
    """From now on, the addresses that this owner prints carry an invitation."""
    store, permit = AccessStore(folder), issue_for_address(owner_key(identity), run_id(spec)).permit
    if permit not in store.issued():
        store.note_issued(permit)


def address_invitation(spec: RunSpec, folder: Path, identity: Path, me: str) -> Invitation | None:
    """The one that this peer's addresses carry. A personal invitation is never passed on."""
    store = AccessStore(folder)
    kept, admin_log = store.invitation(), store.admin_log(run_id(spec))
    if kept and kept.permit.uses is None:
        return kept
    owner = kept.permit.owner if kept else admin_log.owner
    if owner == me and (admin_log.closed or any(each.uses is None for each in store.issued())):
        return issue_for_address(owner_key(identity), run_id(spec), admin_log.banned)
    return None


def shareable_addresses(
    addresses: Sequence[str], carried: Invitation | None, owner: str | None = None
) -> tuple[str, ...]:
    """As we print them for others: each ends in the invitation that it carries, or a public run's owner."""
    if carried:
        return tuple(with_invitation(each, str(carried)) for each in addresses)
    return tuple(with_owner(each, owner) if owner else each for each in addresses)
