"""Clears remote turns: a person's approval, the reservation and the stored turn, all in one transaction."""

import shlex
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from evex.core.consent import Ask, Consent, Cost
from evex.core.errors import EvexError
from evex.manus.approvals.service import Approvals
from evex.manus.backend import Manus
from evex.manus.plans import ManusPlan, Planner, session_moved
from evex.manus.rules.approvals import DEFAULT_LIFETIME_SEC, PAID, Proposal
from evex.manus.rules.requests import DECISIONS, DecisionName, ManusRequest
from evex.manus.store import save_call
from evex.manus.task import Moved
from evex.settings import CurrentSettings
from evex.system.database import Connection
from evex.turns.records import ApprovedRequest, Draft, Turn, TurnRequest
from evex.turns.service import Turns

_LEAST_TIME_AFTER_RESTART_SEC = 60  # enough to read an answer that came while no daemon ran

JoinedWrite = Callable[[Connection], None]


class ManusTurns:
    def __init__(self, settings: CurrentSettings, turns: Turns, approvals: Approvals, manus: Manus) -> None:
        self.planner = Planner(settings, turns, manus)
        self._settings = settings
        self._turns = turns
        self._approvals = approvals
        self._manus = manus

    async def start(self, request: TurnRequest, consent: Consent, ask: Ask, *, also: JoinedWrite | None = None) -> Turn:
        """`also` joins the transaction that stores the turn."""
        return await self._clear(request, partial(self.planner.message, request, consent), consent, ask, also)

    async def confirm(
        self, request: TurnRequest, consent: Consent, ask: Ask, event_id: str, name: DecisionName
    ) -> Turn:
        _require_fitting_cost(name, consent.cost)
        return await self._clear(
            request, partial(self.planner.decision, request, consent, event_id, name), consent, ask
        )

    async def reconcile(self, request: TurnRequest, consent: Consent) -> Turn:
        if turn := await self._turns.repeated(request):
            return turn
        plan = await self.planner.rereading(request, consent)
        if (last := await self._manus.calls.last_sent(plan.draft.session_id)) and last.state == "stopped":
            with suppress(Moved):
                await self._manus.require_ready(last.task_id or "", None)
                raise EvexError("MANUS_RECONCILIATION_NOT_REQUIRED", "The task has stopped. Continue the session.")
        return await self._launch(request, plan, lambda db: None)

    def still_pending(self, approval_id: str) -> EvexError:
        file = self._settings().file
        command = shlex.join(["evex", "approve", approval_id, *(["--config", str(file)] if file else [])])
        return EvexError(
            "APPROVAL_REQUIRED",
            "Nothing was sent: a person must approve this first, and you cannot. "
            f"Ask the user to run `{command}` in their own terminal, then make the same call again.",
        )

    async def _clear(
        self,
        request: TurnRequest,
        planned: Callable[[], Awaitable[ManusPlan]],
        consent: Consent,
        ask: Ask,
        also: JoinedWrite | None = None,
    ) -> Turn:
        if turn := await self._turns.repeated(request):
            return turn
        plan, ids = await planned(), consent.approval_ids
        if not ids:
            assert plan.proposal
            ids = await self._approved(plan.proposal, request.project, ask)
            plan = await planned()  # a person takes time, in which the session or the config can change
        proposal = plan.proposal
        assert proposal
        await self._approvals.check(ids, proposal)
        if plan.call.task_id:
            await self._manus.require_ready(plan.call.task_id, plan.call.action)

        def spend(db: Connection) -> None:
            self._approvals.spend(db, ids, proposal)
            if also:
                also(db)

        return await self._launch(request, plan, spend)

    async def _approved(self, proposal: Proposal, project: str, ask: Ask) -> list[str]:
        found = await self._approvals.find_or_request(proposal, project=project)
        for bundle, approval_id in {each.bundle: each.id for each in found}.items():
            await self._approvals.ask(bundle, ask)
            state = (await self._approvals.get(approval_id)).state
            if state == "pending":
                raise self.still_pending(bundle)
            if state in ("denied", "canceled"):
                raise EvexError("APPROVAL_DENIED", "The user said no, and nothing was sent. Do not ask again unbidden.")
        return [each.id for each in found]

    async def _launch(self, asked: TurnRequest, plan: ManusPlan, change: JoinedWrite) -> Turn:
        def commit(db: Connection, turn: Turn) -> None:
            if turn.index != plan.draft.index:
                raise session_moved()
            change(db)
            place = {} if plan.call.session_id else {"session_id": turn.session_id, "turn": turn.index}
            save_call(db, plan.call.model_copy(update={**place, "watcher": turn.index}))

        approved = ApprovedRequest(
            continuity=plan.continuity,
            permit=partial(self._permit, plan.draft, plan.call),
            commit=commit,
            fingerprint=asked.fingerprint,
        )
        return await self._turns.start(replace(plan.request, approved=approved))

    async def _permit(self, turn: Turn | Draft, call: ManusRequest) -> None:
        """The last word before each POST: the user may have narrowed the config since approving."""
        self._turns.agents.get(turn.agent, remote=True)
        egress = self._settings().policy.remote_egress
        egress.require(turn.agent, turn.cwd, consent=True, data_class=call.data_classification)
        await self._manus.preflight()
        if call.provider != self._manus.provider:
            raise EvexError(
                "APPROVAL_SCOPE_MISMATCH", "The Manus settings have changed since the approval. Call again."
            )
        await self._approvals.seal_departure()

    async def resume_after_restart(self, turn: Turn) -> TurnRequest | None:
        """A task goes on at Manus whatever becomes of the daemon, so its turn does too."""
        if not (call := await self._manus.calls.watched_by(*turn.id)):
            return None
        if call.can("reopen"):  # the task's end was stored, and the turn's was not
            await self._manus.calls.save(call := call.after("reopen"))
        stale = call.state == "cleared" and time.time() > call.cleared_at + DEFAULT_LIFETIME_SEC
        if stale or not call.can("leave"):
            return None
        left = call.timeout_sec - (time.time() - turn.started_at if turn.started_at else 0)
        approved = ApprovedRequest(continuity=turn.continuity or "new", permit=partial(self._permit, turn, call))
        seconds = max(left, _LEAST_TIME_AFTER_RESTART_SEC)
        return TurnRequest(prompt="", project=turn.project, timeout_sec=seconds, approved=approved)


def _require_fitting_cost(name: DecisionName, cost: Cost) -> None:
    decision = DECISIONS[name]
    if decision.charged and not cost.amount:
        raise EvexError("APPROVAL_BOUNDED_COST_REQUIRED", f"{name} costs money. Pass the most as estimated_cost.")
    is_free = cost == Cost() or (decision.category == PAID and cost == Cost(amount=0))
    if not (decision.charged or is_free):
        raise EvexError("APPROVAL_COST_NOT_APPLICABLE", f"{name} spends nothing. Leave estimated_cost out.")
