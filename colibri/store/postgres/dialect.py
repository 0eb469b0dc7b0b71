"""PostgreSQL-specific SQL, including space reclamation. A client cannot purge the server's WAL."""

import logging
import time
from collections.abc import Iterator, Sequence

from colibri.core.errors import DamagedStore, NotAStore
from colibri.store import tables
from colibri.store.address import Address
from colibri.store.connection import Connection, Row

logger = logging.getLogger("colibri.store")

_KEY_VALUE_COLUMNS = {
    "contents": ("seq", "body"),
    "blocks": ("id", "body"),
    "chunks": ("id", "body"),
    "search": ("seq", "words"),
}
_MAX_BATCH_ROWS = 4096
_MAX_BATCH_BYTES = 4 << 20
_MAX_SLACK_BYTES = 64 << 10
_ROW_OVERHEAD_BYTES = 48
_READER_TIMEOUT_SECONDS = 10.0
_ARRAY_TYPES = {int: "bigint[]", bytes: "bytea[]", bytearray: "bytea[]"}

_FROM_SCHEMA_TABLES = (
    "FROM pg_depend JOIN pg_class c ON c.oid = objid AND classid = 'pg_class'::regclass"
    " WHERE refclassid = 'pg_namespace'::regclass AND relkind = 'r'"
    " AND refobjid = (SELECT oid FROM pg_namespace WHERE nspname = ?::name)"
)
"""Selects the schema's tables through an index: a database may hold thousands of logs."""


class PostgresDialect(Connection):
    migrations = "postgres"
    text_parameter = "?"
    removes_in_place = False
    live_row_sql = "true"

    address: Address
    _is_store = False
    """Whether the schema is known to contain Colibri's tables."""

    def insert_rows(
        self, table: str, row_placeholders: str, rows: Sequence[Row], suffix: str = ""
    ) -> None:
        if len(rows) == 1:
            self.query(f"INSERT INTO {table} VALUES ({row_placeholders}) {suffix}", rows[0])
        elif rows:
            columns = [list(column) for column in zip(*rows, strict=True)]
            arrays = ",".join(
                f"?::{_ARRAY_TYPES.get(type(column[0]), 'text[]')}" for column in columns
            )
            self.query(f"INSERT INTO {table} SELECT * FROM unnest({arrays}) {suffix}", columns)

    def _has_schema(self) -> bool:
        sql = "SELECT 1 FROM pg_namespace WHERE nspname = ?"
        return bool(self.query(sql, (self.address.schema,)))

    def read_schema_version(self) -> int:
        if not self.query(f"SELECT 1 {_FROM_SCHEMA_TABLES}", [self.address.schema]):
            return 0
        try:
            # Qualify the name so that a role without USAGE gets a permission error.
            rows = self.query(f'SELECT version FROM "{self.address.schema}".colibri')
            if len(rows) == 1 and type(rows[0][0]) is int and rows[0][0] > 0:
                self._is_store = True
                return rows[0][0]
        except DamagedStore as error:
            logger.debug("Cannot read the schema version of %s: %s", self.store, error)
        raise NotAStore(
            f"The schema {self.address.schema} of {self.store} is not a Colibri store; it was not "
            "modified. Specify an empty or new schema with ?schema=NAME."
        )

    def set_schema_version(self, version: int) -> None:
        self.query("UPDATE colibri SET version = ?", (version,))
        self._is_store = True

    def check_table_integrity(self, table: str, *, indexes: bool) -> str | None:
        return None  # the server checks each page as it reads it

    def get_size_bytes(self) -> int:
        sql = f"SELECT sum(pg_total_relation_size(c.oid)) {_FROM_SCHEMA_TABLES}"
        return int(self.query(sql, [self.address.schema])[0][0] or 0)

    def cast_to_bytes(self, column: str) -> str:
        return f"coalesce({column}, '')"

    def build_contains_sql(self, column: str) -> str:
        return f"position(? IN {column}) > 0"

    def build_concat_sql(self, column: str) -> str:
        return f"string_agg({column}::text, ',')"

    def list_tables(self) -> list[str]:
        rows = self.query(f"SELECT relname::text {_FROM_SCHEMA_TABLES}", [self.address.schema])
        return [name for (name,) in rows]

    def remove_rows(self, table: str, condition: str, parameters: Sequence[object]) -> None:
        self.query(f"DELETE FROM {table} WHERE {condition}", parameters)

    def measure_table(self, table: str) -> tuple[int, bool]:
        """Only a table that is over half empty is sparse. Autovacuum reuses smaller gaps."""
        ((live_bytes, total_bytes),) = self.query(
            f"SELECT coalesce(sum(pg_column_size(body) + {_ROW_OVERHEAD_BYTES}), 0),"
            f" pg_table_size('{table}') FROM {table}"
        )
        return int(live_bytes), total_bytes - 2 * live_bytes > _MAX_SLACK_BYTES

    def drop_staging_table(self, table: str) -> Iterator[None]:
        if (staging := tables.get_staging_name(table)) in self.list_tables():
            with self.transaction():
                self.query(f"DROP TABLE {staging}")
            yield

    def wait_for_readers(self, lock_timeout: float) -> bool:
        def list_readers() -> set[tuple[str]]:
            return set(
                self.query(
                    "SELECT virtualtransaction FROM pg_locks WHERE relation = 'colibri'::regclass"
                    " AND database ="
                    " (SELECT oid FROM pg_database WHERE datname = current_database())"
                )
            )

        deadline, open_readers = time.monotonic() + lock_timeout, list_readers()
        while open_readers := open_readers & list_readers():
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.01)
        return True

    def rewrite_table(self, table: str) -> Iterator[None]:
        """Copy `table` to new files in batches.

        VACUUM leaves a deleted row's bytes in its page, and VACUUM FULL would block all writers.
        """
        (key, value), staging = (
            _KEY_VALUE_COLUMNS[table.partition("_")[0]],
            tables.get_staging_name(table),
        )
        # Wait before taking the write lock, so that no writer is blocked.
        self.wait_for_readers(min(self.timeouts.lock, _READER_TIMEOUT_SECONDS))
        with self.transaction():
            self.query(f"DROP TABLE IF EXISTS {staging}")
            self.query(f"CREATE TABLE {staging} (LIKE {table} INCLUDING ALL)")
            self.query(f"ALTER TABLE {staging} ALTER {value} SET STATISTICS 0")
        last_key, has_more = -(2**63), True
        while has_more:
            with self.transaction():
                end, size_bytes = last_key, 0
                sql = f"SELECT {key}, pg_column_size({value}) FROM {table} WHERE {key} > ?"
                rows = self.query(f"{sql} ORDER BY 1 LIMIT {_MAX_BATCH_ROWS}", (last_key,))
                for seq, length in rows:
                    if size_bytes < _MAX_BATCH_BYTES:
                        end, size_bytes = seq, size_bytes + length
                select_sql = f"SELECT * FROM {table} WHERE {key} > ? AND {key} <= ?"
                self.query(f"INSERT INTO {staging} {select_sql}", (last_key, end))
                last_key, has_more = (
                    end,
                    len(rows) == _MAX_BATCH_ROWS or size_bytes >= _MAX_BATCH_BYTES,
                )
                if not has_more:
                    tables.promote_staging_table(self, table)
            yield
