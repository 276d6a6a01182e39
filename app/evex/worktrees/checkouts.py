"""Makes worktrees, and verifies them.

`git worktree add` would read the mirror's config, races with itself and cannot resume, so the few files that link a
worktree to its mirror are written here, as gitrepository-layout describes them. The files are checked out in a scratch
folder that is renamed at the end: a worktree either exists whole or holds nothing that a retry could destroy.
"""

import asyncio
import os
from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from evex.core.errors import EvexError
from evex.core.model import read_stored
from evex.core.worktrees import Worktree, printable
from evex.system.files import real, remove_tree, write_durably
from evex.system.git import Git, lines, pointer, read_control_file
from evex.worktrees import contents, layout
from evex.worktrees.contents import Origin
from evex.worktrees.copies import copy_missing, files_in, users_files
from evex.worktrees.layout import COPIED, RECORD, admin_dir, lock, mirror_git, scratch_dir, support_dir, worktree_git
from evex.worktrees.plans import branch_elsewhere
from evex.worktrees.sources import Source
from evex.worktrees.state import CheckoutState, intact_git, read_state

_UNFINISHED = "EVEX is still making this worktree"


def recorded(path: Path) -> Worktree | None:
    """The worktree that EVEX made at this path, if it is one."""
    admin = pointer(path / ".git", "gitdir: ")
    try:
        worktree = read_stored(Worktree, (admin and read_control_file(admin / RECORD)) or "")
    except ValidationError:
        return None
    ours = worktree.path == path and worktree.mirror.parent == path.parents[1] / "mirrors"
    return worktree if ours and real(admin_dir(worktree)) == admin else None


async def create(worktree: Worktree, source: Source | None, copy_files: Sequence[str]) -> Worktree:
    """Returns the worktree with its warnings."""
    mirror, scratch = mirror_git(worktree), scratch_dir(worktree)
    git = worktree_git(worktree, scratch)
    await asyncio.to_thread(_discard_unfinished, worktree)
    made_branch = False
    try:
        async with lock(worktree.mirror):
            await _require_free(worktree)
            await asyncio.to_thread(_register, worktree)
            if git.uses_reftable:
                await _point_head(worktree, git)
            if not worktree.detached:
                made_branch = await ensure_branch(worktree)
        if warnings := (await contents.check_out(git, worktree.base_sha, Origin(mirror, source))).warnings:
            worktree = worktree.model_copy(update={"warnings": (*worktree.warnings, *warnings)})
            await asyncio.to_thread(write_durably, admin_dir(worktree) / RECORD, _record(worktree).encode())
        if copied := await users_files(worktree.path, source, mirror, copy_files):
            await _add_copies(worktree, copied, scratch)
        _require_untouched(worktree, await read_state(git))
        await asyncio.to_thread(scratch.rename, worktree.path)
    except (EvexError, OSError):
        if made_branch:
            await mirror.run("update-ref", "--no-deref", "-d", f"refs/heads/{worktree.branch}", worktree.base_sha)
        await asyncio.to_thread(_discard_unfinished, worktree)
        raise
    await asyncio.to_thread(mark_finished, worktree)
    return worktree


async def _add_copies(worktree: Worktree, copied: Path, top: Path) -> None:
    # One that this commit tracks is the commit's.
    names = await asyncio.to_thread(lambda: [name for name in files_in(copied) if not os.path.lexists(top / name)])
    await copy_missing(copied, await asyncio.to_thread(os.listdir, copied), top)
    await asyncio.to_thread(write_durably, admin_dir(worktree) / COPIED, os.fsencode(lines(names, "\0")))


async def verify(worktree: Worktree) -> None:
    """Refuse a worktree that is no longer as it was made."""
    _require_untouched(worktree, await read_state(await intact_git(worktree)))
    await asyncio.to_thread(mark_finished, worktree)


def mark_finished(worktree: Worktree) -> None:
    if read_control_file(marker := admin_dir(worktree) / "locked") == _UNFINISHED:
        marker.unlink()


def remove(worktree: Worktree) -> None:
    """Delete the files and what git knows of them. The caller has made sure that they hold no work."""
    scratch, admin = scratch_dir(worktree), admin_dir(worktree)
    # Each is moved before it is deleted, so that a crash leaves no half of one in its place.
    for folder, trash in ((worktree.path, scratch), (admin, worktree.mirror / f"evex-trash-{admin.name}")):
        remove_tree(trash)
        if folder.exists():
            remove_tree(folder.rename(trash))
    remove_tree(support_dir(worktree.path))


async def restore(worktree: Worktree) -> None:
    # The agent is idle now, so git may save the index that it refreshes, which speeds up every later status.
    git = (await intact_git(worktree)).with_env(GIT_OPTIONAL_LOCKS="1")
    state = await read_state(git)
    if not state.changes and (state.head != worktree.base_sha or not state.is_on_branch_of(worktree)):
        tip = None if worktree.detached else await git.tip(worktree.branch)
        left_behind = {sha for sha in (state.head, tip) if sha and sha != worktree.base_sha}
        others = ("--not", worktree.base_sha, *([f"--exclude=refs/heads/{worktree.branch}"] if tip else []))
        if left_behind and await git("rev-list", "-1", *left_behind, *others, "--glob=refs/*"):
            raise _touched(worktree, "it has new commits")
        if state.head != worktree.base_sha:
            await git("read-tree", "-m", "-u", *filter(None, [state.head]), worktree.base_sha)
        if not worktree.detached and tip != worktree.base_sha:
            await git.move_branch(worktree.branch, to=worktree.base_sha, expected=tip)
        await _point_head(worktree, git)
        state = await read_state(git)
    _require_untouched(worktree, state)


def _require_untouched(worktree: Worktree, state: CheckoutState) -> None:
    if state.changes:
        raise _touched(worktree, f"it has uncommitted changes ({printable(', '.join(list(state.changes)[:5]))})")
    if not state.is_on_branch_of(worktree):
        raise _touched(worktree, f"it is on {printable(state.branch or 'no branch')}")
    if state.head != worktree.base_sha:
        raise _touched(worktree, f"it is at {state.head}")


def _touched(worktree: Worktree, why: str) -> EvexError:
    return EvexError(
        "CHECKOUT_MISMATCH",
        f"{worktree.path} is not a clean checkout of {worktree.branch} at {worktree.base_sha}: {why}. "
        "EVEX never resets a worktree, so start again under a new key.",
    )


async def _point_head(worktree: Worktree, git: Git) -> None:
    if not git.uses_reftable:
        await asyncio.to_thread(write_durably, admin_dir(worktree) / "HEAD", _head(worktree).encode())
    elif worktree.detached:
        await git.update_refs("HEAD", worktree.base_sha)
    else:
        await git("symbolic-ref", "HEAD", f"refs/heads/{worktree.branch}")


def _record(worktree: Worktree) -> str:
    return worktree.model_dump_json(exclude_defaults=True)


def _head(worktree: Worktree) -> str:
    return f"{worktree.base_sha}\n" if worktree.detached else f"ref: refs/heads/{worktree.branch}\n"


async def ensure_branch(worktree: Worktree) -> bool:
    """Whether the branch had to be made."""
    mirror = mirror_git(worktree)
    try:
        await mirror.move_branch(worktree.branch, to=worktree.base_sha, expected=None)
    except EvexError:
        if (tip := await mirror.tip(worktree.branch)) is None:
            raise
        if tip != worktree.base_sha:
            raise branch_elsewhere(worktree.branch, tip, worktree.base_sha) from None
        return False
    return True


async def _require_free(worktree: Worktree) -> None:
    in_use = {} if worktree.detached else await layout.checked_out(mirror_git(worktree), bare=True)
    if holder := in_use.get(worktree.branch):
        raise EvexError(
            "BRANCH_IN_USE",
            f"{worktree.branch} is checked out at {holder}, and two writers cannot share a branch. "
            "Name a new branch at the same head_sha, or resume the Child that has this one.",
        )


def _register(worktree: Worktree) -> None:
    admin, scratch = admin_dir(worktree), scratch_dir(worktree)
    draft = worktree.mirror / "evex-draft"  # one at a time, under the mirror's lock
    remove_tree(draft)
    for folder in (draft, scratch, admin.parent):
        folder.mkdir(parents=True, exist_ok=True)
    files = {
        draft / "locked": _UNFINISHED,  # also keeps `git worktree prune` away
        draft / "commondir": "../..\n",
        draft / "gitdir": f"{worktree.path / '.git'}\n",
        draft / "HEAD": _head(worktree),
        draft / RECORD: _record(worktree),
        scratch / ".git": f"gitdir: {admin}\n",
    }
    if mirror_git(worktree).uses_reftable:
        (draft / "reftable").mkdir()
        files[draft / "HEAD"] = "ref: refs/heads/.invalid\n"
    for file, text in files.items():
        file.write_bytes(os.fsencode(text))
    draft.rename(admin)


def _discard_unfinished(worktree: Worktree) -> None:
    admin = admin_dir(worktree)
    if admin.exists() and read_control_file(admin / "locked") != _UNFINISHED:
        raise EvexError(
            "WORKTREE_DAMAGED",
            f"{worktree.path} was deleted, and what git knows of it may hold work. Start again under a new key.",
        )
    remove(worktree)
