import random
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest
from genai_prices import Usage, calc_price

import colibri
from colibri.core.entries import TOKEN_FIELDS, USAGE_FIELDS
from colibri.projections import usage_check
from tests.support.stores import execute_tampering, insert_forged_event
from tests.support.transcripts import Conversation

TIERED_MODEL = "gemini-2.5-pro"
START = datetime(2026, 3, 7, tzinfo=UTC)


async def record_model_call(log, session_id="s1", agent_id="a1", model="gpt-4o", **fields):
    return await log.record_action(
        session_id=session_id,
        agent_id=agent_id,
        tool="model",
        action_type="model_call",
        model=model,
        **fields,
    )


def compute_expected_cost(call):
    counts = {name: call.get(name, 0) for name in USAGE_FIELDS}
    counts["input_tokens"] += counts["cache_read_tokens"] + counts["cache_write_tokens"]
    time = call.get("occurred_at")
    return float(
        calc_price(Usage(**counts), call["model"], genai_request_timestamp=time).total_price
    )


async def test_one_hour_cache_writes_of_a_transcript_have_their_own_price(log, tmp_path):
    conversation, model = Conversation(tmp_path / "history"), "claude-sonnet-4-5"
    conversation.submit_prompt("go")
    for output_count in 1, 150:  # the second line corrects the first
        usage = {
            "output_tokens": output_count,
            "cache_creation_input_tokens": 50_000,
            "cache_creation": {"ephemeral_1h_input_tokens": 40_000},
        }
        message = {"id": "msg_1", "model": model, "content": [], "usage": usage}
        conversation.append_line("assistant", message=message)
        await log.import_transcripts(conversation.path)
    call = {"model": model, "output_tokens": 150, "cache_write_tokens": 50_000}
    expected_cost = compute_expected_cost(call | {"cache_write_1h_tokens": 40_000})
    assert expected_cost > compute_expected_cost(call)
    for total in (await log.usage()).total, (await log.summary()).sessions[0].usage:
        assert total.cache_write_tokens == 50_000
        assert total.cost_usd == pytest.approx(expected_cost)


async def test_one_hour_cache_writes_cannot_exceed_all_cache_writes(log):
    await log.start_session("work", session_id="s1")
    with pytest.raises(colibri.InvalidParams, match="must not exceed cache_write_tokens"):
        await record_model_call(log, cache_write_tokens=1, cache_write_1h_tokens=2)


async def test_totals_equal_the_sum_of_calls_priced_one_by_one(db, set_time_zone):
    set_time_zone("NPT-5:45")
    rng = random.Random(1)
    calls = [
        {
            "model": rng.choice([TIERED_MODEL, "claude-sonnet-4-5", "deepseek-chat", "gpt-4o"]),
            "occurred_at": START
            + timedelta(hours=rng.choice([3, 18]), seconds=rng.randrange(3600)),
            **{name: rng.randrange(1, 130_000) for name in TOKEN_FIELDS},
        }
        for _ in range(80)
    ]
    for call in calls[::2]:
        call["cache_write_1h_tokens"] = rng.randint(0, call["cache_write_tokens"])
    async with colibri.open_log(db) as log:
        await log.start_session("work", session_id="s1")
        for call in calls[:50]:
            await record_model_call(log, **call)
        await log.replay()  # so that the table and the unsaved tail both have rows
        for call in calls[50:]:
            await record_model_call(log, **call)
        times = sorted(call["occurred_at"] for call in calls)
        for since, until in [(times[0], times[-1]), (times[9], times[60]), (times[5], times[6])]:
            selected = [call for call in calls if since <= call["occurred_at"] <= until]
            expected = Counter()
            for call in selected:
                expected[str(call["occurred_at"].astimezone().date())] += call["output_tokens"]
            report = await log.usage(since=since, until=until)
            assert {row.key: row.output_tokens for row in report.rows} == expected
            assert report.total.cost_usd == pytest.approx(sum(map(compute_expected_cost, selected)))
        report = await log.usage(since="2026-03-08")
        assert [row.key for row in report.rows] == ["2026-03-08"]
        assert report.rows[0] == (await log.usage()).rows[1]
        assert (await log.summary()).sessions[0].usage == (await log.usage()).total
        assert (await log.verify()).valid


async def test_a_correction_is_priced_in_the_tier_of_its_call(log):
    await log.start_session("work", session_id="s1")
    call = {"model": TIERED_MODEL, "call_id": "r1"}
    await record_model_call(log, **call, input_tokens=250_000, output_tokens=1)
    await record_model_call(log, **call, output_tokens=9_999)
    expected = compute_expected_cost({**call, "input_tokens": 250_000, "output_tokens": 10_000})
    assert (await log.usage()).total.cost_usd == pytest.approx(expected)


async def test_unknown_cost_is_not_zero_and_makes_a_total_partial(log):
    await log.start_session("work", session_id="s1")
    for model in ("openai/gpt-4o", "in-house-1", None):
        await record_model_call(log, model=model, input_tokens=1_000_000)
    report = await log.usage(by="model")
    costs = {row.key: row.cost_usd for row in report.rows}
    assert costs == {"openai/gpt-4o": 2.5, "in-house-1": None, None: None}
    assert (report.total.cost_usd, report.total.cost_is_partial) == (2.5, True)
    assert report.total.unpriced_models == ["in-house-1", "unknown"]


async def test_groups_and_filters_survive_erasure_and_replay(log):
    await log.start_session("work", session_id="s1", project="/p")
    await log.start_session("more", session_id="s2", project="/p", continues="s1")
    await log.start_session("other", session_id="s3", project="/p")
    await log.start_session("elsewhere", session_id="s4", project="/q")
    for session_id, agent_id, count in [("s1", "a", 1), ("s2", "a/b", 2), ("s3", "ab", 4)]:
        await record_model_call(log, session_id, agent_id, output_tokens=count)
    await record_model_call(log, "s4", "c", output_tokens=8, source="otlp")

    async def get_counts(**query):
        return {row.key: row.output_tokens for row in (await log.usage(**query)).rows}

    await log.erase(session_id="s1", reason="request")
    await log.replay()
    assert await get_counts(by="session") == {"s1": 3, "s3": 4, "s4": 8}
    assert await get_counts(by="project") == {"/p": 7, "/q": 8}
    assert await get_counts(by="agent", agent_id="a") == {"a": 1, "a/b": 2}
    assert await get_counts(by="model", project="/p") == {"gpt-4o": 7}
    assert await get_counts(by="model", session_id="s1") == {"gpt-4o": 3}
    assert await get_counts(by="model", source="otlp") == {"gpt-4o": 8}
    with pytest.raises(colibri.NotFound):
        await log.usage(session_id="absent")


@pytest.mark.parametrize(
    "sql", ["UPDATE usage_sums SET output_tokens = 1", "DELETE FROM usage_sums"]
)
async def test_edited_total_is_marked_and_found_and_replay_repairs_it(log, db, sql):
    await log.start_session("work", session_id="s1")
    await record_model_call(log, output_tokens=100)
    await log.replay()
    assert (await log.usage()).verified
    execute_tampering(db, sql)
    assert not (await log.usage()).verified
    assert (await log.health()).status == "degraded"
    assert [finding.place for finding in (await log.verify()).findings] == ["table usage_sums"]
    assert (await log.summary()).sessions[0].usage.output_tokens == 100
    await log.replay()
    assert (await log.usage()).total.output_tokens == 100


async def read_usage(db, **query):
    async with colibri.open_log(db, read_only=True) as log:
        return await log.usage(**query)


@pytest.fixture
async def attested_db(db, monkeypatch):
    """A store with an attested call in January and in February, and a later one in February."""
    monkeypatch.setattr(usage_check, "CHUNK_EVENTS", 2)
    async with colibri.open_log(db) as log:
        await log.start_session("work", session_id="s1")
        for month in "01", "02":
            await record_model_call(log, input_tokens=10, occurred_at=f"2026-{month}-10T00:00:00Z")
        await log.usage()
        await record_model_call(log, input_tokens=5, occurred_at="2026-02-10T00:01:00Z")
    return db


async def test_attested_events_are_not_scanned_again(attested_db, monkeypatch):
    starts, check_range = [], usage_check.is_range_in_tree
    monkeypatch.setattr(
        usage_check, "is_range_in_tree", lambda *args: starts.append(args[1]) or check_range(*args)
    )
    report = await read_usage(attested_db)
    assert (report.verified, report.total.input_tokens, starts) == (True, 25, [4])


@pytest.mark.parametrize(
    "sql",
    [
        "UPDATE usage_sums SET input_tokens = 1 WHERE key < '2026-02'",
        "UPDATE usage_sums SET input_tokens = 5 WHERE key > '2026-02'",
        "DELETE FROM usage_sums WHERE key < '2026-02'",
        "UPDATE usage_sums SET key = '2026-03' || substr(key, 8) WHERE key < '2026-02'",
    ],
)
@pytest.mark.parametrize("keeps_attestation", [True, False])
async def test_later_writes_do_not_attest_an_edit(attested_db, sql, keeps_attestation):
    execute_tampering(attested_db, sql)
    if not keeps_attestation:
        execute_tampering(attested_db, "DELETE FROM cursors WHERE name = 'digests of usage'")
    async with colibri.open_log(attested_db) as log:
        for _ in range(3):
            await record_model_call(log, input_tokens=1, occurred_at="2026-04-10T00:00:00Z")
        assert not (await log.usage()).verified
    assert not (await read_usage(attested_db)).verified


async def test_corrupt_attestation_is_no_false_alarm(attested_db):
    sql = "UPDATE cursors SET leaf_hash = ? WHERE name = 'digests of usage'"
    execute_tampering(attested_db, sql, (bytes(64),))
    assert (await read_usage(attested_db)).verified


async def test_forged_call_marks_its_month_even_after_acknowledgement(attested_db):
    fields = {"kind": "action", "id": "f", "session_id": "s1", "step_index": 3, "agent_id": "a1"}
    insert_forged_event(
        attested_db, **fields, tool="model", status="ok", input_tokens=7, content_hash="0" * 64
    )
    assert not (await read_usage(attested_db)).verified
    async with colibri.open_log(attested_db) as log:
        await log.acknowledge("tested")
    assert not (await read_usage(attested_db)).verified
    assert (await read_usage(attested_db, since="2026-02-05")).verified


async def test_call_hidden_from_a_split_quarter_hour_is_reported(attested_db):
    execute_tampering(attested_db, "DELETE FROM session_events WHERE seq = 4")
    with pytest.raises(colibri.DamagedStore):
        await read_usage(attested_db, since="2026-02-10T00:00:30Z")


@pytest.mark.sqlite
@pytest.mark.parametrize("by", ["project", "session"])
async def test_altered_session_start_marks_the_groupings_that_use_it(attested_db, by):
    assert (await read_usage(attested_db, by=by)).verified
    sql = 'UPDATE events SET entry = replace(entry, \'"timestamp":"2\', \'"timestamp":"1\')'
    execute_tampering(attested_db, f"{sql} WHERE seq = 1")
    assert not (await read_usage(attested_db, by=by)).verified
    assert (await read_usage(attested_db, by="day")).verified
