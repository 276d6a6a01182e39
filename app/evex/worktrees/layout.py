"""Where things lie in the workspace, and the few files of git's that EVEX reads and writes itself."""

import asyncio
import glob
import os
from collections.abc import AsyncIterator, Collection
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from pathlib import Path

from evex.core.errors import EvexError
from evex.core.worktrees import Worktree
from evex.system.files import real, remove_tree, temporary_folder
from evex.system.git import Git, fields, last, lines, pointer, read_config, read_control_file, require_git
from evex.system.locks import locked

# Kept beside a worktree's HEAD and index.
RECORD = "evex-worktree.json"
COPIED = "evex-copied"  # the paths from `copyFiles`
MADE = "evex-made"  # the paths from the set-up, each with its time
# Kept in a mirror.
EXCLUDES = "info/exclude"
ATTRIBUTES = "info/evex-attributes"  # not info/attributes, which would outrank the tree's own
COPIES = "evex-copies"  # the refs that are copies of the user's


def lock(path: Path, purpose: str = "") -> AbstractAsyncContextManager[None]:
    """The lock of a mirror or a worktree, each of which lies two levels below the workspace."""
    return locked(_lock_file(path, purpose))


async def released(path: Path, purpose_start: str) -> None:
    """Wait for those who now hold one of these locks."""
    any_of_them = _lock_file(path.with_name(glob.escape(path.name)), f"{purpose_start}*")
    for file in await asyncio.to_thread(lambda: list(any_of_them.parent.glob(any_of_them.name))):
        async with locked(file):
            pass


def _lock_file(path: Path, purpose: str) -> Path:
    return path.parents[1] / "control/locks" / f"git-{path.name}{purpose}.lock"


def admin_dir(worktree: Worktree) -> Path:
    return worktree.mirror / "worktrees" / worktree.path.name


def scratch_dir(worktree: Worktree) -> Path:
    """Where the worktree is built, and where its checks run. No agent is given it, so it never holds work."""
    return worktree.path.with_name(f"scratch-{worktree.path.name}")


def support_dir(checkout: Path) -> Path:
    """What belongs to a checkout and is no part of its tree: its cache, and its record of what it was given."""
    return checkout.parents[1] / "environments/checkouts" / checkout.name


def project_dir(mirror: Path) -> Path:
    """What the set-ups of one repository share. All of it can be made again."""
    return mirror.parents[1] / "environments/projects" / mirror.name


def repository_git(mirror: Path, object_format: str) -> Git:
    rules = {"core.excludesFile": str(mirror / EXCLUDES), "core.attributesFile": str(mirror / ATTRIBUTES)}
    return Git(common_dir=mirror, object_format=object_format, options=rules, lfs_stores=[mirror / "lfs/objects"])


def mirror_git(worktree: Worktree) -> Git:
    return repository_git(worktree.mirror, "sha256" if len(worktree.base_sha) == 64 else "sha1")


def worktree_git(worktree: Worktree, files: Path | None = None) -> Git:
    """Names every directory outright, so that the worktree's `.git` file is never followed."""
    return replace(mirror_git(worktree), git_dir=admin_dir(worktree), work_tree=files or worktree.path)


async def open_repository(common_dir: Path) -> Git:
    config = await read_config(common_dir)
    objects, refs = last(config, "extensions.objectformat", "sha1"), last(config, "extensions.refstorage", "files")
    if refs not in ("files", "reftable") or objects not in ("sha1", "sha256"):
        raise EvexError(
            "REPOSITORY_UNSUPPORTED", f"{common_dir} is stored in a format that EVEX cannot use. Clone it afresh."
        )
    if refs == "reftable":
        await require_git((2, 45), f"{common_dir} is stored as a reftable, which")
    return repository_git(common_dir, objects)


@asynccontextmanager
async def own_index(git: Git, commit: str | None = None) -> AsyncIterator[Git]:
    """With an index that nothing else uses, and an empty folder if it has no files."""
    async with temporary_folder() as folder:
        git = replace(git, work_tree=git.work_tree or folder).with_env(GIT_INDEX_FILE=str(folder / "index"))
        if commit:
            await git("read-tree", commit)
        yield git


async def ignored_among(git: Git, paths: Collection[str]) -> set[str]:
    if not paths:
        return set()
    # The dot keeps a name that starts with a colon from being read as a pattern.
    done = await git.run("check-ignore", "-z", "--stdin", stdin=lines((f"./{path}" for path in paths), "\0"))
    return {path.removeprefix("./") for path in fields(os.fsdecode(done.stdout))}


def copied_refs(mirror: Path) -> dict[str, str]:
    rows = (read_control_file(mirror / COPIES, max_bytes=2**28) or "").split("\n")
    return dict(row.partition(" ")[::2] for row in rows if row)


def damage(worktree: Worktree) -> str | None:
    """Why git must not be run in this worktree, if anything."""
    admin = admin_dir(worktree)
    if worktree.path.is_symlink() or not worktree.path.is_dir():
        return "the worktree was deleted or replaced"
    if admin.is_symlink() or pointer(admin / "commondir") != real(worktree.mirror):
        return "the worktree no longer belongs to its mirror"
    if pointer(worktree.path / ".git", "gitdir: ") != real(admin):
        return "the worktree's .git file was changed"
    return None


async def checked_out(git: Git, *, bare: bool) -> dict[str, Path]:
    """Each branch that a checkout is on, or is in the middle of rebasing or bisecting, with that checkout."""

    def read() -> list[tuple[Path, Path, list[str | None]]]:
        files = ("HEAD", "rebase-merge/head-name", "rebase-apply/head-name", "BISECT_START")
        admins = [*([] if bare else [git.common_dir]), *git.common_dir.glob("worktrees/*")]
        return [
            (admin, (pointer(admin / "gitdir") or admin).parent, [read_control_file(admin / file) for file in files])
            for admin in admins
        ]

    found: dict[str, Path] = {}
    for admin, checkout, names in await asyncio.to_thread(read):
        if git.uses_reftable:  # its HEAD file is only a stand-in
            head = await replace(git, git_dir=admin, work_tree=None).run("symbolic-ref", "--quiet", "HEAD")
            names[0] = os.fsdecode(head.stdout).strip()
        found |= {name.removeprefix("ref: ").removeprefix("refs/heads/"): checkout for name in names if name}
    return found


def remove_checkout(top: Path) -> None:
    """With all that belongs to it."""
    remove_tree(support_dir(top))
    remove_tree(top)
