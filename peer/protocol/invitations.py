"""Invitations, by which a peer proves that the owner has let it into a run.

The owner makes a new key, and signs a `Permit` for it. The `Invitation` is that permit with the key's secret,
as text to send to a friend. The invited peer never shows the secret. It shows a `Credential`: the permit, and
its own peer id signed with that key. So a credential is of no use to anyone else who sees it.

The invitation that is part of a run's address admits any number of peers. Its secret derives from the owner's
key, so the owner need keep no copy, and its text is shorter, since it is pasted with the address.

This module only makes and verifies these immutable values, on any thread. net/access.py decides whom to
admit.
"""

import base64
import binascii
import hmac
import itertools
import operator
import struct
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated

import base58
from pydantic import Field, TypeAdapter

from dht.addresses import Key, PeerId, Signature, is_signed
from peer.errors import PeerFault
from peer.protocol.messages import WireFormat
from peer.protocol.orders import AdminLog, CoOwner
from peer.types import Count, Digest, Flag

PREFIX = "diloco1-"
MAX_USES = 1024
ADDRESS = "address"  # the name of an address's invitation
_PACKED = struct.Struct("38s32s64s32s")  # its owner, run id, signature and secret


@dataclass(frozen=True)
class Permit:
    run_id: Digest
    owner: PeerId
    key: PeerId
    name: Annotated[str, Field(max_length=64)]
    uses: Annotated[int, Field(ge=1, le=MAX_USES)] | None = None  # peers that may take part. None: any number
    expires: Count | None = None  # Unix time
    public: Flag = False  # The run also has peers without an invitation.
    # Who has signed it, in the owner's place:
    co_owner: Annotated[CoOwner | None, Field(exclude_if=operator.not_)] = None

    def signed_text(self) -> bytes:
        return b"diloco-peer permit: " + _PERMIT.encode(self)

    def has_expired(self, now: float) -> bool:
        return self.expires is not None and now >= self.expires


@dataclass(frozen=True)
class Credential:
    permit: Permit
    signature: Signature  # the owner's, of the permit
    bearer: Signature  # the permit's key's, of the peer that shows it

    def is_genuine(self, peer: str) -> bool:
        permit = self.permit
        if permit.co_owner and not permit.co_owner.is_genuine(permit.run_id, permit.owner):
            return False
        signer = permit.co_owner.key if permit.co_owner else permit.owner
        return is_signed(signer, permit.signed_text(), self.signature) and is_signed(
            permit.key, _bearer_text(peer), self.bearer
        )

    def admits(self, peer: str, admin_log: AdminLog, now: float) -> bool:
        """Whether it is genuine, is from the owner of these orders, and is neither banned nor expired."""
        permit = self.permit
        is_ours = (permit.run_id, permit.owner) == (admin_log.run_id, admin_log.owner)
        is_valid = permit.key not in admin_log.banned and not permit.has_expired(now)
        return is_ours and is_valid and self.is_genuine(peer)


@dataclass(frozen=True)
class Invitation:
    permit: Permit
    signature: Signature
    secret: Digest

    def credential_for(self, peer: str) -> Credential:
        """What this peer shows to the others."""
        return Credential(
            self.permit, self.signature, Key(bytes.fromhex(self.secret)).sign(_bearer_text(peer))
        )

    def __str__(self) -> str:
        permit, data = self.permit, _INVITATION.encode(self)
        if permit.uses is None:
            digits = permit.run_id, self.signature, self.secret
            data = _PACKED.pack(base58.b58decode(permit.owner), *map(bytes.fromhex, digits))
        return PREFIX + base64.urlsafe_b64encode(data).decode().rstrip("=")


_PERMIT = WireFormat(TypeAdapter(Permit), terse=True)
_INVITATION = WireFormat(TypeAdapter(Invitation), terse=True)


def _bearer_text(peer: str) -> bytes:
    return f"diloco-peer bearer: {peer}".encode()


def issue(
    owner: Key, run_id: str, name: str, uses: int, expires: int | None = None, *, public: bool = False
) -> Invitation:
    return issue_as(owner, AdminLog(run_id, owner.id), name, uses, expires, public=public)


def issue_as(
    signer: Key, admin_log: AdminLog, name: str, uses: int, expires: int | None = None, *, public: bool
) -> Invitation:
    """By the owner of these orders, or by a co-owner that they name."""
    assert admin_log.owner is not None
    key, co_owner = Key(), admin_log.co_owners.get(signer.id)
    permit = Permit(admin_log.run_id, admin_log.owner, key.id, name, uses, expires, public, co_owner)
    return Invitation(permit, signer.sign(permit.signed_text()), key.secret.hex())


def issue_for_owner(owner: Key, run_id: str, *, public: bool = False) -> Invitation:
    """The owner's own peer shows this one, which outlasts a ban of the address's invitation."""
    return issue(owner, run_id, "owner", uses=1, public=public)


def issue_for_address(owner: Key, run_id: str, banned: Collection[str] = ()) -> Invitation:
    """Always the same one, until the owner bans it."""
    labels = (f"diloco-peer address {number} of {run_id}".encode() for number in itertools.count())
    keys = (Key(hmac.digest(owner.secret, label, "sha256")) for label in labels)
    key = next(key for key in keys if key.id not in banned)
    permit = Permit(run_id, owner.id, key.id, ADDRESS)
    return Invitation(permit, owner.sign(permit.signed_text()), key.secret.hex())


def _unpack(data: bytes) -> Invitation:
    owner, run_id, signature, secret = _PACKED.unpack(data)
    permit = Permit(run_id.hex(), base58.b58encode(owner).decode(), Key(secret).id, ADDRESS)
    return Invitation(permit, signature.hex(), secret.hex())


def parse(text: str) -> Invitation | None:
    """None unless the text is just what was issued, but for the spaces and line breaks that mail adds."""
    text = "".join(text.split())
    try:
        data = base64.urlsafe_b64decode(text.removeprefix(PREFIX) + "==")
        invitation = _unpack(data) if len(data) == _PACKED.size else _INVITATION.decode(data)
    except (binascii.Error, ValueError, PeerFault):
        return None
    return invitation if str(invitation) == text and invitation.credential_for("").is_genuine("") else None
