"""Validate and read user-supplied paths: bundles, reports and import files."""

import os
from collections.abc import Generator
from pathlib import Path

from colibri.core.errors import InvalidParams
from colibri.store.files import FilePath, resolve_path, translate_file_errors
from colibri.store.location import Store

BATCH_LINES = 2048
BATCH_BYTES = 4 << 20
MAX_LINE_CHARS = 64 << 20
_SQLITE_MAGIC_PREFIXES = b"SQLite format 3\0", b"\x37\x7f\x06"  # database and WAL
_AGE_MAGIC_PREFIXES = b"age-encryption.org/", b"-----BEGIN AGE ENCRYPTED FILE-----"
NumberedLines = list[tuple[int, bytes]]


def resolve_input_file(path: FilePath) -> Path:
    """Resolve `path`. Raise InvalidParams unless it is a regular (re-readable) file."""
    file = resolve_path(path)
    if not os.path.isfile(file):
        reason = "is not a regular file" if os.path.exists(file) else "does not exist"
        raise InvalidParams(f"{os.fspath(path)} {reason}; specify the path of a regular file.")
    return file


def is_encrypted(file: Path) -> bool:
    """Return whether `file` is in the binary or the armored age format."""
    with translate_file_errors(f"read {file}"), open(file, "rb") as stream:
        return stream.read(64).startswith(_AGE_MAGIC_PREFIXES)


def check_outside_store(file: Path, store: Store) -> None:
    """Raise InvalidParams if `file` belongs to `store`.

    Even reading the database file would drop SQLite's locks on it.
    """
    database_paths = {f"{store.address}{suffix}" for suffix in ("", "-wal", "-shm", "-journal")}
    directories = store.anchor_dir, store.archive_dir, store.spool_dir
    is_same_file = any(
        os.path.exists(file) and os.path.exists(path) and os.path.samefile(file, path)
        for path in database_paths
    )
    if is_same_file or str(file) in database_paths or any(map(file.is_relative_to, directories)):
        raise InvalidParams(f"{file} is part of the store itself; specify another path.")


def resolve_output_file(path: FilePath, store: Store) -> Path:
    """Resolve `path`. Raise InvalidParams if writing it would overwrite part of any store."""
    check_outside_store(file := resolve_path(path), store)
    if os.path.exists(file):
        if not os.path.isfile(file):
            raise InvalidParams(f"{os.fspath(path)} is not a regular file; specify an output file.")
        with translate_file_errors(f"read {file}"), open(file, "rb") as existing:
            if existing.read(16).startswith(_SQLITE_MAGIC_PREFIXES) or _is_store_directory(
                file.parent
            ):
                raise InvalidParams(f"{file} is a database or part of one; specify another path.")
    return file


def _is_store_directory(directory: Path) -> bool:
    has_sibling_database = directory.suffix in (".archive", ".spool") and os.path.isfile(
        directory.with_suffix("")
    )
    return has_sibling_database or directory.suffix == ".anchor"


def read_lines(file: Path) -> Generator[tuple[NumberedLines, int], None, None]:
    """Yield (batch, characters read so far) for the non-blank lines of `file`.

    A batch holds (line number, line) pairs without terminators, which may be LF, CRLF or CR.
    """
    with (
        translate_file_errors(f"read {file}"),
        open(file, encoding="utf-8-sig", errors="surrogateescape") as text,
    ):
        batch: NumberedLines = []
        line_number = chars_read = batch_start = 0
        while line := text.readline(MAX_LINE_CHARS + 1):
            line_number, chars_read = line_number + 1, chars_read + len(line)
            if len(line) > MAX_LINE_CHARS:
                raise InvalidParams(f"Line {line_number} of {file} is over the limit of 64 MiB.")
            if not line.isspace():
                batch.append(
                    (line_number, line.removesuffix("\n").encode(errors="surrogateescape"))
                )
            if len(batch) >= BATCH_LINES or chars_read - batch_start >= BATCH_BYTES:
                yield batch, chars_read
                batch, batch_start = [], chars_read
        if batch:
            yield batch, chars_read


def get_size_bytes(file: Path) -> int:
    with translate_file_errors(f"read {file}"):
        return file.stat().st_size
