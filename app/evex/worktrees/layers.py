"""Layers: what a set-up made, kept so that the next checkout need not run it.

A layer may stand in for a set-up only if that would make the same files, and a `prepare` script or a build backend can
read any source file. So each file and folder gets an access time long past before the set-up runs. Those whose time has
moved were its inputs, and the layer fits every commit that has them unchanged.
"""

import asyncio
import json
import os
import posixpath
import shutil
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from evex.core.errors import EvexError
from evex.core.model import Model
from evex.core.sandbox import Overlay
from evex.system import process
from evex.system.files import real, remove_tree, write_durably
from evex.system.git import Git, fields, read_control_file
from evex.system.locks import locked
from evex.worktrees.copies import copy_missing
from evex.worktrees.layout import support_dir
from evex.worktrees.recipes import is_manifest
from evex.worktrees.sites import cache_dir

_RECORD = "layer.json"
_FRESH_SEC = 7 * 86400  # versions that no lock file pins move on
_KEPT_UNUSED = 4
_JUST_USED_SEC = 600
_HEAD_START_SEC = 0.1  # for the agent that took the last spare, before copying competes for the disk
_TAGS = ".git/packed-refs"  # read by what takes its version from `git describe`


class Layer(Model):
    folder: Path
    commit: str
    on_users_head: bool
    built_in: str  # the name of that checkout, which is unique
    built_ns: int
    made: tuple[str, ...]  # outermost paths, from the top
    read: tuple[str, ...] | None  # None if it fits only its own commit
    listed: tuple[str, ...]
    links_to: tuple[str, ...]  # programs outside it, such as a virtualenv's Python
    lock_was_stale: bool

    def overlays(self, top: Path, *, keeps_writes: bool = True) -> list[Overlay]:
        return [Overlay(place, [self.folder / part], keeps_writes) for part, place in _parts(top).items()]


class Watch:
    """Tells what a set-up read and made in a checkout. Its methods block."""

    def __init__(self, top: Path) -> None:
        self._top = top
        self._files: dict[str, int] = {}  # with the time of their last change
        self._folders: dict[str, set[str]] = {}
        self._note("")
        self._note(_TAGS)
        self._works = self._times_move()

    def inputs(self) -> tuple[tuple[str, ...] | None, tuple[str, ...]]:
        """The files that it read and the folders that it listed. Ask before `made`, which lists them all."""
        read = tuple(path for path, changed in self._files.items() if self._was_used(path, changed))
        listed = tuple(path for path in self._folders if self._was_used(path, None))
        return read if self._works and _TAGS not in read else None, listed

    def made(self) -> list[str]:
        folders = (path for path in self._folders if real(self._top / path) == self._top / path)
        new = ((path, set(_names_in(self._top / path)) - self._folders[path]) for path in folders)
        return sorted(posixpath.join(path, name) for path, names in new for name in names - {"__pycache__"})

    def _note(self, path: str) -> None:
        place = self._top / path
        if place.is_symlink():
            self._files[path] = 0  # following a link leaves no trace on it, so it always counts
            return
        if place.is_dir():
            self._folders[path] = set(os.listdir(place))
            for name in self._folders[path] - {".git"}:
                self._note(posixpath.join(path, name))
        os.utime(place, ns=(0, place.stat().st_mtime_ns))
        if path not in self._folders:
            self._files[path] = place.stat().st_ctime_ns

    def _times_move(self) -> bool:
        """Not on a file system that is mounted with `noatime` or `nodiratime`."""
        git_dir = self._top / ".git"
        for place, use in ((git_dir / "HEAD", Path.read_bytes), (git_dir, os.listdir)):
            os.utime(place, ns=(0, place.stat().st_mtime_ns))
            use(place)
        return bool((git_dir / "HEAD").stat().st_atime_ns and git_dir.stat().st_atime_ns)

    def _was_used(self, path: str, changed: int | None) -> bool:
        try:
            facts = (self._top / path).lstat()
        except OSError:
            return True
        return bool(facts.st_atime_ns) or changed not in (None, facts.st_ctime_ns)


async def keep(shelf: Path, top: Path, watch: Watch, **facts: object) -> Layer:
    """Move what the set-up made out of its checkout."""
    folder, draft = shelf / top.name, cache_dir(top).with_name("layer")

    def move() -> dict[str, object]:
        (read, listed), made = watch.inputs(), watch.made()
        for path in made:
            (draft / "tree" / path).parent.mkdir(parents=True, exist_ok=True)
            (top / path).rename(draft / "tree" / path)
        (draft / "tree").mkdir(parents=True, exist_ok=True)
        cache_dir(top).rename(draft / "cache")
        return {"read": read, "listed": listed, "made": made}

    found = await asyncio.to_thread(move)
    search = ["grep", "-rlIF", "--null", "--", top.name, "tree", "cache"]
    done = await process.run(search, env={"PATH": os.defpath, "LC_ALL": "C"}, cwd=draft, timeout_sec=900)

    def finish() -> Layer:
        links = dict(_links(draft))
        # These name the checkout in which they were made, so each checkout gets its own version of them.
        for path in {*fields(os.fsdecode(done.stdout)), *(path for path in links if top.name in links[path])}:
            (draft / "named" / path).parent.mkdir(parents=True, exist_ok=True)
            (draft / path).parent.chmod(0o755)
            (draft / path).rename(draft / "named" / path)
        outside = {target for target in links.values() if os.path.isabs(target) and top.name not in target}
        fixed = {"folder": folder, "built_in": top.name, "built_ns": time.time_ns()}
        layer = Layer.model_validate(found | facts | fixed | {"links_to": sorted(filter(os.path.exists, outside))})
        write_durably(draft / _RECORD, json.dumps(layer.model_dump(exclude={"folder"})).encode())
        shelf.mkdir(parents=True, exist_ok=True)
        draft.rename(folder)
        return layer

    return await asyncio.to_thread(finish)


def load(folder: Path) -> Layer | None:
    """Blocks."""
    with suppress(ValueError, TypeError, ValidationError):
        if all(real(folder / part) == folder / part for part in ("tree", "cache", "named")):
            return Layer.model_validate(
                json.loads(read_control_file(folder / _RECORD, 2**28) or "") | {"folder": folder}
            )
    return None


async def find(shelf: Path, mirror: Git, commit: str) -> Layer | None:
    def usable() -> list[Layer]:
        fresh = (layer for layer in map(load, shelf.glob("*")) if layer and _age_sec(layer.built_ns) < _FRESH_SEC)
        whole = (layer for layer in fresh if all(map(os.path.exists, layer.links_to)))
        return sorted(whole, key=lambda layer: (layer.on_users_head, layer.commit == commit, layer.built_ns))

    for layer in reversed(await asyncio.to_thread(usable)):
        if await _fits(layer, mirror, commit):
            await asyncio.to_thread(os.utime, layer.folder)
            return layer
    return None


async def put(layer: Layer, top: Path, *, mounted: bool) -> None:
    """Give a checkout the layer's files, or if it will be mounted only its own versions. Nothing is written over."""
    to_copy = {} if mounted else await asyncio.to_thread(_move_spare_in, layer, top)
    for part, place in _parts(top).items():
        await copy_missing(layer.folder / part, to_copy.get(part, ()), place)
        await asyncio.to_thread(_write_own_versions, layer.folder / "named" / part, place, layer.built_in, top.name)


async def make_spare(layer: Layer) -> None:
    """A copy for the next checkout that cannot mount the layer. Installers that link are quicker than any copying."""
    spare, draft = layer.folder / "spare", layer.folder / "spare.new"
    await asyncio.sleep(_HEAD_START_SEC)
    with suppress(EvexError, OSError):  # that checkout then makes its own
        async with locked(layer.folder / "spare.lock"):
            if not await asyncio.to_thread(spare.exists):
                await asyncio.to_thread(remove_tree, draft)
                await copy_missing(layer.folder, ["tree", "cache"], draft)
                await asyncio.to_thread(draft.rename, spare)


def prune(project: Path, in_use: Collection[Path]) -> None:
    """Of the layers that no checkout uses, keep a few that are fresh. Blocks."""
    times = {folder: folder.stat().st_mtime_ns for folder in project.glob("layers/*/*") if folder not in in_use}
    for rank, folder in enumerate(sorted(times, key=times.__getitem__, reverse=True)):
        if _age_sec(times[folder]) > (_FRESH_SEC if rank < _KEPT_UNUSED else _JUST_USED_SEC):
            (folder / _RECORD).unlink(missing_ok=True)  # first, so that a crash leaves nothing that looks whole
            remove_tree(folder)


async def _fits(layer: Layer, mirror: Git, commit: str) -> bool:
    if layer.commit == commit:
        return True
    # What an agent's scripts made goes only to work that builds on that agent's.
    if layer.read is None or not (layer.on_users_head or await mirror.is_ancestor(layer.commit, commit)):
        return False
    done = await mirror.run("diff-tree", "-r", "-t", "-z", "--no-renames", layer.commit, commit)
    changes = fields(os.fsdecode(done.stdout))
    read, listed = set(layer.read), set(layer.listed)

    def matters(facts: str, path: str) -> bool:
        folder, name = posixpath.split(path)
        if "160000" in facts[1:].split()[:2]:
            return path in listed or any(file.startswith(f"{path}/") for file in read)
        return path in read or path in layer.made or bool(is_manifest(name)) or (facts[-1] != "M" and folder in listed)

    return not (done.returncode or done.truncated or any(map(matters, changes[::2], changes[1::2])))


def _parts(top: Path) -> Mapping[str, Path]:
    return {"tree": top, "cache": cache_dir(top)}


def _move_spare_in(layer: Layer, top: Path) -> dict[str, list[str]]:
    """Returns what is still to be copied, for each part."""
    rest = {"tree": list(layer.made), "cache": os.listdir(layer.folder / "cache")}
    remove_tree(taken := support_dir(top) / "spare")
    with suppress(OSError):  # there is none, or another checkout has just taken it
        (layer.folder / "spare").rename(taken)
        for part, place in _parts(top).items():
            for path in list(rest[part]):
                if real(place / path) == place / path and not (place / path).exists():
                    (taken / part / path).rename(place / path)
                    rest[part].remove(path)
    remove_tree(taken)
    return rest


def _age_sec(time_ns: int) -> float:
    return time.time() - time_ns / 1e9


def _names_in(folder: Path) -> list[str]:
    return os.listdir(folder) if folder.is_dir() else []


def _links(folder: Path, path: str = "") -> Iterator[tuple[str, str]]:
    for entry in os.scandir(folder / path):
        if entry.is_symlink():
            yield posixpath.join(path, entry.name), os.readlink(entry)
        elif entry.is_dir():
            yield from _links(folder, posixpath.join(path, entry.name))


def _write_own_versions(named: Path, place: Path, old: str, new: str) -> None:
    for parent, folders, files in os.walk(named):
        for original in (Path(parent, name) for name in (*folders, *files)):
            copy = place / original.relative_to(named)
            if os.path.lexists(copy) or real(copy) != copy or not copy.parent.is_dir():
                continue
            if original.is_symlink():
                copy.symlink_to(os.readlink(original).replace(old, new))
            elif original.is_dir():
                copy.mkdir()
            else:
                copy.write_bytes(original.read_bytes().replace(os.fsencode(old), os.fsencode(new)))
            shutil.copystat(original, copy, follow_symlinks=False)
