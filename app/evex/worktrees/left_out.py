"""Work that lies in a worktree and that no commit has, or may have."""

import asyncio
import os
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from evex.core.errors import EvexError
from evex.core.self_running import is_agent_config
from evex.system.files import is_placeholder, real
from evex.system.git import Git, pointer
from evex.worktrees.contents import GIVEN, gitlinks
from evex.worktrees.filters import foreign_filters
from evex.worktrees.layout import ignored_among
from evex.worktrees.state import CheckoutState, is_by_product, is_under, made_by_setup, provided_paths, read_state

_NAMED_PER_FOLDER = 5
_IGNORED, _IN_SUBMODULE, _OWN_COMMIT = "ignored", "in a submodule", "a submodule commit that is nowhere else"


class LeftOut(NamedTuple):
    reason: str
    path: str

    @property
    def is_ignored(self) -> bool:
        return self.reason == _IGNORED


async def held_back(git: Git, paths: Sequence[str], base: str, *, by_agent: bool = True) -> dict[str, str]:
    """Those of a checkout's changed paths that EVEX does not commit, each with the reason."""
    top = git.work_tree
    assert top
    # Git names another repository with a slash at the end, and could store only a dangling pointer to it.
    held = {path: "another repository" for path in paths if path.endswith("/")}
    held |= {path: "an agent's config" for path in paths if by_agent and is_agent_config(path)}
    links, files, folders = await asyncio.to_thread(_by_kind, top, [path for path in paths if path not in held])
    filters = await foreign_filters(git, files, base)
    held |= {path: f"under the filter {name}, which EVEX does not run" for path, name in filters.items()}
    if stray := await stray_links(git, links):
        held |= {path: "replaced by a link" for path in paths if is_under(path, stray)} | stray
    for path in folders:
        if (inner := await asyncio.to_thread(_submodule_git, git, path)) and await _has_own_commits(inner):
            held[path] = _OWN_COMMIT
    return held


async def stray_links(git: Git, paths: Iterable[str]) -> dict[str, str]:
    """The links among these paths that would lead nowhere in another clone."""
    top = git.work_tree
    assert top
    targets = await asyncio.to_thread(lambda: {p: _target(top, p) for p in paths if os.path.islink(top / p)})
    ignored = await ignored_among(git, {target for target in targets.values() if target})
    outward = {path: "a link out of the worktree" for path, target in targets.items() if target is None}
    return outward | {path: "a link to an ignored path" for path, target in targets.items() if target in ignored}


async def left_out(git: Git, state: CheckoutState, base: str) -> list[LeftOut]:
    """`state` must have the ignored paths."""
    held = await held_back(git, list(state.changes), base)
    found = [LeftOut(held.get(path, "not committed"), path) for path in state.changes]
    for path in await gitlinks(git):
        assert git.git_dir
        made = await asyncio.to_thread(made_by_setup, git.git_dir)
        found += [entry for entry in await _in_submodule(git, path) if not is_under(entry.path, made)]
    found += [LeftOut(_IGNORED, path) for path in await asyncio.to_thread(_written_by_agent, git, state.ignored)]
    return list(dict.fromkeys(found))


async def _in_submodule(git: Git, path: str) -> list[LeftOut]:
    top = git.work_tree
    assert top
    with suppress(EvexError):  # then its files are named as they lie
        if inner := await asyncio.to_thread(_submodule_git, git, path):
            found = [LeftOut(_OWN_COMMIT, path)] if await _has_own_commits(inner) else []
            for entry in await left_out(inner, await read_state(inner, ignored=True), "HEAD"):
                found.append(LeftOut(_IGNORED if entry.is_ignored else _IN_SUBMODULE, f"{path}/{entry.path}"))
            return found
    names = await asyncio.to_thread(_named, path, agents_files(top, path, {}))
    return [LeftOut(_IN_SUBMODULE, name) for name in names]


def _submodule_git(git: Git, path: str) -> Git | None:
    """An agent can write the `.git` file, so it is followed only within the checkout and its own git directory."""
    assert git.work_tree
    folder = git.work_tree / path
    git_dir = pointer(folder / ".git", "gitdir: ") or real(folder / ".git")
    is_ours = any(git_dir.is_relative_to(real(own)) for own in (git.work_tree, git.git_dir) if own)
    if not (is_ours and real(folder) == folder and os.path.isfile(git_dir / "HEAD")):
        return None
    return replace(git, common_dir=git_dir, git_dir=git_dir, work_tree=folder, env={})


async def _has_own_commits(submodule: Git) -> bool:
    done = await submodule.run("rev-list", "-1", "--all", "--not", "--remotes", "--tags", f"--glob={GIVEN}*")
    return bool(done.stdout or done.returncode)


def _by_kind(top: Path, paths: Sequence[str]) -> tuple[list[str], list[str], list[str]]:
    """Links, files and folders. What was deleted is none of them."""
    links = {path for path in paths if os.path.islink(top / path)}
    rest = [path for path in paths if not (links and is_under(path, links))]
    return sorted(links), [p for p in rest if os.path.isfile(top / p)], [p for p in rest if os.path.isdir(top / p)]


def _target(top: Path, link: str) -> str | None:
    """Where the link leads, from the top of the checkout. None if that depends on where the checkout lies."""
    written, target = os.readlink(top / link), real(top / link)
    leaves = os.path.isabs(written) or os.path.normpath(Path(link).parent / written).split(os.sep)[0] == ".."
    return None if leaves or not target.is_relative_to(top) else target.relative_to(top).as_posix()


def _written_by_agent(git: Git, ignored: Sequence[str]) -> list[str]:
    top, admin = git.work_tree, git.git_dir
    assert top
    assert admin
    provided = provided_paths(admin)
    return [name for entry in ignored for name in _named(entry, agents_files(top, entry.rstrip("/"), provided))]


def agents_files(top: Path, path: str, provided: Mapping[str, int]) -> Iterator[str]:
    """The files and links at or below a path, but for by-products and what is unchanged since it was provided."""

    def walk(path: str, rest: Sequence[str], since: int | None) -> Iterator[str]:
        place, since = os.path.join(top, path), provided.get(path, since)
        if is_by_product(path):
            return
        with suppress(FileNotFoundError, NotADirectoryError):  # an agent may still be at work
            facts = os.lstat(place)
            if stat.S_ISDIR(facts.st_mode) and (since or not os.path.exists(f"{place}/CACHEDIR.TAG")):
                for name in rest[:1] or os.listdir(place):
                    yield from walk(f"{path}/{name}", rest[1:], since)
            is_file = stat.S_ISREG(facts.st_mode) or stat.S_ISLNK(facts.st_mode)
            if is_file and not (since and facts.st_mtime_ns < since) and not is_placeholder(Path(place)):
                yield path

    first, *rest = path.split("/")
    return walk(first, rest, None)


def _named(folder: str, files: Iterator[str]) -> list[str]:
    first = list(islice(files, _NAMED_PER_FOLDER + 1))
    return sorted(first) if len(first) <= _NAMED_PER_FOLDER else [f"{folder.rstrip('/')}/"]
