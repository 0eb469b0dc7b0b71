"""Verify a store, task or session, and detect a deleted database whose anchor remains."""

import logging
import time
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain
from typing import Any

import msgspec

from colibri.access.findings import redact_update
from colibri.checkpoints.status import read_anchored_size
from colibri.checkpoints.trust import Anchoring, Trust, open_anchored_snapshot, read_notices
from colibri.core.errors import ColibriError, DamagedStore, NewerFormat, NotAStore, NotFound
from colibri.core.findings import (
    Finding,
    Notice,
    Progress,
    Report,
    format_unknown_task,
    make_corruption_finding,
    make_rewrite_finding,
    make_schema_finding,
)
from colibri.core.notes import TreeHead
from colibri.projections.definitions import (
    PROJECTIONS,
    SESSIONS,
)
from colibri.projections.lookup import list_linked_sessions, make_session_not_found
from colibri.projections.reader import LogReader
from colibri.projections.search_check import check_index
from colibri.projections.workers import Job, compute_chunk_size, run_jobs, split_range
from colibri.query.integrity import check_contents
from colibri.query.monitor import IntegrityMonitor
from colibri.store import events
from colibri.store.backends import connect
from colibri.store.location import Store
from colibri.verify.chunks import (
    ChunkOptions,
    ChunkResult,
    FindingCollector,
    check_chunk,
    recheck_events,
)
from colibri.verify.projections import (
    IndexCheck,
    ProjectionComparison,
    ScopeComparison,
    check_control_keys,
    check_tables,
)
from colibri.verify.scopes import PrefixCache, Scope, VerifiedPrefix
from colibri.witness.bounds import WitnessCheck
from colibri.witness.history import scan_cosigned_log
from colibri.witness.policy import NO_WITNESSES, WitnessPolicy

logger = logging.getLogger("colibri.verify")

_PRIMARY_TABLES = ("events", "contents", "blocks", "placements")
_SCOPED_CHUNKS_PER_JOB = 6
"""A scoped chunk is much cheaper, so worker startup is amortized only over a longer log."""


class Verifier:
    """Verify one prefix of the log, read-only and in short snapshots.

    Every entry is hashed regardless of `scope`, as an altered entry may have been in scope.
    Content, links and projections are checked in `scope` only, and content for `only_seqs` only if
    set.
    """

    def __init__(
        self,
        reader: LogReader,
        scope: Scope | None = None,
        trust: Trust | None = None,
        *,
        allow_offline_archives: bool = False,
        projections_only: bool = False,
        only_seqs: Collection[int] | None = None,
        witness_policy: WitnessPolicy = NO_WITNESSES,
    ) -> None:
        self._witness_policy = witness_policy
        self._caller, self._reader, self._trust = reader, reader.unrestricted, trust or Trust()
        self._options = ChunkOptions(
            scope=scope,
            only_seqs=None if only_seqs is None else frozenset(only_seqs),
            include_records=not projections_only,
            allow_offline_archives=allow_offline_archives,
        )
        self.collector = FindingCollector()
        self.prefix = VerifiedPrefix()
        """The state that the scan derived for `scope`."""
        self._anchoring = Anchoring()
        self._notices: list[Notice] = []
        self._size = self._done = 0
        self._root: bytes | None = None
        self._is_log_corrupt = False
        self._newer_format: str | None = None

    def run(self) -> Iterator[Progress | Report]:
        """Yield progress, then the report. Raise NewerFormat only if there is no finding."""
        caller, scope = self._caller, self._options.scope
        if caller.owner and scope and not scope.is_task:
            with caller.snapshot():
                if not caller.read_latest_entries(SESSIONS, [scope.id]):
                    raise make_session_not_found(scope.id)
        with closing(self._verify_prefix()) as updates:
            for update in updates:
                yield redact_update(caller, update)

    def _verify_prefix(self) -> Generator[Progress | Report, None, None]:
        start_time, scope = time.monotonic(), self._options.scope
        task_id = scope.id if scope and scope.is_task else None
        monitor = self._reader.get_shared(IntegrityMonitor)
        failure_count = monitor.failure_count
        try:
            yield from self._check_scope(scope) if scope else self._check_store()
        except DamagedStore as error:
            self.collector.add_findings([make_corruption_finding("its tables", error)])
        collector, message = self.collector, self._anchoring.caveat
        if self._newer_format:
            # A forged event can have any kind, so an unknown kind must not hide findings.
            if not collector.finding_count:
                raise NewerFormat(self._newer_format)
            message = str(NewerFormat(self._newer_format))
        if task_id and not (
            collector.record_count or collector.action_count or collector.finding_count
        ):
            message = format_unknown_task(task_id)
        # A caller's own options must not degrade or restore the health that all share.
        shared_options = None, self._options.allow_offline_archives
        if self._trust == Trust() and monitor.allow_offline_archives in shared_options:
            monitor.record_failure(collector.findings)
            if not (collector.finding_count or scope) and self._options.include_records:
                monitor.clear_failures(failure_count)
        if self._is_log_corrupt:
            self._reader.get_shared(PrefixCache).clear_prefixes()
        witnessed_fields = yield from self._check_cosignatures()
        yield self._make_progress(self._size)
        yield msgspec.structs.replace(
            _make_report(collector, task_id),
            event_count=self._size,
            anchored_size=self._anchoring.anchored_size,
            notices=self._notices,
            verifier_key=self._anchoring.verifier_key,
            message=message,
            duration_ms=round(1000 * (time.monotonic() - start_time)),
            **witnessed_fields,
        )

    def _check_cosignatures(self) -> Generator[Progress, None, dict[str, Any]]:
        """Check the required witnesses against a valid log, and return the report's fields."""
        policy, key = self._witness_policy, self._anchoring.verifier_key
        if not policy.verifiers or self.collector.finding_count:
            return {}
        head = TreeHead((key or "").partition("+")[0], self._size, self._root or b"")
        seqs = set(self.prefix.seqs) if self._options.scope else None
        check = WitnessCheck(policy, head.origin, self.collector.add_findings)
        for findings in scan_cosigned_log(self._reader, head, check, seqs):
            self.collector.add_findings(findings)
            yield self._make_progress(self._size)
        return msgspec.structs.asdict(check.finish_check(require_all=False))

    def _make_progress(self, done: int) -> Progress:
        self._done = max(self._done, done)
        return self.collector.make_progress(self._done, self._size)

    def _pin_prefix(self, anchoring: Anchoring) -> None:
        """Record the size and root of the current snapshot, and check its schema and anchor."""
        self._size, self._chunk_size = self._reader.size, compute_chunk_size(self._reader)
        try:
            (self._root,) = events.read_roots(self._reader.conn, [(0, self._size)])
        except DamagedStore as error:  # the scan reports the location
            logger.debug("Cannot read the root at size %d: %s", self._size, error)
        if object_name := self._reader.conn.find_foreign_object():
            self.collector.add_findings([make_schema_finding(object_name)])
        self._options = msgspec.structs.replace(self._options, ranges=self._reader.trusted.ranges)
        if self._options.include_records:
            self._anchoring, self._notices = anchoring, _read_checked_notices(self._reader)
            self.collector.add_findings(anchoring.findings)
            self._options = msgspec.structs.replace(
                self._options, anchored_size=anchoring.anchored_size
            )
            loss_kinds = ("truncated", "forked", "missing")
            self._is_log_corrupt = any(f.kind in loss_kinds for f in anchoring.findings)

    def _scan_log(self, prefix: VerifiedPrefix, *extra_jobs: Job[Any]) -> Iterator[Any]:
        """Yield the result of each chunk after `prefix`, then the results of `extra_jobs`."""
        start = prefix.size
        ranges = split_range(self._reader, start, self._size, self._chunk_size)
        jobs: Iterator[Job[Any]] = (partial(check_chunk, self._options, *span) for span in ranges)
        chunk_count = (self._size - start) // self._chunk_size
        if self._options.scope:
            chunk_count //= _SCOPED_CHUNKS_PER_JOB
        root, is_contiguous = prefix.root, True
        for result in run_jobs(self._reader, chain(jobs, extra_jobs), chunk_count):
            if isinstance(result, ChunkResult):
                self._is_log_corrupt |= bool(result.log_findings)
                self._newer_format = self._newer_format or result.newer_format
                is_contiguous &= bool(result.roots and root in (None, result.roots[0]))
                root = result.roots[1] if result.roots else None
            yield result
        # Each chunk used its own snapshot, so their roots must chain up to the pinned root.
        is_unchanged = not self._size or (is_contiguous and root == self._root)
        if not (is_unchanged or self.collector.findings):
            self.collector.add_findings([make_rewrite_finding()])

    def _check_store(self) -> Iterator[Progress]:
        with open_anchored_snapshot(self._reader, self._trust) as anchoring:
            self._pin_prefix(anchoring)
            comparison = ProjectionComparison(self._reader)
        self._options = msgspec.structs.replace(self._options, cursor=comparison.cursor)
        yield self._make_progress(0)
        jobs: list[Job[Any]] = [partial(_check_pages, table) for table in _PRIMARY_TABLES]
        if comparison.is_enabled:
            jobs += [partial(check_tables, p.name, comparison.cursor) for p in PROJECTIONS]
        table_results: list[IndexCheck] = []
        for result in self._scan_log(self.prefix, *jobs):
            if isinstance(result, ChunkResult):
                self.collector.add_chunk(self._reader, result, self._options)
                comparison.add_chunk(result.indexes)
            elif isinstance(result, IndexCheck):
                table_results.append(result)
            else:
                self.collector.add_findings(result)
            yield self._make_progress(getattr(result, "end", 0))
        # Projections also differ from a corrupt log, but then they are evidence, not the cause.
        if not (self._is_log_corrupt or self._newer_format):
            self.collector.add_findings(comparison.collect_findings(table_results))
        if self._options.include_records and not (self.collector.findings or self._newer_format):
            for progress in check_index(self._reader):
                self.collector.add_findings(progress.findings)
                yield self._make_progress(0)

    def _check_scope(self, scope: Scope) -> Iterator[Progress]:
        reader, cache = self._reader, self._reader.get_shared(PrefixCache)
        prefix = cache.get_prefix(scope)
        with open_anchored_snapshot(reader, self._trust) as anchoring:
            self._pin_prefix(anchoring)
            trace_ids = frozenset(list_linked_sessions(reader, scope.id) if scope.is_task else ())
            if trace_ids != prefix.trace_ids:
                prefix = VerifiedPrefix()
            full_scope = msgspec.structs.replace(scope, trace_ids=trace_ids)
            start = 0 if self._options.only_seqs is None else prefix.size
            comparison = ScopeComparison(reader, full_scope, start)
        yield self._make_progress(0)
        # The index only suggests the linked ids. If the scan finds others, that is a finding.
        linked_ids = prefix.linked_ids | self._read_linked_ids(scope, comparison, prefix.size)
        self._options = msgspec.structs.replace(
            self._options, scope=full_scope, linked_ids=linked_ids
        )
        rechecked = self._recheck_prefix(prefix) if linked_ids == prefix.linked_ids else None
        if rechecked is None:
            prefix = VerifiedPrefix(linked_ids=linked_ids)
        self.prefix, self.collector.links, is_linked = prefix, prefix.links, True
        for chunk in chain(rechecked or (), self._scan_log(prefix)):
            self.collector.add_chunk(reader, chunk, self._options)
            comparison.add_chunk(chunk.indexed_seqs)
            is_linked &= chunk.linked_ids <= linked_ids
            if chunk.end > prefix.size:
                prefix.seqs.extend(chunk.seqs)
                prefix.control_keys.update(chunk.control_keys)
                prefix.seal_seq = chunk.seal_seq or prefix.seal_seq
            yield self._make_progress(chunk.end)
        if not (self._is_log_corrupt or self._newer_format):
            self.collector.add_findings(comparison.collect_findings(is_linked))
            self.collector.add_findings(
                check_control_keys(prefix.control_keys, comparison.control_keys)
            )
        if not (self.collector.finding_count or self._newer_format):
            prefix.size, prefix.root, prefix.trace_ids = self._size, self._root, trace_ids
            cache.add_prefix(scope, prefix)

    def _read_linked_ids(self, scope: Scope, comparison: ScopeComparison, start: int) -> set[str]:
        stored = chain.from_iterable(comparison.stored.values())
        seqs = [seq for seq in stored if type(seq) is int and seq >= start]
        batches = map(self._reader.read_entries, self._split_seqs(seqs))
        return {id for batch in batches for id in map(scope.get_linked_id, batch) if id}

    def _recheck_prefix(self, prefix: VerifiedPrefix) -> list[ChunkResult] | None:
        """Check the in-scope events of `prefix` again. Return None if it must be scanned again."""
        if not prefix.root or prefix.size > self._size:
            return None
        try:
            if events.read_roots(self._reader.conn, [(0, prefix.size)]) != [prefix.root]:
                return None
        except DamagedStore as error:
            logger.debug("Cannot read the root at size %d: %s", prefix.size, error)
            return None
        only_seqs = self._options.only_seqs
        seqs = prefix.seqs if only_seqs is None else sorted(s for s in only_seqs if s < prefix.size)
        jobs = [
            partial(recheck_events, self._options, batch, prefix.size, prefix.root)
            for batch in self._split_seqs(seqs)
        ]
        chunks = [chunk for chunk in run_jobs(self._reader, jobs, len(jobs)) if chunk]
        return chunks if len(chunks) == len(jobs) else None

    def _split_seqs(self, seqs: Sequence[int]) -> list[Sequence[int]]:
        size = self._chunk_size
        return [seqs[start : start + size] for start in range(0, len(seqs), size)]


def _read_checked_notices(reader: LogReader) -> list[Notice]:
    """Return the log's notices, withholding each reason that does not match its entry."""
    notices = read_notices(reader)
    entries = reader.read_entries(notice.seq for notice in notices)
    altered_seqs = {finding.seq for finding in check_contents(reader, entries).findings}
    return [
        msgspec.structs.replace(n, reason=None) if n.seq in altered_seqs else n for n in notices
    ]


def check_missing_database(store: Store) -> Finding | None:
    """Return a finding if the anchor's checkpoint covers events but `store` has no database."""
    try:
        if not (size := read_anchored_size(store)):
            return None
        with closing(connect(store)) as conn:
            if conn.read_schema_version():
                return None
        kind, description = "missing", "is empty"
    except NotFound:
        kind, description = "missing", "is missing"
    except NotAStore:
        kind, description = "altered", "is no longer a Colibri store"
    except ColibriError as error:
        logger.debug("Cannot compare %s with its anchor: %s", store, error)
        return None
    return Finding(
        kind=kind,
        place="the database",
        message=f"The database {store} {description}, but the checkpoint in {store.anchor_dir} "
        f"covers {size:,} events. Restore it from a backup or, to start a new log, move away its "
        "remaining files and that directory.",
    )


def make_failure_report(finding: Finding, task_id: str | None) -> Report:
    """Return the report for a store that could not be read at all."""
    collector = FindingCollector()
    collector.add_findings([finding])
    return _make_report(collector, task_id)


def _make_report(collector: FindingCollector, task_id: str | None) -> Report:
    return Report(
        valid=not collector.finding_count,
        task_id=task_id,
        record_count=collector.record_count,
        broken_count=collector.broken_count,
        first_broken_at=collector.first_broken_at,
        event_count=0,
        anchored_size=0,
        erased_count=collector.erased_count,
        unchecked_count=collector.unchecked_count,
        finding_count=collector.finding_count,
        findings=collector.findings,
        notices=[],
        duration_ms=0,
    )


def _check_pages(table: str, reader: LogReader) -> list[Finding]:
    """Check the pages of `table`: a scan skips corrupt interior pages that affect lookups."""
    try:
        detail: object = reader.conn.check_table_integrity(table, indexes=False)
    except DamagedStore as error:
        detail = error
    return [make_corruption_finding(f"table {table}", detail)] if detail else []
