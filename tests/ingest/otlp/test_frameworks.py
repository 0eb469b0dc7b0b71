"""What real frameworks exported gives the same record, however it is batched and retried."""

import random

import pytest

from colibri.query.conversation import load_conversation_index
from tests.support.otlp import (
    list_spans,
    read_fixture,
    read_prompts,
    read_records,
    read_replies,
    send_body,
    split_request,
)

LANGGRAPH_TOOLS = ["issue_refund", "look_up_order"]
HANDOFF_TOOLS = [*LANGGRAPH_TOOLS, "transfer_to_refunds"]
EXPECTED = {  # the number of model calls, the tools, the replies, and the exported reasoning
    "pydantic-ai.genai": (6, HANDOFF_TOOLS, [4, 5, 6], [1, 2, 3, 4, 5, 6]),
    "openai-agents.genai": (5, HANDOFF_TOOLS, [4, 5], [1, 2, 3, 4]),
    "openai-agents.openinference": (5, HANDOFF_TOOLS, [4, 5], [1, 2, 3, 4, 5]),
    "openai-agents.traceloop": (5, HANDOFF_TOOLS, [4, 5], []),
    "langgraph.genai": (4, LANGGRAPH_TOOLS, [3, 4], []),
    "langgraph.openinference": (4, LANGGRAPH_TOOLS, [3, 4], [1, 2, 3, 4]),
    "langgraph.traceloop": (4, LANGGRAPH_TOOLS, [3, 4], [1, 2, 3]),
    "langgraph.nested": (4, LANGGRAPH_TOOLS, [3, 4], [1, 2, 3]),
}


async def check_usage(log, variant):
    calls = await read_records(log, "model_call")
    usage = sorted((c.input_tokens, c.cache_read_tokens, c.output_tokens) for c in calls)
    assert usage == [(101 + n, 20, 31 + n) for n in range(EXPECTED[variant][0])]
    assert {call.model for call in calls} == {"gpt-5"}


async def check_record(log, variant, tools=None):
    _, all_tools, replies, reasoning = EXPECTED[variant]
    await check_usage(log, variant)
    assert sorted(call.tool for call in await read_records(log, "tool_call")) == (
        tools or all_tools
    )
    assert [r.tool for r in await read_records(log, status="error")] == ["issue_refund"]
    assert await read_prompts(log) == ["Refund order 1.", "Thank you."]
    assert await read_replies(log) == [f"TEXT_{number}" for number in replies]
    thoughts = await read_records(log, "analysis")
    assert [thought.content for thought in thoughts] == [f"THINKING_{n}" for n in reasoning]
    assert len((await log.list_sessions()).sessions) == 2


@pytest.mark.parametrize("variant", EXPECTED)
async def test_one_batch_is_recorded_once(log, variant):
    await send_body(log, body := read_fixture(variant))
    await check_record(log, variant)
    size = await log.size()
    counts = await send_body(log, body)
    assert await log.size() == size
    assert counts == {"duplicate": len(list_spans(body))}
    assert (await log.verify()).valid


@pytest.mark.sqlite
@pytest.mark.parametrize("variant", EXPECTED)
async def test_single_spans_are_recorded_once(log, variant):
    for body in split_request(read_fixture(variant)):
        await send_body(log, body + body)
    await check_record(log, variant)


@pytest.mark.sqlite
@pytest.mark.parametrize("variant", EXPECTED)
async def test_any_order_counts_tokens_and_calls_once(log, variant):
    bodies = split_request(read_fixture(variant))
    random.Random(variant).shuffle(bodies)
    for body in bodies:
        await send_body(log, body)
    await check_usage(log, variant)
    calls = {call.call_id: call.tool for call in await read_records(log, "tool_call")}
    assert sorted(calls.values()) == EXPECTED[variant][1]
    assert sorted(await read_prompts(log)) == ["Refund order 1.", "Thank you."]


@pytest.mark.sqlite
@pytest.mark.parametrize("variant", ["openai-agents.genai", "langgraph.genai", "langgraph.nested"])
@pytest.mark.parametrize("signals", [("traces", "logs"), ("logs", "traces")])
async def test_logs_that_repeat_spans_add_no_calls(log, variant, signals):
    for signal in signals * 2:
        await send_body(log, read_fixture(variant, signal), signal)
    await check_record(log, variant, tools=LANGGRAPH_TOOLS if signals[0] == "logs" else None)


async def test_a_subagent_runs_under_its_tool_call(log):
    await send_body(log, read_fixture("pydantic-ai.genai"))
    calls = {call.tool: call for call in await read_records(log, "tool_call")}
    by_call_id = {record.call_id: record for record in await read_records(log)}
    refund = calls["issue_refund"]
    assert (refund.agent_id, refund.input) == ("svc/refunds", {"order_id": 17})
    assert "payment gateway timeout" in refund.output["error"]
    assert by_call_id[refund.parent_call_id].parent_call_id == calls["transfer_to_refunds"].call_id
    assert calls["look_up_order"].agent_id == "svc/triage"
    index = await log.runtime.run_in_snapshot(load_conversation_index, refund.session_id)
    depths = {item.entry.tool: item.depth for item in index.items if item.call}
    assert depths == {"look_up_order": 0, "transfer_to_refunds": 0, "issue_refund": 1}


@pytest.mark.sqlite
@pytest.mark.parametrize("variant", ["langgraph.traceloop", "langgraph.openinference"])
async def test_wrapped_tool_arguments_and_results_are_unwrapped(log, variant):
    await send_body(log, read_fixture(variant))
    call = (await read_records(log, "tool_call"))[0]
    assert (call.input, call.output) == ({"order_id": 17}, {"order_id": 17, "state": "shipped"})
    assert call.call_id.startswith("call_")
