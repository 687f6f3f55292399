"""Waits out outages: tries again with backoff, says why, and can be called off at any moment."""

import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from math import inf
from typing import TypeVar

from peer.errors import Failure

FIRST_PAUSE_SECONDS = 0.5
MAX_PAUSE_SECONDS = 10.0
MAX_RETRY_AFTER_SECONDS = 300.0  # the window of the Hub's rate limits
SLOW_SECONDS = 10.0

T = TypeVar("T")


class Outage(Exception):
    """A failure that may pass."""

    def __init__(self, reason: str, retry_after: float = 0.0) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class CalledOff(Exception):
    """Nobody wants the result any more."""


@dataclass
class Patience:
    on_wait: Callable[[str], None]
    seconds: float = inf  # for one call, over all its tries
    called_off: threading.Event = field(default_factory=threading.Event)

    def persist(self, call: Callable[[], T], seconds_a_try: float = inf) -> T:
        """The result of the first try that raises no Outage."""
        deadline, pause = time.monotonic() + self.seconds, FIRST_PAUSE_SECONDS
        while True:
            try:
                return self._try(call, min(seconds_a_try, deadline - time.monotonic()))
            except Outage as outage:
                # The spread keeps a swarm from coming back all at once.
                asked = min(outage.retry_after, MAX_RETRY_AFTER_SECONDS)
                rest = asked + pause * random.uniform(0.5, 1)
                if asked:  # A server that says when to come back is worth waiting for.
                    deadline += rest
                if time.monotonic() + rest >= deadline:
                    raise Failure(
                        f"Can't fetch the data: {outage}. Check the connection, or try again later."
                    ) from outage
                self.on_wait(f"waiting: for data ({outage})")
            self.called_off.wait(rest)
            pause = min(2 * pause, MAX_PAUSE_SECONDS)

    def check(self) -> None:
        if self.called_off.is_set():
            raise CalledOff

    def _try(self, call: Callable[[], T], seconds: float) -> T:
        """Nothing interrupts a socket or a name lookup, so they get a thread that we can walk away from."""
        self.check()
        result: Future[T] = Future()

        def run() -> None:
            try:
                result.set_result(call())
            except Exception as error:
                result.set_exception(error)

        threading.Thread(target=run, name="data-request", daemon=True).start()
        began, told = time.monotonic(), False
        while not wait([result], 0.05).done:
            self.check()
            waited = time.monotonic() - began
            if waited > seconds:
                raise Outage("the server does not answer")
            if waited > SLOW_SECONDS and not told:
                told = True
                self.on_wait("waiting: for data (the server is slow)")
        return result.result()
