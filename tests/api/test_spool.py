import os
import shutil

import pytest

import colibri
from colibri.store import spool
from colibri.store.location import locate_store
from tests.support.hooks import capture_payloads, make_payload, read_sessions_and_actions
from tests.support.processes import hold_write_lock, run_cli, run_cli_json


def spool_two_events(db):
    capture_payloads(db, make_payload("SessionStart"))
    with hold_write_lock(db):
        capture_payloads(db, make_payload("UserPromptSubmit"), make_payload("SessionEnd"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    ["export -o out", "report --session s1 -o out", "backup out", "checkpoint", "prove 2"],
)
def test_evidence_commands_record_spooled_events_first(db, tmp_path, command):
    spool_two_events(db)
    assert "spool" not in run_cli(*command.split(), "--db", db, cwd=tmp_path).stderr
    assert len(read_sessions_and_actions(db)[0]) == 3


async def test_bundle_and_backup_contain_spooled_events(db, tmp_path):
    spool_two_events(db)
    async with colibri.open_log(db) as log:
        await log.export(tmp_path / "all.jsonl")
    assert (tmp_path / "all.jsonl").read_text().count("UserPromptSubmit") >= 1
    with hold_write_lock(db):
        capture_payloads(db, make_payload("Stop", session="s2"))
    async with colibri.open_log(db) as log:
        backup = await log.backup(tmp_path / "copy")
    assert len(read_sessions_and_actions(backup.path)[0]) == 4


async def test_evidence_from_a_locked_store_warns(db, caplog):
    spool_two_events(db)
    with hold_write_lock(db):
        async with colibri.open_log(db, busy_timeout=0.3) as log:
            await log.checkpoint()
    assert "2 captured events wait" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("command", ["log --json", "sessions", "verify"])
def test_reads_say_what_is_spooled(db, command):
    spool_two_events(db)
    assert run_cli(*command.split(), "--db", db).stderr.count("2 captured events wait") == 1
    assert len(spool.list_files(locate_store(db))) == 2


def test_moved_store_takes_over_its_fallback_spool_but_a_copy_does_not(tmp_path):
    (old := tmp_path / "old").mkdir()
    (old / "trail.db.spool").touch()  # not a directory, so the fallback is used
    spool_two_events(old / "trail.db")
    shutil.copytree(old, tmp_path / "copy")
    assert spool.list_files(locate_store(tmp_path / "copy/trail.db")) == []
    os.rename(old, tmp_path / "new")
    db = tmp_path / "new/trail.db"
    assert run_cli_json("doctor", "--db", db, "--flush")["flushed_count"] == 2
    assert len(read_sessions_and_actions(db)[0]) == 3
