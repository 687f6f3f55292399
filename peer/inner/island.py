"""The ranks that torchrun starts as one peer. Rank 0 decides everything, and the others do as it says.

Weights and gradients go through NCCL, or gloo on CPUs. Two more gloo groups never wait for a device: one
carries rank 0's instructions, and on the other a thread of each rank waits to hear that a rank has died.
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
from torch.distributed.tensor import DTensor, distribute_tensor

from peer.errors import Failure

NOTICE_SECONDS = 2.0  # A collective may fail a moment before the lifeline does.
STUCK_SECONDS = 10.0  # NCCL waits for a dead rank in silence, and the swarm would wait for us.
_HEADER_BYTES = 512
_FOR_EVER = timedelta(days=3650)  # Rank 0 may wait days for other peers.


class Island:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        if device.type == "cuda":
            torch.cuda.set_device(device)
        try:
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            self._control, self._lifeline = (dist.new_group(timeout=_FOR_EVER, backend="gloo") for _ in "12")
        except (RuntimeError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0][:300]
            raise Failure(f"the island's ranks could not meet ({cause}). Check torchrun's flags") from None
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._lost, self._heeded = threading.Event(), threading.Event()
        self._dismissal = threading.Lock()  # taken once, and kept
        self._loss = ""
        self._in_step = True  # whether all ranks have finished the same instructions
        self._leaving = threading.Event()

    # On every rank

    @contextmanager
    def together(self, name: str, *args: object, array: NDArray[Any] | None = None) -> Iterator[None]:
        """Rank 0 has the others call `name`, which brings them inside this block too."""
        self.require_whole()
        try:
            if self.rank == 0:
                self._tell(name, args, array)
            yield
        except BaseException as error:
            self._in_step = False
            if isinstance(error, RuntimeError) and self._lost.wait(NOTICE_SECONDS):
                raise Failure(self._loss) from None
            raise

    def agree(self, value: float) -> float:
        """Rank 0's."""
        tensor = torch.tensor(value, dtype=torch.float64)
        dist.broadcast(tensor, 0, self._control)
        return tensor.item()

    def mean(self, value: torch.Tensor) -> torch.Tensor:
        value = value.to(self.device) / self.size
        dist.all_reduce(value)
        return value

    def spread(self, whole: torch.Tensor | None, like: torch.Tensor) -> torch.Tensor:
        """Rank 0's `whole`, copied or sharded as `like` is."""
        if whole is None or self.rank:
            whole = torch.empty(like.shape, dtype=like.dtype, device=self.device)
        whole = whole.to(self.device).contiguous()
        if isinstance(like, DTensor):
            return distribute_tensor(whole, like.device_mesh, like.placements)
        dist.broadcast(whole, 0)
        return whole

    def require_whole(self) -> None:
        if self._lost.is_set():
            raise Failure(self._loss)
        if not self._in_step:
            raise OutOfStep

    # On rank 0

    @contextmanager
    def leading(self) -> Iterator[None]:
        """However this ends, the other ranks end too."""
        watchers = [_in_thread(self._watch, rank) for rank in range(1, self.size)]
        try:
            try:
                yield
            finally:
                self._close(watchers)
        except KeyboardInterrupt:  # torchrun signals the other ranks when one has died.
            if self._lost.is_set():
                raise Failure(self._loss) from None
            raise

    def _close(self, watchers: list[threading.Thread]) -> None:
        self._heeded.set()
        self._dismiss()
        for watcher in watchers:
            watcher.join(STUCK_SECONDS)
        if self._in_step and not self._lost.is_set():
            dist.destroy_process_group()

    @contextmanager
    def guarding(self, leaving: threading.Event) -> Iterator[None]:
        """Inside, a rank's death sets `leaving`. It ends as a Failure."""
        self._leaving = leaving
        try:
            self.require_whole()
            yield
            self.require_whole()
        finally:
            self._heeded.set()

    def _tell(self, name: str, args: tuple[object, ...], array: NDArray[Any] | None) -> None:
        header = json.dumps([name, args, None if array is None else array.shape]).encode()
        padded = torch.frombuffer(bytearray(header.ljust(_HEADER_BYTES)), dtype=torch.uint8)
        dist.broadcast(padded, 0, self._control)
        if array is not None:
            dist.broadcast(torch.tensor(array, dtype=torch.int64), 0, self._control)

    def _watch(self, rank: int) -> None:
        with suppress(RuntimeError):  # A process that ends closes its connections.
            while True:
                dist.recv(torch.zeros(1), rank, self._lifeline)
                if not self._dismissal.locked():
                    os.kill(os.getpid(), signal.SIGTERM)  # It was told to leave, so the island leaves.
        if self._dismissal.locked():
            return
        self._loss = (
            f"rank {rank} of this island has ended, so the island has left the run. Run the same command "
            "again to resume, with any number of ranks"
        )
        self._lost.set()
        self._leaving.set()
        self._dismiss()
        if not self._heeded.wait(STUCK_SECONDS):
            _end(1, self._loss)  # As safe as a kill: every commit is on disk.

    def _dismiss(self) -> None:
        if self._dismissal.acquire(blocking=False):
            for rank in range(1, self.size):
                with suppress(RuntimeError):
                    dist.send(torch.zeros(1), rank, self._lifeline)

    # On the other ranks

    def hear(self) -> tuple[str, list[Any], NDArray[np.int64] | None]:
        header = torch.empty(_HEADER_BYTES, dtype=torch.uint8)
        dist.broadcast(header, 0, self._control)
        name, args, shape = json.loads(header.numpy().tobytes())
        if shape is None:
            return name, args, None
        array = torch.empty(shape, dtype=torch.int64)
        dist.broadcast(array, 0, self._control)
        return name, args, array.numpy()

    def assist(self, work: Callable[[], None], signalled: threading.Event) -> NoReturn:
        """Only rank 0 ends this process, since it may need our shards to save. This thread takes signals."""
        _in_thread(self._await_dismissal)
        _in_thread(self._work, work)
        signalled.wait()
        with suppress(RuntimeError):
            dist.send(torch.zeros(1), 0, self._lifeline)
        while True:
            signal.pause()

    def _await_dismissal(self) -> None:
        with suppress(RuntimeError):
            dist.recv(torch.zeros(1), 0, self._lifeline)
            _end(0)
        _end(1)

    def _work(self, work: Callable[[], None]) -> None:
        try:
            if self.device.type == "cuda":
                torch.cuda.set_device(self.device)  # Each thread has its own.
            work()
        except Failure as failure:
            _end(failure.exit_status, f"rank {self.rank}: {failure}")
        except Exception:
            time.sleep(NOTICE_SECONDS)  # If another rank's death caused this, we are dismissed meanwhile.
            traceback.print_exc()
            _end(1)


class OutOfStep(OSError):
    """Rank 0 failed halfway through an instruction, so the others' shards are out of its reach."""

    def __str__(self) -> str:
        return "the island's ranks are out of step"


def _in_thread(function: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, name="island", daemon=True)
    thread.start()
    return thread


def _end(status: int, error: str = "") -> NoReturn:
    """Without unwinding, as other threads are inside collectives that will never return."""
    with suppress(OSError, ValueError):
        print(f"error: {error}\n" if error else "", end="", file=sys.stderr, flush=True)
    os._exit(status)
