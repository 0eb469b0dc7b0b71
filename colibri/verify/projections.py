"""Compare the projection tables with the log in constant memory.

Each chunk looks up the expected index rows of its events, as a query would. A row count then
excludes extra rows, and each head table is compared with its index.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from colibri.core.entries import Entry, Hold, Loss, NewKey, Release
from colibri.core.errors import DamagedStore
from colibri.core.findings import Finding, make_drift_finding
from colibri.projections.definitions import (
    CONTROL_EVENTS,
    PROJECTIONS,
    Projection,
    ProjectionDelta,
    decode_rows,
)
from colibri.projections.reader import LogReader
from colibri.store import tables
from colibri.store.events import EventRow
from colibri.store.tables import Head, Sums, add_sums
from colibri.verify.scopes import IndexedSeqs, Scope

_POLICY_KINDS = Hold, Release, Loss, NewKey
_UNINDEXED_PROJECTIONS = [projection for projection in PROJECTIONS if not projection.index]


class IndexCheck(msgspec.Struct):
    findings: list[Finding] = []
    row_counts: dict[str, int] = {}
    heads: dict[tuple[str, str], Head] = {}
    """The heads of the projections without an index, keyed by table and key."""
    sums: dict[tuple[str, str], Sums] = {}


def check_indexes(reader: LogReader, entries: Sequence[Entry], start: int, end: int) -> IndexCheck:
    result = IndexCheck()
    if start >= end or not entries:
        return result
    delta = ProjectionDelta(
        entries if entries[-1].seq < end else [e for e in entries if e.seq < end]
    )
    for projection in PROJECTIONS:
        seqs_by_key = delta.get_groups(projection)
        if table := projection.index:
            result.row_counts[table] = sum(map(len, seqs_by_key.values()))
            try:
                key = tables.find_index_mismatch(reader.conn, table, seqs_by_key, start, end)
            except DamagedStore:
                key = min(seqs_by_key)
            if key is not None:
                result.findings.append(
                    make_drift_finding(table, f"lists the wrong events for {key!r}")
                )
        elif projection.heads:
            for key, seqs in seqs_by_key.items():
                result.heads[projection.heads, key] = Head(seqs[0], seqs[-1], len(seqs))
        elif projection.sums:
            for key, sums in delta.get_sums(projection).items():
                result.sums[projection.sums, key] = sums
    return result


class ProjectionComparison:
    """Accumulate chunk results in log order. Construct it in the snapshot that pins the prefix."""

    def __init__(self, reader: LogReader) -> None:
        self.cursor = reader.cursor
        self._findings: dict[str, Finding] = {}
        self._row_counts: Counter[str] = Counter()
        self._expected: dict[tuple[str, str], Head | Sums] = {}
        self._stored: dict[tuple[str, str], Head | Sums] = {}
        self.is_enabled = not reader.projections_invalid
        if reader.projections_invalid:
            missing_tables = [
                table
                for table in reader.list_tables()
                if not tables.check_tables_exist(reader.conn, [table])
            ]
            sizes = f"cursor {reader.position.cursor!r:.40}, log size {reader.size:,}"
            self._add_findings(
                *(make_drift_finding(table, "is missing") for table in missing_tables)
            )
            if not missing_tables:
                self._add_findings(
                    make_drift_finding("cursors", f"does not match the log ({sizes})")
                )
            return
        for projection in _UNINDEXED_PROJECTIONS:
            if (table := projection.tables[0]) not in reader.list_tables():
                continue
            read_rows = tables.read_sums if projection.sums else tables.read_all_heads
            try:
                for key, row in read_rows(reader.conn, table).items():
                    self._stored[table, key] = row
            except DamagedStore:
                self._add_findings(make_drift_finding(table, "is corrupt"))

    def _add_findings(self, *findings: Finding) -> None:
        for finding in findings:
            self._findings.setdefault(finding.place, finding)

    def add_chunk(self, result: IndexCheck) -> None:
        self._add_findings(*result.findings)
        self._row_counts.update(result.row_counts)
        for table_key, head in result.heads.items():
            first_seq, _, length = self._expected.get(table_key, (head.first_seq, 0, 0))
            self._expected[table_key] = Head(first_seq, head.last_seq, length + head.length)
        for table_key, sums in result.sums.items():
            self._expected[table_key] = add_sums(self._expected.get(table_key), sums)

    def collect_findings(self, results: Sequence[IndexCheck]) -> list[Finding]:
        """Return at most one finding per table, using the `results` of `check_tables`."""
        for result in results:
            self._add_findings(*result.findings)
            for table, count in result.row_counts.items():
                if count != self._row_counts[table]:
                    self._add_findings(make_drift_finding(table, "has an incorrect row count"))
        for table, key in sorted(self._stored.keys() | self._expected.keys()):
            if self._stored.get((table, key)) != self._expected.get((table, key)):
                self._add_findings(make_drift_finding(table, f"has incorrect values for {key!r}"))
        return list(self._findings.values())


def check_tables(name: str, cursor: int, reader: LogReader) -> IndexCheck:
    """Run the whole-table checks of projection `name`, allowing for appends after `cursor`."""
    projection = next(projection for projection in PROJECTIONS if projection.name == name)
    result = IndexCheck()
    try:
        with reader.snapshot():
            if projection.index:
                count = tables.count_rows_outside(
                    reader.conn, projection.index, cursor, reader.cursor
                )
                result.row_counts[projection.index] = count
            result.findings += _check_heads(reader, projection)
    except DamagedStore:
        result.findings.append(
            make_drift_finding(projection.index or projection.name, "is corrupt")
        )
    return result


def _check_heads(reader: LogReader, projection: Projection) -> Iterator[Finding]:
    if not (heads := projection.heads):
        return
    if detail := reader.conn.check_table_integrity(heads, indexes=True):
        yield make_drift_finding(heads, f"is corrupt ({detail})")
    elif projection.index:
        key = tables.find_head_mismatch(reader.conn, projection.index, heads)
        if key is not None:
            yield make_drift_finding(
                heads, f"has the wrong head for {key!r}" if key else "has an extra head"
            )


def list_control_keys(rows: Sequence[EventRow]) -> list[tuple[str, int]]:
    """Return (kind, `seq`) for each hold, release, loss and key of `rows`, decoding few others."""
    # A record's first field starts with `a`.
    entries = decode_rows([row for row in rows if row[1][2:3] != b"a"])
    return [(entry.kind, entry.seq) for entry in entries if type(entry) in _POLICY_KINDS]


def read_control_keys(reader: LogReader) -> set[tuple[str, int]]:
    """Return the result of `list_control_keys` for the whole log, according to the projection."""
    kinds = (str(kind.__struct_config__.tag) for kind in _POLICY_KINDS)
    return {(kind, seq) for kind in kinds for seq in reader.read_seqs(CONTROL_EVENTS, kind)}


def check_control_keys(
    expected: Iterable[tuple[str, int]], stored: set[tuple[str, int]]
) -> list[Finding]:
    """Return a finding if `stored` hides an event, which would omit a notice or release a hold."""
    return [
        make_drift_finding(str(CONTROL_EVENTS.index), f"omits event {seq} ({kind})")
        for kind, seq in sorted(set(expected) - stored)[:1]
    ]


class ScopeComparison:
    """Compare a scope's index rows from `start` on with the events that a scan finds.

    Construct it in the snapshot that pins the prefix.
    """

    def __init__(self, reader: LogReader, scope: Scope, start: int) -> None:
        self._scope, self._start = scope, start
        self.stored: IndexedSeqs = {
            (projection.name, key): seqs
            for projection, keys in scope.list_index_keys()
            for key in keys
            if (seqs := reader.read_seqs(projection, key, start))
        }
        self._head = reader.read_heads(scope.head_projection, [scope.id]).get(scope.id)
        self._expected: IndexedSeqs = {}
        self.control_keys = read_control_keys(reader)

    def add_chunk(self, indexed_seqs: IndexedSeqs) -> None:
        for key, seqs in indexed_seqs.items():
            if compared_seqs := [seq for seq in seqs if seq >= self._start]:
                self._expected.setdefault(key, []).extend(compared_seqs)

    def collect_findings(self, is_linked: bool) -> list[Finding]:
        """`is_linked` is whether the stored rows led to every linked task or session."""
        name, id = self._scope.head_projection.name, self._scope.id
        seqs = self._expected.get((name, id))
        head = Head(seqs[0], seqs[-1], len(seqs)) if seqs else None
        if is_linked and self.stored == self._expected and (self._start or head == self._head):
            return []
        return [make_drift_finding(f"of {name}", f"lists the wrong events for {id!r}")]
