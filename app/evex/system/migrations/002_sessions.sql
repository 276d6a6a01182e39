CREATE TABLE sessions (
    id TEXT PRIMARY KEY,
    title TEXT NOT NULL,
    cwd TEXT NOT NULL,
    owner TEXT,
    created_at REAL NOT NULL,
    updated_at REAL NOT NULL,
    turns INTEGER NOT NULL,
    revision INTEGER NOT NULL,  -- how many of them have ended
    agents TEXT NOT NULL        -- a JSON list; the latest turn's is last
);
CREATE INDEX sessions_by_time ON sessions (updated_at);

CREATE TABLE turns (
    session_id TEXT NOT NULL REFERENCES sessions,
    "index" INTEGER NOT NULL,
    project TEXT NOT NULL,
    owner TEXT,
    reader TEXT,
    key TEXT,
    fingerprint TEXT NOT NULL,
    agent TEXT NOT NULL,
    cwd TEXT NOT NULL,
    sandbox TEXT NOT NULL,
    model TEXT,
    status TEXT NOT NULL,
    mark INTEGER NOT NULL,
    continuity TEXT,
    native_id TEXT,
    created_at REAL NOT NULL,
    started_at REAL,
    ended_at REAL,
    exit_code INTEGER,
    error TEXT,
    usage TEXT,
    totals TEXT,
    prompt_chars INTEGER NOT NULL,
    output_chars INTEGER NOT NULL DEFAULT 0,
    stderr_chars INTEGER NOT NULL DEFAULT 0,
    UNIQUE (session_id, "index")
);
CREATE UNIQUE INDEX turns_by_key ON turns (coalesce(owner, project), key) WHERE key IS NOT NULL;
CREATE INDEX turns_by_owner ON turns (owner) WHERE owner IS NOT NULL;
CREATE INDEX turns_unfinished ON turns (project) WHERE ended_at IS NULL;

-- Prompts and output are kept in chunks, so that a page costs the same however long the whole is.
CREATE TABLE texts (
    session_id TEXT NOT NULL,
    turn INTEGER NOT NULL,
    field TEXT NOT NULL,
    chunk INTEGER NOT NULL,
    text TEXT NOT NULL,
    UNIQUE (session_id, turn, field, chunk)
);
