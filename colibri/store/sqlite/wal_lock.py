"""Protect a WAL store's locks from other code in the same process.

POSIX locks belong to a process, and closing any descriptor of a file drops them all. If the host
program reads the store's files, or opens them with Python's own SQLite, other processes would
consider the WAL unused and delete it with its commits. On Linux, the two in-use locks are therefore
duplicated as open-file-description (OFD) locks, which other descriptors cannot drop.
"""

import os
import struct
import sys
import threading
from collections.abc import Callable

from colibri.store.files import log_suppressed

if sys.platform == "linux":
    import fcntl

# The suffix, start and length of the database's shared lock and of the WAL index's "in use" byte.
_LOCK_RANGES = ("", 0x40000002, 510), ("-shm", 128, 1)
_locks_by_file: dict[tuple[int, int], "WalLock"] = {}
_mutex = threading.RLock()


class WalLock:
    """The OFD locks of one database file, shared by this process's connections to it."""

    def __init__(self, file: tuple[int, int]) -> None:
        self._file_id = file
        self._connection_count = 0
        self._descriptors: list[int] = []

    @classmethod
    def register_connection(cls, file: os.stat_result) -> "WalLock":
        """Return the lock for `file`. Call it before a connection's first statement."""
        with _mutex:
            key = file.st_dev, file.st_ino
            lock = _locks_by_file.setdefault(key, cls(key))
            lock._connection_count += 1
            return lock

    def acquire_lock(self, path: str) -> None:
        """Lock the database at `path` and its WAL index. Call it once the WAL is open."""
        if sys.platform == "linux":
            with _mutex, log_suppressed(f"lock {path}", OSError):  # OFD locks may be unsupported
                for suffix, start, length in _LOCK_RANGES[len(self._descriptors) :]:
                    self._descriptors.append(os.open(path + suffix, os.O_RDONLY))
                    _set_ofd_lock(self._descriptors[-1], fcntl.F_RDLCK, start, length)

    def close_connection(self, close: Callable[[], None]) -> None:
        """Call `close`. The last connection unlocks first, so that SQLite can delete the WAL."""
        with _mutex:
            self._connection_count -= 1
            if not self._connection_count:
                del _locks_by_file[self._file_id]
                if sys.platform == "linux":
                    for descriptor in self._descriptors:
                        # Unlock explicitly: a forked child may share the descriptor.
                        with log_suppressed("unlock the WAL", OSError):
                            _set_ofd_lock(descriptor, fcntl.F_UNLCK, 0, 0)
                        os.close(descriptor)
            close()


def discard_inherited_locks() -> None:
    """In a forked child, close the parent's descriptors without releasing its locks."""
    global _mutex
    _mutex = threading.RLock()
    while _locks_by_file:
        for descriptor in _locks_by_file.popitem()[1]._descriptors:
            os.close(descriptor)


if sys.platform == "linux":

    def _set_ofd_lock(descriptor: int, lock_type: int, start: int, length: int) -> None:
        request = struct.pack("hhqqi4x", lock_type, os.SEEK_SET, start, length, 0)
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, request)
