"""Prunes history and packs mirrors now and then, in the background."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

from evex.settings import CurrentSettings
from evex.system.tasks import Background
from evex.worktrees.packing import pack_mirrors

log = logging.getLogger(__name__)

FIRST_SEC = 60  # after the call that started the daemon, and before an idle one exits
EVERY_SEC = 3600

# Deletes what had finished before this time.
Pruner = Callable[[float], Awaitable[None]]


class Housekeeping:
    """It can be cut off at any point, so it keeps no daemon up."""

    def __init__(self, settings: CurrentSettings, pruners: list[Pruner]) -> None:
        self.pruners = pruners
        self._settings = settings

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        tasks = Background()
        tasks.start(self._repeat())
        try:
            yield
        finally:
            await tasks.close()

    async def _repeat(self) -> None:
        await asyncio.sleep(FIRST_SEC)
        while True:
            await self.tidy()
            await asyncio.sleep(EVERY_SEC)

    async def tidy(self) -> None:
        settings = self._settings()
        chores: list[Callable[[], Awaitable[None]]] = []
        if settings.limits.keep_days is not None:
            before = time.time() - settings.limits.keep_days * 86_400
            chores += [partial(prune, before) for prune in self.pruners]
        chores.append(partial(pack_mirrors, settings.workspace_root))
        for chore in chores:
            try:
                await chore()
            except Exception:
                log.exception("housekeeping failed")
