-- Projections: `colibri replay` rebuilds every table here from the log.
-- Each groups events by a key. An index lists the events of each key; a head aggregates them.

-- How many events the projections hold, and the leaf hash of the last of them.
CREATE TABLE cursors (
    name      TEXT NOT NULL PRIMARY KEY,
    size      INTEGER NOT NULL,
    leaf_hash BLOB NOT NULL
) WITHOUT ROWID;

-- The thoughts of each task.
CREATE TABLE task_events (
    key TEXT NOT NULL,
    seq INTEGER NOT NULL,
    PRIMARY KEY (key, seq)
) WITHOUT ROWID;

-- Each task's head and length, from which its retention zones follow.
CREATE TABLE chain_heads (
    key       TEXT NOT NULL PRIMARY KEY,
    first_seq INTEGER NOT NULL,
    last_seq  INTEGER NOT NULL,
    count     INTEGER NOT NULL,
    UNIQUE (last_seq, key)
) WITHOUT ROWID;

-- The start, the members and the seal of each session.
CREATE TABLE session_events (
    key TEXT NOT NULL,
    seq INTEGER NOT NULL,
    PRIMARY KEY (key, seq)
) WITHOUT ROWID;

-- Each session's start and latest event.
CREATE TABLE session_heads (
    key       TEXT NOT NULL PRIMARY KEY,
    first_seq INTEGER NOT NULL,
    last_seq  INTEGER NOT NULL,
    count     INTEGER NOT NULL,
    UNIQUE (last_seq, key)
) WITHOUT ROWID;

-- Events about the log itself, by kind: keys, losses, holds, erasures and so on.
CREATE TABLE marker_events (
    key TEXT NOT NULL,
    seq INTEGER NOT NULL,
    PRIMARY KEY (key, seq)
) WITHOUT ROWID;

-- How many there are of each kind.
CREATE TABLE marker_heads (
    key       TEXT NOT NULL PRIMARY KEY,
    first_seq INTEGER NOT NULL,
    last_seq  INTEGER NOT NULL,
    count     INTEGER NOT NULL,
    UNIQUE (last_seq, key)
) WITHOUT ROWID;

-- Idempotency keys, imported ids, calls, a session's successors and a task's actions.
CREATE TABLE lookups (
    key TEXT NOT NULL,
    seq INTEGER NOT NULL,
    PRIMARY KEY (key, seq)
) WITHOUT ROWID;

-- Events by hour and kind.
CREATE TABLE activity (
    key       TEXT NOT NULL PRIMARY KEY,
    first_seq INTEGER NOT NULL,
    last_seq  INTEGER NOT NULL,
    count     INTEGER NOT NULL,
    UNIQUE (last_seq, key)
) WITHOUT ROWID;
