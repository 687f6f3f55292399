"""Orders and invitations, with no network."""

from dataclasses import replace
from functools import reduce
from itertools import permutations

import pytest

from dht.addresses import Key
from peer.errors import PeerFault
from peer.net.access import AccessControl
from peer.protocol import actions, messages
from peer.protocol.invitations import issue, issue_as, issue_for_address, parse
from peer.protocol.machine import StateMachine
from peer.protocol.orders import (
    MAX_BANNED,
    MAX_ORDERS,
    MAX_OVERRULED,
    AdminLog,
    CoOwner,
    Order,
    RollbackTarget,
    RuleChanges,
    SignedOrder,
)
from peer.protocol.planning import check_plan
from tests.protocol.samples import ROOT, RULES, STATE, A, B, C, child

OWNER, OTHER = Key(), Key()
RUN = "a" * 64
EMPTY = AdminLog(RUN, OWNER.id)
HEAD, PLAN = ROOT.head(STATE), child(ROOT).plan


def ordered(*orders, admin_log=EMPTY, key=OWNER):
    for order in orders:
        admin_log = admin_log.with_order(order, key)
    return admin_log


def test_forged_replayed_and_reordered_orders_are_refused():
    ours = ordered(Order(RuleChanges(lr_scale=0.5)), Order(RuleChanges(lr_scale=1.0)))
    first, second = ours.orders
    ban = Order(ban=(A,))
    elsewhere = ordered(ban, admin_log=replace(ours, run_id="b" * 64))
    for fake in (
        ordered(ban, admin_log=ours, key=OTHER),
        replace(ours, orders=(first, second, first)),
        replace(ours, orders=(first, second, (ban, second[1]))),
        replace(ordered(ban, admin_log=ours), orders=(second, first, first)),
        elsewhere,
        replace(elsewhere, run_id=RUN),
    ):
        with pytest.raises(PeerFault):
            ours.updated_by(fake)
    usurper = ordered(ban, ban, ban, admin_log=AdminLog(RUN, OTHER.id), key=OTHER)
    assert ours.updated_by(usurper) is ours.updated_by(replace(ours, orders=(first,))) is ours
    assert EMPTY.updated_by(ours) == ours


def test_a_relayed_minus_zero_does_not_spoil_a_known_order():
    ours = ordered(Order(RuleChanges(grace_seconds=0.0)))
    newer = ordered(Order(ban=(A,)), admin_log=ours)
    altered = messages.encode(newer).replace(b'"grace_seconds":0.0', b'"grace_seconds":-0.0')
    assert b"-0.0" in altered
    assert EMPTY.updated_by(ours.updated_by(messages.decode(altered))) == newer


def test_rival_lists_merge_alike_in_any_order_and_every_ban_holds():
    backup = ordered(Order(RuleChanges(rounds=5)))
    first, second = (ordered(Order(ban=(peer,)), admin_log=backup) for peer in (A, B))
    longer = ordered(Order(RuleChanges(rounds=7)), Order(RuleChanges(rounds=9)), admin_log=backup)
    tied = first.updated_by(second)
    assert tied == second.updated_by(first)
    assert tied.orders in (first.orders, second.orders)
    assert (tied.banned, backup.conflict) == ({A, B}, None)
    assert tied.updated_by(first) is tied.updated_by(second) is tied.updated_by(backup) is tied
    (merged,) = {reduce(AdminLog.updated_by, each) for each in permutations([first, second, longer])}
    assert (merged.orders, merged.banned) == (longer.orders, {A, B})
    assert f"order 2, ban {A[-6:]}" in merged.conflict
    assert EMPTY.updated_by(messages.decode(messages.encode(merged))) == merged


def test_only_the_owner_can_make_a_conflict():
    ours = ordered(Order(RuleChanges(rounds=5)))
    (first, signature), newest = ordered(Order(ban=(A,)), admin_log=ours).orders
    for fake in (
        ordered(Order(ban=(A,)), key=OTHER),
        replace(ours, overruled=(SignedOrder(1, None, Order(ban=(A,)), signature),)),
        replace(ours, overruled=(SignedOrder(2, signature, *newest),)),
    ):
        with pytest.raises(PeerFault):
            ours.updated_by(fake)
    assert ours.updated_by(replace(ours, overruled=(SignedOrder(1, None, first, signature),))) is ours


def test_a_commit_under_overruled_orders_replays_and_a_rollback_in_doubt_is_named():
    back = Order(rollback=RollbackTarget(0, ROOT.id, STATE))
    winner = ordered(Order(RuleChanges(min_peers=2), ban=PLAN.senders, rollback=back.rollback), Order())
    merged = winner.updated_by(ordered(Order(RuleChanges(rounds=5))))
    check_plan(replace(PLAN, orders=1), ROOT, STATE, RULES, merged)
    with pytest.raises(PeerFault, match="banned"):
        check_plan(replace(PLAN, orders=2), ROOT, STATE, RULES, merged)
    assert "Order 1, a rollback" in merged.conflict
    assert "rollback" not in ordered(back, admin_log=merged).conflict


def test_the_most_orders_fit_one_message_even_from_two_lists():
    def fullest(count):
        changes = RuleChanges(10**9, 0.1234567890123456, 128, *[123456789.12345678] * 3)
        bans = [Order(ban=tuple(Key().id for _ in range(128))) for _ in range(MAX_BANNED // 128)]
        return ordered(bans[0], *[Order(changes)] * (count - len(bans)), *bans[1:])

    full = fullest(MAX_ORDERS).updated_by(fullest(2 * MAX_OVERRULED))
    assert len(full.banned) == 2 * MAX_BANNED
    assert len(messages.encode(full)) < messages.MAX_MESSAGE_BYTES
    assert messages.decode(messages.encode(full)) == full


def test_limits_hold_at_once_and_the_rest_from_the_commit_that_cites_it():
    admin_log = ordered(Order(RuleChanges(rounds=5, lr_scale=0.5, min_peers=3)))
    assert admin_log.in_force(RULES, HEAD) == replace(RULES, min_peers=3)
    assert admin_log.in_force(RULES, replace(HEAD, orders=1)) == replace(
        RULES, min_peers=3, rounds=5, lr_scale=0.5
    )
    assert ordered(Order(RuleChanges(rounds=500))).in_force(RULES, HEAD).rounds == 500


def test_a_rollback_voids_all_but_its_target_and_what_cites_it():
    admin_log = ordered(Order(ban=(C,)), Order(rollback=RollbackTarget(0, ROOT.id, STATE)))
    spoilt = replace(HEAD, commit="f" * 64, total_tokens=10**9, orders=1)
    after = replace(spoilt, commit="e" * 64, total_tokens=1, orders=2)
    assert admin_log.prefers(HEAD, spoilt)
    assert admin_log.prefers(after, spoilt)
    assert admin_log.prefers(after, HEAD)
    assert not admin_log.prefers(spoilt, None)
    assert not admin_log.prefers(replace(spoilt, orders=3), HEAD), "it cites an order that was never given"


def test_a_plan_keeps_to_the_orders_that_it_cites():
    admin_log = ordered(Order(RuleChanges(min_peers=1)), Order(ban=(PLAN.senders[0],)))
    check_plan(replace(PLAN, orders=1), ROOT, STATE, RULES, admin_log)
    for cited, flaw in [(2, "banned"), (3, "cites orders")]:
        with pytest.raises(PeerFault, match=flaw):
            check_plan(replace(PLAN, orders=cited), ROOT, STATE, RULES, admin_log)


def test_a_branch_that_names_another_owner_does_not_change_whom_we_obey():
    machine = StateMachine(A, RULES, 0.0, admin_log=AdminLog(RUN))
    for round, owner in [(0, OTHER.id), (0, OWNER.id), (1, OWNER.id), (2, OTHER.id)]:
        machine.moved(replace(ROOT, plan=replace(ROOT.plan, round=round, owner=owner)), STATE)
    machine.ordered(ordered(Order(ban=(A,)), admin_log=AdminLog(RUN, OTHER.id), key=OTHER))
    assert machine.admin_log == EMPTY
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
    access_control = AccessControl(first, lambda: EMPTY)
    for peer in (A, B, C):
        assert (
            access_control.meet(peer, first.credential_for(peer), member=True)
            is access_control.refusal(peer, member=True)
            is None
        )
    assert access_control.seats == ()


def test_a_closed_run_stays_closed_when_that_order_is_overruled():
    closed = ordered(Order(close=True))
    merged = closed.updated_by(ordered(Order(RuleChanges(rounds=7)), Order(RuleChanges(rounds=8))))
    assert merged.closed
    assert len(merged.overruled) == 1
    assert not EMPTY.closed
    access_control = AccessControl(None, lambda: merged)
    assert access_control.meet(A, None, member=True) == access_control.refusal(A) == "closed"


def test_access_control_says_why():
    admin_log = [EMPTY]
    access_control = AccessControl(issue(OWNER, RUN, "owner", 1), lambda: admin_log[0])
    good = issue(OWNER, RUN, "friend", 1)
    altered = replace(good, permit=replace(good.permit, uses=9))
    for shown, refusal in [
        (None, "uninvited"),
        (altered.credential_for(A), "invalid"),
        (good.credential_for(B), "invalid"),  # overheard
        (issue(OWNER, "b" * 64, "friend", 1).credential_for(A), "other run"),
        (issue(OTHER, RUN, "friend", 1).credential_for(A), "other run"),
        (issue(OWNER, RUN, "friend", 1, expires=1).credential_for(A), "expired"),
    ]:
        assert access_control.meet(A, shown, member=True) == refusal
        assert access_control.refusal(A)
    assert (
        access_control.meet(A, good.credential_for(A), member=True)
        is access_control.refusal(A, member=True)
        is None
    )
    assert access_control.meet(B, good.credential_for(B), member=False) is access_control.refusal(B) is None
    assert access_control.refusal(B, member=True) == "uninvited"
    newcomer = AccessControl(good, lambda: EMPTY)
    newcomer.learn(access_control.seats)
    assert newcomer.meet(B, good.credential_for(B), member=True) == "used up"
    admin_log[0] = ordered(Order(ban=(good.permit.key,)))
    assert (
        access_control.refusal(A)
        == access_control.refusal(B)
        == access_control.meet(C, good.credential_for(C), member=False)
        == "banned"
    )


def test_a_co_owner_signs_like_the_owner_but_cannot_name_another():
    ban, third = Order(ban=(A,)), Key()
    named = ordered(Order(co_owner=CoOwner.named_by(OWNER, RUN, OTHER.id)))
    assert EMPTY.updated_by(ordered(ban, admin_log=named, key=OTHER)).banned == {A}
    for signer, co_owner in [
        (OTHER, CoOwner.named_by(OTHER, RUN, third.id)),
        (third, CoOwner.named_by(third, RUN, third.id)),
        (third, CoOwner.named_by(OWNER, "b" * 64, third.id)),
    ]:
        with pytest.raises(PeerFault, match="did not sign"):
            named.updated_by(ordered(Order(co_owner=co_owner), admin_log=named, key=signer))
        forged = issue_as(third, ordered(Order(co_owner=co_owner)), "guest", 1, public=False)
        assert not forged.credential_for(A).is_genuine(A)
    assert issue_as(OTHER, named, "guest", 1, public=False).credential_for(A).is_genuine(A)
    assert named.updated_by(ordered(ban, ban)).is_owner(OTHER.id), "a longer list cannot drop it"
