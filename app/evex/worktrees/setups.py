"""Installs a project's dependencies for a commit, unless a layer has them already.

Install scripts are code from the repository. On the user's own HEAD that is code which they run themselves, so it has
the network. Any other commit may hold an agent's or a stranger's, and reaches only the indexes and what HEAD needed.
"""

import asyncio
import os
import re
import secrets
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from evex.core.errors import EvexError, Unavailable
from evex.core.messages import digest
from evex.core.sandbox import Overlay
from evex.core.worktrees import CheckRun, SetupFailure, some_of
from evex.system import sandbox
from evex.system.files import write_durably
from evex.system.git import lines, read_control_file
from evex.system.proxy import Proxy
from evex.worktrees import layers, toolchains
from evex.worktrees.contents import Contents
from evex.worktrees.indexes import CARGO_CONFIG, Indexes, read_indexes
from evex.worktrees.layers import Layer
from evex.worktrees.layout import lock, project_dir, real, remove_checkout, remove_tree, support_dir
from evex.worktrees.projects import Project
from evex.worktrees.recipes import Argv
from evex.worktrees.sites import KNOWN_PROGRAMS, Site, cache_dir

_STEP_SEC = 1800
_LOOKUP_SEC = 60
_NO_LOGIN = re.compile(r"\bE?40[13]\b|unauthori[sz]ed|forbidden|authenticat|User for ", re.IGNORECASE)
_NOT_FOUND = 127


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
        project = await site.project(commit)
        if not project.setup:
            return Setup()
        shelf = await asyncio.to_thread(_shelf, site, project)
        if layer := await layers.find(shelf, site.origin.mirror, commit):
            return Setup(layer)
        head = await _users_head(site)
        if head and head != commit and not site.runner:
            await _learn_hosts(site, project, head)
        async with lock(site.worktree.mirror, f"-setup-{digest(shelf.name, commit)}"):
            if layer := await layers.find(shelf, site.origin.mirror, commit):
                return Setup(layer)
            return await _install(site, project, shelf, commit, on_users_head=commit == head)
    except Unavailable:
        raise
    except (EvexError, OSError) as error:
        return Setup(failure=SetupFailure(command="", advice=f"It could not start. {str(error)[:500]}"))


def _shelf(site: Site, project: Project) -> Path:
    """The folder of the layers that the same commands made with the same programs."""
    search_path = site.variables(project, site.worktree.path, installing=True, installed=True)["PATH"]
    outside = os.pathsep.join(search_path.split(os.pathsep)[len(project.traits.derived.bins) :])
    programs = "elsewhere" if site.runner else toolchains.identity(outside, KNOWN_PROGRAMS)
    terms = project.setup, project.entry.setup_secrets, site.worktree.folder, project.traits.version_files, programs
    return project_dir(site.worktree.mirror) / "layers" / digest(*terms)


async def _users_head(site: Site) -> str | None:
    if source := site.origin.source:
        head = (await source.git.commits("HEAD"))[0]
        return head and (await site.origin.mirror.commits(head))[0]
    default = (f"refs/remotes/origin/{name}" for name in ("HEAD", "main", "master"))
    return None if site.worktree.from_path else next(filter(None, await site.origin.mirror.commits(*default)), None)


async def _learn_hosts(site: Site, project: Project, head: str) -> None:
    """Set HEAD up, and ask each package manager for something, since HEAD may need nothing from its index."""
    lookups = [recipe.lookup for recipe in project.traits.derived.recipes]
    learned = project_dir(site.worktree.mirror) / f"learned-{digest(lookups, (await site.project(head)).setup)}"
    async with lock(site.worktree.mirror, "-hosts"):
        if await asyncio.to_thread(learned.exists):
            return
        is_complete = not (await set_up(site, head)).failure
        top = _new_checkout(site)
        async with site.slots.taken(), lock(_owner(top), "-checks"):
            try:
                await asyncio.to_thread(_make_empty, top, site.worktree.folder)
                shell = await _Shell.open(site, project, top, Contents(), on_users_head=True)
                runs = [await shell.run(lookup, _LOOKUP_SEC) for lookup in lookups]
            finally:
                await asyncio.to_thread(remove_checkout, top)
        if is_complete and not any(run.timed_out for run in runs):
            await asyncio.to_thread(learned.touch)


async def _install(site: Site, project: Project, shelf: Path, commit: str, *, on_users_head: bool) -> Setup:
    top = _new_checkout(site)
    async with site.slots.taken(), lock(_owner(top), "-checks"), site.throwaway(top, commit) as contents:
        shell = await _Shell.open(site, project, top, contents, on_users_head=on_users_head)
        watch = await asyncio.to_thread(layers.Watch, top)
        lock_was_stale = False
        for step in project.setup:
            argv, run = await shell.run_all([step.argv])
            if run.exit_code and step.stale and re.search(step.stale, run.output):
                argv, run = await shell.run_all(step.unlocked)
                lock_was_stale = True
            if run.exit_code != 0:
                return Setup(failure=shell.failure(argv, run))
        await asyncio.to_thread(_remove_cargo_secrets, top)
        facts = {"commit": commit, "on_users_head": on_users_head, "lock_was_stale": lock_was_stale}
        return Setup(await layers.keep(shelf, top, watch, **facts))


@dataclass(frozen=True)
class _Shell:
    """Runs the commands of one set-up."""

    site: Site
    project: Project
    indexes: Indexes
    confinement: sandbox.Confinement
    variables: dict[str, str]
    on_users_head: bool

    @classmethod
    async def open(
        cls, site: Site, project: Project, top: Path, contents: Contents, *, on_users_head: bool
    ) -> "_Shell":
        def build() -> _Shell:
            variables = site.variables(project, top, installing=True, installed=True)
            confinement, indexes, entry = site.confinement(project, top, contents), Indexes(), project.entry
            if not site.runner:  # a server has its own settings, caches and network
                indexes = read_indexes(site.users_checkout, site.worktree.folder, entry.setup_secrets, entry.readable)
                confinement, downloads = _with_downloads(site, confinement, top, shared=on_users_head)
                variables |= indexes.variables | _download_variables(project, top, downloads)
                _write_settings(indexes, top)
                is_open = on_users_head or entry.network is True
                named = () if isinstance(entry.network, bool) else entry.network
                confinement = replace(
                    confinement,
                    readable=[*confinement.readable, *indexes.readable],
                    files=indexes.files,
                    network=is_open,
                    proxy=Proxy(None if is_open else {*indexes.hosts, *_known_hosts(site), *named}, indexes.proxies),
                )
            return cls(site, project, indexes, confinement, variables, on_users_head)

        return await asyncio.to_thread(build)

    async def run(self, argv: Argv, timeout_sec: int) -> CheckRun:
        run = await self.site.run(argv, self.confinement, self.variables, timeout_sec)
        if self.on_users_head and self.confinement.proxy:
            await asyncio.to_thread(_remember_hosts, self.site, self.confinement.proxy.reached)
        return run

    async def run_all(self, commands: Sequence[Argv]) -> tuple[Argv, CheckRun]:
        """The first that fails, or else the last."""
        for argv in commands:
            if (run := await self.run(argv, _STEP_SEC)).exit_code != 0:
                break
        return argv, run

    def failure(self, argv: Argv, run: CheckRun) -> SetupFailure:
        setting, proxy = self.project.setting, self.confinement.proxy
        advice = [f"It took over {_STEP_SEC} s." if run.timed_out else f"It exited with {run.exit_code}."]
        if run.exit_code == _NOT_FOUND:
            advice.append("A program that it needs is not installed, or not on EVEX's PATH.")
        if proxy and proxy.refused:
            advice.append(
                f"It may not reach {some_of(proxy.refused)}; the user can allow that in {setting('network')}."
            )
        elif proxy and (self.indexes.withheld or _NO_LOGIN.search(run.output)):
            holders = f" from {some_of(set(self.indexes.withheld))}" if self.indexes.withheld else ""
            advice.append(
                f"It got no credentials{holders}. If an index needs them, the user can name them in "
                f"{setting('setupSecrets')}."
            )
        advice.append(f"`evex project --try` runs it again, and {setting('setup')} replaces it.")
        output = self.indexes.redact(run.output)
        return SetupFailure(command=shlex.join(argv)[:300], advice=" ".join(advice)[:1000], output=output)


def _new_checkout(site: Site) -> Path:
    """Beside the worktrees, so that a path in what it makes differs from theirs in this one name."""
    return site.worktree.path.with_name(f"scratch-setup-{secrets.token_hex(12)}")


def _owner(top: Path) -> Path:
    return top.with_name(top.name.removeprefix("scratch-"))


def _make_empty(top: Path, folder: str) -> None:
    for place in (top / folder, cache_dir(top)):
        place.mkdir(parents=True)


def _with_downloads(
    site: Site, confinement: sandbox.Confinement, top: Path, *, shared: bool
) -> tuple[sandbox.Confinement, Path]:
    """Only the user's HEAD may add to the project's downloads, from which later set-ups take their packages."""
    downloads = project_dir(site.worktree.mirror) / "downloads"
    downloads.mkdir(parents=True, exist_ok=True)
    if not shared and site.has_overlays:
        return replace(confinement, overlays=[Overlay(downloads, keeps_writes=False)]), downloads
    if not shared:
        (downloads := support_dir(top) / "downloads").mkdir()
    return replace(confinement, writable=[*confinement.writable, downloads]), downloads


def _download_variables(project: Project, top: Path, downloads: Path) -> dict[str, str]:
    recipes = project.traits.derived.recipes
    variables = {name: str(downloads / recipe.name) for recipe in recipes for name in recipe.download_variables}
    if any(folder.joinpath(".yarnrc.yml").exists() for folder in (top, *top.glob("*/"))):
        variables.pop("YARN_CACHE_FOLDER", None)  # newer Yarn runs packages straight from its cache
    return variables | {"UV_LINK_MODE": "copy", "POETRY_NO_INTERACTION": "1", "PIP_NO_INPUT": "1"}


def _write_settings(indexes: Indexes, top: Path) -> None:
    """Those that belong in the checkout, where the commit has none, and in Cargo's home."""
    own = {top / name: text for name, text in indexes.project_files.items()}
    own = {
        path: text for path, text in own.items() if real(path) == path and path.parent.is_dir() and not path.exists()
    }
    for path, text in indexes.files.items():
        if path.parent == Path.home() / ".cargo":
            (cargo := cache_dir(top) / "cargo").mkdir(exist_ok=True)
            own[cargo / path.name] = text
    for path, text in own.items():
        path.write_text(text, "utf-8")


def _remove_cargo_secrets(top: Path) -> None:
    """Cargo needs its config whenever it runs, to know which index its packages came from."""
    cargo, plain = cache_dir(top) / "cargo", read_indexes(None, "", (), ()).files.get(Path(CARGO_CONFIG).expanduser())
    if real(cargo) == cargo and cargo.is_dir():
        for file in (*cargo.glob("credentials*"), *cargo.glob("config*")):
            remove_tree(file)
        (cargo / "config.toml").write_text(plain or "", "utf-8")


def _known_hosts(site: Site) -> set[str]:
    return set((read_control_file(project_dir(site.worktree.mirror) / "hosts") or "").split())


def _remember_hosts(site: Site, hosts: Collection[str]) -> None:
    if not (known := _known_hosts(site)).issuperset(hosts):
        write_durably(project_dir(site.worktree.mirror) / "hosts", lines(sorted({*known, *hosts})).encode())
