"""Removes the worktrees that hold nothing of value. Their branches stay in the mirror."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from evex.core.errors import EvexError
from evex.core.worktrees import Worktree, some_of
from evex.settings import Settings
from evex.worktrees import checkouts, environments
from evex.worktrees.commits import DEFAULT_BRANCHES, unfinished, with_user_history
from evex.worktrees.evidence import hidden_files
from evex.worktrees.layout import RECORD, admin_dir, lock, remove_checkout
from evex.worktrees.left_out import left_out
from evex.worktrees.state import intact_git, read_state

# A worktree is made just before its Child is recorded, so for a moment nothing claims it.
_SETTLING_SEC = 60


@dataclass(frozen=True, kw_only=True)
class Inspected:
    path: Path
    branch: str | None
    size_bytes: int
    kept_because: str | None  # None if it can go
    removed: bool


async def clean(
    settings: Settings, still_needed: Callable[[Sequence[Path]], Awaitable[Collection[Path]]], *, apply: bool
) -> list[Inspected]:
    delivery = settings.workspace_root / "delivery"
    paths = await asyncio.to_thread(lambda: sorted(delivery.glob("*")))
    # Asked second, so that it covers every worktree listed.
    in_use = await still_needed(list(map(_owner, paths))) if paths else ()
    findings = [await _visit(settings, path, in_use, apply) for path in paths]
    if apply:
        await asyncio.to_thread(lambda: list(map(environments.prune, delivery.parent.glob("environments/projects/*"))))
    return findings


def _owner(path: Path) -> Path:
    return path.with_name(path.name.removeprefix("scratch-"))


async def _visit(settings: Settings, path: Path, in_use: Collection[Path], apply: bool) -> Inspected:
    size = await asyncio.to_thread(_size, path)
    owner = _owner(path)
    worktree = await asyncio.to_thread(checkouts.recorded, path)
    why = "still in use" if owner in in_use else None
    if not why:
        async with lock(owner), lock(owner, "-checks"):
            try:
                if owner == path:
                    why = await _why_keep(settings, worktree) if worktree else "not made by EVEX, or damaged"
                if apply and not why:
                    await (
                        asyncio.to_thread(checkouts.remove, worktree)
                        if worktree
                        else asyncio.to_thread(remove_checkout, path)
                    )
            except (EvexError, OSError) as error:
                why = str(error)
    branch = worktree.branch if worktree and not worktree.detached else None
    return Inspected(path=path, branch=branch, size_bytes=size, kept_because=why, removed=apply and not why)


async def _why_keep(settings: Settings, worktree: Worktree) -> str | None:
    git = await intact_git(worktree)
    state = await read_state(git, ignored=True)
    if state.changes or await hidden_files(git):
        return "uncommitted changes"
    if half_done := await unfinished(worktree, state):
        return half_done
    if only_here := await left_out(git, state, worktree.base_sha):
        return f"no commit has {some_of(entry.path for entry in only_here)}"
    kept, made_at = await asyncio.to_thread(_admin_facts, worktree)
    if "locked" in kept:
        return "locked with `git worktree lock`"
    tip = None if worktree.detached else await git.tip(worktree.branch)
    heads = {sha for sha in (state.head, tip) if sha and sha != worktree.base_sha}
    if not heads and time.time() - made_at < _SETTLING_SEC:
        return "made in the last minute"
    for head in heads:
        if not await _is_merged_or_pushed(settings, worktree, head):
            return "commits that are neither merged nor pushed"
    return None


async def _is_merged_or_pushed(settings: Settings, worktree: Worktree, head: str) -> bool:
    history, home = await with_user_history(worktree, settings.allowed_roots)
    # In the user's repository any branch counts but the copy of this one.
    branches = [f"--exclude={worktree.branch}", "--branches"] if worktree.from_path else []
    holders = (await home("rev-parse", *branches, "--remotes")).split()
    if not await history("rev-list", "-1", "--stdin", stdin="\n".join([head, *(f"^{sha}" for sha in holders), ""])):
        return True
    # Squashed or rebased: merging it again would change nothing.
    for default in {*await home.commits(*DEFAULT_BRANCHES)} & {*holders}:
        merged = await history.run("merge-tree", "--write-tree", str(default), head)
        if merged.stdout.decode(errors="replace").strip() == await history("rev-parse", f"{default}^{{tree}}"):
            return True
    return False


def _admin_facts(worktree: Worktree) -> tuple[list[str], float]:
    admin = admin_dir(worktree)
    checkouts.mark_finished(worktree)
    return os.listdir(admin), (admin / RECORD).stat().st_mtime


def _size(path: Path) -> int:
    total = 0
    for parent, _, names in os.walk(path):
        for name in names:
            with suppress(OSError):
                total += os.lstat(os.path.join(parent, name)).st_size
    return total
