"""Which signals end a command that is slow to leave, and which only ask it again."""

import signal
import threading

import pytest

from peer.cli import exits


@pytest.fixture
def quits(monkeypatch):
    quits = []
    monkeypatch.setattr(exits, "_quit", lambda: quits.append(None))
    return quits


def test_ctrl_c_twice_before_the_offer_counts_once(monkeypatch, quits, capsys):
    monkeypatch.setattr(exits, "OFFER_SECONDS", 3600)
    with exits.gentle_signals(other := threading.Event()) as signalled:
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)
    assert (signalled.is_set(), other.is_set(), quits, capsys.readouterr().err) == (True, True, [], "")


@pytest.mark.parametrize(("second", "count"), [(signal.SIGINT, 1), (signal.SIGTERM, 0)])
def test_after_the_offer_only_ctrl_c_quits(monkeypatch, quits, second, count):
    offered = threading.Event()
    monkeypatch.setattr(exits, "OFFER_SECONDS", 0)
    monkeypatch.setattr(exits.SafeStream, "write", lambda *_: offered.set())
    with exits.gentle_signals():
        signal.raise_signal(signal.SIGINT)
        offered.wait()
        signal.raise_signal(second)
    assert len(quits) == count
