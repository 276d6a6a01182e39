"""The one SQLite database of the local path. A thread of its own runs all statements, in order."""

import asyncio
import sqlite3
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, closing
from io import FileIO
from pathlib import Path
from typing import TypeVar

from evex.core.errors import EvexError, Unavailable
from evex.system.locks import try_lock

T = TypeVar("T")
Connection = sqlite3.Connection

FILE_NAME = "evex.db"
MIGRATIONS = Path(__file__).with_name("migrations")
TAKEOVER_SEC = 5  # how long to wait for a daemon that is stopping


class Database:
    def __init__(self, migrations: Path = MIGRATIONS) -> None:
        self._migrations = migrations
        self._thread = ThreadPoolExecutor(1, "database")
        self._on_commit: list[Callable[[], None]] = []

    @asynccontextmanager
    async def opened(self, state_dir: Path) -> AsyncIterator[None]:
        self._path = state_dir / FILE_NAME
        self._loop = asyncio.get_running_loop()
        resources = ExitStack()
        try:
            await self._in_thread(lambda: self._open(resources))
            yield
        finally:
            await self._in_thread(resources.close)

    async def read(self, query: Callable[[Connection], T]) -> T:
        return await self._in_thread(lambda: query(self._connection))

    async def write(self, change: Callable[[Connection], T]) -> T:
        """Make the whole change durable, or none of it. It goes ahead even if the caller is cancelled."""

        def transaction() -> T:
            self._on_commit.clear()
            with self._connection as db:
                db.execute("BEGIN IMMEDIATE")
                result = change(db)
            for callback in self._on_commit:
                self._loop.call_soon_threadsafe(callback)
            return result

        return await self._in_thread(transaction)

    def after_commit(self, callback: Callable[[], None]) -> None:
        """From inside a `write`: call this on the event loop if the change is committed."""
        self._on_commit.append(callback)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.shield(self._loop.run_in_executor(self._thread, work))
        except sqlite3.DatabaseError as error:
            if type(error) not in (sqlite3.OperationalError, sqlite3.DatabaseError):
                raise  # a broken constraint or a mistake of ours, not a fault of the storage
            raise Unavailable(
                "STORAGE_FAILED",
                f"Cannot use {self._path}: {error}. Nothing was changed. "
                "Check the free space and the permissions; if the file is damaged, move it away.",
            ) from error

    def _open(self, resources: ExitStack) -> None:
        folder = self._path.parent
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.chmod(0o700)
            resources.enter_context(_own(folder))
            _create_private(self._path)
        except OSError as error:
            raise EvexError("STORAGE_FAILED", f"Cannot use {folder}: {error.strerror}. Change stateDir.") from None
        db = self._connection = resources.enter_context(closing(sqlite3.connect(self._path, isolation_level=None)))
        db.row_factory = sqlite3.Row
        self._migrate(db)
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA foreign_keys = ON")

    def _migrate(self, db: Connection) -> None:
        scripts = {path.stem: path for path in sorted(self._migrations.glob("*.sql"))}
        used = db.execute("SELECT 1 FROM sqlite_master WHERE name = 'migrations'").fetchone()
        applied = {name for (name,) in db.execute("SELECT name FROM migrations")} if used else set()
        if unknown := applied - scripts.keys():
            raise EvexError(
                "STATE_TOO_NEW",
                f"{self._path} was written by a newer EVEX (it has {max(unknown)}) and was left as it is. "
                "Upgrade EVEX, or use another stateDir.",
            )
        if not (due := [name for name in scripts if name not in applied]):
            return
        if applied:
            backup = self._path.with_name(f"{FILE_NAME}.before-{due[0]}")
            _create_private(backup)
            with closing(sqlite3.connect(backup)) as copy:
                db.backup(copy)
        steps = "".join(f"{scripts[name].read_text()};\nINSERT INTO migrations VALUES ('{name}');" for name in due)
        with db:
            db.executescript(f"BEGIN; CREATE TABLE IF NOT EXISTS migrations (name TEXT PRIMARY KEY); {steps}")


def read_without_daemon(state_dir: Path, query: Callable[[Connection], list[T]]) -> list[T]:
    """For commands that only look, whether or not a daemon owns the database. With none there is nothing. Blocks."""
    if not (file := state_dir / FILE_NAME).exists():
        return []
    with closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True)) as db:
        db.row_factory = sqlite3.Row
        return query(db)


def _own(folder: Path) -> FileIO:
    deadline = time.monotonic() + TAKEOVER_SEC
    while (lock := try_lock(folder / f"{FILE_NAME}.lock")) is None:
        if time.monotonic() > deadline:
            raise EvexError(
                "STATE_IN_USE", f"Another EVEX process owns {folder}. Stop it, or give this one another stateDir."
            )
        time.sleep(0.02)
    return lock


def _create_private(path: Path) -> None:
    if not path.exists():
        path.touch(0o600)
