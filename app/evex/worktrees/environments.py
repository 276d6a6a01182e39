"""Furnishes a checkout with its project's dependencies, and describes the result to the agent and to its sandbox."""

import asyncio
import json
import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from evex.core.errors import EvexError
from evex.core.model import Model, read_stored
from evex.core.sandbox import Environment, Overlay
from evex.core.worktrees import SetupFailure, Worktree
from evex.system import lfs
from evex.system.files import real, remove_tree, write_durably
from evex.system.git import read_control_file
from evex.worktrees import layers
from evex.worktrees.contents import submodule_controls
from evex.worktrees.layers import Layer
from evex.worktrees.layout import COPIES, MADE, admin_dir, lock, project_dir, support_dir
from evex.worktrees.left_out import agents_files
from evex.worktrees.projects import Project
from evex.worktrees.setups import Setup, set_up
from evex.worktrees.sites import WITHOUT_NETWORK, Site, cache_dir, shell_script
from evex.worktrees.state import intact_git, made_by_setup

_RECORD = "environment.json"
_SCRIPT = ".zshenv"  # the one name under which zsh reads it too
# With no host to reach, an agent's proxy could only fail a whole command for a request that it does not depend on.
_UNSET_PROXIES = "unset ALL_PROXY $(env | sed -n 's/^\\([A-Za-z_]*_[Pp][Rr][Oo][Xx][Yy]\\)=.*/\\1/p')\n"
# The last two are a CLI's own, and would make tests of a terminal program fail that pass in a check.
_UNSET_AT_LAST = "unset BASH_ENV ZDOTDIR NO_COLOR TERM\n"
_MAX_OUTPUT_CHARS = 4000


class _Record(Model):
    layer: str = ""  # from the project's folder
    is_mounted: bool = False
    failure: SetupFailure | None = None


@dataclass(frozen=True)
class Briefing:
    """What an agent is told of its checkout."""

    facts: Sequence[str]
    warnings: Sequence[str]  # these name the repository's files
    failed_setup: SetupFailure | None


async def furnish(site: Site, *, mounted: bool) -> Setup:
    """Bring the worktree's dependencies up to its head. Its agent must not be at work."""
    worktree = site.worktree
    head = (await (await intact_git(worktree)).commits("HEAD"))[0] or worktree.base_sha
    setup = await set_up(site, head)
    async with lock(worktree.path):
        try:
            await _replace_layer(site, setup, mounted=mounted)
        except (EvexError, OSError) as error:
            setup = Setup(failure=SetupFailure(command="", advice=f"What it made could not be copied. {error}"[:500]))
            await _replace_layer(site, setup, mounted=mounted)
    return setup


async def _replace_layer(site: Site, setup: Setup, *, mounted: bool) -> None:
    worktree = site.worktree
    old = await asyncio.to_thread(_read, worktree.path)
    new = _Record(layer=_name(worktree, setup.layer), is_mounted=mounted, failure=_shortened(setup.failure))
    if setup.failure or (old.layer == new.layer and not old.is_mounted):
        new = old.model_copy(update={"failure": new.failure})  # what it has is better than nothing, or as good
    elif (old.layer, old.is_mounted) != (new.layer, new.is_mounted):
        await asyncio.to_thread(_make_room, worktree, setup.layer)
        if setup.layer:
            await give(site, setup.layer, worktree.path, mounted=mounted)
    if new != old:
        await asyncio.to_thread(_write, worktree.path, new)
    if new.layer != old.layer:
        await asyncio.to_thread(prune, project_dir(worktree.mirror))


async def give(site: Site, layer: Layer, top: Path, *, mounted: bool) -> None:
    await layers.put(layer, top, mounted=mounted)
    if site.background and not mounted:
        site.background.start(layers.make_spare(layer))


def claim(top: Path, worktree: Worktree, layer: Layer) -> None:
    """Keep the layer from being pruned while that checkout exists. Blocks."""
    _write(top, _Record(layer=_name(worktree, layer)))


def prune(project: Path) -> None:
    """Blocks."""
    checkouts = (project.parents[2] / "delivery" / folder.name for folder in project.parents[1].glob("checkouts/*"))
    with suppress(OSError):  # another process may be doing the same
        layers.prune(project, {project / _read(top).layer for top in checkouts})


def failed_setup(worktree: Worktree) -> SetupFailure | None:
    """Blocks."""
    return _read(worktree.path).failure


def environment(site: Site, project: Project, *, read_only: bool, mounted: bool) -> Environment:
    """For a local agent's next turn. Blocks."""
    top, record = site.worktree.path, _read(site.worktree.path)
    layer = _layer(site.worktree, record)
    cache_dir(top).mkdir(parents=True, exist_ok=True)
    variables = site.variables(project, top, installed=bool(layer))
    variables |= {} if project.entry.network else WITHOUT_NETWORK
    overlays = layer.overlays(top, keeps_writes=not read_only) if layer and record.is_mounted else []
    made = [top / path for path in layer.made] if layer else []
    writable = [cache_dir(top), *(path for path in made if real(path) == path and _is_folder(layer, path, top))]
    if read_only and mounted:  # a test runner may write where it likes, and the worktree stays as it is
        overlays, writable = overlays or [Overlay(top, keeps_writes=False)], [top, cache_dir(top)]
    elif read_only:
        variables["CARGO_TARGET_DIR"] = str(cache_dir(top) / "target")
    closed = "" if project.entry.network else _UNSET_PROXIES
    script = _write_script(top, f"{shell_script(variables, keeps_path=False)}{closed}{_UNSET_AT_LAST}")
    return Environment(
        top=top,
        # A CLI may look on this PATH for the program that starts its sandbox, so no folder of the agent's is on it.
        variables=variables | {"PATH": site.path_outside(project)},
        protected=[site.worktree.mirror] if read_only else _not_for_writers(site.worktree),
        script=script,
        writable=writable,
        readable=[*_repositories(site.worktree), support_dir(top), *lfs.needed_files(), *project.entry.readable],
        checkout=site.users_checkout,
        network=project.entry.network,
        overlays=overlays,
        scratch=support_dir(top),
    )


def briefing(site: Site, project: Project, setup: Setup, checks: Sequence[str], *, writes: bool) -> Briefing:
    """Blocks."""
    worktree, network = site.worktree, project.entry.network
    facts = (
        [f"You start in the folder {worktree.folder}, and should change nothing outside it."] if worktree.folder else []
    )
    if setup.failure:
        facts.append("Installing the dependencies failed, so tests may not run. Say so in your report.")
    elif setup.layer:
        facts.append(f"The dependencies are installed, by {', '.join(_shown(step.argv) for step in project.setup)}.")
    else:
        facts.append("No dependencies were installed.")
    if site.runner and setup.layer:
        variables = site.variables(project, worktree.path, installed=True)
        script = _write_script(worktree.path, shell_script(variables, keeps_path=True))
        facts.append(f"To put them on your PATH, first run {_shown(['.', str(script)])}.")
    for name, check in project.checks.items():
        when = "EVEX runs it on the commit, where no ignored file of yours is" if name in checks else "Optional"
        facts.append(f"The check {name} is {_shown(check.command)}. {when}.")
    if site.runner:
        facts.append("Your shell has the network of the server that it runs on.")
        facts.append("Other Children share its ports: pick a free one, and stop your servers before you report.")
    elif network:
        facts.append(f"Your shell reaches {'any host' if network is True else ', '.join(network)}, through a proxy.")
    else:
        facts.append("Your shell has no network but its own loopback, so it can install nothing.")
        facts += ["Put a new dependency in the manifest: checks and your next turn will have it."] if writes else []
    if writes and site.runner:
        facts.append("Commit your work yourself, on the branch that is checked out.")
    elif writes:
        facts.append("Do not commit, and stay on the branch: EVEX commits, under the first line of your summary.")
        facts.append("It takes every file that is not ignored, so delete any that you or the tests leave behind.")
    facts = [" ".join(fact.split()) for fact in facts]
    return Briefing(facts, (*worktree.warnings, *setup.warnings), _shortened(setup.failure))


def _not_for_writers(worktree: Worktree) -> list[Path]:
    """A CLI may let its agent commit. But these refs and rules say what is the user's, and so is trusted."""
    with suppress(FileExistsError):
        (worktree.mirror / "packed-refs").touch(exist_ok=False)
    (worktree.mirror / "refs/remotes").mkdir(exist_ok=True)
    shared = (worktree.mirror / name for name in ("packed-refs", "refs/remotes", "refs/tags", "info", COPIES))
    return [*filter(Path.exists, shared), *submodule_controls(worktree.path, admin_dir(worktree))]


def _shown(argv: Sequence[str]) -> str:
    return f"`{shlex.join(argv)[:500]}`"


def _shortened(failure: SetupFailure | None) -> SetupFailure | None:
    return failure and failure.model_copy(update={"output": failure.output[-_MAX_OUTPUT_CHARS:]})


def _name(worktree: Worktree, layer: Layer | None) -> str:
    return str(layer.folder.relative_to(project_dir(worktree.mirror))) if layer else ""


def _layer(worktree: Worktree, record: _Record) -> Layer | None:
    project = project_dir(worktree.mirror)
    return layers.load(project / record.layer) if real(project / record.layer).parent.parent.parent == project else None


def _is_folder(layer: Layer | None, path: Path, top: Path) -> bool:
    return bool(layer and (layer.folder / "tree" / path.relative_to(top)).is_dir())


def _read(top: Path) -> _Record:
    with suppress(ValueError):
        return read_stored(_Record, read_control_file(support_dir(top) / _RECORD) or "")
    return _Record()


def _write(top: Path, record: _Record) -> None:
    support_dir(top).mkdir(parents=True, exist_ok=True)
    write_durably(support_dir(top) / _RECORD, record.model_dump_json().encode())


def _write_script(top: Path, text: str) -> Path:
    if read_control_file(script := support_dir(top) / _SCRIPT) != text.rstrip("\n"):
        write_durably(script, os.fsencode(text))
    return script


def _make_room(worktree: Worktree, layer: Layer | None) -> None:
    """Take out what the last set-up made, but for folders that the agent has written in, and list what comes."""
    top, old = worktree.path, made_by_setup(admin_dir(worktree))
    kept = {path: time for path, time in old.items() if any(agents_files(top, path, old))}
    for path in old.keys() - kept.keys():
        if real((top / path).parent) == (top / path).parent:
            remove_tree(top / path)
    remove_tree(cache_dir(top))
    cache_dir(top).mkdir(parents=True)
    # What the agent has put in the place of one of these stays its own work.
    new = {path: layer.built_ns for path in layer.made if not os.path.lexists(top / path)} if layer else {}
    write_durably(admin_dir(worktree) / MADE, json.dumps(new | kept).encode())


def _repositories(worktree: Worktree) -> list[Path]:
    """Its mirror, and the objects that its submodules borrow from theirs."""
    lists = admin_dir(worktree).glob("modules/**/objects/info/alternates")
    stores = [Path(text) for file in lists if (text := read_control_file(file))]
    return [worktree.mirror, *(store.with_name(name) for store in stores for name in ("objects", "lfs"))]
