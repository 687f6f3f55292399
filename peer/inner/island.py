"""An island: the ranks that torchrun starts, which together are one peer. This is how they communicate.

Rank 0 is the peer, and decides everything. Before any work that needs the other ranks, its training thread
sends them a command, and they make the same call (island_loop.py). So all ranks enter the same collectives in
the same order, and this must stay true, or they wait for each other for ever.

Weights and gradients go through NCCL, or gloo on CPUs. Two more gloo groups never wait for a device. The
control group carries the commands. On the liveness group, threads of each rank wait to learn that a rank has
died or must stop, which a collective would not tell them. When one rank ends, all of them do.
"""

import json
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from peer.errors import Failure
from peer.inner.sharding import is_sharded

NOTICE_SECONDS = 2.0  # A collective may fail a moment before the liveness group does.
STUCK_SECONDS = 10.0  # NCCL waits for a dead rank in silence, and other peers would wait for us.
_HEADER_BYTES = 512  # of a command's name and arguments, as JSON
FOR_EVER = timedelta(days=3650)  # Rank 0 may wait days for other peers.


class Island:
    """One rank's connections to the others. Creating it waits until all ranks have done so."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        if device.type == "cuda":
            torch.cuda.set_device(device)
        try:
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            self._control, self._liveness = (dist.new_group(timeout=FOR_EVER, backend="gloo") for _ in "12")
        except (RuntimeError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0][:300]
            raise Failure(f"the island's ranks could not meet ({cause}). Check torchrun's flags") from None
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._lost = threading.Event()  # A rank has died.
        self._loss_handled = threading.Event()  # The training thread has got out of its collectives.
        self._stopping = threading.Lock()  # taken by whichever thread first stops the ranks, and kept
        self._lost_message = ""
        self._in_step = True  # whether all ranks have finished the same commands
        self._leaving = threading.Event()

    # On every rank

    @contextmanager
    def command(self, name: str, *args: object, array: NDArray[Any] | None = None) -> Iterator[None]:
        """Rank 0 has the others call `name`, which brings them inside this block too.

        `args` must be short JSON values, and `array` must hold integers. If a rank dies, this raises Failure.
        After any error inside, the ranks are out of step, and no further command is possible.
        """
        self.require_healthy()
        try:
            if self.rank == 0:
                self._send_command(name, args, array)
            yield
        except BaseException as error:
            self._in_step = False
            if isinstance(error, RuntimeError) and self._lost.wait(NOTICE_SECONDS):
                raise Failure(self._lost_message) from None
            raise

    def broadcast(self, value: float) -> float:
        """Rank 0's value, on every rank."""
        tensor = torch.tensor(value, dtype=torch.float64)
        dist.broadcast(tensor, 0, self._control)
        return tensor.item()

    def mean(self, value: torch.Tensor) -> torch.Tensor:
        """The mean of the ranks' values, on every rank."""
        value = value.to(self.device) / self.size
        dist.all_reduce(value)
        return value

    def distribute(self, whole: torch.Tensor | None, like: torch.Tensor) -> torch.Tensor:
        """Rank 0's `whole`, copied to every rank or sharded among them, as `like` is."""
        if whole is None or self.rank:
            whole = torch.empty(like.shape, dtype=like.dtype, device=self.device)
        whole = whole.to(self.device).contiguous()
        if is_sharded(like):
            from torch.distributed.tensor import distribute_tensor  # Slow to load.

            return distribute_tensor(whole, like.device_mesh, like.placements)
        dist.broadcast(whole, 0)
        return whole

    def require_healthy(self) -> None:
        if self._lost.is_set():
            raise Failure(self._lost_message)
        if not self._in_step:
            raise OutOfStep

    # On rank 0

    @contextmanager
    def leading(self) -> Iterator[None]:
        """Watch the other ranks meanwhile. However this block ends, they end too."""
        watchers = [_start_thread(self._watch, rank) for rank in range(1, self.size)]
        try:
            try:
                yield
            finally:
                self._close(watchers)
        except KeyboardInterrupt:  # torchrun signals the other ranks when one has died.
            if self._lost.is_set():
                raise Failure(self._lost_message) from None
            raise

    def _close(self, watchers: list[threading.Thread]) -> None:
        self._loss_handled.set()
        self._stop_ranks()
        for watcher in watchers:
            watcher.join(STUCK_SECONDS)
        if self._in_step and not self._lost.is_set():
            dist.destroy_process_group()

    @contextmanager
    def leave_on_rank_failure(self, leaving: threading.Event) -> Iterator[None]:
        """If a rank dies meanwhile, a watcher's thread sets `leaving`, and the block ends in a Failure."""
        self._leaving = leaving
        try:
            self.require_healthy()
            yield
            self.require_healthy()
        finally:
            self._loss_handled.set()

    def _send_command(self, name: str, args: tuple[object, ...], array: NDArray[Any] | None) -> None:
        header = json.dumps([name, args, None if array is None else array.shape]).encode()
        padded = torch.frombuffer(bytearray(header.ljust(_HEADER_BYTES)), dtype=torch.uint8)
        dist.broadcast(padded, 0, self._control)
        if array is not None:
            dist.broadcast(torch.tensor(array, dtype=torch.int64), 0, self._control)

    def _watch(self, rank: int) -> None:
        """Runs on a thread of its own for each other rank, until that rank's process ends."""
        with suppress(RuntimeError):  # A process that ends closes its connections.
            while True:
                dist.recv(torch.zeros(1), rank, self._liveness)
                if not self._stopping.locked():
                    os.kill(os.getpid(), signal.SIGTERM)  # That rank got a signal, so the island leaves.
        if self._stopping.locked():
            return
        self._lost_message = (
            f"rank {rank} of this island has ended, so the island has left the run. Run the same command "
            "again to resume, with any number of ranks"
        )
        self._lost.set()
        self._leaving.set()
        self._stop_ranks()
        if not self._loss_handled.wait(STUCK_SECONDS):
            _exit(1, self._lost_message)  # As safe as a kill: every commit is on disk.

    def _stop_ranks(self) -> None:
        if self._stopping.acquire(blocking=False):
            for rank in range(1, self.size):
                with suppress(RuntimeError):
                    dist.send(torch.zeros(1), rank, self._liveness)

    # On the other ranks

    def receive_command(self) -> tuple[str, list[Any], NDArray[np.int64] | None]:
        """Wait for rank 0's next `command`, and return its name, its arguments and its array."""
        header = torch.empty(_HEADER_BYTES, dtype=torch.uint8)
        dist.broadcast(header, 0, self._control)
        name, args, shape = json.loads(header.numpy().tobytes())
        if shape is None:
            return name, args, None
        array = torch.empty(shape, dtype=torch.int64)
        dist.broadcast(array, 0, self._control)
        return name, args, array.numpy()

    def serve(self, work: Callable[[], None], signalled: threading.Event) -> NoReturn:
        """Run `work` on another thread until rank 0 stops this process. The calling thread takes signals.

        A signal is only passed on to rank 0, since that may need our shards to save before the island leaves.
        """
        _start_thread(self._await_stop)
        _start_thread(self._work, work)
        signalled.wait()
        with suppress(RuntimeError):
            dist.send(torch.zeros(1), 0, self._liveness)
        while True:
            signal.pause()

    def _await_stop(self) -> None:
        with suppress(RuntimeError):
            dist.recv(torch.zeros(1), 0, self._liveness)
            _exit(0)
        _exit(1)

    def _work(self, work: Callable[[], None]) -> None:
        try:
            if self.device.type == "cuda":
                torch.cuda.set_device(self.device)  # Each thread has its own.
            work()
        except Failure as failure:
            _exit(failure.exit_status, f"rank {self.rank}: {failure}")
        except Exception:
            time.sleep(NOTICE_SECONDS)  # If another rank's death caused this, rank 0 stops us meanwhile.
            traceback.print_exc()
            _exit(1)


class OutOfStep(OSError):
    """Rank 0 failed halfway through a command, so the others' shards are out of its reach."""

    def __str__(self) -> str:
        return "the island's ranks are out of step"


def _start_thread(function: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, name="island", daemon=True)
    thread.start()
    return thread


def _exit(status: int, error: str = "") -> NoReturn:
    """End the process without unwinding, as other threads are inside collectives that will never return."""
    with suppress(OSError, ValueError):
        print(f"error: {error}\n" if error else "", end="", file=sys.stderr, flush=True)
    os._exit(status)
