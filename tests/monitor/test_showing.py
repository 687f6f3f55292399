"""What is made of the peers' answers: the verdicts, the words, the charts and the server."""

import html
import http.client
import json
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt

from peer import status
from peer.config.options import asked_spec, founded_spec
from peer.config.spec import from_wire
from peer.model.export import TrainingRecord, model_card
from peer.monitor import dashboard, text
from peer.monitor.dashboard import MAX_COLUMNS, PageServer, charts_of
from peer.monitor.overview import overview_of
from peer.monitor.text import UNKNOWN, compact, duration, overview_text
from peer.net.metrics_gossip import PeerProfile, Sample
from peer.net.status_server import _activity
from peer.net.summary import ContributorSummary, PeerSummary, Trend
from peer.protocol.messages import Phase, Status, Work
from peer.storage.history import HistoryRow, RoundMetrics
from tests.golden.samples import ADDRESS, MARK, SUMMARY
from tests.processes.faults import NASTY_NAME, NASTY_NAME_AS_SHOWN
from tests.protocol.samples import STATE, A, B, C, digest
from tests.report.test_names import any_name
from tests.storage.samples import wire_spec

SPEC = from_wire(wire_spec())
SOURCE, OTHER = SUMMARY.peers[0], PeerSummary(B, PeerProfile("cellar"), MARK, "training", False)


def overview(*peers, more=(), **changes):
    summary = replace(SUMMARY, peers=peers or (SOURCE, OTHER), **changes)
    return overview_of(SPEC, [summary, *more], lambda _: ())


@pytest.mark.parametrize(
    ("mark", "linked", "agree", "said"),
    [
        (MARK, True, True, "All hashes agree"),
        (MARK._replace(state=digest("flipped")), True, False, "Hashes differ"),
        (MARK._replace(commit="0" * 12), True, False, "Hashes differ"),
        (MARK._replace(round=8), True, True, "All hashes agree"),
        (MARK._replace(round=8), False, None, "may have split"),
    ],
)
def test_the_verdict_on_hashes(mark, linked, agree, said):
    other = replace(OTHER, mark=mark)
    run = overview(SOURCE, other) if linked else overview(SOURCE, more=[replace(SUMMARY, peers=(other,))])
    assert run.hashes_agree is agree
    assert said in overview_text(run).hashes.text


@pytest.mark.parametrize(
    ("activity", "changes", "said"),
    [
        ("training", {"doing": "waiting: the others are training"}, "Round 8 is training."),
        ("helping", {"doing": "waiting: 0 of 1 peers ready (swarm.min_peers)"}, "Round 8 is training."),
        ("waiting", {"doing": "waiting: 1 still training"}, "waiting for cellar to finish training."),
        ("syncing", {"doing": f"waiting: for {B[-6:]} to stop training"}, "waiting for cellar to stop"),
        ("helping", {"min_peers": 2}, "1 of the 2 training peers that a round needs are online"),
        (
            "syncing",
            {"head_seconds": 95.0},
            "averaging. It has taken 1 min 35 s so far, where 12 s is usual.",
        ),
        ("waiting", {"rounds": 7}, "The run is finished."),
        ("catching up", {"head": None}, "No peer that answered has the model yet."),
    ],
)
def test_why_a_round_waits(activity, changes, said):
    assert said in overview_text(overview(replace(SOURCE, activity=activity), OTHER, **changes)).now.text


@pytest.mark.parametrize(
    ("access", "closed", "private"), [("invite", False, True), ("open", True, True), ("open", False, False)]
)
def test_the_join_command_of_a_private_run_asks_for_an_invitation(capsys, access, closed, private):
    spec = from_wire(wire_spec() | {"swarm": {"access": access}})
    run = overview_of(spec, [SUMMARY], lambda _: (), closed=closed)
    assert run.join == f"python -m peer.run --initial-peers {ADDRESS}" + " --invite YOUR_INVITATION" * private
    text.show(overview_text(run))
    assert run.private == ("The run is private" in capsys.readouterr().out) == private


def test_edge_peers_are_listed_by_their_core_peer_or_else_counted():
    cores = replace(SOURCE, core=True), replace(OTHER, core=True, edge_peers=1)
    theirs = replace(SUMMARY, peers=(cores[1], cores[0], replace(OTHER, peer=C)))
    whole, part = (overview(*cores, more=more, swarm_size=3) for more in ([theirs], []))
    assert [(peer.tier, peer.linked) for peer in whole.peers if peer.peer_id == C] == [("edge", True)]
    assert (whole.unlisted_peers, part.unlisted_peers) == (0, 1)
    assert "1 more are online" in text._hashes(part).text


def test_a_scripts_run_has_no_end_and_is_joined_from_the_script():
    spec = founded_spec(asked_spec("script", {"parameters": {"weight": (2,)}}, {}))
    summary = replace(SUMMARY, rounds=spec.rounds, trend=Trend(round_seconds=12.0))
    run = overview_of(spec, [summary], lambda _: ())
    assert (run.rounds, run.progress, run.join) == (None, None, f"initial_peers=['{ADDRESS}']")
    done, *_, left = overview_text(run).facts
    assert (done.detail, left.value) == ("with no last round", "no end")


def test_progress_is_towards_the_nearer_limit():
    assert (overview().progress, overview(max_epochs=2).progress) == (0.07, 0.25)


def test_a_helper_does_not_pass_for_a_trainer_in_a_sync():
    shown = [_activity(Status(None, work, Phase.REDUCING, True)) for work in (Work.NONE, Work.DONE)]
    assert shown == ["helping", "syncing"]


def test_a_loss_without_its_round_is_left_out():
    assert overview_text(overview(trend=Trend(val_loss=2.0))).facts[1].detail == "not measured yet"


def test_numbers_for_people():
    assert list(map(compact, [0, 999, 999.6, 12_345, 999_999, 2.5e9])) == [
        "0",
        "999",
        "1k",
        "12.3k",
        "1M",
        "2.5B",
    ]
    assert list(map(duration, [0.034, 59.9, 60, 3725, 86400 * 12.5])) == [
        "0.034 s",
        "59 s",
        "1 min",
        "1 h 2 min",
        "12 d",
    ]


def test_all_that_peers_say_stays_text_in_the_terminal_and_the_model_card(capsys):
    nasty = replace(OTHER, profile=PeerProfile(NASTY_NAME, NASTY_NAME))
    changes = {
        "credits": (ContributorSummary(B, NASTY_NAME, 1),),
        "samples": (Sample(7, NASTY_NAME, NASTY_NAME + "\n"),),
    }
    text.show(overview_text(overview(SOURCE, nasty, doing=NASTY_NAME, **changes)))
    printed = capsys.readouterr().out
    assert printed.count(NASTY_NAME_AS_SHOWN) == 6
    assert printed.replace("\n", "").isprintable()

    name = NASTY_NAME + "|![](x)"
    card = model_card(SPEC, TrainingRecord(7, STATE, 1, {B: 1}, {B: name}, {}, False, True), adapter=False)
    rendered = MarkdownIt("commonmark").enable("table").render(card)
    assert f"<td>{html.escape(NASTY_NAME_AS_SHOWN)}|![](x)</td>" in rendered


@any_name
def test_an_ordinary_name_and_sample_are_shown_as_they_are_spelt(capsys, name):
    changes = {"credits": (ContributorSummary(B, name, 1),), "samples": (Sample(7, name, name),)}
    text.show(overview_text(overview(SOURCE, replace(OTHER, profile=PeerProfile(name)), **changes)))
    assert capsys.readouterr().out.count(name) == 4
    assert name in model_card(
        SPEC, TrainingRecord(7, STATE, 1, {B: 1}, {B: name}, {}, False, True), adapter=False
    )


def test_a_long_history_is_boiled_down_and_a_short_stretch_of_it_is_exact():
    rows = [HistoryRow(0, "", 0, (), 0, RoundMetrics(val_loss=9.0))]
    rows += [
        HistoryRow(n, "", 60, (A, B) if n == 777 else (A,), 1, RoundMetrics(2, 1.5, 0.5, n % 2))
        for n in range(1, 10_001)
    ]
    whole = charts_of(rows, {B: "cellar"}, 0, 2**63)
    assert (whole["width"], len(whole["rounds"])) == (40, MAX_COLUMNS)
    assert [set(whole[key]) for key in ("train_loss", "tokens_per_second", "sync_share")] == [
        {0.5},
        {30},
        {0.25},
    ]
    assert (whole["val_rounds"], whole["val_loss"]) == ([0], [9.0])
    assert [(lane["name"], sum(lane["percent"])) for lane in whole["lanes"]] == [
        ("cellar", 3),
        (A[-6:], 25_000),
    ]
    near = charts_of(rows, {B: "cellar"}, 776, 778)
    assert (near["first"], near["rounds"], near["lanes"][0]["percent"]) == (776, [776, 777, 778], [0, 100, 0])
    assert charts_of(rows, {}, 20_000, 30_000)["lanes"] == []


@pytest.fixture(scope="module")
def server():
    with PageServer(status.LOOPBACK, 0) as server:
        server.start(dashboard.Dashboard(overview()))
        yield server


def get(server, path, host="localhost:1"):
    connection = http.client.HTTPConnection(*server.server_address)
    connection.request("GET", path, headers={"Host": host})
    with connection.getresponse() as response:
        return response.status, response.read()


@pytest.mark.parametrize(
    ("path", "host", "code"),
    [
        *[("/", host, 200) for host in ("localhost:8080", "127.0.0.1", "[::1]:80")],
        *[
            ("/status.json", host, 403)
            for host in ("example.org", "localhost.example.org", "192.0.2.1", "[", "")
        ],
        ("/../server.py", "localhost", 404),
        ("/charts.json?first=x", "localhost", 400),
    ],
)
def test_the_server_answers_only_its_own_names_and_paths(server, path, host, code):
    assert get(server, path, host)[0] == code


def test_the_page_is_told_when_the_swarm_is_lost_and_when_it_is_back(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(dashboard, "LOST_SECONDS", 0)
        assert json.loads(get(server, "/status.json")[1])["lost"].startswith("Lost the swarm")
    server.dashboard.update(overview(), 3600)
    assert json.loads(get(server, "/status.json")[1])["lost"] is None


@pytest.mark.parametrize(("rounds", "now"), [(100, "Round 8 was under way"), (7, "The run is finished, and")])
def test_with_everybody_gone_nobody_is_online_and_only_an_unfinished_run_is_lost(monkeypatch, rounds, now):
    board = dashboard.Dashboard(overview(rounds=rounds))
    assert [each["online"] for each in board.status()["contributors"]] == [True, True]
    monkeypatch.setattr(dashboard, "LOST_SECONDS", 0)
    shown = board.status()
    assert (shown["peers"], shown["join"], bool(shown["lost"])) == ([], None, rounds == 100)
    assert [each["online"] for each in shown["contributors"]] == [False, False]
    assert [fact["value"] for fact in shown["facts"]] == ["7", "2.500", "200k", UNKNOWN, UNKNOWN]
    assert shown["now"]["text"].startswith(now)


def test_a_peer_that_is_leaving_is_not_online_and_cuts_nobody_off():
    run = overview(SOURCE, rounds=7, leaving=True, more=[replace(SUMMARY, peers=(OTHER,))])
    assert [(peer.name, peer.now.text) for peer in overview_text(run).peers] == [("cellar", "training")]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ([], "with --initial-peers"),
        (["--json", "--web", "0"], "Drop one"),
        (["--history"], "Add --json"),
        (["--web-host", "localhost"], "Add --web PORT"),
        (["--web", "TAKEN"], "Give another port with --web"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_dialled(server, capsys, flags, said):
    flags = [flag.replace("TAKEN", str(server.server_address[1])) for flag in flags]
    address = ADDRESS.replace("192.0.2.1/tcp/4001", f"127.0.0.1/tcp/{server.server_address[1]}")
    assert status.main(flags and [*flags, "--initial-peers", address]) == 2
    assert said in capsys.readouterr().err
