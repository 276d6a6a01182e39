CREATE TABLE workboards (
    id TEXT PRIMARY KEY,
    project TEXT NOT NULL,
    status TEXT NOT NULL,
    working INTEGER NOT NULL, -- whether any item holds a lease
    updated_at REAL NOT NULL,
    schema_version INTEGER NOT NULL,
    summary TEXT NOT NULL, -- what lists show, so that they need not read the board
    document TEXT NOT NULL
);
CREATE INDEX workboards_by_time ON workboards (updated_at);
CREATE INDEX workboards_by_status ON workboards (status, updated_at);
CREATE INDEX workboards_working ON workboards (project) WHERE working;

CREATE TABLE recommendations (
    id TEXT PRIMARY KEY,
    project TEXT NOT NULL,
    request TEXT NOT NULL,
    result TEXT -- NULL until every agent has answered or failed
);
CREATE INDEX recommendations_unfinished ON recommendations (project) WHERE result IS NULL;
