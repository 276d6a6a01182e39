"""The tools for what is particular to a Manus task: previews, waiting actions and reconciling."""

from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import Field

from evex.core.consent import Consent, DataClass
from evex.core.model import Json, Model
from evex.core.operations import Call, Operation
from evex.core.sandbox import Sandbox
from evex.inbox.tools import DEFAULT_WAIT_SEC, Id, WaitSec
from evex.manus.approvals.tools import ApprovalTools
from evex.manus.rules.requests import DecisionName
from evex.manus.turns import ManusTurns
from evex.settings.local import MAX_TURN_SEC
from evex.turns.records import TurnRequest
from evex.turns.service import Turns
from evex.turns.tools import Delegate, OneSession, Prompt, ShortText, TurnTools


class Egress(Model):
    allow_remote_egress: bool
    data_classification: DataClass

    @property
    def consent(self) -> Consent:
        return Consent(**{name: value for name, value in self if name in Consent.model_fields})


class PreviewTurn(Egress):
    agent: Id
    prompt: Prompt
    cwd: ShortText | None = None
    session_id: Id | None = None
    model: ShortText | None = None
    sandbox: Sandbox | None = None
    timeout_sec: int | None = Field(None, ge=1, le=MAX_TURN_SEC)


class Choice(OneSession):
    event_id: Id
    decision: DecisionName


class PreviewChoice(Choice, Egress):
    pass


class Starting(OneSession):
    timeout_sec: int | None = Field(None, ge=1, le=MAX_TURN_SEC)
    wait_sec: WaitSec = DEFAULT_WAIT_SEC
    idempotency_key: Id | None = None


class Confirm(Choice, Starting, Consent):
    pass


class Reconcile(Starting, Egress):
    timeout_sec: int | None = Field(120, ge=1, le=MAX_TURN_SEC)
    expected_session_revision: int | None = Field(None, ge=0)


class ManusTools:
    def __init__(self, turns: Turns, remote: ManusTurns, turn_tools: TurnTools, approvals: ApprovalTools) -> None:
        self._turns = turns
        self._remote = remote
        self._turn_tools = turn_tools
        self._approvals = approvals

    def table(self) -> list[Operation[Any]]:
        acting = partial(Operation[Any], toolsets=("delegation",), remote=True)
        reading = partial(acting, read_only=True)
        return [
            reading(
                name="preview_turn_approval",
                description="Show exactly what a Manus turn would send. Sends nothing.",
                arguments=PreviewTurn,
                handler=self._preview_turn,
            ),
            reading(
                name="get_manus_waiting_action",
                description="Show what a session's Manus task waits for, and the decisions that fit.",
                arguments=OneSession,
                handler=self._waiting,
            ),
            reading(
                name="preview_manus_confirmation",
                description="Show exactly what a decision would send. Sends nothing.",
                arguments=PreviewChoice,
                handler=self._preview_choice,
            ),
            acting(
                name="confirm_manus_action",
                description="Answer a waiting action, once the user approves. Only video_standard takes a cost.",
                arguments=Confirm,
                handler=self._confirm,
            ),
            acting(
                name="reconcile_manus_task",
                description="Read how a Manus task stands after a turn that was cut short. Needs no approval.",
                arguments=Reconcile,
                handler=self._reconcile,
            ),
        ]

    async def _preview_turn(self, call: Call, asked: PreviewTurn) -> Json:
        request = await self._turn_tools.request_to_delegate(call, Delegate(**dict(asked)))
        return await self._approvals.preview(await self._remote.planner.message(request, asked.consent))

    async def _waiting(self, call: Call, asked: OneSession) -> Json:
        waiting = await self._remote.planner.waiting(asked.session_id)
        session = await self._turns.store.session(asked.session_id)
        where = {"session_id": session.id, "session_revision": session.revision, "cwd": str(session.cwd)}
        return {**where, **waiting.standing}

    async def _preview_choice(self, call: Call, asked: PreviewChoice) -> Json:
        request = TurnRequest(prompt="", project=call.main.id, session_id=asked.session_id)
        plan = await self._remote.planner.decision(request, asked.consent, asked.event_id, asked.decision)
        return {**await self._waiting(call, asked), **await self._approvals.preview(plan)}

    async def _confirm(self, call: Call, asked: Confirm) -> Json:
        request = await self._request(call, asked, f"[Decision on {asked.event_id}: {asked.decision}]")
        starting = self._remote.confirm(request, asked, call.ask, asked.event_id, asked.decision)
        return await self._turn_tools.reply(call, starting, asked.wait_sec)

    async def _reconcile(self, call: Call, asked: Reconcile) -> Json:
        request = await self._request(call, asked, "[Read how the Manus task stands]")
        return await self._turn_tools.reply(call, self._remote.reconcile(request, asked.consent), asked.wait_sec)

    async def _request(self, call: Call, asked: Starting, note: str) -> TurnRequest:
        request = TurnRequest(prompt=note, project=call.main.id, session_id=asked.session_id)
        return replace(request, key=asked.idempotency_key, host=call.host, timeout_sec=asked.timeout_sec)
