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
from evex.web.dashboard.sign_in import SignIn
from evex.web.guards import Refusal, read_model

_MAX_BYTES = 2**16
_BY = "a person, in the dashboard"


class _Subject(Model):
    id: Key


class _Answer(_Subject):
    key: Key  # the same for a second click, which then does nothing
    text: Annotated[str, Field(max_length=10_000)] = ""
    option: Annotated[str, Field(max_length=1)] = ""


class _Move(_Subject):
    move: Literal["pause", "resume", "cancel"]


class _Gate(_Subject):
    item_key: Key
    decision: Literal["approved", "rejected"]


class _Verdict(_Subject):
    verdict: Verdict


class Actions:
    def __init__(self, service: Service, sign_in: SignIn) -> None:
        self._service = service
        self._sign_in = sign_in
        self._table: dict[str, tuple[type[Model], Callable[[Any], Awaitable[object]]]] = {
            "decide-approval": (_Verdict, self._decide_approval),
            "resume-child": (_Answer, self._resume_child),
            "cancel-child": (_Subject, self._cancel_child),
            "cancel-session": (_Subject, self._cancel_session),
            "move-board": (_Move, self._move_board),
            "decide-gate": (_Gate, self._decide_gate),
        }

    async def perform(self, request: Request) -> Response:
        self._sign_in.require_person(request)
        response, name = Response(status_code=204), request.path_params["name"]
        if name == "sign-out":
            self._sign_in.farewell(response)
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
        await local_of(self._service).approvals.decide(decision.id, decision.verdict, by="dashboard")

    async def _resume_child(self, answer: _Answer) -> None:
        child = await find_child(self._service, answer.id)
        facts = {"from": _BY, "answer": answer.option, "text": answer.text}
        context = {name: value for name, value in facts.items() if value}
        await self._service.missions.resume(child.main_id, child.task_key, f"dashboard:{answer.key}", context)

    async def _cancel_child(self, subject: _Subject) -> None:
        child = await find_child(self._service, subject.id)
        await self._service.missions.cancel_for_person(child, f"Canceled by {_BY}.")

    async def _cancel_session(self, subject: _Subject) -> None:
        sessions = local_of(self._service).sessions
        await sessions.cancel((await sessions.session_of(None, subject.id)).id)

    async def _move_board(self, move: _Move) -> None:
        await planning_of(self._service).boards.move(move.id, move.move, f"By {_BY}.")

    async def _decide_gate(self, gate: _Gate) -> None:
        await planning_of(self._service).boards.decide_gate(gate.id, gate.item_key, gate.decision, by=_BY, reason=None)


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
