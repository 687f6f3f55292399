"""The network thread, and helpers for the asyncio tasks that run on it.

All networking runs on one event loop in a thread of its own, so that a peer answers others while it trains.
Nothing on that loop may block for long, or the others would take this peer for dead.
"""

import asyncio
import logging
import threading
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, Self, TypeVar

T = TypeVar("T")
logger = logging.getLogger(__name__)


def silence_task_errors(loop: asyncio.AbstractEventLoop) -> None:
    """Log unhandled task errors at debug level only.

    hivemind leaves tasks behind that fail whenever a peer vanishes. Ours report through a `TaskSet`.
    """
    loop.set_exception_handler(
        lambda _, context: logger.debug("%s", context, exc_info=context.get("exception"))
    )


class NetworkThread:
    """Runs an event loop for the length of a `with` block, and then cancels whatever is left on it."""

    def __enter__(self) -> Self:
        self._loop = asyncio.new_event_loop()
        silence_task_errors(self._loop)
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


class TaskSet:
    """Background tasks that end together, and whose exceptions all reach `on_crash`. Not thread-safe."""

    def __init__(self, on_crash: Callable[[BaseException], None]) -> None:
        self.on_crash = on_crash
        self._running: set[asyncio.Task[None]] = set()
        self._closed = False

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """After `close`, the task is cancelled before it starts."""
        task = asyncio.create_task(coroutine)
        self._running.add(task)
        task.add_done_callback(self._ended)
        if self._closed:
            task.cancel()
        return task

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.on_crash(error)

    async def close(self) -> None:
        self._closed = True
        for task in self._running:
            task.cancel()
        if self._running:
            await asyncio.wait(self._running)


async def any_of(tries: Iterable[Coroutine[Any, Any, bool]], grace: float) -> bool:
    """Whether any try succeeds. All run at once, and the rest get `grace` seconds after the first success."""
    tasks = [asyncio.create_task(each) for each in tries]
    try:
        for outcome in asyncio.as_completed(tasks):
            if await outcome:
                await asyncio.wait(tasks, timeout=grace)
                return True
        return False
    finally:
        for task in tasks:
            task.cancel()
