"""RestrictedReader: the log filtered to one agent. Every query runs on it unchanged."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

import msgspec

from colibri.core.entries import (
    WRITTEN_KINDS,
    Entry,
    Record,
    Seal,
    SessionStart,
    Span,
    Unreadable,
    encode_field,
    is_agent_match,
)
from colibri.core.errors import Forbidden
from colibri.projections.definitions import (
    ACTIVITY,
    CONTROL_EVENTS,
    SESSIONS,
    TASKS,
    Projection,
    decode_rows,
)
from colibri.projections.reader import MAX_SEQ, LogReader
from colibri.store import events
from colibri.store.tables import Head, Sums

E = TypeVar("E", bound=Entry)

DELEGATED_ATTRIBUTES = frozenset(
    {
        *("conn", "store", "get_shared", "snapshot", "refresh"),
        *("size", "cursor", "position", "projections_invalid", "unknown_kind"),
        "count_heads_by_length",
        *("trusted", "trusted_head", "authenticate_log", "list_tables"),
    }
)
"""The attributes of LogReader that need no filter: its state, counts and trust."""

_NAME_FIELDS = frozenset({"agent_id", "task_id", "session_id", "name"})
_KINDS: tuple[type[Entry], ...] = (*WRITTEN_KINDS, Unreadable)
_LOG_EVENTS = tuple(kind for kind in _KINDS if _NAME_FIELDS.isdisjoint(kind.__struct_fields__))
"""Entries that name no agent, task or session, and that checking a record may need."""
_BATCH_SIZE = 1024
_MAX_CACHED_OWNERS = 100_000
_MAX_CACHED_AGENTS = 256


class _TaskHeads(msgspec.Struct):
    """The first and last `seq` and the count of one agent's thoughts in each task."""

    size: int = 0
    heads: dict[str, Head] = {}


class RestrictedReader:
    """The interface of LogReader, limited to `owner`'s records and the sessions that it owns.

    Visibility is decided from entries, never from a projection. An attribute that is neither
    defined here nor in DELEGATED_ATTRIBUTES raises Forbidden.
    """

    def __init__(self, reader: LogReader, owner: str) -> None:
        self.unrestricted, self.owner = reader, owner

    def __getattr__(self, name: str) -> Any:
        if name in DELEGATED_ATTRIBUTES:
            return getattr(self.unrestricted, name)
        raise Forbidden(f"This query needs LogReader.{name}, which the role agent cannot use.")

    @property
    def cache(self) -> dict[str, Any]:
        caches: dict[str, dict[str, Any]] = self.unrestricted.cache.setdefault("agents", {})
        if self.owner not in caches and len(caches) >= _MAX_CACHED_AGENTS:
            del caches[next(iter(caches))]
        return caches.setdefault(self.owner, {})

    def is_visible(self, entry: Entry) -> bool:
        if isinstance(entry, Record | SessionStart) and entry.agent_id:
            return is_agent_match(entry.agent_id, self.owner)
        return isinstance(entry, SessionStart | Seal) and self.owns_session(entry.session_id)

    def owns_session(self, session_id: str, staged: Sequence[Entry] = ()) -> bool:
        """Return whether the session's start names `owner` or, if it has no name, step 0 does."""
        owners: dict[str, str] = self.unrestricted.cache.setdefault("session owners", {})
        if not (agent_id := owners.get(session_id)):
            stored = self.unrestricted.get_indexed_entries(SESSIONS, session_id, 2)
            if agent_id := _find_owner(session_id, stored):
                if len(owners) >= _MAX_CACHED_OWNERS:
                    owners.clear()
                owners[session_id] = agent_id
            else:
                agent_id = _find_owner(session_id, [*stored, *staged])
        return is_agent_match(agent_id or "", self.owner)

    def read_entries(self, seqs: Iterable[int]) -> list[Entry]:
        entries = self.unrestricted.read_entries(seqs)
        return [e for e in entries if self.is_visible(e) or isinstance(e, _LOG_EVENTS)]

    def _find_hidden_seqs(self, seqs: Iterable[int]) -> set[int]:
        """A missing or unreadable event is not hidden, so that a query can report it."""
        entries = self.unrestricted.read_entries(seqs)
        return {e.seq for e in entries if not (self.is_visible(e) or isinstance(e, _LOG_EVENTS))}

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
        visible: list[int] = []
        step = min(limit, _BATCH_SIZE)
        while len(visible) < limit:
            seqs = self.unrestricted.read_seqs(
                projection, key, start, end, step, newest_first=newest_first
            )
            hidden = self._find_hidden_seqs(seqs)
            visible += [seq for seq in seqs if seq not in hidden]
            if len(seqs) < step:
                break
            start, end = (start, seqs[-1]) if newest_first else (seqs[-1] + 1, end)
            step = min(4 * step, _BATCH_SIZE)
        return visible[:limit]

    get_indexed_entries = LogReader.get_indexed_entries

    def scan_entries(self, projection: Projection, key: str, end: int = MAX_SEQ) -> Iterator[Entry]:
        return filter(self.is_visible, self.unrestricted.scan_entries(projection, key, end))

    def read_control_events(self, kind: type[E]) -> list[E]:
        """Erasures and archives are needed to load content; other agents' must not be displayed."""
        if not issubclass(kind, (Span, *_LOG_EVENTS)):
            raise Forbidden(f"The role agent cannot read events of the type {kind.__name__}.")
        return self.unrestricted.read_control_events(kind)

    def read_groups(self, projection: Projection, keys: Iterable[str]) -> dict[str, list[int]]:
        groups = self.unrestricted.read_groups(projection, keys)
        hidden = self._find_hidden_seqs(seq for seqs in groups.values() for seq in seqs)
        groups = {key: [seq for seq in seqs if seq not in hidden] for key, seqs in groups.items()}
        return {key: seqs for key, seqs in groups.items() if seqs}

    def read_sums(self, projection: Projection, low: str, high: str) -> dict[str, Sums]:
        """Each key of a projection with sums must cover the events of one agent only."""
        sums = self.unrestricted.read_sums(projection, low, high)
        hidden = self._find_hidden_seqs(row[0] for row in sums.values())
        return {key: row for key, row in sums.items() if row[0] not in hidden}

    def read_heads(self, projection: Projection, keys: Iterable[str]) -> dict[str, Head]:
        if projection is TASKS:
            heads = self._load_task_heads()
            return {key: heads[key] for key in keys if key in heads}
        return self._filter_heads(projection, self.unrestricted.read_heads(projection, keys))

    def read_first_key(self, projection: Projection, low: str, high: str) -> str | None:
        return min(self.read_heads_between(projection, low, high), default=None)

    def read_seq_range(self, projection: Projection, low: str, high: str, suffix: str) -> range:
        """The range only bounds a scan, so it may include other agents' events."""
        return self.unrestricted.read_seq_range(projection, low, high, suffix)

    def read_heads_between(self, projection: Projection, low: str, high: str) -> dict[str, Head]:
        if projection is TASKS:
            return {
                key: head for key, head in self._load_task_heads().items() if low <= key <= high
            }
        heads = self.unrestricted.read_heads_between(projection, low, high)
        return self._filter_heads(projection, heads)

    def iterate_recent_heads(
        self, projection: Projection, end: int = MAX_SEQ, step: int = 64
    ) -> Iterator[dict[str, Head]]:
        pending: dict[str, Head] = {}
        for heads, min_seq in self._iterate_head_batches(projection, step):
            pending |= {key: head for key, head in heads.items() if head.last_seq < end}
            keys = [key for key, head in pending.items() if head.last_seq >= min_seq]
            keys.sort(key=lambda key: pending[key].last_seq, reverse=True)
            for start in range(0, len(keys), step):
                yield {key: pending.pop(key) for key in keys[start : start + step]}

    def _iterate_head_batches(
        self, projection: Projection, step: int
    ) -> Iterator[tuple[dict[str, Head], int]]:
        """Yield visible heads, with a `seq` greater than the `last_seq` of every later head."""
        if projection is TASKS:
            yield self._load_task_heads(), 0
            return
        for heads in self.unrestricted.iterate_recent_heads(projection, step=max(step, 256)):
            min_seq = min((head.last_seq for head in heads.values()), default=MAX_SEQ)
            yield self._filter_heads(projection, heads), min_seq
        yield {}, 0

    def read_latest_entries(self, projection: Projection, keys: Iterable[str]) -> dict[str, Entry]:
        latest = {}
        for key, entry in self.unrestricted.read_latest_entries(projection, keys).items():
            if projection is SESSIONS and not self.owns_session(key):
                continue
            if self.is_visible(entry):
                latest[key] = entry
            else:
                seqs = self.read_seqs(projection, key, limit=1, newest_first=True)
                for earlier in self.read_entries(seqs):
                    latest[key] = earlier
        return latest

    def _filter_heads(self, projection: Projection, heads: dict[str, Head]) -> dict[str, Head]:
        if projection is ACTIVITY or projection is CONTROL_EVENTS:
            return heads  # the log's counts
        if projection is not SESSIONS:
            raise Forbidden(f"The role agent cannot read the projection {projection.name!r}.")
        starts = self.unrestricted.read_entries(head.first_seq for head in heads.values())
        owned = {
            (e.session_id, e.seq) for e in starts if type(e) is SessionStart and self.is_visible(e)
        }
        heads = {key: head for key, head in heads.items() if (key, head.first_seq) in owned}
        hidden = self._find_hidden_seqs(head.last_seq for head in heads.values())
        for key, head in heads.items():
            if head.last_seq in hidden:  # a collaborator joined the session
                seqs = self.read_seqs(SESSIONS, key, limit=1, newest_first=True)
                heads[key] = head._replace(last_seq=max(seqs, default=head.first_seq))
        return heads

    def _load_task_heads(self) -> dict[str, Head]:
        """Scan the events that are new since the last call. A stored head covers all agents."""
        cached: _TaskHeads = self.cache.setdefault("task heads", _TaskHeads())
        size = self.unrestricted.size
        patterns = [encode_field("agent_id", self.owner)[:-1], encode_field("kind", "thought")]
        while cached.size < size:
            rows = events.read_range(self.conn, cached.size, size, _BATCH_SIZE, containing=patterns)
            entries = [entry for entry in decode_rows(rows) if self.is_visible(entry)]
            for key, seq in TASKS.get_index_keys(entries):
                first_seq, _, length = cached.heads.get(key, (seq, 0, 0))
                cached.heads[key] = Head(first_seq, seq, length + 1)
            cached.size = rows[-1][0] + 1 if len(rows) == _BATCH_SIZE else size
        return cached.heads


def _find_owner(session_id: str, entries: Iterable[Entry]) -> str | None:
    for entry in entries:
        if (
            isinstance(entry, Record | SessionStart)
            and entry.session_id == session_id
            and entry.agent_id
            and getattr(entry, "step_index", 0) == 0
        ):
            return entry.agent_id
    return None


def restrict_reader(reader: LogReader, owner: str) -> LogReader:
    return cast(LogReader, RestrictedReader(reader, owner))
