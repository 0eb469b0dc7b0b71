"""The state of a working tree: its HEAD, and the files that differ from it."""

import os
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from colibri.core.logs import get_logger
from colibri.core.masking import mask_secrets
from colibri.core.observations import REGULAR_MODE
from colibri.core.times import format_timestamp, get_time_ms
from colibri.ingest.git.reflog import get_reflog_size
from colibri.store.files import log_suppressed, open_private_file
from colibri.store.git import ABSENT_MODE, SYMLINK_MODE, Blob, Repository, make_blob
from colibri.store.spool import FILE_COPY_SUFFIX

MAX_FILE_BYTES = 512 << 10
MAX_DIRTY_FILES = 5000
_MAX_READ_BYTES = 8 << 20
_RESERVED_SECONDS = 0.5
"""The time before the deadline that is reserved for comparing files instead of reading them."""
_TIMESTAMP_RESOLUTION_NS = 2 * 10**9
_EXECUTABLE_MODE = "100755"
_STATUS_OPTIONS = (
    *("--porcelain=v2", "-z", "--branch", "--no-ahead-behind", "--no-renames"),
    *("--untracked-files=all", "--ignored=no", "--ignore-submodules=all"),
)

logger = get_logger("ingest")


class TooManyFiles(Exception):
    pass


class FileText(msgspec.Struct, array_like=True):
    """A file's masked text, or the reason why it has none."""

    text: str = ""
    omitted: str | None = None
    is_lossy: bool = False


class DirtyFile(msgspec.Struct, array_like=True):
    base: Blob | None
    """The version in HEAD."""
    blob: Blob | None = None
    """The version in the working tree. Its id is `signature` if the file was not read."""
    signature: str = ""
    is_racy: bool = False
    """Whether the file was read so soon after a write that another may not change `signature`."""
    omitted: str | None = None


class Snapshot(msgspec.Struct, kw_only=True):
    timestamp: str
    reflog_offset: int
    head: str | None = None
    branch: str | None = None
    files: dict[str, DirtyFile] = {}
    """Keyed by the path's bytes as Latin-1, since JSON cannot encode a name that is not UTF-8."""
    omits_untracked: bool = False
    is_in_turn: bool = False


def encode_path(path: str) -> str:
    return os.fsencode(path).decode("latin-1")


def decode_path(key: str) -> str:
    return os.fsdecode(key.encode("latin-1"))


def decode_file(data: bytes) -> FileText:
    if b"\0" in data:
        return FileText(omitted="binary")
    text = data.decode(errors="replace")
    masked = mask_secrets(text)
    return FileText(masked, is_lossy=masked.encode() != data)


class FileCopies:
    """Masked copies of uncommitted files by blob id: the old side of the next diff."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def _get_path(self, id: str) -> Path:
        return self._directory / f"{id}{FILE_COPY_SUFFIX}"

    def has_copy(self, id: str) -> bool:
        return self._get_path(id).exists()

    def save_copy(self, id: str, text: FileText) -> None:
        with (
            log_suppressed("save a copy of a file", OSError),
            open(self._get_path(id), "wb", opener=open_private_file) as file,
        ):
            file.write(msgspec.json.encode(text))

    def load_copy(self, id: str) -> FileText | None:
        with suppress(FileNotFoundError, msgspec.DecodeError):  # erased, or written partially
            return msgspec.json.decode(self._get_path(id).read_bytes(), type=FileText)
        return None

    def remove_unused_copies(self, snapshots: list[Snapshot]) -> None:
        used_ids = {file.blob.id for s in snapshots for file in s.files.values() if file.blob}
        for path in self._directory.glob(f"*{FILE_COPY_SUFFIX}"):
            if path.stem not in used_ids:
                path.unlink(missing_ok=True)


def get_signature(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def read_attributes(repository: Repository, paths: list[str]) -> dict[str, dict[str, str]]:
    """Return the attributes of each of `paths` that make Git convert its content."""
    attributes: dict[str, dict[str, str]] = {path: {} for path in paths}
    names = "filter", "working-tree-encoding", "text", "eol"
    request = b"".join(os.fsencode(path) + b"\0" for path in paths)
    arguments = "check-attr", "-z", "--stdin", *names
    fields = repository.run_for_fields(*arguments, input=request) if paths else []
    for path, name, value in zip(fields[::3], fields[1::3], fields[2::3], strict=True):
        if value != "unspecified":
            attributes[path][name] = value
    return attributes


def is_filtered(attributes: dict[str, str]) -> bool:
    """Return whether Git stores converted content, for example encrypted by a filter."""
    return any(
        attributes.get(name, "unset") != "unset" for name in ("filter", "working-tree-encoding")
    )


def create_snapshot(
    repository: Repository,
    previous: Snapshot | None,
    copies: FileCopies,
    is_excluded: Callable[[str], bool],
) -> Snapshot:
    """Raise GitError, or TooManyFiles if more than MAX_DIRTY_FILES tracked files are modified."""
    timestamp, offset = format_timestamp(get_time_ms()), get_reflog_size(repository.root)
    snapshot = Snapshot(timestamp=timestamp, reflog_offset=offset)
    tracked, untracked = _read_status(repository, snapshot)
    if len(tracked) > MAX_DIRTY_FILES:
        raise TooManyFiles
    snapshot.omits_untracked = len(tracked) + len(untracked) > MAX_DIRTY_FILES
    for path in () if snapshot.omits_untracked else untracked:
        tracked[path] = tracked.get(path, (None, None))[0], None
    unread: dict[str, tuple[DirtyFile, int]] = {}
    for path, (base, mode) in tracked.items():
        if is_excluded(path):
            continue
        file = snapshot.files[encode_path(path)] = DirtyFile(base)
        if mode == ABSENT_MODE or not (status := stat_file(repository.root, path)):
            continue
        file.signature, file.omitted = get_signature(status), "size"
        file.blob = Blob(file.signature, mode or _get_mode(repository, status))
        cached = previous and previous.files.get(encode_path(path))
        if cached and cached.blob and cached.signature == file.signature:
            file.blob, file.omitted = Blob(cached.blob.id, file.blob.mode), cached.omitted
            if cached.omitted or (not cached.is_racy and copies.has_copy(cached.blob.id)):
                continue
        if status.st_size <= MAX_FILE_BYTES:
            file.is_racy = time.time_ns() - status.st_ctime_ns < _TIMESTAMP_RESOLUTION_NS
            unread[path] = file, status.st_size
    _read_files(repository, unread, copies)
    return snapshot


def stat_file(root: str, path: str) -> os.stat_result | None:
    """Return the status of a regular file or a symbolic link, or None if `path` is neither."""
    try:
        status = os.lstat(os.path.join(root, path))
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode) else None


def _get_mode(repository: Repository, status: os.stat_result) -> str:
    if stat.S_ISLNK(status.st_mode):
        return SYMLINK_MODE
    is_executable = status.st_mode & stat.S_IXUSR and repository.is_enabled("core.filemode", True)
    return _EXECUTABLE_MODE if is_executable else REGULAR_MODE


def _read_status(
    repository: Repository, snapshot: Snapshot
) -> tuple[dict[str, tuple[Blob | None, str | None]], list[str]]:
    """Set `snapshot`'s HEAD. Return each modified path's base and mode, and the untracked paths."""
    tracked: dict[str, tuple[Blob | None, str | None]] = {}
    untracked = []
    for line in repository.run_for_fields("status", *_STATUS_OPTIONS):
        kind, _, rest = line.partition(" ")
        if kind == "#":
            name, _, value = rest.partition(" ")
            if name == "branch.oid" and value != "(initial)":
                snapshot.head = value
            elif name == "branch.head" and value != "(detached)":
                snapshot.branch = value.encode(errors="replace").decode()
        elif kind == "1":
            _, _, base_mode, _, mode, base_id, _, path = rest.split(" ", 7)
            tracked[path] = make_blob(base_id, base_mode), mode
        elif kind == "u":
            _, _, _, base_mode, _, mode, _, base_id, _, path = rest.split(" ", 9)
            tracked[path] = make_blob(base_id, base_mode), mode
        elif kind == "?" and not rest.endswith("/"):  # a directory is a nested repository
            untracked.append(rest)
    return tracked, untracked


def _read_files(
    repository: Repository, unread: dict[str, tuple[DirtyFile, int]], copies: FileCopies
) -> None:
    """Set the blob id and save a copy of each file in `unread`, or set the reason for omission."""
    remaining_bytes = _MAX_READ_BYTES
    for path, attributes in read_attributes(repository, list(unread)).items():
        file, size_bytes = unread[path]
        assert file.blob
        if is_filtered(attributes):
            file.omitted = "filter"
        elif time.monotonic() > repository.deadline - _RESERVED_SECONDS:
            file.omitted = "time"
        elif size_bytes <= remaining_bytes:
            remaining_bytes -= size_bytes
            try:
                data = _read_file(os.path.join(repository.root, path))
            except OSError as error:
                logger.debug("Cannot read %r: %s", path, error)
                file.omitted = "unavailable"
                continue
            is_committed_as_is = file.base and file.base.id == repository.hash_object(data)
            if _has_eol_conversion(repository, attributes) and not is_committed_as_is:
                data = data if b"\0" in data else data.replace(b"\r\n", b"\n")
            file.blob, file.omitted = Blob(repository.hash_object(data), file.blob.mode), None
            if not copies.has_copy(file.blob.id):
                copies.save_copy(file.blob.id, decode_file(data))


def _has_eol_conversion(repository: Repository, attributes: dict[str, str]) -> bool:
    if attributes.get("text") == "unset":
        return False
    return "text" in attributes or "eol" in attributes or repository.is_enabled("core.autocrlf")


def _read_file(path: str) -> bytes:
    if os.path.islink(path):
        return os.fsencode(os.readlink(path))
    flags = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)
    with open(path, "rb", opener=lambda name, mode: os.open(name, mode | flags)) as file:
        return file.read(MAX_FILE_BYTES + 1)
