"""The tools that preview, request and list approvals. None takes a decision as an argument."""

import asyncio
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from evex.core.consent import Amount, Cost, DataClass
from evex.core.errors import EvexError
from evex.core.model import Json, Model
from evex.core.operations import Call, NoArguments, Operation
from evex.core.sizes import fitting_items
from evex.inbox.tools import Id
from evex.manus.approvals.service import Approvals
from evex.manus.approvals.views import for_model
from evex.manus.plans import ManusPlan
from evex.manus.rules.approvals import DEFAULT_LIFETIME_SEC, ApprovalState, Category, Envelope, Proposal, Scope, sha256
from evex.manus.turns import ManusTurns
from evex.settings import CurrentSettings
from evex.system.cwd import checked_cwd, named_cwd
from evex.turns.tools import Count, ShortText

_PREVIEWS_KEPT = 256
_MAX_PAYLOAD_CHARS = 8192  # a person has to read it

_Label = Annotated[str, Field(min_length=1, max_length=500)]


class RequestApproval(Model):
    category: Category
    subject: _Label
    action: _Label
    data_classification: DataClass
    agent: Id
    requested_by: Id
    reason: str = Field(min_length=1, max_length=4000)
    root: ShortText | None = None
    payload: str | None = Field(None, min_length=1, max_length=_MAX_PAYLOAD_CHARS)
    payload_sha256: str | None = Field(None, pattern="^[0-9a-f]{64}$", description="From a preview")
    expires_in_sec: int = Field(DEFAULT_LIFETIME_SEC, ge=30, le=2_592_000)
    estimated_cost: Amount | None = None
    currency: str = Field("USD", pattern="^[A-Za-z]{3}$")
    consume_once: Literal[True] = True
    max_uses: Literal[1] = 1

    @model_validator(mode="after")
    def _one_payload(self) -> Self:
        if bool(self.payload) == bool(self.payload_sha256):
            raise ValueError("give exactly one of payload and payload_sha256")
        return self


class OneApproval(Model):
    approval_id: Id


class ListApprovals(Model):
    state: ApprovalState | None = None
    category: Category | None = None
    subject: str | None = Field(None, max_length=500)
    agent: str | None = Field(None, max_length=200)
    limit: int = Field(50, ge=1, le=200)
    offset: Count = 0


class ApprovalTools:
    def __init__(self, settings: CurrentSettings, approvals: Approvals, remote: ManusTurns) -> None:
        self._settings = settings
        self._approvals = approvals
        self._remote = remote
        self._previewed: dict[str, Envelope] = {}  # so that a request by hash can show the person the text

    def table(self) -> list[Operation[Any]]:
        tool = partial(Operation[Any], toolsets=("delegation", "workboards"), remote=True)
        return [
            tool(
                name="request_approval",
                description="File one single-use request, with a preview's approval_scope. Rarely needed: a remote "
                "call with no approval_ids files its own.",
                arguments=RequestApproval,
                handler=self._request,
            ),
            tool(
                name="decide_approval",
                description="Ask the user to decide a pending approval. You cannot decide one.",
                arguments=OneApproval,
                handler=self._decide,
            ),
            tool(
                name="list_approvals",
                description="List approvals, newest first.",
                arguments=ListApprovals,
                handler=self._list,
                read_only=True,
            ),
            tool(
                name="get_budget_status",
                description="Show how much of the spending cap is left.",
                arguments=NoArguments,
                handler=self._budget,
                read_only=True,
            ),
        ]

    async def preview(self, plan: ManusPlan) -> Json:
        proposal, draft = plan.proposal, plan.draft
        assert proposal
        envelope, digest = proposal.envelope, proposal.scope.payload_sha256
        self._previewed.pop(digest, None)
        self._previewed[digest] = envelope
        if len(self._previewed) > _PREVIEWS_KEPT:
            del self._previewed[next(iter(self._previewed))]
        return {
            "approval_scope": proposal.scope.model_dump(),
            "required_categories": list(proposal.categories),
            "payload_sha256": digest,
            "prompt_sha256": sha256(envelope.text),
            "continuity": plan.continuity,
            "context_delta_applied": envelope.terms.get("context_delta_applied", False),
            "session_revision": draft.index if draft.session_id else None,
            "cwd": str(draft.cwd),
            "agent": draft.agent,
            "execution_envelope": envelope.model_dump(),
            "budget": await self._approvals.budget(),
        }

    async def _request(self, call: Call, asked: RequestApproval) -> Json:
        envelope = self._previewed.get(asked.payload_sha256 or "")
        if asked.payload:
            envelope = Envelope(destination=None, text=asked.payload, terms={})
        if envelope is None:
            raise EvexError(
                "APPROVAL_PAYLOAD_REQUIRED",
                "The user must see the text, and no recent preview has that hash. Preview again, then call again.",
            )

        root = await named_cwd(self._settings(), call.host.cwd, asked.root)
        scope = Scope(
            **asked.model_dump(include={"subject", "action", "data_classification", "agent"}),
            root=str(await asyncio.to_thread(checked_cwd, self._settings(), root)),
            payload_sha256=asked.payload_sha256 or sha256(envelope.text),
        )
        cost = Cost(amount=asked.estimated_cost, currency=asked.currency.upper())
        [approval] = await self._approvals.request(
            Proposal(scope=scope, envelope=envelope, categories=(asked.category,), cost=cost),
            project=call.main.id,
            by=asked.requested_by,
            reason=asked.reason,
            lifetime_sec=asked.expires_in_sec,
        )
        return {"approval": for_model(approval)}

    async def _decide(self, call: Call, asked: OneApproval) -> Json:
        await self._approvals.ask(asked.approval_id, call.ask)
        approval = await self._approvals.get(asked.approval_id)
        if approval.state == "pending":
            raise self._remote.still_pending(approval.id)
        return {"approval": for_model(approval)}

    async def _list(self, call: Call, asked: ListApprovals) -> Json:
        filters = {name: value for name, value in asked.model_dump(exclude={"limit", "offset"}).items() if value}
        found = await self._approvals.search(filters, limit=asked.limit + 1, offset=asked.offset)
        shown = fitting_items(map(for_model, found[: asked.limit]))
        return {"approvals": shown, "next_offset": asked.offset + len(shown) if len(shown) < len(found) else None}

    async def _budget(self, call: Call, asked: NoArguments) -> Json:
        return {"budget": await self._approvals.budget()}
