"""Real nodes that listen on this machine only."""

import asyncio
import functools
import socket
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager

from dht.node import Node
from dht.thread import silence_task_errors
from tests.protocol.samples import peer_id

LOOPBACK = ["/ip4/127.0.0.1/tcp/0"]
PATIENCE = 60  # only ever reached by a test that is failing


def in_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        async def main():
            silence_task_errors(asyncio.get_running_loop())
            async with asyncio.timeout(PATIENCE):
                await test(*args, **kwargs)

        asyncio.run(main())

    return run


@asynccontextmanager
async def nodes(count, hosts=LOOPBACK, **options):
    async with AsyncExitStack() as stack:
        yield [await stack.enter_async_context(await Node.start(hosts, **options)) for _ in range(count)]


@contextmanager
def dead_address():
    """A port that we hold, so that nobody else can, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"/ip4/127.0.0.1/tcp/{held.getsockname()[1]}/p2p/{peer_id('dead')}"
