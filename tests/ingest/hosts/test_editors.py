"""Cursor and VS Code, with payloads in the form that their documentation gives."""

import json

import pytest

from colibri.core.errors import InvalidParams
from tests.support.hooks import read_all_bytes
from tests.support.host_runs import Story, send_payloads

CURSOR_FIELDS = {
    "conversation_id": "s",
    "generation_id": "g",
    "model": "m",
    "cursor_version": "2.4.0",
    "workspace_roots": ["/repo"],
    "user_email": "user@example.com",
    "transcript_path": None,
}


def make_cursor_call(id, name, **fields):
    call = {"tool_name": "Shell", "tool_input": {"command": id}, "tool_use_id": id}
    return [("preToolUse", call), (name, call | fields)]


def test_cursor_turn_is_recorded_once_without_address(db, tmp_path):
    events = [
        ("sessionStart", {"session_id": "s"}),
        ("beforeSubmitPrompt", {"prompt": "Build"}),
        ("afterAgentThought", {"text": "First"}),
        *make_cursor_call("a", "postToolUse", tool_output='{"exitCode": 0}', duration=5.5),
        *make_cursor_call("b", "postToolUse", tool_output='{"exitCode": 2}'),
        *make_cursor_call("c", "postToolUseFailure", failure_type="permission_denied"),
        *make_cursor_call("d", "postToolUseFailure", failure_type="error", is_interrupt=True),
        ("afterAgentThought", {"text": "Second"}),
        ("afterAgentResponse", {"text": "Done"}),
        ("somethingNew", {"detail": 1}),
        ("stop", {"input_tokens": 100, "cache_read_tokens": 40, "output_tokens": 9}),
        ("sessionEnd", {"reason": "completed"}),
    ]
    payloads = [CURSOR_FIELDS | fields | {"hook_event_name": name} for name, fields in events]
    replies = []
    for payload in payloads:  # from Cursor's own hooks, and from Claude Code's settings
        replies += send_payloads(db, payload, host="cursor")
        send_payloads(db, payload)
    assert '"s"' in json.loads(replies[0])["additional_context"]
    assert not any(replies[1:])
    story = Story(db)
    assert (story.prompts, story.messages) == (["Build"], ["Done"])
    assert (story.reasoning, story.tokens) == (["First", "Second"], (60, 9, 40, 0))
    outcomes = [outcome[1:] for outcome in story.list_outcomes()]
    assert outcomes == [("ok", None), ("error", 2), ("denied", None), ("interrupted", None)]
    assert len(story.actions) + len(story.reasoning) == len(events) + 1
    assert {(a["source"], a["context"]["cwd"]) for a in story.actions} == {("cursor", "/repo")}
    assert "example.com" not in json.dumps(story.actions)
    assert b"example.com" not in read_all_bytes(tmp_path)


@pytest.mark.parametrize(
    "keys", [("sessionId", "hookEventName"), ("session_id", "hook_event_name")]
)
def test_vscode_turn_is_recorded_once(db, keys):
    call = {"tool_name": "editFiles", "tool_input": {"files": ["a.ts"]}, "tool_use_id": "t"}
    events = [
        ("SessionStart", {"source": "new"}),
        *[("UserPromptSubmit", {"prompt": "Go on"})] * 2,
        ("PreToolUse", call),
        ("PostToolUse", call | {"tool_response": "Edited"}),
        ("Stop", {"stop_hook_active": False}),
    ]
    replies = []
    for second, (name, fields) in enumerate(events):
        payload = {keys[0]: "s", keys[1]: name, "cwd": "/repo", "transcript_path": "/t/s.jsonl"}
        payload |= fields | {"timestamp": f"2026-02-09T10:30:0{second}.000Z"}
        replies += send_payloads(db, payload, payload)
    assert '"s"' in json.loads(replies[0])["hookSpecificOutput"]["additionalContext"]
    story = Story(db)
    assert [action["source"] for action in story.actions] == ["vscode"] * len(events)
    assert (story.prompts, story.list_outcomes()) == (["Go on"] * 2, [("editFiles", "ok", None)])


@pytest.mark.parametrize(
    "payload", [{"cursor_version": "1"}, {"hookEventName": "Stop", "sessionId": 1}]
)
def test_payload_without_session_is_refused(db, payload):
    with pytest.raises(InvalidParams, match="session id"):
        send_payloads(db, payload)
