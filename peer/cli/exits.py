"""Turns the way that a command ended into its exit status, and an expected failure into a message.

SIGINT, SIGTERM and SIGHUP all mean: leave. If that takes long, Ctrl-C again ends the process at once.
"""

import atexit
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import NoReturn

import psutil  # type: ignore[import-untyped, unused-ignore]

from peer.errors import Failure
from peer.report.display import SafeStream, plain

# Until the offer is made, another Ctrl-C is a slip of the finger, or a launcher passing the first one on.
OFFER_SECONDS = 1.0
_OFFER = "Saving. To quit now and lose the round under way, press Ctrl-C again.\n"
_QUIT = "error: quit at once, without saving the round under way. The run can still be resumed\n"
_SHOW_CURSOR = "\x1b[?25h"

# A signal that the parent ignores, as nohup does SIGHUP, stays ignored.
_SIGNALS = [signal.SIGINT, signal.SIGTERM] + [
    s for s in [signal.SIGHUP] if signal.getsignal(s) != signal.SIG_IGN
]


@contextmanager
def _handled_by(handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    before = {number: signal.signal(number, handler) for number in _SIGNALS}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


@contextmanager
def _heard_by(listener: Callable[[int], None]) -> Iterator[None]:
    """On a thread of its own. A handler would wait for the main thread, which may be deep in torch."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)

    def listen() -> None:
        while number := os.read(reading, 1)[0]:
            if number in _SIGNALS:
                listener(number)

    before = signal.set_wakeup_fd(writing)
    thread = threading.Thread(target=listen, name="signals", daemon=True)
    thread.start()
    try:
        with _handled_by(lambda *_: None):
            yield
    finally:
        signal.set_wakeup_fd(before)
        os.write(writing, b"\0")
        thread.join()
        os.close(reading)
        os.close(writing)


@contextmanager
def abrupt_signals() -> Iterator[None]:
    """For while there is nothing to lose: a signal raises KeyboardInterrupt."""
    with _handled_by(signal.default_int_handler):
        yield


@contextmanager
def gentle_signals(*others: threading.Event) -> Iterator[threading.Event]:
    """A signal sets the event and then the others, and the work stops where it is safe to."""
    signalled, offered = threading.Event(), threading.Event()

    def offer() -> None:
        offered.set()
        SafeStream(sys.stderr).write(_OFFER)

    timer = threading.Timer(OFFER_SECONDS, offer)

    def heard(number: int) -> None:
        for event in (signalled, *others):
            event.set()
        # torchrun takes Ctrl-C itself, and passes on only the first.
        if number == signal.SIGINT and "TORCHELASTIC_RUN_ID" not in os.environ:
            if offered.is_set():
                _quit()
            if timer.ident is None:
                timer.start()

    try:
        with _heard_by(heard):
            yield signalled
    finally:
        timer.cancel()


def _quit() -> NoReturn:
    """As safe as a kill, since files are replaced whole."""
    if (terminal := SafeStream(sys.__stdout__)).isatty():  # The progress bar has hidden it.
        terminal.write(_SHOW_CURSOR + "\n")
    SafeStream(sys.__stderr__).write(_QUIT)
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    os._exit(Failure.exit_status)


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
    SafeStream(sys.stderr).write(f"error: {message}\n")
