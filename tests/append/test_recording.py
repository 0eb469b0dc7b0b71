import asyncio
import json
import re

import pytest

import colibri
from colibri import NewThought
from tests.support.stores import append_thoughts, record_thought, verify_store


async def test_each_task_has_its_own_chain(log, unblocked):
    records = [await record_thought(log, str(i), f"t{i % 2}") for i in range(6)]
    assert [record.seq for record in records] == [1, 2, 3, 4, 5, 6]
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", records[0].timestamp)
    assert colibri.verify_chain(records[::2]).valid
    assert colibri.verify_chain(records[1::2]).valid
    head, empty = await log.chain_head("t1"), await log.chain_head("never")
    assert (head.hash, head.length) == (records[5].hash, 3)
    assert (empty.hash, empty.length) == (colibri.ZERO_HASH, 0)
    report = await log.verify()
    assert (report.valid, report.record_count, report.event_count) == (True, 6, 7)


async def test_any_text_round_trips_unchanged(log):
    texts = ["é", "😀", "\u2028", "a\x00b", "a\r\nb", "", "null", "007", "'\"\\", "x" * 2**20]
    for text in texts:
        name = text[:256] or "t"
        record = await record_thought(log, text, name, agent_id=name)
        stored = await log.get_record(record.id)
        assert (stored.content, stored.task_id, stored.verified) == (text, name, True)
    await log.replay()
    for text in texts[:5]:
        page = await log.list_records(task_id=text, agent_id=text)
        assert [record.content for record in page.records] == [text]
    assert (await log.verify()).valid


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"type": "dream"}, "plan, analysis"),
        ({"task_id": ""}, "task_id must not be empty"),
        ({"task_id": None}, "task_id must be a string"),
        ({"agent_id": "a" * 257}, "256"),
        ({"agent_id": "\ud83d"}, "surrogate"),
        ({"content": "a\ud83d"}, "surrogate"),
        ({"content": b"bytes"}, "must be a string"),
        ({"content": "é" * (2**19 + 1)}, "1 MiB"),
        ({"idempotency_key": ""}, "idempotency_key"),
        ({"expected_prev_hash": "g" * 64}, "64 hex"),
    ],
)
async def test_invalid_input_is_rejected_and_appends_nothing(log, fields, message):
    with pytest.raises(colibri.InvalidParams, match=message):
        await record_thought(log, **fields)
    assert await log.size() == 1


async def test_invalid_request_does_not_fail_others_in_its_commit(log):
    conflicting_batch = [
        NewThought("plan", "t1", "a1", "rolled back"),
        NewThought("plan", "t2", "a1", "x", expected_prev_hash="f" * 64),
    ]
    first, failure, last = await asyncio.gather(
        record_thought(log, "first"),
        log.record_thoughts(conflicting_batch),
        record_thought(log, "last"),
        return_exceptions=True,
    )
    assert isinstance(failure, colibri.Conflict)
    assert "thoughts[1]" in str(failure)
    assert (last.seq, last.prev_hash) == (first.seq + 1, first.hash)
    assert [r.content for r in (await log.list_records()).records] == ["first", "last"]
    assert (await log.verify()).valid


async def test_batch_is_atomic(log):
    with pytest.raises(colibri.InvalidParams, match=r"thoughts\[1\]: type"):
        await log.record_thoughts([NewThought("plan", "t", "a", ""), NewThought("", "t", "a", "")])
    assert await log.record_thoughts([]) == []
    assert await log.size() == 1


async def test_only_one_concurrent_append_matches_expected_prev_hash(log):
    head = await record_thought(log, expected_prev_hash=colibri.ZERO_HASH)
    appends = (record_thought(log, expected_prev_hash=head.hash) for _ in range(10))
    results = await asyncio.gather(*appends, return_exceptions=True)
    assert sum(isinstance(result, colibri.Conflict) for result in results) == 9
    assert (await log.chain_head("t1")).length == 2


async def test_idempotency_key_persists_across_commits_restarts_and_replay(db):
    idempotent_fields = {"idempotency_key": "the-key", "expected_prev_hash": colibri.ZERO_HASH}
    async with colibri.open_log(db) as log:
        first, retry = await asyncio.gather(
            record_thought(log, **idempotent_fields), record_thought(log, **idempotent_fields)
        )
        assert first == retry == await record_thought(log, **idempotent_fields)
    async with colibri.open_log(db) as log:
        assert await record_thought(log, **idempotent_fields) == first
        await log.replay()
        assert await record_thought(log, **idempotent_fields) == first
        for change in ({"content": "other"}, {"type": "decision"}, {"task_id": "t2"}):
            with pytest.raises(colibri.Conflict, match=first.id):
                await record_thought(log, **idempotent_fields, **change)
        assert (await record_thought(log, agent_id="a2", idempotency_key="the-key")).seq == 2
        assert "the-key" not in (await log.prove(first.id)).entry


async def test_parent_must_be_an_earlier_thought_of_the_task(log):
    parent, other = await record_thought(log), await record_thought(log, task_id="t2")
    child = await record_thought(log, parent_id=parent.id)
    assert json.loads((await log.prove(child.id)).entry)["parent_id"] == parent.id
    with pytest.raises(colibri.InvalidParams, match="parent_id"):
        await record_thought(log, parent_id=other.id)
    with pytest.raises(colibri.NotFound, match="parent_id"):
        await record_thought(log, parent_id="nothing")


async def test_two_open_logs_extend_the_same_chain(db):
    async with colibri.open_log(db) as first_log, colibri.open_log(db) as second_log:
        records = [
            await record_thought(log)
            for log in (first_log, second_log, second_log, first_log, first_log, second_log)
        ]
        await first_log.replay()
        records += await append_thoughts(second_log, 3) + await append_thoughts(first_log, 3)
        assert colibri.verify_chain(records).valid
    assert (await verify_store(db)).valid


async def test_read_only_and_closed_logs_reject_calls(db):
    async with colibri.open_log(db) as closed:
        await record_thought(closed)
    for call in (record_thought(closed), closed.health(), closed.verify()):
        with pytest.raises(colibri.StorageError, match="closed"):
            await call
    async with colibri.open_log(db, read_only=True) as log:
        for call in (record_thought(log), log.replay(), log.acknowledge("why", new_key=True)):
            with pytest.raises(colibri.Forbidden):
                await call


def test_synchronous_log_has_the_same_methods(db):
    with colibri.open_log_sync(db) as log:
        record = log.record_thought(type="plan", task_id="t1", agent_id="a1", content="hello")
        assert [event.content for event in log.follow(live=False)] == [None, "hello"]
        assert next(log.follow(after=0)).fields.id == record.id
        assert list(log.verify_stream())[-1].valid
        with pytest.raises(colibri.NotFound):
            log.prove("nothing")
    with pytest.raises(colibri.NotFound), colibri.open_log_sync(db, read_only=True) as log:
        log.get_record("nothing")
