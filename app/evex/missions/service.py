"""The use cases of Missions, as tools, commands and the dashboard call them."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from uuid import uuid4

from evex.core.capabilities import Capability
from evex.core.errors import EvexError, Unavailable
from evex.core.grants import Main, narrow
from evex.core.messages import MISSION_KEY, Kind, Message
from evex.core.missions import Child, ChildRequest
from evex.core.model import Json
from evex.core.ports import Access, Provider, Sighting
from evex.core.sizes import fitting_items
from evex.core.wakes import Ending, wake_message
from evex.missions.creation import Creation
from evex.missions.mains import Mains
from evex.missions.overview import Overview
from evex.missions.questions import PERSON, Questions
from evex.missions.queue import GONE, MessageQueue, PendingMessage
from evex.missions.recovery import Recovery
from evex.missions.rules.briefing import cancel_message, resume_message
from evex.missions.sender import Sender
from evex.missions.signed_files import SignedFiles
from evex.missions.statuses import Statuses
from evex.missions.store import ChildStore
from evex.missions.supervisor import Supervisor
from evex.missions.task_keys import TaskKeys
from evex.missions.tokens import Tokens
from evex.system.metrics import WAITING
from evex.system.process import despite_cancellation
from evex.system.signals import Signal
from evex.worktrees.service import Worktrees

MAIN_PATIENCE_SEC = 40  # the least patient hosts give a call a minute
_DRAIN_SEC = 5
_LISTED = 100
_NOT_STARTED = ("queued", "canceling", "canceled")
_EDITS_LEFT_OUT = "The repository has uncommitted edits. The Child starts without them, unless you pass include_edits."
_HAS_ENDED = (
    "This request made that Child earlier, and nothing runs now. resume_mission continues it; "
    "for a fresh run, use a new task_key."
)
_ANOTHER_HOSTS = "Another host made the same request, and the Child reports to it. To watch, give wait its id."

AwaitStatus = Callable[[float], Awaitable[str]]


@dataclass(kw_only=True)
class Missions:
    url: Callable[[], str]
    files: SignedFiles
    providers: Mapping[str, Provider]
    worktrees: Worktrees
    tokens: Tokens
    store: ChildStore
    orders: MessageQueue
    mains: Mains
    keys: TaskKeys
    questions: Questions
    statuses: Statuses
    overview: Overview
    creation: Creation
    sender: Sender
    supervisor: Supervisor
    recovery: Recovery

    def __post_init__(self) -> None:
        self.changed: Signal[Child | None] = Signal()  # this Child, or any, may have moved on
        self.changed.connect(self.overview.forget)
        for rested in (self.sender.rested, self.supervisor.rested):
            rested.connect(self.changed.send)
        self.recovery.rested.connect(self.changed.send)
        WAITING.set_function(lambda: len(self.sender.reconciler.subjects))

    @property
    def busy(self) -> bool:
        return bool(self._in_hand())

    async def pending(self, main_id: str) -> set[str]:
        """The Children of a top Main from which this process expects more."""
        known = []
        if self.recovery.reconciler.subjects:  # it does not know of them all yet
            known = await self.statuses.at_work(main_id, newest=0)
        below = [child for child in [*known, *self._in_hand()] if child.root_id == main_id]
        return {child.main_id if child.has_deputy_as_main else child.id for child in below}

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            for provider in self.providers.values():
                await stack.enter_async_context(provider.watch(self.recovery, self._access))
            await stack.enter_async_context(self.recovery.as_replica())
            stack.push_async_callback(self._drain)
            yield

    async def create_child(self, main: Main, asked: ChildRequest) -> Json:
        deadline = time.monotonic() + MAIN_PATIENCE_SEC
        request = narrow(asked, main.grant)
        digest = request.model_copy(update={"agent": asked.agent}).digest  # the default agent may change
        with ExitStack() as call:
            async with self.files.lock(f"create-{main.id}"):
                known = await self.creation.repeated(main, request, digest)
                if known:
                    child, outcome = known, await self._join(call, main, known)
                else:
                    mission = await self.creation.mission_for(main, request, digest)
                    await self.tokens.forget(mission.child)  # a cancel of an earlier try that could not start
                    await main.follow(mission.child.id)
                    child, outcome = mission.child, await self._give(call, mission)
            if outcome:
                await outcome(max(deadline - time.monotonic(), 0))
        if (sighting := await self.statuses.of(child)) is None:
            raise EvexError("START_FAILED", f"{child.task_key!r} could not start. Call again to learn why.")
        return await self._creation_reply(main, sighting, is_new=known is None)

    async def cancel(self, main: Main, name: str, key: str | None, reason: str | None) -> Json:
        child = await self.keys.named(main, name)
        is_anothers = await main.hearer_of(child.id) == "another host"
        return await self._cancel(child, key, reason, by="another host" if is_anothers else None)

    async def cancel_for_person(self, child: Child) -> None:
        await self._cancel(child, None, None, by=PERSON)

    async def resume(self, main: Main, name: str, key: str, context: Json) -> Json:
        child = await self.keys.named(main, name)
        message = resume_message(child, key, context)
        if await self._was_sent(child, message):
            return {"child_id": child.id, "status": "duplicate"}
        narrow(child.as_request, main.grant)
        return await self._resume(child, message, main)

    async def resume_for_person(self, child: Child, key: str, context: Json) -> None:
        await self.mains.require_in_force(child)
        await self._resume(child, resume_message(child, key, context), None)

    async def list_children(self, main: Main) -> Json:
        """A local Main lasts for years, so of its Children that are at rest only the newest are looked at."""
        sightings, omitted = await self.statuses.of_main(main.id, newest=_LISTED)
        rows = fitting_items(map(self._row, reversed(sightings)))[::-1]
        omitted += len(sightings) - len(rows)
        return {"children": rows} | ({"omitted": omitted} if omitted else {})

    async def send_up(self, capability: Capability, kind: Kind, key: str, **fields: object) -> Json:
        child = await self.store.holder(capability)
        return {"message_key": key, "status": await self.sender.send(child, child.message(kind, key, **fields))}

    async def turn_is_ending(self, capability: Capability) -> None:
        if child := await self.store.get(capability.main_id, capability.holder_id):
            self.supervisor.changed(child)

    async def forget(self, child: Child) -> None:
        """Delete every record in `control/` of a Child that is at rest."""
        for order in await self.orders.pending(child.id):
            await self.orders.close(order, "dropped")
        await self.keys.retire(child)
        await self.questions.forget(child)
        await self.store.dismiss(child)
        await self.tokens.forget(child)
        self.changed.send(child)

    def link(self, child: Child) -> str | None:
        return self.providers[child.provider].link(child)

    async def _join(self, call: ExitStack, main: Main, child: Child) -> AwaitStatus | None:
        """For a repeated request. There is something to wait for only if the Child has yet to start."""
        if await main.hearer_of(child.id) == "no live host":
            await main.follow(child.id)
        outcome = call.enter_context(self.orders.expecting(child.message("MISSION", MISSION_KEY)))
        if not any(order.message.kind == "MISSION" for order in await self.orders.pending(child.id)):
            return None
        self.supervisor.changed(child)
        return outcome

    async def _creation_reply(self, main: Main, sighting: Sighting, *, is_new: bool) -> Json:
        child, worktree = sighting.child, sighting.child.worktree
        # A new Child that has ended already has started, and its message follows.
        has_started = sighting.status == "running" or (is_new and sighting.status not in _NOT_STARTED)
        warnings = [*([_EDITS_LEFT_OUT] if worktree.edits_left_out else []), *worktree.warnings]
        failed_setup = await self.worktrees.failed_setup(worktree)
        advice = None
        if not is_new and sighting.settled:
            advice = _HAS_ENDED
        elif not is_new and await main.hearer_of(child.id) == "another host":
            advice = _ANOTHER_HOSTS
        optional = {
            "conversation_url": self.link(child),
            "warning": " ".join(warnings),
            "failed_setup": failed_setup and failed_setup.model_dump(),
            "next": advice,
        }
        return {
            "child_id": child.id,
            "created": is_new,
            "status": "started" if has_started else sighting.status,
            "checkout_path": str(worktree.path),
            "branch": worktree.branch,
            **{name: value for name, value in optional.items() if value},
        }

    async def _cancel(self, child: Child, key: str | None, reason: str | None, *, by: str | None) -> Json:
        """`by` is whoever does it in its Main's place. The Main would otherwise wait for ever."""
        message, notice = cancel_message(child, key or uuid4().hex, reason), None
        if key and await self._was_sent(child, message):
            return {"child_id": child.id, "status": "duplicate"}
        if by and not await self.tokens.is_canceled(child):
            why = f"Canceled by {by}. {reason or ''}".strip()
            notice = wake_message(child, Ending(key=uuid4().hex, status="canceled", error=why))
        below = []
        if child.role == "deputy":
            await self.tokens.cancel(child)  # so that it creates no more
            for one in await self._children_of(child):
                below.append(PendingMessage(child=one, message=cancel_message(one, message.message_key, reason)))
        with ExitStack() as call:
            outcomes = []
            for order in [*below, PendingMessage(child=child, message=message, notice=notice)]:
                outcomes.append(await self._give(call, order))
                # Second, or a resume that was waiting could lift it. It cuts short a set-up that holds the order up.
                await self.tokens.cancel(order.child)
            *_, status = await asyncio.gather(*map(_awaited, outcomes))
        return {"child_id": child.id, "status": {"queued": "canceling", GONE: "canceled"}.get(status, status)}

    async def _children_of(self, deputy: Child) -> list[Child]:
        ordered = [order.child for order in await self.orders.all_pending() if order.child.main_id == deputy.id]
        return list({child.id: child for child in [*ordered, *await self.store.children_of(deputy.id)]}.values())

    async def _resume(self, child: Child, message: Message, main: Main | None) -> Json:
        """With no `main` it is a person who does it."""
        self.tokens.require_renewable(child)
        if child.worktree.base_sha and not await asyncio.to_thread(child.worktree.path.is_dir):
            raise EvexError("WORKTREE_GONE", f"The checkout of {child.task_key!r} was removed. Create a new Child.")
        with ExitStack() as call:
            async with self.files.lock(f"resume-{child.id}"):
                # A caller who leaves half-way must not leave an answer noted that was never sent.
                outcome = await despite_cancellation(
                    asyncio.ensure_future(self._give_resume(call, child, message, main))
                )
            status = await _awaited(outcome)
        return {"child_id": child.id, "status": "resumed" if status == GONE else status}

    async def _give_resume(
        self, call: ExitStack, child: Child, resume: Message, main: Main | None
    ) -> AwaitStatus | None:
        by = PERSON if main is None else main.follower.id if main.follower else main.id
        asked, order = await self.questions.of(child.id), PendingMessage(child=child, message=resume)
        async with AsyncExitStack() as stack:
            if asked and asked.answered_by:
                is_up_to_date = await self._has_heard_all(main, child)
                await self.questions.refuse_second_answer(child, asked, resume, by=by, is_up_to_date=is_up_to_date)
            elif asked:
                await stack.enter_async_context(self.questions.answering(child, asked, resume, by=by))
                if main is None:
                    order = order.model_copy(update={"notice": asked.notice_of(child, resume)})
            if main:
                await self._take_over(main, child)
            return await self._give(call, order)

    async def _has_heard_all(self, main: Main | None, child: Child) -> bool:
        if main and main.follower and await main.follower.has_unread(child.id):
            return False
        return not await self._is_at_work(child)

    async def _take_over(self, main: Main, child: Child) -> None:
        if await main.hearer_of(child.id) == "another host" and await self._is_at_work(child):
            raise EvexError(
                "CHILD_IN_USE",
                f"{child.task_key!r} is at work for another host, which waits for its result. "
                "Give wait its id, and resume it when it has ended.",
            )
        await main.follow(child.id)

    async def _is_at_work(self, child: Child) -> bool:
        sighting = await self.statuses.of(child)
        return sighting is not None and sighting.status in ("queued", "running")

    async def _was_sent(self, child: Child, message: Message) -> bool:
        with suppress(Unavailable):  # the supervisor looks again before it sends
            admitted = await self.store.get(child.main_id, child.id)
            return bool(admitted) and await self.providers[child.provider].holds(child.id, message)
        return False

    async def _give(self, call: ExitStack, order: PendingMessage) -> AwaitStatus | None:
        """Store an order. While the call lasts, a refusal is its answer and no wake. None for a repeated key."""
        outcome = call.enter_context(self.orders.expecting(order.message))
        try:
            return outcome if await self.orders.put(order) else None
        finally:
            self.supervisor.changed(order.child)
            self.changed.send(order.child)

    def _row(self, sighting: Sighting) -> Json:
        child = sighting.child
        row = {"child_id": child.id, "task_key": child.task_key, "role": child.role, "status": sighting.status}
        fault = self.sender.faults.get(child.id)
        return row | ({"undelivered": fault} if fault else {})

    def _in_hand(self) -> list[Child]:
        groups = (self.supervisor.at_work, self.supervisor.reconciler.subjects, self.sender.reconciler.subjects)
        return [child for group in groups for child in group.values()]

    def _access(self, child: Child) -> Access:
        token, hook_token = self.tokens.child_tokens(child)
        return Access(url=self.url(), token=token, hook_token=hook_token, gate=self.store.gate(child))

    async def _drain(self) -> None:
        """Let what is under way finish. What cannot is stored, and the next replica takes it up."""
        await self.recovery.reconciler.close()
        await asyncio.gather(self.supervisor.reconciler.close(_DRAIN_SEC), self.sender.reconciler.close(_DRAIN_SEC))


async def _awaited(outcome: AwaitStatus | None) -> str:
    return await outcome(MAIN_PATIENCE_SEC) if outcome else "duplicate"
