"""Forged rows and reverted edits never take effect, and `acknowledge` is always a way out."""

import os

import pytest

import colibri
from colibri.api.doctor import run_diagnostics
from colibri.append.batch import hash_idempotency_key
from tests.support.hooks import capture_payloads, make_payload, run_hook
from tests.support.mcp import serve_http
from tests.support.processes import run_cli, run_cli_json
from tests.support.stores import (
    execute_tampering,
    get_finding_kinds,
    insert_forged_event,
    make_store,
    record_thought,
    verify_store,
)

THOUGHT = {"kind": "thought", "id": "x", "type": "plan", "task_id": "t1", "agent_id": "a1"}
THOUGHT |= {"prev_hash": "", "hash": "0" * 64, "chain_index": 9, "imported_at": "now"}
ACTION = {"kind": "action", "id": "x", "session_id": "s", "step_index": 0, "agent_id": "a1"}
ACTION |= {"tool": "sh", "status": "ok"}
RELABEL_SQL = "UPDATE events SET entry = replace(entry, ?, ?) WHERE seq = ?"


async def start_session(db):
    async with colibri.open_log(db) as log:
        await log.start_session("deploy", session_id="s", task_id="t1")


async def record_action(log, **fields):
    action = await log.record_action(session_id="s", agent_id="a1", tool="sh", **fields)
    return await log.get_record(action.id)


@pytest.mark.parametrize(
    "fields",
    [
        {"kind": "omen"},
        {"kind": "thought"},
        {"kind": "format", "format_version": 99},
        THOUGHT | {"hash": ""},
        THOUGHT | {"content_hash": "0" * 64},
    ],
)
async def test_invalid_row_is_accepted_after_acknowledge(db, tmp_path, fields):
    await make_store(db, 2)
    seq = insert_forged_event(db, **fields)
    async with colibri.open_log(db) as log:
        await record_thought(log)
        assert not await log.verify()
        await log.acknowledge("investigated")
        assert await log.replay()
        assert (await log.verify()).findings == []
        assert [e.seq async for e in log.follow(live=False) if not e.verified] == [seq]
        assert (await log.health()).status == "ok"
        key = (await log.export(bundle := tmp_path / "all.jsonl")).verifier_key
    await colibri.import_bundle(bundle, restored := tmp_path / "restored.db", key=key)
    report = await verify_store(restored)
    assert (report.findings, report.notices[0].first_seq) == ([], seq)


async def test_valid_content_of_an_acknowledged_row_stays_protected(db):
    await start_session(db)
    seq = insert_forged_event(db, "{}", **ACTION, content_hash=colibri.hash_content("{}"))
    async with colibri.open_log(db) as log:
        await log.acknowledge("investigated")
    execute_tampering(db, "DELETE FROM contents WHERE seq = ?", [seq])
    assert get_finding_kinds(await verify_store(db)) == {"missing"}


async def test_forged_action_neither_relabels_nor_suppresses_the_next(db):
    await start_session(db)
    key_hash = hash_idempotency_key("a1", "k")
    insert_forged_event(db, **ACTION, task_id="t2", idempotency_hash=key_hash)
    async with colibri.open_log(db) as log:
        record = await record_action(log, idempotency_key="k")
        await log.acknowledge("investigated")
        await log.merkle_finalize("s")
        assert (record.task_id, record.step_index) == ("t1", 1)
        assert await log.merkle_verify("s", record.id)
        audit = await log.merkle_audit("s")
    assert (audit.failed_count, get_finding_kinds(audit)) == (1, {"unauthenticated"})


async def test_forged_thought_has_no_proof(db):
    await make_store(db, 1)
    insert_forged_event(db, **THOUGHT)
    async with colibri.open_log(db) as log:
        await log.acknowledge("investigated")
        with pytest.raises(colibri.NotAnchored, match="unauthenticated"):
            await log.prove("x")


async def test_reverted_edit_of_a_session_start_is_reported(db):
    await start_session(db)
    execute_tampering(db, RELABEL_SQL, (b'"t1"', b'"t2"', 1))
    async with colibri.open_log(db) as log:
        await record_action(log)
    execute_tampering(db, RELABEL_SQL, (b'"t2"', b'"t1"', 1))
    assert "relied on event 1" in (await verify_store(db, "t1")).findings[0].message


async def test_erasure_under_a_hidden_hold_fails_reads_tasks_and_exports(db, tmp_path):
    (record,) = await make_store(db, 1)
    async with colibri.open_log(db) as log:
        seq = (await log.hold(task_id="t1", reason="an audit")).seq
        execute_tampering(db, RELABEL_SQL, (b'"t1"', b'"t2"', seq))
        await log.erase(record.id, reason="asked to")
    execute_tampering(db, RELABEL_SQL, (b'"t2"', b'"t1"', seq))
    async with colibri.open_log(db) as log:
        assert not (await log.get_record(record.id)).verified
        assert (await log.health()).status == "degraded"
    for table in "marker_events", "marker_heads":
        execute_tampering(db, f"DELETE FROM {table} WHERE key = 'hold'")
    async with colibri.open_log(db) as log:
        assert get_finding_kinds(await log.verify("t1")) == {"projection_drift"}
        with pytest.raises(colibri.DamagedStore, match="omits event"):
            await log.export(tmp_path / "task.jsonl", tasks=["t1"])


def test_doctor_reports_an_altered_last_capture(sqlite_db):
    capture_payloads(sqlite_db, make_payload("Stop"))
    execute_tampering(sqlite_db, "UPDATE contents SET body = replace(body, 'hook', 'fake')")
    checks = run_diagnostics(str(sqlite_db), None, flush=False, everything=False).checks
    assert [check.name for check in checks if check.status == "problem"] == ["last capture"]


@pytest.mark.slow
def test_remote_hook_is_told_of_an_incident_until_it_is_acknowledged(sqlite_db):
    db = sqlite_db
    token = run_cli_json("token", "create", "ada", "--db", db)["token"]
    with serve_http(db, "--verify-every", "off") as url:
        env = {**os.environ, "COLIBRI_URL": url, "COLIBRI_TOKEN": token}
        run_hook(db, make_payload("Stop"), env=env)
        insert_forged_event(db, kind="release", task_id="t1")
        run_hook(db, make_payload("SessionEnd"), env=env, expect=1)
        assert "not signed" in run_hook(db, make_payload("Stop"), env=env, expect=1).stderr
        run_cli("acknowledge", "--reason", "investigated", "--db", db)
        run_hook(db, make_payload("Stop"), env=env)
