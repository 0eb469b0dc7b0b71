import json
import os

import pytest

from colibri.ingest import hook_recording
from tests.support.hooks import (
    API_KEY,
    capture_payloads,
    read_all_bytes,
    read_sessions_and_actions,
    run_hook,
)
from tests.support.processes import hold_write_lock
from tests.support.transcripts import Conversation, read_records, summarize_store, summarize_turns


@pytest.fixture
def conversation(tmp_path):
    return Conversation(tmp_path / "transcripts")


def test_partial_line_is_read_once_it_is_complete(db, conversation):
    payloads = conversation.run_turn("a")
    data = conversation.path.read_bytes()
    for size in range(100, len(data), 300):
        conversation.path.write_bytes(data[:size])
        capture_payloads(db, payloads[0])
    conversation.path.write_bytes(data)
    capture_payloads(db, *payloads)
    assert summarize_store(db) == summarize_turns("a")
    assert "lifecycle" not in {record["action_type"] for record in read_records(db)}


@pytest.mark.parametrize("kept_turn_count", [0, 1])
def test_shrunk_or_replaced_file_is_read_again_without_duplicates(
    db, conversation, kept_turn_count
):
    capture_payloads(db, *conversation.run_turn("a"))
    first_turn = conversation.path.read_bytes()
    capture_payloads(db, *conversation.run_turn("b"))
    conversation.path.write_bytes(first_turn * kept_turn_count)
    capture_payloads(db, *(p for label in "cde" for p in conversation.run_turn(label)))
    assert summarize_store(db) == summarize_turns(*"abcde")


def test_killed_session_is_completed_when_another_starts(db, conversation):
    capture_payloads(db, conversation.make_payload("SessionStart"))
    conversation.run_turn("a")
    capture_payloads(db, Conversation(conversation.path.parent).make_payload("SessionStart"))
    assert summarize_store(db) == summarize_turns("a")


def test_last_lines_precede_the_seal(db, conversation):
    conversation.run_turn("a")
    capture_payloads(db, conversation.make_payload("SessionEnd"))
    (session,) = read_sessions_and_actions(db)[1].values()
    assert (session.sealed, session.action_count) == (True, 9)


@pytest.mark.slow
def test_hook_stops_at_timeout_and_next_one_resumes(db, conversation, monkeypatch):
    monkeypatch.setattr(hook_recording, "_TRANSCRIPT_TIMEOUT_SECONDS", 0)
    for label in range(70):
        conversation.run_turn(label)
    capture_payloads(db, conversation.make_payload("PreCompact"))
    assert "think 69" not in summarize_store(db)
    capture_payloads(db, conversation.make_payload("PreCompact"))
    assert summarize_store(db) == summarize_turns(*range(70))


@pytest.mark.sqlite
def test_transcript_is_masked_and_spooled_during_outage(db, conversation):
    capture_payloads(db, conversation.make_payload("SessionStart"))
    payloads = conversation.run_turn(API_KEY)
    with hold_write_lock(db):
        capture_payloads(db, payloads[-1])
    conversation.path.unlink()
    assert API_KEY.encode() not in read_all_bytes(db.parent)
    capture_payloads(db, conversation.make_payload("SessionEnd"))
    assert summarize_store(db) == summarize_turns("[masked]")


def test_path_is_ignored_unless_it_is_transcript_of_the_session(db, conversation, tmp_path):
    (other := Conversation(tmp_path / "other")).run_turn("other")
    (tmp_path / "notes.txt").write_text("private")
    paths = [other.path, tmp_path / "notes.txt", tmp_path, tmp_path / "absent"]
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe")
        paths.append(tmp_path / "pipe")
    for path in paths:
        capture_payloads(db, conversation.make_payload("Stop", transcript_path=str(path)))
    assert [record["tool"] for record in read_records(db)] == ["Stop"] * len(paths)


def test_unknown_line_type_is_recorded_once_and_does_not_fail_hook(db, conversation):
    for label in "ab":
        conversation.append_line("future-type")
        assert run_hook(db, conversation.run_turn(label)[-1]).stderr == ""
    assert summarize_store(db) == summarize_turns("a", "b")
    (problem,) = [r["input"] for r in read_records(db) if r["action_type"] == "lifecycle"]
    assert (problem["line"], problem["reason"]) == (1, "unknown type 'future-type'")


def test_unknown_host_option_is_reported_and_event_is_recorded(db, conversation):
    payload = json.dumps({"session_id": "s1", "hook_event_name": "Stop"})
    assert "claude-code" in run_hook(db, payload, "--host", "nope", expect=1).stderr
    assert [record["source"] for record in read_records(db)] == ["claude-code"]
