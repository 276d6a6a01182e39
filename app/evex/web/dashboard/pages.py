"""Gathers the facts of each page."""

import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import wraps
from urllib.parse import parse_qs

from starlette.requests import Request
from starlette.responses import Response

from evex.core.errors import EvexError, Unavailable
from evex.core.model import Json
from evex.providers.local.records import OWNER_PREFIX
from evex.service import Service
from evex.web.dashboard import graph
from evex.web.dashboard.actions import find_child, local_of, planning_of
from evex.web.dashboard.render import page
from evex.web.dashboard.sign_in import SignIn
from evex.web.dashboard.state import Picture, State
from evex.web.guards import is_host_token, read_body

_CHILDREN_A_PAGE, _SESSIONS_A_PAGE, _TURNS_A_PAGE = 100, 50, 10
_CONCERNS_SHOWN = 20
_TEXT_CHARS, _DIFF_CHARS = 20_000, 200_000
_FAILED_TURNS = ("failed", "timed_out", "interrupted", "waiting")
_FAILURE_SHOWN_SEC = 86400  # a session cannot be dismissed, so its failure lapses
_URGENCY = {"question": 0, "failure": 1, "violation": 2}

Page = Callable[["Pages", Request], Awaitable[Response]]


def _for_operators(show: Page) -> Page:
    @wraps(show)
    async def guarded(pages: "Pages", request: Request) -> Response:
        if not await pages.door.may_read(request):
            return await pages.ask_to_sign_in(request)
        try:
            return await show(pages, request)
        except EvexError as error:
            return await page(request, "fault.html", 503 if isinstance(error, Unavailable) else 404, error=error)

    return guarded


class Pages:
    def __init__(self, service: Service, state: State, door: SignIn) -> None:
        self._service = service
        self._state = state
        self.door = door

    async def sign_in(self, request: Request) -> Response:
        if request.method == "POST":
            [token, *_] = parse_qs((await read_body(request, 4096)).decode("latin-1")).get("token", [""])
            admitted, why_not = is_host_token(self._service.settings, token.strip()), "That is not the host token."
        elif code := request.query_params.get("code"):
            admitted, why_not = self.door.redeem(code), "That link has been used, or is too old."
        else:
            admitted, why_not = False, None
        return self.door.welcome(request) if admitted else await self.ask_to_sign_in(request, why_not)

    async def ask_to_sign_in(self, request: Request, why: str | None = None) -> Response:
        takes_token, local = self._service.settings.secrets.host_token is not None, self._service.local is not None
        return await page(request, "sign_in.html", 401, why=why, takes_token=takes_token, local=local)

    @_for_operators
    async def overview(self, request: Request) -> Response:
        picture, number = await self._state.picture(), _page_number(request)
        rows = _as_tree(picture.children)
        shown = rows[number * _CHILDREN_A_PAGE :][:_CHILDREN_A_PAGE]
        trees = defaultdict(list)
        for row in shown:
            trees[row["root_id"]].append(row)
        return await page(
            request,
            "overview.html",
            **vars(picture),
            **_needs(picture),
            trees=trees,
            number=number,
            more=len(rows) > (number + 1) * _CHILDREN_A_PAGE,
            local=self._service.local is not None,
        )

    @_for_operators
    async def child(self, request: Request) -> Response:
        missions, picture = self._service.missions, await self._state.picture()
        child = await find_child(self._service, request.path_params["id"])
        messages = await missions.overview.messages(child)
        try:
            diff = await self._service.worktrees.diff(child.worktree, _DIFF_CHARS) if child.worktree.base_sha else ""
        except EvexError as error:
            diff = error.message
        latest_first, local = messages[::-1], self._service.local
        turns = await local.sessions.store.turns_of_owner(OWNER_PREFIX + child.id) if local else []
        return await page(
            request,
            "child.html",
            child=child,
            row=next((row for row in picture.children if row["id"] == child.id), None),
            below=[row for row in picture.children if row["main_id"] == child.id],
            mission=next((message["mission"] for message in messages if message["kind"] == "MISSION"), None),
            messages=[message for message in latest_first if message["kind"] != "MISSION"],
            evidence=next((message["evidence"] for message in latest_first if "evidence" in message), None),
            links={label: url for message in messages for label, url in message.get("links", {}).items()},
            conversation_url=missions.link(child),
            session_id=turns[0].session_id if turns else None,
            diff=diff,
        )

    @_for_operators
    async def sessions(self, request: Request) -> Response:
        number = _page_number(request)
        rows = await self._state.sessions(limit=_SESSIONS_A_PAGE + 1, offset=number * _SESSIONS_A_PAGE)
        return await page(
            request, "sessions.html", sessions=rows[:_SESSIONS_A_PAGE], number=number, more=len(rows) > _SESSIONS_A_PAGE
        )

    @_for_operators
    async def session(self, request: Request) -> Response:
        store, number = local_of(self._service).sessions.store, _page_number(request)
        session = await store.session(request.path_params["id"])
        stop = session.turns - number * _TURNS_A_PAGE
        turns = [
            (turn, *[await store.text(turn, text, max_chars=_TEXT_CHARS) for text in ("prompt", "output")])
            for turn in reversed(await store.turns(session.id, start=stop - _TURNS_A_PAGE, stop=stop))
        ]
        return await page(
            request,
            "session.html",
            session=session,
            turns=turns,
            number=number,
            more=stop > _TURNS_A_PAGE,
        )

    @_for_operators
    async def workboard(self, request: Request) -> Response:
        boards = planning_of(self._service).boards
        board = await boards.get(request.path_params["id"])
        return await page(
            request,
            "workboard.html",
            board=board,
            items={item.key: await boards.item_detail(board, item) for item in board.items},
            graph=graph.lay_out({item.key: item.plan.depends_on for item in board.items}),
            box=(graph.BOX_WIDTH, graph.BOX_HEIGHT),
        )


def _page_number(request: Request) -> int:
    text = request.query_params.get("page", "")
    return int(text) if text.isascii() and text.isdigit() and len(text) < 7 else 0


def _as_tree(children: list[Json]) -> list[Json]:
    """The Mains with the newest Children first, and each deputy followed by its own."""
    below = defaultdict(list)
    for row in children:
        below[row["main_id"]].append(row)
    roots = dict.fromkeys(row["root_id"] for row in children)
    return [row for root in roots for child in below[root] for row in (child, *below[child["id"]])]


def _needs(picture: Picture) -> Json:
    concerned = sorted(
        (row for row in picture.children if row["concern"]), key=lambda row: _URGENCY[row["concern"]["kind"]]
    )
    recently = time.time() - _FAILURE_SHOWN_SEC
    failed = [row for row in picture.sessions if row["status"] in _FAILED_TURNS and row["updated_at"] > recently]
    decisions = [(board, decision) for board in picture.workboards for decision in board["decisions"]]
    return {
        "concerned": concerned[:_CONCERNS_SHOWN],
        "more_concerned": max(len(concerned) - _CONCERNS_SHOWN, 0),
        "failed_sessions": failed,
        "decisions": decisions,
        "need_count": sum(approval["state"] == "pending" for approval in picture.approvals)
        + len(concerned)
        + len(failed)
        + len(decisions),
    }
