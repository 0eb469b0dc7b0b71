"""Archive files: immutable, and named after their first `seq` and their own hash."""

import gzip
import hashlib
import logging
import re
import zlib
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

from colibri.content.blocks import MAX_BLOCK_TEXT_BYTES, Block, BlockLine, parse_lines
from colibri.content.tables import Placement
from colibri.core.errors import StorageError
from colibri.store.files import (
    make_private_directory,
    sync_path,
    translate_file_errors,
    write_atomically,
)

logger = logging.getLogger("colibri.content")

MAX_ARCHIVE_BYTES = 8 << 20
"""A file is closed to further records once its content reaches this size."""
_ARCHIVE_NAME = re.compile(r"([0-9]{12,19})-([0-9a-f]{32})\.jsonl\.gz")
_COPY_NAME = re.compile(r"\.?([0-9]{12,19})-[0-9a-f]{32}\.jsonl")
_TEMPORARY_NAME = re.compile(rf"\.{_ARCHIVE_NAME.pattern}\.[0-9a-f]+\.tmp")
_MAX_FILE_TEXT_BYTES = 7 * MAX_ARCHIVE_BYTES + MAX_BLOCK_TEXT_BYTES


class Archives:
    """A store's archive directory. Reading a missing or unreadable file raises OSError."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def _resolve_path(self, name: str) -> Path:
        # The name comes from the database, so reject other directories and named pipes.
        if not (is_archive(name) and (path := self.directory / name).is_file()):
            raise FileNotFoundError(name)
        return path

    def is_readable(self, name: str) -> bool:
        try:
            with self._resolve_path(name).open("rb"):
                return True
        except OSError as error:
            logger.debug("Cannot open the archive %s: %r", name, error)
            return False

    def write_archive(self, blocks: Sequence[Block]) -> str:
        """Write `blocks` to a new file, sync it, read it back, and return its name."""
        data = b"".join(block.data for block in blocks)
        name = f"{blocks[0].seqs[0]:012d}-{hashlib.sha256(data).hexdigest()[:32]}.jsonl.gz"
        path = self.directory / name
        with translate_file_errors(f"write the archive {path}"):
            make_private_directory(self.directory)
            write_atomically(path, [data])
            if path.read_bytes() != data:
                raise StorageError(f"Read-back mismatch after writing {path}; check the disk.")
        return name

    def read_block(self, name: str, placement: Placement) -> bytes:
        path = self._resolve_path(name)
        with path.open("rb") as file:
            file.seek(min(placement.start, _MAX_FILE_TEXT_BYTES))
            return file.read(min(placement.length, MAX_BLOCK_TEXT_BYTES))

    def read_lines(self, name: str) -> list[BlockLine] | None:
        """Return the lines as gunzip would read them, or None if the archive is invalid."""
        try:
            with gzip.open(self._resolve_path(name)) as file:
                text = bytearray()
                while len(text) <= _MAX_FILE_TEXT_BYTES and (chunk := file.read(1 << 20)):
                    text += chunk
        except (gzip.BadGzipFile, EOFError, zlib.error):
            return None
        return parse_lines(bytes(text)) if len(text) <= _MAX_FILE_TEXT_BYTES else None

    def is_unchanged(self, name: str, placements: Sequence[Placement]) -> bool:
        """Return whether the file matches the hash in `name` and consists only of its blocks."""
        path, blocks = self._resolve_path(name), [p for p in placements if p.file == name]
        offsets = [*accumulate((block.length for block in blocks), initial=0)]
        if offsets != [*(block.start for block in blocks), path.stat().st_size]:
            return False
        with path.open("rb") as file:
            return f"-{hashlib.file_digest(file, 'sha256').hexdigest()[:32]}." in name

    def list_files(self) -> dict[str, int]:
        """Return the first `seq` of each archive, copy and temporary file, by file name."""
        with translate_file_errors(f"list {self.directory}"):
            names = (
                [path.name for path in self.directory.iterdir()] if self.directory.is_dir() else []
            )
        return {name: int(match[1]) for name in names if (match := _COPY_NAME.match(name))}

    def remove_archive(self, name: str) -> None:
        with translate_file_errors(f"remove {self.directory / name}"):
            (self.directory / name).unlink(missing_ok=True)
            sync_path(self.directory)


def is_archive(name: str) -> bool:
    return bool(_ARCHIVE_NAME.fullmatch(name))


def is_temporary_file(name: str) -> bool:
    """Return whether `name` is a remnant of an interrupted write. It is never the only copy."""
    return bool(_TEMPORARY_NAME.fullmatch(name))
