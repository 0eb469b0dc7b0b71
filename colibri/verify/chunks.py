"""The checks that workers run on one chunk of the log, and the collector of their results."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import msgspec

from colibri.append.sealing import read_members
from colibri.checkpoints.tree_checks import check_range, is_in_tree
from colibri.core.authentication import Ranges, is_in_ranges
from colibri.core.chain_rules import (
    ChainSegment,
    LinkChecker,
    build_segments,
    is_seal_valid,
    make_link_finding,
)
from colibri.core.entries import (
    FORMAT_VERSIONS,
    Action,
    Entry,
    Format,
    Genesis,
    Seal,
    Thought,
    Unreadable,
)
from colibri.core.errors import DamagedStore
from colibri.core.findings import (
    MAX_FINDINGS,
    RESTORE_ADVICE,
    Finding,
    Progress,
    make_corruption_finding,
    make_event_finding,
)
from colibri.core.tree import hash_leaf
from colibri.projections.definitions import decode_rows, find_unknown_kind
from colibri.projections.reader import LogReader
from colibri.query.integrity import ContentCheck, check_contents
from colibri.store import events
from colibri.verify.erasures import check_erasures
from colibri.verify.projections import IndexCheck, check_indexes, list_control_keys
from colibri.verify.scopes import IndexedSeqs, Scope

logger = logging.getLogger("colibri.verify")

SEAL_MISMATCH = "does not match the session's members"


class ChunkOptions(msgspec.Struct, frozen=True, kw_only=True):
    scope: Scope | None = None
    """None for the whole store."""
    linked_ids: frozenset[str] = frozenset()
    """The sessions of a task's records, or the tasks of a session's. Their links are followed."""
    only_seqs: frozenset[int] | None = None
    """If set, check the content of these events only, and no seal."""
    cursor: int = 0
    """The log size up to which the projections are compared."""
    include_records: bool = True
    """Whether to check content, links and seals."""
    allow_offline_archives: bool = False
    anchored_size: int = 0
    ranges: Ranges = ()
    """The ranges of unauthenticated events, whose format, links and seals are not checked."""


class ChunkResult(msgspec.Struct, kw_only=True):
    end: int
    log_findings: list[Finding] = []
    """Corruption of the entries or the tree, which invalidates a comparison of projections."""
    content: ContentCheck = msgspec.field(default_factory=ContentCheck)
    links: tuple[ChainSegment, ChainSegment] = msgspec.field(
        default_factory=lambda: build_segments([])
    )
    indexes: IndexCheck = msgspec.field(default_factory=IndexCheck)
    thought_count: int = 0
    action_count: int = 0
    roots: tuple[bytes, bytes] | None = None
    """The log's roots before and after the chunk, in the chunk's snapshot."""
    newer_format: str | None = None
    seqs: list[int] = []
    """The events in scope. This and the fields below are empty for the whole store."""
    seal_seq: int | None = None
    indexed_seqs: IndexedSeqs = {}
    """The events that belong under the keys of `Scope.list_index_keys`."""
    linked_ids: set[str] = set()
    control_keys: list[tuple[str, int]] = []
    """The kind and `seq` of the control events that any scope's result depends on."""


class FindingCollector:
    """Accumulate the findings, counts, link state and progress of any verification."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self.finding_count = self.broken_count = 0
        self.record_count = self.action_count = self.erased_count = self.unchecked_count = 0
        self.first_broken_at: str | None = None
        self.links = LinkChecker()
        self._unreported: list[Finding] = []

    def add_chunk(self, reader: LogReader, chunk: ChunkResult, options: ChunkOptions) -> None:
        """Merge `chunk`, keeping one finding per record even if it fails several checks."""
        broken_links = self.links.join_segments(*chunk.links)
        link_findings = [
            make_link_finding(entry, broken_links[entry.seq])
            for entry in reader.read_entries(broken_links)
            if _is_link_in_scope(options, entry, broken_links[entry.seq])
            and not is_in_ranges(options.ranges, entry.seq)
        ]
        unique: dict[tuple[int, bool], Finding] = {}
        for finding in (*chunk.log_findings, *chunk.content.findings, *link_findings):
            unique.setdefault((finding.seq or 0, bool(finding.broken_count)), finding)
        self.add_findings(unique[key] for key in sorted(unique))
        self.record_count += chunk.thought_count
        self.action_count += chunk.action_count
        self.erased_count += chunk.content.erased_count
        self.unchecked_count += chunk.content.unchecked_count

    def add_findings(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self.finding_count += 1
            self.broken_count += finding.broken_count
            if finding.broken_count:
                self.first_broken_at = self.first_broken_at or finding.id
            if len(self.findings) < MAX_FINDINGS:
                self.findings.append(finding)
            self._unreported.append(finding)

    def make_progress(self, done: int, total: int) -> Progress:
        """Return a progress update with the findings added since the previous call."""
        findings, self._unreported = self._unreported, []
        return Progress(done=done, total=total, findings=findings, finding_count=self.finding_count)


def _is_link_in_scope(options: ChunkOptions, entry: Entry, in_task: bool) -> bool:
    """Return whether `entry` is in scope, and the scan has followed the link's whole sequence."""
    if (scope := options.scope) is None:
        return True
    sequence_id = getattr(entry, "task_id" if in_task else "session_id", None)
    return scope.has_entry(entry) and (
        sequence_id == scope.id if in_task == scope.is_task else sequence_id in options.linked_ids
    )


@contextmanager
def record_corruption(chunk: ChunkResult, start: int) -> Iterator[None]:
    """Convert DamagedStore into a finding for the events from `start` to the end of `chunk`."""
    try:
        yield
    except DamagedStore as error:
        location = f"events {start} to {chunk.end - 1}"
        chunk.log_findings.append(make_corruption_finding(location, error, start))


def check_chunk(options: ChunkOptions, start: int, end: int, reader: LogReader) -> ChunkResult:
    """Hash every entry in [start, end), and check the records in scope, in one snapshot."""
    chunk, scope = ChunkResult(end=end), options.scope
    with record_corruption(chunk, start), reader.snapshot():
        rows = events.read_range(reader.conn, start, end)
        chunk.log_findings += check_range(reader, start, end, rows)
        try:
            start_root, end_root = events.read_roots(reader.conn, [(0, start), (0, end)])
            chunk.roots = start_root, end_root
        except DamagedStore as error:  # reported by the chunk that contains the missing node
            logger.debug("Cannot read the roots at sizes %d and %d: %s", start, end, error)
        if scope:
            chunk.control_keys = list_control_keys(rows)
            rows = scope.select_rows(rows, options.linked_ids)
        entries = decode_rows(rows)
        if kind := find_unknown_kind(reader.conn, rows, entries):
            chunk.newer_format = f"it has an event of kind {kind!r:.40}"
        if start == 0 or not {Unreadable, Format}.isdisjoint(map(type, entries)):
            _check_entry_formats(
                [e for e in entries if not is_in_ranges(options.ranges, e.seq)], chunk
            )
        if options.include_records:
            chunk.links = build_segments(entries)
        if scope:
            entries = list(filter(scope.has_entry, entries))
            _index_entries(scope, entries, chunk)
        else:
            chunk.indexes = check_indexes(reader, entries, start, min(end, options.cursor))
        if options.include_records:
            _check_records(reader, options, entries, chunk)
    return chunk


def recheck_events(
    options: ChunkOptions, seqs: Sequence[int], size: int, root: bytes, reader: LogReader
) -> ChunkResult | None:
    """Check the in-scope `seqs` of a verified prefix. Return None if one is no longer in it."""
    chunk = ChunkResult(end=seqs[-1] + 1)
    with record_corruption(chunk, seqs[0]), reader.snapshot():
        rows = events.read_rows(reader.conn, seqs)
        is_intact = all(hashes.startswith(hash_leaf(data)) for _, data, hashes in rows)
        if len(rows) == len(seqs) and is_intact and is_in_tree(reader, rows, size, root):
            entries = decode_rows(rows)
            if options.scope:
                _index_entries(options.scope, entries, chunk)
            _check_records(reader, options, entries, chunk)
            return chunk
    return None


def _index_entries(scope: Scope, entries: Sequence[Entry], chunk: ChunkResult) -> None:
    chunk.seqs = [entry.seq for entry in entries]
    chunk.seal_seq = max((entry.seq for entry in entries if type(entry) is Seal), default=None)
    chunk.linked_ids = {id for id in map(scope.get_linked_id, entries) if id}
    for projection, keys in scope.list_index_keys() if entries else ():
        for key, seq in projection.get_index_keys(entries):
            if key in keys:
                chunk.indexed_seqs.setdefault((projection.name, key), []).append(seq)


def _check_records(
    reader: LogReader, options: ChunkOptions, entries: Sequence[Entry], chunk: ChunkResult
) -> None:
    """Check the content and seals of `entries`, updating `chunk`."""
    if options.only_seqs is not None:
        entries = [e for e in entries if e.seq in options.only_seqs and type(e) is not Seal]
    kinds = [*map(type, entries)]
    chunk.thought_count, chunk.action_count = kinds.count(Thought), kinds.count(Action)
    chunk.content = check_contents(
        reader, entries, allow_offline_archives=options.allow_offline_archives
    )
    if chunk.content.erased_count:
        chunk.content.findings += check_erasures(reader, entries, options.anchored_size)
    for seal in entries if Seal in kinds else ():
        if type(seal) is Seal and not is_in_ranges(options.ranges, seal.seq):
            members = read_members(reader, seal)
            if not is_seal_valid(seal, members.leaves, members.thought_count):
                description = f"{SEAL_MISMATCH}; {RESTORE_ADVICE}"
                finding = make_event_finding(seal, "altered", description, broken=False)
                chunk.content.findings.append(finding)


def _check_entry_formats(entries: Sequence[Entry], chunk: ChunkResult) -> None:
    for entry in entries:
        description = None
        if isinstance(entry, Genesis) or (isinstance(entry, Format) and entry.seq):
            if entry.format_version not in FORMAT_VERSIONS:
                chunk.newer_format = f"its format version is {entry.format_version}"
        elif isinstance(entry, Unreadable):
            description = None if entry.unknown_kind else "is not a valid entry"
        elif entry.seq == 0:
            description = "is not a genesis entry"
        if description:
            finding = make_event_finding(entry, "altered", f"{description}; {RESTORE_ADVICE}")
            chunk.log_findings.append(finding)
