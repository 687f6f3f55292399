from dataclasses import replace

import pytest

from peer.errors import PeerFault
from peer.protocol import messages
from peer.protocol.commit import MAX_CORPORA, MAX_PEERS, Commit, Member, Shard, Suspension
from peer.protocol.orders import NO_ADMIN_LOG
from peer.protocol.planning import SuspensionList, check_plan
from peer.types import Deal
from tests.protocol.samples import (
    CORPUS,
    PEERS,
    ROOT,
    RULES,
    STATE,
    A,
    B,
    C,
    D,
    digest,
    offer,
    peer_id,
    planned,
)

PLAN = planned({A: offer(), B: offer(), C: offer(0)})


@pytest.mark.parametrize("chunks", [1, 2, 5, 13])
@pytest.mark.parametrize("count", [1, 3, 5])
def test_shards_tile_the_gradient_evenly(chunks, count):
    rules = replace(RULES, chunks=chunks)
    plan = planned(dict.fromkeys(PEERS[:count], offer()), rules=rules)
    spans = [range(shard.start, shard.stop) for shard in plan.shards]
    assert [chunk for span in spans for chunk in span] == list(range(chunks))
    assert len(spans) == min(chunks, count)
    assert max(map(len, spans)) - min(map(len, spans)) <= 1
    check_plan(plan, ROOT, STATE, rules, NO_ADMIN_LOG)


def test_a_peer_that_only_dials_out_reduces_nothing():
    assert planned({A: offer(), B: offer()}, listeners=[A]).reducers == (A,)


def test_if_nobody_is_reached_by_all_the_leader_reduces_everything():
    offers = {A: offer(), B: offer(unreached=(C,)), C: offer(unreached=(A,))}
    assert planned(offers).shards == (Shard(A, 0, RULES.chunks),)


def test_an_unreached_peer_that_takes_no_part_costs_no_reducer():
    assert set(planned({A: offer(), B: offer(unreached=(D,))}).reducers) == {A, B}


def test_there_is_no_plan_below_min_peers():
    assert planned({A: offer(), B: offer(0)}, rules=replace(RULES, min_peers=2)) is None


def test_min_peers_recalls_the_suspended_peer_with_the_fewest_strikes():
    suspensions = SuspensionList(1, [Suspension(B, 4, 1, 3, "slow"), Suspension(C, 1, 1, 1, "slow")])
    offers = dict.fromkeys((A, B, C), offer())
    assert planned(offers, suspensions=suspensions).participants == (A,)
    assert planned(offers, suspensions=suspensions, rules=replace(RULES, min_peers=2)).participants == (A, C)


def test_suspensions_double_up_to_64_rounds_and_strikes_are_forgotten_after_a_good_spell():
    round, carried, lengths = 1, (), []
    for gap in [0] * 8 + [1000]:
        suspensions = SuspensionList(round := round + gap, carried)
        suspensions.add(B, "slow", 1)
        suspensions.add(B, "unresponsive", 2)  # One round earns one strike.
        carried = suspensions.for_commit()
        lengths.append(next(n for n in range(200) if B not in SuspensionList(round + n, carried)))
        round += lengths[-1]
    assert lengths == [1, 2, 4, 8, 16, 32, 64, 64, 1]


def test_hearsay_cannot_suspend_a_peer_for_ever():
    suspensions = SuspensionList(1, ())
    suspensions.learn([Suspension(B, 10**6, 1, 1, "slow"), Suspension(C, 1, 1, 1, "slow")])
    assert (B in suspensions, C in suspensions) == (False, True)


def test_deals_never_overlap_as_members_come_go_and_read_at_their_own_pace():
    own, commit, taken = digest("own corpus"), ROOT, []
    for appetites in [
        {A: 3, B: 1},
        {A: 1, B: 5, C: 2, D: 2},
        {B: 0, C: 4, D: 3},
        {A: 2, B: 2, C: 1, D: 1},
    ] * 2:
        offers = {}
        for peer, appetite in appetites.items():
            corpus = own if peer == D else CORPUS
            deal = commit.deal(peer, corpus)
            units = [deal.first + n * deal.stride for n in range(appetite)] if deal else []
            taken += [(corpus, unit) for unit in units]
            offers[peer] = offer(corpus=corpus, cursor=max(units, default=-1) + 1)
        commit = Commit(planned(offers, parent=commit), digest(0))
    assert len(set(taken)) == len(taken) > 20
    assert [unit for corpus, unit in taken if corpus == own] == list(range(8))
    assert dict(commit.plan.cursors)[CORPUS] == 1 + max(unit for corpus, unit in taken if corpus == CORPUS)


def test_the_founder_is_member_0_and_a_newcomer_has_no_deal():
    assert ROOT.deal(A, CORPUS) == Deal(0, 1)
    assert ROOT.deal(B, CORPUS) is None
    assert ROOT.deal(A, digest("another")) is None


def test_the_largest_plan_fits_a_message_and_forgets_the_corpora_unread_for_longest():
    peers = [peer_id(number) for number in range(MAX_PEERS)]
    cursors = tuple((digest(number), 2**62 - 1) for number in range(MAX_CORPORA))
    parent = Commit(replace(ROOT.plan, cursors=cursors), digest(0))
    offers = dict.fromkeys(peers, offer(2**40 - 1)) | {A: offer(corpus=digest(0))}
    suspensions = SuspensionList(
        1, [Suspension(peer_id(-n), 64, 2**62, 7, "unresponsive") for n in range(1, 200)]
    )
    plan = planned(
        offers, parent=parent, listeners=peers, suspensions=suspensions, rules=replace(RULES, chunks=10**6)
    )
    assert dict(cursors).keys() - dict(plan.cursors).keys() == {digest(1)}
    assert len(messages.encode(plan)) <= messages.MAX_MESSAGE_BYTES
    assert messages.decode(messages.encode(plan)) == plan


@pytest.mark.parametrize(
    ("changes", "flaw"),
    [
        ({"round": 2}, "does not follow"),
        ({"parent": digest(1)}, "does not follow"),
        ({"parent_state": digest(1)}, "does not follow"),
        ({"owner": B}, "does not follow"),
        ({"total_tokens": 201}, "miscounts"),
        ({"members": (Member(A, 200, 1, CORPUS), Member(B, 0, 1, CORPUS))}, "miscounts"),
        ({"members": (Member(A, 200, 1, CORPUS),)}, "too few"),
        ({"members": (Member(A, 100, 1, CORPUS),) * 2}, "twice"),
        ({"watchers": (A, C)}, "twice"),
        ({"shards": (Shard(A, 0, 6), Shard(A, 6, 12))}, "twice"),
        ({"shards": (Shard(D, 0, 12),)}, "outsider"),
        ({"spares": (D,)}, "outsider"),
        ({"shards": (Shard(A, 0, 11),)}, "tile"),
        ({"shards": (Shard(A, 1, 12),)}, "tile"),
        ({"shards": (Shard(A, 0, 5), Shard(B, 6, 12))}, "tile"),
        ({"shards": (Shard(A, 0, 7), Shard(B, 6, 12))}, "tile"),
        ({"shards": (Shard(A, 0, 12), Shard(B, 12, 12))}, "tile"),
        ({"shards": (Shard(A, 0, 99), Shard(B, 99, 12))}, "tile"),
    ],
)
def test_check_plan_refuses(changes, flaw):
    rules = replace(RULES, min_peers=2)
    check_plan(PLAN, ROOT, STATE, rules, NO_ADMIN_LOG)
    with pytest.raises(PeerFault, match=flaw):
        check_plan(replace(PLAN, **changes), ROOT, STATE, rules, NO_ADMIN_LOG)
