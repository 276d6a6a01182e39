"""An integration branch: work starts from it, and lands on it one commit at a time.

Merges are worked out in the object store and the branch is checked out nowhere, so a conflict or a failed check
leaves nothing to undo.
"""

import asyncio
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from evex.core.errors import EvexError
from evex.core.worktrees import Evidence, Worktree, printable
from evex.settings import CurrentSettings
from evex.system.files import write_durably
from evex.system.git import complaint, fields, require_git
from evex.worktrees import checkouts, contents
from evex.worktrees.commits import commit_as_user, diff_between, files_with_markers, merge_heads, tree_with
from evex.worktrees.contents import Origin
from evex.worktrees.layout import admin_dir, lock, mirror_git
from evex.worktrees.plans import CheckoutRequest, plan_from_source
from evex.worktrees.service import Worktrees
from evex.worktrees.sources import open_source, source_of
from evex.worktrees.state import intact_git, read_state


class Merge(NamedTuple):
    commit: str | None  # what the branch may move to; None after a conflict or a failed check
    conflicts: Sequence[str] = ()
    checked: Evidence | None = None


class Integration:
    """`line` names the branch and where it began. Its `path` is where merged trees are checked."""

    def __init__(self, settings: CurrentSettings, worktrees: Worktrees, line: Worktree) -> None:
        self.line = line
        self._settings = settings
        self._worktrees = worktrees
        self._mirror = mirror_git(line)

    @staticmethod
    async def start(settings: CurrentSettings, name: str, cwd: Path, branch: str) -> Worktree:
        """Begin the branch at the HEAD of the user's repository. Returns the line."""
        await require_git((2, 38), "Merging")
        path = settings().workspace_root / "delivery" / name
        request = CheckoutRequest(
            path=path, repository=str(cwd), branch=None, head_sha=None, read_only=False, new_branch=branch
        )
        source = await open_source(str(cwd), settings().allowed_roots)
        if source.folder and (await source.git.run("cat-file", "-e", f"HEAD:{source.folder}")).returncode:
            source = replace(source, folder="")  # it is not committed, so the work starts at the top
        line = await plan_from_source(request, source)
        await checkouts.ensure_branch(line)
        return line

    async def reading_checkout(self, name: str, tip: str) -> Worktree:
        return await self._prepare(name, self.line.branch, tip, read_only=True)

    async def writing_checkout(self, name: str, branch: str, tip: str, message: str) -> tuple[Worktree, list[str]]:
        """A worktree that holds its earlier work, if any, merged with `tip`, and the files marked as in conflict."""
        found = await asyncio.to_thread(checkouts.recorded, self.line.path.with_name(name))
        if found:
            worktree = found
        else:
            earlier_tip = await self._mirror.tip(branch)
            worktree = await self._prepare(name, branch, earlier_tip or tip, read_only=False)
        conflicts = []
        if found or worktree.base_sha != tip:
            conflicts = await self._catch_up(worktree, tip, message)
        return worktree.model_copy(update={"base_sha": tip}), conflicts

    async def unresolved(self, worktree: Worktree, tip: str) -> list[str]:
        """The files that still hold the conflict markers of `writing_checkout`, even if the agent committed them."""
        state = await read_state(await intact_git(worktree))
        marked = await asyncio.to_thread(files_with_markers, worktree, state)
        if state.head and not await asyncio.to_thread(merge_heads, worktree):
            marker = "-G^(<{7}|>{7}) [0-9a-f]{40}"
            marked += fields(await self._mirror("diff-tree", "-r", "-z", "--name-only", marker, tip, state.head))
        return list(map(printable, marked))

    async def diff(self, base: str, commit: str, max_chars: int, readers: Worktree) -> str:
        return await diff_between(self._mirror, base, commit, max_chars, readers)

    async def try_merge(self, commit: str, message: str, checks: Sequence[str]) -> Merge:
        """Merge `commit` into the branch's tip and run the checks on the result. The branch does not move."""
        tip = await self._mirror("rev-parse", "--verify", f"refs/heads/{self.line.branch}")
        if await self._mirror.is_ancestor(commit, tip):  # it landed just before a crash
            return Merge(tip)
        tree, conflicts = await self._merged_tree(tip, commit)
        if conflicts is not None:
            return Merge(None, conflicts=conflicts or ["(a renamed folder)"])
        merged = await commit_as_user(self._mirror, tree, [tip, commit], message)
        checked = await self._check(tip, merged, checks) if checks else None
        passed = not checked or all(result.passed for result in checked.checks)
        return Merge(merged if passed else None, checked=checked)

    async def advance(self, to: str) -> str | None:
        """Move the branch and copy it to the user's repository. Returns why it could not be copied, if so."""
        await self._mirror.update_refs(f"refs/heads/{self.line.branch}", to)
        return await self._worktrees.publish(self.line)

    async def _prepare(self, name: str, branch: str, head: str, *, read_only: bool) -> Worktree:
        """The commit is in the mirror already, and the name is the board's own."""
        facts = {"path": self.line.path.with_name(name), "branch": branch, "base_sha": head, "detached": read_only}
        worktree = self.line.model_copy(update=facts)
        async with lock(worktree.path):
            if not await asyncio.to_thread(os.path.lexists, worktree.path):
                return await self._worktrees.create(worktree, await source_of(worktree, self._settings().allowed_roots))
            await checkouts.verify(worktree)
            return await asyncio.to_thread(checkouts.recorded, worktree.path) or worktree

    async def _catch_up(self, worktree: Worktree, tip: str, message: str) -> list[str]:
        await self._worktrees.commit(worktree, message)
        async with lock(worktree.path):
            checkout, admin = await intact_git(worktree), admin_dir(worktree)
            state = await read_state(checkout)
            if not (state.head and state.is_on_branch_of(worktree)):
                raise EvexError(
                    "WORKTREE_DAMAGED", f"{worktree.path} left {worktree.branch}. Switch it back and retry."
                )
            merging = await asyncio.to_thread(merge_heads, worktree)
            if tip in merging or await checkout.is_ancestor(tip, state.head):
                return await self.unresolved(worktree, tip)
            await asyncio.to_thread((admin / "index.lock").unlink, missing_ok=True)  # no agent is at work here now
            await checkout("update-index", "-q", "--ignore-submodules", "--refresh")
            ours = state.head
            if merging:  # markers remain, so the files are merged again from a commit that no branch will have
                files, _ = await tree_with(checkout, list(state.changes), state.head, by_agent=False)
                ours = await self._mirror.commit_tree(files, [state.head, *merging], "Unresolved")
            tree, conflicts = await self._merged_tree(ours, tip)
            source = await source_of(worktree, self._settings().allowed_roots)
            await contents.switch(checkout, ours, tree, Origin(self._mirror, source))
            # Last: a merge commit made without the files would undo everything that it claims to bring in.
            await asyncio.to_thread(write_durably, admin / "MERGE_HEAD", f"{tip}\n".encode())
        return sorted({*await self.unresolved(worktree, tip), *(conflicts or [])})

    async def _merged_tree(self, ours: str, theirs: str) -> tuple[str, list[str] | None]:
        """The tree and, if the merge is not clean, the paths in conflict."""
        done = await self._mirror.run("merge-tree", "--write-tree", "--name-only", "--no-messages", "-z", ours, theirs)
        if done.returncode not in (0, 1) or not done.stdout:
            raise EvexError("GIT_FAILED", f"git could not merge: {complaint(done)}. Put that right and try again.")
        tree, *conflicts = fields(done.stdout.decode(errors="backslashreplace"))
        return tree, conflicts if done.returncode else None

    async def _check(self, tip: str, merged: str, names: Sequence[str]) -> Evidence:
        try:
            checked = await self._worktrees.check(self.line.model_copy(update={"base_sha": tip}), merged, names)
        finally:
            await asyncio.to_thread(checkouts.remove, self.line)
        found = Evidence(base_sha=tip, head_sha=merged, checks=checked.results, failed_setup=checked.failed_setup)
        return found.bounded()
