"""The anchor directory: the keys, the latest checkpoint and any incident, outside the database."""

import os
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from functools import lru_cache
from pathlib import Path

from colibri.core.authentication import CommitKey, Ranges, derive_commit_key
from colibri.core.errors import BadNote, StorageError
from colibri.core.logs import get_logger
from colibri.core.notes import MAX_NOTE_BYTES, SigningKey
from colibri.store.files import (
    lock_file,
    make_private_directory,
    translate_file_errors,
    write_atomically,
)

_LOCK_HOLDER = "a process that is signing"

logger = get_logger("store")


@lru_cache(maxsize=64)  # every read opens the anchor, and joining paths is slow
def _list_files(directory: Path) -> list[Path]:
    names = "checkpoint", "key", "commit-key", "incident", "unauthenticated"
    return [directory / name for name in names]


class Anchor:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        (
            self.checkpoint_file,
            self.key_file,
            self.commit_key_file,
            self.incident_file,
            self.ranges_file,
        ) = _list_files(directory)

    @property
    def location(self) -> str:
        """The host name and directory, which identify this signer to other machines."""
        from socket import gethostname

        return f"{gethostname()}:{os.fsencode(self.directory).decode(errors='replace')}"

    def create_directory(self) -> None:
        with translate_file_errors(f"create {self.directory}"):
            make_private_directory(self.directory)

    def is_in_use(self) -> bool:
        return os.path.exists(self.checkpoint_file) or os.path.exists(self.key_file)

    def acquire_lock(self, lock_timeout: float) -> AbstractContextManager[None]:
        """Return the lock that makes reading, verifying and replacing the checkpoint atomic."""
        return lock_file(self.directory / "signing.lock", lock_timeout, _LOCK_HOLDER)

    def disable_format_1_signers(self, lock_timeout: float) -> None:
        """Replace the lock file of 0.1.0 with a directory: it would sign unauthenticated rows."""
        path = self.directory / "lock"
        if self.is_in_use() and not path.is_dir():
            with lock_file(path, lock_timeout, _LOCK_HOLDER):
                pass  # waits for a checkpoint that is being saved
            with translate_file_errors(f"replace {path}"):
                path.unlink()
                make_private_directory(path)

    def read_checkpoint(self) -> str | None:
        return _read_text(self.checkpoint_file)

    def read_checkpoint_if_permitted(self) -> str | None:
        return _read_text_if_permitted(self.checkpoint_file)

    def write_checkpoint(self, note: str) -> None:
        _write_text(self.checkpoint_file, note)

    def read_keys(self) -> list[SigningKey]:
        """Return the well-formed keys. There are several only during a key rotation."""
        keys = []
        for line in (_read_text(self.key_file) or "").split():
            try:
                keys.append(SigningKey.parse(line))
            except BadNote:
                logger.debug("Skipped a malformed key in %s.", self.key_file)
        return keys

    def write_keys(self, keys: Iterable[SigningKey]) -> None:
        _write_text(self.key_file, "".join(f"{key.format_private_key()}\n" for key in keys))

    def read_commit_keys(self) -> list[CommitKey]:
        """Return the commit key of each signing key, then the key copied to this directory."""
        keys = []
        for path in self.key_file, self.commit_key_file:
            for line in (_read_text_if_permitted(path) or "").split():
                try:
                    keys.append(CommitKey.parse(line))
                except BadNote:
                    logger.debug("Skipped a malformed key in %s.", path)
        return keys

    def write_commit_key(self, key: SigningKey) -> None:
        """Save the commit key of `key` for other machines. Call it only for a format-2 store."""
        _update_text(self.commit_key_file, f"{derive_commit_key(key).text}\n")

    def has_seen_format_2(self) -> bool:
        return os.path.exists(self.commit_key_file)

    def read_ranges(self) -> Ranges:
        """Return the unauthenticated ranges under the checkpoint, for a reader without a key."""
        words = (_read_text_if_permitted(self.ranges_file) or "").split()
        bounds = [int(word) for word in words if word.isdecimal()]
        return tuple(zip(bounds[::2], bounds[1::2], strict=False))

    def write_ranges(self, ranges: Ranges) -> None:
        _update_text(self.ranges_file, "".join(f"{start} {end}\n" for start, end in ranges))

    def read_incident(self) -> str | None:
        return _read_text(self.incident_file)

    def write_incident(self, text: str) -> None:
        _write_text(self.incident_file, text)

    def close_incident(self) -> None:
        """Keep the incident as evidence, under a name that no longer fails verification."""
        self.preserve_file(self.incident_file)
        with translate_file_errors(f"remove {self.incident_file}"):
            self.incident_file.unlink(missing_ok=True)

    def preserve_file(self, path: Path) -> None:
        """Copy `path` before it is replaced: it may be evidence, or another log's only key."""
        if (text := _read_text(path)) is not None:
            _write_text(path.with_name(f"{path.name}.replaced-{os.urandom(4).hex()}"), text)


def _read_text(path: Path) -> str | None:
    """Return the start of the file at `path`, or None if it does not exist."""
    with (
        translate_file_errors(f"read {path}"),
        suppress(FileNotFoundError, NotADirectoryError),
        open(path, encoding="utf-8-sig", errors="replace") as file,
    ):
        return file.read(MAX_NOTE_BYTES + 1)
    return None


def _read_text_if_permitted(path: Path) -> str | None:
    """Like `_read_text`, but also return None if `path` is permanently unreadable."""
    try:
        return _read_text(path)
    except StorageError as error:
        if not isinstance(error.__cause__, PermissionError | IsADirectoryError):
            raise
        logger.debug("%s", error)
        return None


def _update_text(path: Path, text: str) -> None:
    if (_read_text(path) or "") != text:
        _write_text(path, text)


def _write_text(path: Path, text: str) -> None:
    with translate_file_errors(f"write {path}"):
        write_atomically(path, [text.encode()])
