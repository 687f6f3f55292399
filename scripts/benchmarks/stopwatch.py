"""Starts several processes together, and times the slowest. It uses no network link."""

import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

WARM_UPS, LAPS = 1, 5


class Runner:
    """Calls `wait` before each lap and after it, so that nobody's next job slows another's lap."""

    def __init__(self, path: Path) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(str(path))

    def wait(self) -> None:
        with suppress(ConnectionError):  # We were dismissed, and run freely.
            self._socket.sendall(b".")
            self._socket.recv(1)


class Stopwatch:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._server = socket.create_server(str(path), family=socket.AF_UNIX)
        self._server.settimeout(1)
        self._runners: list[socket.socket] = []

    def admit(self, runners: int, check: Callable[[], None]) -> None:
        """`check` raises if a runner has failed."""
        while len(self._runners) < runners:
            check()
            with suppress(TimeoutError):
                self._runners.append(self._server.accept()[0])

    def laps(self, before_each: Callable[[int], None], count: int = WARM_UPS + LAPS) -> list[float]:
        """The warm-ups too. Leaves the runners waiting after the last lap."""
        seconds = []
        for lap in range(count):
            if lap:
                self._release()
            self._gather()
            before_each(lap)
            began = time.monotonic()
            self._release()
            self._gather()
            seconds.append(round(time.monotonic() - began, 4))
        return seconds

    def dismiss(self) -> None:
        for runner in self._runners:
            runner.close()

    def _gather(self) -> None:
        if not all(runner.recv(1) for runner in self._runners):
            raise RuntimeError("a process ended in the middle of the benchmark")

    def _release(self) -> None:
        for runner in self._runners:
            runner.sendall(b".")
