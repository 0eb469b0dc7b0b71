import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import colibri
from tests.support.bundles import get_verifier_key, record_work
from tests.support.processes import COLIBRI, ROOT, run_cli, run_cli_json
from tests.support.stores import execute_tampering, make_store, require_program, verify_store


@pytest.fixture
async def key(db, monkeypatch):
    monkeypatch.setenv("COLIBRI_DB", str(db))
    monkeypatch.chdir(db.parent)
    async with colibri.open_log(db) as log:
        await record_work(log)
        await log.start_session("clear \x1b[2J the screen", session_id="s3")
        return await get_verifier_key(log)


def test_sessions_and_seal(key):
    table = run_cli("sessions").stdout
    assert re.search(r"s1 +3 +sealed .* mend it", table)
    assert "\x1b" not in table
    assert [seal["session_id"] for seal in run_cli_json("seal", "--idle", "0s")["sealed"]] == ["s2"]
    assert run_cli_json("seal", "s2")["action_count"] == 1
    assert "either" in run_cli("seal", expect=2).stderr


def test_task_bundle_verifies_without_store(key, monkeypatch):
    Path("held").write_text(run_cli("checkpoint", "--json").stdout)
    scope = "--task", "t1", "--withhold", "#6", "--since-checkpoint", "held"
    assert key in run_cli("export", *scope, "-o", "t1.jsonl").stdout
    assert "private" not in Path("t1.jsonl").read_text("utf-8")
    monkeypatch.setenv("COLIBRI_DB", "nowhere.db")
    output = run_cli("verify-bundle", "t1.jsonl", "--key", key, "--checkpoint", "held").stdout
    assert all(part in output for part in ("Valid bundle", "withheld", "extends", "partial"))
    Path("t1.jsonl").write_bytes(Path("t1.jsonl").read_bytes().replace(b"mend", b"ruin"))
    assert run_cli_json("verify-bundle", "t1.jsonl", "--key", key, expect=1)["valid"] is False
    assert "--key" in run_cli("verify-bundle", "t1.jsonl", expect=2).stderr
    assert not Path("nowhere.db").exists()


@pytest.mark.slow
def test_import_validates_input_and_backup_rejects_corrupt_store(key, db):
    size = run_cli_json("export", "-o", "all.jsonl")["size"]
    assert "--key" in run_cli("import", "all.jsonl", "--db", "new.db", expect=2).stderr
    assert (
        run_cli_json("import", "all.jsonl", "--key", key, "--db", "new.db")["imported_count"]
        == size
    )
    thought = {"type": "plan", "task_id": "t", "agent_id": "a", "content": "c"}
    Path("t.jsonl").write_text(json.dumps(thought))
    assert "Imported 1 thought." in run_cli("import", "t.jsonl", "--db", "third.db").stdout
    Path("notes.txt").write_text("no records")
    assert "line 1" in run_cli("import", "notes.txt", "--db", "fourth.db", expect=2).stderr
    assert not Path("fourth.db").exists()
    execute_tampering(db, "UPDATE contents SET body = 'x' WHERE seq = 1")
    assert "no backup was made" in run_cli("backup", "safe", expect=1).stdout


@pytest.mark.parametrize("heading", ["Restore with the key", "Restore without the key"])
async def test_documented_restore_procedure_yields_valid_store(tmp_path, heading):
    page = (ROOT / "docs" / "backup.md").read_text("utf-8")
    steps = re.search(rf"## {heading}\n.*?```sh\n(.*?)```", page, re.DOTALL)[1]
    await make_store(tmp_path / "live" / "trail.db", 5)
    path = os.pathsep.join([os.path.dirname(COLIBRI), os.environ["PATH"]])
    shell = require_program(shutil.which("sh"), "sh")
    subprocess.run(
        [shell, "-ec", steps], cwd=tmp_path, env={**os.environ, "PATH": path}, check=True
    )
    await make_store(restored := tmp_path / "restored" / "trail.db", 1)
    report = await verify_store(restored)
    assert (report.valid, report.record_count, report.anchored_size) == (
        True,
        6,
        report.event_count,
    )
    assert [notice.kind for notice in report.notices] == ["key"] * ("without" in heading)
