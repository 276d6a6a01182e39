"""What a worktree holds right now."""

import asyncio
import hashlib
import os
import stat
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from evex.core.errors import EvexError
from evex.core.worktrees import Worktree
from evex.system.files import is_placeholder
from evex.system.git import Git, fields, read_control_file
from evex.worktrees.layout import COPIED, damage, worktree_git

_MAX_HASHED_BYTES = 8 * 2**20


@dataclass(frozen=True, kw_only=True)
class State:
    head: str | None  # None on a branch that has no commit
    branch: str | None  # None when detached
    changes: Mapping[str, str]  # each uncommitted path, with a digest of what is there

    def is_on_branch_of(self, worktree: Worktree) -> bool:
        return self.branch == (None if worktree.detached else worktree.branch)


async def intact_git(worktree: Worktree) -> Git:
    if why := await asyncio.to_thread(damage, worktree):
        raise EvexError("WORKTREE_DAMAGED", f"Cannot use {worktree.path}: {why}. Start again under a new key.")
    return worktree_git(worktree)


async def read_state(git: Git) -> State:
    options = ("--porcelain=v2", "-z", "--branch", "--no-renames", "--untracked-files=all", "--ignore-submodules=dirty")
    return await asyncio.to_thread(_parse, git, await git("status", *options))


def copied_files(admin: Path) -> set[str]:
    return set(fields(read_control_file(admin / COPIED, max_bytes=2**28) or ""))


def _parse(git: Git, status: str) -> State:
    assert git.work_tree
    assert git.git_dir
    copied = copied_files(git.git_dir)
    headers, changes = {}, {}
    for entry in fields(status):
        kind, _, rest = entry.partition(" ")
        if kind == "#":
            key, _, value = rest.partition(" ")
            headers[key] = value
        elif kind == "?":
            if not (rest in copied or is_placeholder(git.work_tree / rest)):
                changes[rest] = _digest(git.work_tree / rest, git.object_format)
        else:
            *facts, path = rest.split(" ", 7 if kind == "1" else 9)
            digest = _digest(git.work_tree / path, git.object_format)
            # Git calls an untouched file modified if it was committed with line ends that .gitattributes forbids.
            if not (facts[0] == ".M" and facts[2] == facts[4] and facts[5] == digest):
                changes[path] = f"{facts[4]} {digest}"
    head, branch = headers["branch.oid"], headers.get("branch.head")
    return State(
        head=None if head == "(initial)" else head, branch=None if branch == "(detached)" else branch, changes=changes
    )


def _digest(path: Path, algorithm: str) -> str:
    """The id that the file's bytes would have as a blob. For anything large or special, its size and time."""
    try:
        facts = path.lstat()
        if not stat.S_ISREG(facts.st_mode) or facts.st_size > _MAX_HASHED_BYTES:
            return f"{facts.st_size} {facts.st_mtime_ns}"
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            content = file.read(facts.st_size) or b""
    except OSError:
        return "missing"
    return hashlib.new(algorithm, b"blob %d\0%b" % (len(content), content)).hexdigest()
