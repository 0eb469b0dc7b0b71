"""Checks on a store's address and files that need no open Log."""

import logging
import os
from contextlib import closing
from pathlib import Path

from colibri.api.forwarding import require_store
from colibri.core.errors import ColibriError
from colibri.ingest.importers.files import check_importable
from colibri.projections.reader import open_reader
from colibri.store.files import find_project_root as find_project_root
from colibri.store.files import translate_file_errors, write_atomically
from colibri.store.filesystems import find_shared_filesystem
from colibri.store.location import find_server_url, locate_store
from colibri.store.schema import has_mac_column
from colibri.store.spool import describe_backlog
from colibri.store.user_files import resolve_output_file

logger = logging.getLogger("colibri.api")


def is_store_writable(db: str | None) -> bool:
    """Return whether the database, its directory and the anchor are each writable or missing."""
    store = locate_store(db)
    if not store.postgres and find_shared_filesystem(Path(store.address)):
        return False
    paths = (store.address, os.path.dirname(store.address), store.anchor_dir)
    return all(os.access(path, os.W_OK) or not os.path.exists(path) for path in paths)


def needs_migration(db: str | None) -> bool:
    """Return whether a writable open may migrate the store, after which 0.1.0 cannot use it."""
    if find_server_url(db):
        return False
    try:
        with closing(open_reader(locate_store(db, read_only=True))) as reader:
            return not has_mac_column(reader.conn)
    except ColibriError as error:  # the caller's own open reports it
        logger.debug("Cannot read the store's schema version: %s", error)
        return True


def describe_spool_backlog(db: str | None) -> str | None:
    """Return a warning if captured events for `db` are still in the spool."""
    return None if find_server_url(db) else describe_backlog(locate_store(db))


def save_checkpoint_file(db: str | None, path: str, data: bytes) -> None:
    """Write `data` to `path` atomically, unless that would overwrite part of a store."""
    with translate_file_errors(f"write {path}"):
        store = locate_store(None if find_server_url(db) else db)
        write_atomically(resolve_output_file(path, store), [data])


def check_import_file(db: str | None, path: str) -> None:
    """Raise if `path` cannot be imported, so that a failed import creates no store at `db`."""
    require_store(db, "Importing records")
    check_importable(path, locate_store(db))
