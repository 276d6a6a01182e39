"""Writes a commit's files into a folder, with the LFS files and submodules whose objects are on this machine."""

import asyncio
import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from evex.core.errors import EvexError
from evex.core.worktrees import some_of
from evex.system import lfs
from evex.system.files import real
from evex.system.git import Git, fields, last, lines, output_of, read_config_file, read_control_file
from evex.worktrees.layout import EXCLUDES, open_repository
from evex.worktrees.mirrors import mirror_path
from evex.worktrees.sources import Source
from evex.worktrees.syncing import complete, synced_mirror

_GITLINK = "160000"
_PATH = "evex-path"  # in a submodule's git directory: its folder, from the very top
GIVEN = "refs/evex/given"  # in a submodule's repository: the commit that EVEX checked out


@dataclass
class Contents:
    """What came of it."""

    mirrors: list[Path] = field(default_factory=list)  # from which its git directories borrow objects
    lfs_pointers: list[str] = field(default_factory=list)
    empty_submodules: list[str] = field(default_factory=list)
    not_downloaded: list[str] = field(default_factory=list)

    @property
    def warnings(self) -> tuple[str, ...]:
        texts = {
            "These LFS files are only pointers, because `git lfs fetch` has not brought them: {}.": self.lfs_pointers,
            "These submodules are empty, because `git submodule update --init` has not brought their commits: {}.": (
                self.empty_submodules
            ),
            "These files are absent, as in the user's sparse and partial clone: {}.": self.not_downloaded,
        }
        return tuple(text.format(some_of(paths)) for text, paths in texts.items() if paths)


@dataclass(frozen=True)
class Origin:
    """Where a checkout's objects come from."""

    mirror: Git
    source: Source | None

    @property
    def workspace(self) -> Path:
        return self.mirror.common_dir.parents[1]

    def with_lfs_objects(self, git: Git) -> Git:
        return replace(git, lfs_stores=[*self.mirror.lfs_stores, *([self.source.lfs_store] if self.source else [])])


async def check_out(git: Git, commit: str, origin: Origin) -> Contents:
    """Into an empty folder."""
    contents = Contents()
    await _check_out(git, commit, origin, contents, "")
    return contents


async def check_out_alone(folder: Path, commit: str, origin: Origin) -> Contents:
    """With a git directory of its own, in which a program may do what it likes."""
    refs = await origin.mirror.refs("refs/heads", "refs/remotes", "refs/tags")
    git = await asyncio.to_thread(_borrowing_repository, origin.mirror, folder / ".git", folder, commit, refs)
    return await check_out(git, commit, origin)


async def switch(git: Git, old: str, new: str, origin: Origin, prefix: str = "") -> None:
    """Take the files, submodules included, from one tree to another. Refuses to write over an edit."""
    await origin.with_lfs_objects(git)("read-tree", "-m", "-u", old, new)
    await _fill_submodules(git, origin, Contents(), prefix)


def submodule_controls(top: Path, admin: Path) -> list[Path]:
    """What decides which config git obeys in a worktree's submodules. Blocks."""
    dot_gits = [top / path / ".git" for file in admin.glob(f"modules/**/{_PATH}") if (path := read_control_file(file))]
    return [path for path in (admin / "modules", *dot_gits) if real(path) == path and path.exists()]


async def gitlinks(git: Git) -> dict[str, str]:
    """The commit of each submodule in the index."""
    assert git.work_tree
    if not await asyncio.to_thread(os.path.isfile, git.work_tree / ".gitmodules"):
        return {}
    entries = (entry.partition("\t") for entry in fields(await git("ls-files", "-s", "-z")))
    return {path: facts.split()[1] for facts, _, path in entries if facts.startswith(_GITLINK)}


async def _check_out(git: Git, commit: str, origin: Origin, contents: Contents, prefix: str) -> None:
    command = ["read-tree", "--reset", "-u", commit]
    absent = await complete(origin.source, origin.mirror, commit) if origin.source else []
    if absent:
        await git("read-tree", commit)
        await git("update-index", "--skip-worktree", "-z", "--stdin", stdin=lines(absent, "\0"))
        contents.not_downloaded += [prefix + path for path in absent]
        command = ["checkout-index", "--all", "--index"]
    done = await origin.with_lfs_objects(git).run(*command)
    output_of(command[0], done)
    contents.lfs_pointers += [prefix + path for path in re.findall(f"{lfs.MISSING}(.*)", os.fsdecode(done.stderr))]
    contents.mirrors.append(origin.mirror.common_dir)
    await _fill_submodules(git, origin, contents, prefix)


async def _fill_submodules(git: Git, origin: Origin, contents: Contents, prefix: str) -> None:
    """A submodule is a repository like any other, with a mirror of its own."""
    if not (commits := await gitlinks(git)):
        return
    top, admin = git.work_tree, git.git_dir
    assert top
    assert admin
    config = await read_config_file(top / ".gitmodules")
    names = {last(config, key): key[len("submodule.") : -len(".path")] for key in config if key.endswith(".path")}
    for path, commit in commits.items():
        git_dir = admin / "modules" / hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
        name, folder = names.get(path, path), top / path
        inner = await _origin_of_submodule(origin, name, path, last(config, f"submodule.{name}.url"), commit)
        if inner is None or await asyncio.to_thread(real, folder) != folder:
            contents.empty_submodules.append(prefix + path)
        elif head := await asyncio.to_thread(read_control_file, git_dir / "HEAD"):
            if head != commit:
                await _move_submodule(_borrowing_git(inner.mirror, git_dir, folder), commit, inner, f"{prefix}{path}/")
        else:
            refs = await inner.mirror.refs("refs/remotes", "refs/tags") | {GIVEN: commit}
            inside = await asyncio.to_thread(_borrowing_repository, inner.mirror, git_dir, folder, commit, refs)
            await asyncio.to_thread((git_dir / _PATH).write_bytes, os.fsencode(prefix + path))
            await _check_out(inside, commit, inner, contents, f"{prefix}{path}/")


async def _move_submodule(git: Git, commit: str, origin: Origin, prefix: str) -> None:
    await switch(git, "HEAD", commit, origin, prefix)
    await git.update_refs("--stdin", stdin=lines(f"update {ref} {commit}" for ref in ("HEAD", GIVEN)))


async def _origin_of_submodule(outer: Origin, name: str, path: str, url: str, commit: str) -> Origin | None:
    """The user's copy of it or, for a repository named `owner/name`, the mirror that its address names."""
    try:
        if outer.source is None:
            owner = outer.mirror.common_dir.name.partition("--")[0]
            repository = "/".join(re.split(r"[/:]", url.replace("../", f"{owner}/").rstrip("/"))[-2:])
            origin = Origin(await open_repository(mirror_path(outer.workspace, repository)), None)
        elif source := await outer.source.submodule(name, path):
            origin = Origin(await synced_mirror(source, outer.workspace, [commit]), source)
        else:
            return None
        return origin if (await origin.mirror.commits(commit))[0] else None
    except EvexError:
        return None


def _borrowing_git(mirror: Git, git_dir: Path, folder: Path) -> Git:
    return replace(mirror, common_dir=git_dir, git_dir=git_dir, work_tree=folder)


def _borrowing_repository(mirror: Git, git_dir: Path, folder: Path, head: str, refs: Mapping[str, str]) -> Git:
    """A git directory, as gitrepository-layout describes it, whose objects are the mirror's."""
    formats = f"repositoryformatversion = 1\n[extensions]\nobjectformat = {mirror.object_format}\n"
    files = {
        git_dir / "HEAD": f"{head}\n",
        git_dir / "config": f"[submodule]\nactive = .\n[core]\n{formats}",
        git_dir / "packed-refs": lines(f"{sha} {ref}" for ref, sha in refs.items()),
        git_dir / "objects/info/alternates": f"{mirror.common_dir / 'objects'}\n",
    }
    for name in ("shallow", EXCLUDES):
        if text := read_control_file(mirror.common_dir / name):
            files[git_dir / name] = f"{text}\n"
    if git_dir.parent != folder:
        files[folder / ".git"] = f"gitdir: {git_dir}\n"
    (git_dir / "refs").mkdir(parents=True)
    for file, text in files.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(os.fsencode(text))
    return _borrowing_git(mirror, git_dir, folder)
