"""Checkouts, evidence, commits, checks and merges."""

import asyncio
import os
from collections.abc import Sequence

from evex.core.errors import EvexError
from evex.core.worktrees import CheckRunner, Evidence, Worktree
from evex.settings import CurrentSettings
from evex.system.sandbox import require_sandbox
from evex.worktrees import checkouts, commits, sources
from evex.worktrees.checks import not_run, require_known, run_checks
from evex.worktrees.evidence import fingerprint, gather
from evex.worktrees.layout import lock
from evex.worktrees.mirrors import open_mirror
from evex.worktrees.plans import Request, plan_from_mirror, plan_from_source


class Worktrees:
    def __init__(self, settings: CurrentSettings) -> None:
        self._settings = settings
        self._sandbox_works = False

    async def prepare(
        self, name: str, *, repository: str, branch: str | None, head_sha: str | None, read_only: bool, new_branch: str
    ) -> Worktree:
        """Make `delivery/<name>`, or verify that it is still as it was made."""
        path = self._settings().workspace_root / "delivery" / name
        request = Request(
            path=path,
            repository=repository,
            branch=branch,
            head_sha=head_sha,
            read_only=read_only,
            new_branch=new_branch,
        )
        try:
            async with lock(path):
                return await self._prepare(request)
        except OSError as error:
            raise EvexError(
                "WORKSPACE_UNUSABLE",
                f"Cannot make {path}: {error}. Check that workspace.root is writable and has room, and call again.",
            ) from None

    async def restore(self, worktree: Worktree) -> None:
        """Put the branch and head back if they were only switched, then verify the checkout again."""
        async with lock(worktree.path):
            if not worktree.from_path:
                await open_mirror(worktree.mirror, worktree.repository)
            await checkouts.restore(worktree)

    async def require_checks(self, names: Sequence[str], *, sandboxed: bool) -> None:
        require_known(self._settings(), names)
        if names and sandboxed and not self._sandbox_works:
            await require_sandbox()
            self._sandbox_works = True

    async def commit(self, worktree: Worktree, message: str) -> None:
        """Commit what is uncommitted. A worktree that is damaged or off its branch is left for `evidence` to report."""
        if not worktree.detached:
            async with lock(worktree.path):
                await commits.commit(worktree, message)

    async def publish(self, worktree: Worktree) -> str | None:
        """Copy the result branch back to a repository that was named by path. Returns why not, if it could not."""
        if worktree.detached or not worktree.from_path:
            return None
        try:
            return await sources.publish(worktree, self._settings().allowed_roots)
        except EvexError as error:
            return error.message

    async def diff(self, worktree: Worktree, max_chars: int) -> str:
        """What a writer has committed, or what a reader's commit changes since it left the default branch."""
        return await commits.diff(worktree, max_chars, self._settings().allowed_roots)

    async def fingerprint(self, worktree: Worktree) -> str:
        """Changes whenever the head, the branch or any uncommitted content does."""
        return await fingerprint(worktree)

    async def evidence(
        self,
        worktree: Worktree,
        *,
        read_only: bool,
        allowed_paths: Sequence[str] | None,
        checks: Sequence[str],
        runner: CheckRunner | None = None,
    ) -> Evidence:
        """Without a `runner`, the checks run in the local OS sandbox."""
        evidence, total_commits = await gather(worktree, read_only=read_only, allowed_paths=allowed_paths or ())
        if checks and evidence.head_sha:
            results = await run_checks(self._settings(), worktree, evidence.head_sha, checks, runner)
        else:
            results = not_run(checks, "the worktree has no readable head")
        return evidence.model_copy(update={"checks": results}).bounded(total_commits)

    async def _prepare(self, request: Request) -> Worktree:
        settings, source = self._settings(), None
        if request.repository.startswith(("/", "~/")):
            source = await sources.open_source(request.repository, settings.allowed_roots)
        if not await asyncio.to_thread(os.path.lexists, request.path):
            worktree = await (plan_from_source(request, source) if source else plan_from_mirror(request))
            await checkouts.create(worktree, source, settings.workspace.copy_files)
            return worktree
        found = await asyncio.to_thread(checkouts.recorded, request.path)
        if not (found and request.is_met_by(found, str(source.top) if source else request.repository)):
            raise EvexError(
                "CHECKOUT_MISMATCH",
                f"{request.path} exists, and is not the checkout that was asked for. "
                "EVEX never reuses a worktree, so start again under a new key.",
            )
        if not source:
            await open_mirror(found.mirror, found.repository)
        await checkouts.verify(found)
        return found
