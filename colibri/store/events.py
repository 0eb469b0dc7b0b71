"""SQL for the events table: entry bytes and their tree hashes. It does not decode entries."""

from collections.abc import Iterable, Sequence

from colibri.core import tree
from colibri.core.errors import BadProof, DamagedStore
from colibri.core.notes import TreeHead
from colibri.core.tree import HASH_SIZE, Node, Span
from colibri.store.connection import Connection, build_in_clauses

EventRow = tuple[int, bytes, bytes]
"""(seq, entry bytes, hashes): the leaf hash, then each tree node that the leaf completes."""

LAST_SEQ = f"SELECT max(seq) FROM events WHERE seq >= 0 AND seq < {2**53}"
"""Selects the last `seq`. Rows outside the valid `seq` range are not part of the log."""


def insert_rows(conn: Connection, rows: Sequence[EventRow], mac: bytes) -> None:
    """Insert the `rows` of one commit, the last of them with `mac`."""
    # sqlite3 looks for an adapter for every `bytes`, which costs more than copying it.
    empty = bytearray()
    parameters = [(seq, bytearray(entry), bytearray(hashes), empty) for seq, entry, hashes in rows]
    if parameters:
        parameters[-1] = (*parameters[-1][:3], bytearray(mac))
    conn.insert_rows("events", f"?,{conn.text_parameter},?,?", parameters)


def _build_select_sql(conn: Connection) -> str:
    return f"SELECT seq, {conn.cast_to_bytes('entry')}, {conn.cast_to_bytes('hashes')} FROM events"


def read_range(
    conn: Connection,
    start: int,
    end: int,
    limit: int = 2**62,
    *,
    containing: Sequence[bytes] = (),
    newest_first: bool = False,
) -> list[EventRow]:
    """Return the events in [start, end) whose entry contains every item of `containing`."""
    filters = f" AND {conn.build_contains_sql('entry')}" * len(containing)
    order = "DESC" if newest_first else ""
    select_sql = _build_select_sql(conn)
    return conn.query(
        f"{select_sql} WHERE seq >= ? AND seq < ?{filters} ORDER BY seq {order} LIMIT ?",
        (start, end, *containing, limit),
    )


def read_rows(conn: Connection, seqs: Iterable[int]) -> list[EventRow]:
    """Return the existing events among `seqs`, in ascending order."""
    rows: list[EventRow] = []
    for placeholders, batch in build_in_clauses(sorted(set(seqs))):
        rows += conn.query(
            f"{_build_select_sql(conn)} WHERE seq IN ({placeholders}) ORDER BY seq", batch
        )
    return rows


def read_control_rows(conn: Connection, start: int, end: int) -> list[EventRow]:
    """Return the events in [start, end) whose first field is not `action_type` or `agent_id`.

    That includes every hold and release. The condition is that of the index `control_events`.
    """
    sql = """SELECT seq FROM events WHERE substr(entry, 1, 3) != '{"a' AND seq >= ? AND seq < ?"""
    return read_rows(conn, [seq for (seq,) in conn.query(sql, (start, end))])


def read_size(conn: Connection) -> int:
    last = conn.query(LAST_SEQ)[0][0]
    return 0 if last is None else int(last) + 1


def find_next_seq(conn: Connection, start: int) -> int | None:
    """Return the lowest `seq` >= `start`, or None. Only a corrupt log has gaps."""
    next_seq: int | None = conn.query("SELECT min(seq) FROM events WHERE seq >= ?", (start,))[0][0]
    return next_seq


def read_leaf(conn: Connection, seq: int) -> bytes | None:
    return read_nodes(conn, [(0, seq)]).get((0, seq))


def read_hashes(conn: Connection, seqs: set[int]) -> dict[int, bytes]:
    """Return the `hashes` of the existing events among `seqs`."""
    hashes_by_seq: dict[int, bytes] = {}
    select = f"SELECT seq, {conn.cast_to_bytes('hashes')} FROM events"
    for placeholders, batch in build_in_clauses(sorted(seqs)):
        hashes_by_seq.update(conn.query(f"{select} WHERE seq IN ({placeholders})", batch))
    return hashes_by_seq


def read_nodes(conn: Connection, nodes: Iterable[Node]) -> dict[Node, bytes]:
    """Return the stored hashes of `nodes`, omitting missing or truncated ones."""
    leaf_indexes = {node: tree.get_last_leaf_index(node) for node in nodes}
    hashes_by_seq = read_hashes(conn, set(leaf_indexes.values()))
    return {
        node: digest
        for node, seq in leaf_indexes.items()
        if len(digest := get_node_hash(hashes_by_seq.get(seq, b""), node[0])) == HASH_SIZE
    }


def get_node_hash(hashes: bytes, level: int) -> bytes:
    """Return the hash at `level` from an event's `hashes`. Level 0 is the leaf."""
    return hashes[level * HASH_SIZE : (level + 1) * HASH_SIZE]


def read_frontier(conn: Connection, size: int) -> list[bytes]:
    """Return the frontier that `tree.append_leaves` needs to append at `size`.

    A missing node is replaced by zeros so that recording can continue. The resulting tree extends
    no checkpoint, so it is never signed.
    """
    nodes = tree.list_span_nodes((0, size))
    hashes = read_nodes(conn, nodes)
    return [hashes.get(node, bytes(HASH_SIZE)) for node in nodes]


def read_commit(conn: Connection, size: int) -> tuple[list[bytes], bytes]:
    """Return the frontier at `size`, as `read_frontier` does, and the MAC of its last row."""
    nodes = tree.list_span_nodes((0, size))
    seqs = [*map(tree.get_last_leaf_index, nodes)]
    select = f"SELECT seq, {conn.cast_to_bytes('hashes')}, {conn.cast_to_bytes('mac')} FROM events"
    rows = {
        seq: (hashes, mac)
        for placeholders, batch in build_in_clauses(seqs)
        for seq, hashes, mac in conn.query(f"{select} WHERE seq IN ({placeholders})", batch)
    }
    missing = b"", b""
    frontier = [
        get_node_hash(rows.get(seq, missing)[0], level).ljust(HASH_SIZE, b"\0")
        for seq, (level, _) in zip(seqs, nodes, strict=True)
    ]
    return frontier, rows.get(size - 1, missing)[1]


def list_commit_seqs(conn: Connection, start: int, end: int, limit: int) -> list[int]:
    """Return the last `limit` events in [start, end) that have a MAC, newest first."""
    sql = "SELECT seq FROM events WHERE seq >= ? AND seq < ? AND length(mac) > 0"
    return [seq for (seq,) in conn.query(f"{sql} ORDER BY seq DESC LIMIT ?", (start, end, limit))]


def is_prefix(conn: Connection, head: TreeHead, size: int, root: bytes) -> bool:
    """Return whether the stored nodes prove that the tree with `size` and `root` extends `head`."""
    if head.size == 0:
        return head.root == tree.EMPTY_ROOT
    if head.size > size:
        return False
    try:
        proof = read_roots(conn, tree.list_consistency_spans(head.size, size))
        tree.check_consistency(head.size, head.root, size, root, proof)
    except (BadProof, DamagedStore):
        return False
    return True


def read_roots(conn: Connection, spans: Sequence[Span]) -> list[bytes]:
    """Return the root of each span, reading O(log n) rows. Raise DamagedStore on a gap."""
    hashes = read_nodes(conn, [node for span in spans for node in tree.list_span_nodes(span)])
    try:
        return [tree.compute_span_root(span, hashes) for span in spans]
    except KeyError as error:
        raise DamagedStore(
            f"Cannot compute the tree root: event {tree.get_last_leaf_index(error.args[0])} is "
            "missing or corrupt; run `colibri verify`."
        ) from None
