"""Rows that Colibri did not write are never signed, and never take effect."""

import gzip
import shutil
from pathlib import Path

import pytest

import colibri
from colibri.core.notes import SigningKey
from colibri.retention.holds import Holds
from colibri.store.location import locate_store
from tests.support.hooks import make_call_payload, run_hook
from tests.support.postgres import is_postgres
from tests.support.processes import run_cli
from tests.support.stores import (
    connect_database,
    execute_tampering,
    get_finding_kinds,
    insert_forged_event,
    make_store,
    record_thought,
    verify_store,
)

FORGED_EVENTS = {
    "erasure": {"first_seq": 1, "last_seq": 2, "count": 2, "task_id": "t1"},
    "release": {"task_id": "t1"},
    "key": {"verifier_key": str(SigningKey("colibri/forged").verifier)},
    "loss": {"cause": "truncated"},
    "unauthenticated": {"first_seq": 1},
}


async def make_held_store(db):
    records = await make_store(db, 2)
    async with colibri.open_log(db) as log:
        await log.hold(task_id="t1", reason="an audit")
        return records, await log.checkpoint()


@pytest.mark.slow
@pytest.mark.parametrize("kind", FORGED_EVENTS)
async def test_forged_event_is_reported_and_never_takes_effect(db, kind, tmp_path):
    records, saved = await make_held_store(db)
    seq = insert_forged_event(db, kind=kind, **FORGED_EVENTS[kind])
    assert get_finding_kinds(await verify_store(db)) == {"unauthenticated"}
    async with colibri.open_log(db) as log:
        await record_thought(log, task_id="t2")
        report = await log.verify(checkpoint=saved.checkpoint, key=saved.verifier_key)
        assert get_finding_kinds(report) == {"unauthenticated"}
        with pytest.raises(colibri.NotAnchored, match="MAC"):
            await log.export(tmp_path / "all.jsonl")
        await log.acknowledge("an administrator's experiment")
        await log.retain()
        with pytest.raises(colibri.Forbidden, match="hold"):
            await log.erase([records[0].id], reason="asked")
        assert (await log.get_record(records[0].id)).content == records[0].content
        await log.export(tmp_path / "all.jsonl")
        await log.export(tmp_path / "t2.jsonl", tasks=["t2"])
        backup = await log.backup(tmp_path / "backup")
    await colibri.import_bundle(tmp_path / "all.jsonl", tmp_path / "new.db", key=saved.verifier_key)
    reports = [
        await verify_store(address, key=saved.verifier_key)
        for address in (db, backup.path, tmp_path / "new.db")
    ]
    assert [report.erased_count for report in reports] == [0, 0, 0]
    for name in "all.jsonl", "t2.jsonl":
        reports.append(await colibri.verify_bundle(tmp_path / name, key=saved.verifier_key))
    for report in reports:
        assert report.valid, report.findings
        notices = [(notice.kind, notice.first_seq) for notice in report.notices]
        assert notices == [("unauthenticated", seq), ("loss", None)]


async def test_forged_erasure_does_not_account_for_deleted_content(db, tmp_path):
    await make_store(db, 2)
    note = (locate_store(db).anchor_dir / "checkpoint").read_text("utf-8")
    insert_forged_event(db, kind="erasure", **FORGED_EVENTS["erasure"])
    execute_tampering(db, "DELETE FROM contents WHERE seq IN (1, 2)")
    async with colibri.open_log(db, read_only=True, anchor_dir=tmp_path / "none") as log:
        assert get_finding_kinds(await log.verify(checkpoint=note)) == {"missing"}
    async with colibri.open_log(db) as log:
        await log.acknowledge("content was deleted")
        assert get_finding_kinds(await log.verify()) == {"missing"}


async def test_hiding_the_logged_range_in_the_projections_changes_nothing(db):
    records, _ = await make_held_store(db)
    insert_forged_event(db, kind="erasure", **FORGED_EVENTS["erasure"])
    async with colibri.open_log(db) as log:
        await record_thought(log, task_id="t2")
    for table in "marker_events", "marker_heads":
        execute_tampering(db, f"DELETE FROM {table} WHERE key = 'unauthenticated'")
    assert "unauthenticated" in get_finding_kinds(await verify_store(db, "t1"))
    async with colibri.open_log(db) as log:
        await log.acknowledge("found")
        assert (await log.get_record(records[0].id)).content == records[0].content


async def test_signed_erasure_under_a_hold_is_a_finding(db, tmp_path, monkeypatch):
    records, saved = await make_held_store(db)
    monkeypatch.setattr(Holds, "apply_entry", lambda self, entry: None)
    async with colibri.open_log(db) as log:
        await log.erase([records[0].id], reason="ignores the hold")
        await log.export(tmp_path / "all.jsonl")
        with pytest.raises(colibri.ColibriError, match="while the hold"):
            await log.export(tmp_path / "t1.jsonl", tasks=["t1"])
    for report in (
        await verify_store(db),
        await verify_store(db, "t1"),
        await colibri.verify_bundle(tmp_path / "all.jsonl", key=saved.verifier_key),
    ):
        assert [finding.id for finding in report.findings] == [records[0].id]


async def test_erasure_outside_a_hold_is_valid(log):
    first, second = await record_thought(log), await record_thought(log)
    await log.erase([first.id], reason="before the hold")
    await log.hold(task_id="t1", reason="an audit")
    await log.release(task_id="t1", reason="it ended")
    await log.erase([second.id], reason="after the hold")
    await log.hold(task_id="t1", reason="another audit")
    assert (await log.verify()).valid


async def test_nothing_is_erased_while_the_log_cannot_be_signed(db):
    (record,) = await make_store(db, 1)
    (locate_store(db).anchor_dir / "key").unlink()
    async with colibri.open_log(db) as log:
        with pytest.raises(colibri.NotAnchored, match="signing key"):
            await log.erase([record.id], reason="asked")
        assert await log.size() == 2


async def test_incident_outlives_the_repair_of_the_database(db):
    await make_store(db, 2)
    with connect_database(db) as conn:
        (hashes,) = conn.execute("SELECT hashes FROM events WHERE seq = 2").fetchone()
    update_sql = "UPDATE events SET hashes = ? WHERE seq = 2"
    execute_tampering(db, update_sql, [bytes(byte ^ 255 for byte in hashes)])
    assert "not signed" in run_hook(db, make_call_payload("PreToolUse"), expect=1).stderr
    execute_tampering(db, update_sql, [hashes])
    for table in "events", "contents":
        execute_tampering(db, f"DELETE FROM {table} WHERE seq > 2")
    assert "reached 6 events" in (await verify_store(db)).findings[0].message
    assert "anchor: problem" in run_cli("doctor", "--db", db, expect=2).stdout
    async with colibri.open_log(db) as log:
        assert (await log.health()).status == "degraded"
        await log.acknowledge("a session was deleted")
        assert (await log.verify()).valid


async def test_content_of_truncated_events_is_quarantined_before_an_append(db):
    records = await make_store(db, 1) + await make_store(db, 2, tasks=("t2",))
    execute_tampering(db, "DELETE FROM events WHERE seq > 1")
    run_hook(db, make_call_payload("PreToolUse"), expect=1)
    async with colibri.open_log(db) as log:
        paths = (await log.acknowledge("the log was cut")).set_aside
        assert (await log.verify()).valid
    text = b"".join(gzip.decompress(Path(path).read_bytes()) for path in paths).decode()
    assert [record.content in text for record in records[1:]] == [True, True]


async def test_loss_of_signed_events_starts_an_origin_that_the_old_key_verifies(db, tmp_path):
    (record,) = await make_store(db, 1)
    async with colibri.open_log(db) as log:
        old = await log.checkpoint()
        await record_thought(log)
    execute_tampering(db, "DELETE FROM events WHERE seq > 1")
    trust = {"key": old.verifier_key, "checkpoint": old.checkpoint}
    async with colibri.open_log(db) as log:
        new = await log.acknowledge("the log was cut")
        assert new.checkpoint.splitlines()[0] != old.checkpoint.splitlines()[0]
        link = [event.fields async for event in log.follow(live=False)][-1]
        assert (link.previous_origin, link.previous_size) == (old.checkpoint.splitlines()[0], 3)
        report = await log.verify(**trust)
        assert (report.valid, report.anchored_size) == (True, new.size)
        await log.export(tmp_path / "all.jsonl")
    assert (await colibri.verify_bundle(tmp_path / "all.jsonl", **trust)).valid
    (tmp_path / "proof.json").write_text(run_cli("prove", record.id, "--json", "--db", db).stdout)
    assert (await colibri.verify_bundle(tmp_path / "proof.json", key=old.verifier_key)).valid


@pytest.mark.sqlite
async def test_copying_the_file_key_alone_resumes_signing(db, tmp_path):
    await make_store(db, 2)
    async with colibri.open_log(db) as log:
        backup = await log.backup(tmp_path / "backup")
    shutil.copy(locate_store(db).anchor_dir / "key", f"{backup.path}.anchor")
    await make_store(backup.path, 1)
    report = await verify_store(backup.path)
    assert (report.valid, report.anchored_size, report.notices) == (True, 4, [])


async def test_resetting_the_schema_version_does_not_authenticate_a_logged_range(db):
    (record,) = await make_store(db, 1)
    insert_forged_event(db, kind="erasure", **FORGED_EVENTS["erasure"])
    async with colibri.open_log(db) as log:
        await log.acknowledge("found")
    with connect_database(db) as conn:
        conn.execute("ALTER TABLE events DROP COLUMN mac")
        conn.execute(
            "UPDATE colibri SET version = 3" if is_postgres(db) else "PRAGMA user_version=3"
        )
    async with colibri.open_log(db, read_only=True) as log:
        assert (await log.get_record(record.id)).content == record.content
        assert (await log.verify()).notices[0].kind == "unauthenticated"
