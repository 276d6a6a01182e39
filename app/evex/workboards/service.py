"""The use cases of workboards, as tools and the dashboard call them."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from evex.core.errors import EvexError
from evex.core.model import Json
from evex.core.sandbox import choose_sandbox
from evex.inbox.events import Events
from evex.settings import CurrentSettings
from evex.system.cwd import checked_cwd
from evex.system.database import Database
from evex.turns.service import Turns
from evex.workboards import names, views
from evex.workboards.rules import schedule
from evex.workboards.rules.board import Board, IntegrationBranch, Worker
from evex.workboards.rules.item import Item
from evex.workboards.rules.plan import BoardPlan, ItemPlan
from evex.workboards.rules.states import BoardMove, BoardStatus
from evex.workboards.scheduler import Scheduler
from evex.workboards.steps import Steps
from evex.workboards.store import MAX_BOARD_BYTES, BoardStore
from evex.worktrees.merges import Integration
from evex.worktrees.service import Worktrees

_REMEMBERED_KEYS = 100


class Workboards:
    def __init__(
        self, settings: CurrentSettings, turns: Turns, worktrees: Worktrees, database: Database, events: Events
    ) -> None:
        self.store = BoardStore(database, events)
        self.scheduler = Scheduler(self.store, Steps(settings, turns, worktrees))
        self._settings = settings
        self._turns = turns
        self._events = events
        self._worktrees = worktrees

    async def create(
        self, board_id: str, plan: BoardPlan, *, project: str, cwd: Path, is_default: bool = False
    ) -> Board:
        """The same id with the same plan returns the board that it made. `is_default`: it is only `defaults.cwd`."""
        async with self.scheduler.locks[board_id]:
            if board := await self.store.find(board_id):
                plans = tuple(item.plan for item in board.items[: len(plan.items)])
                if (board.title, board.objective, plans) != (plan.title, plan.objective, plan.items):
                    raise EvexError("IDEMPOTENCY_KEY_REUSED", f"That key made the board {board_id}. Use a new key.")
                return board
            real, now = await asyncio.to_thread(checked_cwd, self._settings(), cwd), time.time()
            terms = plan.model_dump(include={"title", "objective", "max_parallel", "checks"}) | {
                "cwd_is_default": is_default
            }
            board = Board(id=board_id, project=project, cwd=real, status_since=now, updated_at=now, **terms)
            await self._add(board, plan.items)
            await self.store.save(board)
            return board

    async def run(
        self,
        board_id: str,
        *,
        project: str,
        item_key: str | None = None,
        agent: str | None = None,
        model: str | None = None,
        key: str | None = None,
    ) -> Board:
        """Hand the board to the scheduler, or start one item's run or review."""
        if agent:
            self._turns.agents.get(agent)
        elif model:
            raise EvexError("INVALID_ARGUMENTS", "A model belongs to one agent. Name the agent too.")
        await self.store.load(board_id)
        probes = await self._turns.agents.probe(remote=False, provider=await self._turns.providers.of(project))
        usable = [a for a in probes if a["usable"] and "read-only" in a["sandboxes"]]

        def start(board: Board) -> None:
            board.project = project
            if key in board.request_keys:
                return
            schedule.require_active(board)
            board.request_keys = [*board.request_keys, *filter(None, [key])][-_REMEMBERED_KEYS:]
            board.workers = [Worker(id=a["id"], writes="workspace-write" in a["sandboxes"]) for a in usable]
            if item_key:
                schedule.start_step(board, board.item(item_key), agent, model)
            else:
                board.scheduled = True
                if agent:
                    board.default_agent, board.default_model = agent, model
            if board.scheduled:
                schedule.require_staffed(board)

        return await self.scheduler.change(board_id, start)

    async def follow(
        self, board: Board, item_key: str | None, wait_sec: float, progress: Callable[[str], Awaitable[None]]
    ) -> Board:
        """Wait until the board has news or stops, or until that one item's step is over."""
        start, shown = board.revision, None

        def goes_on() -> bool:
            if item_key:
                return board.item(item_key).lease is not None
            return board.working and board.news_revision < start

        with self._turns.progress.relayed({board.id}, progress), suppress(TimeoutError):
            async with asyncio.timeout(wait_sec):
                while goes_on():
                    changed, board = self._events.next_change(), await self.store.load(board.id)
                    if board.revision == shown:
                        await changed.wait()
                    else:
                        shown = board.revision
                        await progress(views.progress(board))
        return board

    async def summaries(self, status: BoardStatus | None = None, *, limit: int = 50, offset: int = 0) -> list[Json]:
        return await self.store.summaries(status, limit=limit, offset=offset)

    async def get(self, board_id: str) -> Board:
        return await self.store.load(board_id)

    async def item_detail(self, board: Board, item: Item) -> Json:
        return views.item_detail(board, item, await self._turns.store.turns_of_owner(board.id))

    async def move(self, board_id: str, move: BoardMove, reason: str | None = None) -> Board:
        """Pausing and canceling stop the turns under way, and keep what they wrote."""

        async def change(board: Board) -> None:
            board.move(move, reason, time.time())
            if board.integration and board.integration.not_copied_because:
                board.integration.not_copied_because = await self._worktrees.publish(board.integration.line)

        return await self.scheduler.change(board_id, change)

    async def add_items(self, board_id: str, plans: Sequence[ItemPlan]) -> Board:
        return await self.scheduler.change(board_id, lambda board: self._add(board, plans))

    async def cancel_item(self, board_id: str, item_key: str, reason: str | None = None) -> Board:
        return await self._change_item(board_id, item_key, lambda item: item.cancel(reason or "The host canceled it."))

    async def retry_item(self, board_id: str, item_key: str, extra_attempts: int = 0) -> Board:
        return await self._change_item(board_id, item_key, lambda item: item.retry(extra_attempts))

    async def decide_gate(
        self, board_id: str, item_key: str, decision: Literal["approved", "rejected"], *, by: str, reason: str | None
    ) -> Board:
        return await self._change_item(board_id, item_key, lambda item: item.decide(decision, by=by, reason=reason))

    async def _change_item(self, board_id: str, item_key: str, change: Callable[[Item], None]) -> Board:
        def change_item(board: Board) -> None:
            board.require_open()
            change(board.item(item_key))

        return await self.scheduler.change(board_id, change_item)

    async def _add(self, board: Board, plans: Sequence[ItemPlan]) -> None:
        board.add(plans)
        if sum(len(item.plan.model_dump_json()) for item in board.items) > MAX_BOARD_BYTES:
            raise EvexError("WORKBOARD_TOO_LARGE", "The items are over 4 MiB. Put long text in files for them to read.")
        agents, policy = self._turns.agents, self._settings().policy
        for plan in plans:
            await self._turns.checked_inputs(plan)
            if plan.agent:
                agents.get(plan.agent)
            if plan.writes and board.cwd_is_default:
                raise EvexError(
                    "CWD_REQUIRED", "Your directory is outside the allowed roots. Create the board with a cwd."
                )
            if plan.writes:
                ceiling = agents.ceiling(plan.agent) if plan.agent else policy.sandbox_ceiling
                choose_sandbox("workspace-write", default="read-only", ceiling=ceiling)
        checks = {*board.checks, *(name for item in board.items for name in item.plan.checks)}
        if checks:
            await self._worktrees.require_checks(board.cwd, sorted(checks))
        if board.scheduled:
            schedule.require_staffed(board)
        if not board.integration and any(plan.writes for plan in plans):
            branch = names.integration_branch(board)
            line = await Integration.start(self._settings, names.merge_folder(board), board.cwd, branch)
            line = line.model_copy(update={"warnings": tuple((await self._worktrees.project_in(board.cwd)).warnings)})
            board.integration = IntegrationBranch(line=line, head=line.base_sha)
