"""How many chunks a sender runs ahead of the means that come back from one reducer.

Too few leave a distant link idle. Too many overflow a slow link's queue, and each lost packet stalls every
peer that waits for its chunk. The size follows the link's stated speed and its round trip when idle. Both
do worse if measured during the sync: a hiccup would shrink the window, and its own queue would widen it.
"""

# The window holds what the link carries in this time.
ROUND_TRIPS, SPARE_SECONDS = 1.5, 0.05
USUAL_ROUND_TRIP_SECONDS = 0.03
SMALLEST = 2
MOST_BUFFERED_CHUNKS = 1024  # by one reducer, over all senders


def limit(senders: int) -> int:
    """A reducer refuses a sender that is further ahead."""
    return MOST_BUFFERED_CHUNKS // max(senders, 4)


def window(chunks_a_second: float, round_trip: float | None, senders: int) -> int:
    """`chunks_a_second` is this reducer's share of what our link carries."""
    seconds = ROUND_TRIPS * (round_trip or USUAL_ROUND_TRIP_SECONDS) + SPARE_SECONDS
    return min(max(round(chunks_a_second * seconds), SMALLEST), limit(senders))
