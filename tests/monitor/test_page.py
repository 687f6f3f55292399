"""The live page in a browser, on a narrow phone, with a long run of many contributors."""

from dataclasses import replace

import pytest

from peer import status
from peer.monitor.dashboard import Dashboard, PageServer
from peer.net.metrics_gossip import Sample
from peer.net.summary import ContributorSummary
from peer.storage.history import HistoryRow, RoundMetrics
from tests.golden.samples import SUMMARY
from tests.monitor.test_showing import overview
from tests.processes.browser import Tab, chromium
from tests.processes.lab import until
from tests.protocol.samples import peer_id

ROUNDS, WIDTH = 10_000, 320
IDS = [peer_id(f"contributor {number}") for number in range(1000)]
NAMES = {peer: f"workstation-basement-{number}" for number, peer in enumerate(IDS)}
NAMES |= {IDS[3]: "laptop", IDS[901]: "laptop"}
SAMPLES = (Sample(ROUNDS, "Once", " upon a time"),)
ROLLED_BACK = "The owner rolled the run back."
# The number of lines that each name takes.
LINES = """() => [...document.querySelectorAll("bdi")].map((name) => {
    const range = document.createRange();
    range.selectNodeContents(name);
    return new Set([...range.getClientRects()].map((box) => box.top)).size;
})"""


def members_of(round):
    return tuple(sorted({IDS[3], *(IDS[(round + 37 * step) % 1000] for step in range(20))}))


def long_run(samples=SAMPLES):
    credits = tuple(ContributorSummary(peer, NAMES[peer], 10**6 - at) for at, peer in enumerate(IDS))
    head = replace(SUMMARY.head, round=ROUNDS, total_tokens=10**9)
    return overview(credits=credits, head=head, rounds=2 * ROUNDS, samples=samples)


@pytest.fixture(scope="module")
def server():
    dashboard, figures = Dashboard(long_run()), RoundMetrics(2, 1.5, 0.5, 3.25)
    dashboard.update(long_run(), 3600)
    dashboard.set_history([HistoryRow(n, "", 1234, members_of(n), 1, figures) for n in range(1, ROUNDS + 1)])
    with PageServer(status.LOOPBACK, 0) as server:
        server.start(dashboard)
        yield server


@pytest.fixture(scope="module")
def tab(server):
    with chromium() as browser:
        phone = {"is_mobile": True, "has_touch": True, "permissions": ["clipboard-read", "clipboard-write"]}
        tab = Tab(browser, server.url, WIDTH, 640, **phone)
        tab.wait("body[data-drawn='250']")
        yield tab
        assert tab.errors == []


def test_on_a_phone_one_finds_a_round_and_pins_ones_peer_and_can_read_every_name(server, tab):
    def look_up(typed, expected):
        tab.page.fill("#round", typed)
        tab.page.tap("#round-form button")
        tab.wait("#round-text", has_text=expected)

    look_up("10001", "There is no round 10,001 yet. The newest that this page has is 10,000.")
    look_up("7.5", "whole number")
    look_up("7,901", "Round 7,901: 1,234 tokens from 21 peers. Loss 3.250 in training.")
    listed = dict(zip(tab.texts("#members code"), tab.texts("#members bdi"), strict=True))
    assert listed == {peer: NAMES[peer] for peer in members_of(7901)}
    assert list(listed.values()).count("laptop") == 2

    tab.page.fill("#search", "basement")
    tab.wait("#found-hint", has_text="These are 10 of 998.")
    tab.page.fill("#search", " Laptop ")
    assert tab.texts("#found .name .quiet") == [IDS[3][-6:], IDS[901][-6:]]
    assert set(tab.page.evaluate(LINES)) == {1}
    assert tab.page.evaluate("document.documentElement.scrollWidth") == WIDTH
    tab.page.locator("#found button").last.tap()
    tab.page.reload()
    tab.wait("#pinned", has_text="Number 902, with 999,099 tokens (0.1%). Offline.")
    tab.wait("#lane-names .pinned")
    assert tab.texts("#lane-names div")[0] == f"laptop ({IDS[901][-6:]})"
    tab.page.tap("#pinned button")
    until(lambda: not tab.texts("#lane-names .pinned, #pinned .card"), "the pin to go")
    tab.page.fill("#search", IDS[777])
    assert tab.texts("#found bdi") == [NAMES[IDS[777]]]

    tab.page.tap("#copy")
    tab.wait("#copy", has_text="Copied")
    assert [tab.page.evaluate("navigator.clipboard.readText()")] == tab.texts("#join")

    server.dashboard.update(long_run(samples=()), 3600, ROLLED_BACK)
    tab.wait("#samples-title", has_text="at round 10,000, before the run went back")
    assert tab.texts("#samples pre") == ["Once upon a time"]
    server.dashboard.update(long_run(samples=(Sample(9000, "Once", " more"),)), 3600, ROLLED_BACK)
    tab.wait("#samples pre", has_text="Once more")
    assert tab.texts("#samples-title") == ["What the model wrote at round 9,000"]
