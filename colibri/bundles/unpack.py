"""Unpacking a verified bundle of any scope into a private store, so that queries can read it."""

from collections.abc import Generator
from contextlib import closing
from pathlib import Path

from colibri.bundles.check import BundleCheck, is_bundle
from colibri.bundles.proofs import TrustRoot
from colibri.bundles.report import BundleReport
from colibri.bundles.restore import load_events, verify_before_loading
from colibri.checkpoints.lifecycle import import_checkpoint
from colibri.core.errors import InvalidParams
from colibri.core.findings import Progress
from colibri.projections.reader import LogReader
from colibri.retention.purge import mark_purged_on_restore
from colibri.store import schema
from colibri.store.backends import connect
from colibri.store.files import FilePath
from colibri.store.location import Store
from colibri.store.user_files import resolve_input_file


def unpack_bundle(
    path: FilePath, directory: Path, trust_root: TrustRoot
) -> Generator[Progress | BundleReport, None, None]:
    """Verify the bundle at `path`. If it is valid, create `locate_unpacked_store(directory)`.

    Events keep their `seq`, and the bundle's checkpoint becomes the anchor, so verified reads
    check each record against the auditor's key.
    """
    if not is_bundle(file := resolve_input_file(path)):
        raise InvalidParams(
            f"{file} is not a bundle. Pass a store as --db, and check a saved proof with "
            "`colibri verify-bundle`."
        )
    check = BundleCheck(file, trust_root)
    report = yield from verify_before_loading(check)
    if report.valid:
        with closing(connect(locate_unpacked_store(directory), write=True, create=True)) as conn:
            with conn.transaction():
                schema.apply_migrations(conn)
                yield from load_events(conn, file, check.digest.digest(), report, None)
                mark_purged_on_restore(LogReader(conn))
            import_checkpoint(LogReader(conn), report.checkpoint, report.size)
    yield report


def locate_unpacked_store(directory: Path) -> Store:
    """Return a store that is wholly in `directory`, whatever the environment configures."""
    return Store(
        address=str(directory / "bundle.db"),
        anchor_dir=directory / "anchor",
        archive_dir=directory / "archive",
        spool_dir=directory / "spool",
        is_private=True,
    )
