"""Measures what other programs want of this machine's processor and of our GPU.

Other peers do not count. One for each GPU is a fair way to lend a machine, and they would chase each other.
"""

import itertools
import os
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress

import psutil  # type: ignore[import-untyped, unused-ignore]

BUSY_CORES = 0.5
BUSY_SHARE = 0.05  # of all cores, if that is more: a large machine's daemons take half a core
BUSY_GPU_PERCENT = 10  # A desktop at rest takes a few.
GPU_SECONDS = 5.0  # nvidia-smi takes one to sample


class Load:
    def __init__(self, gpu: str | None, warn: Callable[[str], None]) -> None:
        """`gpu` is as nvidia-smi names it."""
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
        """The whole machine less the peers, since a build's compilers are too short-lived to be listed."""
        peers = self._read_peers()
        now, times = time.monotonic(), psutil.cpu_times()
        busy = times.user + times.nice + times.system
        ours = sum(seconds - self._peer_seconds.get(process, 0) for process, seconds in peers.items())
        cores: float = (busy - self._busy_seconds - ours) / max(now - self._at, 1e-3)
        self._at, self._busy_seconds, self._peer_seconds = now, busy, peers
        return max(cores, 0.0)

    def _read_peers(self) -> dict[psutil.Process, float]:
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
        # In a container, it may give the host's process ids. Ours could then be any of them.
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
