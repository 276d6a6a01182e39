"""The tools of Mains and Children."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from evex.core.capabilities import Capability
from evex.core.messages import MAX_TEXT_CHARS, Facts, Key, digest
from evex.core.missions import ChildRequest, Main, TaskKey, child_id
from evex.core.model import Json, Model
from evex.core.roles import WRITING_ROLES
from evex.core.sandbox import lowest
from evex.missions.service import Missions
from evex.tools.caller import Call, Caller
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
    missions: Missions,
    main_of: Callable[[Caller], Awaitable[Main]],
    follow: Callable[[Caller, str], Awaitable[None]],
    with_inputs: Callable[[Caller, ChildRequest], Awaitable[ChildRequest]],
) -> list[Tool[Any]]:
    """`follow` is told which caller sets which Child to work. `with_inputs` finds and checks a request's files."""

    async def create_child(call: Call, request: ChildRequest) -> Json:
        call.require("workspace-write" if request.role in WRITING_ROLES else "read-only")
        main, request = await main_of(call.caller), await with_inputs(call.caller, request)
        main = replace(main, ceiling=main.ceiling and lowest(main.ceiling, call.ceiling))
        await follow(call.caller, child_id(main.id, request.task_key))
        return await missions.create_child(main, request)

    async def cancel_mission(call: Call, order: Cancel) -> Json:
        return await missions.cancel((await main_of(call.caller)).id, order.task_key, order.message_key, order.reason)

    async def resume_mission(call: Call, order: Resume) -> Json:
        main = await main_of(call.caller)
        if call.ceiling == "read-only" and await missions.can_write(main.id, order.task_key):
            call.require("workspace-write")
        await follow(call.caller, child_id(main.id, order.task_key))
        return await missions.resume(main.id, order.task_key, order.message_key, order.context)

    async def list_children(call: Call, arguments: NoArguments) -> Json:
        return await missions.list_children((await main_of(call.caller)).id)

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


def _capability(call: Call) -> Capability:
    assert isinstance(call.caller, Capability), "the table keeps a Child's tools from local hosts"
    return call.caller
