"""Apply a retention policy to a store, or archive one record."""

import os
import time
from collections.abc import Iterator
from contextlib import nullcontext

import msgspec

from colibri.append.appender import Appender
from colibri.content.blocks import WINDOW_EVENTS, get_window
from colibri.content.store import ContentStore
from colibri.core.entries import get_commit_time
from colibri.core.errors import DamagedStore
from colibri.core.findings import Progress
from colibri.core.times import format_timestamp, get_time_ms
from colibri.projections.lookup import find_record
from colibri.projections.reader import LogReader
from colibri.projections.search_check import check_index
from colibri.projections.search_index import update_index
from colibri.projections.workers import split_range
from colibri.retention.erase import append_erasure, clear_spool, complete_erasures
from colibri.retention.holds import check_reason
from colibri.retention.moves import commit_move, plan_move, plan_moves
from colibri.retention.plan import ErasurePlan, ErasureTarget
from colibri.retention.policy import Policy, resolve_cutoffs
from colibri.retention.purge import Purge, reclaim_space
from colibri.store import events
from colibri.store.backends import wait_for_readers

_READER_TIMEOUT_SECONDS = 1.0


class RetainReport(msgspec.Struct, kw_only=True):
    """The result of a retention run; in a dry run, the predicted result."""

    dry_run: bool
    compressed_count: int = 0
    archived_count: int = 0
    discarded_count: int = 0
    discard_until: str | None = None
    """No record newer than this is discarded."""
    held_count: int = 0
    """Records that a hold protected from discarding."""
    freed_bytes: int = 0
    """Bytes removed from the database, minus the size of the new blocks."""
    archive_bytes: int = 0
    """The total size of the new archive files."""
    size_before: int
    size_after: int = 0
    """The database size in bytes, estimated in a dry run."""
    warnings: list[str] = []
    duration_ms: int = 0


def apply_retention(
    reader: LogReader, policy: Policy, reason: str, dry_run: bool
) -> Iterator[Progress | RetainReport]:
    check_reason(reason)
    start_time, conn = time.monotonic(), reader.conn
    with nullcontext() if dry_run else ContentStore(conn).lock_content():
        report = RetainReport(dry_run=dry_run, size_before=conn.get_size_bytes())
        policy = yield from resolve_cutoffs(reader, policy)
        report.warnings += _describe_future_events(reader, policy)
        if policy.discard_until:
            plan = ErasurePlan(reader, target := ErasureTarget(policy=policy))
            yield from plan.run()
            report.discarded_count, report.held_count = plan.count, plan.held_count
            report.discard_until = policy.discard_until
            policy = msgspec.structs.replace(policy, held_scopes=frozenset(plan.holds.protected))
        if not dry_run:
            if policy.discard_until:
                clear_spool(reader, [])
                erasures = append_erasure(reader, target, plan, reason)
                purge = yield from complete_erasures(reader, erasures)
            else:
                yield from (purge := Purge(reader)).run()
            report.freed_bytes = purge.freed_bytes
            report.warnings += purge.warnings
            for progress in check_index(reader, attest=True):  # an erasure voids an attestation
                report.warnings += (finding.message for finding in progress.findings)
                yield Progress(done=progress.done, total=progress.total)
            # More records may have become cold, but only an erasure event may remove content.
            policy = Policy(archive_end=policy.archive_end)
        yield from _move_content(reader, policy, report)
        if dry_run:
            report.size_after = report.size_before - report.freed_bytes
        else:
            yield from reclaim_space(reader)
            if not wait_for_readers(conn, _READER_TIMEOUT_SECONDS) and report.freed_bytes:
                report.warnings.append(
                    "The database file will shrink when another reader finishes."
                )
            report.size_after = conn.get_size_bytes()
    report.duration_ms = round(1000 * (time.monotonic() - start_time))
    yield report


def _describe_future_events(reader: LogReader, policy: Policy) -> Iterator[str]:
    if policy.archive_until or policy.discard_until:
        for entry in reader.read_entries([max(policy.archive_end, policy.discard_end)]):
            if (timestamp := get_commit_time(entry)) > format_timestamp(get_time_ms()):
                yield (
                    f"Event {entry.seq} is dated {timestamp}, which is in the future; no later "
                    "record counts as older than that."
                )


def _move_content(reader: LogReader, policy: Policy, report: RetainReport) -> Iterator[Progress]:
    size, appender = events.read_size(reader.conn), Appender(reader.conn)
    starts = [get_window(end - 1).start for _, end in split_range(reader, 0, size, WINDOW_EVENTS)]
    corrupt_count = 0
    for move, ranges in plan_moves(reader, policy, starts):
        if not report.dry_run:
            if move.archived and not report.archived_count:
                yield from update_index(reader)  # index first, as an archive may go offline
            commit_move(appender, move, ranges)
        report.compressed_count += move.compressed_count
        report.archived_count += len(move.archived_seqs)
        report.archive_bytes += move.archive_bytes
        report.freed_bytes += move.freed_bytes
        corrupt_count += len(move.corrupt_seqs)
        yield Progress(done=min(move.end, size), total=size)
    store = reader.store
    if report.archived_count and store.postgres and not os.environ.get("COLIBRI_ARCHIVE_DIR"):
        report.warnings.append(
            f"Archives are written to {store.archive_dir}, which no other machine can read and "
            "PostgreSQL does not replicate; set COLIBRI_ARCHIVE_DIR to a shared directory, and "
            f"move them to its subdirectory {store.postgres.schema}."
        )
    if corrupt_count:
        report.warnings.append(
            f"Corrupt content was not moved (records: {corrupt_count:,}); run `colibri verify`."
        )


def archive_record(reader: LogReader, id: str) -> Iterator[Progress]:
    with reader.snapshot():
        seq = find_record(reader, id).seq
    with (contents := ContentStore(reader.conn)).lock_content():
        contents.quarantine_orphans()
        start = get_window(seq).start
        while start <= seq:
            move, ranges = plan_move(Policy(only_seq=seq), start, reader)
            if seq in move.corrupt_seqs:
                raise DamagedStore(f"The content of record {id} is corrupt; run `colibri verify`.")
            if move.archived:
                yield from update_index(reader)
                commit_move(Appender(reader.conn), move, ranges)
            start = move.end
    yield Progress(done=1, total=1)
