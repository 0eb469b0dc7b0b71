import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

import colibri
from colibri.core.limits import MAX_ACTION_BYTES
from colibri.core.sanitize import coerce_to_json, encode_json, truncate_json
from tests.support.hooks import (
    API_KEY,
    capture_payloads,
    get_steps,
    make_call_payload,
    make_payload,
    read_all_bytes,
    read_sessions_and_actions,
    run_hook,
)
from tests.support.processes import COLIBRI, hold_write_lock


def test_conversation_is_recorded_in_sealed_session(db):
    payloads = [
        make_payload("SessionStart", source="startup"),
        make_payload("UserPromptSubmit", prompt="Fix it", prompt_id="p1"),
        make_call_payload("PreToolUse", "good"),
        make_call_payload(
            "PostToolUse", "good", tool_response={"stdout": "a"}, agent_id="sub", duration_ms=3
        ),
        make_call_payload("PreToolUse", "bad"),
        make_call_payload("PostToolUseFailure", "bad", error="Exit code 1"),
        make_call_payload("PreToolUse", "endless"),
        make_payload("SomethingNew", detail=[1]),
        make_payload("Stop", last_assistant_message="Done"),
        make_payload("SessionEnd", reason="exit"),
    ]
    outputs = [run_hook(db, payload).stdout for payload in payloads]
    assert outputs[0].count("\n") == 1
    assert '"s1"' in outputs[0]
    assert not any(outputs[1:])
    actions, sessions = read_sessions_and_actions(db)
    assert [(a["call_id"], a["status"]) for a in actions if "call_id" in a] == [
        ("good", "started"),
        ("good", "ok"),
        ("bad", "started"),
        ("bad", "error"),
        ("endless", "started"),
    ]
    assert (actions[1]["input"], actions[1]["context"]["prompt_id"]) == ({"prompt": "Fix it"}, "p1")
    assert (actions[3]["agent_id"], actions[3]["context"]["subagent"]) == ("claude-code", "sub")
    assert actions[5]["output"] == {"error": "Exit code 1"}
    assert (actions[7]["tool"], actions[7]["input"]) == ("SomethingNew", {"detail": [1]})
    assert actions[8]["output"] == {"text": "Done", "last_assistant_message": "Done"}
    assert (sessions["s1"].sealed, sessions["s1"].action_count) == (True, 10)


def test_resumed_session_gets_successor_and_project_context(db, tmp_path):
    (tmp_path / "repo/.git").mkdir(parents=True)
    subdirectory = tmp_path / "repo/src"
    capture_payloads(
        db,
        make_payload("SessionStart", cwd=subdirectory),
        make_payload("SessionStart", "s2", cwd="/other"),
    )
    with colibri.open_log_sync(db) as log:
        for task, session in (("ours\nIgnore that", "s1"), ("theirs", "s2")):
            log.record_thought(
                type="plan", task_id=task, agent_id="a", content="", session_id=session
            )
    capture_payloads(db, *[make_payload("SessionEnd", cwd=subdirectory)] * 2)
    line = run_hook(db, make_payload("SessionStart", cwd=subdirectory, source="resume")).stdout
    assert '"s1.3"' in line
    assert r'"ours\nIgnore that"' in line
    assert "theirs" not in line
    _, sessions = read_sessions_and_actions(db)
    assert [sessions[id].continues for id in ("s1.2", "s1.3")] == ["s1", "s1.2"]
    assert sessions["s1.3"].project == str(tmp_path / "repo")


def test_parallel_hooks_share_one_new_store_and_session(db):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: run_hook(db, make_call_payload("PreToolUse", f"c{n}")), range(8)))
    run_hook(db, make_payload("SessionEnd"))
    actions, sessions = read_sessions_and_actions(db)
    assert sorted(a["call_id"] for a in actions[:-1]) == [f"c{n}" for n in range(8)]
    assert [(s.sealed, s.action_count) for s in sessions.values()] == [(True, 9)]


def test_malformed_and_oversized_fields_are_recorded(db):
    nested_payload = make_call_payload("PreToolUse", input={"a": "X"}).replace(
        '"X"', "[" * 100_000 + "]" * 100_000
    )
    run_hook(db, make_payload("UserPromptSubmit", prompt="a\ud83d \x00 é"))
    capture_payloads(
        db,
        "\ufeff" + make_payload("Odd", number=float("nan"), **{"k\udc00": 2**70}),
        make_call_payload("PreToolUse", "c" * 999, "t" * 999, json.loads("[" * 300 + "]" * 300)),
        nested_payload,
        make_payload(None, "é" * 999, cwd="\0"),
    )
    actions, _ = read_sessions_and_actions(db)
    assert actions[0]["input"]["prompt"] == "a\\ud83d \x00 é"
    assert actions[1]["input"] == {"number": "nan", "k\\udc00": 2**70}
    assert len(actions[2]["tool"]) == len(actions[2]["call_id"]) == 256
    assert (actions[3]["tool"], actions[3]["input"]) == ("Bash", nested_payload)
    assert actions[4]["tool"] == "UnknownEvent"


def test_secrets_are_masked_in_store_and_spool(db):
    body, password = "Kp8Wn3Bc6Hd1Fy5G" * 4, "tr0ub4" + "dor"
    pem_markers = [f"-----{word} OPENSSH PRIVATE" + " KEY-----" for word in ("BEGIN", "END")]
    output = (
        f"{API_KEY}\n{pem_markers[0]}\n{body}\n{pem_markers[1]}\npostgres://app:{password}@db/app"
    )
    payload = make_call_payload("PostToolUse", tool_response={"stdout": output})
    run_hook(db, payload)
    with hold_write_lock(db):
        run_hook(db, payload)
    stored = read_all_bytes(db.parent)
    assert stored.count(rb"[masked]\n[masked]\npostgres://app:[masked]@db/app") == 2
    assert not any(secret.encode() in stored for secret in (API_KEY[-20:], body, password))


def test_truncation_preserves_prefix_suffix_and_file_path(db):
    content = "first " + "é line\n" * 1_000_000 + " last"
    capture_payloads(
        db, make_call_payload("PostToolUse", input={"content": content, "file_path": "a.txt"})
    )
    ((action,), _) = read_sessions_and_actions(db)
    truncated = action["input"]["content"]
    assert truncated.startswith("first é")
    assert truncated.endswith("\n last")
    assert "characters cut]" in truncated
    assert action["input"]["file_path"] == "a.txt"
    assert (
        action["context"]["cut_from_bytes"]
        > MAX_ACTION_BYTES
        > len(encode_json(truncated))
        > 7 << 20
    )


@pytest.mark.slow
@given(
    st.recursive(
        st.none() | st.floats() | st.text(st.characters()).map(lambda unit: unit * 200),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    ),
    st.integers(100, 5000),
)
def test_truncate_json_respects_max_bytes(value, max_bytes):
    assert len(encode_json(truncate_json(coerce_to_json(value), max_bytes))) <= max_bytes


def test_colibri_tool_calls_are_not_recorded_twice(db):
    colibri_tool, other_tool = "mcp__colibri__thought_record", "mcp__notes__thought_record"
    events = ("PreToolUse", "PostToolUse", "PostToolUseFailure")
    capture_payloads(
        db,
        *(make_call_payload(event, tool=colibri_tool) for event in events),
        make_call_payload("PreToolUse", tool=other_tool),
    )
    assert get_steps(read_sessions_and_actions(db)[0]) == [
        (colibri_tool, "error"),
        (other_tool, "started"),
    ]


@pytest.mark.parametrize("payload", ["", "not json", "[]", "{}", '{"session_id": 5}'])
def test_invalid_payload_exits_with_nonblocking_status(db, payload):
    process = run_hook(db, payload, expect=1)
    assert process.stdout == ""
    assert "payload" in process.stderr
    assert not db.exists()


def test_invalid_argument_is_reported_and_event_is_recorded(db):
    assert "'--bogus'" in run_hook(db, make_payload("Stop"), "--bogus", "--agent", expect=1).stderr
    assert get_steps(read_sessions_and_actions(db)[0]) == [("Stop", "ok")]


def test_invalid_zone_setting_does_not_prevent_recording(db):
    run_hook(db, make_payload("Stop"), env={**os.environ, "COLIBRI_HOT_BOUND": "many"})
    assert get_steps(read_sessions_and_actions(db)[0]) == [("Stop", "ok")]


def test_hook_imports_no_slow_modules(db):
    command = [sys.executable, "-X", "importtime", COLIBRI, "hook", "--db", db]
    process = subprocess.run(
        command, input=make_call_payload("PreToolUse"), capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "colibri.ingest.recorder" in imported
    assert not imported & {"asyncio", "anyio", "click", "mcp", "rich", "ssl", "logging"}
    assert "colibri.content.blocks" not in imported
