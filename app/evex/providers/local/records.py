"""Local Children in the database. Each function runs inside one of its reads or writes."""

import json
from collections.abc import Iterable, Sequence

from evex.core.missions import Child
from evex.core.ports import Sighting
from evex.system.database import Connection

OWNER_PREFIX = "child:"
_STATUSES = {"completed": "finished", "failed": "error", "timed_out": "error", "interrupted": "error"}


def status_of(turn_status: str) -> str:
    """In the words that a Main hears of any Child."""
    return _STATUSES.get(turn_status, turn_status)


def add_child(db: Connection, child: Child) -> None:
    upsert = "INSERT INTO children VALUES (?1, ?2, NULL) ON CONFLICT DO UPDATE SET record = ?2"
    db.execute(upsert, (child.id, child.model_dump_json(exclude_defaults=True)))


def child(db: Connection, child_id: str) -> Child | None:
    row = db.execute("SELECT record FROM children WHERE id = ?", (child_id,)).fetchone()
    return Child.model_validate_json(row[0]) if row else None


def settled_turn(db: Connection, child_id: str) -> str | None:
    key: str | None = db.execute("SELECT settled FROM children WHERE id = ?", (child_id,)).fetchone()[0]
    return key


def settle(db: Connection, child_id: str, turn_key: str | None) -> None:
    db.execute("UPDATE children SET settled = ? WHERE id = ?", (turn_key, child_id))


def has_mail(db: Connection, child_id: str, message_id: str) -> bool:
    return bool(
        db.execute("SELECT 1 FROM mail WHERE child_id = ? AND message_id = ?", (child_id, message_id)).fetchone()
    )


def add_mail(db: Connection, child_id: str, message_id: str, text: str) -> None:
    db.execute("INSERT OR IGNORE INTO mail VALUES (?, ?, ?)", (child_id, message_id, text))
    settle(db, child_id, None)


def unread_mail(db: Connection, child_id: str) -> dict[str, str]:
    query = "SELECT message_id, unread_text FROM mail WHERE child_id = ? AND unread_text IS NOT NULL ORDER BY rowid"
    return dict(db.execute(query, (child_id,)).fetchall())


def mark_read(db: Connection, child_id: str, message_ids: Iterable[str]) -> None:
    db.executemany("REPLACE INTO mail VALUES (?, ?, NULL)", [(child_id, message_id) for message_id in message_ids])
    settle(db, child_id, None)


def sightings(db: Connection, ids: Sequence[str] | None) -> list[Sighting]:
    among = "" if ids is None else "WHERE id IN (SELECT value FROM json_each(:ids))"
    latest = "SELECT status FROM turns WHERE owner = :prefix || children.id ORDER BY rowid DESC LIMIT 1"
    rows = db.execute(
        f"SELECT record, ({latest}), settled FROM children {among}", {"prefix": OWNER_PREFIX, "ids": json.dumps(ids)}
    )
    return [
        Sighting(child=Child.model_validate_json(record), status=status_of(status), settled=settled is not None)
        for record, status, settled in rows
        if status
    ]
