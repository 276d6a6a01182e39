"""The tools with which a local host plans work for several agents."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import Field, WithJsonSchema, model_validator

from evex.core.fields import INTEGER, OBJECTS, Name
from evex.core.messages import new_id
from evex.core.model import Json, Model
from evex.core.operations import Call, Operation
from evex.core.sizes import REPLY_BYTES, fitting_items, fitting_start, json_bytes
from evex.inbox.hosts import HostInbox
from evex.inbox.tools import DEFAULT_WAIT_SEC, WaitNumber
from evex.settings import CurrentSettings
from evex.system.cwd import named_cwd, named_inputs
from evex.workboards import views
from evex.workboards.rules.board import Board
from evex.workboards.rules.plan import BoardPlan, ItemKey, ItemPlan, Reason
from evex.workboards.rules.states import BoardMove, BoardStatus
from evex.workboards.service import Workboards

_BOARDS_A_PAGE = 50


class Create(BoardPlan):
    idempotency_key: Name | None = None


class Run(Model):
    workboard_id: Name
    item_key: ItemKey | None = None
    agent: Name | None = None
    model: Name | None = None
    wait_sec: WaitNumber = DEFAULT_WAIT_SEC
    idempotency_key: Name | None = None


class Get(Model):
    workboard_id: Name | None = None
    item_key: ItemKey | None = None
    status: Annotated[BoardStatus, WithJsonSchema({"type": "string"})] | None = None
    max_chars: Annotated[int, Field(ge=1, le=100_000), INTEGER] = 24_000
    offset: Annotated[int, Field(ge=0, lt=10**9), INTEGER] | None = None


class Update(Model):
    workboard_id: Name
    action: Literal[BoardMove, "add_items", "cancel_item", "retry_item", "decide_gate"]
    item_key: ItemKey | None = None
    reason: Reason | None = None
    items: Annotated[tuple[ItemPlan, ...], OBJECTS] = Field((), description="As in create_workboard")
    extra_attempts: Annotated[int, Field(ge=0, le=10), INTEGER] | None = None
    decision: Literal["approved", "rejected"] | None = None
    decided_by: Name | None = None

    @model_validator(mode="after")
    def _fits_the_action(self) -> Self:
        """An `item_key` beside `cancel` must not cancel the whole board."""
        needs = {
            "add_items": {"items"},
            "cancel_item": {"item_key"},
            "retry_item": {"item_key"},
            "decide_gate": {"item_key", "decision"},
        }.get(self.action, set())
        given = {name for name in ("item_key", "items", "decision") if getattr(self, name)}
        if needs - given:
            raise ValueError(f"{self.action} needs {' and '.join(sorted(needs - given))}")
        if given - needs:
            raise ValueError(f"{self.action} takes no {min(given - needs)}; check the action")
        return self


class WorkboardTools:
    def __init__(
        self,
        settings: CurrentSettings,
        boards: Workboards,
        inbox: HostInbox,
    ) -> None:
        self._settings = settings
        self._boards = boards
        self._inbox = inbox

    def table(self) -> list[Operation[Any]]:
        tool = partial(Operation[Any], toolsets=("workboards",))
        return [
            tool(
                name="create_workboard",
                description="Plan items for several agents. Each is reviewed by another agent. Writing items get their "
                "own worktrees and are merged into one new branch.",
                arguments=Create,
                handler=self._create,
                takes_checks=True,
            ),
            tool(
                name="run_workboard",
                description="Run, review and merge all items, or with item_key one run or review. Then call wait.",
                arguments=Run,
                handler=self._run,
            ),
            tool(
                name="get_workboard",
                description="Read a board and its accepted work, or one item. No id: list boards.",
                arguments=Get,
                handler=self._get,
                read_only=True,
            ),
            tool(
                name="update_workboard",
                description="Change a board or an item. Pause and cancel stop running turns and keep their files.",
                arguments=Update,
                handler=self._update,
            ),
        ]

    async def _create(self, call: Call, asked: Create) -> Json:
        project, cwd = call.main.id, await named_cwd(self._settings(), call.host.cwd, asked.cwd)
        board_id = new_id(project, "workboard", asked.idempotency_key)
        asked = asked.model_copy(update={"items": _allowed(call, asked.items)})
        return views.overview(
            await self._boards.create(
                board_id, asked, project=project, cwd=cwd, is_default=not asked.cwd and cwd != call.host.cwd
            )
        )

    async def _run(self, call: Call, asked: Run) -> Json:
        project = call.main.id
        board = await self._boards.get(asked.workboard_id)
        _allowed(call, [item.plan for item in board.items if asked.item_key in (None, item.key)])
        await call.main.follow(board.id)
        choices = asked.model_dump(include={"item_key", "agent", "model"})
        board = await self._boards.run(asked.workboard_id, project=project, key=asked.idempotency_key, **choices)
        board = await self._boards.follow(board, asked.item_key, asked.wait_sec, call.progress)
        if asked.item_key:
            return await self._with_item(board, asked.item_key)
        return await self._told(call, board)

    async def _get(self, call: Call, asked: Get) -> Json:
        offset = asked.offset or 0
        if not asked.workboard_id:
            found = await self._boards.summaries(asked.status, limit=_BOARDS_A_PAGE + 1, offset=offset)
            shown = fitting_items(found[:_BOARDS_A_PAGE])
            return {"workboards": shown, "next_offset": offset + len(shown) if len(shown) < len(found) else None}
        board = await self._boards.get(asked.workboard_id)
        if asked.item_key:
            return await self._with_item(board, asked.item_key)
        result, brief = views.summary(board) if offset else views.overview(board), views.integrator_brief(board)
        page = fitting_start(brief[offset : offset + asked.max_chars], REPLY_BYTES - json_bytes(result))
        end = offset + len(page)
        return {**result, "integrator_brief": page, "next_offset": end if end < len(brief) else None}

    async def _update(self, call: Call, asked: Update) -> Json:
        boards, board_id, key = self._boards, asked.workboard_id, asked.item_key or ""
        board = await boards.get(board_id)
        if asked.action in ("resume", "retry_item") or asked.decision == "approved":  # these set work going
            _allowed(call, [item.plan for item in board.items])
        if board.project == call.main.id:
            await self._inbox.follow(call.host, board_id)
        match asked.action:
            case "add_items":
                board = await boards.add_items(board_id, _allowed(call, asked.items))
            case "cancel_item":
                board = await boards.cancel_item(board_id, key, asked.reason)
            case "retry_item":
                board = await boards.retry_item(board_id, key, asked.extra_attempts or 0)
            case "decide_gate":
                assert asked.decision
                by = asked.decided_by or "the host"
                board = await boards.decide_gate(board_id, key, asked.decision, by=by, reason=asked.reason)
            case move:
                board = await boards.move(board_id, move, asked.reason)
        return await self._told(call, board)

    async def _with_item(self, board: Board, item_key: str) -> Json:
        return {**views.summary(board), "item": await self._boards.item_detail(board, board.item(item_key))}

    async def _told(self, call: Call, board: Board) -> Json:
        """The overview says all that the board's latest news does, so `wait` need not repeat it."""
        await self._inbox.mark_sent(call.host, board.project, board.id, board.news_key)
        return views.overview(board)


def _allowed(call: Call, plans: Sequence[ItemPlan]) -> tuple[ItemPlan, ...]:
    """With their paths in full."""
    call.main.grant.require("workspace-write" if any(plan.writes for plan in plans) else "read-only")
    return tuple(named_inputs(call.host.cwd, plan) for plan in plans)
