"""The tools of Mains and Children."""

import asyncio
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field

from evex.agents.inputs import checked_inputs
from evex.core.errors import EvexError
from evex.core.host import Host
from evex.core.messages import MAX_TEXT_CHARS, Facts, Key, digest
from evex.core.missions import ChildRequest, TaskKey
from evex.core.model import Json, Model
from evex.core.operations import Call, NoArguments, Operation
from evex.core.roles import READ_ONLY_ROLES
from evex.missions.check_names import hosts_checkout
from evex.missions.service import Missions
from evex.settings import CurrentSettings, Settings
from evex.system.cwd import default_cwd, named_inputs

Text = Annotated[str, Field(min_length=1, max_length=MAX_TEXT_CHARS)]
Line = Annotated[str, Field(min_length=1, max_length=2000)]
WebAddress = Annotated[str, Field(max_length=2000, pattern=r"^https?://[^\s/]\S*$")]


class Cancel(Model):
    task_key: TaskKey
    message_key: Key | None = None
    reason: Line | None = None


class Resume(Model):
    task_key: TaskKey
    message_key: Key
    context: Facts = Field(description="Facts, such as your answer. They never widen its authority")


class SendToParent(Model):
    message_key: Key = Field(description="New for each message; the same only to retry one")
    kind: Literal["RESULT", "NEEDS_INPUT"] = "RESULT"
    summary: Text
    data: Facts | None = None


class RequestDecision(Model):
    question: Text
    options: tuple[Line, ...] = Field(min_length=2, max_length=5)


class Links(Model):
    links: dict[Key, WebAddress] = Field(min_length=1, max_length=20, description="Label to http(s) URL")


def main_tools(missions: Missions, settings: CurrentSettings) -> list[Operation[Any]]:
    async def create_child(call: Call, request: ChildRequest) -> Json:
        if isinstance(call.caller, Host):
            request = await asyncio.to_thread(_as_the_host_means_it, settings(), call.caller, request)
        return await missions.create_child(call.main, request)

    async def cancel_mission(call: Call, order: Cancel) -> Json:
        return await missions.cancel(call.main, order.task_key, order.message_key, order.reason)

    async def resume_mission(call: Call, order: Resume) -> Json:
        return await missions.resume(call.main, order.task_key, order.message_key, order.context)

    async def list_children(call: Call, arguments: NoArguments) -> Json:
        return await missions.list_children(call.main)

    tool = partial(Operation[Any], audience=("host", "capability"), toolsets=("missions",))
    return [
        tool(
            name="create_child",
            description="Start a Child agent on a Mission in its own git worktree. Its result, question or failure "
            "comes to you as a message, so do not poll. Repeating a task_key is safe. "
            "spec, plan-author, writer and repair write; a deputy has Children of its own.",
            arguments=ChildRequest,
            handler=create_child,
            takes_checks=True,
        ),
        tool(
            name="cancel_mission",
            description="Stop a Child. Its worktree is kept.",
            arguments=Cancel,
            handler=cancel_mission,
            stops_work=True,
        ),
        tool(
            name="resume_mission",
            description="Continue a Child, once per message_key. One that is at work gets this when its turn ends.",
            arguments=Resume,
            handler=resume_mission,
        ),
        tool(
            name="list_children",
            description="Your Children and their status.",
            arguments=NoArguments,
            handler=list_children,
            read_only=True,
        ),
    ]


def child_tools(missions: Missions) -> list[Operation[Any]]:
    async def send_to_parent(call: Call, report: SendToParent) -> Json:
        fields = {"summary": report.summary, "data": report.data}
        return await missions.send_up(call.capability, report.kind, report.message_key, **fields)

    async def request_user_decision(call: Call, asked: RequestDecision) -> Json:
        key, options = (
            f"decision:{digest(asked.question, asked.options)}",
            dict(zip("ABCDE", asked.options, strict=False)),
        )
        return await missions.send_up(call.capability, "NEEDS_INPUT", key, question=asked.question, options=options)

    async def publish_navigation_links(call: Call, given: Links) -> Json:
        return await missions.send_up(call.capability, "NAVIGATION", f"links:{digest(given.links)}", links=given.links)

    return [
        Operation(
            name="send_to_parent",
            description="Report your result to your Main, or ask it for input. Then end your turn. "
            "`queued` is as good as `delivered`; `duplicate` means the key was used and nothing was sent.",
            arguments=SendToParent,
            handler=send_to_parent,
            audience=("capability",),
        ),
        Operation(
            name="request_user_decision",
            description="Ask your Main to choose among options, shown as A, B, C. Then end your turn.",
            arguments=RequestDecision,
            handler=request_user_decision,
            audience=("capability",),
        ),
        Operation(
            name="publish_navigation_links",
            description="Show your Main links, such as to an issue or a pull request. This is not a report.",
            arguments=Links,
            handler=publish_navigation_links,
            audience=("capability",),
        ),
    ]


def _as_the_host_means_it(settings: Settings, host: Host, request: ChildRequest) -> ChildRequest:
    """With its paths in full, and the host's own project if it names none. Blocks."""
    request, mission = named_inputs(host.cwd, request), request.mission
    if request.grants_access:
        checked_inputs(settings, request)
    if mission.checkout.repository:
        return request
    if default_cwd(settings, host.cwd) != host.cwd and request.role not in READ_ONLY_ROLES:
        raise EvexError(
            "CWD_REQUIRED", "Your directory is outside the allowed roots. Name mission.checkout.repository."
        )
    checkout = mission.checkout.model_copy(update={"repository": str(hosts_checkout(settings, host))})
    return request.model_copy(update={"mission": mission.model_copy(update={"checkout": checkout})})
