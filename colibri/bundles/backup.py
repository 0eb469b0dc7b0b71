"""Backup of a live store: copy it, sign and verify the copy, then rename it to its destination."""

import os
import shutil
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import msgspec

from colibri.bundles.report import NotVerified
from colibri.checkpoints.lifecycle import sign_copy
from colibri.checkpoints.signer import sign_log
from colibri.checkpoints.trust import Trust
from colibri.content.store import ContentStore
from colibri.core.chain import VerificationResult
from colibri.core.errors import Conflict, InvalidParams
from colibri.core.findings import Finding, Notice, Progress, Report
from colibri.projections.definitions import PROJECTION_TABLES
from colibri.projections.reader import LogReader, open_reader
from colibri.store.files import (
    FilePath,
    lock_file,
    make_private_directory,
    resolve_path,
    sync_path,
    translate_file_errors,
    write_atomically,
)
from colibri.store.location import Store, locate_store
from colibri.store.sqlite.connection import copy_database
from colibri.store.user_files import check_outside_store
from colibri.verify.verifier import Verifier

_FAILURE_MESSAGE = "The copy failed verification, so no backup was made."


class Backup(VerificationResult, msgspec.Struct, frozen=True, kw_only=True):
    path: str
    """The copied database, beside its anchor and archive directories, or the encrypted archive."""
    valid: bool
    event_count: int
    record_count: int
    archive_count: int
    with_key: bool
    checkpoint: str
    verifier_key: str
    notices: list[Notice]


def create_backup(
    reader: LogReader, output_directory: FilePath, with_key: bool
) -> Iterator[Progress | Backup]:
    destination = locate_destination(reader.store, output_directory)
    yield (yield from copy_store(reader, destination, with_key))


def locate_destination(store: Store, output_directory: FilePath) -> Store:
    if not os.fspath(output_directory):
        raise InvalidParams("The backup directory is an empty string; pass a path.")
    check_outside_store(resolve_path(output_directory), store)
    name = f"{store.postgres.schema}.db" if store.postgres else Path(store.address).name
    return locate_copy(resolve_path(output_directory) / name)


def copy_store(
    reader: LogReader, destination: Store, with_key: bool
) -> Generator[Progress, None, Backup]:
    with stage_backup(destination) as staging:
        yield Progress(done=0, total=reader.size)
        earlier_checkpoint = sign_log(reader)
        with ExitStack() as stack:
            if not reader.store.read_only:  # otherwise a replaced archive fails verification
                stack.enter_context(ContentStore(reader.conn).lock_content())
            for _ in _copy_database(reader.store, staging):
                yield Progress(done=0, total=reader.size)
            copy = stack.enter_context(closing(open_reader(staging)))
            archive_names = ContentStore(copy.conn).list_archive_names()
            for name in archive_names:
                _copy_archive(reader.store.archive_dir / Path(name).name, staging.archive_dir)
                yield Progress(done=0, total=reader.size)
            signed = sign_copy(reader, copy, earlier_checkpoint, with_key)
            if isinstance(signed, Finding):
                raise NotVerified(_FAILURE_MESSAGE, [signed], 1)
        report = yield from verify_copy(staging, _FAILURE_MESSAGE)
    return Backup(
        path=destination.address,
        valid=True,
        event_count=report.event_count,
        record_count=report.record_count,
        archive_count=len(archive_names),
        with_key=with_key,
        checkpoint=signed.note,
        verifier_key=str(signed.key),
        notices=report.notices,
    )


def verify_copy(
    store: Store, failure_message: str, trust: Trust | None = None
) -> Generator[Progress, None, Report]:
    """Verify `store`; raise NotVerified with `failure_message` if it is invalid."""
    with closing(open_reader(store)) as copy:
        for update in Verifier(copy, trust=trust).run():
            if isinstance(update, Report):
                report = update
            else:
                yield update
    if not report.valid:
        raise NotVerified(failure_message, report.findings, report.finding_count)
    return report


def _copy_database(store: Store, staging: Store) -> Iterator[None]:
    """Copy the database of `store`, on either backend, to the SQLite file of `staging`."""
    if store.postgres:
        from colibri.store.postgres.backup import copy_to_sqlite

        yield from copy_to_sqlite(
            store, msgspec.structs.replace(staging, read_only=False), PROJECTION_TABLES
        )
    else:
        copy_database(store, Path(staging.address))


def locate_copy(path: Path) -> Store:
    return locate_store(path, anchor_dir=f"{path}.anchor", read_only=True)


def _copy_archive(source: Path, directory: Path) -> None:
    with translate_file_errors(f"copy the archive {source}"), open(source, "rb") as file:
        make_private_directory(directory)
        write_atomically(directory / source.name, iter(lambda: file.read(1 << 20), b""))


@contextmanager
def stage_backup(destination: Store) -> Iterator[Store]:
    """Yield a staging store, and rename it to `destination` on success, the database last."""
    db = Path(destination.address)
    staging_directory = db.with_name(f".{db.name}.unfinished")
    staging = locate_copy(staging_directory / "partial")
    moves = (
        (staging.archive_dir, destination.archive_dir),
        (staging.anchor_dir, destination.anchor_dir),
    )
    with translate_file_errors(f"write to {db.parent}"):
        check_absent(db)
        make_private_directory(db.parent)
        with _lock_destination(db):
            try:
                check_absent(db, Path(f"{db}-wal"), Path(f"{db}-journal"))
                _remove_staging(staging_directory, moves)
                check_absent(destination.archive_dir, destination.anchor_dir)
                make_private_directory(staging_directory)
                yield staging
                (staging_directory / "moving").touch()
                sync_path(staging_directory)
                for source, target in moves:
                    if source.exists():
                        source.rename(target)
                sync_path(db.parent)
                Path(staging.address).rename(db)
                sync_path(db.parent)
            finally:
                _remove_staging(staging_directory, () if db.exists() else moves)


@contextmanager
def _lock_destination(db: Path) -> Iterator[None]:
    lock = db.with_name(f".{db.name}.lock")
    with ExitStack() as cleanup, lock_file(lock, 0, "another backup"):
        cleanup.callback(lock.unlink, missing_ok=True)
        yield


def _remove_staging(staging_directory: Path, moves: tuple[tuple[Path, Path], ...]) -> None:
    """Remove `staging_directory`, and any directory that an interrupted backup moved out of it."""
    if (staging_directory / "moving").exists() and (staging_directory / "partial").exists():
        for source, target in moves:
            if target.exists() and not source.exists():
                shutil.rmtree(target)
    if staging_directory.exists():
        shutil.rmtree(staging_directory)


def check_absent(*paths: Path) -> None:
    for path in paths:
        if os.path.lexists(path):
            raise Conflict(
                f"{path} exists, and a backup never overwrites files; choose another directory."
            )
