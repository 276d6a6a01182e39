"""Where things lie in the workspace, and the few files of git's that EVEX reads and writes itself."""

import os
import shutil
from contextlib import AbstractAsyncContextManager
from pathlib import Path

from evex.core.errors import EvexError
from evex.core.worktrees import Worktree
from evex.system.git import Git, read_config, read_control_file
from evex.system.locks import locked

# Kept beside a worktree's HEAD and index.
RECORD = "evex-worktree.json"
COPIED = "evex-copied"


def lock(path: Path, purpose: str = "") -> AbstractAsyncContextManager[None]:
    """The lock of a mirror or a worktree, each of which lies two levels below the workspace."""
    return locked(path.parents[1] / "control/locks" / f"git-{path.name}{purpose}.lock")


def admin_dir(worktree: Worktree) -> Path:
    return worktree.mirror / "worktrees" / worktree.path.name


def scratch_dir(worktree: Worktree) -> Path:
    """Where the worktree is built, and where its checks run. No agent is given it, so it never holds work."""
    return worktree.path.with_name(f"scratch-{worktree.path.name}")


def mirror_git(worktree: Worktree) -> Git:
    return Git(common_dir=worktree.mirror, object_format="sha256" if len(worktree.base_sha) == 64 else "sha1")


def worktree_git(worktree: Worktree, files: Path | None = None) -> Git:
    """Names every directory outright, so that the worktree's `.git` file is never followed."""
    return Git(
        common_dir=worktree.mirror,
        object_format=mirror_git(worktree).object_format,
        git_dir=admin_dir(worktree),
        work_tree=files or worktree.path,
    )


async def open_repository(common_dir: Path) -> Git:
    config = await read_config(common_dir)
    object_format = config.get("extensions.objectformat", ["sha1"])[-1]
    if config.get("extensions.refstorage", ["files"])[-1] != "files" or object_format not in ("sha1", "sha256"):
        raise EvexError(
            "REPOSITORY_UNSUPPORTED",
            f"{common_dir} is stored in a format that EVEX cannot use. "
            "Convert it with `git refs migrate --ref-format=files`, or clone it afresh.",
        )
    return Git(common_dir=common_dir, object_format=object_format)


def pointer(file: Path, prefix: str = "") -> Path | None:
    """Where a `.git`, `gitdir` or `commondir` file leads."""
    text = read_control_file(file)
    if not text or not text.startswith(prefix) or "\0" in text:
        return None
    return real(file.parent / text.removeprefix(prefix))


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # unlike Path.resolve, it does not raise on a loop of links


def damage(worktree: Worktree) -> str | None:
    """Why git must not be run in this worktree, if anything."""
    admin = admin_dir(worktree)
    if worktree.path.is_symlink() or not worktree.path.is_dir():
        return "the worktree was deleted or replaced"
    if admin.is_symlink() or pointer(admin / "commondir") != real(worktree.mirror):
        return "the worktree no longer belongs to its mirror"
    if pointer(worktree.path / ".git", "gitdir: ") != real(admin):
        return "the worktree's .git file was changed"
    return None


def checked_out_at(common_dir: Path, branch: str, *, bare: bool) -> Path | None:
    """The checkout that is on this branch, or in the middle of rebasing or bisecting it."""
    names = (f"ref: refs/heads/{branch}", f"refs/heads/{branch}", branch)
    for admin in [*([] if bare else [common_dir]), *common_dir.glob("worktrees/*")]:
        files = ("HEAD", "rebase-merge/head-name", "rebase-apply/head-name", "BISECT_START")
        if any(read_control_file(admin / file) in names for file in files):
            return (pointer(admin / "gitdir") or admin).parent
    return None


def remove_tree(path: Path) -> None:
    if path.is_symlink():
        path.unlink()
    elif path.exists():
        try:
            shutil.rmtree(path)
        except PermissionError:  # build tools leave read-only folders
            path.chmod(0o700)
            for parent, folders, _ in os.walk(path):
                for folder in (Path(parent, name) for name in folders):
                    if not folder.is_symlink():
                        folder.chmod(0o700)
            shutil.rmtree(path)
