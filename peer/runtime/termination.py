"""Lets a script that is in a run save its round when a signal ends it. `DiLoCo` (api.py) uses this.

SIGTERM and SIGHUP by default end Python at once, which would lose the round. So while a script is in a run,
such a signal raises `Terminated` on the main thread, as Ctrl-C raises KeyboardInterrupt. Once the peer has
left, the signal is sent again with its default action, so that a shell or a job scheduler sees the process
end as it always would. A signal that the script handles or ignores is left alone, and so are all signals if
the script enters the run on another thread.

Under torchrun, the ranks need each other to save. So there the signal, and Ctrl-C too, is only noted, and all
ranks raise `Terminated` together in their next `step`.
"""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn, Self


class Terminated(SystemExit, KeyboardInterrupt):
    """It is handled as Ctrl-C is, but prints no traceback where nothing catches it."""


class TerminationHandler:
    def __init__(self, *, with_ctrl_c: bool = False) -> None:
        self._usual: dict[int, Any] = dict.fromkeys([signal.SIGTERM, signal.SIGHUP], signal.SIG_DFL)
        self._usual |= {signal.SIGINT: signal.default_int_handler} if with_ctrl_c else {}
        self._process: int | None = None  # that is inside the block
        self.received: int | None = None
        self._instead: Callable[[], object] | None = None

    def __enter__(self) -> Self:
        self._process = os.getpid()
        for number, usual in self._usual.items() if _on_main_thread() else ():
            if signal.getsignal(number) == usual:
                signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        self._process = None
        if _on_main_thread():
            for number, usual in self._usual.items():
                if signal.getsignal(number) == self._handle:
                    signal.signal(number, usual)
            if self.received and self.received != signal.SIGINT:
                _end_by(self.received)

    def defer(self, instead: Callable[[], object] = bool) -> None:
        """From now on a signal interrupts nothing, such as a save. It is noted, and `instead` is called."""
        self._instead = instead

    def error(self) -> Terminated | None:
        return Terminated(128 + self.received) if self.received else None

    def _handle(self, number: int, _: FrameType | None) -> None:
        if os.getpid() != self._process:  # Forked workers inherit handlers, and have nothing to save.
            _end_by(number)
        if self.received is None:
            self.received = number
            # The signal may kill a data loader's workers too, and torch would raise that amid our saving.
            if callable(signal.getsignal(signal.SIGCHLD)):
                signal.signal(signal.SIGCHLD, lambda *_: None)
            if self._instead is None:
                raise Terminated(128 + number)
            self._instead()


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _end_by(number: int) -> NoReturn:
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    raise Terminated(128 + number)  # The first process of a container is immune to the default action.
