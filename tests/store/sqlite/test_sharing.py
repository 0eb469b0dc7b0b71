"""An SQLite store shared with programs that ignore its locking requirements."""

import sys

import pytest

import colibri
from tests.support.processes import UNPRIVILEGED, run_cli, start_script
from tests.support.stores import (
    append_thoughts,
    execute_tampering,
    make_store,
    record_thought,
    verify_store,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's file locks")


@pytest.mark.slow
@pytest.mark.parametrize(
    "read_statement",
    [
        "c = sqlite3.connect(db); c.execute('SELECT count(*) FROM events').fetchall(); c.close()",
        "[open(db + suffix, 'rb').close() for suffix in ('', '-wal', '-shm')]",
    ],
    ids=["another SQLite", "plain reads"],
)
async def test_a_host_that_opens_the_files_itself_loses_no_record(db, read_statement):
    source = f"""
        import sqlite3, sys, colibri
        db = sys.argv[1]
        with colibri.open_log_sync(db) as log:
            for _ in range(3):
                log.record_thought(type="plan", task_id="t1", agent_id="a1", content="")
                {read_statement}
                print(flush=True)
                sys.stdin.readline()
    """
    with start_script(source, db) as host:
        for iteration in range(3):
            assert host.stdout.readline() == "\n"
            run_cli("record", "--db", db, "--type", "plan", "--task", "t1", "--agent", "a2", "x")
            if iteration < 2:
                print(file=host.stdin, flush=True)
    report = await verify_store(db)
    assert (report.valid, report.record_count) == (True, 6)


async def test_a_removed_wal_acknowledges_nothing(db):
    async with colibri.open_log(db) as log:
        await record_thought(log)
        db.with_name(f"{db.name}-wal").unlink()
        with pytest.raises(colibri.StorageError, match="removed or replaced"):
            await record_thought(log)


async def test_a_store_moves_between_sqlite_versions(db):
    await make_store(db, 2)
    source = """
        import sys, colibri
        from colibri.store.sqlite.driver import sqlite3
        sqlite3.sqlite_version_info = (3, 40, 1)
        with colibri.open_log_sync(sys.argv[1], busy_timeout=0.3) as log:
            try:
                log.record_thought(type="plan", task_id="t1", agent_id="a1", content="")
                print(log.health().database)
            except colibri.Busy as error:
                print(error)
    """
    with start_script(source, db) as old:
        assert "rollback journal" in old.stdout.read()
    async with colibri.open_log(db) as log:
        assert (await record_thought(log)).seq == 4
        assert "WAL" in (await log.health()).database
        with start_script(source, db) as old:
            assert "open elsewhere in WAL mode" in old.stdout.read()


async def test_reader_without_write_permission_sees_later_writes(db):
    await make_store(db, 2)
    source = """
        import sys, colibri
        with colibri.open_log_sync(sys.argv[1], read_only=True) as log:
            while True:
                health = log.health()
                print(health.status, health.thought_count, flush=True)
                sys.stdin.readline()
    """
    db.parent.chmod(0o500)
    with start_script(source, db, prefix=UNPRIVILEGED) as auditor:
        assert auditor.stdout.readline() == "ok 2\n"
        db.parent.chmod(0o700)
        await make_store(db, 300)
        db.parent.chmod(0o500)
        print(file=auditor.stdin, flush=True)
        assert auditor.stdout.readline() == "ok 302\n"
    db.parent.chmod(0o700)


async def test_an_open_log_sees_that_a_replay_has_restored_a_table(db):
    await make_store(db, 2)
    execute_tampering(db, "DROP TABLE lookups")
    async with colibri.open_log(db) as log:
        assert (await log.health()).status == "degraded"
        await log.replay()
        assert (await log.health()).status == "ok"


@pytest.mark.slow
async def test_closing_stops_a_job_and_signs_what_it_wrote(db):
    async with colibri.open_log(db) as log:
        await append_thoughts(log, 20_000)
        steps = log.retain_stream()
        while await log.size() == 20_001:
            await anext(steps)
    with pytest.raises(colibri.StorageError, match="closed"):
        await anext(steps)
    report = await verify_store(db)
    assert report.valid
    assert report.anchored_size == report.event_count
