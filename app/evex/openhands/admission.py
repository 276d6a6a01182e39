"""Creates a Child's conversation and takes it through a first turn that has no tools and no Mission.

An agent's start-up can change its checkout, pick another model or attach other servers, which only a turn shows.
"""

import asyncio

from evex.core.errors import EvexError, Unavailable
from evex.core.messages import MISSION_KEY
from evex.core.missions import Child
from evex.core.model import Json
from evex.core.ports import Access
from evex.openhands.acp import hidden_failure
from evex.openhands.client import OpenHandsClient, at
from evex.openhands.hooks import hook_config
from evex.openhands.launch import agent_fields, server_names
from evex.openhands.log import is_acp, tail_of
from evex.openhands.posts import STARTABLE, Posts
from evex.openhands.streams import Streams
from evex.openhands.tags import child_in, tags_of
from evex.settings import Settings

PROMPT = (
    "This is a start-up check; your Mission follows in the next message. Use no tool. Reply with the one word: ready."
)
_TURN_SEC = 300
_TRIES = 2


class Admission:
    def __init__(self, client: OpenHandsClient, posts: Posts, streams: Streams) -> None:
        self._client = client
        self._posts = posts
        self._streams = streams
        self._creating = asyncio.Lock()  # each create borrows a run slot, so several at once get 429 for nothing

    async def run(self, settings: Settings, child: Child, access: Access) -> None:
        # OpenHands connects to us once, and says nothing if it cannot. We may only have been restarting just then.
        for _ in range(_TRIES):
            if await self._try(settings, child, access):
                return
            await self._discard(child)
        raise EvexError(
            "GATEWAY_UNREACHABLE",
            f"OpenHands could not reach EVEX at {access.url}, so the Child could not report. "
            "Set server.url to an address that OpenHands can reach.",
        )

    async def _try(self, settings: Settings, child: Child, access: Access) -> bool:
        """False if the agent came up without our tools."""
        conversation, is_new = await self._create(settings, child, access)
        if not is_new and await self._posts.holds(child.id, child.message("MISSION", MISSION_KEY)):
            return True  # it was admitted before, and its gate has gone missing
        try:
            conversation = await self._first_turn(child, conversation)
            await self._verify(child, conversation)
        except Unavailable:
            raise
        except EvexError:
            # It never had a Mission or a tool's leave, so it holds nothing, and the task key is free for another try.
            await self._discard(child)
            raise
        if is_acp(conversation):
            return True  # its tools are its own business, and cannot be seen
        [prompt] = await self._client.events(child.id, limit=1, kind="SystemPromptEvent")
        return "send_to_parent" in str(prompt["tools"])

    async def _create(self, settings: Settings, child: Child, access: Access) -> tuple[Json, bool]:
        body = await agent_fields(self._client, settings, child, access) | {
            "conversation_id": child.id,
            "workspace": {"working_dir": str(child.worktree.start)},
            "autotitle": False,
            "max_iterations": settings.openhands.max_iterations,
            "tags": tags_of(child),
            "hook_config": hook_config(access),
        }
        async with self._creating:
            response = await self._client.request("POST", "/api/conversations", body)
        conversation = response.json()
        # For an id that it knows, OpenHands answers 200 with the old conversation and ignores the request.
        known = child_in(conversation)
        if known is None or (known.request_digest, known.worktree.path) != (child.request_digest, child.worktree.path):
            raise EvexError(
                "TASK_KEY_REUSED", f"{child.task_key!r} already names another conversation. Use a new task_key."
            )
        return conversation, response.status == 201

    async def _first_turn(self, child: Child, conversation: Json) -> Json:
        if conversation["last_user_message_id"] is None:
            if is_acp(conversation) and (child.model or child.reasoning_effort):
                await self._client.request("POST", f"{at(child.id)}/switch_acp_model", {"model": _acp_model(child)})
            await self._posts.post_text(child.id, PROMPT)
        stream = await self._streams.run(child, STARTABLE)
        try:
            async with asyncio.timeout(_TURN_SEC):
                while (
                    stream.run_asked
                    or (conversation := await self._client.existing(child.id))["execution_status"] == "running"
                ):
                    await stream.notified.wait()
                    stream.notified.clear()
                    if stream.task.done():
                        raise Unavailable("OPENHANDS_UNREACHABLE", "The Child's event stream was cut.")
        except TimeoutError:
            raise EvexError("START_FAILED", f"The agent did not answer its start-up check in {_TURN_SEC} s.") from None
        return conversation

    async def _verify(self, child: Child, conversation: Json) -> None:
        # `stuck` is an agent that kept trying the tools that were blocked.
        if (status := conversation["execution_status"]) not in ("finished", "stuck"):
            await asyncio.sleep(0.3)  # the cause is logged just after the status
            cause = tail_of(await self._client.events(child.id, limit=20)).error
            if cause is None:
                raise Unavailable("OPENHANDS_FAILED", f"The start-up check was cut short ({status}).")
            raise _failed_to_start(cause)
        if is_acp(conversation):
            response = tail_of(await self._client.events(child.id, limit=20)).response
            if cause := await hidden_failure(self._client, conversation, response):
                raise _failed_to_start(cause)
        if others := sorted((conversation["agent"].get("mcp_config") or {}).keys() - server_names(child)):
            raise EvexError(
                "OTHER_MCP_SERVERS",
                f"A plugin of the server or the repository gave the Child the MCP servers {others}. Disable it.",
            )
        _verify_model(child, conversation)
        # Hooks cannot block an ACP agent's tools, so their use can only be noticed.
        if is_acp(conversation) and await self._client.events(child.id, limit=1, kind="ACPToolCallEvent"):
            raise EvexError(
                "TOOLS_USED_BEFORE_MISSION",
                "The agent used a tool during its start-up check, so it was given no Mission. "
                f"Look at {child.worktree.path}, then create the Child again or use another agent.",
            )

    async def _discard(self, child: Child) -> None:
        self._streams.drop(child)
        await self._client.request("DELETE", at(child.id), expect=(400, 404))


def _failed_to_start(cause: str) -> EvexError:
    return EvexError("START_FAILED", f"The agent could not start: {cause[:1000]} Fix that, then call again.")


def _acp_model(child: Child) -> str:
    if not child.model:
        raise EvexError("MODEL_UNAVAILABLE", "An ACP agent takes reasoning_effort only with a model. Name one.")
    return f"{child.model}/{child.reasoning_effort}" if child.reasoning_effort else child.model


def _verify_model(child: Child, conversation: Json) -> None:
    """Given a model that it does not know, an ACP agent may silently run its default."""
    if is_acp(conversation):
        running = conversation["current_model_id"] or "an unnamed model"
        matches = not child.model or f"{running}/".startswith(f"{_acp_model(child)}/")
    else:
        llm = conversation["agent"]["llm"]
        running = f"{llm['model']} with reasoning effort {llm.get('reasoning_effort')}"
        matches = child.model in (None, llm["model"]) and child.reasoning_effort in (None, llm.get("reasoning_effort"))
    if not matches:
        raise EvexError(
            "MODEL_UNAVAILABLE",
            f"The agent runs {running}, which is not what was asked for. Ask for that, or leave the choice out.",
        )
