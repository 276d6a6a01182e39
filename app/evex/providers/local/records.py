"""Local Children in the database. Each function runs inside one of its reads or writes."""

import json
from collections.abc import Collection, Mapping, Sequence

from evex.core.backend import USAGE_FIELDS
from evex.core.missions import Child
from evex.core.model import read_stored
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
    return read_stored(Child, row[0]) if row else None


def settled_turn(db: Connection, child_id: str) -> str | None:
    key: str | None = db.execute("SELECT settled FROM children WHERE id = ?", (child_id,)).fetchone()[0]
    return key


def settle(db: Connection, child_id: str, turn_key: str | None) -> None:
    db.execute("UPDATE children SET settled = ? WHERE id = ?", (turn_key, child_id))


def has_mail(db: Connection, child_id: str, message_id: str) -> bool:
    return bool(
        db.execute("SELECT 1 FROM mail WHERE child_id = ? AND message_id = ?", (child_id, message_id)).fetchone()
    )


def add_mail(db: Connection, child_id: str, mail: Mapping[str, str], *, unread: bool) -> None:
    """`mail` maps ids to texts. What has been read stays so."""
    upsert = "INSERT INTO mail VALUES (?, ?, ?, ?4) ON CONFLICT DO UPDATE SET unread = unread AND ?4"
    db.executemany(upsert, [(child_id, message_id, text, unread) for message_id, text in mail.items()])


def mail(db: Connection, child_id: str, *, only_unread: bool) -> dict[str, str]:
    query = "SELECT message_id, text FROM mail WHERE child_id = ? AND unread >= ? ORDER BY rowid"
    return dict(db.execute(query, (child_id, only_unread)).fetchall())


def sightings(db: Connection, ids: Sequence[str] | None, waiting: Collection[str | None] = ()) -> list[Sighting]:
    """`waiting` has the owners whose turn has no slot yet. Any other queued turn is about to run."""
    among = "" if ids is None else "WHERE children.id IN (SELECT value FROM json_each(:ids))"
    totals = ", ".join(f"sum(json_extract(usage, '$.{name}'))" for name in USAGE_FIELDS)
    # Beside a lone max(), SQLite takes the plain columns from the row that has it: the latest turn.
    query = f"""SELECT record, settled IS key, owner, status, coalesce(ended_at, started_at, created_at),
        max(turns.rowid), {totals}
        FROM children CROSS JOIN turns ON owner = :prefix || children.id {among} GROUP BY children.id"""
    return [
        Sighting(
            child=read_stored(Child, record),
            status="running" if status == "queued" and owner not in waiting else status_of(status),
            settled=bool(settled),
            updated_at=time,
            usage={name: total for name, total in zip(USAGE_FIELDS, usage, strict=True) if total is not None},
        )
        for record, settled, owner, status, time, _, *usage in db.execute(
            query, {"prefix": OWNER_PREFIX, "ids": json.dumps(ids)}
        )
    ]
