"""Resolve the location of a store's database and its anchor, archive and spool directories."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from colibri.core.errors import Forbidden, InvalidParams, NotFound, SharedFilesystem
from colibri.core.zones import DEFAULT_BOUNDS, ZoneBounds
from colibri.store.files import FilePath, resolve_path
from colibri.store.filesystems import find_shared_filesystem

if TYPE_CHECKING:
    from colibri.store.address import Address


class Store(msgspec.Struct, frozen=True, kw_only=True):
    """The location and options of a store. It is picklable, for worker processes."""

    address: str
    """A path, or a `postgresql://` address without its password."""
    anchor_dir: Path
    archive_dir: Path
    spool_dir: Path
    read_only: bool = False
    bounds: ZoneBounds = DEFAULT_BOUNDS
    is_private: bool = False
    """No other process uses the path, so the database may be written on any file system."""
    postgres: "Address | None" = None

    def __str__(self) -> str:
        """Return the address, which contains no secrets, for use in messages."""
        return self.address

    def make_not_found_error(self) -> NotFound:
        return NotFound(f"There is no store at {self}; check --db or COLIBRI_DB.")

    def check_filesystem(self) -> None:
        """Raise SharedFilesystem if writing the database could overwrite another's commits."""
        if self.postgres or self.is_private:
            return
        if filesystem := find_shared_filesystem(Path(self.address)):
            raise SharedFilesystem(
                f"{self} is on a network or shared file system ({filesystem}), where SQLite loses "
                "commits, so it is not written. Set COLIBRI_DB to a path on a local disk or a "
                "Docker volume, or share the log through `colibri serve --http` or PostgreSQL."
            )

    def make_read_only_error(self) -> Forbidden:
        return Forbidden(f"{self} is open read-only; this operation requires write access.")


def locate_store(
    db: FilePath | None = None,
    *,
    anchor_dir: FilePath | None = None,
    read_only: bool = False,
    bounds: ZoneBounds | None = None,
) -> Store:
    """Resolve the store from `db`, else COLIBRI_DB, else the user data directory."""
    if db in ("", ":memory:"):
        raise InvalidParams(f"db must be a file path or a PostgreSQL address; got {db!r}.")
    if db and find_server_url(db):
        raise InvalidParams("db must name a store here; pass a server as --url or COLIBRI_URL.")
    name = os.fspath(db or os.environ.get("COLIBRI_DB") or _get_data_directory() / "trail.db")
    postgres = _parse_postgres_address(name)
    # A PostgreSQL store keeps its local directories in the user data directory.
    path = resolve_path(_get_data_directory() / "postgres" / postgres.name if postgres else name)
    archive = Path(f"{path}.archive")
    if postgres and (shared_archive_directory := os.environ.get("COLIBRI_ARCHIVE_DIR")):
        archive = resolve_path(shared_archive_directory) / postgres.schema
    anchor = anchor_dir or os.environ.get("COLIBRI_ANCHOR_DIR") or f"{path}.anchor"
    return Store(
        address=str(postgres or path),
        anchor_dir=resolve_path(anchor),
        archive_dir=archive,
        spool_dir=Path(f"{path}.spool"),
        read_only=read_only,
        bounds=bounds or _read_bounds_from_environment(),
        postgres=postgres,
    )


def find_server_url(db: FilePath | None) -> str | None:
    """Return `db` if it is an HTTP URL, or COLIBRI_URL if neither `db` nor COLIBRI_DB is set."""
    if db is None:
        return None if os.environ.get("COLIBRI_DB") else os.environ.get("COLIBRI_URL") or None
    if isinstance(db, str) and db.strip().lower().startswith(("http:/", "https:/")):
        return db
    return None


def _parse_postgres_address(name: str) -> "Address | None":
    """Parse `name` as a server address, or return None if it is a file path.

    A malformed address raises InvalidParams, so that a password never becomes a file name.
    """
    scheme, separator, _ = name.strip().partition(":/")
    is_url = separator and len(scheme) > 1 and scheme.replace("+", "").isalnum()
    if not is_url and "password=" not in name:
        return None
    from colibri.store.address import Address

    return Address(name)


def _get_data_directory() -> Path:
    from platformdirs import user_data_path

    return user_data_path("colibri", appauthor=False)


def _read_bounds_from_environment() -> ZoneBounds:
    bounds = {}
    for zone in ("hot", "warm"):
        name = f"COLIBRI_{zone.upper()}_BOUND"
        if text := os.environ.get(name):
            if not (text.isdecimal() and len(text) < 16):
                raise InvalidParams(f"{name} must be a non-negative integer; got {text!r:.80}.")
            bounds[zone] = int(text)
    return ZoneBounds(**bounds)
