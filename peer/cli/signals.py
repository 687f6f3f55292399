"""SIGINT, SIGTERM and SIGHUP all mean: leave."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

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
def abrupt_signals() -> Iterator[None]:
    """For while there is nothing to lose: a signal raises KeyboardInterrupt."""
    with _handled_by(signal.default_int_handler):
        yield


@contextmanager
def gentle_signals(*others: threading.Event) -> Iterator[threading.Event]:
    """A signal sets the event and then the others, and the work stops where it is safe to."""
    signalled = threading.Event()

    def set_all() -> None:
        for event in (signalled, *others):
            event.set()

    # On another thread, because the interrupted code may hold an event's lock.
    with _handled_by(lambda *_: threading.Thread(target=set_all).start()):
        yield signalled
