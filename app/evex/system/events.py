"""The one stored log of what happened. It serves `wait`, local inboxes and the dashboard."""

import asyncio
import json
import sqlite3
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from evex.core.model import Json
from evex.core.sizes import fitting_start, json_bytes, to_json, well_formed
from evex.system.database import Connection, Database

MAX_EVENT_BYTES = 28_000  # so that any event fits a reply, beside the list of what is pending


@dataclass(frozen=True, kw_only=True)
class Event:
    id: int
    time: float
    project: str
    subject: str  # a session, a Child or a workboard
    kind: str
    data: Json

    @classmethod
    def from_row(cls, row: sqlite3.Row) -> "Event":
        plain = {name: row[name] for name in ("id", "time", "project", "subject", "kind")}
        return cls(**plain, data=json.loads(row["data"]))


class Events:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._appended = asyncio.Event()

    def append(
        self,
        db: Connection,
        *,
        project: str,
        subject: str,
        kind: str,
        data: Json,
        news: bool = True,
        key: str | None = None,
        reader: str | None = None,
    ) -> bool:
        """Call inside the `write` that makes the change. Returns False if the subject already has this key.

        News is for `reader`, by default the connection that follows the subject.
        """
        if key is not None and self.find(db, project, subject, key):
            return False
        if news and reader is None:
            follower = db.execute("SELECT reader FROM followers WHERE subject = ?", (subject,)).fetchone()
            reader = follower and follower["reader"]
        for part in _parts(data):
            db.execute(
                "INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, 0)",
                (time.time(), project, subject, kind, well_formed(to_json(part)), key, news, reader, news),
            )
            key = None
        self._database.after_commit(self.wake)
        return True

    def find(self, db: Connection, project: str, subject: str, key: str) -> int | None:
        query = "SELECT id FROM events WHERE project = ? AND subject = ? AND key = ?"
        row = db.execute(query, (project, subject, key)).fetchone()
        return row["id"] if row else None

    def next_change(self) -> asyncio.Event:
        """Set by the next append. Take it before reading and wait on it after, and nothing slips between."""
        return self._appended

    def wake(self) -> None:
        self._appended.set()
        self._appended = asyncio.Event()


def whole_data(events: Iterable[Event]) -> Iterator[Json]:
    """The data of each append, with its parts joined again."""
    pieces = []
    for event in events:
        if "parts" not in event.data:
            yield event.data
            continue
        pieces.append(event.data["json"])
        if event.data["part"] == event.data["parts"]:
            yield json.loads("".join(pieces))
            pieces.clear()


def _parts(data: Json) -> list[Json]:
    """Data that is too large for one reply becomes several events, whose `json` fields join to it."""
    if json_bytes(data) <= MAX_EVENT_BYTES:
        return [data]
    text, start, pieces = to_json(data), 0, []
    while start < len(text):
        pieces.append(fitting_start(text[start : start + MAX_EVENT_BYTES], MAX_EVENT_BYTES - 100))
        start += len(pieces[-1])
    return [{"part": number, "parts": len(pieces), "json": piece} for number, piece in enumerate(pieces, 1)]
