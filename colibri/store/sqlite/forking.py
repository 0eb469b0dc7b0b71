"""Prevent a forked child from using the SQLite state that it inherits.

SQLite shares a file's lock state and WAL index among a process's connections. A child inherits that
state but not the locks, so a connection that it opens would write without them. A fork therefore
waits until the connections are idle, and the child closes its copies.
"""

import os
import threading
import time
from typing import Protocol
from weakref import WeakSet

from colibri.core.errors import StorageError
from colibri.store.sqlite import wal_lock

_IDLE_TIMEOUT_SECONDS = 2.0


class ForkableConnection(Protocol):
    usage_lock: "threading.RLock"
    """Held during each statement, snapshot and transaction."""

    def get_file_id(self) -> tuple[int, int]: ...

    def close_inherited(self) -> bool:
        """Close the child's copy, and return True, unless it has an open transaction."""


opening_lock = threading.RLock()
"""Held while a connection opens its database and registers itself."""
open_connections: "WeakSet[ForkableConnection]" = WeakSet()
_idle_connections: list[ForkableConnection] = []
_unclosed_connections: list[ForkableConnection] = []
"""Connections inherited while in use. Kept referenced: closing one rolls back shared state."""


def check_not_inherited(path: str) -> None:
    """Raise StorageError if this process inherited a connection to `path` that it cannot close."""
    if _unclosed_connections and os.path.exists(path):
        file = os.stat(path)
        if any(conn.get_file_id() == (file.st_dev, file.st_ino) for conn in _unclosed_connections):
            raise StorageError(
                f"This process was forked during a long operation on {path}, so it cannot open "
                "that store safely; start it with the 'spawn' or 'forkserver' method."
            )


def _pause_connections() -> None:
    opening_lock.acquire()
    deadline = time.monotonic() + _IDLE_TIMEOUT_SECONDS
    for conn in list(open_connections):
        if conn.usage_lock.acquire(timeout=max(0, deadline - time.monotonic())):
            _idle_connections.append(conn)


def _resume_connections() -> None:
    while _idle_connections:
        _idle_connections.pop().usage_lock.release()
    opening_lock.release()


def _close_inherited_connections() -> None:
    for conn in list(open_connections):
        if not (conn in _idle_connections and conn.close_inherited()):
            _unclosed_connections.append(conn)
    open_connections.clear()
    wal_lock.discard_inherited_locks()
    _resume_connections()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_pause_connections,
        after_in_parent=_resume_connections,
        after_in_child=_close_inherited_connections,
    )
