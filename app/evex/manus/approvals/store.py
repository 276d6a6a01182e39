"""Approvals in the database. Call all of this from inside a transaction."""

from collections.abc import Iterable, Iterator

from evex.core.errors import EvexError
from evex.core.model import read_stored
from evex.inbox.events import Events
from evex.manus.rules.approvals import Approval
from evex.system.database import Connection

OPEN = "state IN ('pending', 'approved')"


def select(db: Connection, condition: str, *values: object, newest_first: bool = False) -> Iterator[Approval]:
    query = f"SELECT id, record FROM approvals WHERE {condition} ORDER BY rowid {'DESC' if newest_first else ''}"
    for row in db.execute(query, values):
        try:
            yield read_stored(Approval, row["record"])
        except ValueError:
            raise EvexError(
                "APPROVAL_CORRUPT", f"The record of approval {row['id']} is damaged. Restore the database."
            ) from None


def one(db: Connection, approval_id: str) -> Approval:
    for approval in select(db, "id = ?", approval_id):
        return approval
    raise EvexError("APPROVAL_NOT_FOUND", f"There is no approval {approval_id[:100]!r}. List them to find its id.")


def bundle_of(db: Connection, approval_id: str) -> list[Approval]:
    """Only its open part, if it has one: a caller that names approvals by id can use a part of a bundle."""
    bundle = one(db, approval_id).bundle
    return list(select(db, f"bundle = ? AND +{OPEN}", bundle)) or list(select(db, "bundle = ?", bundle))


def save(db: Connection, events: Events, approvals: Iterable[Approval]) -> None:
    statement = """INSERT INTO approvals VALUES (?, ?, ?, ?, ?, ?)
        ON CONFLICT (id) DO UPDATE SET state = excluded.state, record = excluded.record"""
    changed = {}
    for each in approvals:
        keys = each.id, each.bundle, each.state, each.scope.payload_sha256, each.expires_at
        db.execute(statement, (*keys, each.model_dump_json()))
        changed[each.bundle] = each
    for bundle, each in changed.items():
        data = {"state": each.state}
        events.append(db, project=each.project, subject=bundle, kind="APPROVAL_CHANGED", data=data, news=False)
