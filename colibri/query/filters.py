"""Record filters, and the choice between an index lookup and a log scan to apply them."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import TypedDict

from colibri.core.chain import THOUGHT_TYPES
from colibri.core.entries import (
    ACTION_STATUSES,
    ACTION_TYPES,
    Action,
    Entry,
    Record,
    encode_field,
    get_action_type,
    get_event_time,
    is_agent_match,
)
from colibri.core.errors import InvalidParams
from colibri.core.limits import check_choice, check_optional_names
from colibri.core.times import normalize_timestamp, parse_timestamp
from colibri.projections.definitions import (
    ACTIVITY,
    HOUR_PREFIX_CHARS,
    LOOKUPS,
    SESSIONS,
    TASK_ACTIONS,
    TASKS,
    Projection,
    decode_rows,
)
from colibri.projections.lookup import list_all_successors, list_linked_sessions
from colibri.projections.reader import MAX_SEQ, LogReader
from colibri.query.calls import UNRESOLVED, Call, find_calls
from colibri.query.flags import load_flags
from colibri.query.projects import find_project_sessions
from colibri.store import events

RECORD_KINDS = ("thought", "action", "all")
_MAX_INDEX_KEYS = 256


class Filters(TypedDict, total=False):
    """`since` and `until` are inclusive: a date, an ISO 8601 time, an age (`2h`) or `today`."""

    kind: str | None
    task_id: str | None
    agent_id: str | None
    """`NAME` also matches `NAME/anything`."""
    session_id: str | None
    """Includes the sessions that continue it."""
    type: str | None
    """A thought type or an action type."""
    tool: str | None
    status: str | None
    """An action's status, or `unresolved`. A result that was corrected matches none."""
    source: str | None
    model: str | None
    flagged: bool | None
    project: str | None
    since: str | datetime | None
    until: str | datetime | None


class RecordSelection:
    """Validated filters, bound to a LogReader."""

    def __init__(self, reader: LogReader, filters: Filters) -> None:
        if unknown := filters.keys() - Filters.__annotations__.keys():
            valid_names = ", ".join(Filters.__annotations__)
            raise InvalidParams(f"Unknown filter {min(unknown)!r}; expected one of {valid_names}.")
        self._reader, self.is_flagged = reader, bool(filters.get("flagged"))
        record_type, self._status = filters.get("type"), filters.get("status")
        if record_type is not None:
            check_choice("type", record_type, (*THOUGHT_TYPES, *ACTION_TYPES))
        if self._status is not None:
            check_choice("status", self._status, (*ACTION_STATUSES, UNRESOLVED))
        self._action_type = record_type if record_type in ACTION_TYPES else None
        needs_action = self._action_type or any(
            map(filters.get, ("tool", "status", "model", "flagged"))
        )
        self._kind = filters.get("kind") or ("action" if needs_action else "thought")
        check_choice("kind", self._kind, RECORD_KINDS)
        if needs_action and self._kind == "all":
            self._kind = "action"
        exact = {
            "task_id": filters.get("task_id"),
            "type": None if self._action_type else record_type,
            "tool": filters.get("tool"),
            "status": "started" if self._status == UNRESOLVED else self._status,
            "source": filters.get("source"),
            "model": filters.get("model"),
            "kind": None if self._kind == "all" else self._kind,
        }
        self.agent_id, session_id = filters.get("agent_id"), filters.get("session_id")
        check_optional_names(agent_id=self.agent_id, session_id=session_id, **exact)
        self.agent_names = [name for name in (self.agent_id, reader.owner) if name]
        """A selected record's `agent_id` matches each of these."""
        self.exact = {field: value for field, value in exact.items() if value is not None}
        self._task_id = self.exact.get("task_id")
        self._linked_sessions = (
            list_linked_sessions(reader, self._task_id) if self._task_id else set()
        )
        if self._linked_sessions:  # their records have no `task_id`
            del self.exact["task_id"]
        since, until, project = filters.get("since"), filters.get("until"), filters.get("project")
        self.since = "" if since is None else parse_timestamp("since", since)
        self.until = "~" if until is None else parse_timestamp("until", until, end_of_day=True)
        self.sessions = None
        if session_id is not None:
            self.sessions = {session_id, *list_all_successors(reader, session_id)}
        if project is not None:
            self.sessions = find_project_sessions(reader, project, self.sessions)

    def has_dimensions(self, record: Record) -> bool:
        """Return whether `record` passes the filters on its names and type."""
        for field, value in self.exact.items():
            if getattr(record, field, None) != value:
                return False
        for name in self.agent_names:
            if not is_agent_match(record.agent_id, name):
                return False
        return (
            (self.sessions is None or record.session_id in self.sessions)
            and (
                self._task_id in (None, record.task_id)
                or record.session_id in self._linked_sessions
            )
            and (
                not self._action_type
                or (type(record) is Action and get_action_type(record) == self._action_type)
            )
        )

    def is_in_period(self, entry: Entry) -> bool:
        return self.since <= normalize_timestamp(get_event_time(entry)) <= self.until

    def select_records(self, entries: Iterable[Entry]) -> list[Record]:
        if self.since or self.until != "~":
            entries = filter(self.is_in_period, entries)
        records = [e for e in entries if isinstance(e, Record) and self.has_dimensions(e)]
        if self.is_flagged or self._status not in (None, "started"):
            calls = find_calls(self._reader, records)
            records = [r for r in records if self._has_status(r, calls.get(r.seq))]
            if self.is_flagged:
                flags = load_flags(self._reader, calls.values())
                return [r for r in records if r.seq in calls and calls[r.seq].first.seq in flags]
        return records

    def _has_status(self, record: Record, call: Call | None) -> bool:
        if call is None or self._status in (None, "started"):
            return True
        return record.seq == (call.result or call.first).seq

    def iterate_batches(
        self,
        start: int = 0,
        end: int = MAX_SEQ,
        *,
        newest_first: bool = False,
        batch_size: int = 1024,
    ) -> Iterator[list[Record]]:
        """Yield the matching records with a seq in [start, end), up to `batch_size` at a time."""
        reader, index_keys = self._reader, self._select_index_keys()
        start, end = self.narrow_range(start, min(end, reader.size))
        substrings = [encode_field(*pair) for pair in self.exact.items()]
        substrings += [encode_field("agent_id", name)[:-1] for name in self.agent_names]
        while start < end:
            if index_keys is None:
                entries = decode_rows(
                    events.read_range(
                        reader.conn,
                        start,
                        end,
                        batch_size,
                        containing=substrings,
                        newest_first=newest_first,
                    )
                )
                seqs = [entry.seq for entry in entries]
            else:
                indexed_seqs = {
                    seq
                    for projection, key in index_keys
                    for seq in reader.read_seqs(
                        projection, key, start, end, batch_size, newest_first=newest_first
                    )
                }
                seqs = sorted(indexed_seqs, reverse=newest_first)[:batch_size]
                entries = reader.read_entries(seqs)[:: -1 if newest_first else 1]
            if not seqs:
                return
            if records := self.select_records(entries):
                yield records
            start, end = (start, seqs[-1]) if newest_first else (seqs[-1] + 1, end)

    def _select_index_keys(self) -> list[tuple[Projection, str]] | None:
        """Return index keys that together cover every match, or None if a scan is required."""
        if self.sessions is not None and len(self.sessions) <= _MAX_INDEX_KEYS:
            return [(SESSIONS, session_id) for session_id in self.sessions]
        if (task_id := self._task_id) and len(self._linked_sessions) <= _MAX_INDEX_KEYS:
            index_keys = {"thought": (TASKS, task_id), "action": (LOOKUPS, TASK_ACTIONS + task_id)}
            keys = [source for kind, source in index_keys.items() if self._kind in (kind, "all")]
            return keys + [(SESSIONS, session_id) for session_id in self._linked_sessions]
        return None

    def narrow_range(self, start: int, end: int) -> tuple[int, int]:
        """Shrink [start, end) to the range that has records of the requested kind and hours."""
        if not self.since and self.until == "~" and self._kind != "action":
            return start, end
        kinds = ("thought", "action") if self._kind == "all" else (self._kind,)
        low, high = self.since[:HOUR_PREFIX_CHARS], self.until[:HOUR_PREFIX_CHARS] + "~"
        ranges = [r for k in kinds if (r := self._reader.read_seq_range(ACTIVITY, low, high, k))]
        return (
            max(start, min((seqs.start for seqs in ranges), default=end)),
            min(end, max((seqs.stop for seqs in ranges), default=start)),
        )
