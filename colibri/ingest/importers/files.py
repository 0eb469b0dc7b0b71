"""Import JSON Lines files and databases of the TypeScript Colibri, detected by content."""

from collections.abc import Iterator
from pathlib import Path

from colibri.bundles.check import is_bundle
from colibri.bundles.report import Imported
from colibri.core.errors import InvalidParams
from colibri.core.findings import Progress
from colibri.ingest.importers.jsonl import JsonlScan, import_thoughts
from colibri.ingest.importers.typescript import (
    SQLITE_MAGIC,
    import_typescript,
    open_source,
    read_rows,
)
from colibri.projections.reader import LogReader
from colibri.store.connection import LOCK_TIMEOUT_SECONDS
from colibri.store.files import FilePath, translate_file_errors
from colibri.store.location import Store
from colibri.store.user_files import check_outside_store, is_encrypted, resolve_input_file


def _inspect_file(path: FilePath, store: Store) -> tuple[Path, bool]:
    """Return the resolved `path` and whether it is a SQLite database. Reject a bundle."""
    check_outside_store(file := resolve_input_file(path), store)
    with translate_file_errors(f"read {file}"), open(file, "rb") as stream:
        is_database = stream.read(len(SQLITE_MAGIC)) == SQLITE_MAGIC
    if is_encrypted(file):
        raise InvalidParams(
            f"{file} is encrypted. For a bundle, pass --key and --identity; for a backup, run "
            "`colibri restore`."
        )
    if not is_database and is_bundle(file):
        raise InvalidParams(
            f"{file} is a bundle, which is verified against its log's verifier key and imported "
            "as a new store; pass --key (in Python, call colibri.import_bundle)."
        )
    return file, is_database


def check_importable(path: FilePath, store: Store) -> None:
    """Validate the first records in `path`, so that no store is created for an invalid file."""
    file, is_database = _inspect_file(path, store)
    if is_database:
        with open_source(file, LOCK_TIMEOUT_SECONDS) as source:
            next(read_rows(source, file), None)
    elif next(JsonlScan(file).read_batches(), None) is None:
        raise InvalidParams(f"{file} has no records.")


def import_records(
    reader: LogReader, path: FilePath, *, mask: bool
) -> Iterator[Progress | Imported]:
    """Import `path` into the log of `reader`, yielding progress and then the result.

    `mask` applies to JSON Lines only: the thoughts of a database must keep their hashes.
    """
    file, is_database = _inspect_file(path, reader.store)
    return import_typescript(reader, file) if is_database else import_thoughts(reader, file, mask)
