"""Ignored files of the user's that each checkout gets, and copying as such."""

import asyncio
import os
import shutil
import sys
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path

from evex.core.errors import EvexError
from evex.system import process
from evex.system.files import is_inside, real, remove_tree
from evex.system.git import Git, fields
from evex.worktrees.layout import ignored_among, support_dir
from evex.worktrees.sources import Source

_INCLUDE_FILE = ".worktreeinclude"
_COPY_SEC = 900
_SHARING_BLOCKS = "-c" if sys.platform == "darwin" else "--reflink=auto"


async def users_files(worktree: Path, source: Source | None, mirror: Git, patterns: Sequence[str]) -> Path | None:
    """The folder that holds them as they were when first asked for, out of reach of the worktree's agent."""
    kept = support_dir(worktree) / "copied"
    is_due = source and source.git.work_tree and not await asyncio.to_thread(kept.exists)
    if source and is_due and (names := await _wanted(source, source.with_rules_of(mirror), patterns)):
        await asyncio.to_thread(_keep, source, names, kept)
    return kept if await asyncio.to_thread(lambda: kept.is_dir() and real(kept) == kept) else None


def files_in(folder: Path) -> list[str]:
    """Blocks."""
    return [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_symlink() or path.is_file()]


async def copy_missing(origin: Path, paths: Iterable[str], target: Path) -> None:
    """Copy these files and folders, with their times. Nothing is written over, and no link is followed."""

    def copy_files(paths: Iterable[str]) -> Iterator[str]:
        """Yields the folders, which `cp` copies several times faster."""
        for path in paths:
            original, copy = origin / path, target / path
            is_folder = original.is_dir() and not original.is_symlink()
            if real(copy) != copy or not os.path.lexists(original) or any(map(Path.is_file, copy.parents)):
                continue
            if is_folder and copy.is_dir():
                yield from copy_files(f"{path}/{name}" for name in os.listdir(original))
            elif not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                if is_folder:
                    yield path
                elif original.is_symlink() or original.is_file():
                    shutil.copy2(original, copy, follow_symlinks=False)

    for path in await asyncio.to_thread(lambda: list(copy_files(paths))):
        argv = ["cp", "-a", _SHARING_BLOCKS, str(origin / path), str(target / path)]
        done = await process.run(argv, env={"PATH": os.environ.get("PATH", os.defpath)}, timeout_sec=_COPY_SEC)
        if done.returncode:
            why = done.stderr.decode(errors="replace").strip()[:300]
            raise EvexError("COPY_FAILED", f"Cannot copy {path}: {why}. Check that workspace.root has room.")


async def _wanted(source: Source, git: Git, patterns: Sequence[str]) -> set[str]:
    names = set()
    if patterns:
        globs = [f":(glob){pattern}" for pattern in patterns]
        names |= set(fields(await git("ls-files", "-z", "-oi", "--exclude-standard", "--", *globs)))
    if await asyncio.to_thread((source.top / _INCLUDE_FILE).is_file):
        matching = fields(await git("ls-files", "-z", "-oi", f"--exclude-from={source.top / _INCLUDE_FILE}"))
        names |= await ignored_among(git, matching)
    return names


def _keep(source: Source, names: set[str], kept: Path) -> None:
    remove_tree(draft := kept.with_suffix(".new"))
    draft.mkdir(mode=0o700, parents=True)
    for name in sorted(names):
        _copy(source, name, names, draft / name)
    draft.rename(kept)


def _copy(source: Source, name: str, names: Container[str], copy: Path) -> None:
    origin = real(source.top / name)
    if not is_inside(origin, source.roots):  # a link must not carry a file in from outside the roots
        return
    inner = str(origin.relative_to(source.top)) if origin.is_relative_to(source.top) else None
    stays_a_link = inner and (source.top / name).is_symlink() and (inner in names or origin.is_dir())
    if stays_a_link or origin.is_file():
        copy.parent.mkdir(parents=True, exist_ok=True)
    if stays_a_link:  # as in node_modules
        copy.symlink_to(os.path.relpath(origin, (source.top / name).parent))
    elif origin.is_file():
        shutil.copy2(origin, copy)
