"""Storage for the hashes of bearer tokens. A token's role is read from the log."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from colibri.core.errors import StorageError
from colibri.store.connection import LOCK_TIMEOUT_SECONDS, Connection
from colibri.store.files import (
    lock_file,
    make_private_directory,
    translate_file_errors,
    write_atomically,
)
from colibri.store.location import Store


class Token(msgspec.Struct, kw_only=True, omit_defaults=True):
    id: str
    agent_id: str
    role: str = ""
    """Empty in a token that version 0.1 stored, which has only `read_only`."""
    read_only: bool
    created_at: str
    expires_at: str | None = None
    revoked_at: str | None = None
    is_logged: bool = True
    """False if no authentic event in the log declares it; servers then reject it."""

    @property
    def format_1_role(self) -> str:
        return "auditor" if self.read_only else "agent"


class TokenFile:
    """The tokens of a SQLite store, in a JSON file next to the database. `conn` is unused."""

    def __init__(self, store: Store) -> None:
        self.path = store.spool_dir.with_suffix(".tokens")
        self.location = str(self.path)

    def read_version(self, conn: Connection | None) -> object:
        """Return a value that changes with every edit."""
        with translate_file_errors(f"read {self.path}"):
            try:
                status = self.path.stat()
            except FileNotFoundError:
                return None
        return status.st_ino, status.st_mtime_ns, status.st_size

    def read_tokens(self, conn: Connection | None) -> dict[str, Token]:
        """Return every token by the hash of its secret, oldest first."""
        with translate_file_errors(f"read {self.path}"):
            try:
                return _decode_tokens(self.path.read_bytes(), f"Token file {self.path}")
            except FileNotFoundError:
                return {}

    @contextmanager
    def edit_tokens(self, conn: Connection) -> Iterator[dict[str, Token]]:
        lock_path = self.path.with_suffix(".tokens-lock")
        with translate_file_errors(f"write {self.path}"):
            make_private_directory(self.path.parent)
            with lock_file(lock_path, LOCK_TIMEOUT_SECONDS, "`colibri token`"):
                tokens = self.read_tokens(conn)
                yield tokens
                write_atomically(self.path, [msgspec.json.format(msgspec.json.encode(tokens))])


class TokenTable:
    """The tokens of a PostgreSQL store, in the table `tokens`."""

    def __init__(self, store: Store) -> None:
        self.location = str(store)

    def read_version(self, conn: Connection) -> object:
        return conn.query("SELECT version FROM tokens")

    def read_tokens(self, conn: Connection) -> dict[str, Token]:
        document = b"".join(document for (document,) in conn.query("SELECT document FROM tokens"))
        return _decode_tokens(document, f"Table `tokens` of {self.location}")

    @contextmanager
    def edit_tokens(self, conn: Connection) -> Iterator[dict[str, Token]]:
        with conn.transaction():
            tokens = self.read_tokens(conn)
            yield tokens
            document = msgspec.json.encode(tokens)
            conn.query("UPDATE tokens SET version = version + 1, document = ?", (document,))


def locate_tokens(store: Store) -> TokenFile | TokenTable:
    return TokenTable(store) if store.postgres else TokenFile(store)


def _decode_tokens(document: bytes, label: str) -> dict[str, Token]:
    try:
        return msgspec.json.decode(document, type=dict[str, Token])
    except ValueError as error:
        raise StorageError(
            f"{label} is corrupt ({error}); restore it, or replace its text with {{}} and create "
            "the tokens again."
        ) from None
