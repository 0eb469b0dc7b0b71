-- The log and the content store: the source of truth. docs/format.md specifies the encoding.

CREATE TABLE events (
    seq    INTEGER PRIMARY KEY,
    entry  TEXT NOT NULL,  -- canonical JSON, exactly as it was hashed
    hashes BLOB NOT NULL   -- its leaf hash, then each tree node that it completes, lowest first
);

CREATE TRIGGER events_no_update BEFORE UPDATE ON events
BEGIN SELECT RAISE(ABORT, 'the log is append-only'); END;

CREATE TRIGGER events_no_delete BEFORE DELETE ON events
BEGIN SELECT RAISE(ABORT, 'the log is append-only'); END;

-- Plain content, as UTF-8.
CREATE TABLE contents (
    seq  INTEGER PRIMARY KEY,
    body TEXT NOT NULL
);

-- Compressed content: gzip blocks of many records. docs/retention.md specifies the encoding.
CREATE TABLE blocks (
    id   INTEGER PRIMARY KEY,
    body BLOB NOT NULL
);

-- Which records each block holds, and where it is: in `blocks`, or in an archive file.
CREATE TABLE placements (
    id      INTEGER PRIMARY KEY,  -- the `seq` of its first record
    size    INTEGER NOT NULL,     -- bytes of content
    length  INTEGER NOT NULL,     -- bytes of gzip
    file    TEXT,
    start   INTEGER NOT NULL,
    members BLOB NOT NULL         -- each record's `seq` minus `id`, as 16 bits, little-endian
);

-- Erasure events before `size` have no bytes left in this location: `database` or `archives`.
CREATE TABLE purges (
    place TEXT NOT NULL PRIMARY KEY,
    size  INTEGER NOT NULL
) WITHOUT ROWID;
