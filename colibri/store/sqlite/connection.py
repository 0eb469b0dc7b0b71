"""The SQLite connection: opening, locking, transactions and journal configuration."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from weakref import WeakSet

from colibri.core.errors import Busy, StorageError
from colibri.core.logs import get_logger
from colibri.store import spool
from colibri.store.connection import DEFAULT_TIMEOUTS, Row, Timeouts
from colibri.store.files import (
    lock_file,
    log_suppressed,
    make_private_directory,
    sync_path,
    translate_file_errors,
)
from colibri.store.filesystems import find_shared_filesystem
from colibri.store.location import Store
from colibri.store.sqlite import forking
from colibri.store.sqlite.dialect import SqliteDialect
from colibri.store.sqlite.driver import (
    DRIVER_ERRORS,
    format_file_uri,
    is_io_error,
    is_wal_safe,
    make_not_a_store_error,
    sqlite3,
    translate_error,
)
from colibri.store.sqlite.wal_lock import WalLock

APPLICATION_ID = int.from_bytes(b"Clbr")
_POLL_SECONDS = 0.0005
_CONTENDED_POLL_SECONDS = 0.02
"""Lets a busy writer commit consecutive batches. Each change of writer reloads its state."""
_SLOW_POLL_SECONDS = 0.005
_IMMUTABLE = "immutable=1"
_PRIVATE_WAL_INDEX = "mode=ro&vfs=unix-none"
_READ_ONLY_WAL_INDEX = "mode=ro&readonly_shm=1"
_UNLOCKED_OPTIONS = _IMMUTABLE, _PRIVATE_WAL_INDEX, _READ_ONLY_WAL_INDEX


class SqliteConnection(SqliteDialect):
    def __init__(
        self, store: Store, *, write: bool, create: bool, timeouts: Timeouts = DEFAULT_TIMEOUTS
    ) -> None:
        self.timeouts = timeouts
        self.store = store
        self._path = Path(store.address)
        self._write = write
        self._use_wal = is_wal_safe(sqlite3.sqlite_version_info)
        self._configured = self._is_location_saved = False
        self._streams: WeakSet[sqlite3.Cursor] = WeakSet()
        self._transaction_count = 0
        self.usage_lock = threading.RLock()
        with translate_file_errors(f"open {store}"):
            forking.check_not_inherited(store.address)
            if write:
                store.check_filesystem()
            if write and create:
                make_private_directory(self._path.parent)
            elif not self._path.exists():
                raise store.make_not_found_error()
            if self._path.exists() and not self._path.is_file():
                raise make_not_a_store_error(store)
            with forking.opening_lock:
                self._open_database(("mode=rwc" if create else "mode=rw") if write else None)
                forking.open_connections.add(self)

    def _open_database(self, options: str | None = None) -> None:
        state = self._read_file_state()
        options = options or self._select_reader_options()
        try:
            self._db = sqlite3.connect(
                f"{format_file_uri(self._path)}?{options}",
                uri=True,
                timeout=0,
                isolation_level=None,
                cached_statements=512,
                check_same_thread=False,  # a forked child closes it on its only thread
            )
        except sqlite3.Error as error:
            raise translate_error(error, self.store) from error
        self._db.text_factory = lambda data: data.decode(errors="replace")
        self._file_stat = self._path.stat()
        self._tracked_files: dict[str, os.stat_result | None] = {
            self.store.address: self._file_stat
        }
        """The files that receive commits, with their identity at open time if it is checked."""
        self._wal_lock: WalLock | None = WalLock.register_connection(self._file_stat)
        self._unlocked_file_state = state if options in _UNLOCKED_OPTIONS else None
        """For a reader that cannot take locks, the file state that must not change."""
        if options == _PRIVATE_WAL_INDEX:
            self._db.execute("PRAGMA locking_mode=EXCLUSIVE")
        if not self._write:
            self._db.execute("PRAGMA query_only=ON")

    def _read_file_state(self) -> list[tuple[int, int, int]]:
        state = []
        for suffix in "", "-wal", "-shm", "-journal":
            with log_suppressed(f"stat {self.store}{suffix}", OSError), suppress(FileNotFoundError):
                file = os.stat(self.store.address + suffix)
                state.append((file.st_ino, file.st_size, file.st_mtime_ns))
        return state

    def _select_reader_options(self) -> str:
        """Return URI options that read the store without modifying or leaving any file."""
        wal, shm = (os.path.exists(f"{self._path}-{name}") for name in ("wal", "shm"))
        if find_shared_filesystem(self._path):
            # Locks do not reach a writer on the other side, so this connection would consider
            # itself the only one, and reset that writer's WAL index or delete its WAL.
            if shm or os.path.exists(f"{self._path}-journal"):
                return _READ_ONLY_WAL_INDEX
        elif os.access(self._path.parent, os.W_OK) and os.access(self._path, os.W_OK):
            # Only a read-write connection removes the empty WAL that opening creates.
            return "mode=ro" if wal else "mode=rw"
        elif shm or os.path.exists(f"{self._path}-journal"):
            return "mode=ro"
        return _PRIVATE_WAL_INDEX if wal and sys.platform != "win32" else _IMMUTABLE

    def _execute_with_retry(
        self,
        sql: str,
        parameters: Sequence[object],
        lock_timeout: float | None = None,
        catch_up: Callable[[], bool] | None = None,
    ) -> sqlite3.Cursor:
        # SQLite's busy handler backs off to 100 ms and starves under write load, so poll instead.
        deadline, poll_seconds = None, _POLL_SECONDS
        while True:
            try:
                return self._db.execute(sql, parameters)
            except DRIVER_ERRORS as error:
                failure = translate_error(error, self.store)
                now = time.monotonic()
                timeout = self.timeouts.lock if lock_timeout is None else lock_timeout
                deadline = deadline or now + timeout
                if not isinstance(failure, Busy) or now >= deadline:
                    raise failure from error
            time.sleep(poll_seconds if deadline - now > timeout - 0.5 else _SLOW_POLL_SECONDS)
            if catch_up:
                with self.snapshot():
                    has_changed = catch_up()
                decayed_seconds = max(_POLL_SECONDS, poll_seconds / 2)
                poll_seconds = _CONTENDED_POLL_SECONDS if has_changed else decayed_seconds

    def query(
        self, sql: str, parameters: Sequence[object] = (), *, lock_timeout: float | None = None
    ) -> list[Row]:
        """Return the rows of `sql`. `lock_timeout` overrides `timeouts.lock` for this call."""
        if self._unlocked_file_state and not self._db.in_transaction:
            with self.snapshot():
                return self.query(sql, parameters, lock_timeout=lock_timeout)
        try:
            with self.usage_lock:
                return self._execute_with_retry(sql, parameters, lock_timeout).fetchall()
        except DRIVER_ERRORS as error:
            raise translate_error(error, self.store) from error

    def stream_rows(self, sql: str, parameters: Sequence[object] = ()) -> Iterator[Row]:
        with self.usage_lock:
            cursor = self._execute_with_retry(sql, parameters)
            self._streams.add(cursor)
        try:
            # Wrap the cursor: closing this generator would close it, possibly on another thread.
            yield from chain(cursor)
        except DRIVER_ERRORS as error:
            raise translate_error(error, self.store) from error

    def _close_streams(self) -> None:
        """Close open cursors: one kept alive by a traceback would retain its read lock."""
        for cursor in self._streams:
            cursor.close()
        self._streams.clear()

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        with self.usage_lock:
            yield from self._run_snapshot()

    def _run_snapshot(self) -> Iterator[None]:
        if self._db.in_transaction:
            yield
            return
        if self._unlocked_file_state and self._unlocked_file_state != self._read_file_state():
            self.close()
            with translate_file_errors(f"open {self.store}"):
                self._open_database()
        self._execute_with_retry("BEGIN", ())
        try:
            yield
        finally:
            self._roll_back()
            if self._unlocked_file_state and self._unlocked_file_state != self._read_file_state():
                raise Busy(
                    f"{self.store} was modified during a read that could not lock it; "
                    "try again, or read a copy."
                )

    @contextmanager
    def transaction(self, catch_up: Callable[[], bool] | None = None) -> Iterator[None]:
        with self.usage_lock:
            yield from self._run_transaction(catch_up)

    def _run_transaction(self, catch_up: Callable[[], bool] | None) -> Iterator[None]:
        if not self._write:
            raise self.store.make_read_only_error()
        if not self._configured or not self._use_wal:
            self._configure_for_writing()
        self._execute_with_retry(
            "BEGIN IMMEDIATE", (), catch_up=catch_up if self._use_wal else None
        )
        self._transaction_count += 1
        try:
            yield
            if self._streams:
                self._close_streams()
            self._check_files_unchanged()
            try:
                self._execute_with_retry("COMMIT", ())
            except StorageError as error:
                if not is_io_error(error.__cause__):
                    raise
                raise StorageError(
                    f"{error} The commit status is unknown; check for the record before retrying, "
                    "or retry with the same idempotency_key."
                ) from error
        except BaseException:
            self._roll_back()
            raise
        if not self._is_location_saved:
            self._is_location_saved = spool.save_location(self.store)

    def prepare_to_write(self) -> None:
        # The journal mode can change only while no other connection is open, including our
        # readers. On failure, the first transaction retries and raises the error.
        with log_suppressed(f"configure {self.store}", StorageError, Busy):
            self._configure_for_writing(lock_timeout=0)

    def _configure_for_writing(self, lock_timeout: float | None = None) -> None:
        """Set the write pragmas. Nothing modifies the file before it is validated here."""
        query = partial(self.query, lock_timeout=lock_timeout)
        if self.read_schema_version(lock_timeout) == 0:
            with translate_file_errors(f"create {self.store}"):
                self._path.chmod(0o600)  # the journal and the WAL copy this mode
                sync_path(self._path.parent)
            query("PRAGMA page_size=4096")
            query("PRAGMA auto_vacuum=INCREMENTAL")
        journal = "wal" if self._use_wal else "delete"
        if query("PRAGMA journal_mode") != [(journal,)]:
            try:
                journal = query(f"PRAGMA journal_mode={journal}")[0][0]
            except Busy:
                if self._use_wal:
                    raise
                raise Busy(
                    f"{self.store} is open elsewhere in WAL mode, in which this SQLite "
                    f"({sqlite3.sqlite_version}) can lose commits; close it there, or upgrade."
                ) from None
            self.read_schema_version(lock_timeout)
        for setting in (
            f"synchronous={'FULL' if journal == 'wal' else 'EXTRA'}",
            "fullfsync=ON",
            "secure_delete=ON",
            "wal_autocheckpoint=1000",
            f"journal_size_limit={32 << 20}",
            "cache_size=-12000",
        ):
            query(f"PRAGMA {setting}")
        self._configured = True

    def _check_files_unchanged(self) -> None:
        """Raise StorageError if a file was unlinked or replaced; SQLite would not detect it."""
        for path, file in self._tracked_files.items():
            try:
                is_same_file = os.path.samestat(file, os.stat(path)) if file else os.access(path, 0)
            except OSError:
                is_same_file = False
            if not is_same_file:
                raise StorageError(
                    f"{path} was removed or replaced while open, so nothing was written; "
                    "restart this process and run `colibri verify`."
                )

    def _roll_back(self) -> None:
        try:
            self._close_streams()
            self._db.rollback()
        except sqlite3.Error as error:
            get_logger("store").debug("Cannot roll back %s: %s", self.store, error)

    def lock_job(self, job_name: str) -> AbstractContextManager[None]:
        if self.store.read_only:
            raise self.store.make_read_only_error()
        return lock_file(
            Path(f"{self._path}-{job_name}.lock"), self.timeouts.lock, f"another {job_name}"
        )

    def close(self) -> None:
        with self.usage_lock:
            if wal_lock := self._wal_lock:
                self._wal_lock = None
                self._close_streams()
                wal_lock.close_connection(self._db.close)

    def get_file_id(self) -> tuple[int, int]:
        return self._file_stat.st_dev, self._file_stat.st_ino

    def close_inherited(self) -> bool:
        if self._wal_lock:
            if self._db.in_transaction or self._streams:
                return False
            self._wal_lock = None
            self._db.close()
        return True

    def read_schema_version(self, lock_timeout: float | None = None) -> int:
        with self.snapshot():
            application_id, version, object_count = (
                self.query(sql, lock_timeout=lock_timeout)[0][0]
                for sql in (
                    "PRAGMA application_id",
                    "PRAGMA user_version",
                    "SELECT count(*) FROM sqlite_master",
                )
            )
        is_empty = not (application_id or version or object_count)
        is_empty &= self._file_stat.st_size != 1  # SQLite treats a one-byte file as empty
        if not is_empty and (application_id != APPLICATION_ID or version < 1):
            raise make_not_a_store_error(self.store)
        self._track_wal_files(lock_timeout)
        return int(version)

    def _track_wal_files(self, lock_timeout: float | None) -> None:
        """Track and lock the WAL files. Call it after a read, which opens the WAL."""
        wal = f"{self._path}-wal"
        if (
            not (self._use_wal and self._wal_lock)
            or self._unlocked_file_state
            or wal in self._tracked_files
        ):
            return
        if self.query("PRAGMA journal_mode", lock_timeout=lock_timeout) == [("wal",)]:
            with log_suppressed(f"track {wal}", OSError):
                # A stat of the WAL would make Linux sync its inode at every commit. SQLite
                # replaces it only along with its index, so it is enough that it exists.
                self._tracked_files |= {
                    wal: None,
                    f"{self._path}-shm": os.stat(f"{self._path}-shm"),
                }
                self._wal_lock.acquire_lock(self.store.address)

    def read_data_version(self) -> tuple[int, int]:
        return self.query("PRAGMA data_version")[0][0], self._transaction_count

    def set_schema_version(self, version: int) -> None:
        self.query(f"PRAGMA application_id={APPLICATION_ID}")
        self.query(f"PRAGMA user_version={version:d}")

    def make_durable(self) -> None:
        # SQLite holds no lock on the WAL, so closing this descriptor drops none.
        self._check_files_unchanged()
        with translate_file_errors(f"sync {self.store}"), suppress(FileNotFoundError):
            sync_path(Path(f"{self._path}-wal"))


def copy_database(store: Store, target: Path) -> None:
    """Copy one snapshot of `store` to `target`, a new synced file with mode 0600."""
    with translate_file_errors(f"write {target}"):
        target.touch(mode=0o600, exist_ok=False)
        with closing(_BackupSource(store, write=False, create=False)) as source:
            source.copy_snapshot(target)
        sync_path(target)


class _BackupSource(SqliteConnection):
    def copy_snapshot(self, target: Path) -> None:
        try:
            with self.snapshot(), closing(sqlite3.connect(target)) as copy:
                self.query("SELECT count(*) FROM sqlite_master")  # waits for a read lock
                copy.execute("PRAGMA journal_mode=OFF")
                self._db.backup(copy)  # one step: an incremental backup restarts on each write
        except sqlite3.Error as error:
            raise StorageError(f"Cannot copy {self.store} to {target} ({error}).") from error
