"""Looks at a Child's checkout on its Main's behalf."""

from collections.abc import Mapping

from evex.core.errors import EvexError
from evex.core.missions import Child
from evex.core.ports import Provider
from evex.core.wakes import FAILED_TO_START, SUSPENDED
from evex.missions.spool import Letter
from evex.worktrees import Worktrees


class Inspector:
    def __init__(self, worktrees: Worktrees, providers: Mapping[str, Provider]) -> None:
        self._worktrees = worktrees
        self._providers = providers

    async def secure(self, child: Child) -> str | None:
        """Put a writer's work on its branch, and that branch in the user's repository. Returns why not, if not."""
        if child.read_only:
            return None
        # A local sandbox often cannot commit in a linked worktree, and widening it would be worse.
        if self._providers[child.provider].check_runner is None:
            try:
                await self._worktrees.commit(child.worktree, f"Work of {child.agent} on {child.task_key}")
            except EvexError as error:  # the Main must hear from its Child all the same
                return f"The work could not be committed, and is still in {child.worktree.path}: {error.message}"
        return await self._worktrees.publish(child.worktree)

    async def state(self, child: Child) -> str:
        return await self._worktrees.fingerprint(child.worktree)

    async def with_evidence(self, letter: Letter) -> Letter:
        child, message = letter.child, letter.message
        not_published = await self.secure(child)
        state = await self.state(child) if message.kind == "RESULT" else None
        unfinished = message.fields.get("status") in {FAILED_TO_START, "canceled", *SUSPENDED}
        evidence = await self._worktrees.evidence(
            child.worktree,
            read_only=child.read_only,
            allowed_paths=child.allowed_paths,
            checks=() if unfinished else child.checks,
            runner=self._providers[child.provider].check_runner,
        )
        message = message.with_fields(branch=child.worktree.branch, evidence=evidence.model_dump(mode="json"))
        if not_published:
            message = message.with_fields(not_published=not_published)
        return letter.model_copy(update={"message": message, "checkout_state": state})
