"""The search index on SQLite's FTS5."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from hashlib import sha256
from itertools import islice

import msgspec

from colibri.core.errors import StorageError
from colibri.core.logs import get_logger
from colibri.store import schema
from colibri.store.search import Document, Match, Segment

logger = get_logger("store")

_OPERATORS = {"AND": " AND ", "OR": " OR ", "NOT": " NOT "}
_MAX_SCAN_ROWS = 100_000
_MAX_DELETE_ROWS = 1024
_MAX_DIGEST_ROWS = 256
_MAX_MERGE_PAGES = 256
_STRUCTURE_ROWID = 10
"""The row of `search_data` that lists FTS5's b-trees, level by level."""

_parse_seqs = msgspec.json.Decoder(list[int]).decode


class Fts5Segment(Segment):
    def add_documents(self, documents: Sequence[Document]) -> None:
        self.conn.insert_rows(f"{self.table} (rowid, words)", "?,?", documents)

    def create_tables(self) -> None:
        table = self.table
        schema.recreate_table(self.conn, "search", table)
        self.conn.query(f"DROP TABLE IF EXISTS {table}_postings")
        self.conn.query(
            f"CREATE VIRTUAL TABLE {table}_postings USING fts5vocab ({table}, instance)"
        )

    def drop_tables(self) -> None:
        # FTS5 cannot drop a table whose configuration is unreadable, so repair that first.
        table, query = self.table, self.conn.query
        try:
            query(f"CREATE TABLE IF NOT EXISTS {table}_config (k PRIMARY KEY, v)")
            query(f"CREATE TABLE IF NOT EXISTS {table}_data (id INTEGER PRIMARY KEY, block)")
            query(f"REPLACE INTO {table}_config VALUES ('version', 4)")
            query(f"REPLACE INTO {table}_data VALUES (?, zeroblob(7))", (_STRUCTURE_ROWID,))
        except StorageError as error:
            logger.debug("Cannot repair the FTS5 configuration before dropping it: %s", error)
        for suffix in "", "_config", "_data", "_idx", "_postings":
            query(f"DROP TABLE IF EXISTS {table}{suffix}")

    def get_size_bytes(self) -> int:
        return int(self.conn.query(f"SELECT total(length(block)) FROM {self.table}_data")[0][0])

    def compute_digest(self) -> bytes:
        conn, table, digest = self.conn, self.table, sha256()
        conn.query("SAVEPOINT flush")  # FTS5 writes its buffered documents at a savepoint
        conn.query("RELEASE flush")
        names = [table + suffix for suffix in ("", "_config", "_idx", "_data")]
        definitions = conn.query("SELECT sql FROM sqlite_master WHERE name IN (?,?,?,?)", names)
        digest.update(msgspec.msgpack.encode(sorted(definitions)))
        for name in names[1:]:
            rows = conn.stream_rows(f"SELECT * FROM {name}")
            while batch := list(islice(rows, _MAX_DIGEST_ROWS)):
                digest.update(msgspec.msgpack.encode((name, batch)))
        return digest.digest()

    def has_valid_pages(self) -> bool:
        tables = f"{self.table}_data", f"{self.table}_idx"
        return not any(self.conn.check_table_integrity(table, indexes=False) for table in tables)

    def find_matches(self, match: Match, start: int, end: int, limit: int) -> list[int]:
        rows = self.conn.query(
            f"SELECT rowid FROM {self.table} WHERE {self.table} MATCH ?"
            " AND rowid >= ? AND rowid < ? ORDER BY rowid DESC LIMIT ?",
            (match.render_query('"', _OPERATORS), start, end, limit),
        )
        return [seq for (seq,) in rows]

    def iterate_postings(self, start: int, end: int) -> Iterator[tuple[str, list[int]]]:
        return self._scan_postings("doc >= ? AND doc < ?", start, end)

    def _scan_postings(
        self, condition: str, *parameters: object
    ) -> Iterator[tuple[str, list[int]]]:
        """Yield the postings that satisfy `condition`. This always scans the whole segment."""
        for token, seqs in self.conn.stream_rows(
            f"SELECT term, group_concat(doc) FROM {self.table}_postings"
            f" WHERE {condition} GROUP BY term",
            parameters,
        ):
            yield token, _parse_seqs(f"[{seqs}]")

    def remove_documents(self, seqs: Sequence[int]) -> Iterator[None]:
        # Deleting from a contentless FTS5 table requires the row's tokens.
        table = self.table
        for start in range(0, len(seqs), _MAX_SCAN_ROWS):
            batch = seqs[start : start + _MAX_SCAN_ROWS]
            documents = self._read_documents(
                "doc BETWEEN ? AND ? AND doc IN (SELECT value FROM json_each(?))",
                batch[0],
                batch[-1],
                msgspec.json.encode(batch).decode(),
            )
            for first in range(0, len(documents), _MAX_DELETE_ROWS):
                rows = documents[first : first + _MAX_DELETE_ROWS]
                with self.conn.transaction():
                    self.conn.insert_rows(f"{table} ({table}, rowid, words)", "'delete',?,?", rows)
                yield
        yield from self._merge_all_btrees()
        with self.conn.transaction():
            if self._has_delete_markers():
                documents = self._read_documents("true")
                self.drop_tables()
                self.create_tables()
                self.add_documents(documents)
            else:
                self._copy_to_new_pages()
        yield

    def _read_documents(self, condition: str, *parameters: object) -> list[Document]:
        tokens: defaultdict[int, list[str]] = defaultdict(list)
        for token, seqs in self._scan_postings(condition, *parameters):
            for seq in seqs:
                tokens[seq].append(token)
        return [(seq, " ".join(tokens[seq])) for seq in sorted(tokens)]

    def _merge_all_btrees(self) -> Iterator[None]:
        # A delete marker contains the token until FTS5 has merged all its b-trees into one. A
        # negative page count starts that merge, and a positive one continues it.
        table, pages, change_count = self.table, -_MAX_MERGE_PAGES, 2
        while change_count >= 2:
            with self.conn.transaction():
                before = self._count_changes()
                self.conn.query(f"INSERT INTO {table} ({table}, rank) VALUES ('merge', ?)", [pages])
                pages, change_count = _MAX_MERGE_PAGES, self._count_changes() - before
            yield

    def _copy_to_new_pages(self) -> None:
        # A page's free space can retain bytes of rows moved out of it. Only freed pages are
        # overwritten, so free them all.
        for table in f"{self.table}_data", f"{self.table}_idx":
            self.conn.query(f"CREATE TABLE search_copy AS SELECT * FROM {table}")
            self.conn.query(f"DELETE FROM {table}")
            self.conn.query(f"INSERT INTO {table} SELECT * FROM search_copy")
            self.conn.query("DROP TABLE search_copy")

    def _count_changes(self) -> int:
        return int(self.conn.query("SELECT total_changes()")[0][0])

    def _has_delete_markers(self) -> bool:
        # FTS5 drops delete markers only when it merges into its top level. A small table can end up
        # below that level, which is then empty and is encoded as two zero bytes.
        sql = f"SELECT {self.conn.cast_to_bytes('block')} FROM {self.table}_data WHERE id = ?"
        return all(block.endswith(b"\0\0") for (block,) in self.conn.query(sql, [_STRUCTURE_ROWID]))
