"""An invited peer's signature of a head, which lets a volunteer pass that head on.

In a public run, peers follow only the heads that invited peers hold. If those have all gone, and one with an
older head comes online, the newest rounds are left only with volunteers. So each invited peer signs its head
in its status, and each volunteer keeps the signature of its own. It also covers the *record*, which is what a
checkpoint holds beside the head: who has given how much, and the commits that led there.

This module only makes and verifies these immutable values, on any thread. net/head_signatures.py keeps them.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pydantic import TypeAdapter

from dht.addresses import PeerId, Signature, is_signed
from peer.protocol.commit import Head
from peer.protocol.invitations import Credential
from peer.protocol.messages import WireFormat
from peer.protocol.orders import AdminLog
from peer.types import Digest

_HEAD = WireFormat(TypeAdapter(Head), terse=True)


@dataclass(frozen=True)
class SignedHead:
    head: Head
    record: Digest
    signer: PeerId
    signature: Signature
    shown: Credential | None = None  # the signer's. A promoted peer has none.

    def is_genuine(self, admin_log: AdminLog, now: float) -> bool:
        """Whether its signer is invited under these orders, at this Unix time."""
        has_invitation = self.shown is not None and self.shown.admits(self.signer, admin_log, now)
        return admin_log.invites(self.signer, has_invitation=has_invitation) and is_signed(
            self.signer, head_text(admin_log.run_id, self.head, self.record), self.signature
        )


SIGNED_HEAD = WireFormat(TypeAdapter(SignedHead), terse=True)


def head_text(run_id: str, head: Head, record: str) -> bytes:
    return f"diloco-peer head of {run_id} with {record}: ".encode() + _HEAD.encode(head)


def record_of(tokens: Mapping[str, int], steps: Mapping[str, int], lineage: Sequence[str]) -> str:
    return hashlib.sha256(json.dumps([tokens, steps, lineage], sort_keys=True).encode()).hexdigest()
