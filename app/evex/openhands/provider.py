"""The Provider and Inbox that OpenHands is."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from functools import partial
from itertools import dropwhile

from evex.core.errors import EvexError
from evex.core.grants import Main
from evex.core.messages import Message
from evex.core.missions import Child, ChildRequest
from evex.core.model import Json
from evex.core.ports import Access, Listener, Sighting
from evex.core.wakes import DELETED, SUSPENDED, Ending
from evex.core.worktrees import CheckRunner
from evex.openhands import acp
from evex.openhands.admission import Admission
from evex.openhands.checks import run_check
from evex.openhands.client import OpenHandsClient, at
from evex.openhands.deadlines import Deadlines
from evex.openhands.log import (
    CUT_OFF,
    is_acp,
    is_cancel,
    is_in_step,
    is_order,
    is_prompt,
    is_time_out,
    tail_of,
    time_out_in,
    without_later_prompts,
)
from evex.openhands.posts import STARTABLE, Posts, unsaved
from evex.openhands.processes import end_processes
from evex.openhands.streams import Streams
from evex.openhands.tags import (
    SETTLED,
    child_in,
    ending_key,
    failure_key,
    is_settled,
    key_of_old_stop,
    sighting_of,
    status_of,
)
from evex.settings import CurrentSettings

_TAIL_EVENTS = 20
_BATCH = 99
# How long a status must last to be news. `paused` also shows while an ACP turn is replaced, and an error's cause is
# logged just after the error.
_PAUSE_SEC, _BLINK_SEC = 3, 0.5


class OpenHands:
    def __init__(self, client: OpenHandsClient, settings: CurrentSettings) -> None:
        self._client = client
        self._settings = settings
        self._posts = Posts(client)
        self.check_runner: CheckRunner = partial(run_check, client)

    @asynccontextmanager
    async def watch(self, listener: Listener, access: Callable[[Child], Access]) -> AsyncIterator[None]:
        self._listener, self._access = listener, access
        self._streams = Streams(self._client, self._posts, listener)
        self._admission = Admission(self._client, self._posts, self._streams)
        self._deadlines = Deadlines(self._client, self._settings, listener)
        async with aclosing(self._client):
            try:
                yield
            finally:
                self._deadlines.close()
                await self._streams.close()

    async def holds(self, recipient_id: str, message: Message) -> bool:
        return await self._posts.holds(recipient_id, message)

    async def deliver(self, recipient_id: str, message: Message, *, again: bool) -> None:
        main = await self._client.existing(recipient_id)
        posted = await self._posts.post(main, message, again=again)
        is_deputy = child_in(main) is not None  # whose turns only `send` begins
        not_started = await self._posts.run(recipient_id, () if is_deputy else ("idle", "error"))
        if posted and not_started and is_in_step(not_started):
            raise unsaved()

    async def history(self, recipient_id: str, *, about: str | None = None, after: str | None = None) -> list[Json]:
        return await self._posts.history(recipient_id, about, after)

    def vet(self, request: ChildRequest, main: Main) -> None:
        if request.grants_access:
            raise EvexError(
                "INVALID_ARGUMENTS", "add_dirs, images and mcp_servers are for local agents. Leave them out."
            )
        if request.capabilities and not self._settings().openhands.runtime_environment:
            raise EvexError(
                "RUNTIME_NOT_CONFIGURED",
                "No runtime environment is set up. Leave capabilities out, or have openhands.runtimeEnvironment set.",
            )

    async def start(self, child: Child) -> None:
        await self._client.require_version()
        await self._admission.run(self._settings(), child, self._access(child))

    async def send(self, child: Child, message: Message, *, again: bool) -> None:
        conversation = await self._client.existing(child.id)
        if not again and is_acp(conversation) and conversation["execution_status"] in STARTABLE:
            await acp.forget_cut_prompts(self._client, conversation)
        await self._posts.post(conversation, message, again=again)
        # A turn that this message began earlier, and that then failed, must not be run a second time.
        if not again or tail_of(await self._client.events(child.id, limit=_TAIL_EVENTS)).is_unread:
            await self._streams.run(child, STARTABLE)

    async def stop(self, child: Child, notice: Message) -> None:
        interrupted = await self._client.request("POST", f"{at(child.id)}/interrupt", expect=(400, 404), patient=True)
        await end_processes(self._client, child)
        if interrupted.is_success and not await self.holds(child.id, notice):
            # A record: nothing runs until a resume.
            await self._posts.post(await self._client.existing(child.id), notice, again=False)
        self._let_go(child)

    async def observe(self, child: Child) -> Ending | None:
        first, doubt_sec = await self._look(child)
        if first is None or first.settled or not doubt_sec:
            return first
        await asyncio.sleep(doubt_sec)
        second, _ = await self._look(child)
        if second and second.key != first.key:
            self._listener.changed(child)
            return None
        return second

    async def settle(self, child: Child, ending: Ending) -> None:
        if conversation := await self._client.conversation(child.id):
            # A PATCH replaces all tags, and people may have added their own.
            await self._client.request("PATCH", at(child.id), {"tags": conversation["tags"] | {SETTLED: ending.key}})
        if ending.status not in SUSPENDED:
            self._let_go(child)

    async def survey(self, among: Sequence[Child] | None = None) -> list[Sighting]:
        if among is None:  # OpenHands cannot filter by tag
            found = self._client.pages("/api/conversations/search?sort_order=CREATED_AT")
            return [sighting async for conversation in found if (sighting := sighting_of(conversation))]
        starting = self._streams.starting()
        conversations = filter(None, await self._some([child.id for child in among]))
        sightings = filter(None, map(sighting_of, conversations))
        return [replace(one, status="running") if one.child.id in starting else one for one in sightings]

    def link(self, child: Child) -> str | None:
        base = self._settings().openhands.public_url
        return base and f"{base.rstrip('/')}/conversations/{child.id}"

    async def _look(self, child: Child) -> tuple[Ending | None, float]:
        """The ending, if there is one, and how long it must last to be believed."""
        conversation = await self._client.conversation(child.id)
        if conversation is None:
            self._let_go(child)
            return Ending(key=DELETED, status=DELETED, error="Its conversation was deleted in OpenHands."), 0
        status = status_of(conversation)
        ending = Ending(key=ending_key(conversation), status=status, settled=is_settled(conversation))
        if ending.settled and status not in SUSPENDED:
            self._let_go(child)
            return ending, 0
        stream = self._streams.follow(child, may_block=is_in_step(conversation))
        if status == "running":
            await self._enforce_limit(child, status)
        elif stream.run_asked:
            self._deadlines.begin(child)
        else:
            return await self._read_ending(child, conversation, ending)
        return None, 0

    async def _read_ending(self, child: Child, conversation: Json, ending: Ending) -> tuple[Ending | None, float]:
        status = ending.status
        newest = await self._client.events(child.id, limit=_TAIL_EVENTS)
        # A deletion takes seconds, and shows as a pause meanwhile. The search has waited for its end.
        if not newest and not await self._client.conversation(child.id):
            return await self._look(child)
        events = without_later_prompts(newest, conversation["last_user_message_id"])
        tail, time_out = tail_of(events), time_out_in(events)
        if tail.follows(is_cancel) and not tail.follows(is_time_out):
            return replace(ending, status="canceled"), 0
        if tail.is_unread and not (tail.follows(is_order) or tail.follows(is_time_out)):
            # Messages pile up in front of a deputy that has stopped. They neither explain nor renew its stop.
            tail = tail_of(list(dropwhile(is_prompt, events)))
            if not ending.settled and (key := key_of_old_stop(conversation, await self._client.prompts(child.id))):
                await self.settle(child, replace(ending, key=key))
                return await self._look(child)
        if time_out:
            return _failed(ending, conversation, time_out), 0
        if status == "idle" or (tail.is_unread and status in STARTABLE and tail.follows(is_order)):
            await self._streams.run(child, (status,))  # a crash has come between a message and its run
            self._deadlines.begin(child)
            return None, 0
        if status == "paused" and not ending.settled:  # perhaps by a replica that died half-way through a time-out
            await self._enforce_limit(child, status)
        cause = (tail.error or CUT_OFF) if status == "error" else _CAUSES.get(status)
        moving = events != newest or tail.status not in (None, status) or acp.is_between_prompts(conversation)
        doubt_sec = _PAUSE_SEC if status == "paused" else _BLINK_SEC if moving or cause == CUT_OFF else 0
        if status == "finished" and (failure := await acp.hidden_failure(self._client, conversation, tail.response)):
            return _failed(ending, conversation, failure), doubt_sec
        return replace(ending, response=tail.response, error=cause), doubt_sec

    async def _enforce_limit(self, child: Child, status: str) -> None:
        if notice := await self._deadlines.overdue(child, is_running=status == "running"):
            await self.stop(child, notice)
            self._listener.changed(child)

    def _let_go(self, child: Child) -> None:
        self._streams.drop(child)
        self._deadlines.forget(child)

    async def _some(self, ids: Sequence[str]) -> list[Json]:
        batches = ("&ids=".join(ids[start : start + _BATCH]) for start in range(0, len(ids), _BATCH))
        return [found for batch in batches for found in await self._client.get(f"/api/conversations?ids={batch}")]


def _failed(ending: Ending, conversation: Json, cause: str) -> Ending:
    return replace(ending, key=failure_key(conversation), status="error", error=cause)


_CAUSES = {
    "stuck": "OpenHands stopped the agent because it kept repeating itself.",
    "paused": "A person paused the conversation, or the server was shut down. resume_mission continues it.",
    "waiting_for_confirmation": "The agent waits for a person to confirm an action in OpenHands.",
}
