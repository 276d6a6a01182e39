"""An integration branch: work starts from it, and lands on it one commit at a time.

Merges are worked out in the object store and the branch is checked out nowhere, so a conflict or a failed check
leaves nothing to undo.
"""

import asyncio
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from evex.core.errors import EvexError
from evex.core.worktrees import CheckResult, Worktree, printable
from evex.settings import CurrentSettings
from evex.system.files import write_durably
from evex.system.git import complaint, fields, git
from evex.worktrees import Worktrees, checkouts
from evex.worktrees.commits import diff_between
from evex.worktrees.layout import admin_dir, lock, mirror_git
from evex.worktrees.plans import Request, plan_from_source
from evex.worktrees.sources import open_source
from evex.worktrees.state import intact_git, read_state


class Merge(NamedTuple):
    commit: str | None  # what the branch may move to; None after a conflict or a failed check
    conflicts: Sequence[str] = ()
    checks: Sequence[CheckResult] = ()


class Integration:
    """`line` names the branch and where it began. Its `path` is where merged trees are checked."""

    def __init__(self, settings: CurrentSettings, line: Worktree) -> None:
        self.line = line
        self._settings = settings
        self._worktrees = Worktrees(settings)
        self._mirror = mirror_git(line)

    @classmethod
    async def start(cls, settings: CurrentSettings, name: str, repository: str, branch: str) -> "Integration":
        """Begin the branch at the HEAD of the user's repository."""
        if tuple(map(int, re.findall(r"\d+", await git("version"))[:2])) < (2, 38):
            raise EvexError("GIT_TOO_OLD", "Merging needs git 2.38 or newer. Upgrade git, or keep the items read-only.")
        path = settings().workspace_root / "delivery" / name
        request = Request(
            path=path, repository=repository, branch=None, head_sha=None, read_only=False, new_branch=branch
        )
        line = await plan_from_source(request, await open_source(repository, settings().allowed_roots))
        await checkouts.ensure_branch(line)
        return cls(settings, line)

    async def reading_checkout(self, name: str, tip: str) -> Worktree:
        return await self._prepare(name, self.line.branch, tip, read_only=True)

    async def writing_checkout(self, name: str, branch: str, tip: str, message: str) -> tuple[Worktree, list[str]]:
        """A worktree that holds its earlier work, if any, merged with `tip`, and the files marked as in conflict."""
        found = await asyncio.to_thread(checkouts.recorded, self.line.path.with_name(name))
        worktree = found or await self._prepare(name, branch, await self._mirror.tip(branch) or tip, read_only=False)
        conflicts = await self._catch_up(worktree, tip, message) if found or worktree.base_sha != tip else []
        return worktree.model_copy(update={"base_sha": tip}), conflicts

    async def unresolved(self, base: str, commit: str) -> list[str]:
        """The files that still hold the conflict markers of `writing_checkout`."""
        marker = "-G^(<{7}|>{7}) [0-9a-f]{40}"
        names = await self._mirror("diff-tree", "-r", "-z", "--name-only", marker, base, commit)
        return [printable(name) for name in fields(names)]

    async def diff(self, base: str, commit: str, max_chars: int) -> str:
        return await diff_between(self._mirror, base, commit, max_chars)

    async def try_merge(self, commit: str, message: str, checks: Sequence[str]) -> Merge:
        """Merge `commit` into the branch's tip and run the checks on the result. The branch does not move."""
        tip = await self._mirror("rev-parse", "--verify", f"refs/heads/{self.line.branch}")
        if await self._mirror.is_ancestor(commit, tip):  # it landed just before a crash
            return Merge(tip)
        tree, conflicts = await self._merged_tree(tip, commit)
        if conflicts is not None:
            return Merge(None, conflicts=conflicts or ["(a renamed folder)"])
        merged = await self._mirror.commit_tree(tree, [tip, commit], message)
        results = await self._check(merged, checks) if checks else ()
        return Merge(merged if all(result.passed for result in results) else None, checks=results)

    async def advance(self, to: str) -> str | None:
        """Move the branch and copy it to the user's repository. Returns why it could not be copied, if so."""
        await self._mirror("update-ref", "--no-deref", f"refs/heads/{self.line.branch}", to)
        return await self._worktrees.publish(self.line)

    async def _prepare(self, name: str, branch: str, head: str, *, read_only: bool) -> Worktree:
        """The commit is in the mirror already, and the name is the board's own."""
        facts = {"path": self.line.path.with_name(name), "branch": branch, "base_sha": head, "detached": read_only}
        worktree, settings = self.line.model_copy(update=facts), self._settings()
        async with lock(worktree.path):
            if await asyncio.to_thread(os.path.lexists, worktree.path):
                await checkouts.verify(worktree)
            else:
                source = await open_source(worktree.repository, settings.allowed_roots)
                await checkouts.create(worktree, source, settings.workspace.copy_files)
        return worktree

    async def _catch_up(self, worktree: Worktree, tip: str, message: str) -> list[str]:
        await self._worktrees.commit(worktree, message)
        async with lock(worktree.path):
            checkout, admin = await intact_git(worktree), admin_dir(worktree)
            state = await read_state(checkout)
            if not (state.head and state.is_on_branch_of(worktree)):
                raise EvexError(
                    "WORKTREE_DAMAGED", f"{worktree.path} left {worktree.branch}. Switch it back and retry."
                )
            marked = await self.unresolved(tip, state.head)
            if await checkout.is_ancestor(tip, state.head):
                return marked
            tree, conflicts = await self._merged_tree(state.head, tip)
            await asyncio.to_thread((admin / "index.lock").unlink, missing_ok=True)  # no agent is at work here now
            await checkout("update-index", "-q", "--ignore-submodules", "--refresh")
            await checkout("read-tree", "-m", "-u", state.head, tree)
            # Last: a merge commit made without the files would undo everything that it claims to bring in.
            await asyncio.to_thread(write_durably, admin / "MERGE_HEAD", f"{tip}\n".encode())
        return sorted({*marked, *(conflicts or [])})

    async def _merged_tree(self, ours: str, theirs: str) -> tuple[str, list[str] | None]:
        """The tree and, if the merge is not clean, the paths in conflict."""
        done = await self._mirror.run("merge-tree", "--write-tree", "--name-only", "--no-messages", "-z", ours, theirs)
        if done.returncode not in (0, 1) or not done.stdout:
            raise EvexError("GIT_FAILED", f"git could not merge: {complaint(done)}. Put that right and try again.")
        tree, *conflicts = fields(done.stdout.decode(errors="backslashreplace"))
        return tree, conflicts if done.returncode else None

    async def _check(self, commit: str, names: Sequence[str]) -> Sequence[CheckResult]:
        await asyncio.to_thread(checkouts.remove, self.line)  # what a crash left
        try:
            worktree = await self.reading_checkout(self.line.path.name, commit)
            return (await self._worktrees.evidence(worktree, read_only=True, allowed_paths=(), checks=names)).checks
        finally:
            await asyncio.to_thread(checkouts.remove, self.line)
