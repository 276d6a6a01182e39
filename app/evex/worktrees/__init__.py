"""Checkouts, their environments, evidence, commits, checks and merges."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from evex.core.errors import EvexError
from evex.core.grants import outside_project
from evex.core.sandbox import Environment
from evex.core.worktrees import CheckRunner, Evidence, SetupFailure, Worktree
from evex.settings import CurrentSettings
from evex.system.sandbox import overlays_work, require_sandbox
from evex.system.slots import Slots
from evex.system.tasks import Background
from evex.worktrees import checkouts, commits, environments, publishing, sources
from evex.worktrees.checks import Checked, not_run, run_checks
from evex.worktrees.environments import Briefing
from evex.worktrees.evidence import fingerprint, gather
from evex.worktrees.layout import lock, mirror_git
from evex.worktrees.mirrors import open_mirror
from evex.worktrees.plans import Request, plan_from_mirror, plan_from_source
from evex.worktrees.projects import Project, project_at, require_checks
from evex.worktrees.sites import Site
from evex.worktrees.sources import Source
from evex.worktrees.syncing import complete_difference


class Worktrees:
    def __init__(self, settings: CurrentSettings, can_mount: Callable[[str], bool] = lambda agent: False) -> None:
        """`can_mount` says of an agent whether it sees overlays. Any other gets copies."""
        self._settings = settings
        self._can_mount = can_mount
        self._slots = Slots(lambda: settings().limits.max_concurrent_checks)
        self._sandbox_works = False
        self._overlays_work: bool | None = None
        self._background: Background | None = None

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Only in here is work done ahead of need."""
        self._background = background = Background()
        try:
            yield
        finally:
            self._background = None
            await background.close()

    async def prepare(
        self,
        name: str,
        *,
        repository: str,
        branch: str | None,
        head_sha: str | None,
        read_only: bool,
        new_branch: str,
        include_edits: bool = False,
        checks: Sequence[str] = (),
        within: Worktree | None = None,
    ) -> Worktree:
        """Make `delivery/<name>`, or verify that it is still as it was made.

        The project must have those checks, and lie in the project of `within`.
        """
        path = self._settings().workspace_root / "delivery" / name
        request = Request(
            path=path,
            repository=repository,
            branch=branch,
            head_sha=head_sha,
            read_only=read_only,
            new_branch=new_branch,
            include_edits=include_edits,
        )
        try:
            async with lock(path):
                return await self._prepare(request, checks, within)
        except OSError as error:
            raise EvexError(
                "WORKSPACE_UNUSABLE",
                f"Cannot make {path}: {error}. Check that workspace.root is writable and has room, and call again.",
            ) from None

    async def create(self, worktree: Worktree, source: Source | None, checks: Sequence[str] = ()) -> Worktree:
        """Make a worktree that is planned already. The caller holds its lock."""
        project = await self._site(worktree).project(worktree.base_sha)
        project.require_checks(checks)
        if source and source.promisor:  # for `git diff main`, since the agent's git cannot download
            for default in set(filter(None, await source.git.commits(*commits.DEFAULT_BRANCHES))):
                with suppress(EvexError):
                    await complete_difference(source, mirror_git(worktree), default, worktree.base_sha)
        warned = worktree.model_copy(update={"warnings": tuple(dict.fromkeys([*worktree.warnings, *project.warnings]))})
        return await checkouts.create(warned, source, project.copy_files)

    async def restore(self, worktree: Worktree) -> None:
        """Put the branch and head back if they were only switched, then verify the checkout again."""
        async with lock(worktree.path):
            if not worktree.from_path:
                await open_mirror(worktree.mirror, worktree.repository)
            await checkouts.restore(worktree)

    async def project_in(self, folder: Path) -> Project:
        """At the HEAD of the user's checkout."""
        source = await sources.open_source(str(folder), self._settings().allowed_roots)
        if not (head := (await source.git.commits("HEAD"))[0]):
            raise EvexError("COMMIT_MISSING", f"{source.top} has no commits. Make a first one and call again.")
        return await project_at(self._settings(), source.git, head, str(source.top), source.folder)

    async def try_out(self, name: str, folder: Path) -> Checked:
        """Run the set-up and every check on the HEAD of the user's checkout, and leave no worktree."""
        path = self._settings().workspace_root / "delivery" / name
        request = Request(
            path=path, repository=str(folder), branch=None, head_sha=None, read_only=True, new_branch=name
        )
        source = await sources.open_source(str(folder), self._settings().allowed_roots)
        planned = await plan_from_source(request, source)
        try:
            return await self.check(planned, planned.base_sha, list((await self.project_in(folder)).checks))
        finally:
            await asyncio.to_thread(checkouts.remove, planned)

    async def require_checks(self, folder: Path, names: Sequence[str]) -> None:
        """A folder that is no project has the global ones."""
        try:
            project = await self.project_in(folder)
        except EvexError:
            require_checks(names, self._settings().checks, "checks")
        else:
            project.require_checks(names)
        await self.require_sandbox()

    async def require_sandbox(self) -> None:
        if not self._sandbox_works:
            await require_sandbox()
            self._sandbox_works = True

    async def furnish(
        self, worktree: Worktree, agent: str, *, writes: bool, checks: Sequence[str], runner: CheckRunner | None = None
    ) -> Briefing:
        """Install the dependencies before a turn. Without a `runner`, the set-up runs in the local OS sandbox."""
        site = await self._open_site(worktree, runner)
        setup = await environments.furnish(site, mounted=site.has_overlays and self._can_mount(agent))
        project = await site.project(worktree.base_sha)
        return await asyncio.to_thread(environments.briefing, site, project, setup, checks, writes=writes)

    async def environment(self, worktree: Worktree, agent: str, *, read_only: bool) -> Environment:
        """For a local agent's turn in a furnished worktree."""
        site = await self._open_site(worktree, None)
        project, mounted = await site.project(worktree.base_sha), site.has_overlays and self._can_mount(agent)
        return await asyncio.to_thread(environments.environment, site, project, read_only=read_only, mounted=mounted)

    async def failed_setup(self, worktree: Worktree) -> SetupFailure | None:
        return await asyncio.to_thread(environments.failed_setup, worktree)

    async def commit(self, worktree: Worktree, message: str | None) -> None:
        """Commit what is uncommitted, unless there is no message, and take raw files out of the agent's own commits.

        A worktree that is damaged, off its branch or in the middle of a merge is left for `evidence` to report.
        """
        if not worktree.detached:
            async with lock(worktree.path):
                await commits.commit(worktree, message)

    async def publish(self, worktree: Worktree, head: str | None = None) -> str | None:
        """Copy the result branch back to a repository that was named by path. Returns why not, if it could not."""
        if worktree.detached or not worktree.from_path:
            return None
        try:
            return await publishing.publish(worktree, self._settings().allowed_roots, head)
        except EvexError as error:
            return error.message
        except OSError as error:
            return f"{worktree.repository} could not be written: {error.strerror}"

    async def diff(self, worktree: Worktree, max_chars: int, *, for_agent: bool = False) -> str:
        """What a writer has committed, or what a reader's commit changes since it left the default branch."""
        return await commits.diff(worktree, max_chars, self._settings().allowed_roots, for_agent=for_agent)

    async def fingerprint(self, worktree: Worktree) -> str:
        """Changes whenever the head, the branch or any uncommitted content does."""
        return await fingerprint(worktree)

    async def check(
        self, worktree: Worktree, commit: str, names: Sequence[str], runner: CheckRunner | None = None
    ) -> Checked:
        """The worktree itself need not exist. Without a `runner`, the checks run in the local OS sandbox."""
        return await run_checks(await self._open_site(worktree, runner), commit, names)

    async def evidence(
        self,
        worktree: Worktree,
        *,
        read_only: bool,
        allowed_paths: Sequence[str] | None,
        checks: Sequence[str],
        runner: CheckRunner | None = None,
        skip_checks_because: str | None = None,
    ) -> Evidence:
        evidence, total_commits = await gather(worktree, read_only=read_only, allowed_paths=allowed_paths or ())
        if checks and evidence.head_sha and not skip_checks_because:
            checked = await self.check(worktree, evidence.head_sha, checks, runner)
        else:
            results = not_run(checks, skip_checks_because or "the worktree has no readable head")
            checked = Checked(results, await self.failed_setup(worktree))
        warnings = tuple(dict.fromkeys([*evidence.warnings, *checked.warnings]))
        found = {"checks": checked.results, "failed_setup": checked.failed_setup, "warnings": warnings}
        return evidence.model_copy(update=found).bounded(total_commits)

    async def _prepare(self, request: Request, checks: Sequence[str], within: Worktree | None) -> Worktree:
        source = None
        if sources.is_path(request.repository):
            source = await sources.open_source(request.repository, self._settings().allowed_roots)
        # A path in a project can still lead out of it, through a link or into a nested repository.
        if within and source and not source.lies_in(within):
            raise outside_project(within.project)
        if not await asyncio.to_thread(os.path.lexists, request.path):
            planned = await (plan_from_source(request, source) if source else plan_from_mirror(request))
            return await self.create(planned, source, checks)
        found = await asyncio.to_thread(checkouts.recorded, request.path)
        if not (found and request.is_met_by(found, source)):
            raise EvexError(
                "CHECKOUT_MISMATCH",
                f"{request.path} exists, and is not the checkout that was asked for. "
                "EVEX never reuses a worktree, so start again under a new key.",
            )
        if not source:
            await open_mirror(found.mirror, found.repository)
        await checkouts.verify(found)
        (await self._site(found).project(found.base_sha)).require_checks(checks)
        return found

    async def _open_site(self, worktree: Worktree, runner: CheckRunner | None) -> Site:
        if self._overlays_work is None and not runner:
            self._overlays_work = await overlays_work(worktree.path.parents[1])
        return self._site(worktree, runner)

    def _site(self, worktree: Worktree, runner: CheckRunner | None = None) -> Site:
        return Site(
            settings=self._settings(),
            worktree=worktree,
            runner=runner,
            has_overlays=bool(self._overlays_work and not runner),
            slots=self._slots,
            background=self._background,
        )
