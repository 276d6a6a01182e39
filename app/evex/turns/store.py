"""Sessions and turns in the database. Each change is one transaction, with the event that tells of it."""

import json
import sqlite3
import time
from dataclasses import replace
from pathlib import Path
from typing import Any
from uuid import uuid4

from evex.core.backend import Report
from evex.core.errors import EvexError
from evex.core.model import Json
from evex.core.sizes import fitting_start, well_formed
from evex.inbox.events import Events
from evex.inbox.hosts import record_follower
from evex.system.database import Connection, Database
from evex.system.process_tree import new_mark
from evex.turns.records import Draft, Session, TextField, Turn, TurnRequest, TurnStatus

INLINE_BYTES = 24_000
_CHUNK_CHARS = 2**15
_JSON_COLUMNS = ("error", "usage", "totals", "details", "waiting", "agents")
_ONE_TURN = 'session_id = ? AND "index" = ?'


class TurnStore:
    def __init__(self, database: Database, events: Events) -> None:
        self._database = database
        self._events = events

    async def session(self, session_id: str) -> Session:
        return await self._database.read(lambda db: _session(db, session_id))

    async def sessions(self, *, limit: int, offset: int = 0, of_hosts: bool = False) -> list[Session]:
        among = "WHERE owner IS NULL" if of_hosts else ""
        query = f"SELECT * FROM sessions {among} ORDER BY updated_at DESC LIMIT ? OFFSET ?"
        return await self._database.read(lambda db: [Session(**_load(r)) for r in db.execute(query, (limit, offset))])

    async def turn(self, session_id: str, index: int) -> Turn:
        if found := await self._turns(_ONE_TURN, session_id, index):
            return found[0]
        last = (await self.session(session_id)).turns - 1
        raise EvexError("TURN_NOT_FOUND", f"That session has no turn {index}. Its turns are 0 to {last}.")

    async def turns(self, session_id: str, *, start: int, stop: int) -> list[Turn]:
        return await self._turns(
            'session_id = ? AND "index" >= ? AND "index" < ? ORDER BY "index"', session_id, start, stop
        )

    async def turn_by_key(self, owner_or_project: str, key: str) -> Turn | None:
        return next(iter(await self._turns("coalesce(owner, project) = ? AND key = ?", owner_or_project, key)), None)

    async def turns_of_owner(self, owner: str) -> list[Turn]:
        return await self._turns("owner = ? ORDER BY rowid", owner)

    async def unfinished(self) -> list[Turn]:
        return sorted(await self._turns("ended_at IS NULL"), key=lambda turn: turn.created_at)

    async def pending(self, project: str) -> set[str]:
        """The sessions of which a host has yet to hear."""
        turns = await self._turns("ended_at IS NULL AND project = ? AND +owner IS NULL", project)
        return {turn.session_id for turn in turns}

    async def counts(self) -> dict[str, int]:
        query = """SELECT
            count(*) AS sessions,
            coalesce(sum(turns), 0) AS turns,
            (SELECT count(*) FROM turns WHERE ended_at IS NULL AND status = 'queued') AS queued,
            (SELECT count(*) FROM turns WHERE ended_at IS NULL AND status = 'running') AS running
            FROM sessions"""
        return await self._database.read(lambda db: dict(db.execute(query).fetchone()))

    async def text(self, turn: Turn, field: TextField, *, offset: int = 0, max_chars: int) -> str:
        first, skipped = divmod(offset, _CHUNK_CHARS)
        last = (offset + max_chars) // _CHUNK_CHARS
        query = """SELECT text FROM texts
            WHERE session_id = ? AND turn = ? AND field = ? AND chunk BETWEEN ? AND ? ORDER BY chunk"""
        rows = await self._database.read(lambda db: db.execute(query, (*turn.id, field, first, last)).fetchall())
        return "".join(row["text"] for row in rows)[skipped : skipped + max_chars]

    async def result(self, turn: Turn) -> Json:
        output = await self.text(turn, "output", max_chars=INLINE_BYTES) if turn.output_chars else ""
        return turn.as_json(fitting_start(output, INLINE_BYTES))

    async def add(self, request: TurnRequest, draft: Draft) -> Turn:
        agent, cwd = draft.agent, draft.cwd

        def add(db: Connection) -> Turn:
            now = time.time()
            session = _session(db, request.session_id) if request.session_id else _new_session(db, request, cwd, now)
            agents = [*(name for name in session.agents if name != agent), agent]
            db.execute(
                "UPDATE sessions SET turns = turns + 1, updated_at = ?, agents = ? WHERE id = ?",
                (now, json.dumps(agents), session.id),
            )
            turn = Turn(
                session_id=session.id,
                index=session.turns,
                project=request.project,
                owner=request.owner,
                reader=request.host.connection_id if request.host else None,
                key=request.key,
                fingerprint=request.fingerprint,
                agent=agent,
                cwd=cwd,
                sandbox=draft.sandbox,
                model=draft.model,
                status="queued",
                mark=new_mark(turn=True),
                created_at=now,
                prompt_chars=len(request.text),
            )
            _insert(db, "turns", vars(turn))
            _add_text(db, turn, "prompt", request.text)
            if request.approved and request.approved.commit:
                request.approved.commit(db, turn)
            if request.host:
                record_follower(db, request.host, request.project, session.id)
            self._tell(db, turn, "TURN_QUEUED")
            return turn

        return await self._database.write(add)

    async def update(self, turn: Turn, **changes: Any) -> None:
        def update(db: Connection) -> None:
            _update(db, turn, changes)
            if "status" in changes:
                self._tell(db, replace(turn, **changes), "TURN_STARTED")

        await self._database.write(update)

    async def end(self, turn: Turn, status: TurnStatus, error: EvexError | None, report: Report | None = None) -> Turn:
        def end(db: Connection) -> Turn:
            changes: Json = {"status": status, "ended_at": time.time(), "details": turn.details, "waiting": None}
            if error:
                changes["error"] = {"code": error.code, "message": fitting_start(well_formed(error.message), 2000)}
            if report:
                changes |= {"exit_code": report.exit_code, "usage": report.usage, "totals": report.totals}
                changes |= {"output_chars": len(report.output), "stderr_chars": len(report.stderr)}
                changes["details"] = report.details
                _add_text(db, turn, "output", report.output)
                _add_text(db, turn, "stderr", report.stderr)
            _update(db, turn, changes)
            touch = "UPDATE sessions SET revision = revision + 1, updated_at = ? WHERE id = ?"
            db.execute(touch, (changes["ended_at"], turn.session_id))
            [ended] = _turns(db, _ONE_TURN, *turn.id)
            self._tell(db, ended, "TURN_ENDED", fitting_start(report.output, INLINE_BYTES) if report else "")
            return ended

        return await self._database.write(end)

    def _tell(self, db: Connection, turn: Turn, kind: str, output: str = "") -> None:
        self._events.append(
            db,
            project=turn.project,
            subject=turn.session_id,
            kind=kind,
            data=turn.as_json(output),
            news=turn.ended and turn.owner is None,
            key=turn.end_key if turn.ended else None,
            reader=turn.reader,
        )

    async def _turns(self, condition: str, *values: object) -> list[Turn]:
        return await self._database.read(lambda db: _turns(db, condition, *values))


def _turns(db: Connection, condition: str, *values: object) -> list[Turn]:
    return [Turn(**_load(row)) for row in db.execute(f"SELECT * FROM turns WHERE {condition}", values)]


def _session(db: Connection, session_id: str) -> Session:
    if row := db.execute("SELECT * FROM sessions WHERE id = ?", (session_id,)).fetchone():
        return Session(**_load(row))
    raise EvexError("SESSION_NOT_FOUND", f"There is no session {session_id[:100]!r}. Find its id with list_sessions.")


def _new_session(db: Connection, request: TurnRequest, cwd: Path, now: float) -> Session:
    session = Session(
        id=str(uuid4()),
        title=well_formed(request.prompt.lstrip()[:200].partition("\n")[0].strip()),
        cwd=cwd,
        owner=request.owner,
        created_at=now,
        updated_at=now,
        turns=0,
        revision=0,
        agents=[],
    )
    _insert(db, "sessions", vars(session))
    return session


def _add_text(db: Connection, turn: Turn, field: TextField, text: str) -> None:
    starts = enumerate(range(0, len(text), _CHUNK_CHARS))
    rows = ((*turn.id, field, chunk, well_formed(text[start : start + _CHUNK_CHARS])) for chunk, start in starts)
    db.executemany("INSERT INTO texts VALUES (?, ?, ?, ?, ?)", rows)


def _insert(db: Connection, table: str, values: Json) -> None:
    columns = ", ".join(f'"{name}"' for name in values)
    db.execute(f"INSERT INTO {table} ({columns}) VALUES ({', '.join('?' * len(values))})", _dump(values))


def _update(db: Connection, turn: Turn, changes: Json) -> None:
    assignments = ", ".join(f"{name} = ?" for name in changes)
    db.execute(f"UPDATE turns SET {assignments} WHERE {_ONE_TURN}", [*_dump(changes), *turn.id])


def _dump(values: Json) -> list[object]:
    return [
        json.dumps(value) if name in _JSON_COLUMNS else str(value) if name == "cwd" else value
        for name, value in values.items()
    ]


def _load(row: sqlite3.Row) -> Json:
    values = dict(row)
    decoded = {name: json.loads(values[name]) for name in _JSON_COLUMNS if name in values}
    return {**values, **decoded, "cwd": Path(values["cwd"])}
