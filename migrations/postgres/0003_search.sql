-- The search index: each record's set of words, without their order. Colibri splits the words.
CREATE TABLE search (
    seq   BIGINT PRIMARY KEY,
    words TSVECTOR NOT NULL
);

-- Every search reads the whole pending list, so it is kept short.
CREATE INDEX ON search USING gin (words) WITH (gin_pending_list_limit = 1024);

ALTER TABLE search ALTER words SET STATISTICS 0;
