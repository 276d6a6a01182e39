"""The life of one turn, from its place in the queue to its stored end."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from evex.core.backend import Backend, Job, Report, ResumeFailed
from evex.core.errors import EvexError
from evex.core.inputs import Inputs
from evex.inbox.progress import Progress
from evex.settings import Settings
from evex.system.clock import awake_timeout
from evex.system.tasks import Background
from evex.turns.continuity import History, history_for
from evex.turns.queue import Ticket
from evex.turns.records import Turn, TurnRequest, TurnStatus
from evex.turns.store import TurnStore

log = logging.getLogger(__name__)

INTERRUPTED = EvexError(
    "TURN_INTERRUPTED", "EVEX stopped before the turn ended. Check what it had changed, then continue the session."
)
_STORE_RETRY_SEC = 2


class Authorized(NamedTuple):
    backend: Backend
    settings: Settings  # which the turn keeps
    inputs: Inputs
    provider_variables: Mapping[str, str]


# Checks again, at launch, that the turn is allowed.
Authorize = Callable[[Turn, TurnRequest], Awaitable[Authorized]]


class Runner:
    def __init__(
        self,
        turn: Turn,
        request: TurnRequest,
        ticket: Ticket,
        store: TurnStore,
        progress: Progress,
        authorize: Authorize,
    ) -> None:
        self.turn = turn
        self.ticket = ticket
        self.over = asyncio.Event()
        self._request = request
        self._store = store
        self._writes = Background()
        subjects = [turn.session_id, turn.owner] if turn.owner else [turn.session_id]
        self._report = Report(
            progress=lambda activity: progress.publish(subjects, f"{turn.agent}: {activity}"),
            remember=lambda native_id: self._writes.start(store.update(turn, native_id=native_id)),
            details=dict(request.details),
        )
        self._giving_up = False
        self._has_begun = False
        self._is_noted_as_waiting = turn.waiting is not None
        self._work = asyncio.create_task(self._run(authorize))

    def stop(self, status: Literal["canceled", "interrupted"]) -> None:
        self._giving_up |= status == "interrupted"
        if self._report.stopped_as is None:
            self._report.stopped_as = status
            self._work.cancel()

    async def finish(self) -> None:
        """Wait for the turn and store how it ended. A full disk delays this, and loses nothing."""
        await asyncio.wait([self._work])
        await self._writes.close(grace_sec=60)
        status, error = self._outcome()
        if status == "interrupted" and self._request.approved:
            return  # it goes on elsewhere, and the next daemon takes it up
        if status == "interrupted" and not self._has_begun:
            await self._note_waiting()
            return
        while True:
            try:
                self.turn = await self._store.end(self.turn, status, error, self._report)
                return
            except EvexError:
                if self._giving_up:
                    raise
                log.exception("cannot store a turn", extra={"session_id": self.turn.session_id})
                await asyncio.sleep(_STORE_RETRY_SEC)

    def _outcome(self) -> tuple[TurnStatus, EvexError | None]:
        if self._work.cancelled():
            return ("canceled", None) if self._report.stopped_as == "canceled" else ("interrupted", INTERRUPTED)
        error = self._work.exception()
        if error is None:
            return self._work.result(), None
        if isinstance(error, EvexError):
            return "timed_out" if error.code == "TURN_TIMED_OUT" else "failed", error
        log.error("turn failed", exc_info=error, extra={"session_id": self.turn.session_id})
        return "failed", EvexError("INTERNAL_ERROR", "EVEX failed unexpectedly; its log has the cause. Try again.")

    async def _run(self, authorize: Authorize) -> TurnStatus:
        if not (self.ticket.admitted.is_set() or self._request.approved):
            await self._note_waiting()
        await self.ticket.admitted.wait()
        allowed = await authorize(self.turn, self._request)
        seconds = self._request.timeout_sec or allowed.settings.defaults.timeout_sec
        try:
            async with awake_timeout(seconds):
                try:
                    return await self._attempt(allowed, may_resume=True)
                except ResumeFailed:
                    return await self._attempt(allowed, may_resume=False)
        except TimeoutError:
            raise EvexError(
                "TURN_TIMED_OUT",
                f"The turn was stopped after {seconds:g} s. Continue the session, with a larger timeout_sec if needed.",
            ) from None

    async def _note_waiting(self) -> None:
        if not self._is_noted_as_waiting:
            self._is_noted_as_waiting = True
            await self._store.update(self.turn, waiting=self._request.terms)

    async def _attempt(self, allowed: Authorized, *, may_resume: bool) -> TurnStatus:
        turn, request, (backend, settings, inputs, provider_variables) = self.turn, self._request, allowed
        room = min(settings.handoff_max_chars, max(0, backend.max_prompt_chars - len(request.text)))
        if request.approved:
            context = History(continuity=request.approved.continuity)
        else:
            context = await history_for(self._store, turn, max_chars=room, may_resume=may_resume)
        started_at = turn.started_at or time.time()
        self._has_begun = True
        begun = {"status": "running", "started_at": started_at, "continuity": context.continuity, "waiting": None}
        noted = self._writes.start(self._store.update(turn, **begun))
        # Writes keep their order, so an agent can start while this one is synced, unless a crash would then repeat it.
        if request.approved or self._is_noted_as_waiting:
            await asyncio.shield(noted)
        self._report.progress("started")
        job = Job(
            session_id=turn.session_id,
            turn=turn.index,
            prompt=context.transcript + request.text,
            cwd=turn.cwd,
            sandbox=turn.sandbox,
            mark=turn.mark,
            model=turn.model,
            reasoning_effort=inputs.reasoning_effort,
            add_dirs=list(map(Path, inputs.add_dirs)),
            images=list(map(Path, inputs.images)),
            mcp_servers=inputs.mcp_servers,
            provider_variables=provider_variables,
            extras=request.extras,
            mcp=request.mcp,
            environment=request.environment,
            native_id=context.native_id,
            totals=context.totals,
            permit=request.approved.permit if request.approved else None,
        )
        return await backend.run(job, self._report)
