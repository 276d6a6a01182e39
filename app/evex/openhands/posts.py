"""Puts a message in a conversation once, and starts a run only where that disturbs nothing."""

import asyncio
from collections.abc import AsyncIterator, Container
from contextlib import aclosing, asynccontextmanager
from urllib.parse import quote

from evex.core.errors import NotDurableYet, Unavailable
from evex.core.messages import Message
from evex.core.model import Json
from evex.openhands.client import OpenHandsClient, at
from evex.openhands.log import envelope_of, is_acp, is_in_step, survives

STARTABLE = ("idle", "paused", "error")

# A request that waits for a tool holds one of the server's few threads, and without threads everything stalls.
_MAX_BLOCKED = 2
_IN_TRANSIT_SEC = 1
# The first post since a conversation was loaded takes its lock to start the agent, and then queues for it again.
_LOCKS_PER_POST = 2
_RUN_DELAYS_SEC = (0.01, 0.02, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2)
_CUT_CALL = "A restart of the server lost this call's result. The call may have run, in whole or in part."


def unsaved() -> NotDurableYet:
    return NotDurableYet("OPENHANDS_IN_STEP", "OpenHands saves the message's place only when the agent's step ends.")


class Posts:
    def __init__(self, client: OpenHandsClient) -> None:
        self._client = client
        self._blocked = asyncio.Semaphore(_MAX_BLOCKED)

    async def holds(self, conversation_id: str, message: Message) -> bool:
        return await self._find(conversation_id, message) is not None

    async def history(self, conversation_id: str, about: str | None, after: str | None) -> list[Json]:
        marker = quote(f'"child_id":"{about}"' if about else '"message_id":"')
        search = f"{at(conversation_id)}/events/search?sort_order=TIMESTAMP_DESC&source=user&body={marker}"
        messages: dict[str, Json] = {}  # one that a crash cut off the branch is in the log twice
        async with aclosing(self._client.pages(search)) as prompts:
            async for prompt in prompts:
                if (message := envelope_of(prompt)) and message["message_id"] == after:
                    break
                if message and about in (None, message["child_id"]):
                    messages[message["message_id"]] = message
        return list(reversed(messages.values()))

    async def post(self, conversation: Json, message: Message, *, again: bool) -> bool:
        """False if an earlier post has done it. Never runs, which would approve, un-pause, or cancel an ACP turn."""
        if again and await self._has_arrived(conversation, message):
            return False
        if conversation["execution_status"] == "error":
            await self._close_cut_calls(conversation["id"])
        async with self._room_for(conversation):
            await self.post_text(conversation["id"], message.as_text())
        return True

    async def post_text(self, conversation_id: str, text: str) -> None:
        body = {"content": [{"type": "text", "text": text}], "run": False}
        await self._client.request("POST", f"{at(conversation_id)}/events", body, patient=True)

    async def run(self, conversation_id: str, statuses: Container[str]) -> Json | None:
        """Start a run if the conversation is in one of these states. Otherwise return the conversation."""
        for delay in _RUN_DELAYS_SEC:
            conversation = await self._client.existing(conversation_id)
            if conversation["execution_status"] not in statuses:
                return conversation
            # 409 can mean that the last run is only winding down, and will not read the message.
            if (await self._client.request("POST", f"{at(conversation_id)}/run", expect=(409,))).is_success:
                return None
            await asyncio.sleep(delay)
        raise Unavailable("OPENHANDS_BUSY", "The conversation is neither running nor able to start.")

    async def _close_cut_calls(self, conversation_id: str) -> None:
        """A crash can keep a tool call on the branch and lose its result. The next run would make the call again."""
        conversation = await self._client.existing(conversation_id)  # anew: a call that is under way must be left alone
        if conversation["execution_status"] == "error" and not is_acp(conversation):
            body = {"accept": False, "reason": _CUT_CALL}
            await self._client.request("POST", f"{at(conversation_id)}/events/respond_to_confirmation", body)

    async def _find(self, conversation_id: str, message: Message) -> Json | None:
        # The search is loose, and an agent can quote an id, so each hit is confirmed.
        hits = await self._client.events(conversation_id, limit=100, source="user", body=f'"message_id":"{message.id}"')
        return next((hit for hit in hits if envelope_of(hit).get("message_id") == message.id), None)

    async def _has_arrived(self, conversation: Json, message: Message) -> bool:
        """Settle the fate of an earlier post, which outlives its sender and is invisible while it waits for a tool."""
        for _ in range(_LOCKS_PER_POST):
            if await self._is_safe(conversation["id"], message):
                return True
            await asyncio.sleep(_IN_TRANSIT_SEC)
            # An empty PATCH queues for the same first-come lock, so once it returns that post has had its turn.
            async with self._room_for(conversation):
                await self._client.request("PATCH", at(conversation["id"]), {}, patient=True)
        return await self._is_safe(conversation["id"], message)

    async def _is_safe(self, conversation_id: str, message: Message) -> bool:
        if (prompt := await self._find(conversation_id, message)) is None:
            return False
        conversation = await self._client.existing(conversation_id)
        since = self._client.pages(f"{at(conversation_id)}/events/search?sort_order=TIMESTAMP", start=prompt["id"])
        verdict = survives([event async for event in since], conversation)
        if verdict is None:
            raise unsaved()
        return verdict

    @asynccontextmanager
    async def _room_for(self, conversation: Json) -> AsyncIterator[None]:
        if not is_in_step(conversation):
            yield
            return
        try:
            # Not for long: this conversation may go idle while the others stay in their tools for hours.
            await asyncio.wait_for(self._blocked.acquire(), 1)
        except TimeoutError:
            raise Unavailable("OPENHANDS_BUSY", "Too many posts are already waiting for tools to end.") from None
        try:
            yield
        finally:
            self._blocked.release()
