"""Works out exactly what a remote turn would send. Planning makes no request and changes nothing."""

import time
from dataclasses import dataclass, replace
from uuid import uuid4

from evex.core.consent import Consent, Cost, DataClass
from evex.core.errors import EvexError
from evex.core.model import Json
from evex.core.sizes import to_json
from evex.manus.backend import Manus
from evex.manus.rules.approvals import PAID, Category, Envelope, Proposal, Scope, refuse_secrets
from evex.manus.rules.requests import DECISIONS, MAX_PROMPT_BYTES, TAKES_MESSAGE, DecisionName, ManusRequest, Verb
from evex.settings import CurrentSettings
from evex.turns.continuity import History, history_for
from evex.turns.records import Continuity, Draft, Session, TurnRequest
from evex.turns.service import Turns

_NOTHING_EXTRA: Json = {"connectors": [], "force_skills": [], "task_references": []}


@dataclass(frozen=True, kw_only=True)
class ManusPlan:
    request: TurnRequest
    draft: Draft
    continuity: Continuity
    call: ManusRequest
    proposal: Proposal | None = None  # None only reads


class Planner:
    def __init__(self, settings: CurrentSettings, turns: Turns, manus: Manus) -> None:
        self._settings = settings
        self._turns = turns
        self._manus = manus

    async def message(self, request: TurnRequest, consent: Consent) -> ManusPlan:
        """A first turn, a follow-up or a handoff."""
        request, draft, data_class = await self._admitted(request, consent)
        last = await self._manus.calls.last_sent(draft.session_id)
        resumable = bool(last and last.state in TAKES_MESSAGE)
        if last and last.can("reopen") and not resumable:
            code = "WAITING_ACTION_REQUIRES_CONFIRMATION" if last.state == "waiting" else "RECONCILIATION_REQUIRED"
            raise EvexError(f"MANUS_{code}", f"No message can be sent while the task is {last.state}. {last.advice}")
        context = await self._fitted_context(request, draft, resumable)
        text = context.transcript + request.prompt
        await self._manus.preflight(text)
        refuse_secrets(text)
        body: Json = {"message": {"content": text, **_NOTHING_EXTRA}, "agent_profile": draft.model}
        interactive = self._settings().agents.manus.interactive
        if context.native_id:
            body |= {"task_id": context.native_id, "clear_connectors": True}
        else:
            # The title is how the task is found again if the answer to the POST is lost.
            body |= {"title": f"EVEX {uuid4()}", "share_visibility": "private", "interactive_mode": interactive}
        call = self._call("task.sendMessage" if context.native_id else "task.create", body, data_class, request)
        terms = {
            "model": draft.model,
            "timeout_sec": float(call.timeout_sec),
            "continuity": context.continuity,
            "context_delta_applied": bool(context.native_id and context.transcript),
            "interactive": interactive,
        }
        names = "delegate_task", f"delegate:{draft.agent}"
        proposal = _proposal(names, draft, call, text, terms, PAID, consent.cost)
        return ManusPlan(request=request, draft=draft, continuity=context.continuity, call=call, proposal=proposal)

    async def decision(self, request: TurnRequest, consent: Consent, event_id: str, name: DecisionName) -> ManusPlan:
        waiting = await self.waiting(request.session_id or "")
        assert waiting.action
        request, draft, data_class = await self._admitted(await self._as_before(request, waiting), consent)
        action, decision = waiting.action, DECISIONS[name]
        if event_id != action.event_id:
            raise EvexError(
                "MANUS_WAITING_ACTION_STALE", "Manus waits for another event. See get_manus_waiting_action."
            )
        if not action.decisions:
            raise EvexError("MANUS_WAITING_ACTION_UNSUPPORTED", f"It waits for {action.event_type}. {waiting.advice}")
        if name not in action.decisions:
            fitting = " or ".join(action.decisions)
            raise EvexError("MANUS_CONFIRMATION_INPUT_DENIED", f"{name} is no answer to that. Use {fitting}.")
        body = {"task_id": waiting.task_id, "event_id": event_id, "input": decision.input}
        call = self._call("task.confirmAction", body, data_class, request).model_copy(update={"action": action})
        names = "manus_confirm_action", f"confirm:{action.event_type}"
        terms = {"decision": name, **action.model_dump()}
        proposal = _proposal(names, draft, call, to_json(decision.input), terms, decision.category, consent.cost)
        proposal = replace(proposal, charged=decision.charged)
        if decision.category == PAID and not decision.charged:
            proposal = replace(proposal, cost=Cost(amount=0))
        return ManusPlan(request=request, draft=draft, continuity="native-resume", call=call, proposal=proposal)

    async def rereading(self, request: TurnRequest, consent: Consent) -> ManusPlan:
        session = await self._idle(request.session_id or "")
        last = await self._manus.calls.last_sent(session.id)
        if not (last and last.can("reopen")):
            raise EvexError("MANUS_RECONCILIATION_TASK_MISSING", "The session has no Manus task to read. Send it one.")
        # Whoever owns the session: nothing else could fetch the answer of a recommendation that was cut short.
        request = replace(await self._as_before(request, last), owner=session.owner)
        request, draft, _ = await self._admitted(request, consent)
        call = last.after("reopen", timeout_sec=request.timeout_sec)
        return ManusPlan(request=request, draft=draft, continuity="native-resume", call=call)

    async def waiting(self, session_id: str) -> ManusRequest:
        last = await self._manus.calls.last_sent((await self._idle(session_id)).id)
        if not (last and last.state == "waiting"):
            advice = (last and last.advice) or "Continue the session instead."
            raise EvexError("MANUS_WAITING_ACTION_MISSING", f"No Manus task of it waits for a decision. {advice}")
        return last

    async def _admitted(self, request: TurnRequest, consent: Consent) -> tuple[TurnRequest, Draft, DataClass]:
        settings = self._settings()
        request = replace(request, sandbox=request.sandbox or "read-only")
        draft = await self._turns.draft(request, remote=True)
        if not self._turns.agents.is_remote(draft.agent):
            raise EvexError(
                "APPROVAL_PREVIEW_NOT_REMOTE", f"{draft.agent} is local and needs no approval. Just call it."
            )
        if request.session_id:
            await self._idle(request.session_id)
            if consent.expected_session_revision not in (None, draft.index):
                raise session_moved()
        data_class = settings.policy.remote_egress.require(
            draft.agent, draft.cwd, consent=consent.allow_remote_egress, data_class=consent.data_classification
        )
        await self._manus.preflight()
        draft = replace(draft, model=self._manus.profile(draft.model))
        seconds = request.timeout_sec or settings.defaults.timeout_sec
        return replace(request, agent=draft.agent, model=draft.model, timeout_sec=seconds), draft, data_class

    async def _idle(self, session_id: str) -> Session:
        session = await self._turns.store.session(session_id)
        if session.revision != session.turns:
            raise EvexError("SESSION_BUSY", "What would be sent depends on a turn that has not ended. Call wait first.")
        return session

    async def _as_before(self, request: TurnRequest, call: ManusRequest) -> TurnRequest:
        """A later follow-up resumes the task only if this turn has the same model."""
        turn = await self._turns.store.turn(call.session_id, call.turn)
        return replace(request, agent=turn.agent, model=turn.model)

    async def _fitted_context(self, request: TurnRequest, draft: Draft, resumable: bool) -> History:
        room = MAX_PROMPT_BYTES - _utf8_bytes(request.prompt)
        if room >= 0:
            most = min(room, self._settings().handoff_max_chars)
            context = await history_for(
                self._turns.store, draft, max_chars=most, may_resume=resumable, size=_utf8_bytes
            )
            if context.transcript or not context.behind:
                return context
        raise EvexError(
            "PROMPT_TOO_LARGE",
            f"Manus takes {MAX_PROMPT_BYTES} bytes of UTF-8, earlier turns included, and this prompt alone has "
            f"{MAX_PROMPT_BYTES - room}. Shorten it.",
        )

    def _call(self, verb: Verb, body: Json, data_class: DataClass, request: TurnRequest) -> ManusRequest:
        return ManusRequest(
            verb=verb,
            body=body,
            task_id=body.get("task_id"),
            provider=self._manus.provider,
            data_classification=data_class,
            cleared_at=time.time(),
            timeout_sec=request.timeout_sec or 0,
        )


def session_moved() -> EvexError:
    return EvexError("SESSION_REVISION_MISMATCH", "The session has had another turn since. Read it, then call again.")


def _proposal(
    names: tuple[str, str], draft: Draft, call: ManusRequest, text: str, terms: Json, category: Category, cost: Cost
) -> Proposal:
    where = {"session_id": draft.session_id, "session_revision": draft.index} if draft.session_id else {}
    provider = dict(call.provider)
    envelope = Envelope(destination=provider.pop("provider_endpoint"), text=text, terms={**terms, **where, **provider})
    scope = Scope(
        subject=f"agent-bridge:{names[0]}",
        action=names[1],
        data_classification=call.data_classification,
        root=str(draft.cwd),
        agent=draft.agent,
        payload_sha256=envelope.digest,
    )
    return Proposal(scope=scope, envelope=envelope, categories=("remote_egress", category), cost=cost)


def _utf8_bytes(text: str) -> int:
    return len(text.encode(errors="replace"))
