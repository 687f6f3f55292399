"""The protocol survives simulated faults, and the simulator notices when the protocol is broken."""

import pytest

from peer.protocol import collector, limits, merges, orders, verdicts
from peer.protocol.commit import Head, Plan, Rules
from peer.protocol.machine import StateMachine
from peer.protocol.messages import Phase, Status
from peer.protocol.peers import PeerTable
from peer.protocol.round import Round
from tests.simulator import Violation, simulate
from tests.simulator.large import LargeSwarm
from tests.simulator.public import Public, SoundCore
from tests.simulator.schedule import EdgeFaults, Forks
from tests.simulator.steered import Extended, Retuned, RetunedForks, Rivalled, Steered, SteeredForks


@pytest.mark.parametrize("first", range(0, 600, 100))
def test_schedules_keep_the_guarantees(first):
    outcomes = [simulate(seed) for seed in range(first, first + 100)]
    assert sum(outcome.faults for outcome in outcomes) > 100
    assert all(outcome.commits for outcome in outcomes)


def test_a_bad_update_that_is_measured_during_its_all_reduce_is_rejected_once():
    assert simulate(36298).commits


@pytest.mark.parametrize("seed", [20781, 29045])
def test_one_slow_upload_does_not_keep_a_peer_out_for_ever(seed):
    assert simulate(seed).commits


def test_a_late_verdict_spares_the_update_that_replaced_a_bad_one():
    assert simulate(80115).commits


def test_a_finished_peer_stays_for_one_that_has_only_just_linked():
    assert simulate(82426).commits


def test_a_seed_replays_exactly():
    first, second = [], []
    assert simulate(7, peers=6, trace=first) == simulate(7, peers=6, trace=second)
    assert first == second
    assert any("suffers" in line for line in first)


def test_64_peers_commit():
    outcome = simulate(2, peers=64)
    assert outcome.faults
    assert outcome.commits >= 2


def apply_after_leaving(self, plan, *average, original=Round.reduced):
    if plan.parent == self.head.commit:
        self.phase, self.plan = Phase.REDUCING, plan
    return original(self, plan, *average)


def fetch_only_from_afar(self, heads, original=StateMachine._heavier):
    next_round = self.round.head.round + 1 if self.round else None
    return original(self, {peer: head for peer, head in heads.items() if head.round != next_round})


def later_round_wins(self, other):
    return other is None or self.round > other.round


def forget_members(self, peer, update, original=collector.UploadCollector.lateness):
    return original(self, "nobody", update)


BROKEN_RULES = {
    "a peer applies an attempt that it left": (Round, "reduced", apply_after_leaving, "an attempt"),
    "peers retry instead of fetching an applied commit": (
        StateMachine,
        "_heavier",
        fetch_only_from_afar,
        "no commit of all",
    ),
    "forks are ranked by round": (Head, "outweighs", later_round_wins, "lighter head|no commit of all"),
    "bad updates are let in": (verdicts, "bad_updates", lambda *_: {}, "non-finite|huge"),
    "a core peer takes an update again": (
        collector.UploadCollector,
        "lateness",
        forget_members,
        "twice|two commits",
    ),
    "no round waits for a download": (
        collector.UploadCollector,
        "_is_worth_waiting_for",
        lambda *_: False,
        "no commit of all",
    ),
    "silence is never timed out": (PeerTable, "silent", lambda *_: [], "no commit of all"),
}


@pytest.mark.parametrize("rule", BROKEN_RULES)
def test_a_broken_rule_is_caught(rule, monkeypatch):
    *patch, symptom = BROKEN_RULES[rule]
    monkeypatch.setattr(*patch)
    with pytest.raises(Violation, match=symptom) as caught:
        list(map(simulate, range(1000)))
    print(caught.value)


def test_no_fault_of_an_edge_peer_aborts_an_attempt():
    assert sum(simulate(seed, kind=EdgeFaults).faults for seed in range(60)) > 60


def test_volunteers_on_home_links_come_and_go_and_no_attempt_fails():
    outcome = LargeSwarm(40).run(rounds=2)
    assert (outcome.attempts, outcome.commits) == (2, 2)
    assert outcome.accepted > 0.9


def steer(seed):
    return simulate(seed, kind=Steered)


def test_orders_reach_every_peer_through_any_faults():
    assert all(steer(seed).commits for seed in range(150))


def test_rival_lists_of_orders_become_one_and_no_ban_is_lost():
    assert all(simulate(seed, kind=Rivalled).commits for seed in range(12))


BROKEN_ORDERS = {
    "signatures go unchecked": (orders, "is_signed", lambda *_: True, "did not give"),
    "a rollback voids nothing": (orders.AdminLog, "voids", lambda *_: False, "where the owner said"),
}


@pytest.mark.parametrize("rule", BROKEN_ORDERS)
def test_broken_orders_are_caught(rule, monkeypatch):
    *patch, symptom = BROKEN_ORDERS[rule]
    monkeypatch.setattr(*patch)
    with pytest.raises(Violation, match=symptom):
        list(map(steer, range(200)))


@pytest.mark.parametrize(("kind", "seeds"), [(Retuned, 80), (RetunedForks, 20), (Extended, 40)])
def test_a_live_run_takes_new_settings_through_any_faults(kind, seeds):
    assert all(simulate(seed, kind=kind).commits for seed in range(seeds))


BROKEN_CHANGES = {
    "late updates outlast their codec": (Retuned, Plan, "changes_codec", False, "another codec"),
    "a new length holds at once": (Retuned, orders, "_FROM_A_COMMIT", ("lr_scale",), "another length"),
    "an end is final": (Extended, Rules, "ends_at", lambda _, head: head.last, "before"),
}


@pytest.mark.parametrize("rule", BROKEN_CHANGES)
def test_broken_changes_are_caught(rule, monkeypatch):
    kind, *patch, symptom = BROKEN_CHANGES[rule]
    monkeypatch.setattr(*patch)
    with pytest.raises(Violation, match=symptom):
        [simulate(seed, kind=kind) for seed in range(200)]


@pytest.mark.parametrize("kind", [Forks, SteeredForks])
def test_lost_branches_are_merged_once_and_merging_ends(kind):
    assert sum(simulate(seed, kind=kind).merges for seed in range(50)) > 10


def never_stale(self, commit):
    self._bases[commit.id] = commit.round


def never_answer(self, *_):
    pass


BROKEN_MERGES = {
    "an offer outlasts a merge": ("moved", never_stale, "twice|miscounted"),
    "a declined peer is not told": ("_refuse", never_answer, "no commit of all"),
}


@pytest.mark.parametrize("rule", BROKEN_MERGES)
def test_broken_merges_are_caught(rule, monkeypatch):
    *patch, symptom = BROKEN_MERGES[rule]
    monkeypatch.setattr(merges.MergeCoordinator, *patch)
    with pytest.raises(Violation, match=symptom):
        [simulate(seed, kind=Forks) for seed in range(200)]


@pytest.mark.parametrize(("kind", "seeds"), [(Public, 60), (SoundCore, 25)])
def test_strangers_can_only_add_work_to_a_public_run(kind, seeds):
    assert all(simulate(seed, kind=kind).commits for seed in range(seeds))


BROKEN_DEFENCES = {
    "a volunteer's status is taken as it is": (Status, "from_volunteer", lambda status: status),
    "everybody counts as invited": (PeerTable, "is_invited", lambda *_: True),
    "checks refuse nothing": (collector, "refusal", lambda *_: None),
    "claims are not capped": (limits, "_cap_claims", lambda members, *_: members),
}


@pytest.mark.parametrize("defence", BROKEN_DEFENCES)
def test_a_broken_defence_is_caught(defence, monkeypatch):
    monkeypatch.setattr(*BROKEN_DEFENCES[defence])
    with pytest.raises(Violation):
        [simulate(seed, kind=kind) for seed in range(60) for kind in (SoundCore, Public)]
