"""Servers that share a database but no file system."""

import asyncio
import shutil
from contextlib import closing

import httpx2
import pytest

import colibri
from colibri.ingest.hook_recording import parse_payload
from colibri.ingest.recorder import LocalSink, Recorder
from colibri.store import spool
from colibri.store.location import locate_store
from tests.support.hooks import make_payload
from tests.support.mcp import connect_http, serve_http
from tests.support.processes import run_cli, run_cli_json
from tests.support.stores import (
    append_thoughts,
    connect_database,
    copy_commit_key,
    execute_tampering,
    get_finding_kinds,
    make_store,
    record_thought,
    verify_store,
)
from tests.support.waiting import wait_until, wait_until_async


@pytest.fixture
def open_on_machine(postgres_db, tmp_path, monkeypatch):
    """Return a function that opens the log with the named machine's data directory."""

    signer_anchor_dirs = []

    def open_log_as(name, **options):
        monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / name))
        anchor_dir = locate_store(postgres_db).anchor_dir
        if name in ("signer", "new"):
            signer_anchor_dirs.append(anchor_dir)
        elif signer_anchor_dirs:
            copy_commit_key(signer_anchor_dirs[-1], anchor_dir)
        return colibri.open_log(postgres_db, **options)

    return open_log_as


async def test_one_machine_signs_and_the_others_serve_it(open_on_machine, postgres_db, tmp_path):
    async with open_on_machine("signer") as signer, open_on_machine("other") as other:
        record = await record_thought(other)
        proof = await other.prove(record.id)
        assert proof.checkpoint == (await signer.checkpoint()).checkpoint
        assert (await other.get_record(record.id)).verified
        assert (await other.health()).status == "ok"
        report = await other.verify()
        assert (report.valid, report.anchored_size) == (True, 2)
        assert "signer" in report.message
        assert "signer" in run_cli("verify", "--db", postgres_db).stdout
        assert (await signer.verify()).message is None
        assert (await other.verify(checkpoint=proof.checkpoint)).message is None
        with pytest.raises(colibri.NotAnchored, match="signer"):
            await other.export(tmp_path / "bundle.jsonl")
    assert not list((tmp_path / "other").rglob("key"))


async def test_recording_continues_while_the_signer_is_offline(open_on_machine):
    async with open_on_machine("signer") as signer:
        old = await record_thought(signer)
    async with open_on_machine("other", busy_timeout=0.2) as other:
        new = await record_thought(other)
        assert (await other.prove(old.id)).index == 1
        with pytest.raises(colibri.NotAnchored, match="signer"):
            await other.prove(new.id)
        report = await other.verify()
        assert (report.valid, report.anchored_size, report.event_count) == (True, 2, 3)
        async with open_on_machine("signer"):
            assert (await other.prove(new.id)).index == 2


async def test_signer_reports_its_missing_anchor(open_on_machine):
    async with open_on_machine("signer") as signer:
        await record_thought(signer)
    shutil.rmtree(signer.runtime.store.anchor_dir)
    async with open_on_machine("signer") as signer:
        assert get_finding_kinds(await signer.verify()) == {"unanchored"}
        with pytest.raises(colibri.NotAnchored, match="commit-key"):
            await record_thought(signer)
        await signer.acknowledge("the disk failed", new_key=True)
        await record_thought(signer)
        assert (await signer.verify()).valid


async def test_machine_with_a_replaced_commit_key_writes_nothing(open_on_machine):
    async with open_on_machine("signer") as signer, open_on_machine("other") as other:
        await record_thought(other)
        await signer.acknowledge("routine", new_key=True)
        with pytest.raises(colibri.NotAnchored, match="commit-key"):
            await record_thought(other)
        copy_commit_key(signer.runtime.store.anchor_dir, other.runtime.store.anchor_dir)
        await record_thought(other)
        assert (await signer.verify()).valid


async def test_after_a_takeover_the_old_signer_signs_nothing(open_on_machine):
    async with open_on_machine("old") as old, open_on_machine("new") as new:
        stale = await old.checkpoint()
        takeover = await new.acknowledge("the signer is gone", new_key=True)
        assert [notice.kind for notice in takeover.logged] == ["loss", "key"]
        with pytest.raises(colibri.NotAnchored, match="commit-key"):
            await record_thought(old)
        with pytest.raises(colibri.NotAnchored):
            await old.checkpoint()
        async with open_on_machine("other") as other:
            served = await other.checkpoint()
    assert served.size == 3
    assert served.verifier_key == takeover.verifier_key != stale.verifier_key


async def test_archives_require_access_to_the_archive_directory(
    open_on_machine, tmp_path, monkeypatch
):
    monkeypatch.setenv("COLIBRI_ARCHIVE_DIR", str(tmp_path / "shared"))
    async with open_on_machine("signer") as signer, open_on_machine("mounted") as mounted:
        first, _ = await append_thoughts(signer, 2)
        assert not (await signer.retain(older_than="0s")).warnings
        assert (await mounted.get_record(first.id)).content == first.content
        monkeypatch.delenv("COLIBRI_ARCHIVE_DIR")
        async with open_on_machine("apart") as unmounted:
            assert not (await unmounted.get_record(first.id)).content_available
            assert get_finding_kinds(await unmounted.verify()) == {"missing"}
            assert (await unmounted.verify(allow_offline_archives=True)).unchecked_count == 2
            with pytest.raises(colibri.ColibriError, match="missing or unreadable"):
                await unmounted.erase([first.id], reason="asked")
            await mounted.retain()
            assert (await signer.health()).status == "ok"
            await record_thought(unmounted)
            (warning,) = (await unmounted.retain(older_than="0s")).warnings
            assert "COLIBRI_ARCHIVE_DIR" in warning


async def test_migration_between_backends_preserves_the_root(sqlite_db, postgres_db, tmp_path):
    records = await make_store(sqlite_db, 20, tasks=("t1", "t\0"))
    async with colibri.open_log(sqlite_db) as log:
        await log.erase([records[0].id], reason="asked")
        await log.retain(older_than="0s")
        old, proof = await log.checkpoint(), await log.prove(records[1].id)
        await log.export(tmp_path / "bundle.jsonl")
    shutil.copytree(locate_store(sqlite_db).anchor_dir, locate_store(postgres_db).anchor_dir)
    await colibri.import_bundle(tmp_path / "bundle.jsonl", postgres_db, key=old.verifier_key)
    async with colibri.open_log(postgres_db) as log:
        assert await log.checkpoint() == old
        assert await log.prove(records[1].id) == proof
        await record_thought(log, "on PostgreSQL \0")
        await log.retain(older_than="0s")
        newer = await log.checkpoint()
        backup = await log.backup(tmp_path / "back", with_key=True)
    async with colibri.open_log(backup.path) as log:
        assert await log.checkpoint() == newer
        await record_thought(log, "on SQLite again")
    for db in postgres_db, backup.path:
        report = await verify_store(db, checkpoint=old.checkpoint, key=old.verifier_key)
        assert (report.valid, report.erased_count) == (True, 1)


@pytest.mark.slow
async def test_a_token_is_created_and_revoked_on_every_server(postgres_db, tmp_path, monkeypatch):
    def run_token_command(*args):
        return run_cli_json("token", *args, "--db", postgres_db)

    first = run_token_command("create", "early")["token"]
    with serve_http(postgres_db) as url:
        signer_anchor_dir = locate_store(postgres_db).anchor_dir
        monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "another machine"))
        rejected = run_cli("token", "create", "late", "--db", postgres_db, expect=2)
        assert "commit key" in rejected.stderr
        copy_commit_key(signer_anchor_dir, locate_store(postgres_db).anchor_dir)
        second = run_token_command("create", "late")["token"]
        async with connect_http(url, second) as agent:
            assert (await agent.record_thought(agent_id=None))["agent_id"] == "late"
        run_token_command("revoke", "late")
        with httpx2.Client(trust_env=False) as http:
            statuses = [
                http.post(
                    url.replace("/mcp", "/capture"),
                    json={"events": []},
                    headers={"authorization": f"Bearer {secret}"},
                ).status_code
                for secret in (first, second)
            ]
    assert statuses == [200, 401]
    assert not list(tmp_path.rglob("*.tokens"))


async def test_capture_session_detects_lost_calls(open_on_machine, postgres_db):
    async with open_on_machine("signer"):
        pass
    async with open_on_machine("other", read_only=True) as other:
        async with colibri.CaptureSession("work", agent_id="a1", db=postgres_db) as session:
            async with session.call("ls", {}):
                size = await other.size()
            execute_tampering(postgres_db, f"DELETE FROM events WHERE seq >= {size}")

            async def get_report_with_notices():
                report = await other.verify()
                return [report] if report.notices else []

            (report,) = await wait_until_async(get_report_with_notices)
        assert get_finding_kinds(report) == {"truncated"}


async def test_rollback_detection_continues_after_another_process_drains_the_spool(
    open_on_machine, postgres_db
):
    async with open_on_machine("signer"):
        pass
    async with open_on_machine("other", read_only=True):
        store = locate_store(postgres_db)

    def simulate_lost_call():
        with closing(Recorder(store, LocalSink(store))) as recorder:
            recorder.record_events(parse_payload(make_payload("Stop").encode(), "a1")[1].events)
            with connect_database(postgres_db) as conn:
                conn.execute("ALTER TABLE contents RENAME TO away")
                recorder.record_events(parse_payload(make_payload("Stop").encode(), "a1")[1].events)
                conn.execute("ALTER TABLE away RENAME TO contents")
            execute_tampering(postgres_db, "DELETE FROM events WHERE seq > 0")
            spool.list_files(store)[0].remove()
            wait_until(lambda: not (recorder.run_maintenance() and recorder.has_backlog))

    await asyncio.to_thread(simulate_lost_call)
    assert get_finding_kinds(await verify_store(postgres_db)) == {"truncated"}
