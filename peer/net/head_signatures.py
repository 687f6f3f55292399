"""Keeps the signatures of heads in a public run. protocol/signed_heads.py says what they are for.

An invited peer signs each of its heads. A volunteer takes that signature from its core peer's status, keeps
it on disk, and shows it in its Hello. An invited peer that lacks that head verifies the signature, and only
then tells the state machine. The network service owns one `HeadSignatures`, on the network thread.
"""

import time
from collections import OrderedDict
from contextlib import suppress
from typing import TYPE_CHECKING

from dht.addresses import Key
from dht.channel import IdentityError
from dht.identity import signing_key
from peer.protocol.commit import MAX_EDGE_PEERS
from peer.protocol.signed_heads import SignedHead, head_text, record_of
from peer.storage.checkpoints import Snapshot
from peer.storage.folder import AccessStore

if TYPE_CHECKING:
    from peer.net.service import NetworkService


class HeadSignatures:
    def __init__(self, service: "NetworkService") -> None:
        self._service, self._machine = service, service.machine
        self._store = AccessStore(service.local.folder.path)
        self._own, self._shown = self._store.signed_head(), OrderedDict[str, SignedHead]()
        self._key: Key | None = None
        with suppress(IdentityError):  # An RSA key cannot sign.
            self._key = signing_key(service.local.identity) if self._machine.rules.public else None

    @property
    def own(self) -> SignedHead | None:
        """Of our head, if we are a volunteer."""
        round = self._machine.round
        return self._own if round and self._own and self._own.head == round.head else None

    def moved(self, snapshot: Snapshot) -> None:
        """Call it before the state machine hears of this head."""
        service, machine, head = self._service, self._machine, snapshot.head
        if not machine.rules.public:
            return
        record = record_of(snapshot.tally.tokens, snapshot.tally.steps, snapshot.lineage)
        machine.signature = self._key.sign(head_text(service.run_id, head, record)) if self._key else None
        for peer, status in () if machine.is_invited else machine.links.statuses.items():
            if status.signature and status.head == head:
                self._own = SignedHead(
                    head, record, peer, status.signature, service.access.credential_of(peer)
                )
                service.write_later(self._store.save_signed_head, self._own)
                return

    def met(self, peer: str, signed: SignedHead | None) -> None:
        """The peer's Hello has shown this."""
        machine = self._machine
        self._shown.pop(peer, None)
        ours = machine.round.head if machine.round else None
        is_wanted = (
            signed
            and machine.rules.public
            and machine.is_invited
            and machine.admin_log.prefers(signed.head, ours)
        )
        if signed and is_wanted and signed.is_genuine(machine.admin_log, time.time()):
            self._shown[peer] = signed
        if len(self._shown) > MAX_EDGE_PEERS:
            self._shown.popitem(last=False)

    def tell_machine(self) -> None:
        """Call it now and then, since a link may come up before or after its Hello is read."""
        for peer, signed in self._shown.items():
            self._machine.signed(peer, signed.head)

    def shown_by(self, peer: str) -> SignedHead | None:
        """Unless its signer has since been banned or demoted."""
        signed = self._shown.get(peer)
        return signed if signed and signed.is_genuine(self._machine.admin_log, time.time()) else None
