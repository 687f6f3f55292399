"""Messages that decode, but that no honest peer sends."""

from contextlib import suppress
from dataclasses import replace

import pytest

from peer.errors import PeerFault
from peer.protocol import messages
from peer.protocol.actions import Reduce, Rejected
from peer.protocol.commit import Attempt, Shard, Suspension
from peer.protocol.messages import Phase, Status, Work
from peer.protocol.orders import NO_ADMIN_LOG
from peer.protocol.planning import check_plan
from tests.protocol.samples import ROOT, RULES, STATE, A, B, C, D, offer, planned
from tests.protocol.table import Table

LARGEST = 2**63 - 1


@pytest.mark.parametrize(
    "changes", [{}, {"shards": (Shard(B, 0, 10**9),)}], ids=["never offered", "bad shards"]
)
def test_a_plan_that_arrives_with_its_call_is_checked_too(changes):
    table = Table(A, B)
    table.settle()
    table.frozen.add(A)
    call = Status(table.head(A), Work.DONE, Phase.CALLED, True, False, True, A, Attempt(1, A), (B,))
    table[B].receive(A, call)
    with suppress(PeerFault):
        table[B].receive(A, replace(planned({A: offer(), B: offer()}), **changes))
    table.wait(1)
    assert not table.did(B, Reduce)


def test_the_largest_counter_does_not_make_our_own_status_undecodable():
    table = Table(A, B, C)
    table.settle()
    table.frozen.add(C)
    with suppress(PeerFault):
        status = replace(table.last_status[C], attempt=Attempt(LARGEST, C))
        table[A].receive(C, messages.decode(messages.encode(status)))
    table.finish(A, B)
    table.wait(12)  # B decodes all that A sends
    assert table.plan().senders == (A, B)


@pytest.mark.parametrize("reason", ["huge", "non-finite"])
def test_no_update_is_rejected_on_another_peers_word(reason):
    table = Table(A, B, C)
    table.finish(A, B, C)
    lie = replace(table.last_status[C], benched=(Suspension(B, 1, 1, 0, reason),))
    for peer in (A, B):
        table[peer].receive(C, lie)
    table.settle()
    table.kill(C)
    plan = table.complete()
    assert (plan.senders, plan.benched, table.did(B, Rejected)) == ((A, B), (), [])


def test_one_reducers_word_suspends_nobody():
    table = Table(A, B, C, D)
    table.finish(A, B, C, D)
    table[C].lagging(B)
    table.wait(8.5, lambda: [table[peer].progressed() for peer in (A, B, D)])
    plan = table.plan()
    assert (plan.attempt.counter, plan.senders, plan.benched) == (2, (A, B, C, D), ())


def test_a_plan_cannot_suspend_a_peer_for_ever():
    with pytest.raises(PeerFault):
        check_plan(
            replace(planned({A: offer()}), benched=(Suspension(B, LARGEST, 1, 1, "slow"),)),
            ROOT,
            STATE,
            RULES,
            NO_ADMIN_LOG,
        )
