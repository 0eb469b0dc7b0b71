import json

import pytest

import colibri
from colibri.ingest.mcp_calls import CallTracker
from tests.support.hooks import get_steps, read_sessions_and_actions

CALL = {"id": 1, "method": "tools/call", "params": {"name": "deploy", "arguments": {"to": "eu"}}}
HANDLE = {"id": 1, "result": {"task": {"taskId": "t", "status": "working"}}}
QUESTION = {"confirm": {"method": "elicitation/create", "params": {"message": "Sure?"}}}
ANSWER = {"confirm": {"action": "decline"}}


def poll_task(method, **response):
    return [{"id": 2, "method": method, "params": {"taskId": "t"}}, {"id": 2, **response}]


def record_exchange(db, *messages):
    """Record `messages`, which alternate between the client and the server."""
    with colibri.CaptureSession("proxy", agent_id="a1", db=db) as session:
        tracker = CallTracker(session)
        for index, message in enumerate(messages):
            record = tracker.record_server_lines if index % 2 else tracker.record_client_lines
            record([json.dumps(message).encode()])
    return read_sessions_and_actions(db)[0][:-1]


@pytest.mark.parametrize(
    ("polls", "expected"),
    [
        (poll_task("tasks/get", result={"taskId": "t", "status": "working"}), []),
        (poll_task("tasks/get", error={"code": -32603}), []),
        (poll_task("tasks/result", error={"code": -32603}), ["error"]),
        (poll_task("tasks/result", result={"isError": True}) * 2, ["error"]),
        (poll_task("tasks/get", result={"taskId": "t", "status": "failed"}) * 2, ["error"]),
        (
            poll_task("tasks/cancel", result={"taskId": "t", "status": "cancelled"})
            + poll_task("tasks/result", error={"code": -32602}),
            ["interrupted"],
        ),
        (
            poll_task("tasks/get", result={"taskId": "t", "status": "completed"})
            + poll_task("tasks/result", result={"isError": True}),
            ["ok", "error"],
        ),
    ],
)
def test_task_handle_is_not_a_result(db, polls, expected):
    start, created, *results = record_exchange(db, CALL, HANDLE, *polls)
    assert (created["tool"], created["parent_call_id"]) == ("TaskCreated", start["call_id"])
    assert [(r["call_id"], r["status"]) for r in results] == [
        (start["call_id"], status) for status in expected
    ]


def test_tasks_extension_with_input(db):
    actions = record_exchange(
        db,
        CALL,
        {"id": 1, "result": {"resultType": "task", "taskId": "t", "status": "working"}},
        *poll_task("tasks/get", result={"taskId": "t", "inputRequests": QUESTION}) * 2,
        {"id": 3, "method": "tasks/update", "params": {"taskId": "t", "inputResponses": ANSWER}},
        {
            "method": "notifications/tasks",
            "params": {"taskId": "t", "status": "completed", "result": {"isError": True}},
        },
    )
    assert [action.get("input") for action in actions[2:4]] == [QUESTION, ANSWER]
    assert get_steps(actions[4:]) == [("deploy", "error")]


def test_retry_with_the_users_answer_continues_the_call(db):
    state = {"requestState": "opaque"}
    start, question, answer, result = record_exchange(
        db,
        CALL,
        {"id": 1, "result": {"resultType": "input_required", "inputRequests": QUESTION, **state}},
        {**CALL, "id": 2, "params": {**CALL["params"], "inputResponses": ANSWER, **state}},
        {"id": 2, "result": {"content": []}},
    )
    assert (question["input"], answer["input"]) == (QUESTION, ANSWER)
    assert answer["parent_call_id"] == result["call_id"] == start["call_id"]
    assert result["status"] == "ok"


def test_elicitation_of_earlier_revisions(db):
    actions = record_exchange(
        db,
        CALL,
        {"id": 1, **QUESTION["confirm"]},
        {"id": 1, "result": ANSWER["confirm"]},
        {"id": 1, "result": {"content": []}},
    )
    assert [a["tool"] for a in actions] == ["deploy", "InputRequest", "InputResponse", "deploy"]
    assert actions[2]["input"] == {"action": "decline"}


def test_resources_and_prompts(db):
    actions = record_exchange(
        db,
        {"id": 1, "method": "resources/read", "params": {"uri": "file:///a", "_meta": {}}},
        {"id": 1, "result": {"contents": [{"text": "secret plan"}]}},
        {"id": 2, "method": "prompts/get", "params": {"name": "review"}},
        {"id": 2, "error": {"code": -32602}},
    )
    assert get_steps(actions) == [
        *[("resources/read", "started"), ("resources/read", "ok")],
        *[("prompts/get", "started"), ("prompts/get", "error")],
    ]
    assert actions[0]["input"] == {"uri": "file:///a"}
    assert actions[1]["output"] == {"contents": [{"text": "secret plan"}]}
