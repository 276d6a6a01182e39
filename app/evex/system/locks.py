import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from weakref import WeakValueDictionary

from filelock import AsyncFileLock

_queues: WeakValueDictionary[Path, asyncio.Lock] = WeakValueDictionary()


@asynccontextmanager
async def locked(path: Path) -> AsyncIterator[None]:
    """Exclude other tasks and other processes. The kernel releases the lock if its holder crashes."""
    # Tasks of this process queue in memory, so only a lock held by another process is ever asked for twice.
    async with _queues.setdefault(path, asyncio.Lock()), AsyncFileLock(path, poll_interval=0.02):
        yield
