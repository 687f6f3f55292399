"""Starts several processes together, and times the slowest.

The benchmark holds a `Stopwatch`, and each timed process a `StopwatchClient`. They talk over a Unix socket,
so the shaped links carry none of it.
"""

import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

WARM_UPS, LAPS = 1, 5


class StopwatchClient:
    """Calls `wait` before each lap and after it, so that nobody's next job slows another's lap."""

    def __init__(self, path: Path) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(str(path))

    def wait(self) -> None:
        with suppress(ConnectionError):  # The stopwatch has disconnected, and we run freely.
            self._socket.sendall(b".")
            self._socket.recv(1)


class Stopwatch:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._server = socket.create_server(str(path), family=socket.AF_UNIX)
        self._server.settimeout(1)
        self._clients: list[socket.socket] = []

    def accept(self, clients: int, check: Callable[[], None]) -> None:
        """`check` raises if a client has failed."""
        while len(self._clients) < clients:
            check()
            with suppress(TimeoutError):
                self._clients.append(self._server.accept()[0])

    def laps(self, before_each: Callable[[int], None], count: int = WARM_UPS + LAPS) -> list[float]:
        """The warm-ups too. Leaves the clients waiting after the last lap."""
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

    def disconnect(self) -> None:
        for client in self._clients:
            client.close()

    def _gather(self) -> None:
        if not all(client.recv(1) for client in self._clients):
            raise RuntimeError("a process ended in the middle of the benchmark")

    def _release(self) -> None:
        for client in self._clients:
            client.sendall(b".")
