from dataclasses import replace
from types import SimpleNamespace

import pytest

from peer.config.loading import load_spec
from peer.config.machine import MachineSettings
from peer.config.options import asked_spec
from peer.errors import BadInput
from peer.monitor.benchmark import MachineBenchmark, MemoryUse, benchmark_machine
from peer.monitor.check import _obstacle, _round_facts, _with_admin_changes
from peer.monitor.forecast import AGREEING_SECONDS, WIRE_FACTOR, ForecastMember, forecast
from peer.protocol.orders import AdminLog, Order, RuleChanges

GRADIENT, MBPS = 10_000_000, 8  # Ten seconds on the wire.
OURS = MachineBenchmark(GRADIENT, GRADIENT, 0.0, 0.0, None, MemoryUse(0, 0, None, None))
OPEN, HIDDEN, CARRIER = (
    ForecastMember(True, True, 1.0),
    ForecastMember(True, False, 1.0),
    ForecastMember(False, True),
)


def predict(me, others, *sets, seen=None, overlap="false"):
    spec = load_spec("tiny", ["inner.steps=100", "swarm.grace_seconds=5", f"outer.overlap={overlap}", *sets])
    return forecast(spec, OURS, me, others, MBPS, seen)


@pytest.mark.parametrize(
    ("me", "others", "sent", "received", "busiest"),
    [
        (OPEN, [], 0, 0, 0),
        (OPEN, [OPEN] * 3, 1.5, 1.5, 1.5),
        (HIDDEN, [CARRIER, HIDDEN, HIDDEN], 1, 1, 3 + 3),  # The downloads follow the uploads.
        (CARRIER, [HIDDEN] * 3, 3, 3, 3 + 3),
        (CARRIER, [OPEN], 0.5, 1, 1),
        (replace(OPEN, mbps=MBPS), [replace(OPEN, mbps=10 * MBPS)] * 2, 1, 1, 1 + 1),  # at the edge
        (replace(CARRIER, mbps=10 * MBPS), [replace(OPEN, mbps=MBPS)] * 3, 3, 3, 1),
    ],
)
def test_traffic_follows_the_shards_and_the_busiest_link_sets_the_time(me, others, sent, received, busiest):
    round = predict(me, others)
    assert (round.bytes_sent, round.bytes_received) == (sent * GRADIENT, received * GRADIENT)
    seconds = 100 + 10 * busiest * WIRE_FACTOR + AGREEING_SECONDS * bool(others)
    assert round.round_seconds == pytest.approx(seconds)
    assert round.training_share == pytest.approx(100 * me.trains / seconds)
    assert round.bytes_a_day == pytest.approx((sent + received) * GRADIENT * 86_400 / seconds)


def test_an_edge_peers_traffic_is_the_same_in_any_swarm_and_the_cores_grows():
    small, large = (predict(HIDDEN, [CARRIER] * 2 + [HIDDEN] * (edge - 1)) for edge in (20, 400))
    assert (large.tier, large.core_peers, large.bytes_sent) == ("edge", 2, GRADIENT)
    assert (small.bytes_sent, small.bytes_received) == (large.bytes_sent, large.bytes_received)
    assert (small.core_disk_bytes, large.core_disk_bytes) == (10 * GRADIENT, 200 * GRADIENT)
    assert large.core_bytes_sent == pytest.approx(201 * GRADIENT, rel=1e-3)


@pytest.mark.parametrize(
    ("carriers", "edge", "words"), [(1, 256, None), (1, 257, "need a core of 2"), (8, 2041, "is full")]
)
def test_a_swarm_that_its_core_cannot_hold_is_an_obstacle(carriers, edge, words):
    predicted = predict(HIDDEN, [CARRIER] * carriers + [HIDDEN] * (edge - 1))
    obstacle = _obstacle(load_spec("tiny", []), HIDDEN, predicted, None)
    assert words in obstacle if words else obstacle is None


def test_a_sparse_mean_is_larger_than_an_update_and_goes_to_whoever_only_dials_out():
    round = predict(HIDDEN, [CARRIER] + [HIDDEN] * 7, "outer.codec=topk")
    assert round.bytes_sent == GRADIENT
    assert round.bytes_received == pytest.approx(
        1.816 / 0.276 * GRADIENT, rel=0.01
    )  # as the benchmark has them


@pytest.mark.parametrize(
    ("step_seconds", "sets", "steps", "open_seconds"),
    [
        (0.5, [], 100, 55),
        (2, [], 52, 105),
        (200, [], 0, 105),
        (200, ["swarm.min_peers=2"], 1, 200),
        (4, ["inner.round_seconds=10"], 3, 12),
    ],
)
def test_a_round_closes_as_the_protocol_says(step_seconds, sets, steps, open_seconds):
    round = predict(replace(OPEN, step_seconds=step_seconds), [OPEN], *sets)
    assert round.steps == steps
    assert round.round_seconds - round.sync_seconds == pytest.approx(open_seconds)


def test_overlap_hides_a_sync_unless_that_outlasts_the_training():
    assert predict(OPEN, [OPEN] * 3, overlap="auto").training_share == pytest.approx(1)
    short = "inner.round_seconds=10"
    assert predict(OPEN, [OPEN] * 3, short, overlap="auto") == predict(OPEN, [OPEN] * 3, short)


def test_a_live_runs_syncs_show_how_fast_its_links_are():
    others = [CARRIER, HIDDEN, HIDDEN]
    fast, slow = (predict(HIDDEN, others, seen=100 + AGREEING_SECONDS + sync) for sync in (1, 200))
    assert fast.sync_seconds == pytest.approx(20 * WIRE_FACTOR + AGREEING_SECONDS)
    assert slow.sync_seconds == pytest.approx(300 + AGREEING_SECONDS)


def test_the_labels_of_a_trainers_round():
    assert list(_round_facts(predict(OPEN, [OPEN]), trains=True)) == [
        "Swarm",
        "A round",
        "Traffic",
        "Training",
    ]


def test_the_owners_newest_limits_replace_the_specs():
    changes = [
        RuleChanges(rounds=9, grace_seconds=1, max_sync_seconds=5),
        None,
        RuleChanges(max_sync_seconds=7),
    ]
    admin_log = AdminLog("", orders=tuple((Order(each), "") for each in changes))
    swarm = _with_admin_changes(load_spec("tiny", []), admin_log).swarm
    assert (swarm.grace_seconds, swarm.max_sync_seconds, swarm.min_peers) == (1, 7, 1)


def test_a_scripts_run_can_be_checked_only_as_a_helper(monkeypatch):
    monkeypatch.setattr("torch.set_flush_denormal", lambda _: True)  # It would outlast this test.
    spec = asked_spec("script", {"parameters": {"weight": (20, 30)}}, {"codec": "fp32"})
    resolved = SimpleNamespace(spec=spec, folder=SimpleNamespace(frozen=None))
    assert benchmark_machine(resolved, spec, MachineSettings(no_train=True), None).gradient_bytes == 4 * 600
    with pytest.raises(BadInput, match="a script's own model"):
        benchmark_machine(resolved, spec, MachineSettings(), None)
