import os
import stat
import subprocess
import sys
from contextlib import closing

import pytest

import colibri
from colibri.store.backends import connect
from colibri.store.connection import Timeouts
from colibri.store.location import locate_store
from colibri.store.sqlite.driver import is_wal_safe
from tests.support.processes import UNPRIVILEGED, start_script
from tests.support.stores import connect_database, make_store, record_thought, verify_store

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files")


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


async def assert_rejected(db, message):
    before = read_files(db.parent)
    for read_only in (False, True):
        with pytest.raises(colibri.StorageError, match=message):
            async with colibri.open_log(db, read_only=read_only):
                pass
    assert read_files(db.parent) == before


@pytest.mark.parametrize("content", [b"x", b"my notes\n", os.urandom(9000)], ids=len)
async def test_non_database_file_is_rejected_unmodified(db, content):
    db.write_bytes(content)
    await assert_rejected(db, "not a Colibri store")


@pytest.mark.parametrize("journal", ["delete", "wal"])
async def test_foreign_database_is_rejected_unmodified(db, journal):
    with connect_database(db) as conn:
        conn.execute(f"PRAGMA journal_mode={journal}")
        conn.execute("CREATE TABLE events (x)")
        conn.execute("PRAGMA user_version=1")
    await assert_rejected(db, "not a Colibri store")


async def test_newer_store_is_rejected_unmodified(db):
    await make_store(db, 1)
    with connect_database(db) as conn:
        conn.execute("PRAGMA user_version=999")
    await assert_rejected(db, "newer format")


async def test_directory_and_empty_path_are_rejected(tmp_path):
    for name in (tmp_path, "", ":memory:"):
        with pytest.raises(colibri.ColibriError):
            async with colibri.open_log(name):
                pass


async def test_reading_never_creates_or_changes_anything(db):
    for options in ({"read_only": True}, {"create": False}):
        with pytest.raises(colibri.NotFound):
            async with colibri.open_log(db.parent / "new" / "trail.db", **options):
                pass
    assert not list(db.parent.iterdir())
    await make_store(db, 5)
    before = read_files(db.parent)
    assert (await verify_store(db)).valid
    assert read_files(db.parent) == before


async def test_default_store_is_independent_of_the_working_directory(
    scratch_home, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    async with colibri.open_log() as log:
        assert (await log.health()).path.startswith(str(scratch_home))
    monkeypatch.setenv("COLIBRI_DB", "~/odd #name?%41.db")
    async with colibri.open_log() as log:
        await record_thought(log)
    assert (scratch_home / "odd #name?%41.db").is_file()
    assert not list(tmp_path.iterdir())


@posix
async def test_files_are_readable_by_their_owner_only(tmp_path):
    async with colibri.open_log(tmp_path / "new" / "trail.db") as log:
        await record_thought(log)
        await log.checkpoint()
        modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    assert {"new", "trail.db", "key"} <= modes.keys()
    assert not any(mode & 0o077 for mode in modes.values()), modes


@posix
async def test_a_store_removed_while_open_acknowledges_nothing(db):
    async with colibri.open_log(db) as log:
        await record_thought(log)
        db.unlink()
        with pytest.raises(colibri.StorageError, match="removed or replaced"):
            await record_thought(log)


@posix
@pytest.mark.parametrize("wal_suffixes", [(), ("-wal",), ("-wal", "-shm")])
async def test_a_read_only_copy_verifies(db, tmp_path, wal_suffixes):
    directory = tmp_path / "copy"
    await make_store(db, 5)
    async with colibri.open_log(db) as log:
        if wal_suffixes:
            await record_thought(log)
        names = [f"{db}{suffix}" for suffix in ("", ".anchor", *wal_suffixes)]
        directory.mkdir()
        subprocess.run(["cp", "-r", *names, directory], check=True)  # another process: locks stay
    for path in (*directory.rglob("*"), directory):
        path.chmod(0o555 if path.is_dir() else 0o444)
    source = """
        import os, sys, colibri
        assert not os.access(sys.argv[1], os.W_OK)
        with colibri.open_log_sync(sys.argv[1] + "/trail.db", read_only=True) as log:
            report = log.verify()
            print(report.valid, report.record_count)
    """
    before = read_files(directory)
    with start_script(source, directory, prefix=UNPRIVILEGED) as child:
        assert child.stdout.read().split() == ["True", "6" if wal_suffixes else "5"]
    assert read_files(directory) == before


def test_wal_is_used_only_where_it_cannot_lose_commits():
    affected = [(3, 7, 0), (3, 40, 1), (3, 44, 5), (3, 45, 0), (3, 50, 6), (3, 51, 0), (3, 51, 2)]
    assert not any(map(is_wal_safe, affected))
    assert all(map(is_wal_safe, [(3, 44, 6), (3, 50, 7), (3, 51, 3), (3, 54, 1)]))


async def test_prepare_to_write_does_not_wait_for_a_lock(sqlite_db):
    """With the connection's lock timeout, this would exceed the test timeout."""
    await make_store(sqlite_db, 1)
    timeouts = Timeouts(lock=3600)
    with connect_database(sqlite_db) as other:
        other.execute("PRAGMA journal_mode=delete")
        with closing(connect(locate_store(sqlite_db), write=True, timeouts=timeouts)) as conn:
            for statement in "BEGIN EXCLUSIVE", "BEGIN IMMEDIATE":
                other.execute(statement)
                conn.prepare_to_write()
                other.execute("ROLLBACK")
            assert conn.query("PRAGMA journal_mode") == [("delete",)]
            conn.prepare_to_write()
            assert conn.query("PRAGMA journal_mode") == [("wal",)]
