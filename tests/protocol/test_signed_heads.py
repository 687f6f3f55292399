"""Whose signature of a head counts in a public run."""

from dataclasses import replace

import pytest

from dht.addresses import Key
from peer.protocol.invitations import issue
from peer.protocol.orders import AdminLog, Order
from peer.protocol.signed_heads import SignedHead, head_text, record_of
from tests.protocol.samples import ROOT, STATE, A, digest

OWNER, SIGNER, STRANGER = (Key(letter * 32) for letter in (b"o", b"s", b"x"))
RUN, RECORD = digest("run"), record_of({A: 5}, {}, ())
INVITATION = issue(OWNER, RUN, "guest", 1, expires=100, public=True)
SIGNATURE = SIGNER.sign(head_text(RUN, ROOT.head(STATE), RECORD))
SIGNED = SignedHead(ROOT.head(STATE), RECORD, SIGNER.id, SIGNATURE, INVITATION.credential_for(SIGNER.id))


def log_of(*orders):
    log = AdminLog(RUN, OWNER.id)
    for order in orders:
        log = log.with_order(order, OWNER)
    return log


@pytest.mark.parametrize(
    "change",
    [
        {"head": replace(SIGNED.head, total_tokens=9)},
        {"head": ROOT.head(digest("other"))},
        {"record": record_of({A: 6}, {}, ())},
        {"signer": STRANGER.id},
        {"shown": None},
        {"shown": issue(STRANGER, RUN, "self", 1, public=True).credential_for(SIGNER.id)},
    ],
    ids=["tokens", "state", "record", "signer", "uninvited", "another owner"],
)
def test_any_change_makes_it_a_forgery(change):
    assert SIGNED.is_genuine(log_of(), 0)
    assert not replace(SIGNED, **change).is_genuine(log_of(), 0)


def test_it_counts_only_while_its_signer_is_invited():
    promote, demote = Order(promote=SIGNER.id), Order(demote=SIGNER.id)
    assert not SIGNED.is_genuine(log_of(), 100)
    for orders in [
        (demote,),
        (promote, demote),
        (Order(ban=(INVITATION.permit.key,)),),
        (promote, Order(ban=(SIGNER.id,))),
    ]:
        assert not SIGNED.is_genuine(log_of(*orders), 0)
    assert replace(SIGNED, shown=None).is_genuine(log_of(demote, promote), 0)


def test_a_demotion_holds_even_if_it_is_overruled():
    rival = log_of(Order(promote=SIGNER.id), Order(finish=True))
    assert not rival.updated_by(log_of(Order(demote=SIGNER.id))).invites(SIGNER.id, has_invitation=True)
