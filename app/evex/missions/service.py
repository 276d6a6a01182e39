"""The use cases of Missions, as tools, commands and the dashboard call them."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from uuid import uuid4

from evex.core.briefing import MISSION_KEY, cancel_message, resume_message
from evex.core.capabilities import Capability
from evex.core.errors import EvexError, Unavailable
from evex.core.messages import Kind, Message
from evex.core.missions import Child, ChildRequest, Main
from evex.core.model import Json
from evex.core.ports import Access, Inbox, Provider
from evex.core.sizes import fitting_items
from evex.core.wakes import Ending, wake_message
from evex.missions.authority import Authority
from evex.missions.control import Control
from evex.missions.courier import Courier
from evex.missions.creation import ChooseAgent, Creation
from evex.missions.inspector import Inspector
from evex.missions.overview import Overview
from evex.missions.recovery import Recovery
from evex.missions.roster import Roster
from evex.missions.spool import GONE, Letter
from evex.missions.supervisor import Supervisor
from evex.settings import CurrentSettings
from evex.system.metrics import WAITING
from evex.system.tasks import Background
from evex.worktrees import Worktrees

_MAIN_PATIENCE_SEC = 40  # the least patient hosts give a call a minute
_DRAIN_SEC = 5
_LISTED = 100
_EDITS_LEFT_OUT = "The repository has uncommitted edits. The Child starts without them, unless you pass include_edits."


class Missions:
    def __init__(
        self,
        *,
        settings: CurrentSettings,
        url: Callable[[], str],
        control: Control,
        authority: Authority,
        worktrees: Worktrees,
        providers: Mapping[str, Provider],
        inboxes: Mapping[str, Inbox],
        choose_agent: ChooseAgent,
    ) -> None:
        self._url = url
        self._authority = authority
        self._providers = providers
        self._worktrees = worktrees
        self._background = Background()
        self.listeners: list[Callable[[Child | None], None]] = []  # told that this Child, or any, may have moved on
        self.roster = roster = Roster(control)
        inspector = Inspector(worktrees, providers, authority)
        self._courier = courier = Courier(control, roster, inspector, inboxes, self._tell)
        self._supervisor = supervisor = Supervisor(
            settings=settings,
            control=control,
            providers=providers,
            worktrees=worktrees,
            roster=roster,
            authority=authority,
            inspector=inspector,
            courier=courier,
            on_rest=self._tell,
        )
        self._creation = Creation(
            settings=settings,
            control=control,
            providers=providers,
            choose_agent=choose_agent,
            worktrees=worktrees,
            roster=roster,
            supervisor=supervisor,
        )
        self._recovery = Recovery(
            control=control,
            providers=providers,
            inboxes=inboxes,
            roster=roster,
            authority=authority,
            courier=courier,
            supervisor=supervisor,
            on_rest=self._tell,
        )
        self.accounts = supervisor.accounts
        self.overview = Overview(supervisor.accounts, inboxes)
        WAITING.set_function(lambda: len(courier.workers.subjects))

    @property
    def busy(self) -> bool:
        return bool(self._in_hand())

    async def pending(self, main_id: str) -> set[str]:
        """The Children of a top Main from which this process expects more."""
        if self._recovery.workers.subjects:  # it does not know of them all yet
            with suppress(Unavailable):
                return {child.id for child in await self.accounts.at_work(main_id)}
        below = (child for child in self._in_hand() if child.root_id == main_id)
        return {child.id if child.main_id == main_id else child.main_id for child in below}

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            for provider in self._providers.values():
                await stack.enter_async_context(provider.watch(self._recovery, self._access))
            await stack.enter_async_context(self._recovery.as_replica())
            stack.push_async_callback(self._drain)
            yield

    async def create_child(self, main: Main, request: ChildRequest) -> Json:
        # A caller that goes away must not leave a checkout half made, or a stored Mission unstarted.
        return await self._background.see_through(self._create_child(main, request))

    async def cancel(self, main_id: str, task_key: str, key: str | None, reason: str | None) -> Json:
        child = await self._own_child(main_id, task_key)
        notice = cancel_message(child, key or uuid4().hex, reason)
        if key and await self._was_sent(child, notice):
            return {"child_id": child.id, "status": "duplicate"}
        await self._authority.cancel(child)
        stops = [self._order(child, notice)]
        if child.role == "deputy":
            below = await self.roster.children_of(child.id)
            below += [order.child for order in await self._supervisor.orders.all_letters()]
            for one in {one.id: one for one in below if one.main_id == child.id}.values():
                await self._authority.cancel(one)
                stops.append(self._order(one, cancel_message(one, notice.message_key, reason)))
        status, *_ = await asyncio.gather(*stops)
        return {"child_id": child.id, "status": {"queued": "canceling", GONE: "canceled"}.get(status, status)}

    async def cancel_for_person(self, child: Child, reason: str) -> None:
        """Its Main did not ask for this, and would otherwise wait for ever."""
        if not await self._authority.is_canceled(child):
            ending = Ending(key=uuid4().hex, status="canceled", error=reason)
            await self._courier.accept(child, wake_message(child, ending))
        await self.cancel(child.main_id, child.task_key, None, reason)

    async def resume(self, main_id: str, task_key: str, key: str, context: Json) -> Json:
        child = await self._own_child(main_id, task_key)
        message = resume_message(child, key, context)
        if await self._was_sent(child, message):
            return {"child_id": child.id, "status": "duplicate"}
        self._authority.require_renewable(child)
        if not await asyncio.to_thread(child.worktree.path.is_dir):
            raise EvexError("WORKTREE_GONE", f"The checkout of {task_key!r} was removed. Create a new Child.")
        status = await self._order(child, message)
        return {"child_id": child.id, "status": "resumed" if status == GONE else status}

    async def can_write(self, main_id: str, task_key: str) -> bool:
        """Whether that Child can, itself or through its own Children."""
        child = await self._own_child(main_id, task_key)
        return not child.read_only or (child.role == "deputy" and child.ceiling != "read-only")

    async def list_children(self, main_id: str) -> Json:
        """A local Main lasts for years, so of its Children that have ended only the newest are looked at."""
        in_hand, omitted = {child.id for child in self._in_hand()}, 0

        def recent(children: list[Child]) -> list[Child]:
            nonlocal omitted
            children = sorted(children, key=lambda child: child.created_at)
            kept = [child for child in children[:-_LISTED] if child.id in in_hand] + children[-_LISTED:]
            omitted = len(children) - len(kept)
            return kept

        rows = [
            {"child_id": one.child.id, "task_key": one.child.task_key, "role": one.child.role, "status": one.status}
            for one in await self.accounts.sightings(main_id, chosen=recent)
        ]
        newest = fitting_items(reversed(rows))[::-1]
        omitted += len(rows) - len(newest)
        return {"children": newest} | ({"omitted": omitted} if omitted else {})

    async def send_up(self, capability: Capability, kind: Kind, key: str, **fields: object) -> Json:
        child = await self.holder(capability)
        return {"message_key": key, "status": await self._courier.send(child, child.message(kind, key, **fields))}

    async def turn_is_ending(self, capability: Capability) -> None:
        if child := await self.roster.get(capability.main_id, capability.holder_id):
            self._supervisor.changed(child)

    def link(self, child: Child) -> str | None:
        return self._providers[child.provider].link(child)

    async def holder(self, capability: Capability) -> Child:
        if child := await self.roster.get(capability.main_id, capability.holder_id):
            return child
        raise EvexError("NOT_ADMITTED", "You have no Mission yet, so you may use no tool. Reply in plain text.")

    async def _create_child(self, main: Main, request: ChildRequest) -> Json:
        deadline = time.monotonic() + _MAIN_PATIENCE_SEC
        child, created = await self._creation.accept(main, request)
        self._tell(child)
        orders, status = self._supervisor.orders, GONE
        with orders.expecting(child.message("MISSION", MISSION_KEY)) as outcome:
            if created or any(order.message.kind == "MISSION" for order in await orders.letters(child.id)):
                self._supervisor.changed(child)
                status = await outcome(max(deadline - time.monotonic(), 0))
        if status == GONE and not await self.roster.get(main.id, child.id):
            raise EvexError("START_FAILED", f"{child.task_key!r} could not start. Call again to learn why.")
        status = "started" if status == GONE else status
        result = {"child_id": child.id, "created": created, "status": status, "checkout_path": str(child.worktree.path)}
        result["branch"] = child.worktree.branch
        if link := self.link(child):
            result["conversation_url"] = link
        warnings = [_EDITS_LEFT_OUT] if child.worktree.edits_left_out else []
        if warning := " ".join([*warnings, *child.worktree.warnings]):
            result["warning"] = warning
        if failure := await self._worktrees.failed_setup(child.worktree):
            result["failed_setup"] = failure.model_dump()
        return result

    async def _own_child(self, main_id: str, task_key: str) -> Child:
        if child := await self._creation.find(main_id, task_key):
            return child
        raise EvexError("UNKNOWN_CHILD", f"You have no Child with the task_key {task_key!r}. See list_children.")

    async def _was_sent(self, child: Child, message: Message) -> bool:
        with suppress(Unavailable):  # the supervisor looks again before it sends
            admitted = await self.roster.get(child.main_id, child.id)
            return bool(admitted) and await self._providers[child.provider].holds(child.id, message)
        return False

    async def _order(self, child: Child, message: Message) -> str:
        orders = self._supervisor.orders
        with orders.expecting(message) as outcome:
            try:
                accepted = await orders.put(Letter(child=child, message=message))
            finally:
                self._supervisor.changed(child)
            return await outcome(_MAIN_PATIENCE_SEC) if accepted else "duplicate"

    def _in_hand(self) -> list[Child]:
        groups = (self._supervisor.at_work, self._supervisor.workers.subjects, self._courier.workers.subjects)
        return [child for group in groups for child in group.values()]

    def _tell(self, child: Child | None) -> None:
        self.overview.forget(child)
        for listener in self.listeners:
            listener(child)

    def _access(self, child: Child) -> Access:
        token, hook_token = self._authority.child_tokens(child)
        return Access(url=self._url(), token=token, hook_token=hook_token, gate=self.roster.gate(child))

    async def _drain(self) -> None:
        """Let what is under way finish. What cannot is stored, and the next replica takes it up."""
        await self._recovery.workers.close()
        await asyncio.gather(self._supervisor.workers.close(_DRAIN_SEC), self._courier.workers.close(_DRAIN_SEC))
        await self._background.close()
