-- What the next daemon needs to run a turn that has not begun, as JSON.
ALTER TABLE turns ADD COLUMN waiting TEXT NOT NULL DEFAULT 'null';
