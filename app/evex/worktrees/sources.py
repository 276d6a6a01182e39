"""A repository of the user's, named by its path, and read as their own git would read it."""

import asyncio
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from evex.core.errors import EvexError
from evex.core.worktrees import Worktree
from evex.system.files import is_inside, real
from evex.system.git import Config, Git, fields, git_dirs, last, pointer, top_of, users_config
from evex.worktrees.filters import foreign_filters
from evex.worktrees.layout import open_repository
from evex.worktrees.state import read_state

# These decide whether a file counts as edited, and name no program.
_COMPARING = ("autocrlf", "eol", "filemode", "symlinks", "ignorecase", "sparsecheckout", "sparsecheckoutcone")
_INDEX_ENTRY = re.compile(r"([^\0]+)\0(?:  .*\n)*?  size: (\d+).*\n?")


@dataclass(frozen=True, kw_only=True)
class Source:
    top: Path
    folder: str = ""  # the one that was named, from the top
    git: Git
    config: Config
    roots: Sequence[Path]

    @property
    def lfs_store(self) -> Path:
        return self.git.common_dir / last(self.config, "lfs.storage", "lfs") / "objects"

    @property
    def promisor(self) -> str | None:
        """The remote that has what a partial clone lacks."""
        marked = (key for key in self.config if re.fullmatch(r"remote\..+\.promisor", key))
        names = (key.removeprefix("remote.").removesuffix(".promisor") for key in marked)
        return last(self.config, "extensions.partialclone") or next(names, None)

    def lies_in(self, worktree: Worktree) -> bool:
        return str(self.top) == worktree.repository and (self.top / self.folder).is_relative_to(worktree.project)

    def with_rules_of(self, mirror: Git) -> Git:
        """Sealed git reads neither the user's ignore files nor their attributes, but the mirror has copies."""
        return self.git.with_options(mirror.options)

    async def edits(self, mirror: Git) -> list[str]:
        """The paths that differ from HEAD, untracked ones included."""
        if not self.git.work_tree:
            return []
        git = self.with_rules_of(mirror)
        changed = list((await read_state(git, max_hashed_bytes=0)).changes)
        # Only its filter could tell whether such a file differs from its blob, so go by the size that git last saw.
        filtered = await foreign_filters(git, changed)
        sizes = dict(_INDEX_ENTRY.findall(await git("ls-files", "-z", "--debug"))) if filtered else {}
        unchanged = await asyncio.to_thread(lambda: {p for p in filtered if _size(self.top / p) == sizes.get(p, "")})
        return [path for path in changed if path not in unchanged]

    async def blobs_outside_sparse_checkout(self) -> set[str]:
        entries = fields(await self.git("ls-files", "-t", "-s", "-z")) if self.git.work_tree else []
        return {entry.split()[2] for entry in entries if entry.startswith("S")}

    async def submodule(self, name: str, path: str) -> "Source | None":
        """Where the user's git keeps that submodule, if it does. An agent may have chosen the name and the path."""

        def locate() -> Path | None:
            dot_git, ours = self.top / path / ".git", (self.git.git_dir or self.git.common_dir, self.git.common_dir)
            places = [pointer(dot_git, "gitdir: ") or dot_git, *(folder / "modules" / name for folder in ours)]
            inside = (place for place in map(real, places) if is_inside(place, [self.top, self.git.common_dir]))
            return next((place for place in inside if place not in ours and os.path.isfile(place / "HEAD")), None)

        git_dir = await asyncio.to_thread(locate)
        return await _open(self.top / path, git_dir, git_dir, self.roots, has_files=False) if git_dir else None


def is_path(repository: str) -> bool:
    return repository.startswith(("/", "~/"))


async def open_source(repository: str, roots: Sequence[Path]) -> Source:
    named, top, git_dir, common = await asyncio.to_thread(_locate, repository, roots)
    source = await _open(top, git_dir, common, roots, has_files=top != common)
    return replace(source, folder="/".join(named.relative_to(top).parts))


async def source_of(worktree: Worktree, roots: Sequence[Path]) -> Source | None:
    return await open_source(worktree.repository, roots) if worktree.from_path else None


async def _open(top: Path, git_dir: Path, common: Path, roots: Sequence[Path], *, has_files: bool) -> Source:
    store, config = await open_repository(common), await users_config(git_dir)
    options = {key: last(config, key) for name in _COMPARING if (key := f"core.{name}") in config}
    git = replace(store, git_dir=git_dir, work_tree=top if has_files else None, options=options, lfs_stores=())
    return Source(top=top, git=git, config=config, roots=roots)


def _locate(repository: str, roots: Sequence[Path]) -> tuple[Path, Path, Path, Path]:
    """The folder, the top of its checkout, its git directory and its common directory."""
    if (
        "\0" in repository
        or len(repository) > 1000
        or not is_inside(named := real(Path(repository).expanduser()), roots)
    ):
        raise _not_allowed(repository[:200], roots)
    is_bare = os.path.isfile(named / "HEAD") and os.path.isdir(named / "objects")
    top = named if is_bare else top_of(named)
    git_dir, common, linked = git_dirs(top)
    if not (os.path.isdir(named) and os.path.isfile(git_dir / "HEAD")):
        raise EvexError(
            "NOT_A_REPOSITORY", f"{named} is no folder of a git repository. Check the path, or run `git init` there."
        )
    if not is_inside(top, roots):
        raise _not_allowed(f"The top of its repository, {top},", roots)
    # Anyone who can write in the roots can write a `.git` file, so a repository outside them must point back.
    if not (linked or is_inside(common, roots)):
        raise _not_allowed(f"The git directory of {top}", roots)
    return named, top, git_dir, common


def _size(file: Path) -> str | None:
    return str(file.lstat().st_size) if os.path.lexists(file) else None


def _not_allowed(what: str, roots: Sequence[Path]) -> EvexError:
    return EvexError(
        "REPOSITORY_NOT_ALLOWED",
        f"{what} is outside allowedRoots ({', '.join(map(str, roots)) or 'none'}). "
        "Name a repository inside them, or have the user add its folder to the config.",
    )
