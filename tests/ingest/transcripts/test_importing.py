import json
import os
from contextlib import aclosing
from pathlib import Path

import pytest

import colibri
from colibri.access.principals import Principal
from colibri.api.access import bind_log
from colibri.api.capture import receive_events
from colibri.ingest.hook_recording import record_payload
from colibri.ingest.transcripts import importing
from tests.support.hooks import capture_payloads, get_steps
from tests.support.mcp import serve_http
from tests.support.processes import run_cli, run_cli_json
from tests.support.transcripts import (
    Conversation,
    import_transcripts,
    read_records,
    summarize_store,
    summarize_turns,
)


@pytest.fixture
def conversation():
    return Conversation(Path.home() / ".claude/projects/-repo")


def test_history_is_imported_once_and_marked(db, conversation, monkeypatch):
    monkeypatch.delenv("CLAUDE_CONFIG_DIR", raising=False)
    conversation.run_turn("a")
    output = run_cli("import", "--host", "claude-code", "--db", db).stdout
    assert "Imported 8 records from 1 transcript." in output
    conversation.run_turn("b")
    result = run_cli_json("import", conversation.path, "--db", db)
    assert (result["imported_count"], result["skipped_count"]) == (8, 8)
    assert summarize_store(db) == summarize_turns("a", "b")
    assert all(record["imported_at"] for record in read_records(db))


@pytest.mark.parametrize(
    ("host", "variable"),
    [
        ("claude-code", "CLAUDE_CONFIG_DIR"),
        ("codex", "CODEX_HOME"),
        ("copilot", "COPILOT_HOME"),
        ("gemini", "GEMINI_CLI_HOME"),
    ],
)
def test_host_without_history_names_the_directory(sqlite_db, tmp_path, monkeypatch, host, variable):
    monkeypatch.setenv(variable, str(directory := tmp_path / "empty"))
    with pytest.raises(colibri.InvalidParams) as error:
        import_transcripts(sqlite_db, host=host)
    assert f"{host} has no history in {directory}" in str(error.value)


def test_bad_lines_are_counted_and_located_on_every_import(db, conversation):
    conversation.run_turn("a")
    with open(conversation.path, "ab") as file:
        file.write(b'{"type": "user", \xff\n[1]\n\n{"type": "user"}\n{"type": "future"}\n')
    conversation.run_turn("b")
    with open(conversation.path, "a") as file:
        file.write('{"type": "assis')
    for _ in range(2):
        result = import_transcripts(db, conversation.path)
        assert [problem.line for problem in result.problems] == [7, 8, 10, 11, 18]
    output = run_cli("import", conversation.path, "--db", db).stdout
    assert f"{conversation.path}:11: unknown type 'future'" in output
    assert summarize_store(db) == summarize_turns("a", "b")


def test_bom_crlf_and_missing_final_newline_change_nothing(db, conversation):
    conversation.run_turn("a")
    data = conversation.path.read_bytes().strip().replace(b"\n", b"\r\n\r\n")
    conversation.path.write_bytes(b"\xef\xbb\xbf" + data)
    assert import_transcripts(db, conversation.path).problems == []
    assert summarize_store(db) == summarize_turns("a")


@pytest.mark.sqlite
@pytest.mark.parametrize("name", ["notes.txt", "."])
def test_other_file_is_rejected_with_accepted_formats(db, tmp_path, name):
    (tmp_path / "notes.txt").write_text("Not a transcript\n")
    process = run_cli("import", tmp_path / name, "--db", db, expect=2)
    assert "a transcript of Claude Code" in " ".join(process.stderr.split())
    assert not db.exists()


@pytest.mark.parametrize("min_worker_bytes", [0, 1 << 30])
async def test_interrupted_import_resumes(log, conversation, monkeypatch, min_worker_bytes):
    monkeypatch.setattr(importing, "_MIN_WORKER_BYTES", min_worker_bytes)
    for label in range(70):
        conversation.run_turn(label)
    async with aclosing(log.import_transcripts_stream(conversation.path)) as updates:
        progress = await anext(updates)
    assert 0 < progress.done < progress.total
    result = await log.import_transcripts(conversation.path)
    assert 0 < result.imported_count < 100
    health = await log.health()
    assert (health.thought_count, health.action_count) == (70, 490)


def test_cursor_of_deleted_store_is_not_trusted(sqlite_db, conversation):
    conversation.run_turn("a")
    import_transcripts(sqlite_db, conversation.path)
    spool_directory = Path(f"{sqlite_db}.spool")
    spool_directory.rename(sqlite_db.with_name("new.db.spool"))
    assert import_transcripts(sqlite_db.with_name("new.db"), conversation.path).imported_count == 8


def test_import_adopts_agent_of_hooks(db, conversation):
    for payload in conversation.run_turn("a"):
        record_payload(payload.encode(), db=db, agent_id="ada")
    assert import_transcripts(db, conversation.path).imported_count == 0


@pytest.mark.parametrize("is_whole_session", [False, True])
def test_erased_content_is_not_imported_again(db, conversation, is_whole_session):
    payloads = conversation.submit_prompt("the launch date") + conversation.start_call("ls")
    payloads += conversation.fail_call("the launch date", toolDenialKind="user-rejected")
    payloads += conversation.end_turn("the launch date")
    capture_payloads(db, *(payload.replace("transcript_path", "other") for payload in payloads))
    target = {"session_id": conversation.session_id} if is_whole_session else {"matching": "launch"}
    with colibri.open_log_sync(db) as log:
        log.erase(**target, reason="Requested")
    result = import_transcripts(db, conversation.path)
    assert result.imported_count == (0 if is_whole_session else 2)
    assert "launch" not in json.dumps(read_records(db))


def test_imported_result_does_not_restore_input_of_erased_start(db, conversation):
    capture_payloads(db, *conversation.start_call("echo the launch date"))
    conversation.fail_call("No", toolDenialKind="user-rejected")
    with colibri.open_log_sync(db) as log:
        log.erase(matching="launch", reason="Requested")
    import_transcripts(db, conversation.path)
    result = read_records(db)[-1]
    assert result["status"] == "denied"
    assert "input" not in result


async def test_session_of_released_hook_is_completed_without_duplicates(log, db, conversation):
    events = []
    for payload in map(json.loads, conversation.run_turn("a") + conversation.run_turn("a")):
        name = payload["hook_event_name"]
        events.append(
            {
                "key": os.urandom(16).hex(),
                "session_id": conversation.session_id,
                "intent": "Claude Code",
                "tool": payload.get("tool_name", name),
                "status": "started" if name == "PreToolUse" else "ok",
                "call_id": payload.get("tool_use_id"),
                "input": payload.get("tool_input") or {"prompt": payload.get("prompt")},
                "output": {"last_assistant_message": payload.get("last_assistant_message")},
                "context": {"source": "hook"},
                "seals": name == "Stop",
            }
        )
    await receive_events(
        bind_log(log, Principal("claude-code", "agent")), json.dumps({"events": events}).encode()
    )
    result = await log.import_transcripts(conversation.path)
    assert (result.imported_count, result.skipped_count) == (8, 8)


def test_transcript_corrects_status_of_hook_once(db, conversation):
    payloads = conversation.start_call("rm a")
    payloads += conversation.fail_call("No", toolDenialKind="permission-rule")
    capture_payloads(db, *payloads, conversation.make_payload("Stop"))
    import_transcripts(db, conversation.path)
    calls = [record for record in read_records(db) if record["action_type"] == "tool_call"]
    assert get_steps(calls) == [("Bash", "started"), ("Bash", "error"), ("Bash", "denied")]


@pytest.mark.slow
def test_hooks_and_import_reach_team_server_once(sqlite_db, tmp_path, conversation, monkeypatch):
    with colibri.open_log_sync(sqlite_db):
        token = run_cli_json("token", "create", "ada", "--db", sqlite_db)["token"]
    monkeypatch.setenv("COLIBRI_TOKEN", token)
    with serve_http(sqlite_db) as url:
        monkeypatch.setenv("COLIBRI_URL", url)
        capture_payloads(tmp_path / "unused.db", *conversation.run_turn("a"))
        conversation.run_turn("b")
        result = run_cli_json("import", conversation.path)
    assert (result["imported_count"], result["skipped_count"]) == (8, 8)
    assert summarize_store(sqlite_db) == summarize_turns("a", "b")
