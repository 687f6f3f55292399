"""Lets a script save its round when it gets SIGTERM or SIGHUP, which by default end Python at once.

While a script is in a run, such a signal raises `Terminated` on the main thread, as Ctrl-C raises
KeyboardInterrupt. Once the peer has left, the signal is sent again with its default action, so that a shell
or a job scheduler sees the process end as it always would. A signal that the script handles or ignores is
left alone, and so are all signals if the script enters the run on another thread.
"""

import os
import signal
import threading
from types import FrameType
from typing import NoReturn, Self

_SIGNALS = signal.SIGTERM, signal.SIGHUP


class Terminated(SystemExit, KeyboardInterrupt):
    """It is handled as Ctrl-C is, but prints no traceback where nothing catches it."""


class TerminationHandler:
    def __init__(self) -> None:
        self._process: int | None = None  # that is inside the block
        self._received: int | None = None
        self._deferred = False

    def __enter__(self) -> Self:
        self._process = os.getpid()
        for number in _SIGNALS if _on_main_thread() else ():
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        self._process = None
        if _on_main_thread():
            for number in _SIGNALS:
                if signal.getsignal(number) == self._handle:
                    signal.signal(number, signal.SIG_DFL)
            if self._received:
                _end_by(self._received)

    def defer(self) -> None:
        """The peer begins to save, which no signal must interrupt."""
        self._deferred = True

    def error(self) -> Terminated | None:
        return Terminated(128 + self._received) if self._received else None

    def _handle(self, number: int, _: FrameType | None) -> None:
        if os.getpid() != self._process:  # Forked workers inherit handlers, and have nothing to save.
            _end_by(number)
        if self._received is None:
            self._received = number
            # The signal may kill a data loader's workers too, and torch would raise that amid our saving.
            if callable(signal.getsignal(signal.SIGCHLD)):
                signal.signal(signal.SIGCHLD, lambda *_: None)
            if not self._deferred:
                raise Terminated(128 + number)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _end_by(number: int) -> NoReturn:
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    raise Terminated(128 + number)  # The first process of a container is immune to the default action.
