"""Owner-only durable files and inter-process file locks."""

import errno
import io
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from colibri.core.errors import Busy, StorageError
from colibri.core.logs import get_logger

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl


FilePath = str | os.PathLike[str]

_REPLACE_TIMEOUT_SECONDS = 5.0
_MAX_PATH_BYTES = 8192
_UNSUPPORTED_ERRNOS = errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.EINVAL


def resolve_path(path: FilePath) -> Path:
    """Return the real path of `path`, expanding `~`: hosts pass settings without a shell."""
    return Path(os.path.realpath(os.path.expanduser(path)))


@contextmanager
def translate_file_errors(operation: str) -> Iterator[None]:
    """Convert an OSError to StorageError("Cannot <operation>: <reason>.")."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"Cannot {operation}: {error.strerror or error}.") from error


@contextmanager
def log_suppressed(operation: str, *error_types: type[Exception]) -> Iterator[None]:
    """Suppress `error_types`, logging "Cannot <operation>" at debug level."""
    try:
        yield
    except error_types as error:
        get_logger("store").debug("Cannot %s: %s", operation, error)


def make_private_directory(path: Path) -> None:
    if not path.is_dir():
        make_private_directory(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
        sync_path(path.parent)


def open_private_file(path: str, flags: int) -> int:
    """Open `path` with mode 0600. Usable as the `opener` argument of `open`."""
    return os.open(path, flags, 0o600)


def write_atomically(path: Path, chunks: Iterable[bytes]) -> None:
    with open_atomic_writer(path) as file:
        file.writelines(chunks)


@contextmanager
def open_atomic_writer(path: Path) -> Iterator[io.BufferedWriter]:
    """Yield a temporary file, then sync it, rename it to `path` and sync the directory.

    A crash leaves either the old file or the new one.
    """
    temporary_path = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        with open(temporary_path, "xb", opener=open_private_file) as file:
            yield file
            file.flush()
            _sync_descriptor(file.fileno())
        _replace_file(temporary_path, path)
    except BaseException:
        temporary_path.unlink(missing_ok=True)
        raise
    sync_path(path.parent)


def _replace_file(source: Path, target: Path) -> None:
    """Rename `source` over `target`. Windows fails while a reader has `target` open, so retry."""
    deadline = time.monotonic() + _REPLACE_TIMEOUT_SECONDS
    while True:
        try:
            os.replace(source, target)
            return
        except PermissionError:
            if sys.platform != "win32" or time.monotonic() >= deadline:
                raise
        time.sleep(0.005)


def sync_path(path: Path) -> None:
    """Sync a file or directory. Never pass a database: closing it drops SQLite's locks."""
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        _sync_descriptor(descriptor)
    finally:
        os.close(descriptor)


def _sync_descriptor(descriptor: int) -> None:
    if sys.platform == "darwin":
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:  # network file systems support only fsync
            if error.errno not in _UNSUPPORTED_ERRNOS:
                raise
    os.fsync(descriptor)


@contextmanager
def lock_file(path: Path, lock_timeout: float, holder: str) -> Iterator[None]:
    """Lock `path` against other processes and threads; raise Busy after `lock_timeout`.

    The operating system releases the lock if its process exits.
    """
    with translate_file_errors(f"open {path}"):
        descriptor = open_private_file(str(path), os.O_RDWR | os.O_CREAT)
    try:
        deadline = time.monotonic() + lock_timeout
        with translate_file_errors(f"lock {path}"):
            while not _try_acquire_lock(descriptor):
                if time.monotonic() >= deadline:
                    raise Busy(f"{path} is locked by {holder}; retry when it has finished.")
                time.sleep(0.002)
        yield
    finally:
        if sys.platform != "win32":  # a forked child shares the lock, so closing would keep it
            with log_suppressed(f"unlock {path}", OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _try_acquire_lock(descriptor: int) -> bool:
    try:
        if sys.platform == "win32":
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def find_working_tree(directory: str) -> str | None:
    """Return the real path of the Git working tree that contains `directory`, if any.

    The home directory is never treated as one.
    """
    path, home = os.path.realpath(directory), os.path.realpath(os.path.expanduser("~"))
    while path not in (home, os.path.dirname(path)):
        if os.path.exists(os.path.join(path, ".git")):
            return path
        path = os.path.dirname(path)
    return None


def read_path_file(directory: str, name: str, prefix: str = "") -> str | None:
    """Return the real path stored in Git's file `name` in `directory`, or None if absent."""
    if not os.path.isfile(path := os.path.join(directory, name)):
        return None
    with log_suppressed(f"read {path}", OSError, ValueError), open(path, "rb") as file:
        target = os.fsdecode(file.readline(_MAX_PATH_BYTES)).rstrip("\r\n").removeprefix(prefix)
        return os.path.realpath(os.path.join(directory, target))
    return None


def locate_git_directory(working_tree: str) -> str:
    return read_path_file(working_tree, ".git", "gitdir: ") or os.path.join(working_tree, ".git")


def find_main_repository(working_tree: str) -> str:
    """Return the main working tree or the bare repository of a linked worktree; else its input."""
    if not (common_directory := read_path_file(locate_git_directory(working_tree), "commondir")):
        return working_tree
    parent, name = os.path.split(common_directory)
    return parent if name in (".git", ".bare") else common_directory


def find_project_root(directory: str) -> str:
    """Return the real path of the main Git repository of `directory`, else of `directory`."""
    working_tree = find_working_tree(directory)
    return find_main_repository(working_tree) if working_tree else os.path.realpath(directory)
