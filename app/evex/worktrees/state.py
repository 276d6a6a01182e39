"""What a worktree holds right now."""

import asyncio
import hashlib
import json
import os
import re
import stat
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import TypeAdapter

from evex.core.errors import EvexError
from evex.core.worktrees import Worktree
from evex.system.files import is_placeholder, temporary_folder
from evex.system.git import Git, fields, lines, read_control_file
from evex.worktrees.layout import COPIED, MADE, damage, worktree_git

_MAX_HASHED_BYTES = 8 * 2**20
# What running the tests leaves behind, whether or not the project ignores it. Of the hidden folders in
# node_modules, three hold packages.
is_by_product = re.compile(
    r"(^|/)(__pycache__|\.hypothesis|\.nyc_output|\.coverage(\.[^/]+)?|\.eslintcache|[^/]+\.tsbuildinfo|\.DS_Store"
    r"|\.turbo/(cache|[^/]+\.log)|node_modules/\.(?!(pnpm|bun|store)(/|$))[^/]+)(/|$)"
).search
_TIMES = TypeAdapter(dict[str, int])


@dataclass(frozen=True, kw_only=True)
class CheckoutState:
    head: str | None  # None on a branch that has no commit
    branch: str | None  # None when detached
    changes: Mapping[str, str]  # each uncommitted path, with a digest of what is there
    has_staged: bool = False  # whether the index differs from the head
    unmerged: Sequence[str] = ()
    ignored: Sequence[str] = ()  # if they were asked for; a folder's name ends in a slash
    blobs: Mapping[str, str] = field(default_factory=dict)  # in the index, of files whose content alone differs

    def is_on_branch_of(self, worktree: Worktree) -> bool:
        return self.branch == (None if worktree.detached else worktree.branch)


async def intact_git(worktree: Worktree) -> Git:
    if why := await asyncio.to_thread(damage, worktree):
        raise EvexError("WORKTREE_DAMAGED", f"Cannot use {worktree.path}: {why}. Start again under a new key.")
    return worktree_git(worktree)


async def read_state(git: Git, *, ignored: bool = False, max_hashed_bytes: int = _MAX_HASHED_BYTES) -> CheckoutState:
    options = ("--porcelain=v2", "-z", "--branch", "--no-renames", "--untracked-files=all", "--ignore-submodules=dirty")
    status = await git("status", *options, f"--ignored={'matching' if ignored else 'no'}")
    state = await asyncio.to_thread(_parse, git, status, max_hashed_bytes)
    untouched = await _as_checked_out(git, state.blobs) if state.blobs else set()
    return replace(state, changes={path: digest for path, digest in state.changes.items() if path not in untouched})


def copied_files(admin: Path) -> set[str]:
    return set(fields(read_control_file(admin / COPIED, max_bytes=2**28) or ""))


def made_by_setup(admin: Path) -> dict[str, int]:
    """Each path with a time that its files are older than."""
    with suppress(ValueError):
        made = _TIMES.validate_python(json.loads(read_control_file(admin / MADE, max_bytes=2**28) or ""))
        return {path: time for path, time in made.items() if {"", ".."}.isdisjoint(path.split("/"))}
    return {}


def provided_paths(admin: Path) -> dict[str, int]:
    """From the set-up and from `copyFiles`. Copies keep their times, so they are older than their list."""
    copied = copied_files(admin)
    return made_by_setup(admin) | (dict.fromkeys(copied, (admin / COPIED).stat().st_mtime_ns) if copied else {})


def is_under(path: str, entries: Collection[str]) -> bool:
    parts = path.rstrip("/").split("/")
    return any("/".join(parts[:length]) in entries for length in range(1, len(parts) + 1))


def _parse(git: Git, status: str, max_hashed_bytes: int) -> CheckoutState:
    assert git.work_tree
    assert git.git_dir
    provided = provided_paths(git.git_dir)
    headers, changes, blobs, unmerged, ignored = {}, {}, {}, [], []
    has_staged = False
    for entry in fields(status):
        kind, _, rest = entry.partition(" ")
        if kind == "#":
            key, _, value = rest.partition(" ")
            headers[key] = value
        elif kind == "!" or (kind == "?" and is_under(rest, provided)):
            ignored.append(rest)
        elif kind == "?":
            if not (is_by_product(rest) or is_placeholder(git.work_tree / rest)):
                changes[rest] = _digest(git.work_tree / rest, git.object_format, max_hashed_bytes)
        else:
            *facts, path = rest.split(" ", 7 if kind == "1" else 9)
            changes[path] = f"{facts[4]} {_digest(git.work_tree / path, git.object_format, max_hashed_bytes)}"
            has_staged |= facts[0] not in (".M", ".D", ".T")
            if kind == "u":
                unmerged.append(path)
            elif facts[:2] == [".M", "N..."] and facts[2] == facts[4]:
                blobs[path] = facts[5]
    head, branch = headers["branch.oid"], headers.get("branch.head")
    return CheckoutState(
        head=None if head == "(initial)" else head,
        branch=None if branch == "(detached)" else branch,
        changes=changes,
        has_staged=has_staged,
        unmerged=unmerged,
        ignored=ignored,
        blobs=blobs,
    )


async def _as_checked_out(git: Git, blobs: Mapping[str, str]) -> set[str]:
    """Git calls an untouched file modified if it was committed in a form that its attributes forbid.

    That is so with mixed line endings, and with a raw file under an LFS pattern.
    """
    top = git.work_tree
    assert top

    def is_untouched(path: str, fresh: Path) -> bool:
        digest = _digest(top / path, git.object_format)
        return digest != "missing" and digest in (blobs[path], _digest(fresh / path, git.object_format))

    async with temporary_folder() as fresh:
        without_lfs = replace(git, lfs_stores=())
        await without_lfs.run("checkout-index", f"--prefix={fresh}/", "-z", "--stdin", stdin=lines(blobs, "\0"))
        return await asyncio.to_thread(lambda: {path for path in blobs if is_untouched(path, fresh)})


def _digest(path: Path, algorithm: str, max_bytes: float = float("inf")) -> str:
    """The id that the file's bytes would have as a blob. For anything large or special, its size and time."""
    try:
        facts = path.lstat()
        if not stat.S_ISREG(facts.st_mode) or facts.st_size > max_bytes:
            return f"{facts.st_size} {facts.st_mtime_ns}"
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            return hashlib.file_digest(file, lambda: hashlib.new(algorithm, b"blob %d\0" % facts.st_size)).hexdigest()
    except OSError:
        return "missing"
