"""Read and replace blocks, whether they are in the database or in an archive file."""

import logging
from collections.abc import Sequence

from colibri.content import tables
from colibri.content.archives import Archives
from colibri.content.blocks import Block, BlockLine, get_window, unpack_block
from colibri.content.tables import Placement
from colibri.core.entries import Entry
from colibri.store.connection import Connection

logger = logging.getLogger("colibri.content")


class PackedContent:
    """Compressed and archived content. `find_content` caches, so it is valid for one snapshot."""

    def __init__(self, conn: Connection) -> None:
        self.archives = Archives(conn.store.archive_dir)
        self.accessed_files: dict[str, tuple[int, list[Placement]]] = {}
        """For each archive that `find_content` reached: the first `seq` and its window's blocks."""
        self._conn = conn
        self._window = range(0)
        self._placements: list[Placement] = []
        self._open_blocks: list[tuple[Placement, dict[int, BlockLine | None]]] = []
        self._open_file: tuple[str, dict[int, BlockLine]] = ("", {})

    def find_content(self, entry: Entry) -> tuple[Placement, bytes | None] | None:
        """Return the block that lists `entry`, and its content if readable; None if no block does.

        A block stays cached while the requested `seq` values are within its range.
        """
        seq = entry.seq
        for placement, lines in self._open_blocks:
            if seq in lines:
                line = lines[seq]
                id = getattr(entry, "id", None) if placement.file else None
                return placement, line.content.encode() if line and line.id == id else None
        if seq not in self._window:
            self._window = get_window(seq)
            self._placements = tables.read_placements(self._conn, seq)
        for placement in self._placements:
            if placement.id <= seq <= placement.last_seq and seq in (seqs := placement.seqs):
                if placement.file is not None:
                    self.accessed_files.setdefault(placement.file, (seq, self._placements))
                self._open_blocks = [
                    *((p, lines) for p, lines in self._open_blocks if p.id <= seq <= p.last_seq),
                    (placement, self._load_lines(placement, seqs)),
                ]
                return self.find_content(entry)
        return None

    def _load_lines(self, placement: Placement, seqs: list[int]) -> dict[int, BlockLine | None]:
        try:
            if lines := self.read_block(placement):
                return dict(zip(seqs, lines, strict=True))
            if name := placement.file:
                # A recompressed file has other block offsets, but may still hold the lines.
                if self._open_file[0] != name:
                    lines = self.archives.read_lines(name) or []
                    self._open_file = name, {line.seq: line for line in lines}
                return {seq: self._open_file[1].get(seq) for seq in seqs}
        except OSError as error:
            logger.debug("Cannot read the archive %s: %r", placement.file, error)
        return dict.fromkeys(seqs)

    def read_block(self, placement: Placement) -> list[BlockLine] | None:
        """Return a block's lines, or None if it is corrupt. Raise OSError if unreadable."""
        if placement.file is None:
            data = tables.read_block_body(self._conn, placement) or b""
        else:
            data = self.archives.read_block(placement.file, placement)
        return unpack_block(data, placement.seqs)

    def read_intact_lines(self, placements: list[Placement]) -> list[BlockLine] | None:
        """Return the lines of database blocks, or of all the blocks of one archive.

        Return None if any byte was modified. Raise OSError if the archive is unreadable.
        """
        if (name := placements[0].file) and not self.archives.is_unchanged(name, placements):
            return None
        parts = [self.read_block(placement) for placement in placements]
        return [line for part in parts for line in part or ()] if all(parts) else None

    def replace_blocks(self, placements: Sequence[Placement], blocks: Sequence[Block]) -> None:
        """Replace `placements` with `blocks` in one transaction. Archived blocks get a new file."""
        name = self.archives.write_archive(blocks) if placements[0].file and blocks else None
        with self._conn.transaction():
            tables.delete_blocks(self._conn, placements)
            tables.insert_blocks(self._conn, blocks, name)
