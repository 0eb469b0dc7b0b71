"""A psycopg session with Colibri's settings, type adapters and error translation.

A pooler may run each transaction in another server session, which it shares with other clients.
Behind one, settings are therefore local to each transaction, and no statement is prepared.
"""

import os
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import count
from typing import Any

from colibri.core.errors import Busy, ColibriError, DamagedStore, InvalidParams, StorageError
from colibri.store.address import Address
from colibri.store.connection import Row

try:
    import psycopg
    from psycopg.adapt import AdaptersMap, Dumper, Loader
    from psycopg.pq import Format, TransactionStatus
    from psycopg.types.array import ListBinaryDumper
    from psycopg.types.numeric import Int8BinaryDumper
except ImportError:
    raise StorageError(
        "A PostgreSQL store requires psycopg; run `pip install 'colibri-trail[postgres]'`."
    ) from None

_DEFAULT_OPTIONS = {
    "connect_timeout": "5",
    "target_session_attrs": "primary",  # a standby that lags would look like a rollback
    "fallback_application_name": "colibri",
    "keepalives_idle": "10",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "15000",
}
_OPTION_VARIABLES = {
    "connect_timeout": "PGCONNECT_TIMEOUT",
    "target_session_attrs": "PGTARGETSESSIONATTRS",
}
_QUERY_SETTINGS = (
    "jit = off",
    "enable_seqscan = off",  # a plan made while a table was empty must stay good as it grows
)
_KEEPALIVE_SETTINGS = (
    "tcp_keepalives_idle = 10",
    "tcp_keepalives_interval = 2",
    "tcp_keepalives_count = 3",
)
_MIN_SERVER_VERSION = 130000
_BUSY_SQLSTATES = ("55P03", "40P01", "40001")
_CORRUPTION_SQLSTATES = ("42P01", "42703", "42804", "42883", "42P10", "XX001", "XX002")


class Disconnected(Busy):
    """The session ended, and its uncommitted writes were rolled back."""


def _escape_text(text: str) -> str:
    """Escape NUL, which TEXT cannot store, while preserving the sort order of keys."""
    return text.replace("\1", "\1\2").replace("\0", "\1\1")


class _TextDumper(Dumper):
    format, oid = Format.BINARY, psycopg.postgres.types["text"].oid

    def dump(self, obj: str) -> bytes:
        return _escape_text(obj).encode()


class _TextLoader(Loader):
    format = Format.BINARY

    def load(self, data: Any) -> str:
        text = str(data, "utf-8", "replace")
        return text.replace("\1\1", "\0").replace("\1\2", "\1") if "\1" in text else text


_ADAPTERS = AdaptersMap(psycopg.adapters)
_ADAPTERS.register_dumper(str, _TextDumper)
_ADAPTERS.register_dumper(int, Int8BinaryDumper)
_ADAPTERS.register_dumper(list, ListBinaryDumper)
_ADAPTERS.register_loader("text", _TextLoader)


@lru_cache(maxsize=512)
def _number_placeholders(sql: str) -> bytes:
    numbers = count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql).encode()


class ServerSession:
    def __init__(self, address: Address) -> None:
        self.address = address
        defaults = {
            name: value
            for name, value in _DEFAULT_OPTIONS.items()
            if name not in address.options and _OPTION_VARIABLES.get(name, "") not in os.environ
        }
        options: dict[str, Any] = {**defaults, **address.secrets, "client_encoding": "UTF8"}
        try:
            self.driver = psycopg.connect(
                address.uri, autocommit=True, context=_ADAPTERS, **options
            )
        except psycopg.ProgrammingError as error:
            raise InvalidParams(f"Invalid PostgreSQL address ({_format_reason(error)}).") from None
        except psycopg.Error as error:
            raise StorageError(f"Cannot connect to {address} ({_format_reason(error)}).") from None
        self._cursor = psycopg.RawCursor(self.driver)
        self.is_pooled = False
        self._transaction_settings_sql = ""
        try:
            self._check_server()
            self._configure_session()
        except BaseException:
            self.close()
            raise

    def _configure_session(self) -> None:
        ((backend_pid, commit_level),) = self.query(
            "SELECT pg_backend_pid(), current_setting('synchronous_commit')"
        )
        settings = (
            f'search_path = "{self.address.schema}"',
            # Every weaker level acknowledges a commit that a synchronous standby has not synced.
            f"synchronous_commit = {commit_level if commit_level == 'remote_apply' else 'on'}",
            *_QUERY_SETTINGS,
        )
        # A pooler reports a process id of its own at login, to route cancellation requests.
        self.is_pooled = backend_pid != self.driver.info.backend_pid
        if self.is_pooled:
            self.driver.prepare_threshold = None
            self._transaction_settings_sql = "".join(f"SET LOCAL {item};" for item in settings)
        else:
            self.execute_script("".join(f"SET {item};" for item in settings + _KEEPALIVE_SETTINGS))

    def _check_server(self) -> None:
        info = self.driver.info
        encoding = info.parameter_status("server_encoding")
        if info.server_version < _MIN_SERVER_VERSION or encoding not in ("UTF8", "SQL_ASCII"):
            raise StorageError(
                f"{self.address} is PostgreSQL {self.version} with the encoding {encoding}; "
                "use version 13 or later, and UTF8."
            )

    @property
    def version(self) -> str:
        return str(self.driver.info.parameter_status("server_version")).split()[0]

    @property
    def is_closed(self) -> bool:
        return self.driver.closed

    @property
    def has_failed(self) -> bool:
        """Whether an error has left the transaction unable to commit."""
        return self.driver.pgconn.transaction_status == TransactionStatus.INERROR

    @property
    def row_count(self) -> int:
        """The number of rows affected by the last query."""
        return self._cursor.rowcount

    def begin_transaction(self, mode: str = "", script: str = "") -> None:
        """Begin a transaction in `mode` and execute `script`, in one round trip."""
        self.execute_script(f"BEGIN {mode}; {self._transaction_settings_sql} {script}")

    def query(self, sql: str, parameters: Sequence[object] = ()) -> list[Row]:
        if not self.is_pooled or self.driver.pgconn.transaction_status != TransactionStatus.IDLE:
            return self._execute_statement(sql, parameters)
        self.begin_transaction()
        try:
            return self._execute_statement(sql, parameters)
        finally:
            if not self.is_closed:
                self.execute_script("COMMIT")  # rolls back if the statement failed

    def _execute_statement(self, sql: str, parameters: Sequence[object]) -> list[Row]:
        try:
            cursor = self._cursor.execute(_number_placeholders(sql), parameters, binary=True)
            return cursor.fetchall() if cursor.pgresult and cursor.pgresult.nfields else []
        except psycopg.Error as error:
            raise self._translate_error(error) from error

    def execute_script(self, sql: str) -> None:
        """Execute the statements in `sql` in one round trip."""
        try:
            result = self.driver.pgconn.exec_(sql.encode())
        except psycopg.Error as error:
            raise self._translate_error(error) from error
        if result.status == psycopg.pq.ExecStatus.FATAL_ERROR:
            failure = psycopg.errors.error_from_result(result)
            raise self._translate_error(failure) from failure

    def close(self) -> None:
        self.driver.close()

    def _translate_error(self, error: psycopg.Error) -> ColibriError:
        sqlstate, reason = error.sqlstate or "", _format_reason(error)
        # 25006: the server is now a standby, so reconnect to find the primary.
        if self.is_closed or sqlstate.startswith(("08", "57P", "25P03", "25006")):
            self.close()
            return Disconnected(f"The connection to {self.address} was lost ({reason}); try again.")
        if sqlstate in _BUSY_SQLSTATES:
            return Busy(f"{self.address} is locked by another process; try again.")
        if sqlstate in _CORRUPTION_SQLSTATES:
            return DamagedStore(f"{self.address} is corrupt ({reason}); run `colibri verify`.")
        return StorageError(f"Cannot use {self.address} ({reason}).")


def _format_reason(error: psycopg.Error) -> str:
    """Return the first line of `error`; the detail lines may quote row data."""
    return " ".join((error.diag.message_primary or str(error)).partition("\n")[0].split())
