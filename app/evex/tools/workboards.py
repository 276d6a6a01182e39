"""The tools with which a local host plans work for several agents, and asks for their opinions."""

import asyncio
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from uuid import UUID, uuid4, uuid5

from pydantic import Field, WithJsonSchema, model_validator

from evex.core.approvals import DataClass, sha256
from evex.core.errors import EvexError
from evex.core.model import Json, Model
from evex.core.recommendations import Question, Target
from evex.core.sizes import REPLY_BYTES, fitting_items, fitting_start, json_bytes, to_json
from evex.core.workboards.board import Board
from evex.core.workboards.plan import INTEGER, OBJECTS, BoardPlan, Folder, ItemPlan, Key, Name, Prose, Reason
from evex.core.workboards.states import BoardMove, BoardStatus
from evex.sessions.news import News
from evex.sessions.places import named_cwd, named_inputs
from evex.sessions.providers import HostsProviders
from evex.settings import CurrentSettings
from evex.tools.approvals import ApprovalTools
from evex.tools.caller import Call
from evex.tools.table import Tool
from evex.tools.wait import DEFAULT_WAIT_SEC, WaitSec
from evex.workboards import Workboards, views
from evex.workboards.recommendations import NEWS_KEY, Recommendations

_BOARDS_A_PAGE = 50

Wait = Annotated[WaitSec, WithJsonSchema({"type": "number"})]


class Create(BoardPlan):
    idempotency_key: Name | None = None


class Run(Model):
    workboard_id: Name
    item_key: Key | None = None
    agent: Name | None = None
    model: Name | None = None
    wait_sec: Wait = DEFAULT_WAIT_SEC
    idempotency_key: Name | None = None


class Get(Model):
    workboard_id: Name | None = None
    item_key: Key | None = None
    status: Annotated[BoardStatus, WithJsonSchema({"type": "string"})] | None = None
    max_chars: Annotated[int, Field(ge=1, le=100_000), INTEGER] = 24_000
    offset: Annotated[int, Field(ge=0, lt=10**9), INTEGER] | None = None


class Update(Model):
    workboard_id: Name
    action: Literal[BoardMove, "add_items", "cancel_item", "retry_item", "decide_gate"]
    item_key: Key | None = None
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


class Collect(Question):
    wait_sec: Wait = DEFAULT_WAIT_SEC
    idempotency_key: Name | None = None


class Preview(Model):
    objective: Prose
    scope: Literal["workspace", "brief"]
    brief: Prose | None = None
    agent: Name | None = None
    cwd: Folder | None = None
    model: Name | None = None
    timeout_sec: int | None = None
    allow_remote_egress: bool = False
    data_classification: DataClass | None = None


class WorkboardTools:
    def __init__(
        self,
        settings: CurrentSettings,
        boards: Workboards,
        recommendations: Recommendations,
        news: News,
        approvals: ApprovalTools,
        providers: HostsProviders,
    ) -> None:
        self._providers = providers
        self._approvals = approvals
        self._settings = settings
        self._boards = boards
        self._recommendations = recommendations
        self._news = news

    def table(self) -> list[Tool[Any]]:
        tool = partial(Tool[Any], toolset="workboards")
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
            tool(
                name="collect_recommendations",
                description="Rank independent read-only advice from 2-4 agents.",
                arguments=Collect,
                handler=self._collect,
                remote_arguments=("scope", "brief"),
            ),
            tool(
                name="preview_recommendation_approval",
                description="Show exactly what asking Manus about a brief would send. Sends nothing.",
                arguments=Preview,
                handler=self._preview,
                read_only=True,
                remote=True,
            ),
        ]

    async def _create(self, call: Call, asked: Create) -> Json:
        project, cwd = await self._news.project(call.host), await self._cwd(call, asked.cwd)
        board_id = _new_id(project, "workboard", asked.idempotency_key)
        asked = asked.model_copy(update={"items": _allowed(call, asked.items)})
        return views.overview(
            await self._boards.create(
                board_id, asked, project=project, cwd=cwd, is_default=not asked.cwd and cwd != call.host.cwd
            )
        )

    async def _run(self, call: Call, asked: Run) -> Json:
        project = await self._news.project(call.host)
        board = await self._boards.get(asked.workboard_id)
        _allowed(call, [item.plan for item in board.items if asked.item_key in (None, item.key)])
        await self._news.follow(call.host, board.id)
        await self._providers.choose(project, call.host.provider_variables)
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
        if board.project == await self._news.project(call.host):
            await self._news.follow(call.host, board_id)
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

    async def _collect(self, call: Call, asked: Collect) -> Json:
        project, cwd = await self._news.project(call.host), await self._cwd(call, asked.cwd)
        id = _new_id(project, "recommendations", asked.idempotency_key)
        await self._news.follow(call.host, id)
        await self._providers.choose(project, call.host.provider_variables)
        result = await self._recommendations.collect(
            id, named_inputs(call.host.cwd, asked), project=project, cwd=cwd, wait_sec=asked.wait_sec, ask=call.ask
        )
        if result["status"] != "running":
            await self._news.told(call.host, project, id, NEWS_KEY)
        return result

    async def _preview(self, call: Call, asked: Preview) -> Json:
        digest = sha256(to_json(asked.model_dump(include={"objective", "scope", "brief"})))
        about = {"scope": asked.scope, "brief_sha256": asked.brief and sha256(asked.brief.strip())}
        if not asked.agent:
            return {**about, "payload_sha256": digest, "approval_scope": None}
        if asked.scope != "brief":
            raise EvexError("RECOMMENDATION_REMOTE_BRIEF_REQUIRED", "Only a brief needs approval. Use the scope brief.")
        target = asked.model_dump(include=set(Target.model_fields))
        question = Question.parse({**asked.model_dump(include=set(Question.model_fields)), "targets": [target]})
        project, cwd = await self._news.project(call.host), await self._cwd(call, asked.cwd)
        preview = await self._approvals.preview(await self._recommendations.plan(question, project=project, cwd=cwd))
        return {**about, "recommendation_payload_sha256": digest, **preview}

    async def _with_item(self, board: Board, item_key: str) -> Json:
        return {**views.summary(board), "item": await self._boards.item_detail(board, board.item(item_key))}

    async def _told(self, call: Call, board: Board) -> Json:
        """The overview says all that the board's latest news does, so `wait` need not repeat it."""
        await self._news.told(call.host, board.project, board.id, board.news_key)
        return views.overview(board)

    async def _cwd(self, call: Call, asked: str | None) -> Path:
        return await asyncio.to_thread(named_cwd, self._settings(), call.host.cwd, asked)


def _allowed(call: Call, plans: Sequence[ItemPlan]) -> tuple[ItemPlan, ...]:
    """With their paths in full."""
    call.require("workspace-write" if any(plan.writes for plan in plans) else "read-only")
    return tuple(named_inputs(call.host.cwd, plan) for plan in plans)


def _new_id(project: str, kind: str, key: str | None) -> str:
    return str(uuid5(UUID(project), f"{kind}/{key}") if key else uuid4())
