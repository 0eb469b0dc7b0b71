"""Pages of records, tasks and sessions.

A cursor is the `seq` of the last item returned (`last_seq`, for a task or a session), as text.
"""

from collections.abc import Iterator
from itertools import islice

import msgspec

from colibri.core.chain import ZERO_HASH
from colibri.core.entries import Archive, Erasure, Seal, Span, Thought, get_event_time
from colibri.core.errors import DamagedStore, InvalidParams
from colibri.core.limits import MAX_PAGE_CHARS, MAX_PAGE_SIZE, check_count, check_name, require_text
from colibri.core.zones import ZONES, compute_zone_sizes
from colibri.projections.contents import load_coverage
from colibri.projections.definitions import SESSIONS, TASKS, get_member_count
from colibri.projections.lookup import find_session_link, list_successors, make_session_not_found
from colibri.projections.reader import MAX_SEQ, LogReader
from colibri.query.calls import list_calls, load_call_inputs
from colibri.query.filters import Filters, RecordSelection
from colibri.query.flags import can_have_flags
from colibri.query.projects import find_project_sessions, load_session_starts, read_session_starts
from colibri.query.records import StoredRecord, load_records
from colibri.query.titles import load_session_titles, load_task_titles
from colibri.query.verified import verify_entries
from colibri.store.tables import Head

DEFAULT_PAGE_SIZE = 50


class RecordPage(msgspec.Struct, omit_defaults=True):
    records: list[StoredRecord]
    next_cursor: str | None = None


class ChainHead(msgspec.Struct, frozen=True):
    hash: str
    length: int


class TaskSummary(msgspec.Struct, frozen=True):
    task_id: str
    title: str | None
    hash: str
    length: int
    last_id: str
    last_seq: int
    last_agent_id: str
    updated_at: str
    zones: dict[str, int]
    verified: bool


class TaskPage(msgspec.Struct, omit_defaults=True):
    tasks: list[TaskSummary]
    next_cursor: str | None = None


class SessionSummary(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    session_id: str
    title: str | None
    """The start of the session's first prompt, or else of its intent."""
    intent: str | None
    source: str | None = None
    project: str | None = None
    task_id: str | None = None
    continues: str | None = None
    successor: str | None = None
    started_at: str
    updated_at: str
    last_seq: int
    action_count: int
    sealed: bool
    root_hash: str | None = None
    thought_count: int | None = None
    finalized_at: str | None = None
    verified: bool


class SessionPage(msgspec.Struct, omit_defaults=True):
    sessions: list[SessionSummary]
    next_cursor: str | None = None


def _parse_cursor(cursor: str | None, limit: int) -> int | None:
    check_count("limit", limit, 1, MAX_PAGE_SIZE)
    if cursor is None:
        return None
    if isinstance(cursor, str) and cursor.isascii() and cursor.isdigit() and len(cursor) < 18:
        return int(cursor)
    raise InvalidParams(
        f"cursor must be a next_cursor from an earlier page, got {cursor!r:.40}; omit it for the "
        "first page."
    )


def list_records(
    reader: LogReader, filters: Filters, newest_first: bool, limit: int, cursor: str | None
) -> RecordPage:
    last = _parse_cursor(cursor, limit)
    bounds = (0, MAX_SEQ) if last is None else (0, last) if newest_first else (last + 1, MAX_SEQ)
    batches = RecordSelection(reader, filters).iterate_batches(
        *bounds, newest_first=newest_first, batch_size=limit + 1
    )
    entries = list(islice((entry for batch in batches for entry in batch), limit + 1))
    records, char_count = [], 0
    for record in load_records(reader, entries[:limit], with_flags=bool(filters.get("flagged"))):
        records.append(record)
        if (char_count := char_count + len(record.content or "")) >= MAX_PAGE_CHARS:
            break
    return RecordPage(records, str(records[-1].seq) if len(records) < len(entries) else None)


def get_chain_head(reader: LogReader, task_id: str) -> ChainHead:
    check_name("task_id", task_id)
    head = reader.unrestricted.read_latest_entries(TASKS, [task_id]).get(task_id)
    if isinstance(head, Thought):
        if (failure := verify_entries(reader, [head]).get(head.seq)) and failure.is_altered:
            raise DamagedStore(f"The head of task {task_id!r} was altered; run `colibri verify`.")
        return ChainHead(head.hash, head.chain_index + 1)
    return ChainHead(ZERO_HASH, 0)


def list_tasks(reader: LogReader, project: str | None, limit: int, cursor: str | None) -> TaskPage:
    end = _parse_cursor(cursor, limit)
    task_ids = None if project is None else _find_project_tasks(reader, project)
    heads = (
        head
        for batch in reader.iterate_recent_heads(TASKS, MAX_SEQ if end is None else end, limit + 1)
        for task_id, head in batch.items()
        if task_ids is None or task_id in task_ids
    )
    seqs = [head.last_seq for head in islice(heads, limit + 1)]
    entries = [e for e in reader.read_entries(seqs[:limit])[::-1] if isinstance(e, Thought)]
    last_thoughts = {entry.task_id: entry for entry in entries}
    if reader.owner:  # the chain is shared, so its head may be another agent's thought
        latest = reader.unrestricted.read_latest_entries(TASKS, last_thoughts)
        last_thoughts |= {id: head for id, head in latest.items() if isinstance(head, Thought)}
    failures = verify_entries(reader, [*entries, *last_thoughts.values()])
    titles = load_task_titles(reader, list(last_thoughts))
    tasks = [
        TaskSummary(
            task_id=entry.task_id,
            title=titles.get(entry.task_id),
            hash=head.hash,
            length=head.chain_index + 1,
            last_id=entry.id,
            last_seq=entry.seq,
            last_agent_id=entry.agent_id,
            updated_at=get_event_time(entry),
            zones=dict(
                zip(
                    ZONES,
                    compute_zone_sizes(head.chain_index + 1, reader.store.bounds),
                    strict=True,
                )
            ),
            verified=failures.keys().isdisjoint((entry.seq, head.seq)),
        )
        for entry, head in ((entry, last_thoughts[entry.task_id]) for entry in entries)
    ]
    return TaskPage(tasks, str(seqs[limit - 1]) if len(seqs) > limit else None)


def _find_project_tasks(reader: LogReader, project: str) -> set[str]:
    """Return the task ids of the sessions in `project` and of the thoughts in those sessions."""
    batches = RecordSelection(reader, {"project": project, "kind": "thought"}).iterate_batches()
    starts = read_session_starts(reader, find_project_sessions(reader, project))
    session_tasks = [start.task_id for start in starts]
    return {
        *filter(None, session_tasks),
        *(e.task_id for batch in batches for e in batch if e.task_id),
    }


def list_sessions(
    reader: LogReader, project: str | None, limit: int, cursor: str | None
) -> SessionPage:
    end = _parse_cursor(cursor, limit)
    if project is not None:
        require_text("project", project)
    batches = reader.iterate_recent_heads(SESSIONS, MAX_SEQ if end is None else end, limit + 1)
    summaries = list(
        islice(
            (s for heads in batches for s in _build_summaries(reader, heads, project)), limit + 1
        )
    )
    return SessionPage(
        summaries[:limit], str(summaries[limit - 1].last_seq) if summaries[limit:] else None
    )


def get_session(reader: LogReader, session_id: str) -> SessionSummary:
    check_name("session_id", session_id)
    for summary in _build_summaries(reader, reader.read_heads(SESSIONS, [session_id]), None):
        return summary
    raise make_session_not_found(session_id)


def _build_summaries(
    reader: LogReader, heads: dict[str, Head], project: str | None
) -> Iterator[SessionSummary]:
    if project:
        project_sessions = find_project_sessions(reader, project, heads)
        heads = {id: head for id, head in heads.items() if id in project_sessions}
    starts = load_session_starts(reader, heads.values())
    session_ids = [id for id in heads if id in starts]
    titles = load_session_titles(reader, session_ids)
    latest = reader.read_latest_entries(SESSIONS, session_ids)
    failures = verify_entries(reader, list(latest.values()))
    for session_id in session_ids:
        start, fields, is_start_verified = starts[session_id]
        last = latest.get(session_id, start)
        seal, link = last if isinstance(last, Seal) else None, find_session_link(reader, start)
        yield SessionSummary(
            session_id=session_id,
            title=titles.get(session_id),
            intent=fields.get("intent"),
            source=start.source,
            project=fields.get("project"),
            task_id=link.conversation_id if link else start.task_id,
            continues=link.continues if link else start.continues,
            successor=next(reversed(list_successors(reader, session_id)), None),
            started_at=get_event_time(start),
            updated_at=get_event_time(last),
            last_seq=last.seq,
            action_count=get_member_count(last),
            sealed=seal is not None,
            root_hash=seal.root_hash if seal else None,
            thought_count=seal.thought_count if seal else None,
            finalized_at=seal.timestamp if seal else None,
            verified=is_start_verified and last.seq not in failures,
        )


def count_unflaggable_calls(reader: LogReader, filters: Filters) -> int:
    """Count the calls that the filter `flagged` cannot evaluate, as their input is unavailable."""
    kinds: list[type[Span]] = [Erasure, Archive]
    coverages = [load_coverage(reader, kind) for kind in kinds if reader.read_control_events(kind)]
    selection = RecordSelection(reader, filters | {"flagged": None, "kind": "action"})
    seqs: set[int] = set()
    for batch in selection.iterate_batches() if coverages else ():
        covered = [record for record in batch if any(c.covers_entry(record) for c in coverages)]
        inputs = load_call_inputs(reader, filter(can_have_flags, list_calls(reader, covered)))
        seqs.update(item.call.first.seq for item in inputs if not item.is_available)
    return len(seqs)
