import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, TypeVar

log = logging.getLogger(__name__)
T = TypeVar("T")


class Background:
    """Owns work that outlives the call that began it. Unlike in a task group, one failure ends no other task."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T], *, awaited: bool = False) -> asyncio.Task[T]:
        """A failure is logged, unless the task is `awaited` by a caller who will report it."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(lambda task: self._forget(task, awaited))
        return task

    async def close(self, grace_sec: float = 0) -> None:
        """Give the tasks this long to end, then cancel and await the rest."""
        if self._tasks and grace_sec:
            await asyncio.wait(self._tasks, timeout=grace_sec)
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)

    def _forget(self, task: asyncio.Task[Any], awaited: bool) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and not awaited:
            log.error("background task failed", exc_info=error)
