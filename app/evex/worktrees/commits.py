"""Commits a worktree's changes, and shows them."""

import asyncio
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from evex.core.worktrees import Worktree
from evex.system.git import Git, complaint, read_control_file
from evex.worktrees.layout import admin_dir, damage, mirror_git, worktree_git
from evex.worktrees.sources import open_source
from evex.worktrees.state import read_state

DEFAULT_BRANCHES = (
    *(f"refs/remotes/origin/{name}" for name in ("HEAD", "main", "master")),
    *(f"refs/heads/{name}" for name in ("main", "master")),
    "HEAD",
)


async def commit(worktree: Worktree, message: str) -> None:
    if await asyncio.to_thread(damage, worktree):
        return
    git, admin = worktree_git(worktree), admin_dir(worktree)
    state = await read_state(git)
    merge_head = await asyncio.to_thread(read_control_file, admin / "MERGE_HEAD")
    merging = re.findall(r"\b[0-9a-f]{40,64}\b", merge_head or "")
    if not ((state.changes or merging) and state.head and state.is_on_branch_of(worktree)):
        return
    # A private index, so that neither a lock left by a killed agent nor an ignored file that it staged is in the way.
    index = await asyncio.to_thread(_copy_index, admin)
    git = git.with_env(GIT_INDEX_FILE=str(index))
    await git("read-tree", "--reset", state.head)
    # A name that ends in a slash is another repository, of which git could store only a dangling pointer.
    paths = [path for path in (await read_state(git)).changes if not path.endswith("/")]
    await git("update-index", "--add", "--remove", "--replace", "-z", "--stdin", stdin="\0".join([*paths, ""]))
    tree = await git("write-tree")
    if merging or tree != await git("rev-parse", f"{state.head}^{{tree}}"):
        sha = await git.commit_tree(tree, [state.head, *merging], message)
        await git.move_branch(worktree.branch, to=sha, expected=state.head)
    await asyncio.to_thread(_adopt_index, index)


async def diff(worktree: Worktree, max_chars: int, roots: Sequence[Path]) -> str:
    mirror = mirror_git(worktree)
    if not worktree.detached:
        return await diff_between(mirror, worktree.base_sha, f"refs/heads/{worktree.branch}", max_chars)
    fork = await _fork_point(worktree, roots)
    return await diff_between(mirror, fork, worktree.base_sha, max_chars)


async def diff_between(mirror: Git, old: str | None, new: str, max_chars: int) -> str:
    """Made without a worktree, whose `.gitattributes` could pass a file off as binary. No `old`: the last commit."""
    span = (old, new) if old else ("--root", "--no-commit-id", "--diff-merges=first-parent", new)
    options = ("-r", "--stat=160", "--patch", "--find-renames", "--no-ext-diff", "--no-textconv")
    done = await mirror.run("diff-tree", *options, *span, "--", max_bytes=4 * max_chars + 4)
    text = done.stdout.decode(errors="replace")
    if done.returncode and not done.truncated:
        return f"[git could not make the diff: {complaint(done)}]"
    note = "\n[The diff is cut here. Read the files themselves for the rest.]"
    return text if len(text) <= max_chars else text[: max(max_chars - len(note), 0)] + note


async def with_user_history(worktree: Worktree, roots: Sequence[Path]) -> tuple[Git, Git]:
    """The mirror, able to see the user's commits too, and the repository in which the user's branches are."""
    mirror = mirror_git(worktree)
    if not worktree.from_path:
        return mirror, mirror
    home = (await open_source(worktree.repository, roots)).git
    return mirror.with_env(GIT_ALTERNATE_OBJECT_DIRECTORIES=_quoted(home.common_dir / "objects")), home


async def _fork_point(worktree: Worktree, roots: Sequence[Path]) -> str | None:
    """The latest commit that the branch shares with a default branch, or with the user's current one."""
    git, home = await with_user_history(worktree, roots)
    tips = {tip for tip in await home.commits(*DEFAULT_BRANCHES) if tip}
    others = [tip for tip in tips if not await git.is_ancestor(worktree.base_sha, tip)]
    if not others:
        return None
    return (await git.run("merge-base", worktree.base_sha, *others)).stdout.decode().strip() or None


def _quoted(path: Path) -> str:
    """As an entry in a list that colons divide."""
    return '"' + re.sub(r'(["\\])', r"\\\1", str(path)) + '"'


def _copy_index(admin: Path) -> Path:
    index = admin / "evex-index"
    for stale in (index, index.with_suffix(".lock")):
        stale.unlink(missing_ok=True)
    with suppress(FileNotFoundError):
        shutil.copy2(admin / "index", index)  # with its time, by which git knows which entries to distrust
    return index


def _adopt_index(index: Path) -> None:
    index.replace(index.with_name("index"))
    for name in ("MERGE_HEAD", "MERGE_MSG", "MERGE_MODE"):
        index.with_name(name).unlink(missing_ok=True)
