"""The failures that we expect. Each message names the cause, and what to do about it.

Our own mistakes and the user's are `Failure`s, which end a command. Another peer's is a `PeerFault`, which
never does. The commands and the library share most messages, but call the same option `--initial-peers` and
`initial_peers`. So a shared message names it through `option`, and the front end in use decides how it is
spelt.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

ANSWER_SOONER = "if its steps are long, try a smaller --micro-batch-size"  # A script needs other advice.

_spellings: list[Mapping[str, str]] = []  # for all threads, since the network's own make messages too


def option(name: str) -> str:
    """A flag or a spec key, as the user would write it."""
    return next((spelling[name] for spelling in _spellings if name in spelling), name)


@contextmanager
def spelling_options(spelling: Mapping[str, str]) -> Iterator[None]:
    """For a front end that has other names than the commands."""
    _spellings.append(spelling)
    try:
        yield
    finally:
        _spellings.remove(spelling)


class Failure(Exception):
    """Ends the command with a message and no traceback."""

    exit_status = 1


class BadInput(Failure):
    """The user's flags, config or data are at fault."""

    exit_status = 2


class PeerFault(Exception):
    """Another peer broke the protocol. It loses its connection, and we carry on."""
