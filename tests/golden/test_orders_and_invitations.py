"""Pins orders and invitations, as they are sent and stored."""

import shutil
from dataclasses import replace
from pathlib import Path

from dht.addresses import Key
from peer.net.access import check_credential
from peer.net.handshake import HELLO, Hello
from peer.net.reachability import ADDRESSES, NO, YES
from peer.protocol import messages
from peer.protocol.invitations import issue_for_address
from peer.protocol.orders import AdminLog, Order, RollbackTarget, RuleChanges
from peer.storage.folder import AccessStore

HERE = Path(__file__).parent / "v1" / "papers"
OWNER, MEMBER, RUN = Key(b"o" * 32), Key(b"g" * 32), "a" * 64
ADMIN_LOG = (
    AdminLog(RUN, OWNER.id)
    .with_order(Order(RuleChanges(9, 0.5, 2, 1.5, 20.0, 600.0)), OWNER)
    .with_order(Order(ban=(MEMBER.id,)), OWNER)
    .with_order(Order(rollback=RollbackTarget(3, "b" * 64, "c" * 64)), OWNER)
)


def hello_of(invitation):
    seats = ((invitation.permit.key, MEMBER.id),)
    return Hello(
        shown=invitation.credential_for(MEMBER.id),
        charter=ADMIN_LOG,
        seats=seats,
        refusal="banned",
        brief=True,
    )


def test_stored_orders_and_invitations_still_open_and_verify(tmp_path):
    access_store = AccessStore(shutil.copytree(HERE, tmp_path / "papers"))
    invitation = access_store.invitation()
    assert access_store.admin_log(RUN) == ADMIN_LOG
    assert (invitation.permit.name, invitation.permit.uses, invitation.permit.expires) == (
        "Zoë",
        2,
        4 * 10**9,
    )
    assert access_store.issued() == (invitation.permit,)
    assert access_store.seats() == ((invitation.permit.key, MEMBER.id),)


def test_a_closed_run_stays_closed_and_its_owner_derives_the_same_address():
    access_store, invitation = AccessStore(HERE.parent / "closed"), issue_for_address(OWNER, RUN)
    assert access_store.admin_log(RUN).closed
    assert (access_store.invitation(), access_store.issued()) == (invitation, (invitation.permit,))


def test_how_orders_passes_and_probes_travel():
    assert messages.encode(ADMIN_LOG) == b"C" + (HERE / "orders.json").read_bytes()
    pinned = (HERE / "card.txt").read_bytes()
    assert HELLO.encode(replace(hello_of(AccessStore(HERE).invitation()), protocol=1)) == pinned
    assert check_credential(HELLO.decode(pinned).shown, MEMBER.id, RUN, OWNER.id) is None
    assert (ADDRESSES.encode(()), YES, NO) == (b"[]", b"1", b"0")
