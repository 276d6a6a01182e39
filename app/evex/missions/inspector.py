"""Furnishes a Child's checkout, and looks at it on its Main's behalf."""

import asyncio
from collections.abc import Coroutine, Mapping
from functools import partial
from typing import Any, TypeVar

from evex.core.commit_messages import commit_message
from evex.core.errors import EvexError, Unavailable
from evex.core.messages import Message
from evex.core.missions import Child
from evex.core.ports import Provider
from evex.core.wakes import FAILED_TO_START, SUSPENDED
from evex.missions.authority import Authority
from evex.missions.spool import Letter
from evex.worktrees import Worktrees

T = TypeVar("T")

_CANCEL_NOTICED_SEC = 0.2  # it may come through another replica


class Inspector:
    def __init__(self, worktrees: Worktrees, providers: Mapping[str, Provider], authority: Authority) -> None:
        self._worktrees = worktrees
        self._providers = providers
        self._authority = authority

    async def furnish(self, child: Child, order: Message) -> Message | None:
        """Install what the order's turn needs. Returns the order with what the Child has, or None after a cancel."""
        runner = self._providers[child.provider].check_runner
        furnishing = self._worktrees.furnish(
            child.worktree, child.agent, writes=not child.read_only, checks=child.checks, runner=runner
        )
        try:
            briefing = await self._unless_canceled(child, furnishing)
        except Unavailable:
            raise
        except (EvexError, OSError) as error:  # the Child may be the one to put it right
            return order.with_fields(environment=[f"Nothing could be installed. {error}"])
        if briefing is None:
            return None
        told = order.with_fields(environment=[*briefing.facts, *briefing.warnings])
        return told.with_fields(failed_setup=briefing.failed_setup.model_dump()) if briefing.failed_setup else told

    async def secure(self, child: Child, summary: str) -> None:
        """Put a writer's work on its branch, and that branch in the user's repository."""
        if not (child.read_only or await self._commit(child, summary)):
            await self._worktrees.publish(child.worktree)

    async def state(self, child: Child) -> str:
        return await self._worktrees.fingerprint(child.worktree)

    async def with_evidence(self, letter: Letter) -> Letter:
        child, message = letter.child, letter.message
        summary = message.fields.get("summary") or message.fields.get("terminal_response", "")
        not_committed = None if child.read_only else await self._commit(child, summary)
        state = await self.state(child) if message.kind == "RESULT" else None
        unfinished = message.fields.get("status") in {FAILED_TO_START, "canceled", *SUSPENDED}
        look = partial(
            self._worktrees.evidence,
            child.worktree,
            read_only=child.read_only,
            allowed_paths=child.allowed_paths,
            checks=() if unfinished else child.checks,
            runner=self._providers[child.provider].check_runner,
        )
        evidence = await (self._unless_canceled(child, look()) if child.checks and not unfinished else look())
        evidence = evidence or await look(skip_checks_because="the Child was canceled")
        # Of the very commit that the evidence describes, since the Child may still be at work.
        not_published = await self._worktrees.publish(child.worktree, evidence.head_sha)
        message = message.with_fields(branch=child.worktree.branch, evidence=evidence.model_dump(mode="json"))
        if why := not_committed or not_published:
            message = message.with_fields(not_published=why)
        return letter.model_copy(update={"message": message, "checkout_state": state})

    async def _commit(self, child: Child, summary: str) -> str | None:
        """Returns why the work is not committed, if so."""
        # A local sandbox often cannot commit in a linked worktree, and widening it would be worse.
        is_local = self._providers[child.provider].check_runner is None
        message = commit_message(summary, task=f"Work on {child.task_key}", agent=child.agent) if is_local else None
        try:
            await self._worktrees.commit(child.worktree, message)
        except (EvexError, OSError) as error:  # the Main must hear from its Child all the same
            return f"The work could not be committed, and is still in {child.worktree.path}: {error}"
        return None

    async def _unless_canceled(self, child: Child, work: Coroutine[Any, Any, T]) -> T | None:
        """Whatever the work started has stopped by the time this returns."""
        task = asyncio.create_task(work)
        try:
            while not (await asyncio.wait([task], timeout=_CANCEL_NOTICED_SEC))[0]:
                if await self._authority.is_canceled(child):
                    return None
            return task.result()
        finally:
            task.cancel()
            await asyncio.wait([task])
