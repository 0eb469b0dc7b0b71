"""Apply and inspect the numbered SQL migrations."""

import re
from functools import cache
from pathlib import Path

from colibri.core.errors import NewerFormat
from colibri.store.connection import Connection

_PACKAGE_DIRECTORY = Path(__file__).parent.parent
FORMAT_1_VERSION = 3
"""The schema version of format 1, which can be read without a migration."""


@cache
def _list_migrations(subdirectory: str) -> list[Path]:
    # migrations/ is inside the package in a wheel, and at the top level in a checkout.
    packaged = _PACKAGE_DIRECTORY / "migrations"
    directory = packaged if packaged.is_dir() else _PACKAGE_DIRECTORY.parent / "migrations"
    return sorted(path for path in (directory / subdirectory).iterdir() if path.suffix == ".sql")


@cache
def _read_statements(migration: Path) -> list[str]:
    """Split `migration` into statements at each semicolon that ends a line."""
    sql = re.sub(r"--.*", "", migration.read_text(encoding="utf-8"))
    return [statement.strip() for statement in re.split(r";\s*\n", sql) if statement.strip()]


def get_latest_version(conn: Connection) -> int:
    return len(_list_migrations(conn.migrations))


def read_supported_version(conn: Connection) -> int:
    """Return the schema version (0 if empty). Raise NewerFormat if it is unsupported."""
    version = conn.read_schema_version()
    if version > (latest := get_latest_version(conn)):
        raise NewerFormat(
            f"{conn.store} has schema version {version}, latest supported is {latest}"
        )
    return version


def has_mac_column(conn: Connection) -> bool:
    """Return whether the store has format 2. Another process can migrate it at any time."""
    if not conn.has_mac_column:
        conn.has_mac_column = conn.read_schema_version() > FORMAT_1_VERSION
    return conn.has_mac_column


def apply_migrations(conn: Connection, target_version: int | None = None) -> int:
    """Apply pending migrations in the caller's transaction. Return the previous version."""
    version = read_supported_version(conn)
    pending = _list_migrations(conn.migrations)[version:target_version]
    for migration in pending:
        for statement in _read_statements(migration):
            conn.query(statement)
    if pending:  # last, because a published PostgreSQL table needs its primary key first
        conn.set_schema_version(version + len(pending))
    return version


def list_statements(conn: Connection, version: int | None = None) -> list[str]:
    """Return the statements of the migrations up to `version`, by default of all."""
    migrations = _list_migrations(conn.migrations)[:version]
    return [sql for path in migrations for sql in _read_statements(path)]


def list_table_statements(conn: Connection, table: str, version: int | None = None) -> list[str]:
    """Return the migration statements up to `version` that create, index or alter `table`."""
    pattern = re.compile(rf"\w+ (TABLE|INDEX ON) {table}\b")
    return [*filter(pattern.match, list_statements(conn, version))]


def recreate_table(conn: Connection, table: str, name: str) -> None:
    """Replace the table `name` with an empty one that has the latest definition of `table`."""
    create_pattern = re.compile(rf"(CREATE (?:VIRTUAL )?TABLE ){table}\b")
    *_, definition = filter(create_pattern.match, list_statements(conn))
    conn.query(f"DROP TABLE IF EXISTS {name}")
    conn.query(create_pattern.sub(rf"\g<1>{name}", definition, count=1))
