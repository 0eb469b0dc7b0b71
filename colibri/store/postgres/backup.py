"""Back up a live PostgreSQL store to an SQLite file, which is readable without a server."""

from collections.abc import Iterator, Sequence
from contextlib import closing

import msgspec

from colibri.store import schema
from colibri.store.connection import Connection, Row
from colibri.store.location import Store
from colibri.store.postgres.connection import PostgresConnection
from colibri.store.sqlite.connection import SqliteConnection

_TEXT_COLUMN_INDEXES = {"events": 1, "contents": 1}
"""Per table, the column that is BYTEA in PostgreSQL and TEXT in SQLite."""
_COPIED_TABLES = (
    "events",
    "contents",
    "blocks",
    "placements",
    "purges",
    "chunks",
    "chunk_refs",
    "compressed_rows",
)
_MAX_BATCH_ROWS = 4096
_MAX_BATCH_BYTES = 8 << 20


def copy_to_sqlite(source: Store, target: Store, projections: Sequence[str]) -> Iterator[None]:
    """Copy one snapshot of `source`, except search and tokens, yielding after each batch."""
    assert source.postgres
    target = msgspec.structs.replace(target, is_private=True)
    with (
        closing(PostgresConnection(source, source.postgres, write=False, create=False)) as original,
        closing(SqliteConnection(target, write=True, create=True)) as copy,
        original.snapshot(),
        copy.transaction(),
    ):
        schema.apply_migrations(copy, schema.read_supported_version(original))
        source_tables = original.list_tables()  # format 1 has no chunks
        for table in (name for name in (*_COPIED_TABLES, *projections) if name in source_tables):
            for rows in _iterate_batches(original.stream_rows(f"SELECT * FROM {table} ORDER BY 1")):
                _insert_rows(copy, table, rows)
                yield
        _insert_rows(
            copy, "cursors", original.query("SELECT * FROM cursors WHERE name !~ 'search'")
        )


def _insert_rows(copy: Connection, table: str, rows: list[Row]) -> None:
    text_index = _TEXT_COLUMN_INDEXES.get(table)
    placeholders = [
        copy.text_parameter if i == text_index else "?" for i in range(len(rows[0]) if rows else 0)
    ]
    copy.insert_rows(table, ",".join(placeholders), rows)


def _iterate_batches(rows: Iterator[Row]) -> Iterator[list[Row]]:
    batch, size_bytes = [], 0
    for row in rows:
        batch.append(row)
        size_bytes += sum(len(value) for value in row if isinstance(value, bytes))
        if len(batch) >= _MAX_BATCH_ROWS or size_bytes >= _MAX_BATCH_BYTES:
            yield batch
            batch, size_bytes = [], 0
    yield batch
