"""The search index on PostgreSQL's `tsvector` and GIN."""

from collections.abc import Iterator, Sequence

from colibri.store import schema
from colibri.store.search import Document, Match, Segment
from colibri.store.tables import get_staging_name

_OPERATORS = {"AND": " & ", "OR": " | ", "NOT": " & !"}
_SCAN_WINDOW_ROWS = 2000
_MIN_COMMON_MATCHES = 4
_MAX_DELETE_ROWS = 4096


class GinSegment(Segment):
    def add_documents(self, documents: Sequence[Document]) -> None:
        if documents:
            seqs, texts = zip(*documents, strict=True)
            self.conn.query(
                f"INSERT INTO {self.table}"
                " SELECT seq, array_to_tsvector(string_to_array(text, ' '))"
                " FROM unnest(?::bigint[], ?::text[]) AS added (seq, text)"
                " ON CONFLICT (seq) DO UPDATE SET words = excluded.words",
                (list(seqs), list(texts)),
            )

    def create_tables(self) -> None:
        for statement in schema.list_table_statements(self.conn, "search"):
            self.conn.query(statement.replace("search", self.table, 1))

    def drop_tables(self) -> None:
        self.conn.query(f"DROP TABLE IF EXISTS {self.table}, {get_staging_name(self.table)}")

    def get_size_bytes(self) -> int:
        return int(self.conn.query(f"SELECT pg_total_relation_size('{self.table}')")[0][0])

    def find_matches(self, match: Match, start: int, end: int, limit: int) -> list[int]:
        # GIN returns all matches unordered, and the planner has no token statistics. If the newest
        # rows show that matches are common, scan backwards instead of using the index.
        query = match.render_query("'", _OPERATORS)
        scan_condition = "CASE WHEN words @@ ?::tsquery THEN true END AND seq >= ? AND seq < ?"
        index_condition = "words @@ ?::tsquery AND seq + 0 >= ? AND seq + 0 < ?"

        def select_seqs(
            condition: str, order: str, low: int, high: int, max_rows: int
        ) -> list[int]:
            sql = f"SELECT seq FROM {self.table} WHERE {condition} ORDER BY {order} DESC LIMIT ?"
            return [seq for (seq,) in self.conn.query(sql, (query, low, high, max_rows))]

        middle = max(start, end - _SCAN_WINDOW_ROWS)
        matches = select_seqs(scan_condition, "seq", middle, end, limit)
        if len(matches) < limit and start < middle:
            plan = (
                (scan_condition, "seq")
                if len(matches) >= _MIN_COMMON_MATCHES
                else (index_condition, "seq + 0")
            )
            matches += select_seqs(*plan, start, middle, limit - len(matches))
        return matches

    def iterate_postings(self, start: int, end: int) -> Iterator[tuple[str, list[int]]]:
        for low in range(start, end, _SCAN_WINDOW_ROWS):
            yield from self.conn.query(
                f"SELECT token, array_agg(seq) FROM {self.table},"
                " unnest(tsvector_to_array(words)) token"
                " WHERE seq >= ? AND seq < ? GROUP BY token",
                (low, min(end, low + _SCAN_WINDOW_ROWS)),
            )

    def remove_documents(self, seqs: Sequence[int]) -> Iterator[None]:
        for start in range(0, len(seqs), _MAX_DELETE_ROWS):
            batch = list(seqs[start : start + _MAX_DELETE_ROWS])
            with self.conn.transaction():
                self.conn.query(f"DELETE FROM {self.table} WHERE seq = ANY (?::bigint[])", (batch,))
            yield
        yield from self.conn.rewrite_table(self.table)
