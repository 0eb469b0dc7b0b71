import asyncio
from contextlib import closing

import psycopg
import pytest

import colibri
from colibri.store.backends import connect
from colibri.store.connection import Timeouts
from colibri.store.location import locate_store
from tests.support import postgres
from tests.support.stores import make_store, record_thought, require_program, verify_store
from tests.support.waiting import wait_until_async


@pytest.fixture
def make_address(cluster):
    """Return a function that makes the address of a new log behind one transaction pooler."""
    require_program(postgres.find_pgbouncer(), "pgbouncer")
    with postgres.run_pooler(cluster) as port:
        yield lambda: cluster.make_address().replace(f":{cluster.port}/", f":{port}/")


async def test_logs_behind_one_pooler_share_nothing(make_address):
    addresses = {"red": make_address(), "blue": make_address()}
    async with (
        colibri.open_log(addresses["red"]) as red,
        colibri.open_log(addresses["blue"]) as blue,
    ):
        logs = {"red": red, "blue": blue}
        for _ in range(12):
            await asyncio.gather(*(record_thought(log, team) for team, log in logs.items()))
        for team, log in logs.items():
            await log.erase((await record_thought(log, "personal")).id, reason="requested")
            await log.replay()
            contents = [record.content for record in (await log.list_records()).records]
            assert contents == [team] * 12 + [None]
    for address in addresses.values():
        assert (await verify_store(address)).valid


async def test_no_state_is_left_in_pooled_sessions(make_address):
    async with colibri.open_log(address := make_address()) as log:
        for _ in range(12):
            await record_thought(log)
        await log.replay()
    state_sql = (
        "SELECT name FROM pg_settings WHERE source = 'session' AND name <> 'application_name'"
        " UNION SELECT name FROM pg_prepared_statements UNION SELECT pg_listening_channels()"
        " UNION SELECT mode FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()"
    )
    with psycopg.connect(
        address.partition("?")[0], autocommit=True, prepare_threshold=None
    ) as conn:
        for _ in range(12):
            assert conn.execute(state_sql).fetchall() == []


async def test_job_lock_excludes_other_clients(make_address):
    await make_store(address := make_address(), 1)
    store, timeouts = locate_store(address), Timeouts(lock=0.2)
    with (
        closing(connect(store, write=True, timeouts=timeouts)) as first,
        closing(connect(store, write=True, timeouts=timeouts)) as second,
    ):
        with first.lock_job("retention"), pytest.raises(colibri.Busy), second.lock_job("retention"):
            pass
        with second.lock_job("retention"):
            assert second.read_schema_version()


async def test_commits_of_other_connections_are_noticed(make_address):
    async with colibri.open_log(address := make_address()) as log:
        notified = asyncio.Event()
        log.runtime.wake_followers = notified.set
        await asyncio.sleep(0.3)
        notified.clear()
        await make_store(address, 1)
        await wait_until_async(notified.is_set)
