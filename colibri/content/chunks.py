"""SQL for the chunks of large content, their references, and the cache that deduplicates them.

There is no reference count. A record is read through the rows of `chunk_refs` that also keep its
chunks alive, so removing or adding a reference corrupts that record, which verification reports.
"""

from collections.abc import Sequence
from zlib import crc32

from colibri.content.encoding import ROW_PREFIX, PreparedContent, decode_content
from colibri.store import schema
from colibri.store.connection import Connection, build_in_clauses

_MAX_CACHED_DIGESTS = 1 << 17
"""Bounds the time that an erasure takes to clear the cache."""
_MAX_RECORD_CHUNKS = 1 << 14


def insert_chunks(conn: Connection, contents: Sequence[tuple[int, PreparedContent]]) -> None:
    """Reference the chunks of each (`seq`, content), and store those that are new."""
    digests = {chunk: len(chunk) << 32 | crc32(chunk) for _, c in contents for chunk in c.chunks}
    ids: dict[bytes, int] = {}
    for placeholders, batch in build_in_clauses([*digests.values()]):
        # Keyed by the stored bytes, so a collision or a modified digest has no effect.
        ids.update(
            conn.query(
                f"SELECT {conn.cast_to_bytes('body')}, id FROM chunk_digests"
                f" JOIN chunks ON id = chunk WHERE digest IN ({placeholders})",
                batch,
            )
        )
    if new_chunks := [chunk for chunk in digests if chunk not in ids]:
        last_id = conn.query("SELECT max(id) FROM chunks")[0][0] or 0
        ids.update((chunk, id) for id, chunk in enumerate(new_chunks, last_id + 1))
        conn.insert_rows("chunks", "?,?", [(ids[chunk], bytearray(chunk)) for chunk in new_chunks])
        if last_id % _MAX_CACHED_DIGESTS + len(new_chunks) >= _MAX_CACHED_DIGESTS:
            conn.query("DELETE FROM chunk_digests")
        conn.insert_rows(
            "chunk_digests",
            "?,?",
            [*{digests[chunk]: ids[chunk] for chunk in new_chunks}.items()],
            "ON CONFLICT (digest) DO UPDATE SET chunk = excluded.chunk",
        )
    for table in "chunk_refs", "compressed_rows":  # left by a truncation of the log
        conn.query(
            f"DELETE FROM {table} WHERE seq BETWEEN ? AND ?", (contents[0][0], contents[-1][0])
        )
    refs = [(seq, i, ids[chunk]) for seq, c in contents for i, chunk in enumerate(c.chunks)]
    conn.insert_rows("chunk_refs", "?,?,?", refs)


def decode_row(conn: Connection, seq: int, row: bytes) -> bytes:
    """Return the content that `row` stores. A corrupt row is returned unchanged."""
    if not row.startswith(ROW_PREFIX):
        return row
    chunks = conn.query(
        f"SELECT {conn.cast_to_bytes('body')} FROM chunk_refs LEFT JOIN chunks ON id = chunk"
        f" WHERE seq = ? ORDER BY ordinal LIMIT {_MAX_RECORD_CHUNKS}",
        (seq,),
    )
    return decode_content(row, [chunk for (chunk,) in chunks]) or row


def measure_chunk_bytes(conn: Connection, seq: int) -> int:
    """Return the stored size of the chunks whose last reference is from `seq`."""
    rows = conn.query(
        "SELECT sum(length(body)) FROM chunks WHERE id IN (SELECT chunk FROM chunk_refs"
        " WHERE seq = ?) AND NOT EXISTS (SELECT 1 FROM chunk_refs WHERE chunk = id AND seq > ?)",
        (seq, seq),
    )
    return int(rows[0][0] or 0)


def release_chunks(conn: Connection, seqs: Sequence[int]) -> None:
    """Delete the references of `seqs`, and the chunks that no other content references."""
    ids: set[int] = set()
    for placeholders, batch in build_in_clauses(seqs):
        condition = f"WHERE seq IN ({placeholders})"
        ids.update(id for (id,) in conn.query(f"SELECT chunk FROM chunk_refs {condition}", batch))
        for table in "chunk_refs", "compressed_rows":
            conn.query(f"DELETE FROM {table} {condition}", batch)
    for placeholders, batch in build_in_clauses([*ids]):
        remove_unreferenced_chunks(conn, f"id IN ({placeholders})", batch)


def remove_unreferenced_chunks(conn: Connection, condition: str, parameters: list[int]) -> None:
    """Remove the chunks that satisfy `condition`, unless an encoded row references them."""
    is_referenced = (
        "EXISTS (SELECT 1 FROM chunk_refs r JOIN contents c ON c.seq = r.seq WHERE r.chunk = id"
        f" AND substr({conn.cast_to_bytes('c.body')}, 1, {len(ROW_PREFIX)}) = ?)"
    )
    conn.remove_rows("chunks", f"{condition} AND NOT {is_referenced}", [*parameters, ROW_PREFIX])


def find_next_chunk_id(conn: Connection, start: int) -> int | None:
    next_id: int | None = conn.query("SELECT min(id) FROM chunks WHERE id >= ?", (start,))[0][0]
    return next_id


def clear_digests(conn: Connection) -> None:
    """Drop the cache: a digest would confirm a guess of erased content, even in a deleted row."""
    conn.query("DROP TABLE IF EXISTS chunk_digests")
    for statement in schema.list_table_statements(conn, "chunk_digests"):
        conn.query(statement)


def mark_compressed(conn: Connection, seqs: Sequence[int]) -> None:
    conn.insert_rows("compressed_rows", "?", [(seq,) for seq in seqs], "ON CONFLICT DO NOTHING")


def read_compressed_seqs(conn: Connection, low: int, high: int) -> set[int]:
    """Return the encoded rows in [low, high] whose state is COMPRESSED."""
    if not schema.has_mac_column(conn):
        return set()
    rows = conn.query("SELECT seq FROM compressed_rows WHERE seq BETWEEN ? AND ?", (low, high))
    return {seq for (seq,) in rows}


def count_compressed_rows(conn: Connection) -> int:
    if not schema.has_mac_column(conn):
        return 0
    return int(conn.query("SELECT count(*) FROM compressed_rows")[0][0])
