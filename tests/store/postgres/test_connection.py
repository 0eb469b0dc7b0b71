import asyncio
import threading

import psycopg
import pytest

import colibri
from colibri.store.backends import connect, start_listener
from colibri.store.location import locate_store
from tests.support import postgres
from tests.support.processes import start_script
from tests.support.relay import start_relay
from tests.support.retention import disable_encoding
from tests.support.search import build_index, search_contents
from tests.support.stores import (
    append_thoughts,
    connect_database,
    make_store,
    record_thought,
    verify_store,
)

END_SESSIONS = (
    "SELECT count(pg_terminate_backend(pid, 5000)) FROM pg_stat_activity"
    " WHERE application_name = 'colibri'"
)


async def list_contents(log):
    return [record.content for record in (await log.list_records()).records]


@pytest.mark.parametrize("side", ["before", "after"])
async def test_commit_with_lost_response_is_applied_once(cluster, postgres_db, side):
    async with (
        start_relay(cluster) as relay,
        colibri.open_log(relay.rewrite_address(postgres_db)) as log,
    ):
        await record_thought(log, "first")
        relay.disconnect_at = side
        record = await record_thought(log, "cut")
        assert relay.disconnect_count == 1
        assert (await log.get_record(record.id)).content == "cut"
        await record_thought(log, "last")
        assert await list_contents(log) == ["first", "cut", "last"]
        assert (await log.verify()).valid


async def test_unresolvable_commit_status_is_reported_as_unknown(cluster, postgres_db):
    async with (
        start_relay(cluster) as relay,
        colibri.open_log(relay.rewrite_address(postgres_db), busy_timeout=0.5) as log,
    ):
        relay.disconnect_at, relay.reject_after_disconnect = "after", True
        with pytest.raises(colibri.StorageError, match="unknown"):
            await record_thought(log, "cut", idempotency_key="k")
        with pytest.raises(colibri.Busy, match="Cannot connect"):
            await record_thought(log, "during the outage")
        relay.rejecting = False
        await record_thought(log, "cut", idempotency_key="k")
        assert await list_contents(log) == ["cut"]


async def test_writers_readers_and_followers_reconnect(cluster, postgres_db):
    async with colibri.open_log(postgres_db) as log, colibri.open_log(postgres_db) as other:
        events = log.follow(after=0)
        await record_thought(log, "before")
        assert (await anext(events)).content == "before"
        assert cluster.execute(END_SESSIONS)[0][0] >= 4
        await record_thought(other, "after")
        assert (await anext(events)).content == "after"
        await events.aclose()
        assert (await log.checkpoint()).size == 3


async def test_a_job_stops_when_its_lock_is_lost(cluster, postgres_db):
    await make_store(postgres_db, 1)
    conn = connect(locate_store(postgres_db), write=True)
    with conn.lock_job("retention"):
        cluster.execute(END_SESSIONS)
        with pytest.raises(colibri.Busy, match="rerun"), conn.transaction():
            pass
    with conn.transaction():
        assert conn.read_schema_version()
    conn.close()


async def test_commit_notifies_the_listener(postgres_db):
    notifications = threading.Semaphore(0)
    async with colibri.open_log(postgres_db) as log:
        listener = start_listener(locate_store(postgres_db), notifications.release)
        assert notifications.acquire(timeout=30)
        assert not notifications.acquire(timeout=0.1)
        await record_thought(log)
        assert notifications.acquire(timeout=30)
        listener.close()


@pytest.mark.slow
async def test_followers_miss_nothing_while_servers_race(postgres_db):
    async def write_thoughts():
        async with colibri.open_log(postgres_db) as log:
            for _ in range(25):
                await asyncio.gather(*(record_thought(log, task_id=f"t{n}") for n in range(4)))

    async def collect_seqs(log):
        events = log.follow()
        seqs = [(await anext(events)).seq for _ in range(301)]
        await events.aclose()
        return seqs

    async with colibri.open_log(postgres_db) as log:
        seqs, *_ = await asyncio.gather(
            collect_seqs(log), write_thoughts(), write_thoughts(), write_thoughts()
        )
    assert seqs == list(range(301))
    assert (await verify_store(postgres_db)).valid


async def test_keys_with_nul_remain_distinct(postgres_db):
    tasks = ["a\0", "a\1\1", "a\1", "a\1\2", "a", "\\x00'?$1"]
    await make_store(postgres_db, 12, tasks)
    async with colibri.open_log(postgres_db) as log:
        await log.replay()
        assert {t.task_id: t.length for t in (await log.list_tasks()).tasks} == dict.fromkeys(
            tasks, 2
        )
        assert (await log.verify()).valid
        assert (await log.verify("a\0")).record_count == 2


async def test_logs_in_one_cluster_share_nothing(cluster):
    first, second = cluster.make_address(), cluster.make_address()
    await asyncio.gather(make_store(first, 2), make_store(second, 5))
    assert [(await verify_store(db)).record_count for db in (first, second)] == [2, 5]


async def test_events_table_is_append_only(postgres_db):
    await make_store(postgres_db, 1)
    with connect_database(postgres_db) as conn:
        for sql in "UPDATE events SET entry = ''", "DELETE FROM events", "TRUNCATE events":
            with pytest.raises(psycopg.Error, match="append-only"):
                conn.execute(sql)


async def test_missing_projection_table_is_reported_and_replay_repairs_it(postgres_db):
    await make_store(postgres_db, 3)
    for table in "cursors", "task_events", "activity":
        with connect_database(postgres_db) as conn:
            conn.execute(f"DROP TABLE {table}")
        async with colibri.open_log(postgres_db) as log:
            assert {f.kind for f in (await log.verify()).findings} == {"projection_drift"}
            await record_thought(log)
            await log.replay()
            assert (await log.verify()).valid


async def test_foreign_schema_is_not_modified(cluster, postgres_db):
    name = postgres.get_schema(postgres_db)
    for options in {"read_only": True}, {"create": False}:
        with pytest.raises(colibri.NotFound):
            async with colibri.open_log(postgres_db, **options):
                pass
    cluster.execute(f"CREATE SCHEMA {name} CREATE TABLE orders ()")
    with pytest.raises(colibri.StorageError, match="not a Colibri store"):
        await make_store(postgres_db, 1)
    tables = cluster.execute("SELECT tablename FROM pg_tables WHERE schemaname = %s", [name])
    assert tables == [("orders",)]


async def test_newer_schema_is_rejected(postgres_db):
    await make_store(postgres_db, 1)
    with connect_database(postgres_db) as conn:
        conn.execute("UPDATE colibri SET version = version + 1")
    with pytest.raises(colibri.NewerFormat):
        await make_store(postgres_db, 1)


async def test_both_stores_have_the_same_tables(postgres_db, sqlite_db):
    columns_by_backend = []
    for db, listing in [
        (sqlite_db, "SELECT name FROM sqlite_master WHERE type = 'table'"),
        (postgres_db, "SELECT tablename FROM pg_tables WHERE schemaname = current_schema"),
    ]:
        await make_store(db, 1)
        with connect_database(db) as conn:
            names = [name for (name,) in conn.execute(listing) if not name.startswith("search")]
            cursors = {name: conn.execute(f"SELECT * FROM {name} LIMIT 0") for name in names}
            columns_by_backend.append(
                {name: [c[0] for c in cursors[name].description] for name in names}
            )
    assert columns_by_backend[0] == {
        name: columns_by_backend[1][name] for name in columns_by_backend[0]
    }


async def test_erased_words_are_in_no_table_file(cluster, postgres_db):
    def count_files_containing(word):
        cluster.execute("CHECKPOINT")
        files = cluster.execute(
            "SELECT pg_relation_filepath(oid) FROM pg_class"
            " WHERE relname = 'pg_statistic' OR relnamespace = %s::regnamespace",
            [postgres.get_schema(postgres_db)],
        )
        return sum(word in (cluster.data / path).read_bytes() for (path,) in files if path)

    async with colibri.open_log(postgres_db) as log:
        await append_thoughts(log, 50)
        record = await record_thought(log, "zanzibar1977")
        await build_index(log)
        with connect_database(postgres_db) as conn:
            conn.execute("ANALYZE contents, search")
        assert count_files_containing(b"zanzibar1977") >= 2
        receipt = await log.erase([record.id], reason="asked")
        assert count_files_containing(b"zanzibar1977") == 0
        assert await search_contents(log, "zanzibar1977") == []
        assert "WAL" in receipt.note
        assert (await log.verify()).valid


async def test_retention_shrinks_the_tables(postgres_db, monkeypatch):
    disable_encoding(monkeypatch)
    async with colibri.open_log(postgres_db) as log:
        await log.record_thoughts(
            colibri.NewThought("plan", "t1", "a1", f"{n} " + "word " * 300) for n in range(1000)
        )
        report = await log.retain()
        assert report.size_after < report.size_before - report.freed_bytes / 2


def test_sqlite_store_imports_no_postgres_module(sqlite_db):
    source = """
        import sys, colibri
        with colibri.open_log_sync(sys.argv[1]) as log:
            record = log.record_thought(type="plan", task_id="t", agent_id="a", content="word")
            log.search("word"), log.verify(), log.retain(), log.erase([record.id], reason="asked")
        print([name for name in sys.modules if "psycopg" in name or "postgres" in name])
    """
    with start_script(source, sqlite_db) as child:
        assert child.stdout.read() == "[]\n"


def test_missing_driver_error_names_the_extra(postgres_db):
    source = """
        import sys, colibri
        sys.modules["psycopg"] = None
        try:
            with colibri.open_log_sync(sys.argv[1]):
                pass
        except colibri.ColibriError as error:
            print(error)
    """
    with start_script(source, postgres_db) as child:
        assert "colibri-trail[postgres]" in child.stdout.read()


@pytest.mark.parametrize("table", ["events", "contents"])
@pytest.mark.parametrize("count", [1, 3])
async def test_a_row_that_the_server_drops_is_not_acknowledged(postgres_db, table, count):
    async with colibri.open_log(postgres_db) as log:
        with connect_database(postgres_db) as conn:
            conn.execute(
                "CREATE FUNCTION drop_row() RETURNS trigger LANGUAGE plpgsql"
                " AS $$ BEGIN RETURN nullif(NEW, CASE NEW.seq WHEN 1 THEN NEW END); END $$;"
                f"CREATE TRIGGER t BEFORE INSERT ON {table}"
                " FOR EACH ROW EXECUTE FUNCTION drop_row()"
            )
        with pytest.raises(colibri.DamagedStore, match="trigger"):
            await append_thoughts(log, count)
        report = await log.verify()
        assert report.valid
        assert report.event_count == 1
