"""SQLite-specific SQL: schema validation, and reclaiming free pages, page slack and the WAL."""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cache

from colibri.store import tables
from colibri.store.connection import Connection
from colibri.store.files import translate_file_errors
from colibri.store.schema import list_statements
from colibri.store.sqlite.driver import sqlite3

_MAX_VACUUM_PAGES = 2048
_MAX_BATCH_ROWS = 4096
_MAX_BATCH_BYTES = 4 << 20
_CHECKPOINT_BUSY_TIMEOUT_MS = 100
_ROW_OVERHEAD_BYTES = 16
_PAGE_OVERHEAD_FACTOR = 1.5
_MAX_REMOVED_FRACTION = 1 / 8
_MIN_ROWID = -(2**63)
_SELECT_SCHEMA_OBJECTS = "SELECT type, name, tbl_name, sql FROM sqlite_master WHERE sql IS NOT NULL"


class SqliteDialect(Connection):
    migrations = ""
    text_parameter = "CAST(? AS TEXT)"
    removes_in_place = True
    # Text never equals a blob, and `typeof` does not load the value.
    live_row_sql = "(typeof(body) != 'blob' OR body != zeroblob(length(body)))"

    _validated_schema_version: object = None

    def find_foreign_object(self) -> str | None:
        # A trigger could drop an acknowledged record, and a redefined table or an added index
        # could make two queries return inconsistent rows. Missing objects are not reported.
        version = self.query("PRAGMA schema_version")
        if version != self._validated_schema_version:
            self._validated_schema_version = None
            statements = list_statements(self, self.query("PRAGMA user_version")[0][0] or None)
            expected = _build_definitions(tuple(statements))
            for kind, name, table, sql in self.query(_SELECT_SCHEMA_OBJECTS):
                if str(table).lower() in expected and _normalize_sql(str(sql)) != expected.get(
                    name
                ):
                    return f"the {kind} {name!r:.80}"
            self._validated_schema_version = version
        return None

    def drop_projection(self, table: str) -> None:
        # A projection has no content, and zeroing its pages would need their size in memory.
        self.query("PRAGMA secure_delete=FAST")
        try:
            super().drop_projection(table)
        finally:
            self.query("PRAGMA secure_delete=ON")

    def check_table_integrity(self, table: str, *, indexes: bool) -> str | None:
        result = self.query(f"PRAGMA {'integrity' if indexes else 'quick'}_check({table})")[0][0]
        return None if result == "ok" else " ".join(result.split())[:200]

    def get_size_bytes(self) -> int:
        return int(self.query("PRAGMA page_count")[0][0] * self.query("PRAGMA page_size")[0][0])

    def describe_backend(self) -> str:
        journal = self.query("PRAGMA journal_mode")[0][0]
        return (
            f"SQLite {sqlite3.sqlite_version}, {'WAL' if journal == 'wal' else 'rollback journal'}"
        )

    def cast_to_bytes(self, column: str) -> str:
        return f"ifnull(CAST({column} AS BLOB), x'')"

    def build_contains_sql(self, column: str) -> str:
        return f"instr(CAST({column} AS BLOB), ?)"

    def build_concat_sql(self, column: str) -> str:
        return f"group_concat({column})"

    def list_tables(self) -> list[str]:
        return [name for (name,) in self.query("SELECT name FROM sqlite_master WHERE type='table'")]

    def get_free_bytes(self) -> int:
        import shutil  # not imported by a hook process

        with translate_file_errors(f"read the free space for {self.store}"):
            return shutil.disk_usage(self.store.address).free

    def remove_rows(self, table: str, condition: str, parameters: Sequence[object]) -> None:
        # A blob of the same length has the same cell size, so SQLite overwrites the cell.
        zeros = f"zeroblob(length({self.cast_to_bytes('body')}))"
        self.query(f"UPDATE {table} SET body = {zeros} WHERE {condition}", parameters)

    def delete_removed_rows(self, table: str) -> Iterator[None]:
        end, has_more = _MIN_ROWID, True
        while has_more:
            with self.transaction():
                start, (end, has_more) = end, self._find_batch_end(table, end)
                condition = f"rowid > ? AND rowid <= ? AND NOT {self.live_row_sql}"
                self.query(f"DELETE FROM {table} WHERE {condition}", (start, end))
                self._release_pages()
            yield

    def measure_table(self, table: str) -> tuple[int, bool]:
        size = f"length({self.cast_to_bytes('body')}) + {_ROW_OVERHEAD_BYTES}"
        ((total_bytes, live_bytes),) = self.query(
            f"SELECT total({size}), total(CASE WHEN {self.live_row_sql} THEN {size} END)"
            f" FROM {table}"
        )
        is_sparse = total_bytes - live_bytes > total_bytes * _MAX_REMOVED_FRACTION
        return int(live_bytes * _PAGE_OVERHEAD_FACTOR), is_sparse

    def _release_pages(self) -> bool:
        """Release free pages in the caller's transaction. Return whether to call again."""
        free_page_count = self._count_free_pages()
        if free_page_count:
            self.query(f"PRAGMA incremental_vacuum({_MAX_VACUUM_PAGES})")
        return 0 < self._count_free_pages() < free_page_count

    def shrink_database(self) -> Iterator[None]:
        has_more = True
        while has_more:
            with self.transaction():
                has_more = self._release_pages()
            yield

    def _count_free_pages(self) -> int:
        return int(self.query("PRAGMA freelist_count")[0][0])

    def wait_for_readers(self, lock_timeout: float) -> bool:
        """Truncate the WAL, and return whether readers allowed it within `lock_timeout`.

        With a rollback journal, a commit already implies that earlier readers have ended.
        """
        deadline = time.monotonic() + lock_timeout
        # With a busy handler, SQLite blocks writers while it waits, so readers can drain.
        self.query(f"PRAGMA busy_timeout={_CHECKPOINT_BUSY_TIMEOUT_MS}")
        try:
            while self.query("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]:
                if time.monotonic() >= deadline:
                    return False
                time.sleep(0.05)
        finally:
            self.query("PRAGMA busy_timeout=0")
        return True

    def rewrite_table(self, table: str) -> Iterator[None]:
        """Copy the live rows of `table` to new pages in batches, then free the old pages.

        `secure_delete` zeroes a deleted row, but not the copies that rebalancing left in the unused
        parts of other pages. Only freeing those pages zeroes the copies.
        """
        staging, last_rowid = tables.get_staging_name(table), _MIN_ROWID
        yield from self.drop_staging_table(table)
        with self.transaction():
            tables.create_staging_table(self, table)
        while True:
            with self.transaction():
                end, has_more = self._find_batch_end(table, last_rowid)
                copy_sql = (
                    f"INSERT INTO {staging} SELECT * FROM {table} WHERE rowid > ? AND rowid <= ?"
                    f" AND {self.live_row_sql}"
                )
                self.query(copy_sql, (last_rowid, end))
                if not has_more:
                    for old, new in (table, "swapped"), (staging, table), ("swapped", staging):
                        self.query(f"ALTER TABLE {old} RENAME TO {new}")
                    break
            last_rowid = end
            yield
        yield from self.drop_staging_table(table)

    def drop_staging_table(self, table: str) -> Iterator[None]:
        table = tables.get_staging_name(table)
        has_more = bool(self.query("SELECT 1 FROM sqlite_master WHERE name = ?", (table,)))
        while has_more:
            with self.transaction():
                end, has_more = self._find_batch_end(table, _MIN_ROWID)
                if has_more:
                    self.query(f"DELETE FROM {table} WHERE rowid <= ?", (end,))
                else:
                    self.query(f"DROP TABLE {table}")
                self._release_pages()
            yield

    def _find_batch_end(self, table: str, after: int) -> tuple[int, bool]:
        """Return the last rowid of the batch following `after`, and whether more may follow."""
        body = self.cast_to_bytes("body")
        sql = f"SELECT rowid, length({body}) FROM {table} WHERE rowid > ? ORDER BY 1"
        size_bytes = 0
        for row_count, (rowid, length) in enumerate(self.stream_rows(sql, (after,)), 1):
            after, size_bytes = rowid, size_bytes + length
            if row_count >= _MAX_BATCH_ROWS or size_bytes >= _MAX_BATCH_BYTES:
                return after, True
        return after, False


@cache
def _build_definitions(statements: tuple[str, ...]) -> dict[str, str]:
    with closing(sqlite3.connect(":memory:")) as db:
        for statement in statements:
            if not statement.startswith("CREATE VIRTUAL"):  # `replay --check` covers search
                db.execute(statement)
        return {name: _normalize_sql(sql) for _, name, _, sql in db.execute(_SELECT_SCHEMA_OBJECTS)}


def _normalize_sql(sql: str) -> str:
    """Normalize whitespace and the quoting that renaming a staging table adds."""
    return " ".join(re.sub(r'^CREATE TABLE "(\w+)"', r"CREATE TABLE \1", sql).split())
