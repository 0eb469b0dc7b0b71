"""Rebuild the projection tables from the log."""

from collections.abc import Iterator
from functools import partial

from colibri.core.findings import Progress
from colibri.projections.definitions import (
    CURSOR,
    PROJECTION_TABLES,
    ProjectionDelta,
    check_kinds,
    decode_rows,
)
from colibri.projections.reader import LogReader
from colibri.projections.search_index import clear_index
from colibri.projections.workers import CHUNK_EVENTS, run_jobs, split_range
from colibri.store import events, tables
from colibri.store.connection import yield_write_lock

_CHUNK_EVENTS = 2 * CHUNK_EVENTS


def rebuild_projections(reader: LogReader) -> Iterator[Progress]:
    """Fill staging tables in short transactions, then promote them all in one.

    Until then readers and writers use the old tables, which a crash leaves intact. The search
    index is left empty.
    """
    conn = reader.conn
    with conn.lock_job("replay"):
        with conn.transaction():
            for table in PROJECTION_TABLES:
                tables.create_staging_table(conn, table)
            size = events.read_size(conn)
        done = 0
        jobs = (
            partial(_build_delta, *chunk) for chunk in split_range(reader, 0, size, _CHUNK_EVENTS)
        )
        for done, delta in run_jobs(reader, jobs, size // _CHUNK_EVENTS):
            with conn.transaction():
                delta.save_to_tables(conn, tables.get_staging_name)
            yield Progress(done=done, total=size)
            yield_write_lock()
        with conn.transaction():
            size = events.read_size(conn)
            for chunk in split_range(reader, done, size, _CHUNK_EVENTS):
                _build_delta(*chunk, reader)[1].save_to_tables(conn, tables.get_staging_name)
            for table in PROJECTION_TABLES:
                tables.promote_staging_table(conn, table)
            tables.recreate_cursors(conn)
            tables.write_cursor(conn, CURSOR, size, events.read_leaf(conn, size - 1) or b"")
            clear_index(reader)
        reader.reset()
    yield Progress(done=size, total=size)


def _build_delta(start: int, end: int, reader: LogReader) -> tuple[int, ProjectionDelta]:
    rows = events.read_range(reader.conn, start, end)
    entries = decode_rows(rows)
    check_kinds(reader.conn, rows, entries)
    return end, ProjectionDelta(entries)
