"""A queue that the main thread can read whatever signal arrives.

Neither of Python's will do. SimpleQueue's timed get waits for ever if a signal carries it past its
deadline, and Queue stays locked if a script's Ctrl-C is raised just as it takes its lock.
"""

import threading
from collections import deque
from contextlib import suppress

from peer.swarm.cues import Cue


class Mailbox:
    """Any thread may put, and one takes."""

    def __init__(self) -> None:
        self._cues: deque[Cue] = deque()
        self._bell = threading.Lock()  # rung by releasing it, so putting never waits

    def put(self, cue: Cue) -> None:
        self._cues.append(cue)
        with suppress(RuntimeError):  # It has rung already.
            self._bell.release()

    def empty(self) -> bool:
        return not self._cues

    def take(self, patience: float = 0.0) -> Cue | None:
        while not self._cues:
            if not self._bell.acquire(timeout=patience):
                return None
        return self._cues.popleft()
