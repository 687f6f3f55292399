"""Exit statuses, and the messages that go with them."""

import pytest

from peer.cli.exits import exit_status
from peer.errors import BadInput, Failure


def raising(error):
    def command():
        raise error

    return command


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        (lambda: None, 0, ""),
        (raising(KeyboardInterrupt()), 0, ""),
        (raising(BadInput("one\ntwo")), 2, "error: one\ntwo\n"),
        (raising(Failure("\x1b[2Jgone")), 1, "error: \\x1b[2Jgone\n"),
        (raising(OSError(28, "No space left", "/a\nb")), 1, "error: /a\\nb: No space left\n"),
        (raising(TimeoutError()), 1, "error: TimeoutError\n"),
    ],
)
def test_expected_endings(command, status, message, capsys):
    assert exit_status(command) == status
    assert capsys.readouterr() == ("", message)


def test_a_bug_keeps_its_traceback():
    with pytest.raises(KeyError):
        exit_status(raising(KeyError()))
