"""Remove the residue of removed content from the database's pages, and reclaim its space.

SQLite copies rows between pages only when it deletes, resizes or inserts between them. Content rows
are therefore only appended and zeroed in place, which leaves no residue, and their space is
reclaimed by rewriting a table. The cursor PAGES is the log size since which this invariant has
held.

Each generator yields between transactions, and requires `ContentStore.lock_content`.
"""

import logging
from collections.abc import Iterator

from colibri.content import chunks, tables
from colibri.content.tables import PAGES
from colibri.core.errors import Busy, StorageError
from colibri.store import events
from colibri.store.connection import Connection

logger = logging.getLogger("colibri.content")

_TABLES = "contents", "blocks", "chunks"
_MAX_WAL_BYTES = 12 << 20
_SWEEP_BATCH_CHUNKS = 2048


def needs_rewrite(conn: Connection, last_loss_seq: int) -> bool:
    """Return whether pages may hold copies of rows, as they do after the log was truncated."""
    return not conn.removes_in_place or tables.read_purge_cursor(conn, PAGES) <= last_loss_seq


def estimate_rewrite_bytes(conn: Connection) -> int:
    return max(conn.measure_table(table)[0] for table in _TABLES)


def find_space_shortage(conn: Connection, size_bytes: int) -> str | None:
    """Return a message if free disk space is insufficient for `size_bytes` and the WAL."""
    if (free_bytes := conn.get_free_bytes()) is None:
        return None
    required_bytes = size_bytes + min(conn.get_size_bytes(), _MAX_WAL_BYTES)
    if free_bytes >= required_bytes:
        return None
    return (
        f"It needs up to {required_bytes:,} bytes of temporary disk space for {conn.store}, "
        f"and {free_bytes:,} are free."
    )


def remove_residue(conn: Connection, last_loss_seq: int) -> Iterator[None]:
    """Ensure that no page keeps removed content or its digest."""
    yield from _drop_staging_tables(conn)
    if needs_rewrite(conn, last_loss_seq):
        yield from _rewrite_tables(conn)
    with conn.transaction():
        chunks.clear_digests(conn)


def _rewrite_tables(conn: Connection) -> Iterator[None]:
    if shortage := find_space_shortage(conn, estimate_rewrite_bytes(conn)):
        raise StorageError(shortage)
    size = events.read_size(conn)
    try:
        for table in _TABLES:
            yield from conn.rewrite_table(table)
    except StorageError:  # a partial copy must not keep the disk full
        yield from _drop_staging_tables(conn)
        raise
    if conn.removes_in_place:
        with conn.transaction():
            tables.write_purge_cursor(conn, PAGES, size)


def _drop_staging_tables(conn: Connection) -> Iterator[None]:
    """Drop the partial copies that an interrupted rewrite left."""
    for table in _TABLES:
        yield from conn.drop_staging_table(table)


def sweep_chunks(conn: Connection) -> Iterator[None]:
    """Remove every unreferenced chunk. Only corruption or a truncation of the log leaves one."""
    start = -(2**63)
    while (first := chunks.find_next_chunk_id(conn, start)) is not None and start < 2**62:
        start = min(first + _SWEEP_BATCH_CHUNKS, 2**62)
        with conn.transaction():
            chunks.remove_unreferenced_chunks(conn, "id >= ? AND id < ?", [first, start])
        yield


def reclaim_space(conn: Connection) -> Iterator[None]:
    """Rewrite each table in which removed rows occupy a significant fraction of the space."""
    yield from _drop_staging_tables(conn)
    for table in _TABLES:
        live_bytes, is_sparse = conn.measure_table(table)
        if not is_sparse:
            continue
        if find_space_shortage(conn, live_bytes):
            # Deleting needs no copy, but the next erasure must then rewrite the tables.
            with conn.transaction():
                tables.write_purge_cursor(conn, PAGES, 0)
            yield from conn.delete_removed_rows(table)
            continue
        try:
            yield from conn.rewrite_table(table)
        except Busy as error:
            logger.info("Deferred shrinking table %s to the next run: %s", table, error)
