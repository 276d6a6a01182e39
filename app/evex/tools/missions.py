"""The tools of Mains and Children."""

import asyncio
from typing import Annotated, Any, Literal

from pydantic import Field

from evex.core.capabilities import Capability
from evex.core.errors import EvexError
from evex.core.grants import Main
from evex.core.host import Host
from evex.core.messages import MAX_TEXT_CHARS, Facts, Key, digest
from evex.core.missions import ChildRequest, TaskKey
from evex.core.model import Json, Model
from evex.core.roles import READ_ONLY_ROLES
from evex.missions.service import Missions
from evex.sessions import Sessions
from evex.sessions.followers import HostFollower
from evex.sessions.news import News
from evex.sessions.places import default_cwd, named_inputs
from evex.settings import CurrentSettings, Settings
from evex.tools.caller import Call
from evex.tools.check_names import hosts_checkout
from evex.tools.table import NoArguments, Tool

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


class Report(Model):
    message_key: Key = Field(description="New for each message; the same only to retry one")
    kind: Literal["RESULT", "NEEDS_INPUT"] = "RESULT"
    summary: Text
    data: Facts | None = None


class Question(Model):
    question: Text
    options: tuple[Line, ...] = Field(min_length=2, max_length=5)


class Links(Model):
    links: dict[Key, WebAddress] = Field(min_length=1, max_length=20, description="Label to http(s) URL")


def main_tools(
    missions: Missions, settings: CurrentSettings, sessions: Sessions | None, news: News | None
) -> list[Tool[Any]]:
    async def main_of(call: Call) -> Main:
        if isinstance(call.caller, Capability):
            return await missions.mains.of_capability(call.caller)
        assert sessions
        assert news
        follower = HostFollower(call.caller, news, sessions.providers)
        return missions.mains.of_host(await news.project(call.caller), follower, call.ceiling)

    async def create_child(call: Call, request: ChildRequest) -> Json:
        if isinstance(call.caller, Host) and sessions:
            request = await asyncio.to_thread(_as_the_host_means_it, settings(), call.caller, request)
            await sessions.checked_inputs(request)
        return await missions.create_child(await main_of(call), request)

    async def cancel_mission(call: Call, order: Cancel) -> Json:
        return await missions.cancel(await main_of(call), order.task_key, order.message_key, order.reason)

    async def resume_mission(call: Call, order: Resume) -> Json:
        return await missions.resume(await main_of(call), order.task_key, order.message_key, order.context)

    async def list_children(call: Call, arguments: NoArguments) -> Json:
        return await missions.list_children(await main_of(call))

    return [
        Tool(
            name="create_child",
            description="Start a Child agent on a Mission in its own git worktree. Its result, question or failure "
            "comes to you as a message, so do not poll. Repeating a task_key is safe. "
            "spec, plan-author, writer and repair write; a deputy has Children of its own.",
            arguments=ChildRequest,
            handler=create_child,
            takes_checks=True,
            toolset="missions",
        ),
        Tool(
            name="cancel_mission",
            description="Stop a Child. Its worktree is kept.",
            arguments=Cancel,
            handler=cancel_mission,
            toolset="missions",
        ),
        Tool(
            name="resume_mission",
            description="Continue a Child, once per message_key. One that is at work gets this when its turn ends.",
            arguments=Resume,
            handler=resume_mission,
            toolset="missions",
        ),
        Tool(
            name="list_children",
            description="Your Children and their status.",
            arguments=NoArguments,
            handler=list_children,
            toolset="missions",
            read_only=True,
        ),
    ]


def child_tools(missions: Missions) -> list[Tool[Any]]:
    async def send_to_parent(call: Call, report: Report) -> Json:
        fields = {"summary": report.summary, "data": report.data}
        return await missions.send_up(_capability(call), report.kind, report.message_key, **fields)

    async def request_user_decision(call: Call, asked: Question) -> Json:
        key, options = (
            f"decision:{digest(asked.question, asked.options)}",
            dict(zip("ABCDE", asked.options, strict=False)),
        )
        return await missions.send_up(_capability(call), "NEEDS_INPUT", key, question=asked.question, options=options)

    async def publish_navigation_links(call: Call, given: Links) -> Json:
        return await missions.send_up(
            _capability(call), "NAVIGATION", f"links:{digest(given.links)}", links=given.links
        )

    return [
        Tool(
            name="send_to_parent",
            description="Report your result to your Main, or ask it for input. Then end your turn. "
            "`queued` is as good as `delivered`; `duplicate` means the key was used and nothing was sent.",
            arguments=Report,
            handler=send_to_parent,
            toolset=None,
        ),
        Tool(
            name="request_user_decision",
            description="Ask your Main to choose among options, shown as A, B, C. Then end your turn.",
            arguments=Question,
            handler=request_user_decision,
            toolset=None,
        ),
        Tool(
            name="publish_navigation_links",
            description="Show your Main links, such as to an issue or a pull request. This is not a report.",
            arguments=Links,
            handler=publish_navigation_links,
            toolset=None,
        ),
    ]


def _as_the_host_means_it(settings: Settings, host: Host, request: ChildRequest) -> ChildRequest:
    """With its paths in full, and the host's own project if it names none. Blocks."""
    request, mission = named_inputs(host.cwd, request), request.mission
    if mission.checkout.repository:
        return request
    if default_cwd(settings, host.cwd) != host.cwd and request.role not in READ_ONLY_ROLES:
        raise EvexError(
            "CWD_REQUIRED", "Your directory is outside the allowed roots. Name mission.checkout.repository."
        )
    checkout = mission.checkout.model_copy(update={"repository": str(hosts_checkout(settings, host))})
    return request.model_copy(update={"mission": mission.model_copy(update={"checkout": checkout})})


def _capability(call: Call) -> Capability:
    assert isinstance(call.caller, Capability), "the table keeps a Child's tools from local hosts"
    return call.caller
