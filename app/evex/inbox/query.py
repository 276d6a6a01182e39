"""Finds, in the event log, what one call of `wait` should return."""

import json
import sqlite3
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from evex.core.errors import EvexError
from evex.core.host import Host
from evex.system.database import Connection

BATCH = 200
AMONG = "IN (SELECT value FROM json_each(?))"  # takes a `json_list`


@dataclass(frozen=True, kw_only=True)
class InboxQuery:
    """One look at the log for one host. It is set up on the event loop and runs in the database's thread."""

    host: Host
    ids: Collection[str] | None
    after: int | None
    busy: set[str]  # what is pending for any host
    shown: dict[str, int]
    in_flight: set[int]  # sent to some host, and not yet counted as received
    is_live: Callable[[Connection, str | None], bool]
    _mine: dict[str | None, bool] = field(default_factory=dict)

    def run(self, db: Connection) -> tuple[list[sqlite3.Row], set[str], int]:
        """The events to show, what the host has yet to hear of, and the id of the last event in the log."""
        found = sorted(self._of_subjects(db, self.ids)) if self.ids else self._of_project(db)
        chosen = json_list(islice(found, BATCH))
        rows = db.execute(f"SELECT * FROM events WHERE id {AMONG} ORDER BY id", (chosen,)).fetchall()
        return rows, self._pending(db), db.execute("SELECT coalesce(max(id), 0) FROM events").fetchone()[0]

    def _pending(self, db: Connection) -> set[str]:
        if self.ids:
            return self.busy.intersection(self.ids)
        query = f"SELECT subject, reader FROM followers WHERE subject {AMONG}"
        followers = dict(db.execute(query, (json_list(self.busy),)).fetchall())
        return {subject for subject in self.busy if self._is_mine(db, followers.get(subject))}

    def _of_project(self, db: Connection) -> Iterator[int]:
        again = self.after is not None
        wanted = "news" if again else "unread AND NOT watched" if self.host.whole_project else "unread"
        query = f"SELECT id, reader FROM events WHERE {wanted} AND project = ? AND id > ? ORDER BY id"
        for id, reader in db.execute(query, (self.host.project, self.after or 0)):
            if (again or id not in self.in_flight) and self._is_mine(db, reader):
                yield id

    def _of_subjects(self, db: Connection, subjects: Collection[str]) -> set[int]:
        found: set[int] = set()
        for subject in subjects:
            if (after := self.after) is None:
                rows = db.execute("SELECT id, reader FROM events WHERE unread AND subject = ? ORDER BY id", (subject,))
                unread = {id: reader for id, reader in rows if id not in self.in_flight}
                found.update(id for id, reader in unread.items() if reader == self.host.connection_id)
                if subject not in self.shown:
                    self.shown[subject] = self._start_of_watch(db, subject, min(unread, default=None))
                after = self.shown[subject]
            query = "SELECT id FROM events WHERE subject = ? AND id > ? AND news ORDER BY id LIMIT ?"
            found.update(id for (id,) in db.execute(query, (subject, after, BATCH)))
        return found

    def _start_of_watch(self, db: Connection, subject: str, first_unread: int | None) -> int:
        """Start at what nobody has read. If all is read and no more will come, tell a newcomer how it ended."""
        if first_unread:
            return first_unread - 1
        query = "SELECT * FROM events WHERE subject = ? AND news ORDER BY id DESC LIMIT 1"
        if (last := db.execute(query, (subject,)).fetchone()) is None:
            return 0
        if subject in self.busy or last["reader"] == self.host.connection_id:
            return int(last["id"])
        return int(last["id"] - json.loads(last["data"]).get("parts", 1))

    def _is_mine(self, db: Connection, reader: str | None) -> bool:
        if reader == self.host.connection_id or self.host.whole_project:
            return True
        if reader not in self._mine:
            row = db.execute("SELECT seen FROM readers WHERE id = ?", (reader,)).fetchone()
            came_before = row is None or row["seen"] <= self.host.since
            self._mine[reader] = came_before and not self.is_live(db, reader)
        return self._mine[reader]


def project_of_subject(db: Connection, subject: str) -> str:
    query = "SELECT project FROM followers WHERE subject = :id UNION ALL SELECT project FROM events WHERE subject = :id"
    if row := db.execute(query, {"id": subject}).fetchone():
        return str(row["project"])
    raise EvexError("ID_UNKNOWN", f"No session, Child or workboard has the id {subject!r}. Check it, or leave ids out.")


def json_list(values: Iterable[object]) -> str:
    return json.dumps(list(values))
