"""Pages of a task's timeline, in log order, and of a session's, in conversation order."""

import logging
from bisect import bisect_left

import msgspec

from colibri.core.entries import Action, Entry, Seal, Thought
from colibri.core.errors import DamagedStore, NotFound
from colibri.core.findings import Finding, make_drift_finding
from colibri.core.limits import check_choice, check_name
from colibri.projections.definitions import LOOKUPS, SESSIONS, TASK_ACTIONS, TASKS, Projection
from colibri.projections.lookup import is_session_hidden, list_conversation
from colibri.projections.reader import MAX_SEQ, LogReader
from colibri.query.calls import Call, find_calls
from colibri.query.checked_events import (
    CheckedEvent,
    attach_findings,
    collect_findings,
    read_checked_events,
)
from colibri.query.conversation import (
    ALL_ROWS,
    DEFAULT_FILTER,
    ROW_FILTERS,
    ConversationIndex,
    load_conversation_index,
)
from colibri.query.listing import DEFAULT_PAGE_SIZE, SessionSummary, get_session, list_sessions
from colibri.query.timeline_rows import TimelineItem, TimelineRow, find_broken_links, load_rows
from colibri.query.titles import load_session_titles
from colibri.query.usage import Usage
from colibri.query.verified import verify_entries

logger = logging.getLogger("colibri.query")

MAX_WINDOW_ROWS = 500
_LEADING_ROW_COUNT = 5


class Subject(msgspec.Struct, frozen=True):
    """The task or session that a timeline shows."""

    kind: str
    """`task` or `session`."""
    id: str
    include_actions: bool = False
    """Whether a task's actions are included with its thoughts."""

    @property
    def projection(self) -> Projection:
        return TASKS if self.kind == "task" else SESSIONS

    def read_seqs(
        self, reader: LogReader, start: int, end: int, limit: int, newest_first: bool = False
    ) -> list[int]:
        key = self.id
        if self.kind == "session" and is_session_hidden(reader, key):
            return []
        seqs = reader.read_seqs(self.projection, key, start, end, limit, newest_first=newest_first)
        if self.include_actions:
            key = TASK_ACTIONS + self.id
            seqs += reader.read_seqs(LOOKUPS, key, start, end, limit, newest_first=newest_first)
        return sorted(set(seqs), reverse=newest_first)[:limit]

    def has_entry(self, entry: Entry) -> bool:
        if self.include_actions and isinstance(entry, Action):
            return entry.task_id == self.id
        return (self.id, entry.seq) in self.projection.get_index_keys([entry])

    def has_events(self, reader: LogReader) -> bool:
        return bool(self.read_seqs(reader, 0, MAX_SEQ, 1))

    def check_exists(self, reader: LogReader) -> None:
        check_name(f"{self.kind}_id", self.id)
        if not self.has_events(reader):
            raise self.make_not_found_error()

    def make_not_found_error(self) -> NotFound:
        return NotFound(f"There is no {self.kind} {self.id!r}; `colibri {self.kind}s` lists them.")


class PageRequest(msgspec.Struct, frozen=True, kw_only=True):
    """Selects rows by the `seq` of an event in them. By default, the latest page."""

    start: int | None = None
    end: int | None = None
    """Exclusive. With `start`, up to MAX_WINDOW_ROWS rows are returned, instead of one page."""
    target_seq: int | None = None
    row_filter: str = DEFAULT_FILTER
    """One of ROW_FILTERS. It applies to a session."""

    @property
    def limit(self) -> int:
        return DEFAULT_PAGE_SIZE if None in (self.start, self.end) else MAX_WINDOW_ROWS


class Window(msgspec.Struct):
    """Consecutive rows of a timeline."""

    rows: list[TimelineRow]
    findings: list[Finding]
    first_seq: int = 0
    has_earlier: bool = False
    next_seq: int | None = None
    """The `start` of the next window, if there is one."""
    offset: int | None = None
    """In a session, the number of selected rows before the first."""

    @property
    def events(self) -> list[CheckedEvent]:
        return [event for row in self.rows for event in row.events]


class ConversationDetails(msgspec.Struct, kw_only=True):
    """The totals of the whole conversation, shown on each page."""

    session_ids: list[str]
    counts: dict[str, int]
    """The number of rows that each filter selects."""
    row_filter: str
    usage: Usage
    unread_count: int
    is_sealed: bool
    has_task: bool
    """Whether the session's task has a timeline."""


class TimelinePage(msgspec.Struct):
    window: Window
    summary: Entry | SessionSummary | None
    findings: list[Finding]
    conversation: ConversationDetails | None = None


class ConversationPage(msgspec.Struct):
    sessions: list[SessionSummary]
    """Each conversation's latest session, with the id and the title of its first."""
    next_cursor: str | None


def read_timeline_page(
    reader: LogReader, subject: Subject, allow_offline_archives: bool, request: PageRequest
) -> TimelinePage:
    """Return a page of `subject`. A task without thoughts shows its actions."""
    check_name(f"{subject.kind}_id", subject.id)
    if subject.kind == "task" and not subject.has_events(reader):
        subject = Subject("task", subject.id, include_actions=True)
    subject.check_exists(reader)
    if subject.kind == "session":
        return _read_session_page(reader, subject, allow_offline_archives, request)
    start, end = request.start, MAX_SEQ if request.end is None else request.end
    if (target_seq := request.target_seq) is not None:
        leading = subject.read_seqs(reader, 0, target_seq, _LEADING_ROW_COUNT, newest_first=True)
        start = min(leading, default=target_seq)
    window = _read_task_window(reader, subject, allow_offline_archives, start, end, request.limit)
    if target_seq is not None and (window.next_seq or MAX_SEQ) <= target_seq:  # large content
        window = _read_task_window(reader, subject, allow_offline_archives, target_seq, end)
    return TimelinePage(window, read_summary(reader, subject), window.findings)


def _read_session_page(
    reader: LogReader, subject: Subject, allow_offline_archives: bool, request: PageRequest
) -> TimelinePage:
    check_choice("show", row_filter := request.row_filter, ROW_FILTERS)
    index = load_conversation_index(reader, subject.id)

    def find_offset(seq: int) -> int:
        return bisect_left(index.positions[row_filter], index.find_position(seq))

    def read_offsets(start: int | None, end: int) -> Window:
        positions = index.positions[row_filter]
        return _read_session_window(
            reader, index, positions, allow_offline_archives, start, end, request.limit
        )

    if request.target_seq is None:
        start = None if request.start is None else find_offset(request.start)
        window = read_offsets(start, find_offset(MAX_SEQ if request.end is None else request.end))
    else:
        if index.find_position(request.target_seq) not in index.positions[row_filter]:
            row_filter = ALL_ROWS
        offset = find_offset(request.target_seq)
        window = read_offsets(start := max(offset - _LEADING_ROW_COUNT, 0), MAX_SEQ)
        if start + len(window.rows) <= offset:  # large content filled the window
            window = read_offsets(offset, MAX_SEQ)
    summary = read_summary(reader, subject)
    task_id = getattr(summary, "task_id", None)
    # The heading displays the intent, so the session's start event is checked on every page.
    start_seqs = subject.read_seqs(reader, 0, MAX_SEQ, 1)
    start_events = read_checked_events(reader, start_seqs, allow_offline_archives)
    findings = window.findings + collect_findings(start_events) + index.findings
    details = ConversationDetails(
        session_ids=list(index.session_ids),
        counts={name: len(positions) for name, positions in index.positions.items()},
        row_filter=row_filter,
        usage=index.usage,
        unread_count=len(index.unread_seqs),
        is_sealed=all(type(entry) is Seal for entry in index.last_entries.values()),
        has_task=bool(task_id and Subject("task", task_id, True).has_events(reader)),
    )
    return TimelinePage(window, summary, findings, details)


def _read_session_window(
    reader: LogReader,
    index: ConversationIndex,
    positions: list[int],
    allow_offline_archives: bool,
    start: int | None,
    end: int,
    limit: int,
) -> Window:
    """Return the first rows of `positions[start:end]` or, if `start` is None, the last ones."""
    end = min(end, len(positions))
    if start is None:
        items = [index.items[i] for i in positions[max(end - limit, 0) : end]]
        rows = load_rows(reader, items[::-1], allow_offline_archives)[::-1]
        start = end - len(rows)
    else:
        items = [index.items[i] for i in positions[start : min(start + limit, end)]]
        rows = load_rows(reader, items, allow_offline_archives)
    if not rows:
        return Window([], [])
    end = start + len(rows)
    next_seq = index.items[positions[end]].entry.seq if end < len(positions) else None
    window = Window(rows, [], rows[0].entry.seq, start > 0, next_seq, start)
    attach_findings(window.events, index.findings)
    window.findings = collect_findings(window.events)
    return window


def _read_task_window(
    reader: LogReader,
    subject: Subject,
    allow_offline_archives: bool,
    start: int | None,
    end: int,
    limit: int = DEFAULT_PAGE_SIZE,
    size: int = MAX_SEQ,
) -> Window:
    """Return the first rows in [start, end) or, if `start` is None, the last ones.

    A call has one row, at its first action. Events from `size` on are ignored.
    """
    seqs = subject.read_seqs(reader, start or 0, end, limit, newest_first=start is None)
    if not seqs:
        return Window([], [])
    by_seq = {entry.seq: entry for entry in reader.read_entries(seqs)}
    members = [entry for entry in by_seq.values() if subject.has_entry(entry)]
    others = [entry for entry in by_seq.values() if not subject.has_entry(entry)]
    misplaced_seqs = {entry.seq for entry in others} - verify_entries(reader, others).keys()
    calls, items = find_calls(reader, members), []
    for seq in seqs:
        if call := calls.get(seq):
            actions = [action for action in call.actions if action.seq < size]
            if seq == next(filter(subject.has_entry, actions)).seq:
                items.append(TimelineItem(by_seq[seq], Call(actions)))
        elif seq not in misplaced_seqs:
            items.append(TimelineItem(by_seq.get(seq) or Entry(seq=seq, timestamp="")))
    rows = load_rows(reader, items, allow_offline_archives)
    if len(rows) < len(items):
        seqs = seqs[: seqs.index(items[len(rows)].entry.seq)]
    first_seq, last_seq = min(seqs), max(seqs)
    window = Window(sorted(rows, key=lambda row: row.entry.seq), [], first_seq)
    previous_seqs = reader.read_seqs(
        TASKS, subject.id, 0, min(by_seq, default=0), 1, newest_first=True
    )
    previous = list(filter(subject.has_entry, reader.read_entries(previous_seqs)))
    links = find_broken_links(reader, previous, members, in_task=True)
    attach_findings(window.events, list(links.values()))
    window.findings = collect_findings(window.events)
    if misplaced_seqs:
        description = f"lists the wrong events for {subject.id!r}"
        window.findings.append(make_drift_finding("of tasks", description))
    window.has_earlier = bool(subject.read_seqs(reader, 0, first_seq, 1, newest_first=True))
    window.next_seq = next(iter(subject.read_seqs(reader, last_seq + 1, size, 1)), None)
    return window


class TimelineScan:
    """Reads every row of `subject` among the log's first `size` events, one window at a time."""

    def __init__(self, subject: Subject, allow_offline_archives: bool, size: int) -> None:
        self._subject, self._allow_offline, self._size = subject, allow_offline_archives, size
        self._index = ConversationIndex(subject.id) if subject.kind == "session" else None

    def read_window(self, reader: LogReader, start: int) -> Window:
        """`start` is 0 or the `next_seq` of the previous window. Call inside a snapshot."""
        offline, size = self._allow_offline, self._size
        if not (index := self._index):
            return _read_task_window(
                reader, self._subject, offline, start, size, MAX_WINDOW_ROWS, size
            )
        index.add_new_events(reader, size)
        positions, offset = index.positions[ALL_ROWS], index.find_position(start)
        window = _read_session_window(
            reader, index, positions, offline, offset, MAX_SEQ, MAX_WINDOW_ROWS
        )
        if not start:
            window.findings += [finding for finding in index.findings if finding.seq is None]
        return window


def read_summary(reader: LogReader, subject: Subject) -> Entry | SessionSummary | None:
    """Return a task's last thought or a session's summary, or None if it is unreadable."""
    try:
        if subject.kind == "task":
            return reader.read_latest_entries(TASKS, [subject.id]).get(subject.id)
        return get_session(reader, subject.id)
    except (NotFound, DamagedStore) as error:
        logger.debug("Cannot read the summary of %s %r: %s", subject.kind, subject.id, error)
        return None


def find_event_subject(reader: LogReader, seq: int) -> Subject | None:
    """Return the timeline that contains `seq`. Call this outside a snapshot.

    A thought belongs to its task, unless it was captured from a conversation.
    """
    try:
        with reader.snapshot():
            for entry in reader.read_entries([seq]):
                prefers_task = isinstance(entry, Thought) and not entry.source
                for kind in ("task", "session") if prefers_task else ("session", "task"):
                    id = getattr(entry, f"{kind}_id", None)
                    if id and Subject(kind, id).read_seqs(reader, seq, seq + 1, 1):
                        return Subject(kind, id if kind == "task" else _find_first_id(reader, id))
    except DamagedStore as error:
        logger.debug("Cannot find the task or session of event %d: %s", seq, error)
    return None


def _find_first_id(reader: LogReader, session_id: str) -> str:
    """Return the conversation's first session that has events; a bundle may omit earlier ones."""
    session_ids = list_conversation(reader, session_id)
    return next((id for id in session_ids if Subject("session", id).has_events(reader)), session_id)


def list_conversations(reader: LogReader, limit: int, cursor: str | None) -> ConversationPage:
    """Return `limit` conversations, the most recently written first."""
    latest: dict[str, SessionSummary] = {}
    while True:
        page = list_sessions(reader, None, limit - len(latest), cursor)
        for session in page.sessions:
            if not session.successor:
                id = session.session_id
                latest.setdefault(_find_first_id(reader, id) if session.continues else id, session)
        if not (cursor := page.next_cursor) or len(latest) == limit:
            break
    titles = load_session_titles(reader, [id for id, s in latest.items() if id != s.session_id])
    sessions = [
        msgspec.structs.replace(session, session_id=id, title=titles.get(id, session.title))
        for id, session in latest.items()
    ]
    return ConversationPage(sessions, cursor)
