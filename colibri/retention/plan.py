"""Select the events that an erasure covers, reading the log itself in short snapshots."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import groupby
from os.path import commonprefix

import msgspec

from colibri.content.blocks import WINDOW_EVENTS, get_window
from colibri.core.coverage import Scope, get_scopes
from colibri.core.entries import (
    Action,
    Entry,
    Erasure,
    Record,
    SessionStart,
    Unreadable,
    encode_field,
)
from colibri.core.errors import DamagedStore
from colibri.core.findings import Progress
from colibri.projections.contents import ARCHIVED, COMPRESSED, ERASED, load_contents, load_coverage
from colibri.projections.definitions import decode_rows
from colibri.projections.lookup import find_record, list_all_successors, list_linked_sessions
from colibri.projections.reader import LogReader
from colibri.projections.workers import split_range
from colibri.query.calls import find_calls
from colibri.retention.holds import Holds, check_scope_exists, encode_scope, is_held
from colibri.retention.matching import Matcher, MatchKind
from colibri.retention.moves import RangeBuilder
from colibri.retention.policy import Policy
from colibri.retention.receipts import MatchContext
from colibri.store import events

MAX_RECEIPT_IDS = 1000


class ErasureTarget(msgspec.Struct, frozen=True, kw_only=True):
    """The content to erase. Exactly one field is set."""

    ids: Sequence[str] = ()
    scope: Scope | None = None
    """A session includes those that continue it, and a task the traces that are linked to it."""
    matcher: Matcher | None = None
    policy: Policy | None = None

    @property
    def name(self) -> str:
        if self.scope:
            return "task" if self.scope[0] else "session"
        return "ids" if self.ids else "matching" if self.matcher else "discard"


def _resolve_scope(reader: LogReader, scope: Scope) -> tuple[set[Scope], list[bytes]]:
    """Return `scope` with its linked sessions, and byte strings that all their entries contain."""
    task_id, session_id = scope
    with reader.snapshot():
        if task_id:
            ids = list_linked_sessions(reader, task_id)
            patterns = [] if ids else encode_scope(scope)
        else:
            ids = {session_id or "", *list_all_successors(reader, session_id or "")}
            fields = [encode_field("session_id", id) for id in ids]
            patterns = [commonprefix(fields) or b""]  # noqa: RUF071 (these are not paths)
    return {scope, *((None, id) for id in ids)}, patterns


def _is_in_scopes(entry: Entry, scopes: set[Scope]) -> bool:
    return not scopes or type(entry) is Unreadable or not scopes.isdisjoint(get_scopes(entry))


class ErasurePlan:
    """The events that `target` selects, and the counts for its receipt."""

    def __init__(self, reader: LogReader, target: ErasureTarget) -> None:
        self.holds = Holds()
        self.range_builder = RangeBuilder(target.scope)
        self.count = self.held_count = self.already_erased_count = self.unsearched_count = 0
        self.name_match_count = 0
        """Events with the text in their entry, from which it cannot be erased."""
        self.other_case_count = 0
        """Unselected events that contain the text in another letter case."""
        self.near_match_count = 0
        """Unselected events that contain the text only inside a longer token."""
        self.matches: list[MatchContext] = []
        self.near_matches: list[MatchContext] = []
        self.ids: list[str] = []
        self.window_starts: set[int] = set()
        self.scopes: set[Scope] = set()
        """The scopes of the selected events, including held ones."""
        self.earlier_erasures: dict[int, Erasure] = {}
        """The erasure events that already cover part of the target, by `seq`."""
        self._reader, self._target, self._size = reader, target, 0
        self._paired_seqs: dict[int, list[int]] = {}
        """For each selected action of a call, the `seq` of each of the call's actions."""

    def run(self) -> Iterator[Progress]:
        """Scan the events that were appended since the previous run."""
        reader, target = self._reader, self._target
        self.holds.read_new_events(reader.conn)
        start, self._size = self._size, events.read_size(reader.conn)
        if target.ids:
            if not start:
                self._add_ids()
            return
        if target.scope and not start:
            check_scope_exists(reader.conn, target.scope)
        scopes, patterns = _resolve_scope(reader, target.scope) if target.scope else (set(), [])
        for low, high in split_range(reader, start, self._size, WINDOW_EVENTS):
            with reader.snapshot():
                rows = events.read_range(reader.conn, low, high, containing=patterns)
                self._add_entries([e for e in decode_rows(rows) if _is_in_scopes(e, scopes)])
            if matcher := target.matcher:
                self.name_match_count += sum(matcher.is_in_names(entry) for _, entry, _ in rows)
            yield Progress(done=high, total=self._size)

    def list_paired_ids(self) -> list[str]:
        """Return the ids of unerased actions that are paired in a call with a selected action."""
        with self._reader.snapshot():
            erased = load_coverage(self._reader, Erasure)
            entries = self._reader.read_entries(
                {seq for seqs in self._paired_seqs.values() for seq in seqs}
                - self._paired_seqs.keys()
            )
        return [e.id for e in entries if isinstance(e, Action) and not erased.covers_entry(e)]

    def _add_ids(self) -> None:
        with self._reader.snapshot():
            records = {(e := find_record(self._reader, id)).seq: e for id in self._target.ids}
            for _, consecutive in groupby(enumerate(sorted(records)), lambda p: p[1] - p[0]):
                self.range_builder.close_ranges()
                self._add_entries([records[seq] for _, seq in consecutive])

    def _add_entries(self, entries: list[Entry]) -> None:
        if unreadable := next((e for e in entries if type(e) is Unreadable), None):
            raise DamagedStore(
                f"Event {unreadable.seq} is corrupt, so nothing was erased; run `colibri verify`."
            )
        erased = load_coverage(self._reader, Erasure)
        live_entries: list[Entry] = []
        erased_entries: list[Entry] = []
        for entry in entries:
            if entry.content_hash is not None:
                (erased_entries if erased and erased.covers_entry(entry) else live_entries).append(
                    entry
                )
        selected_seqs = set()
        for entry in self._select_entries(live_entries):
            if is_held(entry, self.holds.protected):
                self.held_count += 1
                if self._target.policy:  # discarding skips held records; erasing fails on them
                    continue
            selected_seqs.add(entry.seq)
            self.window_starts.add(get_window(entry.seq).start)
            self.scopes.update(get_scopes(entry))
            if len(self.ids) < MAX_RECEIPT_IDS and isinstance(entry, Record):
                self.ids.append(entry.id)
        self.count += len(selected_seqs)
        self.range_builder.add_entries(live_entries, selected_seqs)
        if erased_entries and (self._target.ids or self._target.scope):
            self._add_earlier_erasures(earlier_entries := self._select_entries(erased_entries))
            selected_seqs.update(entry.seq for entry in earlier_entries)
        if not self._target.policy:
            calls = find_calls(self._reader, [e for e in entries if e.seq in selected_seqs])
            self._paired_seqs.update(
                (s, [a.seq for a in call.actions]) for s, call in calls.items()
            )

    def _select_entries(self, entries: list[Entry]) -> Sequence[Entry]:
        if policy := self._target.policy:
            records = [entry for entry in entries if isinstance(entry, Record)]
            states = policy.compute_target_states(self._reader, records)
            return [e for e, state in zip(records, states, strict=True) if state == ERASED]
        if matcher := self._target.matcher:
            return [*self._select_matches(matcher, entries)]
        return [entry for entry in entries if isinstance(entry, Record | SessionStart)]

    def _select_matches(self, matcher: Matcher, entries: list[Entry]) -> Iterator[Entry]:
        for entry, state, body in load_contents(self._reader, entries):
            if body is None:
                self.unsearched_count += state in (COMPRESSED, ARCHIVED)
                continue
            kind, context = matcher.search_content(entry, body)
            self.other_case_count += kind == MatchKind.OTHER_CASE
            self.near_match_count += kind == MatchKind.SUBSTRING
            contexts = self.matches if kind == MatchKind.MATCH else self.near_matches
            if kind != MatchKind.NONE and len(contexts) < MAX_RECEIPT_IDS:
                contexts.append(MatchContext(entry.seq, getattr(entry, "id", None), context))
            if kind == MatchKind.MATCH:
                yield entry

    def _add_earlier_erasures(self, erased_entries: Sequence[Entry]) -> None:
        self.already_erased_count += len(erased_entries)
        seqs = [entry.seq for entry in erased_entries]
        for event in self._reader.read_control_events(Erasure):
            low, high = bisect_left(seqs, event.first_seq), bisect_right(seqs, event.last_seq)
            scope = event.task_id, event.session_id
            if any(scope in get_scopes(entry) for entry in erased_entries[low:high]):
                self.earlier_erasures[event.seq] = event
