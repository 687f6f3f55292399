"""Checks volunteers' uploads at a core peer of a public run.

`SpotChecker` asks the main thread for one gradient at each head (runtime/gradients.py), and compares uploads
with it (outer/spot_check.py). What follows from an outcome is for the state machine to say. It runs on the
network thread, but for the arithmetic.
"""

import asyncio
import statistics
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from peer.outer.codecs import Floats
from peer.outer.encoding import Encoding
from peer.outer.spot_check import Reference, outcome_of
from peer.protocol.commit import MAX_LATE_ROUNDS
from peer.protocol.messages import UpdateInfo
from peer.protocol.standings import Outcome

KEPT_COSINES = 32
CHECKS_AT_ONCE = 2


@dataclass(frozen=True)
class GradientWanted:
    """The answer is for whichever head we have by then, or None if we have none."""

    done: Future[Reference | None]


class SpotChecker:
    def __init__(self, emit: Callable[[GradientWanted], None]) -> None:
        self._emit = emit
        self._references: dict[str, Future[Reference | None]] = {}  # by commit, the newest last
        self._cosines: deque[float] = deque(maxlen=KEPT_COSINES)  # of trusted peers' updates on our text
        self._turns = asyncio.Semaphore(CHECKS_AT_ONCE)

    def prepare(self, commit: str) -> None:
        """Uploads that were trained from this commit may come."""
        if commit not in self._references:
            self._references = dict(list(self._references.items())[-MAX_LATE_ROUNDS:])
            self._references[commit] = future = Future[Reference | None]()
            future.set_running_or_notify_cancel()  # so that no waiter can cancel it for the others
            self._emit(GradientWanted(future))

    async def check(
        self, update: UpdateInfo, encoding: Encoding, decode: Callable[[int], Floats], *, trusted: bool
    ) -> Outcome:
        """The update must be finite. An invited peer's is checked too, to learn what is typical."""
        future = self._references.get(update.commit)
        reference = await asyncio.wrap_future(future) if future else None
        if reference is None or reference.commit != update.commit:
            return "unchecked"
        async with self._turns:
            evidence = await asyncio.to_thread(reference.examine, encoding, decode)
        same_text = update.contribution.corpus == reference.corpus
        typical = statistics.median(self._cosines) if self._cosines else None
        outcome = outcome_of(evidence, typical, same_text=same_text)
        if trusted and same_text and outcome == "passed":
            self._cosines.append(evidence.cosine)
        return outcome
