"""LogReader: the current projections, as their tables plus every event past their cursor.

The tables are updated in large batches, because updating them in each commit halves the append
rate. The reader indexes the tail in memory, so no read waits for a lock or misses a write.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from colibri.core.entries import Entry, Hold, encode_field
from colibri.core.errors import DamagedStore, NotFound
from colibri.core.logs import get_logger
from colibri.core.notes import TreeHead
from colibri.projections.definitions import (
    ACTIVITY,
    CONTROL_EVENTS,
    CURSOR,
    TASKS,
    Projection,
    ProjectionDelta,
    decode_rows,
    find_unknown_kind,
    list_projection_tables,
)
from colibri.store import events, schema, tables
from colibri.store.authentication import TrustedState, read_trusted_state
from colibri.store.backends import connect
from colibri.store.connection import DEFAULT_TIMEOUTS, Connection, Timeouts
from colibri.store.location import Store
from colibri.store.tables import Head, Position, Sums, add_sums

logger = get_logger("projections")

E = TypeVar("E", bound=Entry)
T = TypeVar("T")

MAX_SEQ = 2**62
_READ_BATCH_EVENTS = 4096


class LogReader:
    """Reads the log on its connection's thread. Use it inside `snapshot`, or after `refresh`."""

    owner: str | None = None
    """The agent whose records alone are visible, on an `access.reader.RestrictedReader`."""

    def __init__(self, conn: Connection) -> None:
        self.conn = conn
        self.store = conn.store
        self.trusted_head: TreeHead | None = None
        """A checkpoint that the operator trusts, in addition to the anchor's."""
        self.shared: dict[type, Any] = {}
        """One instance per type. An open log assigns the same dict to all of its readers."""
        self.reset()

    @property
    def unrestricted(self) -> "LogReader":
        """The reader of all agents' events. Its results must be filtered for the caller."""
        return self

    def is_visible(self, entry: Entry) -> bool:
        """Return whether the caller may see `entry`. Check each row read from `conn`."""
        return True

    def get_shared(self, kind: type[T]) -> T:
        """Return the instance of `kind` that the readers of this open log share.

        Every principal gets the same instance. Keep the results of queries in `cache` instead.
        """
        instance: T = self.shared.get(kind) or self.shared.setdefault(kind, kind())
        return instance

    def close(self) -> None:
        self.conn.close()

    def reset(self) -> None:
        self.position = Position(0, b"", None, None)
        self.size = 0
        self.cursor = 0
        """The number of events in the projection tables."""
        self.projections_invalid = True
        """True if a table is missing or the cursor is from another history, until a replay."""
        self._is_repaired: Callable[[], bool] | None = None
        """Detects a replay that repaired the tables without changing the cursor."""
        self.unknown_kind: str | None = None
        """The kind of an intact event past the cursor that only a newer format defines."""
        self.tail = ProjectionDelta()
        self.cache: dict[str, Any] = {}
        """Values that callers derive from the log. Cleared when the history changes."""
        self._trusted: TrustedState | None = None
        self._is_trusted_current = False

    @property
    def trusted(self) -> TrustedState:
        """The authenticated size and root of this snapshot, and its unauthenticated ranges.

        A state whose MAC covers the whole log is reused until the log changes.
        """
        if self._trusted and self._is_trusted_current:
            return self._trusted
        return self.authenticate_log()

    def authenticate_log(self) -> TrustedState:
        """Compute `trusted` from the stored rows, ignoring the cached state."""
        previous = self._trusted
        state = read_trusted_state(self.conn, self.size, trusted_head=self.trusted_head)
        if previous and (
            state.ranges != previous.ranges or state.effective_size < previous.effective_size
        ):
            self.cache.clear()
        self._trusted, self._is_trusted_current = state, True
        return state

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        with self.conn.snapshot():
            self.refresh()
            yield

    def refresh(self) -> bool:
        """Load new events, inside a snapshot or transaction. Return whether the log changed."""
        position = tables.read_position(self.conn, CURSOR)
        if self._is_repaired and self._is_repaired():
            self.reset()
        is_unchanged, state = position == self.position, self._trusted
        self._is_trusted_current &= bool(
            is_unchanged and state and state.has_mac and state.is_complete
        )
        if is_unchanged:
            return False
        try:
            self._load_tail(position)
        except BaseException:
            self.reset()
            raise
        return True

    def _load_tail(self, position: Position) -> None:
        if self.size and not self._has_prefix(
            self.size, events.get_node_hash(self.position.last_hashes, 0)
        ):
            self.reset()
        if position[2:] != self.position[2:]:
            size = position.cursor if type(position.cursor) is int else -1
            self._is_repaired = None if self._has_tables() else self._has_tables
            self.projections_invalid = bool(self._is_repaired) or not self._has_prefix(
                size, position.cursor_leaf
            )
            self.size = self.cursor = 0 if self.projections_invalid else size
            self.tail = ProjectionDelta()
        while rows := events.read_range(self.conn, self.size, position.size, _READ_BATCH_EVENTS):
            entries = decode_rows(rows)
            self.tail.add_entries(entries)
            self.unknown_kind = self.unknown_kind or find_unknown_kind(self.conn, rows, entries)
            self.size = rows[-1][0] + 1
        self.size, self.position = position.size, position

    def _has_prefix(self, size: int, leaf: bytes | None) -> bool:
        """Return whether the first `size` events of the log end in `leaf`."""
        if size <= 0:
            return size == 0 and not leaf
        return events.read_leaf(self.conn, size - 1) == leaf

    def are_heads_consistent(self) -> bool:
        """Return whether the chain heads account for every thought. This reads all heads.

        An index and a head that agree can still both be missing a task or its last events.
        """
        try:
            thoughts = tables.sum_lengths(self.conn, str(ACTIVITY.heads), key_suffix=" thought")
            return tables.sum_lengths(self.conn, str(TASKS.heads)) == thoughts
        except DamagedStore as error:
            logger.debug("Cannot sum the chain heads of %s: %s", self.store, error)
            return False

    def _has_tables(self) -> bool:
        return tables.check_tables_exist(self.conn, self.list_tables())

    def list_tables(self) -> list[str]:
        """Return the projection tables that the store's format has."""
        return list_projection_tables(is_format_1=not schema.has_mac_column(self.conn))

    def invalidate_projections(self) -> None:
        """Ignore the tables and index the log in memory, until the heads are consistent."""
        self._is_repaired = self.are_heads_consistent
        self.projections_invalid, self.size, self.cursor, self.tail = True, 0, 0, ProjectionDelta()
        self._load_tail(self.position)

    def record_append(self, entries: Sequence[Entry], last_hashes: bytes) -> None:
        """Index `entries`, which this connection just committed, without reading them back."""
        self.tail.add_entries(entries)
        self.size += len(entries)
        self._is_trusted_current = False
        self.position = Position(self.size, last_hashes, *self.position[2:])

    def save_projections(self) -> None:
        """Write the tail to the tables, in a transaction of its own."""
        with self.conn.transaction():
            self.refresh()
            if self.projections_invalid or self.unknown_kind or self.cursor == self.size:
                return
            leaf = events.get_node_hash(self.position.last_hashes, 0)
            self.tail.save_to_tables(self.conn)
            tables.write_cursor(self.conn, CURSOR, self.size, leaf)
        self.cursor, self.tail = self.size, ProjectionDelta()
        self.position = self.position._replace(cursor=self.size, cursor_leaf=leaf)

    def read_entries(self, seqs: Iterable[int]) -> list[Entry]:
        """Return the entries of the `seqs` that exist, oldest first."""
        return decode_rows(events.read_rows(self.conn, seqs))

    def read_seqs(
        self,
        projection: Projection,
        key: str,
        start: int = 0,
        end: int = MAX_SEQ,
        limit: int = MAX_SEQ,
        *,
        newest_first: bool = False,
    ) -> list[int]:
        """Return up to `limit` events in [start, end) that are indexed under `key`."""
        tail_seqs = self.tail.get_groups(projection).get(key, [])
        tail_seqs = tail_seqs[bisect_left(tail_seqs, start) : bisect_left(tail_seqs, end)]
        stored: list[int] = []
        if projection.index and start < self.cursor:
            end = min(end, self.cursor)
            stored = tables.read_index(
                self.conn, projection.index, key, start, end, limit, newest_first
            )
        return (tail_seqs[::-1] + stored if newest_first else stored + tail_seqs)[:limit]

    def read_groups(self, projection: Projection, keys: Iterable[str]) -> dict[str, list[int]]:
        """Return the events that are indexed under each of `keys` that has any."""
        keys, groups = list(keys), {}
        if projection.index and self.cursor:
            groups = tables.read_groups(self.conn, projection.index, keys, 0, self.cursor)
        for key in keys:
            if tail_seqs := self.tail.get_groups(projection).get(key):
                groups[key] = groups.get(key, []) + tail_seqs
        return groups

    def read_sums(self, projection: Projection, low: str, high: str) -> dict[str, Sums]:
        """Return the sums whose keys are in [low, high]."""
        sums = {}
        if projection.sums and self.cursor and projection.sums in self.list_tables():
            sums = tables.read_sums(self.conn, projection.sums, low, high)
        for key, tail_sums in self.tail.get_sums(projection).items():
            if low <= key <= high:
                sums[key] = add_sums(sums.get(key), tail_sums)
        return sums

    def get_indexed_entries(
        self, projection: Projection, key: str, limit: int = MAX_SEQ
    ) -> list[Entry]:
        """Return the first `limit` entries under `key`, except those indexed there in error."""
        entries = self.read_entries(self.read_seqs(projection, key, limit=limit))
        return [entry for entry in entries if _has_key(projection, key, entry)]

    def read_heads(self, projection: Projection, keys: Iterable[str]) -> dict[str, Head]:
        unique_keys = list(set(keys))
        stored = {}
        if projection.heads and not self.projections_invalid:
            stored = tables.read_heads(self.conn, projection.heads, unique_keys)
        return self._merge_tail_heads(projection, stored, unique_keys)

    def read_heads_between(self, projection: Projection, low: str, high: str) -> dict[str, Head]:
        """Return the heads whose keys are in [low, high]."""
        stored = {}
        if projection.heads and not self.projections_invalid:
            stored = tables.read_heads_between(self.conn, projection.heads, low, high)
        keys = [key for key in self.tail.get_groups(projection) if low <= key <= high]
        return self._merge_tail_heads(projection, stored, keys)

    def read_first_key(self, projection: Projection, low: str, high: str) -> str | None:
        """Return the lowest key in [low, high] that has a head."""
        keys = [key for key in self.tail.get_groups(projection) if low <= key <= high]
        if projection.heads and not self.projections_invalid:
            keys += tables.read_first_keys(self.conn, projection.heads, low, high)
        return min(keys, default=None)

    def read_seq_range(self, projection: Projection, low: str, high: str, suffix: str) -> range:
        """Return the range of the events whose keys are in [low, high] and end with `suffix`."""
        bounds = []
        if projection.heads and not self.projections_invalid:
            bounds = tables.read_seq_bounds(self.conn, projection.heads, low, high, suffix)
        for key, seqs in self.tail.get_groups(projection).items():
            if low <= key <= high and key.endswith(suffix):
                bounds += seqs[0], seqs[-1]
        return range(min(bounds), max(bounds) + 1) if bounds else range(0)

    def _merge_tail_heads(
        self, projection: Projection, heads: dict[str, Head], keys: Iterable[str]
    ) -> dict[str, Head]:
        groups = self.tail.get_groups(projection)
        for key in keys:
            if seqs := groups.get(key):
                first, _, length = heads.get(key, (seqs[0], 0, 0))
                heads[key] = Head(first, seqs[-1], length + len(seqs))
        return heads

    def iterate_recent_heads(
        self, projection: Projection, end: int = MAX_SEQ, step: int = 64
    ) -> Iterator[dict[str, Head]]:
        """Yield the heads whose last event is before `end`, newest first, `step` at a time."""
        groups = self.tail.get_groups(projection)
        keys = [key for key, seqs in groups.items() if seqs[-1] < end]
        keys.sort(key=lambda key: groups[key][-1], reverse=True)
        for start in range(0, len(keys), step):
            heads = self.read_heads(projection, keys[start : start + step])
            yield {key: heads[key] for key in keys[start : start + step]}
        if projection.heads and not self.projections_invalid:
            while stored := tables.read_recent_heads(self.conn, projection.heads, end, step):
                end = min(head.last_seq for head in stored.values())
                yield {key: head for key, head in stored.items() if key not in groups}

    def count_heads_by_length(self, projection: Projection) -> Counter[int]:
        """Return the number of keys for each event count."""
        lengths: Counter[int] = Counter()
        if projection.heads and not self.projections_invalid:
            lengths.update(tables.read_lengths(self.conn, projection.heads))
        groups = self.tail.get_groups(projection)
        for key, head in self.read_heads(projection, groups).items():
            lengths[head.length] += 1
            if stored_length := head.length - len(groups[key]):
                lengths[stored_length] -= 1
        return +lengths

    def read_latest_entries(self, projection: Projection, keys: Iterable[str]) -> dict[str, Entry]:
        """Return the last entry of each of `keys` that has one.

        Appends link to this entry, so use the tables only if the index row, head row and entry
        agree; otherwise scan the log.
        """
        groups = self.tail.get_groups(projection)
        unique_keys = set(keys)
        last_seqs: dict[str, object] = {
            key: groups[key][-1] for key in unique_keys if key in groups
        }
        if projection.index and projection.heads and not self.projections_invalid:
            for key, indexed, head in tables.read_last_seqs(
                self.conn,
                projection.index,
                projection.heads,
                sorted(unique_keys - last_seqs.keys()),
            ):
                if indexed is not None or head is not None:
                    last_seqs[key] = indexed if indexed == head else None
        entries: dict[object, Entry] = {
            entry.seq: entry
            for entry in self.read_entries(s for s in last_seqs.values() if type(s) is int)
        }
        index_keys = set(projection.get_index_keys(list(entries.values())))
        latest = {}
        for key, seq in last_seqs.items():
            entry = (
                entries[seq]
                if (key, seq) in index_keys
                else next(self.scan_entries(projection, key), None)
            )
            if entry:
                latest[key] = entry
        return latest

    def scan_entries(self, projection: Projection, key: str, end: int = MAX_SEQ) -> Iterator[Entry]:
        """Yield the entries under `key`, newest first, by scanning the log without the tables."""
        patterns = [encode_field(projection.field, key)]
        limit = 1
        while rows := events.read_range(
            self.conn, 0, end, limit, containing=patterns, newest_first=True
        ):
            yield from (entry for entry in decode_rows(rows) if _has_key(projection, key, entry))
            end, limit = rows[-1][0], min(2 * limit, _READ_BATCH_EVENTS)

    def read_control_events(self, kind: type[E]) -> list[E]:
        """Return the control events of `kind` that take effect, oldest first.

        An unauthenticated event has no effect, unless it is a hold. Do not modify the cached list.
        """
        entries = self._read_all_control_events(kind)
        if not entries or kind is Hold:
            return entries
        trusted = self.trusted
        if not trusted.ranges and entries[-1].seq < trusted.effective_size:
            return entries
        return [entry for entry in entries if trusted.is_authentic(entry.seq)]

    def _read_all_control_events(self, kind: type[E]) -> list[E]:
        name = str(kind.__struct_config__.tag)
        head = self.read_heads(CONTROL_EVENTS, [name]).get(name)
        cached: list[E] = self.cache.setdefault(name, [])
        new_seqs = self.read_seqs(CONTROL_EVENTS, name, cached[-1].seq + 1 if cached else 0)
        cached += [entry for entry in self.read_entries(new_seqs) if isinstance(entry, kind)]
        if len(cached) != (head.length if head else 0):
            scanned = self.scan_entries(CONTROL_EVENTS, name)
            cached[:] = [entry for entry in scanned if isinstance(entry, kind)][::-1]
        return cached


def _has_key(projection: Projection, key: str, entry: Entry) -> bool:
    return (key, entry.seq) in projection.get_index_keys([entry])


def open_reader(
    store: Store, *, write: bool = False, timeouts: Timeouts = DEFAULT_TIMEOUTS
) -> LogReader:
    """Open an existing store. With `write`, the connection can run transactions."""
    conn = connect(store, write=write, timeouts=timeouts)
    try:
        version = schema.read_supported_version(conn)
        if version == 0:
            raise store.make_not_found_error()
        if version < schema.FORMAT_1_VERSION:
            raise NotFound(
                f"{store} has an earlier format (schema version {version}); run "
                "`colibri checkpoint` once to migrate it."
            )
    except DamagedStore as error:  # it still opens, so that verification can report it
        logger.debug("Cannot read the schema version of %s: %s", store, error)
    except BaseException:
        conn.close()
        raise
    return LogReader(conn)
