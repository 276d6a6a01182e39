"""What happened in a worktree, read from git and not from the agent."""

import asyncio
import hashlib
import json
from collections.abc import Sequence

from evex.core.errors import EvexError
from evex.core.worktrees import Commit, Evidence, Worktree, outside, printable
from evex.system.git import Git, fields
from evex.worktrees.layout import admin_dir, damage, mirror_git, worktree_git
from evex.worktrees.state import State, copied_files, intact_git, read_state

_MAX_COMMITS = 50


async def fingerprint(worktree: Worktree) -> str:
    try:
        state = await read_state(await intact_git(worktree))
    except (EvexError, OSError):
        return "damaged"
    return hashlib.sha256(json.dumps([state.head, state.branch, state.changes]).encode()).hexdigest()[:24]


async def gather(worktree: Worktree, *, read_only: bool, allowed_paths: Sequence[str]) -> tuple[Evidence, int]:
    """The evidence, uncut and without checks, and the number of commits."""
    try:
        return await _gather(worktree, read_only, allowed_paths)
    except (EvexError, OSError) as error:
        why = error.message if isinstance(error, EvexError) else error.strerror
        return Evidence(base_sha=worktree.base_sha, head_sha=None, violations=(f"unreadable worktree: {why}",)), 0


async def _gather(worktree: Worktree, read_only: bool, allowed_paths: Sequence[str]) -> tuple[Evidence, int]:
    mirror, base = mirror_git(worktree), worktree.base_sha
    if why := await asyncio.to_thread(damage, worktree):
        # What was committed is still in the mirror.
        tip = None if worktree.detached else await mirror.tip(worktree.branch)
        state, violations = State(head=tip, branch=None, changes={}), [f"damaged worktree: {why}"]
    else:
        git = worktree_git(worktree)
        state = await read_state(git)
        violations = [f"hidden from git status: {path}" for path in await hidden_files(git)]
        if not (state.is_on_branch_of(worktree) and state.head):
            expected = "a detached head" if worktree.detached else worktree.branch
            found = f"on {state.branch}" if state.branch else "detached"
            violations.append(f"moved branch: expected {expected}, but it is {found if state.head else 'deleted'}")
    commits: list[Commit] = []
    total, committed = 0, []
    if state.head and state.head != base:
        counts, log, names = await asyncio.gather(
            mirror("rev-list", "--count", "--left-right", f"{base}...{state.head}"),
            mirror("log", "-z", f"-{_MAX_COMMITS}", "--format=%H %s", f"{base}..{state.head}"),
            mirror("diff-tree", "-r", "-z", "--name-only", "--no-renames", base, state.head),
        )
        (lost, total), committed = map(int, counts.split()), fields(names)
        lines = (line.partition(" ") for line in fields(log))
        commits = [Commit(sha=sha, subject=printable(subject[:120])) for sha, _, subject in lines]
        if lost:
            violations.append("moved branch: its head no longer descends from base_sha")
        if secret := (await asyncio.to_thread(copied_files, admin_dir(worktree))).intersection(committed):
            violations += [f"committed a copied file: {path}" for path in sorted(secret)]
    changed = sorted({*committed, *state.changes})
    if read_only and (changed or total):
        violations.append(f"change by a read-only role: {len(changed)} changed files, {total} commits")
    elif allowed_paths:
        stray = await asyncio.to_thread(outside, changed, allowed_paths)
        violations += [f"outside allowed_paths: {path}" for path in stray]
    evidence = Evidence(
        base_sha=base,
        head_sha=state.head,
        commits=tuple(commits),
        changed_files=tuple(map(printable, changed)),
        dirty=bool(state.changes),
        violations=tuple(map(printable, violations)),
    )
    return evidence, total


async def hidden_files(git: Git) -> list[str]:
    """Files marked assume-unchanged or skip-worktree, whose changes `git status` does not report."""
    return [entry[2:] for entry in fields(await git("ls-files", "-v", "-z")) if entry[0] == "S" or entry[0].islower()]
