"""`peer.status` and its page, against real peers and their own metrics."""

import json
import signal
from statistics import fmean
from urllib.request import urlopen

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dht.addresses import split_invitation
from peer.monitor.text import UNKNOWN
from peer.report.display import plain
from peer.storage.history import MetricsHistory
from tests.processes import faults
from tests.processes.browser import Tab, chromium, serve_page
from tests.processes.lab import spec, together, until


def paced(*more, seconds=0.05):
    """Rounds that mostly sleep."""
    return {"sabotage": [faults.slow_steps(seconds), *more]}


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("".join(f"{n} squared is {n * n}.\n" for n in range(300)))
    return ["--data", tmp_path / "text.txt"]


def status(lab, address, *flags):
    return json.loads(lab.command("peer.status", "--initial-peers", address, "--json", *flags).wait())


def served(server):
    with urlopen(f"{server.url}status.json") as response:
        return json.load(response)


def stored_rows(peer):
    history = MetricsHistory(peer.folder)
    history.load()
    return history.rows


def test_status_agrees_with_the_metrics_after_the_founder_has_left_and_with_a_peer_frozen(lab, text):
    meeting_point = lab.bootstrap()
    flags = spec(inner__steps=1, eval__every_rounds=5, eval__prompts='["1 "]', swarm__grace_seconds=60)
    founder = lab.joiner("a", meeting_point, *flags, *text, "--name", "first", "--tensorboard", **paced())
    founder.await_event("round", round=9)  # The others then begin at a checkpoint, and never see round 1.
    hidden = lab.joiner("b", founder, *text, "--name", "hidden", "--client-mode", **paced())
    helper = lab.joiner("c", founder, "--no-train", "--bandwidth-mbps=1000")
    shared = together([founder, hidden], helper.await_event("adopt")["round"])["round"]
    until(
        lambda: sum(r.round <= shared and r.reports == len(r.members) for r in stored_rows(helper)) > shared,
        "the helper to have every round so far, with each member's report",
    )
    founder.leave()
    together([hidden], founder.round + 5)

    run = status(lab, helper.address, "--history")
    head = hidden.await_event("round", round=run["round"])
    for key in ("run_id", "commit", "state_hash", "total_tokens"):
        assert run[key] == head[key]
    logs = {peer.id: {e["round"]: e for e in peer.events("round")} for peer in (founder, hidden)}
    tokens = {id: sum(e["tokens"] for n, e in log.items() if n <= run["round"]) for id, log in logs.items()}
    assert [(c["peer_id"], c["tokens"]) for c in run["contributors"]] == sorted(
        tokens.items(), key=lambda item: (-item[1], item[0])
    )
    assert {(c["name"], c["online"]) for c in run["contributors"]} == {("first", False), ("hidden", True)}
    keys = "peer_id", "name", "tokens", "device", "reachable", "bandwidth_mbps"
    assert [tuple(peer[key] for key in keys) for peer in run["peers"]] == [
        (hidden.id, "hidden", tokens[hidden.id], "cpu", False, None),
        (helper.id, helper.id[-6:], 0, "", True, 1000),
    ]
    speeds = [e["tokens"] / e["train_seconds"] for e in logs[hidden.id].values() if e["tokens"]]
    assert pytest.approx(run["peers"][0]["tokens_per_second"], rel=1e-4) in speeds
    assert run["hashes_agree"] is True
    address, token = split_invitation(helper.address)
    assert (
        run["join"]
        == f"python -m peer.run --initial-peers {address} --invite YOUR_INVITATION --data YOUR_TEXT"
    )
    assert token not in json.dumps(run)
    (sample,) = run["samples"]
    assert sample["text"] == plain(
        hidden.await_event("sample", round=sample["round"])["text"], keep_newlines=True
    )

    rows = run["history"]
    assert [row["round"] for row in rows] == list(range(len(rows)))
    assert len(rows) > run["round"] > shared
    for row in rows[1 : run["round"] + 1]:
        events = [logs[member][row["round"]] for member in row["members"]]
        assert (row["commit"], row["members"]) == (events[0]["commit"][:12], events[0]["members"])
        assert row["tokens"] == sum(event["tokens"] for event in events)
        assert row["reports"] == len(events) or row["round"] > shared, "only the last reports can be missing"
        for key in ("train_loss", "train_seconds", "sync_seconds") if row["reports"] == len(events) else ():
            weights = [event["tokens"] if key == "train_loss" else 1 for event in events]
            assert row[key] == pytest.approx(fmean([event[key] for event in events], weights), rel=1e-4)
    evaluated = {e["round"]: e["val_loss"] for peer in (founder, hidden) for e in peer.events("eval")}
    assert [rows[n]["val_loss"] for n in (0, 5)] == pytest.approx([evaluated[0], evaluated[5]], rel=1e-4)
    assert run["val_loss"] == pytest.approx(evaluated[run["val_round"]], rel=1e-4)

    hidden.signal_group(signal.SIGSTOP)
    stuck = status(lab, meeting_point.address, "--invite", token)
    assert (stuck["source"], stuck["peers"][0]["name"]) == (helper.id, "hidden")
    helper.leave()
    assert [row.commit for row in stored_rows(helper)][: len(rows)] == [row["commit"] for row in rows]

    board = EventAccumulator(str(founder.folder / "tensorboard")).Reload()
    assert {point.step: point.value for point in board.Scalars("loss/train")} == pytest.approx(
        {n: event["train_loss"] for n, event in logs[founder.id].items() if event["train_loss"]}
    )


def test_a_helper_has_the_last_reports_loss_and_sample_once_the_trainers_have_left(lab, text):
    flags = spec(rounds=3, inner__steps=1, eval__prompts='["1 "]', swarm__grace_seconds=60)
    founder = lab.founder("a", *flags, *text, "--start-peers", 3)
    helper = lab.joiner("b", founder, "--no-train")
    hidden = lab.joiner("c", founder, *text, "--client-mode", "--start-peers", 3)
    for peer in (founder, hidden):
        peer.wait()
    run = status(lab, helper.address, "--history")
    assert (run["doing"], run["val_round"], run["history"][3]["reports"]) == ("finished", 3, 2)
    assert [sample["round"] for sample in run["samples"]] == [3]


def test_once_a_run_is_closed_its_page_says_so_and_joining_takes_an_invitation(lab):
    founder = lab.founder("a", *spec(), "--start-peers", 2)
    server = serve_page(lab, founder.address)
    assert served(server)["join"] == (join := f"python -m peer.run --initial-peers {founder.address}")
    address = lab.command("peer.admin", "--dir", founder.folder, "close").wait().split()[-1]
    assert status(lab, address)["join"] == f"{join} --invite YOUR_INVITATION"
    until(lambda: "its owner has closed it" in (served(server)["lost"] or ""), "the page to say why")
    assert served(server)["join"] is None


@pytest.mark.early
def test_the_page_follows_a_run_without_a_reload_and_shows_names_as_text(lab, text):
    lab.hurry()  # Its steps set the pace.
    flags = spec(inner__steps=1, eval__every_rounds=4, eval__prompts='["<b>1</b>"]')
    founder = lab.founder("a", *flags, *text, "--name", "first", **paced(seconds=0.5))
    server = serve_page(lab, founder.address)
    with chromium() as browser:
        tab = Tab(browser, server.url, width=390)
        tab.wait("body[data-drawn]:not([data-drawn='0'])")
        assert tab.texts("#peers bdi") == ["first"]
        address, token = split_invitation(founder.address)
        assert f"{address} --invite YOUR_INVITATION" in tab.texts("#join")[0]
        assert token not in tab.page.content() + json.dumps(served(server)) + server.output
        before, picture = tab.plotted("loss")[0], tab.page.locator("#loss").screenshot()
        tab.drop_a_repaint()

        joiner = lab.joiner("b", founder, *text, **paced(faults.nasty_name(), seconds=0.5))
        for table in ("#peers", "#contributors"):
            tab.wait(f"{table} tr", has_text=joiner.id[-6:])
            assert tab.texts(f"{table} bdi") == ["first", faults.NASTY_NAME_AS_SHOWN]
        tab.wait("#lane-names div", has_text=faults.NASTY_NAME_AS_SHOWN)
        until(lambda: faults.NASTY_NAME_AS_SHOWN in tab.tooltip("#lanes", 26, 30), "the name in a tooltip")
        tab.wait("#samples b", has_text="<b>1</b>")
        assert tab.page.locator("img, a, #samples b b").count() == 0
        assert tab.page.evaluate("document.documentElement.scrollWidth") == 390
        rounds, losses = tab.plotted("loss")
        assert rounds == list(range(1, len(rounds) + 1))
        assert len(rounds) > len(before)
        assert tab.page.locator("#loss").screenshot() != picture
        assert losses[0] == pytest.approx(founder.await_event("round", round=1)["train_loss"], rel=1e-4)

        printed = lab.command("peer.status", "--initial-peers", founder.address).wait()
        assert printed.count(f"{faults.NASTY_NAME_AS_SHOWN} ({joiner.id[-6:]})") == 2
        assert "\x1b" not in printed + founder.output
        assert token not in printed

        # The founder is the one to leave, so the page must also turn to another peer.
        founder.leave()
        tab.wait("#contributors tr", has_text="offline")
        assert tab.texts("#peers bdi") == [faults.NASTY_NAME_AS_SHOWN]
        until(
            lambda: tab.page.wait_for_timeout(300) or max(tab.plotted("loss")[0], default=0) > founder.round,
            "rounds",
        )
        assert tab.plotted("loss")[1][0] == losses[0]
        assert tab.page.locator("#lost").is_hidden()

        joiner.leave()
        tab.wait("#lost", has_text="Lost the swarm")
        assert tab.texts("#peers bdi") == tab.texts("#contributors .good") == []
        assert tab.facts()["Speed"] == tab.facts()["Time left"] == UNKNOWN

        # A drag zooms in, and the vertical scale goes on fitting what is shown.
        whole = tab.plotted("loss")
        tab.drag("#loss", 0.6, 0.9)
        until(lambda: tab.plotted("loss")[0][0] > 1, "the zoom")
        tab.page.click("text=Whole run")
        until(lambda: tab.plotted("loss") == whole, "the whole run")

        founder = lab.founder("a", "--start-peers", 2, **paced(seconds=0.5))  # so that it stays behind
        behind = founder.await_event("adopt")["round"]
        target, last = behind - 1, behind + 2
        tab.wait("#branch-change", has_text=f"the peers that answer are at round {behind}.")
        assert tab.page.locator("#lost").is_hidden()
        lab.command("peer.admin", "--dir", founder.folder, "rollback", "--round", target).wait()
        tab.wait("#branch-change", has_text=f"the owner rolled the run back to round {target}.")
        lab.command("peer.admin", "--dir", founder.folder, "set", f"rounds={last}").wait()
        joiner = lab.joiner("b", founder, *text, **paced(faults.nasty_name(), seconds=0.5))

        for peer in (founder, joiner):
            peer.wait()
        tab.wait("#now", has_text="The run is finished, and its peers have left.")
        last_loss = pytest.approx(founder.await_event("eval", round=last)["val_loss"], abs=1e-3)
        assert (tab.facts()["Rounds done"], float(tab.facts()["Loss"])) == (str(last), last_loss)
        assert tab.texts("#samples-title") == [f"What the model wrote at round {last}"]
        until(lambda: tab.plotted("held-out")[0][-1:] == [last], "the last loss in the chart")
        assert tab.plotted("loss")[0] == list(range(1, last + 1))
        losses = tab.plotted("loss")[1] + tab.plotted("held-out")[1]
        fitted = pytest.approx([min(losses), max(losses)], abs=0.1 * (max(losses) - min(losses)))
        until(lambda: tab.vertical_range("loss") == fitted, "the scale to fit the losses")
        assert tab.page.locator("#lost").is_hidden()
        assert tab.texts("#contributors .good") == []
        assert tab.errors == []
        assert all(url.startswith((server.url, "data:")) for url in tab.requests)
        assert tab.requests.count(server.url) == 1
    server.leave()
