"""Simulated hosts, in Linux network namespaces on one bridge, cut off from the real network.

A script calls `isolate` first, and then adds hosts and shapes or cuts their links. Host number N is the
namespace hN. This needs root, iproute2 and nftables. The rivals' interpreters import this module too, so it
uses only the standard library.
"""

import fcntl
import multiprocessing
import os
import select
import struct
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress

_INSIDE = "DILOCO_PEER_ISOLATED"
ISOLATED = ["unshare", "-nmpf", "--kill-child", "--mount-proc", "env", f"{_INSIDE}=1"]
_LIMIT = "tc qdisc add dev {} root tbf rate {}mbit burst {}kb latency {}ms"
_ROUTER = """
table ip router {
    chain leaving { type nat hook postrouting priority srcnat; oifname eth0 masquerade; }
    chain passing { type filter hook forward priority 0; iifname eth0 ct state new drop; }
    chain arriving { type filter hook input priority 0; iifname eth0 ct state new drop; }
}
"""
_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_TAP_WITH_VIRTIO_HEADER = 0x0002 | 0x1000 | 0x4000
_CHECKSUMS_AND_TSO = 0x01 | 0x02  # Packets then cross 64 KiB at a time, which costs little processor time.
_MAX_PACKET_BYTES = 70_000


def isolate() -> None:
    """Unless ISOLATED started it, start this script again that way. Nothing gets out or is left behind."""
    if _INSIDE not in os.environ:
        os.execvp(ISOLATED[0], [*ISOLATED, sys.executable, *sys.argv])
    run("mount -t tmpfs none /run", "mount -t tmpfs none /dev/shm")
    run("ip link set lo up", "ip link add br0 type bridge", "ip link set br0 up")


def run(*commands: str) -> None:
    for command in commands:
        subprocess.run(command.split(), check=True)


def address(host: int) -> str:
    return f"10.77.0.{host + 1}"


def veth(outer: str, inner: str, host: str) -> None:
    run(f"ip link add {outer} type veth peer name {inner} netns {host}")


def add_host(host: int, connect: Callable[[str, str, str], None] = veth) -> str:
    name = f"h{host}"
    inside = f"ip netns exec {name}"
    run(f"ip netns add {name}")
    connect(f"v{host}", "eth0", name)
    run(
        f"ip link set v{host} master br0 up",
        f"{inside} ip address add {address(host)}/24 dev eth0",
        f"{inside} ip link set eth0 up",
        f"{inside} ip link set lo up",
        f"{inside} nft add table ip cuts",
        f"{inside} nft add chain ip cuts input {{ type filter hook input priority 0 ; }}",
    )
    return name


def drop_packets(hosts: Iterable[int], senders: Iterable[int]) -> None:
    """These hosts silently drop every packet from the senders."""
    sources = ",".join(map(address, senders))
    run(
        *(f"ip netns exec h{host} nft add rule ip cuts input ip saddr {{ {sources} }} drop" for host in hosts)
    )


def heal(hosts: Iterable[int]) -> None:
    run(*(f"ip netns exec h{host} nft flush chain ip cuts input" for host in hosts))


def limit_download(host: int, mbps: float, queue_ms: int = 50, burst_kb: int = 128) -> None:
    run(_LIMIT.format(f"v{host}", mbps, burst_kb, queue_ms))


def limit_upload(host: int, mbps: float, queue_ms: int = 50, burst_kb: int = 128) -> None:
    run(f"ip netns exec h{host} " + _LIMIT.format("eth0", mbps, burst_kb, queue_ms))


def limit_both_ways(host: int, mbps: float) -> None:
    limit_download(host, mbps)
    limit_upload(host, mbps)


def use_congestion_control(host: int, name: str) -> None:
    run(f"ip netns exec h{host} ip route replace 10.77.0.0/24 dev eth0 congctl {name}")


def add_home(router: int) -> str:
    """A machine on a private network of its own, behind a host that acts as a home router does."""
    outer, name, network = add_host(router), f"home{router}", f"192.168.{router}"
    at_router, at_home = f"ip netns exec {outer}", f"ip netns exec {name}"
    run(
        f"ip netns add {name}",
        f"{at_router} ip link add lan type veth peer name eth0 netns {name}",
        f"{at_router} ip address add {network}.1/24 dev lan",
        f"{at_router} ip link set lan up",
        f"{at_home} ip address add {network}.2/24 dev eth0",
        f"{at_home} ip link set eth0 up",
        f"{at_home} ip link set lo up",
        f"{at_home} ip route add default via {network}.1",
    )
    subprocess.run([*at_router.split(), "sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_forward"], check=True)
    subprocess.run([*at_router.split(), "nft", "-f", "-"], input=_ROUTER, text=True, check=True)
    return name


def delayed_pair(outer: str, inner: str, host: str, seconds: float) -> None:
    """Like a veth pair whose inner end is in `host`. What the host sends arrives this much later.

    It is made of two TAP devices and a process between them, because some kernels lack netem.
    """
    ends = _tap(inner), _tap(outer)
    run(f"ip link set {inner} netns {host}")
    multiprocessing.get_context("fork").Process(target=_forward, args=(*ends, seconds), daemon=True).start()


def _tap(name: str) -> int:
    tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TAP_WITH_VIRTIO_HEADER))
    fcntl.ioctl(tap, _TUNSETOFFLOAD, _CHECKSUMS_AND_TSO)
    run(f"ip link set {name} txqueuelen 10000")
    return tap


def _forward(inner: int, outer: int, seconds: float) -> None:
    held: deque[tuple[float, bytes]] = deque()
    while True:
        readable, _, _ = select.select(
            [inner, outer], [], [], max(held[0][0] - time.monotonic(), 0) if held else None
        )
        with suppress(OSError):  # An end is not up yet.
            if inner in readable:
                held.append((time.monotonic() + seconds, os.read(inner, _MAX_PACKET_BYTES)))
            if outer in readable:
                os.write(inner, os.read(outer, _MAX_PACKET_BYTES))
            while held and held[0][0] <= time.monotonic():
                os.write(outer, held.popleft()[1])
