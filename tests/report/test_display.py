"""What a pipe and a terminal are shown."""

import io
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from peer.config.spec import ENDLESS
from peer.report import display as display_module
from peer.report.display import open_display, plain
from peer.types import Adopted, Evaluated, Notice, RoundApplied, SampleGenerated, Started, Stopped

WAITING = "waiting: 2 of 3 peers have a step"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def terminal(monkeypatch):
    """Call it inside the test: pytest puts its own standard output back after the fixtures."""

    def attach(term="xterm"):
        monkeypatch.setenv("TERM", term)
        monkeypatch.setenv("COLUMNS", "80")
        monkeypatch.setattr(sys, "stdout", Terminal())
        return sys.stdout

    return attach


def test_plain_spells_out_what_a_terminal_would_obey():
    assert plain("a\x1b[2J\r\n\x9b\u202e\udcff") == r"a\x1b[2J\r\n\x9b\u202e\udcff"
    assert plain("a\r\n\tb", keep_newlines=True) == "a\\r\n\tb"
    assert plain("café 日本 [bold]") == "café 日本 [bold]"


def test_a_run_that_ends_by_epochs_shows_those_and_a_sample_stays_text(terminal):
    output = terminal()
    with open_display(1000) as display:
        display.show(RoundApplied("id", 3, "c", "h", ("a",), 1, 5000, 2.5, 1.0, 0.5, 0, 0, 1.5))
        display.show(SampleGenerated(3, "Who?", "Me\x1b[2J\nerror: forged"))
        display.update(round=3, fraction=0.0, peers=1, loss=None, doing="training", spent=0.5)
    shown = output.getvalue()
    assert "round 3, epoch 1.50: 1 peer" in shown
    assert r"sample at round 3: Who? -> Me\x1b[2J\nerror: forged" in shown
    assert " 50%" in shown
    assert "/1000" not in shown


def test_a_run_with_no_last_round_shows_no_length(terminal):
    output = terminal()
    with open_display(ENDLESS) as display:
        display.show(RoundApplied("id", 3, "c", "h", ("a",), 1, 5000, 2.5, 1.0, 0.5, 0, 0))
        display.update(round=3, fraction=0.0, peers=1, loss=None, doing="training")
    assert "round 3: 1 peer" in output.getvalue()
    assert "round 4" in output.getvalue()
    assert not re.search("[/%]", output.getvalue())


def test_a_pipe_gets_one_plain_line_an_event(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    with open_display(30) as display:
        display.show(Started("me", ()))
        display.show(Adopted("ab" * 32, 2, "c", "h", "join"))
        display.update(round=2, fraction=0.5, peers=2, loss=1.0, doing="training")
        display.show(RoundApplied("id", 3, "c", "h", ("a", "b"), 1, 5000, 2.5, 1.0, 0.5, 0, 0))
        display.show(RoundApplied("id", 4, "c", "h", ("a",), 0, 6000, None, 0.0, 0.5, 0, 0))
        display.show(Evaluated(4, 2.25))
        display.show(Notice("late", "[red]one\nline\x1b[0m"))
        display.show(Stopped("finished"))
    assert capsys.readouterr().out.splitlines() == [
        "joined at round 2 (run id abababababab)",
        "round 3/30: 2 peers, loss 2.500, 5,000 tokens, train 1.0 s, sync 0.5 s",
        "round 4/30: 1 peer, no step taken here, 6,000 tokens, train 0.0 s, sync 0.5 s",
        "validation loss 2.250 at round 4",
        r"note: [red]one\nline\x1b[0m",
        "stopped: finished",
    ]


def test_a_pipe_is_told_once_of_each_long_wait(capsys, monkeypatch):
    display = open_display(30)

    def at(seconds, doing, round=0):
        monkeypatch.setattr(display_module, "time", SimpleNamespace(monotonic=lambda: seconds))
        display.update(round=round, fraction=1.0, peers=3, loss=None, doing=doing)
        return capsys.readouterr().out

    assert at(0, "training") == at(60, "training") == ""
    assert at(61, WAITING) == at(65, WAITING) == ""
    assert at(67, WAITING) == WAITING + "\n"
    assert at(80, WAITING) == at(81, WAITING, round=1) == ""
    assert at(87, WAITING, round=1) == WAITING + "\n"


def test_a_closed_pipe_does_not_end_training():
    code = """
from peer.report.display import open_display
with open_display(1) as display:
    display.say("one")
    display.say("two")
"""
    reader, writer = os.pipe()
    os.close(reader)
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}
    done = subprocess.run([sys.executable, "-c", code], stdout=writer, stderr=subprocess.PIPE, env=buffered)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


def test_lines_are_flushed_in_whatever_encoding_the_pipe_has(monkeypatch):
    pipe = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(pipe, "ascii"))
    open_display(1).say("café")
    assert pipe.getvalue() == b"caf\\xe9\n"


def test_a_terminal_gets_a_bar_that_fits(terminal):
    screen = terminal()
    with open_display(30) as display:
        display.update(round=14, fraction=1.0, peers=3, loss=2.4134, doing=f"[red]{WAITING}\x07")
    lines = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", screen.getvalue()).splitlines()
    assert any(re.fullmatch("round 15/30 ━{15,}.* 50%  3 peers  loss 2.413", line) for line in lines)
    assert f"[red]{WAITING}\\x07" in lines
    assert max(map(len, lines)) == 80


def test_a_terminal_gets_lasting_lines_unwrapped_and_unstyled(terminal):
    screen = terminal()
    line = "diloco-peer run [bold] :smile: --initial-peers" + " /ip4/127.0.0.1/tcp/4001/p2p/12D3Koo" * 5
    with open_display(30) as display:
        display.update(round=0, fraction=0.0, peers=1, loss=None, doing="training")
        display.say(line)
    assert line + "\n" in screen.getvalue()


def test_a_dumb_terminal_gets_plain_lines(terminal):
    screen = terminal("dumb")
    with open_display(30) as display:
        display.update(round=0, fraction=0.0, peers=1, loss=None, doing="training")
        display.say("hello")
    assert screen.getvalue() == "hello\n"
