"""Runs the commands of one set-up, with the user's index settings and the network that its commit may have."""

import asyncio
import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from evex.core.sandbox import Overlay
from evex.core.worktrees import CheckRun, SetupFailure, some_of
from evex.system import sandbox
from evex.system.files import real, remove_tree, write_durably
from evex.system.git import lines, read_control_file
from evex.system.proxy import Proxy
from evex.worktrees.contents import Contents
from evex.worktrees.indexes import CARGO_CONFIG, Indexes, read_indexes
from evex.worktrees.layout import project_dir, support_dir
from evex.worktrees.projects import Project
from evex.worktrees.recipes import Argv
from evex.worktrees.sites import Site, cache_dir

_STEP_SEC = 1800
_NO_LOGIN = re.compile(r"\bE?40[13]\b|unauthori[sz]ed|forbidden|authenticat|User for ", re.IGNORECASE)
_NOT_FOUND = 127


@dataclass(frozen=True)
class Installer:
    site: Site
    project: Project
    indexes: Indexes
    confinement: sandbox.Confinement
    variables: dict[str, str]
    on_users_head: bool

    @classmethod
    async def open(
        cls, site: Site, project: Project, top: Path, contents: Contents, *, on_users_head: bool
    ) -> "Installer":
        def build() -> Installer:
            variables = site.variables(project, top, installed=True)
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


def remove_cargo_secrets(top: Path) -> None:
    """Cargo needs its config whenever it runs, to know which index its packages came from. Blocks."""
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
