"""Opening a store for writing, creating or migrating it if necessary."""

from functools import partial

from colibri.append.appender import Appender
from colibri.append.authentication import CommitBase, make_commit_base
from colibri.append.batch import AppendEvents
from colibri.checkpoints.signer import publish_checkpoint, select_signing_key
from colibri.core.authentication import derive_commit_key
from colibri.core.entries import FORMAT_VERSION, Genesis
from colibri.core.errors import DamagedStore
from colibri.core.logs import get_logger
from colibri.core.notes import SigningKey
from colibri.projections.definitions import CURSOR
from colibri.projections.reader import LogReader
from colibri.store import schema, tables
from colibri.store.anchor import Anchor
from colibri.store.backends import connect
from colibri.store.connection import DEFAULT_TIMEOUTS, Connection, Timeouts
from colibri.store.location import Store

logger = get_logger("append")


def open_appender(
    store: Store, *, create: bool = True, timeouts: Timeouts = DEFAULT_TIMEOUTS
) -> Appender:
    """Return an Appender for `store`. The write lock is taken only to create or migrate it."""
    conn = connect(store, write=True, create=create, timeouts=timeouts)
    try:
        _prepare_store(conn, create)
    except DamagedStore as error:
        logger.debug("Opening the corrupt store %s so that it can be verified: %s", store, error)
    except BaseException:
        conn.close()
        raise
    return Appender(conn)


def _prepare_store(conn: Connection, create: bool) -> None:
    version = schema.read_supported_version(conn)
    if version == 0 and not create:
        raise conn.store.make_not_found_error()
    if version == schema.get_latest_version(conn):
        conn.prepare_to_write()
        return
    key = None
    try:
        with conn.transaction():
            version = schema.read_supported_version(conn)  # another process may have been first
            if version == 0:
                schema.apply_migrations(conn)
                _initialize_log(conn)
            elif version <= schema.FORMAT_1_VERSION:
                key = _migrate_format_1(conn)
    finally:
        conn.has_mac_column = False  # the migration may have been rolled back
    if key:  # after a kill here, the signer does this before it signs any event of format 2
        Anchor(conn.store.anchor_dir).write_commit_key(key)


def _migrate_format_1(conn: Connection) -> SigningKey | None:
    """Start format 2 and return the signing key, or leave the store unchanged if that is unsafe.

    The first MAC covers format 1's unsigned events too, so it is written only once per anchor.
    """
    anchor, reader = Anchor(conn.store.anchor_dir), LogReader(conn)
    reader.refresh()
    key = select_signing_key(reader, anchor.read_keys() if anchor.read_commit_keys() else [])
    is_downgraded = anchor.has_seen_format_2() and not reader.trusted.is_complete
    if is_downgraded or (conn.store.postgres and not isinstance(key, SigningKey)):
        return None
    if isinstance(key, SigningKey):
        anchor.disable_format_1_signers(conn.timeouts.lock)
    schema.apply_migrations(conn)
    token_events = _make_format_1_token_events(conn)
    if not isinstance(key, SigningKey):
        if token_events and not reader.trusted.size:  # past a checkpoint, they would need a MAC
            Appender(conn).append_request(token_events)
        return None  # the first commit that has a key starts format 2

    def trust_all_events(reader: LogReader) -> CommitBase:
        return make_commit_base(reader, reader.trusted, derive_commit_key(key), reader.size)

    Appender(conn, trust_all_events).append_request(token_events or AppendEvents())
    return key


def _initialize_log(conn: Connection) -> None:
    from colibri.checkpoints.lifecycle import create_first_key

    tables.write_cursor(conn, CURSOR, 0, b"")
    token_events = _make_format_1_token_events(conn)
    key = create_first_key(conn)
    genesis = partial(
        Genesis, origin=key.name, verifier_key=str(key), format_version=FORMAT_VERSION
    )
    Appender(conn).append_request(AppendEvents((genesis, None)))
    if token_events:
        Appender(conn).append_request(token_events)
    publish_checkpoint(conn)


def _make_format_1_token_events(conn: Connection) -> AppendEvents | None:
    """Return the events for the tokens of version 0.1, which are trusted once for each anchor."""
    from colibri.append.tokens import make_token_events, read_format_1_tokens

    if Anchor(conn.store.anchor_dir).has_seen_format_2():
        return None
    return make_token_events(tokens) if (tokens := read_format_1_tokens(conn)) else None
