"""No read or scoped verification passes what was altered with SQL, and health follows."""

import os
import shutil
import subprocess
import sys

import pytest

import colibri
from colibri.query.records import get_record
from colibri.store.location import locate_store
from tests.support.stores import (
    append_thoughts,
    execute_tampering,
    get_finding_kinds,
    make_store,
    record_thought,
    verify_store,
)

ALTER_SQL = "UPDATE contents SET body = replace(body, 'Do not', 'Please')"


@pytest.fixture
async def thought(db):
    """Return a thought of sealed session s1 and task t1, which also has an action."""
    async with colibri.open_log(db) as log:
        async with log.session("Do not rush", session_id="s1", task_id="t1", agent_id="a") as s:
            await s.record_action(tool="Bash", input="Do not push")
            record = await s.record_thought(type="decision", content="Do not deploy")
        await log.hold(task_id="t1", reason="Do not erase")
        await append_thoughts(log, 5, tasks=("t2",))
    return record


async def test_altered_content_is_withheld_by_every_read(db, thought):
    execute_tampering(db, ALTER_SQL)
    async with colibri.open_log(db, read_only=True) as log:
        results = [
            await log.get_record(thought.id),
            *(await log.list_records(task_id="t1", kind="all")).records,
            *(await log.search("deploy")).records,
            *(await log.thought_tree("t1")).nodes,
            await log.get_session("s1"),
            *await log.list_holds(),
        ]
        assert [result.verified for result in results] == [False] * 7
        assert "Please" not in repr(results)
        assert all(record.verified for record in (await log.list_records(task_id="t2")).records)
        assert (await log.get_record(thought.id, include_altered=True)).content == "Please deploy"
        with pytest.raises(colibri.DamagedStore):
            await anext(log.follow(after=thought.seq - 1))


async def test_health_is_degraded_until_full_verification_passes(db, thought, log, caplog):
    assert (await log.get_record(thought.id)).verified
    execute_tampering(db, f"{ALTER_SQL} WHERE seq = {thought.seq}")
    await log.list_records(task_id="t1")
    assert [record.levelname for record in caplog.records] == ["ERROR"]
    execute_tampering(db, "UPDATE contents SET body = replace(body, 'Please', 'Do not')")
    assert (await log.verify("t1")).valid
    assert (await log.health()).status == "degraded"
    assert (await log.verify()).valid
    assert (await log.health()).status == "ok"


async def test_record_without_anchor_is_returned_and_marked(db, thought):
    shutil.rmtree(locate_store(db).anchor_dir)
    async with colibri.open_log(db, read_only=True) as log:
        record = await log.get_record(thought.id)
    assert (record.content, record.verified) == ("Do not deploy", False)


async def test_checkpoint_newer_than_snapshot_is_no_failure(db, thought, log):
    def read_after_later_write(reader):
        with reader.snapshot():
            yield None
            yield get_record(reader, thought.id)

    job = log.runtime.run_job(read_after_later_write)
    await anext(job)
    await record_thought(log)
    await log.checkpoint()
    assert [record.verified async for record in job] == [True]


@pytest.mark.sqlite
async def test_commands_exit_1_and_only_show_prints_altered_text(db, thought):
    execute_tampering(db, ALTER_SQL)
    for arguments in ["log"], ["search", "deploy"], ["sessions"], ["show", thought.id]:
        command = [sys.executable, "-m", "colibri", *arguments, "--db", str(db)]
        result = subprocess.run(command, capture_output=True, text=True)
        assert (result.returncode, "Please" in result.stdout) == (1, arguments[0] == "show")


@pytest.mark.sqlite
@pytest.mark.parametrize("command", ["tasks", "sessions", "usage"])
async def test_table_marks_what_is_not_verified(db, thought, command):
    execute_tampering(db, "UPDATE events SET entry = replace(entry, 'Z\"', 'z\"') WHERE seq > 0")
    arguments = [sys.executable, "-m", "colibri", command, "--db", str(db)]
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert (result.returncode, "NOT VERIFIED" in result.stdout) == (1, True)


async def test_deleted_index_row_hides_no_action(db, thought):
    execute_tampering(db, "DELETE FROM lookups WHERE key = 'actions:t1'")
    assert get_finding_kinds(await verify_store(db, "t1")) == {"projection_drift"}
    execute_tampering(db, f"{ALTER_SQL} WHERE seq = {thought.seq - 1}")
    assert "altered" in get_finding_kinds(await verify_store(db, "t1"))
    assert (await verify_store(db, "t2")).valid


async def test_reused_session_id_fails_task_and_session(db, thought):
    for table in "session_events", "session_heads":
        execute_tampering(db, f"DELETE FROM {table}")
    async with colibri.open_log(db) as log:
        async with log.session("again", session_id="s1", task_id="t1", agent_id="a") as session:
            action = await session.record_action(tool="Bash")
        await log.replay()
        assert "bad_link" in get_finding_kinds(await log.verify("t1"))
        assert (await log.merkle_audit("s1")).integrity == "COMPROMISED"
        assert not (await log.merkle_verify("s1", action.id)).valid


@pytest.mark.parametrize(
    "sql", [ALTER_SQL, "UPDATE events SET entry = replace(entry, 'Bash', 'Read')"]
)
async def test_repeated_verification_checks_its_scope_again(db, thought, log, sql):
    assert (await log.verify("t1")).record_count == 1
    await record_thought(log)
    report = await log.verify("t1")
    assert (report.valid, report.record_count) == (True, 2)
    execute_tampering(db, sql)
    assert "altered" in get_finding_kinds(await log.verify("t1"))


@pytest.mark.sqlite
async def test_emptied_search_index_is_a_finding(db, log):
    await append_thoughts(log, 300)
    await log.search("plan")
    assert (await log.verify()).valid
    execute_tampering(db, "INSERT INTO search (search) VALUES ('delete-all')")
    assert [finding.place for finding in (await log.verify()).findings] == ["table search"]
    await log.replay()
    assert (await log.verify()).valid


async def test_read_only_log_follows_replaced_and_deleted_file(sqlite_db, tmp_path):
    await make_store(sqlite_db, 2)
    await make_store(tmp_path / "other.db", 9)
    async with colibri.open_log(sqlite_db, read_only=True) as log:
        size = await log.size()
        os.replace(tmp_path / "other.db", sqlite_db)
        assert await log.size() == size + 7
        sqlite_db.unlink()
        with pytest.raises(colibri.NotFound, match="is missing, but the checkpoint"):
            await log.size()
    with pytest.raises(colibri.NotFound, match="is missing, but the checkpoint"):
        async with colibri.open_log(sqlite_db, create=False):
            pass


async def test_altered_reason_is_withheld_from_notices(db, thought, log):
    await log.acknowledge("Do not worry", new_key=True)
    execute_tampering(db, f"{ALTER_SQL} WHERE seq > {await log.size() - 2}")
    assert [notice.reason for notice in (await log.verify("t2")).notices] == [None]
