"""Runs a project's commands in a throwaway checkout: in the local sandbox, or where a Child lives."""

import asyncio
import os
import re
import shlex
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from evex.agents.access import secret_paths
from evex.core.errors import EvexError
from evex.core.worktrees import CheckRun, CheckRunner, Worktree
from evex.settings import Settings
from evex.system import lfs, sandbox, toolchains
from evex.system.files import is_inside
from evex.system.git import Git
from evex.system.slots import Slots
from evex.system.tasks import Background
from evex.worktrees.contents import Contents, Origin, check_out_alone
from evex.worktrees.layout import mirror_git, remove_checkout, support_dir
from evex.worktrees.projects import Project, is_remembered, project_at
from evex.worktrees.sources import source_of
from evex.worktrees.syncing import complete

_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_FOR_ANY_SHELL = {
    "POETRY_VIRTUALENVS_CREATE": "true",
    "POETRY_VIRTUALENVS_IN_PROJECT": "true",
    "HUSKY": "0",
    "npm_config_update_notifier": "false",
}
# Or these would try to install again before each command.
WITHOUT_NETWORK = {"UV_NO_SYNC": "1", "pnpm_config_verify_deps_before_run": "false"}
_IN_THE_CACHE = {"XDG_CACHE_HOME": "", "npm_config_cache": "npm", "GOCACHE": "go-build", "MISE_STATE_DIR": "mise"}
# What these managers install lies outside the project, so it goes in the cache, which a layer holds too.
_INSTALLED_IN_THE_CACHE = {
    "CARGO_HOME": "cargo",
    "GOPATH": "go",
    "GOMODCACHE": "go/pkg/mod",
    "COREPACK_HOME": "corepack",
    "PNPM_HOME": "pnpm",
    "PUPPETEER_CACHE_DIR": "puppeteer",
    "YARN_GLOBAL_FOLDER": "berry",
}


@dataclass(frozen=True, kw_only=True)
class Site:
    """A worktree's project, and where its commands run."""

    settings: Settings
    worktree: Worktree
    runner: CheckRunner | None  # None: in the local sandbox
    has_overlays: bool
    slots: Slots
    background: Background | None  # while the service runs

    @property
    def users_checkout(self) -> Path | None:
        """Unless it holds the home folder or the workspace, and so cannot be kept out of sight."""
        top = Path(self.worktree.repository)
        holds_us = Path.home().is_relative_to(top) or self.worktree.path.is_relative_to(top)
        return top if self.worktree.from_path and not holds_us else None

    @property
    def mirror(self) -> Git:
        return mirror_git(self.worktree)

    @property
    def shares_loopback(self) -> bool:
        return bool(self.runner) or sys.platform == "darwin"

    async def origin(self) -> Origin:
        with suppress(EvexError):  # the mirror has the commits, even if the user's checkout has moved away
            return Origin(self.mirror, await source_of(self.worktree, self.settings.allowed_roots))
        return Origin(self.mirror, None)

    async def project(self, commit: str) -> Project:
        if not is_remembered(commit, self.worktree.folder) and (source := (await self.origin()).source):
            await complete(source, self.mirror, commit)
        return await project_at(self.settings, self.mirror, commit, self.worktree.repository, self.worktree.folder)

    @asynccontextmanager
    async def throwaway(self, top: Path, commit: str | None) -> AsyncIterator[Contents]:
        """A checkout of exactly that commit, or an empty folder. The caller holds the lock of its name."""
        try:
            await asyncio.to_thread(remove_checkout, top)
            await asyncio.to_thread(cache_dir(top).mkdir, parents=True)
            if commit is None:
                await asyncio.to_thread((top / self.worktree.folder).mkdir, parents=True)
            yield await check_out_alone(top, commit, await self.origin()) if commit else Contents()
        finally:
            await asyncio.shield(asyncio.to_thread(remove_checkout, top))

    def variables(self, project: Project, top: Path, *, installed: bool) -> dict[str, str]:
        """For a shell in that checkout. Where a Child lives elsewhere, PATH is what goes before its own. Blocks."""
        found = dict(_FOR_ANY_SHELL)
        bins = [str(top / folder) for folder in project.traits.derived.bins]
        if self.runner:
            return found | {"PATH": os.pathsep.join(bins)}
        found |= toolchains.variables(project.traits.version_files, self.users_checkout, self.worktree.folder)
        found["PATH"] = os.pathsep.join([*bins, found["PATH"]])
        cached = _IN_THE_CACHE | (_INSTALLED_IN_THE_CACHE if installed else {})
        found |= {name: str(cache_dir(top) / folder) for name, folder in cached.items()}
        found["MISE_TRUSTED_CONFIG_PATHS"] = str(top)  # it runs in a sandbox
        if "lfs" in project.traits.filters or project.traits.has_submodules:
            command = shlex.join(lfs.command(self.mirror.lfs_stores))
            found["GIT_CONFIG_PARAMETERS"] = "'filter.lfs.process={}'".format(command.replace("'", r"'\''"))
        return found

    def path_outside(self, project: Project) -> str:
        """The PATH without the project's own programs. Blocks."""
        return toolchains.variables(project.traits.version_files, self.users_checkout, self.worktree.folder)["PATH"]

    def confinement(self, project: Project, top: Path, contents: Contents) -> sandbox.Confinement:
        """What any command in a throwaway checkout gets. Blocks."""
        stores = [mirror / name for mirror in contents.mirrors for name in ("objects", "lfs")]
        return sandbox.Confinement(
            directory=top / self.worktree.folder,
            writable=[top, cache_dir(top)],
            scratch=support_dir(top),
            readable=[*stores, *lfs.needed_files(), *project.entry.readable],
            hidden=[*secret_paths(self.settings), *(mirror / "config" for mirror in contents.mirrors)],
            replaced=dict.fromkeys(filter(None, [self.users_checkout])),
        )

    async def run(
        self, argv: Sequence[str], confinement: sandbox.Confinement, variables: Mapping[str, str], timeout_sec: int
    ) -> CheckRun:
        run = await self._run(argv, confinement, {"CI": "1", **variables}, timeout_sec)
        return run._replace(output=_COLOURS.sub("", run.output))  # NO_COLOR would fail tests of a program's colours

    async def _run(
        self, argv: Sequence[str], confinement: sandbox.Confinement, variables: Mapping[str, str], timeout_sec: int
    ) -> CheckRun:
        if self.runner:
            script = shell_script({"PATH": variables["PATH"]}, keeps_path=True)
            others = (f"{name}={value}" for name, value in variables.items() if name != "PATH")
            command = ["env", *others, "sh", "-c", f'{script}exec "$@"', "sh", *argv]
            return await self.runner(command, confinement.directory, timeout_sec)
        # A link among the project's own programs could lead anywhere, so none of them opens a folder.
        own = [*confinement.writable, *confinement.replaced]
        outside = [entry for entry in variables["PATH"].split(os.pathsep) if not is_inside(Path(entry), own)]
        tools = await asyncio.to_thread(
            toolchains.readable, os.pathsep.join(outside), [argv[0], *toolchains.COMMON_PROGRAMS]
        )
        tools = [path for path in tools if not is_inside(path, own)]
        confinement = replace(confinement, readable=[*confinement.readable, *tools])
        done = await sandbox.run(argv, confinement, env=variables, timeout_sec=timeout_sec)
        output = done.stdout.decode(errors="replace")
        return CheckRun(None if done.timed_out else done.returncode, output, done.timed_out)


def cache_dir(top: Path) -> Path:
    return support_dir(top) / "cache"


def shell_script(variables: Mapping[str, str], *, keeps_path: bool) -> str:
    """Exports the variables. With `keeps_path`, the shell's own PATH stays behind the one given."""
    values = {name: shlex.quote(value) for name, value in variables.items() if value or name != "PATH"}
    if keeps_path and "PATH" in values:
        values["PATH"] += ':"$PATH"'
    if "GIT_CONFIG_PARAMETERS" in values:  # an agent's sandbox has some of its own
        values["GIT_CONFIG_PARAMETERS"] += '"${GIT_CONFIG_PARAMETERS:+ $GIT_CONFIG_PARAMETERS}"'
    return "".join(f"export {shlex.quote(name)}={value}\n" for name, value in values.items())
