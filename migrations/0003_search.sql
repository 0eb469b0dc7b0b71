-- The search index: a projection with its own cursor. For each record it holds the set of its
-- words, without their order and without the text. Colibri splits the words, not the tokenizer.
CREATE VIRTUAL TABLE search USING fts5 (
    words, content = '', columnsize = 0, detail = none, tokenize = 'ascii'
);

-- The index's postings, used to find an erased record's words without its content.
CREATE VIRTUAL TABLE search_postings USING fts5vocab (search, instance);
