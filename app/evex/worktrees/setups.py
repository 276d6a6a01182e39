"""Installs a project's dependencies for a commit, unless a layer has them already.

Install scripts are code from the repository. On the user's own HEAD that is code which they run themselves, so it has
the network. Any other commit may hold an agent's or a stranger's, and reaches only the indexes and what HEAD needed.
"""

import asyncio
import re
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from evex.core.errors import EvexError, Unavailable
from evex.core.messages import digest
from evex.core.worktrees import SetupFailure
from evex.system import toolchains
from evex.worktrees import layers
from evex.worktrees.contents import Contents
from evex.worktrees.installer import Installer, remove_cargo_secrets
from evex.worktrees.layers import Layer
from evex.worktrees.layout import lock, project_dir
from evex.worktrees.projects import Project
from evex.worktrees.sites import Site

_LOOKUP_SEC = 60


@dataclass(frozen=True)
class Setup:
    """With nothing to install it has neither."""

    layer: Layer | None = None
    failure: SetupFailure | None = None

    @property
    def warnings(self) -> tuple[str, ...]:
        stale = "The lock file is behind the manifest, so the set-up went by the manifest. Update it before you merge."
        return (stale,) if self.layer and self.layer.lock_was_stale else ()


async def set_up(site: Site, commit: str) -> Setup:
    try:
        return await _set_up(site, commit)
    except Unavailable:
        raise
    except (EvexError, OSError) as error:
        return Setup(failure=SetupFailure(command="", advice=f"It could not start. {str(error)[:500]}"))


async def _set_up(site: Site, commit: str, head: str | None = None) -> Setup:
    project = await site.project(commit)
    if not project.setup:
        return Setup()
    shelf = await asyncio.to_thread(_shelf, site, project)
    if layer := await layers.find(shelf, site.mirror, commit):
        return Setup(layer)
    head = head or await _users_head(site)
    if head and head != commit and not site.runner:
        await _learn_hosts(site, project, head)
    async with lock(site.worktree.mirror, f"-setup-{digest(shelf.name, commit)}"):
        if layer := await layers.find(shelf, site.mirror, commit):
            return Setup(layer)
        return await _install(site, project, shelf, commit, on_users_head=commit == head)


def _shelf(site: Site, project: Project) -> Path:
    """The folder of the layers that the same commands made with the same programs."""
    programs = (
        "elsewhere" if site.runner else toolchains.identity(site.path_outside(project), toolchains.COMMON_PROGRAMS)
    )
    terms = project.setup, project.entry.setup_secrets, site.worktree.folder, project.traits.version_files, programs
    return project_dir(site.worktree.mirror) / "layers" / digest(*terms)


async def _users_head(site: Site) -> str | None:
    if source := (await site.origin()).source:
        head = (await source.git.commits("HEAD"))[0]
        return head and (await site.mirror.commits(head))[0]
    default = (f"refs/remotes/origin/{name}" for name in ("HEAD", "main", "master"))
    return None if site.worktree.from_path else next(filter(None, await site.mirror.commits(*default)), None)


async def _learn_hosts(site: Site, project: Project, head: str) -> None:
    """Set HEAD up, and ask each package manager for something, since HEAD may need nothing from its index."""
    lookups = [recipe.lookup for recipe in project.traits.derived.recipes]
    learned = project_dir(site.worktree.mirror) / f"learned-{digest(lookups, (await site.project(head)).setup)}"
    async with lock(site.worktree.mirror, "-hosts"):
        if await asyncio.to_thread(learned.exists):
            return
        is_complete = not (await _set_up(site, head, head)).failure
        async with _new_checkout(site, None) as (top, contents):
            installer = await Installer.open(site, project, top, contents, on_users_head=True)
            runs = [await installer.run(lookup, _LOOKUP_SEC) for lookup in lookups]
        if is_complete and not any(run.timed_out for run in runs):
            await asyncio.to_thread(learned.touch)


async def _install(site: Site, project: Project, shelf: Path, commit: str, *, on_users_head: bool) -> Setup:
    async with _new_checkout(site, commit) as (top, contents):
        installer = await Installer.open(site, project, top, contents, on_users_head=on_users_head)
        watch = await asyncio.to_thread(layers.Watch, top)
        lock_was_stale = False
        for step in project.setup:
            argv, run = await installer.run_all([step.argv])
            if run.exit_code and step.stale and re.search(step.stale, run.output):
                argv, run = await installer.run_all(step.unlocked)
                lock_was_stale = True
            if run.exit_code != 0:
                return Setup(failure=installer.failure(argv, run))
        await asyncio.to_thread(remove_cargo_secrets, top)
        facts = {"commit": commit, "on_users_head": on_users_head, "lock_was_stale": lock_was_stale}
        return Setup(await layers.keep(shelf, top, watch, **facts))


@asynccontextmanager
async def _new_checkout(site: Site, commit: str | None) -> AsyncIterator[tuple[Path, Contents]]:
    """Beside the worktrees, so that a path in what it makes differs from theirs in this one name."""
    owner = site.worktree.path.with_name(f"setup-{secrets.token_hex(12)}")
    top = owner.with_name(f"scratch-{owner.name}")
    async with site.slots.taken(), lock(owner, "-checks"), site.throwaway(top, commit) as contents:
        yield top, contents
