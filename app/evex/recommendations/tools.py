"""The tools with which a local host asks several agents for their opinions."""

from functools import partial
from typing import Any, Literal

from evex.core.consent import DataClass
from evex.core.errors import EvexError
from evex.core.fields import Folder, Name, Prose
from evex.core.messages import new_id
from evex.core.model import Json, Model
from evex.core.operations import Call, Operation
from evex.core.sizes import to_json
from evex.inbox.hosts import HostInbox
from evex.inbox.tools import DEFAULT_WAIT_SEC, WaitNumber
from evex.manus.approvals.tools import ApprovalTools
from evex.manus.rules.approvals import sha256
from evex.recommendations.rules import Question, Target
from evex.recommendations.service import NEWS_KEY, Recommendations
from evex.settings import CurrentSettings
from evex.system.cwd import named_cwd, named_inputs


class Collect(Question):
    wait_sec: WaitNumber = DEFAULT_WAIT_SEC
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


class RecommendationTools:
    def __init__(
        self,
        settings: CurrentSettings,
        recommendations: Recommendations,
        inbox: HostInbox,
        approvals: ApprovalTools,
    ) -> None:
        self._settings = settings
        self._recommendations = recommendations
        self._inbox = inbox
        self._approvals = approvals

    def table(self) -> list[Operation[Any]]:
        tool = partial(Operation[Any], toolsets=("workboards",))
        return [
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

    async def _collect(self, call: Call, asked: Collect) -> Json:
        project, cwd = call.main.id, await named_cwd(self._settings(), call.host.cwd, asked.cwd)
        id = new_id(project, "recommendations", asked.idempotency_key)
        await call.main.follow(id)
        result = await self._recommendations.collect(
            id, named_inputs(call.host.cwd, asked), project=project, cwd=cwd, wait_sec=asked.wait_sec, ask=call.ask
        )
        if result["status"] != "running":
            await self._inbox.mark_sent(call.host, project, id, NEWS_KEY)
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
        project, cwd = call.main.id, await named_cwd(self._settings(), call.host.cwd, asked.cwd)
        preview = await self._approvals.preview(await self._recommendations.plan(question, project=project, cwd=cwd))
        return {**about, "recommendation_payload_sha256": digest, **preview}
