"""Encrypted backups: a verified backup directory as one tar archive in the age format."""

import os
import shutil
import tarfile
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

import msgspec

from colibri.bundles.backup import (
    Backup,
    check_absent,
    copy_store,
    locate_copy,
    locate_destination,
    stage_backup,
    verify_copy,
)
from colibri.bundles.encryption import Recipient, open_decrypting_reader, open_encrypting_writer
from colibri.checkpoints.trust import Trust
from colibri.core.errors import InvalidParams
from colibri.core.findings import Progress, Report
from colibri.projections.reader import LogReader
from colibri.store.files import (
    FilePath,
    lock_file,
    make_private_directory,
    open_atomic_writer,
    resolve_path,
    translate_file_errors,
    write_atomically,
)
from colibri.store.location import Store
from colibri.store.user_files import is_encrypted, resolve_input_file


class Restored(msgspec.Struct, frozen=True, kw_only=True):
    path: str | None
    """The path of the restored database, or None if the backup was only checked."""
    verification: Report


def create_encrypted_backup(
    reader: LogReader, output_directory: FilePath, with_key: bool, recipients: Sequence[Recipient]
) -> Iterator[Progress | Backup]:
    """Write NAME.tar.age. No plaintext is ever written to `output_directory`."""
    db = Path(locate_destination(reader.store, output_directory).address)
    check_absent(output_file := Path(f"{db}.tar.age"))
    with _open_work_directory(reader.store) as work_directory:
        backup = yield from copy_store(reader, locate_copy(work_directory / db.name), with_key)
        with translate_file_errors(f"write {output_file}"):
            make_private_directory(db.parent)
            with open_atomic_writer(output_file) as file:
                with (
                    open_encrypting_writer(file, recipients) as stream,
                    tarfile.open(fileobj=stream, mode="w|") as archive,
                ):
                    for path in sorted(work_directory.rglob("*")):  # the database sorts first
                        archive.add(path, path.relative_to(work_directory), recursive=False)
                        yield Progress(done=backup.event_count, total=backup.event_count)
                check_absent(output_file)
    yield msgspec.structs.replace(backup, path=str(output_file))


def restore_encrypted_backup(
    path: FilePath, output_directory: FilePath | None, identity: FilePath, trust: Trust
) -> Generator[Progress | Restored, None, None]:
    """Decrypt and verify the backup at `path`, and keep it if `output_directory` is given."""
    if not is_encrypted(file := resolve_input_file(path)):
        raise InvalidParams(f"{file} is not encrypted; pass the .tar.age file of a backup.")
    if output_directory is not None and not os.fspath(output_directory):
        raise InvalidParams("The output directory is an empty string; pass a path.")
    with ExitStack() as stack:
        directory = output_directory or stack.enter_context(TemporaryDirectory(prefix="colibri-"))
        with (
            translate_file_errors(f"restore {file} into {directory}"),
            _open_archive(file, identity) as archive,
        ):
            members = _iterate_files(archive, file)
            name, content = next(members, (Path(), None))
            if content is None or len(name.parts) != 1:
                raise _make_format_error(file)
            destination = locate_copy(resolve_path(directory) / name)
            staging = stack.enter_context(stage_backup(destination))
            _write_member(content, Path(staging.address))
            targets = {f"{name}.anchor": staging.anchor_dir, f"{name}.archive": staging.archive_dir}
            for member_path, content in members:
                if (root := member_path.parts[0]) not in targets:
                    raise _make_format_error(file)
                _write_member(content, targets[root] / member_path.relative_to(root))
                yield Progress(done=0, total=1)
        report = yield from verify_copy(staging, "The backup failed verification.", trust)
    yield Restored(path=destination.address if output_directory else None, verification=report)


@contextmanager
def _open_archive(file: Path, identity: FilePath) -> Iterator[tarfile.TarFile]:
    try:
        with (
            open_decrypting_reader(file, identity) as stream,
            tarfile.open(fileobj=stream, mode="r|") as archive,
        ):
            yield archive
    except tarfile.TarError:
        raise _make_format_error(file) from None


def _iterate_files(archive: tarfile.TarFile, file: Path) -> Iterator[tuple[Path, IO[bytes]]]:
    """Yield the relative path and the content of each file. Reject links and escaping paths."""
    for member in (member for member in archive if not member.isdir()):
        path = Path(member.name)
        content = archive.extractfile(member) if member.isfile() else None
        if content is None or not path.parts or path.anchor or ".." in path.parts:
            raise _make_format_error(file)
        yield path, content


def _write_member(content: IO[bytes], path: Path) -> None:
    make_private_directory(path.parent)
    write_atomically(path, iter(partial(content.read, 1 << 20), b""))


def _make_format_error(file: Path) -> InvalidParams:
    return InvalidParams(
        f"{file} is not a Colibri backup. For an encrypted bundle, use `colibri import`."
    )


@contextmanager
def _open_work_directory(store: Store) -> Iterator[Path]:
    """Yield an empty directory for the plaintext copy: beside `store`, unless that is read-only."""
    if store.read_only:
        with TemporaryDirectory(prefix="colibri-backup-") as name:
            yield Path(name)
        return
    make_private_directory((directory := store.spool_dir.with_suffix(".staging")).parent)
    with lock_file(Path(f"{directory}.lock"), 0, "another encrypted backup"):
        try:
            if directory.exists():  # an interrupted backup
                shutil.rmtree(directory)
            make_private_directory(directory)
            yield directory
        finally:
            shutil.rmtree(directory)
