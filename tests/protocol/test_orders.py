"""Orders and invitations, with no network."""

from dataclasses import replace
from functools import reduce
from itertools import permutations

import pytest

from dht.signatures import Key
from peer.errors import PeerFault
from peer.protocol import actions, messages
from peer.protocol.invitations import issue, issue_for_address, parse
from peer.protocol.machine import Machine
from peer.protocol.orders import (
    MAX_BANNED,
    MAX_ORDERS,
    MAX_OVERRULED,
    Changes,
    Charter,
    Order,
    Signed,
    Target,
)
from peer.protocol.planning import check_plan
from peer.swarm.gate import Gate
from tests.protocol.samples import ROOT, RULES, STATE, A, B, C, child

OWNER, OTHER = Key(), Key()
RUN = "a" * 64
EMPTY = Charter(RUN, OWNER.id)
HEAD, PLAN = ROOT.head(STATE), child(ROOT).plan


def ordered(*orders, charter=EMPTY, key=OWNER):
    for order in orders:
        charter = charter.with_order(order, key)
    return charter


def test_forged_replayed_and_reordered_orders_are_refused():
    ours = ordered(Order(Changes(lr_scale=0.5)), Order(Changes(lr_scale=1.0)))
    first, second = ours.orders
    ban = Order(ban=(A,))
    elsewhere = ordered(ban, charter=replace(ours, run_id="b" * 64))
    for fake in (
        ordered(ban, charter=ours, key=OTHER),
        replace(ours, orders=(first, second, first)),
        replace(ours, orders=(first, second, (ban, second[1]))),
        replace(ordered(ban, charter=ours), orders=(second, first, first)),
        elsewhere,
        replace(elsewhere, run_id=RUN),
    ):
        with pytest.raises(PeerFault):
            ours.updated_by(fake)
    usurper = ordered(ban, ban, ban, charter=Charter(RUN, OTHER.id), key=OTHER)
    assert ours.updated_by(usurper) is ours.updated_by(replace(ours, orders=(first,))) is ours
    assert EMPTY.updated_by(ours) == ours


def test_a_relayed_minus_zero_does_not_spoil_a_known_order():
    ours = ordered(Order(Changes(grace_seconds=0.0)))
    newer = ordered(Order(ban=(A,)), charter=ours)
    altered = messages.encode(newer).replace(b'"grace_seconds":0.0', b'"grace_seconds":-0.0')
    assert b"-0.0" in altered
    assert EMPTY.updated_by(ours.updated_by(messages.decode(altered))) == newer


def test_rival_lists_merge_alike_in_any_order_and_every_ban_holds():
    backup = ordered(Order(Changes(rounds=5)))
    first, second = (ordered(Order(ban=(peer,)), charter=backup) for peer in (A, B))
    longer = ordered(Order(Changes(rounds=7)), Order(Changes(rounds=9)), charter=backup)
    tied = first.updated_by(second)
    assert tied == second.updated_by(first)
    assert tied.orders in (first.orders, second.orders)
    assert (tied.banned, backup.conflict) == ({A, B}, None)
    assert tied.updated_by(first) is tied.updated_by(second) is tied.updated_by(backup) is tied
    (merged,) = {reduce(Charter.updated_by, each) for each in permutations([first, second, longer])}
    assert (merged.orders, merged.banned) == (longer.orders, {A, B})
    assert f"order 2, ban {A[-6:]}" in merged.conflict
    assert EMPTY.updated_by(messages.decode(messages.encode(merged))) == merged


def test_only_the_owner_can_make_a_conflict():
    ours = ordered(Order(Changes(rounds=5)))
    (first, signature), newest = ordered(Order(ban=(A,)), charter=ours).orders
    for fake in (
        ordered(Order(ban=(A,)), key=OTHER),
        replace(ours, overruled=(Signed(1, None, Order(ban=(A,)), signature),)),
        replace(ours, overruled=(Signed(2, signature, *newest),)),
    ):
        with pytest.raises(PeerFault):
            ours.updated_by(fake)
    assert ours.updated_by(replace(ours, overruled=(Signed(1, None, first, signature),))) is ours


def test_a_commit_under_overruled_orders_replays_and_a_rollback_in_doubt_is_named():
    back = Order(rollback=Target(0, ROOT.id, STATE))
    winner = ordered(Order(Changes(min_peers=2), ban=PLAN.senders, rollback=back.rollback), Order())
    merged = winner.updated_by(ordered(Order(Changes(rounds=5))))
    check_plan(replace(PLAN, orders=1), ROOT, STATE, RULES, merged)
    with pytest.raises(PeerFault, match="banned"):
        check_plan(replace(PLAN, orders=2), ROOT, STATE, RULES, merged)
    assert "Order 1, a rollback" in merged.conflict
    assert "rollback" not in ordered(back, charter=merged).conflict


def test_the_most_orders_fit_one_message_even_from_two_lists():
    def fullest(count):
        changes = Changes(10**9, 0.1234567890123456, 128, *[123456789.12345678] * 3)
        bans = [Order(ban=tuple(Key().id for _ in range(128))) for _ in range(MAX_BANNED // 128)]
        return ordered(bans[0], *[Order(changes)] * (count - len(bans)), *bans[1:])

    full = fullest(MAX_ORDERS).updated_by(fullest(2 * MAX_OVERRULED))
    assert len(full.banned) == 2 * MAX_BANNED
    assert len(messages.encode(full)) < messages.MAX_MESSAGE_BYTES
    assert messages.decode(messages.encode(full)) == full


def test_limits_hold_at_once_and_the_rest_from_the_commit_that_cites_it():
    charter = ordered(Order(Changes(rounds=5, lr_scale=0.5, min_peers=3)))
    assert charter.in_force(RULES, HEAD) == replace(RULES, min_peers=3)
    assert charter.in_force(RULES, replace(HEAD, orders=1)) == replace(
        RULES, min_peers=3, rounds=5, lr_scale=0.5
    )
    assert ordered(Order(Changes(rounds=500))).in_force(RULES, HEAD).rounds == 500


def test_a_rollback_voids_all_but_its_target_and_what_cites_it():
    charter = ordered(Order(ban=(C,)), Order(rollback=Target(0, ROOT.id, STATE)))
    spoilt = replace(HEAD, commit="f" * 64, total_tokens=10**9, orders=1)
    after = replace(spoilt, commit="e" * 64, total_tokens=1, orders=2)
    assert charter.prefers(HEAD, spoilt)
    assert charter.prefers(after, spoilt)
    assert charter.prefers(after, HEAD)
    assert not charter.prefers(spoilt, None)
    assert not charter.prefers(replace(spoilt, orders=3), HEAD), "it cites an order that was never given"


def test_a_plan_keeps_to_the_orders_that_it_cites():
    charter = ordered(Order(Changes(min_peers=1)), Order(ban=(PLAN.senders[0],)))
    check_plan(replace(PLAN, orders=1), ROOT, STATE, RULES, charter)
    for cited, flaw in [(2, "banned"), (3, "cites orders")]:
        with pytest.raises(PeerFault, match=flaw):
            check_plan(replace(PLAN, orders=cited), ROOT, STATE, RULES, charter)


def test_a_branch_that_names_another_owner_does_not_change_whom_we_obey():
    machine = Machine(A, RULES, 0.0, charter=Charter(RUN))
    for round, owner in [(0, OTHER.id), (0, OWNER.id), (1, OWNER.id), (2, OTHER.id)]:
        machine.moved(replace(ROOT, plan=replace(ROOT.plan, round=round, owner=owner)), STATE)
    machine.ordered(ordered(Order(ban=(A,)), charter=Charter(RUN, OTHER.id), key=OTHER))
    assert machine.charter == EMPTY
    machine.link_up(B)
    machine.ordered(ordered(Order(ban=(B,))))
    assert actions.Drop(B) in machine.poll()


def test_an_invitation_survives_mail_but_no_change():
    invitation = issue(OWNER, RUN, "Zoë", 2, 2_000_000_000)
    text = str(invitation)
    assert parse(f" {text[:70]}\r\n{text[70:]}\n") == invitation
    for at in range(len(text)):
        assert parse(text[:at] + ("A" if text[at] != "A" else "B") + text[at + 1 :]) is None
    assert parse(text[:-3]) is parse("") is parse("diloco1-é") is None


def test_an_addresss_invitation_is_the_same_until_it_is_banned_and_admits_any_number():
    first = issue_for_address(OWNER, RUN)
    text = str(first)
    assert parse(text) == first == issue_for_address(OWNER, RUN)
    assert len(text) < 240
    assert all(parse(text[:at] + "AB"[text[at] == "A"] + text[at + 1 :]) is None for at in range(len(text)))
    others = [(OWNER, RUN, {first.permit.key}), (OWNER, "b" * 64, ()), (OTHER, RUN, ())]
    assert first.secret not in {issue_for_address(*each).secret for each in others}
    gate = Gate(first, lambda: EMPTY)
    for peer in (A, B, C):
        assert gate.meet(peer, first.pass_for(peer), member=True) is gate.refusal(peer, member=True) is None
    assert gate.seats == ()


def test_a_closed_run_stays_closed_when_that_order_is_overruled():
    closed = ordered(Order(close=True))
    merged = closed.updated_by(ordered(Order(Changes(rounds=7)), Order(Changes(rounds=8))))
    assert merged.closed
    assert len(merged.overruled) == 1
    assert not EMPTY.closed
    gate = Gate(None, lambda: merged)
    assert gate.meet(A, None, member=True) == gate.refusal(A) == "closed"


def test_the_gate_says_why():
    charter = [EMPTY]
    gate = Gate(issue(OWNER, RUN, "owner", 1), lambda: charter[0])
    good = issue(OWNER, RUN, "guest", 1)
    altered = replace(good, permit=replace(good.permit, uses=9))
    for shown, refusal in [
        (None, "uninvited"),
        (altered.pass_for(A), "invalid"),
        (good.pass_for(B), "invalid"),  # overheard
        (issue(OWNER, "b" * 64, "guest", 1).pass_for(A), "other run"),
        (issue(OTHER, RUN, "guest", 1).pass_for(A), "other run"),
        (issue(OWNER, RUN, "guest", 1, expires=1).pass_for(A), "expired"),
    ]:
        assert gate.meet(A, shown, member=True) == refusal
        assert gate.refusal(A)
    assert gate.meet(A, good.pass_for(A), member=True) is gate.refusal(A, member=True) is None
    assert gate.meet(B, good.pass_for(B), member=False) is gate.refusal(B) is None
    assert gate.refusal(B, member=True) == "uninvited"
    newcomer = Gate(good, lambda: EMPTY)
    newcomer.learn(gate.seats)
    assert newcomer.meet(B, good.pass_for(B), member=True) == "used up"
    charter[0] = ordered(Order(ban=(good.permit.key,)))
    assert gate.refusal(A) == gate.refusal(B) == gate.meet(C, good.pass_for(C), member=False) == "banned"
