"""Keeps EVEX's mirror of a user's repository like that repository: its objects, refs, rules and identity."""

import asyncio
import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from evex.core.errors import EvexError
from evex.system.files import real, write_durably
from evex.system.git import FETCH_QUIETLY, Git, fields, last, lines, read_control_file
from evex.worktrees.layout import ATTRIBUTES, COPIES, EXCLUDES, checked_out, copied_refs, lock, repository_git
from evex.worktrees.mirrors import create_bare, set_config
from evex.worktrees.sources import Source

IDENTITY = [f"{role}.{part}" for role in ("user", "author", "committer") for part in ("name", "email")]

# Without a ref to tell what the mirror has, a detached HEAD's history would be copied again each time.
_USERS_HEAD = "refs/evex/fetched"
_SHARED = ("refs/heads/", "refs/remotes/", "refs/tags/")


async def synced_mirror(source: Source, root: Path, also: Sequence[str] = ()) -> Git:
    """The mirror, made on first use. It gets those of the commits in `also` that the user has, on a ref or not."""
    common = source.git.common_dir
    label = (common.parent if common.name == ".git" else common).name[:40]
    path = root / "mirrors" / f"{label}.{hashlib.sha256(bytes(common)).hexdigest()[:12]}.git"
    mirror = repository_git(path, source.git.object_format)
    async with lock(path, "-fetch"):
        await create_bare(path, mirror.object_format)
        await asyncio.to_thread(share_rules, source, path)
        identity = {key: last(source.config, key) for key in IDENTITY if key in source.config}
        await set_config(path, {**identity, "submodule.active": "."})
        theirs, ours, (head, *more) = await asyncio.gather(
            source.git.refs(*_SHARED), mirror.refs(), source.git.commits("HEAD", *also)
        )
        theirs |= {_USERS_HEAD: head} if head else {}
        known = set() if await _share_shallow_ends(source.git, mirror) else set(ours.values())
        if wanted := {*theirs.values(), *filter(None, more)} - known:
            await mirror.copy_from(source.git, wanted, known)
        await _share_refs(mirror, theirs, ours)
    return mirror


async def complete(source: Source, mirror: Git, commit: str) -> list[str]:
    """Bring in the files of a commit that a partial clone has not downloaded.

    Returns those that stay away because the user's sparse checkout does without them too.
    """
    if not (source.promisor and (missing := await _missing(mirror, commit))):
        return []
    unwanted = await source.blobs_outside_sparse_checkout()
    while await _bring(source, mirror, missing, unwanted):  # a second time if trees were missing
        missing, before = await _missing(mirror, commit), missing
        if missing == before:
            raise EvexError("OBJECTS_MISSING", f"{source.top} lacks files of {commit}. Run `git fsck` there.")
    entries = (entry.partition("\t") for entry in fields(await mirror("ls-tree", "-r", "-z", commit)) if missing)
    return [path for facts, _, path in entries if facts.split()[2] in missing]


async def complete_difference(source: Source, mirror: Git, old: str, new: str) -> None:
    """Bring in what a partial clone lacks to show the difference between two commits."""
    if source.promisor:
        await complete(source, mirror, old)
        changes = fields(await mirror("diff-tree", "-r", "-z", "--no-renames", old, new))[::2]
        sides = (side for facts in changes for side in zip(facts[1:].split()[:2], facts.split()[2:4], strict=True))
        blobs = [blob for mode, blob in sides if mode not in ("000000", "160000")]
        await _bring(source, mirror, {*blobs} - (await mirror.sizes(blobs)).keys(), set())


async def _bring(source: Source, mirror: Git, ids: set[str], unwanted: set[str]) -> bool:
    """From the user's repository or, unless they are unwanted, its remote. False if there was nothing to do."""
    if at_hand := await source.git.sizes(sorted(ids)):
        await mirror.copy_from(source.git, at_hand)
    if remote := ids - at_hand.keys() - unwanted:
        await _download(source, mirror, remote)
    return bool(at_hand or remote)


async def _missing(mirror: Git, commit: str) -> set[str]:
    listed = await mirror("rev-list", "--objects", "--quiet", "--missing=print", "--no-walk", commit)
    return {line[1:] for line in listed.split() if line.startswith("?")}


async def _download(source: Source, mirror: Git, ids: set[str]) -> None:
    """As the user's git would, with their credentials. Of the repository's own config only the address is used."""
    url = last(source.config, f"remote.{source.promisor}.url")
    fetching = replace(mirror, as_user=True).with_options({"fetch.negotiationAlgorithm": "noop"})
    try:
        await fetching("fetch", *FETCH_QUIETLY, "--stdin", "--", url, stdin=lines(ids))
    except EvexError as error:
        raise EvexError(
            "OBJECTS_MISSING",
            f"{source.top} is a partial clone, and what it lacks could not be downloaded from {source.promisor}. "
            f"Check that commit out there once, and call again. {error.message}",
        ) from None


async def _share_refs(mirror: Git, theirs: Mapping[str, str], ours: Mapping[str, str]) -> None:
    """Children's branches lie among the copies, so a branch follows the user's only if that can lose no work."""
    copies = await asyncio.to_thread(copied_refs, mirror.common_dir)
    differing = [ref for ref in {*theirs, *(copies.keys() & ours.keys())} if theirs.get(ref) != ours.get(ref)]
    in_use = await checked_out(mirror, bare=True) if differing else {}

    async def may_follow(ref: str) -> bool:
        if not ref.startswith("refs/heads/"):
            return True
        if ref.startswith("refs/heads/evex/") or ref.removeprefix("refs/heads/") in in_use:
            return False
        is_copy = ref not in ours or ours[ref] == copies.get(ref)
        return is_copy or (ref in theirs and await mirror.is_ancestor(ours[ref], theirs[ref]))

    following = {ref for ref in differing if await may_follow(ref)}
    deletions = [f"delete {ref} {ours[ref]}" for ref in following if ref not in theirs]
    updates = [f"update {ref} {theirs[ref]} {ours.get(ref, '')}" for ref in following if ref in theirs]
    if ours:
        await _apply(mirror, deletions)
        await _apply(mirror, updates)
    else:  # one file, where git would sync one for each of thousands of tags
        packed = [f"{theirs[ref]} {ref}" for ref in following]
        await asyncio.to_thread(_update, mirror.common_dir / "packed-refs", packed)
    now = await mirror.refs() if following else ours
    copied = [f"{ref} {sha}" for ref, sha in sorted(theirs.items()) if now.get(ref) == sha]
    await asyncio.to_thread(_update, mirror.common_dir / COPIES, copied)


async def _apply(mirror: Git, commands: Sequence[str]) -> None:
    """One ref that cannot follow, as when its name clashes with a Child's, holds up no other and no Mission."""
    try:
        if commands:
            await mirror.update_refs("--stdin", stdin=lines(commands))
    except EvexError:
        if half := len(commands) // 2:
            await _apply(mirror, commands[:half])
            await _apply(mirror, commands[half:])


async def _share_shallow_ends(source: Git, mirror: Git) -> bool:
    """Tell the mirror where a shallow clone's history stops. True if the user has deepened it since."""
    theirs, ours = await asyncio.to_thread(
        lambda: [set((read_control_file(git.common_dir / "shallow") or "").split()) for git in (source, mirror)]
    )
    deepened = set(await source.sizes(sorted(ours - theirs))) if ours - theirs else set()
    if ends := theirs | ours - deepened:
        await asyncio.to_thread(_update, mirror.common_dir / "shallow", sorted(ends))
    elif ours:
        await asyncio.to_thread((mirror.common_dir / "shallow").unlink)
    return bool(deepened)


def share_rules(source: Source, mirror: Path) -> None:
    """What the user's git ignores, and the attributes that it has from outside the tree."""
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git")
    for copy, key, default, own in (
        (EXCLUDES, "core.excludesfile", "ignore", "info/exclude"),
        (ATTRIBUTES, "core.attributesfile", "attributes", "info/attributes"),
    ):
        shared = source.top / os.path.expanduser(last(source.config, key, str(folder / default)))
        texts = [read_control_file(real(file)) or "" for file in (shared, source.git.common_dir / own)]
        _update(mirror / copy, [text.removeprefix("\ufeff") for text in texts])


def _update(file: Path, entries: Sequence[str]) -> None:
    text = "\n".join(entries).rstrip("\r\n")
    if (read_control_file(file, max_bytes=2**28) or "") != text:
        file.parent.mkdir(exist_ok=True)
        write_durably(file, os.fsencode(f"{text}\n"))
