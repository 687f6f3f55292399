"""A host's link with a delay, for kernels that lack netem: two TAP devices and a process between them."""

import fcntl
import multiprocessing
import os
import select
import struct
import time
from collections import deque
from contextlib import suppress

from scripts.namespaces import run

_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_TAP_WITH_VIRTIO_HEADER = 0x0002 | 0x1000 | 0x4000
_CHECKSUMS_AND_TSO = 0x01 | 0x02  # Packets then cross 64 KiB at a time, which costs little processor time.
_LARGEST = 70_000


def delayed_pair(outer: str, inner: str, host: str, seconds: float) -> None:
    """Like a veth pair whose inner end is in `host`. What the host sends arrives this much later."""
    ends = _tap(inner), _tap(outer)
    run(f"ip link set {inner} netns {host}")
    multiprocessing.get_context("fork").Process(target=_carry, args=(*ends, seconds), daemon=True).start()


def _tap(name: str) -> int:
    tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TAP_WITH_VIRTIO_HEADER))
    fcntl.ioctl(tap, _TUNSETOFFLOAD, _CHECKSUMS_AND_TSO)
    run(f"ip link set {name} txqueuelen 10000")
    return tap


def _carry(inner: int, outer: int, seconds: float) -> None:
    held: deque[tuple[float, bytes]] = deque()
    while True:
        readable, _, _ = select.select(
            [inner, outer], [], [], max(held[0][0] - time.monotonic(), 0) if held else None
        )
        with suppress(OSError):  # An end is not up yet.
            if inner in readable:
                held.append((time.monotonic() + seconds, os.read(inner, _LARGEST)))
            if outer in readable:
                os.write(inner, os.read(outer, _LARGEST))
            while held and held[0][0] <= time.monotonic():
                os.write(outer, held.popleft()[1])
