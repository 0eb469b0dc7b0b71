"""Concurrent writer processes on one store, including killed ones."""

import random
import sys
import time
from contextlib import ExitStack

import pytest

import colibri
from tests.support.processes import start_script
from tests.support.stores import make_store, verify_store

WRITER_SCRIPT = """
    import asyncio, os, sys, colibri
    from colibri.store.sqlite import driver
    db, agent_count, record_count, journal = sys.argv[1:]
    if journal == "rollback":
        driver.sqlite3.sqlite_version_info = (3, 40, 1)

    async def run_agent(log, index):
        for i in range(int(record_count)):
            record = await log.record_thought(
                type="plan", task_id=f"t{index % 3}", agent_id=str(os.getpid()), content=str(i)
            )
            os.write(1, f"{record.id}\\n".encode())

    async def main():
        async with colibri.open_log(db) as log:
            await asyncio.gather(*(run_agent(log, index) for index in range(int(agent_count))))

    colibri.open_log
    print("ready", flush=True)
    sys.stdin.readline()
    asyncio.run(main())
"""

RECOVERY_SCRIPT = """
    import os, sys, colibri
    from colibri.store.sqlite import driver
    if sys.argv[2] == "rollback":
        driver.sqlite3.sqlite_version_info = (3, 40, 1)
    with colibri.open_log_sync(sys.argv[1]):
        os._exit(0)
"""


def start_writers(stack, count, *args):
    writers = [stack.enter_context(start_script(WRITER_SCRIPT, *args)) for _ in range(count)]
    for writer in writers:
        assert writer.stdout.readline() == "ready\n"
    for writer in writers:
        writer.stdin.close()
    return writers


async def read_stored_ids(db):
    async with colibri.open_log(db, read_only=True) as log:
        return [getattr(event.fields, "id", event.kind) async for event in log.follow(live=False)]


@pytest.mark.slow
@pytest.mark.parametrize("journal", ["default", "rollback"])
async def test_concurrent_processes_create_one_store_and_one_chain(db, journal):
    with ExitStack() as stack:
        writers = start_writers(stack, 4, db, 1, 50, journal)
        acknowledged = [id for writer in writers for id in writer.stdout.read().split()]
        assert [writer.wait() for writer in writers] == [0] * 4
    assert sorted(await read_stored_ids(db)) == sorted(["genesis", *acknowledged])
    for task_id in (None, "t0"):
        report = await verify_store(db, task_id)
        assert (report.valid, report.record_count, report.anchored_size) == (True, 200, 201)


@pytest.mark.slow
@pytest.mark.parametrize("journal", ["default", "rollback"])
async def test_killed_writers_lose_no_record_and_cause_no_finding(db, journal):
    rng, acknowledged = random.Random(1), []
    for _ in range(4):
        with ExitStack() as stack:
            writers = start_writers(stack, 2, db, 8, 10**6, journal)
            acknowledged += [writer.stdout.readline().strip() for writer in writers]
            for writer in writers:
                for _ in range(rng.randrange(1, 4)):
                    assert (await verify_store(db, rng.choice([None, "t1"]))).findings == []
                time.sleep(rng.random() * 0.02)
                writer.kill()
                acknowledged += writer.stdout.read().split()
        with start_script(RECOVERY_SCRIPT, db, journal) as recovery:
            assert recovery.wait() == 0
        report = await verify_store(db)
        assert report.valid
        assert report.anchored_size == report.event_count
    ids = await read_stored_ids(db)
    assert set(acknowledged) <= set(ids)
    assert len(set(ids)) == len(ids)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a file-size limit")
async def test_full_disk_fails_the_batch_and_the_writer_continues(sqlite_db):
    await make_store(sqlite_db, 3)
    source = """
        import os, resource, sys, colibri
        with colibri.open_log_sync(sys.argv[1]) as log:
            fields = dict(type="plan", task_id="t1", agent_id="a1")
            _, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, hard))
            try:
                log.record_thought(content=os.urandom(500_000).hex(), **fields)
            except colibri.ColibriError as error:
                print(error.code)
            resource.setrlimit(resource.RLIMIT_FSIZE, (hard, hard))
            print(log.record_thought(content="after", **fields).seq)
    """
    with start_script(source, sqlite_db) as child:
        assert child.stdout.read().split() == ["ERR_STORAGE", "4"]
    assert (await verify_store(sqlite_db)).valid


@pytest.mark.slow
async def test_worker_processes_support_a_script_without_a_main_guard(db, tmp_path):
    await make_store(db, 30_000, tasks=[f"t{i}" for i in range(50)])
    source = """
        import sys, colibri
        print("started")
        with colibri.open_log_sync(sys.argv[1]) as log:
            print(log.verify().record_count, log.verify().valid, "mcp" in sys.modules)
    """
    with start_script(source, db) as child:
        assert child.stdout.read().split() == ["started", "30000", "True", "False"]
