"""ContentStore: the interface to the content tables and the archive files; see also `space`.

Content is stored apart from the log, so that it can be compressed, archived or erased without
changing an entry. Callers decide which content moves; this module performs the move.

A hook process calls only `put`, so the modules for blocks and archives are imported on first use.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from colibri.content import chunks, tables
from colibri.content.encoding import ROW_PREFIX, get_content_hash, prepare_content
from colibri.content.tables import ARCHIVED, COMPRESSED, CONTENT_STATES, ERASED, MISSING, PLAIN
from colibri.core.canonical import hash_content
from colibri.core.entries import Entry
from colibri.core.logs import get_logger
from colibri.store.connection import Connection, yield_write_lock

if TYPE_CHECKING:
    from colibri.content.moves import Move, MovePlanner
    from colibri.content.packed import PackedContent
    from colibri.core.coverage import Coverage

__all__ = [
    "ARCHIVED",
    "COMPRESSED",
    "CONTENT_STATES",
    "ERASED",
    "MISSING",
    "PLAIN",
    "ContentStore",
    "get_content_hash",
    "prepare_content",
]

logger = get_logger("content")

E = TypeVar("E", bound=Entry)

_STATE_BATCH_EVENTS = 64


class ContentStore:
    """The content of one store. `get` caches blocks, so use a new instance for each snapshot."""

    def __init__(self, conn: Connection) -> None:
        self._conn = conn

    @cached_property
    def _packed_content(self) -> "PackedContent":
        from colibri.content.packed import PackedContent

        return PackedContent(self._conn)

    def put(self, rows: Sequence[tuple[int, bytes]]) -> None:
        """Store (`seq`, body) pairs in ascending order, in the caller's transaction.

        A large body is compressed here, unless it is the result of `prepare_content`.
        """
        tables.insert_bodies(self._conn, rows)

    def get(
        self, entries: Sequence[E], erased: "Coverage"
    ) -> Iterator[tuple[E, str | None, bytes | None]]:
        """Yield (entry, state, body) for `entries`, which must be sorted by `seq` in either order.

        The state is None for an event without content, and the body is None if it is unreadable.
        Content that `erased` covers is never returned, even if it is not yet purged. Call inside
        a snapshot: a replaced archive is kept until every snapshot that references it has ended.
        """
        has_erasures = bool(erased)
        rows = tables.read_rows(self._conn, [entry.seq for entry in entries])
        direction = -1 if entries and entries[0].seq > entries[-1].seq else 1
        row, window = next(rows, None), range(0)
        compressed_seqs: set[int] = set()
        for entry in entries:
            while row and (entry.seq - row[0]) * direction > 0:
                row = next(rows, None)
            if entry.content_hash is None:
                yield entry, None, None
            elif has_erasures and erased.covers_entry(entry):
                yield entry, ERASED, None
            elif row and row[0] == entry.seq:
                if not row[1].startswith(ROW_PREFIX):
                    yield entry, PLAIN, row[1]
                    continue
                if entry.seq not in window:
                    window = range(entry.seq - _STATE_BATCH_EVENTS, entry.seq + _STATE_BATCH_EVENTS)
                    compressed_seqs = chunks.read_compressed_seqs(self._conn, window[0], window[-1])
                state = COMPRESSED if entry.seq in compressed_seqs else PLAIN
                yield entry, state, chunks.decode_row(self._conn, *row)
            elif match := self._packed_content.find_content(entry):
                yield entry, COMPRESSED if match[0].file is None else ARCHIVED, match[1]
            else:
                yield entry, MISSING, None

    def list_plain_seqs(self, window_start: int) -> list[int]:
        """Return the events of a window that have plain content."""
        from colibri.content.blocks import get_window

        return tables.read_plain_seqs(self._conn, window_start, get_window(window_start).stop)

    def count_packed_records(self) -> tuple[int, int]:
        """Return the number of compressed records and the number of archived records."""
        return tables.count_packed_records(self._conn)

    def measure_archive_bytes(self, window_start: int) -> int:
        """Return the total size of a window's archives."""
        return sum(p.length for p in tables.read_placements(self._conn, window_start) if p.file)

    def list_archive_names(self) -> list[str]:
        """Return the sorted names of the archive files that the database references."""
        return tables.list_archive_names(self._conn)

    def find_archive_name(self, entry: Entry) -> str | None:
        """Return the name of the archive that lists the content of `entry`, if any."""
        match = self._packed_content.find_content(entry)
        return match[0].file if match else None

    def is_archive_readable(self, name: str) -> bool:
        return self._packed_content.archives.is_readable(name)

    def find_modified_archives(self) -> Iterator[tuple[str, int]]:
        """Yield (name, first `seq` read) for each modified archive among those that `get` read."""
        for name, (seq, placements) in self._packed_content.accessed_files.items():
            try:
                if not self._packed_content.archives.is_unchanged(name, placements):
                    yield name, seq
            except OSError as error:  # `get` returned no body for its records
                logger.debug("Cannot hash the archive %s: %r", name, error)

    def lock_content(self) -> AbstractContextManager[None]:
        """Exclude other processes from moving or erasing content. Appends are not blocked.

        The caller must hold this lock for every method below that modifies content.
        """
        return self._conn.lock_job("retention")

    def plan_move(self, start: int) -> "MovePlanner":
        """Return a planner for the content from `start` to the end of its window."""
        from colibri.content.moves import MovePlanner

        return MovePlanner(self._conn, start)

    def move(self, move: "Move", on_archive: Callable[[], object]) -> None:
        """Apply `move` in one transaction, after its archive file is durable.

        If it archives anything, `on_archive` runs in that transaction; an error rolls it back.
        """
        conn = self._conn
        if not (move.old_rows or move.old_blocks or move.compressed_rows):
            return
        name = self._packed_content.archives.write_archive(move.archived) if move.archived else None
        with conn.transaction():
            tables.delete_bodies(conn, move.old_rows)
            tables.delete_blocks(conn, move.old_blocks)
            tables.insert_blocks(conn, move.compressed)
            chunks.mark_compressed(conn, move.compressed_rows)
            if name:
                tables.insert_blocks(conn, move.archived, name)
                on_archive()
        yield_write_lock()

    def quarantine_rows_from(self, size: int) -> None:
        """Archive the plain content that an append at `size` would overwrite, in a transaction."""
        while tables.read_last_plain_seq(self._conn, size) >= 0:
            from colibri.content.moves import quarantine_last_window

            names = quarantine_last_window(self._conn, size)
            logger.warning("The content of truncated events was moved to %s.", ", ".join(names))

    def list_quarantined_paths(self) -> list[str]:
        """Return the paths of the archives that the database does not reference."""
        from colibri.content.archives import is_archive

        names = sorted(filter(is_archive, self.list_unreferenced_files()))
        return [str(self._conn.store.archive_dir / name) for name in names]

    def quarantine_orphans(self) -> list[str]:
        """Move the content of truncated events to unreferenced archives, and return their paths.

        New events reuse those `seq` values. Only an operator deletes the files.
        """
        from colibri.content import moves

        conn = self._conn
        names = [*moves.quarantine_plain_orphans(conn), *moves.quarantine_packed_orphans(conn)]
        return [str(conn.store.archive_dir / name) for name in sorted(names)]

    def erase(self, window_start: int, select_erased: Callable[[list[int]], set[int]]) -> list[str]:
        """Rewrite a window's archives without the events that `select_erased` selects in each.

        The old files become unreferenced. Return an error message for each archive that could
        not be rewritten. Content in the database is erased by a `move` to the state ERASED.
        """
        from colibri.content.blocks import pack_blocks

        packed, errors = self._packed_content, []
        with self._conn.snapshot():
            placements = tables.read_placements(self._conn, window_start)
        for name in sorted({p.file for p in placements if p.file}):
            blocks = [p for p in placements if p.file == name]
            if not (erased := select_erased([seq for p in blocks for seq in p.seqs])):
                continue
            # Rewriting a modified file would hide the modification.
            try:
                lines, problem = packed.read_intact_lines(blocks), "was modified"
            except OSError as error:
                logger.debug("Cannot read the archive %s: %r", name, error)
                lines, problem = None, "is missing or unreadable"
            if lines:
                remaining = pack_blocks(line for line in lines if line.seq not in erased)
                packed.replace_blocks(blocks, [*remaining])
            else:
                path = packed.archives.directory / name
                errors.append(f"The archive {path} {problem}; restore it from a backup.")
        return errors

    def list_unreferenced_files(self) -> dict[str, int]:
        """Return the first `seq` of each unreferenced archive, copy or temporary file."""
        with self._conn.snapshot():
            referenced = set(self.list_archive_names())
        files = self._packed_content.archives.list_files()
        return {name: seq for name, seq in files.items() if name not in referenced}

    def remove_unreferenced_file(
        self, name: str, is_redundant: Callable[[list[tuple[int, str]]], bool]
    ) -> bool:
        """Remove a temporary file, or an archive whose (`seq`, hash) pairs `is_redundant` accepts.

        Return whether the file was removed.
        """
        from colibri.content.archives import is_archive, is_temporary_file

        archives = self._packed_content.archives
        if not is_temporary_file(name):
            try:
                lines = archives.read_lines(name) if is_archive(name) else None
            except OSError as error:
                logger.debug("Cannot read the archive %s: %r", name, error)
                return False
            if lines is None or not is_redundant([(x.seq, hash_content(x.content)) for x in lines]):
                return False
        archives.remove_archive(name)
        return True

    def read_purge_cursor(self, location: str) -> int:
        """Return the log size below which every erasure has been purged from `location`."""
        return tables.read_purge_cursor(self._conn, location)

    def write_purge_cursor(self, location: str, size: int) -> None:
        """Set the purge cursor of `location`, in the caller's transaction."""
        tables.write_purge_cursor(self._conn, location, size)

    def repair_purge_cursors(self) -> None:
        """Recreate the cursor table if it is missing or has another definition."""
        tables.repair_purges(self._conn)
