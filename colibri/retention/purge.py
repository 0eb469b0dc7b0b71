"""Remove the bytes of content that the log already records as erased.

Every step is idempotent. A cursor per location records which erasures are complete.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from colibri.append.appender import Appender
from colibri.checkpoints.signer import require_signing
from colibri.content import space
from colibri.content.blocks import WINDOW_EVENTS, get_window
from colibri.content.store import ContentStore
from colibri.core.canonical import hash_content
from colibri.core.entries import Erasure, Loss
from colibri.core.errors import Busy, ColibriError, StorageError
from colibri.core.findings import Progress
from colibri.projections.contents import ERASED, load_contents, load_coverage
from colibri.projections.reader import LogReader
from colibri.projections.search_index import estimate_purge_bytes, purge_erased_documents
from colibri.retention.moves import commit_move, plan_moves
from colibri.store import events
from colibri.store.backends import shrink_database, wait_for_readers
from colibri.store.connection import Connection, yield_write_lock

_LOCATIONS = _DATABASE, _ARCHIVES = "database", "archives"
_READER_TIMEOUT_SECONDS = 10.0
_MIN_RECLAIMED_FRACTION = 1 / 16
"""An erasure below this fraction of the database defers reclamation to the next retention run."""


class PurgeFailure(NamedTuple):
    """Why erased bytes remain in the window at `window_start`, or anywhere if that is None."""

    error: ColibriError
    window_start: int | None = None


def list_unfinished_erasures(
    reader: LogReader, locations: Iterable[str] = _LOCATIONS
) -> list[Erasure]:
    """Return the erasures whose bytes may remain in any of `locations`."""
    size = min(map(ContentStore(reader.conn).read_purge_cursor, locations))
    return [erasure for erasure in reader.read_control_events(Erasure) if erasure.seq >= size]


def reset_stale_cursors(conn: Connection) -> None:
    """Reset purge cursors past the end of a truncated log. Call in an erasure's transaction."""
    contents, size = ContentStore(conn), events.read_size(conn)
    for location in _LOCATIONS:
        if contents.read_purge_cursor(location) > size:
            contents.write_purge_cursor(location, 0)


def mark_purged_on_import(reader: LogReader, size: int) -> None:
    """Mark the staged erasures below `size` as purged, since their content was never stored."""
    for location in _LOCATIONS:
        if not list_unfinished_erasures(reader, [location]):
            ContentStore(reader.conn).write_purge_cursor(location, size)


def mark_purged_on_restore(reader: LogReader) -> None:
    """Mark erasures as purged unless their content was restored too. Call in that transaction."""
    reader.refresh()
    contents, erased = ContentStore(reader.conn), load_coverage(reader, Erasure)
    for start in list_window_starts(reader.read_control_events(Erasure)):
        if any(map(erased.covers_entry, reader.read_entries(contents.list_plain_seqs(start)))):
            return
    for location in _LOCATIONS if erased else ():
        contents.write_purge_cursor(location, reader.size)


def list_window_starts(erasures: Iterable[Erasure]) -> list[int]:
    """Return the first `seq` of each window that `erasures` overlap, in ascending order."""
    spans = {(get_window(max(e.first_seq, 0)).start, min(e.last_seq, e.seq)) for e in erasures}
    return sorted(
        {start for first, last in spans for start in range(first, last + 1, WINDOW_EVENTS)}
    )


def check_free_space(reader: LogReader, start: int, end: int, archive_bytes: int) -> None:
    """Raise StorageError unless the disk has the space to purge events in [start, end)."""
    conn = reader.conn
    if conn.get_free_bytes() is None:
        return
    size_bytes = estimate_purge_bytes(reader, start, end)
    if space.needs_rewrite(conn, _get_last_loss_seq(reader)):
        size_bytes += space.estimate_rewrite_bytes(conn)
    if shortage := space.find_space_shortage(conn, size_bytes + archive_bytes):
        raise StorageError(f"Nothing was erased. {shortage}")


def _get_last_loss_seq(reader: LogReader) -> int:
    with reader.snapshot():
        return max((loss.seq for loss in reader.read_control_events(Loss)), default=0)


def reclaim_space(reader: LogReader) -> Iterator[Progress]:
    """Return the space of moved and erased content to the file system."""
    yield from _run_steps(reader, space.sweep_chunks(reader.conn))
    yield from _run_steps(reader, space.reclaim_space(reader.conn))
    yield from _run_steps(reader, shrink_database(reader.conn))


def _run_steps(reader: LogReader, transactions: Iterator[None]) -> Iterator[Progress]:
    for _ in transactions:
        yield_write_lock()
        yield Progress(done=reader.size, total=reader.size)


class Purge:
    """Completes every erasure and removes replaced archives. Requires `ContentStore.lock`."""

    def __init__(self, reader: LogReader) -> None:
        self.failures: list[PurgeFailure] = []
        self.freed_bytes = 0
        self._warnings: list[str] = []
        self._reader, self._contents = reader, ContentStore(reader.conn)

    @property
    def warnings(self) -> list[str]:
        unfinished = (f"An earlier erasure is unfinished. {error}" for error, _ in self.failures)
        return [*self._warnings, *unfinished]

    def run(self) -> Iterator[Progress]:
        reader, contents, conn = self._reader, self._contents, self._reader.conn
        contents.repair_purge_cursors()
        contents.quarantine_orphans()
        with reader.snapshot():
            size = reader.size
            pending = {
                location: list_window_starts(list_unfinished_erasures(reader, [location]))
                for location in _LOCATIONS
            }
        if any(pending.values()):  # only a signed erasure accounts for absent content
            require_signing(reader, size)
        if pending[_DATABASE]:
            yield from self._purge_database(pending[_DATABASE])
        database_failure_count = len(self.failures)
        for start in pending[_ARCHIVES]:
            for message in contents.erase(start, self._select_erased_seqs):
                self._add_failure(start, message)
            yield Progress(done=start, total=size)
        files, has_pending = contents.list_unreferenced_files(), any(pending.values())
        if not (files or has_pending):
            return
        if not wait_for_readers(conn, min(conn.timeouts.lock, _READER_TIMEOUT_SECONDS)):
            if has_pending:
                message = f"Another process is still reading an earlier snapshot of {reader.store}"
                self.failures.append(PurgeFailure(Busy(f"{message}; wait for it to finish.")))
            return
        for name, seq in files.items():
            self._remove_file(name, get_window(seq).start, pending[_ARCHIVES])
            yield Progress(done=size, total=size)
        is_complete = {
            _DATABASE: not database_failure_count,
            _ARCHIVES: len(self.failures) == database_failure_count,
        }
        if purged := [name for name in _LOCATIONS if pending[name] and is_complete[name]]:
            with conn.transaction():
                for location in purged:
                    contents.write_purge_cursor(location, size)

    def _purge_database(self, window_starts: list[int]) -> Iterator[Progress]:
        reader, conn = self._reader, self._reader.conn
        appender, needs_sweep = Appender(conn), False
        for move, ranges in plan_moves(reader, None, window_starts):
            commit_move(appender, move, ranges)
            self.freed_bytes += move.freed_bytes
            needs_sweep |= move.erases_corrupt_rows
            if seqs := move.corrupt_seqs:
                self._add_failure(
                    seqs[0],
                    f"The compressed block of event {seqs[0]} is corrupt; restore it from a "
                    f"backup, or erase all of its records (up to event {seqs[-1]}).",
                )
            yield Progress(done=min(move.end, reader.size), total=reader.size)
        if needs_sweep:
            yield from _run_steps(reader, space.sweep_chunks(conn))
        yield from purge_erased_documents(reader)
        yield from _run_steps(reader, space.remove_residue(conn, _get_last_loss_seq(reader)))
        if self.freed_bytes > conn.get_size_bytes() * _MIN_RECLAIMED_FRACTION:
            yield from _run_steps(reader, space.reclaim_space(conn))
        yield from _run_steps(reader, shrink_database(conn))

    def _select_erased_seqs(self, seqs: list[int]) -> set[int]:
        with self._reader.snapshot():
            erased = load_coverage(self._reader, Erasure)
            return {
                entry.seq for entry in self._reader.read_entries(seqs) if erased.covers_entry(entry)
            }

    def _remove_file(self, name: str, window_start: int, pending_windows: list[int]) -> None:
        if self._contents.remove_unreferenced_file(name, self._is_redundant):
            return
        message = (
            f"The database does not reference {self._reader.store.archive_dir / name}, which may "
            "be the only copy of some content; inspect it, then move or delete it."
        )
        if window_start in pending_windows:
            self._add_failure(window_start, message)
        else:
            self._warnings.append(message)

    def _is_redundant(self, lines: list[tuple[int, str]]) -> bool:
        """Return whether the content of every (`seq`, hash) pair is erased or stored elsewhere.

        That may be false after the database was replaced or restored from a backup.
        """
        reader, hashes = self._reader, dict(lines)
        with reader.snapshot():
            return len(lines) == sum(
                entry.content_hash == hashes[entry.seq]
                and (state == ERASED or hash_content(body or b"") == entry.content_hash)
                for entry, state, body in load_contents(reader, reader.read_entries(hashes))
            )

    def _add_failure(self, seq: int, message: str) -> None:
        self.failures.append(PurgeFailure(StorageError(message), get_window(seq).start))
