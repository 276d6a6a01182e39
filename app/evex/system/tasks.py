import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, TypeVar

from evex.core.errors import EvexError

log = logging.getLogger(__name__)
T = TypeVar("T")


class Background:
    """Owns work that outlives the call that began it. Unlike in a task group, one failure ends no other task."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    async def run_shielded(self, work: Coroutine[Any, Any, T]) -> T:
        """Await work that must not stop half-way when its caller leaves. A refusal is raised, and not logged."""

        async def outcome() -> T | EvexError:
            try:
                return await work
            except EvexError as refusal:
                return refusal

        if isinstance(result := await asyncio.shield(self.start(outcome())), EvexError):
            raise result
        return result

    async def close(self, grace_sec: float = 0) -> None:
        """Give the tasks this long to end, then cancel and await the rest."""
        if self._tasks and grace_sec:
            await asyncio.wait(self._tasks, timeout=grace_sec)
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("background task failed", exc_info=error)
