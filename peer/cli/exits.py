"""Turns the way that a command ended into its exit status, and an expected failure into a message."""

import atexit
import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from peer.cli.signals import abrupt_signals
from peer.errors import Failure
from peer.report.output import Output
from peer.report.text import plain


def exit_status(command: Callable[[], None]) -> int:
    """Any other exception is a bug of ours, and keeps its traceback."""
    atexit.register(gc.freeze)  # Collecting torch's heap at the very end takes over a second, to no purpose.
    try:
        with abrupt_signals():
            command()
    except KeyboardInterrupt:
        pass
    except Failure as failure:
        _complain(plain(str(failure), keep_newlines=True))
        return failure.exit_status
    except OSError as error:
        cause = error.strerror or str(error) or type(error).__name__
        _complain(plain(cause if error.filename is None else f"{error.filename}: {cause}"))
        return Failure.exit_status
    return 0


@contextmanager
def must_finish(what: str) -> Iterator[None]:
    """For work that a script may rely on next, where leaving early is no success."""
    try:
        yield
    except KeyboardInterrupt:
        raise Failure(f"{what} was interrupted. Run the command again") from None


def _complain(message: str) -> None:
    Output(sys.stderr).write(f"error: {message}\n")
