"""Decide which content moves, and log the archive and erasure events that describe it."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import msgspec

from colibri.append.appender import Appender
from colibri.append.batch import Request, WriteBatch
from colibri.content.blocks import get_window
from colibri.content.moves import Move
from colibri.content.store import ContentStore
from colibri.core.canonical import hash_content
from colibri.core.coverage import Scope, get_scopes
from colibri.core.entries import Action, Archive, Entry, Erasure, Record, Span, Thought
from colibri.core.sanitize import encode_salted_fields
from colibri.projections.contents import ERASED, load_coverage
from colibri.projections.definitions import decode_rows
from colibri.projections.reader import LogReader
from colibri.projections.workers import run_jobs
from colibri.retention.policy import Policy
from colibri.store import events


class SpanRange(msgspec.Struct, gc=False):
    """The range and scope of one archive or erasure event."""

    scope: Scope
    candidate_count: int = 0
    """The number of selected events that this range could cover."""
    first_seq: int = -1
    last_seq: int = -1
    record_count: int = 0


class RangeBuilder:
    """Builds few ranges that cover every selected event and no unselected one.

    With `scope`, every range is limited to that task, or to the session of its events, and events
    outside them may be omitted.
    """

    def __init__(self, scope: Scope | None = None) -> None:
        self.ranges: list[SpanRange] = []
        self._scope = scope
        self._open: dict[Scope, SpanRange] = {}

    def _get_scopes(self, entry: Entry) -> list[Scope]:
        if self._scope is None:
            return get_scopes(entry)
        is_in_task = self._scope[0] and self._scope in get_scopes(entry)
        return [self._scope if is_in_task else (None, getattr(entry, "session_id", None))]

    def add_entries(self, entries: Iterable[Entry], selected_seqs: Container[int]) -> None:
        """Add the next `entries`, in order. An omitted entry may or may not be covered."""
        options = []
        for entry in entries:
            if entry.seq not in selected_seqs:
                for scope in self._get_scopes(entry):
                    self._open.pop(scope, None)
                continue
            candidates = []
            for scope in self._get_scopes(entry):
                span = self._open.get(scope) or self._open.setdefault(scope, SpanRange(scope))
                span.candidate_count += 1
                candidates.append(span)
            options.append((entry, candidates))
        for entry, candidates in options:
            for span in candidates:
                if span.first_seq >= 0:
                    break
            else:
                span = max(candidates, key=lambda span: span.candidate_count)
                span.first_seq = entry.seq
                self.ranges.append(span)
            span.last_seq = entry.seq
            span.record_count += type(entry) in (Thought, Action)

    def close_ranges(self) -> None:
        """Exclude every event between the entries added so far and the next one."""
        self._open.clear()


class AppendSpans(Request[list[int]]):
    """An append request for one event of `kind` per range.

    `precondition` runs first, under the write lock, and may raise. `get_final_fields` receives
    the `seq` of all the events, and returns extra fields for the last one.
    """

    def __init__(
        self,
        kind: type[Span],
        ranges: Sequence[SpanRange],
        content: dict[str, Any] | None = None,
        precondition: Callable[[], None] = lambda: None,
        get_final_fields: Callable[[list[int]], dict[str, Any]] = lambda seqs: {},
    ) -> None:
        self.kind, self.ranges, self.content = kind, ranges, content
        self.precondition, self.get_final_fields = precondition, get_final_fields

    def stage_events(self, batch: WriteBatch) -> list[int]:
        self.precondition()
        seqs = [*range(batch.seq, batch.seq + len(self.ranges))]
        for span in self.ranges:
            body = encode_salted_fields(self.content) if self.content else None
            entry = self.kind(
                seq=batch.seq,
                timestamp=batch.timestamp,
                content_hash=hash_content(body) if body else None,
                first_seq=span.first_seq,
                last_seq=span.last_seq,
                count=span.record_count,
                task_id=span.scope[0],
                session_id=span.scope[1],
                **(self.get_final_fields(seqs) if batch.seq == seqs[-1] else {}),
            )
            batch.add_entry(entry, body)
        return seqs


def plan_moves(
    reader: LogReader, policy: Policy | None, window_starts: list[int]
) -> Iterator[tuple[Move, list[SpanRange]]]:
    """Yield the result of `plan_move` until each window is complete."""
    jobs = (partial(plan_move, policy, start) for start in window_starts)
    for start, plan in zip(window_starts, run_jobs(reader, jobs, len(window_starts)), strict=True):
        yield plan
        while (end := plan[0].end) in get_window(start):
            yield (plan := plan_move(policy, end, reader))


def plan_move(policy: Policy | None, start: int, reader: LogReader) -> tuple[Move, list[SpanRange]]:
    """Return the next move from `start`, and the ranges of its archive events.

    If `policy` is None, the move only removes erased content.
    """
    with reader.snapshot():
        planner = ContentStore(reader.conn).plan_move(start)
        entries = {e.seq: e for e in _read_entries(reader, get_window(start), planner.seqs)}
        records = [entry for entry in entries.values() if isinstance(entry, Record)]
        states: dict[int, str] = {}
        if policy:
            targets = policy.compute_target_states(reader, records)
            states.update(zip((record.seq for record in records), targets, strict=True))
        if erased := load_coverage(reader, Erasure):
            states.update(
                (seq, ERASED) for seq, entry in entries.items() if erased.covers_entry(entry)
            )
        planner.read_content(entries, states)
    move, builder = planner.pack_content(), RangeBuilder()
    if move.archived:
        builder.add_entries(records, set(move.archived_seqs))
    return move, builder.ranges


def commit_move(appender: Appender, move: Move, ranges: list[SpanRange]) -> None:
    """Apply `move` and append its archive events atomically. Raise any staging error."""
    request = AppendSpans(Archive, ranges)
    ContentStore(appender.conn).move(move, partial(appender.append_request, request))


def _read_entries(reader: LogReader, window: range, seqs: set[int]) -> list[Entry]:
    if 2 * len(seqs) < len(window):
        return reader.read_entries(seqs)
    rows = events.read_range(reader.conn, window.start, window.stop)
    return decode_rows(row for row in rows if row[0] in seqs)
