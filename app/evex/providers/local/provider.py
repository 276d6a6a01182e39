"""The Provider whose Children are sessions: each turn of a Child is a turn of its one session."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace

from evex.core.backend import McpServer
from evex.core.errors import EvexError
from evex.core.grants import Main
from evex.core.messages import MAX_TEXT_CHARS, Message, read_message
from evex.core.missions import Child, ChildRequest
from evex.core.model import Json
from evex.core.ports import Access, Listener, Sighting
from evex.core.roles import WRITING_ROLES, Role
from evex.core.sandbox import Sandbox, choose_sandbox
from evex.core.wakes import Ending
from evex.providers.local import records
from evex.sessions import Sessions, Turn, TurnRequest
from evex.settings import CurrentSettings
from evex.system.database import Database
from evex.worktrees import Worktrees

_DIFF_CHARS = 200_000


class LocalChildren:
    check_runner = None

    def __init__(self, settings: CurrentSettings, database: Database, sessions: Sessions, worktrees: Worktrees) -> None:
        self._settings = settings
        self._database = database
        self._sessions = sessions
        self._worktrees = worktrees

    @asynccontextmanager
    async def watch(self, listener: Listener, access: Callable[[Child], Access]) -> AsyncIterator[None]:
        self._listener, self._access = listener, access
        self._sessions.listeners.append(self._turn_ended)
        await self._sessions.requeue(self._equip)
        try:
            yield
        finally:
            self._sessions.listeners.remove(self._turn_ended)

    async def holds(self, recipient_id: str, message: Message) -> bool:
        return await self._database.read(lambda db: records.has_mail(db, recipient_id, message.id))

    async def deliver(self, recipient_id: str, message: Message, *, again: bool) -> None:
        """To a deputy, which reads it in its next turn."""
        await self._store(recipient_id, {message.id: message.as_text()}, unread=True)

    async def history(self, recipient_id: str, *, about: str | None = None, after: str | None = None) -> list[Json]:
        mail = await self._database.read(lambda db: records.mail(db, recipient_id, only_unread=False))
        texts = list(mail.values())[list(mail).index(after) + 1 if after in mail else 0 :]
        return [message for message in map(read_message, texts) if about in (None, message["child_id"])]

    def vet(self, request: ChildRequest, main: Main) -> None:
        if request.capabilities:
            raise EvexError("RUNTIME_NOT_CONFIGURED", "Only an OpenHands Child can have the runtime environment.")
        assert request.agent
        ceiling = self._sessions.agents.ceiling(request.agent)
        choose_sandbox(_sandbox_of(request.role), default="read-only", ceiling=ceiling)

    async def start(self, child: Child) -> None:
        """There is no start-up to distrust: the agent begins with its Mission, already inside its sandbox."""
        await self._sessions.checked_inputs(child.inputs)
        await self._sessions.agents.get(child.agent).admit(child.worktree.start, _sandbox_of(child.role))
        await self._database.write(lambda db: records.add_child(db, child))

    async def send(self, child: Child, message: Message, *, again: bool) -> None:
        if again and await self._sessions.store.turn_by_key(_owner(child), message.id):
            return await self._store(child.id, {message.id: message.as_text()})
        if message.kind == "MISSION" and child.role in ("reviewer", "qa"):  # not all have a shell in which to run git
            message = message.with_fields(diff=await self._worktrees.diff(child.worktree, _DIFF_CHARS, for_agent=True))
        return await self._begin_turn(child, await self._unread(child) | {message.id: message.as_text()})

    async def stop(self, child: Child, notice: Message) -> None:
        if turn := await self._latest_turn(child):
            await self._sessions.cancel(turn.session_id)
        await self._store(child.id, {notice.id: notice.as_text()})

    async def observe(self, child: Child) -> Ending | None:
        turn = await self._latest_turn(child)
        if turn is None or turn.key is None:
            return Ending(key="none", status="canceled", settled=True)  # it never began
        if not turn.ended:
            return None
        outcome = await self._sessions.outcome(turn, MAX_TEXT_CHARS + 1)
        return Ending(
            key=turn.key,
            status=records.status_of(turn.status),
            response=outcome.reply,
            error=str(outcome.failure) if turn.error else None,
            settled=turn.key == await self._database.read(lambda db: records.settled_turn(db, child.id)),
        )

    async def settle(self, child: Child, ending: Ending) -> None:
        await self._database.write(lambda db: records.settle(db, child.id, ending.key))

    async def survey(self, among: Sequence[Child] | None = None) -> list[Sighting]:
        ids = None if among is None else [child.id for child in among]
        waiting = self._sessions.waiting_owners()
        return await self._database.read(lambda db: records.sightings(db, ids, waiting))

    def link(self, child: Child) -> None:
        return None

    async def _begin_turn(self, child: Child, mail: dict[str, str]) -> None:
        previous = await self._latest_turn(child)
        request = TurnRequest(
            prompt="\n\n".join(mail.values()),
            key=next(reversed(mail)),
            project=child.root_id,
            owner=_owner(child),
            session_id=previous.session_id if previous else None,
            agent=child.agent,
            cwd=child.worktree.start,
            sandbox=_sandbox_of(child.role),
            model=child.model,
            inputs=child.inputs.model_copy(update={"images": ()}) if previous else child.inputs,
            timeout_sec=self._settings().limits.local_child_turn_sec,
            extras=False,  # they could add a server or widen the sandbox
        )
        await self._sessions.start(await self._equip(request))
        await self._store(child.id, mail)

    async def _equip(self, request: TurnRequest) -> TurnRequest:
        child = await self._child_of(request.owner)
        assert child
        access = self._access(child)
        environment = await self._worktrees.environment(child.worktree, child.agent, read_only=child.read_only)
        return replace(request, mcp=McpServer(url=f"{access.url}/mcp", token=access.token), environment=environment)

    async def _store(self, child_id: str, mail: dict[str, str], *, unread: bool = False) -> None:
        await self._database.write(lambda db: records.add_mail(db, child_id, mail, unread=unread))

    async def _unread(self, child: Child) -> dict[str, str]:
        return await self._database.read(lambda db: records.mail(db, child.id, only_unread=True))

    async def _latest_turn(self, child: Child) -> Turn | None:
        return next(reversed(await self._sessions.store.turns_of_owner(_owner(child))), None)

    async def _turn_ended(self, turn: Turn) -> None:
        if child := await self._child_of(turn.owner):
            self._listener.changed(child)

    async def _child_of(self, owner: str | None) -> Child | None:
        if not (owner and owner.startswith(records.OWNER_PREFIX)):
            return None
        return await self._database.read(lambda db: records.child(db, owner.removeprefix(records.OWNER_PREFIX)))


def _owner(child: Child) -> str:
    return records.OWNER_PREFIX + child.id


def _sandbox_of(role: Role) -> Sandbox:
    return "workspace-write" if role in WRITING_ROLES else "read-only"
