"""Copies a result to the user's repository, in which EVEX writes only objects and result branches."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from evex.core.worktrees import Worktree, some_of
from evex.system import lfs
from evex.system.git import Git
from evex.worktrees.filters import filtered_files
from evex.worktrees.layout import checked_out, lock, mirror_git
from evex.worktrees.sources import Source, open_source


async def publish(worktree: Worktree, roots: Sequence[Path], head: str | None = None) -> str | None:
    """Make the user's branch hold `head`, by default the mirror's tip. Returns why it does not, if so."""
    mirror, branch = mirror_git(worktree), worktree.branch
    source = await open_source(worktree.repository, roots)
    async with lock(worktree.mirror, "-publish"):
        tip, theirs = await asyncio.gather(mirror.tip(branch), source.git.tip(branch))
        if tip is None:
            return f"the branch {branch} is no longer in the mirror"
        if (ours := head or tip) == theirs:
            return None
        if not await mirror.is_ancestor(ours, tip):
            return f"the worktree has left {branch}, so {ours} is only in {worktree.path}"
        if theirs and not await mirror.is_ancestor(theirs, ours):
            is_ahead = await source.git.is_ancestor(ours, theirs)
            return f"{branch} in {source.top} has {'later' if is_ahead else 'other'} commits"
        if refusal := await _send_filtered_files(source, mirror, ours, [worktree.base_sha, *filter(None, [theirs])]):
            return refusal
        # A strict fetch wants every object that a new tree names, which a partial clone may lack.
        await source.git.fetch_from(mirror, ours, strict=not source.promisor)
        if checkout := (await checked_out(source.git, bare=not source.git.work_tree)).get(branch):
            return f"{branch} is checked out at {checkout}; `git merge {ours}` there brings the work in"
        await source.git.move_branch(branch, to=ours, expected=theirs)
    return None


async def _send_filtered_files(source: Source, mirror: Git, head: str, known: Sequence[str]) -> str | None:
    """The LFS objects go first, so that no pointer arrives without its content."""
    files = await filtered_files(mirror, head, known)
    if raw := {file.path for file in files if file.is_raw}:
        return f"a commit holds the unfiltered content of {some_of(raw)}"

    def send() -> set[str]:
        pointers = {file.lfs_object: file.path for file in files if file.lfs_object}
        stores = mirror.lfs_stores[0], source.lfs_store
        return {path for oid, path in pointers.items() if not lfs.copy_object(oid, *stores)}

    lacking = await asyncio.to_thread(send)
    return f"the LFS object of {some_of(lacking)} is missing" if lacking else None
