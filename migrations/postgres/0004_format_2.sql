-- Format 2.

-- A projection: tokens by quarter hour, prompt size, session, agent, source and model.
CREATE TABLE usage_sums (
    key                   TEXT COLLATE "C" PRIMARY KEY,
    first_seq             BIGINT NOT NULL,
    input_tokens          BIGINT NOT NULL,
    output_tokens         BIGINT NOT NULL,
    cache_read_tokens     BIGINT NOT NULL,
    cache_write_tokens    BIGINT NOT NULL,
    cache_write_1h_tokens BIGINT NOT NULL
);

-- The tokenizer changed. Without its cursor, the search index is rebuilt.
DELETE FROM cursors WHERE name = 'search';

-- The last row of each commit holds its MAC. Without a default, format 1's INSERT fails.
ALTER TABLE events ADD COLUMN mac BYTEA NOT NULL DEFAULT '';
ALTER TABLE events ALTER mac DROP DEFAULT;

-- A table in a logical replication publication cannot be updated without a primary key.
ALTER TABLE colibri ADD PRIMARY KEY (version);
ALTER TABLE tokens ADD PRIMARY KEY (version);
ALTER TABLE checkpoint ADD COLUMN id INTEGER PRIMARY KEY DEFAULT 1;

CREATE TABLE chunks (
    id   BIGINT PRIMARY KEY,
    body BYTEA NOT NULL
);
ALTER TABLE chunks ALTER body SET STATISTICS 0, ALTER body SET STORAGE EXTERNAL;

CREATE TABLE chunk_refs (
    seq     BIGINT,
    ordinal BIGINT,
    chunk   BIGINT NOT NULL,
    PRIMARY KEY (seq, ordinal)
);
CREATE INDEX chunk_referrers ON chunk_refs (chunk, seq);

CREATE TABLE chunk_digests (
    digest BIGINT PRIMARY KEY,
    chunk  BIGINT NOT NULL
);
ALTER TABLE chunk_digests ALTER digest SET STATISTICS 0;

CREATE TABLE compressed_rows (
    seq BIGINT PRIMARY KEY
);

CREATE INDEX control_events ON events (seq) WHERE substr(entry, 1, 3) != '{"a';

-- See ../0004_format_2.sql.
ALTER TABLE cursors ADD COLUMN hashes BYTEA;
