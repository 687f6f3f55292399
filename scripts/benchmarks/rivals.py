"""One process of another system's all-reduce: hivemind's averager, gloo, torchft's DiLoCo or plain TCP.

sync.py starts one in each host. Each has an interpreter of its own, since they need different libraries.
"""

import argparse
import os
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch

from scripts.benchmarks.stopwatch import LAPS, WARM_UPS, StopwatchClient
from scripts.common.namespaces import address

TIMEOUT = timedelta(minutes=10)
Sync = Callable[[], object]


def averager(values: torch.Tensor, args: argparse.Namespace, *, fp16: bool) -> tuple[torch.Tensor, Sync]:
    from hivemind import DHT
    from hivemind.averaging import DecentralizedAverager
    from hivemind.compression import Float16Compression, NoCompression

    first = args.stopwatch.with_name("first-address")
    while args.rank and not first.exists():
        time.sleep(0.1)
    dht = DHT(
        [first.read_text()] if args.rank else [],
        host_maddrs=[f"/ip4/{address(args.rank)}/tcp/0"],
        nat_port_map=False,
        check_if_identity_free=False,
        start=True,
    )
    if not args.rank:
        first.with_suffix(".new").write_text(str(dht.get_visible_maddrs()[0]))
        first.with_suffix(".new").rename(first)
    group = DecentralizedAverager(
        [values],
        dht,
        prefix="benchmark",
        target_group_size=args.peers,
        min_group_size=args.peers,
        compression=Float16Compression() if fp16 else NoCompression(),
        bandwidth=args.mbps,
        allow_state_sharing=False,
        start=True,
    )
    return values, group.step


def gloo(values: torch.Tensor, args: argparse.Namespace) -> tuple[torch.Tensor, Sync]:
    torch.distributed.init_process_group(
        "gloo", f"tcp://{address(0)}:29500", TIMEOUT, world_size=args.peers, rank=args.rank
    )
    return values, lambda: (torch.distributed.all_reduce(values), values.div_(args.peers))


def torchft(values: torch.Tensor, args: argparse.Namespace) -> tuple[torch.Tensor, Sync]:
    from torchft import Manager, ProcessGroupGloo
    from torchft.coordination import LighthouseServer
    from torchft.local_sgd import DiLoCo

    if not args.rank:
        args.lighthouse = LighthouseServer(f"{address(0)}:29510", args.peers, quorum_tick_ms=10)
    args.store = torch.distributed.TCPStore(address(args.rank), 29511, is_master=True, wait_for_workers=False)
    model = torch.nn.ParameterList([values.zero_()])  # One tensor is its best case.
    manager = Manager(
        ProcessGroupGloo(TIMEOUT),
        load_state_dict=lambda _: None,
        state_dict=dict,
        min_replica_size=args.peers,
        use_async_quorum=False,
        timeout=TIMEOUT,
        quorum_timeout=TIMEOUT,
        rank=0,
        world_size=1,
        store_addr=address(args.rank),
        store_port=29511,
        lighthouse_addr=f"http://{address(0)}:29510",
        replica_id=str(args.rank),
        hostname=address(args.rank),
        init_sync=False,
    )
    # With no gradient, the inner step only sets off the sync. This outer step lands on the mean.
    inner, outer = (torch.optim.SGD(model.parameters(), lr=1) for _ in range(2))
    DiLoCo(manager, [model], inner, outer, sync_every=1, pin_memory=False).__enter__()
    return model[0].data, lambda: (inner.zero_grad(), inner.step())


def plain_tcp(values: torch.Tensor, args: argparse.Namespace) -> tuple[None, Sync]:
    """Only the bytes of an all-reduce in int8, all at once. It shows what TCP makes of these links."""
    size, server = (
        2 * int(len(values) * 65 / 64) // args.peers,
        socket.create_server((address(args.rank), 29520)),
    )
    links = [_connect(address(rank), 29520) for rank in range(args.rank)]
    links += [server.accept()[0] for _ in range(args.rank + 1, args.peers)]
    data, pool = bytes(size), ThreadPoolExecutor(2 * len(links))

    def sync() -> None:
        sending = [pool.submit(link.sendall, data) for link in links]
        wait(sending + [pool.submit(link.recv, size, socket.MSG_WAITALL) for link in links])

    return None, sync


def _connect(host: str, port: int) -> socket.socket:
    while True:
        with suppress(ConnectionRefusedError):
            return socket.create_connection((host, port))
        time.sleep(0.1)


RIVALS = {
    "plain TCP": plain_tcp,
    "averager fp32": partial(averager, fp16=False),
    "averager fp16": partial(averager, fp16=True),
    "gloo": gloo,
    "torchft": torchft,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rival", choices=RIVALS)
    parser.add_argument("stopwatch", type=Path)
    for name in ("rank", "peers", "parameters", "mbps"):
        parser.add_argument(name, type=int)
    args = parser.parse_args()
    torch.set_num_threads(1)
    values, sync = RIVALS[args.rival](torch.empty(args.parameters), args)
    client = StopwatchClient(args.stopwatch)
    for lap in range(WARM_UPS + LAPS):
        if values is not None:
            values.fill_(args.rank + lap)
        client.wait()
        sync()
        client.wait()
        if values is not None and (values - (args.peers - 1) / 2 - lap).abs().max() > 0.01:
            args.stopwatch.with_name(f"wrong-{lap}").touch()
    os._exit(0)  # Some rivals hang on the way out, once their partners have gone.


if __name__ == "__main__":
    main()
