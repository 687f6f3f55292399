"""Tells a download that will never catch up from one that only has far to go."""

WINDOW_ROUNDS = 8


class TooSlow(Exception):
    def __init__(self, mbps: float, needed_mbps: float) -> None:
        self.mbps, self.needed_mbps = mbps, needed_mbps


class Pace:
    """Each round adds one encoded gradient to what we lack. We gain only by downloading faster than that."""

    def __init__(self, round_bytes: int, min_seconds: float) -> None:
        self._round_bytes, self._min_seconds = round_bytes, min_seconds
        self.reset()

    def reset(self) -> None:
        self._start: tuple[float, int] | None = None
        self._bytes = 0

    def received(self, size: int, now: float, run_round: int) -> None:
        if self._start is None:
            self._start = now, run_round
            return
        self._bytes += size
        seconds, rounds = now - self._start[0], run_round - self._start[1]
        if rounds < WINDOW_ROUNDS or seconds < self._min_seconds:
            return
        have, need = (8e-6 * total / seconds for total in (self._bytes, rounds * self._round_bytes))
        if have <= need:
            raise TooSlow(have, need)
        self.reset()
