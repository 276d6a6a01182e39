CREATE TABLE approvals (
    id TEXT PRIMARY KEY,
    bundle TEXT NOT NULL,
    state TEXT NOT NULL,
    digest TEXT NOT NULL,
    expires_at REAL NOT NULL,
    record TEXT NOT NULL
);
CREATE INDEX approvals_by_bundle ON approvals (bundle);
CREATE INDEX approvals_by_state ON approvals (state);

-- A row for each use or withdrawal of approvals. Each carries the totals so far.
CREATE TABLE ledger (
    number INTEGER PRIMARY KEY,
    committed_cents INTEGER NOT NULL,
    reservation_count INTEGER NOT NULL,
    at REAL NOT NULL,
    reason TEXT NOT NULL,
    approval_id TEXT UNIQUE
);

-- A row for each approved POST to Manus.
CREATE TABLE manus_calls (
    session_id TEXT NOT NULL,
    turn INTEGER NOT NULL,
    watcher INTEGER NOT NULL,  -- the turn that reads the outcome: the same one, or a later one that reconciles
    state TEXT NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (session_id, turn)
) WITHOUT ROWID;
