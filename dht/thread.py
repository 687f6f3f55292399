"""The one thread that all networking runs on, so that a peer answers while it trains."""

import asyncio
import logging
import threading
from collections.abc import Coroutine
from typing import Any, Self, TypeVar

T = TypeVar("T")
logger = logging.getLogger(__name__)


def quieten(loop: asyncio.AbstractEventLoop) -> None:
    """hivemind leaves tasks behind that fail whenever a peer vanishes. Ours report for themselves."""
    loop.set_exception_handler(
        lambda _, context: logger.debug("%s", context, exc_info=context.get("exception"))
    )


class NetworkThread:
    def __enter__(self) -> Self:
        self._loop = asyncio.new_event_loop()
        quieten(self._loop)
        self._thread = threading.Thread(target=self._loop.run_forever, name="network", daemon=True)
        self._thread.start()
        return self

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Wait for a coroutine from another thread. Ctrl-C gets through."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def __exit__(self, *_: object) -> None:
        self.run(_cancel_tasks())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


async def _cancel_tasks() -> None:
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks, timeout=5)
