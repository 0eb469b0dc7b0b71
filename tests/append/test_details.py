import pytest

import colibri
from colibri.append.captured import REASONING, CapturedEvent, RecordEvents
from tests.support.stores import record_thought

MODEL_CALL = {
    "action_type": "model_call",
    "source": "codex",
    "duration_ms": 12,
    "parent_call_id": "c0",
    "model": "gpt-5",
    "input_tokens": 100,
    "output_tokens": 30,
    "cache_read_tokens": 20,
    "cache_write_tokens": 0,
    "cache_write_1h_tokens": 0,
}


async def record_action(log, **fields):
    return await log.record_action(session_id="s1", agent_id="a1", **{"tool": "model", **fields})


async def test_action_details_survive_erasure(log):
    await log.start_session("work", session_id="s1")
    action = await record_action(log, occurred_at="2026-04-17T11:30:00+02:00", **MODEL_CALL)
    await log.erase(action.id, reason="request")
    record = await log.get_record(action.id)
    assert {name: getattr(record, name) for name in MODEL_CALL} == MODEL_CALL
    assert record.occurred_at == "2026-04-17T09:30:00.000Z"
    assert (await log.verify()).valid


async def test_time_filters_use_occurred_at(log):
    earlier = await record_thought(log, occurred_at="2020-01-02T03:04:05Z", source="python")
    current = await record_thought(log)
    assert [r.id for r in (await log.list_records(until="2020-01-02")).records] == [earlier.id]
    assert [r.id for r in (await log.list_records(since="1h")).records] == [current.id]
    assert colibri.verify_chain([earlier, current]).valid


@pytest.mark.parametrize(
    "details",
    [
        {"action_type": "PreToolUse"},
        {"source": "/home/ada"},
        {"occurred_at": "noon"},
        {"input_tokens": -1},
        {"duration_ms": 1.5},
        {"model": ""},
        {"tokens": 1},
    ],
    ids=lambda details: next(iter(details)),
)
async def test_invalid_details_are_rejected_by_name(log, details):
    await log.start_session("work", session_id="s1")
    with pytest.raises(colibri.InvalidParams, match=next(iter(details))):
        await record_action(log, **details)


async def test_captured_reasoning_becomes_one_chained_thought(log):
    fields = {"session_id": "conversation", "agent_id": "a1", "intent": "work", "tool": "model"}
    event = CapturedEvent(key="k", action_type=REASONING, output="A race.", imported=True, **fields)
    first, repeated = await log.runtime.writer.submit_request(RecordEvents([event, event]))
    assert (first.id, first.is_duplicate, repeated.is_duplicate) == (repeated.id, False, True)
    (thought,) = (await log.list_records(task_id="conversation")).records
    assert (thought.type, thought.content) == ("analysis", "A race.")
    assert thought.imported_at == thought.timestamp
    assert (await log.verify("conversation")).valid
