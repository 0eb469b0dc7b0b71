import asyncio

import pytest

import colibri
from tests.support.processes import start_script
from tests.support.snapshots import collect_query_results
from tests.support.stores import (
    append_thoughts,
    make_store,
    make_varied_store,
    record_thought,
    verify_store,
)


async def test_replay_preserves_query_results(db):
    ids = await make_varied_store(db)
    async with colibri.open_log(db) as log:
        before = await collect_query_results(log, ids)
        report = await log.replay()
        assert (report.rebuilt, report.event_count) == (True, await log.size())
        assert await collect_query_results(log, ids) == before


@pytest.mark.slow
async def test_replay_and_verify_run_concurrently_with_appends(db):
    async with colibri.open_log(db) as log, colibri.open_log(db) as other:
        await append_thoughts(log, 10_000, tasks=("t1", "t2"))
        written = []

        async def append_forever():
            while True:
                written.append(await record_thought(other, task_id="live"))

        writer = asyncio.create_task(append_forever())
        jobs = log.replay(), other.replay(), log.verify(), log.replay(check=True)
        assert all(report.valid for report in await asyncio.gather(*jobs))
        writer.cancel()
        assert written
        assert colibri.verify_chain(written).valid
    assert (await verify_store(db)).valid


@pytest.mark.slow
async def test_killed_replay_changes_nothing_and_rerun_completes(db):
    records = await make_store(db, 10_000)
    source = """
        import sys, colibri
        with colibri.open_log_sync(sys.argv[1]) as log:
            for step in log.replay_stream():
                print(step.done < step.total, flush=True)
                sys.stdin.readline()
    """
    with start_script(source, db) as child:
        assert child.stdout.readline() == "True\n"
    async with colibri.open_log(db) as log:
        assert (await log.verify()).valid
        assert (await record_thought(log)).prev_hash == records[-1].hash
        await log.replay()
        assert (await log.verify()).valid
