"""The earlier GenAI forms, indexed attributes, token counts, failures and masking."""

import json

import pytest

from tests.support.otlp import (
    encode_attributes,
    encode_logs,
    make_agent,
    make_chat,
    make_chat_attributes,
    make_log,
    make_message,
    make_span,
    make_tool,
    read_prompts,
    read_records,
    read_replies,
    send_body,
    send_spans,
)

pytestmark = pytest.mark.sqlite

OLD_USAGE = {
    "gen_ai.system": "openai",
    "gen_ai.request.model": "gpt-4",
    "gen_ai.usage.prompt_tokens": 50,
    "gen_ai.usage.completion_tokens": "5",
}
MESSAGE_EVENTS = [
    ("gen_ai.system.message", {"content": "Be brief."}),
    ("gen_ai.user.message", {"content": "Hi"}),
    ("gen_ai.choice", {"index": 0, "message": {"role": "assistant", "content": "Hello"}}),
]
OLD_INPUT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
OLD_OUTPUT = [{"role": "assistant", "content": [{"type": "text", "text": "Hello"}]}]
OLD_FORMS = {
    "message events": ({}, MESSAGE_EVENTS),
    "content events": (
        {},
        [
            ("gen_ai.content.prompt", {"gen_ai.prompt": json.dumps(OLD_INPUT)}),
            ("gen_ai.content.completion", {"gen_ai.completion": json.dumps(OLD_OUTPUT)}),
        ],
    ),
    "events attribute": (
        {"events": json.dumps([{"event.name": name, **body} for name, body in MESSAGE_EVENTS])},
        [],
    ),
    "indexed attributes": (
        {
            "llm.request.type": "chat",
            **{f"gen_ai.prompt.{i}.{k}": v for i, m in enumerate(OLD_INPUT) for k, v in m.items()},
            "gen_ai.completion.0.role": "assistant",
            "gen_ai.completion.0.content": "Hello",
        },
        [],
    ),
}


async def check_old_conversation(log):
    assert await read_prompts(log) == ["Hi"]
    assert await read_replies(log) == ["Hello"]
    assert [n.input for n in await read_records(log, "notification")] == [{"text": "Be brief."}]
    (call,) = await read_records(log, "model_call")
    assert (call.model, call.input_tokens, call.output_tokens) == ("gpt-4", 50, 5)


@pytest.mark.parametrize("form", OLD_FORMS)
async def test_earlier_span_forms(log, form):
    attributes, events = OLD_FORMS[form]
    events = [{"name": name, "attributes": encode_attributes(body)} for name, body in events]
    await send_spans(log, make_span(1, OLD_USAGE | attributes, events=events))
    await check_old_conversation(log)


@pytest.mark.parametrize("batch_size", [1, 3])
async def test_message_events_in_logs(log, batch_size):
    records = [
        make_log(name, time_ms=index, body=body)
        for index, (name, body) in enumerate(MESSAGE_EVENTS)
    ]
    for start in [*range(0, 3, batch_size)] * 2:
        await send_body(log, encode_logs(*records[start : start + batch_size]), "logs")
    await send_spans(log, make_span(1, OLD_USAGE))
    await check_old_conversation(log)


async def test_a_log_adds_the_content_that_its_span_lacks(log):
    await send_spans(log, make_chat(1, extra={"gen_ai.agent.name": "triage"}))
    attributes = make_chat_attributes(["Hi"], "Hello")
    record = make_log("gen_ai.client.inference.operation.details", attributes=attributes)
    for _ in range(2):
        await send_body(log, encode_logs(record), "logs")
    assert [(r.action_type, r.agent_id) for r in await read_records(log)] == [
        (action_type, "svc/triage") for action_type in ("model_call", "prompt", "message")
    ]


async def test_a_log_without_a_trace_is_recorded_once(log):
    attributes = make_chat_attributes(["Hi"], "Hello")
    record = make_log("gen_ai.client.inference.operation.details", span=0, attributes=attributes)
    for _ in range(2):
        await send_body(log, encode_logs(record), "logs")
    assert len(await read_records(log, "model_call")) == 1


@pytest.mark.parametrize(
    ("read_count", "write_count", "expected_input"), [(20, 30, 50), (100, 0, 0), (900, 0, 100)]
)
async def test_input_tokens_exclude_cached_ones(log, read_count, write_count, expected_input):
    cached = {
        "gen_ai.usage.cache_read.input_tokens": read_count,
        "gen_ai.usage.cache_creation.input_tokens": write_count,
    }
    await send_spans(log, make_chat(1, extra=cached))
    (call,) = await read_records(log)
    assert (call.input_tokens, call.cache_read_tokens) == (expected_input, read_count)


@pytest.mark.parametrize("order", [1, -1])
async def test_an_aggregate_on_a_parent_is_not_counted(log, order):
    parent = make_agent(3, "triage", {"gen_ai.usage.input_tokens": 200})
    for span in [make_chat(1, parent=3), make_chat(2, parent=3), parent][::order]:
        await send_spans(log, span)
    assert sum(record.input_tokens or 0 for record in await read_records(log)) == 200


async def test_a_remote_agent_has_its_own_tokens_and_messages(log):
    attributes = make_chat_attributes(["Hi"], "Hello") | {"gen_ai.operation.name": "invoke_agent"}
    await send_spans(log, make_agent(1, "remote", attributes, kind=3))
    assert await read_prompts(log) == ["Hi"]
    assert await read_replies(log) == ["Hello"]
    assert [call.input_tokens for call in await read_records(log, "model_call")] == [100]


async def test_a_tool_without_a_span_is_inferred_from_the_next_call(log):
    call = {"type": "tool_call", "id": "c1", "name": "search", "arguments": '{"q": 1}'}
    result = {"type": "tool_call_response", "id": "c1", "response": "found"}
    history = ["Find it", make_message("assistant", call), make_message("tool", result)]
    await send_spans(
        log, make_chat(1, history[:1], call), make_chat(2, history), make_chat(3, history)
    )
    (record,) = await read_records(log, "tool_call")
    assert (record.tool, record.input, record.output) == ("search", {"q": 1}, "found")
    assert record.context["inferred"]


@pytest.mark.parametrize("failure", [{"is_error": True}, {"status": "error"}])
async def test_an_inferred_tool_result_keeps_its_failure(log, failure):
    call = {"type": "tool_call", "id": "c1", "name": "search"}
    result = {"type": "tool_result", "tool_use_id": "c1", "content": "timed out", **failure}
    history = ["Find it", make_message("assistant", call), make_message("tool", result)]
    await send_spans(log, make_chat(1, history[:1], call), make_chat(2, history))
    (record,) = await read_records(log, "tool_call")
    assert (record.status, record.output) == ("error", {"error": "timed out"})


@pytest.mark.parametrize(
    ("exception_type", "status"),
    [("ValueError", "error"), ("asyncio.exceptions.CancelledError", "interrupted")],
)
async def test_a_failure_has_its_message(log, exception_type, status):
    fields = {"exception.type": exception_type, "exception.message": "no"}
    events = [{"name": "exception", "attributes": encode_attributes(fields)}]
    failure = {"status": {"code": 2}, "events": events}
    await send_spans(log, make_tool(1, **failure), make_chat(2, **failure))
    assert [(r.status, r.output) for r in await read_records(log)] == [
        (status, {"error": "no"})
    ] * 2


async def test_secrets_are_masked_everywhere(log):
    secret = "ghp_" + "aB3dE5fG7h" * 3 + "J9kL1m"
    thinking = {"type": "thinking", "content": f"use {secret}"}
    extra = {"gen_ai.agent.name": secret, "user.note": secret, "gen_ai.conversation.id": secret}
    await send_spans(
        log,
        make_chat(1, [f"my key is {secret}"], thinking, extra=extra),
        make_tool(2, extra={"gen_ai.tool.call.arguments": json.dumps({"key": secret})}),
    )
    records = await read_records(log)
    assert len(records) == 5
    assert secret not in repr(records)


async def test_other_spans_and_logs_are_counted_but_not_stored(log):
    size = await log.size()
    counts = await send_spans(log, make_span(1, {"http.route": "/", "session.id": "web"}))
    assert counts == {"ignored": 1}
    counts = await send_body(log, encode_logs(make_log("", body="GET /")), "logs")
    assert counts == {"ignored": 1}
    assert await log.size() == size
