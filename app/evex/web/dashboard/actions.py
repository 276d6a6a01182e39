"""What a person can do from a page. Each action calls the use case that its tool calls."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from evex.core.approvals import Verdict
from evex.core.errors import EvexError
from evex.core.messages import Key
from evex.core.missions import Child
from evex.core.model import Model
from evex.service import Service
from evex.service.local import Local
from evex.service.workboards import Planning
from evex.web.dashboard import versions
from evex.web.dashboard.sign_in import SignIn
from evex.web.dashboard.state import State
from evex.web.guards import Refusal, read_model

_MAX_BYTES = 2**16
_BY = "a person, in the dashboard"


class _Subject(Model):
    id: Key


class _Drawn(_Subject):
    version: Key


class _Answer(_Drawn):
    text: Annotated[str, Field(max_length=10_000)] = ""
    option: Annotated[str, Field(max_length=1)] = ""


class _Move(_Drawn):
    move: Literal["pause", "resume", "cancel"]


class _Gate(_Subject):
    item_key: Key  # a gate is decided once, so it has one version
    decision: Literal["approved", "rejected"]


class _Verdict(_Drawn):
    verdict: Verdict


class Actions:
    def __init__(self, service: Service, state: State, sign_in: SignIn) -> None:
        self._service = service
        self._state = state
        self._sign_in = sign_in
        self._table: dict[str, tuple[type[Model], Callable[[Any], Awaitable[object]]]] = {
            "decide-approval": (_Verdict, self._decide_approval),
            "resume-child": (_Answer, self._resume_child),
            "cancel-child": (_Drawn, self._cancel_child),
            "cancel-session": (_Drawn, self._cancel_session),
            "move-board": (_Move, self._move_board),
            "decide-gate": (_Gate, self._decide_gate),
        }

    async def perform(self, request: Request) -> Response:
        visit = await self._sign_in.require_person(request)
        response, name = Response(status_code=204), request.path_params["name"]
        if name == "sign-out":
            await self._sign_in.farewell(visit, response)
            return response
        if name not in self._table:
            raise Refusal(404, EvexError("UNKNOWN_ACTION", "There is no such action. Reload the page."))
        arguments, action = self._table[name]
        try:
            await action(await read_model(request, arguments, _MAX_BYTES))
        except EvexError as error:
            raise Refusal(409, error) from None
        return response

    async def _decide_approval(self, decision: _Verdict) -> None:
        approvals = local_of(self._service).approvals
        _require_current(decision, versions.of_approval(await approvals.show(decision.id)))
        await approvals.decide(decision.id, decision.verdict, by="dashboard")

    async def _resume_child(self, answer: _Answer) -> None:
        asked = await self._service.missions.questions.of((await find_child(self._service, answer.id)).id)
        if asked and asked.answered_by and asked.message_id == answer.version:
            raise asked.refusal()
        child = await self._child_as_drawn(answer)
        facts = {"from": _BY, "answer": answer.option, "text": answer.text}
        context = {name: value for name, value in facts.items() if value}
        # Of two answers that arrive together, the key lets one through.
        await self._service.missions.resume_for_person(child, f"dashboard:{answer.version}", context)

    async def _cancel_child(self, drawn: _Drawn) -> None:
        await self._service.missions.cancel_for_person(await self._child_as_drawn(drawn))

    async def _cancel_session(self, drawn: _Drawn) -> None:
        sessions = local_of(self._service).sessions
        session = await sessions.session_of(None, drawn.id)
        _require_current(drawn, versions.of_session(session))
        await sessions.cancel(session.id)

    async def _move_board(self, move: _Move) -> None:
        boards = planning_of(self._service).boards
        _require_current(move, versions.of_board(await boards.get(move.id)))
        await boards.move(move.id, move.move, f"By {_BY}.")

    async def _decide_gate(self, gate: _Gate) -> None:
        await planning_of(self._service).boards.decide_gate(gate.id, gate.item_key, gate.decision, by=_BY, reason=None)

    async def _child_as_drawn(self, drawn: _Drawn) -> Child:
        rows = (await self._state.picture()).children
        child = await find_child(self._service, drawn.id)
        _require_current(drawn, next((versions.of_child(row) for row in rows if row["id"] == child.id), None))
        return child


def _require_current(drawn: _Drawn, version: str | None) -> None:
    if drawn.version != version:
        raise EvexError("PAGE_OUTDATED", "That changed after the page showed it, so nothing was done. Look again.")


async def find_child(service: Service, child_id: str) -> Child:
    overview = service.missions.overview
    await overview.refresh()
    if child_id not in overview.sightings:
        raise EvexError("UNKNOWN_CHILD", "There is no such Child. Go back to the overview.")
    return overview.sightings[child_id].child


def local_of(service: Service) -> Local:
    if service.local is None:
        raise EvexError("NOT_CONFIGURED", "The local path is off. Run `evex setup --root DIR`.")
    return service.local


def planning_of(service: Service) -> Planning:
    local_of(service)
    assert service.planning
    return service.planning
