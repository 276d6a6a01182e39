"""Searches a folder for repositories, agents' config and files that run by themselves. All of this blocks."""

import os
import stat
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from evex.core.self_running import AGENT_CONFIGS, NAME_ENDINGS, runs_by_itself
from evex.core.worktrees import printable
from evex.system.files import is_placeholder, real

_NOT_SEARCHED = frozenset({"node_modules", ".venv", "venv", "__pycache__", ".tox", ".nox"})
_REMEMBERED = 30_000
_SETTLED_NS = 2 * 10**9  # within one tick of a file system's clock, a second change leaves the time as it is


@dataclass
class Survey:
    configs: list[Path] = field(default_factory=list)
    checkouts: list[Path] = field(default_factory=list)  # the folders that have a `.git`
    bare: list[Path] = field(default_factory=list)
    links: list[Path] = field(default_factory=list)
    stamps: dict[str, int] = field(default_factory=dict)  # when each file that runs by itself last changed


class _Listing(NamedTuple):
    is_bare: bool
    is_checkout: bool
    folders: tuple[str, ...]
    configs: tuple[str, ...]
    links: tuple[str, ...]
    self_running: tuple[str, ...]


def survey(cwd: Path, *, opening: int | None = None) -> Survey:
    """A folder that was closed to its owner since the time `opening` is opened again, since it could hide anything."""
    found, top, pending = Survey(), os.path.join(cwd, ""), [""]
    while pending:
        folder = pending.pop()
        with suppress(OSError):
            # Adding, removing or renaming an entry moves the folder's ctime, and no program can set that back.
            facts = os.stat(top + folder)
            if opening and ~facts.st_mode & (stat.S_IRUSR | stat.S_IXUSR) and facts.st_ctime_ns >= opening:
                os.chmod(top + folder, facts.st_mode | stat.S_IRWXU)
            is_settled = time.time_ns() - facts.st_ctime_ns > _SETTLED_NS
            listing = _remembered(top + folder, facts.st_ino, facts.st_ctime_ns) if is_settled else _list(top + folder)
            if listing.is_bare:
                found.bare.append(cwd / folder)
                if folder:
                    continue
            if listing.is_checkout:
                found.checkouts.append(cwd / folder)
            pending += [f"{folder}{name}/" for name in listing.folders]
            found.configs += [cwd / folder / name for name in listing.configs]
            found.links += [cwd / folder / name for name in listing.links]
            for name in listing.self_running:
                _stamp(found, cwd, folder + name)
    return found


@lru_cache(_REMEMBERED)
def _remembered(folder: str, inode: int, changed_ns: int) -> _Listing:
    return _list(folder)


def _list(folder: str) -> _Listing:
    with os.scandir(folder) as listed:
        entries = {entry.name: entry for entry in listed}
    is_checkout, is_watched, folders, configs, self_running = False, runs_by_itself(folder), [], [], []
    for name, entry in entries.items():
        if (lower := name.lower()) == ".git":
            is_checkout = True
        elif lower in AGENT_CONFIGS:
            configs.append(name)
        elif entry.is_dir(follow_symlinks=False):
            folders += [] if name in _NOT_SEARCHED else [name]
        elif is_watched or (lower.endswith(NAME_ENDINGS) and runs_by_itself(folder + name)):
            self_running.append(name)
    is_bare = "HEAD" in entries and ({"objects", "refs"} <= entries.keys() or "commondir" in entries)
    links = tuple(name for name, entry in entries.items() if entry.is_symlink())
    return _Listing(is_bare, is_checkout, tuple(folders), tuple(configs), links, tuple(self_running))


def _stamp(found: Survey, cwd: Path, name: str) -> None:
    if not is_placeholder(file := cwd / name):
        with suppress(OSError):
            found.stamps[printable(name)] = max(file.lstat().st_ctime_ns, real(file).lstat().st_ctime_ns)
