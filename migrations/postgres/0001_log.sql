-- The log and the content store on PostgreSQL: the tables of ../0001_log.sql, in a schema of
-- their own. Entries and content are UTF-8 in BYTEA, because TEXT cannot hold NUL.

-- Marks the schema as a store. Every snapshot holds a shared lock on it, so that a table is
-- swapped or dropped only between snapshots.
CREATE TABLE colibri (
    version INTEGER NOT NULL
);
INSERT INTO colibri VALUES (0);

-- The signer's latest checkpoint, for the servers that have no anchor directory.
CREATE TABLE checkpoint (
    note   TEXT,
    signer TEXT  -- the machine and the anchor directory
);
INSERT INTO checkpoint VALUES (NULL, NULL);

-- Access tokens, shared by all servers. An SQLite store keeps them in a file.
CREATE TABLE tokens (
    version  BIGINT NOT NULL,
    document BYTEA NOT NULL
);
INSERT INTO tokens VALUES (0, '{}');

CREATE TABLE events (
    seq    BIGINT PRIMARY KEY,
    entry  BYTEA NOT NULL,
    hashes BYTEA NOT NULL
);

CREATE FUNCTION refuse_change() RETURNS trigger LANGUAGE plpgsql
AS $$ BEGIN RAISE EXCEPTION 'the log is append-only'; END $$;

CREATE TRIGGER events_no_change BEFORE UPDATE OR DELETE OR TRUNCATE ON events
FOR EACH STATEMENT EXECUTE FUNCTION refuse_change();

CREATE FUNCTION announce() RETURNS trigger LANGUAGE plpgsql
AS $$ BEGIN PERFORM pg_notify(TG_TABLE_SCHEMA, ''); RETURN NULL; END $$;

CREATE TRIGGER events_announce AFTER INSERT ON events
FOR EACH STATEMENT EXECUTE FUNCTION announce();

CREATE TABLE contents (
    seq  BIGINT PRIMARY KEY,
    body BYTEA NOT NULL
);

CREATE TABLE blocks (
    id   BIGINT PRIMARY KEY,
    body BYTEA NOT NULL
);

-- The planner's statistics are samples, which would outlive an erasure.
ALTER TABLE contents ALTER body SET STATISTICS 0;
ALTER TABLE blocks ALTER body SET STATISTICS 0;

CREATE TABLE placements (
    id      BIGINT PRIMARY KEY,
    size    BIGINT NOT NULL,
    length  BIGINT NOT NULL,
    file    TEXT,
    start   BIGINT NOT NULL,
    members BYTEA NOT NULL
);

CREATE TABLE purges (
    place TEXT PRIMARY KEY,
    size  BIGINT NOT NULL
);
