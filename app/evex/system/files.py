"""Paths, files that must survive a crash whole, and files that only seem to be an agent's work."""

import asyncio
import errno
import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from evex.core.errors import EvexError, Unavailable


def write_durably(path: Path, content: bytes, *, replace: bool = True) -> None:
    """After a crash `path` holds all of the new content or none of it. Only its owner can read it."""
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", delete=False) as draft:
        try:
            draft.write(content)
            draft.flush()
            os.fsync(draft.fileno())
            (os.replace if replace else os.link)(draft.name, path)
        finally:
            Path(draft.name).unlink(missing_ok=True)
    sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    if os.name != "posix":  # only there can a folder be opened
        return
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


@asynccontextmanager
async def temporary_folder(parent: Path | None = None) -> AsyncIterator[Path]:
    folder = await asyncio.to_thread(tempfile.TemporaryDirectory, None, "evex-", parent, ignore_cleanup_errors=True)
    try:
        yield Path(await asyncio.to_thread(os.path.realpath, folder.name))
    finally:
        await asyncio.shield(asyncio.to_thread(folder.cleanup))


def storage_fault(error: Exception) -> EvexError | None:
    """The refusal to give, if the error comes from a disk that takes no more."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
        return Unavailable(
            "STORAGE_FAILED", f"EVEX could not write: {error.strerror}. Call again once its disk has room."
        )
    return None


def own_secret(path: Path) -> str:
    """Read the secret at `path`, making it first if there is none. Processes that race get the same one."""
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError):
            write_durably(path, secrets.token_hex(32).encode(), replace=False)
    return path.read_text().strip()


def is_placeholder(path: Path) -> bool:
    """To guard a missing path such as `.bashrc`, a sandbox mounts over an empty, read-only file that it makes there."""
    return (path.name.startswith(".") or path.parent.name == ".claude") and is_blank(path)


def is_blank(path: Path) -> bool:
    """Whether it is an empty, read-only file."""
    try:
        status = path.lstat()
    except OSError as error:
        return isinstance(error, FileNotFoundError)  # its command ended just after the caller saw it
    return stat.S_ISREG(status.st_mode) and not (status.st_size or status.st_mode & stat.S_IWUSR)


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # unlike Path.resolve, it does not raise on a loop of links


def is_inside(path: Path, folders: Iterable[Path]) -> bool:
    return any(map(path.is_relative_to, folders))


def outermost(paths: set[Path]) -> list[Path]:
    return sorted(path for path in paths if paths.isdisjoint(path.parents))


def remove_tree(path: Path) -> None:
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
    else:
        try:
            shutil.rmtree(path)
        except PermissionError:  # build tools leave read-only folders
            path.chmod(0o700)
            for parent, folders, _ in os.walk(path):
                for folder in (Path(parent, name) for name in folders):
                    if not folder.is_symlink():
                        folder.chmod(0o700)
            shutil.rmtree(path)
