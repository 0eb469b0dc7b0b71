"""Projection definitions: the rules that index events by key.

To add a projection, register it here and create its tables in a migration.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from hashlib import blake2b

import msgspec

from colibri.core.entries import (
    TOKEN_FIELDS,
    USAGE_FIELDS,
    Action,
    Archive,
    Cosignature,
    Entry,
    Erasure,
    Format,
    Hold,
    Import,
    Loss,
    NewKey,
    Release,
    Seal,
    SessionStart,
    Thought,
    TokenChange,
    Unauthenticated,
    Unreadable,
    decode_entry,
    get_event_time,
)
from colibri.core.errors import NewerFormat
from colibri.core.times import normalize_timestamp
from colibri.core.tree import hash_leaf
from colibri.store import events, tables
from colibri.store.authentication import read_trusted_state
from colibri.store.connection import Connection
from colibri.store.events import EventRow

CURSOR = "projections"
"""The name of the cursor that counts the events in the projection tables."""
_MAX_PENDING_ENTRIES = 2048

IndexKeys = Iterable[tuple[str, int]]
_SeqsByProjection = dict[str, defaultdict[str, list[int]]]


class Projection(msgspec.Struct, frozen=True):
    """An index of the log in which each entry's keys depend on that entry alone.

    Any range can therefore be indexed independently, and appends, reads, replay and verification
    share one implementation.
    """

    name: str
    get_index_keys: Callable[[Sequence[Entry]], IndexKeys]
    """Returns (key, `seq`) for each entry that this projection indexes, in order."""
    index: str | None = None
    """The table that lists each key's events."""
    heads: str | None = None
    """The table with each key's first `seq`, last `seq` and event count."""
    field: str = ""
    """The entry field that holds the key, used to scan the log without the tables."""
    sums: str | None = None
    """The table with each key's first `seq` and the totals of `amount_fields`."""
    amount_fields: tuple[str, ...] = ()
    """The optional integer entry fields to total. They are also the columns of `sums`."""
    is_in_format_1: bool = True
    """False if format 1 has no such table. No entry of format 1 may then have a key."""

    @property
    def tables(self) -> list[str]:
        return [table for table in (self.index, self.heads, self.sums) if table]


PROJECTIONS: list[Projection] = []
PROJECTION_TABLES: list[str] = []


def _register_projection(projection: Projection) -> Projection:
    """Include `projection` in appends, reads, replay, verification and backups."""
    PROJECTIONS.append(projection)
    PROJECTION_TABLES.extend(projection.tables)
    return projection


def list_projection_tables(*, is_format_1: bool) -> list[str]:
    return [t for p in PROJECTIONS if p.is_in_format_1 or not is_format_1 for t in p.tables]


def _get_task_keys(entries: Sequence[Entry]) -> IndexKeys:
    return [(entry.task_id, entry.seq) for entry in entries if type(entry) is Thought]


TASKS = _register_projection(
    Projection("tasks", _get_task_keys, index="task_events", heads="chain_heads", field="task_id")
)


def _get_session_keys(entries: Sequence[Entry]) -> IndexKeys:
    return [
        (entry.session_id, entry.seq)
        for entry in entries
        if isinstance(entry, (Thought, Action, SessionStart, Seal)) and entry.session_id
    ]


def get_member_count(last_entry: Entry) -> int:
    """Return the number of members of the session whose last event is `last_entry`."""
    if isinstance(last_entry, Seal):
        return last_entry.action_count
    step_index = getattr(last_entry, "step_index", None)
    return 0 if step_index is None else step_index + 1


SESSIONS = _register_projection(
    Projection(
        "sessions",
        _get_session_keys,
        index="session_events",
        heads="session_heads",
        field="session_id",
    )
)


_CONTROL_KINDS = frozenset(
    {Archive, Erasure, Hold, Release, NewKey, Loss, TokenChange, Import, Format, Unauthenticated}
) | {Cosignature}


COSIGNER = "cosigner:"
"""The prefix of the key that indexes one cosigner's events."""


def _get_control_keys(entries: Sequence[Entry]) -> IndexKeys:
    return [
        (COSIGNER + entry.cosigner if type(entry) is Cosignature else entry.kind, entry.seq)
        for entry in entries
        if type(entry) in _CONTROL_KINDS
    ]


CONTROL_EVENTS = _register_projection(
    Projection(
        "markers", _get_control_keys, index="marker_events", heads="marker_heads", field="kind"
    )
)


IDEMPOTENCY = "key:"
IMPORTED_ID = "id:"
SUCCESSORS = "continues:"
SESSION_LINK = "link:"
TASK_LINKS = "links:"
TASK_ACTIONS = "actions:"
SESSION_THOUGHTS = "thoughts:"
SEALS = "seals"
"""The key of every seal. The constants above are key prefixes."""


def make_call_key(session_id: str, call_id: str) -> str:
    """Return the key that indexes the start and the end of a call."""
    return f"call:{len(session_id)}:{session_id}:{call_id}"


def _get_lookup_keys(entries: Sequence[Entry]) -> IndexKeys:
    for entry in entries:
        if type(entry) is Thought:
            if entry.idempotency_hash:
                yield IDEMPOTENCY + entry.idempotency_hash, entry.seq
            if entry.imported_at:
                yield IMPORTED_ID + entry.id, entry.seq
            if entry.session_id:
                yield SESSION_THOUGHTS + entry.session_id, entry.seq
        elif type(entry) is Action:
            if entry.idempotency_hash:
                yield IDEMPOTENCY + entry.idempotency_hash, entry.seq
            if entry.call_id:
                yield make_call_key(entry.session_id, entry.call_id), entry.seq
            if entry.task_id:
                yield TASK_ACTIONS + entry.task_id, entry.seq
            if entry.conversation_id and entry.call_id:
                yield SESSION_LINK + entry.call_id, entry.seq
                yield TASK_LINKS + entry.conversation_id, entry.seq
                if entry.continues:
                    yield SUCCESSORS + entry.continues, entry.seq
        elif type(entry) is SessionStart and entry.continues:
            yield SUCCESSORS + entry.continues, entry.seq
        elif type(entry) is Seal:
            yield SEALS, entry.seq


LOOKUPS = _register_projection(Projection("lookups", _get_lookup_keys, index="lookups"))


HOUR_PREFIX_CHARS = len("YYYY-MM-DDTHH")


def _get_activity_keys(entries: Sequence[Entry]) -> IndexKeys:
    keys, timestamp, kind, key = [], "", Entry, ""
    for entry in entries:
        if (event_time := get_event_time(entry)) != timestamp or type(entry) is not kind:
            timestamp, kind = event_time, type(entry)
            key = f"{normalize_timestamp(timestamp)[:HOUR_PREFIX_CHARS]} {entry.kind}"
        keys.append((key, entry.seq))
    return keys


ACTIVITY = _register_projection(Projection("activity", _get_activity_keys, heads="activity"))


PROMPT_SIZE_BOUNDS = (0, 32_000, 100_000, 128_000, 199_999, 200_000, 256_000, 272_000, 512_000)
"""The prompt sizes, in tokens, above which providers raise a call's prices."""
QUARTER_HOUR_CHARS = len("YYYY-MM-DDTHH:MM")


def get_quarter_hour(timestamp: str) -> str:
    """Return the start of the quarter hour of `timestamp`. Every time zone's day starts on one."""
    minute = timestamp[14:16]
    return timestamp[:14] + ("00", "15", "30", "45")[bisect_right(("15", "30", "45"), minute)]


def get_prompt_size(action: Action) -> int:
    return sum(getattr(action, name) or 0 for name in TOKEN_FIELDS if name != "output_tokens")


def get_size_class(prompt_size: int) -> int:
    """Return the number of PROMPT_SIZE_BOUNDS that `prompt_size` exceeds."""
    return bisect_left(PROMPT_SIZE_BOUNDS, prompt_size)


def hash_usage_dimensions(action: Action) -> str:
    """Hash the names that usage is grouped by; together they can exceed the limit of a key.

    An entry with no prompt tokens may correct an earlier one, so its `call_id` is included.
    """
    call_id = None if get_prompt_size(action) else action.call_id
    names = [action.session_id, action.agent_id, action.source, action.model, call_id]
    return blake2b(msgspec.json.encode(names), digest_size=12).hexdigest()


def _get_usage_keys(entries: Sequence[Entry]) -> IndexKeys:
    """A key is a quarter hour, a one-digit size class and the hash of the dimensions."""
    for entry in entries:
        if type(entry) is Action and (
            entry.input_tokens
            or entry.output_tokens
            or entry.cache_read_tokens
            or entry.cache_write_tokens
        ):
            quarter_hour = get_quarter_hour(get_event_time(entry))
            size_class = get_size_class(get_prompt_size(entry))
            yield f"{quarter_hour}{size_class}{hash_usage_dimensions(entry)}", entry.seq


USAGE = _register_projection(
    Projection(
        "usage",
        _get_usage_keys,
        sums="usage_sums",
        amount_fields=USAGE_FIELDS,
        is_in_format_1=False,
    )
)


def decode_rows(rows: Iterable[EventRow]) -> list[Entry]:
    return [decode_entry(seq, data) for seq, data, _ in rows]


def find_unknown_kind(
    conn: Connection, rows: Sequence[EventRow], entries: Sequence[Entry]
) -> str | None:
    """Return the kind of the first intact, authentic event that this format does not define."""
    if Unreadable in map(type, entries):
        with conn.snapshot():
            trusted = read_trusted_state(conn, events.read_size(conn))
        for (seq, data, hashes), entry in zip(rows, entries, strict=True):
            is_valid = hashes.startswith(hash_leaf(data)) and trusted.is_authentic(seq)
            if is_valid and isinstance(entry, Unreadable) and entry.unknown_kind:
                return entry.unknown_kind
    return None


def check_kinds(conn: Connection, rows: Sequence[EventRow], entries: Sequence[Entry]) -> None:
    """Raise NewerFormat if an event has a kind that only a later release defines."""
    if kind := find_unknown_kind(conn, rows, entries):
        raise NewerFormat(f"it has an event of kind {kind!r:.40}")


def sum_entries(
    projection: Projection, entries: Sequence[Entry], sums: dict[str, tables.Sums] | None = None
) -> dict[str, tables.Sums]:
    """Add the amounts of `entries` to `sums`, which is empty by default, and return it."""
    sums, keys = {} if sums is None else sums, list(projection.get_index_keys(entries))
    by_seq = {entry.seq: entry for entry in entries} if keys else {}
    for key, seq in keys:
        amounts = [getattr(by_seq[seq], name) or 0 for name in projection.amount_fields]
        sums[key] = tables.add_sums(sums.get(key), (seq, *amounts))
    return sums


class ProjectionDelta:
    """The `seq` values of a range of events, by projection name and key."""

    def __init__(self, entries: Sequence[Entry] = ()) -> None:
        self._groups: _SeqsByProjection = {
            projection.name: defaultdict(list) for projection in PROJECTIONS
        }
        self._sums: dict[str, dict[str, tables.Sums]] = {p.name: {} for p in PROJECTIONS if p.sums}
        self._pending = [*entries]
        self._indexed_counts: dict[str, int] = {}
        """For each projection, the number of `_pending` entries that it has indexed."""
        self._index_all_pending()

    def add_entries(self, entries: Sequence[Entry]) -> None:
        # Most deltas are discarded after a lookup in one projection or in none, so index on use.
        self._pending += entries
        if len(self._pending) >= _MAX_PENDING_ENTRIES:
            self._index_all_pending()

    def get_groups(self, projection: Projection) -> defaultdict[str, list[int]]:
        self._index_pending_entries(projection)
        return self._groups[projection.name]

    def get_sums(self, projection: Projection) -> dict[str, tables.Sums]:
        self._index_pending_entries(projection)
        return self._sums.get(projection.name, {})

    def _index_all_pending(self) -> None:
        for projection in PROJECTIONS:
            self._index_pending_entries(projection)
        self._pending, self._indexed_counts = [], {}

    def _index_pending_entries(self, projection: Projection) -> None:
        if not (entries := self._pending[self._indexed_counts.get(projection.name, 0) :]):
            return
        if projection.sums:
            sum_entries(projection, entries, self._sums[projection.name])
        else:
            groups = self._groups[projection.name]
            for key, seq in projection.get_index_keys(entries):
                groups[key].append(seq)
        self._indexed_counts[projection.name] = len(self._pending)

    def save_to_tables(self, conn: Connection, get_table_name: Callable[[str], str] = str) -> None:
        """Add the delta to the tables. The caller advances the cursor in the same transaction."""
        for projection in PROJECTIONS:
            groups = self.get_groups(projection)
            if projection.index:
                tables.add_to_index(conn, get_table_name(projection.index), groups)
            if projection.heads:
                tables.add_to_heads(conn, get_table_name(projection.heads), groups)
            if projection.sums and (sums := self.get_sums(projection)):
                table = get_table_name(projection.sums)
                tables.add_to_sums(conn, table, projection.amount_fields, sums)
