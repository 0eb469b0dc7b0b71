import os
import shutil

import pytest

import colibri
from colibri.bundles.report import NotVerified
from colibri.store.location import locate_store
from tests.support.bundles import read_contents
from tests.support.processes import start_script
from tests.support.stores import append_thoughts, execute_tampering, make_store, verify_store

EXPECTED_FILES = {"trail.db", "trail.db.anchor", "trail.db.archive"}


@pytest.fixture
def backup_dir(tmp_path):
    return tmp_path / "backups" / "monday"


@pytest.fixture
async def populated_store(db):
    async with colibri.open_log(db, bounds=colibri.ZoneBounds(hot=2, warm=6)) as log:
        records = await append_thoughts(log, 12)
        await log.retain()
        await log.erase([records[1].id], reason="asked")


@pytest.mark.parametrize("with_key", [False, True])
async def test_backup_is_self_contained(populated_store, db, backup_dir, with_key):
    async with colibri.open_log(db, read_only=with_key) as log:
        result = await log.backup(backup_dir, with_key=with_key)
    name = os.path.basename(result.path)
    assert {path.name.replace(name, "trail.db") for path in backup_dir.iterdir()} == EXPECTED_FILES
    files = [path for path in backup_dir.rglob("*") if path.is_file()]
    assert any(b"PRIVATE+KEY" in path.read_bytes() for path in files) == with_key
    assert os.name == "nt" or not any(path.stat().st_mode & 0o077 for path in files)
    original = await read_contents(db)
    shutil.rmtree(locate_store(db).archive_dir)
    assert await read_contents(result.path) == original
    assert (await verify_store(result.path, key=result.verifier_key)).valid


async def test_backup_during_concurrent_writes_is_fully_signed(log, db, backup_dir, unblocked):
    source = """
        import sys, colibri
        with colibri.open_log_sync(sys.argv[1]) as log:
            for i in range(10**6):
                log.record_thought(type="plan", task_id="t1", agent_id="a1", content="x")
                if i == 9:
                    print("writing", flush=True)
    """
    with start_script(source, db) as child:
        assert child.stdout.readline() == "writing\n"
        result = await log.backup(backup_dir)
    report = await verify_store(result.path)
    assert report.valid
    assert report.anchored_size == report.event_count > 10
    assert (await log.verify(checkpoint=result.checkpoint)).valid


async def test_backup_that_fails_verification_is_removed(db, backup_dir):
    await make_store(db, 3)
    execute_tampering(db, "UPDATE contents SET body = 'x' WHERE seq = 2")
    async with colibri.open_log(db) as log:
        with pytest.raises(NotVerified, match="Event 2"):
            await log.backup(backup_dir)
    assert not list(backup_dir.iterdir())


@pytest.mark.sqlite
async def test_backup_does_not_overwrite_existing_files(populated_store, log, db, backup_dir):
    await log.backup(backup_dir)
    for occupied_dir in backup_dir, db.parent:
        with pytest.raises(colibri.Conflict):
            await log.backup(occupied_dir)
    (backup_dir / "trail.db").unlink()
    with pytest.raises(colibri.Conflict):
        await log.backup(backup_dir)
    assert (backup_dir / "trail.db.anchor" / "checkpoint").exists()
    assert (await log.verify()).valid


@pytest.mark.sqlite
@pytest.mark.parametrize("rename_target", ["trail.db.archive", "trail.db.anchor", "trail.db"])
async def test_killed_backup_leaves_no_store_and_a_rerun_completes(
    populated_store, db, backup_dir, rename_target
):
    source = """
        import os, sys, colibri
        def exit_before_rename(event, args):
            if event == "os.rename" and os.path.basename(args[1]) == sys.argv[3]:
                os._exit(9)
        sys.addaudithook(exit_before_rename)
        with colibri.open_log_sync(sys.argv[1]) as log:
            log.backup(sys.argv[2], with_key=True)
    """
    with start_script(source, db, backup_dir, rename_target) as child:
        assert child.wait() == 9
    with pytest.raises(colibri.NotFound):
        await verify_store(backup_dir / "trail.db")
    async with colibri.open_log(db) as log:
        assert (await verify_store((await log.backup(backup_dir)).path)).valid
    assert {path.name for path in backup_dir.iterdir()} == EXPECTED_FILES
    assert not (backup_dir / "trail.db.anchor" / "key").exists()
