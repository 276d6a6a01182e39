"""Boards in the database. Each change is stored with its events in one transaction."""

import json
import sqlite3
from contextlib import suppress
from functools import partial
from pathlib import Path

from pydantic import ValidationError

from evex.core.errors import EvexError, describe_faults
from evex.core.model import Json, read_stored
from evex.core.sizes import to_json
from evex.inbox.events import Events
from evex.system.database import FILE_NAME, Connection, Database, read_without_daemon
from evex.workboards import views
from evex.workboards.names import prefix
from evex.workboards.rules.board import SCHEMA_VERSION, Board
from evex.workboards.rules.states import BoardStatus

MAX_BOARD_BYTES = 4 * 2**20  # of what the host supplies


class BoardStore:
    def __init__(self, database: Database, events: Events) -> None:
        self._database = database
        self._events = events

    async def find(self, board_id: str) -> Board | None:
        def find(db: Connection) -> Board | None:
            row = db.execute("SELECT * FROM workboards WHERE id = ?", (board_id,)).fetchone()
            return _parse(row) if row else None

        return await self._database.read(find)

    async def load(self, board_id: str) -> Board:
        if board := await self.find(board_id):
            return board
        raise EvexError("WORKBOARD_NOT_FOUND", f"There is no board {board_id!r}. get_workboard with no id lists them.")

    async def save(self, board: Board, news: str | None = None) -> None:
        def save(db: Connection) -> None:
            if why := board.contradiction():
                raise RuntimeError(f"refusing to store a board in which {why}")
            summary = views.summary(board)
            facts = (board.id, board.project, board.status, board.working, board.updated_at, SCHEMA_VERSION)
            values = (*facts, to_json(summary), board.model_dump_json())
            db.execute("REPLACE INTO workboards VALUES (?, ?, ?, ?, ?, ?, ?, ?)", values)
            append = partial(self._events.append, db, project=board.project, subject=board.id)
            change = {name: summary[name] for name in ("status", "activity", "revision", "item_counts")}
            append(kind="WORKBOARD_CHANGED", data=change, news=False)
            if news:
                append(kind=news, data=summary | views.outcome(board), key=board.news_key)

        await self._database.write(save)

    async def set_aside(self, board_id: str, error: EvexError) -> None:
        """Stop waiting for a board that cannot be read. Its record stays as it is."""

        def set_aside(db: Connection) -> None:
            db.execute("UPDATE workboards SET working = 0 WHERE id = ?", (board_id,))
            (project,) = db.execute("SELECT project FROM workboards WHERE id = ?", (board_id,)).fetchone()
            data = {"workboard_id": board_id, "error": error.as_json()}
            self._events.append(db, project=project, subject=board_id, kind="WORKBOARD_UNREADABLE", data=data)

        await self._database.write(set_aside)

    async def summaries(self, status: BoardStatus | None, *, limit: int, offset: int) -> list[Json]:
        """Latest first. Archived boards appear only when they are asked for."""
        where = "status = :status" if status else "status != 'archived'"
        query = f"SELECT summary FROM workboards WHERE {where} ORDER BY updated_at DESC LIMIT :limit OFFSET :offset"
        values = {"status": status, "limit": limit, "offset": offset}
        return await self._database.read(lambda db: [json.loads(text) for (text,) in db.execute(query, values)])

    async def working(self, project: str | None = None) -> set[str]:
        query = "SELECT id FROM workboards WHERE working AND project = coalesce(?, project)"
        return await self._database.read(lambda db: {id for (id,) in db.execute(query, (project,))})


def open_boards(state_dir: Path) -> dict[str, Board | None]:
    """The active and paused boards by id, with None for one that cannot be read. This needs no daemon, and blocks."""
    rows = _read(state_dir, "SELECT * FROM workboards WHERE status IN ('active', 'paused')")
    boards: dict[str, Board | None] = dict.fromkeys(row["id"] for row in rows)
    for row in rows:
        with suppress(EvexError):
            boards[row["id"]] = _parse(row)
    return boards


def folder_prefixes(state_dir: Path) -> tuple[str, ...]:
    """How the worktrees' names begin, for each board that this database has or has pruned."""
    prefixes = [f"{prefix(row['id'])}-" for row in _read(state_dir, "SELECT id FROM workboards")]
    with suppress(EvexError):  # the table comes with a migration, which only a daemon runs
        prefixes += [row["folder_prefix"] for row in _read(state_dir, "SELECT folder_prefix FROM pruned_boards")]
    return tuple(prefixes)


def _read(state_dir: Path, query: str) -> list[sqlite3.Row]:
    try:
        return read_without_daemon(state_dir, lambda db: db.execute(query).fetchall())
    except sqlite3.DatabaseError as error:
        file = state_dir / FILE_NAME
        raise EvexError("STORAGE_FAILED", f"Cannot read the boards in {file}: {error}. Run `evex doctor`.") from None


def _parse(row: sqlite3.Row) -> Board:
    if row["schema_version"] != SCHEMA_VERSION:
        raise EvexError(
            "WORKBOARD_UNSUPPORTED_VERSION",
            f"The board {row['id']} was stored by a newer EVEX, and was left as it is. Upgrade EVEX.",
        )
    try:
        board = read_stored(Board, row["document"])
        if not (why := board.contradiction()):
            return board
    except ValidationError as error:
        why = describe_faults(error)
    raise EvexError(
        "WORKBOARD_CORRUPT",
        f"The stored board {row['id']} is damaged ({why}), and was left as it is. "
        "Its branches are untouched; create a new board for what remains.",
    )
