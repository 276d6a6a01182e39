"""Puts a message in a conversation once, and starts a run only where that disturbs nothing."""

import asyncio
from collections.abc import AsyncIterator, Container
from contextlib import aclosing, asynccontextmanager
from urllib.parse import quote

from evex.core.errors import Unavailable
from evex.core.messages import Message
from evex.core.model import Json
from evex.providers.openhands.client import Client, at
from evex.providers.openhands.log import envelope_of, is_acp

STARTABLE = ("idle", "paused", "error")

# A request that waits for a tool holds one of the server's few threads, and without threads everything stalls.
_MAX_BLOCKED = 2
_IN_TRANSIT_SEC = 1
_RUN_DELAYS_SEC = (0.01, 0.02, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2)


def may_block(conversation: Json) -> bool:
    """A native agent holds its conversation's lock for as long as a tool runs."""
    return conversation["execution_status"] == "running" and not is_acp(conversation)


class Posts:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._blocked = asyncio.Semaphore(_MAX_BLOCKED)

    async def holds(self, conversation_id: str, message: Message) -> bool:
        # The search is loose, and an agent can quote an id, so each hit is confirmed.
        marker = f'"message_id":"{message.id}"'
        hits = await self._client.events(conversation_id, limit=100, source="user", body=marker)
        return any(envelope_of(hit).get("message_id") == message.id for hit in hits)

    async def history(self, conversation_id: str, about: str | None, after: str | None) -> list[Json]:
        marker = quote(f'"child_id":"{about}"' if about else '"message_id":"')
        search = f"{at(conversation_id)}/events/search?sort_order=TIMESTAMP_DESC&source=user&body={marker}"
        messages = []
        async with aclosing(self._client.pages(search)) as prompts:
            async for prompt in prompts:
                if (message := envelope_of(prompt)) and message["message_id"] == after:
                    break
                if message and about in (None, message["child_id"]):
                    messages.append(message)
        return messages[::-1]

    async def post(self, conversation: Json, message: Message, *, again: bool) -> None:
        """Save the message. Running with it would approve a pending action, un-pause, or cancel an ACP turn."""
        async with self._room_for(conversation):
            if not (again and await self._has_landed(conversation["id"], message)):
                await self.post_text(conversation["id"], message.as_text())

    async def post_text(self, conversation_id: str, text: str) -> None:
        body = {"content": [{"type": "text", "text": text}], "run": False}
        await self._client.request("POST", f"{at(conversation_id)}/events", body, patient=True)

    async def run(self, conversation_id: str, statuses: Container[str]) -> bool:
        """Start a run if the conversation is in one of these states. True if it did."""
        for delay in _RUN_DELAYS_SEC:
            conversation = await self._client.conversation(conversation_id)
            if conversation is None or conversation["execution_status"] not in statuses:
                return False
            # 409 can mean that the last run is only winding down, and will not read the message.
            if (await self._client.request("POST", f"{at(conversation_id)}/run", expect=(409,))).is_success:
                return True
            await asyncio.sleep(delay)
        raise Unavailable("OPENHANDS_BUSY", "The conversation is neither running nor able to start.")

    async def _has_landed(self, conversation_id: str, message: Message) -> bool:
        """A post outlives its sender, and cannot be seen while it waits for a tool.

        An empty PATCH queues for the same first-come lock, so once it returns that post has landed or never will.
        """
        if await self.holds(conversation_id, message):
            return True
        await asyncio.sleep(_IN_TRANSIT_SEC)
        await self._client.request("PATCH", at(conversation_id), {}, patient=True)
        return await self.holds(conversation_id, message)

    @asynccontextmanager
    async def _room_for(self, conversation: Json) -> AsyncIterator[None]:
        if not may_block(conversation):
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
