"""The order of a conversation's rows: by event time, with subagents under their calls.

Order and counts depend on every entry of the conversation. So each reader caches an index of it,
and extends the index with new events.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

from colibri.core.entries import (
    Action,
    Entry,
    Erasure,
    Seal,
    SessionStart,
    Thought,
    Unreadable,
    get_action_type,
    get_event_time,
)
from colibri.core.file_edits import is_editor
from colibri.core.findings import Finding, make_drift_finding, make_gap_finding
from colibri.core.times import normalize_timestamp
from colibri.projections.definitions import SESSIONS
from colibri.projections.lookup import list_all_successors
from colibri.projections.reader import MAX_SEQ, LogReader
from colibri.query.calls import Call, find_calls, is_tool_call
from colibri.query.flags import Flag, flag_inputs
from colibri.query.summary import load_call_statuses
from colibri.query.timeline_rows import TimelineItem, find_broken_links
from colibri.query.usage import Usage, compute_entry_usage
from colibri.query.verified import verify_entries

DEFAULT_FILTER, ALL_ROWS = "conversation", "all"
ROW_FILTERS = (
    *(DEFAULT_FILTER, "prompts", "reasoning", "messages", "calls", "edits", "git"),
    *("failed", "denied", "interrupted", "unresolved", "flagged", ALL_ROWS),
)
"""`conversation` selects every row except model calls and lifecycle events that succeeded."""
_FILTERS_BY_TYPE = {"prompt": "prompts", "message": "messages", "file_change": "git"}
_MAX_SPAN_DEPTH = 16
_MAX_CACHED_INDEXES = 4


class ConversationIndex:
    """The rows of a session and of the sessions that continue it."""

    def __init__(self, session_id: str) -> None:
        self.session_ids = [session_id]
        self.items: list[TimelineItem] = []
        self.positions: dict[str, list[int]] = {name: [] for name in ROW_FILTERS}
        """The indexes in `items` that each filter selects."""
        self.findings: list[Finding] = []
        self.usage = Usage()
        self.is_verified = True
        self.unread_seqs: set[int] = set()
        """The calls that were not checked for flags, because their content is unavailable."""
        self.last_entries: dict[str, Entry] = {}
        """The last entry of each session."""
        self._size = 0
        self._entries: list[Entry] = []
        self._invalid_seqs: set[int] = set()
        self._actions_by_call_id: dict[str, list[Action]] = defaultdict(list)
        self._calls: dict[int, Call] = {}
        self._statuses: dict[int, str] = {}
        self._flags: dict[int, list[Flag]] = {}
        self._position_by_seq: dict[int, int] = {}

    def add_new_events(self, reader: LogReader, end: int = MAX_SEQ) -> None:
        """Index the events before `end` that are not indexed yet. Call inside a snapshot."""
        if (end := min(end, reader.size)) <= self._size:
            return
        self.session_ids[1:] = list_all_successors(reader, self.session_ids[0])
        entries = [e for id in self.session_ids for e in self._read_session(reader, id, end)]
        self._size = end
        if entries:
            self._entries += sorted(entries, key=lambda entry: entry.seq)
            self._add_calls(reader, entries, end)
            if any(getattr(entry, "action_type", None) == "model_call" for entry in entries):
                self.usage = compute_entry_usage(reader, self._entries)
            self._order_items()

    def find_position(self, seq: int) -> int:
        """Return the position of the row with event `seq`, or else with the next event after it."""
        index = bisect_left(self._entries, seq, key=lambda entry: entry.seq)
        if index == len(self._entries):
            return len(self.items)
        return self._position_by_seq[self._entries[index].seq] if seq else 0

    def _read_session(self, reader: LogReader, session_id: str, end: int) -> list[Entry]:
        seqs = reader.read_seqs(SESSIONS, session_id, self._size, end)
        by_seq = {entry.seq: entry for entry in reader.read_entries(seqs)}
        failures = verify_entries(reader, list(by_seq.values()))
        members = [e for e in by_seq.values() if getattr(e, "session_id", None) == session_id]
        previous = [self.last_entries[session_id]] if session_id in self.last_entries else []
        findings = find_broken_links(reader, previous, members, in_task=False)
        findings |= {seq: f.finding for seq, f in failures.items() if f.finding and f.is_altered}
        findings |= {seq: make_gap_finding(seq, seq + 1) for seq in seqs if seq not in by_seq}
        self.findings += findings.values()
        self._invalid_seqs.update(findings)
        if members:
            self.last_entries[session_id] = members[-1]
        included_seqs = sorted({entry.seq for entry in members}.union(findings, failures))
        if len(included_seqs) < len(seqs):
            description = f"lists the wrong events for {session_id!r}"
            self.findings.append(make_drift_finding("of sessions", description))
        self.is_verified &= not (failures or self.findings)
        return [by_seq.get(seq) or Unreadable(seq=seq, timestamp="") for seq in included_seqs]

    def _add_calls(self, reader: LogReader, entries: list[Entry], end: int) -> None:
        actions = {action.seq: action for action in filter(is_tool_call, entries)}
        for call_id, group in _group_by_call_id(list(actions.values())).items():
            # A new action can split the earlier calls that have its `call_id`.
            actions |= {action.seq: action for action in self._actions_by_call_id[call_id]}
            self._actions_by_call_id[call_id] += group
        calls = {
            seq: Call([action for action in call.actions if action.seq < end])
            for seq, call in find_calls(reader, actions.values()).items()
        }
        self._calls |= calls
        distinct_calls = list({call.first.seq: call for call in calls.values()}.values())
        self._statuses |= load_call_statuses(reader, distinct_calls)
        for item, flags in flag_inputs(reader, distinct_calls):
            self._flags[seq := item.call.first.seq] = flags
            self.is_verified &= item.verified
            (self.unread_seqs.discard if item.is_available else self.unread_seqs.add)(seq)

    def _order_items(self) -> None:
        times, parent_ids = _assign_times(self._entries), _assign_parent_ids(self._entries)
        items: dict[int, TimelineItem] = {}
        for entry in self._entries:
            if not (call := self._calls.get(entry.seq)):
                items[entry.seq] = TimelineItem(entry)
            elif (seq := call.first.seq) not in items:
                status, flags = self._statuses.get(seq), self._flags.get(seq, ())
                items[seq] = TimelineItem(entry, call, 0, status, flags)
        children: dict[str | None, list[TimelineItem]] = defaultdict(list)
        for item in sorted(
            items.values(), key=lambda item: min(times.get(s, "~") for s in item.seqs)
        ):
            parent_id = next(filter(None, map(parent_ids.get, item.seqs)), None)
            children[parent_id if parent_id in self._actions_by_call_id else None].append(item)
        self.items = list(_flatten_tree(children))
        self._position_by_seq = {s: i for i, item in enumerate(self.items) for s in item.seqs}
        self.positions = {name: [] for name in ROW_FILTERS}
        for position, item in enumerate(self.items):
            for name in self._list_filters(item):
                self.positions[name].append(position)

    def _list_filters(self, item: TimelineItem) -> Iterator[str]:
        entry = item.entry
        action_type = get_action_type(entry) if type(entry) is Action else None
        is_routine = (
            action_type in ("model_call", "lifecycle") and getattr(entry, "status", "") == "ok"
        )
        yield ALL_ROWS
        if not is_routine or entry.seq in self._invalid_seqs:
            yield DEFAULT_FILTER
        if type(entry) is Thought:
            yield "reasoning"
        elif item.call:
            yield "calls"
            if is_editor(item.call.first.tool):
                yield "edits"
            if item.call_result in ("failed", "denied", "interrupted", "unresolved"):
                yield item.call_result
            if item.flags:
                yield "flagged"
        elif action_type in _FILTERS_BY_TYPE:
            yield _FILTERS_BY_TYPE[action_type]


def load_conversation_index(reader: LogReader, session_id: str) -> ConversationIndex:
    """Return the current index of `session_id`. One that failed a check is never reused."""
    cache: dict[tuple[str, int], ConversationIndex] = reader.cache.setdefault("conversations", {})
    key = session_id, len(reader.read_control_events(Erasure))  # an erasure removes flags
    index = cache.pop(key, None) or ConversationIndex(session_id)
    index.add_new_events(reader)
    if index.is_verified:
        cache[key] = index
        if len(cache) > _MAX_CACHED_INDEXES:
            del cache[next(iter(cache))]
    return index


def _group_by_call_id(actions: list[Action]) -> dict[str, list[Action]]:
    groups = defaultdict(list)
    for action in actions:
        if action.call_id:
            groups[action.call_id].append(action)
    return groups


def _assign_times(entries: list[Entry]) -> dict[int, str]:
    """Return each entry's sort time. A session's start and seal enclose its members."""
    times, time = {}, ""
    member_times = defaultdict(list)
    for entry in entries:
        times[entry.seq] = time = normalize_timestamp(get_event_time(entry)) or time
        if isinstance(entry, Thought | Action):
            member_times[entry.session_id].append(time)
    for entry in entries:
        if isinstance(entry, SessionStart | Seal) and entry.session_id in member_times:
            times[entry.seq] = (max if type(entry) is Seal else min)(member_times[entry.session_id])
    return times


def _assign_parent_ids(entries: list[Entry]) -> dict[int, str]:
    """Map the `seq` of each entry that ran under a call to the call's id.

    A thought has no `parent_call_id`. A subagent's transcript is appended contiguously, so captured
    reasoning takes the parent that the actions before and after it share.
    """
    parent_ids = {
        e.seq: e.parent_call_id for e in entries if type(e) is Action and e.parent_call_id
    }
    span_parent_ids = {
        e.call_id: e.parent_call_id
        for e in entries
        if type(e) is Action and e.call_id and e.action_type == "lifecycle"
    }
    parent_ids = {seq: _skip_spans(id, span_parent_ids) for seq, id in parent_ids.items()}
    if parent_ids:
        runs = [list(run) for _, run in groupby(entries, key=lambda entry: type(entry) is Thought)]
        for before, run, after in zip(runs, runs[1:], runs[2:], strict=False):
            parent_id = parent_ids.get(before[-1].seq)
            if parent_id and parent_id == parent_ids.get(after[0].seq):
                parent_ids |= {e.seq: parent_id for e in run if type(e) is Thought and e.source}
    return parent_ids


def _skip_spans(call_id: str, span_parent_ids: dict[str, str | None]) -> str:
    """Return the call above the agent and chain spans from `call_id` up, which are not calls."""
    for _ in range(_MAX_SPAN_DEPTH):  # parent ids may form a cycle
        if not (parent_id := span_parent_ids.get(call_id)):
            break
        call_id = parent_id
    return call_id


def _flatten_tree(children: dict[str | None, list[TimelineItem]]) -> Iterator[TimelineItem]:
    """Yield each item, then the items under it. Calls whose parents form a cycle come last."""
    while children:
        stack = [iter(children.pop(None if None in children else next(iter(children))))]
        while stack:
            if (item := next(stack[-1], None)) is None:
                stack.pop()
                continue
            yield item._replace(depth=len(stack) - 1) if len(stack) > 1 else item
            if item.call and item.call.first.call_id and item.call.first.call_id in children:
                stack.append(iter(children.pop(item.call.first.call_id)))
