"""Select the SQLite or PostgreSQL backend. Backend modules are imported on first use."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from colibri.store.connection import DEFAULT_TIMEOUTS, Connection, Timeouts
from colibri.store.location import Store

if TYPE_CHECKING:
    from colibri.store.postgres.listener import Listener
    from colibri.store.search import SearchIndex


def connect(
    store: Store,
    *,
    write: bool = False,
    create: bool = False,
    timeouts: Timeouts = DEFAULT_TIMEOUTS,
) -> Connection:
    write = write and not store.read_only
    if store.postgres:
        from colibri.store.postgres.connection import PostgresConnection

        return PostgresConnection(
            store, store.postgres, write=write, create=create, timeouts=timeouts
        )
    from colibri.store.sqlite.connection import SqliteConnection

    return SqliteConnection(store, write=write, create=create, timeouts=timeouts)


def start_listener(store: Store, on_notification: Callable[[], object]) -> "Listener | None":
    """Call `on_notification` after other processes commit. Return None if polling is needed."""
    if not store.postgres:
        return None
    from colibri.store.postgres.listener import Listener

    return Listener(store.postgres, on_notification)


def open_search_index(conn: Connection) -> "SearchIndex":
    from colibri.store.search import SearchIndex

    if conn.store.postgres:
        from colibri.store.postgres.search import GinSegment

        return SearchIndex(conn, GinSegment)
    from colibri.store.sqlite.search import Fts5Segment

    return SearchIndex(conn, Fts5Segment)


def shrink_database(conn: Connection) -> Iterator[None]:
    return conn.shrink_database()


def wait_for_readers(conn: Connection, lock_timeout: float) -> bool:
    return conn.wait_for_readers(lock_timeout)
