"""MACs over derived data, so that a later reader need not derive it again.

An attestation states that a process with the commit key derived the data from the authentic first
`size` events. A missing or invalid attestation is not an error: the reader then derives the data
itself.
"""

import hmac
from collections.abc import Sequence
from typing import NamedTuple

from colibri.core import tree
from colibri.core.authentication import CommitKey
from colibri.core.entries import Entry, encode_entry
from colibri.core.notes import TreeHead
from colibri.projections.reader import LogReader
from colibri.store import events, tables
from colibri.store.events import EventRow


class Attestation(NamedTuple):
    size: int
    digest: bytes


def read_attestation(reader: LogReader, name: str) -> Attestation | None:
    """Return the attestation `name` if its MAC is valid for this log. Call inside a snapshot."""
    _, _, size, value = tables.read_position(reader.conn, name)
    if not (value and type(size) is int and 0 < size <= reader.size and reader.trusted.key):
        return None
    attestation = Attestation(size, value[tree.HASH_SIZE :])
    expected_mac = _compute_mac(reader, reader.trusted.key, name, attestation)
    return attestation if hmac.compare_digest(value[: tree.HASH_SIZE], expected_mac) else None


def write_attestation(reader: LogReader, name: str, attestation: Attestation | None) -> None:
    """Save `attestation`, or delete the saved row if it is None. Call inside a transaction."""
    if attestation and (key := reader.trusted.key):
        value = _compute_mac(reader, key, name, attestation) + attestation.digest
        tables.write_cursor(reader.conn, name, attestation.size, value)
    else:
        reader.conn.query("DELETE FROM cursors WHERE name = ?", [name])


def _compute_mac(reader: LogReader, key: CommitKey, name: str, attestation: Attestation) -> bytes:
    # The prefix is not a valid size, so no message is also that of a commit.
    frontier = events.read_frontier(reader.conn, attestation.size)
    header = f"colibri attestation\n{name}\n{attestation.size}\n".encode()
    return hmac.digest(key.secret, b"".join((header, *frontier, attestation.digest)), "sha256")


def is_range_in_tree(reader: LogReader, start: int, end: int, rows: Sequence[EventRow]) -> bool:
    """Return whether `rows` are the events in [start, end) under the snapshot's root."""
    if len(rows) != end - start:
        return False
    frontier, trusted = events.read_frontier(reader.conn, start), reader.trusted
    tree.append_leaves(frontier, start, [row[1] for row in rows])
    head = TreeHead("", end, tree.fold_frontier(frontier))
    return events.is_prefix(reader.conn, head, trusted.log_size, trusted.log_root)


def are_entries_in_tree(reader: LogReader, entries: Sequence[Entry]) -> bool:
    """Return whether `entries`, as they were decoded, are under the snapshot's root."""
    return all(
        is_range_in_tree(reader, entry.seq, entry.seq + 1, [(entry.seq, encode_entry(entry), b"")])
        for entry in entries
    )
