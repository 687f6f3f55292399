"""How a command ends: its exit status, its error message, and what signals do to it.

Every command runs inside `exit_status`, on the main thread. The status is 0 for success, 2 for a mistake in
the user's input, and 1 for any other expected failure. SIGINT, SIGTERM and SIGHUP all ask the command to
leave. At first they raise KeyboardInterrupt, since there is nothing to lose. Inside `gentle_signals` they
only set an event, so that training can stop between steps and save. If that takes long, a second Ctrl-C ends
the process at once.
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

# This long after a Ctrl-C, we offer to quit at once. A second one that comes sooner is ignored, as it is
# likely an accident, or a launcher passing the first one on.
OFFER_SECONDS = 1.0
_OFFER = "Saving. To quit now and lose the round under way, press Ctrl-C again.\n"
_QUIT = "error: quit at once, without saving the round under way. The run can still be resumed\n"
_SHOW_CURSOR = "\x1b[?25h"

# A signal that the parent ignores, as nohup does SIGHUP, stays ignored.
_SIGNALS = [signal.SIGINT, signal.SIGTERM] + [
    s for s in [signal.SIGHUP] if signal.getsignal(s) != signal.SIG_IGN
]


def exit_status(command: Callable[[], None]) -> int:
    """Runs the command, and reports an expected failure. Any other is a bug, and keeps its traceback."""
    atexit.register(gc.freeze)  # Collecting torch's heap at the very end takes over a second, to no purpose.
    try:
        with _handled_by(signal.default_int_handler):
            command()
    except KeyboardInterrupt:
        pass
    except Failure as failure:
        _print_error(plain(str(failure), keep_newlines=True))
        return failure.exit_status
    except MemoryError:
        _print_error("this machine ran out of memory. Use a larger one, or a run with a smaller model")
        return Failure.exit_status
    except OSError as error:
        cause = error.strerror or str(error) or type(error).__name__
        _print_error(plain(cause if error.filename is None else f"{error.filename}: {cause}"))
        return Failure.exit_status
    return 0


def _print_error(message: str) -> None:
    SafeStream(sys.stderr).write(f"error: {message}\n")


@contextmanager
def must_finish(what: str) -> Iterator[None]:
    """Makes an interruption a failure, for work whose result a calling script may go on to use."""
    try:
        yield
    except KeyboardInterrupt:
        raise Failure(f"{what} was interrupted. Run the command again") from None


@contextmanager
def gentle_signals(*others: threading.Event) -> Iterator[threading.Event]:
    """Inside, a signal sets the yielded event and then the others, so the work can stop where it is safe to.

    Enter this on the main thread. The events are set from another one.
    """
    signalled, offered = threading.Event(), threading.Event()

    def offer() -> None:
        offered.set()
        SafeStream(sys.stderr).write(_OFFER)

    timer = threading.Timer(OFFER_SECONDS, offer)

    def on_signal(number: int) -> None:
        for event in (signalled, *others):
            event.set()
        # torchrun takes Ctrl-C itself, and passes on only the first.
        if number == signal.SIGINT and "TORCHELASTIC_RUN_ID" not in os.environ:
            if offered.is_set():
                _quit()
            if timer.ident is None:
                timer.start()

    try:
        with _signal_thread(on_signal):
            yield signalled
    finally:
        timer.cancel()


@contextmanager
def _handled_by(handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    before = {number: signal.signal(number, handler) for number in _SIGNALS}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


@contextmanager
def _signal_thread(listener: Callable[[int], None]) -> Iterator[None]:
    """Calls the listener with each signal's number, on a thread of its own.

    An ordinary handler would have to wait for the main thread, which may be deep in a call to torch.
    """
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


def _quit() -> NoReturn:
    """Ends this process and its children now. That damages no file, since files are replaced whole."""
    if (terminal := SafeStream(sys.__stdout__)).isatty():  # The progress bar has hidden the cursor.
        terminal.write(_SHOW_CURSOR + "\n")
    SafeStream(sys.__stderr__).write(_QUIT)
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    os._exit(Failure.exit_status)
