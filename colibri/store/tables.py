"""SQL for projection tables and their cursors.

An *index* table lists the events of each key. A *head* table aggregates them: first, last, count.
A *sums* table has each key's first event and the totals of its events' amounts.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from operator import add
from typing import NamedTuple

import msgspec

from colibri.core.errors import DamagedStore
from colibri.store import schema
from colibri.store.connection import Connection, Row, build_in_clauses
from colibri.store.events import LAST_SEQ

Groups = Mapping[str, Sequence[int]]
"""Maps each key to the ascending seqs of its events."""


class Head(NamedTuple):
    first_seq: int
    last_seq: int
    length: int


Sums = tuple[int, ...]
"""A key's first seq, then the total of each amount."""


def add_sums(earlier: Sums | None, later: Sums) -> Sums:
    return (earlier[0], *map(add, earlier[1:], later[1:])) if earlier else later


class Position(NamedTuple):
    """The log's size and last hashes, with one cursor's position and leaf hash."""

    size: int
    last_hashes: bytes
    cursor: object
    cursor_leaf: bytes | None


_parse_seqs = msgspec.json.Decoder(list[int]).decode


def _make_corruption_error(table: str) -> DamagedStore:
    return DamagedStore(f"The projection table {table} is corrupt; run `colibri replay`.")


def read_position(conn: Connection, cursor_name: str) -> Position:
    end = f"SELECT seq + 1, {conn.cast_to_bytes('events.hashes')}"
    try:
        rows = conn.query(
            f"{end}, size, {conn.cast_to_bytes('leaf_hash')} FROM events"
            f" LEFT JOIN cursors ON name = ? WHERE seq = ({LAST_SEQ})",
            (cursor_name,),
        )
    except DamagedStore:
        rows = conn.query(f"{end}, NULL, NULL FROM events WHERE seq = ({LAST_SEQ})")
    return Position(*rows[0]) if rows else Position(0, b"", 0, b"")


def check_tables_exist(conn: Connection, tables: Sequence[str]) -> bool:
    try:
        conn.query(" UNION ALL ".join(f"SELECT 1 FROM {table} WHERE 0 = 1" for table in tables))
    except DamagedStore:
        return False
    return True


def write_cursor(conn: Connection, name: str, size: int, leaf: bytes) -> None:
    on_conflict = (
        "ON CONFLICT (name) DO UPDATE SET size = excluded.size, leaf_hash = excluded.leaf_hash"
    )
    conn.insert_rows("cursors (name, size, leaf_hash)", "?,?,?", [(name, size, leaf)], on_conflict)


def recreate_cursors(conn: Connection) -> None:
    """Replace the table `cursors` with an empty one of the store's schema version."""
    conn.query("DROP TABLE IF EXISTS cursors")
    for statement in schema.list_table_statements(conn, "cursors", conn.read_schema_version()):
        conn.query(statement)


def add_to_index(conn: Connection, table: str, groups: Groups) -> None:
    rows = [(key, seq) for key in sorted(groups) for seq in groups[key]]
    conn.insert_rows(table, "?,?", rows, "ON CONFLICT DO NOTHING")


def add_to_heads(conn: Connection, table: str, groups: Groups) -> None:
    rows = [(key, seqs[0], seqs[-1], len(seqs)) for key, seqs in sorted(groups.items())]
    update = f"last_seq = excluded.last_seq, count = {table}.count + excluded.count"
    conn.insert_rows(table, "?,?,?,?", rows, f"ON CONFLICT (key) DO UPDATE SET {update}")


def add_to_sums(
    conn: Connection, table: str, columns: Sequence[str], sums: Mapping[str, Sums]
) -> None:
    update = ", ".join(f"{name} = {table}.{name} + excluded.{name}" for name in columns)
    rows = [(key, *sums[key]) for key in sorted(sums)]
    placeholders = "?,?" + ",?" * len(columns)
    conn.insert_rows(table, placeholders, rows, f"ON CONFLICT (key) DO UPDATE SET {update}")


def read_sums(conn: Connection, table: str, low: str = "", high: str = "") -> dict[str, Sums]:
    """Return the rows whose keys are in [low, high], or every row if `high` is empty."""
    where, parameters = ("WHERE key >= ? AND key <= ?", (low, high)) if high else ("", ())
    rows = conn.query(f"SELECT * FROM {table} {where}", parameters)
    try:
        return msgspec.convert({row[0]: row[1:] for row in rows}, dict[str, Sums])
    except msgspec.ValidationError:
        raise _make_corruption_error(table) from None


def read_index(
    conn: Connection, table: str, key: str, start: int, end: int, limit: int, newest_first: bool
) -> list[int]:
    rows = conn.query(
        f"SELECT seq FROM {table} WHERE key = ? AND seq >= ? AND seq < ?"
        f" ORDER BY seq {'DESC' if newest_first else ''} LIMIT ?",
        (key, start, end, limit),
    )
    return [seq for (seq,) in rows if type(seq) is int]


def read_groups(
    conn: Connection, table: str, keys: Sequence[str], start: int, end: int
) -> dict[str, list[int]]:
    """Return the seqs in [start, end) for each of `keys` that has any."""
    groups = {}
    for placeholders, batch in build_in_clauses(keys):
        for key, seqs in conn.query(
            f"SELECT key, {conn.build_concat_sql('seq')} FROM {table}"
            f" WHERE key IN ({placeholders}) AND seq >= ? AND seq < ? GROUP BY key",
            (*batch, start, end),
        ):
            try:
                groups[key] = sorted(_parse_seqs(f"[{seqs}]"))
            except msgspec.DecodeError:
                raise _make_corruption_error(table) from None
    return groups


def find_index_mismatch(
    conn: Connection, table: str, groups: Groups, start: int, end: int
) -> str | None:
    """Return a key whose rows in [start, end) differ from `groups`, or None."""
    concat_sql = conn.build_concat_sql("seq")
    select_seqs = f"SELECT {concat_sql} FROM {table} WHERE key = claim AND seq >= ? AND seq < ?"
    expected = [(key, str(groups[key])[1:-1].replace(" ", "")) for key in sorted(groups)]
    for placeholders, batch in build_in_clauses(expected, "(?,?)"):
        candidates = conn.query(
            f"WITH claims (claim, seqs) AS (VALUES {placeholders}) SELECT claim FROM claims"
            f" WHERE seqs != coalesce(({select_seqs}), '')",
            (*chain.from_iterable(batch), start, end),
        )
        # SQL does not guarantee the concatenation order, so compare the candidates sorted.
        stored = read_groups(conn, table, [key for (key,) in candidates], start, end)
        for (key,) in candidates:
            if stored.get(key) != groups[key]:
                return str(key)
    return None


def read_last_seqs(
    conn: Connection, index: str, heads: str, keys: Sequence[str]
) -> Iterator[tuple[str, object, object]]:
    """Yield (key, last seq in `index`, last seq in `heads`) for each of `keys`."""
    for placeholders, batch in build_in_clauses(keys, "(?)"):
        yield from conn.query(
            f"WITH requested (key) AS (VALUES {placeholders}) SELECT key,"
            f" (SELECT max(seq) FROM {index} WHERE {index}.key = requested.key),"
            f" (SELECT last_seq FROM {heads} WHERE {heads}.key = requested.key) FROM requested",
            batch,
        )


def _parse_heads(table: str, rows: list[Row]) -> dict[str, Head]:
    try:
        return msgspec.convert({row[0]: row[1:] for row in rows}, dict[str, Head])
    except msgspec.ValidationError:
        raise _make_corruption_error(table) from None


def read_heads(conn: Connection, table: str, keys: Sequence[str]) -> dict[str, Head]:
    rows: list[Row] = []
    for placeholders, batch in build_in_clauses(keys):
        rows += conn.query(f"SELECT * FROM {table} WHERE key IN ({placeholders})", batch)
    return _parse_heads(table, rows)


def read_all_heads(conn: Connection, table: str) -> dict[str, Head]:
    return _parse_heads(table, conn.query(f"SELECT * FROM {table}"))


def read_heads_between(conn: Connection, table: str, low: str, high: str) -> dict[str, Head]:
    sql = f"SELECT * FROM {table} WHERE key >= ? AND key <= ?"
    return _parse_heads(table, conn.query(sql, (low, high)))


def read_first_keys(conn: Connection, table: str, low: str, high: str) -> list[str]:
    """Return the lowest key in [low, high], or [] if there is none."""
    sql = f"SELECT key FROM {table} WHERE key >= ? AND key <= ? ORDER BY key LIMIT 1"
    return [key for (key,) in conn.query(sql, (low, high))]


def read_seq_bounds(conn: Connection, table: str, low: str, high: str, suffix: str) -> list[int]:
    """Return the first and last `seq` of the keys in [low, high] that end with `suffix`, if any."""
    sql = f"SELECT min(first_seq), max(last_seq) FROM {table} WHERE key >= ? AND key <= ?"
    (row,) = conn.query(f"{sql} AND key LIKE ?", (low, high, f"%{suffix}"))
    if any(seq is not None and type(seq) is not int for seq in row):
        raise _make_corruption_error(table)
    return [seq for seq in row if seq is not None]


def read_recent_heads(conn: Connection, table: str, end: int, limit: int) -> dict[str, Head]:
    """Return up to `limit` heads with `last_seq` < `end`, most recent first."""
    sql = f"SELECT * FROM {table} WHERE last_seq < ? ORDER BY last_seq DESC LIMIT ?"
    return _parse_heads(table, conn.query(sql, (end, limit)))


def read_lengths(conn: Connection, table: str) -> dict[int, int]:
    """Return a histogram that maps each event count to its number of keys."""
    lengths: dict[int, int] = dict(
        conn.query(f"SELECT count, count(*) FROM {table} GROUP BY count")
    )
    if any(type(length) is not int for length in lengths):
        raise _make_corruption_error(table)
    return lengths


def sum_lengths(conn: Connection, table: str, key_suffix: str = "") -> float:
    """Return the total event count of the keys that end with `key_suffix`."""
    where, parameters = ("WHERE key LIKE ?", [f"%{key_suffix}"]) if key_suffix else ("", [])
    return float(conn.query(f"SELECT sum(count + 0.0) FROM {table} {where}", parameters)[0][0] or 0)


def count_rows(conn: Connection, table: str) -> int:
    return int(conn.query(f"SELECT count(*) FROM {table}")[0][0])


def count_rows_outside(conn: Connection, table: str, start: int, end: int) -> int:
    """Count the rows of the index `table` whose `seq` is outside [start, end)."""
    sql = f"SELECT count(*) FROM {table} WHERE NOT (seq >= ? AND seq < ?)"
    return int(conn.query(sql, (start, end))[0][0])


def find_head_mismatch(conn: Connection, index: str, heads: str) -> str | None:
    """Return a key whose head disagrees with `index`, "" for an extra head, or None."""
    aggregates = (
        f"SELECT key, min(seq) AS low, max(seq) AS high, count(*) AS n FROM {index} GROUP BY key"
    )
    join_condition = (
        "h.key = s.key AND h.first_seq = s.low AND h.last_seq = s.high AND h.count = s.n"
    )
    from_clause = f"FROM ({aggregates}) s LEFT JOIN {heads} h ON {join_condition}"
    keys, match_count = conn.query(f"SELECT count(*), count(h.key) {from_clause}")[0]
    if keys != match_count:
        return str(conn.query(f"SELECT s.key {from_clause} WHERE h.key IS NULL LIMIT 1")[0][0])
    return None if keys == count_rows(conn, heads) else ""


def get_staging_name(table: str) -> str:
    """Return the name of the staging table that is filled and then replaces `table`."""
    return f"{table}_draft"


def create_staging_table(conn: Connection, table: str) -> None:
    schema.recreate_table(conn, table, get_staging_name(table))


def promote_staging_table(conn: Connection, table: str) -> None:
    conn.drop_projection(table)
    conn.query(f"ALTER TABLE {get_staging_name(table)} RENAME TO {table}")
