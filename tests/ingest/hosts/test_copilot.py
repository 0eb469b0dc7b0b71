import json
from pathlib import Path

import pytest

from colibri.core.times import format_timestamp, get_time_ms
from tests.support.host_runs import Story, send_payloads, write_lines
from tests.support.transcripts import import_transcripts

OWN_FORM = {"sessionId": "s", "cwd": "/repo", "timestamp": 1799216327956}
CLAUDE_FORM = {"session_id": "s", "cwd": "/repo", "timestamp": "2027-01-06T06:18:47.956Z"}
HEADER = {"type": "session.start", "data": {"sessionId": "s"}}


def make_shutdown(input_count, output_count):
    usage = {"inputTokens": input_count, "outputTokens": output_count, "cacheReadTokens": 10}
    return {"type": "session.shutdown", "data": {"modelMetrics": {"m": {"usage": usage}}}}


@pytest.mark.parametrize("order", [1, -1])
def test_own_hooks_and_claude_code_hooks_record_each_event_once(db, order):
    input, text = {"command": "make"}, "<shellId: 0 completed with exit code 2>"
    own_call = {"toolName": "bash", "toolArgs": json.dumps(input)}
    call = {"tool_name": "Bash", "tool_input": input}
    events = [
        ("SessionStart", {"source": "new"}, {"source": "new"}),
        ("UserPromptSubmit", {"prompt": "Build"}, {"prompt": "Build"}),
        ("PreToolUse", own_call, call),
        (
            "PostToolUse",
            own_call | {"toolResult": {"resultType": "success", "textResultForLlm": text}},
            call | {"tool_result": {"result_type": "success", "text_result_for_llm": text}},
        ),
        ("Stop", {"stopReason": "end_turn"}, {"stop_reason": "end_turn"}),
        ("SessionEnd", {"reason": "complete"}, {"reason": "complete"}),
    ]
    for name, own_fields, fields in events:
        pair = [OWN_FORM | own_fields, CLAUDE_FORM | fields | {"hook_event_name": name}]
        send_payloads(db, *pair[::order])
    story = Story(db)
    assert len(story.actions) == len(events)
    assert {(action["source"], action["session_id"]) for action in story.actions} == {
        ("copilot", "s")
    }
    assert story.list_outcomes() == [("bash", "error", 2)]


def test_parallel_calls_with_one_timestamp_stay_distinct(db):
    calls = [OWN_FORM | {"toolName": "view", "toolArgs": {"path": path}} for path in "ab"]
    send_payloads(db, *calls, calls[0] | {"error": "absent"}, calls[1] | {"toolResult": {}})
    outcomes = [(call["input"]["path"], call["status"]) for call in Story(db).calls.values()]
    assert outcomes == [("a", "error"), ("b", "ok")]


def test_hook_of_nested_subagent_joins_the_session(db):
    started = {"type": "subagent.started", "agentId": "outer", "data": {"toolCallId": "c"}}
    write_lines(Path.home() / ".copilot/session-state/s/events.jsonl", HEADER, started)
    ids = {"sessionId": "inner", "agent_id": "inner", "parent_agent_id": "outer"}
    send_payloads(db, OWN_FORM | ids | {"toolName": "view", "toolArgs": {}})
    (action,) = Story(db).actions
    assert (action["session_id"], action["context"]["subagent"]) == ("s", "inner")


@pytest.mark.parametrize(
    ("second_totals", "expected"), [((300, 50), (290, 50, 10, 0)), ((60, 8), (140, 28, 20, 0))]
)
def test_totals_at_shutdown_add_only_uncounted_tokens(db, tmp_path, second_totals, expected):
    message = {"type": "assistant.message", "data": {"content": "Done", "outputTokens": 7}}
    lines = [HEADER, message, make_shutdown(100, 20), message, make_shutdown(*second_totals)]
    import_transcripts(db, write_lines(tmp_path / "events.jsonl", *lines))
    assert Story(db).tokens == expected


def test_refused_and_aborted_calls_and_injected_text_are_recorded_truly(db, tmp_path):
    lines = [
        ("user.message", {"content": "Use this skill", "source": "skill-pdf"}),
        ("tool.execution_start", {"toolCallId": "a", "toolName": "edit"}),
        ("permission.completed", {"toolCallId": "a", "result": {"kind": "denied-by-rules"}}),
        ("tool.execution_complete", {"toolCallId": "a", "success": False}),
        ("tool.execution_start", {"toolCallId": "b", "toolName": "bash"}),
        ("abort", {}),
    ]
    lines = [{"type": type, "data": data} for type, data in lines]
    import_transcripts(db, write_lines(tmp_path / "events.jsonl", HEADER, *lines))
    story = Story(db)
    assert story.list_outcomes() == [("edit", "denied", None), ("bash", "interrupted", None)]
    assert (story.prompts, len(story.list_actions("notification"))) == ([], 1)


@pytest.mark.parametrize(
    ("own_tool", "tool", "input"),
    [("rg", "Grep", {"pattern": "a"}), ("str_replace_editor", "Edit", {"command": "insert"})],
)
def test_tool_with_an_ambiguous_name_is_recorded_once(db, tmp_path, own_tool, tool, input):
    own_call = OWN_FORM | {"toolName": own_tool, "toolArgs": input}
    call = CLAUDE_FORM | {"hook_event_name": "PreToolUse", "tool_name": tool, "tool_input": input}
    send_payloads(db, call, own_call, own_call | {"toolResult": {}})
    data = {"toolCallId": "c", "toolName": own_tool, "arguments": input, "success": True}
    lines = [
        {
            "type": f"tool.execution_{phase}",
            "timestamp": format_timestamp(get_time_ms()),
            "data": data,
        }
        for phase in ("start", "complete")
    ]
    import_transcripts(db, write_lines(tmp_path / "events.jsonl", HEADER, *lines))
    assert [status for _, status, _ in Story(db).list_outcomes()] == ["ok"]
