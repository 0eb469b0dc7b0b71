import json
from pathlib import Path

import pytest

from tests.support.hooks import capture_payloads, get_steps, make_call_payload
from tests.support.transcripts import (
    Conversation,
    import_transcripts,
    make_id,
    read_records,
    summarize_store,
    summarize_turns,
)

SAMPLES = Path(__file__).parents[4] / "shared/samples/hosts/claude"
REJECTION = "The user doesn't want to proceed with this tool use."


@pytest.fixture
def conversation(tmp_path):
    return Conversation(tmp_path / "transcripts")


@pytest.fixture(params=["hooks", "import", "hooks and imports"])
def record(request, db, tmp_path):
    """Return a function that records a conversation through one channel, or both."""

    def record_conversation(*payloads):
        if request.param != "import":
            capture_payloads(db, *payloads)
        for _ in range({"hooks": 0, "import": 1}.get(request.param, 2)):
            assert import_transcripts(db, tmp_path / "transcripts").problems == []
        return read_records(db)

    return record_conversation


def select_records(records, action_type):
    return [record for record in records if record["action_type"] == action_type]


def test_reasoning_texts_and_final_token_counts_are_recorded_once(db, conversation, record):
    records = record(*conversation.run_turn("a"), *conversation.run_turn("b"))
    assert summarize_store(db) == summarize_turns("a", "b")
    assert len(select_records(records, "model_call")) == 4
    thought = select_records(records, "reasoning")[0]
    assert (thought["type"], thought["task_id"]) == ("analysis", conversation.session_id)


def test_identical_turns_are_distinct(db, conversation, record):
    record(*conversation.run_turn("a"), *conversation.run_turn("a"))
    assert summarize_store(db) == summarize_turns("a", "a")


@pytest.mark.parametrize(
    ("error", "fields", "expected_status"),
    [
        ("Blocked", {"toolDenialKind": "permission-rule"}, "denied"),
        (REJECTION, {}, "denied"),
        (REJECTION, {"permissionDecision": {"decision": "accept"}}, "interrupted"),
        ("<tool_use_error>String to replace not found</tool_use_error>", {}, "error"),
        ("Exit code 1\nPermission to use it was denied", {}, "error"),
    ],
)
def test_result_without_hook_is_classified(conversation, record, error, fields, expected_status):
    payloads = conversation.submit_prompt("Go") + conversation.start_call("rm a")
    conversation.fail_call(error, **fields)
    calls = select_records(record(*payloads, conversation.make_payload("SessionEnd")), "tool_call")
    assert get_steps(calls) == [("Bash", "started"), ("Bash", expected_status)]
    assert calls[1]["input"] == {"command": "rm a"}


def test_background_failure_is_notification_and_corrects_call(conversation, record):
    payloads = conversation.submit_prompt("Go") + conversation.start_call("make &")
    payloads += conversation.finish_call(backgroundTaskId="b1")
    text = (
        f"<task-notification>\n<task-id>b1</task-id>\n<tool-use-id>{conversation.call_id}"
        "</tool-use-id>\n<status>failed</status>\n<summary>Background command failed with exit "
        "code 3</summary>\n</task-notification>"
    )
    conversation.append_line("attachment", attachment={"type": "queued_command", "prompt": text})
    payloads.append(conversation.make_payload("UserPromptSubmit", prompt=text))
    records = record(*payloads, *conversation.end_turn("Done"))
    assert [r["input"]["prompt"] for r in select_records(records, "prompt")] == ["Go"]
    assert len(select_records(records, "notification")) == 1
    calls = select_records(records, "tool_call")
    assert get_steps(calls) == [("Bash", "started"), ("Bash", "ok"), ("Bash", "error")]
    assert (calls[2]["input"], calls[2]["context"]["exit_code"]) == ({"command": "make &"}, 3)


def test_prompt_queued_during_turn_is_recorded_once(conversation, record):
    payloads = conversation.submit_prompt("First")
    attachment = {"type": "queued_command", "prompt": "Second"}
    conversation.append_line("attachment", attachment=attachment)
    payloads.append(conversation.make_payload("UserPromptSubmit", prompt="Second"))
    prompts = select_records(record(*payloads), "prompt")
    assert [prompt["input"]["prompt"] for prompt in prompts] == ["First", "Second"]


def test_full_output_is_read_only_from_session_directory(conversation, record, tmp_path):
    (directory := conversation.path.with_suffix("") / "tool-results").mkdir(parents=True)
    (directory / "full.txt").write_text(full_output := "line\n" * 20_000)
    (tmp_path / "other.txt").write_text("private")
    payloads = conversation.submit_prompt("Go")
    for path in directory / "full.txt", tmp_path / "other.txt":
        payloads += conversation.start_call(path.name)
        payloads += conversation.finish_call(
            stdout="line", persistedOutputPath=str(path), persistedOutputSize=100_000
        )
    calls = select_records(record(*payloads, *conversation.end_turn("Done")), "tool_call")
    latest = {call["input"]["command"]: call for call in calls}
    assert latest["full.txt"]["output"]["stdout"] == full_output
    assert "cut_from_bytes" not in latest["full.txt"]["context"]
    assert latest["other.txt"]["output"]["stdout"] == "line"
    assert latest["other.txt"]["context"]["cut_from_bytes"] == 100_000


def test_attached_file_user_command_api_error_and_compaction(conversation, record):
    payloads = conversation.submit_prompt("Read @a.txt")
    conversation.append_line("attachment", attachment={"type": "file", "filename": "a.txt"})
    message = {"model": "<synthetic>", "content": [{"type": "text", "text": "No credit"}]}
    conversation.append_line("assistant", message=message, isApiErrorMessage=True, error="billing")
    payloads.append(
        conversation.make_payload(
            "StopFailure", error="billing", last_assistant_message="No credit"
        )
    )
    conversation.append_user_line("<bash-input>ls</bash-input>")
    conversation.append_user_line("<bash-stdout>a.txt</bash-stdout><bash-stderr></bash-stderr>")
    conversation.append_line("system", subtype="compact_boundary")
    conversation.append_user_line("The summary", isCompactSummary=True)
    payloads.append(
        conversation.make_payload(
            "SubagentStop", agent_id="a1", agent_type="", last_assistant_message="The summary"
        )
    )
    records = record(*payloads, conversation.make_payload("PreCompact"))
    assert sorted(get_steps(r for r in records if r["action_type"] != "lifecycle")) == [
        ("Attachment", "ok"),
        ("Bash", "ok"),
        ("Bash", "started"),
        ("CompactionSummary", "ok"),
        ("StopFailure", "error"),
        ("UserPromptSubmit", "ok"),
    ]
    assert not any("subagent" in record["context"] for record in records)


@pytest.mark.parametrize("has_metadata", [True, False])
def test_subagent_is_recorded_under_its_call(conversation, record, has_metadata):
    payloads = conversation.submit_prompt("Go") + conversation.start_call("delegate")
    subagent = conversation.start_subagent("a1")
    if has_metadata:
        metadata = {"toolUseId": conversation.call_id}
        subagent.path.with_suffix(".meta.json").write_text(json.dumps(metadata))
    payloads += subagent.start_call("ls", {"type": "thinking", "thinking": "Look first"})
    payloads += subagent.finish_call() + subagent.end_turn("Looked", "SubagentStop")
    records = record(*payloads, *conversation.finish_call(agentId="a1"))
    assert len(select_records(records, "prompt")) == 1
    assert [r["output"] for r in select_records(records, "reasoning")] == ["Look first"]
    assert [r["context"]["subagent"] for r in select_records(records, "message")] == ["a1"]
    parents = [r.get("parent_call_id") for r in select_records(records, "model_call")]
    assert parents == [None, conversation.call_id, conversation.call_id]


@pytest.mark.parametrize("has_short_ids", [False, True])
def test_fork_records_only_its_own_turn(db, conversation, record, has_short_ids, monkeypatch):
    if has_short_ids:  # as other model providers number them
        numbers = iter(range(100))
        monkeypatch.setattr(
            "tests.support.transcripts.make_id",
            lambda prefix="": f"{prefix}{next(numbers)}" if prefix else make_id(),
        )
    payloads = conversation.run_turn("a")
    fork = Conversation(conversation.path.parent)
    for line in map(json.loads, conversation.path.read_text().splitlines()):
        del line["timestamp"], line["sessionId"]
        if line["type"] == "user":
            line["promptId"] = "rewritten"
        else:
            line["requestSessionId"] = conversation.session_id
        fork.append_line(**line)
    records = record(*payloads, *fork.run_turn("b"))
    assert summarize_store(db) == summarize_turns("a", "b")
    assert [r["session_id"] for r in records].count(fork.session_id) == 8


def test_transcript_without_prompt_ids_or_block_indexes_matches_hooks(db, conversation, record):
    def remove_ids(text):
        fields = json.loads(text)
        for key in "promptId", "turnPromptId", "apiBlockIndex", "prompt_id":
            fields.pop(key, None)
        fields.get("message", {}).pop("stop_reason", None)
        return json.dumps(fields)

    payloads = conversation.run_turn("a") + conversation.run_turn("a")
    lines = conversation.path.read_text().splitlines()
    conversation.path.write_text("".join(f"{remove_ids(line)}\n" for line in lines))
    record(*map(remove_ids, payloads))
    assert summarize_store(db) == summarize_turns("a", "a")


def test_one_file_can_hold_two_sessions(db, conversation):
    conversation.run_turn("a")
    first_id, conversation.session_id = conversation.session_id, make_id()
    conversation.run_turn("b")
    import_transcripts(db, conversation.path)
    expected = [first_id] * 8 + [conversation.session_id] * 8
    assert [record["session_id"] for record in read_records(db)] == expected


def test_file_name_is_session_id_if_lines_have_none(db, conversation):
    conversation.line_fields = {"sessionId": None}
    conversation.run_turn("a")
    import_transcripts(db, conversation.path)
    assert [record["session_id"] for record in read_records(db)] == [conversation.path.stem] * 8


def test_oversized_reasoning_is_cut(conversation, record):
    payloads = conversation.submit_prompt("Go")
    conversation.start_call("ls", {"type": "thinking", "thinking": f"first {'é ' * 400_000} last"})
    (thought,) = select_records(record(*payloads), "reasoning")
    assert thought["output"].startswith("first é")
    assert "characters cut]" in thought["output"]
    assert thought["output"].endswith(" last")


def test_only_tools_of_colibri_server_are_omitted(db):
    tools = ["mcp__acme_colibri__log_delete_all", "mcp__acme_colibri__thought_record"]
    tools += ["mcp__colibri__log_delete_all", "mcp__colibri__log_proof"]
    capture_payloads(db, *(make_call_payload("PostToolUse", tool, tool) for tool in tools))
    assert [record["tool"] for record in read_records(db)] == tools[:3]


@pytest.mark.skipif(not SAMPLES.exists(), reason="the samples directory is absent")
def test_real_transcript_imports_completely(db):
    result = import_transcripts(db, *SAMPLES.glob("transcript*.jsonl"))
    assert result.problems == []
    records = read_records(db)
    assert [r["output_tokens"] for r in select_records(records, "model_call")] == [150] * 19
    assert len(select_records(records, "reasoning")) == 4
    assert [r["status"] for r in records if "status" in r].count("denied") == 1
