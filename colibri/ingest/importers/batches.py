"""Commit validated records to an existing log, one batch per transaction."""

from collections.abc import Iterable, Iterator
from typing import Protocol

from colibri.append.appender import Appender
from colibri.append.batch import Request, WriteBatch
from colibri.append.writer import MAX_PROJECTION_LAG
from colibri.bundles.report import Imported
from colibri.core.entries import Import
from colibri.core.findings import Progress
from colibri.projections.reader import LogReader
from colibri.store.connection import yield_write_lock


class RecordBatch(Protocol):
    """Records that are committed together. Staging skips records that are already in the log."""

    @property
    def count(self) -> int: ...

    @property
    def task_ids(self) -> Iterable[str]: ...

    def stage_events(self, batch: WriteBatch) -> int:
        """Stage the new records in `batch` and return their count."""


class _BatchWithImportEvent(Request[int]):
    """A batch preceded by an Import event, unless the log already has one for `source_hash`."""

    def __init__(self, records: RecordBatch, source: str, source_hash: str) -> None:
        self._records, self._source, self._source_hash = records, source, source_hash
        self.task_ids = records.task_ids

    def stage_events(self, batch: WriteBatch) -> int:
        seq = batch.seq
        if self._source_hash not in list_import_hashes(batch.reader, self._source):
            timestamp = batch.timestamp
            batch.add_entry(
                Import(
                    seq=seq, timestamp=timestamp, source=self._source, source_hash=self._source_hash
                )
            )
        if not (added_count := self._records.stage_events(batch)):
            batch.roll_back_to(seq)
        return added_count


def list_import_hashes(reader: LogReader, source: str) -> set[str]:
    return {
        event.source_hash for event in reader.read_control_events(Import) if event.source == source
    }


def commit_batches(
    reader: LogReader,
    batches: Iterable[RecordBatch],
    result: Imported,
    source_hash: str,
    total: int,
) -> Iterator[Progress]:
    """Commit `batches` and update the counts in `result`. Progress starts at half of `total`."""
    appender = Appender(reader.conn)
    for records in batches:
        added_count = appender.commit_request(
            _BatchWithImportEvent(records, result.source, source_hash)
        )
        result.imported_count += added_count
        result.skipped_count += records.count - added_count
        if appender.reader.size - appender.reader.cursor >= MAX_PROJECTION_LAG:
            appender.reader.save_projections()
        yield Progress(
            done=(total + result.imported_count + result.skipped_count) // 2, total=total
        )
        yield_write_lock()
    appender.reader.save_projections()
