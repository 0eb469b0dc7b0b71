import asyncio

import pytest

import colibri
from tests.support.postgres import find_bin_directory, run_cluster
from tests.support.processes import run_cli
from tests.support.stores import record_thought, require_program
from tests.support.waiting import wait_until_async


@pytest.fixture(scope="module")
def primary():
    require_program(find_bin_directory(), "PostgreSQL's initdb and pg_ctl")
    with run_cluster(wal_level="logical", synchronous_commit="local") as cluster:
        cluster.execute("CREATE PUBLICATION everything FOR ALL TABLES")
        yield cluster


async def test_every_operation_works_under_a_publication(primary):
    async with colibri.open_log(db := primary.make_address()) as log:
        record = await record_thought(log)
        await log.erase(record.id, reason="requested")
        await log.replay()
        assert (await log.checkpoint()).size == await log.size()
        assert (await log.verify()).valid
    run_cli("token", "create", "builder", "--db", db)
    run_cli("token", "revoke", "builder", "--db", db)
    tables_without_key = primary.execute(
        "SELECT tablename FROM pg_publication_tables WHERE NOT EXISTS (SELECT FROM pg_index"
        " WHERE indisprimary AND indrelid = format('%I.%I', schemaname, tablename)::regclass)"
    )
    assert tables_without_key == []


async def test_write_waits_for_an_absent_synchronous_standby(primary):
    def set_standby_names(names):
        primary.execute(f"ALTER SYSTEM SET synchronous_standby_names = '{names}'")
        primary.execute("SELECT pg_reload_conf()")

    async with colibri.open_log(primary.make_address()) as log:
        set_standby_names("absent")
        try:
            await wait_until_async(
                lambda: primary.execute("SHOW synchronous_standby_names") == [("absent",)]
            )
            primary.execute("CHECKPOINT")  # the checkpointer applies the setting
            write = asyncio.create_task(record_thought(log))
            waiting_sql = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
            await wait_until_async(lambda: write.done() or primary.execute(waiting_sql))
            assert not write.done()
        finally:
            set_standby_names("")
        await write
