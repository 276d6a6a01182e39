"""Deletes sessions and events. Call all of this from inside a transaction."""

import time

from evex.system.database import Connection

# Any other task may still be at work, be waiting for an answer, or need reconciling.
_MANUS_IS_DONE = ("stopped", "failed", "not_found")


def is_needed(db: Connection, subject: str, before: float, *, owner: str | None = None) -> bool:
    """Whether the subject, or a session of the owner, has changed since `before`, is unread or is unfinished."""
    sessions = _sessions_of(db, owner)
    return _has_live_events(db, subject, before) or any(is_session_needed(db, id, before) for id in sessions)


def forget(db: Connection, subject: str, *, owner: str | None = None) -> None:
    """Delete the subject's events and the owner's sessions, whether or not they are needed."""
    for session_id in _sessions_of(db, owner):
        forget_session(db, session_id)
    db.execute("DELETE FROM events WHERE subject = ?", (subject,))
    db.execute("DELETE FROM followers WHERE subject = ?", (subject,))


def is_session_needed(db: Connection, session_id: str, before: float) -> bool:
    unfinished = """SELECT 1 FROM sessions WHERE id = :id AND updated_at >= :before
        UNION ALL SELECT 1 FROM turns WHERE session_id = :id AND ended_at IS NULL
        UNION ALL SELECT 1 FROM approvals
            WHERE state IN ('pending', 'approved') AND expires_at > :now AND instr(record, :id)"""
    if db.execute(unfinished, {"id": session_id, "before": before, "now": time.time()}).fetchone():
        return True
    last_sent = "SELECT state FROM manus_calls WHERE session_id = ? AND state != 'unsent' ORDER BY turn DESC LIMIT 1"
    call = db.execute(last_sent, (session_id,)).fetchone()
    if call and call["state"] not in _MANUS_IS_DONE:
        return True
    return _has_live_events(db, session_id, before)


def forget_session(db: Connection, session_id: str) -> None:
    for table in ("texts", "manus_calls", "turns"):
        db.execute(f"DELETE FROM {table} WHERE session_id = ?", (session_id,))
    db.execute("DELETE FROM sessions WHERE id = ?", (session_id,))
    forget(db, session_id)


def _sessions_of(db: Connection, owner: str | None) -> list[str]:
    return [id for (id,) in db.execute("SELECT DISTINCT session_id FROM turns WHERE owner = ?", (owner,))]


def _has_live_events(db: Connection, subject: str, before: float) -> bool:
    query = "SELECT 1 FROM events WHERE subject = ? AND (unread OR time >= ?)"
    return db.execute(query, (subject, before)).fetchone() is not None
