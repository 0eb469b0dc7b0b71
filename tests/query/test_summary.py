import asyncio
import json
from datetime import datetime, timedelta

import pytest

import colibri
from colibri.core.entries import TOKEN_FIELDS
from tests.support.host_runs import RecordedRun
from tests.support.search import build_index
from tests.support.stores import execute_tampering


async def record_call(log, session_id, call_id, command, *statuses, **fields):
    """Record a start and a result with each of `statuses`."""
    call = {"session_id": session_id, "agent_id": "a1", "tool": "Bash", "call_id": call_id}
    return [
        await log.record_action(status=status, input={"command": command}, **call | fields)
        for status in ("started", *statuses)
    ]


async def record_prompt(log, session_id, text, **fields):
    fields = {"tool": "ask", "action_type": "prompt", "input": {"prompt": text}, **fields}
    return await log.record_action(session_id=session_id, agent_id="a1", **fields)


async def record_conversation(log):
    """Record a session, two continuations and an unrelated session."""
    await log.start_session("Agent in /p", session_id="s1", project="/p")
    await record_prompt(log, "s1", "\nFix the\nupload test")
    await record_call(log, "s1", "c1", "make > build.log", "ok", "error")
    await record_call(log, "s1", "c2", "rm -rf src", "denied")
    await record_call(log, "s1", "c3", "sleep 9")
    await log.start_session("Agent in /p", session_id="s2", project="/p", continues="s1")
    await log.record_action(session_id="s2", agent_id="a1/sub", tool="Bash", call_id="c3")
    await log.start_session("Agent in /p", session_id="s3", project="/p", continues="s2")
    await record_prompt(log, "s3", "Deploy it")
    await record_call(log, "s3", "c4", "deploy")
    await log.start_session("Unrelated", session_id="other", project="/p2")
    await record_call(log, "other", "c1", "ls", "ok", agent_id="a10", source="otlp")


async def list_values(log, field, **filters):
    return [getattr(record, field) for record in (await log.list_records(**filters)).records]


async def test_summary_covers_the_conversation_with_its_latest_results(log):
    await record_conversation(log)
    other, summary = (await log.summary()).sessions
    assert (other.title, other.flags) == ("Unrelated", [])
    assert (summary.title, summary.session_ids) == ("Fix the upload test", ["s1", "s2", "s3"])
    assert (summary.prompt_count, summary.call_count, summary.unfinished_count) == (2, 4, 1)
    assert (summary.error_count, summary.denied_count) == (1, 1)
    assert summary.files == ["build.log"]
    assert [(flag.rule, flag.status) for flag in summary.flags] == [("recursive_delete", "denied")]
    assert (await log.summary(session_id="s1")).sessions == [summary]
    assert (await log.summary(project="/p")).sessions == [summary]
    assert (await log.summary(limit=1)).more
    titles = [session.title for session in (await log.list_sessions()).sessions]
    assert titles == ["Unrelated", "Deploy it", "Agent in /p", "Fix the upload test"]


async def test_filters(log):
    await record_conversation(log)
    assert await list_values(log, "session_id", session_id="s1", type="prompt") == ["s1", "s3"]
    assert await list_values(log, "session_id", session_id="s2", type="prompt") == ["s3"]
    assert await list_values(log, "call_id", status="error") == ["c1"]
    assert await list_values(log, "call_id", status="ok", tool="Bash", project="/p") == ["c3"]
    assert await list_values(log, "call_id", status="unresolved") == ["c4"]
    assert await list_values(log, "status", flagged=True) == ["started", "denied"]
    assert await list_values(log, "agent_id", source="otlp", status="ok") == ["a10"]
    assert set(await list_values(log, "agent_id", agent_id="a1", kind="all")) == {"a1", "a1/sub"}
    _, first, correction = (await log.list_records(tool="Bash", limit=3)).records
    assert (first.corrected_by, correction.corrected_by) == (correction.seq, None)
    for _ in range(2):  # by a scan, then by the index
        hits = (await log.search("bash", agent_id="a1", session_id="s1", status="ok")).records
        assert [hit.agent_id for hit in hits] == ["a1/sub"]
        await build_index(log)
    with pytest.raises(colibri.InvalidParams, match="unresolved"):
        await log.list_records(status="failed")


async def test_erasure_covers_the_conversation_and_keeps_its_counts_and_project(log):
    await record_conversation(log)
    await log.erase(session_id="s1", reason="request")
    assert set(await list_values(log, "content_state", session_id="s1", kind="all")) == {"erased"}
    assert set(await list_values(log, "content_state", session_id="other", kind="all")) == {"plain"}
    (summary,) = (await log.summary(project="/p")).sessions
    assert (summary.title, summary.project, summary.files, summary.flags) == (None, None, [], [])
    assert (summary.error_count, summary.denied_count, summary.unread_count) == (1, 1, 4)
    assert summary.verified
    assert len((await log.list_sessions(project="/p")).sessions) == 3
    assert (await log.verify()).valid


async def test_erasing_a_start_names_every_result_and_keeps_the_flag(log):
    await log.start_session("work", session_id="s1")
    start, *results = await record_call(log, "s1", "c1", "sudo make", "ok", "error")
    receipt = await log.erase([start.id], reason="request")
    assert receipt.other_halves == [result.id for result in results]
    assert [flag.rule for flag in (await log.summary()).sessions[0].flags] == ["sudo"]


async def test_today_is_the_local_day_in_which_it_happened(log, set_time_zone):
    set_time_zone("LINT-14")
    midnight = datetime.now().astimezone().replace(hour=0, minute=0, second=0, microsecond=0)
    await log.start_session("work", session_id="s1")
    await record_prompt(log, "s1", "Late", occurred_at=midnight - timedelta(seconds=1))
    await record_call(log, "s1", "c1", "false", "error", occurred_at=midnight)
    (today,) = (await log.summary(since="today")).sessions
    assert (today.title, today.prompt_count, today.error_count) == ("Late", 0, 1)
    (yesterday,) = (await log.summary(since="Yesterday", until="yesterday")).sessions
    assert (yesterday.prompt_count, yesterday.error_count) == (1, 0)
    assert await list_values(log, "call_id", since="today", kind="all") == ["c1", "c1"]


async def test_altered_call_makes_the_summary_unverified(log, db):
    await log.start_session("work", session_id="s1")
    start, _ = await record_call(log, "s1", "c1", "rm -rf src", "ok")
    body = json.dumps({"input": {"command": "ls"}}).encode()
    execute_tampering(db, "UPDATE contents SET body = ? WHERE seq = ?", (body, start.seq))
    (summary,) = (await log.summary()).sessions
    assert (summary.verified, summary.unread_count) == (False, 1)


async def test_event_names_of_the_released_hook_are_understood(log):
    await log.start_session("Claude Code in /p", session_id="s1", project="/p")
    await record_prompt(log, "s1", "Clean up", tool="UserPromptSubmit", action_type=None)
    denial = {"context": {"event": "PermissionDenied"}}
    await record_call(log, "s1", "c1", "rm a.txt", "error", **denial)
    (summary,) = (await log.summary()).sessions
    assert (summary.title, summary.call_count, summary.files) == ("Clean up", 1, [])
    assert (summary.error_count, summary.denied_count) == (0, 1)
    assert await list_values(log, "tool", type="prompt") == ["UserPromptSubmit"]


async def test_search_ignores_color_codes_and_finds_a_session_by_its_id(log):
    session_id = "0b6f1c52-4c0e-4f0b-9d1e-7a3f2f6f8a11"
    await log.start_session("work", session_id=session_id)
    prompt = await record_prompt(log, session_id, "Run it")
    result = await log.record_action(
        session_id=session_id, agent_id="a1", tool="Bash", output="\x1b[31mFAILED\x1b[0m test_a"
    )
    for _ in range(2):  # by a scan, then by the index
        (hit,) = (await log.search("failed", kind="all")).records
        assert (hit.id, hit.snippet) == (result.id, "Bash FAILED test_a")
        for query in (session_id, session_id[:8]):
            assert [hit.id for hit in (await log.search(query, kind="all")).records] == [prompt.id]
        await build_index(log)


@pytest.mark.slow
@pytest.mark.parametrize("host", ["claude-code", "codex", "gemini", "copilot"])
async def test_recorded_run_of_a_real_host(db, host):
    await asyncio.to_thread(RecordedRun(host).replay_hooks, db)
    async with colibri.open_log(db) as log:
        before = await log.summary()
        last, first = sorted(before.sessions, key=lambda summary: summary.title, reverse=True)
        assert (first.title[:9], last.title[:9]) == ("PROMPT_1:", "PROMPT_4:")
        assert (first.source, first.prompt_count) == (host, 3)
        assert (first.error_count, first.denied_count, first.unfinished_count) == (1, 1, 1)
        assert [(flag.detail, flag.status) for flag in first.flags] == [("rm -rf build", "denied")]
        assert first.files == ["NOTES.md", "migration.log", "src/app.py", "src/config.py"]
        total = (await log.usage()).total
        for name in TOKEN_FIELDS:
            assert getattr(total, name) == getattr(first.usage, name) + getattr(last.usage, name)
        await log.retain(older_than="0s")
        assert await log.summary() == before
        await log.erase(session_id=first.session_id, reason="request")
        assert (await log.usage()).total == total
