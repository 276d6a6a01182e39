"""Keeps boards moving.

There is no loop. Every change to a board, by a host or by a step that ends, claims whatever can start next and is
stored; then a task is started for each new lease and stopped for each that has gone. After a crash the stored leases
get their tasks in the same way.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from evex.core.errors import EvexError, Unavailable
from evex.system.locks import KeyedLocks
from evex.system.tasks import Background
from evex.workboards.rules.board import Board
from evex.workboards.rules.item import Item
from evex.workboards.rules.schedule import advance, take_news
from evex.workboards.steps import Interrupted, StepResult, Steps
from evex.workboards.store import BoardStore

log = logging.getLogger(__name__)

BoardChange = Callable[[Board], Awaitable[None] | None]

_STORE_RETRY_SEC = 2
_FAILURE_CODES = {"run": "EXECUTION_FAILED", "review": "REVIEW_FAILED", "merge": "MERGE_FAILED"}


class Scheduler:
    def __init__(self, store: BoardStore, steps: Steps) -> None:
        self._store = store
        self._steps = steps
        self.locks = KeyedLocks()
        self._leases: dict[tuple[str, str], asyncio.Task[None]] = {}  # by board id and lease id
        self._working = Background()
        self._changing = Background()
        self._open = False

    @property
    def busy(self) -> bool:
        return bool(self._leases)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._open = True
        try:
            for board_id in await self._store.working():
                try:
                    self._match_tasks(await self._store.load(board_id))
                except EvexError as error:
                    await self._store.set_aside(board_id, error)
            yield
        finally:
            self._open = False
            await self._working.close()
            await self._changing.close(grace_sec=30)

    async def change(self, board_id: str, change: BoardChange) -> Board:
        """Make the change or none of it, and return once the steps that it ended have stopped."""
        board, stopping = await self._change_whole(board_id, change)
        if stopping:
            await asyncio.wait(stopping)
        return board

    async def _change_whole(self, board_id: str, change: BoardChange) -> tuple[Board, list[asyncio.Task[None]]]:
        # A caller who leaves half-way must not leave a stored lease that nothing works on.
        return await self._changing.run_shielded(self._change(board_id, change))

    async def _change(self, board_id: str, change: BoardChange) -> tuple[Board, list[asyncio.Task[None]]]:
        async with self.locks[board_id]:
            board = await self._store.load(board_id)
            was_working = board.working
            if pending := change(board):
                await pending
            board.revision, board.updated_at = board.revision + 1, time.time()
            advance(board)
            await self._store.save(board, take_news(board, was_working=was_working))
            return board, self._match_tasks(board)

    def _match_tasks(self, board: Board) -> list[asyncio.Task[None]]:
        held = {(board.id, item.lease.id): item for item in board.items if item.lease}
        stopping = [task for lease, task in self._leases.items() if lease[0] == board.id and lease not in held]
        for task in stopping:
            if not task.cancelling():
                task.cancel()
        for lease, item in held.items():
            if self._open and lease not in self._leases:
                task = self._leases[lease] = self._working.start(self._work(board, item))
                task.add_done_callback(lambda _, lease=lease: self._leases.pop(lease))  # type: ignore[misc]
        return stopping

    async def _work(self, claimed: Board, item: Item) -> None:
        lease = item.lease
        assert lease
        # A step that was told to stop may still be doing so, in the same worktree.
        async with self.locks[claimed.id, None if lease.step == "merge" else item.key]:
            try:
                outcome = await self._steps.take(claimed, item)
            except Exception as error:
                outcome = _after(error, lease.step)

        try:
            await self._record(claimed.id, item, outcome)
        except Exception as error:
            try:
                await self._record(claimed.id, item, _after(error, lease.step))
            except EvexError as unreadable:
                await self._store.set_aside(claimed.id, unreadable)

    async def _record(self, board_id: str, claimed: Item, outcome: StepResult) -> None:
        def apply(board: Board) -> Awaitable[None] | None:
            item = board.item(claimed.key)
            return outcome(board, item) if item.lease == claimed.lease else None

        while True:
            try:
                await self._change_whole(board_id, apply)
                return
            except Unavailable:
                await asyncio.sleep(_STORE_RETRY_SEC)  # a full disk delays the outcome, and loses nothing


def _after(error: Exception, step: str) -> StepResult:
    if isinstance(error, Interrupted):
        return lambda _, item: item.interrupt() if error.had_begun else item.release()
    if isinstance(error, EvexError | OSError):
        return lambda _, item: item.fail(_FAILURE_CODES[step], str(error))
    log.error("workboard step failed", exc_info=error)
    return lambda _, item: item.fail(_FAILURE_CODES[step], "EVEX failed unexpectedly; its log has the cause.")
