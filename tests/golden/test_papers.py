"""Pins orders and invitations, as they are sent and stored."""

import shutil
from dataclasses import replace
from pathlib import Path

from dht.signatures import Key
from peer.protocol import messages
from peer.protocol.invitations import issue_for_address
from peer.protocol.orders import Changes, Charter, Order, Target
from peer.storage.papers import Papers
from peer.swarm.gate import flaw_in
from peer.swarm.meeting import CARD, Card
from peer.swarm.reach import ADDRESSES, NO, YES

HERE = Path(__file__).parent / "v1" / "papers"
OWNER, GUEST, RUN = Key(b"o" * 32), Key(b"g" * 32), "a" * 64
CHARTER = (
    Charter(RUN, OWNER.id)
    .with_order(Order(Changes(9, 0.5, 2, 1.5, 20.0, 600.0)), OWNER)
    .with_order(Order(ban=(GUEST.id,)), OWNER)
    .with_order(Order(rollback=Target(3, "b" * 64, "c" * 64)), OWNER)
)


def card_of(invitation):
    seats = ((invitation.permit.key, GUEST.id),)
    return Card(
        shown=invitation.pass_for(GUEST.id), charter=CHARTER, seats=seats, refusal="banned", brief=True
    )


def test_stored_papers_still_open_and_verify(tmp_path):
    papers = Papers(shutil.copytree(HERE, tmp_path / "papers"))
    invitation = papers.invitation()
    assert papers.charter(RUN) == CHARTER
    assert (invitation.permit.name, invitation.permit.uses, invitation.permit.expires) == (
        "Zoë",
        2,
        4 * 10**9,
    )
    assert papers.issued() == (invitation.permit,)
    assert papers.seats() == ((invitation.permit.key, GUEST.id),)


def test_a_closed_run_stays_closed_and_its_owner_derives_the_same_address():
    papers, invitation = Papers(HERE.parent / "closed"), issue_for_address(OWNER, RUN)
    assert papers.charter(RUN).closed
    assert (papers.invitation(), papers.issued()) == (invitation, (invitation.permit,))


def test_how_orders_passes_and_probes_travel():
    assert messages.encode(CHARTER) == b"C" + (HERE / "orders.json").read_bytes()
    pinned = (HERE / "card.txt").read_bytes()
    assert CARD.encode(replace(card_of(Papers(HERE).invitation()), protocol=1)) == pinned
    assert flaw_in(CARD.decode(pinned).shown, GUEST.id, RUN, OWNER.id) is None
    assert (ADDRESSES.encode(()), YES, NO) == (b"[]", b"1", b"0")
