"""Keeps a peer within its volunteer's `--max-mbps`, `--max-gb-per-month` and `--hours`.

dht/limits.py paces and counts the bytes. `UsageCaps` keeps the month's count in the peer's folder, and
decides when the peer pauses. A pause is as with `--when-idle`: the peer saves its round, leaves the run and
frees its memory, and later joins again. `peer.run` waits on the main thread. While the peer takes part,
another thread watches.
"""

import json
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from typing import NamedTuple

from dht.limits import LIMITS
from peer.config.machine import MachineSettings, minutes_of
from peer.storage.folder import PeerFolder

COUNT_FILE = "traffic.json"
LOOK_SECONDS = 0.5
SAVE_SECONDS = 5.0  # So much may go uncounted if the peer is killed.
SAVE_SHARE = 0.005  # of the cap, after which the count is saved sooner
# Past this part of the cap, the peer pauses as soon as it is in no sync, where leaving would cost a retry.
NEARLY_SPENT = 0.98


class Pause(NamedTuple):
    reason: str
    until: datetime

    def __str__(self) -> str:
        return f"{self.reason}. It pauses until {self.until:%H:%M on %d %b %Y}"


def next_month(now: datetime) -> datetime:
    return datetime(now.year + now.month // 12, now.month % 12 + 1, 1)


def next_start(hours: str, now: datetime) -> datetime | None:
    """When these hours next begin, or None if they have."""
    start, stop = minutes_of(hours) or (0, 0)
    since = (now.hour * 60 + now.minute - start) % 1440
    if since < (stop - start) % 1440:
        return None
    return now.replace(second=0, microsecond=0) + timedelta(minutes=1440 - since)


def limit_rate(settings: MachineSettings) -> None:
    LIMITS.mbps = settings.max_mbps or math.inf


class UsageCaps:
    """Its methods may be called from any thread."""

    def __init__(
        self, settings: MachineSettings, folder: PeerFolder, now: Callable[[], datetime] = datetime.now
    ) -> None:
        """What this process has moved so far is added to the folder's count."""
        self._hours, self._gigabytes, self._folder, self._now = (
            settings.hours,
            settings.max_gb_per_month,
            folder,
            now,
        )
        self._month, self._lock = f"{now():%Y-%m}", threading.RLock()
        if self._gigabytes:
            LIMITS.max_bytes = 1e9 * self._gigabytes
            with suppress(OSError, ValueError, LookupError, TypeError, OverflowError):
                saved = json.loads((folder.path / COUNT_FILE).read_bytes())
                LIMITS.used_bytes += max(int(saved["bytes"]), 0) * (saved["month"] >= self._month)
        self._saved = -math.inf, -math.inf  # when, and what count

    def pause(self, *, syncing: bool = False) -> Pause | None:
        """Why the peer may not take part just now."""
        now = self._now()
        with self._lock:
            if (month := f"{now:%Y-%m}") > self._month:
                self._month, LIMITS.used_bytes = month, 0
        if LIMITS.used_bytes >= LIMITS.max_bytes * (1 if syncing else NEARLY_SPENT):
            until = next_month(now)
            until = (self._hours and next_start(self._hours, until)) or until
            return Pause(
                f"this peer has used its {self._gigabytes:g} GB for the month (--max-gb-per-month)", until
            )
        if self._hours and (start := next_start(self._hours, now)):
            return Pause(f"it is outside this peer's hours (--hours {self._hours})", start)
        return None

    def wait(self, say: Callable[[str], None]) -> None:
        """Blocks for as long as the peer must pause. It looks at the clock, since a laptop may sleep."""
        told = None
        while pause := self.pause():
            if pause != told:
                say(f"Not taking part, because {(told := pause)}.")
            time.sleep(LOOK_SECONDS)
        if told:
            say("The pause is over. Joining the run.")

    def save(self) -> None:
        if self._gigabytes:
            with self._lock, suppress(OSError):  # The replica reports a full disk.
                self._saved = time.monotonic(), LIMITS.used_bytes
                self._folder.write(
                    COUNT_FILE, json.dumps({"month": self._month, "bytes": int(self._saved[1])})
                )

    @contextmanager
    def watching(self, leave: Callable[[str], None], is_syncing: Callable[[], bool]) -> Iterator[None]:
        """Inside, another thread keeps the count saved, and calls `leave` once if a pause begins."""
        done, wake = threading.Event(), threading.Event()

        def guard() -> None:
            has_left = False
            while not done.is_set():
                if not has_left and (pause := self.pause(syncing=is_syncing())):
                    has_left = True
                    leave(str(pause))
                seconds, size = time.monotonic() - self._saved[0], abs(LIMITS.used_bytes - self._saved[1])
                if seconds > SAVE_SECONDS or size > SAVE_SHARE * LIMITS.max_bytes:
                    self.save()
                wake.wait(LOOK_SECONDS)
                wake.clear()

        LIMITS.on_spent = wake.set
        thread = threading.Thread(target=guard, name="caps", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            wake.set()
            thread.join()
            self.save()
