"""Background tasks whose crashes are never lost, and tries of which one success is enough."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from typing import Any


class Tasks:
    def __init__(self, on_crash: Callable[[BaseException], None]) -> None:
        self.on_crash = on_crash
        self._running: set[asyncio.Task[None]] = set()
        self._closed = False

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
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
    """Runs them all at once, until `grace` seconds after one has succeeded."""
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
