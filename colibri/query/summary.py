"""The summary of each conversation: a session together with the sessions that continue it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import msgspec

from colibri.core.entries import (
    Action,
    Entry,
    Record,
    SessionStart,
    get_action_type,
    get_event_time,
)
from colibri.core.limits import check_count
from colibri.core.observations import Observation, ObservedFile
from colibri.core.sanitize import decode_salted_fields
from colibri.core.times import normalize_timestamp
from colibri.projections.contents import Omissions
from colibri.projections.definitions import SESSIONS
from colibri.projections.lookup import find_session_start, is_session_hidden, list_conversation
from colibri.projections.path_tokens import may_change_files
from colibri.projections.reader import LogReader
from colibri.query.calls import UNRESOLVED, Call, CallInput, get_call_context, list_calls
from colibri.query.filters import Filters, RecordSelection
from colibri.query.flags import flag_inputs
from colibri.query.modified_paths import get_modified_paths, is_editor
from colibri.query.projects import load_project_directories, read_session_starts
from colibri.query.recorded_changes import ChangeReader, PathResolver, load_observations
from colibri.query.shell import is_shell, join_path
from colibri.query.titles import load_session_titles
from colibri.query.usage import Usage, compute_entry_usage
from colibri.query.verified import load_verified_contents, verify_entries

DEFAULT_CONVERSATION_COUNT = 20


class FlaggedCall(msgspec.Struct, kw_only=True):
    rule: str
    detail: str
    id: str
    seq: int
    tool: str
    status: str


class ConversationSummary(msgspec.Struct, kw_only=True):
    session_id: str
    session_ids: list[str]
    """The sessions that have a selected record."""
    title: str | None
    source: str | None
    agent_id: str | None
    project: str | None
    started_at: str
    ended_at: str
    prompt_count: int
    call_count: int
    error_count: int
    denied_count: int
    unfinished_count: int
    """The calls that were interrupted or have no result."""
    files: list[str]
    """Relative to `project`, or absolute if outside it."""
    commits: list[str]
    """The ids of the commits that were created during its turns."""
    flags: list[FlaggedCall]
    usage: Usage
    unread_count: int
    """The calls and Git observations whose content is erased, offline or altered."""
    verified: bool


class ActivitySummary(msgspec.Struct):
    sessions: list[ConversationSummary]
    more: bool
    """Whether older conversations exist beyond `limit`."""


def summarize_activity(reader: LogReader, filters: Filters, limit: int | None) -> ActivitySummary:
    """Summarize the selected records of each conversation, the most recently active first."""
    if limit is not None:
        check_count("limit", limit, 1)
    elif filters.get("since") is None:
        limit = DEFAULT_CONVERSATION_COUNT
    filters = filters | {"kind": "all"}
    conversations = _iterate_conversations(reader, filters)
    summaries = [_summarize_records(reader, *pair) for pair in islice(conversations, limit)]
    summaries.sort(key=lambda summary: summary.ended_at, reverse=True)
    return ActivitySummary(summaries, next(conversations, None) is not None)


def _iterate_conversations(
    reader: LogReader, filters: Filters
) -> Iterator[tuple[str, list[Record]]]:
    """Yield the id and the selected records of each conversation that has any."""
    selection = RecordSelection(reader, filters)
    if (session_id := filters.get("session_id")) is not None:
        _list_starts(reader, session_id)
        records = [record for batch in selection.iterate_batches() for record in batch]
        if records or {name for name, value in filters.items() if value} == {"session_id", "kind"}:
            yield session_id, records
        return
    for id in _iterate_conversation_ids(reader, selection):
        batches = RecordSelection(reader, filters | {"session_id": id}).iterate_batches()
        if records := [record for batch in batches for record in batch]:
            yield id, records


def _iterate_conversation_ids(reader: LogReader, selection: RecordSelection) -> Iterator[str]:
    """Yield the conversations that may have a selected record, the most recently active first."""
    times: dict[str, str] = defaultdict(str)
    if selection.since:
        entries: Iterator[Entry] = (r for batch in selection.iterate_batches() for r in batch)
    else:
        entries = (
            entry
            for heads in reader.iterate_recent_heads(SESSIONS, step=4096)
            for entry in reader.read_entries(head.last_seq for head in heads.values())
        )
    for entry in entries:
        id = getattr(entry, "session_id", None)
        if id and (selection.sessions is None or id in selection.sessions):
            times[id] = max(times[id], get_event_time(entry))
    visited: set[str] = set()
    for id in sorted(times, key=times.__getitem__, reverse=True):
        if id not in visited and not is_session_hidden(reader, id):
            visited.update(session_ids := list_conversation(reader, id))
            yield session_ids[0]


def _list_starts(reader: LogReader, session_id: str) -> list[SessionStart]:
    """Return the session's start, or nothing if a bundle has only its later events."""
    if reader.get_shared(Omissions).has_gaps and reader.read_heads(SESSIONS, [session_id]):
        return read_session_starts(reader, [session_id])
    return [find_session_start(reader, session_id)]


def _summarize_records(
    reader: LogReader, session_id: str, records: list[Record]
) -> ConversationSummary:
    starts, calls = _list_starts(reader, session_id), list_calls(reader, records)
    project = load_project_directories(reader, starts).get(session_id)
    entries = {e.seq: e for e in (*starts, *records, *(a for call in calls for a in call.actions))}
    verified = not verify_entries(reader, list(entries.values()))
    statuses = load_call_statuses(reader, calls)
    flags: list[FlaggedCall] = []
    paths, unread_count = set[str](), 0
    for item, call_flags in flag_inputs(reader, calls):
        action, status = item.call.first, statuses[item.call.first.seq]
        flags += (
            FlaggedCall(
                rule=flag.rule,
                detail=flag.detail,
                id=action.id,
                seq=action.seq,
                tool=action.tool,
                status=status,
            )
            for flag in call_flags
        )
        paths.update(_list_changed_paths(item, status))
        unread_count += not item.is_available
        verified &= item.verified
    commits, resolver = [], PathResolver(reads_files=False)
    for action, observation, is_verified in load_observations(reader, records):
        verified &= is_verified
        unread_count += observation is None
        if observation and observation.project:
            resolver.add_worktree(observation.root, observation.project)
        if observation and observation.is_during_turn:
            commits += [commit.id for commit in observation.commits]
            paths |= _find_observed_paths(reader, action, observation, paths)
    timed: Sequence[Entry] = records or starts
    times = [normalize_timestamp(get_event_time(record)) for record in timed]
    counts = Counter(statuses.values())
    return ConversationSummary(
        session_id=session_id,
        session_ids=list(dict.fromkeys(record.session_id or "" for record in records)),
        title=load_session_titles(reader, [session_id]).get(session_id),
        source=next((start.source for start in starts), None),
        agent_id=next(
            (id for e in (*starts, *records) if (id := getattr(e, "agent_id", None))), None
        ),
        project=project,
        started_at=min(times),
        ended_at=max(times),
        prompt_count=sum(type(r) is Action and get_action_type(r) == "prompt" for r in records),
        call_count=len(calls),
        error_count=counts["error"],
        denied_count=counts["denied"],
        unfinished_count=counts["interrupted"] + counts[UNRESOLVED],
        files=sorted(
            {resolver.locate_path(p).project_path.removeprefix(f"{project}/") for p in paths}
        ),
        commits=commits,
        flags=flags,
        usage=compute_entry_usage(reader, list(records)),
        unread_count=unread_count,
        verified=verified,
    )


def _find_observed_paths(
    reader: LogReader, action: Action, observation: Observation, known_paths: set[str]
) -> set[str]:
    """Return the changed paths, except those fully attributable to concurrent sessions."""

    def list_paths(files: Iterable[ObservedFile]) -> set[str]:
        return {f"{observation.root}/{p}" for f in files for p in (f.old_path, f.path) if p}

    paths = list_paths(observation.list_changed_files())
    if paths <= known_paths or not observation.since:
        return paths
    # The search index may be behind, so scan the events of the turn instead.
    selection = RecordSelection(reader, {"kind": "action", "since": observation.since})
    session_ids = list_conversation(reader, action.session_id)
    actions = [
        record
        for batch in selection.iterate_batches(end=action.seq)
        for record in filter(may_change_files, batch)
        if isinstance(record, Action) and record.session_id not in session_ids
    ]
    changes = ChangeReader(reader, PathResolver(reads_files=False))
    if actions and (
        observed := [c for c in changes.iterate_changes([action]) if c.file and c.file.diff]
    ):
        foreign = changes.find_foreign_changes(observed, actions, session_ids)
        paths -= list_paths(change.file for change in foreign if change.file)
    return paths


def load_call_statuses(reader: LogReader, calls: list[Call]) -> dict[int, str]:
    """Map each call's first `seq` to its status. Format 1 stored a denial as an error."""
    statuses = {call.first.seq: call.status for call in calls}
    failures = {
        result.seq: call
        for call in calls
        if (result := call.result) and result.status == "error" and not result.action_type
    }
    for entry, _, body, _ in load_verified_contents(reader, reader.read_entries(failures)):
        if get_call_context(decode_salted_fields(body)).get("event") == "PermissionDenied":
            statuses[failures[entry.seq].first.seq] = "denied"
    return statuses


def _list_changed_paths(item: CallInput, status: str) -> list[str]:
    tool = item.call.first.tool
    if status == "denied" or not (is_shell(tool) or (is_editor(tool) and status != "error")):
        return []
    paths = (join_path(item.cwd, path) or path for path in get_modified_paths(tool, item.input))
    return [path for path in paths if not path.startswith("/dev/")]
