"""`--when-idle`: leaves the run while other programs need the machine, and joins it again afterwards.

`peer.run` uses an `IdleMonitor`. Before joining, it blocks the main thread until the machine is idle. During
training, a thread of its own watches, and asks the peer to leave. Both take a reading from `SystemLoad` every
second, and let `IdlePolicy` decide. Other peers do not count as load: running one for each GPU is a fair way
to lend a machine, and they would otherwise keep driving each other out.
"""

import itertools
import math
import os
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil  # type: ignore[import-untyped, unused-ignore]
import torch

from peer.config.machine import MachineSettings
from peer.model.device import choose_device

# Other programs need the machine if they use more than any of this.
BUSY_CORES = 0.5
BUSY_SHARE = 0.05  # of all cores, if that is more: a large machine's daemons take half a core
BUSY_GPU_PERCENT = 10  # A desktop at rest takes a few.
GPU_SECONDS = 5.0  # the timeout for nvidia-smi, which samples for one second

READING_SECONDS = 1.0
# The machine is busy if this many of the last readings are, so opening a window is no reason to leave.
READINGS, BUSY_READINGS = 4, 3
IDLE_SECONDS, MAX_IDLE_SECONDS = 15.0, 480.0  # how long it must have been idle before we return
SHORT_STAY_SECONDS = 120.0


class SystemLoad:
    """Measures what other programs use of the processor and of our GPU. One thread at a time may ask."""

    def __init__(self, gpu: str | None, warn: Callable[[str], None]) -> None:
        """`gpu` is the name that nvidia-smi has for our GPU, or None if we train on none."""
        self._gpu, self._warn = gpu, warn
        self._limit = max(BUSY_CORES, BUSY_SHARE * (os.cpu_count() or 1))
        self._is_peer: dict[psutil.Process, bool] = {}
        self._peer_seconds: dict[psutil.Process, float] = {}
        self._at, self._busy_seconds = time.monotonic(), 0.0
        self.other_cores()

    def need(self) -> str | None:
        """What other programs have used since the last call, if it is enough to make way for."""
        if (cores := self.other_cores()) > self._limit:
            return f"{cores:.1f} processor cores"
        if self._gpu and (percent := self._other_gpu_percent(self._gpu)) > BUSY_GPU_PERCENT:
            return f"{percent}% of the GPU"
        return None

    def other_cores(self) -> float:
        """The cores that other programs have kept busy since the last call.

        We subtract the peers from the whole machine, since a build's compilers end too soon to be listed.
        """
        peers = self._read_peers()
        now, times = time.monotonic(), psutil.cpu_times()
        busy = times.user + times.nice + times.system
        ours = sum(seconds - self._peer_seconds.get(process, 0) for process, seconds in peers.items())
        cores: float = (busy - self._busy_seconds - ours) / max(now - self._at, 1e-3)
        self._at, self._busy_seconds, self._peer_seconds = now, busy, peers
        return max(cores, 0.0)

    def _read_peers(self) -> dict[psutil.Process, float]:
        """The processor time of each peer's processes. It also notes which processes are not a peer's."""
        known, self._is_peer, seconds = self._is_peer, {}, {}
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                self._is_peer[process] = known[process] if process in known else _belongs_to_a_peer(process)
                if self._is_peer[process]:
                    seconds[process] = sum(process.cpu_times()[:4])  # with its children that have ended
        return seconds

    def _other_gpu_percent(self, gpu: str) -> int:
        command = ["nvidia-smi", "pmon", "--id", gpu, "--count", "1", "--select", "u"]
        try:
            done = subprocess.run(command, capture_output=True, check=True, timeout=GPU_SECONDS)
        except subprocess.TimeoutExpired:
            return 0
        except (OSError, subprocess.CalledProcessError):
            self._gpu = None
            self._warn("`nvidia-smi pmon` does not work here, so --when-idle watches only the processor")
            return 0
        # In a container, nvidia-smi may give the host's process ids, and any of those could be ours. So we
        # count only the processes that we know to be somebody else's.
        others = {str(process.pid) for process, is_peer in self._is_peer.items() if not is_peer}
        rows = [line.split() for line in os.fsdecode(done.stdout).splitlines()]
        return sum(int(row[3]) for row in rows if len(row) > 3 and row[1] in others and row[3].isdigit())


def _belongs_to_a_peer(process: psutil.Process) -> bool:
    return any(each.pid == os.getpid() or _runs_a_peer(each) for each in [process, *process.parents()])


def _runs_a_peer(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        words = [os.path.basename(word) for word in process.cmdline()]
        return not {("-m", "peer.run"), ("diloco-peer", "run")}.isdisjoint(itertools.pairwise(words))
    return False


class IdlePolicy:
    """Decides when to leave and when to come back, from readings and their times. It has no clock.

    Joining costs a download, so each short stay doubles the idle time that the next return needs.
    """

    def __init__(self) -> None:
        self.idle_seconds = IDLE_SECONDS
        self._needs: deque[str | None] = deque(maxlen=READINGS)
        self._busy_at = self._returned_at = -math.inf

    def must_leave(self, need: str | None, now: float) -> bool:
        if not self._is_busy(need, now):
            return False
        short = now - self._returned_at < SHORT_STAY_SECONDS
        self.idle_seconds = min(2 * self.idle_seconds, MAX_IDLE_SECONDS) if short else IDLE_SECONDS
        return True

    def may_join(self, need: str | None, now: float) -> bool:
        if self._is_busy(need, now) or need or now - self._busy_at < self.idle_seconds:
            return False
        if self._busy_at > -math.inf:  # The first start is no return.
            self._returned_at = now
        self._needs.clear()
        return True

    def _is_busy(self, need: str | None, now: float) -> bool:
        self._needs.append(need)
        busy = need is not None and sum(map(bool, self._needs)) >= BUSY_READINGS
        if busy:
            self._busy_at = now
        return busy


class IdleMonitor:
    """`peer.run` alternates between `wait_until_idle` and training inside `watching`."""

    def __init__(self, settings: MachineSettings, say: Callable[[str], None]) -> None:
        device = choose_device(settings.device)
        gpu = f"GPU-{torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else None
        self._load, self._policy = SystemLoad(gpu, lambda text: say(f"note: {text}")), IdlePolicy()
        self._say = say
        self._paused = False

    def wait_until_idle(self) -> None:
        if self._paused:
            self._say(f"Paused until the machine has been idle for {self._policy.idle_seconds:g} s.")
        while True:
            time.sleep(READING_SECONDS)
            need = self._load.need()
            if self._policy.may_join(need, time.monotonic()):
                break
            if need and not self._paused:
                self._paused = True
                self._say(f"Waiting until the machine is idle: other programs use {need}.")
        if self._paused:
            self._say("The machine is idle. Joining the run.")
        self._paused = False

    @contextmanager
    def watching(self, leave: Callable[[str], None]) -> Iterator[None]:
        """Inside, if the machine gets busy, another thread calls `leave` with the reason, at most once."""
        done = threading.Event()

        def guard() -> None:
            while not done.wait(READING_SECONDS):
                need = self._load.need()
                if self._policy.must_leave(need, time.monotonic()):
                    self._paused = True
                    return leave(f"other programs use {need}")

        thread = threading.Thread(target=guard, name="when-idle", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
