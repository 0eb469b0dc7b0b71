"""Move content between rows, blocks and archives: planned moves and the quarantine of orphans."""

import heapq
import logging
from collections.abc import Iterable, Iterator, Mapping

import msgspec

from colibri.content import chunks, tables
from colibri.content.archives import MAX_ARCHIVE_BYTES
from colibri.content.blocks import MAX_BLOCK_BYTES, Block, BlockLine, get_window, pack_blocks
from colibri.content.encoding import ROW_PREFIX
from colibri.content.packed import PackedContent
from colibri.content.tables import ARCHIVED, COMPRESSED, ERASED, PLAIN, Placement
from colibri.core.canonical import hash_content
from colibri.core.entries import Entry, Record, Unreadable, decode_entry
from colibri.core.errors import StorageError
from colibri.store import events
from colibri.store.connection import Connection

logger = logging.getLogger("colibri.content")


class Move(msgspec.Struct, kw_only=True):
    """The changes of one transaction, within one window. It can be pickled."""

    end: int
    """The `seq` at which the next move starts."""
    old_rows: list[int] = []
    old_blocks: list[Placement] = []
    compressed_rows: list[int] = []
    """Encoded rows that become COMPRESSED in place, since a block would not share their chunks."""
    compressed: list[Block] = []
    archived: list[Block] = []
    compressed_count: int = 0
    freed_bytes: int = 0
    corrupt_seqs: list[int] = []
    """Events whose content does not match its hash. It is left in place as evidence."""
    erases_corrupt_rows: bool = False
    """Whether an erased row is corrupt, so that its references may not list all its chunks."""

    @property
    def archived_seqs(self) -> list[int]:
        return [seq for block in self.archived for seq in block.seqs]

    @property
    def archive_bytes(self) -> int:
        return sum(len(block.data) for block in self.archived)


class MovePlanner:
    """Builds the Move from `start`: construct and `read` in one snapshot, then call `pack`."""

    def __init__(self, conn: Connection, start: int) -> None:
        self._conn, self._start, window = conn, start, get_window(start)
        self._move = Move(end=window.stop)
        self._plain_seqs = tables.read_plain_seqs(conn, window.start, window.stop)
        self._blocks = [p for p in tables.read_placements(conn, start) if p.file is None]
        self.seqs = {*self._plain_seqs, *(seq for block in self._blocks for seq in block.seqs)}
        """The events of the window whose content is in the database."""
        self._states = dict.fromkeys(self.seqs, PLAIN)
        self._entries: Mapping[int, Entry] = {}
        self._lines: dict[str, list[BlockLine]] = {COMPRESSED: [], ARCHIVED: []}

    def read_content(self, entries: Mapping[int, Entry], target_states: Mapping[int, str]) -> None:
        """Read the content that moves, up to MAX_ARCHIVE_BYTES. A block is never split.

        An event that is PLAIN in `target_states`, or absent from it, keeps its current state.
        """
        self._entries, states = entries, self._states
        states.update(target_states)
        seqs = sorted(s for s in self._plain_seqs if s >= self._start and states[s] != PLAIN)
        unmoved_seqs = chunks.read_compressed_seqs(self._conn, self._start, self._move.end)
        seqs = [seq for seq in seqs if not (states[seq] == COMPRESSED and seq in unmoved_seqs)]
        # Small blocks compress poorly, so they are merged with newly compressed rows.
        is_merging = any(states[seq] == COMPRESSED for seq in seqs)
        blocks = [
            (block.id, block)
            for block in self._blocks
            if block.id >= self._start
            and (
                (is_merging and block.size < MAX_BLOCK_BYTES // 2)
                or any(states[seq] in (ARCHIVED, ERASED) for seq in block.seqs)
            )
        ]
        moving_seqs = set(seqs)
        rows = (row for row in tables.read_rows(self._conn, seqs) if row[0] in moving_seqs)
        sources: Iterable[tuple[int, bytes | Placement]] = (
            heapq.merge(rows, blocks, key=lambda source: source[0]) if blocks else rows
        )
        size_bytes = 0
        for seq, source in sources:
            if size_bytes >= MAX_ARCHIVE_BYTES:
                self._move.end = seq
                break
            if isinstance(source, Placement):
                size_bytes += source.size
                self._add_block(source)
            else:
                body = chunks.decode_row(self._conn, seq, source)
                size_bytes += len(body)
                self._add_row(seq, source, body)

    def pack_content(self) -> Move:
        """Compress what `read` collected. This is the slow step, and it needs no snapshot."""
        move = self._move
        move.compressed, move.archived = (
            [*pack_blocks(sorted(self._lines[state], key=lambda line: line.seq))]
            for state in (COMPRESSED, ARCHIVED)
        )
        move.freed_bytes -= sum(len(block.data) for block in move.compressed)
        return move

    def _add_row(self, seq: int, row: bytes, body: bytes) -> None:
        move, state = self._move, self._states[seq]
        is_valid, is_encoded = self._is_valid(seq, body), row.startswith(ROW_PREFIX)
        if state == ERASED:
            move.erases_corrupt_rows |= not is_valid
        elif not is_valid:
            move.corrupt_seqs.append(seq)
            return
        else:
            move.compressed_count += state == COMPRESSED
            if state == COMPRESSED and is_encoded:
                move.compressed_rows.append(seq)
                return
            self._add_line(seq, body.decode(), state)
        move.old_rows.append(seq)
        move.freed_bytes += len(row)
        if is_encoded:
            move.freed_bytes += chunks.measure_chunk_bytes(self._conn, seq)

    def _add_block(self, block: Placement) -> None:
        move, states = self._move, self._states
        if any(states[seq] != ERASED for seq in block.seqs):
            lines = PackedContent(self._conn).read_block(block)
            if lines is None:
                move.corrupt_seqs += block.seqs
                return
            for line in lines:
                state = states[line.seq]
                if state == ARCHIVED and not self._is_valid(line.seq, line.content.encode()):
                    move.corrupt_seqs.append(line.seq)
                    state = COMPRESSED
                if state != ERASED:
                    self._add_line(line.seq, line.content, state)
        move.old_blocks.append(block)
        move.freed_bytes += block.length

    def _add_line(self, seq: int, content: str, state: str) -> None:
        if state == ARCHIVED:
            id = getattr(self._entries[seq], "id", None)
            self._lines[ARCHIVED].append(BlockLine(seq=seq, id=id, content=content))
        else:
            self._lines[COMPRESSED].append(BlockLine(seq=seq, content=content))

    def _is_valid(self, seq: int, body: bytes) -> bool:
        return hash_content(body) == self._entries[seq].content_hash


def quarantine_plain_orphans(conn: Connection) -> Iterator[str]:
    """Move the rows past the end of the log to unreferenced archives, and yield their names."""
    while _has_plain_orphans(conn):
        with conn.transaction():
            names = quarantine_last_window(conn, events.read_size(conn))
        yield from names


def quarantine_last_window(conn: Connection, size: int) -> list[str]:
    """Archive the last window of rows from `size` on, in the caller's transaction."""
    if (last := tables.read_last_plain_seq(conn, size)) < 0:
        return []
    seqs = sorted(tables.read_plain_seqs(conn, max(size, get_window(last).start), last + 1))
    lines = (
        BlockLine(seq=seq, content=body.decode(errors="replace"))
        for seq, body in tables.read_bodies(conn, seqs)
    )
    names = _write_archives(PackedContent(conn), lines)
    tables.delete_bodies(conn, seqs)
    if conn.removes_in_place:  # new rows will replace these at another size
        tables.write_purge_cursor(conn, tables.PAGES, 0)
    return names


def quarantine_packed_orphans(conn: Connection) -> Iterator[str]:
    """Remove orphans from blocks, and yield the names of the unreferenced archives that hold them.

    No content moves before this has run, so orphans are always the last packed records, and
    checking the very last one is enough for a valid store.
    """
    end = 2**62
    while (last := tables.read_last_block_id(conn, end)) >= 0:
        with conn.snapshot():
            placements = tables.read_placements(conn, last)
            if not _find_orphans(conn, sorted(p.last_seq for p in placements)[-1:]):
                break
            orphans = _find_orphans(conn, sorted({seq for p in placements for seq in p.seqs}))
        for file in {p.file for p in placements if not orphans.isdisjoint(p.seqs)}:
            blocks = [p for p in placements if p.file == file]
            yield from _extract_orphans(PackedContent(conn), blocks, orphans)
        end = get_window(last).start


def _has_plain_orphans(conn: Connection) -> bool:
    with conn.snapshot():
        return tables.read_last_plain_seq(conn, events.read_size(conn)) >= 0


def _find_orphans(conn: Connection, seqs: list[int]) -> set[int]:
    """Return the packed `seqs` that are past the end of the log, or reused by another event."""
    entries = {seq: decode_entry(seq, data) for seq, data, _ in events.read_rows(conn, seqs)}
    size = events.read_size(conn)
    orphans = {seq for seq in seqs if seq >= size}
    orphans.update(seq for seq, e in entries.items() if not isinstance(e, Record | Unreadable))
    for seq, body in tables.read_bodies(conn, seqs):
        if seq in entries and hash_content(body) == entries[seq].content_hash:
            orphans.add(seq)
    return orphans


def _extract_orphans(
    packed: PackedContent, placements: list[Placement], orphans: set[int]
) -> list[str]:
    """Remove `orphans` from the blocks of one archive, or from a window's database blocks."""
    remaining: list[Block] = []
    if file := placements[0].file:
        # The old file is left unchanged, because a backup from before the truncation needs it.
        if not all(orphans.issuperset(p.seqs) for p in placements):
            lines = _require_lines(packed, placements)
            remaining += pack_blocks(line for line in lines if line.seq not in orphans)
        names = [file]
    else:
        placements = [p for p in placements if not orphans.isdisjoint(p.seqs)]

        def iterate_orphan_lines() -> Iterator[BlockLine]:
            for placement in placements:
                lines = _require_lines(packed, [placement])
                remaining.extend(pack_blocks(line for line in lines if line.seq not in orphans))
                yield from (line for line in lines if line.seq in orphans)

        names = _write_archives(packed, iterate_orphan_lines())
    packed.replace_blocks(placements, remaining)
    return names


def _require_lines(packed: PackedContent, placements: list[Placement]) -> list[BlockLine]:
    first = placements[0]
    location = (
        f"archive {packed.archives.directory / first.file}" if first.file else "compressed block"
    )
    try:
        if lines := packed.read_intact_lines(placements):
            return lines
    except OSError as error:
        logger.debug("Cannot read the %s: %s", location, error)
    raise StorageError(
        f"The {location} starting at event {first.id} holds content of truncated events and is "
        "missing or corrupt; restore it from a backup, so that new records can reuse their seq."
    )


def _write_archives(packed: PackedContent, lines: Iterable[BlockLine]) -> list[str]:
    names, size_bytes = [], 0
    batch: list[Block] = []
    for block in pack_blocks(lines):
        batch.append(block)
        if (size_bytes := size_bytes + block.size) >= MAX_ARCHIVE_BYTES:
            names.append(packed.archives.write_archive(batch))
            batch, size_bytes = [], 0
    return [*names, packed.archives.write_archive(batch)] if batch else names
