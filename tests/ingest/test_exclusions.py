import sys

import pytest

import colibri
from tests.support.hooks import capture_payloads, run_hook
from tests.support.processes import run_cli, run_cli_json
from tests.support.transcripts import (
    Conversation,
    import_transcripts,
    read_records,
    summarize_store,
    summarize_turns,
)


@pytest.fixture
def project(db, tmp_path):
    """An excluded directory."""
    (directory := tmp_path / "private/src").mkdir(parents=True)
    with colibri.open_log_sync(db) as log:
        log.exclude(directory.parent)
    return directory.parent


def test_changes_are_listed_and_logged(db, tmp_path):
    for _ in range(2):
        run_cli("exclude", tmp_path, "--db", db)
    assert run_cli_json("exclude", "--list") == {"directories": [str(tmp_path)]}
    assert run_cli_json("exclude", "--remove", tmp_path, "--db", db) == {"directories": []}
    assert "not in the list" in run_cli("exclude", "--remove", tmp_path, expect=2).stderr
    assert "not a directory" in run_cli("exclude", tmp_path / "absent", expect=2).stderr
    assert [(record["tool"], record["input"]["directory"]) for record in read_records(db)] == [
        ("ExclusionAdded", str(tmp_path)),
        ("ExclusionRemoved", str(tmp_path)),
    ]


def test_hooks_and_import_skip_directory_but_not_sibling(db, tmp_path, project):
    (tmp_path / "link").symlink_to(project)
    for cwd in project / "src", tmp_path / "link", tmp_path / "private-2":
        conversation = Conversation(tmp_path / "transcripts", cwd)
        capture_payloads(db, *conversation.run_turn(cwd.name))
    assert import_transcripts(db, tmp_path / "transcripts").excluded_count == 16
    assert summarize_store(db) == summarize_turns("private-2")


def test_exclusion_covers_other_stores(tmp_path, project):
    payload = Conversation(tmp_path, project).make_payload("SessionStart")
    assert run_hook(tmp_path / "other.db", payload).stdout == ""
    assert not (tmp_path / "other.db").exists()


def test_excluded_turns_are_not_recorded_when_capture_resumes(db, tmp_path, project):
    conversation = Conversation(tmp_path / "transcripts", project)
    capture_payloads(db, *conversation.run_turn("a"))
    run_cli("exclude", "--remove", project, "--db", db)
    capture_payloads(db, *conversation.run_turn("b"))
    assert summarize_store(db) == summarize_turns("b")


def test_capture_session_and_proxy_run_without_recording(db, project, monkeypatch):
    monkeypatch.chdir(project / "src")
    with colibri.CaptureSession("Add", agent_id="a", db=db) as session:
        assert session.record(sum)([1, 2]) == 3
    assert run_cli("proxy", "--db", db, "--", sys.executable, "-c", "print(1)", input="").stdout
    assert [record["tool"] for record in read_records(db)] == ["ExclusionAdded"]
