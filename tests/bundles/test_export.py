import json
import os
import shutil

import pytest

import colibri
from colibri.api.evidence import verify_bundle
from colibri.store.location import locate_store
from tests.support.bundles import (
    AWKWARD,
    get_verifier_key,
    read_bundle_entries,
    read_bundle_lines,
    record_work,
)
from tests.support.stores import append_thoughts, execute_tampering, record_thought
from tests.support.waiting import wait_until_async


@pytest.fixture
def file(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "bundle.jsonl"


async def export_and_verify(log, file, **scope):
    await log.export(file, **scope)
    report = await verify_bundle(file, key=await get_verifier_key(log))
    assert report.valid, report.findings
    return report


def get_completeness(report):
    return {t.task_id: t.complete for t in report.tasks} | {
        s.session_id: s.complete for s in report.sessions
    }


async def test_whole_store_export_is_complete(log, file, unblocked):
    await record_work(log)
    report = await export_and_verify(log, file)
    assert report.event_count == report.size == await log.size()
    assert all(get_completeness(report).values())
    assert len(get_completeness(report)) == 5
    assert AWKWARD in [line.get("content") for line in read_bundle_lines(file)]
    assert os.name == "nt" or file.stat().st_mode & 0o077 == 0


async def test_task_export_excludes_other_data(log, file):
    await record_work(log)
    await log.hold(task_id="other-task", reason="other-hold")
    await log.erase(session_id="other-session", reason="other-reason")
    report = await export_and_verify(log, file, tasks=["t1"])
    assert "other" not in file.read_text("utf-8")
    assert (report.record_count, report.action_count) == (3, 2)
    assert get_completeness(report) == {"t1": True, "s1": False, "s2": False}


async def test_session_export_includes_continuations(log, file):
    await record_work(log)
    report = await export_and_verify(log, file, sessions=["s1"])
    assert get_completeness(report) == {"s1": True, "s2": True, "t1": False, "other-task": False}
    assert report.sessions[0].root_hash == (await log.merkle_root("s1")).root_hash
    assert "other-content" not in file.read_text("utf-8")
    report = await export_and_verify(
        log, file, tasks=["t1", "other-task"], sessions=["other-session"]
    )
    assert report.event_count == report.size


@pytest.mark.slow
async def test_gap_proofs_verify_at_every_small_tree_size(log, file):
    for i in range(18):
        await record_thought(log, task_id=f"t{i}")
        for j in {0, i // 2, i}:
            assert (await export_and_verify(log, file, tasks=f"t{j}")).event_count == 2


async def test_time_range_selects_records(log, file):
    records = []

    async def append_and_check_timestamps():
        records.append(await record_thought(log))
        return len({record.timestamp for record in records}) >= 3

    await wait_until_async(append_and_check_timestamps)
    middle = sorted({record.timestamp for record in records})[1]
    report = await export_and_verify(log, file, since=middle, until=middle)
    assert [e["id"] for e in read_bundle_entries(file)[1:]] == [
        r.id for r in records if r.timestamp == middle
    ]
    assert get_completeness(report) == {"t1": False}


async def test_withheld_content_is_declared_in_statement(log, file):
    ids = await record_work(log)
    report = await export_and_verify(log, file, tasks=["t1"], withhold=[ids["member"]])
    assert "private" not in file.read_text("utf-8")
    assert (report.withheld_count, report.scope.withheld) == (1, (ids["member"],))
    assert ids["member"] in read_bundle_lines(file)[-1]["statement"]
    report = await export_and_verify(log, file, no_content=True)
    assert report.scope.no_content
    assert not any("content" in line for line in read_bundle_lines(file))


async def test_export_handles_every_content_state(db, file):
    async with colibri.open_log(db, bounds=colibri.ZoneBounds(hot=2, warm=6)) as log:
        records = await append_thoughts(log, 24, ["t1", "t2"])
        await log.retain()
        await log.erase([records[0].id, records[14].id, records[22].id], reason="asked")
        states = {(await log.get_record(record.id)).content_state for record in records}
        assert states == {"plain", "compressed", "archived", "erased"}
        report = await export_and_verify(log, file, tasks=["t1"])
        assert (report.record_count, report.erased_count) == (12, 3)
        contents = {line.get("content") for line in read_bundle_lines(file)}
        assert [i for i in range(0, 24, 2) if records[i].content not in contents] == [0, 14, 22]
        assert (await export_and_verify(log, file, tasks=["t2"])).event_count == 13
        shutil.rmtree(locate_store(db).archive_dir)
    async with colibri.open_log(db) as log:
        with pytest.raises(colibri.DamagedStore, match=r"archive.*--no-content"):
            await log.export(file)
        assert (await export_and_verify(log, file, no_content=True)).erased_count == 3


@pytest.mark.slow
async def test_concurrent_erasure_is_applied(log, file):
    records = await append_thoughts(log, 4200)
    updates = log.export_stream(file, tasks=["t1"])
    assert (await anext(updates)).done < records[-1].seq
    await log.erase([records[-1].id], reason="meanwhile")
    await record_thought(log, "later")
    assert [update async for update in updates][-1].record_count == 4201
    report = await verify_bundle(file, key=await get_verifier_key(log))
    assert (report.valid, report.erased_count) == (True, 1)


@pytest.mark.slow
async def test_large_content_is_split_into_chunks(log, file):
    await append_thoughts(log, 3000, ["small"])
    await log.record_thoughts([colibri.NewThought("plan", "t1", "a1", "\x00" * 2**20)] * 4)
    assert (await export_and_verify(log, file, tasks=["t1"])).record_count == 4


async def test_notices_are_exported_despite_edited_index(db, file):
    async with colibri.open_log(db) as log:
        await record_thought(log)
    shutil.rmtree(locate_store(db).anchor_dir)
    async with colibri.open_log(db) as log:
        await log.acknowledge("disk died", new_key=True)
    execute_tampering(db, "DELETE FROM marker_events WHERE key = 'loss'")
    execute_tampering(db, "DELETE FROM marker_heads WHERE key = 'loss'")
    async with colibri.open_log(db) as log:
        report = await export_and_verify(log, file, tasks=["t1"])
    assert [(n.kind, n.reason) for n in report.notices] == [
        ("loss", "disk died"),
        ("key", "disk died"),
    ]


async def test_edited_index_excludes_no_record(db, file):
    async with colibri.open_log(db) as log:
        await record_work(log)
    for table in "task_events", "chain_heads", "session_events", "session_heads", "lookups":
        execute_tampering(db, f"DELETE FROM {table}")
    async with colibri.open_log(db) as log:
        report = await export_and_verify(log, file, tasks=["t1"])
    assert (report.record_count, report.action_count) == (3, 2)


@pytest.mark.parametrize(
    "sql",
    [
        "UPDATE events SET entry = replace(entry, '\"t1\"', '\"t2\"') WHERE seq = 4",
        "DELETE FROM events WHERE seq = 4",
        "UPDATE contents SET body = 'x' WHERE seq = 4",
        "DELETE FROM contents WHERE seq = 4",
    ],
)
async def test_corrupt_store_fails_export(db, file, sql):
    async with colibri.open_log(db) as log:
        await append_thoughts(log, 4)
        await append_thoughts(log, 4, ["t2"])
    execute_tampering(db, sql)
    file.write_text("earlier")
    async with colibri.open_log(db) as log:
        with pytest.raises(colibri.DamagedStore):
            await log.export(file, tasks=["t1"])
    assert [path.read_text() for path in file.parent.iterdir()] == ["earlier"]


@pytest.mark.sqlite
async def test_rejected_export_leaves_no_file(log, db, file):
    ids = await record_work(log)
    for error, scope in [
        (colibri.NotFound, {"tasks": ["t1", "typo"]}),
        (colibri.NotFound, {"sessions": ["typo"]}),
        (colibri.NotFound, {"withhold": ["typo"]}),
        (colibri.NotFound, {"tasks": ["other-task"], "withhold": [ids["first"]]}),
        (colibri.NoRecords, {"until": "2001-01-01"}),
        (colibri.InvalidParams, {"since": "2002-01-01", "until": "2001-01-01"}),
        (colibri.InvalidParams, {"since_checkpoint": json.dumps("no note")}),
    ]:
        with pytest.raises(error):
            await log.export(file, **scope)
    for target in db, f"{db}-wal", locate_store(db).anchor_dir / "key", file.parent:
        with pytest.raises(colibri.InvalidParams):
            await log.export(target)
    updates = log.export_stream(file)
    await anext(updates)
    await updates.aclose()
    assert not list(file.parent.iterdir())
    assert (await log.verify()).valid


@pytest.mark.parametrize("half", [0, 1])
async def test_withholding_action_withholds_paired_action(log, tmp_path, half):
    await log.start_session("work", session_id="s1")
    call = {"session_id": "s1", "agent_id": "a1", "tool": "sh", "call_id": "c", "input": "okapi"}
    paired_actions = [
        await log.record_action(**call, status=status) for status in ("started", "ok")
    ]
    result = await log.export(
        file := tmp_path / "s1", sessions=["s1"], withhold=[paired_actions[half].id]
    )
    assert "okapi" not in file.read_text()
    assert "other half" in result.message
    report = await colibri.verify_bundle(file, key=result.verifier_key)
    assert report.valid
    assert report.withheld_count == 2


async def test_export_does_not_overwrite_another_store(log, tmp_path):
    await log.backup(tmp_path / "copy")
    files = {path: path.read_bytes() for path in (tmp_path / "copy").rglob("*") if path.is_file()}
    protected_paths = [path for path in files if path.suffix == ".db" or path.name == "checkpoint"]
    assert len(protected_paths) == 2
    for path in protected_paths:
        with pytest.raises(colibri.InvalidParams, match="database"):
            await log.export(path)
        assert path.read_bytes() == files[path]
