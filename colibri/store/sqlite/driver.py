"""Select the SQLite driver and translate its errors."""

import os
from pathlib import PurePath
from typing import TYPE_CHECKING

from colibri.core.errors import Busy, ColibriError, DamagedStore, NotAStore, StorageError

if TYPE_CHECKING:
    import sqlite3
else:
    try:
        import pysqlite3 as sqlite3
    except ImportError:  # it has no wheel for this platform
        import sqlite3

__all__ = [
    "DRIVER_ERRORS",
    "format_file_uri",
    "is_io_error",
    "is_wal_safe",
    "make_not_a_store_error",
    "sqlite3",
    "translate_error",
]

DRIVER_ERRORS = sqlite3.Error, UnicodeDecodeError, MemoryError
_BUSY, _IOERR, _CORRUPT, _PROTOCOL, _TOOBIG, _NOTADB = 5, 10, 11, 15, 18, 26
_CORRUPTION_MESSAGES = "no such", "unsupported file format", "vtable constructor", "invalid fts5"


def is_wal_safe(version: tuple[int, int, int]) -> bool:
    """Return whether `version` has the fix for lost WAL commits with concurrent writers."""
    has_backported_fix = (3, 44, 6) <= version < (3, 45, 0) or (3, 50, 7) <= version < (3, 51, 0)
    return has_backported_fix or version >= (3, 51, 3)


def format_file_uri(path: PurePath) -> str:
    """Return the URI of the absolute `path`, with the empty authority that SQLite requires.

    `Path.as_uri` makes the server of a UNC path the authority, and imports `ssl` on Python 3.14.
    """
    escaped = "".join(
        chr(byte) if 32 < byte < 127 and byte not in b"%?#" else f"%{byte:02X}"
        for byte in os.fsencode(path.as_posix())
    )
    return f"file:///{escaped.removeprefix('/')}"


def make_not_a_store_error(store: object) -> StorageError:
    return NotAStore(f"{store} is not a Colibri store; it was not modified.")


def translate_error(error: Exception, store: object) -> ColibriError:
    code = _get_error_code(error)
    if code in (_BUSY, _PROTOCOL):
        return Busy(f"{store} is locked by another process; try again.")
    if code == _NOTADB:
        return make_not_a_store_error(store)
    if (
        code in (_CORRUPT, _TOOBIG)
        or not isinstance(error, sqlite3.Error)
        or str(error).startswith(_CORRUPTION_MESSAGES)
    ):
        return DamagedStore(f"{store} is corrupt ({error}); run `colibri verify`.")
    return StorageError(
        f"Cannot use {store} ({error}); check free disk space and file permissions."
    )


def is_io_error(error: BaseException | None) -> bool:
    return _get_error_code(error) == _IOERR


def _get_error_code(error: BaseException | None) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF
