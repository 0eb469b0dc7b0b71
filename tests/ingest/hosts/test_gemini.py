import json

import pytest

from colibri.core.times import format_timestamp, get_time_ms
from tests.support.host_runs import Story, send_payloads, write_lines
from tests.support.transcripts import import_transcripts

HEADER = {"sessionId": "s", "projectHash": "h", "startTime": "2026-01-02T03:04:05.000Z"}
PROMPT = {"id": "u", "type": "user", "content": "Build"}


def make_response(text="", output_count=10, **fields):
    tokens = {"input": 100, "cached": 40, "output": output_count, "thoughts": 5, "tool": 1}
    return {"id": "g", "type": "gemini", "content": text, "tokens": tokens, **fields}


def make_command(status, **response):
    call = {"id": "c", "name": "run_shell_command", "args": {"command": "x"}, "status": status}
    return make_response(
        toolCalls=[call | {"result": [{"functionResponse": {"response": response}}]}]
    )


def test_json_form_and_its_migration_are_recorded_once(db, tmp_path):
    thoughts = [{"subject": "Plan", "description": "Run make."}]
    messages = [PROMPT, make_response("Done", thoughts=thoughts)]
    chats = tmp_path / "project" / "chats"
    write_lines(chats / "session-1.jsonl", HEADER, *messages)
    (chats / "session-1.json").write_text(json.dumps(HEADER | {"messages": messages}, indent=2))
    (chats.parent / ".project_root").write_text("/repo\n")
    assert import_transcripts(db, chats / "session-1.json").imported_count == 4
    assert import_transcripts(db, chats).imported_count == 0
    story = Story(db)
    assert (story.prompts, story.messages) == (["Build"], ["Done"])
    assert (story.reasoning, story.tokens) == (["**Plan** Run make."], (61, 15, 40, 0))
    assert story.actions[0]["context"]["cwd"] == "/repo"


def test_last_version_of_message_is_recorded_and_rewind_is_marked(db, tmp_path):
    lines = [HEADER, PROMPT, make_response("Do"), make_response("Done", 20), {"$rewindTo": "u"}]
    import_transcripts(db, path := write_lines(tmp_path / "chat.jsonl", *lines))
    import_transcripts(db, write_lines(path, *lines, make_response("Done", 30)))
    story = Story(db)
    assert (story.prompts, story.messages, story.tokens) == (["Build"], ["Done"], (61, 35, 40, 0))
    assert [(a["tool"], a["input"]) for a in story.list_actions("lifecycle")] == [
        ("Rewind", {"to": "u"})
    ]


@pytest.mark.parametrize(
    ("status", "response", "expected"),
    [
        ("success", {"output": "Output: x\nExit Code: 2\nProcess Group PGID: 1"}, ("error", 2)),
        ("success", {"output": "Output: x\nExit Code: 2\ny\nProcess Group PGID: 1"}, ("ok", None)),
        ("success", {"output": "Output: x\nSignal: 9\nProcess Group PGID: 1"}, ("error", None)),
        (
            "success",
            {"output": "x\nExit Code: 1\nSignal: (none)\nProcess Group PGID: 1"},
            ("error", 1),
        ),
        ("error", {"error": "Tool execution denied by policy."}, ("denied", None)),
        ("cancelled", {"error": "[Operation Cancelled] Reason: User denied it."}, ("denied", None)),
        ("cancelled", {"error": "[Operation Cancelled] Aborted"}, ("interrupted", None)),
    ],
)
def test_command_has_true_outcome(db, tmp_path, status, response, expected):
    path = write_lines(tmp_path / "chat.jsonl", HEADER, make_command(status, **response))
    import_transcripts(db, path)
    assert Story(db).list_outcomes() == [("run_shell_command", *expected)]


def test_added_context_is_not_part_of_prompt(db, tmp_path):
    text = "<hook_context>x</hook_context>\n\nRead @a\n--- Content from referenced files ---\ny"
    payload = {"session_id": "s", "hook_event_name": "BeforeAgent", "timestamp": "", "prompt": text}
    send_payloads(db, payload)
    line = PROMPT | {"content": [{"text": text}], "timestamp": format_timestamp(get_time_ms())}
    import_transcripts(db, write_lines(tmp_path / "chat.jsonl", HEADER, line))
    assert Story(db).prompts == ["Read @a"]


@pytest.mark.parametrize(("hook_count", "status"), [(1, "interrupted"), (2, "ok")])
def test_call_without_result_is_interrupted_unless_hook_saw_result(
    db, tmp_path, hook_count, status
):
    call = {"session_id": "s", "tool_name": "run_shell_command", "tool_input": {"command": "x"}}
    names = ["BeforeTool", "AfterTool"][:hook_count]
    send_payloads(db, *(call | {"hook_event_name": name} for name in names), host="gemini")
    line = make_command("scheduled") | {"timestamp": format_timestamp(get_time_ms())}
    import_transcripts(db, write_lines(tmp_path / "chat.jsonl", HEADER, line, PROMPT))
    assert Story(db).list_outcomes() == [("run_shell_command", status, None)]


def test_subagent_of_killed_session_is_linked_to_its_call(db, tmp_path):
    call = {"id": "c", "name": "invoke_agent", "args": {}, "status": "scheduled"}
    response = make_response(toolCalls=[call], timestamp=HEADER["startTime"])
    path = write_lines(tmp_path / "chats/session-1-s.jsonl", HEADER, response)
    header = HEADER | {"sessionId": "a", "kind": "subagent"}
    write_lines(tmp_path / "chats/s/a.jsonl", header, make_response("Working", id="m"))
    import_transcripts(db, path)
    story = Story(db)
    (message,) = story.list_actions("message")
    assert (message["session_id"], message["context"]["subagent"]) == ("s", "a")
    assert story.calls[message["parent_call_id"]]["tool"] == "invoke_agent"
