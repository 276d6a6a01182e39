"""Keeps a writing turn from leaving code that runs later, outside its sandbox.

Git's hooks and config and agents' config are read-only wherever they lie. A sandbox can close only the paths that
exist, so any that the turn makes are moved out of the project when it ends. Other files that run by themselves are
ordinary work, and a change to one is only named.
"""

import asyncio
import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from evex.agents.access import agents_folders
from evex.agents.place import Place
from evex.agents.survey import Survey, survey
from evex.core.errors import EvexError
from evex.core.model import Json
from evex.core.self_running import AGENT_CONFIGS, is_agent_config
from evex.core.sizes import fitting_items
from evex.core.worktrees import printable
from evex.system.files import is_inside, outermost, real
from evex.system.git import Config, git_dirs, last, read_config_file, users_config

_MAX_PROTECTED = 500  # each is a mount, made anew for every command
_NAMED_BYTES = 2000
_IN_A_GIT_DIR = ("config", "config.worktree", "commondir", "hooks", "modules", "worktrees")
# All that `git init`, `clone`, `submodule` and `worktree` write, and an identity.
_HARMLESS_KEY = re.compile(
    r"core\.(repositoryformatversion|filemode|bare|logallrefupdates|symlinks|ignorecase|precomposeunicode|worktree)"
    r"|(user|extensions|branch)\..+|(remote|submodule)\..*(url|fetch|active|promisor|partialclonefilter|mirror)"
)


class Guard(BaseModel):
    """How a folder stood as a turn began."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    cwd: Path
    protected: list[Path]
    absent: list[Path]  # would be protected if they existed
    known_git_dirs: list[Path]
    known_configs: list[Path]
    links: list[tuple[Path, Path]]  # to what is protected. A link cannot be made read-only, so it could be replaced
    stamps: dict[str, int]  # of the files that run by themselves

    @property
    def pinned(self) -> list[Path]:
        """Folders to mount on themselves. Else one could be moved, and a writable copy put in its place."""
        above = {folder for path in self.protected for folder in path.parents if self.cwd in folder.parents}
        return sorted(above - {self.cwd / ".git"})


def refuse_writing_in_config(place: Place) -> None:
    names = [place.cwd.name, *place.cwd.relative_to(place.top).parts]
    if ".git" in names or any(map(is_agent_config, names)):
        raise _runs_outside(place.cwd)


def _runs_outside(cwd: Path) -> EvexError:
    why = f"What an agent writes in {cwd} would run outside its sandbox. Pass the project as cwd."
    return EvexError("CWD_DENIED", why)


async def guard(place: Place) -> Guard:
    cwd, found = place.cwd, await asyncio.to_thread(survey, place.cwd)
    # A repository around this one may keep its hooks here, as in a submodule.
    around = await asyncio.to_thread(lambda: [top for top in place.top.parents if os.path.exists(top / ".git")])
    tops = [*dict.fromkeys([place.top, *around, *found.checkouts])]
    if len(tops) + len(found.configs) > _MAX_PROTECTED:
        raise EvexError(
            "SANDBOX_UNAVAILABLE",
            f"{cwd} holds over {_MAX_PROTECTED} repositories and agents' configs to protect. Pass a narrower cwd.",
        )
    configs = await asyncio.gather(*(_config_of(place.checkout if top == place.top else top) for top in tops))

    def describe() -> Guard:
        run_by_git = [path for top, config in zip(tops, configs, strict=True) for path in _run_by_git(top, config)]
        if is_inside(cwd, map(real, run_by_git)):
            raise _runs_outside(cwd)
        known = sorted(_git_dirs_in(cwd, found))
        own = cwd if cwd in found.bare else cwd / ".git"  # a CLI may let its agent commit there
        wanted = [*found.configs, *found.bare, *(top / ".git" for top in found.checkouts), *known]
        if own.is_dir():
            wanted = [path for path in wanted if path != own] + [own / name for name in _IN_A_GIT_DIR]
        wanted += run_by_git
        wanted += (path for path in (*_users_git_files(), *agents_folders()) if path.exists())  # as links to dotfiles
        targets = {path: real(path) for path in _with_link_targets(wanted)}
        inside = {path for path in targets.values() if cwd in path.parents}
        present = {path for path in inside if path.exists()}
        absent = inside - present - {own / name for name in _IN_A_GIT_DIR if name != "commondir"}
        return Guard(
            cwd=cwd,
            protected=outermost(present),
            absent=sorted(absent),
            known_git_dirs=known,
            known_configs=found.configs,
            links=[(path, target) for path, target in targets.items() if path.is_symlink()],
            stamps=found.stamps,
        )

    return await asyncio.to_thread(describe)


async def review(before: Guard, held: Path, *, since: float, until: float) -> Json:
    """Move what the turn planted into `held`, and say what it changed. It can have worked only between those times."""
    cwd, found = before.cwd, await asyncio.to_thread(survey, before.cwd, opening=int((since - 1) * 1e9))
    # Every sandbox closes these even if they are missing, so one that is new is the user's.
    surely_closed = [cwd / name for name in AGENT_CONFIGS if name != ".mcp.json"]
    suspects = [
        *(path for path in found.configs if path not in (*surely_closed, *before.known_configs)),
        *before.absent,
    ]
    for git_dir in (await asyncio.to_thread(_git_dirs_in, cwd, found)).difference(before.known_git_dirs):
        suspects += await asyncio.to_thread(_hooks_in, git_dir)
        suspects += [file for name in ("config", "config.worktree") if await _may_run_code(file := git_dir / name)]

    def hold() -> tuple[list[str], list[str]]:
        """Those that were moved, and those that could not be."""
        moved, stuck = list[str](), list[str]()
        replaced = (link for link, target in before.links if real(link) != target)
        for path in outermost({*suspects, *replaced}):
            if real(path.parent).is_relative_to(cwd) and not is_inside(real(path), before.protected):
                name = os.path.relpath(path, cwd)
                try:
                    if _has_content(path, until):
                        _move(path, held / name)
                        moved.append(name)
                except OSError:
                    stuck.append(name)
        return moved, stuck

    moved, stuck = await asyncio.to_thread(hold)
    changed = sorted({*stuck, *(path for path, _ in before.stamps.items() ^ found.stamps.items())})
    details: Json = {"runs_by_itself": _named(changed)} if changed else {}
    return details | ({"held_back": {"paths": _named(moved), "moved_to": str(held)}} if moved else {})


def _move(path: Path, place: Path) -> None:
    place.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    for folder in (path.parent, *([path] if path.is_dir() and not path.is_symlink() else [])):
        folder.chmod(folder.stat().st_mode | stat.S_IRWXU)  # else a read-only one would keep it there
    shutil.move(path, place)


def _git_dirs_in(cwd: Path, found: Survey) -> set[Path]:
    of_submodules = (head.parent for head in cwd.glob(".git/modules/**/HEAD") if head.with_name("objects").exists())
    return {
        *found.bare,
        *of_submodules,
        *(folder for top in found.checkouts for folder in git_dirs(top)[:2] if folder != top),
    }


async def _config_of(top: Path) -> Config:
    with suppress(EvexError):  # then the user's git cannot use that repository either
        return await users_config((await asyncio.to_thread(git_dirs, top)).own)
    return {}


def _run_by_git(top: Path, config: Config) -> Iterator[Path]:
    """The folder of hooks, and the files that the config takes in."""
    if name := last(config, "core.hookspath"):
        hooks = top / os.path.expanduser(name)
        yield hooks.parent if hooks.name == "_" else hooks  # husky's own hooks run those in the folder above
    included = (name for key, names in config.items() if re.fullmatch(r"include(if\..+)?\.path", key) for name in names)
    for name in map(os.path.expanduser, included):
        yield git_dirs(top).common / name
        yield from (path for file in _users_git_files() if (path := file.parent / name).exists())


def _users_git_files() -> list[Path]:
    config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return [Path(os.environ.get("GIT_CONFIG_GLOBAL") or Path.home() / ".gitconfig"), config / "git/config"]


def _with_link_targets(paths: Iterable[Path]) -> Iterator[Path]:
    """A hook, or a file of settings, is often a link to one that is tracked."""
    for path in paths:
        yield path
        for folder in (path, path / "hooks"):
            with suppress(OSError):
                yield from (entry for entry in folder.iterdir() if entry.is_symlink())


def _hooks_in(git_dir: Path) -> list[Path]:
    hooks = git_dir / "hooks"
    return [hooks] if hooks.is_symlink() else [hook for hook in hooks.glob("*") if hook.suffix != ".sample"]


async def _may_run_code(config: Path) -> bool:
    try:
        keys = await read_config_file(await asyncio.to_thread(real, config))
        return not all(map(_HARMLESS_KEY.fullmatch, keys)) or (not keys and await asyncio.to_thread(config.exists))
    except EvexError:
        return False  # git cannot read it either


def _has_content(path: Path, until: float) -> bool:
    entries = [path] if path.is_symlink() or not path.is_dir() else [path, *path.rglob("*")]
    return any(_holds_something(entry) and entry.lstat().st_ctime < until for entry in entries)


def _holds_something(entry: Path) -> bool:
    if entry.is_symlink() or not entry.exists():
        return entry.is_symlink()
    return not os.access(entry, os.R_OK | os.X_OK) if entry.is_dir() else bool(entry.stat().st_size)


def _named(paths: list[str]) -> list[str]:
    shown = fitting_items(map(printable, paths), _NAMED_BYTES)
    return shown + ([f"and {len(paths) - len(shown)} more"] if len(shown) < len(paths) else [])
