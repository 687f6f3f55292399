"""How far a sender runs ahead of the means that come back from one reducer.

Too little leaves a distant link idle. Too much overflows a slow link's queue, and each lost packet stalls
every peer that waits for its chunk. The size follows the link's stated speed and the quickest answer so far.
A measured speed does worse, since every hiccup would shrink the window.
"""

from collections import deque

# The window holds what the link carries in this time.
ROUND_TRIPS, SPARE_SECONDS = 1.5, 0.03
FIRST_ROUND_TRIP_SECONDS = 0.03
SMALLEST = 2
MOST_BUFFERED_CHUNKS = 1024  # by one reducer, over all senders


def limit(senders: int) -> int:
    """A reducer refuses a sender that is further ahead."""
    return MOST_BUFFERED_CHUNKS // max(senders, 4)


class Window:
    def __init__(self, chunks_a_second: float, senders: int) -> None:
        """`chunks_a_second` is this reducer's share of what our link carries."""
        self._rate, self._limit = chunks_a_second, limit(senders)
        self._sent_at: deque[float] = deque()
        self._round_trip: float | None = None

    @property
    def is_open(self) -> bool:
        seconds = ROUND_TRIPS * (self._round_trip or FIRST_ROUND_TRIP_SECONDS) + SPARE_SECONDS
        return len(self._sent_at) < min(max(round(self._rate * seconds), SMALLEST), self._limit)

    def sent(self, now: float) -> None:
        self._sent_at.append(now)

    def answered(self, now: float) -> None:
        if self._sent_at:  # A watcher sends nothing.
            took = now - self._sent_at.popleft()
            self._round_trip = min(took, self._round_trip or took)
