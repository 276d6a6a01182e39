"""The record of what was spent, and the seal that shows when the database has gone back in time.

The seal is a file with a copy of the ledger's last entry. An entry is committed first and sealed second, and nothing
is sent until both are done. So a ledger that is ahead of its seal is what a crash leaves, and the seal catches up. A
ledger that is behind was deleted or restored, and nothing is approved or spent until a person has repaired it.

Everything here runs on the database's thread, which also keeps the writes to the seal in order.
"""

import time
from pathlib import Path

from evex.core.errors import EvexError
from evex.core.model import Model, read_stored
from evex.system.database import Connection
from evex.system.files import write_durably

SEAL_NAME = "ledger.seal"
_REPAIR = "Nothing is approved or sent until the user runs `evex approve --repair-ledger` in a terminal."


class Entry(Model):
    number: int
    committed_cents: int
    reservation_count: int


_EMPTY = Entry(number=0, committed_cents=0, reservation_count=0)


class Ledger:
    def __init__(self, state_dir: Path) -> None:
        self._seal = state_dir / SEAL_NAME

    def totals(self, db: Connection) -> Entry:
        """The highest figures that the ledger or its seal shows."""
        known = [entry.model_dump() for entry in (_last(db), self._sealed()) if entry]
        return Entry(**{name: max(entry[name] for entry in known) for name in Entry.model_fields})

    def fault(self, db: Connection) -> EvexError | None:
        sealed, last = self._sealed(), _last(db)
        if sealed is None and self._seal.exists():
            code, what = "CORRUPT", f"{self._seal} is damaged"
        elif sealed is None:
            if last == _EMPTY:
                return None
            code, what = "LEDGER_MISSING", f"{self._seal} is missing"
        elif last.number < sealed.number:
            code, what = "LEDGER_MISSING", "the database was deleted, or replaced by an older copy"
        elif _last(db, up_to=sealed.number) != sealed or last.committed_cents < sealed.committed_cents:
            code, what = "CORRUPT", "the database and its seal disagree"
        else:
            return None
        return EvexError(f"CUMULATIVE_BUDGET_{code}", f"The record of spending is in doubt: {what}. {_REPAIR}")

    def seal(self, db: Connection) -> None:
        """Raise if the ledger is in doubt. Never call it after an `add` that is yet to be committed."""
        if fault := self.fault(db):
            raise fault
        if self._sealed() != _last(db):
            self.reseal(db)

    def reseal(self, db: Connection) -> None:
        try:
            write_durably(self._seal, _last(db).model_dump_json().encode())
        except OSError as error:
            raise EvexError(
                "STORAGE_FAILED", f"Cannot write {self._seal}: {error.strerror}. Check the free space."
            ) from None

    def add(self, db: Connection, reason: str, *, cents: int = 0, approval_id: str | None = None) -> None:
        before = self.totals(db)
        totals = before.number + 1, before.committed_cents + cents, before.reservation_count + bool(cents)
        db.execute("INSERT INTO ledger VALUES (?, ?, ?, ?, ?, ?)", (*totals, time.time(), reason, approval_id))

    def _sealed(self) -> Entry | None:
        try:
            return read_stored(Entry, self._seal.read_bytes())
        except (OSError, ValueError):
            return None


def _last(db: Connection, up_to: int = 2**62) -> Entry:
    query = f"SELECT {', '.join(Entry.model_fields)} FROM ledger WHERE number <= ? ORDER BY number DESC LIMIT 1"
    row = db.execute(query, (min(up_to, 2**62),)).fetchone()
    try:
        return Entry(**row) if row else _EMPTY
    except ValueError:
        return _EMPTY  # which no seal of a used ledger agrees with
