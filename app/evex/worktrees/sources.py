"""A repository of the user's, named by its path. EVEX reads it, and writes only objects and result branches."""

import asyncio
import hashlib
import os
import shutil
from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from evex.core.errors import EvexError
from evex.core.worktrees import Worktree
from evex.system.files import write_durably
from evex.system.git import Git, fields, git, read_control_file
from evex.worktrees.layout import checked_out_at, lock, mirror_git, open_repository, pointer, real
from evex.worktrees.mirrors import create_bare
from evex.worktrees.state import read_state


@dataclass(frozen=True, kw_only=True)
class Source:
    top: Path
    git: Git
    roots: Sequence[Path]

    async def open_mirror(self, root: Path) -> Git:
        """The mirror that EVEX keeps of this repository, made on first use."""
        common = self.git.common_dir
        label = (common.parent if common.name == ".git" else common).name[:40]
        mirror = root / "mirrors" / f"{label}.{hashlib.sha256(bytes(common)).hexdigest()[:12]}.git"
        async with lock(mirror, "-fetch"):
            await create_bare(mirror, self.git.object_format)
            await asyncio.to_thread(self._share_rules, mirror, await _global_excludes())
        return Git(common_dir=mirror, object_format=self.git.object_format)

    async def has_edits(self, mirror: Git) -> bool:
        return bool(self.git.work_tree and (await read_state(self._ignoring_as(mirror))).changes)

    async def checked_out_at(self, branch: str) -> Path | None:
        return await asyncio.to_thread(checked_out_at, self.git.common_dir, branch, bare=not self.git.work_tree)

    async def copy_ignored(self, patterns: Sequence[str], mirror: Git, target: Path) -> list[str]:
        if not (patterns and self.git.work_tree):
            return []
        globs = [f":(glob){pattern}" for pattern in patterns]
        found = await self._ignoring_as(mirror)("ls-files", "-z", "-oi", "--exclude-standard", "--", *globs)
        names = set(fields(found))
        return await asyncio.to_thread(lambda: [name for name in sorted(names) if self._copy(name, names, target)])

    def _ignoring_as(self, mirror: Git) -> Git:
        return replace(self.git, excludes=mirror.common_dir / "info/exclude")

    def _copy(self, name: str, names: Container[str], target: Path) -> bool:
        origin, copy = real(self.top / name), real(target) / name
        # Links, on either side, must not carry a file across the edge of the roots or of the worktree.
        if not _inside(origin, self.roots) or real(copy) != copy or copy.exists():
            return False
        inner = str(origin.relative_to(self.top)) if origin.is_relative_to(self.top) else None
        stays_a_link = inner and (self.top / name).is_symlink() and (inner in names or origin.is_dir())
        if not (stays_a_link or origin.is_file()):
            return False
        copy.parent.mkdir(parents=True, exist_ok=True)
        if stays_a_link:  # as in node_modules
            copy.symlink_to(os.path.relpath(origin, (self.top / name).parent))
        else:
            shutil.copy2(origin, copy)
        return True

    def _share_rules(self, mirror: Path, global_excludes: Path) -> None:
        """Give the mirror what the user's git ignores, and where a shallow clone's history stops."""
        common = self.git.common_dir
        ignored = [read_control_file(real(file)) or "" for file in (global_excludes, common / "info/exclude")]
        _update(mirror / "info/exclude", ignored)
        if cut := read_control_file(common / "shallow"):
            _update(mirror / "shallow", sorted({*cut.split(), *(read_control_file(mirror / "shallow") or "").split()}))


async def open_source(repository: str, roots: Sequence[Path]) -> Source:
    top, git_dir, common = await asyncio.to_thread(_locate, repository, roots)
    store = await open_repository(common)
    return Source(top=top, git=replace(store, git_dir=git_dir, work_tree=None if top == common else top), roots=roots)


async def publish(worktree: Worktree, roots: Sequence[Path]) -> str | None:
    """Copy the branch to the user's repository. Returns why not, if it could not."""
    mirror, branch = mirror_git(worktree), worktree.branch
    source = await open_source(worktree.repository, roots)
    async with lock(worktree.mirror, "-publish"):
        ours, theirs = await mirror.tip(branch), await source.git.tip(branch)
        if ours is None:
            return f"the branch {branch} is no longer in the mirror"
        if ours == theirs:
            return None
        if theirs and not await mirror.is_ancestor(theirs, ours):
            has_it = await source.git.is_ancestor(ours, theirs)
            return None if has_it else f"{branch} in {source.top} has other commits"
        await source.git.copy_from(mirror, ours, verify=True)
        if checkout := await source.checked_out_at(branch):
            return f"{branch} is checked out at {checkout}; `git merge {ours}` there brings the work in"
        await source.git.move_branch(branch, to=ours, expected=theirs)
    return None


def _locate(repository: str, roots: Sequence[Path]) -> tuple[Path, Path, Path]:
    """The top of the checkout, its git directory and its common directory."""
    if "\0" in repository or len(repository) > 1000 or not _inside(top := real(Path(repository).expanduser()), roots):
        raise _not_allowed(repository[:200], roots)
    dot_git = top / ".git"
    git_dir = real(dot_git) if os.path.isdir(dot_git) else pointer(dot_git, "gitdir: ") or top
    if not os.path.isfile(git_dir / "HEAD"):
        above = next((parent for parent in top.parents if os.path.exists(parent / ".git")), None)
        advice = f"Name the top of its repository, {above}." if above else "Check the path, or run `git init` there."
        raise EvexError("NOT_A_REPOSITORY", f"{top} is not the top of a git repository. {advice}")
    common = pointer(git_dir / "commondir") or git_dir
    # Anyone who can write in the roots can write a `.git` file, so a repository outside them must point back.
    linked = git_dir.parent == common / "worktrees" and pointer(git_dir / "gitdir") == dot_git
    if not (linked or _inside(common, roots)):
        raise _not_allowed(f"The git directory of {top}", roots)
    return top, git_dir, common


def _inside(path: Path, roots: Sequence[Path]) -> bool:
    return any(path.is_relative_to(root) for root in roots)


def _not_allowed(what: str, roots: Sequence[Path]) -> EvexError:
    return EvexError(
        "REPOSITORY_NOT_ALLOWED",
        f"{what} is outside allowedRoots ({', '.join(map(str, roots)) or 'none'}). "
        "Name a repository inside them, or have the user add its folder to the config.",
    )


async def _global_excludes() -> Path:
    default = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git/ignore")
    return Path(await git("config", "--type=path", f"--default={default}", "core.excludesFile", as_user=True))


def _update(file: Path, lines: Sequence[str]) -> None:
    text = "\n".join(lines).rstrip("\r\n")
    if read_control_file(file) != text:
        with suppress(FileExistsError):
            file.parent.mkdir()
        write_durably(file, os.fsencode(f"{text}\n"))
