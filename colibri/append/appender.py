"""The Appender: the only code that appends to the log."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from colibri.append.authentication import CommitBase, log_altered_entry, read_commit_base
from colibri.append.batch import Request, WriteBatch
from colibri.content.store import ContentStore
from colibri.core import tree
from colibri.core.authentication import CommitKey, Ranges
from colibri.core.entries import encode_entry
from colibri.core.errors import DamagedStore, NewerFormat, StorageError
from colibri.core.logs import get_logger
from colibri.projections.reader import LogReader
from colibri.store import events
from colibri.store.connection import Connection

T = TypeVar("T")

_MIN_BULK_REQUESTS = 16
"""The request count from which a commit that waits for the lock favors throughput over latency."""

logger = get_logger("append")


class Appender:
    """Synchronous: the writer task runs it on its thread, and a hook process runs it directly."""

    def __init__(
        self, conn: Connection, read_base: Callable[[LogReader], CommitBase] = read_commit_base
    ) -> None:
        """`read_base` returns the trusted state. Only a migration and a recovery replace it."""
        self.conn = conn
        self.reader = LogReader(conn)
        self._batch = WriteBatch(self.reader)
        self._content_store = ContentStore(conn)
        self._read_base = read_base
        self._base = CommitBase([], None, ())
        self._cached_position: tuple[int, bytes] | None = None
        """The log size and last hashes for which `_base` and the cached heads are valid."""
        self._expected_data_version: tuple[int, int] | None = None
        """The connection's data version if nothing is written after the last commit."""

    @property
    def appended_count(self) -> int:
        """The number of events in the last commit."""
        return len(self._batch.entries)

    def close(self) -> None:
        self.conn.close()

    def commit(self, requests: Sequence[Request[Any]]) -> list[Any]:
        """Append the events of `requests` in one durable transaction.

        Return, for each request, its result or the exception that its staging raised. An error
        raised by the commit itself states whether the events may have been stored.
        """
        for request in requests:
            request.prepare_content()
        is_bulk = len(requests) >= _MIN_BULK_REQUESTS
        with self.conn.transaction(catch_up=self.reader.refresh if is_bulk else None):
            results, last_hashes = self._append_requests(requests)
        previous_position = self.reader.position[:2]
        self.reader.record_append(self._batch.entries, last_hashes)
        position = self.reader.position[:2]
        # Without a key, retry loading it at the next commit.
        self._cached_position = position if self._base.key else None
        if self._batch.entries:
            self.conn.unsigned_commits.pop(previous_position, None)
            self.conn.unsigned_commits[position] = self._batch.timestamp
        return results

    def commit_request(self, request: Request[T]) -> T:
        """Commit `request` in its own transaction, and return its result or raise its error."""
        return cast(T, _unwrap_result(self.commit([request])[0]))

    def append_request(self, request: Request[T]) -> T:
        """Append `request` in the caller's transaction; return its result or raise its error."""
        results, _ = self._append_requests([request])
        return cast(T, _unwrap_result(results[0]))

    def append_encoded(
        self,
        start: int,
        entries: list[bytes],
        bodies: list[tuple[int, bytes]],
        key: CommitKey | None,
        ranges: Ranges,
    ) -> None:
        """Append another log's encoded `entries` verbatim, in the caller's transaction.

        `start` is the current log size. Each item of `bodies` is a `seq` and its content. Without
        `key` the events get no MAC, and their checkpoint authenticates them.
        """
        self._cached_position = None
        self._base = CommitBase(events.read_frontier(self.conn, start), key, ranges)
        self._insert_events(start, entries, bodies)

    def _append_requests(self, requests: Sequence[Request[Any]]) -> tuple[list[Any], bytes]:
        """Stage and insert `requests`. Return their results and the last event's tree hashes."""
        reader, batch = self.reader, self._batch
        version = self.conn.read_data_version()
        if not (self._cached_position and version and version == self._expected_data_version):
            self._refresh_state()
        self._cached_position = None
        self._expected_data_version = version and (version[0], version[1] + 1)
        batch.begin_batch()
        while self._base.pending_events:
            batch.add_event(self._base.pending_events.pop(0))
        batch.load_chain_heads([task_id for request in requests for task_id in request.task_ids])
        results = []
        for request in requests:
            seq = batch.seq
            try:
                results.append(request.stage_events(batch))
            except Exception as error:
                batch.roll_back_to(seq)
                results.append(error)
        if batch.used_entries:
            log_altered_entry(batch, self._base)
        hashes = self._insert_events(reader.size, [*map(encode_entry, batch.entries)], batch.bodies)
        batch.bodies = []
        return results, hashes[-1] if hashes else reader.position.last_hashes

    def _insert_events(
        self, start: int, entries: list[bytes], bodies: list[tuple[int, bytes]]
    ) -> list[bytes]:
        base = self._base
        hashes = tree.append_leaves(base.frontier, start, entries)
        seqs = range(start, start + len(entries))
        mac = base.key.compute_mac(seqs.stop, base.frontier, base.ranges) if base.key else b""
        events.insert_rows(self.conn, [*zip(seqs, entries, hashes, strict=True)], mac)
        self._content_store.put(bodies)
        return hashes

    def _refresh_state(self) -> None:
        """Load other connections' commits, and check that appending to the store is safe."""
        reader = self.reader
        reader.refresh()
        if reader.unknown_kind:
            raise NewerFormat(f"it has an event of kind {reader.unknown_kind!r:.40}")
        if foreign_object := self.conn.find_foreign_object():
            raise DamagedStore(
                f"Nothing was written: {foreign_object} in {reader.store} is not Colibri's and "
                "could drop records; run `colibri verify`."
            )
        if self._cached_position != reader.position[:2]:
            self._batch.clear_head_cache()
            self._base = self._read_base(reader)
            try:
                self._content_store.quarantine_rows_from(reader.size)
            except StorageError as error:
                logger.warning("The content of truncated events was not quarantined: %s", error)


def _unwrap_result(result: object) -> object:
    if isinstance(result, Exception):
        raise result
    return result
