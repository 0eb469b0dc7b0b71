"""Verification of stored entries against the log's Merkle tree."""

from collections.abc import Iterator, Sequence

from colibri.core import tree
from colibri.core.entries import Entry
from colibri.core.errors import DamagedStore
from colibri.core.findings import RESTORE_ADVICE, Finding, make_event_finding, make_gap_finding
from colibri.core.tree import HASH_SIZE
from colibri.projections.definitions import decode_rows
from colibri.projections.reader import LogReader
from colibri.store import events
from colibri.store.events import EventRow


def check_range(
    reader: LogReader, start: int, end: int, rows: Sequence[EventRow], entries: Sequence[Entry] = ()
) -> list[Finding]:
    """Check that [start, end) has no gaps and that its stored hashes match its entries.

    Nodes left of `start` are trusted here and verified with their own range, so if every range
    passes, every stored root is the root of the entries.
    """
    if len(rows) == end - start:
        frontier = events.read_frontier(reader.conn, start)
        expected_hashes = tree.append_leaves(frontier, start, [row[1] for row in rows])
        if expected_hashes == [row[2] for row in rows]:
            return []
    return list(_locate_mismatches(reader, start, end, rows, entries or decode_rows(rows)))


def _locate_mismatches(
    reader: LogReader, start: int, end: int, rows: Sequence[EventRow], entries: Sequence[Entry]
) -> Iterator[Finding]:
    """Check each hash against its stored children, so that one change yields one finding."""
    nodes = events.read_nodes(reader.conn, tree.list_span_nodes((0, start)))
    expected_seq = start
    for (seq, data, hashes), entry in zip(rows, entries, strict=True):
        if seq > expected_seq:
            yield make_gap_finding(expected_seq, seq)
        expected_seq = seq + 1
        height = (seq ^ (seq + 1)).bit_length()
        is_valid = len(hashes) == height * HASH_SIZE
        for level in range(height):
            index = seq >> level
            nodes[level, index] = events.get_node_hash(hashes, level)
            if level and (left := nodes.get((level - 1, 2 * index))) is not None:
                is_valid &= nodes[level, index] == tree.hash_children(
                    left, nodes[level - 1, 2 * index + 1]
                )
        if nodes[0, seq] != tree.hash_leaf(data):
            yield make_event_finding(
                entry, "altered", f"does not match its hash in the tree; {RESTORE_ADVICE}"
            )
        elif not is_valid:
            yield Finding(
                kind="altered",
                place=f"the tree at event {seq}",
                message=f"The tree hashes stored with event {seq} do not match it and the "
                f"preceding events, so one of them was modified; {RESTORE_ADVICE}.",
                seq=seq,
            )
    if expected_seq < end:
        yield make_gap_finding(expected_seq, end)


def is_in_tree(reader: LogReader, rows: Sequence[EventRow], size: int, root: bytes) -> bool:
    """Return whether all `rows`, contiguous or not, are in the tree with `size` and `root`."""
    leaves = {seq: tree.hash_leaf(data) for seq, data, _ in rows}
    proof_nodes = events.read_nodes(reader.conn, tree.list_proof_nodes(leaves, size))
    try:
        return tree.compute_root_from_leaves(leaves, size, proof_nodes) == root
    except KeyError:
        return False


def is_under_root(reader: LogReader, rows: Sequence[EventRow]) -> bool:
    """Return whether `rows` are under the snapshot's root, which a checkpoint must then cover."""
    size = events.read_size(reader.conn)
    try:
        return not rows or is_in_tree(
            reader, rows, size, *events.read_roots(reader.conn, [(0, size)])
        )
    except DamagedStore:
        return False
