"""Messages that decode, but that no honest peer sends."""

from contextlib import suppress
from dataclasses import replace

import pytest

from peer.errors import PeerFault
from peer.protocol import messages
from peer.protocol.actions import Reduce, Rejected
from peer.protocol.commit import Attempt, Bench, Shard
from peer.protocol.machine import NO_CHARTER
from peer.protocol.messages import Phase, Status, Work
from peer.protocol.planning import check_plan
from tests.protocol.samples import ROOT, RULES, STATE, A, B, C, offer, planned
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


def test_one_status_cannot_reject_work_again_and_again():
    table = Table(A, B, C, min_peers=2)
    table.settle()
    table[B].receive(C, replace(table.last_status[C], benched=(Bench(B, 1, LARGEST, 0, "huge"),)))
    table.settle()
    table.kill(C)
    table.finish(A, B, B, B)
    assert len(table.did(B, Rejected)) <= 1


def test_a_plan_cannot_bench_a_peer_for_ever():
    with pytest.raises(PeerFault):
        check_plan(
            replace(planned({A: offer()}), benched=(Bench(B, LARGEST, 1, 1, "slow"),)),
            ROOT,
            STATE,
            RULES,
            NO_CHARTER,
        )
