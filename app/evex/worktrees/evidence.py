"""What happened in a worktree, read from git and not from the agent."""

import asyncio
import hashlib
import json
import os
from collections.abc import Sequence

from evex.core.errors import EvexError
from evex.core.self_running import is_agent_config, runs_by_itself
from evex.core.worktrees import Commit, Evidence, Worktree, outside, printable, some_of
from evex.system.git import Git, fields
from evex.worktrees.commits import unfinished
from evex.worktrees.filters import filtered_files
from evex.worktrees.layout import admin_dir, damage, mirror_git, worktree_git
from evex.worktrees.left_out import LeftOut, left_out, stray_links
from evex.worktrees.state import CheckoutState, copied_files, intact_git, is_under, made_by_setup, read_state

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
    not_in_commit: list[LeftOut] = []
    if why := await asyncio.to_thread(damage, worktree):
        # What was committed is still in the mirror.
        tip = None if worktree.detached else await mirror.tip(worktree.branch)
        state, violations = CheckoutState(head=tip, branch=None, changes={}), [f"damaged worktree: {why}"]
    else:
        git = worktree_git(worktree)
        state = await read_state(git, ignored=True)
        not_in_commit, violations = await asyncio.gather(
            left_out(git, state, base), _faults_of_checkout(worktree, state)
        )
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
        violations += await _faults_of_commits(worktree, state.head, committed, intact=not why)
    changed = sorted({*committed, *state.changes})
    if read_only and (changed or total):
        violations.append(f"change by a read-only role: {len(changed)} changed files, {total} commits")
    elif allowed_paths:
        stray = await asyncio.to_thread(outside, changed, allowed_paths)
        violations += [f"outside allowed_paths: {path}" for path in stray]
    running = [path for path in committed if runs_by_itself(path) or is_agent_config(path)]
    evidence = Evidence(
        base_sha=base,
        head_sha=state.head,
        commits=tuple(commits),
        changed_files=tuple(map(printable, changed)),
        dirty=not all(entry.is_ignored for entry in not_in_commit),
        left_out=tuple(printable(f"{entry.reason}: {entry.path}") for entry in not_in_commit),
        runs_by_itself=tuple(map(printable, running)),
        warnings=worktree.warnings,
        violations=tuple(map(printable, violations)),
    )
    return evidence, total


async def _faults_of_checkout(worktree: Worktree, state: CheckoutState) -> list[str]:
    faults = [f"hidden from git status: {path}" for path in await hidden_files(worktree_git(worktree))]
    if half_done := await unfinished(worktree, state):
        faults.append(half_done)
    elif not (state.is_on_branch_of(worktree) and state.head):
        expected = "a detached head" if worktree.detached else worktree.branch
        found = f"on {state.branch}" if state.branch else "detached"
        faults.append(f"moved branch: expected {expected}, but it is {found if state.head else 'deleted'}")
    return faults


async def _faults_of_commits(worktree: Worktree, head: str, committed: Sequence[str], *, intact: bool) -> list[str]:
    """What EVEX would have held back, and an agent has committed itself."""

    def of_provided_files() -> list[str]:
        copied, made = copied_files(admin_dir(worktree)), made_by_setup(admin_dir(worktree))
        installed = {path for path in committed if path not in made and is_under(path, made)}
        faults = [f"committed a copied file: {path}" for path in committed if path in copied]
        return faults + ([f"committed what the set-up made: {some_of(installed)}"] if installed else [])

    faults = await asyncio.to_thread(of_provided_files)
    # Its own upstream does not count as known: a raw file that the agent has pushed is the worst case.
    upstream = (f"--exclude=*/{worktree.branch}", "--remotes")
    filtered = await filtered_files(mirror_git(worktree), head, [worktree.base_sha], upstream=upstream)
    faults += sorted({f"committed without its filter: {file.path}" for file in filtered if file.is_raw})
    links = await stray_links(worktree_git(worktree), committed) if intact else {}
    return faults + [f"committed {why}: {path}" for path, why in links.items()]


async def hidden_files(git: Git) -> list[str]:
    """Files marked assume-unchanged or skip-worktree, whose changes `git status` does not report."""
    top = git.work_tree
    assert top
    entries = fields(await git("ls-files", "-v", "-z"))

    def is_hidden(entry: str) -> bool:
        # One that is absent hides no work: it is what a sparse clone leaves out.
        return entry[0].islower() or (entry[0] == "S" and os.path.lexists(top / entry[2:]))

    return await asyncio.to_thread(lambda: [entry[2:] for entry in entries if is_hidden(entry)])
