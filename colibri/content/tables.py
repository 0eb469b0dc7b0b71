"""SQL for the content tables. Code outside this package uses ContentStore."""

import struct
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from colibri.content import chunks
from colibri.content.encoding import MIN_ENCODED_BYTES, PreparedContent, prepare_content
from colibri.core.errors import DamagedStore
from colibri.core.logs import get_logger
from colibri.store import schema
from colibri.store.connection import Connection, Row, build_in_clauses

if TYPE_CHECKING:
    from colibri.content.blocks import Block

logger = get_logger("content")

CONTENT_STATES = PLAIN, COMPRESSED, ARCHIVED, ERASED = "plain", "compressed", "archived", "erased"
MISSING = "missing"
"""The state of content that is missing although no erasure covers it."""
PAGES = "pages"
"""The purge cursor that `space` maintains. At 0, the next erasure rewrites the content tables."""
_GENERATION_SHIFT = 36
"""A row of `blocks` has the id `generation << 36 | first seq`, so new rows are always appended."""


def insert_bodies(conn: Connection, rows: Sequence[tuple[int, bytes]]) -> None:
    # A truncated log can have leftover content at the next `seq`.
    conflict = "ON CONFLICT (seq) DO UPDATE SET body = excluded.body"
    # For `bytearray`, see `events.insert_rows`.
    small_rows = [(seq, bytearray(body)) for seq, body in rows if len(body) < MIN_ENCODED_BYTES]
    if len(small_rows) == len(rows):
        conn.insert_rows("contents", f"?,{conn.text_parameter}", small_rows, conflict)
        return
    prepared = [(seq, prepare_content(body)) for seq, body in rows]
    if encoded := [(seq, body) for seq, body in prepared if type(body) is PreparedContent]:
        chunks.insert_chunks(conn, encoded)
    for placeholder, run in groupby(
        prepared, lambda row: "?" if type(row[1]) is PreparedContent else conn.text_parameter
    ):
        parameters = [(seq, bytearray(getattr(body, "row", body))) for seq, body in run]
        conn.insert_rows("contents", f"?,{placeholder}", parameters, conflict)


def read_bodies(conn: Connection, seqs: Sequence[int]) -> Iterator[tuple[int, bytes]]:
    """Stream the result of `read_rows`, with each row decoded to its content."""
    return ((seq, chunks.decode_row(conn, seq, row)) for seq, row in read_rows(conn, seqs))


def read_rows(conn: Connection, seqs: Sequence[int]) -> Iterator[tuple[int, bytes]]:
    """Stream (`seq`, stored bytes) for `seqs`, which must be sorted, in the same order.

    Events without a row are skipped. Rows that lie between `seqs` may be included.
    """
    if not seqs:
        return
    select = (
        f"SELECT seq, {conn.cast_to_bytes('body')} FROM contents WHERE {conn.live_row_sql} AND seq"
    )
    order = "ORDER BY seq DESC" if seqs[0] > seqs[-1] else "ORDER BY seq"
    low, high = sorted((seqs[0], seqs[-1]))
    is_dense = high - low < len(seqs) * 1.25
    queries = (
        [("BETWEEN ? AND ?", [low, high])]
        if is_dense
        else [(f"IN ({placeholders})", batch) for placeholders, batch in build_in_clauses(seqs)]
    )
    for condition, parameters in queries:
        yield from conn.stream_rows(f"{select} {condition} {order}", parameters)


def read_plain_seqs(conn: Connection, start: int, end: int) -> list[int]:
    """Return the events in [start, end) that have plain content."""
    sql = f"SELECT seq FROM contents WHERE seq >= ? AND seq < ? AND {conn.live_row_sql}"
    return [seq for (seq,) in conn.query(sql, (start, end))]


def read_last_plain_seq(conn: Connection, start: int) -> int:
    """Return the highest `seq` from `start` on that has plain content, or -1."""
    sql = f"SELECT max(seq) FROM contents WHERE seq >= ? AND seq < {2**53} AND {conn.live_row_sql}"
    last = conn.query(sql, (start,))[0][0]
    return -1 if last is None else int(last)


def delete_bodies(conn: Connection, seqs: Sequence[int]) -> None:
    """Delete the plain content of `seqs`, which must be in ascending order."""
    for placeholders, batch in build_in_clauses(seqs):
        conn.remove_rows("contents", f"seq IN ({placeholders})", batch)
    chunks.release_chunks(conn, seqs)


class Placement(NamedTuple):
    """The location and member events of one block."""

    id: int
    """The `seq` of the block's first record."""
    size: int
    length: int
    file: str | None
    """The archive name, or None if the block is in the database."""
    start: int
    """The block's offset in the archive, or its generation in the database."""
    members: bytes
    last_seq: int

    @property
    def seqs(self) -> list[int]:
        offsets = struct.unpack(f"<{len(self.members) // 2}H", self.members)
        return [self.id + offset for offset in offsets]


def read_placements(conn: Connection, seq: int) -> list[Placement]:
    """Return the blocks of the window that contains `seq`, skipping corrupt rows."""
    from colibri.content.blocks import get_window  # not imported by a hook process

    window = get_window(seq)
    rows = conn.query(
        f"SELECT id, size, length, file, start, {conn.cast_to_bytes('members')} FROM placements"
        " WHERE id >= ? AND id < ? ORDER BY id",
        (window.start, window.stop),
    )
    return [
        Placement._make((*row, row[0] + int.from_bytes(row[-1][-2:], "little")))
        for row in filter(_is_valid_placement, rows)
    ]


def read_last_block_id(conn: Connection, end: int) -> int:
    """Return the id of the last block that starts before `end`, or -1."""
    last = conn.query("SELECT max(id) FROM placements WHERE id < ?", (end,))[0][0]
    return -1 if last is None else int(last)


def _is_valid_placement(row: Row) -> bool:
    _, size, length, file, start, members = row
    has_integers = type(size) is type(length) is type(start) is int and min(length, start) >= 0
    return has_integers and isinstance(file, str | None) and len(members) % 2 == 0 and bool(members)


def _get_block_id(first_seq: int, generation: int) -> int:
    return (generation << _GENERATION_SHIFT | first_seq) % 2**63


def read_block_body(conn: Connection, placement: Placement) -> bytes | None:
    id = _get_block_id(placement.id, placement.start)
    rows = conn.query(f"SELECT {conn.cast_to_bytes('body')} FROM blocks WHERE id = ?", (id,))
    return rows[0][0] if rows else None


def insert_blocks(conn: Connection, blocks: Sequence["Block"], file: str | None = None) -> None:
    """Store `blocks` in the database or, if `file` is set, record their offsets in it."""
    rows, start = [], 0
    if file is None and blocks:
        last_id = conn.query("SELECT max(id) FROM blocks")[0][0] or 0
        start = (last_id >> _GENERATION_SHIFT) + 1
    for seqs, size, data in blocks:
        members = struct.pack(f"<{len(seqs)}H", *(seq - seqs[0] for seq in seqs))
        rows.append((seqs[0], size, len(data), file, start, members))
        start += len(data) if file else 0
    conn.insert_rows("placements", "?,?,?,?,?,?", rows)
    if file is None:
        bodies = sorted((_get_block_id(block.seqs[0], start), block.data) for block in blocks)
        conn.insert_rows("blocks", "?,?", bodies)


def delete_blocks(conn: Connection, placements: Sequence[Placement]) -> None:
    for placeholders, batch in build_in_clauses([p.id for p in placements]):
        conn.query(f"DELETE FROM placements WHERE id IN ({placeholders})", batch)
    ids = [_get_block_id(p.id, p.start) for p in placements if p.file is None]
    for placeholders, batch in build_in_clauses(ids):
        conn.remove_rows("blocks", f"id IN ({placeholders})", batch)


def list_archive_names(conn: Connection) -> list[str]:
    """Return the sorted names of the archive files that the database references."""
    rows = conn.query("SELECT DISTINCT file FROM placements WHERE file IS NOT NULL")
    return sorted(name for (name,) in rows if isinstance(name, str))


def count_packed_records(conn: Connection) -> tuple[int, int]:
    """Return the number of compressed records and the number of archived records."""
    sql = "SELECT file IS NULL, sum(length(members)) FROM placements GROUP BY 1"
    sizes: dict[bool, int | None] = dict(conn.query(sql))
    compressed_count = int(sizes.get(True) or 0) // 2 + chunks.count_compressed_rows(conn)
    return compressed_count, int(sizes.get(False) or 0) // 2


def _read_purges(conn: Connection) -> dict[str, object] | None:
    """Return None if the table is missing or has other columns. It holds only cursors."""
    try:
        return dict(conn.query("SELECT place, size FROM purges"))
    except DamagedStore as error:
        logger.debug("Cannot read the table purges: %s", error)
        return None


def read_purge_cursor(conn: Connection, location: str) -> int:
    size = (_read_purges(conn) or {}).get(location)
    return size if type(size) is int else 0


def write_purge_cursor(conn: Connection, location: str, size: int) -> None:
    """Set the cursor of `location`, recreating the table if needed. Call in a transaction."""
    if _read_purges(conn) is None:
        schema.recreate_table(conn, "purges", "purges")
    conn.query("DELETE FROM purges WHERE place = ?", (location,))
    conn.query("INSERT INTO purges (place, size) VALUES (?, ?)", (location, size))


def repair_purges(conn: Connection) -> None:
    if _read_purges(conn) is None or conn.find_foreign_object() == "the table 'purges'":
        with conn.transaction():
            schema.recreate_table(conn, "purges", "purges")
