"""The spool: a durable queue of captured events not yet recorded, one file per event.

The spool directory is next to the store. If it is not writable, writers fall back to the user state
directory, then to the temporary directory. Readers scan all three. Their names derive from the
store's path, so the anchor directory lists its earlier paths, whose spools the store inherits.
"""

import os
import stat
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from colibri.core.errors import StorageError
from colibri.core.logs import get_logger
from colibri.store.files import (
    log_suppressed,
    make_private_directory,
    sync_path,
    translate_file_errors,
    write_atomically,
)
from colibri.store.location import Store

logger = get_logger("store")

LOCAL = "local"
"""The destination of events for the store itself. For a server, a hash of its URL and token."""
REJECTED = "refused"
"""The destination of a file that could not be parsed or recorded. It is not retried."""
FILE_COPY_SUFFIX = ".copy"
OBSERVATION_STATE_NAME = "state"
_LOCATIONS_FILE = "locations"
_MAX_LOCATIONS = 8


class SpoolFile(NamedTuple):
    """A file named `<time>.<idempotency hash>.<destination>`. Names sort chronologically."""

    name: str
    directory: Path

    @property
    def path(self) -> Path:
        return self.directory / self.name

    @property
    def key(self) -> str:
        return self.name.partition(".")[2].partition(".")[0]

    @property
    def destination(self) -> str:
        return self.name.rpartition(".")[2]

    def read(self) -> bytes | None:
        """Return the file's bytes, or None if another process has already drained it."""
        with translate_file_errors(f"read {self.path}"), suppress(FileNotFoundError):
            return self.path.read_bytes()
        return None

    def remove(self) -> None:
        with translate_file_errors(f"remove {self.path}"):
            self.path.unlink(missing_ok=True)

    def quarantine_file(self) -> None:
        with translate_file_errors(f"rename {self.path}"), suppress(FileNotFoundError):
            self.path.replace(self.path.with_suffix(f".{REJECTED}"))


def get_observation_directory(store: Store) -> Path:
    """Return the directory that has each live session's last observation of its working trees."""
    return store.spool_dir / ".observations"


def remove_file_copies(store: Store) -> None:
    """Remove the sessions' copies of uncommitted files. Their next changes then have no diff."""
    for path in get_observation_directory(store).glob(f"*/*{FILE_COPY_SUFFIX}"):
        with translate_file_errors(f"remove {path}"):
            path.unlink(missing_ok=True)


def save_location(store: Store) -> bool:
    """Add the path of an SQLite store to its anchor directory. Return whether it is listed."""
    with log_suppressed(f"save the location of {store}", OSError):
        if store.address not in (paths := _read_locations(store)):
            data = b"\0".join(map(os.fsencode, [*paths, store.address][-_MAX_LOCATIONS:]))
            write_atomically(store.anchor_dir / _LOCATIONS_FILE, [data])
        return True
    return False


def _read_locations(store: Store) -> list[str]:
    try:
        data = (store.anchor_dir / _LOCATIONS_FILE).read_bytes()
    except FileNotFoundError:
        return []
    return [path for path in os.fsdecode(data).split("\0") if os.path.isabs(path)]


def list_directories(store: Store) -> list[Path]:
    """Return the spool directories of `store`, and of each path from which it was moved."""
    directories = _list_candidates(store.spool_dir)
    with log_suppressed(f"read the earlier locations of {store}", OSError):
        for path in _read_locations(store):
            if path != store.address and not os.path.lexists(path):  # else `store` is a copy
                directories += _list_candidates(Path(f"{path}.spool"))
    return directories


def _list_candidates(spool_dir: Path) -> list[Path]:
    name = f"colibri-spool-{sha256(os.fsencode(spool_dir)).hexdigest()[:16]}"
    get_variable = os.environ.get
    if sys.platform == "win32":
        state, temporary = get_variable("LOCALAPPDATA"), get_variable("TEMP")
    else:
        state = get_variable("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        temporary = get_variable("TMPDIR") or "/tmp"
    fallbacks = [Path(root, name) for root in (state, temporary) if root and os.path.isabs(root)]
    return [spool_dir, *fallbacks]


def _is_trusted_directory(store: Store, directory: Path) -> bool:
    """Return whether `directory` is the store's spool or is private to the current user.

    Another user could create a fallback directory to read or inject events.
    """
    if directory == store.spool_dir or sys.platform == "win32":
        return True
    info = directory.lstat()
    return stat.S_ISDIR(info.st_mode) and info.st_uid == os.getuid() and not info.st_mode & 0o77


def write_event(store: Store, key: str, destination: str, data: bytes) -> SpoolFile:
    """Write `data` durably to the first usable spool directory, or raise StorageError."""
    name, failures = f"{time.time_ns():020d}.{key}.{destination}", []
    for directory in _list_candidates(store.spool_dir):
        try:
            make_private_directory(directory)
            if _is_trusted_directory(store, directory):
                write_atomically(directory / name, [data])
                return SpoolFile(name, directory)
            failures.append(f"{directory}: not an owner-only directory")
        except OSError as error:
            failures.append(f"{directory}: {error.strerror or error}")
    raise StorageError(f"Cannot write to any spool directory ({'; '.join(failures)}).")


def list_files(store: Store, destination: str | None = None) -> list[SpoolFile]:
    """Return the spool files, oldest first, optionally only those for `destination`."""
    files: list[SpoolFile] = []
    for directory in list_directories(store):
        try:
            if _is_trusted_directory(store, directory):
                files += (
                    SpoolFile(name, directory) for name in os.listdir(directory) if name[0] != "."
                )
        except FileNotFoundError:
            continue
        except OSError as error:
            logger.debug("Cannot list spool directory %s: %s", directory, error)
    return sorted(file for file in files if destination in (None, file.destination))


def describe_backlog(store: Store) -> str | None:
    """Return a message that describes the spooled events, or None if there are none."""
    if not (files := list_files(store)):
        return None
    import shlex  # deferred to keep hook startup fast

    directories = " and ".join(sorted({str(file.directory) for file in files}))
    count = "1 captured event waits" if len(files) == 1 else f"{len(files):,} captured events wait"
    doctor = shlex.join(["colibri", "doctor", "--db", store.address])
    return f"{count} in the spool at {directories}, not yet recorded; run `{doctor}`."


def remove_recorded_files(store: Store, is_recorded: Callable[[str], bool]) -> None:
    """Delete files left by a crash whose idempotency hash satisfies `is_recorded`."""
    duplicates = [file for file in list_files(store) if is_recorded(file.key)]
    for file in duplicates:
        file.remove()
    for directory in {file.directory for file in duplicates}:
        with translate_file_errors(f"sync {directory}"):
            sync_path(directory)
