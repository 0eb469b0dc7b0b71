"""The rows of a readable log: one for each call, with its latest result, or other record."""

import msgspec

from colibri.core.entries import Action
from colibri.core.times import normalize_timestamp
from colibri.projections.reader import LogReader
from colibri.query.calls import find_calls
from colibri.query.flags import Flag, load_flags
from colibri.query.records import StoredRecord, load_records


class Row(msgspec.Struct):
    record: StoredRecord
    """For a call, its start if it has one."""
    result: StoredRecord | None = None
    """A call's latest result. It is `record` itself if the call has no other action."""
    is_call: bool = False
    duration_ms: int | None = None
    flags: list[Flag] = []

    @property
    def time(self) -> str:
        return normalize_timestamp(self.record.occurred_at or self.record.timestamp)


class CallSummary(msgspec.Struct):
    action_seqs: list[int]
    first_seq: int
    """The call's start or, if it has none, its latest result."""
    result_seq: int | None
    duration_ms: int | None
    flags: list[Flag]


class PageCalls(msgspec.Struct):
    calls: dict[int, CallSummary]
    """The call of each action of the page that is part of one, by the action's `seq`."""
    other_records: list[StoredRecord]
    """The starts and results of `calls` that are not in the page."""


def read_page_calls(reader: LogReader, action_seqs: list[int]) -> PageCalls:
    calls = find_calls(reader, reader.read_entries(action_seqs))
    flags, page_seqs = load_flags(reader, calls.values()), set(action_seqs)
    missing: dict[int, Action] = {
        action.seq: action
        for call in calls.values()
        for action in (call.start, call.result)
        if action and action.seq not in page_seqs
    }
    summaries = {
        seq: CallSummary(
            [action.seq for action in call.actions],
            (call.start or call.result or call.first).seq,
            call.result.seq if call.result else None,
            call.duration_ms,
            flags.get(call.first.seq, []),
        )
        for seq, call in calls.items()
    }
    return PageCalls(summaries, [*load_records(reader, [missing[s] for s in sorted(missing)])])


class RowBuilder:
    """Converts pages of records to rows. A call appears again only if it has a newer result."""

    def __init__(self, *, newest_first: bool = False) -> None:
        self._newest_first = newest_first
        self._covered_seqs: set[int] = set()
        """The actions that an earlier row included, and that a later page may list."""

    def build_rows(self, records: list[StoredRecord], page_calls: PageCalls) -> list[Row]:
        """Return rows in order of time, since a transcript's events are appended after a turn."""
        by_seq = {record.seq: record for record in (*records, *page_calls.other_records)}
        rows = []
        for record in records:
            if not (call := page_calls.calls.get(record.seq)):
                rows.append(Row(record, duration_ms=record.duration_ms))
            elif record.seq not in self._covered_seqs:
                self._covered_seqs.update(call.action_seqs)
                result = None if call.result_seq is None else by_seq[call.result_seq]
                rows.append(Row(by_seq[call.first_seq], result, True, call.duration_ms, call.flags))
            self._covered_seqs.discard(record.seq)
        return sorted(rows, key=lambda r: (r.time, r.record.seq), reverse=self._newest_first)
