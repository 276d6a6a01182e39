CREATE TABLE events (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    time REAL NOT NULL,
    project TEXT NOT NULL,
    subject TEXT NOT NULL,
    kind TEXT NOT NULL,
    data TEXT NOT NULL,
    key TEXT,
    news INTEGER NOT NULL,   -- whether `wait` returns it
    reader TEXT,             -- the connection that it is news for
    unread INTEGER NOT NULL,
    watched INTEGER NOT NULL -- whether a watcher of the whole project has received it
);
CREATE UNIQUE INDEX events_by_key ON events (project, subject, key) WHERE key IS NOT NULL;
CREATE INDEX events_by_subject ON events (subject, id);
CREATE INDEX events_by_project ON events (project, id) WHERE news;
CREATE INDEX events_unread ON events (project, id) WHERE unread;
CREATE INDEX events_unread_by_subject ON events (subject, id) WHERE unread;
CREATE INDEX events_unwatched ON events (project, id) WHERE unread AND NOT watched;

-- The connection that last gave a subject work.
CREATE TABLE followers (
    subject TEXT PRIMARY KEY,
    project TEXT NOT NULL,
    reader TEXT NOT NULL
) WITHOUT ROWID;

CREATE TABLE readers (
    id TEXT PRIMARY KEY,
    pid INTEGER,
    seen REAL NOT NULL
) WITHOUT ROWID;
