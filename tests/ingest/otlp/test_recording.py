"""Sessions, conversations, repeated history, tokens' isolation and idle sealing."""

import asyncio
from unittest import mock

import pytest

from colibri import Forbidden, open_log, verify_bundle
from colibri.api.otlp import TraceSealer
from colibri.ingest.otlp.recent import WINDOW_SIZE
from tests.support.otlp import (
    make_agent,
    make_chat,
    make_span,
    make_span_id,
    make_tool,
    make_trace_id,
    read_prompts,
    read_records,
    read_replies,
    send_spans,
)
from tests.support.stores import execute_tampering, get_finding_kinds, insert_forged_event

FIRST, SECOND, THIRD = map(make_trace_id, (1, 2, 3))


async def read_sessions(log):
    return {session.session_id: session for session in (await log.list_sessions()).sessions}


async def test_only_new_messages_are_stored(log):
    texts = ["yes", "Sure?", "yes", "Sure?", "yes", "Done"]
    for turn in range(3):
        chat = make_chat(1, texts[: 2 * turn + 1], texts[2 * turn + 1], trace=turn + 1)
        await send_spans(log, chat)
    assert await read_prompts(log) == texts[::2]
    assert await read_replies(log) == texts[1::2]
    assert await read_records(log, "notification") == []


async def test_a_prompt_repeats_only_after_a_reply(log):
    failed = make_chat(1, ["go"], status={"code": 2})
    for span in failed, make_chat(2, ["go"], "done"), make_chat(3, ["go"], "done"):
        await send_spans(log, span)
    assert await read_prompts(log) == ["go", "go"]
    assert await read_replies(log) == ["done", "done"]


async def test_a_prompt_before_a_prefill_is_stored_once(log):
    histories = ["first", "{"], ["first", "{}"], ["first", "{}", "second", "{"]
    for trace, texts in enumerate(histories, 1):
        await send_spans(log, make_chat(1, texts, trace=trace, conversation="c"))
        await send_spans(log, make_chat(2, texts, trace=trace, conversation="c"))
    assert await read_prompts(log) == ["first", "second"]


async def test_history_from_before_the_recording_is_kept_once(log):
    texts = ["old", "older reply", "new", "reply", "newer"]
    await send_spans(log, make_chat(1, texts[:3], "reply", conversation="c"))
    await send_spans(log, make_chat(1, texts, conversation="c", trace=2))
    (history,) = await read_records(log, "notification")
    assert [m["parts"][0]["value"] for m in history.input["messages"]] == texts[:2]
    assert await read_prompts(log) == ["new", "newer"]


async def test_a_retry_adds_nothing_to_a_long_trace(log):
    await send_spans(log, make_chat(1, ["go"]))
    spans = [make_chat(2, ["go"]), *(make_tool(n) for n in range(3, WINDOW_SIZE + 10))]
    await send_spans(log, *spans)
    size = await log.size()
    await send_spans(log, *spans)
    assert await log.size() == size


async def test_a_retry_in_another_batch_keeps_its_first_agent(log):
    child = make_chat(1, ["go"], "done", parent=2)
    await send_spans(log, child)
    await send_spans(log, child, make_agent(2, "triage"))
    await send_spans(log, make_tool(3, parent=2))
    records = await read_records(log)
    assert [record.agent_id for record in records] == ["svc"] * 3 + ["svc/triage"] * 2
    assert records[2].parent_call_id == records[3].call_id == records[4].parent_call_id


async def test_a_retry_does_not_restore_erased_content(log):
    await send_spans(log, chat := make_chat(1, ["private"], "reply"))
    await log.erase(session_id=FIRST, reason="request")
    await send_spans(log, chat)
    assert [record.content for record in await read_records(log)] == [None] * 3


async def test_repeated_provider_ids_do_not_merge_calls(log):
    tool_id, response_id = {"gen_ai.tool.call.id": "call_0"}, {"gen_ai.response.id": "constant"}
    await send_spans(log, make_tool(1, extra=tool_id), make_chat(2, extra=response_id))
    await send_spans(log, make_tool(3, extra=tool_id), make_chat(4, extra=response_id))
    assert [c.call_id for c in await read_records(log, "tool_call")] == ["call_0", make_span_id(3)]
    assert len(await read_records(log, "model_call")) == 2


async def test_a_cycle_of_parents_is_recorded(log):
    await send_spans(
        log, make_span(1, {}, parent=2), make_span(2, {}, parent=1), make_tool(3, parent=1)
    )
    assert len(await read_records(log)) == 1


async def test_a_conversation_id_groups_traces(log):
    for trace, conversation in enumerate(["c\0", "c\0", "other"], 1):
        await send_spans(log, make_chat(1, [f"p{trace}"], trace=trace, conversation=conversation))
    assert await read_prompts(log, session_id=FIRST) == ["p1", "p2"]
    assert await read_prompts(log, task_id="c\0") == ["p1", "p2"]


async def send_late_conversation(log):
    """Send three traces. The first and the last get their id from a root in a later request."""
    for trace in 1, 2, 3:
        conversation = "c" if trace == 2 else None
        await send_spans(
            log, make_chat(1, [f"p{trace}"], trace=trace, parent=9, conversation=conversation)
        )
        if trace == 3:
            await TraceSealer(log, 0).seal_idle_traces()
        for name in "c", "c", "other":
            await send_spans(log, make_span(9, {"session.id": name}, trace=trace))


async def test_a_later_batch_can_bring_the_conversation_id(log):
    await send_late_conversation(log)
    assert len(await read_records(log, "lifecycle")) == 2
    assert await read_prompts(log, session_id=FIRST) == ["p1", "p2", "p3"]
    assert await read_prompts(log, task_id="c") == ["p1", "p2", "p3"]
    assert await read_prompts(log, task_id="other") == []
    session = await log.get_session(THIRD)
    assert (session.task_id, session.continues) == ("c", FIRST)
    assert [row.input_tokens for row in (await log.usage(by="session")).rows] == [300]
    assert [s.session_id for s in (await log.summary()).sessions] == [FIRST]
    assert (await log.verify()).valid


@pytest.mark.parametrize("selection", [{"sessions": [FIRST]}, {"tasks": ["c"]}])
async def test_a_bundle_of_a_conversation_has_its_late_traces(log, tmp_path, selection):
    await send_late_conversation(log)
    await log.export(bundle := tmp_path / "bundle", **selection)
    report = await verify_bundle(bundle, key=(await log.checkpoint()).verifier_key)
    assert report.findings == []
    assert {s.session_id for s in report.sessions} == {FIRST, SECOND, THIRD, f"{THIRD}.2"}


CONVERSATION_SCOPES = pytest.mark.parametrize("scope", [{"session_id": FIRST}, {"task_id": "c"}])


async def collect_finding_kinds(log, bundle):
    """Return the kinds of the findings in the store, and in a bundle of the whole store."""
    report = await log.verify()
    with mock.patch("colibri.query.integrity.HoldHistory.describe_violation", return_value=None):
        await log.export(bundle)
    bundle_report = await verify_bundle(bundle, key=report.verifier_key)
    return get_finding_kinds(report), get_finding_kinds(bundle_report)


@CONVERSATION_SCOPES
async def test_holds_and_erasures_cover_a_late_trace(log, scope):
    await send_late_conversation(log)
    await send_spans(log, make_chat(1, ["unrelated"], trace=4))
    await log.hold(**scope, reason="audit")
    for session_id in FIRST, f"{THIRD}.2":
        with pytest.raises(Forbidden):
            await log.erase(session_id=session_id, reason="request")
    await log.release(**scope, reason="done")
    await log.erase(**scope, reason="request")
    assert {r.session_id for r in await read_records(log) if r.content} == {make_trace_id(4)}
    assert (await log.verify()).valid


@CONVERSATION_SCOPES
async def test_an_erasure_under_a_hold_on_a_late_trace_is_a_finding(log, tmp_path, scope):
    await send_late_conversation(log)
    await log.hold(**scope, reason="audit")
    with mock.patch("colibri.retention.erase._check_not_held"):
        await log.erase(session_id=THIRD, reason="request")
    assert await collect_finding_kinds(log, tmp_path / "bundle") == ({"missing"}, {"missing"})


@CONVERSATION_SCOPES
async def test_an_erasure_before_the_link_violates_no_hold(log, tmp_path, scope):
    await send_spans(log, make_chat(1, ["p1"], conversation="c"), make_chat(1, ["p2"], trace=2))
    await log.hold(**scope, reason="audit")
    await log.erase(session_id=SECOND, reason="request")
    await send_spans(log, make_span(9, {"session.id": "c"}, trace=2))
    assert (await log.get_session(SECOND)).continues == FIRST
    assert await collect_finding_kinds(log, tmp_path / "bundle") == (set(), set())


async def test_a_task_of_only_late_traces_can_be_held_exported_and_verified(db, tmp_path):
    async with open_log(db) as log:
        await send_spans(log, make_chat(1, ["p1"], parent=9))
        await send_spans(log, make_span(9, {"session.id": "c"}))
        await log.hold(task_id="c", reason="audit")
        report = await log.verify("c")
        assert (report.valid, report.message) == (True, None)
        await log.export(bundle := tmp_path / "bundle", tasks=["c"])
        assert (await verify_bundle(bundle, key=report.verifier_key)).findings == []
        (prompt,) = await read_records(log, "prompt")
        execute_tampering(db, "UPDATE contents SET body = 'forged' WHERE seq = ?", [prompt.seq])
        assert get_finding_kinds(await log.verify("c")) == {"altered"}


@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM lookups WHERE key = 'links:c'",
        "UPDATE lookups SET key = 'actions:c' WHERE key = 'links:c'",
        f"DELETE FROM lookups WHERE key = 'continues:{THIRD}'",
        f"DELETE FROM session_events WHERE key = '{SECOND}'",
    ],
)
async def test_an_index_edit_cannot_hide_a_late_trace_from_task_verification(db, sql, is_cached):
    async with open_log(db) as log:
        await send_late_conversation(log)
        await log.replay()  # saves the projections to their tables
        for _ in range(2 if is_cached else 0):
            assert (await log.verify("c")).findings == []
        execute_tampering(db, sql)
        assert get_finding_kinds(await log.verify("c")) == {"projection_drift"}


async def test_task_verification_covers_a_trace_that_is_linked_after_a_cached_prefix(db):
    async with open_log(db) as log:
        await send_spans(log, make_chat(1, ["p1"], conversation="c"), make_chat(1, ["p2"], trace=2))
        (prompt,) = [r for r in await read_records(log, "prompt") if r.session_id == SECOND]
        assert (await log.verify("c")).valid
        await send_spans(log, make_span(9, {"session.id": "c"}, trace=2))
        execute_tampering(db, "UPDATE contents SET body = 'forged' WHERE seq = ?", [prompt.seq])
        assert get_finding_kinds(await log.verify("c")) == {"altered"}


async def test_a_forged_link_has_no_effect(db):
    async with open_log(db) as log:
        await send_spans(log, make_chat(1, ["p1"], conversation="c"), make_chat(1, ["p2"], trace=2))
    link = {"call_id": SECOND, "conversation_id": "c", "continues": FIRST}
    fields = {"id": "x", "session_id": "x", "step_index": 0, "agent_id": "svc", "tool": "x"}
    insert_forged_event(db, kind="action", status="ok", **fields, **link)
    async with open_log(db) as log:
        assert await read_prompts(log, session_id=FIRST) == ["p1"]
        assert await read_prompts(log, task_id="c") == ["p1"]


async def test_tokens_with_the_same_ids_have_separate_sessions(log):
    for token in "alpha", "beta":
        for trace in 1, 2:
            await send_spans(log, make_chat(1, [token], trace=trace, conversation="c"), token=token)
    assert await read_prompts(log, session_id=FIRST) == ["alpha"] * 2
    assert await read_prompts(log, session_id=f"{FIRST}.2") == ["beta"] * 2


async def test_a_span_never_joins_a_session_that_another_agent_started(log):
    await log.start_session("occupied", session_id=FIRST, agent_id="other")
    await send_spans(log, make_tool(1))
    await TraceSealer(log, 0).seal_idle_traces()
    await log.start_session("occupied", continues=f"{FIRST}.2", agent_id="other")
    await send_spans(log, make_tool(2))
    assert [record.session_id for record in await read_records(log)] == [f"{FIRST}.2", f"{FIRST}.3"]


async def test_idle_traces_are_sealed_and_a_late_span_continues_them(log):
    await log.start_session("manual", session_id="manual")
    await log.record_action(session_id="manual", agent_id="a", tool="ls")
    await send_spans(log, first := make_tool(1))
    await TraceSealer(log, 3600).seal_idle_traces()
    assert not (await read_sessions(log))[FIRST].sealed
    sealer = TraceSealer(log, 0)
    await sealer.seal_idle_traces()
    await send_spans(log, first)
    assert {id: s.sealed for id, s in (await read_sessions(log)).items()} == {
        FIRST: True,
        "manual": False,
    }
    await send_spans(log, first, make_tool(2))
    await sealer.seal_idle_traces()
    late = (await read_sessions(log))[f"{FIRST}.2"]
    assert (late.continues, late.sealed) == (FIRST, True)
    assert len(await read_records(log, session_id=FIRST)) == 2
    assert (await log.verify()).valid


async def test_concurrent_retries_and_seals_lose_and_repeat_nothing(log):
    sends = [send_spans(log, make_tool(number % 10 + 1)) for number in range(30)]
    await asyncio.gather(*sends, *(TraceSealer(log, 0).seal_idle_traces() for _ in range(5)))
    assert sorted(r.call_id for r in await read_records(log)) == [*map(make_span_id, range(1, 11))]
    assert (await log.verify()).valid
