-- The projections of ../0002_projections.sql. Keys sort by their bytes, as they do in SQLite.

CREATE TABLE cursors (
    name      TEXT PRIMARY KEY,
    size      BIGINT NOT NULL,
    leaf_hash BYTEA NOT NULL
);

-- Templates for index and head tables. They stay empty.
CREATE TABLE index_shape (
    key TEXT COLLATE "C",
    seq BIGINT,
    PRIMARY KEY (key, seq)
);

CREATE TABLE heads_shape (
    key       TEXT COLLATE "C" PRIMARY KEY,
    first_seq BIGINT NOT NULL,
    last_seq  BIGINT NOT NULL,
    count     BIGINT NOT NULL,
    UNIQUE (last_seq, key)
);

CREATE TABLE task_events (LIKE index_shape INCLUDING ALL);
CREATE TABLE chain_heads (LIKE heads_shape INCLUDING ALL);
CREATE TABLE session_events (LIKE index_shape INCLUDING ALL);
CREATE TABLE session_heads (LIKE heads_shape INCLUDING ALL);
CREATE TABLE marker_events (LIKE index_shape INCLUDING ALL);
CREATE TABLE marker_heads (LIKE heads_shape INCLUDING ALL);
CREATE TABLE lookups (LIKE index_shape INCLUDING ALL);
CREATE TABLE activity (LIKE heads_shape INCLUDING ALL);
