"""Gathers a mirror's loose objects and small packs into one pack.

No object is ever dropped. Sealed git sees no worktree's HEAD, index or reflog, and a Child may be between writing an
object and naming it, so nobody can tell what is unreachable. A file goes only once the new pack holds all that it held.
"""

import asyncio
import logging
import os
import re
import stat
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from evex.core.errors import EvexError
from evex.system.git import lines
from evex.worktrees.layout import lock, open_repository

log = logging.getLogger(__name__)

MAX_LOOSE = 1000
MAX_PACKS = 20
_ABANDONED_SEC = 86_400
_LOOSE = re.compile(r"[0-9a-f]{2}/[0-9a-f]{38,62}")
_PACK = re.compile(r"pack/pack-[0-9a-f]+\.pack")

Files = dict[str, os.stat_result]  # by their paths below `objects`


async def pack_mirrors(root: Path) -> None:
    for mirror in await asyncio.to_thread(lambda: sorted(root.glob("mirrors/*.git"))):
        try:
            async with lock(mirror, "-pack"):  # which nothing else takes, so no call waits for it
                await _pack(mirror)
        except (EvexError, OSError) as error:
            log.warning("cannot pack a mirror", extra={"mirror": mirror.name, "cause": str(error)})


async def _pack(mirror: Path) -> None:
    objects = mirror / "objects"
    files = await asyncio.to_thread(_list, objects)
    loose, packs = list(filter(_LOOSE.fullmatch, files)), _small_packs(files)
    if len(loose) <= MAX_LOOSE and len(packs) <= MAX_PACKS:
        return
    git = await open_repository(mirror)
    options = ("--quiet", "--threads=1", "--window-memory=256m", "--delta-base-offset", "--stdin-packs", "--unpacked")
    names = lines(f"{pack.removeprefix('pack/')}.pack" for pack in packs)
    made = await git("pack-objects", *options, objects / "pack/pack", stdin=names)
    replaced = set(packs) - {f"pack/pack-{name}" for name in made.split()}
    stale = [name for name, facts in files.items() if name.partition(".")[0] in replaced or _is_litter(name, facts)]
    await asyncio.to_thread(_delete, objects, {*loose, *stale})


def _list(objects: Path) -> Files:
    """An agent can write here, and must not get another repository's objects packed into a place that it can read."""
    files: Files = {}
    for folder, folders, names, descriptor in os.fwalk(objects):
        for name in (*folders, *names):
            with suppress(FileNotFoundError):
                files[_below(objects, folder, name)] = os.lstat(name, dir_fd=descriptor)
    if "info/alternates" in files or any(stat.S_ISLNK(facts.st_mode) for facts in files.values()):
        raise EvexError("MIRROR_INVALID", f"{objects} has a link or alternates. Remove them, or pack it yourself.")
    return files


def _small_packs(files: Files) -> list[str]:
    """A pack that is larger than all smaller ones together stays, so a long history is not written again each time."""
    named = [name.removesuffix(".pack") for name in files if _PACK.fullmatch(name)]
    kept = {name.partition(".")[0] for name in files if name.endswith((".keep", ".promisor"))}
    sizes = {pack: files[f"{pack}.pack"].st_size for pack in named if f"{pack}.idx" in files and pack not in kept}
    packs = sorted(sizes, key=sizes.__getitem__)
    while packs and sizes[packs[-1]] > sum(sizes[pack] for pack in packs[:-1]):
        packs.pop()
    return packs


def _is_litter(name: str, facts: os.stat_result) -> bool:
    """An index over packs that are about to go, or what a git that was stopped half-way left."""
    abandoned = name.startswith("pack/tmp_") and time.time() - facts.st_mtime > _ABANDONED_SEC
    return abandoned or name.startswith("pack/multi-pack-index")


def _delete(objects: Path, doomed: Collection[str]) -> None:
    """Not by path, nor by `git prune-packed`: a folder may have become a link into another repository by now."""
    for folder, _, names, descriptor in os.fwalk(objects):
        for name in sorted(names):  # a pack's index first
            if _below(objects, folder, name) in doomed:
                with suppress(FileNotFoundError):
                    os.unlink(name, dir_fd=descriptor)


def _below(objects: Path, folder: str, name: str) -> str:
    return f"{folder}/{name}".removeprefix(f"{objects}/")
