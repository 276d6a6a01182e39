"""Paths that `.gitattributes` puts under a filter, whose content must never reach a branch as it is in the worktree.

EVEX applies the LFS filter itself. Any other, such as git-crypt's, is a program named by a config that an agent may
have written, and may need a key that no Child has. So changes under one are held back.
"""

import asyncio
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from cachetools import LRUCache

from evex.system import lfs
from evex.system.git import Git, fields, lines, read_control_file
from evex.worktrees.layout import ATTRIBUTES, copied_refs, own_index

_ENCRYPTED = b"\0GITCRYPT\0"
_NO_FILTER = ("unspecified", "unset", "set")
_REGULAR = ("100644", "100755")
_without_filters = LRUCache[str, None](10_000)  # commits, each of which is asked about several times


class FilteredFile(NamedTuple):
    """One version of a file, as a commit brought it in."""

    path: str
    mode: str
    blob: str
    filter: str
    is_raw: bool
    lfs_object: str | None


async def foreign_filters(git: Git, paths: Sequence[str], base: str = "HEAD") -> dict[str, str]:
    """Those of a checkout's paths that are under a filter other than LFS, or were at the base."""
    at_base = {}
    if paths and await _may_have_filters(git, base) and (await git.commits(base))[0]:  # a new repository has none
        at_base = await _filters_at(git, base, paths)
    both = (*(await _filters(git, paths)).items(), *at_base.items())
    return {path: name for path, name in both if name != "lfs"}


async def filtered_files(
    mirror: Git, head: str, known: Sequence[str], *, upstream: Sequence[str] = ("--remotes",)
) -> list[FilteredFile]:
    """What the commits that are neither known nor the user's put under a filter. The first known one is the base."""
    if not await _may_have_filters(mirror, head, known[0]):
        return []
    commits = await _new_commits(mirror, head, known, upstream)
    versions = await _versions_brought_in(mirror, list(commits))
    paths = sorted({path for path, _, _ in versions})
    # Dropping the attribute in the same breath must not let a secret through.
    before = {path: name for path, name in (await _filters_at(mirror, known[0], paths)).items() if name != "lfs"}
    filters = await _filters_at(mirror, head, paths) | before
    versions = [version for version in versions if version[0] in filters]
    starts = await _starts(mirror, {blob: filters[path] for path, _, blob in versions})
    return [_judged(*version, filters[version[0]], starts[version[2]]) for version in versions]


async def without_raw_files(mirror: Git, head: str, base: str) -> str:
    """The head of the same history, with pointers in place of raw LFS files and other raw files as they were."""
    raw = [file for file in await filtered_files(mirror, head, [base]) if file.is_raw]
    if not raw:
        return head
    pointers = {file.blob: await _as_pointer(mirror, file) for file in raw if file.filter == "lfs"}
    unwanted, rewritten = {(file.path, file.blob): file for file in raw}, dict[str, str]()
    for commit in await _new_commits(mirror, head, [base], ["--remotes"]):
        changes = fields(await mirror("diff-tree", "-r", "-z", "--no-renames", base, commit))
        entries = []
        for facts, path in zip(changes[::2], changes[1::2], strict=True):
            old_mode, mode, old_blob, blob, _ = facts[1:].split()
            if file := unwanted.get((path, blob)):
                entry = f"{mode} {pointers[blob]}" if file.filter == "lfs" else f"{old_mode} {old_blob}"
                entries.append(f"{entry}\t{path}")
        rewritten[commit] = await _rewritten(mirror, commit, entries, rewritten)
    return rewritten[head]


def _judged(path: str, mode: str, blob: str, name: str, start: bytes) -> FilteredFile:
    oid = lfs.object_id(start) if name == "lfs" else None
    is_filtered = not start or bool(oid) or (name != "lfs" and start.startswith(_ENCRYPTED))
    return FilteredFile(path, mode, blob, name, not is_filtered, oid)


async def _may_have_filters(git: Git, *commits: str) -> bool:
    if "filter=" in (await asyncio.to_thread(read_control_file, git.common_dir / ATTRIBUTES) or ""):
        return True
    if unknown := {commit for commit in commits if commit not in _without_filters}:
        searched = await git.run("grep", "--quiet", "-F", "filter=", *unknown, "--", ":(glob)**/.gitattributes")
        if searched.returncode != 1 or searched.stderr:
            return True
        _without_filters.update(dict.fromkeys(unknown - {"HEAD"}))
    return False


async def _filters(git: Git, paths: Sequence[str], *options: str) -> dict[str, str]:
    if not paths:
        return {}
    answers = fields(await git("check-attr", *options, "-z", "--stdin", "filter", stdin=lines(paths, "\0")))
    return {path: name for path, name in zip(answers[::3], answers[2::3], strict=True) if name not in _NO_FILTER}


async def _filters_at(mirror: Git, commit: str, paths: Sequence[str]) -> dict[str, str]:
    async with own_index(mirror, commit) as git:
        return await _filters(git, paths, "--cached")


async def _new_commits(mirror: Git, head: str, known: Sequence[str], upstream: Sequence[str]) -> list[str]:
    """Parents first."""
    users = await asyncio.to_thread(copied_refs, mirror.common_dir)
    revisions = lines([head, *(f"^{sha}" for sha in {*known, *users.values()})])
    walk = ("rev-list", "--reverse", "--topo-order", "--ignore-missing", "--stdin", "--not", *upstream)
    return (await mirror(*walk, stdin=revisions)).split()


async def _versions_brought_in(mirror: Git, commits: Sequence[str]) -> list[tuple[str, str, str]]:
    """The path, mode and blob of each file that a commit has and none of its parents."""
    options = ("--stdin", "--no-commit-id", "--root", "-c", "--raw", "-r", "-z", "--no-renames")
    changes, versions = fields(await mirror("diff-tree", *options, stdin=lines(commits))), []
    for facts, path in zip(changes[::2], changes[1::2], strict=True):
        parents, words = facts.count(":"), facts.split()
        if words[parents] in _REGULAR:
            versions.append((path, words[parents], words[-2]))
    return list(dict.fromkeys(versions))


async def _starts(mirror: Git, filters: Mapping[str, str]) -> dict[str, bytes]:
    """Enough of each blob to tell whether its filter made it."""
    sizes = await mirror.sizes(list(filters))
    starts = await mirror.blobs([blob for blob, size in sizes.items() if size <= lfs.MAX_POINTER_BYTES])
    for blob in filters.keys() - starts.keys():
        done = await mirror.run("cat-file", "blob", blob, max_bytes=lfs.MAX_POINTER_BYTES + 1)
        starts[blob] = done.stdout
    return starts


async def _as_pointer(mirror: Git, file: FilteredFile) -> str:
    """Check the blob out and add it again, which takes it through the filter."""
    async with own_index(mirror) as git:
        assert git.work_tree
        await asyncio.to_thread(Path(git.work_tree, ".gitattributes").write_text, "file filter=lfs -text\n")
        git = replace(git, options={})
        await git("update-index", "--add", "--cacheinfo", f"{file.mode},{file.blob},file")
        await git("checkout-index", "file")
        return await git("hash-object", "-w", "file")


async def _rewritten(mirror: Git, commit: str, entries: Sequence[str], parents: Mapping[str, str]) -> str:
    """The commit with these index entries and new parents. Its author, dates and message stay."""
    header, gap, message = (await mirror("cat-file", "commit", commit)).partition("\n\n")
    changed = re.sub(r"(?m)^parent (\w+)$", lambda found: f"parent {parents.get(found[1], found[1])}", header)
    if entries:
        async with own_index(mirror, commit) as git:
            await git("update-index", "-z", "--index-info", stdin=lines(entries, "\0"))
            changed = re.sub(r"\Atree \w+", f"tree {await git('write-tree', '--missing-ok')}", changed)
    if changed == header:
        return commit
    unsigned = re.sub(r"\ngpgsig.*(\n .*)*", "", changed)
    return await mirror("hash-object", "-t", "commit", "-w", "--stdin", stdin=f"{unsigned}{gap}{message}\n")
