import asyncio
import random
from contextlib import closing

import anyio
import pytest

import colibri
from colibri.append import writer
from colibri.append.maintenance import Maintenance
from colibri.append.opening import open_appender
from colibri.append.sealing import SealSession
from colibri.append.thoughts import AppendThought
from colibri.store.connection import Timeouts
from colibri.store.location import locate_store
from tests.support.processes import hold_write_lock
from tests.support.stores import make_store, record_thought, verify_store
from tests.support.waiting import wait_until_async


async def test_queued_requests_share_a_commit(log):
    event_counts = []
    log.runtime.writer.observers.append(lambda events, seconds: event_counts.append(events))
    await record_thought(log)
    await asyncio.gather(*(record_thought(log) for _ in range(64)))
    assert event_counts == [1, 64]


@pytest.mark.slow
async def test_locked_store_allows_reads_and_applies_backpressure(db):
    await make_store(db, 1)
    count = 3 * writer.QUEUE_SIZE
    with hold_write_lock(db):
        opener = colibri.open_log(db)
        log = await opener.__aenter__()
        tasks = [asyncio.create_task(record_thought(log, str(i))) for i in range(count)]
        await wait_until_async(lambda: log.runtime.writer.queue_depth == count - writer.QUEUE_SIZE)
        await asyncio.sleep(2 * writer.LOCK_POLL_SECONDS)  # forces the writer to retry
        assert (await log.chain_head("t1")).length == 1
        assert (await log.verify()).valid
        assert not any(task.done() for task in tasks)
        close_task = asyncio.create_task(opener.__aexit__(None, None, None))
        await asyncio.sleep(0)
    await close_task
    assert [(await task).seq for task in tasks] == list(range(2, count + 2))
    report = await verify_store(db)
    assert (report.valid, report.record_count) == (True, count + 1)
    assert report.anchored_size == report.event_count


async def test_lock_timeout_raises_busy_and_the_writer_continues(db):
    async with colibri.open_log(db, busy_timeout=0.3) as log:
        with hold_write_lock(db), pytest.raises(colibri.Busy) as error:
            await record_thought(log, "rejected")
        assert error.value.code == "ERR_BUSY"
        assert (await record_thought(log)).seq == 1


async def test_cancelled_batch_is_committed_in_full_or_not_at_all(log):
    rng = random.Random(0)
    for index in range(100):
        batch = [colibri.NewThought("plan", f"t{index}", "a1", "x")] * 5
        task = asyncio.create_task(log.record_thoughts(batch))
        for _ in range(rng.randrange(6)):
            await asyncio.sleep(0)
        task.cancel()
    await record_thought(log, task_id="last")
    lengths = [task.length for task in (await log.list_tasks(limit=200)).tasks[1:]]
    assert set(lengths) == {5}
    assert len(lengths) < 100
    assert (await log.verify()).valid


async def test_cancelled_log_context_drains_and_signs(db):
    with anyio.CancelScope() as scope:
        async with colibri.open_log(db) as log:
            tasks = [asyncio.create_task(record_thought(log)) for _ in range(50)]
            await asyncio.sleep(0)
            scope.cancel()
            await anyio.sleep_forever()
    assert len(await asyncio.gather(*tasks)) == 50
    assert (await verify_store(db)).anchored_size == 51


async def test_maintenance_signs_and_saves_projections_after_a_write(log):
    async def is_maintenance_done():
        health = await log.health()
        return not health.projection_lag and health.last_checkpoint.size >= 2

    await record_thought(log)
    await wait_until_async(is_maintenance_done)
    assert (await log.health()).status == "ok"


async def test_writes_progress_while_the_event_loop_is_busy(log):
    async def run_busy_loop():
        while True:
            await asyncio.sleep(0)

    busy_task = asyncio.create_task(run_busy_loop())
    records = [await record_thought(log) for _ in range(200)]
    busy_task.cancel()
    assert colibri.verify_chain(records).valid


def test_append_one_raises_the_staging_error_and_joins_the_transaction(db):
    thought = colibri.NewThought("plan", "t1", "a1", "x")
    with closing(open_appender(locate_store(db))) as appender:
        with pytest.raises(colibri.NotFound), appender.conn.transaction():
            assert appender.append_request(AppendThought(thought)).seq == 1
            appender.append_request(SealSession("unknown"))
        record = appender.commit_request(AppendThought(thought))
    assert (record.seq, record.prev_hash) == (1, colibri.ZERO_HASH)


def test_maintenance_logs_a_repeated_signing_error_once(db, caplog):
    maintenance = Maintenance()
    with closing(open_appender(store := locate_store(db))) as appender:
        (store.anchor_dir / "key").unlink()
        for _ in range(2):
            appender.commit_request(AppendThought(colibri.NewThought("plan", "t1", "a1", "x")))
            maintenance.on_append()
            maintenance.run(appender)
    (message,) = [record.message for record in caplog.records if record.name == "colibri.append"]
    assert "does not contain the log's signing key" in message


def test_bulk_commit_loads_other_commits_while_it_waits_for_the_lock(sqlite_db):
    def make_requests(count):
        return [AppendThought(colibri.NewThought("plan", "t1", "a1", "x")) for _ in range(count)]

    store, timeouts = locate_store(sqlite_db), Timeouts(lock=0.05)
    with (
        closing(open_appender(store, timeouts=timeouts)) as waiter,
        closing(open_appender(store)) as other,
    ):
        records = waiter.commit(make_requests(1)) + other.commit(make_requests(2))
        with other.conn.transaction(), pytest.raises(colibri.Busy):
            waiter.commit(make_requests(64))
        assert waiter.reader.size == 4
        records += waiter.commit(make_requests(64))
    assert colibri.verify_chain(records).valid
    with colibri.open_log_sync(sqlite_db) as log:
        assert log.verify().valid
