"""Makes and furnishes a Child's checkout, and looks at it on its Main's behalf."""

import asyncio
from collections.abc import Coroutine, Mapping
from functools import partial
from typing import Any, TypeVar

from evex.core.commit_messages import commit_message
from evex.core.errors import EvexError, Unavailable
from evex.core.messages import Message
from evex.core.missions import Child
from evex.core.model import Json
from evex.core.ports import Provider
from evex.core.sizes import fitting_items
from evex.core.wakes import FAILED_TO_START, SUSPENDED
from evex.missions.queue import PendingMessage
from evex.missions.rules.briefing import with_checkout
from evex.missions.store import ChildStore
from evex.missions.tokens import Tokens
from evex.worktrees.service import Worktrees

T = TypeVar("T")

_CANCEL_NOTICED_SEC = 0.2  # it may come through another replica
_CHILDREN_BYTES = 10_000


class ChildCheckouts:
    def __init__(
        self, worktrees: Worktrees, providers: Mapping[str, Provider], tokens: Tokens, store: ChildStore
    ) -> None:
        self._store = store
        self._worktrees = worktrees
        self._providers = providers
        self._tokens = tokens

    async def check_out(self, mission: PendingMessage) -> PendingMessage:
        """The Mission with its worktree made."""
        child, wanted = mission.child, mission.checkout
        assert wanted
        deputy = await self._store.get(child.root_id, child.main_id) if child.has_deputy_as_main else None
        worktree = await self._worktrees.prepare(
            child.worktree.path.name,
            repository=wanted.repository,
            branch=wanted.branch,
            head_sha=wanted.head_sha,
            read_only=child.read_only,
            new_branch=child.worktree.branch,
            include_edits=wanted.include_edits,
            checks=child.checks,
            within=deputy.worktree if deputy else None,
        )
        made = {"child": child.model_copy(update={"worktree": worktree}), "checkout": None}
        return mission.model_copy(update=made | {"message": with_checkout(mission.message, worktree)})

    async def restore(self, child: Child) -> None:
        await self._worktrees.restore(child.worktree)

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

    async def commit_and_publish(self, child: Child, summary: str) -> None:
        """Put a writer's work on its branch, and that branch in the user's repository."""
        if child.read_only:
            return
        why_not = await self._commit(child, summary)
        if why_not is None:
            await self._worktrees.publish(child.worktree)

    async def state(self, child: Child) -> str:
        return await self._worktrees.fingerprint(child.worktree)

    async def with_evidence(self, entry: PendingMessage) -> PendingMessage:
        child, message = entry.child, entry.message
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
        if child.role == "deputy":
            message = message.with_fields(**await self._work_below(child))
        return entry.model_copy(update={"message": message, "checkout_state": state})

    async def _work_below(self, deputy: Child) -> Json:
        """What a deputy's Children changed, as git has it and not as the deputy tells it."""
        rows = []
        for child in sorted(await self._store.children_of(deputy.id), key=lambda one: one.created_at):
            found = await self._worktrees.evidence(
                child.worktree, read_only=child.read_only, allowed_paths=child.allowed_paths, checks=()
            )
            if not child.read_only or found.violations:
                names = {"child_id": child.id, "task_key": child.task_key, "branch": child.worktree.branch}
                wanted = {"base_sha", "head_sha", "changed_files", "dirty", "violations", "omitted"}
                rows.append(names | found.model_dump(mode="json", include=wanted, exclude_defaults=True))
        shown = fitting_items(rows, _CHILDREN_BYTES)
        return {"children": shown} | ({"children_omitted": len(rows) - len(shown)} if shown != rows else {})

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
                if await self._tokens.is_canceled(child):
                    return None
            return task.result()
        finally:
            task.cancel()
            await asyncio.wait([task])
