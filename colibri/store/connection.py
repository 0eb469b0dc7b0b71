"""The database interface that both backends implement.

A connection is synchronous and belongs to one thread. Whole units of work are submitted to that
thread (see `connection_thread`), because a thread switch costs more than a statement. SQL is
written once, with `?` parameters; dialect differences are members of `Connection`.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any, ClassVar, NamedTuple, TypeVar

from colibri.store.location import Store

Row = tuple[Any, ...]

T = TypeVar("T")

Commits = dict[tuple[int, bytes], str]
"""Maps (log size, last hashes) after each sequence of commits to the commit's timestamp."""


LOCK_TIMEOUT_SECONDS = 30.0
_MAX_STATEMENT_ROWS = 512
_WRITE_LOCK_YIELD_SECONDS = 0.002


class Timeouts(NamedTuple):
    """A connection's timeouts, in seconds. They are fixed when it opens."""

    lock: float = LOCK_TIMEOUT_SECONDS
    """Maximum wait for another process's lock before raising Busy."""
    outage: float = LOCK_TIMEOUT_SECONDS
    """Maximum wait for a server that disconnected during a commit, to read the commit's result."""


DEFAULT_TIMEOUTS = Timeouts()


class PublishedCheckpoint(NamedTuple):
    """The latest checkpoint, as published by the signing machine to the other machines."""

    note: str
    signer: str


class Connection(ABC):
    """A database connection. Failures raise Busy, DamagedStore or StorageError."""

    store: Store
    timeouts: Timeouts

    migrations: ClassVar[str]
    """The subdirectory of migrations/ that contains this backend's SQL."""
    text_parameter: ClassVar[str]
    """The SQL placeholder for UTF-8 bytes bound to an entry or content column."""
    removes_in_place: ClassVar[bool]
    """Whether `remove_rows` zeroes a row's bytes, instead of leaving them in its page."""
    live_row_sql: ClassVar[str]
    """The SQL condition that excludes the rows that `remove_rows` removed."""

    has_mac_column = False
    """Set once the schema is known to have format 2."""

    @cached_property
    def unsigned_commits(self) -> Commits:
        """This connection's commits that no checkpoint is yet known to cover."""
        return {}

    @abstractmethod
    def query(self, sql: str, parameters: Sequence[object] = ()) -> list[Row]: ...

    @abstractmethod
    def stream_rows(self, sql: str, parameters: Sequence[object] = ()) -> Iterator[Row]:
        """Yield the rows of `sql` incrementally, for results that may not fit in memory."""

    @abstractmethod
    def snapshot(self) -> AbstractContextManager[None]:
        """Open a consistent read snapshot. It may be nested in a snapshot or transaction."""

    @abstractmethod
    def transaction(
        self, catch_up: Callable[[], bool] | None = None
    ) -> AbstractContextManager[None]:
        """Hold the store's write lock; commit durably on success, otherwise roll back.

        A backend that polls for the lock calls `catch_up` in a snapshot between attempts. It
        returns whether the log changed, in which case the next attempt is delayed.
        """

    @abstractmethod
    def lock_job(self, job_name: str) -> AbstractContextManager[None]:
        """Hold an inter-process lock on `job_name`. It does not block writers."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def read_schema_version(self) -> int:
        """Return the last applied migration number (0 if empty), or raise NotAStore."""

    @abstractmethod
    def set_schema_version(self, version: int) -> None: ...

    @abstractmethod
    def make_durable(self) -> None:
        """Sync all visible commits, including those that a killed writer left unsynced."""

    def prepare_to_write(self) -> None:  # noqa: B027
        """Configure for writes, without waiting for locks, before other connections open."""

    def read_data_version(self) -> tuple[int, int] | None:
        """Return (data version, number of transactions begun), or None if unsupported.

        Call it in a transaction. The data version changes when another connection commits.
        """
        return None

    def drop_projection(self, table: str) -> None:
        self.query(f"DROP TABLE IF EXISTS {table}")

    def find_foreign_object(self) -> str | None:
        """Describe a trigger, index or table that differs from the migrations, if any."""
        return None

    def read_published_checkpoint(self) -> PublishedCheckpoint | None:
        """Return the published checkpoint, or None (always, on a single-machine backend)."""
        return None

    def publish_checkpoint(self, published: PublishedCheckpoint) -> None:  # noqa: B027
        """Store `published` for other machines. A no-op on a single-machine backend."""

    @abstractmethod
    def check_table_integrity(self, table: str, *, indexes: bool) -> str | None:
        """Return the database's own integrity error for `table`, or None."""

    @abstractmethod
    def get_size_bytes(self) -> int: ...

    @abstractmethod
    def describe_backend(self) -> str:
        """Return the database's name, version and journal mode."""

    @abstractmethod
    def cast_to_bytes(self, column: str) -> str:
        """Return SQL that reads `column` as non-NULL bytes, whatever type is stored."""

    @abstractmethod
    def build_contains_sql(self, column: str) -> str:
        """Return an SQL condition: `column` contains the bytes of the next parameter."""

    @abstractmethod
    def build_concat_sql(self, column: str) -> str:
        """Return an SQL aggregate that joins the integers in `column` with commas."""

    @abstractmethod
    def list_tables(self) -> list[str]: ...

    def get_free_bytes(self) -> int | None:
        """Return the free space of the database's file system, or None if it is unknown."""
        return None

    @abstractmethod
    def remove_rows(self, table: str, condition: str, parameters: Sequence[object]) -> None:
        """Remove the rows that satisfy `condition` from a table with the column `body`."""

    def delete_removed_rows(self, table: str) -> Iterator[None]:
        """Delete the rows that `remove_rows` zeroed, yielding after each short transaction."""
        return iter(())

    @abstractmethod
    def measure_table(self, table: str) -> tuple[int, bool]:
        """Return the size of `table` after a rewrite, and whether the saving justifies one."""

    def shrink_database(self) -> Iterator[None]:
        """Return free pages to the file system, yielding after each short transaction."""
        return iter(())

    @abstractmethod
    def drop_staging_table(self, table: str) -> Iterator[None]:
        """Drop the partial copy that an interrupted `rewrite_table` left, if any."""

    @abstractmethod
    def wait_for_readers(self, lock_timeout: float) -> bool:
        """Return whether all open snapshots ended within `lock_timeout` seconds."""

    @abstractmethod
    def rewrite_table(self, table: str) -> Iterator[None]:
        """Copy `table` to new pages, so that no bytes of deleted rows remain.

        Yield after each short transaction; other writers may append in between.
        """

    def insert_rows(
        self, table: str, row_placeholders: str, rows: Sequence[Row], suffix: str = ""
    ) -> None:
        """Insert `rows` into `table` with multi-row statements that end in `suffix`."""
        start = 0
        while start < len(rows):
            # Powers of two keep the number of distinct statements, each prepared once, small.
            row_count = min(_MAX_STATEMENT_ROWS, 1 << (len(rows) - start).bit_length() - 1)
            parameters = [*chain.from_iterable(rows[start : start + row_count])]
            self.query(_build_insert_sql(table, row_placeholders, row_count, suffix), parameters)
            start += row_count


@lru_cache(maxsize=512)
def _build_insert_sql(table: str, row_placeholders: str, row_count: int, suffix: str) -> str:
    return f"INSERT INTO {table} VALUES {','.join([f'({row_placeholders})'] * row_count)} {suffix}"


def build_in_clauses(values: Sequence[T], placeholder: str = "?") -> Iterator[tuple[str, list[T]]]:
    """Yield (placeholders, parameters) for `IN (...)`, padded to power-of-two lengths."""
    for start in range(0, len(values), _MAX_STATEMENT_ROWS):
        batch = [*values[start : start + _MAX_STATEMENT_ROWS]]
        length = 1 << (len(batch) - 1).bit_length()
        yield (
            f"{placeholder}," * (length - 1) + placeholder,
            batch + batch[-1:] * (length - len(batch)),
        )


def yield_write_lock() -> None:
    """Sleep between two transactions of a long job so that other writers get the lock."""
    time.sleep(_WRITE_LOCK_YIELD_SECONDS)
