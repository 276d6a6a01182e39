"""Prunes finished history. Each session, board or collection goes whole, in a transaction of its own."""

from collections.abc import Callable
from functools import partial

from evex.sessions.pruning import forget, forget_session, is_needed, is_session_needed
from evex.system.database import Connection, Database
from evex.workboards.names import prefix

_BATCH = 200
_CLOSED = "status IN ('completed', 'canceled', 'archived') AND NOT working"
_OLD_APPROVAL_EVENTS = """DELETE FROM events WHERE id IN (
    SELECT id FROM events WHERE kind IN ('APPROVAL_CHANGED', 'BUDGET_CHANGED') AND time < ? LIMIT ?)"""
_UNUSED_READERS = """DELETE FROM readers WHERE id IN (
    SELECT id FROM readers WHERE seen < ?
        AND id NOT IN (SELECT reader FROM followers)
        AND id NOT IN (SELECT reader FROM events WHERE unread AND reader IS NOT NULL)
        AND id NOT IN (SELECT reader FROM turns WHERE ended_at IS NULL AND reader IS NOT NULL)
    LIMIT ?)"""


async def prune_history(database: Database, before: float) -> None:
    await _prune_each(database, "sessions", "owner IS NULL AND updated_at < :before", before, _prune_session)
    await _prune_each(database, "workboards", f"{_CLOSED} AND updated_at < :before", before, _prune_board)
    await _prune_each(database, "recommendations", "result IS NOT NULL", before, _prune_collection)
    for statement in (_OLD_APPROVAL_EVENTS, _UNUSED_READERS):
        deleted = _BATCH
        while deleted == _BATCH:
            deleted = await database.write(partial(_delete_batch, statement, before))


async def _prune_each(
    database: Database, table: str, finished: str, before: float, prune: Callable[[Connection, str, float], None]
) -> None:
    def next_batch(after: str, db: Connection) -> list[str]:
        query = f"SELECT id FROM {table} WHERE id > :after AND {finished} ORDER BY id LIMIT {_BATCH}"
        return [id for (id,) in db.execute(query, {"after": after, "before": before})]

    def prune_one(id: str, db: Connection) -> None:
        # It may have been taken up again since it was listed.
        if db.execute(f"SELECT 1 FROM {table} WHERE id = :id AND {finished}", {"id": id, "before": before}).fetchone():
            prune(db, id, before)

    last = ""
    while ids := await database.read(partial(next_batch, last)):
        for id in ids:
            await database.write(partial(prune_one, id))
        last = ids[-1]


def _prune_session(db: Connection, id: str, before: float) -> None:
    if not is_session_needed(db, id, before):
        forget_session(db, id)


def _prune_board(db: Connection, id: str, before: float) -> None:
    if not is_needed(db, id, before, owner=id):
        forget(db, id, owner=id)
        db.execute("DELETE FROM workboards WHERE id = ?", (id,))
        db.execute("REPLACE INTO pruned_boards VALUES (?)", (f"{prefix(id)}-",))


def _prune_collection(db: Connection, id: str, before: float) -> None:
    if not is_needed(db, id, before, owner=id):
        forget(db, id, owner=id)
        db.execute("DELETE FROM recommendations WHERE id = ?", (id,))


def _delete_batch(statement: str, before: float, db: Connection) -> int:
    return db.execute(statement, (before, _BATCH)).rowcount
