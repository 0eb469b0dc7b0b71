import json
from pathlib import Path

import pytest

from tests.support.host_runs import Story, send_payloads, write_lines
from tests.support.transcripts import import_transcripts

PARENT, CHILD = "01a2f510-c7b1-71e3-828e-35f6f9f0f64c", "01a2f510-d156-7092-800c-9c13f8754ad8"
OLD_TURN, NEW_TURN = "01a2f510-c7d3-7623-81b7-9b258d9e6ada", "01a2f510-d185-70a3-aa1d-4051e5541c19"
PATCH = "*** Begin Patch\n*** Update File: a.py\n@@\n-x\n+y\n*** End Patch\n"


def make_line(envelope, **payload):
    return {"timestamp": "2026-01-02T03:04:05.000Z", "type": envelope, "payload": payload}


def make_header(id=PARENT, **fields):
    return make_line("session_meta", id=id, cwd="/repo", **fields)


def make_item(type, **fields):
    return make_line("response_item", type=type, **fields)


def make_message(role, *texts):
    return make_item("message", role=role, content=[{"text": text} for text in texts])


def make_completed_item(type, **fields):
    return make_line("event_msg", type="item_completed", item={"type": type, **fields})


def make_token_count(input_count, cached_count, output_count):
    total = {"input_tokens": input_count, "cached_input_tokens": cached_count}
    total |= {"output_tokens": output_count, "reasoning_output_tokens": 5}
    return make_line("event_msg", type="token_count", info={"total_token_usage": total})


def make_turn(turn_id, prompt, token_count):
    return [
        make_line("turn_context", turn_id=turn_id, model="gpt"),
        make_message("user", prompt),
        make_line("event_msg", type="user_message", message=prompt),
        make_message("assistant", f"Reply to {prompt}"),
        token_count,
    ]


def import_lines(db, directory, *lines, id=PARENT):
    path = write_lines(directory / f"rollout-2026-{id}.jsonl", *lines)
    assert import_transcripts(db, path).problems == []
    return Story(db)


def test_cumulative_token_counts_add_nothing_twice(db, tmp_path):
    counts = [make_token_count(100, 40, 10)] * 2 + [make_token_count(300, 140, 25)]
    assert import_lines(db, tmp_path, make_header(), *counts).tokens == (160, 25, 140, 0)


@pytest.mark.parametrize("turn_ids", [(OLD_TURN, NEW_TURN), (None, None)])
def test_fork_does_not_record_its_parent_again(db, tmp_path, turn_ids):
    parent = [make_header(), *make_turn(turn_ids[0], "A", make_token_count(100, 0, 10))]
    import_lines(db, tmp_path, *parent)
    turn = make_turn(turn_ids[1], "B", make_token_count(250, 0, 30))
    story = import_lines(db, tmp_path, make_header(CHILD), *parent, *turn, id=CHILD)
    assert (story.prompts, story.messages) == (["A", "B"], ["Reply to A", "Reply to B"])
    assert story.tokens == (250, 30, 0, 0)
    assert story.actions[-1]["session_id"] == CHILD


def test_subagent_without_ordinals_skips_inherited_turns(db, tmp_path):
    parent = [
        make_header(),
        *make_turn(OLD_TURN, "A", make_token_count(100, 0, 10)),
        make_item("function_call", name="spawn_agent", call_id="c", arguments="{}"),
    ]
    output = make_item("function_call_output", call_id="c", output=json.dumps({"agent_id": CHILD}))
    import_lines(db, tmp_path, *parent, output)
    header = make_header(CHILD, source={"subagent": {"thread_spawn": {"parent_thread_id": PARENT}}})
    turn = make_turn(NEW_TURN, "B", make_token_count(250, 0, 30))
    story = import_lines(db, tmp_path, header, *parent, *turn, id=CHILD)
    assert (story.prompts, story.tokens) == (["A"], (250, 30, 0, 0))
    assert story.list_outcomes() == [("spawn_agent", "ok", None)]
    reply = story.list_actions("message")[1]
    assert (reply["session_id"], reply["context"]["subagent"]) == (PARENT, CHILD)
    assert reply["parent_call_id"] in story.calls


def test_only_typed_text_is_prompt(db, tmp_path):
    story = import_lines(
        db,
        tmp_path,
        make_header(),
        make_message("user", "# AGENTS.md instructions", "<environment_context>\n"),
        make_message("user", "<div> is misaligned"),
        make_line("event_msg", type="user_message", message="<div> is misaligned"),
        *[make_message("user", "Go on")] * 2,
    )
    assert story.prompts == ["<div> is misaligned", "Go on", "Go on"]


def test_first_format_without_envelopes_is_read(db, tmp_path):
    arguments = json.dumps({"command": ["bash", "-lc", "make"]})
    output = json.dumps({"output": "no rule", "metadata": {"exit_code": 2}})
    story = import_lines(
        db,
        tmp_path,
        {"id": PARENT, "timestamp": "2025-08-01T00:00:00.000Z", "instructions": None},
        {"record_type": "state"},
        make_message("user", "Build")["payload"],
        {"type": "reasoning", "summary": [{"text": "One"}, {"text": "Two"}]},
        {"type": "function_call", "name": "shell", "arguments": arguments, "call_id": "c"},
        {"type": "function_call_output", "call_id": "c", "output": output},
    )
    assert (story.prompts, story.reasoning) == (["Build"], ["One\n\nTwo"])
    assert story.list_outcomes() == [("Bash", "error", 2)]
    assert story.actions[-1]["input"] == {"command": "make"}


@pytest.mark.parametrize(
    ("output", "status", "exit_code"),
    [
        ("Wall time: 1 seconds\nProcess exited with code 4\nOutput:\nx", "error", 4),
        ("Exit code: 0\nWall time: 1 seconds\nOutput:\nExit code: 9", "ok", None),
        ("Process running with session ID 1\nOutput:\nExit code: 9", "ok", None),
        ("exec command rejected by user", "denied", None),
        ("Command blocked by PreToolUse hook: no", "denied", None),
        ("Wall time: 2.0 seconds\naborted by user", "interrupted", None),
        ("failed in sandbox: no", "error", None),
    ],
)
def test_direct_command_has_true_outcome(db, tmp_path, output, status, exit_code):
    call = make_item("function_call", name="exec_command", call_id="c", arguments='{"cmd": "x"}')
    result = make_item("function_call_output", call_id="c", output=output)
    story = import_lines(db, tmp_path, make_header(), call, result)
    assert story.list_outcomes() == [("Bash", status, exit_code)]


def test_script_with_several_calls_records_each_of_them(db, tmp_path):
    code = (
        f"const patch = {json.dumps(PATCH)}; await tools.apply_patch(patch);"
        'await tools.exec_command({cmd: "make"}); await tools.exec_command({cmd: "rm -r a"})'
    )
    changes = {"a.py": {"type": "update", "unified_diff": "@@ -1 +1 @@\n-x\n+y\n"}}
    output = 'Script failed\nOutput:\nScript error:\nexec_command failed: { "Rejected(no)" }'
    story = import_lines(
        db,
        tmp_path,
        make_header(),
        make_item("custom_tool_call", name="exec", call_id="c", input=code),
        make_completed_item("FileChange", id="1", changes=changes, status="completed"),
        make_completed_item("CommandExecution", id="2", command=["sh", "-c", "make"], exit_code=0),
        make_item("custom_tool_call_output", call_id="c", output=output),
    )
    assert [(call["input"], call["status"]) for call in story.calls.values()] == [
        ({"code": code}, "denied"),
        ({"command": PATCH}, "ok"),
        ({"command": "make"}, "ok"),
        ({"command": "rm -r a"}, "denied"),
    ]


def test_command_that_outlives_its_script_gets_its_exit_code(db, tmp_path):
    code = 'const r = await tools.exec_command({cmd:"make",yield_time_ms:1}); text(r.output)'
    story = import_lines(
        db,
        tmp_path,
        make_header(),
        make_item("custom_tool_call", name="exec", call_id="c", input=code),
        make_item("custom_tool_call_output", call_id="c", output="Script completed\nOutput:\n"),
        make_completed_item("CommandExecution", id="1", command=["sh", "-c", "make"], exit_code=2),
    )
    assert story.list_outcomes() == [("Bash", "error", 2)]


def test_aborted_turn_interrupts_open_call(db, tmp_path):
    call = make_item("custom_tool_call", name="apply_patch", call_id="c", input=PATCH)
    story = import_lines(
        db, tmp_path, make_header(), call, make_line("event_msg", type="turn_aborted")
    )
    assert story.list_outcomes() == [("apply_patch", "interrupted", None)]


def test_hooks_give_context_as_json_and_omit_only_own_successes(db):
    common = {"session_id": "s", "cwd": "/repo", "transcript_path": None}
    calls = [
        {"tool_name": "mcp__colibri__thought_record", "tool_response": {"isError": False}},
        {"tool_name": "mcp__colibri__thought_get", "tool_response": {"isError": True}},
        {"tool_name": "mcp__acme_colibri__thought_record", "tool_response": {}},
    ]
    replies = send_payloads(
        db,
        common | {"hook_event_name": "SessionStart"},
        *(
            common | call | {"hook_event_name": "PostToolUse", "tool_use_id": str(index)}
            for index, call in enumerate(calls)
        ),
        common | {"hook_event_name": "Stop", "last_assistant_message": "Done"},
        host="codex",
    )
    assert '"s"' in json.loads(replies[0])["hookSpecificOutput"]["additionalContext"]
    assert not any(replies[1:])
    story = Story(db)
    assert story.list_outcomes() == [
        ("mcp__colibri__thought_get", "error", None),
        ("mcp__acme_colibri__thought_record", "ok", None),
    ]
    assert story.messages == ["Done"]


def test_compressed_rollout_is_reported(db):
    directory = Path.home() / ".codex" / "archived_sessions"
    write_lines(directory / "rollout-1.jsonl", make_header(), make_message("user", "A"))
    (directory / "rollout-2.jsonl.zst").write_bytes(b"\x28\xb5\x2f\xfd")
    (problem,) = import_transcripts(db, host="codex").problems
    assert problem.reason.startswith("compressed")
