"""Reading the log's events in order, for user-defined projections."""

import msgspec

from colibri.checkpoints.signer import find_unauthenticated_range
from colibri.core.authentication import is_in_ranges
from colibri.core.entries import Entry, Unreadable
from colibri.core.errors import Conflict, DamagedStore, NewerFormat
from colibri.core.tree import hash_leaf
from colibri.projections.contents import MISSING, decode_body, list_invalid_ranges
from colibri.projections.definitions import decode_rows
from colibri.projections.reader import LogReader
from colibri.query.verified import ALTERED, load_verified_contents
from colibri.store import events

_MAX_BATCH_EVENTS = 1024
_MAX_BATCH_BYTES = 16 << 20


class Event(msgspec.Struct, frozen=True, gc=False):
    seq: int
    kind: str
    entry: str
    """The exact text that was hashed."""
    leaf_hash: str
    content: str | None
    content_state: str | None
    fields: Entry
    """The decoded entry."""
    verified: bool
    """False if the event matches its entry but is offline or not verified against the anchor."""


def read_visible_events(
    reader: LogReader, after: int, after_hash: str | None, end: int
) -> tuple[list[Event], Event | None]:
    """Return the visible events of the next batch, and its last event, which is the cursor."""
    batch = _read_events(reader.unrestricted, after, after_hash, end)
    return [e for e in batch if reader.is_visible(e.fields)], batch[-1] if batch else None


def _read_events(reader: LogReader, after: int, after_hash: str | None, end: int) -> list[Event]:
    """Return the next batch of events with a seq in (after, end).

    Raise Conflict if event `after` does not have `after_hash`, and DamagedStore if the next event
    is missing or altered.
    """
    if after_hash is not None:
        leaf = events.read_leaf(reader.conn, after)
        if leaf is None or leaf.hex() != after_hash.lower():
            raise Conflict(
                f"Event {after} of this log does not match after_hash {after_hash:.64}: the "
                "cursor belongs to another history. Run `colibri verify`, then restart from "
                "after=-1."
            )
    rows = events.read_range(reader.conn, after + 1, end, _MAX_BATCH_EVENTS)
    batch: list[Event] = []
    size_bytes = 0
    for (seq, data, hashes), (entry, state, body, verified) in zip(
        rows, load_verified_contents(reader, decode_rows(rows)), strict=True
    ):
        leaf, expected_seq = hash_leaf(data), after + 1 + len(batch)
        intact = seq == expected_seq and hashes.startswith(leaf)
        is_valid = state not in (ALTERED, MISSING) and not isinstance(entry, Unreadable)
        if not (intact and (is_valid or _is_acknowledged(reader, entry))):
            if batch:
                break
            if intact and verified and isinstance(entry, Unreadable) and entry.unknown_kind:
                raise NewerFormat(f"event {seq} is of kind {entry.unknown_kind!r:.40}")
            raise DamagedStore(f"Event {expected_seq} is missing or altered; run `colibri verify`.")
        batch.append(
            Event(
                seq,
                entry.kind,
                data.decode(errors="replace"),
                leaf.hex(),
                decode_body(body),
                state,
                entry,
                verified,
            )
        )
        if (size_bytes := size_bytes + len(body or b"")) >= _MAX_BATCH_BYTES:
            break
    return batch


def _is_acknowledged(reader: LogReader, entry: Entry) -> bool:
    """Return whether `entry` is unauthenticated, and was already invalid when acknowledged."""
    if isinstance(entry, Unreadable):
        return is_in_ranges(reader.trusted.ranges, entry.seq) and not find_unauthenticated_range(
            reader
        )
    return is_in_ranges(list_invalid_ranges(reader), entry.seq)
