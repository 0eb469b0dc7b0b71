import asyncio
import gzip
import json
import os
from datetime import timedelta

import pytest

import colibri
from colibri.retention.moves import AppendSpans
from tests.support.retention import SMALL, get_content_states, list_all_records, list_archives
from tests.support.stores import (
    append_thoughts,
    connect_database,
    execute_tampering,
    get_finding_kinds,
    record_thought,
    verify_store,
)
from tests.support.waiting import wait_until_async

EDGE_CASE_TEXTS = ["", "é😀\u2028", "a\0b", "\r\n\n", '"\\', "\ufeffx", "\x7f\x1b"]


@pytest.mark.sqlite
async def test_retain_shrinks_store_and_preserves_proofs(db, journal):
    async with colibri.open_log(db) as log:
        records = await append_thoughts(log, 1200)
        proofs = [await log.prove(records[i].id) for i in (0, 500, 1199)]
        await log.replay()  # the search index is part of the size
    size = db.stat().st_size
    async with colibri.open_log(db) as log:
        report = await log.retain()
        assert (report.compressed_count, report.archived_count) == (900, 200)
        assert db.stat().st_size <= report.size_after < size - 0.8 * report.freed_bytes < size
        assert ("WAL" in (await log.health()).database) == (journal == "wal")
        assert await get_content_states(log) == "a" * 200 + "c" * 900 + "p" * 100
        assert [r.content for r in await list_all_records(log)] == [r.content for r in records]
        for proof in proofs:
            again = await log.prove(records[proof.index - 1].id)
            assert again.entry == proof.entry
            assert (await log.verify(checkpoint=proof.checkpoint, key=proof.verifier_key)).valid
    execute_tampering(db, "UPDATE contents SET body = '' WHERE seq = 1150")
    assert (await verify_store(db)).first_broken_at == records[1149].id
    execute_tampering(db, "DELETE FROM contents WHERE seq = 1150")
    for table in "marker_events", "marker_heads":  # the only label there is to forge
        execute_tampering(db, f"UPDATE {table} SET key = 'erasure' WHERE key = 'archive'")
    report = await verify_store(db, allow_offline_archives=True)
    assert (report.valid, report.erased_count, report.broken_count) == (False, 0, 1)
    assert "missing" in get_finding_kinds(report)


async def test_dry_run_predicts_result_and_rerun_is_idempotent(small, db):
    await append_thoughts(small, 60, ("t1", "t2"))
    async with colibri.open_log(db, bounds=SMALL, read_only=True) as reader:
        planned = await reader.retain(dry_run=True)
        with pytest.raises(colibri.Forbidden):
            await reader.retain()
    assert (await get_content_states(small), await small.size()) == ("p" * 60, 61)
    done = await small.retain()
    for field in "compressed_count", "archived_count", "freed_bytes", "archive_bytes":
        assert getattr(planned, field) == getattr(done, field) > 0
    size, again = await small.size(), await small.retain()
    assert (again.compressed_count, again.archived_count, await small.size()) == (0, 0, size)
    health = await small.health()
    assert health.content_states == {"plain": 6, "compressed": 10, "archived": 44, "erased": 0}


async def test_text_round_trips_through_every_state(small, unblocked):
    for text in EDGE_CASE_TEXTS:
        await record_thought(small, text)
    for count, expected in (3, "c"), (8, "a"):
        await append_thoughts(small, count)
        await small.retain()
        records = (await list_all_records(small))[: len(EDGE_CASE_TEXTS)]
        assert [r.content for r in records] == EDGE_CASE_TEXTS
        assert records[-1].content_state[0] == expected
        newest = await small.list_records(newest_first=True)
        assert [r.content for r in newest.records][-len(EDGE_CASE_TEXTS) :] == EDGE_CASE_TEXTS[::-1]
        assert (await small.verify()).valid


async def test_sealed_actions_are_warm_and_auditable_in_any_state(small):
    async with small.session(intent="work", agent_id="a1") as session:
        await session.record_action(tool="Bash", input="ls")
        await session.record_thought(type="plan", task_id="t1", content="next")
        await small.retain()
        assert await get_content_states(small) == "pp"
    for options, expected in ({}, "cp"), ({"older_than": "0s"}, "aa"):
        await small.retain(**options)
        assert await get_content_states(small) == expected
        assert (await small.merkle_audit(session.session_id)).integrity == "FULL"
    assert (await small.get_session(session.session_id)).intent == "work"


async def test_older_than_archives_regardless_of_zone(small):
    await append_thoughts(small, 2)
    assert (await small.retain(older_than="1h")).archived_count == 0
    assert (await small.retain(older_than=timedelta(0))).archived_count == 2


@pytest.mark.slow
async def test_archive_is_owner_only_gzip_json_lines(small, db):
    records = await append_thoughts(small, 5000, ("t1", "t2"))
    await small.retain(older_than="0s")
    lines = [json.loads(line) for path in list_archives(db) for line in read_archive_lines(path)]
    assert lines == [{"seq": r.seq, "id": r.id, "content": r.content} for r in records]
    assert len(list_archives(db)) == 2
    assert os.name != "posix" or not list_archives(db)[0].stat().st_mode & 0o77


def read_archive_lines(path):
    return gzip.decompress(path.read_bytes()).splitlines()


async def test_archive_record_is_idempotent(small):
    records = await append_thoughts(small, 7)
    await small.retain()
    for record in records[1], records[6]:
        archived = await small.archive_record(record.id)
        assert (archived.content_state, archived.content) == ("archived", record.content)
        size = await small.size()
        assert (await small.archive_record(record.id), await small.size()) == (archived, size)
    assert await get_content_states(small) == "caccppa"
    with pytest.raises(colibri.NotFound):
        await small.archive_record("nothing")


async def test_repeated_runs_merge_small_blocks(db):
    async with colibri.open_log(db, bounds=colibri.ZoneBounds(0, 1000)) as log:
        for _ in range(5):
            await append_thoughts(log, 3)
            await log.retain()
    with connect_database(db) as conn:
        assert conn.execute("SELECT count(*) FROM blocks").fetchall() == [(1,)]


@pytest.mark.slow
async def test_large_content_moves_in_bounded_batches(small, db):
    records = [await record_thought(small, chr(97 + i) * 2**20) for i in range(20)]
    planned, done = await small.retain(dry_run=True), await small.retain()
    assert (done.archived_count, done.compressed_count) == (12, 5)
    assert planned.freed_bytes == done.freed_bytes
    assert [len(read_archive_lines(path)) for path in list_archives(db)] == [8, 4]
    assert (await small.archive_record(records[-1].id)).content == records[-1].content
    assert (await small.verify()).valid


async def test_corrupt_content_is_not_moved(small, db):
    records = await append_thoughts(small, 12)
    execute_tampering(db, "UPDATE contents SET body = x'ff' WHERE seq = 2")
    assert "verify" in (await small.retain()).warnings[0]
    with connect_database(db) as conn:
        assert conn.execute("SELECT length(body) FROM contents WHERE seq = 2").fetchall() == [(1,)]
    assert (await get_content_states(small))[2:] == "aacccccppp"
    assert (await small.verify()).first_broken_at == records[1].id
    with pytest.raises(colibri.DamagedStore):
        await small.archive_record(records[1].id)


@pytest.mark.sqlite
async def test_archive_write_failure_leaves_content_in_database(small, db):
    await append_thoughts(small, 12)
    db.with_name("trail.db.archive").write_text("in the way")
    with pytest.raises(colibri.StorageError, match="archive"):
        await small.retain()
    assert await get_content_states(small) == "p" * 12


async def test_staging_error_rolls_back_move(small, monkeypatch):
    records = await append_thoughts(small, 12)
    size = await small.size()

    def fail_staging(self, batch):
        raise colibri.StorageError("staging failed")

    with monkeypatch.context() as patch:
        patch.setattr(AppendSpans, "stage_events", fail_staging)
        with pytest.raises(colibri.StorageError, match="staging failed"):
            await small.retain()
    assert (await get_content_states(small), await small.size()) == ("p" * 12, size)
    assert (await small.retain()).warnings == []
    assert await get_content_states(small) == "aaaacccccppp"
    assert [r.content for r in await list_all_records(small)] == [r.content for r in records]
    assert (await small.verify()).valid


@pytest.mark.slow
async def test_retention_runs_concurrently_with_appends_reads_and_verification(db, journal):
    async with (
        colibri.open_log(db, bounds=SMALL) as log,
        colibri.open_log(db, bounds=SMALL) as other,
    ):
        written, erased_ids = (
            {r.id: r.content for r in await append_thoughts(log, 200, ("t1", "t2"))},
            set(),
        )

        async def retain_and_erase():
            for id in [*written][:40:8]:
                await log.retain()
                erased_ids.add(id)
                await log.erase(id, reason="test")

        async def append_record():
            record = await record_thought(other, f"more {len(written)}")
            written[record.id] = record.content

        async def read_records():
            for record in await list_all_records(other):
                if record.id not in erased_ids or record.content_state != "erased":
                    assert record.content == written.get(record.id, record.content or "lost")

        async def verify_log():
            assert (await other.verify()).findings == []

        async def repeat_until_done(operation):
            async def run_once():
                await operation()
                return job.done()

            await wait_until_async(run_once, timeout=120, interval=0.005)

        job = asyncio.create_task(retain_and_erase())
        await asyncio.gather(
            job, *map(repeat_until_done, (append_record, read_records, verify_log))
        )
        report = await log.verify()
        assert (report.valid, report.record_count, report.erased_count) == (True, len(written), 5)


@pytest.mark.parametrize(
    "options",
    [{"older_than": 5}, {"older_than": timedelta(-1)}, {"min_age": "1d"}, {"discard": "no"}],
)
async def test_retain_rejects_invalid_options(log, options):
    with pytest.raises(colibri.InvalidParams, match=next(iter(options))):
        await log.retain(**options)
