"""Faults that users of other trainers report, and that no other test names."""

from collections import Counter
from itertools import product

import pytest

from peer.protocol.actions import Fetch, Reduce
from peer.protocol.machine import StateMachine
from peer.protocol.messages import Phase, Status, Work
from tests.protocol.samples import CORPUS, ROOT, RULES, STATE, A, B, C, peer_id
from tests.protocol.table import Table


def test_newcomers_spread_over_the_donors():
    chosen = Counter()
    for number in range(100, 160):
        newcomer = StateMachine(peer_id(number), RULES, 0.0)
        for donor in (A, B, C):
            newcomer.link_up(donor)
            newcomer.receive(donor, Status(ROOT.head(STATE), Work.STARTED, Phase.IDLE, listens=True))
        chosen.update(action.donor for action in newcomer.poll() if isinstance(action, Fetch))
    assert chosen.total() == 60
    assert min(chosen[donor] for donor in (A, B, C)) >= 10


@pytest.mark.parametrize(("grace", "timeout", "max_sync"), list(product([0, 100], [2, 500], [2, 500])))
def test_no_timeout_has_to_be_tuned_against_another(grace, timeout, max_sync):
    table = Table(A, B, C, grace_seconds=grace, timeout_seconds=timeout, max_sync_seconds=max_sync)
    table.step(B)
    table.step(C)
    table.finish(A)
    table.wait(grace)
    plan = table.complete()
    assert (plan.senders, plan.benched) == ((A, B, C), ())


def test_a_lone_peer_never_steps_without_a_gradient():
    table = Table(A)
    table.wait(200)
    assert not table.did(A, Reduce)


def test_a_departed_peer_is_dealt_no_more_text():
    table = Table(A, B, C)
    table.finish(A, B, C)
    table.kill(B)
    table.complete()
    commit = table[A].round.parent
    assert commit.deal(B, CORPUS) is None
    assert [(deal.first, deal.stride) for deal in (commit.deal(p, CORPUS) for p in (A, C))] == [
        (0, 2),
        (1, 2),
    ]
