"""Turns, and the sessions that join them. A turn belongs to the daemon: it outlives the call and the host."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path

from evex.agents.inputs import checked_inputs
from evex.agents.registry import Agents
from evex.agents.traces import Traces
from evex.core.errors import EvexError, Unavailable
from evex.core.inputs import Inputs
from evex.core.sandbox import choose_sandbox, lowest
from evex.inbox.progress import Progress
from evex.settings import CurrentSettings
from evex.system.cwd import checked_cwd, is_fallback
from evex.system.process import STOP_GRACE_SEC
from evex.system.process_tree import end_marked
from evex.system.tasks import Background
from evex.turns.providers import HostsProviders
from evex.turns.queue import TurnQueue
from evex.turns.records import Draft, Outcome, Session, Turn, TurnRequest
from evex.turns.runner import INTERRUPTED, Authorized, Runner
from evex.turns.store import TurnStore

log = logging.getLogger(__name__)

_CLOSE_SEC = 15
_RETRY_SEC = 2

# Given a turn that the last daemon left unfinished, returns the request under which it goes on elsewhere, if it does.
ResumeElsewhere = Callable[[Turn], Awaitable[TurnRequest | None]]


class Turns:
    def __init__(self, settings: CurrentSettings, agents: Agents, store: TurnStore) -> None:
        self.agents = agents
        self.store = store
        self.progress = Progress()
        self.providers = HostsProviders(settings)
        self.listeners: list[Callable[[Turn], Awaitable[None]]] = []  # told of each turn's end, once it is stored
        self._settings = settings
        self._queue = TurnQueue(lambda: settings().limits.max_concurrent_turns)
        self._runners: dict[tuple[str, int], Runner] = {}
        self._telling = 0
        self._awaiting_owners: list[Turn] = []
        self._tasks = Background()
        self._starting = asyncio.Lock()
        self._open = False

    @property
    def busy(self) -> bool:
        return bool(self._runners or self._telling or self._starting.locked())

    @property
    def under_way(self) -> int:
        """How many turns have a slot, or have ended and are being told of."""
        return len(self._runners) - self._queue.waiting + self._telling

    @asynccontextmanager
    async def running(self, resume_after_restart: ResumeElsewhere) -> AsyncIterator[None]:
        cut_short = await self._recover(resume_after_restart)
        self._open = True
        for turn in cut_short:
            self._tasks.start(self._tell(turn))
        try:
            yield
        finally:
            self._open = False
            async with self._starting:
                for runner in self._runners.values():
                    runner.stop("interrupted")
            await self._tasks.close(_CLOSE_SEC)

    async def start(self, request: TurnRequest) -> Turn:
        """Queue a turn, or return the one that the request's key has already started."""

        async def start_once() -> Turn:
            async with self._starting:
                earlier = await self.repeated(request)
                return earlier if earlier else await self._start(request)

        # A caller who leaves half-way must not leave a stored turn that nothing runs.
        return await self._tasks.run_shielded(start_once())

    async def run(self, request: TurnRequest, *, max_reply_chars: int, stops_with_caller: bool) -> Outcome:
        """Run an owner's turn to its end. It waits for room, and out any fault that passes. A refusal is raised."""
        while True:
            starting = asyncio.ensure_future(self.start(request))
            try:
                turn = await self.ended(await asyncio.shield(starting))
            except Unavailable:
                await asyncio.sleep(_RETRY_SEC)
            except asyncio.CancelledError:
                with suppress(EvexError):
                    session_id = (await starting).session_id
                    if stops_with_caller:
                        await self.cancel(session_id)
                raise
            else:
                return await self.outcome(turn, max_reply_chars, from_end=True)

    async def outcome(self, turn: Turn, max_reply_chars: int, *, from_end: bool = False) -> Outcome:
        start = max(turn.output_chars - max_reply_chars, 0) if from_end else 0
        return Outcome(turn, await self.store.text(turn, "output", offset=start, max_chars=max_reply_chars))

    async def requeue(self, equip: Callable[[TurnRequest], Awaitable[TurnRequest]]) -> None:
        """Queue the Children's turns that the last daemon had not begun. `equip` adds what is never stored."""
        waiting, self._awaiting_owners = self._awaiting_owners, []
        for turn in waiting:
            try:
                self._run(turn, await equip(await self._request_of(turn)))
            except (EvexError, OSError):
                await self.store.end(turn, "interrupted", INTERRUPTED)

    async def ended(self, turn: Turn) -> Turn:
        if runner := self._runners.get(turn.id):
            await runner.over.wait()
            return runner.turn
        return await self.store.turn(*turn.id)

    async def cancel(self, session_id: str) -> list[Turn]:
        """Stop the session's unfinished turns, and return them when nothing of them is left running."""
        runners = [runner for runner in self._runners.values() if runner.turn.session_id == session_id]
        for runner in runners:
            runner.stop("canceled")
        for runner in runners:
            await runner.over.wait()
        return [runner.turn for runner in runners]

    def waiting_owners(self) -> set[str | None]:
        return {runner.turn.owner for runner in self._runners.values() if not runner.ticket.admitted.is_set()}

    async def session_of(self, owner: str | None, session_id: str) -> Session:
        """The session, if this owner may act on it. Hosts are no owner."""
        session = await self.store.session(session_id)
        if session.owner != owner:
            raise EvexError(
                "SESSION_OWNED",
                f"That session belongs to {session.owner or 'a host'}. Use the Mission or workboard tools.",
            )
        return session

    async def repeated(self, request: TurnRequest) -> Turn | None:
        """The turn that the request's key has already started."""
        turn = await self.store.turn_by_key(request.owner or request.project, request.key) if request.key else None
        if turn and not request.owner and turn.fingerprint != request.fingerprint:
            raise EvexError(
                "IDEMPOTENCY_KEY_REUSED",
                f"That idempotency_key started another request, in session {turn.session_id}. Use a new key.",
            )
        return turn

    async def agent_of(self, request: TurnRequest) -> str | None:
        if request.agent or not request.session_id:
            return request.agent
        return (await self.session_of(request.owner, request.session_id)).agents[-1]

    async def draft(self, request: TurnRequest, *, remote: bool) -> Draft:
        """Check a request and fill in its defaults, and start nothing."""
        settings = self._settings()
        session = await self.session_of(request.owner, request.session_id) if request.session_id else None
        agent, cwd = await self.agent_of(request), request.cwd or (session.cwd if session else None)
        if not (agent and cwd):
            raise EvexError("INVALID_ARGUMENTS", "A new session needs an agent and a cwd. Pass both.")
        cwd = await self._checked_cwd(cwd, request.owner, fixed=session.cwd if session else None)
        backend = self.agents.get(agent, remote=remote)
        ceiling = lowest(self.agents.ceiling(agent), request.ceiling)
        sandbox = choose_sandbox(request.sandbox, default=settings.defaults.sandbox, ceiling=ceiling)
        if sandbox != "read-only":
            await self._refuse_writing_unasked(request, session, cwd)
        if len(request.text) > backend.max_prompt_chars:
            raise EvexError(
                "PROMPT_TOO_LARGE",
                f"{agent} takes at most {backend.max_prompt_chars} characters. "
                + ("Shorten the prompt." if self.agents.is_remote(agent) else "Put the rest in a file for it to read."),
            )
        await self.checked_inputs(request.inputs)
        await backend.admit(cwd, sandbox)
        model = request.model or settings.agents.of(agent).default_model
        session_id, index = (session.id, session.turns) if session else ("", 0)
        return Draft(session_id=session_id, index=index, agent=agent, cwd=cwd, sandbox=sandbox, model=model)

    async def checked_inputs(self, inputs: Inputs) -> Inputs:
        return await asyncio.to_thread(checked_inputs, self._settings(), inputs) if inputs.grants_access else inputs

    async def _start(self, request: TurnRequest) -> Turn:
        settings = self._settings()
        if not self._open:
            raise Unavailable("SHUTTING_DOWN", "EVEX is stopping and started nothing. Call again in a moment.")
        # Children and boards have limits of their own on how many turns they ask for, so theirs simply wait.
        waiting = self._queue.waiting_for_hosts
        if request.owner is None and waiting >= settings.limits.max_queued_turns:
            raise Unavailable("QUEUE_FULL", f"{waiting} turns are queued already. Call wait, then try again.")
        if request.host:
            request = replace(request, provider=self.providers.remember(request.host.provider_variables))
        turn = await self.store.add(request, await self.draft(request, remote=bool(request.approved)))
        self._run(turn, request)
        return turn

    def _run(self, turn: Turn, request: TurnRequest) -> None:
        runner = Runner(turn, request, self._queue.join(turn), self.store, self.progress, self._authorize)
        self._runners[turn.id] = runner
        self._tasks.start(self._run_to_its_end(runner))

    async def _checked_cwd(self, cwd: Path, owner: str | None, *, fixed: Path | None) -> Path:
        real = await asyncio.to_thread(checked_cwd, self._settings(), cwd, skip_root_check=owner is not None)
        if fixed and real != fixed:
            raise EvexError("CWD_CHANGED", f"The session works in {fixed}, not {real}. Start a new one to work there.")
        return real

    async def _refuse_writing_unasked(self, request: TurnRequest, session: Session | None, cwd: Path) -> None:
        """`defaults.cwd` often holds all of a user's projects, so an agent writes there only if it was named."""
        if request.names_cwd or request.owner or not request.host:
            return
        if session and (await self.store.turn(session.id, session.turns - 1)).sandbox != "read-only":
            return  # it was named for that turn
        if await asyncio.to_thread(is_fallback, self._settings(), request.host.cwd, cwd):
            raise EvexError(
                "CWD_REQUIRED",
                f"Your directory is outside the allowed roots, so this turn would write in {cwd}, which you did not "
                "name. Call delegate_task with the project's directory as cwd.",
            )

    async def _authorize(self, turn: Turn, request: TurnRequest) -> Authorized:
        """While a turn queued, a folder may have become a link, or the user may have narrowed the config."""
        await self._checked_cwd(turn.cwd, turn.owner, fixed=turn.cwd)
        choose_sandbox(turn.sandbox, default=turn.sandbox, ceiling=self.agents.ceiling(turn.agent))
        is_owned = request.owner and not request.approved
        provider_variables = (
            await self.providers.of(turn.project) if is_owned else self.providers.named(request.provider)
        )
        inputs = await self.checked_inputs(request.inputs)
        return Authorized(self.agents.get(turn.agent, remote=True), self._settings(), inputs, provider_variables)

    async def _run_to_its_end(self, runner: Runner) -> None:
        try:
            await runner.finish()
        finally:
            del self._runners[runner.turn.id]
            self._queue.leave(runner.ticket)
            runner.over.set()
        if runner.turn.ended:
            await self._tell(runner.turn)

    async def _tell(self, turn: Turn) -> None:
        self._telling += 1
        try:
            for listener in self.listeners:
                try:
                    await listener(turn)
                except Exception:
                    log.exception("listener failed", extra={"session_id": turn.session_id})
        finally:
            self._telling -= 1

    async def _recover(self, resume_after_restart: ResumeElsewhere) -> list[Turn]:
        """End what a daemon that crashed left running, and take up what has gone on without it."""
        if unfinished := await self.store.unfinished():
            await end_marked({turn.mark for turn in unfinished}, STOP_GRACE_SEC)
        cut_short, going_on = [], []
        for turn in unfinished:
            if request := await resume_after_restart(turn):
                going_on.append((turn, request))
            elif turn.waiting and turn.waiting["needs"] == "nothing":
                going_on.append((turn, await self._request_of(turn)))
            elif turn.waiting and turn.waiting["needs"] == "capability":
                self._awaiting_owners.append(turn)
            else:
                details = await Traces(self._settings().state_dir, *turn.id).end()
                cut_short.append(await self.store.end(replace(turn, details=details), "interrupted", INTERRUPTED))
        for turn, request in going_on:  # last, so that none meets what a crashed turn left in its folder
            self._run(turn, request)
        return cut_short

    async def _request_of(self, turn: Turn) -> TurnRequest:
        return TurnRequest.of_waiting(turn, await self.store.text(turn, "prompt", max_chars=turn.prompt_chars))
