import json
import os
import shutil
import subprocess

import pytest

from colibri.store import spool
from colibri.store.location import locate_store
from tests.support.hooks import (
    capture_payloads,
    get_steps,
    make_call_payload,
    make_payload,
    read_sessions_and_actions,
    run_hook,
)
from tests.support.processes import COLIBRI, UNPRIVILEGED, hold_write_lock, run_cli, run_cli_json


def run_unprivileged(*args, input="", **environment):
    return subprocess.run(
        [*UNPRIVILEGED, COLIBRI, *map(str, args)],
        input=input,
        capture_output=True,
        text=True,
        env={**os.environ, **environment},
    )


def get_problems(db, *args, expect=2):
    checks = run_cli_json("doctor", "--db", db, *args, expect=expect)["checks"]
    return {check["name"]: check for check in checks if check["status"] == "problem"}


@pytest.mark.slow
def test_locked_store_is_reported_and_spool_drains_before_seal(db):
    capture_payloads(db, make_payload("UserPromptSubmit"))
    with hold_write_lock(db):
        assert "spooling" in run_hook(db, make_payload("SessionStart")).stdout
        run_hook(db, make_call_payload("PreToolUse"))
    status = run_cli_json("status", "--db", db)
    assert (status["status"], status["spooled_count"]) == ("degraded", 2)
    assert "--flush" in get_problems(db)["spool"]["remedy"]
    run_hook(db, make_payload("SessionEnd"))
    actions, sessions = read_sessions_and_actions(db)
    assert [(a["tool"], "spooled" in a["context"]) for a in actions] == [
        ("UserPromptSubmit", False),
        ("SessionStart", True),
        ("Bash", True),
        ("SessionEnd", False),
    ]
    assert list(sessions) == ["s1"]
    assert get_problems(db, expect=0) == {}


def test_drain_is_idempotent_and_late_event_joins_successor_session(db, tmp_path):
    store = locate_store(db)
    capture_payloads(db, make_payload("Stop"))
    with hold_write_lock(db):
        capture_payloads(db, make_payload("SessionEnd"), make_call_payload("PostToolUse"))
    shutil.copytree(store.spool_dir, tmp_path / "copy")
    assert run_cli_json("doctor", "--db", db, "--flush")["flushed_count"] == 2
    shutil.copytree(tmp_path / "copy", store.spool_dir, dirs_exist_ok=True)  # simulate a crash
    run_cli("seal", "s1", "--db", db)
    actions, sessions = read_sessions_and_actions(db)
    assert [a["session_id"] for a in actions] == ["s1", "s1", "s1.2"]
    assert sessions["s1"].sealed
    assert not spool.list_files(store)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_unwritable_directory_uses_fallback_spool(tmp_path, scratch_home):
    db, temporary = tmp_path / "store/trail.db", tmp_path / "tmp"
    capture_payloads(db, make_payload("SessionStart"))
    temporary.mkdir()

    def run_call_hook(id):
        return run_unprivileged(
            "hook", "--db", db, input=make_call_payload("PreToolUse", id), TMPDIR=str(temporary)
        )

    db.chmod(0o400)
    for directory in (db.parent, scratch_home):
        directory.chmod(0o500)
    assert run_call_hook("in-temporary").returncode == 0
    temporary.chmod(0o000)
    failed_process = run_call_hook("lost")
    assert failed_process.returncode == 1
    assert "not recorded" in failed_process.stderr
    temporary.chmod(0o700)
    scratch_home.chmod(0o700)
    assert run_call_hook("in-home").returncode == 0
    status, doctor = (
        json.loads(run_unprivileged(name, "--db", db, "--json", TMPDIR=str(temporary)).stdout)
        for name in ("status", "doctor")
    )
    assert status["spooled_count"] == 2
    assert [c["name"] for c in doctor["checks"] if c["status"] == "problem"] == ["store", "spool"]
    db.parent.chmod(0o700)
    db.chmod(0o600)
    assert run_call_hook("direct").returncode == 0
    assert [a["call_id"] for a in read_sessions_and_actions(db)[0][1:]] == [
        "in-temporary",
        "in-home",
        "direct",
    ]


def test_foreign_file_is_unmodified_and_outage_is_reported(db):
    db.write_text("someone's notes")
    run_hook(db, make_payload("Stop"))
    assert "1 captured event waits" in run_cli("status", "--db", db, expect=2).stderr
    assert set(get_problems(db)) == {"store", "spool"}
    assert db.read_text() == "someone's notes"
    db.unlink()
    assert run_cli_json("doctor", "--db", db, "--flush")["flushed_count"] == 1
    assert get_steps(read_sessions_and_actions(db)[0]) == [("Stop", "ok")]


def test_corrupt_spool_file_is_quarantined_without_blocking(db):
    store = locate_store(db)
    spool.write_event(store, "key", spool.LOCAL, b"{half")
    capture_payloads(db, make_payload("Stop"))
    assert get_steps(read_sessions_and_actions(db)[0]) == [("Stop", "ok")]
    assert [file.read() for file in spool.list_files(store)] == [b"{half"]
    assert ".refused" in get_problems(db)["spool"]["remedy"]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_world_writable_fallback_directory_is_ignored(db):
    store = locate_store(db)
    directory = spool.list_directories(store)[1]
    directory.mkdir(parents=True)
    (directory / "1.key.local").write_text("{}")
    directory.chmod(0o777)
    assert spool.list_files(store) == []
    directory.chmod(0o700)
    assert len(spool.list_files(store)) == 1


def test_doctor_creates_no_files_and_reports_missing_anchor(db):
    assert get_problems(db, expect=0) == {}
    assert not list(db.parent.iterdir())
    capture_payloads(db, make_payload("Stop"))
    assert "Stop in session s1" in run_cli("doctor", "--db", db).stdout
    shutil.rmtree(locate_store(db).anchor_dir)
    assert "not signed" in run_hook(db, make_payload("Stop"), expect=1).stderr
    assert "acknowledge" in get_problems(db)["anchor"]["remedy"]
    assert run_cli_json("status", "--db", db)["action_count"] == 2


def test_hooks_and_doctor_work_on_postgresql(postgres_db):
    assert get_problems(postgres_db, expect=0) == {}
    run_hook(postgres_db, make_payload("SessionEnd"))
    assert read_sessions_and_actions(postgres_db)[1]["s1"].sealed
    assert "covers 4 of 4" in run_cli("doctor", "--db", postgres_db).stdout


@pytest.mark.slow
def test_doctor_checks_installed_destination(db, tmp_path):
    assert "not a Colibri store" in run_cli("install", "cursor", "--db", __file__, expect=2).stderr
    run_cli("install", "claude-code", "--db", db)
    capture_payloads(db, make_payload("Stop"))
    assert "claude-code: ok" in run_cli("doctor").stdout
    with hold_write_lock(db):
        capture_payloads(db, make_payload("Stop"))
    assert "spool: problem" in run_cli("doctor", expect=2).stdout
    assert "not checked" in run_cli("doctor", "--db", tmp_path / "other.db").stdout


def test_deeply_nested_events_do_not_block_spool(db):
    store = locate_store(db)
    event = '{"key": "%d", "session_id": "s", "agent_id": "a", "intent": "i", "tool": "t", '
    for depth in (*range(950, 1000), 1):
        data = event % depth + f'"input": {"[" * depth}{"]" * depth}}}'
        spool.write_event(store, str(depth), spool.LOCAL, data.encode())
    assert run_cli_json("doctor", "--db", db, "--flush", expect=2)["flushed_count"] == 1
    assert {file.destination for file in spool.list_files(store)} == {spool.REJECTED}
