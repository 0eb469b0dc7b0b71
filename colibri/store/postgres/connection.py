"""The PostgreSQL connection: transactions, advisory locks, cursors and reconnection."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from hashlib import sha256
from itertools import count

from colibri.core.errors import Busy, ColibriError, DamagedStore, StorageError
from colibri.store.address import Address
from colibri.store.connection import (
    DEFAULT_TIMEOUTS,
    PublishedCheckpoint,
    Row,
    Timeouts,
)
from colibri.store.location import Store
from colibri.store.postgres.dialect import PostgresDialect
from colibri.store.postgres.session import Disconnected, ServerSession

logger = logging.getLogger("colibri.store")

_BARRIER_SQL = "UPDATE checkpoint SET note = note"
"""A no-op write, whose commit waits until all earlier commits reach the synchronous standbys.

A visible commit may be unreplicated if the server restarted while it waited for a standby.
"""
_SNAPSHOT_MODE = "ISOLATION LEVEL REPEATABLE READ READ ONLY"
_WRITE_MODE = "ISOLATION LEVEL READ COMMITTED"
_IDLE_TRANSACTION_TIMEOUT_SECONDS = 15
"""The server terminates a session that holds the write lock and is idle for this duration."""
_RECONNECT_TIMEOUT_SECONDS = 0.75
_SWAP_TIMEOUT_SECONDS = 3.0
"""Maximum time that a table swap blocks writers while it waits for readers."""
_MAX_FETCH_BYTES = 1 << 20
_MAX_FETCH_ROWS = 256
_MAX_FINISHED_CURSORS = 32


class PostgresConnection(PostgresDialect):
    def __init__(
        self,
        store: Store,
        address: Address,
        *,
        write: bool,
        create: bool,
        timeouts: Timeouts = DEFAULT_TIMEOUTS,
    ) -> None:
        self.timeouts = timeouts
        self.store, self.address = store, address
        self._write, self._create = write, create
        self._session = ServerSession(address)
        self._secondary_session: ServerSession | None = None
        """Writes the checkpoint while the primary session has a snapshot open."""
        self._in_transaction = self._has_written = self._has_exclusive_lock = False
        self._last_event: Row | None = None
        self._job_locks: list[ServerSession] = []
        """For each job lock that is held, the session whose open transaction holds it."""
        self._cursor_ids = count()
        self._finished_cursors: list[str] = []
        """Exhausted cursors, closed in batches or at transaction end to save round trips."""

    def close(self) -> None:
        self._session.close()
        if self._secondary_session:
            self._secondary_session.close()

    def query(self, sql: str, parameters: Sequence[object] = ()) -> list[Row]:
        is_read = sql.startswith(("SELECT", "WITH", "DECLARE", "FETCH", "CLOSE"))
        if not self._in_transaction:
            try:
                return self._session.query(sql, parameters)
            except Disconnected:
                if not is_read:
                    raise
                self._reconnect()
                return self._session.query(sql, parameters)
        if self._is_store and not self._has_exclusive_lock and sql.startswith(("DROP", "ALTER")):
            self._lock_out_readers()
        try:
            rows = self._session.query(sql, parameters)
        except ColibriError:
            # As in SQLite, continue the transaction after a failed read if it has no writes.
            if self._session.has_failed and not self._has_written:
                self._session.execute_script("ROLLBACK TO start")
                self._finished_cursors = []
            raise
        self._has_written |= not is_read
        return rows

    def _lock_out_readers(self) -> None:
        """Wait for all snapshots to end, because a new table is visible to old snapshots."""
        timeout = min(self.timeouts.lock, _SWAP_TIMEOUT_SECONDS)
        try:
            self._session.execute_script(f"{_format_lock_timeout(timeout)}; LOCK colibri")
        except Disconnected:
            raise
        except Busy:
            raise Busy(
                f"Another process is still reading an old snapshot of {self.store}; retry later."
            ) from None
        self._has_exclusive_lock = self._has_written = True

    def stream_rows(self, sql: str, parameters: Sequence[object] = ()) -> Iterator[Row]:
        if not self._in_transaction:  # a cursor ends with its transaction
            yield from self.query(sql, parameters)
            return
        finished, name, fetch_count = self._finished_cursors, f"rows_{next(self._cursor_ids)}", 32
        if len(finished) >= _MAX_FINISHED_CURSORS:
            self._session.execute_script(
                ";".join(f"CLOSE {finished.pop()}" for _ in range(len(finished)))
            )
        self.query(f"DECLARE {name} NO SCROLL CURSOR FOR {sql}", parameters)
        try:
            while True:
                rows = self.query(f"FETCH {fetch_count} FROM {name}")
                yield from rows
                if len(rows) < fetch_count:
                    return
                size_bytes = sum(len(row[-1]) for row in rows if isinstance(row[-1], bytes | str))
                fetch_count = max(
                    1, min(_MAX_FETCH_ROWS, fetch_count * _MAX_FETCH_BYTES // (size_bytes + 1))
                )
        finally:
            finished.append(name)

    def insert_rows(
        self, table: str, row_placeholders: str, rows: Sequence[Row], suffix: str = ""
    ) -> None:
        super().insert_rows(table, row_placeholders, rows, suffix)
        if (
            rows
            and table in ("events", "contents", "chunks", "chunk_refs")
            and self._session.row_count != len(rows)
        ):
            raise DamagedStore(
                f"A trigger or rule on table {table} of {self.store} dropped inserted rows, so the "
                "write was rolled back; investigate its origin and remove it."
            )
        if rows and table == "events":
            self._last_event = rows[-1]

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        if self._in_transaction:
            yield
            return
        lock_sql = "LOCK colibri IN ACCESS SHARE MODE" if self._is_store else ""
        with self._begin_transaction(
            _SNAPSHOT_MODE, f"{_format_lock_timeout(self.timeouts.lock)}; {lock_sql}"
        ):
            yield

    @contextmanager
    def transaction(self, catch_up: Callable[[], bool] | None = None) -> Iterator[None]:
        if not self._write:
            raise self.store.make_read_only_error()
        with self._begin_transaction(_WRITE_MODE, self._build_write_lock_sql(self.timeouts.lock)):
            if self._create and not self._is_store and not self._has_schema():
                self.query(f'CREATE SCHEMA "{self.address.schema}"')
            yield
            if self._session.has_failed:
                raise StorageError(
                    f"A statement failed in {self.store}; the write was rolled back."
                )
            try:
                # An idempotent retry writes nothing, but needs the same durability as a write.
                self._session.execute_script(
                    "COMMIT" if self._has_written else f"{_BARRIER_SQL}; COMMIT"
                )
            except Disconnected as error:
                self._resolve_commit(error)
            self._in_transaction = False

    def _build_write_lock_sql(self, lock_timeout: float) -> str:
        return (
            f"{_format_lock_timeout(lock_timeout)};"
            " SET LOCAL idle_in_transaction_session_timeout ="
            f" '{_IDLE_TRANSACTION_TIMEOUT_SECONDS}s';"
            f" SELECT pg_advisory_xact_lock({self._compute_lock_key('write')})"
        )

    @contextmanager
    def _begin_transaction(self, mode: str, script: str) -> Iterator[None]:
        """Begin with `script`, and roll back on exit unless the transaction was committed."""
        self._in_transaction, self._has_written, self._has_exclusive_lock, self._last_event = (
            True,
            False,
            False,
            None,
        )
        try:
            try:
                self._session.begin_transaction(mode, f"{script}; SAVEPOINT start")
            except Disconnected:
                self._reconnect()
                self._session.begin_transaction(mode, f"{script}; SAVEPOINT start")
            self._check_job_locks()
            yield
        finally:
            self._finished_cursors = []
            if self._in_transaction:
                self._in_transaction = False
                try:
                    self._session.execute_script("ROLLBACK")
                except ColibriError as error:
                    logger.debug("Rollback failed: %s", error)

    def _check_job_locks(self) -> None:
        try:
            for session in self._job_locks:
                session.execute_script("SELECT")
        except Disconnected:
            raise Disconnected(
                f"Lost the connection to {self.store} and the job lock; rerun the job."
            ) from None

    def _reconnect(self) -> None:
        self._check_job_locks()
        self._session = self._open_session(
            time.monotonic() + min(self.timeouts.lock, _RECONNECT_TIMEOUT_SECONDS)
        )

    def _open_session(self, deadline: float) -> ServerSession:
        while True:
            try:
                return ServerSession(self.address)
            except (StorageError, Disconnected) as error:
                if time.monotonic() >= deadline:
                    raise Disconnected(str(error)) from error
            time.sleep(0.05)

    def _resolve_commit(self, disconnect: Disconnected) -> None:
        """Return if the commit interrupted by `disconnect` succeeded; otherwise raise.

        Acquiring the write lock proves that the old session has ended. Look up the event row, not
        the transaction id, because a failover can reuse ids.
        """
        deadline = time.monotonic() + self.timeouts.outage
        while self._last_event and (remaining_seconds := deadline - time.monotonic()) > 0:
            seq, _, hashes, _ = self._last_event
            try:
                with closing(self._open_session(deadline)) as session:
                    lock_sql = self._build_write_lock_sql(remaining_seconds)
                    session.begin_transaction(_WRITE_MODE, lock_sql)
                    rows = session.query("SELECT hashes FROM events WHERE seq = ?", (seq,))
                    session.execute_script(f"{_BARRIER_SQL}; COMMIT")
            except Busy as error:
                logger.debug("Retrying the commit status lookup: %s", error)
                continue
            except StorageError as error:
                logger.warning("Cannot determine the commit status: %s", error)
                break
            if rows == [(hashes,)]:
                return
            raise disconnect
        raise StorageError(
            f"The connection to {self.store} was lost during a commit. The commit status is "
            "unknown; check for the record before retrying, or retry with the same idempotency_key."
        ) from disconnect

    @contextmanager
    def lock_job(self, job_name: str) -> Iterator[None]:
        if self.store.read_only:
            raise self.store.make_read_only_error()
        key, deadline = (
            self._compute_lock_key(f"job {job_name}"),
            time.monotonic() + self.timeouts.lock,
        )
        # A transaction holds the lock: a pooler would lend a session's lock to other clients.
        with closing(ServerSession(self.address)) as session:
            session.begin_transaction(
                _WRITE_MODE, "SET LOCAL idle_in_transaction_session_timeout = 0"
            )
            try:
                while not session.query(f"SELECT pg_try_advisory_xact_lock({key})")[0][0]:
                    if time.monotonic() >= deadline:
                        raise Busy(f"{self.store} is locked by another {job_name}; retry later.")
                    time.sleep(0.02)
                self._job_locks.append(session)
                yield
            finally:
                self._job_locks = [other for other in self._job_locks if other is not session]
                try:
                    session.execute_script("ROLLBACK")
                except Disconnected as error:  # the lock ended with the session
                    logger.debug("Cannot release the %s lock: %s", job_name, error)

    def _compute_lock_key(self, name: str) -> int:
        return int.from_bytes(sha256(f"{self.address.schema} {name}".encode()).digest()[:7])

    def make_durable(self) -> None:
        self._execute_on_secondary(_BARRIER_SQL)

    def read_published_checkpoint(self) -> PublishedCheckpoint | None:
        try:
            for note, signer in self.query("SELECT note, signer FROM checkpoint"):
                return PublishedCheckpoint(note, signer) if note and signer else None
        except DamagedStore as error:
            logger.debug("Cannot read the published checkpoint: %s", error)
        return None

    def publish_checkpoint(self, published: PublishedCheckpoint) -> None:
        sql = "UPDATE checkpoint SET note = ?, signer = ?"
        if self._has_written and self._in_transaction:
            self.query(sql, published)
        else:
            self._execute_on_secondary(sql, published)

    def _execute_on_secondary(self, sql: str, parameters: Sequence[object] = ()) -> None:
        if self._secondary_session:
            try:
                self._secondary_session.query(sql, parameters)
                return
            except Disconnected as error:
                logger.debug("Reconnecting the secondary session: %s", error)
        self._secondary_session = ServerSession(self.address)
        self._secondary_session.query(sql, parameters)

    def describe_backend(self) -> str:
        return f"PostgreSQL {self._session.version}"


def _format_lock_timeout(seconds: float) -> str:
    return f"SET LOCAL lock_timeout = {max(1, int(1000 * min(seconds, 86_400)))}"
