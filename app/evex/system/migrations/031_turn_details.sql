-- What a backend reports besides its output, as JSON.
ALTER TABLE turns ADD COLUMN details TEXT NOT NULL DEFAULT 'null';
