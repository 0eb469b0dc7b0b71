-- Format 2.

-- A projection: tokens by quarter hour, prompt size, session, agent, source and model.
CREATE TABLE usage_sums (
    key                   TEXT NOT NULL PRIMARY KEY,
    first_seq             INTEGER NOT NULL,
    input_tokens          INTEGER NOT NULL,
    output_tokens         INTEGER NOT NULL,
    cache_read_tokens     INTEGER NOT NULL,
    cache_write_tokens    INTEGER NOT NULL,
    cache_write_1h_tokens INTEGER NOT NULL
) WITHOUT ROWID;

-- The tokenizer changed. Without its cursor, the search index is rebuilt.
DELETE FROM cursors WHERE name = 'search';

-- The last row of each commit holds its MAC. Format 1's INSERT, with three values, now fails.
ALTER TABLE events ADD COLUMN mac BLOB NOT NULL DEFAULT x'';

-- The chunks of large content, each a zstd frame. docs/retention.md specifies the encoding.
CREATE TABLE chunks (
    id   INTEGER PRIMARY KEY,
    body BLOB NOT NULL
);

-- The chunks of each encoded row of `contents`, in order.
CREATE TABLE chunk_refs (
    seq     INTEGER NOT NULL,
    ordinal INTEGER NOT NULL,
    chunk   INTEGER NOT NULL,
    PRIMARY KEY (seq, ordinal)
) WITHOUT ROWID;
CREATE INDEX chunk_referrers ON chunk_refs (chunk);

-- A cache that finds a recent chunk by its length and checksum. Every erasure clears it.
CREATE TABLE chunk_digests (
    digest INTEGER PRIMARY KEY,
    chunk  INTEGER NOT NULL
);

-- The encoded rows of `contents` whose state is `compressed`.
CREATE TABLE compressed_rows (
    seq INTEGER PRIMARY KEY
);

-- Finds holds without a scan or a projection: a record's first field starts with `a`.
CREATE INDEX control_events ON events (seq) WHERE substr(entry, 1, 3) != '{"a';

-- If content was only ever appended, no page holds a copy of a row. See colibri/content/space.py.
INSERT OR IGNORE INTO purges SELECT 'pages', 1
WHERE NOT EXISTS (SELECT 1 FROM placements) AND NOT EXISTS (
    SELECT 1 FROM events WHERE substr(entry, 1, 3) != '{"a' AND instr(entry, '"kind":"erasure"')
);

-- Every snapshot of 0.1.0 starts with a query in which this column is now ambiguous, so a process
-- that is still running cannot sign, save projections or misread format 2 as corruption.
ALTER TABLE cursors ADD COLUMN hashes BLOB;
