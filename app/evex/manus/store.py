"""Calls in the database. Their task ids go no further than this package and the session's native id."""

from evex.core.model import read_stored
from evex.manus.rules.requests import ManusRequest
from evex.system.database import Connection, Database


def save_call(db: Connection, call: ManusRequest) -> None:
    keys = call.session_id, call.turn, call.watcher, call.state
    db.execute("REPLACE INTO manus_calls VALUES (?, ?, ?, ?, ?)", (*keys, call.model_dump_json()))


class ManusRequests:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def save(self, call: ManusRequest) -> None:
        await self._database.write(lambda db: save_call(db, call))

    async def watched_by(self, session_id: str, turn: int) -> ManusRequest | None:
        return await self._newest(session_id, "watcher = ?", turn)

    async def last_sent(self, session_id: str) -> ManusRequest | None:
        """How the task of a session stands while no turn is at work in it."""
        call = await self._newest(session_id, "state NOT IN (?, ?)", "cleared", "unsent")
        return call.after("leave") if call and call.can("leave") else call

    async def _newest(self, session_id: str, condition: str, *values: object) -> ManusRequest | None:
        query = f"SELECT record FROM manus_calls WHERE session_id = ? AND {condition} ORDER BY turn DESC LIMIT 1"
        row = await self._database.read(lambda db: db.execute(query, (session_id, *values)).fetchone())
        return read_stored(ManusRequest, row["record"]) if row else None
