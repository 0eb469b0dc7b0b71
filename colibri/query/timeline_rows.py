"""The rows of a timeline: one checked event, or all events of one call."""

from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

import msgspec

from colibri.core.chain_rules import LinkChecker, build_segments, make_link_finding
from colibri.core.entries import Action, Entry, Thought, get_action_type
from colibri.core.file_edits import is_editor
from colibri.core.findings import Finding
from colibri.core.observations import Observation, parse_observation
from colibri.core.sanitize import decode_salted_fields
from colibri.projections.contents import Omissions
from colibri.projections.lookup import lookup_record
from colibri.projections.reader import LogReader
from colibri.query.call_diffs import FileDiff, get_call_diffs
from colibri.query.calls import UNRESOLVED, Call, get_call_context
from colibri.query.checked_events import MAX_CONTENT_BYTES, CheckedEvent, read_checked_events
from colibri.query.flags import Flag

MAX_FLATTENED_MEMBERS = 12
"""The maximum member count at which a nested JSON object is displayed member by member."""
_MAX_DECODED_BYTES = 1 << 16
_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class TimelineItem(NamedTuple):
    """The entries of a row, without their content."""

    entry: Entry
    """For a call, its first action in the timeline. Its `seq` identifies the row."""
    call: Call | None = None
    depth: int = 0
    """The nesting depth: the number of this row's ancestor calls."""
    status: str | None = None
    """Overrides the status of `call`."""
    flags: Sequence[Flag] = ()

    @property
    def seqs(self) -> list[int]:
        return [action.seq for action in self.call.actions] if self.call else [self.entry.seq]

    @property
    def call_result(self) -> str:
        """`ok`, `failed`, `denied`, `interrupted` or `unresolved`, or "" if it is not a call."""
        status = self.status or (self.call.status if self.call else "")
        return "failed" if status == "error" else status


class TimelineRow:
    def __init__(self, item: TimelineItem, events: list[CheckedEvent]) -> None:
        self.event = next(event for event in events if event.entry.seq == item.entry.seq)
        self.entry, self._call = self.event.entry, item.call
        self.depth, self.flags, self.call_result = item.depth, item.flags, item.call_result
        self.events = sorted(events, key=lambda e: getattr(e.entry, "status", "") != "started")
        """A call's start, then its results. The last result corrects the earlier results."""
        self.parent: Thought | None = None

    @property
    def type(self) -> str:
        """An action's type, or else the entry's kind."""
        return get_action_type(self.entry) if isinstance(self.entry, Action) else self.entry.kind

    @property
    def has_finding(self) -> bool:
        return any(event.finding for event in self.events)

    @cached_property
    def fields(self) -> list[dict[str, Any]]:
        """The content fields of each event, without the `input` that a hook's result repeats."""
        first, *others = (_decode_fields(event.body) for event in self.events)
        for fields in others:
            if "input" in fields and fields["input"] == first.get("input"):
                del fields["input"]
        return [first, *others]

    def find_field(self, name: str) -> tuple[Any, int]:
        """Return the latest value of the content field `name`, and the `seq` that has it."""
        for event, fields in zip(self.events[::-1], self.fields[::-1], strict=True):
            if fields.get(name) is not None:
                return fields[name], event.entry.seq
        return None, self.entry.seq

    @property
    def context(self) -> dict[str, Any]:
        return {k: v for fields in self.fields for k, v in get_call_context(fields).items()}

    @cached_property
    def observation(self) -> Observation | None:
        if self.type != "file_change":
            return None
        return parse_observation(decode_salted_fields(self.event.body).get("output"))

    @cached_property
    def diffs(self) -> list[FileDiff]:
        tool = getattr(self.entry, "tool", "")
        if not (self.type == "file_change" or (self.type == "tool_call" and is_editor(tool))):
            return []
        merged: dict[str, Any] = {}
        for event in self.events:  # a correction may lack the file that the first result has
            for name, value in decode_salted_fields(event.body).items():
                earlier = merged.get(name)
                if name == "output" and isinstance(earlier, dict) and isinstance(value, dict):
                    merged[name] = earlier | value
                elif value is not None:
                    merged[name] = value
        return get_call_diffs(tool, merged.get("input"), merged.get("output"))

    @property
    def duration_ms(self) -> int | None:
        """The call's duration. Format 1 has it, and the source's times, only in `context`."""
        last = self.events[-1].entry
        if not self._call or self.call_result == UNRESOLVED:
            return getattr(last, "duration_ms", None)
        if not (getattr(last, "occurred_at", None) or getattr(last, "duration_ms", None)):
            first_context, context = (get_call_context(self.fields[i]) for i in (0, -1))
            duration_ms = context.get("duration_ms")
            if isinstance(duration_ms, int | float) and 0 <= duration_ms < 1e15:
                return round(duration_ms)
            if self._call.start and "observed_at" in context and "observed_at" in first_context:
                return _subtract_times(context["observed_at"], first_context["observed_at"])
        return self._call.duration_ms


def _subtract_times(end: Any, start: Any) -> int | None:
    try:
        seconds = (datetime.fromisoformat(end) - datetime.fromisoformat(start)).total_seconds()
    except (ValueError, TypeError):  # callers can store any value in `context`
        return None
    return round(seconds * 1000) if seconds >= 0 else None


def load_rows(
    reader: LogReader, items: Sequence[TimelineItem], allow_offline_archives: bool
) -> list[TimelineRow]:
    """Return the rows of the leading `items` whose content fits the limit, and at least one."""
    seqs = sorted({seq for item in items for seq in item.seqs})
    events = read_checked_events(reader, seqs, allow_offline_archives)
    by_seq = {event.entry.seq: event for event in events if event.loaded}
    rows, size_bytes = [], 0
    for item in items:
        for seq in item.seqs:
            if seq not in by_seq:
                (by_seq[seq],) = read_checked_events(reader, [seq], allow_offline_archives)
        rows.append(row := TimelineRow(item, [by_seq[seq] for seq in item.seqs]))
        size_bytes += sum(len(event.body or b"") for event in row.events)
        if size_bytes >= MAX_CONTENT_BYTES:
            break
    _resolve_parents(reader, rows)
    return rows


def find_broken_links(
    reader: LogReader, previous: list[Entry], entries: list[Entry], *, in_task: bool
) -> dict[int, Finding]:
    """Map the `seq` of each of `entries` that does not follow its predecessor to a finding."""
    if reader.owner or reader.get_shared(Omissions).has_gaps:  # a predecessor may be hidden
        return {}
    (chains, sessions), (empty, _) = build_segments([*previous, *entries]), build_segments([])
    broken = LinkChecker().join_segments(*((chains, empty) if in_task else (empty, sessions)))
    return {e.seq: make_link_finding(e, in_task) for e in entries if e.seq in broken}


def _resolve_parents(reader: LogReader, rows: Sequence[TimelineRow]) -> None:
    thoughts: dict[str, Thought] = {}
    for row in rows:
        if isinstance(thought := row.entry, Thought):
            if thought.parent_id:
                parent = thoughts.get(thought.parent_id) or lookup_record(reader, thought.parent_id)
                row.parent = parent if isinstance(parent, Thought) else None
            thoughts[thought.id] = thought


def _decode_fields(body: bytes | None) -> dict[str, Any]:
    """Like `decode_salted_fields`, but leave large arrays and objects as JSON text."""
    if body is None or len(body) < _MAX_DECODED_BYTES:
        return decode_salted_fields(body)
    try:
        members = _decode_members(body)
        return {name: _decode_value(raw, flatten=True) for name, raw in members.items()}
    except (msgspec.DecodeError, UnicodeError, RecursionError):  # `body` is not a JSON object
        return {}


def _decode_value(raw: msgspec.Raw, *, flatten: bool) -> Any:
    first_byte = bytes(memoryview(raw)[:1])
    if len(raw) < _MAX_DECODED_BYTES or first_byte == b'"':
        return msgspec.json.decode(raw)
    if flatten and first_byte == b"{":
        members = _decode_members(raw)
        if len(members) <= MAX_FLATTENED_MEMBERS:
            return {name: _decode_value(value, flatten=False) for name, value in members.items()}
    return str(raw, "utf-8")
