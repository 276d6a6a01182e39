CREATE TABLE children (
    id TEXT PRIMARY KEY,
    record TEXT NOT NULL,
    settled TEXT  -- the key of its latest turn, once that is accounted for
);

-- All that was sent to a local Child: its orders and, for a deputy, its Children's messages.
CREATE TABLE mail (
    child_id TEXT NOT NULL REFERENCES children,
    message_id TEXT NOT NULL,
    text TEXT NOT NULL,
    unread INTEGER NOT NULL,  -- until a turn has taken it
    UNIQUE (child_id, message_id)
);

CREATE INDEX events_to_mains ON events (project, id, key)
    WHERE kind IN ('RESULT', 'NEEDS_INPUT', 'NAVIGATION', 'RECOVERY_WAKE');
CREATE INDEX sessions_of_hosts ON sessions (updated_at) WHERE owner IS NULL;
