"""The events that the log's erasure or archive events cover."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence

from colibri.core.entries import Entry, Span

Scope = tuple[str | None, str | None]
"""A (task_id, session_id) pair, in which either may be None."""


def get_scopes(entry: Entry) -> list[Scope]:
    """Return the scopes that contain `entry`, widest first."""
    scopes: list[Scope] = [(None, None)]
    if task_id := getattr(entry, "task_id", None):
        scopes.append((task_id, None))
    if session_id := getattr(entry, "session_id", None):
        scopes.append((None, session_id))
    return scopes


class Coverage:
    """The union of spans, as disjoint ranges of `seq` for each scope."""

    def __init__(self) -> None:
        self.span_count = 0
        self._bounds: defaultdict[Scope, list[int]] = defaultdict(list)

    def __bool__(self) -> bool:
        return bool(self.span_count)

    def add_span(self, span: Span) -> None:
        # Even indexes of `bounds` are range starts, and odd indexes are range ends.
        self.span_count += 1
        start, end = span.first_seq, _get_span_end(span)
        if start < end:
            bounds = self._bounds[span.task_id, span.session_id]
            low, high = bisect_left(bounds, start), bisect_right(bounds, end)
            bounds[low:high] = [start] * (1 - low % 2) + [end] * (1 - high % 2)

    def covers_entry(self, entry: Entry) -> bool:
        task_id, session_id = getattr(entry, "task_id", None), getattr(entry, "session_id", None)
        for scope in _list_matching_scopes(task_id, session_id):
            if (bounds := self._bounds.get(scope)) and bisect_right(bounds, entry.seq) % 2:
                return True
        return False


def is_covered_by_span(span: Span, seq: int, task_id: str | None, session_id: str | None) -> bool:
    """Return whether `span` covers the event at `seq` in that task and session."""
    scopes = _list_matching_scopes(task_id, session_id)
    return span.first_seq <= seq < _get_span_end(span) and (span.task_id, span.session_id) in scopes


def find_covering_spans(spans: Iterable[Span], entries: Sequence[Entry]) -> dict[int, int]:
    """Map the `seq` of each covered entry with content to the `seq` of a span that covers it.

    `entries` must be non-empty and in log order. The span with the narrowest scope is chosen.
    """
    low, high = entries[0].seq, entries[-1].seq
    pending = [span for span in spans if span.first_seq <= high and span.last_seq >= low]
    pending.sort(key=lambda span: span.first_seq, reverse=True)
    longest: dict[Scope, tuple[int, int]] = {}
    span_seqs = {}
    for entry in entries if pending else ():
        while pending and pending[-1].first_seq <= entry.seq:
            span = pending.pop()
            scope, candidate = (span.task_id, span.session_id), (_get_span_end(span), span.seq)
            longest[scope] = max(longest.get(scope, candidate), candidate)
        task_id, session_id = getattr(entry, "task_id", None), getattr(entry, "session_id", None)
        for scope in _list_matching_scopes(task_id, session_id):
            if entry.content_hash and scope in longest and entry.seq < longest[scope][0]:
                span_seqs[entry.seq] = longest[scope][1]
                break
    return span_seqs


def _get_span_end(span: Span) -> int:
    """Return the exclusive end of the covered range. A span covers only earlier events."""
    return min(span.last_seq + 1, span.seq)


def _list_matching_scopes(task_id: str | None, session_id: str | None) -> tuple[Scope, ...]:
    """Return the span scopes that apply to an event in that task and session, narrowest first."""
    return (task_id, session_id), (task_id, None), (None, session_id), (None, None)
