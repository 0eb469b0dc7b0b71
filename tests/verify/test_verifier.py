"""Findings reported after direct modification of the database file."""

import asyncio
import random
from contextlib import aclosing, closing

import pytest

import colibri
from colibri.api.verification import find_missing_database, verify_store_stream
from colibri.core import tree
from colibri.store import events
from colibri.store.anchor import Anchor
from colibri.store.backends import connect
from colibri.store.location import locate_store
from tests.support.snapshots import collect_query_results
from tests.support.stores import (
    append_thoughts,
    connect_database,
    execute_tampering,
    get_finding_kinds,
    make_store,
    record_thought,
    verify_store,
)

REPLACE_SQL = "UPDATE events SET entry = replace(entry, ?, ?) WHERE seq = ?"

pytestmark = pytest.mark.sqlite


@pytest.fixture
async def records(db):
    """Return 12 records: t1 has the odd `seq` values, and t2 the even ones."""
    return await make_store(db, 12, tasks=("t1", "t2"))


def rehash_tree(db):
    """Recompute every tree hash from the stored entries."""
    with connect_database(db) as conn:
        rows = conn.execute("SELECT seq, CAST(entry AS BLOB) FROM events").fetchall()
    for (seq, _), hashes in zip(
        rows, tree.append_leaves([], 0, [row[1] for row in rows]), strict=True
    ):
        execute_tampering(db, "UPDATE events SET hashes = ? WHERE seq = ?", (hashes, seq))


async def replay_store(db):
    async with colibri.open_log(db) as log:
        await log.replay()


async def test_events_table_rejects_update_and_delete(db, records):
    with connect_database(db) as conn:
        for sql in ("UPDATE events SET entry = ''", "DELETE FROM events"):
            with pytest.raises(conn.IntegrityError, match="append-only"):
                conn.execute(sql)


async def test_unmodified_and_unknown_tasks_are_valid(db, records):
    full, task, unknown = (
        await verify_store(db),
        await verify_store(db, "t1"),
        await verify_store(db, "never"),
    )
    assert (full.valid, full.record_count, full.anchored_size) == (True, 12, 13)
    assert (task.valid, task.record_count, task.message) == (True, 6, None)
    assert (unknown.valid, unknown.record_count) == (True, 0)
    assert "never" in unknown.message


@pytest.mark.parametrize(
    ("kind", "sql", "parameters"),
    [
        ("altered", "UPDATE contents SET body = 'other' WHERE seq = 5", ()),
        ("altered", "UPDATE contents SET body = x'fffe' WHERE seq = 5", ()),
        ("missing", "DELETE FROM contents WHERE seq = 5", ()),
        ("altered", REPLACE_SQL, ('"agent_id":"a1"', '"agent_id":"zz"', 5)),
    ],
)
async def test_modified_record_is_reported_and_only_an_entry_fails_other_tasks(
    db, records, kind, sql, parameters
):
    execute_tampering(db, sql, parameters)
    for task_id in (None, "t1"):
        report = await verify_store(db, task_id)
        assert (report.valid, report.broken_count, get_finding_kinds(report)) == (False, 1, {kind})
        assert report.first_broken_at == report.findings[0].id == records[4].id
    assert (await verify_store(db, "t2")).valid == ("contents" in sql)
    async with colibri.open_log(db, read_only=True) as log:
        assert [(await log.get_record(r.id)).verified for r in records[3:6]] == [True, False, True]


async def test_altered_entry_fails_prove_and_follow(db, records):
    execute_tampering(db, REPLACE_SQL, ('"a1"', '"zz"', 5))
    async with colibri.open_log(db) as log:
        with pytest.raises(colibri.DamagedStore):
            await log.prove(records[4].id)
        received_seqs = []
        with pytest.raises(colibri.DamagedStore, match="Event 5"):
            async for event in log.follow():
                received_seqs.append(event.seq)
        assert received_seqs == [0, 1, 2, 3, 4]


async def test_deleted_record_is_missing_and_breaks_next_link(db, records):
    execute_tampering(db, "DELETE FROM events WHERE seq = 5")
    for task_id in (None, "t1"):
        report = await verify_store(db, task_id)
        assert [(f.kind, f.seq) for f in report.findings] == [("missing", 5), ("bad_link", 7)]
        assert report.first_broken_at == records[6].id


@pytest.mark.parametrize(
    ("kind", "task_id", "sql", "parameters"),
    [
        ("truncated", "t2", "DELETE FROM events WHERE seq = 12", ()),
        ("missing", "t1", "DELETE FROM events WHERE seq = 11", ()),
        ("missing", "t1", "DELETE FROM events WHERE seq % 2", ()),
        ("altered", "t1", REPLACE_SQL, ('"t1"', '"zz"', 11)),
    ],
)
async def test_lost_task_tail_is_reported_before_and_after_replay(
    db, records, kind, task_id, sql, parameters
):
    execute_tampering(db, sql, parameters)
    for _ in range(2):
        for report in (await verify_store(db), await verify_store(db, task_id)):
            assert kind in get_finding_kinds(report)
            assert "projection_drift" not in get_finding_kinds(report)
        await replay_store(db)


async def test_rehashed_tree_fails_checkpoint(db, records):
    execute_tampering(db, REPLACE_SQL, ('"a1"', '"zz"', 5))
    rehash_tree(db)
    await replay_store(db)
    assert (
        get_finding_kinds(await verify_store(db))
        == get_finding_kinds(await verify_store(db, "t1"))
        == {"forked"}
    )
    async with colibri.open_log(db) as log:
        assert not (await log.get_record(records[4].id)).verified


async def test_rehashed_leaf_fails_tree_check(db, records):
    execute_tampering(db, REPLACE_SQL, ('"a1"', '"zz"', 2))
    with connect_database(db) as conn:
        (entry,) = conn.execute("SELECT CAST(entry AS BLOB) FROM events WHERE seq = 2").fetchone()
    execute_tampering(db, "UPDATE events SET hashes = ? WHERE seq = 2", (tree.hash_leaf(entry),))
    assert (
        get_finding_kinds(await verify_store(db))
        == get_finding_kinds(await verify_store(db, "t2"))
        == {"altered"}
    )


@pytest.mark.parametrize("seq", [-5, 10**15, 2**63 - 1])
async def test_out_of_range_seq_is_reported(db, records, seq):
    execute_tampering(db, "UPDATE events SET seq = ? WHERE seq = 5", (seq,))
    assert "missing" in get_finding_kinds(await verify_store(db))


@pytest.mark.parametrize(
    "sql",
    [
        "UPDATE chain_heads SET last_seq = 9 WHERE key = 't1'",
        "UPDATE chain_heads SET last_seq = 12 WHERE key = 't1'",
        "DELETE FROM chain_heads WHERE key = 't1'",
        "DELETE FROM task_events WHERE seq = 11",
        "INSERT INTO task_events VALUES ('t1', 12)",
        "INSERT INTO lookups VALUES ('id:x', 3)",
        "UPDATE cursors SET size = 5",
        "DELETE FROM cursors",
    ],
)
async def test_replay_repairs_projection_drift_without_fork(db, records, sql):
    execute_tampering(db, sql)
    async with colibri.open_log(db) as log:
        report = await log.verify()
        assert (get_finding_kinds(report), report.broken_count) == ({"projection_drift"}, 0)
        assert not (await log.replay(check=True)).valid
        assert (await record_thought(log)).prev_hash == records[10].hash
        await log.replay()
        assert (await log.verify()).valid
        assert (await log.replay(check=True)).valid


@pytest.mark.parametrize("table", ["chain_heads", "task_events", "cursors", "activity", "lookups"])
async def test_replay_recreates_dropped_projection(db, records, table):
    execute_tampering(db, f"DROP TABLE {table}")
    assert not (await verify_store(db)).valid
    await replay_store(db)
    assert (await verify_store(db)).valid


async def test_corrupt_pages_are_reported(db):
    ids = [record.id for record in await make_store(db, 300)][::7]
    async with colibri.open_log(db, read_only=True) as log:
        expected = await collect_query_results(log, ids)
    clean, rng, detected_count = db.read_bytes(), random.Random(0), 0
    for page in rng.sample(range(2, len(clean) // 4096), 25):
        db.write_bytes(clean[: page * 4096] + rng.randbytes(4096) + clean[(page + 1) * 4096 :])
        async with colibri.open_log(db, read_only=True) as log:
            valid = (await log.verify()).valid
            assert not valid or await collect_query_results(log, ids) == expected, page
        detected_count += not valid
    assert detected_count > 20
    db.write_bytes(clean[: len(clean) // 2])
    assert not (await verify_store(db)).valid


async def test_unknown_kind_raises_newer_format_only_in_intact_log(db, records):
    entry = '{"kind":"omen","seq":13,"timestamp":"2030-01-01T00:00:00.000Z"}'
    execute_tampering(db, "INSERT INTO events VALUES (13, ?, '', '')", (entry,))
    assert "altered" in get_finding_kinds(await verify_store(db))
    rehash_tree(db)
    assert "unauthenticated" in get_finding_kinds(await verify_store(db))
    store = locate_store(db)
    with closing(connect(store)) as conn:
        frontier = events.read_frontier(conn, 14)
    mac = Anchor(store.anchor_dir).read_commit_keys()[0].compute_mac(14, frontier, ())
    execute_tampering(db, "UPDATE events SET mac = ? WHERE seq = 13", (mac,))
    async with colibri.open_log(db) as log:
        for call in (log.verify(), record_thought(log), log.replay(), anext(log.follow(after=12))):
            with pytest.raises(colibri.NewerFormat, match="omen"):
                await call


@pytest.mark.slow
async def test_findings_stream_from_workers_and_are_all_counted(db):
    records = await make_store(db, 30_000, tasks=("t1", "t2", "t3"))
    execute_tampering(db, "UPDATE contents SET body = '' WHERE seq % 20 = 0")
    execute_tampering(db, "DELETE FROM events WHERE seq = 8194")
    async with colibri.open_log(db) as log:
        *updates, report = [update async for update in log.verify_stream()]
        assert [update.done for update in updates] == sorted(update.done for update in updates)
        assert updates[-1].done == updates[-1].total == 30_001
        assert updates[1].findings
        assert sum(len(update.findings) for update in updates) == report.finding_count == 1502
        assert (len(report.findings), report.first_broken_at) == (1000, records[19].id)

        async with aclosing(log.verify_stream()) as stream:
            await anext(stream), await anext(stream)
        task = asyncio.create_task(log.verify())
        await append_thoughts(log, 10)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert (await log.verify("t1")).broken_count == 502


async def test_deleted_database_is_reported_only_if_anchored(db, records, tmp_path):
    assert find_missing_database(db) is None
    assert [update async for update in verify_store_stream(db)][-1].valid
    db.unlink()
    (report,) = [update async for update in verify_store_stream(db, "t1")]
    assert (report.valid, report.task_id, get_finding_kinds(report)) == (False, "t1", {"missing"})
    assert report.findings == [find_missing_database(db)]
    with pytest.raises(colibri.NotFound):
        await anext(verify_store_stream(tmp_path / "never.db"))
