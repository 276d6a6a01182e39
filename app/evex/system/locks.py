"""Locks between processes. The kernel releases one when its holder crashes."""

import asyncio
import os
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager, suppress
from io import FileIO
from pathlib import Path
from weakref import WeakValueDictionary

from mcp_bridge.locking import take


class KeyedLocks:
    """A lock in memory for each key, kept for as long as anyone holds it or waits for it."""

    def __init__(self) -> None:
        self._locks: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()

    def __getitem__(self, key: Hashable) -> asyncio.Lock:
        return self._locks.setdefault(key, asyncio.Lock())


_queues = KeyedLocks()


def try_lock(path: Path) -> FileIO | None:
    """The open file that holds the lock, or None if another has it."""
    while True:
        try:
            file = FileIO(path, "a")
        except FileNotFoundError:
            path.parent.mkdir(parents=True, exist_ok=True)
            continue
        if not take(file.fileno()):
            file.close()
            return None
        # The last holder may have deleted the file since we opened it, and a lock on that excludes nobody.
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                return file
        file.close()


def unlock(file: FileIO) -> None:
    with file, suppress(PermissionError):  # Windows keeps a file that is open
        Path(file.name).unlink(missing_ok=True)


@asynccontextmanager
async def locked(path: Path) -> AsyncIterator[None]:
    """Exclude other tasks and other processes."""
    # Tasks of this process queue in memory, so only a lock held by another process is ever asked for twice.
    async with _queues[path]:
        while (file := await asyncio.to_thread(try_lock, path)) is None:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        try:
            yield
        finally:
            await asyncio.shield(asyncio.to_thread(unlock, file))
